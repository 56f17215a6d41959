"""Every check, seen failing."""

from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

from fabric_assets import Settings
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.validation import violation
from fabric_assets.sales import audit
from fabric_assets.sales.feed import Feed
from fabric_assets.status import table
from fabric_assets.status.attempts import Attempt, DayRecord

DAY = date(2026, 3, 1)
RAW = pl.DataFrame(
    {
        "order_date": DAY,
        "amount": [Decimal(1)] * 7,
        "order_id": [*"aabcd", None, None],
        "source_file": "a",
    },
    schema_overrides={"amount": pl.Decimal(18, 6)},
)
SUMMED = pl.DataFrame(
    {"date": [DAY], "total_amount": [Decimal(7)], "orders": [7]},
    schema_overrides={"total_amount": pl.Decimal(28, 6)},
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "BATCH_ROWS", 2)
    monkeypatch.setattr(audit, "_IDS_PER_PASS", 2)

    def run(raw=RAW, summed=SUMMED, **settings):
        feed = Feed(Settings(**settings), Lakehouse.in_folder(tmp_path))
        files = [feed.raw.write_file("x", raw)], [feed.aggregated.write_file("x", summed)]
        return audit.audit(feed, {str(DAY): audit.Candidate(*files, 7)})[str(DAY)]

    return run


def in_last_row(frame, name, value):
    last = pl.int_range(pl.len()) == pl.len() - 1
    return frame.with_columns(
        pl.when(last).then(pl.lit(value, frame.schema[name])).otherwise(name).alias(name)
    )


def test_sound_files_pass(check):
    found = check()
    assert (found.violation, found.total, found.orders) == (None, 7, 7)
    assert (
        check(
            summed=SUMMED.with_columns(orders=pl.lit(6, pl.Int64)), sales_order_id_column="x"
        ).violation
        is None
    )


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (in_last_row(RAW, "amount", None), "amount: not_nullable"),
        (in_last_row(RAW, "order_date", None), "order_date: not_nullable"),
        (in_last_row(RAW, "order_date", date(1, 1, 1)), "order_date: in_range"),
        (in_last_row(RAW, "source_file", ""), "source_file: not_equal_to"),
        (RAW.cast({"amount": pl.Float64}), "amount: dtype"),
        (RAW.drop("amount"), "amount"),
        (RAW.head(6), "hold 6 rows, not 7"),
    ],
)
def test_raw_check_fails(check, raw, words):
    assert words in check(raw=raw).checks["raw_sales"].message


@pytest.mark.parametrize(
    ("summed", "words"),
    [
        (pl.concat([SUMMED, SUMMED]), "unique"),
        (in_last_row(SUMMED, "orders", 0), "orders: greater_than_or_equal_to"),
        (in_last_row(SUMMED, "orders", 6), "orders equals the raw data's"),
        (in_last_row(SUMMED, "total_amount", Decimal("7.000001")), "total_amount equals"),
        (in_last_row(SUMMED, "total_amount", None), "total_amount: not_nullable"),
        (in_last_row(SUMMED, "date", date(2026, 3, 2)), "total_amount equals"),
        (SUMMED.clear(), "total_amount equals"),
    ],
)
def test_aggregate_check_fails(check, summed, words):
    assert words in check(summed=summed).checks["aggregated_sales"].message


def test_distinct_orders_are_recounted(check):
    assert "orders equals" in check(sales_order_id_column="x").violation.message


def attempt(**record):
    now = datetime.now(UTC)
    days = {str(DAY): DayRecord(**{"status": "succeeded", **record})}
    return Attempt(
        id="a", run_id="r", root_run_id="r", tables=[], days=days, start_time=now, end_time=now
    )


STATUS = table.to_rows([attempt()], [str(DAY)])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (pl.concat([STATUS, STATUS]), "unique"),
        (in_last_row(STATUS, "status", "fine"), "status is known"),
        (in_last_row(STATUS, "status", "failed"), "a failure has a cause"),
        (in_last_row(STATUS, "end_time", None), "has no end"),
        (in_last_row(STATUS, "rows_rejected", -1), "not negative"),
        (in_last_row(STATUS, "run_id", None), "run_id: not_nullable"),
    ],
)
def test_job_status_check_fails(rows, words):
    assert violation(table.SCHEMA, STATUS) is None
    assert words in violation(table.SCHEMA, rows).message


def test_status_rows_that_fail_their_check_are_not_published(tmp_path):
    feed = Feed(Settings(), Lakehouse.in_folder(tmp_path))
    feed.attempts.save(attempt(rows=-1), "ended")
    refreshed = table.refresh(feed.status, feed.attempts, [str(DAY)])
    assert (list(refreshed.violations), feed.status.published()) == ([str(DAY)], {})
