"""Finds the pairs of exports among a day's rows that may repeat each other.

An export is a file, or a part of one to which a second export was appended. It is given
as the numbers of its rows.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.values.text import Array

Pair = tuple[Array, Array]

_PAIRS_OF_FILES_TRIED = 20
# Orders that a file had before, for a second export to begin there.
_LEAST_KNOWN_IN_A_ROW = 2
# Of the orders from the first shared one to the last.
_LEAST_SHARE_TOGETHER = 0.75


def rows_in(span: slice) -> Array:
    return np.arange(span.start, span.stop)


def files_that_share(day: DayRows, keys: Array) -> Iterator[Pair]:
    """The pairs of files that share the most keys. A key of 0 is none.

    Each file is set against the last one before it that has the key, so that a thousand
    shops do not make half a million pairs.
    """
    if len(day.spans) < 2:
        return
    by_key = np.argsort(keys, kind="stable")
    files = day.files[by_key]
    keys = keys[by_key]
    is_shared = (np.diff(keys) == 0) & (np.diff(files) != 0) & (keys[1:] != 0)
    shared = np.flatnonzero(is_shared)
    pairs = Counter(
        zip(files[shared].tolist(), files[shared + 1].tolist(), strict=True),
    )
    for (first, second), _ in pairs.most_common(_PAIRS_OF_FILES_TRIED):
        yield rows_in(day.spans[first]), rows_in(day.spans[second])


def exports_that_share(day: DayRows, ids: Array, keys: Array) -> Iterator[Pair]:
    """Files that share keys, and then the two parts of each file that may be two exports."""
    yield from files_that_share(day, keys)
    for file in day.spans.values():
        second_start = _start_of_a_second_export(file, ids, keys)
        if second_start is not None:
            yield (
                np.arange(file.start, second_start),
                np.arange(second_start, file.stop),
            )


def _start_of_a_second_export(
    file: slice,
    ids: Array,
    keys: Array,
) -> int | None:
    """The row at which the file's longest run of orders that it had before begins.

    Example:
        Of the orders 1, 2, 3, 4, 2, 3, 4, 5, the second 2.
    """
    begins_an_order = (np.diff(ids[file], prepend=0) != 0) & (ids[file] != 0)
    first_rows = file.start + np.flatnonzero(begins_an_order)
    _, first_sightings = np.unique(keys[first_rows], return_index=True)
    new_orders = np.append(np.sort(first_sightings), len(first_rows))
    # How many known orders follow each new one.
    known_after = np.diff(new_orders) - 1
    if known_after.max(initial=0) < _LEAST_KNOWN_IN_A_ROW:
        return None

    cut = new_orders[known_after.argmax()] + 1
    halves = (np.arange(cut), np.arange(cut, len(first_rows)))
    for orders in rows_of_shared_ids(ids[first_rows], halves):
        if len(orders) <= _LEAST_SHARE_TOGETHER * (np.ptp(orders) + 1):
            return None  # they are strewn about, as a regular customer's are
    return int(first_rows[cut])


def rows_of_shared_ids(ids: Array, pair: Pair) -> Pair:
    """Of each export, the rows whose id the other has too."""
    first, second = (rows[ids[rows] != 0] for rows in pair)
    return (
        first[np.isin(ids[first], ids[second])],
        second[np.isin(ids[second], ids[first])],
    )
