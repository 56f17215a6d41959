"""The sales assets on the stand-in's Spark and OneLake."""

import random
import shutil

import dagster as dg
import polars as pl
import pytest

from fabric_assets import api
from fabric_assets_tests.support.shop import (
    ONLINE_RETAIL,
    doctor,
    expected_totals,
    failure,
)
from fabric_assets_tests.support.standin.jobs import Job

pytestmark = pytest.mark.fabric
DAY = "2026-03-01"


def test_two_settings_move_the_assets_to_fabric(fabric_shop):
    fabric_shop.set(
        fabric_workspace="Retail Data",
        fabric_lakehouse="Sales",
        fabric_executors=3,
    )
    spark = api.spark_resource(fabric_shop.settings)
    assert type(spark).__name__ == "FabricSparkResource"
    assert spark.workspace == "Retail Data"
    assert spark.compute.executors == 3


@pytest.mark.slow
def test_online_retail_takes_one_submit_and_gives_its_known_totals(
    fabric_shop, fabric, corpus
):
    folder = corpus / "online-retail-by-day"
    shutil.copytree(folder / "input", fabric.folder / "Files" / "São João [1]")
    fabric_shop.set(
        sales_input="Files/São João [1]/{date}.csv", **ONLINE_RETAIL
    )
    result = fabric_shop.run("2010-12-01", "2010-12-23")
    assert result.success, failure(result)
    assert fabric_shop.totals() == expected_totals(folder)
    assert len(fabric.jobs) == 1


def test_a_year_is_one_run(fabric_shop):
    [sales] = fabric_shop.definitions.assets
    assert sales.backfill_policy.max_partitions_per_run >= 366


@pytest.mark.slow
def test_with_schemas_launchpad_compute_short_lived_tokens_and_another_lakehouse(
    fabric_shop, fabric
):
    fabric.schema = "dbo"
    landing = (
        fabric.folder.with_name(fabric.add("Lakehouse", "Landing")) / "Files"
    )
    landing.mkdir(parents=True)
    fabric_shop.sell(DAY, 1, 2).rename(landing / f"{DAY}.csv")
    fabric_shop.set(
        sales_input=f"abfss://{fabric.workspace_id}@onelake.dfs.fabric.microsoft.com/Landing.Lakehouse/Files/{{date}}.csv"
    )
    fabric_shop.spark = fabric.resource(token_lifetime=60)
    result = fabric_shop.run(
        DAY, compute={"executor_size": "56g", "cost_tags": {"team": "Finanças"}}
    )
    assert result.success, failure(result)

    [job] = fabric.jobs
    [row] = fabric_shop.table("dbo/job_status").to_dicts()
    assert fabric_shop.totals("dbo/aggregated_sales") == {DAY: (3, 2)}
    assert job.config["executorCores"] == 8
    assert row["cost_tags"] == '{"team": "Finanças"}'
    assert row["job_id"] == job.id
    assert row["queued_seconds"] == 4
    assert len(fabric.onelake.tokens) > 10
    assert (
        list((fabric.folder / "Files/fabric-assets").glob("[jw]*/**/*.json"))
        == []
    )


def test_a_size_that_fabric_lacks_is_refused_before_any_submit(
    fabric_shop, fabric
):
    fabric_shop.sell(DAY, 1)
    result = fabric_shop.run(DAY, compute={"driver_size": "4g"})
    assert "28g (4 cores)" in failure(result)
    assert fabric.jobs == []


def test_the_audit_leaves_bulk_data_in_fabric(fabric_shop, fabric):
    noise = random.Random(0)
    rows = "".join(
        f"{DAY},{noise.randbytes(500).hex()},1\n" for _ in range(5000)
    )
    path = fabric_shop.write(f"{DAY}.csv", f"order_date,note,amount\n{rows}")
    assert fabric_shop.run(DAY).success
    assert fabric.onelake.bytes_read < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"ends_as": "Completed"}, "wrote no result"),
        ({"ignores_parameters": True}, "given no parameters"),
        ({"ignores_parameters": True, "hides_errors": True}, "wrote no result"),
    ],
)
def test_completed_without_our_result_is_a_failure(
    fabric_shop, fabric, job, words
):
    fabric_shop.sell(DAY, 1)
    fabric.next_jobs = [Job(**job)]
    assert words in failure(fabric_shop.run(DAY))
    assert fabric_shop.totals() == {}
    assert fabric_shop.statuses(DAY)[0]["status"] == "failed"


@pytest.mark.parametrize("hides_errors", [False, True])
def test_the_notebooks_own_traceback_reaches_dagster(
    fabric_shop, fabric, hides_errors
):
    fabric_shop.sell(DAY, 1, "bad")
    fabric_shop.feed.lakehouse.create(
        "Files/fabric-assets/rejects", b"in the way of a folder"
    )
    fabric.next_jobs = [Job(hides_errors=hides_errors)]
    result = fabric_shop.run(DAY)
    metadata = result.get_step_failure_events()[
        0
    ].step_failure_data.user_failure_data.metadata
    assert "fabric-assets/rejects" in failure(result)
    assert "sales/job/job.py" in metadata["traceback"].value
    assert "snapshots" in fabric_shop.statuses(DAY)[0]["job_url"]


def test_a_job_that_runs_twice_changes_no_data(fabric_shop, fabric):
    fabric_shop.sell(DAY, 1, 2)
    fabric.next_jobs = [Job(executions=2)]
    assert fabric_shop.run(DAY).success
    assert (
        fabric_shop.totals() == fabric_shop.totals("raw_sales") == {DAY: (3, 2)}
    )


def test_no_access_to_onelake_says_what_to_grant_and_is_not_retried(
    fabric_shop, fabric
):
    fabric.onelake.forbidden = True
    fabric_shop.set(sales_retries=2)
    result = fabric_shop.run(DAY)
    assert "Contributor" in failure(result)
    assert result.retry_attempts_for_node("sales") == 0


def test_doctor_checks_each_link_to_fabric(
    fabric_shop, fabric, monkeypatch, capsys
):
    fabric_shop.set(fabric_workspace="Retail Data", fabric_lakehouse="Sales")
    fabric_shop.sell(DAY, 1)
    for lakehouse, words in (
        ("Sales", "ok    Input: 1 file"),
        ("Sails", "FAIL  Lakehouse: No Lakehouse"),
    ):
        monkeypatch.setattr(
            api,
            "spark_resource",
            lambda _, name=lakehouse: fabric.resource(lakehouse=name),
        )
        assert doctor(fabric_shop, test_alert=False) == (lakehouse == "Sales")
        out = capsys.readouterr().out
        assert words in out
        assert "Java" not in out


@pytest.mark.parametrize("backend", ["fabric_shop", "shop"])
def test_the_example_notebook_runs_on_both_backends(request, backend):
    from examples.drop_nulls import clean_events

    shop = request.getfixturevalue(backend)
    events = shop.lakehouse / "Files" / "events" / DAY
    events.mkdir(parents=True)
    pl.DataFrame(
        {"id": [1, 2, 3], "value": [1.5, None, 0]}, strict=False
    ).write_parquet(events / "a.parquet")
    spark = shop.spark or api.spark_resource(shop.settings)
    result = dg.materialize(
        [clean_events], resources={"spark": spark}, partition_key=DAY
    )
    assert (
        result.asset_materializations_for_node("clean_events")[0]
        .metadata["exit_value"]
        .value
        == "2"
    )
    written = pl.read_parquet(
        shop.lakehouse / f"Files/clean_events/day={DAY}/*.parquet"
    )
    assert sorted(written["id"]) == [1, 3]


def test_opening_the_ui_makes_no_request_to_fabric(fabric_shop, fabric):
    definitions = fabric_shop.definitions
    with dg.build_sensor_context(
        fabric_shop.instance, resources=definitions.resources
    ) as context:
        definitions.resolve_sensor_def("sales_watchdog").evaluate_tick(context)
    assert fabric.calls == []
    assert fabric.onelake.tokens == set()
