"""A workspace's notebooks on Fabric: in place where they can be, and else as copies."""

import json
import re

import pytest

from fabric_assets.engines.fabric.job import CAPACITY_WAITS, FabricJob
from fabric_assets.engines.fabric.journal import JournalEntry
from fabric_assets.errors import TransientError
from fabric_assets.notebook_source import copies
from fabric_assets.project.settings import Project
from fabric_assets.workspace.changes import COMMIT_MARK
from fabric_assets_tests.fabric.test_old_notebooks import add as add_copy
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import NO_CAPACITY, Job
from fabric_assets_tests.support.team import PYTHON, copy
from fabric_assets_tests.workspace.test_on_fabric import (
    height,
    in_a_step,
    run,
)

pytestmark = pytest.mark.fabric

IMPORT = "import polars as pl"
LOAD = copy("raw", "a")


@pytest.fixture
def synced(target, fabric, workspace):
    """Writes a notebook to the folder, and the same to the workspace. Gives its id there."""

    def notebook(name, *cells, attached_to="Bronze", **options):
        file = (
            workspace.notebook(name, *cells, **PYTHON, **options)
            / "notebook-content.py"
        )
        attachment = f'"default_lakehouse": "{target[attached_to].name}"'
        source = re.sub(
            r'"default_lakehouse": "[^"]+"', attachment, file.read_text()
        )
        return fabric.add("Notebook", name, source)

    return notebook


def reasons(cli, workspace):
    return " ".join(cli("doctor", workspace.path)[1].split())


def test_a_notebook_that_needs_no_change_runs_in_place(
    synced, target, fabric, workspace, cli
):
    item_id = synced(
        "N", IMPORT, copy("raw", "a", change=".head(n)"), parameters="n = 2"
    )
    workspace.configure(notebooks={"N": {"parameters": {"n": 1}}})
    assert "each notebook runs in place" in reasons(cli, workspace)
    result = run(workspace.path)
    assert result.success, failure(result)
    assert height(target["Bronze"], "a") == 1
    assert [job.item_id for job in fabric.jobs] == [item_id]
    assert fabric.times("create") == []
    assert fabric.folders == []


def test_doctor_says_which_notebooks_would_be_copied_and_why(
    synced, workspace, cli
):
    workspace.notebook("New", IMPORT, copy("raw", "new"), **PYTHON)
    synced("Edited", IMPORT, copy("raw", "old"))
    workspace.notebook("Edited", IMPORT, copy("raw", "edited"), **PYTHON)
    synced("Moved", IMPORT, copy("raw", "moved"), attached_to="Gold")
    synced("Inner", IMPORT)
    synced("Between", "%run Inner")
    synced("Caller", "%run Between", copy("raw", "caller"))
    workspace.notebook("Between", "%run Inner", "%run Inner", **PYTHON)
    synced(
        "Derived", IMPORT, copy("raw", "derived"), parameters="n = 1\nm = n + 1"
    )
    synced("Quoted", IMPORT, copy("raw", "quoted"), parameters="text = 'a'")
    synced("Proved", IMPORT, copy("raw", "proved"))
    workspace.configure(
        notebooks={
            "Derived": {"parameters": {"n": 2}},
            "Quoted": {"parameters": {"text": "C:\\new"}},
            "Proved": {"as_copy": True},
        }
    )
    said = reasons(cli, workspace)
    for words in (
        "block a change of branch",
        "New, because the workspace has no notebook",
        "Edited, because its code differs",
        "Moved, because the workspace's has another default lakehouse",
        "Caller, because its helper Between differs",
        "Derived, because its parameter cell",
        "Quoted, because a parameter has characters",
        "Proved, because `as_copy`",
    ):
        assert words in said


def test_a_false_completed_in_place_is_red(synced, fabric, workspace):
    synced("N", IMPORT, LOAD, "undefined_name")
    fabric.next_jobs = [Job(hides_errors=True)]
    assert "Completed, but its notebook shows an error: NameError" in failure(
        run(workspace.path)
    )
    assert len(fabric.jobs) == 1


def test_in_place_a_missing_table_is_a_fault_and_an_unchanged_one_a_warning(
    synced, fabric, workspace
):
    synced("N", IMPORT, LOAD)
    fabric.next_jobs = [
        Job(ends_as="Completed"),
        Job(),
        Job(ends_as="Completed"),
    ]
    assert "ended without writing bronze.a" in failure(run(workspace.path))
    assert run(workspace.path).success
    result = run(workspace.path)
    assert result.success
    [warning] = [
        check
        for check in result.get_asset_check_evaluations()
        if not check.passed
    ]
    assert warning.severity.value == "WARN"
    assert "left bronze.a unchanged" in warning.description


def test_in_place_an_append_is_sent_again_only_if_it_got_no_session(
    synced, target, fabric, workspace, monkeypatch
):
    monkeypatch.setattr(
        "fabric_assets_tests.support.standin.jobs.CELL_FAILED", NO_CAPACITY
    )
    synced("N", IMPORT, copy("raw", "a", "append"), "raise OSError")
    fabric.next_jobs = [Job(ends_as="Failed", failure=NO_CAPACITY)]
    assert "it would append again" in failure(run(workspace.path))
    assert len(fabric.jobs) == 2
    assert height(target["Bronze"], "a") == 2


def test_a_copys_job_is_taken_over_though_the_notebook_could_now_run_in_place(
    synced, fabric, workspace, monkeypatch
):
    synced("N", IMPORT, LOAD)
    own = fabric.items.pop()
    fabric.next_jobs = [held := Job(held=True)]
    follow = FabricJob._follow

    def release_and_follow(job, wait):
        held.release.set()
        return follow(job, wait)

    def lose_sight(job, wait):
        raise TransientError("Fabric is out of reach.")

    with monkeypatch.context() as patched:
        patched.setattr(FabricJob, "_follow", lose_sight)
        assert "Fabric is out of reach" in failure(
            run(workspace.path, retries=0)
        )
    monkeypatch.setattr(FabricJob, "_follow", release_and_follow)
    fabric.items.append(own)
    result = run(workspace.path)
    assert result.success, failure(result)
    assert len(fabric.jobs) == 1


def test_copies_lie_in_one_folder_and_are_marked_as_python(
    target, fabric, workspace
):
    for table in "ab":
        workspace.notebook(table, IMPORT, copy("raw", table), **PYTHON)
    assert run(workspace.path).success
    [folder] = fabric.folders
    notebooks = [item for item in fabric.items if item["type"] == "Notebook"]
    assert folder["displayName"] == copies.FOLDER
    assert [item["folderId"] for item in notebooks] == [folder["id"]] * 2
    metadata = json.loads(fabric.sources[notebooks[0]["id"]])["metadata"]
    assert metadata["microsoft"]["language_group"] == "jupyter_python"
    assert metadata["kernelspec"]["name"] == "jupyter"


def test_a_copy_runs_without_a_folder_if_fabric_gives_none(
    target, fabric, workspace
):
    workspace.notebook("N", IMPORT, LOAD, **PYTHON)
    fabric.faults["create_folder"] = [Fault(403)]
    assert run(workspace.path).success


def test_upkeep_removes_the_copy_of_a_notebook_that_now_runs_in_place(
    synced, fabric, workspace
):
    synced("N", IMPORT, LOAD)
    add_copy(fabric, "N_00000000000a", days_ago=9)
    assert run(workspace.path).success
    assert [
        item["displayName"]
        for item in fabric.items
        if item["type"] == "Notebook"
    ] == ["N"]


def test_a_copy_that_was_committed_is_no_part_of_the_workspace(workspace, cli):
    workspace.notebook("N", IMPORT, LOAD, **PYTHON)
    committed = (
        workspace.notebook("N_00000000000a", IMPORT, LOAD, **PYTHON)
        / ".platform"
    )
    platform = json.loads(committed.read_text())
    platform["metadata"]["description"] = copies.DESCRIPTION
    committed.write_text(json.dumps(platform))
    workspace.notebook("Mine_00000000000a", "x = 1")
    names = {
        item.name
        for item in Project.load(workspace.path).folder.of_type("Notebook")
    }
    assert names == {"N", "Mine_00000000000a"}
    assert "N_00000000000a" not in cli("plan", workspace.path)[1]


@pytest.mark.parametrize(
    "cells",
    [
        [IMPORT, LOAD, "notebookutils.session.stop()"],
        ["notebookutils.session.restartPython()", IMPORT, LOAD],
    ],
)
def test_a_copy_may_stop_its_session_or_restart_python(
    target, workspace, cells
):
    workspace.notebook("N", *cells, parameters="n = 1", **PYTHON)
    result = run(workspace.path)
    assert result.success, failure(result)


def test_a_stop_that_follows_a_failure_proves_nothing(target, workspace):
    failing = "try:\n    1 / 0\nfinally:\n    notebookutils.session.stop()"
    workspace.notebook("N", IMPORT, LOAD, failing, **PYTHON)
    assert "did not reach its end" in failure(run(workspace.path, retries=0))


def test_a_copy_is_told_the_notebooks_own_name(target, workspace):
    check = "assert f\"{notebookutils.runtime.context['currentNotebookName']}\" == 'N'"
    workspace.notebook("N", IMPORT, check, LOAD, **PYTHON)
    result = run(workspace.path)
    assert result.success, failure(result)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["rates = 'builtin/rates.csv'"], "built-in resources"),
        (["key = 'currentNotebookName'"], "a copy has another name"),
        (["x = 1"] * 253, "258 cells"),
    ],
)
def test_what_a_copy_would_get_wrong_only_runs_in_place(
    synced, fabric, workspace, cells, words
):
    workspace.notebook("N", IMPORT, LOAD, *cells, **PYTHON)
    assert words in failure(run(workspace.path))
    assert fabric.jobs == []
    synced("N", IMPORT, LOAD, *cells)
    assert run(workspace.path).success


def test_a_printed_secret_reaches_neither_onelake_nor_the_log(
    target, fabric, workspace, capfd
):
    printing = "print('key:', notebookutils.credentials.getSecret('vault', 'password'))"
    workspace.notebook("N", IMPORT, printing, LOAD, **PYTHON)
    assert run(workspace.path).success
    log = "".join(capfd.readouterr())
    assert "key: [REDACTED]" in log
    assert "the-value-of-password" not in log


def test_no_output_is_copied_where_a_secret_comes_before_our_first_cell(
    target, fabric, workspace
):
    early = "key = notebookutils.credentials.getSecret('vault', 'password')"
    workspace.notebook(
        "N", IMPORT, "print(key)", LOAD, parameters=early, **PYTHON
    )
    assert run(workspace.path).success
    assert list(fabric.jobs[0].parameters) == ["fabric_assets_proof_uri"]


def test_a_notebook_that_restores_has_a_session_of_its_own(
    target, fabric, workspace
):
    for name in ("A", "B"):
        workspace.notebook(name, IMPORT, copy("raw", name.lower()))
    settings = {"A": {"on_failure": "restore"}, "B": {"after": ["A"]}}
    assert run(workspace.path, shared_sessions=True, notebooks=settings).success
    restoring, sharing = (job.config for job in fabric.jobs)
    assert "highConcurrencyModeOptions" not in restoring
    assert restoring["sparkProperties"][0]["key"] == COMMIT_MARK
    assert sharing["highConcurrencyModeOptions"]["enabled"]
    assert "sparkProperties" not in sharing


def test_a_notebook_waits_its_turn_while_another_of_ours_fills_the_capacity(
    target, fabric, workspace
):
    second = workspace.notebook("B", "x = 1", lakehouse=None, **PYTHON)
    refusals = [
        Job(ends_as="Failed", failure=NO_CAPACITY)
        for _ in range(len(CAPACITY_WAITS) + 3)
    ]
    held = Job(status="InProgress")
    spark = fabric.resource()
    holder = JournalEntry(
        token="first", work="first", scope=[], owner=None, kind="notebooks"
    )
    holder.item_id = held.item_id = fabric.add("Notebook", "Long")
    holder.job_id = held.id
    fabric.jobs.append(held)
    fabric.next_jobs = list(refusals)
    spark.connect().journal.save(holder)
    result = in_a_step(lambda context: spark.run_notebook(context, second))
    assert result.success, failure(result)
    assert len(fabric.jobs) == len(refusals) + 2
