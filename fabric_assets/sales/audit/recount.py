"""Computes totals from raw rows outside Spark, in batches, so that memory stays flat."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import polars as pl

from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.sales.job.names import group_sources
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import Counting

BATCH_ROWS = 500_000
IDS_PER_PASS = 5_000_000
_SCAN_BYTES = 32 << 20
CHECKED = ("order_date", "amount", "source_file", "sale_currency")
_WIDE_MONEY = pl.Decimal(38, 6)  # in which a sum cannot overflow


def _in_groups(files: Sequence[DataFile]) -> Iterator[list[DataFile]]:
    """A few files at a time, because Polars reads ahead without limit."""
    groups = defaultdict(list)
    bytes_so_far = 0
    for file in files:
        bytes_so_far += file.size
        groups[bytes_so_far // _SCAN_BYTES].append(file)
    return iter(groups.values())


def sums_by_file(
    raw: RawRows,
    files: Sequence[DataFile],
    inspect: Callable[[pl.DataFrame], None],
) -> pl.DataFrame:
    """Rows and amount for each file, date and currency.

    Each batch passes through `inspect`.
    """

    def add_up(batch: pl.DataFrame) -> pl.DataFrame:
        return batch.group_by(
            "_path",
            date="order_date",
            currency="sale_currency",
        ).agg(
            total_amount=pl.col("amount").cast(_WIDE_MONEY).sum(),
            rows=pl.len().cast(pl.Int64),
        )

    sums = [add_up(raw.scan([], *CHECKED).collect())]
    for group in _in_groups(files):
        for batch in raw.scan(group, *CHECKED).collect_batches(
            chunk_size=BATCH_ROWS,
        ):
            inspect(batch)
            sums.append(add_up(batch))
    return pl.concat(sums).with_columns(raw.day_of_rows(files))


def totals(
    raw: RawRows,
    files: Sequence[DataFile],
    sums: pl.DataFrame,
    counting: Counting,
) -> pl.DataFrame:
    """What aggregated_sales should hold, each day taken alone."""
    by_key = sums.group_by(counting.keys).agg(
        pl.col("total_amount").sum(),
        *_one_currency(counting),
        orders=pl.col("rows").sum(),
    )
    return _counted_by_id(by_key, sales(raw, files, counting), counting)


def breakdown(
    raw: RawRows,
    files: Sequence[DataFile],
    counting: Counting,
    new_columns: Iterable[str] = (),
) -> pl.DataFrame:
    """What sales_breakdown should hold, each day taken alone."""
    amount = pl.col("amount").cast(_WIDE_MONEY)
    units = pl.col("sale_units").cast(_WIDE_MONEY)

    def measures(group: Sequence[DataFile]) -> pl.LazyFrame:
        return sales(raw, group, counting, new_columns).with_columns(
            total_amount=amount,
            refunds=amount.clip(upper_bound=0),
            units=units,
            orders=pl.lit(1, pl.Int64),
            _with_units=units.is_not_null().cast(pl.Int64),
        )

    def add_up(rows: pl.LazyFrame) -> pl.DataFrame:
        summed = pl.col(
            "total_amount",
            "refunds",
            "units",
            "orders",
            "_with_units",
        ).sum()
        groups = rows.group_by(counting.keys).agg(
            summed,
            *_one_currency(counting),
        )
        return groups.collect(engine="streaming")

    sums = add_up(measures([]))
    for group in _in_groups(files):
        more = add_up(measures(group))
        sums = add_up(pl.concat([sums, more]).lazy()) if sums.height else more

    # Polars sums nulls to 0, where Spark gives null.
    units_if_any = pl.when(pl.col("_with_units") > 0).then("units")
    sums = sums.with_columns(units=units_if_any).drop("_with_units")
    return _counted_by_id(
        sums,
        sales(raw, files, counting, new_columns),
        counting,
    )


def _one_currency(counting: Counting) -> list[pl.Expr]:
    """A group's one currency, unless the currency is a key of the group."""
    return [] if counting.by_currency else [pl.col("currency").max()]


def _counted_by_id(
    sums: pl.DataFrame,
    rows: pl.LazyFrame,
    counting: Counting,
) -> pl.DataFrame:
    """Puts the count of ids in the place of that of rows, if orders are counted by id."""
    if not counting.by_order_id or sums.is_empty():
        return sums
    orders = distinct_orders(rows, counting.keys, int(sums["orders"].sum()))
    return sums.drop("orders").join(orders, counting.keys, nulls_equal=True)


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
            [group]
            if group in ours
            else [f"file.{name}" for name in sources[group]]
        )
        texts = (
            pl.col(name).str.strip_chars(" ").replace("", None)
            for name in names
        )
        return pl.coalesce(*texts, pl.lit(None, pl.String)).alias(group)

    text = [name for names in sources.values() for name in names]
    scan = raw.scan(
        files,
        "order_date",
        "amount",
        "sale_units",
        "sale_currency",
        *ours,
        text=text,
    )
    return scan.with_columns(
        raw.day_of_rows(files),
        *map(value, counting.groups),
        date="order_date",
        currency="sale_currency",
    )


def distinct_orders(
    rows: pl.LazyFrame,
    keys: Sequence[str],
    count: int,
) -> pl.DataFrame:
    """Counts the different order ids in each group of `keys`, among `count` rows.

    A row without an id is an order of its own. To keep memory flat, each pass takes a
    share of the ids.
    """
    passes = max(1, math.ceil(count / IDS_PER_PASS))
    order_id = pl.col("order_id")
    one_order = list(dict.fromkeys([*keys, "order_id"]))
    orders = (
        pl.when(order_id.is_null()).then("_lines").otherwise(1).cast(pl.Int64)
    )
    counts = []
    for share in range(passes):
        own_rows = rows.filter(order_id.hash() % passes == share)
        by_order = (
            own_rows.group_by(one_order)
            .len("_lines")
            .with_columns(orders=orders)
        )
        by_group = by_order.group_by(keys).agg(pl.col("orders").sum())
        counts.append(by_group.collect(engine="streaming"))
    return pl.concat(counts).group_by(keys).sum()
