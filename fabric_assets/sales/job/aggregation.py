"""From raw_sales rows to those of aggregated_sales and sales_breakdown."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from fabric_assets.sales.job.cluster import consumed
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.names import group_sources
from fabric_assets.sales.job.reading import Reading
from fabric_assets.sales.job.rows import OURS, aligned
from fabric_assets.sales.job.values.text import literal

_BATCH_ROWS = 250_000


def scan(
    reading: Reading,
    files: list[tuple[str, Path]],
    text: Sequence[str] = (),
) -> DataFrame:
    """Reads raw Parquet files, each given with its day, for the sums.

    It gives only those of our columns that the sums need, under their usual names.
    `text` names the input's own columns to group by, which come as `file_<name>`.
    """
    request = reading.request
    is_needed = {
        "order_id": bool(request.rules.order_id_columns),
        "sale_time": False,
        "sale_units": bool(text),
        "sale_currency": any(
            tally.currency for tally in reading.report.tallies
        ),
    }
    ours = {
        name: kind
        for name, kind in OURS.items()
        if is_needed.get(name, True) or name in text
    }
    theirs = {name: pa.string() for name in text if name != "order_id"}
    as_stored = {
        request.own_names.get(name, name): kind for name, kind in ours.items()
    }
    as_stored |= theirs
    as_given = {
        **ours,
        **{f"file_{name}": kind for name, kind in theirs.items()},
        "batch_date": pa.date32(),
    }

    def read(file: tuple[str, Path]) -> Iterator[pa.Table]:
        day, path = file
        parquet = pq.ParquetFile(path)
        present = [
            name for name in as_stored if name in parquet.schema_arrow.names
        ]
        for batch in parquet.iter_batches(
            _BATCH_ROWS,
            columns=present,
            use_threads=False,
        ):
            rows = aligned(pa.Table.from_batches([batch]), as_stored)
            days = literal(date.fromisoformat(day), pa.date32(), len(rows))
            yield pa.table([*rows.columns, days], names=list(as_given))

    return reading.cluster.rows(read, files, pa.schema(as_given))


def _no_text() -> Column:
    return F.lit(None).cast("string")


def aggregate(
    raw: DataFrame,
    rules: Rules,
    *batch: str,
    **sums: Column,
) -> DataFrame:
    """Sums the rows by the columns in `batch` and by date, and by currency if several may mix.

    `sums` are further measures, beside `total_amount` and `orders`.

    Example:
        aggregate(raw, rules, "batch_date", units=F.col("sale_units"))
    """
    sums = {"total_amount": F.col("amount"), **sums}
    keys: list[Column | str] = [*batch, F.col("order_date").alias("date")]
    measures = [
        F.sum(value).cast("decimal(28,6)").alias(name)
        for name, value in sums.items()
    ]

    if "sale_currency" not in raw.columns:
        measures.append(_no_text().alias("currency"))
    elif rules.currencies:
        keys.append(F.col("sale_currency").alias("currency"))
    else:
        measures.append(F.max("sale_currency").alias("currency"))

    if rules.order_id_columns:
        # A row without an id is an order of its own.
        orders = F.count_distinct("order_id") + F.count_if(
            F.col("order_id").isNull(),
        )
    else:
        orders = F.count("*")
    totals = raw.groupBy(*keys).agg(*measures, orders.alias("orders"))
    return totals.select(*batch, "date", "currency", *sums, "orders")


def break_down(raw: DataFrame, rules: Rules, text: Sequence[str]) -> DataFrame:
    """The rows of sales_breakdown: the sums by the groups of SALES_GROUP_BY.

    Spaces around a group's value make no other group, and a blank one is a group too.
    """

    def value_of(group: str) -> Column:
        """Files may spell the group's name differently, and a row has it under one."""
        candidates = []
        for name in group_sources(group, text):
            value = F.trim(name if name == "order_id" else f"file_{name}")
            candidates.append(F.when(value != "", value))
        return F.coalesce(*candidates, _no_text())

    with_groups = raw.withColumns(
        {group: value_of(group) for group in rules.group_by},
    )
    zero = F.lit(0).cast("decimal(18,6)")
    return aggregate(
        with_groups,
        rules,
        "batch_date",
        *rules.group_by,
        refunds=F.least("amount", zero),
        units=F.col("sale_units"),
    )


def write_totals(totals: DataFrame, folder: Path) -> None:
    """Writes a Parquet file for each of Spark's partitions that has rows."""

    def write(tables: Iterator[pa.Table]) -> Path | None:
        parts = list(tables)
        if not parts:
            return None
        # In order of day, so that one day of a large backfill can be read alone.
        rows = pa.concat_tables(parts).sort_by("batch_date")
        path = folder / f"part-{uuid.uuid4().hex}.parquet"
        pq.write_table(rows, path, row_group_size=_BATCH_ROWS)
        return path

    folder.mkdir(parents=True)
    written = consumed(totals, write)
    remove_all_but(folder, set(written))


def remove_all_but(folder: Path, kept: Collection[Path | None]) -> None:
    """Deletes a folder's other files, and the folders that this empties.

    A task that Spark ran twice has left a second file.
    """
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_file() and path not in kept:
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
