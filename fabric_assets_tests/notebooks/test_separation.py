"""Each dataset has its own tables, input version and configuration."""

import os
import time

import dagster as dg
import pytest
from deltalake import DeltaTable

from fabric_assets import daily_partitions, spark_resource
from fabric_assets_tests.support.notebooks import (
    BY_DAY,
    DAYS,
    execute_again,
    job_of,
    launch,
    query_asset,
)
from fabric_assets_tests.support.shop import failure

A = "2026-03-01"
B = "2026-03-02"
C = "2026-03-03"
SUMS = BY_DAY.format(table="raw_sales")


def test_a_second_asset_of_the_same_name_is_refused_until_it_takes_over(shop):
    eu = query_asset(shop, "scores", f"{DAYS}, 1 n", key_prefix="eu")
    us = query_asset(shop, "scores", f"{DAYS}, 2 n", key_prefix="us")
    assert launch(shop, eu, A).success
    assert "belongs to the asset eu/scores" in failure(launch(shop, us, A))
    assert shop.table("scores")["n"].to_list() == [1]
    assert [row["status"] for row in shop.statuses(A)] == ["succeeded"]

    assert launch(shop, us, A, take_over=True).success
    assert "belongs to the asset us/scores" in failure(launch(shop, eu, A))


@pytest.mark.parametrize("table", ["aggregated_sales", "job_status"])
def test_a_notebook_cannot_replace_a_table_of_the_feed(shop, table):
    shop.sell(A, 10)
    assert shop.run(A).success
    before = shop.table(table)
    assert not launch(
        shop, query_asset(shop, table, "1 n", daily=False, key_prefix="gold")
    ).success
    assert shop.table(table).equals(before)


def test_a_prefix_keeps_devs_notebook_tables_from_prods(shop):
    assert launch(shop, query_asset(shop, "scores", f"{DAYS}, 1 n"), A).success
    shop.set(sales_prefix="dev")
    assert launch(shop, query_asset(shop, "scores", f"{DAYS}, 2 n"), A).success
    assert shop.table("scores")["n"].to_list() == [1]
    assert shop.table("dev_scores")["n"].to_list() == [2]


def test_a_notebooks_upkeep_leaves_the_feeds_rejects(shop):
    shop.sell(A, "n/a")
    shop.run(A)
    [reject] = (shop.lakehouse / "Files/fabric-assets/rejects").rglob("*.json")
    os.utime(reject, (time.time() - 5 * 86400,) * 2)
    shop.set(sales_retention_days=1)
    assert launch(shop, query_asset(shop, "scores", f"{DAYS}, 1 n"), A).success
    assert reject.exists()


@pytest.mark.parametrize("deps", [["raw_sales"], []])
def test_executing_again_takes_in_a_corrected_upstream_day(shop, deps):
    shop.sell(A, 10)
    shop.run(A)
    asset = query_asset(shop, "sums", SUMS, deps=deps)
    # The second day has no rows, so the run fails.
    first = launch(shop, asset, A, B)
    shop.sell(A, 11)
    shop.run(A)
    execute_again(shop, job_of(shop, asset), first)
    assert shop.table("sums")["total"].to_list() == [11]


def test_a_parameter_named_code_does_not_hide_a_change_of_code(shop):
    for n in (1, 2):
        launch(
            shop,
            query_asset(
                shop, "scores", f"{DAYS}, {n} n", parameters={"code": "x"}
            ),
            A,
        )
    first, second = shop.feed.attempts_of("scores").covering([A])
    assert first.settings["code"] != second.settings["code"]


def test_a_table_without_days_names_a_red_day_that_it_depends_on(shop):
    shop.sell(A, 10)
    shop.sell(B, "n/a")
    shop.run(A, B)
    total = query_asset(
        shop,
        "total",
        "sum(amount) n from raw_sales",
        daily=False,
        deps=["raw_sales"],
    )
    assert f"raw_sales failed for {B}" in failure(launch(shop, total))
    shop.sell(B, 5)
    shop.run(B)
    assert launch(shop, total).success
    assert shop.table("total")["n"].to_list() == [15]


def test_a_day_waits_for_its_own_upstream_day_only(shop):
    shop.sell(A, 10)
    shop.sell(B, 1)
    shop.run(A, B)
    shop.sell(B, "n/a")
    shop.run(B)
    result = launch(
        shop, query_asset(shop, "sums", SUMS, deps=["raw_sales"]), A, B
    )
    assert failure(result) == f"{B}: raw_sales failed for {B}. Mend that first."
    assert shop.table("sums")["total"].to_list() == [10]


def test_a_red_day_of_any_other_asset_is_named_too(shop):
    @dg.asset(partitions_def=dg.DailyPartitionsDefinition(A, "2026-03-04"))
    def events():
        raise ValueError

    dg.materialize(
        [events], instance=shop.instance, partition_key=B, raise_on_error=False
    )
    total = query_asset(shop, "total", "1 n", daily=False, deps=[events])
    resources = {"spark": spark_resource(shop.settings)}
    result = dg.materialize(
        [events, total],
        selection=[total],
        instance=shop.instance,
        resources=resources,
        raise_on_error=False,
    )
    assert f"events failed for {B}" in failure(result)


def test_automation_turns_an_edited_table_red_and_a_person_replaces_it(shop):
    total = query_asset(shop, "total", "1 n", daily=False)
    launch(shop, total)
    DeltaTable(shop.lakehouse / "Tables/total").update({"n": "5"})
    scheduled = launch(shop, total, tags={"dagster/schedule_name": "nightly"})
    assert "Another tool has edited" in failure(scheduled)
    assert shop.table("total")["n"].to_list() == [5]
    assert launch(shop, total).success
    assert shop.table("total")["n"].to_list() == [1]


def test_a_notebooks_earlier_rows_can_be_restored(shop):
    for n in (1, 2):
        launch(shop, asset := query_asset(shop, "scores", f"{DAYS}, {n} n"), A)
    assert launch(shop, asset, A, restore_attempt=1).success
    assert shop.table("scores")["n"].to_list() == [1]


def grow_export(shop, days):
    sales = [
        f"{d}-{n},{d} 1{n}:00,{s},10\n"
        for d in days
        for n, s in enumerate(["void", "paid"])
    ]
    shop.write(
        "all.csv", "order_id,order_date,status,amount\n" + "".join(sales)
    )


def test_a_backfill_of_a_growing_export_applies_a_new_filter(shop):
    shop.set(sales_input="Files/in/all.csv")
    grow_export(shop, [A, B])
    shop.run(A, B)
    grow_export(shop, [A, B, C])
    shop.set(sales_filter="status = 'paid'")
    assert shop.run(A, C).success
    assert shop.totals() == dict.fromkeys([A, B, C], (10, 1))


def test_a_day_that_the_export_has_left_behind_cannot_take_a_new_filter(shop):
    shop.set(sales_input="Files/in/all.csv")
    grow_export(shop, [A, B])
    shop.run(A, B)
    grow_export(shop, [B, C])
    shop.set(sales_filter="status = 'paid'")
    assert "totals of the earlier settings" in failure(shop.run(A, C))
    assert shop.totals() == {A: (20, 2), B: (10, 1), C: (10, 1)}


def shown(shop, name, day):
    partitions = daily_partitions(shop.settings)
    return shop.instance.get_status_by_partition(
        dg.AssetKey(name), [day], partitions
    )[day].name


def test_sample_data_says_so_and_gives_way_to_real_days(shop, tick):
    shop.set(sales_input=None)
    made_up = shop.run(A)
    sums = launch(shop, query_asset(shop, "sums", SUMS), A)
    for result, name in ((made_up, "raw_sales"), (sums, "sums")):
        [event] = [
            e
            for e in result.get_asset_materialization_events()
            if e.asset_key.path == [name]
        ]
        assert (
            "sample data" in event.materialization.metadata["sample_data"].value
        )
    assert shop.table("sums").height == 1  # in the lakehouse itself

    shop.set(sales_input="Files/in/{date}*.csv")
    tick("sales_watchdog")
    assert shown(shop, "raw_sales", A) == "FAILED"
    assert shop.instance.fetch_materializations(
        dg.AssetKey("raw_sales"), 5
    ).records

    whole = query_asset(
        shop, "whole", "sum(total) total from sums", daily=False, deps=["sums"]
    )
    both = dg.materialize(
        [query_asset(shop, "sums", SUMS), whole],
        resources={"spark": spark_resource(shop.settings)},
        selection=[whole],
        raise_on_error=False,
    )
    assert f"sums holds sample data for {A}" in failure(both)

    shop.sell(B, 7)
    shop.run(B)
    assert launch(shop, query_asset(shop, "sums", SUMS), B).success
    assert shop.table("sums")["total"].to_list() == [7]
    assert shown(shop, "sums", A) == "FAILED"


def test_the_command_keeps_a_sample_run_out_of_a_real_feeds_history(shop, cli):
    (home := shop.folder / "home").mkdir()
    shop.sell(A, 7)
    assert cli("run", "--to", A, DAGSTER_HOME=str(home))[0] == 0
    assert cli("run", "--to", B, DAGSTER_HOME=str(home), SALES_INPUT="")[0] == 0
    with dg.DagsterInstance.from_config(str(home)) as instance:
        assert instance.get_materialized_partitions(
            dg.AssetKey("raw_sales")
        ) == {A}
