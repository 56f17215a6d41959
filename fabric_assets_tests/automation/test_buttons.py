"""What Dagster's buttons launch, and what its pages then have to show."""

import dagster as dg
import pytest
from dagster._core.instance.runs.run_domain import RunDomain

from fabric_assets.automation.watchdog import record_ending
from fabric_assets.errors import AccessError
from fabric_assets.sales.assets import sales_dataset
from fabric_assets.sales.feed import Feed
from fabric_assets_tests.support.shop import checks, failure, green

A = "2026-03-01"
B = "2026-03-02"
TABLES = {"raw_sales", "sales_breakdown", "aggregated_sales"}


@pytest.fixture
def shop(fake_shop):
    fake_shop.set(sales_group_by="note")
    fake_shop.sell(A, 1)
    fake_shop.sell(B, 2)
    return fake_shop


def status_page(shop, day):
    """Each state that the page has shown, oldest first."""
    wanted = dg.AssetRecordsFilter(
        dg.AssetKey("job_status"), asset_partitions=[day]
    )
    records = shop.instance.fetch_materializations(
        wanted, 10, ascending=True
    ).records
    shown = [record.asset_materialization.metadata for record in records]
    return [(facts["attempts"].value, facts["status"].value) for facts in shown]


def causes_shown(shop):
    records = shop.instance.fetch_observations(
        dg.AssetKey("aggregated_sales"), 10
    ).records
    return {
        r.partition_key: r.asset_observation.metadata[
            "not_published_because"
        ].value
        for r in records
    }


def status_sensor(shop, run_id):
    run = shop.instance.get_run_by_id(run_id)
    record_ending(
        sales_dataset(shop.settings.feed()), shop.feed, shop.instance, run
    )


def from_asset_failure(shop, result):
    plan = shop.instance.get_execution_plan_snapshot(
        result.dagster_run.execution_plan_snapshot_id
    )
    assets, _ = RunDomain(shop.instance).get_keys_to_reexecute(
        result.run_id, plan
    )
    return {key.path[0] for key in assets}


def execute_all(shop, **tags):
    job = dg.define_asset_job(
        "j", dg.AssetSelection.checks_for_assets("aggregated_sales")
    )
    merged = dg.Definitions.merge(shop.definitions, dg.Definitions(jobs=[job]))
    return merged.resolve_job_def("j").execute_in_process(
        instance=shop.instance, tags=tags
    )


def raises(error):
    def fail(*_, **__):
        raise error

    return fail


def test_the_job_status_page_follows_its_table_however_a_run_ends(shop):
    alone = shop.run(A, only="raw_sales").run_id
    planned = shop.instance.get_latest_planned_materialization_info(
        dg.AssetKey("job_status"), A
    )
    assert status_page(shop, A) == [(1, "succeeded")]
    assert planned.run_id == alone
    status_sensor(shop, alone)
    shop.script.before = [raises(KeyboardInterrupt())]
    status_sensor(shop, shop.run(A).run_id)
    job = shop.definitions.resolve_job_def("sales_job")
    dead = shop.instance.create_run_for_job(job, tags={"dagster/partition": A})
    shop.instance.report_run_failed(dead, "The run's process died.")
    status_sensor(shop, dead.run_id)
    assert status_page(shop, A) == [
        (1, "succeeded"),
        (2, "cancelled"),
        (3, "failed"),
    ]
    assert status_page(shop, A) == [
        (row["attempt"], row["status"]) for row in shop.statuses(A)
    ]


@pytest.mark.parametrize("is_bad_data", [True, False])
def test_a_mixed_range_shows_its_cause_and_runs_again_from_asset_failure(
    shop, is_bad_data
):
    if is_bad_data:
        shop.sell(B, "bad")
    else:
        shop.script.after = [lambda: shop.sell(B, 2, 3)]
    result = shop.run(A, B)
    cause = shop.statuses(B)[0]["error"]
    assert from_asset_failure(shop, result) == TABLES
    assert causes_shown(shop) == {B: cause}
    failed = {key for key, check in checks(result).items() if not check.passed}
    assert failed == {(table, B) for table in TABLES if is_bad_data}
    assert (
        "Not compared"
        in checks(result, "like_recent_days")["aggregated_sales", A].description
    )


def test_a_lakehouse_that_refuses_shows_its_cause_and_fails_no_audit(
    shop, monkeypatch
):
    monkeypatch.setattr(
        Feed, "upgrade", raises(AccessError("403: no right to read."))
    )
    result = shop.run(A)
    assert causes_shown(shop) == {A: "403: no right to read."}
    assert checks(result) == {}


def test_execute_all_warns_when_there_is_nothing_to_audit(shop):
    [check] = checks(execute_all(shop)).values()
    assert check.passed is False
    assert check.severity.value == "WARN"
    assert 'Use "Materialize" first' in check.description


def test_execute_all_checks_the_published_days(shop):
    def results(name="audit", **tags):
        found = checks(execute_all(shop, **tags), name)
        return {
            day: (check.passed, check.description)
            for (_, day), check in found.items()
        }

    shop.run(A, B)
    assert results() == {
        None: (True, f"Passed for the newest published days: {A} to {B}.")
    }
    assert (
        "Not compared"
        in results("like_recent_days", **{"dagster/partition": A})[A][1]
    )
    [path] = shop.lakehouse.glob(f"Tables/raw_sales/*/batch_date={B}/*.parquet")
    path.write_bytes(b"damaged")
    assert {day: passed for day, (passed, _) in results().items()} == {
        B: False,
        None: False,
    }


def test_a_bad_launchpad_value_fails_plainly_and_leaves_each_day_as_it_was(
    shop,
):
    shop.set(sales_retries=2)
    shop.sell(B, "bad")
    shop.run(A, B)
    for config, words in [
        (
            {"max_rejected": 5.0},
            "max_rejected cannot be 5.0: it should be less than or equal to 1.",
        ),
        (
            {"compute": {"driver_size": "1g"}},
            "compute.driver_size cannot be '1g': Fabric does not",
        ),
        ({"restore_attempt": -1}, "restore_attempt cannot be -1"),
    ]:
        result = shop.run(A, B, **config)
        assert words in failure(result)
        assert green(result) == [A]
        assert result.retry_attempts_for_node("sales") == 0
    result = shop.run(A, restore_attempt=7)
    status_sensor(shop, result.run_id)
    assert "Those that did: 1" in failure(result)
    assert green(result) == [A]
    assert [row["status"] for row in shop.statuses(A)] == ["succeeded"]


def test_a_run_without_a_day_or_with_a_sample_over_one_says_so(shop):
    def launch(job, config, **day):
        return failure(
            shop.definitions.resolve_job_def(job).execute_in_process(
                config, raise_on_error=False, **day
            )
        )

    too_large = {"ops": {"trial": {"config": {"sample": 50}}}}
    assert launch("sales_trial", too_large, partition_key=A).startswith(
        "sample cannot be 50"
    )
    for job in ("sales_trial", "sales_job"):
        assert launch(job, {}).startswith("The run names no day")


def test_a_derived_asset_that_is_launched_without_a_day_says_so(shop):
    shop.run(A)
    result = shop.definitions.resolve_implicit_global_asset_job_def().execute_in_process(
        instance=shop.instance,
        raise_on_error=False,
        asset_selection=[dg.AssetKey("aggregated_sales")],
    )
    logged = [
        entry.user_message for entry in shop.instance.all_logs(result.run_id)
    ]
    assert any(message.startswith("The run names no day") for message in logged)


def test_a_trial_that_reads_no_row_says_what_to_do(shop):
    shop.sell(A)
    result = shop.definitions.resolve_job_def("sales_trial").execute_in_process(
        partition_key=A
    )
    [output] = [
        e.step_output_data.metadata
        for e in result.all_events
        if e.is_successful_output
    ]
    assert "set sample to 1" in output["hint"].value
    assert "estimated_full_rows" not in output


def test_every_sensor_and_schedule_says_what_it_does(shop):
    automation = [*shop.definitions.sensors, *shop.definitions.schedules]
    assert len(automation) == 8
    assert [one.name for one in automation if not one.description] == []


def page_of(shop, asset, day):
    wanted = dg.AssetRecordsFilter(dg.AssetKey(asset), asset_partitions=[day])
    [record] = shop.instance.fetch_materializations(wanted, 1).records
    return record.asset_materialization.metadata


def test_a_days_page_says_that_it_was_restated_or_restored(shop):
    shop.run(A)
    assert "restated" not in page_of(shop, "aggregated_sales", A)
    shop.sell(A, 1, 4)
    shop.run(A)
    shop.run(A, skip_unchanged=True)
    page = page_of(shop, "aggregated_sales", A)
    assert page["restated"].value == "The total changed from 1.00 to 5.00."
    assert page["what_changed"].value.startswith(f"file changed: {A}.csv")

    shop.run(A, restore_attempt=1)
    page = page_of(shop, "aggregated_sales", A)
    assert page["restored"].value == "Restored attempt 1."
    assert page["restated"].value == "The total changed from 5.00 to 1.00."
    attempts = [
        record.data
        for record in page_of(shop, "job_status", A)["preview"].records
    ]
    assert [row["total"] for row in attempts] == ["1.00", "5.00", "1.00"]
    assert [row["files"] for row in attempts] == [f"{A}.csv"] * 2 + [None]


def test_the_total_is_the_first_plot_and_keeps_its_name(shop):
    shop.run(A)
    page = page_of(shop, "aggregated_sales", A)
    plots = sorted(
        name
        for name, entry in page.items()
        if isinstance(entry.value, int | float)
    )
    assert plots[0] == "Total"
    assert page["Total"].value == page["total"].value == 1


def test_the_launchpad_offers_restore_attempt_and_its_default_restores_nothing(
    shop,
):
    job = shop.definitions.resolve_job_def("sales_job")
    defaults = dg.validate_run_config(job)["ops"]["sales"]["config"]
    assert defaults["restore_attempt"] == 0
    assert shop.run(A, restore_attempt=0).success


def test_only_the_jobs_own_backfill_runs_day_by_day(shop):
    shop.set(sales_days_per_run=9)
    definitions = shop.definitions
    assert (
        definitions.resolve_job_def(
            "sales_job"
        ).backfill_policy.max_partitions_per_run
        == 1
    )
    of_assets = definitions.resolve_implicit_global_asset_job_def()
    assert of_assets.backfill_policy.max_partitions_per_run == 9


def test_a_day_that_fails_does_not_fail_the_comparison_with_recent_days(shop):
    shop.sell(B, "bad")
    check = checks(shop.run(A, B), "like_recent_days")["aggregated_sales", B]
    assert check.passed
    assert check.description.startswith(
        "Not compared: the run did not publish the day"
    )


@pytest.mark.parametrize("days", [[B], [A, B]])
def test_a_refused_run_leaves_a_day_that_never_ran_missing(shop, days):
    shop.run(A)
    result = shop.run(*days, restore_attempt=1)
    status_sensor(shop, result.run_id)
    cause = "published nothing" if days == [B] else "takes one day"
    assert cause in failure(result)
    partitions = shop.definitions.resolve_job_def("sales_job").partitions_def
    for table in (*TABLES, "job_status"):
        shown = shop.instance.get_status_by_partition(
            dg.AssetKey(table), [A, B], partitions
        )
        assert shown[A].name == "MATERIALIZED"
        assert shown[B] is None
    assert causes_shown(shop) == {}
