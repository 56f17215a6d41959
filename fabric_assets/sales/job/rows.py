"""Turns records into typed rows, and decides what becomes of each.

A row has raw_sales' own columns, the file's other columns as `text_<name>`, and
WORKING, which reaches no published file.
"""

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
from fabric_assets.sales.job.formats.source import (
    RECORD,
    ReadTask,
    Source,
    Sources,
)
from fabric_assets.sales.job.names import positions
from fabric_assets.sales.job.row_currencies import currency_columns
from fabric_assets.sales.job.values import amounts, text
from fabric_assets.sales.job.values.dates import INSTANT, read_dates
from fabric_assets.sales.job.values.text import (
    Array,
    first_of,
    flags,
    flat,
    literal,
    trimmed,
)

TEXT = "text_"
OURS = {
    "order_date": pa.date32(),
    "amount": amounts.MONEY,
    "order_id": pa.string(),
    "sale_time": INSTANT,
    "sale_units": amounts.MONEY,
    "sale_currency": pa.string(),
}
ORIGIN = {
    **RECORD,
    "_source": pa.int32(),
    # These two are filled in only where a setting needs them.
    "_file": pa.string(),
    "_file_day": pa.string(),
}
WORKING = {
    **ORIGIN,
    # As written. With a quantity and a price, the amount has a first and a second
    # factor.
    "_date": pa.string(),
    "_first": pa.string(),
    "_second": pa.string(),
    "_currency": pa.string(),
    "_currency_columns": pa.string(),
    "_first_factor": amounts.FACTOR,
    "_second_factor": amounts.FACTOR,
    "_late_fault": pa.string(),  # one that SALES_FILTER may leave out
    "_date_is_blank": pa.bool_(),
    "_amount_is_blank": pa.bool_(),
    "_passes": pa.bool_(),  # SALES_FILTER
    "_is_early": pa.bool_(),  # sold in the small hours
    # It tests a damaged value, which to it is null as a blank is.
    "_filter_is_void": pa.bool_(),
    "_tested": pa.string(),  # the value of the first text column that it names
    "_tested_column": pa.string(),  # the first of them that is blank, or else that one
}

_ROUNDED_ID = r"(^|\|)[0-9]([.,][0-9]+)?[eE]\+[0-9]+($|\|)"  # such as 7E+17
_NO_ID = ["n/a", "-", "--", "null"]
# A heading may hold digits, but does not start with one, or with a month's name and two
# numbers.
_DAMAGED_DATE = r"^\W*[0-9#]|^\pL{3,9}\W+[0-9]+\W+[0-9]+"
_NOT_LETTERS = r'[\s\x{a0}\x{feff}\x1a_",;|]+'
_BATCH_BYTES = 8 << 20

Cells = Sequence[Array]  # a column for each name in the layout's header
Arrays = dict[str, Array]


def text_columns(
    layouts: Iterable[Layout],
    request: Request,
) -> dict[str, pa.DataType]:
    """The types of the other columns that files of these layouts have."""
    types = {}
    for layout in layouts:
        for name in columns.other_columns(layout, request).values():
            types[TEXT + name] = pa.string()
    return types


def row_types(layout: Layout, request: Request) -> dict[str, pa.DataType]:
    """The types of all columns of a typed row."""
    return WORKING | OURS | text_columns([layout], request)


def aligned(rows: pa.Table, types: Mapping[str, pa.DataType]) -> pa.Table:
    """The rows with just these columns. One that they lack is null."""
    present = set(rows.column_names)
    return pa.table(
        {
            name: rows[name] if name in present else pa.nulls(len(rows), kind)
            for name, kind in types.items()
        },
    )


def records_of(
    task: ReadTask,
    sources: Sources,
    rules: Rules,
) -> Iterator[pa.Table]:
    """Reads a task's pieces in batches. Small files of one kind share a batch."""
    for _, pieces in groupby(task, lambda item: sources[item[0]].kind):
        waiting = []
        size = 0
        for number, piece in pieces:
            constants = _constants_of(number, sources[number], rules)
            for records in filter(len, sources[number].records(piece)):
                for name, value in constants.items():
                    column = literal(
                        value,
                        ORIGIN.get(name, pa.string()),
                        len(records),
                    )
                    records = records.append_column(name, column)
                waiting.append(records)
                size += records.nbytes
                if size > _BATCH_BYTES:
                    yield pa.concat_tables(waiting)
                    waiting = []
                    size = 0
        if waiting:
            yield pa.concat_tables(waiting)


def _constants_of(
    number: int,
    source: Source,
    rules: Rules,
) -> dict[str, object]:
    """What all of a file's records have: their origin, and a cell for each folder's value."""
    layout = source.layout
    needs_file = rules.needs_spark or None in columns.id_positions(
        layout,
        rules,
    )
    constants: dict[str, object] = {
        "_source": number,
        "_file": source.name if needs_file else None,
        "_file_day": source.file.day if needs_file else None,
    }
    for index, name in enumerate(
        layout.folder_columns,
        len(layout.file_header),
    ):
        constants[f"cell_{index}"] = source.file.folder_values[name]
    return constants


def typed(records: pa.Table, sources: Sources, request: Request) -> pa.Table:
    """Reads the date, amount, id and currency of records, whose sources must be of one kind."""
    source = sources[records["_source"][0].as_py()]
    layout = source.layout
    rules = request.rules
    cells = [
        flat(records[f"cell_{index}"]) for index in range(len(layout.header))
    ]

    row = {name: flat(records[name]) for name in ORIGIN}
    row |= _date(cells, source, rules)
    row |= _amount(cells, source, rules)
    row["_fault"] = _with_disagreements(row["_fault"], cells, layout, rules)
    row["_fault"] = _with_titles_as_blank(row, source)
    row["_date_is_blank"] = _date_is_blank(row, cells, layout, rules)
    row["_amount_is_blank"] = _amount_is_blank(row, cells, layout, rules)
    if rules.filter:
        row |= _what_the_filter_tests(row, cells, layout, request)

    if source.marks_types or rules.derived:
        derived_at = range(len(cells) - len(rules.derived), len(cells))
        for index in {*layout.dates_at, *layout.amounts_at, *derived_at}:
            cells[index] = pc.utf8_ltrim(cells[index], text.TYPED)
    row |= _order_id(row, cells, layout, rules)
    row |= currency_columns(
        row["_currency"],
        row["_source"],
        cells,
        layout,
        rules,
    )
    for index, name in columns.other_columns(layout, request).items():
        row[TEXT + name] = text.or_null(cells[index])
    row["_passes"] = literal(True, pa.bool_(), len(records))
    return aligned(pa.table(row), row_types(layout, request))


def _as_written(cells: Cells, index: int, made_from: Sequence[int]) -> Array:
    """Where a derived value is null, what it is made from shows what is wrong."""
    return pc.coalesce(
        cells[index],
        *(cells[source] for source in made_from[:1]),
    )


def _date(cells: Cells, source: Source, rules: Rules) -> Arrays:
    date_at = columns.typed_positions(source.layout, rules)[0]
    dates, times, faults, are_early = read_dates(
        cells[date_at],
        source.date_order,
        rules,
    )
    return {
        "order_date": dates,
        "sale_time": times,
        "_late_fault": faults,
        "_is_early": are_early,
        "_date": _as_written(cells, date_at, source.layout.dates_at),
    }


def _amount(cells: Cells, source: Source, rules: Rules) -> Arrays:
    _, first_at, *second_at = columns.typed_positions(source.layout, rules)
    made_from = source.layout.amounts_at
    mark = source.decimal_mark
    first = _as_written(cells, first_at, made_from)
    if not second_at:
        amount, currency = amounts.read_amounts(cells[first_at], mark)
        return {"amount": amount, "_currency": currency, "_first": first}

    units, beside_units = amounts.read_amounts(
        cells[first_at],
        mark,
        amounts.FACTOR,
    )
    price, beside_price = amounts.read_amounts(
        cells[second_at[0]],
        mark,
        amounts.FACTOR,
    )
    return {
        "amount": amounts.product(units, price),
        "sale_units": amounts.to_money(units),
        "_currency": pc.coalesce(beside_price, beside_units),
        "_first": first,
        "_second": _as_written(cells, second_at[0], made_from[1:]),
        "_first_factor": units,
        "_second_factor": price,
    }


def _with_disagreements(
    faults: Array,
    cells: Cells,
    layout: Layout,
    rules: Rules,
) -> Array:
    """Adds a fault where two date or amount columns of one name differ."""
    for name in (rules.date_column, *rules.amount_columns):
        first, *repeats = (
            cells[index] for index in positions(layout.header, name)
        )
        for other in repeats:
            differs = pc.not_equal(
                trimmed(first).fill_null(""),
                trimmed(other).fill_null(""),
            )
            faults = pc.coalesce(
                faults,
                first_of([(differs, fates.DISAGREE)], len(faults)),
            )
    return faults


def _with_titles_as_blank(row: Arrays, source: Source) -> Array:
    """The rows' faults, in which empty rows and repeated titles and headers are blank."""
    faults = row["_fault"]
    has_titles = len(source.preamble) > 1
    if not (row["order_date"].null_count or has_titles):
        return faults

    known_lines = ["", "".join(source.layout.file_header), *source.preamble]
    is_no_sale = pc.or_(row["order_date"].is_null(), row["amount"].is_null())
    lines = _letters_of(row["_text"].filter(is_no_sale))
    is_known = pc.is_in(lines, _letters_of(pa.array(known_lines)))
    is_title = pc.replace_with_mask(is_no_sale, is_no_sale, is_known)
    fatal = {*fates.FATAL, fates.CUT_IN_QUOTES} - {fates.CUT_OFF}
    is_fatal = pc.is_in(faults, pa.array(fatal))
    return pc.if_else(pc.and_not(is_title, is_fatal), fates.BLANK, faults)


def _letters_of(lines: Array) -> Array:
    return pc.utf8_lower(pc.replace_substring_regex(lines, _NOT_LETTERS, ""))


def _all_blank(cells: Cells, places: Iterable[int]) -> Array:
    return reduce(pc.and_, (text.is_blank(cells[index]) for index in places))


def _date_is_blank(
    row: Arrays,
    cells: Cells,
    layout: Layout,
    rules: Rules,
) -> Array:
    """Blank is not damaged. A derived date is blank only if what it is made from is."""
    has_none = row["order_date"].is_null()
    if not text.any_true(has_none):
        return has_none
    date_at = columns.typed_positions(layout, rules)[0]
    return pc.and_(has_none, _all_blank(cells, [date_at, *layout.dates_at]))


def _amount_is_blank(
    row: Arrays,
    cells: Cells,
    layout: Layout,
    rules: Rules,
) -> Array:
    """Of a quantity and a price, one must be blank, and neither may be damaged."""
    has_none = row["amount"].is_null()
    if not text.any_true(has_none):
        return has_none
    _, *amounts_at = columns.typed_positions(layout, rules)
    is_any_derived = any(
        is_derived(name, rules) for name in rules.amount_columns
    )
    if len(amounts_at) == 1 or is_any_derived:
        return pc.and_(
            has_none,
            _all_blank(cells, [*amounts_at, *layout.amounts_at]),
        )

    no_quantity = text.is_blank(cells[amounts_at[0]])
    no_price = text.is_blank(cells[amounts_at[1]])
    conditions = [
        has_none,
        pc.or_(no_quantity, no_price),
        pc.or_(no_quantity, row["_first_factor"].is_valid()),
        pc.or_(no_price, row["_second_factor"].is_valid()),
    ]
    return reduce(pc.and_, conditions)


def _what_the_filter_tests(
    row: Arrays,
    cells: Cells,
    layout: Layout,
    request: Request,
) -> Arrays:
    """So that a filter hides no damaged value, and a message can say what it turned down."""
    count = len(cells[0])
    named = columns.filtered_columns(layout, request)
    date_at, *amounts_at = columns.typed_positions(layout, request.rules)

    is_void = np.zeros(count, bool)
    if set(named) & set(amounts_at):
        is_void |= flags(row["amount"].is_null()) & ~flags(
            row["_amount_is_blank"],
        )
    if date_at in named:
        is_damaged = text.matches(row["_date"], _DAMAGED_DATE)
        is_void |= flags(row["order_date"].is_null()) & is_damaged
    tested = {"_filter_is_void": pa.array(is_void)}

    text_at = [index for index in named if index not in (date_at, *amounts_at)]
    if text_at:
        blanks = [
            (text.is_blank(cells[index]), layout.header[index])
            for index in text_at
        ]
        tested["_tested"] = trimmed(cells[text_at[0]])
        tested["_tested_column"] = first_of(blanks, count).fill_null(
            layout.header[text_at[0]],
        )
    return tested


def _order_id(
    row: Arrays,
    cells: Cells,
    layout: Layout,
    rules: Rules,
) -> Arrays:
    """The id, and a fault where a spreadsheet has rounded it."""
    ids = _joined_id(columns.id_positions(layout, rules), cells, row["_file"])
    # Else all that lack an id would be one order.
    if rules.amount_per == "order":
        is_none = pc.is_in(pc.utf8_lower(ids), pa.array(_NO_ID))
        ids = pc.if_else(is_none, text.NO_TEXT, ids)
    faults = row["_late_fault"]
    if rules.order_id_columns and text.any_true(pc.match_substring(ids, "+")):
        faults = pc.if_else(
            text.matches(ids, _ROUNDED_ID),
            fates.ROUNDED_ID,
            faults,
        )
    return {"order_id": ids, "_late_fault": faults}


def _joined_id(
    places: list[int | None],
    cells: Cells,
    file_names: Array,
) -> Array:
    """Several parts are joined by `|`, with a backslash before any `|` or backslash in them."""
    parts = [
        file_names if index is None else trimmed(cells[index])
        for index in places
    ]
    if not parts:
        return pa.nulls(len(file_names), pa.string())
    if len(parts) == 1:
        return parts[0]
    ids = pc.binary_join_element_wise(*map(_escaped, parts), "|")
    in_the_file = (
        part
        for part, index in zip(parts, places, strict=True)
        if index is not None
    )
    is_filled = reduce(pc.or_, (part.is_valid() for part in in_the_file))
    return pc.if_else(is_filled, ids, text.NO_TEXT)


def _escaped(part: Array) -> Array:
    part = pc.replace_substring(part.fill_null(""), "\\", "\\\\")
    return pc.replace_substring(part, "|", "\\|")


def fate_of(rows: pa.Table, rules: Rules) -> Array:
    """What becomes of each row: null if it is accepted, or else a name from `fates`."""
    row = {name: flat(rows[name]) for name in (*WORKING, *OURS)}
    passes = row["_passes"]
    is_left_out = pc.coalesce(pc.invert(passes), row["_amount_is_blank"])
    is_filtered = pc.and_not(
        is_left_out,
        row["_filter_is_void"].fill_null(False),
    )
    is_unlisted = (
        row["sale_currency"].is_null()
        if rules.currencies
        else pa.array([False])
    )
    cases = [
        (row["_fault"].is_valid(), row["_fault"]),
        (is_filtered, fates.FILTERED),
        (row["_late_fault"].is_valid(), row["_late_fault"]),
        (row["order_date"].is_null(), fates.DATE),
        (row["amount"].is_null(), fates.AMOUNT),
        (passes.is_null(), fates.FILTER_UNDECIDED),
        (is_unlisted, fates.CURRENCY),
    ]
    return first_of(cases, len(rows))
