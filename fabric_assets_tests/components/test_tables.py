"""SalesFeedComponent and NotebookComponent."""

import os
from decimal import Decimal

import dagster as dg
import pytest

import fabric_assets
from fabric_assets import NotebookComponent, SalesFeedComponent, Settings
from fabric_assets.components.selection import Selector
from fabric_assets_tests.components.project import (
    MANUAL,
    SCORES,
    STAND_IN,
    parents,
)
from fabric_assets_tests.support.shop import failure

DAY = "2026-03-01"
FEED = "SalesFeedComponent"
NOTEBOOK = "NotebookComponent"
NO_JVM = "fabric_assets_tests.support.fake_spark.ScriptedSpark"


def sell(tmp_path, folder, amount):
    path = tmp_path / "lakehouse/Files" / folder / f"{DAY}.csv"
    path.parent.mkdir(parents=True)
    path.write_text(f"order_date,note,amount\n{DAY},a,{amount}\n")


def run(definitions, job, instance):
    job = definitions.resolve_job_def(job)
    return job.execute_in_process(
        instance=instance, partition_key=DAY, raise_on_error=False
    )


def test_every_sales_setting_is_an_attribute():
    names = {
        name[6:] for name in Settings.model_fields if name.startswith("sales_")
    }
    assert names - SalesFeedComponent.model_fields.keys() == set()


@pytest.mark.parametrize(
    "kind",
    [
        SalesFeedComponent,
        NotebookComponent,
        fabric_assets.FabricWorkspaceComponent,
        Selector,
    ],
)
def test_every_attribute_has_a_description(kind):
    attributes = kind.model().model_json_schema()["properties"]
    assert [
        name
        for name, schema in attributes.items()
        if not schema.get("description")
    ] == []


def test_one_feeds_attributes_never_reach_another(
    project, tmp_path, monkeypatch
):
    monkeypatch.setenv("SALES_CRON", "0 5 * * *")
    before = dict(os.environ)
    for prefix, amount, more in (
        ("eu", 3, {"cron": "0 1 * * *"}),
        ("us", 4, {}),
    ):
        sell(tmp_path, prefix, amount)
        pattern = f"Files/{prefix}/{{date}}.csv"
        project.declare(
            prefix, FEED, prefix=prefix, input=pattern, resource=NO_JVM, **more
        )
    project.declare(
        "far",
        FEED,
        prefix="far",
        workspace="W",
        lakehouse="L",
        compute={"executors": 3},
    )
    definitions = project.load()

    crons = [
        definitions.resolve_schedule_def(f"{p}_sales_schedule").cron_schedule
        for p in ("eu", "us")
    ]
    assert crons == ["0 1 * * *", "0 5 * * *"]
    assert dict(os.environ) == before
    far = definitions.resources["far_sales_spark"]
    near = definitions.resources["us_sales_spark"]
    assert far.workspace == "W"
    assert far.compute.executors == 3
    assert near.compute.executors is None
    for prefix, amount in (("eu", 3), ("us", 4)):
        assert run(definitions, f"{prefix}_sales_job", None).success
        totals = near.read_table(f"{prefix}_aggregated_sales").collect()[
            "total_amount"
        ]
        assert totals.to_list() == [Decimal(amount)]


def test_text_stays_as_written_and_templates_are_filled_in(monkeypatch):
    monkeypatch.setenv("COUNT", "2")
    settings = SalesFeedComponent.resolve_from_yaml("""
        derived: {code: "'EUR'", rate: "1.10"}
        columns: 1,2
        group_by: ["2024"]
        start_date: 2026-01-02
        min_files: "{{ env.COUNT }}"
    """).settings()
    assert settings.sales_derived == {"code": "'EUR'", "rate": "1.10"}
    assert settings.sales_columns == ["1", "2"]
    assert settings.sales_group_by == ["2024"]
    assert str(settings.sales_start_date) == "2026-01-02"
    assert settings.sales_min_files == 2
    assert (
        settings.feed().rules().timezone is None
    )  # not chosen, so times with an offset are refused


def test_translated_keys_hold_for_deps_and_checks(project, tmp_path):
    translation = {
        "key": "shop/{{ table }}",
        "deps": ["calendar"],
        "owners": ["team:a"],
    }
    project.declare(
        "eu", FEED, prefix="eu", group_by="note", translation=translation
    )
    assert parents(project.load()) == {
        "shop/raw_sales": ["calendar"],
        "shop/sales_breakdown": ["calendar", "shop/raw_sales"],
        "shop/aggregated_sales": ["calendar", "shop/raw_sales"],
        "shop/job_status": ["calendar", "shop/aggregated_sales"],
    }

    sell(tmp_path, "eu", 3)
    given = {
        "input": "Files/eu/{date}.csv",
        "resource": NO_JVM,
        "translation": translation,
    }
    project.declare("eu", FEED, prefix="eu", **given)
    definitions = project.load()
    raw = dg.AssetKey(["shop", "raw_sales"])
    with dg.instance_for_test() as instance:
        result = run(definitions, "eu_sales_job", instance)
        assert result.success
        assert instance.get_materialized_partitions(raw) == {DAY}
        checked = {
            c.asset_key.to_user_string()
            for c in result.get_asset_check_evaluations()
        }
        assert checked == {
            "shop/raw_sales",
            "shop/aggregated_sales",
            "shop/job_status",
        }


def test_an_alert_links_to_the_translated_key(
    project, tmp_path, inbox, monkeypatch
):
    monkeypatch.setenv("ALERT_WEBHOOK_URL", inbox.url("webhook"))
    monkeypatch.setenv("ALERT_DEADLINE", "off")
    monkeypatch.setattr(
        "fabric_assets.automation.alert_rules.RETRY_TAG_SECONDS", 0
    )
    given = {"input": "Files/eu/{date}.csv", "resource": NO_JVM, "retries": 0}
    project.declare("eu", FEED, translation={"key_prefix": "shop"}, **given)
    definitions = project.load()

    def tick(cursor):
        with dg.build_sensor_context(
            instance,
            cursor,
            definitions=definitions,
            resources=definitions.resources,
        ) as context:
            return (
                definitions.resolve_sensor_def("sales_alerts")
                .evaluate_tick(context)
                .cursor
            )

    with dg.instance_for_test() as instance:
        cursor = tick(None)
        assert "Input is missing" in failure(
            run(definitions, "sales_job", instance)
        )
        cursor = tick(cursor)
        sell(tmp_path, "eu", 3)
        assert run(definitions, "sales_job", instance).success
        tick(cursor)
    _failed, recovered = inbox.to("webhook")
    assert "assets/shop/aggregated_sales?" in str(recovered)


def test_a_subclass_can_choose_the_specs(project):
    project.write(
        "own.py",
        "from fabric_assets import SalesFeedComponent\n"
        "class Feed(SalesFeedComponent):\n"
        "    def get_asset_spec(self, spec, table):\n"
        "        return spec.replace_attributes(key=table.upper(), group_name='mine')\n",
    )
    project.declare("eu", "my_project.own.Feed", deps=["a/b"])
    definitions = project.load()
    assert parents(definitions)["RAW_SALES"] == ["a/b"]
    assert parents(definitions)["AGGREGATED_SALES"] == ["RAW_SALES"]
    assert (
        definitions.resolve_asset_graph()
        .get(dg.AssetKey("RAW_SALES"))
        .group_name
        == "mine"
    )


def test_notebooks_have_their_own_days_keys_sensors_and_resources(
    project, tmp_path
):
    project.write("defs/a/books/scores.ipynb", SCORES)
    project.declare(
        "a",
        NOTEBOOK,
        name="a",
        notebook="books/scores.ipynb",
        timezone="Asia/Tokyo",
        translation={"key": "marts/{{ table }}", "deps": ["x"]},
    )
    project.declare(
        "b",
        NOTEBOOK,
        name="b",
        notebook="In workspace",
        daily=False,
        sensors=False,
        workspace="W",
        lakehouse="L",
        resource=STAND_IN,
    )
    project.declare(
        "c",
        NOTEBOOK,
        name="c",
        notebook="C",
        resource_key="b_notebook_spark",
        sensors=False,
    )
    definitions = project.load()

    graph = definitions.resolve_asset_graph()
    key = dg.AssetKey(["marts", "a"])
    daily = graph.get(key)
    whole = graph.get(dg.AssetKey("b"))
    assert daily.partitions_def.timezone == "Asia/Tokyo"
    assert whole.partitions_def is None
    assert (
        daily.automation_condition.get_label() == "when_upstream_is_published"
    )
    assert daily.check_keys == {dg.AssetCheckKey(key, "audit")}
    assert {sensor.name[:9] for sensor in definitions.sensors} == {"marts__a_"}
    local, remote = (
        definitions.resources[f"{name}_notebook_spark"] for name in "ab"
    )
    assert local.folder == str(
        tmp_path / "lakehouse"
    )  # where a feed with `input` publishes
    assert type(remote).__name__ == "StandInResource"
    assert remote.workspace == "W"
    assert graph.get(dg.AssetKey("c")).assets_def.op.required_resource_keys == {
        "b_notebook_spark"
    }


BOOK = {"name": "a", "notebook": "scores.ipynb"}


@pytest.mark.parametrize(
    ("kind", "attributes", "message"),
    [
        (FEED, {"timezone": "Lisbon"}, "timezone: 'Lisbon' is no time zone"),
        (FEED, {"workspace": "W"}, "Set both workspace and FABRIC_LAKEHOUSE"),
        (FEED, {"inptu": "x"}, "inptu"),
        (FEED, {"filter": "{{ env.NOT_SET }}"}, "NOT_SET"),
        (FEED, {"compute": {"executor": 2}}, "compute: 'executor' is unknown"),
        (
            FEED,
            {"resource": STAND_IN},
            "StandInResource is no LocalSparkResource",
        ),
        (FEED, {"resource": "os.sep"}, "name a subclass"),
        (FEED, {"translation": {"key": "one"}}, "two tables the key one"),
        (
            FEED,
            {
                "translation": {
                    "partitions_def": {
                        "type": "daily",
                        "start_date": "2020-01-01",
                    }
                }
            },
            "cannot change `partitions_def`",
        ),
        (
            NOTEBOOK,
            {**BOOK, "notebook": "gone.ipynb"},
            "Cannot read the notebook",
        ),
        (
            NOTEBOOK,
            {**BOOK, "parameters": {"regoin": "eu"}},
            "has no parameter regoin",
        ),
        (
            NOTEBOOK,
            {**BOOK, "schema": "my_project.nowhere.X"},
            "Cannot import my_project.nowhere",
        ),
        (NOTEBOOK, {**BOOK, "schema": "os.path"}, "is no model or schema"),
        (
            NOTEBOOK,
            {**BOOK, "resource_key": "s", "local_lakehouse": "x"},
            "not both",
        ),
    ],
)
def test_a_mistake_is_named_when_the_definitions_load(
    project, kind, attributes, message
):
    project.write("defs/a/scores.ipynb", SCORES)
    project.declare("a", kind, **attributes)
    assert message in project.refusal()


def test_the_manuals_python_loads(project):
    for path in ("defs/feeds.py", "fabric.py"):
        project.write(path, MANUAL[path])
    own = {
        "workspace": "W",
        "lakehouse": "L",
        "resource": "my_project.fabric.MyFabric",
    }
    project.declare("far", FEED, prefix="far", **own)
    definitions = project.load()
    assert {"eu_raw_sales", "us_raw_sales"} <= parents(definitions).keys()
    assert type(definitions.resources["far_sales_spark"]).__name__ == "MyFabric"


def test_days_of_another_zone_than_the_feeds_are_refused(project):
    project.declare("eu", FEED, timezone="Europe/Lisbon")
    project.declare(
        "a", NOTEBOOK, name="a", notebook="In workspace", deps=["raw_sales"]
    )
    assert "Europe/Lisbon" in project.refusal()
