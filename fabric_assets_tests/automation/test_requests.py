from datetime import date, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import dagster as dg
import pytest
from dagster._utils.schedules import schedule_execution_time_iterator

from fabric_assets.errors import AccessError, JobFailed
from fabric_assets.lakehouse.tables import Table
from fabric_assets_tests.support.shop import checks, days_ago

YESTERDAY = days_ago(1)


def scheduled(shop, when=None):
    definitions = shop.definitions
    context = dg.build_schedule_context(
        shop.instance,
        when or shop.settings.timing().now(),
        definitions.resources,
        definitions.get_repository_def(),
    )
    with context:
        found = definitions.resolve_schedule_def(
            "sales_schedule"
        ).evaluate_tick(context)
    return [request.partition_key for request in found.run_requests]


def days(requests):
    return [request.partition_key for request in requests]


def test_nothing_that_spends_capacity_starts_switched_on(shop):
    def running():
        instigators = [*shop.definitions.schedules, *shop.definitions.sensors]
        return {
            found.name
            for found in instigators
            if found.default_status.value == "RUNNING"
        }

    before = running()
    shop.set(sales_automation=True)
    assert running() - before == {
        "sales_schedule",
        "sales_input_sensor",
        "sales_upkeep_schedule",
    }


@pytest.mark.parametrize("zone", ["Europe/Lisbon", "Europe/Madrid"])
@pytest.mark.parametrize("change", [date(2025, 3, 30), date(2025, 10, 26)])
def test_each_day_around_a_clock_change_runs_once(shop, zone, change):
    shop.set(sales_timezone=zone)
    schedule = shop.definitions.resolve_schedule_def("sales_schedule")
    start = datetime.combine(
        change - timedelta(1), datetime.min.time(), ZoneInfo(zone)
    )
    ticks = schedule_execution_time_iterator(
        start.timestamp(), schedule.cron_schedule, schedule.execution_timezone
    )
    found = [day for when in islice(ticks, 4) for day in scheduled(shop, when)]
    assert found == [str(change + timedelta(n)) for n in range(-2, 2)]


def test_the_schedule_starts_no_spark_for_input_that_it_has_judged(shop):
    shop.sell(YESTERDAY, "bad")
    assert scheduled(shop) == [YESTERDAY]
    shop.run(YESTERDAY)
    assert scheduled(shop) == []
    shop.sell(YESTERDAY, 1)
    assert scheduled(shop) == [YESTERDAY]
    shop.run(YESTERDAY)
    assert scheduled(shop) == []
    assert shop.run(YESTERDAY, skip_unchanged=True).success
    assert len(shop.statuses(YESTERDAY)) == 2


def test_today_is_refreshed_only_when_asked_and_once_it_has_input(shop):
    shop.set(sales_cron="0 * * * *", sales_refresh_today=True)
    assert scheduled(shop) == [YESTERDAY]
    shop.sell(days_ago(0), 1)
    assert scheduled(shop) == [YESTERDAY, days_ago(0)]
    assert shop.run(days_ago(0)).success
    shop.set(sales_refresh_today=False)
    assert scheduled(shop) == [YESTERDAY]


def test_the_sensor_asks_once_for_each_version_of_each_recent_day(shop, tick):
    for ago in (15, 4, 3, 2):
        shop.sell(days_ago(ago), 1)
    first = tick("sales_input_sensor")
    assert days(first) == [days_ago(4), days_ago(3), days_ago(2)]
    assert [r.run_key for r in tick("sales_input_sensor")] == [
        r.run_key for r in first
    ]

    shop.run(days_ago(4), days_ago(2))
    assert tick("sales_input_sensor") == []
    shop.sell(days_ago(3), 2)
    [again] = tick("sales_input_sensor")
    assert again.partition_key == days_ago(3)
    assert (again.run_key == first[1].run_key) is False


def test_the_sensor_leaves_files_being_written_and_days_under_way(shop, tick):
    shop.sell(days_ago(3), 1, age=0)
    shop.sell(days_ago(2), 1)
    shop.sell(YESTERDAY, 1)
    job = shop.definitions.resolve_job_def("sales_job")
    shop.instance.create_run_for_job(job, tags={"dagster/partition": YESTERDAY})
    assert days(tick("sales_input_sensor")) == [days_ago(2)]
    shop.run(days_ago(2))
    assert tick("sales_input_sensor") == []
    assert (
        tick.last.skip_message
        == f"{days_ago(3)}: waiting for the input to settle."
    )
    assert scheduled(shop) == []


def test_the_sensor_catches_up_closed_days(shop, tick):
    shop.set(sales_missing_day="empty", sales_start_date=days_ago(3))
    shop.sell(days_ago(3), 1)
    assert days(tick("sales_input_sensor"))[:2] == [days_ago(3), days_ago(2)]


def test_a_many_day_input_is_asked_for_as_one_range(shop, tick):
    shop.set(sales_input="Files/in/all.csv", sales_lookback_days=5)
    shop.set(sales_settle_seconds=0)
    shop.write("all.csv", "order_date,amount\n", age=0)
    [request] = tick("sales_input_sensor")
    assert [
        value for name, value in request.tags.items() if "range" in name
    ] == [
        days_ago(5),
        YESTERDAY,
    ]


def test_a_many_day_input_is_not_asked_for_days_after_it_was_saved(shop, tick):
    shop.set(sales_input="Files/in/all.csv", sales_lookback_days=3)
    shop.write("all.csv", "order_date,amount\n", age=3 * 24 * 3600)
    assert days(tick("sales_input_sensor")) == [days_ago(3)]


def run_as_asked(shop, request):
    return shop.run(
        request.partition_key, tags=request.tags, skip_unchanged=True
    )


@pytest.mark.parametrize(
    "fault", [AccessError("No access: 403."), JobFailed("An outage.")]
)
def test_a_day_that_met_a_fault_is_asked_for_again_after_a_pause(
    shop, tick, fault
):
    def fail():
        raise fault

    day = days_ago(2)
    shop.sell(day, 1)
    shop.script.before = [fail]
    [first] = tick("sales_input_sensor")
    result = run_as_asked(shop, first)
    assert {
        asset: found.passed for (asset, _), found in checks(result).items()
    } == {"job_status": True}
    shop.set(sales_retry_seconds=300)
    assert tick("sales_input_sensor") == []
    assert "another try" in tick.last.skip_message
    shop.set(sales_retry_seconds=0)
    [again] = tick("sales_input_sensor")
    assert again.run_key != first.run_key
    assert run_as_asked(shop, again).success is True
    assert tick("sales_input_sensor") == []


def test_a_stopped_day_is_left_alone_unless_its_tables_disagree(
    shop, tick, monkeypatch
):
    def interrupt():
        raise KeyboardInterrupt

    day = days_ago(2)
    commit = Table.commit
    shop.sell(day, 1)
    shop.script.before = [interrupt]
    shop.run(day)
    assert tick("sales_input_sensor") == []

    with monkeypatch.context() as patch:
        patch.setattr(
            Table,
            "commit",
            lambda t, *a, **k: (
                interrupt()
                if t.name == "aggregated_sales"
                else commit(t, *a, **k)
            ),
        )
        shop.run(day)
    assert [row["status"] for row in shop.statuses(day)] == ["cancelled"] * 2
    [request] = tick("sales_input_sensor")
    assert run_as_asked(shop, request).success
    assert shop.totals() == shop.totals("raw_sales") == {day: (1, 1)}
