"""Real signals to real Dagster processes, while they follow a job on the stand-in."""

import shutil
import signal
from datetime import timedelta

import dagster as dg
import psutil
import pytest

from fabric_assets_tests.support.shop import ROOT, wait_for
from fabric_assets_tests.support.standin.jobs import Job

pytestmark = [pytest.mark.fabric, pytest.mark.slow]
DAY = "2026-03-01"


@pytest.fixture
def polling(fabric_shop, fabric, tmp_path):
    """A Dagster run with retries, its step's own process, and the job that it is polling."""
    fabric_shop.sell(DAY, 1, 2)
    fabric_shop.set(sales_retries=2)
    fabric.next_jobs = [job := Job(held=True)]
    (home := tmp_path / "home").mkdir()
    shutil.copy(ROOT / "dagster.yaml", home)
    process = fabric_shop.start(
        *(
            "-m",
            "dagster",
            "job",
            "execute",
            "-m",
            "fabric_assets_tests.support.standin.location",
        ),
        *("-j", "sales_job", "--tags", f'{{"dagster/partition": "{DAY}"}}'),
        DAGSTER_HOME=str(home),
    )
    try:
        wait_for(lambda: job.polls > 1 or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]
        [attempt] = fabric_shop.feed.attempts.unfinished()
        process.home = str(home)
        yield process, psutil.Process(attempt.owner.pid), job
    finally:
        process.kill()


def kill(process, step):
    process.kill()
    step.kill()
    process.communicate()
    step.wait()


def test_terminating_cancels_once_waits_and_submits_nothing_new(
    polling, fabric_shop, fabric
):
    process, _, job = polling
    process.send_signal(signal.SIGTERM)
    output, _ = process.communicate(timeout=120)
    assert job.cancels == 1, output
    assert job.status == "Cancelled", output
    assert len(fabric.jobs) == 1, output
    assert "STEP_UP_FOR_RETRY" not in output
    assert [row["status"] for row in fabric_shop.statuses(DAY)] == ["cancelled"]


def test_a_crashed_step_is_retried_and_attaches(polling, fabric_shop, fabric):
    process, step, job = polling
    step.kill()
    job.release.set()
    output, _ = process.communicate(timeout=180)
    assert process.returncode == 0, output
    assert len(fabric.jobs) == 1, output
    assert fabric_shop.totals() == {DAY: (3, 2)}, output
    assert [row["status"] for row in fabric_shop.statuses(DAY)] == [
        "failed",
        "succeeded",
    ]


def test_killed_while_polling_then_run_again_is_one_submit(
    polling, fabric_shop, fabric
):
    process, step, job = polling
    kill(process, step)
    job.release.set()
    wait_for(lambda: job.ended)
    assert (
        fabric_shop.spark.cancel_abandoned(fabric_shop.instance, timedelta(0))
        == []
    )
    assert fabric_shop.run(DAY).success
    assert len(fabric.jobs) == 1
    assert fabric_shop.totals() == {DAY: (3, 2)}


def test_a_job_on_input_that_has_changed_is_cancelled_not_collected(
    polling, fabric_shop, fabric
):
    process, step, job = polling
    kill(process, step)
    fabric_shop.sell(DAY, 5, 5)
    assert fabric_shop.run(DAY).success
    assert job.status == "Cancelled"
    assert len(fabric.jobs) == 2
    assert fabric_shop.totals() == {DAY: (10, 2)}


def test_the_watchdog_closes_a_dead_attempt_and_cancels_its_job_after_the_grace(
    polling, fabric_shop
):
    process, step, job = polling

    def tick(minutes):
        fabric_shop.set(fabric_orphan_minutes=minutes, sales_automation=True)
        definitions = fabric_shop.definitions
        with dg.build_sensor_context(
            fabric_shop.instance, resources=definitions.resources
        ) as context:
            definitions.resolve_sensor_def("sales_watchdog").evaluate_tick(
                context
            )
        return job.cancels, fabric_shop.statuses(DAY)[0]["status"]

    assert tick(0) == (0, "running")
    kill(process, step)
    assert tick(20) == (0, "failed")
    assert tick(0) == (1, "failed")
