"""A pipeline that is one step, started on the stand-in Fabric as the workspace has it."""

import os
import subprocess
import sys
from pathlib import Path

import dagster as dg
import polars as pl
import pytest
from deltalake import write_deltalake

from fabric_assets_tests.support.shop import failure, wait_for
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import Job
from fabric_assets_tests.support.standin.pipelines import activity_run
from fabric_assets_tests.support.team import PYTHON, copy
from fabric_assets_tests.support.workspaces import (
    activity,
    call,
    copying,
    in_warehouse,
    logical_id,
    table,
)
from fabric_assets_tests.workspace.test_diff import git
from fabric_assets_tests.workspace.test_on_fabric import (
    height,
    run,
)

pytestmark = pytest.mark.fabric

CHILD_RUN = "11111111-2222-3333-4444-555555555555"


class Nightly:
    """Copies raw to a, runs a notebook that makes b, and has a procedure fill a Warehouse's table."""

    def __init__(self, fabric, bronze, workspace):
        self.workspace = workspace
        self.folder = workspace.path
        self.bronze = bronze
        self.warehouse = fabric.folder.with_name(fabric.add("Warehouse", "Wh"))
        self.rows = [1, 2]
        self.skipped = set()
        self.error = None
        workspace.notebook(
            "Clean", "import polars as pl", copy("a", "b"), **PYTHON
        )
        workspace.warehouse(
            "Wh",
            Fact="CREATE TABLE dbo.Fact (n int)",
            load="CREATE PROC load AS TRUNCATE TABLE Fact INSERT Fact SELECT * FROM Bronze.dbo.b",
        )
        self.write_pipeline()
        self.id = fabric.deploy(workspace.path, self.work)["Nightly"]

    def write_pipeline(self, sink="a"):
        load = in_warehouse(
            "Load",
            "SqlServerStoredProcedure",
            ["Clean"],
            storedProcedureName="load",
        )
        steps = (
            copying(table("raw"), table(sink)),
            call("Clean", ["Copy"]),
            load,
        )
        self.workspace.pipeline(
            "Nightly", *steps, region="eu", shops=[1], day=""
        )

    def work(self, parameters):
        rows = pl.DataFrame({"n": self.rows}, {"n": pl.Int64})
        write_deltalake(self.bronze / "Tables/a", rows, mode="append")
        if self.error:
            raise RuntimeError(self.error)
        for folder in (
            self.bronze / "Tables/b",
            self.warehouse / "Tables/dbo/Fact",
        ):
            if folder.name not in self.skipped:
                write_deltalake(folder, rows, mode="overwrite")


@pytest.fixture
def nightly(fabric, target, workspace):
    return Nightly(fabric, target["Bronze"], workspace)


def made(result):
    return {
        event.asset_key.to_user_string()
        for event in result.get_asset_materialization_events()
    }


def logged(instance, result):
    return [entry.user_message for entry in instance.all_logs(result.run_id)]


def test_it_gets_its_parameters_and_its_tables_are_materialised_and_checked(
    nightly, fabric
):
    settings = {
        "Nightly": {"parameters": {"shops": [7, 8]}, "day_parameter": "day"}
    }
    checks = {"wh.dbo.fact": {"accepted_values": {"n": [1]}}}
    tags = {"dagster/partition": "2026-03-01"}
    result = run(
        nightly.folder,
        tags=tags,
        pipelines=settings,
        checks=checks,
        start_date="2026-01-01",
    )

    assert [job.parameters for job in fabric.jobs] == [
        {"shops": [7, 8], "day": "2026-03-01"}
    ]
    assert made(result) == {"bronze/a", "bronze/b", "wh/dbo/fact"}
    assert "wh.dbo.fact failed `accepted_values: n`: 1 row" in failure(result)
    assert fabric.times("create") == []


@pytest.mark.parametrize("is_paged", [True, False])
def test_the_activity_that_failed_is_named_with_its_error(
    nightly, fabric, is_paged
):
    fabric.pages_activities = is_paged
    nightly.error = "see the activity"
    child = activity_run(
        "Gold",
        "InvokePipeline",
        "inner failed",
        output={"pipelineRunId": CHILD_RUN},
    )
    fabric.next_jobs = [
        Job(activities=[activity_run("Copy"), activity_run("Wait"), child])
    ]
    fabric.child_activities[CHILD_RUN] = [
        activity_run("Load", error="Divide by zero")
    ]
    instance = dg.DagsterInstance.ephemeral()
    result = run(nightly.folder, instance)

    assert "Nightly: Gold/Load failed: Divide by zero" in failure(result)
    assert logged(instance, result).count("Copy succeeded after 1 s.") == 1
    assert "in the input" not in str(instance.all_logs(result.run_id))
    assert len(fabric.jobs) == 1


@pytest.mark.parametrize(
    "fault", [Fault(404), Fault(403), Fault(200, body={"odd": 1}), Fault(None)]
)
def test_the_verdict_does_not_depend_on_the_query_for_activities(
    nightly, fabric, fault
):
    fabric.faults["activities"] = [fault] * 100
    assert run(nightly.folder).success
    nightly.error = "no such column"
    assert "no such column" in failure(run(nightly.folder))


def test_a_failure_that_the_pipeline_handles_is_green_and_is_said(
    nightly, fabric
):
    fabric.next_jobs = [Job(activities=[activity_run("Try", error="Timeout")])]
    instance = dg.DagsterInstance.ephemeral()
    result = run(nightly.folder, instance)
    assert result.success
    assert "Try failed: Timeout The pipeline handled that." in logged(
        instance, result
    )


def test_a_table_without_a_new_version_is_unchanged_with_a_warning(nightly):
    assert run(nightly.folder).success
    nightly.skipped = {"Fact"}
    result = run(nightly.folder)
    [warning] = [
        check
        for check in result.get_asset_check_evaluations()
        if not check.passed
    ]
    assert warning.description == "Nightly left wh.dbo.fact unchanged."
    assert warning.severity == dg.AssetCheckSeverity.WARN


def test_one_that_appended_and_failed_is_not_started_again_unasked(
    nightly, fabric
):
    nightly.error = "later"
    run(nightly.folder)
    nightly.error = None
    assert "Nightly appended to bronze.a" in failure(run(nightly.folder))
    assert len(fabric.jobs) == 1


def test_a_child_is_not_started_alone_after_it_appended_in_a_parent_that_failed(
    nightly, fabric, cli
):
    child = activity(
        "Child",
        "InvokePipeline",
        pipelineId=logical_id("Nightly"),
        waitOnCompletion=True,
    )
    nightly.workspace.pipeline("Parent", child)
    fabric.items[:] = [
        item
        for item in fabric.items
        if item["type"] not in ("Notebook", "DataPipeline")
    ]
    fabric.deploy(nightly.folder, nightly.work)
    nightly.error = "later"
    assert cli("run", nightly.folder, "--fabric")[0] == 1
    code, said = cli("run", nightly.folder, "--fabric", "--pipeline", "Nightly")
    assert code == 2
    assert "Parent, which runs Nightly, appended to bronze.a" in said


def test_a_day_cannot_be_given_as_a_parameter(nightly, fabric, cli):
    nightly.workspace.configure(pipelines={"Nightly": {"day_parameter": "day"}})
    assert (
        "--from DAY"
        in cli("run", nightly.folder, "--fabric", "--param", "day=2026-03-01")[
            1
        ]
    )
    assert fabric.jobs == []


def test_one_that_calls_an_excluded_notebook_is_not_started(nightly, fabric):
    assert "would run Clean on Fabric" in failure(
        run(nightly.folder, exclude=["Clean"])
    )
    assert fabric.jobs == []


def test_a_table_that_its_notebook_always_writes_must_exist(nightly):
    nightly.skipped = {"b"}
    assert "ended without writing bronze.b" in failure(run(nightly.folder))


def test_another_version_of_the_pipeline_or_of_its_notebook_is_not_started(
    nightly, fabric
):
    nightly.write_pipeline(sink="other")
    assert "Nightly (at activities/Copy/typeProperties/sink" in failure(
        run(nightly.folder)
    )
    nightly.write_pipeline()
    nightly.workspace.notebook(
        "Clean", "import polars as pl", copy("raw", "b"), **PYTHON
    )
    assert "Clean (in its code)" in failure(run(nightly.folder))
    assert fabric.jobs == []


def test_git_confirms_the_version_where_definitions_cannot_be_read(
    nightly, fabric
):
    fabric.declared[nightly.id] = None
    assert "version of Nightly cannot be confirmed" in failure(
        run(nightly.folder)
    )
    git("init", "-q")
    git("add", nightly.folder.name)
    git("commit", "-qm", "Base")
    fabric.git_head = git("rev-parse", "HEAD").strip()

    fabric.changed_in_workspace = ["Clean"]
    assert "cannot be confirmed" in failure(run(nightly.folder))
    fabric.changed_in_workspace = ["Someone's scratch"]
    assert run(nightly.folder).success
    nightly.write_pipeline(sink="other")
    assert "cannot be confirmed" in failure(run(nightly.folder))


def started_apart(nightly, fabric):
    """A run in a process of its own, once its pipeline is under way."""
    fabric.next_jobs = [held := Job(held=True)]
    code = (
        "import sys; from fabric_assets_tests.workspace.test_on_fabric import run;"
        "from fabric_assets_tests.support.standin.client import StandInResource;"
        "run(sys.argv[1], tags={}, resource=StandInResource)"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    line = [sys.executable, "-c", code, nightly.folder]
    process = subprocess.Popen(line, env=env, stderr=subprocess.DEVNULL)
    wait_for(lambda: held.polls, 120)
    return process, held


@pytest.mark.parametrize("error", [None, "broke"])
def test_a_crashed_runs_pipeline_is_taken_over_and_not_started_again(
    nightly, fabric, error
):
    nightly.error = error
    process, held = started_apart(nightly, fabric)
    process.kill()
    process.wait()
    held.release.set()
    wait_for(lambda: held.ended, 60)
    assert run(nightly.folder).success == (error is None)
    assert len(fabric.jobs) == 1
    assert height(nightly.bronze, "a") == 2


def test_a_terminate_cancels_the_pipeline(nightly, fabric):
    process, held = started_apart(nightly, fabric)
    process.send_signal(2)
    process.wait(90)
    assert held.status == "Cancelled"


def test_writes_names_the_tables_that_the_folder_does_not_tell(nightly):
    write_deltalake(
        nightly.bronze / "Tables/hidden", pl.DataFrame({"n": [1, 1]})
    )
    settings = {"Nightly": {"writes": ["bronze.hidden"]}}
    result = run(
        nightly.folder,
        pipelines=settings,
        checks={"bronze.hidden": {"unique": ["n"]}},
    )
    assert "bronze/hidden" in made(result)
    assert "bronze.hidden failed `unique: n`" in failure(result)


def test_status_gives_each_night_with_its_slowest_activities(
    nightly, fabric, cli
):
    fabric.next_jobs = [
        Job(activities=[activity_run("Copy"), activity_run("Load", seconds=90)])
    ]
    run(nightly.folder)
    nightly.error = "broke"
    run(nightly.folder)
    nights = " ".join(
        cli("status", nightly.folder)[1].partition("The last nights")[2].split()
    )
    assert nights.index("failed: Nightly") < nights.index("succeeded")
    assert "Load 90 s, Copy 1 s" in nights
