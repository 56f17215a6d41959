"""Finds dated rows that are totals of other rows, and would count those twice.

Such rows stand out in one of four ways, and they sum the others. For example:

    2026-08-13,Tea,10.10
    2026-08-13,Cake,20.20
    2026-08-13,Total,30.30
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from fabric_assets.sales.job.contract import TOTAL_ROWS, Problem
from fabric_assets.sales.job.judging import advice
from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.judging.thinning import (
    HAS_A_TOTAL_WORD,
    TOTAL_WORD,
)
from fabric_assets.sales.job.names import names_an_id, shorten
from fabric_assets.sales.job.values.amounts import CENT
from fabric_assets.sales.job.values.text import Array, flags, matches

# How rows stand out: by a word such as in "Total Cash", by a label that says nothing
# but "Total", by a blank where others have a value, or by their place at a file's start
# or end.
Mark = Literal["word", "label", "blank", "place"]
_PATTERNS: dict[Mark, str] = {
    "word": HAS_A_TOTAL_WORD,
    "label": rf"(?i)^\W*{TOTAL_WORD}(?: (?:general|geral|sales|for .*))?\W*$",
}
_ANY_WORD = r"^\W*\pL{2}"

# Among few prices a sum might be chance. The weaker the mark, the more rows the sum
# must be of.
_LEAST_ROWS_SUMMED: dict[Mark, int] = {"label": 1, "place": 20}
_LEAST_ROWS_FOR_OTHER_MARKS = 3
_LEAST_ROWS_FOR_EACH_TOTAL = 1.5
_PRICES_THAT_RULE_OUT_CHANCE = 5  # different ones
_PRICES_LOOKED_AT = 1000
_NEVER_A_PRODUCT = r"(?i)^\W*(sub[- ]?|grand )totals?\W*$"


def find(day: DayRows) -> Problem | None:
    """The first set of rows that are totals, with the filter that would leave them out."""
    if TOTAL_ROWS in day.rules.allow:
        return None
    for is_marked, mark in _marked_rows(day):
        candidates = np.unique(day.files[is_marked])
        files = [
            file
            for file in candidates
            if _are_totals(day, file, is_marked, mark)
        ]
        if files:
            totals = np.flatnonzero(is_marked & np.isin(day.files, files))
            return _problem(day, totals, mark)
    return None


def _marked_rows(day: DayRows) -> Iterator[tuple[Array, Mark]]:
    """Each set of rows that stands out.

    Blanks come first, as a footer's tax has no label.
    """
    for cells in day.columns.values():
        if cells.null_count:
            yield flags(cells.is_null()), "blank"
    for cells in day.columns.values():
        labels = pc.unique(cells)
        for mark, pattern in _PATTERNS.items():
            labels = labels.filter(pc.match_substring_regex(labels, pattern))
            if len(labels):
                yield flags(pc.is_in(cells, labels)), mark
    yield _ends_that_sum_the_rest(day), "place"


def _ends_that_sum_the_rest(day: DayRows) -> Array:
    """A file's first or last row, if it is half of the file's sum or of the day's."""
    is_sum = np.zeros(len(day.amounts), bool)
    for file in day.spans.values():
        ends = [file.start, file.stop - 1]
        sums = [day.amounts[file].sum() + day.left_out[file].sum(), day.total]
        is_sum[ends] = np.isin(2 * day.amounts[ends], sums)
    return is_sum


def _are_totals(day: DayRows, file: int, is_marked: Array, mark: Mark) -> bool:
    """Whether the marked rows of one file are totals.

    A file of nothing but marked rows is a summary, and is set against the whole day.
    """
    is_summary = is_marked[day.spans[file]].all()
    span = slice(None) if is_summary else day.spans[file]
    is_marked = is_marked[span]
    amounts = day.amounts[span]
    totals = amounts[is_marked]
    sales = amounts[~is_marked]
    left_out = day.left_out[span]
    sum_of_sales = sales.sum() + left_out.sum()
    if not totals.any():
        return False
    if (
        mark in _PATTERNS
        and len(sales)
        and _are_labelled_beyond_doubt(day, span, is_marked)
    ):
        return True
    if _may_be_chance(sales, len(totals), mark):
        return False
    if is_summary and mark == "blank" and len(totals) >= len(sales):
        # A summary is shorter than what it sums, so this is a copy with other columns.
        return False
    if mark == "label" and _lack_what_sales_have(day, span, is_marked):
        return True

    are_sums = totals.sum() in (sum_of_sales, day.total - totals.sum())
    if not is_summary:
        are_sums = are_sums or _is_a_footer(
            totals,
            sum_of_sales,
            is_marked,
            mark,
        )
    if mark == "label":
        are_sums = are_sums or _are_subtotals(amounts, left_out, is_marked)
    if not are_sums:
        return False
    return mark == "place" or not _have_ids_of_their_own(day, span, is_marked)


def _are_labelled_beyond_doubt(
    day: DayRows,
    span: slice,
    is_marked: Array,
) -> bool:
    """Whether the labels alone say so, whatever the rows sum to.

    Example:
        `Subtotal` anywhere, or `Total sales` in the place of an order's number.
    """
    for column, cells in day.columns.items():
        labels = cells[span].filter(is_marked)
        if matches(labels, _NEVER_A_PRODUCT).all():
            return True
        if column in day.ids and names_an_id(column):
            is_numbered = matches(cells[span], "[0-9]")
            is_labelled = matches(labels, HAS_A_TOTAL_WORD).all()
            if is_labelled and np.array_equal(is_numbered, ~is_marked):
                return True
    return False


def _may_be_chance(sales: Array, count_of_totals: int, mark: Mark) -> bool:
    """Example: two teas at 2.00 beside a cake at 4.00."""
    for_other_marks = max(
        _LEAST_ROWS_FOR_OTHER_MARKS,
        _LEAST_ROWS_FOR_EACH_TOTAL * count_of_totals,
    )
    are_few = len(sales) < _LEAST_ROWS_SUMMED.get(mark, for_other_marks)
    prices = set(sales[:_PRICES_LOOKED_AT])
    return are_few and len(prices) < _PRICES_THAT_RULE_OUT_CHANCE


def _lack_what_sales_have(day: DayRows, span: slice, is_marked: Array) -> bool:
    """Example: every sale has a customer, and no row labelled "Total" has one."""
    for cells in day.columns.values():
        is_filled = flags(cells[span].is_valid())
        if is_filled[~is_marked].all() and not is_filled[is_marked].any():
            return True
    return False


def _is_a_footer(
    totals: Array,
    sum_of_sales: int,
    is_marked: Array,
    mark: Mark,
) -> bool:
    """Whether the marked rows are the last ones, and come to at least what the sales do.

    They may come to more, since a footer may include tax, or rows that are filtered
    out. A word alone says little, so then one of them must be the exact sum.
    """
    count_of_sales = np.count_nonzero(~is_marked)
    are_last = np.flatnonzero(is_marked)[0] == count_of_sales
    are_fewer = count_of_sales > max(1, len(totals))
    if mark == "word":
        reach_the_sum = sum_of_sales in totals
    else:
        reach_the_sum = totals.sum() >= sum_of_sales
    return bool(are_last and are_fewer and reach_the_sum and sum_of_sales > 0)


def _are_subtotals(amounts: Array, left_out: Array, is_marked: Array) -> bool:
    """Each marked row sums the sales just above it, or just below it, or all of them."""
    running_sum = np.cumsum(amounts * ~is_marked + left_out)
    sections = np.diff([0, *running_sum[is_marked], running_sum[-1]])
    above = sections[:-1]
    below = sections[1:]
    totals = amounts[is_marked]
    fits = [
        abs(totals - summed) < CENT
        for summed in (above, below, running_sum[-1])
    ]
    return bool(np.any(fits, axis=0).all())


def _have_ids_of_their_own(day: DayRows, span: slice, is_marked: Array) -> bool:
    """A sale has an order id like the others', whatever its product is called."""
    if not (day.ids and names_an_id(day.ids[0])):
        return False
    column = day.ids[0]
    ids = day.hashes(column)[span]
    has_digits = matches(day.rows[column][span], "[0-9]")
    is_shared = np.isin(ids[is_marked], ids[~is_marked])
    return bool(has_digits[is_marked].all() and not is_shared.any())


def _problem(day: DayRows, totals: Array, mark: Mark) -> Problem:
    """A filter is advised only by labels that these rows have, and no others."""
    file = day.files[totals[0]]
    what = "that seem to sum others"
    remedy = "take them out of the input"
    for column, cells in day.columns.items():
        labels = pc.unique(cells.take(totals))
        are_words = matches(labels, _PATTERNS.get(mark, _ANY_WORD)).all()
        if are_words and flags(pc.is_in(cells, labels)).sum() == len(totals):
            header = day.header_of(column, file)
            what = f"labelled as a total in '{shorten(header)}'"
            remedy = (
                f"set {advice.leaving_out(header, labels.tolist(), day.rules)}"
            )
    without_them = day.giving(day.amounts[totals].sum())
    return Problem(
        f"{day.name_of(file)}, from line {day.line_of(totals[0])}: {len(totals):,}"
        f" row(s) {what}. To leave them out{without_them}, {remedy}. If they are"
        f" sales{day.giving()}, set SALES_ALLOW={TOTAL_ROWS}.",
    )
