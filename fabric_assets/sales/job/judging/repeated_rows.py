"""Finds rows that a day holds twice, unchanged. These rules need no order id.

Each takes `rows`, a hash of each row's content, and gives pairs of row numbers.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.judging.exports import (
    Pair,
    exports_that_share,
    files_that_share,
    rows_of_shared_ids,
)
from fabric_assets.sales.job.values.text import Array, all_differ, mixed

_LEAST_PAIRED_ROWS = 12
_PAIRS_FOR_EACH_ODD_REPEAT = 50
# The share of a file's different rows that must come in pairs. An id makes a pair
# rarer.
_PAIRED_SHARE_WITHOUT_IDS = 0.95
_PAIRED_SHARE_OF_ORDERS_WITH_LINES = 0.5
_PAIRED_SHARE_OF_SINGLE_SALES = 0.02

_LEAST_ONE_OFF_ROWS = 8
_LEAST_SHARE_OF_ONE_OFF_ROWS = 0.75  # of the smaller file
_ROWS_FOR_ONE_DIFFERENCE = 20  # a longer file is a copy even if one row differs

_LEAST_MINUTES_CONTINUED = 2  # two shops' first sales may well be the same

_RUN_WIDTHS = (
    5,
    10,
    20,
    40,
    80,
)  # so many rows together serve as an id. Each doubles the last
_SURE_RUN = 50  # a longer one repeats, wherever in the exports it lies
# Within one file and minute, a few rows may be a second round, or chance if they are
# further down.
_LEAST_RUN_FROM_THE_TOP = 12
_LEAST_RUN_FURTHER_DOWN = 30
# Of their length. Nearer ones are a pattern such as tea, bun, tea.
_LEAST_DISTANCE_OF_RUNS = 0.8


def doubled(day: DayRows, rows: Array) -> Iterator[Pair]:
    """A file that was loaded twice, and perhaps sorted, has each row 2, 4, ... times.

    Real repeat purchases also give 3 and 5.
    """
    for file in day.spans.values():
        _, counts = np.unique(rows[file], return_counts=True)
        is_paired = counts % 2 == 0
        paired = np.count_nonzero(is_paired)
        odd_repeats = np.count_nonzero((counts > 1) & ~is_paired)
        looks_loaded_twice = (
            paired >= _LEAST_PAIRED_ROWS
            and paired
            >= _least_paired_share(day, file, len(counts)) * len(counts)
            and paired >= _PAIRS_FOR_EACH_ODD_REPEAT * odd_repeats
            and counts.min() <= 2
        )
        if looks_loaded_twice:
            by_content = rows[file].argsort(kind="stable")
            in_pairs = file.start + by_content[np.repeat(is_paired, counts)]
            yield in_pairs[::2], in_pairs[1::2]


def _least_paired_share(
    day: DayRows,
    file: slice,
    different_rows: int,
) -> float:
    has_ids = "order_id" in day.ids or (day.ids and day.has_times)
    if not has_ids:
        return _PAIRED_SHARE_WITHOUT_IDS
    different_ids = len(np.unique(day.hashes(day.ids[0])[file]))
    if different_ids == different_rows:
        return _PAIRED_SHARE_OF_SINGLE_SALES
    return _PAIRED_SHARE_OF_ORDERS_WITH_LINES


def copied(day: DayRows, rows: Array) -> Iterator[Pair]:
    """Two files that are equal but for a row, or that share most of their one-off rows.

    Example:
        `x.csv` and `x (1).csv`, in which the rows are sorted in another way.
    """
    whole_files = [
        np.full_like(rows[file], rows[file].sum())
        for file in day.spans.values()
    ]
    equal_files = files_that_share(day, np.concatenate(whole_files))
    _, kinds = np.unique(rows, return_inverse=True)
    for first, second in chain(equal_files, files_that_share(day, rows)):
        # How often it has each kind of row.
        ours = np.bincount(kinds[first], minlength=len(rows))
        theirs = np.bincount(kinds[second], minlength=len(rows))
        once_in_each = np.sum(ours * theirs == 1)
        smaller = min(len(first), len(second))
        enough = max(
            _LEAST_ONE_OFF_ROWS,
            _LEAST_SHARE_OF_ONE_OFF_ROWS * smaller,
        )
        differences_allowed = 1 if len(first) > _ROWS_FOR_ONE_DIFFERENCE else 0
        if (
            once_in_each >= enough
            or np.abs(ours - theirs).sum() <= differences_allowed
        ):
            yield (
                first[theirs[kinds[first]] > 0],
                second[ours[kinds[second]] > 0],
            )


def continued(day: DayRows, rows: Array) -> Iterator[Pair]:
    """A file that starts or ends with all of another's rows, times included.

    Example:
        An export of a morning's three sales, and the whole day's.
    """
    if not day.has_times:
        return
    for pair in files_that_share(day, rows):
        shorter, longer = sorted(pair, key=len)
        if len(set(day.minutes[shorter])) < _LEAST_MINUTES_CONTINUED:
            continue
        for end in (longer[: len(shorter)], longer[-len(shorter) :]):
            if np.array_equal(rows[shorter], rows[end]):
                yield shorter, end


def overlapping(day: DayRows, rows: Array, least: int) -> Iterator[Pair]:
    """Two exports of which all that they share is one run of at least `least` rows.

    Example:
        A noon export, and the night's, which begins with the same rows.
    """
    keys = mixed(*(np.roll(rows, -shift) for shift in range(_RUN_WIDTHS[0])))
    for width in _RUN_WIDTHS:
        file_of_last_row = np.append(day.files, [-1] * width)[width - 1 : -1]
        is_within_a_file = file_of_last_row == day.files
        ids = keys * is_within_a_file
        if all_differ(ids[is_within_a_file]):
            return
        for exports in exports_that_share(day, ids, ids):
            starts, other_starts = rows_of_shared_ids(ids, exports)
            run = np.arange(starts[0], starts[-1] + width)
            other_run = np.arange(other_starts[0], other_starts[-1] + width)
            is_pattern = other_run[0] - run[0] < _LEAST_DISTANCE_OF_RUNS * len(
                run,
            )
            is_varied = np.ptp(rows[run]) > 0
            is_telling = is_varied and not is_pattern
            is_sure = is_telling and _is_long_enough(
                day,
                exports,
                (run, other_run),
                least,
            )
            if is_sure and np.array_equal(rows[run], rows[other_run]):
                yield run, other_run
        keys = mixed(keys, np.roll(keys, -width))


def _is_long_enough(
    day: DayRows,
    exports: Pair,
    runs: Pair,
    least: int,
) -> bool:
    """A short run counts only if one export starts with it, and one ends with it."""
    first, second = exports
    run, other_run = runs
    if len(run) > _SURE_RUN:
        return True
    is_at_a_start = run[0] == first[0] or other_run[0] == second[0]
    is_at_an_end = run[-1] >= first[-1] or other_run[-1] == second[-1]
    is_in_one_file = day.files[run[0]] == day.files[other_run[0]]
    if is_in_one_file and not np.ptp(day.minutes[run]):
        least = (
            _LEAST_RUN_FROM_THE_TOP
            if run[0] == first[0]
            else _LEAST_RUN_FURTHER_DOWN
        )
    return bool(is_at_a_start and is_at_an_end and len(run) >= least)
