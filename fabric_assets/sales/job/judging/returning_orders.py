"""Finds the few orders that a large day has in two places, which a sample would miss.

An order returns if its id comes again after other orders, or in another file. If many
do, the sample has enough of them. If few do, the day is read again, and those are kept
beside the sample.

Example:
    Of the ids 1, 1, 2, 3, 2, 4, the order 2 returns.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fabric_assets.sales.job.values.text import Array

# So few, kept beside the sample, cannot make it look like a file that was loaded twice.
_SAMPLED_ROWS_FOR_EACH_RETURN = 500
_ORDERS_COMPARED_AT_ONCE = 8_000_000  # which take 64 MB


@dataclass(frozen=True)
class BatchOrders:
    """The orders of one batch of a day's rows, as the hashes of their ids.

    Attributes:
        path: A sorted array, with an entry for each run of rows that share an id.
        first: The batch's first order. It is in that array only if it returns.
        last: The batch's last order.
    """

    path: Path
    first: int
    last: int


def save(ids: Array, path: Path) -> BatchOrders | None:
    """Writes a batch's orders. `ids` has a hash for each row, and 0 for one to pass over."""
    ids = ids[ids != 0]
    if not len(ids):
        return None
    begins_an_order = ids[1:] != ids[:-1]
    np.save(path, np.sort(ids[1:][begins_an_order]))
    return BatchOrders(path, first=int(ids[0]), last=int(ids[-1]))


def few_that_return(batches: list[BatchOrders], evidence_rows: int) -> Array:
    """The orders that return among a day's batches, or none if there are many."""
    most_returns = evidence_rows // _SAMPLED_ROWS_FOR_EACH_RETURN
    returning = np.empty(0, np.uint64)
    for orders in _sorted_parts(batches):
        is_a_return = orders[1:] == orders[:-1]
        returning = np.append(returning, orders[1:][is_a_return])
        if len(returning) > most_returns:
            return returning[:0]
    return returning


def _sorted_parts(batches: list[BatchOrders]) -> Iterator[Array]:
    """Yields all orders, one range of hashes at a time, so that memory is bounded."""
    # An order whose lines go on in the next batch does not return.
    last_orders = {batch.last for batch in batches}
    first_orders = [
        batch.first for batch in batches if batch.first not in last_orders
    ]
    arrays = [np.load(batch.path, mmap_mode="r") for batch in batches]
    arrays.append(np.sort(np.array(first_orders, np.uint64)))

    count_of_parts = 1 + sum(map(len, arrays)) // _ORDERS_COMPARED_AT_ONCE
    width = np.iinfo(np.uint64).max // count_of_parts
    bounds = np.arange(1, count_of_parts, dtype=np.uint64) * np.uint64(width)
    splits = [np.split(array, array.searchsorted(bounds)) for array in arrays]
    for pieces in zip(*splits, strict=True):
        part = np.concatenate(pieces)
        part.sort()
        yield part
