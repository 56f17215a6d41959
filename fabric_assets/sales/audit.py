"""Checks a day's Parquet files with pandera, and recomputes its totals outside Spark."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from decimal import Decimal
from itertools import accumulate, groupby

import pandera.polars as pa
import polars as pl

from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.lakehouse.validation import Violation, violation
from fabric_assets.sales.columns import AGGREGATED, RAW
from fabric_assets.sales.feed import Feed

BATCH_ROWS = 500_000
_SCAN_BYTES = 32 << 20
_IDS_PER_PASS = 5_000_000
_PREVIEW_ROWS = 5
_TOTAL = pl.Decimal(28, 6)
_PLAUSIBLE_DATE = pa.Check.in_range(date(1900, 1, 1), date(2199, 12, 31))

RAW_SCHEMA = pa.DataFrameSchema(
    {
        "order_date": pa.Column(pl.Date, _PLAUSIBLE_DATE),
        "amount": pa.Column(pl.Decimal(18, 6)),
        "source_file": pa.Column(pl.String, pa.Check.ne("")),
    },
    name=RAW,
)
_PREVIEW_SCHEMA = {"_path": pl.String, **{n: c.dtype.type for n, c in RAW_SCHEMA.columns.items()}}
AGGREGATED_SCHEMA = pa.DataFrameSchema(
    {
        "date": pa.Column(pl.Date, _PLAUSIBLE_DATE),
        "total_amount": pa.Column(_TOTAL),
        "orders": pa.Column(pl.Int64, pa.Check.ge(1)),
    },
    unique=["batch_date", "date"],
    name=AGGREGATED,
)
AGREEMENT_SCHEMA = pa.DataFrameSchema(
    checks=[
        pa.Check(
            lambda data, name=name: data.lazyframe.select(
                pl.col(name).eq_missing(pl.col(f"{name}_raw"))
            ),
            error=f"{name} equals the raw data's",
        )
        for name in ("total_amount", "orders")
    ],
    name=AGGREGATED,
)


@dataclass(frozen=True)
class Candidate:
    raw: Sequence[DataFile]
    aggregated: Sequence[DataFile] | None  # None when there is no aggregate to check
    rows: int  # what Spark, or the Delta log, says the raw files hold


@dataclass
class Findings:
    """A table that has no entry in `checks` was not checked; None there is a pass."""

    checks: dict[str, Violation | None] = field(default_factory=dict)
    files: dict[str, list[DataFile]] = field(default_factory=dict)  # with their rows counted
    previews: dict[str, pl.DataFrame] = field(default_factory=dict)
    total: Decimal = Decimal(0)
    orders: int = 0

    @property
    def violation(self) -> Violation | None:
        return next(filter(None, self.checks.values()), None)


class _Failed(Exception):
    def __init__(self, table: str, found: Violation) -> None:
        self.table, self.found = table, found


def audit(feed: Feed, days: Mapping[str, Candidate]) -> dict[str, Findings]:
    """Checks all days in one scan. On a failure, halves them until it has the days at fault."""
    if not days:
        return {}
    try:
        return _audit_together(feed, days)
    except _Failed as failed:
        if len(days) == 1:
            return {day: Findings({RAW: None, failed.table: failed.found}) for day in days}
    items = list(days.items())
    half = len(items) // 2
    return audit(feed, dict(items[:half])) | audit(feed, dict(items[half:]))


def _require(schema: pa.DataFrameSchema, frame: pl.DataFrame) -> None:
    if found := violation(schema, frame):
        raise _Failed(
            str(schema.name), replace(found, sample=found.sample.drop("_path", strict=False))
        )


def _unreadable(table: str, cause: object) -> _Failed:
    message = f"{table} failed its check: {str(cause).splitlines()[0]}"
    return _Failed(table, Violation(message, 0, pl.DataFrame()))


def _day_of(table: Table, files: Mapping[str, Sequence[DataFile]]) -> pl.Expr:
    days = {table.address(file.path): day for day, found in files.items() for file in found}
    return pl.col("_path").replace_strict(days, return_dtype=pl.String).alias("batch_date")


def _counted(table: Table, files: Sequence[DataFile], rows: Mapping[str, int]) -> list[DataFile]:
    return [replace(file, rows=rows.get(table.address(file.path), 0)) for file in files]


def _audit_together(feed: Feed, days: Mapping[str, Candidate]) -> dict[str, Findings]:
    findings = {day: Findings({RAW: None}) for day in days}
    try:
        totals = _audit_raw(feed, days, findings)
    except pl.exceptions.PolarsError as error:
        raise _unreadable(RAW, error) from error
    summed = {day: found.aggregated for day, found in days.items() if found.aggregated is not None}
    if summed:
        try:
            _audit_aggregated(feed.aggregated, summed, totals, findings)
        except pl.exceptions.PolarsError as error:
            raise _unreadable(AGGREGATED, error) from error
    return findings


def _batches(table: Table, files: Sequence[DataFile]) -> Iterator[pl.DataFrame]:
    """The checked columns, a few files at a time, because Polars reads ahead without limit."""
    ends = accumulate(file.size for file in files)
    for _, group in groupby(zip(files, ends, strict=True), lambda pair: pair[1] // _SCAN_BYTES):
        scan = table.scan(file.path for file, _ in group).select(*RAW_SCHEMA.columns, "_path")
        batches = scan.collect_batches(chunk_size=BATCH_ROWS)
        first = next(batches, None)
        yield scan.collect() if first is None else first
        yield from batches


def _audit_raw(
    feed: Feed, days: Mapping[str, Candidate], findings: dict[str, Findings]
) -> pl.DataFrame:
    """Returns the totals that the raw rows give."""
    files = {day: found.raw for day, found in days.items()}
    if not all(files.values()):
        raise _unreadable(RAW, "Spark wrote no file.")
    day_of = _day_of(feed.raw, files)

    def add_up(batch: pl.DataFrame) -> pl.DataFrame:
        _require(RAW_SCHEMA, batch)
        amount = pl.col("amount").cast(pl.Decimal(38, 6))
        return batch.group_by("_path", date="order_date").agg(
            total_amount=amount.sum(), orders=pl.len().cast(pl.Int64)
        )

    sums, heads = [], []
    for batch in _batches(feed.raw, [file for found in files.values() for file in found]):
        sums.append(add_up(batch))
        # Copied out, because a slice would keep its whole batch in memory.
        heads += batch.group_by("_path", maintain_order=True).head(_PREVIEW_ROWS).to_dicts()

    by_file = pl.concat(sums)
    rows = dict(by_file.group_by("_path").agg(pl.col("orders").sum()).iter_rows())
    totals = by_file.group_by(day_of, "date").agg(pl.col("total_amount", "orders").sum())
    if feed.settings.sales_order_id_column:
        scan = feed.raw.scan(file.path for found in files.values() for file in found)
        orders = _distinct_orders(scan, day_of, sum(rows.values()))
        totals = totals.drop("orders").join(orders, ["batch_date", "date"])

    previews = _by_day(pl.DataFrame(heads, _PREVIEW_SCHEMA).with_columns(day_of).drop("_path"))
    for day, found in findings.items():
        found.files[RAW] = _counted(feed.raw, files[day], rows)
        found.previews[RAW] = previews.get(day, pl.DataFrame()).head(_PREVIEW_ROWS)
        if (held := sum(file.rows for file in found.files[RAW])) != days[day].rows:
            raise _unreadable(RAW, f"its files hold {held:,} rows, not {days[day].rows:,}.")
    by_day = totals.group_by("batch_date").agg(pl.col("total_amount", "orders").sum())
    for day, total, orders_in_day in by_day.iter_rows():
        findings[day].total, findings[day].orders = total, orders_in_day
    return totals


def _distinct_orders(scan: pl.LazyFrame, day_of: pl.Expr, rows: int) -> pl.DataFrame:
    """Takes a share of the ids in each pass, so that memory stays flat."""
    passes = max(1, math.ceil(rows / _IDS_PER_PASS))
    order_id = pl.col("order_id")
    counts = [
        scan.filter(order_id.hash() % passes == share)
        .group_by(day_of, order_id, date="order_date")
        .len()
        .group_by("batch_date", "date")
        .agg(orders=pl.when(order_id.is_null()).then("len").otherwise(1).cast(pl.Int64).sum())
        .collect(engine="streaming")
        for share in range(passes)
    ]
    return pl.concat(counts).group_by("batch_date", "date").sum()


def _audit_aggregated(
    table: Table,
    files: Mapping[str, Sequence[DataFile]],
    totals: pl.DataFrame,
    findings: dict[str, Findings],
) -> None:
    if not all(files.values()):
        raise _unreadable(AGGREGATED, "Spark wrote no file.")
    scan = table.scan(file.path for found in files.values() for file in found)
    stored = scan.select(*AGGREGATED_SCHEMA.columns, "_path").collect()
    rows = dict(stored["_path"].value_counts().iter_rows())
    stored = stored.select(_day_of(table, files), pl.exclude("_path")).sort("batch_date", "date")
    _require(AGGREGATED_SCHEMA, stored)
    expected = totals.filter(pl.col("batch_date").is_in(list(files)))
    both = stored.join(expected, ["batch_date", "date"], "full", suffix="_raw", coalesce=True)
    _require(AGREEMENT_SCHEMA, both)
    previews = _by_day(stored)
    for day in files:
        findings[day].checks[AGGREGATED] = None
        findings[day].files[AGGREGATED] = _counted(table, files[day], rows)
        findings[day].previews[AGGREGATED] = previews.get(day, pl.DataFrame()).tail(_PREVIEW_ROWS)


def _by_day(frame: pl.DataFrame) -> dict[str, pl.DataFrame]:
    parts = frame.partition_by("batch_date", as_dict=True, include_key=False)
    return {day: part for (day,), part in parts.items()}
