"""A pipeline that is no plain chain, from the command line and in Dagster."""

import shutil

import pytest
import yaml

from fabric_assets_tests.support.shop import ROOT
from fabric_assets_tests.support.team import T, copy
from fabric_assets_tests.support.workspaces import (
    activity,
    call,
    copying,
    dataset,
    files,
    table,
)

DAYS = ["2026-03-01", "2026-03-02"]


@pytest.fixture
def looping(team):
    """It appends `raw` to each table that a control table names, and then runs Report."""
    team.put("control", name=["x", "y"])
    team.notebook("Report", team.failing(), copy("x", "report"))
    team.workspace.pipeline(
        "P",
        activity("Get", "Lookup", **table("control"), firstRowOnly=False),
        activity("Each", "ForEach", ["Get"], items="@activity('Get').output.value", activities=[copying(table("raw"), table("@item().name"))]),
        call("Report", ["Each"]),
    )  # fmt: skip
    return team


def test_the_example_runs_and_prints_its_tree(team):
    shutil.rmtree(team.workspace.path)
    shutil.copytree(ROOT / "examples/control_table", team.workspace.path)
    done = team.command("run", "--at", "2026-03-01T02:00")
    assert done.code == 0, done.said
    assert "\n  Copy files: succeeded" in done.said
    assert "Not run here: Nightly/Tell the team." in done.said
    revenue = team.onelake.read_table("shop.revenue").collect().sort("product")
    assert revenue.rows() == [
        ("mug", 22.5, "2026-03-01"),
        ("pen", 12.0, "2026-03-01"),
    ]


def test_tables_that_a_run_reveals_join_the_graph_and_can_be_checked(looping):
    assert looping.run().made.keys() == {"report"}
    (looping.workspace.path / "s.yaml").write_text(
        "columns: {n: {checks: {greater_than: 1}}}"
    )
    second = looping.run(checks={"bronze.y": "s.yaml"})
    assert second.made.keys() == {"x", "y", "report"}, second.errors
    assert list(second.failed) == [("y", "schema")]


def test_resume_goes_on_from_the_failed_activity(looping):
    looping.set("broken")
    assert (
        "P/Report failed: Report, cell 2: NameError"
        in looping.command("run").said
    )
    looping.set("broken", False)
    assert looping.command("run").code == 2
    assert looping.command("run", "--resume").code == 0
    assert looping.column("report") == looping.column("y") == [1, 2]


def test_an_activity_that_appended_and_failed_is_not_resumed(team):
    team.notebook("N", copy("raw", "a", "append"), "undefined_name")
    team.workspace.pipeline("P", call("N"), activity("Pause", "Wait", ["N"]))
    assert team.command("run").code == 1
    assert team.command("run", "--resume").code == 2
    assert team.column("a") == [1, 2]


def test_a_swallowed_write_is_red_and_a_handled_failure_is_named(team):
    team.notebook(
        "N", f"try:\n    1 / 0; {copy('raw', 'a')}\nexcept Exception:\n    pass"
    )
    team.workspace.pipeline(
        "P", call("N"), activity("Mail", "Office365Email", {"N": "Failed"})
    )
    assert "N ended without writing bronze.a" in team.run().errors
    team.notebook("N", "undefined_name", copy("raw", "a"))
    handled = team.command("run")
    assert handled.code == 0
    assert "The pipeline handled that." in handled.said


def test_a_daily_pipeline_backfills_each_day_once(team):
    team.notebook(
        "N",
        f"pl.DataFrame({{'day': [day]}}).write_delta('{T}a', mode='append')",
    )
    day = "@formatDateTime(pipeline().parameters.day, 'MMdd')"
    team.workspace.pipeline("P", call("N", day=day), day="")
    team.configure(pipelines={"P": {"day_parameter": "day"}})
    assert team.command("run", "--from", DAYS[0], "--to", DAYS[1]).code == 0
    assert team.command("run", "--from", DAYS[1], "--to", DAYS[1]).code == 2
    assert team.column("a", "day") == ["0301", "0302"]


def test_the_yaml_for_what_is_outside_settles_it_and_spares_the_users_files(
    team,
):
    team.onelake.put_file("Bronze/Files/in/a.csv", "1")
    outside = {"datasetSettings": dataset("RestResource", "Api", "RestService")}
    fetch = copying(outside, files("Json", "in/")) | {
        "dependsOn": call("N", ["Clear"])["dependsOn"]
    }
    team.workspace.pipeline(
        "P", activity("Clear", "Delete", **files("Binary", "in/")), fetch
    )
    asked = team.command("run")
    assert asked.code == 2
    answer = yaml.safe_load(asked.said.partition("<...>:")[2])
    assert answer == {"local": {"skip": ["P/Copy", "P/Clear"]}}
    team.configure(local={"skip": ["Copy"]})
    assert "P/Clear would delete Bronze/Files/in" in team.command("run").said
    team.configure(**answer)
    assert team.command("run").code == 0
    assert (team.onelake.path / "bronze/Files/in/a.csv").exists()


def test_plan_names_a_pipelines_faults_and_run_does_not_start(team):
    team.notebook("N", copy("raw", "a"), parameters="known = 1")
    given = {
        "a": "@concat('x'",
        "b": "@activity('Nobody').output",
        "known": "@variables('v')",
    }
    team.workspace.pipeline("P", call("N", **given), call("Elsewhere"))
    said = team.command("plan").said
    for words in (
        "does not parse",
        "activity 'Nobody'",
        "variable 'v'",
        "id of no item",
    ):
        assert words in said
    assert "passes a, which is not in the parameter cell of N" in said
    assert team.command("run").code == 1
    assert team.column("a") is None


def test_a_pipeline_and_its_parameter_are_chosen_on_the_command_line(team):
    team.workspace.pipeline("Other")
    team.workspace.pipeline(
        "P", copying(table("raw"), table("@pipeline().parameters.to")), to="a"
    )
    assert team.command("run", "--pipeline", "P", "--param", "to=b").code == 0
    assert team.column("b") == [1, 2]
    assert (
        "Did you mean 'to'"
        in team.command("run", "--pipeline", "P", "--param", "too=b").said
    )


def test_a_turn_is_not_resumed_on_what_a_later_turn_staged(team):
    team.put("a", n=[1])
    team.put("b", n=[2])
    team.notebook("N", "assert name != 'a'", parameters="name = ''")
    stage = copying(
        table("@item()"), table("stage") | {"tableActionOption": "Overwrite"}
    )
    load = copying(table("stage"), table("t")) | {"name": "Load"}
    load["dependsOn"] = activity("Load", "Copy", ["N"])["dependsOn"]
    turn = [stage, call("N", ["Copy"]), load]
    turn[1]["typeProperties"]["parameters"] = {"name": {"value": "@item()"}}
    team.workspace.pipeline(
        "P", activity("Each", "ForEach", items=["a", "b"], activities=turn)
    )
    assert team.command("run").code == 1
    team.notebook("N", "pass", parameters="name = ''")
    assert team.command("run", "--resume").code == 2
    assert team.column("t") == [2]


def test_resuming_needs_the_same_parameters(team):
    team.notebook("N", "undefined_name")
    first = copying(table("raw"), table("t"))
    team.workspace.pipeline("P", first, call("N", ["Copy"]), region="eu")
    assert team.command("run", "--param", "region=us").code == 1
    team.notebook("N", "pass")
    assert "other parameters" in team.command("run", "--resume").said
    assert team.command("run", "--resume", "--param", "region=us").code == 0
    assert team.column("t") == [1, 2]


def test_what_a_branch_would_need_is_listed_with_its_yaml_and_stops_nothing(
    team,
):
    branch = {"expression": {"type": "Expression", "value": "@less(2, 1)"}}
    branch["ifTrueActivities"] = [activity("Purge", "SqlServerStoredProcedure")]
    team.workspace.pipeline("P", copying(table("raw"), table("t")), activity("If", "IfCondition", **branch))  # fmt: skip
    done = team.command("run")
    assert done.code == 0
    assert "skip: [P/Purge]" in done.said
