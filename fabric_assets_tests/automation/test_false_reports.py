"""The buttons that change Dagster's records without a run, and how the watchdog answers."""

import dagster as dg
import pytest

from fabric_assets import daily_partitions
from fabric_assets.automation import false_checks
from fabric_assets.dagster_internals import check_history, report_in_run
from fabric_assets.publish.days import range_tags

SOUND, RED, NEVER_RUN = DAYS = "2026-03-01", "2026-03-02", "2026-03-03"
TOTALS = dg.AssetKey("aggregated_sales")
AUDIT = dg.AssetCheckKey(TOTALS, "audit")


@pytest.fixture
def shop(fake_shop):
    """The red day was published once, and its newer input is bad."""
    fake_shop.sell(SOUND, 1)
    fake_shop.sell(RED, 2)
    fake_shop.run(SOUND, RED)
    fake_shop.sell(RED, "bad")
    fake_shop.run(RED)
    return fake_shop


@pytest.fixture
def watch(tick):
    """Ticks the watchdog, which has ticked once before."""
    tick("sales_watchdog")
    return lambda: tick("sales_watchdog")


def colours(shop, key):
    found = shop.instance.get_status_by_partition(key, DAYS, daily_partitions(shop.settings))
    return [status and status.value for status in found.values()]


def audits(shop):
    """As the check's Partitions tab works them out."""
    wanted = [(AUDIT, daily_partitions(shop.settings))]
    state = shop.instance.event_log_storage.get_asset_check_state(wanted)[AUDIT]
    shown = {
        day: status.value
        for status, days in state.subsets.items()
        for day in days.subset_value.get_partition_keys()
    }
    return [shown.get(day) for day in DAYS]


def latest_audit(shop, day):
    return check_history(shop.instance, AUDIT, day, 1)[0].evaluation


def report_audit(shop, day, passed=True):
    reported = dg.AssetCheckEvaluation(TOTALS, "audit", passed, partition=day)
    shop.instance.report_runless_asset_event(reported)


def queue_every_day(shop):
    job = shop.definitions.resolve_job_def("sales_job")
    return shop.instance.create_run_for_job(job, tags=range_tags(DAYS))


def test_a_day_that_is_reported_as_materialised_stays_green_only_if_it_is_sound(shop, watch):
    for day in DAYS:
        shop.instance.report_runless_asset_event(dg.AssetMaterialization(TOTALS, partition=day))
    assert colours(shop, TOTALS) == ["MATERIALIZED"] * 3
    watch()
    watch()
    assert colours(shop, TOTALS) == ["MATERIALIZED", "FAILED", "FAILED"]
    assert len(shop.instance.get_runs()) == 3
    [cause] = shop.instance.fetch_observations(TOTALS, 1).records
    assert 'Use "Materialize"' in cause.asset_observation.metadata["not_published_because"].value


def test_job_status_stays_green_after_a_report_only_for_a_day_that_was_attempted(shop, watch):
    key = dg.AssetKey("job_status")
    for day in DAYS:
        shop.instance.report_runless_asset_event(dg.AssetMaterialization(key, partition=day))
    watch()
    assert colours(shop, key) == ["MATERIALIZED", "MATERIALIZED", "FAILED"]


def test_a_reported_pass_gives_way_to_the_last_real_result(shop, watch):
    cause = latest_audit(shop, RED).description
    for day in (*DAYS, None):
        report_audit(shop, day)
    assert [latest_audit(shop, day).passed for day in DAYS] == [True] * 3
    watch()
    watch()
    assert (audits(shop), len(shop.instance.get_runs())) == (["SUCCEEDED", "FAILED", "FAILED"], 3)
    red = latest_audit(shop, RED)
    assert (red.description, red.severity.value) == (cause, "ERROR")
    assert 'Use "Execute all"' in red.metadata["put_back_because"].value
    for day in (NEVER_RUN, None):
        unchecked = latest_audit(shop, day)
        assert (unchecked.passed, unchecked.severity.value) == (False, "WARN")
        assert 'Use "Materialize"' in unchecked.description


def test_a_reported_failure_stands(shop, watch):
    report_audit(shop, SOUND, passed=False)
    watch()
    assert (latest_audit(shop, SOUND).passed, len(shop.instance.get_runs())) == (False, 2)


def test_an_old_pass_is_not_put_back_over_the_result_of_a_run_under_way(shop, watch):
    run = queue_every_day(shop)
    report_audit(shop, SOUND)
    watch()
    found = dg.AssetCheckEvaluation(TOTALS, "audit", False, description="Bad.", partition=SOUND)
    report_in_run(shop.instance, run, found)
    watch()
    assert latest_audit(shop, SOUND).description == "Bad."


def test_deleting_a_terminated_run_leaves_no_check_in_progress(shop, watch, monkeypatch):
    monkeypatch.setattr(false_checks, "_PER_TICK", 7)
    run = queue_every_day(shop)
    shop.instance.report_run_canceled(run)
    watch()
    assert audits(shop) == ["SKIPPED"] * 3
    shop.instance.delete_run(run.run_id)
    assert audits(shop) == ["IN_PROGRESS"] * 3
    for _ in range(3):
        watch()
    assert audits(shop) == ["SUCCEEDED", "FAILED", "FAILED"]
    assert colours(shop, TOTALS) == ["MATERIALIZED", "FAILED", None]
    assert len(shop.instance.get_runs()) == 4, "four checks of three days take two ticks"


@pytest.mark.parametrize("is_bad_data", [True, False])
def test_deleting_a_failed_run_leaves_its_day_red(shop, watch, is_bad_data):
    def crash(*_):
        raise RuntimeError("Spark is down.")

    shop.sell(SOUND, "bad" if is_bad_data else 3)
    shop.script.before = [] if is_bad_data else [crash]
    shop.instance.delete_run(shop.run(SOUND).run_id)
    assert colours(shop, TOTALS)[0] == "MATERIALIZED"
    watch()
    runs = shop.instance.get_runs_count()
    watch()
    assert (colours(shop, TOTALS), shop.instance.get_runs_count()) == (
        ["FAILED", "FAILED", None],
        runs,
    )


def test_a_cursor_that_holds_only_an_event_id_is_taken_up(shop):
    [newest] = shop.instance.fetch_materializations(TOTALS, 1).records
    shop.instance.report_runless_asset_event(dg.AssetMaterialization(TOTALS, partition=RED))
    definitions, cursor = shop.definitions, str(newest.storage_id)
    with dg.build_sensor_context(shop.instance, cursor, resources=definitions.resources) as context:
        definitions.resolve_sensor_def("sales_watchdog").evaluate_tick(context)
    assert colours(shop, TOTALS)[1] == "FAILED"
