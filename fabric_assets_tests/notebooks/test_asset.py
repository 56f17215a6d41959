"""A user's notebook as an audited table."""

import importlib
import sys
from datetime import date

import dagster as dg
import pandera.polars as pa
import pytest
from deltalake import DeltaTable

from fabric_assets import (
    daily_partitions,
    notebook_asset,
    notebook_sensors,
    spark_resource,
)
from fabric_assets.automation import alert_rules
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.days import days_between
from fabric_assets.steps.dataset import range_tags
from fabric_assets_tests.support.shop import checks, failure, green

WEEK = days_between("2026-03-02", "2026-03-08")
A, B = WEEK[:2]
HEAD = f"# Fabric notebook source\n\n# PARAMETERS CELL {'*' * 20}\n\n"
DAYS = "explode(sequence(date'{first_day}', date'{last_day}')) as batch_date"


class Numbers(pa.DataFrameModel):
    n: pa.typing.Series[int] = pa.Field(ge=0)


def materialise(shop, asset, *days):
    spark = shop.spark or spark_resource(shop.settings)
    return dg.materialize(
        [asset],
        instance=shop.instance,
        resources={"spark": spark},
        tags=range_tags(list(days)) if days else None,
        raise_on_error=False,
    )


@pytest.fixture
def run(shop):
    """Publishes `select <columns>` for some days or, with none, as a whole table."""

    def publish(columns, *days, code=None, **options):
        code = code or f'result = spark.sql(f"select {columns}")'
        path = shop.folder / "mine.py"
        path.write_text(
            f"{HEAD}first_day = last_day = n = 0\n\n# CELL {'*' * 20}\n\n{code}\n"
        )
        partitions = daily_partitions(shop.settings) if days else None
        asset = notebook_asset(
            "mine",
            path,
            partitions_def=partitions,
            settings=shop.settings,
            **options,
        )
        return materialise(shop, asset, *days)

    return publish


def rows(shop, name="mine"):
    table = (
        (shop.spark or spark_resource(shop.settings)).read_table(name).collect()
    )
    return table.sort(table.columns).to_dicts()


@pytest.mark.parametrize("backend", ["shop", "fabric_shop"])
def test_the_example_publishes_six_days_and_alerts_once_for_the_seventh(
    request, backend, inbox, monkeypatch
):
    shop = request.getfixturevalue(backend)
    bad = WEEK[3]
    shop.set(**inbox.settings)
    for name, value in shop.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delitem(sys.modules, "examples.customer_scores", raising=False)
    example = importlib.import_module("examples.customer_scores")
    dg.Definitions.validate_loadable(example.defs)
    real = shop.spark

    def load(amount, nameless=None):
        for day in WEEK:
            other = "" if day == nameless else "rui"
            shop.write(
                f"{day}.csv",
                f"order_date,customer,amount\n{day},ana,40\n{day},{other},{amount}\n",
            )
        assert shop.scripted(fake=True).run(WEEK[0], WEEK[-1]).success
        shop.spark = real
        if nameless:  # the writer without a JVM stores a blank as text
            DeltaTable(shop.lakehouse / "Tables/raw_sales").update(
                {"customer": "null"}, predicate="customer = ''"
            )

    load(10)
    first = materialise(shop, example.scores, bad)
    assert first.success, failure(first)
    load(20, nameless=bad)
    result = materialise(shop, example.scores, WEEK[0], WEEK[-1])
    assert green(result, "scores") == [day for day in WEEK if day != bad]
    scores = {
        str(r["batch_date"]): r["score"]
        for r in rows(shop, "scores")
        if r["customer"] == "rui"
    }
    assert scores == dict.fromkeys(WEEK, 50) | {bad: 25}
    found = checks(result)["scores", bad]
    assert found.passed is False
    assert found.metadata["failing_rows"].value == 1
    assert [(post["kind"], post["days"]) for post in inbox.to("webhook")] == [
        ("failed", [bad])
    ]
    ours = [row for row in shop.statuses(bad) if row["tables"] == "scores"]
    assert [(row["attempt"], row["status"]) for row in ours] == [
        (1, "succeeded"),
        (2, "failed"),
    ]
    assert len(shop.statuses(bad)) == 4
    if backend == "fabric_shop":
        assert len(request.getfixturevalue("fabric").jobs) == 2


def test_a_new_column_is_added_and_a_changed_type_is_refused(run, shop):
    assert "dtype" in failure(run(f"{DAYS}, 'wrong' as n", A, schema=Numbers))
    assert run(
        f"{DAYS}, {{n}}L as n", A, B, schema=Numbers, parameters={"n": 7}
    ).success
    assert run(f"{DAYS}, 2L as n, array(1) as more", B).success
    assert "n is string, and long in mine" in failure(
        run(f"{DAYS}, 'x' as n", B)
    )
    assert rows(shop) == [
        {"batch_date": date.fromisoformat(A), "n": 7, "more": None},
        {"batch_date": date.fromisoformat(B), "n": 2, "more": [1]},
    ]


def test_other_days_no_result_and_no_rows_fail(run, shop):
    assert f"rows for {B}, outside" in failure(
        run(f"date'{B}' as batch_date, 1 as n", A)
    )
    assert "no day (null)" in failure(
        run("cast(null as date) as batch_date, 1 as n", A)
    )
    assert "no `result`" in failure(run("", A, code="pass"))
    assert "no `result`" in failure(
        run("", A, code="notebookutils.notebook.exit('')")
    )
    only_a = f"date'{A}' as batch_date, 1 as n"
    result = run(only_a, A, B)
    assert green(result, "mine") == [A]
    assert "allow_empty" in failure(result)
    assert run(only_a, A, B, allow_empty=True).success is True
    assert len(rows(shop)) == 1


@pytest.mark.parametrize("backend", ["shop", "fabric_shop"])
def test_exit_publishes_the_result_that_is_set(backend, request):
    shop = request.getfixturevalue(backend)
    code = "result = spark.range(1)\nmssparkutils.notebook.exit('done')\nresult = spark.range(5)"
    (path := shop.folder / "mine.py").write_text(
        f"{HEAD}n = 0\n\n# CELL {'*' * 20}\n\n{code}\n"
    )
    assert materialise(
        shop, notebook_asset("mine", path, settings=shop.settings)
    ).success
    assert rows(shop) == [{"id": 0}]


def test_without_days_the_whole_table_is_replaced_and_recovery_alerts(
    run, shop, inbox
):
    shop.set(**inbox.settings)
    assert run("explode(array(1L, 2L)) as n", schema=Numbers).success
    assert "greater_than_or_equal_to(0)" in failure(
        run("-1L as n", schema=Numbers)
    )
    assert rows(shop) == [{"n": 1}, {"n": 2}]
    assert run("3L as n", schema=Numbers).success
    assert rows(shop) == [{"n": 3}]
    assert shop.table("job_status").select(
        "batch_date", "attempt", "status"
    ).rows() == [
        (None, 1, "succeeded"),
        (None, 2, "failed"),
        (None, 3, "succeeded"),
    ]
    assert [post["kind"] for post in inbox.to("webhook")] == [
        "failed",
        "recovered",
    ]


def test_only_a_passing_fault_is_retried_and_it_alerts_after_the_last_try(
    run, shop, inbox
):
    shop.set(**inbox.settings, sales_retries=1)
    assert run("", A, code="undefined").retry_attempts_for_node("mine") == 0
    assert (
        run(
            "", B, code="raise ConnectionError('reset')"
        ).retry_attempts_for_node("mine")
        == 1
    )
    assert [
        (post["days"], post["attempts"]) for post in inbox.to("webhook")
    ] == [
        ([A], 1),
        ([B], 2),
    ]


def test_its_sensor_alerts_for_a_run_that_died(fake_shop, inbox, monkeypatch):
    monkeypatch.setattr(alert_rules, "RETRY_TAG_SECONDS", 0)
    shop = fake_shop
    shop.set(**inbox.settings)
    asset = notebook_asset(
        "mine",
        "mine.py",
        partitions_def=daily_partitions(),
        key_prefix="gold",
        owners=["team:data"],
    )
    defs = dg.Definitions(
        assets=[asset],
        jobs=[dg.define_asset_job("all")],
        sensors=notebook_sensors(asset, settings=shop.settings),
        resources={"spark": shop.spark},
    )
    shop.instance.report_run_failed(
        shop.instance.create_run_for_job(
            defs.resolve_job_def("all"), tags=range_tags([A])
        )
    )
    for _ in range(2):
        with dg.build_sensor_context(
            shop.instance, resources=defs.resources
        ) as context:
            defs.resolve_sensor_def("gold__mine_alerts").evaluate_tick(context)
    assert [post["days"] for post in inbox.to("webhook")] == [[A]]


def test_partitions_must_be_days():
    with pytest.raises(SettingsError, match="whole days"):
        notebook_asset(
            "mine", "mine.py", partitions_def=dg.WeeklyPartitionsDefinition(A)
        )
