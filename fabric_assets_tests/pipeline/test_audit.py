"""Every check, seen failing."""

from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

from fabric_assets.checks.validation import violation
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.ledger import Entry
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.publish import job_status
from fabric_assets.publish.attempts import Attempt, DayRecord, Figures
from fabric_assets.publish.outcomes import Draft, first_violation
from fabric_assets.sales.audit import raw_rows, recount
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.feed import Feed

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
    {
        "batch_date": DAY,
        "currency": None,
        "date": [DAY],
        "total_amount": [Decimal(7)],
        "orders": [7],
    },
    schema_overrides={"total_amount": pl.Decimal(28, 6), "currency": pl.String},
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(recount, "BATCH_ROWS", 2)
    monkeypatch.setattr(recount, "IDS_PER_PASS", 2)

    def run(raw=RAW, summed=SUMMED, **counting):
        feed = Feed.of(FeedConfig(), Lakehouse.in_folder(tmp_path))
        contents = {
            "raw_sales": Content(
                Entry("a", 7), feed.raw.write_rows(raw.lazy(), str(DAY))
            ),
            "aggregated_sales": Content(
                Entry("a", facts=counting), rows=summed.lazy()
            ),
        }
        return raw_rows.audit_days(
            feed, feed.raw_rows(), {str(DAY): Draft(contents)}
        )[str(DAY)]

    return run


def in_last_row(frame, name, value):
    last = pl.int_range(pl.len()) == pl.len() - 1
    return frame.with_columns(
        pl.when(last)
        .then(pl.lit(value, frame.schema[name]))
        .otherwise(name)
        .alias(name)
    )


def test_sound_files_pass(check):
    found = check()
    assert first_violation(found.audits) is None
    assert found.figures.totals == {"": 7}
    assert found.figures.counts == {"orders": 7}
    by_id = check(
        summed=SUMMED.with_columns(orders=pl.lit(6, pl.Int64)), by_order_id=True
    )
    assert first_violation(by_id.audits) is None


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (in_last_row(RAW, "amount", None), "amount: not_nullable"),
        (in_last_row(RAW, "order_date", None), "order_date: not_nullable"),
        (in_last_row(RAW, "order_date", date(1, 1, 1)), "order_date: in_range"),
        (in_last_row(RAW, "source_file", ""), "source_file: not_equal_to"),
        (RAW.cast({"amount": pl.Float64}), "mismatch for column amount"),
        (RAW.drop("amount"), "amount"),
        (RAW.head(6), "hold 6 rows, not 7"),
    ],
)
def test_raw_check_fails(check, raw, words):
    assert words in check(raw=raw).audits["raw_sales"].violation.message


@pytest.mark.parametrize(
    ("summed", "words"),
    [
        (pl.concat([SUMMED, SUMMED]), "unique"),
        (in_last_row(SUMMED, "orders", -1), "orders: greater_than_or_equal_to"),
        (in_last_row(SUMMED, "orders", 6), "orders equals the raw data's"),
        (
            in_last_row(SUMMED, "total_amount", Decimal("7.000001")),
            "total_amount equals",
        ),
        (
            in_last_row(SUMMED, "total_amount", None),
            "total_amount: not_nullable",
        ),
        (in_last_row(SUMMED, "date", date(2026, 3, 2)), "total_amount equals"),
        (in_last_row(SUMMED, "currency", "EUR"), "currency equals"),
        (SUMMED.clear(), "total_amount equals"),
    ],
)
def test_aggregate_check_fails(check, summed, words):
    assert (
        words
        in check(summed=summed).audits["aggregated_sales"].violation.message
    )


def test_distinct_orders_are_recounted(check):
    assert (
        "orders equals"
        in first_violation(check(by_order_id=True).audits).message
    )


def attempt(**record):
    now = datetime.now(UTC)
    days = {str(DAY): DayRecord(**{"status": "succeeded", **record})}
    return Attempt(
        id="a",
        run_id="r",
        root_run_id="r",
        tables=[],
        days=days,
        day_count=1,
        start_time=now,
        end_time=now,
    )


STATUS = job_status.to_rows([attempt()], [str(DAY)])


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
    assert violation(job_status.schema(), STATUS) is None
    assert words in violation(job_status.schema(), rows).message


def test_status_rows_that_fail_their_check_are_not_published(tmp_path):
    feed = Feed.of(FeedConfig(), Lakehouse.in_folder(tmp_path))
    feed.attempts.save(attempt(figures=Figures(rows=-1)), "ended")
    assert list(feed.refresh_status([str(DAY)]).violations) == [str(DAY)]
    assert feed.status.live_files(feed.status.snapshot()) == []
