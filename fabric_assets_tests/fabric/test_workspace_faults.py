"""A paused capacity, odd replies, Python notebooks, and OneLake's ways with races and deletes."""

import json

import pytest

from fabric_assets import Compute
from fabric_assets.errors import CapacityPaused, TransientError, kind_of
from fabric_assets_tests.fabric.test_jobs import ECHO, STARS, run
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.client import FastClock
from fabric_assets_tests.support.standin.jobs import Job

__all__ = ["run"]
pytestmark = pytest.mark.fabric


def test_a_paused_capacity_says_to_resume_it_and_is_not_retried(run, fabric):
    fabric.faults["poll"] = [Fault(404, "CapacityNotActive")]
    assert "resume the capacity" in failure(run())
    fabric.paused = True
    result = run(retries=2)
    assert "resume the capacity" in failure(result)
    assert result.retry_attempts_for_node("mine") == 0


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("walk", ["Files"]),
        ("children", ["Files"]),
        ("read", ["Files/a"]),
        ("create", ["Files/a", b""]),
        ("delete", [["Files/a"]]),
    ],
)
def test_a_paused_lakehouse_does_not_pass_for_an_empty_one(
    fabric, method, arguments
):
    lakehouse = fabric.resource().open_lakehouse()
    fabric.paused = True
    with pytest.raises(CapacityPaused, match="resume the capacity") as raised:
        getattr(lakehouse, method)(*arguments)
    assert kind_of(raised.value) == "configuration"


@pytest.mark.parametrize(
    "body",
    [
        "<html>",
        [],
        {},
        {"value": [7], "properties": {"exitValue": 1, "computeDetails": 1}},
    ],
)
def test_malformed_details_never_fail_a_completed_job(run, fabric, body):
    fabric.add("Notebook", "Echo", ECHO)
    fabric.faults["details"] = fabric.faults["sessions"] = [
        Fault(200, body=body)
    ] * 99
    assert run("Echo").success


def test_one_odd_detail_does_not_lose_the_others(run, fabric):
    fabric.next_jobs = [
        Job(sizes={"queuedDuration": {"value": None, "timeUnit": "Seconds"}})
    ]
    outcome = run().outcome
    assert outcome.queued_seconds is None
    assert outcome.running_seconds == 120


@pytest.mark.parametrize("notebook", ["Plain", "plain.py"])
def test_a_python_notebook_is_sent_as_one_without_sparks_sizes(
    run, fabric, tmp_path, notebook
):
    about = json.dumps({"kernel_info": {"name": "jupyter"}})
    code = ECHO.replace(
        "# PARAMETERS", f"# METADATA {STARS}\n\n# META {about}\n\n# PARAMETERS"
    )
    fabric.add("Notebook", "Plain", code)
    (tmp_path / "plain.py").write_text(code)
    outcome = run(
        notebook, {"a": 1}, Compute(driver_size="56g", executors=2)
    ).outcome
    assert json.loads(outcome.exit_value)[0] == 1
    assert outcome.core_seconds is None
    assert fabric.jobs[0].body["executionData"]["compute"] == "Jupyter"
    assert fabric.jobs[0].config.keys() == {"name", "defaultLakehouse"}


@pytest.mark.parametrize("status", [409, 412])
def test_a_lost_create_leaves_the_first_file(fabric, status):
    fabric.onelake.race_status = status
    lakehouse = fabric.resource().open_lakehouse()
    created = [
        lakehouse.create("Files/a", content)
        for content in (b"first", b"second")
    ]
    assert created == [True, False]
    assert lakehouse.read("Files/a") == b"first"


def test_deletes_ride_out_503_and_wait_for_an_outage_only_once(fabric):
    lakehouse = fabric.resource().open_lakehouse()
    paths = [f"Files/{n}" for n in range(5)]
    for path in paths:
        lakehouse.create(path, b"")
    fabric.onelake.failing_deletes = 3
    lakehouse.delete(paths[:1])
    fabric.onelake.failing_deletes = 99
    started = FastClock.time
    with pytest.raises(TransientError, match=r"4 of 4 files.*503"):
        lakehouse.delete(paths[1:])
    assert len(lakehouse.walk("Files")) == 4
    assert FastClock.time - started < 60


@pytest.mark.parametrize("schema", [None, "dbo"])
def test_emptied_folders_go_but_not_a_tables_or_the_states_own(fabric, schema):
    fabric.schema = schema
    lakehouse = fabric.resource().open_lakehouse()
    table = f"{lakehouse.tables}/x"
    work = "Files/fabric-assets/work"
    doomed = [
        f"{table}/run/day=1/a",
        f"{table}/run/day=2/a",
        f"{work}/1/a",
        f"{work}/2/gone/a",
    ]
    for path in [*doomed, f"{work}/2/kept"]:
        lakehouse.create(path, b"x")
    lakehouse.delete(doomed)
    assert list((fabric.folder / table).iterdir()) == []
    assert sorted(path.name for path in (fabric.folder / work).rglob("*")) == [
        "2",
        "kept",
    ]
    lakehouse.delete([f"{work}/2/kept"])
    assert list((fabric.folder / work).iterdir()) == []


def test_the_stand_in_can_mangle_awkward_parameters(run, fabric):
    fabric.mangles_parameters = True
    fabric.add("Notebook", "Echo", ECHO)
    outcome = run("Echo", {"a": "plain text", "b": "a\\b c d"}).outcome
    assert json.loads(outcome.exit_value)[:2] == ["plain text", "a\\b"]
