"""Saves the share of a day's rows that the rules need, and loads it again.

A day of many rows is thinned to a sample: the rows whose order id has a low hash. That
keeps each order whole, and keeps the same orders in every file. So that the day's size
changes no verdict, four things are kept beside the sample:

- the rows that stand out, and so may be totals or refunds;
- the ends of each file, where two exports overlap;
- the orders that the day has in two places, if they are few;
- on each row, the sum of the rows that were left out just before it.
"""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fabric_assets.sales.job import names
from fabric_assets.sales.job.contract import Request
from fabric_assets.sales.job.judging import returning_orders
from fabric_assets.sales.job.judging.order_ids import hash_of_ids, id_columns
from fabric_assets.sales.job.rows import TEXT
from fabric_assets.sales.job.values.amounts import in_millionths
from fabric_assets.sales.job.values.text import Array, flags, flat, mixed, spans

TOTAL_WORD = "(?:grand |daily |day |sub[- ]?)?(?:totals?|totaa?le?|sum|[a-z]*summe|soma|gesamt)"
# Such as "Total Cash".
HAS_A_TOTAL_WORD = rf"(?i)^\W*{TOTAL_WORD}\b|\b{TOTAL_WORD}\W*$"
LEFT_OUT = "_left_out"  # the column of the sums, in millionths

_ROWS_AT_AN_END = 200
_LARGEST_KEPT = 20  # amounts. A total of many rows is among them
# Evenly spread, since totals of few rows are many.
_ROWS_SEARCHED_FOR_LABELS = 5000
# More rows than this share are kept for a label or a blank only if they are larger, as
# totals are.
_FEW_ROWS = 0.01
_LARGER_THAN_USUAL = 1.2
# A column whose first rows have so few values may say debit or credit. One debit among
# a million credits counts, so the first row of each of its values is kept.
_ROWS_LOOKED_AT = 100
_FEW_VALUES = 3
_VALUES_KEPT = 5
_LEAST_ROWS_SAMPLED = 10_000  # of one batch, however few are wanted of the day

_MICROSECONDS_IN_A_MINUTE = 60_000_000
_IN_ORDER = [("_source", "ascending"), ("_line", "ascending")]


@dataclass(frozen=True)
class SavedBatch:
    """What was saved of one batch of a day's rows, and how many rows it had."""

    path: Path
    count: int
    orders: returning_orders.BatchOrders | None


def save(
    rows: pa.Table,
    seen: int,
    returning: Array,
    request: Request,
    folder: Path,
) -> SavedBatch:
    """Writes what is needed of one batch of a day's rows.

    `seen` counts the day's rows so far, with this batch. `returning` has the orders
    that an earlier pass found in two places.
    """
    if names.positions(request.rules.order_id_columns, "source_file"):
        # An id that holds the file's name would hide a copy of that file.
        no_ids = pa.nulls(len(rows), pa.string())
        rows = rows.drop(["order_id"]).append_column("order_id", no_ids)
    goes_back = np.diff(rows["_line"].to_numpy()) < 0
    if np.any(goes_back & (np.diff(rows["_source"].to_numpy()) == 0)):
        rows = rows.sort_by(_IN_ORDER)

    amounts = in_millionths(flat(rows["amount"]))
    ids = id_columns(rows)
    path = folder / f"evidence-{uuid.uuid4().hex}"
    if ids:
        keys = hash_of_ids(rows[ids[0]])
        # A refund comes under its order's id, and is no repeat.
        keys_of_sales = keys * (amounts >= 0)
        orders = returning_orders.save(keys_of_sales, path.with_suffix(".npy"))
    else:
        keys = mixed(minutes_of(rows), amounts)
        orders = None
    added = {
        "_key": keys,
        "_returns": np.isin(keys, returning),
        "_stands_out": _stand_out(rows, amounts),
        "_is_at_an_end": _are_at_an_end(rows),
        LEFT_OUT: np.zeros(len(rows), np.int64),
    }
    for name, values in added.items():
        rows = rows.append_column(name, [values])
    kept = _thinned(rows, amounts, seen, request)

    with (
        path.open("wb") as file,
        pa.ipc.new_stream(file, kept.schema) as stream,
    ):
        stream.write(kept)
    return SavedBatch(path, len(rows), orders)


def orders_to_keep(saved: list[SavedBatch], request: Request) -> Array:
    """The orders of a day that the rules must see, and that its sample may lack."""
    count = sum(batch.count for batch in saved)
    batches = [batch.orders for batch in saved if batch.orders]
    if count <= request.evidence_rows:
        return np.empty(0, np.uint64)
    return returning_orders.few_that_return(batches, request.evidence_rows)


def load(saved: list[SavedBatch], count: int, request: Request) -> pa.Table:
    """All that was saved of a day of `count` rows, in the order of its files and their lines."""
    batches = []
    for one in saved:
        batch = pa.ipc.open_stream(one.path.read_bytes()).read_all()
        batches.append(
            _thinned(
                batch,
                in_millionths(flat(batch["amount"])),
                count,
                request,
            ),
        )
    return pa.concat_tables(batches).combine_chunks().sort_by(_IN_ORDER)


def sample_of(
    rows: pa.Table,
    count: int,
    request: Request,
    *,
    with_ends: bool,
) -> pa.Table:
    """Of the loaded rows, those that would be kept in any file that had them."""
    is_taken = _are_in_sample(rows, count, request)
    return rows.filter(
        is_taken | _are_at_an_end(rows) if with_ends else is_taken,
    )


def ends_of(rows: pa.Table) -> pa.Table:
    """Of the loaded rows, the first and the last of each file."""
    return rows.filter(_are_at_an_end(rows))


def minutes_of(rows: pa.Table) -> Array:
    """Each sale's time without its seconds, which a spreadsheet drops when it saves a file."""
    midnight = (
        flat(rows["order_date"]).cast(pa.timestamp("us")).cast(pa.int64())
    )
    times = flat(rows["sale_time"]).cast(pa.int64())
    return pc.coalesce(times, midnight).to_numpy() // _MICROSECONDS_IN_A_MINUTE


def _are_at_an_end(rows: pa.Table) -> Array:
    is_at_an_end = np.zeros(len(rows), bool)
    for file in spans(rows["_source"].to_numpy()).values():
        is_at_an_end[file][:_ROWS_AT_AN_END] = True
        is_at_an_end[file][-_ROWS_AT_AN_END:] = True
    return is_at_an_end


def _stand_out(rows: pa.Table, amounts: Array) -> Array:
    """The largest amounts, each first row of a rare value, and all rows that may be totals."""
    sizes = np.abs(amounts)
    largest = np.argpartition(-sizes, min(_LARGEST_KEPT, len(rows) - 1))[
        :_LARGEST_KEPT
    ]
    stands_out = np.zeros(len(rows), bool)
    stands_out[largest] = True

    spread = np.linspace(
        0,
        len(rows) - 1,
        min(len(rows), _ROWS_SEARCHED_FOR_LABELS),
        dtype=int,
    )
    searched = np.union1d(largest, spread)
    usual_size = sizes.mean()
    for name in rows.column_names:
        if not (name.startswith(TEXT) or name == "order_id"):
            continue
        cells = rows[name]
        if (
            name != "order_id"
            and len(pc.unique(cells[:_ROWS_LOOKED_AT])) <= _FEW_VALUES
        ):
            first_rows = pc.index_in(pc.unique(cells)[:_VALUES_KEPT], cells)
            stands_out[first_rows.to_numpy()] = True
        for is_marked in _labelled_or_blank(cells, searched):
            are_few = is_marked.mean() < _FEW_ROWS
            if (
                are_few
                or sizes[is_marked].mean() > _LARGER_THAN_USUAL * usual_size
            ):
                stands_out |= is_marked
    return stands_out


def _labelled_or_blank(cells: Array, searched: Array) -> Iterator[Array]:
    if 0 < cells.null_count < len(cells):
        yield flags(cells.is_null())
    labels = pc.unique(cells.take(searched))
    labels = labels.filter(pc.match_substring_regex(labels, HAS_A_TOTAL_WORD))
    if len(labels):
        yield flags(pc.match_substring_regex(cells, HAS_A_TOTAL_WORD))


def _are_in_sample(rows: pa.Table, count: int, request: Request) -> Array:
    """Whether each row's hash is among the lowest half of all, or quarter, and so on.

    So a later and smaller sample keeps a part of the same rows. A hash's low bits would
    not do, since those of neighbouring ids are often the same. An order that returns is
    always in the sample.
    """
    times_too_many = (count - 1) // request.evidence_rows
    highest_kept = np.iinfo(np.uint64).max >> times_too_many.bit_length()
    has_a_low_hash = rows["_key"].to_numpy() <= np.uint64(highest_kept)
    return has_a_low_hash | flags(rows["_returns"])


def _thinned(
    rows: pa.Table,
    amounts: Array,
    count: int,
    request: Request,
) -> pa.Table:
    """The rows of one batch that are kept of a day of `count`, with the sums of the others."""
    if count <= request.evidence_rows:
        return rows
    is_sampled = _are_in_sample(rows, count, request)
    # Where few rows differ, one hash may be that of nearly all.
    most_sampled = max(2 * request.evidence_rows, _LEAST_ROWS_SAMPLED)
    is_sampled[np.flatnonzero(is_sampled)[most_sampled:]] = False
    is_kept = (
        is_sampled | flags(rows["_stands_out"]) | flags(rows["_is_at_an_end"])
    )

    kept = np.flatnonzero(is_kept)
    running_sums = np.cumsum(amounts + rows[LEFT_OUT].to_numpy())[kept]
    left_out = np.diff(running_sums, prepend=0) - amounts[kept]
    return (
        rows.drop([LEFT_OUT])
        .filter(is_kept)
        .append_column(LEFT_OUT, [left_out])
    )
