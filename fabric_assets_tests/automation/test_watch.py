import os
from datetime import UTC, date, datetime, timedelta

import pytest

from fabric_assets.automation.watchdog import record_ending
from fabric_assets.engines.owner import Owner
from fabric_assets.publish.attempts import Attempt, DayRecord
from fabric_assets.sales.assets import sales_dataset
from fabric_assets.sales.guards import warnings
from fabric_assets_tests.support.shop import checks

DAY = "2026-03-01"


@pytest.mark.parametrize(
    ("ending", "status"), [("cancel", "cancelled"), ("failure", "failed")]
)
def test_a_run_that_ends_before_it_begins_is_in_job_status(
    shop, ending, status
):
    definitions = shop.definitions
    instance = shop.instance
    run = instance.create_run_for_job(
        definitions.resolve_job_def("sales_job"),
        tags={"dagster/partition": DAY},
    )
    (
        instance.report_run_canceled
        if ending == "cancel"
        else instance.report_run_failed
    )(run)
    for _ in range(2):
        record_ending(
            sales_dataset(shop.settings.feed()),
            shop.feed,
            instance,
            instance.get_run_by_id(run.run_id),
        )
    assert [(row["status"], row["run_id"]) for row in shop.statuses(DAY)] == [
        (status, run.run_id)
    ]


def test_upkeep_spares_input_published_data_records_and_live_attempts(shop):
    shop.sell(DAY, 1)
    shop.run(DAY)
    shop.feed.lakehouse.create(
        "Files/fabric-assets/rejects/old/part.json", b"x"
    )
    shop.feed.lakehouse.create(
        "Tables/raw_sales/metadata/v1.metadata.json", b"Iceberg's"
    )
    owner = Owner.current("run", timedelta(1))
    now = datetime.now(UTC)
    live = Attempt(
        id="a-live-attempt",
        run_id="run",
        root_run_id="run",
        owner=owner,
        tables=[],
        days={DAY: DayRecord()},
        day_count=1,
        start_time=now,
        job_token="living",
    )
    shop.feed.attempts.save(live, "submitted")
    for name in ("living", "abandoned"):
        shop.feed.lakehouse.create(
            f"Tables/raw_sales/20260301T000000000000-{name}/batch_date={DAY}/part.parquet",
            b"x",
        )
        shop.feed.lakehouse.create(
            f"Files/fabric-assets/work/{name}/request.json", b"x"
        )

    def files():
        return {path for path in shop.lakehouse.rglob("*") if path.is_file()}

    def removed():
        before = files()
        assert (
            shop.definitions.resolve_job_def("sales_upkeep")
            .execute_in_process()
            .success
        )
        return before - files()

    assert removed() == set()
    for path in files():
        if "_delta_log" not in path.parts:
            os.utime(path, (0, 0))
    gone = removed()
    assert gone
    assert gone == {
        path
        for path in gone | files()
        if "abandoned" in str(path.relative_to(shop.lakehouse))
        or "rejects" in path.parts
    }
    assert shop.totals() == shop.totals("raw_sales") == {DAY: (1, 1)}


def test_an_unusual_day_warns_but_is_published(shop):
    days = [f"2026-03-0{n}" for n in range(1, 8)]
    for day in days:
        shop.sell(day, 10, 10)
    shop.sell(days[-1], 10, 1000)
    result = shop.run(days[0], days[-1])
    found = {
        day: check
        for (_, day), check in checks(result, "like_recent_days").items()
    }
    assert result.success
    assert {day: check.passed for day, check in found.items()} == {
        day: day != days[6] for day in days
    }
    assert [
        day for day in days if "Not compared" in (found[day].description or "")
    ] == days[:5]
    assert found[days[6]].severity.value == "WARN"
    assert found[days[6]].description == "total 1,010 against a usual 20"


@pytest.mark.parametrize(
    ("today", "week_ago", "odd"),
    [
        ({"rows": 10}, {}, ["rows"]),
        ({"rows": 10}, {"rows": 12}, []),
        ({"seconds": 400}, {}, ["seconds"]),
    ],
)
def test_volume_and_duration_are_compared_with_recent_days(
    today, week_ago, odd
):
    usual = {"rows": 100, "total": 500, "seconds": 60}
    day = date(2026, 3, 15)
    figures = {day - timedelta(n): usual for n in range(1, 10)}
    figures |= {day: usual | today, day - timedelta(7): usual | week_ago}
    assert [
        text.split()[0] for text in warnings.oddities(day, figures, 3)
    ] == odd
