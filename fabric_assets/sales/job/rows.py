"""Turns records into typed rows, and decides what becomes of each.

A row has raw_sales' own columns, the file's other columns as `text_<name>`, and WORKING, which
reaches no published file.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import Request, Rules
from fabric_assets.sales.job.formats import layout as columns
from fabric_assets.sales.job.formats.layout import Layout, is_derived
from fabric_assets.sales.job.formats.source import RECORD, Source, Sources, Task
from fabric_assets.sales.job.names import names_a_product, positions
from fabric_assets.sales.job.values import amounts, currencies, text
from fabric_assets.sales.job.values.dates import INSTANT, read_dates
from fabric_assets.sales.job.values.text import Array, first_of, flags, flat, literal, trimmed

TEXT = "text_"
OURS = {
    **{"order_date": pa.date32(), "amount": amounts.MONEY, "order_id": pa.string()},
    **{"sale_time": INSTANT, "sale_units": amounts.MONEY, "sale_currency": pa.string()},
}
# The file's name and day are filled in only where a setting needs them.
ORIGIN = {**RECORD, "_source": pa.int32(), "_file": pa.string(), "_file_day": pa.string()}
WORKING = {
    **ORIGIN,
    # As written. With a quantity and a price, the amount has a first and a second factor.
    **dict.fromkeys(("_date", "_first", "_second", "_currency", "_currency_columns"), pa.string()),
    **dict.fromkeys(("_first_factor", "_second_factor"), amounts.FACTOR),
    "_late_fault": pa.string(),  # one that SALES_FILTER may leave out
    **dict.fromkeys(("_date_is_blank", "_amount_is_blank", "_passes"), pa.bool_()),
    "_is_early": pa.bool_(),  # sold in the small hours
    "_filter_is_void": pa.bool_(),  # it tests a damaged value, which to it is null as a blank is
    "_tested": pa.string(),  # the value of the first text column that it names
    "_tested_column": pa.string(),  # the first of them that is blank, or else that one
}
_ROUNDED_ID = r"(^|\|)[0-9]([.,][0-9]+)?[eE]\+[0-9]+($|\|)"
_BATCH_BYTES = 8 << 20
Cells = Sequence[Array]
Row = dict[str, Array]
_CURRENCY_NAMES = "currency", "currency_code", "ccy", "curr", "moneda", "moeda", "devise", "währung"


def text_columns(layouts: Iterable[Layout], request: Request) -> dict[str, pa.DataType]:
    others = (columns.other_columns(layout, request).values() for layout in layouts)
    return {TEXT + name: pa.string() for names in others for name in names}


def row_types(layout: Layout, request: Request) -> dict[str, pa.DataType]:
    return WORKING | OURS | text_columns([layout], request)


def aligned(rows: pa.Table, types: Mapping[str, pa.DataType]) -> pa.Table:
    """With these columns, of which those that it lacks are null."""
    known = set(rows.column_names)
    return pa.table({n: rows[n] if n in known else pa.nulls(len(rows), types[n]) for n in types})


def records_of(task: Task, sources: Sources, rules: Rules) -> Iterator[pa.Table]:
    """With ORIGIN, and a cell for each folder's value. Small files of one kind share a table."""
    for _, pieces in groupby(task, lambda item: sources[item[0]].kind):
        waiting, size = [], 0
        for number, piece in pieces:
            source, layout = sources[number], sources[number].layout
            more: dict[str, object] = {"_source": number, "_file": None, "_file_day": None}
            if rules.needs_spark or None in columns.id_positions(layout, rules):
                more |= {"_file": source.name, "_file_day": source.file.day}
            folders = enumerate(layout.folder_columns, len(layout.file_header))
            more |= {f"cell_{index}": source.file.folder_values[name] for index, name in folders}
            for records in filter(len, source.records(piece)):
                for name, value in more.items():
                    column = literal(value, ORIGIN.get(name, pa.string()), len(records))
                    records = records.append_column(name, column)
                waiting.append(records)
                if (size := size + records.nbytes) > _BATCH_BYTES:
                    yield pa.concat_tables(waiting)
                    waiting, size = [], 0
        if waiting:
            yield pa.concat_tables(waiting)


def typed(records: pa.Table, sources: Sources, request: Request) -> pa.Table:
    """The records' sources must be of one kind."""
    source = sources[records["_source"][0].as_py()]
    layout, rules = source.layout, request.rules
    cells = [flat(records[f"cell_{index}"]) for index in range(len(layout.header))]
    date_at, *amounts_at = columns.typed_positions(layout, rules)
    row = {name: flat(records[name]) for name in ORIGIN}
    dates = read_dates(cells[date_at], source.date_order, rules)
    row |= zip(("order_date", "sale_time", "_late_fault", "_is_early"), dates, strict=True)
    row |= _amount([cells[index] for index in amounts_at], source.decimal_mark)
    # Where a derived value is null, what it is made from shows what is wrong.
    row["_date"] = pc.coalesce(cells[date_at], *(cells[at] for at in layout.dates_at[:1]))
    for n, (name, index) in enumerate(zip(("_first", "_second"), amounts_at, strict=False)):
        row[name] = pc.coalesce(cells[index], *(cells[at] for at in layout.amounts_at[n : n + 1]))
    row["_fault"] = _structural_fault(row, cells, source, rules)
    row |= _blanks(row, cells, layout, rules)
    if rules.filter:
        row |= _what_the_filter_tests(row, cells, layout, request)
    if source.marks_types or rules.derived:
        derived = range(len(cells) - len(rules.derived), len(cells))
        for index in {*layout.dates_at, *layout.amounts_at, *derived}:
            cells[index] = pc.utf8_ltrim(cells[index], text.TYPED)
    row["order_id"] = _order_id(columns.id_positions(layout, rules), cells, row["_file"])
    if rules.amount_per == "order":  # else all that lack an id would be one order
        is_none = pc.is_in(pc.utf8_lower(row["order_id"]), pa.array(["n/a", "-", "--", "null"]))
        row["order_id"] = pc.if_else(is_none, text.NO_TEXT, row["order_id"])
    if rules.order_id_columns and text.any_true(pc.match_substring(row["order_id"], "+")):
        is_rounded = text.matches(row["order_id"], _ROUNDED_ID)
        row["_late_fault"] = pc.if_else(is_rounded, fates.ROUNDED_ID, row["_late_fault"])
    row |= _currency(row, cells, layout, rules)
    others = columns.other_columns(layout, request)
    row |= {TEXT + name: text.or_null(cells[index]) for index, name in others.items()}
    row["_passes"] = literal(True, pa.bool_(), len(records))
    return aligned(pa.table(row), row_types(layout, request))


def _amount(cells: Cells, mark: str | None) -> Row:
    if len(cells) == 1:
        return dict(zip(("amount", "_currency"), amounts.read_amounts(cells[0], mark), strict=True))
    (units, first), (price, second) = (amounts.read_amounts(c, mark, amounts.FACTOR) for c in cells)
    row = {"_first_factor": units, "_second_factor": price, "_currency": pc.coalesce(second, first)}
    return row | {"amount": amounts.product(units, price), "sale_units": amounts.to_money(units)}


def _structural_fault(row: Row, cells: Cells, source: Source, rules: Rules) -> Array:
    """Finds empty rows, repeated titles and headers, and columns of one name that disagree."""
    layout, fault = source.layout, row["_fault"]
    for name in (rules.date_column, *rules.amount_columns):
        first, *repeats = (cells[index] for index in positions(layout.header, name))
        for other in repeats:
            differs = pc.not_equal(trimmed(first).fill_null(""), trimmed(other).fill_null(""))
            fault = pc.coalesce(fault, first_of([(differs, fates.DISAGREE)], len(fault)))
    if not (row["order_date"].null_count or source.preamble[1:]):
        return fault

    def letters(lines: Array) -> Array:
        return pc.utf8_lower(pc.replace_substring_regex(lines, r'[\s\x{a0}\x{feff}\x1a_",;|]+', ""))

    is_odd = pc.or_(row["order_date"].is_null(), row["amount"].is_null())
    known = letters(pa.array(["", "".join(layout.file_header), *source.preamble]))
    is_known = pc.is_in(letters(row["_text"].filter(is_odd)), known)
    is_title = pc.replace_with_mask(is_odd, is_odd, is_known)
    is_fatal = pc.is_in(fault, pa.array({*fates.FATAL, fates.CUT_IN_QUOTES} - {fates.CUT_OFF}))
    return pc.if_else(pc.and_not(is_title, is_fatal), fates.BLANK, fault)


def _blanks(row: Row, cells: Cells, layout: Layout, rules: Rules) -> Row:
    """Blank is not damaged. A derived value is blank only if what it is made from is."""
    no_date, no_amount = row["order_date"].is_null(), row["amount"].is_null()
    date_at, *amounts_at = columns.typed_positions(layout, rules)

    def all_blank(*at: int) -> Array:
        return reduce(pc.and_, (text.is_blank(cells[index]) for index in at))

    if text.any_true(no_date):
        no_date = pc.and_(no_date, all_blank(date_at, *layout.dates_at))
    is_product = amounts_at[1:] and not any(is_derived(n, rules) for n in rules.amount_columns)
    if text.any_true(no_amount) and is_product:  # one factor is blank, and neither is damaged
        first, second = map(all_blank, amounts_at)
        no_amount = pc.and_(pc.or_(first, second), pc.or_(first, row["_first_factor"].is_valid()))
        no_amount = pc.and_(no_amount, pc.or_(second, row["_second_factor"].is_valid()))
    elif text.any_true(no_amount):
        no_amount = pc.and_(no_amount, all_blank(*amounts_at, *layout.amounts_at))
    return {"_date_is_blank": no_date, "_amount_is_blank": no_amount}


def _what_the_filter_tests(row: Row, cells: Cells, layout: Layout, request: Request) -> Row:
    count, named = len(cells[0]), columns.filtered_columns(layout, request)
    date_at, *amounts_at = columns.typed_positions(layout, request.rules)
    is_void = np.zeros(count, bool)
    if set(named) & set(amounts_at):
        is_void |= flags(row["amount"].is_null()) & ~flags(row["_amount_is_blank"])
    if date_at in named:  # a heading may hold digits, but does not start with one
        is_damaged = text.matches(row["_date"], r"^\W*[0-9#]|^\pL{3,9}\W+[0-9]+\W+[0-9]+")
        is_void |= flags(row["order_date"].is_null()) & is_damaged
    found = {"_filter_is_void": pa.array(is_void)}
    if tested := [index for index in named if index not in (date_at, *amounts_at)]:
        blank = first_of([(text.is_blank(cells[i]), layout.header[i]) for i in tested], count)
        found["_tested"] = trimmed(cells[tested[0]])
        found["_tested_column"] = blank.fill_null(layout.header[tested[0]])
    return found


def _order_id(parts: list[int | None], cells: Cells, files: Array) -> Array:
    """Several parts are joined by `|`, with a backslash before any `|` or backslash in them."""
    texts = {n: files if at is None else trimmed(cells[at]) for n, at in enumerate(parts)}
    if len(texts) < 2:
        return texts.get(0, pa.nulls(len(files), pa.string()))
    escaped = (pc.replace_substring(t.fill_null(""), "\\", "\\\\") for t in texts.values())
    ids = pc.binary_join_element_wise(*(pc.replace_substring(t, "|", "\\|") for t in escaped), "|")
    is_filled = reduce(pc.or_, (t.is_valid() for n, t in texts.items() if parts[n] is not None))
    return pc.if_else(is_filled, ids, text.NO_TEXT)


def _currency(row: Row, cells: Cells, layout: Layout, rules: Rules) -> Row:
    files, count = text.spans(row["_source"].to_numpy()).values(), len(cells[0])

    def holds_currencies(values: Array, name: str) -> bool:
        first = (values[0].as_py() or "").strip().lower()  # spares most columns a longer look
        if re.search("[0-9]", first) or (len(first) > 4 and first not in rules.currency_names):
            return False
        found = set(pc.unique(values).drop_null().to_pylist()) - {name}
        return not names_a_product(name) and currencies.are_currencies(found, rules.currency_names)

    names = [rules.currency_column] if rules.currency_column else _CURRENCY_NAMES
    found = {index: cells[index] for name in names for index in positions(layout.header, name)}
    others = set(range(len(cells))) - {*columns.typed_positions(layout, rules), *found}
    for index in () if rules.currency_column else sorted(others):
        holds = [holds_currencies(cells[index][file], layout.header[index]) for file in files]
        if any(holds):
            mask = np.repeat(holds, [file.stop - file.start for file in files])
            found[index] = pc.if_else(mask, cells[index], text.NO_TEXT)
    if not (found or rules.currencies or row["_currency"].null_count < count):
        return {}

    def read(value: str) -> tuple[str | None, str | None]:
        shown = " ".join(word for word in value.split() if word != "--") or None
        return currencies.currency_of(value, rules.currencies, rules.currency_names), shown

    parts = row["_currency"], *found.values()
    written = pc.binary_join_element_wise(*parts, "\n", null_handling="replace")
    code, shown = text.by_value(written, read, pa.string(), pa.string())
    where = literal("\n".join(layout.header[index] for index in found) or None, pa.string(), count)
    return {"sale_currency": code, "_currency": shown, "_currency_columns": where}


def fate_of(rows: pa.Table, rules: Rules) -> Array:
    """Null for a row that is accepted, or else a name from `fates`."""
    row = {name: flat(rows[name]) for name in (*WORKING, *OURS)}
    passes = row["_passes"]
    is_left_out = pc.coalesce(pc.invert(passes), row["_amount_is_blank"])
    is_unlisted = row["sale_currency"].is_null() if rules.currencies else pa.array([False])
    cases = [
        (row["_fault"].is_valid(), row["_fault"]),
        (pc.and_not(is_left_out, row["_filter_is_void"].fill_null(False)), fates.FILTERED),
        (row["_late_fault"].is_valid(), row["_late_fault"]),
        (row["order_date"].is_null(), fates.DATE),
        (row["amount"].is_null(), fates.AMOUNT),
        (passes.is_null(), fates.FILTER_UNDECIDED),
        (is_unlisted, fates.CURRENCY),
    ]
    return first_of(cases, len(rows))
