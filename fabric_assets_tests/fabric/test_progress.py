"""A Fabric job's links, cells and printed output in Dagster's log."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from fabric_assets.engines.fabric import deployment
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets_tests.fabric.test_jobs import STARS, run, source
from fabric_assets_tests.fabric.test_notebook_safety import state_files
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import Job

__all__ = ["run"]
pytestmark = pytest.mark.fabric
NEXT = f"\n\n# CELL {STARS}\n\n"
KINDS = ["deployed", "in place", "job definition"]


def waiting_for(gate):
    """Code that goes on once the file exists, and fails if it never does."""
    return (
        "import os, time\nfor _ in range(1000):\n"
        f"    if os.path.exists({str(gate)!r}): break\n    time.sleep(0.02)\n"
        "else: raise TimeoutError('The gate stayed shut.')"
    )


@contextmanager
def on_message(context, awaited, action, messages):
    info = context.log.info

    def note(message):
        info(message)
        messages.append(message)
        if awaited in message.splitlines():
            action()

    with patch.object(context.log, "info", note):
        yield


@pytest.fixture
def show(run, fabric, tmp_path):
    """Runs cells; logging `awaited` opens the gate. The result has the job's own `lines`."""

    def materialise(kind, *cells, awaited=None, **options):
        code = source(NEXT.join(cells))
        messages = []
        (tmp_path / "mine.py").write_text(code)
        fabric.add(
            "SparkJobDefinition" if kind == "job definition" else "Notebook",
            "Mine",
            code,
        )

        def call(spark, context):
            with on_message(
                context, awaited, (tmp_path / "gate").touch, messages
            ):
                if kind == "job definition":
                    return spark.run_job_definition(context, "Mine")
                return spark.run_notebook(
                    context, "mine.py" if kind == "deployed" else "Mine"
                )

        result = run(call=call, **options)
        result.messages = [
            message for message in messages if "Fabric job" not in message
        ]
        result.lines = "\n".join(result.messages).splitlines()
        return result

    return materialise


@pytest.mark.parametrize("kind", KINDS)
def test_output_is_logged_once_and_before_the_job_ends(
    show, fabric, tmp_path, kind
):
    first = "Running mine, cell 2." if kind == "deployed" else "100% early"
    cells = (
        f"print('100% early')\n{waiting_for(tmp_path / 'gate')}",
        "print('é\\x1b\\r.', end='')",
    )
    result = show(kind, *cells, awaited=first)
    expected = ["100% early", "é\\x1b\\r."]
    if kind == "deployed":
        expected = [first, expected[0], "Running mine, cell 3.", expected[1]]
    assert result.success is True
    assert result.lines == expected
    assert state_files(fabric) == []
    assert bool(fabric.times("log")) == (kind != "deployed")


def test_a_deployed_notebook_shows_what_it_prints_in_the_middle_of_a_cell(
    show, tmp_path
):
    no_pause = "type(_fabric_assets.progress).flush.__globals__['_PAUSE_SECONDS'] = 0.01"
    skip_pause = "_fabric_assets.progress.flush()"
    code = f"{no_pause}\n{skip_pause}\nprint('early')\n{waiting_for(tmp_path / 'gate')}"
    assert show("deployed", code, awaited="early").success


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("end", ["notebookutils.notebook.exit('1')", "1 / 0"])
def test_the_last_words_of_a_short_job_are_kept(show, fabric, kind, end):
    result = show(
        kind, "import time\ntime.sleep(0.05)", f"print('last')\n{end}"
    )
    assert result.lines.count("last") == 1
    assert state_files(fabric) == []


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_chatty_notebook_cannot_flood_the_log(show, kind):
    result = show(kind, "print('x' * 50_000)\nfor n in range(20_000): print(n)")
    printed = [line for line in result.lines if not line.startswith("Running")]
    assert printed[:-1] == ["x" * 1000 + "...", *map(str, range(999))]
    assert "The rest is not shown" in printed[-1]
    assert len(result.messages) < 30


def test_the_spark_ui_link_is_shown_when_it_comes_after_the_snapshot(
    run, fabric
):
    fabric.next_jobs = [Job(held=True, polls_without_spark_ui=4)]
    events = [entry.dagster_event for entry in run(timeout_minutes=5).entries]
    links = [
        e.event_specific_data.metadata
        for e in events
        if e and "Links to" in str(e.message)
    ]
    assert list(map(set, links)) == [{"snapshot"}, {"snapshot", "spark_ui"}]


@pytest.mark.parametrize("kind", KINDS)
def test_progress_keeps_within_six_calls_a_minute(show, fabric, kind):
    fabric.next_jobs = [Job(held=True, polls_without_spark_ui=20)]
    show(kind, "pass", timeout_minutes=10)
    waiting = [
        t for _, t in fabric.calls if 0 < t - fabric.times("submit")[0] < 9 * 60
    ]
    assert max(sum(t <= u < t + 60 for u in waiting) for t in waiting) == 6


def test_a_driver_log_that_cannot_be_read_fails_nothing(show, fabric):
    fabric.faults["log"] = [Fault(500), Fault(None), Fault(403)] * 99
    result = show("in place", "import time\nprint('lost')\ntime.sleep(0.5)")
    assert result.success is True
    assert result.lines == []


def test_a_progress_file_that_cannot_be_written_fails_nothing(show, fabric):
    (fabric.folder / "Files/fabric-assets").mkdir(parents=True)
    (fabric.folder / "Files/fabric-assets/progress").write_text("not a folder")
    result = show("deployed", "print('lost')")
    assert result.success is True
    assert result.lines == []


def test_old_progress_files_are_removed_and_those_of_running_jobs_stay(
    show, fabric
):
    (folder := fabric.folder / "Files/fabric-assets/progress").mkdir(
        parents=True
    )
    for name in ("old.json", "running.json"):
        (folder / name).touch()
    os.utime(folder / "old.json", (1, 1))
    show("deployed", "pass")
    assert state_files(fabric) == [folder / "running.json"]


def test_cells_that_must_start_as_they_do_are_unchanged_and_fabrics_limit_is_kept():
    codes = [
        "from __future__ import annotations",
        "# helpers\n%run Other",
        *["%%sql\nx"] * 200,
    ]
    notebook = Notebook(
        "mine", tuple(Cell(code, origin="a cell") for code in codes)
    )
    shipped = [cell.code for cell in deployment.shipped(notebook).code_cells]
    assert [code for code in shipped if code in codes] == codes
    assert len(shipped) == 256
