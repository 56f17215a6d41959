"""The core-seconds of a Fabric job, however it ends. Each stand-in job runs for 120 s."""

import pytest

from fabric_assets import Compute
from fabric_assets.engines.fabric.job import FabricJob
from fabric_assets.engines.runner import Usage
from fabric_assets.errors import TransientError
from fabric_assets_tests.fabric.test_jobs import run
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import NO_CAPACITY, Job

__all__ = ["run"]
pytestmark = pytest.mark.fabric
SMALL = {"driverCores": 4, "executorCores": 4, "numExecutors": 2}
BIG = Compute(driver_size="112g", executor_size="224g", executors=3)


@pytest.fixture
def usages(run):
    """Runs a notebook, and returns the usage of each try."""

    def measure(after_first_try=lambda: None, **options):
        found = []

        def call(spark, context):
            with spark.claim(context, ["scope"], "work") as job:
                try:
                    outcome = job.run(
                        spark.load_notebook("echo.py"), {}, Compute()
                    )
                finally:
                    found.append(job.usage)
                if len(found) == 1:
                    after_first_try()
                return outcome

        run(call=call, **options)
        return found

    return measure


@pytest.mark.parametrize(
    ("sizes", "compute", "cores"),
    [
        (SMALL, BIG, 12),
        ({"executorCores": "4"}, BIG, 28),
        ({"executorCores": {"odd": 1}}, BIG, 112),
        ({}, None, 16),
    ],
)
def test_cores_are_the_sessions_else_those_sent_else_the_starter_pools(
    run, fabric, sizes, compute, cores
):
    fabric.next_jobs = [Job(sizes=sizes)]
    assert run(compute=compute).outcome.core_seconds == cores * 120


@pytest.mark.parametrize(
    "job", [{"ends_as": "Failed"}, {"ends_as": "Cancelled"}, {"held": True}]
)
def test_a_job_that_does_not_succeed_has_its_usage(usages, fabric, job):
    fabric.next_jobs = [Job(sizes=SMALL, **job)]
    assert usages(timeout_minutes=2) == [Usage(4, 120, 12)]


def test_an_interrupted_job_has_its_usage(usages, fabric, monkeypatch):
    def interrupt(job, wait):
        raise KeyboardInterrupt

    monkeypatch.setattr(FabricJob, "_follow", interrupt)
    fabric.next_jobs = [Job(held=True)]
    assert usages() == [Usage(4, 120, 16)]


def test_resubmits_add_up(usages, fabric):
    fabric.next_jobs = [Job(ends_as="Failed", failure=NO_CAPACITY, sizes=SMALL)]
    [usage] = usages()
    assert usage == Usage(8, 240, 14)
    assert usage.core_seconds == (12 + 16) * 120


def test_a_job_that_two_attempts_collect_counts_once(usages, fabric):
    def fail():
        raise TransientError("The commit failed.")

    found = usages(fail, retries=1)
    assert [usage.core_seconds for usage in found] == [1920, 0]
    assert len(fabric.jobs) == 1


def test_without_a_running_time_the_figure_is_unknown_and_not_zero(run, fabric):
    fabric.faults["sessions"] = [Fault(404)] * 9
    assert run().outcome.core_seconds is None
