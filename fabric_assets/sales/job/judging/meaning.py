"""Rules about what a day's amounts mean: totals, signs in a column, and whole orders' amounts."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from fabric_assets.sales.job.contract import TOTAL_ROWS, UNSIGNED_AMOUNTS, Problem
from fabric_assets.sales.job.judging import advice
from fabric_assets.sales.job.judging.evidence import Day
from fabric_assets.sales.job.names import named_in, names_an_id, shorten
from fabric_assets.sales.job.values import text
from fabric_assets.sales.job.values.amounts import in_millionths, read_amounts
from fabric_assets.sales.job.values.text import Array, flags

TOTAL_WORD = "(?:grand |daily |day |sub[- ]?)?(?:totals?|totaa?le?|sum|[a-z]*summe|soma|gesamt)"
Sign = Literal["word", "label", "blank", "place"]
_LABELS: dict[Sign, str] = {
    "word": rf"(?i)^\W*{TOTAL_WORD}\b|\b{TOTAL_WORD}\W*$",  # such as "Total Cash"
    "label": rf"(?i)^\W*{TOTAL_WORD}(?: (?:general|geral|sales|for .*))?\W*$",
}
SURE_BITS = 5.6  # a chance of 1 in 50
_KIND_NAME, _PERSON_NAME = "typ|kind|_ind|_[hdk]_[hdk]$", "customer|client|kunde|member|user"
_CENT = 10_000
_SIDES = "s/h,d/c,h/d,k/d,c/db,+/-,dr/cr,dbit/crdt,debit/credit,soll/haben,debe/haber,af/bij"
_SIDES += ",débito/crédito,débit/crédit,dare/avere,sale/refund,sale/return,invoice/credit note"
_SIDE_NAME = r"soll|_(s_?h|d_?c|c_?d|dr_?cr|cr_?dr|sign|side|sens|direction)($|_)|it_(or_)?[cd]"
_PRICE_NAME = "^(?!.*(total|order)).*(price|prec[io]|prix|preis|prezzo)"
_CARD_NAME = "pay|paid|pag|card|cart|tarjeta|tender|method|funding|zahl"


def total_rows(day: Day) -> Problem | None:
    """Rows are totals if they stand out and sum others, or have a label and lack what sales do."""
    for is_odd, sign in () if TOTAL_ROWS in day.rules.allow else _odd_rows(day):
        if files := [f for f in np.unique(day.files[is_odd]) if _are_totals(day, f, is_odd, sign)]:
            found = np.flatnonzero(is_odd & np.isin(day.files, files))
            what, remedy = "that seem to sum others", "take them out of the input"
            for column, cells in day.columns.items():
                labels, name = pc.unique(cells.take(found)), day.header_of(column, files[0])
                are_words = text.matches(labels, _LABELS.get(sign, r"^\W*\pL{2}")).all()
                if are_words and flags(pc.is_in(cells, labels)).sum() == len(found):
                    what = f"labelled as a total in '{shorten(name)}'"
                    remedy = f"set {advice.leaving_out(name, labels.tolist(), day.rules)}"
            return Problem(
                f"{day.name_of(files[0])}, from line {day.rows['_line'][found[0]]}: {len(found):,} "
                f"row(s) {what}. To leave them out{day.giving(day.amounts[found].sum())}, {remedy}."
                f" If they are sales{day.giving()}, set SALES_ALLOW={TOTAL_ROWS}."
            )
    return None


def _odd_rows(day: Day) -> Iterator[tuple[Array, Sign]]:
    """Each set of rows that stands out. Blanks come first, as a footer's tax has no label."""
    yield from ((flags(c.is_null()), "blank") for c in day.columns.values() if c.null_count)
    for column in day.columns.values():
        labels = pc.unique(column)
        for sign, pattern in _LABELS.items():
            if len(labels := labels.filter(pc.match_substring_regex(labels, pattern))):
                yield flags(pc.is_in(column, labels)), sign
    is_sum = np.zeros(len(day.amounts), bool)
    for span in day.spans.values():
        ends = [span.start, span.stop - 1]
        is_sum[ends] = np.isin(2 * day.amounts[ends], [day.amounts[span].sum(), day.total])
    yield is_sum, "place"


def _are_totals(day: Day, file: int, is_odd: Array, sign: Sign) -> bool:
    is_summary = is_odd[span := day.spans[file]].all()  # such a file is set against the whole day
    span = slice(None) if is_summary else span
    amounts, is_odd, odd = day.amounts[span], is_odd[span], np.flatnonzero(is_odd[span])
    others, own = amounts[~is_odd], amounts[is_odd]
    # Among few prices a sum might be chance, and so it must be one of more rows.
    least = {"label": 1, "place": 20}.get(sign, max(3, 1.5 * len(odd)))
    if not own.any() or (len(others) < least and len(set(others[:1000])) < 5):
        return False
    # A footer may include tax, or rows that are filtered out.
    is_footer = odd[0] == len(others) > max(1, len(odd)) and sign != "word" and not is_summary
    are_sums = own.sum() in (others.sum(), day.total - own.sum())
    are_sums = are_sums or (is_footer and own.sum() >= others.sum() > 0)
    if sign == "label":
        filled = (flags(column[span].is_valid()) for column in day.columns.values())
        if any(has[~is_odd].all() and not has[odd].any() for has in filled):
            return True  # they lack what every sale has
        sections = np.diff(np.append(0, np.cumsum(amounts * ~is_odd))[[0, *odd, -1]])
        is_sum = [abs(own - part) < _CENT for part in (sections[:-1], sections[1:], others.sum())]
        are_sums = are_sums or np.any(is_sum, axis=0).all()
    for column in filter(names_an_id, day.ids[:1] if are_sums and sign != "place" else ()):
        ids, has_digits = day.hashes(column)[span], text.matches(day.rows[column][span], "[0-9]")
        if has_digits[odd].all() and not np.isin(ids[odd], ids[~is_odd]).any():
            return False  # a sale has an order id of its own, like the others'
    return bool(are_sums)


def unsigned_amounts(day: Day) -> Problem | None:
    """A column that says debit or credit needs amounts with signs."""
    rules, file = day.rules, day.files[0]
    for column in () if UNSIGNED_AMOUNTS in rules.allow else day.text_columns:
        name = day.header_of(column, file)
        if len(pc.unique(day.rows[column][:100])) > 5 or named_in(rules.sql, [name]):
            continue
        written = pc.utf8_lower(pc.utf8_trim(day.rows[column], " ."))
        values = set(pc.unique(written).drop_null().tolist())
        for sides in (set(pair.split("/")) for pair in _SIDES.split(",") if 0 < len(values) < 4):
            has_both = sides <= values and (len(min(sides)) > 1 or re.search(_KIND_NAME, column))
            is_named = values <= sides and re.search(_SIDE_NAME, column)
            if not (is_named or (has_both and not re.search(_CARD_NAME, column))):
                continue
            parts = {side: day.amounts[flags(pc.equal(written, side))] for side in sorted(sides)}
            if all(np.sign(part).sum() >= 0 for part in parts.values()):
                said = f"{day.name_of(file)}: '{shorten(name)}' says debit or credit, and the "
                said += "amounts do not. "
                for side, part in parts.items():
                    total = day.giving(2 * part.sum(), is_known=day.is_whole)
                    setting = advice.negating(name, side, values - {side}, (part < 0).any(), rules)
                    said += f"If '{side.title()}' is a refund{total}, set {setting}. "
                return Problem(f"{said}If it is no sign, set SALES_ALLOW={UNSIGNED_AMOUNTS}.")
    return None


def order_amounts(day: Day) -> tuple[float, Problem | None]:
    """How far the day shows, in bits, that its amounts are whole orders'; and what to say then."""
    ids = () if day.rules.amount_per or day.rules.amount_columns[1:] else day.ids
    return next((found for column in ids if (found := _by_order(day, column))[0]), (0, None))


def _by_order(day: Day, column: str) -> tuple[float, Problem | None]:
    # A refund under the order's id says nothing either way, nor does a free order.
    rows = np.flatnonzero((day.hashes(column) != 0) & (day.amounts > 0))
    if text.all_differ(keys := text.mixed(day.files, day.hashes(column), day.minutes)[rows]):
        return 0, None
    _, firsts, orders, sizes = np.unique(keys, True, True, True)
    # A guess at the id needs its lines to stand together, or to have one time.
    is_id = day.has_times or (names_an_id(column) and not re.search(_PERSON_NAME, column))
    if not (is_id or np.count_nonzero(np.diff(keys)) < len(sizes)):
        return 0, None

    def spread(values: Array) -> Array:  # of each order's lines, from its first
        return np.bincount(orders, np.abs(values[rows] - values[rows][firsts][orders]))

    amounts, has_own = day.amounts[rows[firsts]], spread(day.amounts) > 0
    numbers = dict(_numbers(day)) if 2 * has_own.sum() < np.sum(sizes > 1) else {}
    # Lines that are equal, even if they are numbered, are equal sales.
    counters = {n for n in numbers if np.all(spread(numbers[n]) == sizes * (sizes - 1) / 2)}
    repeats = (spread(day.details({*day.text_columns} - counters)) > 0) & ~has_own
    if repeats.sum() <= 9 * has_own.sum():
        return -SURE_BITS * has_own.sum(), None
    _, kinds, counts = np.unique(amounts, return_inverse=True, return_counts=True)
    chances = np.maximum((counts[kinds] - 1) / max(len(amounts) - 1, 1), 0.01)[repeats]
    # A line's value may be a column of its own, or a quantity times a price.
    products = (a * b for a, b in combinations(list(numbers.values())[:10], 2))
    sums = (np.bincount(orders, line[rows]) * 1e6 for line in (*numbers.values(), *products))
    if any(np.mean(np.abs(summed - amounts)[repeats] < _CENT) > 0.5 for summed in sums):
        chances[:] = 1e-9
    elif any(re.search(_PRICE_NAME, n) and not spread(numbers[n])[repeats].any() for n in numbers):
        return 0, None  # the lines have one price, and so rightly one amount
    source, surplus = day.files[rows[firsts][repeats][0]], (amounts * (sizes - 1)).sum()
    with_id = f" and SALES_ORDER_ID_COLUMN={shorten(day.header_of(column, source))}"
    return -np.log2(chances).sum(), Problem(
        f"{day.name_of(source)} has the same amount on each line of an order. If it is the order's "
        f"total, set SALES_AMOUNT_PER=order{with_id * (not day.rules.order_id_columns)} to count "
        f"it once{day.giving(surplus, is_known=day.is_whole and not has_own.any())}. Where other "
        "shops or refunds use the same ids, name what tells them apart too, as in shop,receipt. "
        f"If each line has an amount of its own{day.giving()}, set SALES_AMOUNT_PER=line."
    )


def _numbers(day: Day) -> Iterator[tuple[str, Array]]:
    for name, cells in ((name, text.flat(day.rows[name])) for name in day.text_columns):
        if re.fullmatch(r"\D{0,4}[0-9][0-9.,' ]*\D{0,4}", cells[0].as_py() or "0"):
            for found in (read_amounts(cells, mark)[0] for mark in ".,"):
                if found.null_count == cells.null_count:
                    yield name, in_millionths(found) / 1e6
                    break
