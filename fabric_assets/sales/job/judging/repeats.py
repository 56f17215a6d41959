"""Finds sales that a day holds twice, in two files or in one, and says what to do about it.

Shops sell the same things at the same prices, so equal rows alone prove nothing. What
does is more agreement than chance gives, or agreement in everything that could tell two
sales apart.
"""

from collections.abc import Iterator

import numpy as np

from fabric_assets.sales.job.contract import (
    REPEATED_ROWS,
    SHARED_ORDER_IDS,
    Problem,
)
from fabric_assets.sales.job.judging import repeated_orders, repeated_rows
from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.judging.exports import Pair, files_that_share
from fabric_assets.sales.job.values.text import Array, all_differ, mixed

_LEAST_RUN_OF_WHOLE_ROWS = 5
# Where other columns have moved on, and so cannot help.
_LEAST_RUN_OF_TIMES_AND_AMOUNTS = 12


def find(day: DayRows) -> Problem | None:
    """The first repeat that any rule finds, or else ids that two files use for different orders."""
    if REPEATED_ROWS not in day.rules.allow:
        for first, second in _repeats(day):
            return _problem(day, first, second)
    if SHARED_ORDER_IDS not in day.rules.allow:
        return _shared_ids(day)
    return None


def find_at_ends(ends: DayRows) -> Problem | None:
    """An overlap that is too short to show in the sample of a large day."""
    if REPEATED_ROWS in ends.rules.allow:
        return None
    rows = mixed(ends.minutes, ends.amounts, ends.details(ends.text_columns))
    for first, second in repeated_rows.overlapping(
        ends,
        rows,
        _LEAST_RUN_OF_WHOLE_ROWS,
    ):
        return _problem(ends, first, second)
    return None


def _repeats(day: DayRows) -> Iterator[Pair]:
    sales = mixed(day.minutes, day.amounts, day.details(day.ids[:1]))
    all_have_ids = day.ids and not day.rows[day.ids[0]].null_count
    if all_have_ids and all_differ(sales):  # then no two rows are equal
        yield from repeated_orders.find(day)
        return
    rows = mixed(day.minutes, day.amounts, day.details(day.columns))
    yield from repeated_rows.doubled(day, rows)
    yield from repeated_orders.find(day)
    yield from repeated_rows.copied(day, rows)
    yield from repeated_rows.continued(day, rows)
    yield from repeated_rows.overlapping(day, rows, _LEAST_RUN_OF_WHOLE_ROWS)
    if not day.ids:
        yield from repeated_rows.overlapping(
            day,
            sales,
            _LEAST_RUN_OF_TIMES_AND_AMOUNTS,
        )


def _problem(day: DayRows, first: Array, second: Array) -> Problem:
    """`first` and `second` are the rows that repeat each other."""
    file = int(day.files[first[0]])
    other_file = int(day.files[second[0]])
    wholly_repeated = [
        number
        for number, rows in [(file, first), (other_file, second)]
        if len(rows) == np.sum(day.files == number)
    ]
    # The newer export may have cancelled an order, which a filter then hides from these
    # rules.
    may_hide_cancellations = day.rules.filter and not wholly_repeated
    is_known = (
        day.is_whole
        and day.rules.amount_per != "order"
        and not may_hide_cancellations
    )

    names = sorted([day.name_of(file), day.name_of(other_file)])
    what = f"{' and '.join(names)} repeat each other"
    instead = ""
    if file == other_file:
        what = f"{names[0]} repeats its own rows"
        remedy = "Export the file again"
    elif len(wholly_repeated) == 1:
        [contained] = wholly_repeated
        [containing] = {file, other_file} - {contained}
        remedy = _removing(day, contained, containing)
        without_it = day.giving(
            day.amounts[day.spans[containing]].sum(),
            is_known=is_known,
        )
        instead = (
            " If it is a correction that drops sales, remove the other"
            f" instead{without_it}."
        )
    elif wholly_repeated:
        remedy = "Remove the older file"
    else:
        remedy = "Take the newer file's orders out of the older"
    if wholly_repeated and not day.sources[wholly_repeated[0]].file.day:
        instead += (
            " From a file with days that the other lacks, take out only the shared"
            " days."
        )

    at_least = "" if day.is_whole else "at least "
    example = _example(day, first, second)
    count = min(len(first), len(second))
    once = day.giving(
        day.amounts[first].sum(),
        day.amounts[second].sum(),
        is_known=is_known,
    )
    return Problem(
        f"{what}: {at_least}{count:,} row(s) would count twice, such as {example}."
        f" {remedy}{once}.{instead} If they really are different sales{day.giving()},"
        f" set SALES_ALLOW={REPEATED_ROWS}.",
    )


def _example(day: DayRows, first: Array, second: Array) -> str:
    """One row of the first export, and the row of the second that is most like it."""
    row = first.min()
    columns = (day.minutes, day.amounts, *map(day.hashes, day.columns))
    likeness = sum(values[second] == values[row] for values in columns)
    other = second[np.argmax(likeness)]
    if day.files[row] == day.files[other]:
        return f"lines {day.line_of(row)} and {day.line_of(other)}"
    places = (
        f"line {day.line_of(one)} of {day.name_of(day.files[one])}"
        for one in (row, other)
    )
    return " and ".join(places)


def _removing(day: DayRows, contained: int, containing: int) -> str:
    def saved_at(file: int) -> float:
        return day.sources[file].path.stat().st_mtime

    older = (
        "the older file, "
        if saved_at(contained) <= saved_at(containing)
        else ""
    )
    return f"Remove {older}{day.name_of(contained)}, all of whose sales are in the other"


def _shared_ids(day: DayRows) -> Problem | None:
    """Where orders are counted by id, two files must not use one id for different orders.

    Example:
        Lisbon's and Madrid's files, in which the receipts both start at 1.
    """
    if not day.rules.order_id_columns:
        return None
    # A refund may come in another file.
    ids = day.hashes("order_id") * (day.amounts >= 0)
    # One order may be cut in two where an export goes on in the next file.
    may_share = 0 if day.rules.amount_per == "order" else 1
    for pair in files_that_share(day, ids):
        ours, theirs = (np.setdiff1d(ids[rows], np.uint64(0)) for rows in pair)
        count = len(np.intersect1d(ours, theirs))
        is_most_of_a_file = count * 2 > min(len(ours), len(theirs))
        if count > may_share or is_most_of_a_file:
            names = sorted(day.name_of(day.files[rows[0]]) for rows in pair)
            return Problem(
                f"{' and '.join(names)} use {count:,} of the same order ids, which"
                " would count two orders as one. If one file is a second export,"
                " remove the older. If ids restart in each file, name several columns"
                " in SALES_ORDER_ID_COLUMN, such as shop,receipt or"
                " source_file,receipt. If an order's lines really are spread over"
                f" files, set SALES_ALLOW={SHARED_ORDER_IDS}.",
            )
    return None
