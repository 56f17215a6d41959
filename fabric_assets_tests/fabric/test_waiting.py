"""How long a run waits of its own accord, on the stand-in's clock."""

import pytest

from fabric_assets import Compute
from fabric_assets_tests.fabric.test_jobs import run
from fabric_assets_tests.support.shop import failure, wait_for
from fabric_assets_tests.support.standin.client import FastClock
from fabric_assets_tests.support.standin.jobs import Job

__all__ = ["run"]
pytestmark = pytest.mark.fabric


@pytest.fixture
def job_that_takes(fabric, monkeypatch):
    """The next job works for so many seconds of the fast clock, then takes more to stop."""
    sleep = FastClock.sleep

    def plan(working, stopping):
        job = Job(held=True, stopping_seconds=stopping)
        fabric.next_jobs = [job]

        def sleep_in_step(clock, seconds):
            if job in fabric.jobs and not job.release.is_set():
                left = fabric.times("submit")[-1] + working - FastClock.time
                if left <= seconds:
                    sleep(clock, left)
                    job.release.set()
                    wait_for(lambda: job.ended or job.completes_at)
                    seconds -= left
            sleep(clock, seconds)

        monkeypatch.setattr(FastClock, "sleep", sleep_in_step)
        return job

    return plan


def with_result_when(is_done):
    def call(spark, context):
        with spark.claim(context, ["scope"], "work") as job:
            return job.run(
                spark.load_notebook("echo.py"), {}, Compute(), is_done
            )

    return call


def busiest_minute(times):
    return max(
        sum(start <= time < start + 59.9 for time in times) for start in times
    )


@pytest.mark.parametrize(
    ("working", "stopping"), [(1, 0), (16, 3.5), (301, 12)]
)
def test_deploying_running_and_refreshing_add_at_most_15_seconds(
    run, fabric, job_that_takes, working, stopping
):
    for _ in ("creates the notebook", "reads its definition"):
        job_that_takes(working, stopping)
        started = FastClock.time
        assert run(real_pause=0).success
        fabric.resource().refresh_sql_endpoint(["a"])
        assert 0 <= FastClock.time - started - working - stopping <= 15
    assert [
        len(fabric.times(route)) for route in ("create", "read", "refresh")
    ] == [
        1,
        1,
        2,
    ]


def test_a_callers_own_result_ends_the_wait(run, fabric, job_that_takes):
    job = job_that_takes(16, 0)
    assert run(call=with_result_when(lambda: job.ended)).success
    assert fabric.times("poll")[-1] - fabric.times("submit")[0] <= 20


def test_a_job_that_runs_on_after_its_result_is_followed_slowly_and_cancelled(
    run, fabric, job_that_takes
):
    job = job_that_takes(1, 10**6)
    result = run(timeout_minutes=6)
    assert "time limit" in failure(result)
    assert job.status == "Cancelled"
    assert result.log.count("has a result, but is still running")
    submitted = fabric.times("submit")[0]
    assert (
        busiest_minute([t for _, t in fabric.calls if 60 < t - submitted < 350])
        <= 6
    )


@pytest.mark.parametrize("is_done", [lambda: True, lambda: 1 / 0])
def test_only_the_status_decides(run, fabric, is_done):
    fabric.next_jobs = [Job(ends_as="Failed")]
    assert [run(call=with_result_when(is_done)).success for _ in range(2)] == [
        False,
        True,
    ]
