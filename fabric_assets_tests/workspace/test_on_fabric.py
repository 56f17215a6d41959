"""A workspace's graph against the stand-in Fabric."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from deltalake import write_deltalake

from fabric_assets import workspace_definitions
from fabric_assets_tests.support import delta_tables
from fabric_assets_tests.support.shop import failure, wait_for
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import NO_CAPACITY, Job
from fabric_assets_tests.support.team import PYTHON, copy
from fabric_assets_tests.support.workspaces import copying, dataset, logical_id
from fabric_assets_tests.support.workspaces import table as table_named
from fabric_assets_tests.workspace.test_graph import EXAMPLE

pytestmark = pytest.mark.fabric


@pytest.fixture
def chain(workspace):
    """Three notebooks that append, so that a second run of any would show."""
    for source, table in (("raw", "a"), ("a", "b"), ("b", "c")):
        workspace.notebook(
            table.upper(),
            "import polars as pl",
            copy(source, table, "append"),
            **PYTHON,
        )
    return workspace.path


def run(folder, instance=None, tags=None, **attributes):
    [job] = (definitions := workspace_definitions(folder, **attributes)).jobs
    return definitions.resolve_job_def(job.name).execute_in_process(
        instance=instance, tags=tags, raise_on_error=False
    )


def height(lakehouse, table):
    return pl.read_delta(str(lakehouse / "Tables" / table)).height


def test_the_example_gives_what_it_gives_locally(target, fabric):
    result = run(EXAMPLE)
    assert result.success, failure(result)
    assert (
        pl.read_delta(str(target["Gold"] / "Tables/dbo/revenue"))[
            "revenue"
        ].sum()
        == 37.5
    )
    assert len(fabric.jobs) == 5


def test_a_false_completed_is_red_and_is_not_run_again(
    target, fabric, chain, workspace
):
    workspace.notebook(
        "B",
        "import polars as pl",
        copy("a", "b", "append"),
        "raise OSError",
        **PYTHON,
    )
    fabric.next_jobs = [Job(), Job(hides_errors=True)]
    assert "did not reach its end" in failure(run(chain))
    assert len(fabric.jobs) == 2


def test_a_429_and_a_full_capacity_run_no_notebook_twice(target, fabric, chain):
    fabric.next_jobs = [Job(), Job(ends_as="Failed", failure=NO_CAPACITY)]
    fabric.faults["submit"] = [None, Fault(429, headers={"Retry-After": 1})]
    result = run(chain)
    assert result.success, failure(result)
    assert [height(target["Bronze"], table) for table in "abc"] == [2, 2, 2]


def test_a_crashed_runs_job_is_taken_over(target, fabric, chain):
    fabric.next_jobs = [Job(), held := Job(held=True)]
    code = (
        "import sys; from fabric_assets_tests.workspace.test_on_fabric import run;"
        "from fabric_assets_tests.support.standin.client import StandInResource;"
        "run(sys.argv[1], tags={}, resource=StandInResource)"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    process = subprocess.Popen(
        [sys.executable, "-c", code, chain], env=env, stderr=subprocess.DEVNULL
    )
    wait_for(lambda: held.polls, 120)
    process.kill()
    process.wait()
    held.release.set()
    wait_for(lambda: held.ended, 60)
    assert run(chain, exclude=["A"]).success
    assert [height(target["Bronze"], table) for table in "abc"] == [2, 2, 2]
    assert len(fabric.jobs) == 3


def test_independent_notebooks_run_side_by_side_and_a_terminate_cancels_all(
    target, fabric, workspace
):
    for table in "abc":
        workspace.notebook(
            table, "import polars as pl", copy("raw", table), **PYTHON
        )
    fabric.next_jobs = [Job(held=True) for _ in range(3)]

    code = (
        "from fabric_assets import api, cli;"
        "from fabric_assets_tests.support.standin.client import StandInResource;"
        "api.FabricSparkResource = StandInResource; cli.main()"
    )
    workspace.configure(max_parallel=2)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    line = [sys.executable, "-c", code, "run", workspace.path, "--fabric"]
    process = subprocess.Popen(line, env=env)
    wait_for(
        lambda: len(fabric.jobs) == 2 and all(job.polls for job in fabric.jobs),
        90,
    )
    process.send_signal(signal.SIGINT)
    assert process.wait(90) == 1
    assert [job.status for job in fabric.jobs] == ["Cancelled"] * 2


def test_a_notebook_has_its_own_lakehouse_environment_and_parameters_after_pip(
    target, fabric, workspace
):
    environment = fabric.add("Environment", "Libs")
    renamed = fabric.add("Lakehouse", "Bronze_dev")
    workspace.item("Environment", "Libs", {})
    attached = {
        "environmentId": logical_id("Libs"),
        "workspaceId": "00000000-0000-0000-0000-000000000000",
    }
    cells = (
        "%pip install polars\nimport polars as pl",
        "pl.DataFrame({'n': range(n)}).write_delta('/lakehouse/default/Tables/a')",
    )
    workspace.notebook(
        "N",
        *cells,
        parameters="n = 1",
        dependencies={"environment": attached},
        **PYTHON,
    )
    result = run(
        workspace.path,
        lakehouses={"Bronze": "Bronze_dev"},
        notebooks={"N": {"parameters": {"n": 3}}},
    )
    assert result.success, failure(result)
    assert height(fabric.folder.with_name(renamed), "a") == 3
    assert fabric.jobs[0].config["attachedEnvironment"]["itemId"] == environment
    assert logical_id("Libs") not in fabric.sources[fabric.jobs[0].item_id]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("df.write.save('abfss://Prod@onelake.dfs.fabric.microsoft.com/Bronze.Lakehouse/Tables/x')", "allow_workspaces"),
        ("notebookutils.fs.mv('abfss://Prod@onelake.dfs.fabric.microsoft.com/Bronze.Lakehouse/Files/a', 'Files/a')", "allow_workspaces"),
        ("notebookutils.notebook.run('Child'); df.write.saveAsTable('x')", "its own copy of Child"),
    ],
)  # fmt: skip
def test_a_run_that_would_go_astray_does_not_start(
    target, fabric, workspace, chain, code, words
):
    child = workspace.notebook("Child", "x = 1") / "notebook-content.py"
    fabric.add("Notebook", "Child", child.read_text().replace("x = 1", "x = 2"))
    workspace.notebook("N", code)
    assert words in failure(run(chain))
    assert fabric.jobs == []


def test_a_dataflow_runs_first_in_its_newest_version(
    target, fabric, workspace, chain
):
    workspace.item("Dataflow", "Flow", {})
    more = pl.DataFrame({"n": [3]})
    fabric.add(
        "Dataflow",
        "Flow",
        work=lambda _: write_deltalake(
            target["Bronze"] / "Tables/raw", more, mode="append"
        ),
    )
    assert run(chain, run_items=["Flow"]).success
    assert height(target["Bronze"], "c") == 3
    assert fabric.jobs[0].body == {
        "executionData": {"executeOption": "ApplyChangesIfNeeded"}
    }
    fabric.faults["submit"] = [Fault(403)]
    assert "Member role" in failure(run(chain, run_items=["Flow"]))


def in_a_step(call):
    @dg.asset
    def mine(context):
        call(context)

    return dg.materialize([mine], raise_on_error=False)


def test_run_notebook_asks_which_of_two_lakehouses_is_meant(
    target, fabric, chain
):
    spark = fabric.resource()
    file = chain / "A.Notebook"
    assert "lakehouse='Bronze'" in failure(
        in_a_step(lambda context: spark.run_notebook(context, file))
    )
    assert in_a_step(
        lambda context: spark.run_notebook(context, file, lakehouse="Bronze")
    ).success
    assert height(target["Bronze"], "a") == 2


def test_a_t_sql_notebook_goes_to_the_warehouse_as_it_is(fabric, tmp_path):
    cell = {"cell_type": "code", "metadata": {}, "source": ["SELECT TOP 1 1"]}
    about = {
        "kernel_info": {"name": "sqldatawarehouse"},
        "language_info": {"name": "sql"},
    }
    (file := tmp_path / "t.ipynb").write_text(
        json.dumps({"cells": [cell], "metadata": about})
    )
    assert in_a_step(
        lambda context: fabric.resource().run_notebook(context, file)
    ).success
    [job] = fabric.jobs
    assert job.body["executionData"] == {"compute": "DataWarehouse"}
    assert [
        c["source"] for c in json.loads(fabric.sources[job.item_id])["cells"]
    ] == [cell["source"]]


def test_a_lazy_read_outlives_its_token_and_takes_a_shallow_clone(fabric):
    write_deltalake(
        source := fabric.folder / "Tables/t", pl.DataFrame({"n": [1, 2]})
    )
    [file] = source.glob("*.parquet")
    address = f"abfss://{fabric.workspace_id}@onelake.dfs.fabric.microsoft.com/{fabric.lakehouse_id}"
    facts = {
        "size": file.stat().st_size,
        "modificationTime": 0,
        "dataChange": True,
        "partitionValues": {},
    }
    delta_tables.create(
        clone := fabric.folder / "Tables/clone",
        [delta_tables.field("n", "long")],
    )
    delta_tables.commit(
        clone, {"add": {"path": f"{address}/Tables/t/{file.name}", **facts}}
    )
    rows = fabric.resource(token_lifetime=200).read_table("clone")
    fabric.tokens_valid_from = time.time()
    assert rows.collect()["n"].to_list() == [1, 2]


@pytest.mark.parametrize(
    ("feature", "is_readable"),
    [("v2Checkpoint", True), ("typeWidening", False)],
)
def test_a_table_feature_is_read_or_named(fabric, feature, is_readable):
    table = fabric.folder / "Tables/t"
    delta_tables.create(
        table,
        [delta_tables.field("n", "long")],
        protocol=(3, 7),
        features=[feature],
    )
    delta_tables.commit(table, delta_tables.add(table, "a.parquet", {"n": [1]}))
    if is_readable:
        assert fabric.resource().read_table("t").collect().height == 1
    else:
        with pytest.raises(dg.Failure, match=r"(?i)type ?widening"):
            fabric.resource().read_table("t")


def test_pull_copies_inputs_within_its_limit_and_replaces_only_when_asked(
    target, fabric, workspace, chain, cli
):
    workspace.notebook(
        "F", "spark.read.csv('Files/in/*.csv').write.saveAsTable('f')"
    )
    (target["Bronze"] / "Files/in").mkdir(parents=True)
    (target["Bronze"] / "Files/in/a.csv").write_text("1")
    before = sorted(target["Bronze"].rglob("*"))
    local = Path("onelake/Bronze")
    assert "over the limit" in cli("pull", chain, "--max-gb", "1e-9")[1]
    assert cli("pull", chain, "--rows", 1)[0] == 0
    assert "Kept 2" in cli("pull", chain)[1]
    assert height(local, "raw") == 1
    assert (local / "Files/in/a.csv").read_text() == "1"
    cli("pull", chain, "--replace")
    assert height(local, "raw") == 2
    assert sorted(target["Bronze"].rglob("*")) == before
    assert fabric.jobs == []


def test_pull_takes_what_a_skipped_copy_would_have_written(
    target, fabric, workspace, cli
):
    outside = {"datasetSettings": dataset("SqlServerTable", store="SqlServer")}
    workspace.pipeline("P", copying(outside, table_named("raw")))
    workspace.configure(local={"skip": ["Copy"]})
    assert cli("pull", workspace.path)[0] == 0
    assert height(Path("onelake/Bronze"), "raw") == 2


def test_doctor_names_a_missing_lakehouse_and_runs_nothing(
    target, fabric, workspace, chain, cli
):
    assert cli("doctor", chain)[0] == 0
    workspace.notebook("N", "df.write.saveAsTable('x')", lakehouse="Silver")
    code, said = cli("doctor", chain)
    assert code == 1
    assert "No Lakehouse is named 'Silver'" in said
    assert fabric.jobs == []


def test_a_capacity_fault_after_an_append_is_not_submitted_again(
    target, fabric, workspace, monkeypatch
):
    monkeypatch.setattr(
        "fabric_assets_tests.support.standin.jobs.CELL_FAILED", NO_CAPACITY
    )
    workspace.notebook(
        "A",
        "import polars as pl",
        copy("raw", "a", "append"),
        "import time; time.sleep(6); raise OSError",
        **PYTHON,
    )
    assert "it would append again" in failure(run(workspace.path))
    assert len(fabric.jobs) == 1
