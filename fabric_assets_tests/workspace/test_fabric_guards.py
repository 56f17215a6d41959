"""What is refused before a run on Fabric, and lakehouses in other workspaces."""

import polars as pl
import pytest
from deltalake import write_deltalake

from fabric_assets.project.planning import plan_job
from fabric_assets.project.settings import Project
from fabric_assets.workspace.write_guard import unresolved_writes
from fabric_assets.workspace.writes import SeenWrites, unwritten_tables
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.team import PYTHON, T, copy
from fabric_assets_tests.support.workspaces import call, in_warehouse
from fabric_assets_tests.workspace.test_on_fabric import (
    height,
    run,
)

pytestmark = pytest.mark.fabric

IMPORT = "import os\nimport polars as pl"
UNRESOLVED = f"pl.read_delta('{T}raw').write_delta('{T}' + os.environ.get('NO_SUCH', 'a'))"
FROM_A_LIBRARY = '%%configure\n{"defaultLakehouse": {"name": {"variableName": "$(/**/Lib/Lake)"}}}'


def address(workspace, lakehouse, table):
    return f"abfss://{workspace}@onelake.dfs.fabric.microsoft.com/{lakehouse}.Lakehouse/Tables/{table}"


def only_step(workspace):
    [step] = plan_job(Project.load(workspace.path)).steps
    return step


@pytest.mark.parametrize("code", [UNRESOLVED, "from own_module import *"])
@pytest.mark.parametrize("way", ["job", "notebook", "chain"])
def test_a_write_that_is_not_resolved_is_refused(
    target, fabric, workspace, cli, code, way
):
    workspace.notebook("N", IMPORT, copy("raw", "b"), code, **PYTHON)
    if way == "chain":
        workspace.pipeline("P", call("N"))
    if way == "notebook":
        status, said = cli("run", workspace.path, "--fabric", "--notebook", "N")
        assert status == 1
    else:
        said = failure(run(workspace.path))
    assert "writes: [<lakehouse" in " ".join(said.split())
    assert fabric.jobs == []


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        ("os.environ['WORKSPACE']", True),
        ("fabric.resolve_workspace_id('Prod')", True),
        ("notebookutils.runtime.context['currentWorkspaceId']", False),
        ("notebookutils.runtime.context.get('currentWorkspaceName')", False),
        ("spark.conf.get('trident.workspace.id')", False),
        ("fabric.get_workspace_id()", False),
    ],
)
@pytest.mark.parametrize(
    "write",
    [
        f"save(f'{address('{ws}', 'Bronze', 'a')}')",
        "saveAsTable(f'`{ws}`.Gold.dbo.a')",
    ],
)
def test_a_workspace_that_only_a_run_tells_must_be_the_notebooks_own(
    workspace, code, is_refused, write
):
    start = "import os\nimport sempy.fabric as fabric"
    workspace.notebook(
        "N", start, f"ws = {code}", f"spark.range(1).write.{write}"
    )
    step = only_step(workspace)
    assert len(step.reading.writes) == 1
    assert any(unresolved_writes(step)) == is_refused


def test_it_runs_once_the_settings_say_where_it_writes(target, workspace):
    workspace.notebook("N", IMPORT, UNRESOLVED, **PYTHON)
    result = run(workspace.path, notebooks={"N": {"writes": ["bronze.a"]}})
    assert result.success, failure(result)


def test_a_whole_pipeline_is_refused_only_for_a_known_write_elsewhere(
    target, workspace, cli
):
    workspace.notebook("N", IMPORT, copy("raw", "b"), UNRESOLVED, **PYTHON)
    workspace.pipeline("P", call("N"))
    workspace.configure(pipelines={"P": {"one_step": True}})
    assert "ok    Bindings" in cli("doctor", workspace.path)[1]
    workspace.notebook(
        "N", f"df.write.save('{address('Prod', 'Bronze', 'x')}')"
    )
    assert "allow_workspaces" in cli("doctor", workspace.path)[1]


@pytest.mark.parametrize(
    "code",
    [
        "df.write.saveAsTable('Prod.Bronze.x')",
        "spark.sql('USE Prod.Bronze'); df.write.saveAsTable('x')",
        "%%sql\nUSE Prod.Gold.dbo; CREATE TABLE x AS SELECT 1 n",
    ],
)
def test_a_three_part_name_or_a_use_may_leave_the_workspace(
    target, fabric, workspace, code
):
    workspace.notebook("N", code)
    assert "writes to the workspace Prod" in failure(run(workspace.path))
    assert fabric.jobs == []


def test_a_lakehouse_from_a_variable_library_must_be_named(
    target, fabric, workspace
):
    variables = {"variables": [{"name": "Lake", "value": "Silver"}]}
    workspace.item("VariableLibrary", "Lib", {"variables.json": variables})
    workspace.lakehouse("Silver")
    workspace.notebook("N", FROM_A_LIBRARY, IMPORT, copy("raw", "a"), **PYTHON)
    assert list(map(str, only_step(workspace).reading.writes)) == ["silver.a"]
    fabric.add("Lakehouse", "Silver")
    assert "from a variable library" in failure(run(workspace.path))
    assert run(workspace.path, notebooks={"N": {"lakehouse": "Bronze"}}).success
    assert height(target["Bronze"], "a") == 2


def test_a_default_lakehouse_may_lie_in_an_allowed_workspace(
    target, fabric, workspace, monkeypatch
):
    monkeypatch.setenv("FABRIC_LAKEHOUSE", "Sales")
    data = fabric.add_elsewhere("Ops", "Data")
    write_deltalake(data / "Tables/raw", pl.DataFrame({"n": [1, 2, 3]}))
    workspace.notebook(
        "N", IMPORT, copy("raw", "a"), lakehouse="Data", **PYTHON
    )
    assert "No Lakehouse is named 'Data'" in failure(run(workspace.path))
    result = run(workspace.path, allow_workspaces=["Ops"])
    assert result.success, failure(result)
    assert height(data, "a") == 3


def test_an_allowed_write_is_looked_for_where_it_goes(
    target, fabric, workspace, cli
):
    theirs = fabric.add_elsewhere("Ops", "Gold")
    workspace.notebook(
        "N", f"df.write.save('{address('Ops', 'Gold', 'dbo/x')}')"
    )
    workspace.configure(allow_workspaces=["Ops"])
    assert cli("doctor", workspace.path)[0] == 0
    assert all(theirs.name in change for change in fabric.onelake.changes)
    workspace.notebook("M", "df.write.saveAsTable('Gold.dbo.y')")
    assert "cannot be told apart" in " ".join(
        cli("doctor", workspace.path)[1].split()
    )


def test_a_child_with_another_lakehouse_is_refused(target, fabric, workspace):
    child = workspace.notebook("Child", "x = 1") / "notebook-content.py"
    fabric.add("Notebook", "Child", child.read_text())
    workspace.notebook(
        "N", "notebookutils.notebook.run('Child'); df.write.saveAsTable('x')"
    )
    assert "Child, which has another default lakehouse" in failure(
        run(workspace.path)
    )


def test_a_shortcut_that_cannot_be_read_troubles_no_other_table(
    target, fabric, workspace
):
    write_deltalake(
        closed := target["Bronze"] / "Tables/theirs", pl.DataFrame({"n": [1]})
    )
    fabric.onelake.closed_folders.append(closed)
    workspace.notebook("N", IMPORT, copy("raw", "a"), **PYTHON)
    result = run(workspace.path)
    assert result.success, failure(result)


@pytest.mark.parametrize(
    ("code", "has_finished"),
    [
        (
            "%%sql\nCREATE MATERIALIZED LAKE VIEW IF NOT EXISTS v AS SELECT 1 n",
            False,
        ),
        ("df.write.mode('overwrite').save('Tables/v')", True),
    ],
)
def test_a_write_that_leaves_no_version_is_no_fault(
    workspace, code, has_finished
):
    workspace.notebook("N", code)
    workspace.configure(include=["N"])
    step = only_step(workspace)
    tables = step.reading.writes
    seen = SeenWrites(dict.fromkeys(tables, True) if has_finished else {})
    assert len(tables) == 1
    assert (
        unwritten_tables(step, tables, seen, committed=[], existing=tables)
        == {}
    )


def test_a_path_is_literal_where_there_are_schemas(target, workspace):
    write = f"pl.DataFrame({{'n': [1]}}).write_delta('{T}x')"
    workspace.notebook("N", IMPORT, write, lakehouse="Gold", **PYTHON)
    assert list(map(str, only_step(workspace).reading.writes)) == ["gold.x"]
    result = run(workspace.path)
    assert result.success, failure(result)


def test_doctor_names_a_missing_input_file(target, workspace, cli):
    workspace.notebook(
        "N", "spark.read.csv('Files/in/a.csv').write.saveAsTable('f')"
    )
    assert "missing: Bronze/Files/in/a.csv" in " ".join(
        cli("doctor", workspace.path)[1].split()
    )
    (target["Bronze"] / "Files/in").mkdir(parents=True)
    (target["Bronze"] / "Files/in/a.csv").write_text("1")
    assert cli("doctor", workspace.path)[0] == 0


def test_doctor_does_not_write_to_a_warehouse(target, fabric, workspace, cli):
    warehouse_id = fabric.add("Warehouse", "Wh")
    workspace.warehouse("Wh", t="CREATE TABLE dbo.t (n int)")
    script = in_warehouse(
        "Fill", "Script", scripts=[{"text": "INSERT INTO dbo.t VALUES (1)"}]
    )
    workspace.pipeline("P", script)
    workspace.configure(pipelines=["P"])
    status, said = cli("doctor", workspace.path)
    assert status == 0, said
    assert not [
        change for change in fabric.onelake.changes if warehouse_id in change
    ]


def test_doctor_only_reads_for_a_watched_pipeline(
    target, fabric, workspace, cli
):
    elsewhere = f"df.write.save('{address('Prod', 'Bronze', 'x')}')"
    workspace.notebook("N", "df.write.saveAsTable('raw')", elsewhere)
    workspace.pipeline("P", call("N"))
    workspace.configure(pipelines={"P": {"watch": True}})
    fabric.is_viewer = True
    assert (
        "FAIL  Watching P: No DataPipeline" in cli("doctor", workspace.path)[1]
    )
    fabric.add("DataPipeline", "P")
    status, said = cli("doctor", workspace.path)
    assert status == 0, said
    assert "1 table(s) can be read" in " ".join(said.split())
    assert fabric.onelake.changes == []
