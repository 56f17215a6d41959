"""What keeps a user's notebook on Fabric from a false green, a wrong lakehouse or a second job."""

import json
import socket
import uuid

import dagster as dg
import pytest

from fabric_assets import Compute, FabricSparkResource
from fabric_assets.engines.fabric.job import FabricJob
from fabric_assets.engines.fabric.journal import Journal
from fabric_assets.errors import TransientError
from fabric_assets_tests.fabric.test_jobs import ECHO, STARS, run, source
from fabric_assets_tests.support import delta_tables
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.jobs import Job

__all__ = ["run"]
pytestmark = pytest.mark.fabric
ATTACHED = {
    "lakehouse": {
        "default_lakehouse": str(uuid.uuid4()),
        "default_lakehouse_name": "Gold",
    },
    "environment": {"environmentId": str(uuid.uuid4())},
}


def attached(code):
    header = f"# METADATA {STARS}\n\n# META {json.dumps({'dependencies': ATTACHED})}\n\n"
    return source(code).replace("# PARAMETERS", f"{header}# PARAMETERS")


def state_files(fabric):
    return [path for path in fabric.folder.rglob("*") if path.is_file()]


def test_only_a_workspace_notebook_keeps_the_lakehouse_that_it_names(
    run, fabric, tmp_path
):
    configure = (
        '# MAGIC %%configure\n# MAGIC {"defaultLakehouse": {"name": "Gold"}}'
    )
    fabric.add("Notebook", "Attached", attached("pass"))
    fabric.add("Notebook", "Configured", source(configure))
    fabric.add("Notebook", "Loose", ECHO)
    (tmp_path / "file.py").write_text(attached("pass"))
    assert all(
        run(name).success
        for name in ("Attached", "Configured", "Loose", "file.py")
    )
    sent = [
        job.config.get("defaultLakehouse", {}).get("itemId")
        for job in fabric.jobs
    ]
    assert sent == [None, None, fabric.lakehouse_id, fabric.lakehouse_id]


def test_a_copy_of_a_workspace_notebook_keeps_what_is_attached_to_it(
    run, fabric
):
    original = fabric.add("Notebook", "Score customers", attached("x = 20"))

    def call(spark, context):
        notebook = spark.load_notebook(original).with_parameter_names(
            ["extra", "a"]
        )
        notebook = notebook.with_last_cell(
            "notebookutils.notebook.exit(f'{x + extra} {a}')"
        )
        with spark.claim(context, ["scope"], "work") as job:
            return job.run(notebook, {"extra": 1}, Compute())

    assert run(call=call).outcome.exit_value == "21 None"
    [job] = fabric.jobs
    copy = fabric.items[-1]
    assert job.item_id == copy["id"]
    assert copy["displayName"][:-12] == "Score_customers_"
    assert (
        json.loads(fabric.sources[copy["id"]])["metadata"]["dependencies"]
        == ATTACHED
    )
    assert "defaultLakehouse" not in job.config
    assert fabric.sources[original] == attached("x = 20")


def test_a_misspelt_parameter_of_a_workspace_notebook_is_refused(run, fabric):
    fabric.add("Notebook", "Echo", ECHO)
    assert "no parameter A" in failure(run("Echo", {"A": 1}, retries=1))
    assert fabric.jobs == []
    assert len(fabric.times("read")) == 1


def test_a_failure_under_a_completed_status_is_not_green(run, fabric, tmp_path):
    (tmp_path / "broken.py").write_text(source("scroes"))
    fabric.next_jobs = [Job(hides_errors=True)]
    assert "did not reach its end: NameError: name 'scroes'" in failure(
        run("broken.py", retries=1)
    )
    assert [job.status for job in fabric.jobs] == ["Completed"]


@pytest.mark.parametrize("hides_errors", [False, True])
def test_a_notebook_never_runs_on_its_defaults(
    run, fabric, tmp_path, hides_errors
):
    (tmp_path / "touch.py").write_text(
        source(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    )
    fabric.next_jobs = [Job(ignores_parameters=True, hides_errors=hides_errors)]
    assert "got no parameters" in failure(run("touch.py", {"a": 1}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("code", "exit_value"),
    [
        ("pass", None),
        ("notebookutils.notebook.exit('7')\n1 / 0", "7"),
        ("mssparkutils.notebook.exit('8')", "8"),
    ],
)
def test_each_way_to_end_is_green_keeps_its_value_and_leaves_nothing(
    run, fabric, tmp_path, code, exit_value
):
    (tmp_path / "bare.py").write_text(
        f"# Fabric notebook source\n\n# CELL {STARS}\n\n{code}\n"
    )
    fabric.next_jobs = [Job(loses_exit_value=True)]
    assert run("bare.py").outcome.exit_value == exit_value
    assert state_files(fabric) == []


@pytest.mark.parametrize(
    ("code", "submits"),
    [
        ("scroes", 1),
        ("def f(:", 1),
        ("raise MemoryError", 2),
        ("raise ConnectionError('x')", 2),
    ],
)
def test_only_a_fault_outside_the_code_is_retried(run, fabric, code, submits):
    fabric.add("Notebook", "Broken", source(code))
    assert "Fabric job" in failure(run("Broken", retries=1))
    assert len(fabric.jobs) == submits


@pytest.mark.slow
def test_a_notebook_and_its_helper_read_the_lakehouses_tables_by_name(
    run, fabric, tmp_path
):
    fabric.schema = "dbo"
    delta_tables.write_all(fabric.folder / "Tables/dbo")
    view = "# MAGIC %%sql\n# MAGIC create temp view late as from sold select n where day(day) > 1"
    (tmp_path / "Views.py").write_text(source(view))
    counts = "[sum(row.n for row in spark.table(name).collect()) for name in ('late', 'sold')]"
    code = f"%run Views\n\n# CELL {STARS}\n\nnotebookutils.notebook.exit(str({counts}))"
    (tmp_path / "main.py").write_text(source(code))
    assert run("main.py").outcome.exit_value == "[5, 6]"


@pytest.fixture
def first_host_vanishes(monkeypatch):
    """The first process stops following its job, and cannot release it. Others are elsewhere."""

    def vanish(job, wait):
        monkeypatch.setattr(FabricJob, "_follow", follow)
        monkeypatch.setattr(socket, "gethostname", lambda: "second-host")
        raise TransientError("The host is gone.")

    follow = FabricJob._follow
    monkeypatch.setattr(FabricJob, "_follow", vanish)
    monkeypatch.setattr(Journal, "release", lambda *_: None)


@pytest.mark.usefixtures("first_host_vanishes")
def test_a_step_retried_on_another_host_takes_over_its_job(run, fabric):
    result = run(parameters={"a": 5}, retries=1)
    assert json.loads(result.outcome.exit_value)[0] == 5
    assert len(fabric.jobs) == 1


@pytest.mark.usefixtures("first_host_vanishes")
def test_another_step_of_the_run_does_not_take_a_job_on_another_host(
    fabric, tmp_path
):
    (tmp_path / "echo.py").write_text(ECHO)

    @dg.op
    def echo(context, spark: FabricSparkResource):
        spark.run_notebook(context, "echo.py")

    @dg.job(resource_defs={"spark": fabric.resource()})
    def twice():
        echo.alias("one")()
        echo.alias("two")()

    twice.execute_in_process(raise_on_error=False)
    assert len(fabric.jobs) == 2


@pytest.mark.usefixtures("first_host_vanishes")
@pytest.mark.parametrize(("is_retry", "jobs"), [(True, 1), (False, 2)])
def test_only_a_retry_of_a_run_takes_its_job_from_another_host(
    fabric, tmp_path, is_retry, jobs
):
    (tmp_path / "echo.py").write_text(ECHO)

    @dg.op
    def echo(context, spark: FabricSparkResource):
        spark.run_notebook(context, "echo.py")

    @dg.job(resource_defs={"spark": fabric.resource()})
    def once():
        echo()

    with dg.DagsterInstance.ephemeral() as instance:
        first = once.execute_in_process(
            instance=instance, raise_on_error=False
        ).dagster_run
        get_run = instance.get_run_by_id

        never_ended = first.with_status(dg.DagsterRunStatus.STARTED)
        create_run = instance.create_run_for_job
        lineage = (
            {"parent_run_id": first.run_id, "root_run_id": first.run_id}
            if is_retry
            else {}
        )
        instance.create_run_for_job = lambda **options: create_run(
            **options | lineage
        )
        instance.get_run_by_id = lambda run_id: (
            never_ended if run_id == first.run_id else get_run(run_id)
        )
        assert once.execute_in_process(instance=instance).success
    assert len(fabric.jobs) == jobs
