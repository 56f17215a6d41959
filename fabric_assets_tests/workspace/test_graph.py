"""A workspace's run and its checks. Python notebooks stand for any, since they need no Java."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pandera.polars as pa
import polars as pl
import pytest

from fabric_assets import FabricProjectComponent
from fabric_assets_tests.support.team import T, copy
from fabric_assets_tests.support.workspaces import call

EXAMPLE = Path(__file__).parents[2] / "examples/medallion"
POSITIVE = pa.DataFrameSchema({"n": pa.Column(int, pa.Check.gt(0))})
MINUS_ONE = ".select(pl.col('n') - 1)"
MERGE = (
    f"pl.read_delta('{T}raw').write_delta('{T}a', mode='merge', delta_merge_options=dict("
    "predicate='source.n = target.n', source_alias='source', target_alias='target'))"
    ".when_not_matched_insert_all().execute()"
)


def caught(code):
    return f"try:\n    {code}\nexcept Exception:\n    pass"


def test_a_failed_check_stops_only_its_readers_until_it_is_mended(
    team, inbox, monkeypatch
):
    monkeypatch.setenv("ALERT_WEBHOOK_URL", inbox.url("webhook"))
    team.notebook(
        "Silver", copy("raw", "a", change=MINUS_ONE), copy("raw", "b")
    )
    team.notebook("Of a", copy("a", "c"))
    team.notebook("Of b", copy("b", "d"))
    checks = {"bronze.a": POSITIVE}
    result = team.run(checks=checks)
    assert result.made.keys() == {"a", "b", "d"}
    assert result.failed["a", "schema"].metadata["failing_rows"].value == 1

    team.put("raw", n=[2, 3])
    mended = team.run(checks=checks)
    assert mended.made["c"].metadata["rows_inserted"].value == 2
    assert [post["kind"] for post in inbox.to("webhook")] == [
        "failed",
        "recovered",
    ]
    status = (
        team.onelake.read_table("fabric_assets.job_status")
        .sort("attempt")
        .collect()
    )
    assert status.filter(action="check")["status"].to_list() == [
        "failed",
        "succeeded",
    ]
    assert status.filter(notebook="Of a")["status"].to_list() == [
        "waited",
        "succeeded",
    ]


def test_a_reader_waits_in_later_runs_too_and_is_told_what_to_run(team):
    team.notebook("Silver", copy("raw", "a", change=MINUS_ONE))
    team.notebook("Gold", copy("a", "b"))
    team.run(checks={"bronze.a": POSITIVE})
    later = team.run("b", checks={"bronze.a": POSITIVE})
    assert "its input bronze.a failed a check" in later.errors
    assert "--resume" in later.errors
    assert team.column("b") is None


def test_a_failed_notebook_is_a_step_of_its_own_and_stops_only_its_readers(
    team,
):
    team.notebook("A", "undefined_name", copy("raw", "a"))
    team.notebook("B", copy("a", "b"))
    team.notebook("C", copy("raw", "c"))

    @dg.asset(deps=[["bronze", "c"]])
    def report():
        pass

    assets = [*team.definitions().assets, report]
    result = dg.materialize(
        assets, instance=team.instance, raise_on_error=False
    )
    assert [event.step_key for event in result.get_step_failure_events()] == [
        "ws__A"
    ]
    assert {event.step_key for event in result.get_step_success_events()} == {
        "ws__C",
        "report",
    }
    assert [team.shown(table) for table in "abc"] == ["ERROR", "WARN", "passed"]


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        (caught(f"1 / 0; {copy('raw', 'a')}"), "ERROR"),
        (f"if pl.read_delta('{T}raw').is_empty():\n    {copy('raw', 'a')}", "WARN"),
        (MERGE, "passed"),  # it changes nothing, and leaves no version
        (f"if os.getpid():\n    try:\n        {MERGE.replace('source.n', 'source.m')}\n    except Exception:\n        pass", "ERROR"),
        (caught(MERGE.replace("source.n", "source.m")) + "\n" + copy("raw", "a"), "passed"),
        (caught(f"1 / 0; {copy('raw', 'a')}") + f"\nfrom deltalake import DeltaTable\nDeltaTable('{T}a').alter.set_table_description('x')", "ERROR"),
    ],
    ids=["swallowed", "not due", "idle merge", "caught", "caught and redone", "only altered"],
)  # fmt: skip
def test_a_table_is_written_when_a_write_to_it_has_finished(team, code, shown):
    team.put("a", n=[1, 2])
    team.notebook("N", code)
    assert team.run().success == (shown != "ERROR")
    assert team.shown("a") == shown


def test_optimize_is_no_write_and_a_caught_merge_on_spark_is_red(spark, team):
    team.put("a", n=[1])
    merge = "spark.sql('merge into a using raw on a.n = raw.n when not matched then insert *')"
    team.workspace.notebook("N", merge, merge)
    assert team.run().success
    team.workspace.notebook(
        "N", caught(merge.replace("raw.n", "raw.m")), "%%sql\noptimize a"
    )
    assert "caught the error of a write to bronze.a" in team.run().errors


def test_a_table_that_the_code_does_not_show_is_named(team):
    team.notebook(
        "N",
        f"pl.read_delta('{T}raw').write_delta('{T}' + chr(os.getpid() * 0 + 97))",
    )
    team.workspace.pipeline("P", call("N"))
    assert (
        "N wrote bronze.a, which its code did not show"
        in team.command("run").said
    )


def test_what_is_unusual_warns(team):
    anew = "delta_write_options={'schema_mode': 'overwrite'}, mode="
    team.notebook("N", copy("raw", "a").replace("mode=", anew))
    assert not team.run().failed
    team.onelake.put_table("bronze.raw", pl.DataFrame({"m": [None] * 500}))
    result = team.run()
    assert result.success
    for words in (
        "entirely null: m",
        "n has vanished",
        "500 rows, where 2 is usual",
    ):
        assert words in result.failed["a", "looks_usual"].description


def test_steady_growth_is_usual(team):
    team.put("raw", n=range(500))
    team.notebook("N", copy("raw", "a", "append"))
    assert [team.run().failed for _ in range(6)] == [{}] * 6


def test_restore_puts_back_every_table_that_the_notebook_wrote(team):
    team.notebook("N", copy("raw", "a", "append"), copy("raw", "b", "append"))
    team.configure(notebooks={"N": {"on_failure": "restore"}})
    assert team.run(checks={"bronze.a": POSITIVE}).success
    team.put("raw", n=[-1])
    assert (
        "Restored bronze.a, bronze.b"
        in team.run(checks={"bronze.a": POSITIVE}).errors
    )
    assert team.column("a") == team.column("b") == [1, 2]
    team.put("raw", n=[3])
    assert team.run(checks={"bronze.a": POSITIVE}).success
    assert team.column("a") == [1, 2, 3]


def test_restore_leaves_a_table_to_which_someone_else_committed(spark, team):
    team.configure(notebooks={"N": {"on_failure": "restore"}})
    team.put("a", n=[1])
    mine = "spark.sql('select -1L n').write.mode('append').saveAsTable('a')"
    team.workspace.notebook("N", mine)
    assert "Restored bronze.a" in team.run(checks={"bronze.a": POSITIVE}).errors
    team.workspace.notebook(
        "N", mine, f"import polars as pl\n{copy('raw', 'a', 'append')}"
    )
    assert (
        "someone else may have committed"
        in team.run(checks={"bronze.a": POSITIVE}).errors
    )
    assert team.column("a") == [-1, 1, 1, 2]


@pytest.mark.parametrize(("mode", "tries"), [("append", 1), ("overwrite", 3)])
def test_a_notebook_is_retried_unless_it_has_appended(team, mode, tries):
    team.notebook("N", copy("raw", "a", mode), "raise ConnectionError")
    assert "ConnectionError" in team.run(retries=2, retry_seconds=0).errors
    assert team.command("history", "N").said.count("ConnectionError") == tries


def test_an_input_that_fails_its_check_stops_its_readers(team):
    team.put("raw", n=[-1])
    team.notebook("N", copy("raw", "a"))
    assert ("raw", "schema") in team.run(checks={"bronze.raw": POSITIVE}).failed
    assert (
        "failed a check"
        in team.run("a", checks={"bronze.raw": POSITIVE}).errors
    )
    assert team.column("a") is None


def test_a_schema_on_a_view_fails_and_says_why(spark, team):
    team.workspace.notebook(
        "N", "%%sql\ncreate or replace view a as select * from raw"
    )
    assert "is a view" in team.run(checks={"bronze.a": POSITIVE}).errors


def test_a_schema_can_be_a_yaml_file(team):
    team.notebook("N", copy("raw", "a", change=MINUS_ONE))
    (team.workspace.path / "a.yaml").write_text(
        "schema_type: dataframe\ncolumns:\n  n: {dtype: int64, checks: {greater_than: 0}}"
    )
    assert "greater_than(0)" in team.run(checks={"bronze.a": "a.yaml"}).errors


def test_setup_runs_first_until_it_has_succeeded(team):
    team.notebook("Seed", copy("raw", "a"), team.failing())
    team.notebook("Load", copy("raw", "a", "append"))
    team.configure(setup=["Seed"])
    team.set("broken")
    assert [team.command("run").code for _ in range(2)] == [1, 1]
    team.set("broken", False)
    assert [team.command("run").code for _ in range(2)] == [0, 0]
    assert team.column("a") == [1, 1, 1, 2, 2, 2]


def test_a_run_ends_by_saying_what_it_did_not_run(team):
    team.notebook("Load", copy("raw", "a"))
    team.notebook("Wipe", "undefined_name")
    team.workspace.pipeline("Nightly", call("Load"))
    done = team.command("run")
    assert done.code == 0
    assert done.said.strip().endswith("Wipe: it is not in the job.")


def test_your_own_asset_can_come_before_an_outside_input(team):
    team.notebook("N", copy("raw", "a"))

    @dg.asset(key=["bronze", "raw"])
    def raw():
        team.put("raw", n=[7])

    assert dg.materialize(
        [raw, *team.definitions(own_assets=["bronze.raw"]).assets]
    ).success
    assert team.column("a") == [7]


def test_the_example_runs_and_a_renamed_column_names_the_cell_that_needs_it(
    spark, onelake
):
    def command(*arguments):
        line = [sys.executable, "-m", "fabric_assets", *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, check=False)

    shutil.copytree(EXAMPLE, "shop")
    assert (done := command("run", "shop")).returncode == 0, done.stderr
    assert (
        onelake.read_table("gold.dbo.revenue").collect()["revenue"].sum()
        == 37.5
    )
    silver = Path("shop/Customers.Notebook/notebook-content.py")
    silver.write_text(silver.read_text().replace("AS country", "AS land"))
    done = command("run", "shop")
    assert done.returncode == 1
    assert "Revenue, cell 1: AnalysisException" in done.stderr
    assert "Revenue failed. Revenue, cell 1" in command("status", "shop").stdout


def test_the_examples_own_test(spark, onelake):
    from examples.medallion import test_orders

    test_orders.test_a_corrected_order_replaces_the_first(onelake)
    assert onelake.read_table("gold.silver.orders").collect().height == 1


@pytest.mark.filterwarnings(
    "ignore"
)  # Dagster loads any component with deprecated calls
def test_the_component_takes_a_folder_and_a_translation(team):
    team.notebook("N", copy("raw", "a"))
    attributes = {
        "folder": str(team.workspace.path),
        "cron": "0 2 * * *",
        "timezone": "Europe/Lisbon",
        "translation": {"group_name": "{{ table.split('.')[-1] }}"},
    }
    component = FabricProjectComponent.resolve_from_dict(attributes)
    definitions = component.build_defs(dg.ComponentTree.for_test().load_context)
    assert {
        spec.group_name for spec in definitions.resolve_all_asset_specs()
    } == {
        "a",
        "raw",
    }
    [schedule] = definitions.schedules
    assert schedule.cron_schedule == "0 2 * * *"
    assert schedule.execution_timezone == "Europe/Lisbon"


def test_the_commands_take_the_attributes_of_your_own_definitions(team):
    team.notebook("A", copy("raw", "a"))
    team.notebook("B", copy("raw", "b"))
    Path("own_workspace.py").write_text(
        "import fabric_assets\ndefs = fabric_assets.workspace_definitions('ws', exclude=['B'])"
    )
    Path("pyproject.toml").write_text(
        "[tool.dagster]\nmodule_name = 'own_workspace'"
    )
    assert "B: `exclude` names it" in team.command("plan").said
    assert team.command("run").code == 0
    assert team.column("a") == [1, 2]
    assert team.column("b") is None


@pytest.mark.slow
def test_a_chain_longer_than_pythons_recursion_limit_loads(team):
    for number in range(2000):
        team.notebook(f"N{number:04}", copy(f"t{number}", f"t{number + 1}"))
    # Where Dagster starts its walk depends on the seed. With this one it goes deep.
    code = (
        "import fabric_assets;"
        "fabric_assets.workspace_definitions('ws').get_repository_def().get_all_jobs()"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert loaded.returncode == 0, loaded.stderr
