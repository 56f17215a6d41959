"""Computes totals from raw rows outside Spark, in batches, so that memory stays flat."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby

import polars as pl

from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.sales.job.names import group_sources
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import Counting

BATCH_ROWS = 500_000
IDS_PER_PASS = 5_000_000
_SCAN_BYTES = 32 << 20
CHECKED = ("order_date", "amount", "source_file", "sale_currency")


def _in_groups(files: Sequence[DataFile]) -> Iterator[list[DataFile]]:
    """A few files at a time, because Polars reads ahead without limit."""
    ends = accumulate(file.size for file in files)
    for _, group in groupby(
        zip(files, ends, strict=True), lambda pair: pair[1] // _SCAN_BYTES
    ):
        yield [file for file, _ in group]


def sums_by_file(
    raw: RawRows, files: Sequence[DataFile], inspect: Callable[[pl.DataFrame], None]
) -> pl.DataFrame:
    """Rows and amount for each file, date and currency.

    Each batch passes through `inspect`.
    """

    def add_up(batch: pl.DataFrame) -> pl.DataFrame:
        return batch.group_by("_path", date="order_date", currency="sale_currency").agg(
            total_amount=pl.col("amount").cast(pl.Decimal(38, 6)).sum(),
            rows=pl.len().cast(pl.Int64),
        )

    sums = [add_up(raw.scan([], *CHECKED).collect())]
    for group in _in_groups(files):
        for batch in raw.scan(group, *CHECKED).collect_batches(chunk_size=BATCH_ROWS):
            inspect(batch)
            sums.append(add_up(batch))
    return pl.concat(sums).with_columns(raw.day_of_rows(files))


def totals(
    raw: RawRows, files: Sequence[DataFile], sums: pl.DataFrame, counting: Counting
) -> pl.DataFrame:
    """What aggregated_sales should hold, each day taken alone."""
    found = sums.group_by(counting.keys).agg(
        pl.col("total_amount").sum(),
        *_one_currency(counting),
        orders=pl.col("rows").sum(),
    )
    return _counted_by_id(found, sales(raw, files, counting), counting)


def breakdown(
    raw: RawRows,
    files: Sequence[DataFile],
    counting: Counting,
    new_columns: Iterable[str] = (),
) -> pl.DataFrame:
    """What sales_breakdown should hold, each day taken alone."""
    amount, units = (
        pl.col(name).cast(pl.Decimal(38, 6)) for name in ("amount", "sale_units")
    )

    def add_up(rows: pl.LazyFrame) -> pl.DataFrame:
        sums = pl.col("total_amount", "refunds", "units", "orders", "_with_units").sum()
        return (
            rows.group_by(counting.keys)
            .agg(sums, *_one_currency(counting))
            .collect(engine="streaming")
        )

    def measures(group: Sequence[DataFile]) -> pl.LazyFrame:
        return sales(raw, group, counting, new_columns).with_columns(
            total_amount=amount,
            refunds=amount.clip(upper_bound=0),
            units=units,
            orders=pl.lit(1, pl.Int64),
            _with_units=units.is_not_null().cast(pl.Int64),
        )

    found = add_up(measures([]))
    for group in _in_groups(files):
        more = add_up(measures(group))
        found = add_up(pl.concat([found, more]).lazy()) if found.height else more
    found = found.with_columns(units=pl.when(pl.col("_with_units") > 0).then("units"))
    return _counted_by_id(
        found.drop("_with_units"), sales(raw, files, counting, new_columns), counting
    )


def _one_currency(counting: Counting) -> list[pl.Expr]:
    return [] if counting.by_currency else [pl.col("currency").max()]


def _counted_by_id(
    found: pl.DataFrame, rows: pl.LazyFrame, counting: Counting
) -> pl.DataFrame:
    """Takes sums whose `orders` count rows."""
    if not counting.by_order_id or found.is_empty():
        return found
    orders = distinct_orders(rows, counting.keys, int(found["orders"].sum()))
    return found.drop("orders").join(orders, counting.keys, nulls_equal=True)


def sales(
    raw: RawRows,
    files: Sequence[DataFile],
    counting: Counting,
    new_columns: Iterable[str] = (),
) -> pl.LazyFrame:
    """Each row, under the names of the totals' keys."""
    ours = ("order_id", "source_file")
    known = raw.text_columns(new_columns)
    sources = {
        group: group_sources(group, known)
        for group in counting.groups
        if group not in ours
    }

    def value(group: str) -> pl.Expr:
        names = (
            [group] if group in ours else [f"file.{name}" for name in sources[group]]
        )
        texts = (pl.col(name).str.strip_chars(" ").replace("", None) for name in names)
        return pl.coalesce(*texts, pl.lit(None, pl.String)).alias(group)

    text = [name for names in sources.values() for name in names]
    scan = raw.scan(
        files, "order_date", "amount", "sale_units", "sale_currency", *ours, text=text
    )
    return scan.with_columns(
        raw.day_of_rows(files),
        *map(value, counting.groups),
        date="order_date",
        currency="sale_currency",
    )


def distinct_orders(
    rows: pl.LazyFrame, keys: Sequence[str], count: int
) -> pl.DataFrame:
    """A row without an id is an order of its own.

    Each pass takes a share of the ids.
    """
    passes = max(1, math.ceil(count / IDS_PER_PASS))
    order_id = pl.col("order_id")
    counts = [
        rows.filter(order_id.hash() % passes == share)
        .group_by(list(dict.fromkeys([*keys, "order_id"])))
        .len("_lines")
        .with_columns(
            orders=pl.when(order_id.is_null())
            .then("_lines")
            .otherwise(1)
            .cast(pl.Int64)
        )
        .group_by(keys)
        .agg(pl.col("orders").sum())
        .collect(engine="streaming")
        for share in range(passes)
    ]
    return pl.concat(counts).group_by(keys).sum()
