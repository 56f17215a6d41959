"""Pipelines, dataflows and copy jobs, which go through the same job code as notebooks."""

from datetime import date, timedelta

import dagster as dg
import pytest

from fabric_assets.engines.fabric.job import FabricJob
from fabric_assets.engines.fabric.journal import JournalEntry
from fabric_assets_tests.fabric.test_jobs import AWKWARD, ECHO, run
from fabric_assets_tests.fabric.test_notebook_safety import (
    first_host_vanishes,
    state_files,
)
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import NO_CAPACITY, Job

__all__ = ["first_host_vanishes", "run"]
pytestmark = pytest.mark.fabric


@pytest.fixture
def run_item(run):
    def materialise(kind, parameters=None, name="Load", **options):
        return run(
            call=lambda spark, context: spark.run_item(
                context, kind, name, parameters
            ),
            **options,
        )

    return materialise


@pytest.fixture(params=["DataPipeline", "Dataflow", "CopyJob"])
def kind(request, fabric):
    fabric.add(request.param, "Load")
    return request.param


def test_each_type_runs_by_its_own_call_and_claims_no_spark_time(run, fabric):
    done = []
    for kind in ("DataPipeline", "Dataflow", "CopyJob"):
        fabric.add(kind, "Load", work=lambda _, kind=kind: done.append(kind))

    def call(spark, context):
        spark.run_pipeline(context, "Load")
        spark.run_dataflow(context, "Load")
        return spark.run_copy_job(context, fabric.items[-1]["id"])

    outcome = run(call=call).outcome
    assert done == ["DataPipeline", "Dataflow", "CopyJob"]
    assert outcome.job_id == fabric.jobs[2].id
    assert outcome.core_seconds is None
    assert fabric.times("sessions") == state_files(fabric) == []


@pytest.mark.parametrize("kind", ["Notebook", "SparkJobDefinition"])
def test_run_item_also_runs_what_needs_spark(run_item, fabric, kind):
    fabric.add(kind, "Load.py", ECHO)
    assert run_item(kind, name="Load.py").outcome.job_id == fabric.jobs[0].id


@pytest.mark.parametrize("kind", ["DataPipeline", "Dataflow"])
def test_parameters_arrive_and_a_misspelt_one_is_refused(
    run_item, fabric, kind
):
    given = {
        "Start day": date(2026, 3, 1),
        "text": AWKWARD,
        "n": 2,
        "all": True,
    }
    seen = []
    fabric.add(kind, "Load", work=seen.append, parameters=list(given))
    fabric.add(kind, "Unreadable", work=seen.append)
    assert "no parameter N" in failure(run_item(kind, {"N": 1}))
    assert "cannot take" in failure(run_item(kind, {"n": float("nan")}))
    assert run_item(kind, given).success
    assert run_item(kind, {"n": 1}, "Unreadable").success
    assert seen == [given | {"Start day": "2026-03-01"}, {"n": 1}]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("CopyJob", "no parameters"),
        ("SparkJobDefinition", "no parameters"),
        ("Report", "types are"),
    ],
)
def test_what_fabric_cannot_take_is_refused_before_any_call(
    run_item, fabric, kind, words
):
    assert words in failure(run_item(kind, {"day": "x"}, retries=1))
    assert fabric.calls == []


def test_only_completed_is_green(run_item, fabric, kind):
    fabric.work[fabric.items[-1]["id"]] = lambda _: 1 / 0
    assert "An activity failed: division by zero" in failure(run_item(kind))
    fabric.next_jobs = [Job(ends_as="Cancelled"), Job(ends_as="Deduped")]
    assert "cancelled" in failure(run_item(kind))
    assert "skipped" in failure(run_item(kind))
    # May have done half its work.
    fabric.next_jobs = [Job(ends_as="Failed", failure=NO_CAPACITY)]
    assert "failed" in failure(run_item(kind))
    assert len(fabric.jobs) == 4


def test_terminating_cancels_and_waits(run_item, fabric, kind, monkeypatch):
    def interrupt(job, wait):
        raise KeyboardInterrupt

    monkeypatch.setattr(FabricJob, "_follow", interrupt)
    fabric.next_jobs = [Job(held=True)]
    assert "The run was terminated" in failure(run_item(kind, retries=1))
    assert [(job.cancels, job.status) for job in fabric.jobs] == [
        (1, "Cancelled")
    ]


@pytest.mark.usefixtures("first_host_vanishes")
def test_after_a_crash_the_retry_attaches(run_item, fabric, kind):
    result = run_item(kind, retries=1)
    assert result.success is True
    assert len(fabric.jobs) == 1
    assert "Attached to" in result.log


def test_a_lost_reply_is_followed_by_a_submit_only_if_no_job_appeared(
    run_item, fabric, kind
):
    fabric.faults["submit"] = [Fault(None)]
    assert run_item(kind).success is True
    assert len(fabric.jobs) == 1
    fabric.faults["submit"] = [Fault(504, takes_effect=True)]
    assert "may be its job" in failure(run_item(kind, retries=1))
    assert len(fabric.jobs) == 2


def test_the_watchdog_cancels_an_abandoned_job_and_leaves_one_that_may_be_anothers(
    fabric,
):
    spark = fabric.resource()
    for token in ("lost", "known"):
        job = Job(item_id=fabric.add("DataPipeline", token), held=True)
        fabric.jobs.append(job)
        entry = JournalEntry(
            token=f"{len(fabric.jobs)}", work=token, scope=[], owner=None
        )
        entry.kind = "dataPipelines"
        entry.item_id = job.item_id
        entry.session_name = token
        entry.earlier_jobs = []
        entry.job_id = job.id if token == "known" else None
        spark.connect().journal.save(entry)
    with dg.DagsterInstance.ephemeral() as instance:
        assert spark.cancel_abandoned(instance, timedelta(0)) == [job.id]
    assert [job.cancels for job in fabric.jobs] == [0, 1]


def test_a_cancel_that_fabric_ignores_is_reported(run_item, fabric):
    fabric.add("DataPipeline", "Load")
    fabric.ignores_cancels = True
    fabric.next_jobs = [Job(held=True)]
    assert "still running after a cancel" in failure(
        run_item("DataPipeline", timeout_minutes=1)
    )


def test_the_listing_has_what_can_run_and_not_what_we_deployed(run, fabric):
    run()
    fabric.add("Report", "Board")
    fabric.add("Notebook", "Mine_0123456789ab", ECHO)
    fabric.add(
        "CopyJob", "Copy", description="From the shop", folder="Loads/Daily"
    )
    items = fabric.resource().list_items()
    assert [
        (item.type, item.display_name, item.description, item.folder)
        for item in items
    ] == [
        ("Notebook", "Mine_0123456789ab", "", None),
        ("CopyJob", "Copy", "From the shop", "Loads/Daily"),
    ]


def test_a_pipeline_takes_lists_and_objects(run_item, fabric):
    seen = []
    fabric.add("DataPipeline", "Load", work=seen.append)
    given = {"days": [date(2026, 3, 1)], "limits": {"rows": 5}}
    assert run_item("DataPipeline", given).success
    assert seen == [{"days": ["2026-03-01"], "limits": {"rows": 5}}]
    assert "cannot be sent as JSON" in failure(
        run_item("DataPipeline", {"days": [{1}]})
    )
