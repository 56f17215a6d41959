"""What a workspace's job is, and when it stops to ask. Nothing is run."""

import json

import pytest
import yaml

from fabric_assets import workspace_definitions
from fabric_assets.errors import ChoiceNeeded, SettingsError
from fabric_assets.project.job import Choice
from fabric_assets.project.planning import plan_job
from fabric_assets.project.settings import Project
from fabric_assets_tests.support.workspaces import activity, call, logical_id


def copy(source, target, mode="overwrite"):
    return (
        f"spark.table('{source}').write.mode('{mode}').saveAsTable('{target}')"
    )


@pytest.fixture
def plan(workspace):
    def job(on_fabric=False, named=(), **attributes):
        project = Project.load(workspace.path, attributes)
        found = plan_job(project, on_fabric=on_fabric, choice=Choice(named))
        found.names = [step.name for step in found.steps]
        found.asked = " ".join(question.text for question in found.questions)
        found.left_out = [item.name for item in found.not_run]
        return found

    return job


@pytest.fixture
def three(workspace):
    """Their names sort against their lineage."""
    workspace.notebook("C bronze", copy("raw", "a"), parameters="region = ''")
    workspace.notebook("B silver", copy("a", "b"))
    workspace.notebook("A gold", copy("b", "c"))


def test_without_a_pipeline_the_notebooks_run_in_the_order_of_their_lineage(
    three, plan
):
    job = plan()
    assert job.names == ["C bronze", "B silver", "A gold"]
    assert job.questions == []


def test_the_one_top_pipeline_is_the_job_with_its_children_and_constants(
    workspace, three, plan
):
    child = {"referenceName": logical_id("Child")}
    given = {"where": "@pipeline().parameters.region"}
    workspace.pipeline(
        "Child",
        call("C bronze", region="@pipeline().parameters.where"),
        where="",
    )
    workspace.pipeline(
        "Nightly",
        call("A gold", ["Run child"]),
        activity(
            "Run child", "ExecutePipeline", pipeline=child, parameters=given
        ),
        region="eu",
    )
    job = plan()
    assert job.names == ["C bronze", "A gold"]
    assert job.steps[0].arguments == {"region": "eu"}
    assert job.left_out == ["B silver"]
    assert plan(include=["B*"]).names == ["C bronze", "B silver", "A gold"]
    assert plan(exclude=["C*"]).names == ["A gold"]
    assert plan(pipelines=[]).names == ["C bronze", "B silver", "A gold"]
    daily = plan(pipelines={"Nightly": {"day_parameter": "region"}})
    assert daily.steps[0].arguments_on("2026-03-01") == {"region": "2026-03-01"}


def test_several_pipelines_are_a_question(workspace, three, plan):
    workspace.pipeline("Nightly", call("B silver"))
    workspace.pipeline("Full reload", call("C bronze"))
    assert "Full reload, Nightly" in plan().asked
    assert plan(pipelines=["Nightly"]).names == ["B silver"]


def test_an_inactive_activity_does_not_run_and_passes_its_order_on(
    workspace, three, plan
):
    inactive = call("B silver", ["A gold"]) | {"state": "Inactive"}
    workspace.pipeline(
        "P", call("A gold"), inactive, call("C bronze", ["B silver"])
    )
    assert plan().names == ["A gold", "C bronze"]


def test_an_id_that_matches_no_item_is_a_question(workspace, three, plan):
    workspace.pipeline("P", call("Gone"))
    assert logical_id("Gone") in plan().asked
    assert plan(items={logical_id("Gone"): "A gold"}).names == ["A gold"]


def test_one_that_another_runs_is_part_of_its_caller(workspace, three, plan):
    workspace.notebook(
        "All", "%run 'C bronze'", "notebookutils.notebook.run('B silver')"
    )
    assert plan().names == ["All", "A gold"]
    assert plan().left_out == []
    assert plan(exclude=["All"]).names == ["C bronze", "B silver", "A gold"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (copy("raw", "a", "append"), "both write bronze.a"),
        ("%%sql\ncreate table if not exists a (id int)", "both write bronze.a"),
        (copy("c", "raw"), "Which runs first?"),
        ("spark.sql('truncate table x')", "empties bronze.x"),
        ("spark.sql('delete from x where id > 1')", "deletes rows of bronze.x"),
        ("spark.table('x').limit(0).write.mode('overwrite').saveAsTable('x')", "empties bronze.x"),
        ("%%sql\ncreate or replace table x (id int)", "empties bronze.x"),
        ("%%sql\nrestore table x to version as of 3", "restores bronze.x"),
        (f"{copy('c', 'd')}\nnotebookutils.fs.mv('Files/in', 'Files/done')", "moves Bronze/Files/in"),
        ("df.write.saveAsTable(f's_{target}')", "The parameter target has no value"),
        ("spark.table(input()).show()", "reads what only a run tells"),
        ("import ours\nours.load()", "uses the module ours"),
    ],
)  # fmt: skip
def test_doubt_stops_the_run_and_the_printed_yaml_settles_it(
    workspace, three, plan, code, words
):
    workspace.notebook("N", code, parameters="target = ''")
    workspace.notebook("Old", copy("raw", "old"))
    workspace.configure(exclude=["Old"])
    with pytest.raises(ChoiceNeeded, match=words.replace("?", "")) as asked:
        plan().require_runnable()
    answer = str(asked.value).rpartition(":\n\n")[2]
    answer = answer.replace("<lakehouse.table>", "bronze.other").replace(
        "<value>", "x"
    )
    settled = plan(**yaml.safe_load(answer))
    assert settled.questions == []
    assert "Old" not in settled.names


@pytest.mark.parametrize(
    "code",
    [
        f"spark.sql('drop table if exists x')\n{copy('raw', 'x')}",
        f"{copy('raw', 'scratch')}\n{copy('scratch', 'x')}\nspark.sql('drop table scratch')",
        "import shutil, tempfile\nshutil.rmtree(tempfile.mkdtemp())",
        "display(spark.table('a'))",
    ],
)
def test_what_removes_nothing_of_others_just_runs(workspace, plan, code):
    workspace.notebook("N", code)
    assert plan().asked == ""
    assert plan().names == ["N"]


def test_a_pipeline_answers_for_its_notebooks(workspace, plan):
    workspace.notebook("Clear", "spark.sql('truncate table a')")
    workspace.notebook(
        "Load", copy("raw", "a", "append"), "df.write.saveAsTable(input())"
    )
    workspace.pipeline("P", call("Clear"), call("Load", ["Clear"]))
    assert plan().asked == ""
    assert plan().owners[plan().manifest.table("bronze.a")].name == "Load"


def test_a_log_orders_nothing_and_setup_is_first_and_only_local(
    workspace, plan
):
    log = "df.write.mode('append').saveAsTable('etl_log')"
    workspace.notebook("A", copy("b", "a"), log)
    workspace.notebook("B", copy("raw", "b"), "spark.table('etl_log')", log)
    workspace.notebook("Tables", "%%sql\ncreate or replace table b (id int)")
    settings = {"logs": ["bronze.etl_log"], "setup": ["Tables"]}
    assert plan(**settings).names == ["Tables", "B", "A"]
    assert plan(**settings).asked == ""
    assert plan(on_fabric=True, **settings).names == ["B", "A"]


def test_named_notebooks_run_in_that_order_with_no_question(
    workspace, three, plan
):
    workspace.notebook("Wipe", "spark.sql('drop table a')")
    job = plan(named=["A gold", "Wipe", "C bronze"])
    assert job.names == ["A gold", "Wipe", "C bronze"]
    assert job.questions == []


def test_a_notebook_that_does_not_parse_is_an_error_and_no_question(
    workspace, three, plan
):
    workspace.notebook("Broken", "x = (")
    with pytest.raises(
        SettingsError, match="Broken, cell 1 is not Python"
    ) as raised:
        plan().require_runnable()
    assert not isinstance(raised.value, ChoiceNeeded)


def test_a_cells_number_counts_markdown_cells(workspace, plan):
    cells = [
        {"cell_type": "markdown", "source": "# Title"},
        {"cell_type": "code", "source": "x = (", "metadata": {}},
    ]
    workspace.item(
        "Notebook",
        "N",
        {"notebook-content.ipynb": {"cells": cells, "metadata": {}}},
    )
    assert "N, cell 2" in plan().steps[0].reading.syntax_errors[0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.notebook("Child", "x = 2"),
        lambda w: w.notebook("Helper", "y = 2"),
        lambda w: w.item("VariableLibrary", "V", {"variables.json": {"variables": [{"name": "a", "value": 2}]}}),
        lambda w: w.item("Environment", "Libs", {"Libraries/PublicLibraries/environment.yml": "b"}),
        lambda w: w.configure(notebooks={"N": {"lakehouse": "Gold"}}),
        lambda w: w.configure(notebooks={"N": {"parameters": {"p": 2}}}),
    ],
    ids=["child", "helper", "variable library", "environment", "lakehouse", "parameter"],
)  # fmt: skip
def test_the_code_version_covers_all_that_a_result_depends_on(
    workspace, plan, edit
):
    workspace.notebook("Child", "x = 1")
    workspace.notebook("Helper", "y = 1")
    workspace.item(
        "VariableLibrary", "V", {"variables.json": {"variables": []}}
    )
    workspace.item(
        "Environment",
        "Libs",
        {"Libraries/PublicLibraries/environment.yml": "a"},
    )
    code = "notebookutils.notebook.run('Child')\nnotebookutils.variableLibrary.getLibrary('V')"
    attached = {"environment": {"environmentId": logical_id("Libs")}}
    workspace.notebook(
        "N", "%run Helper", code, parameters="p = 1", dependencies=attached
    )
    before = plan().steps[0].code_version
    assert plan().steps[0].code_version == before
    edit(workspace)
    assert plan().steps[0].code_version != before


def test_each_table_depends_on_what_feeds_it_under_its_translated_key(
    workspace,
):
    workspace.notebook("N", copy("a", "x"), copy("b", "y"), copy("y", "z"))
    definitions = workspace_definitions(
        workspace.path,
        translation=lambda s, _: s.replace_attributes(
            key=s.key.with_prefix("f")
        ),
    )
    deps = {
        s.key.path[-1]: [d.asset_key.to_user_string() for d in s.deps]
        for s in definitions.resolve_all_asset_specs()
    }
    assert deps == {
        "a": [],
        "b": [],
        "x": ["f/bronze/a"],
        "y": ["f/bronze/b"],
        "z": ["f/bronze/y"],
    }


def test_a_tables_page_has_its_notebooks_code_and_each_schema_its_own_group(
    workspace,
):
    workspace.notebook(
        "N", copy("x", "silver.t") + " # ```", copy("x", "t"), lakehouse="Gold"
    )
    specs = workspace_definitions(workspace.path).resolve_all_asset_specs()
    silver, default = (s for s in specs if s.key.path[-1] == "t")
    assert {silver.group_name, default.group_name} == {"gold", "gold_silver"}
    assert (
        f"````python\n# N, cell 1\n{copy('x', 'silver.t')}"
        in silver.description
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"notebooks": {"Lod": {}}},
        {"exclude": ["Lod*x"]},
        {"excluded": []},
        {"checks": {"bronze.bb": "x.Y"}},
        {"checks": {"bronze.b": "no_such_module.Y"}},
        {"logs": ["bronze.bb"]},
        {"setup": ["Lod"]},
        {"pipelines": ["Nightly"]},
        {"timezone": "Europe/Lisboa"},
        {"notebooks": {"Load": {"lakehouse": "Bronce"}}},
        {"notebooks": {"Load": {"day_parameter": "dya"}}},
    ],
    ids=json.dumps,
)
def test_plan_fails_on_a_misspelt_name(team, attributes):
    team.workspace.notebook("Load", copy("a", "b"), parameters="day = ''")
    assert team.command("plan").code == 0
    team.configure(**attributes)
    assert team.command("plan").code == 1


def test_a_key_that_was_pasted_twice_is_an_error(workspace, three, plan):
    (workspace.path / "fabric-assets.yaml").write_text(
        "exclude: [A gold]\nexclude: [B silver]"
    )
    with pytest.raises(SettingsError, match="`exclude` is there twice"):
        plan()


def test_plan_shows_the_lineage_of_a_job_in_doubt_and_run_exits_with_2(team):
    team.workspace.notebook("A", copy("raw", "a"))
    team.workspace.notebook("B", copy("raw", "a"))
    planned = team.command("plan")
    run = team.command("run")
    assert planned.code == 0
    assert "writes bronze.a" in planned.said
    assert run.code == 2
    assert "after: [A]" in run.said
    assert "the job is in doubt" in team.run().errors
