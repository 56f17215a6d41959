"""Left alone with the real daemon, on the stand-in Fabric."""

from itertools import pairwise

import dagster as dg
import psutil
import pytest

from fabric_assets_tests.support.dev import dagster_dev
from fabric_assets_tests.support.shop import days_ago, wait_for
from fabric_assets_tests.support.standin.jobs import Job

pytestmark = [pytest.mark.fabric, pytest.mark.slow]


def test_a_week_in_the_life_of_an_unattended_feed(fabric_shop, fabric, inbox):
    shop = fabric_shop
    missed = [days_ago(n) for n in (7, 6, 5)]
    shop.set(
        **inbox.settings,
        alert_deadline="off",
        sales_automation=True,
        sales_cron="0 0 29 2 *",
    )
    shop.set(sales_sensor_seconds=5, sales_retries=2, sales_retry_seconds=1)
    for day in missed:
        shop.sell(day, 1)

    with dagster_dev(shop, "fabric_assets_tests.support.standin.location") as (
        _,
        instance,
    ):

        def runs(day):
            return instance.get_runs(
                dg.RunsFilter(tags={"dagster/partition": day})
            )[::-1]

        def ended(day, count=1):
            wait_for(
                lambda: (
                    len(runs(day)) >= count
                    and all(r.is_finished for r in runs(day))
                ),
                300,
            )
            return [run.status.value for run in runs(day)]

        def statuses(day):
            return [row["status"] for row in shop.statuses(day)]

        # Three missed days each run once, one at a time.
        assert [ended(day) for day in missed] == [["SUCCESS"]] * 3
        spans = (
            shop.table("job_status")
            .sort("start_time")
            .select("start_time", "end_time")
            .rows()
        )
        assert all(before[1] <= after[0] for before, after in pairwise(spans))

        # A bad file, a corrected file, and a new file that meets a passing fault.
        bad = days_ago(4)
        flaky = days_ago(3)
        shop.sell(bad, "#N/A")
        assert ended(bad) == ["FAILURE"]
        fabric.next_jobs = [Job(ends_as="Failed")]
        shop.sell(flaky, 3)
        assert ended(flaky) == ["SUCCESS"]
        assert statuses(flaky) == ["failed", "succeeded"]
        shop.sell(missed[0], 7, 7)
        assert ended(missed[0], 2) == ["SUCCESS"] * 2

        # A run that is killed outright frees its pool slot, and its retry takes over its job.
        killed = days_ago(2)
        fabric.next_jobs = [job := Job(held=True)]
        shop.sell(killed, 2)
        wait_for(lambda: job.polls > 1)
        [attempt] = shop.feed.attempts.unfinished()
        step = psutil.Process(attempt.owner.pid)
        for process in (step.parent(), step):
            process.kill()
        job.release.set()
        assert ended(killed, 2) == ["FAILURE", "SUCCESS"]
        assert statuses(killed) == ["failed", "succeeded"]
        assert fabric.jobs[-1] is job

        ones = dict.fromkeys(missed[1:], (1, 1))
        assert shop.totals() == {
            missed[0]: (14, 2),
            **ones,
            flaky: (3, 1),
            killed: (2, 1),
        }
        assert instance.get_materialized_partitions(
            dg.AssetKey("aggregated_sales")
        ) == set(shop.totals())
        assert [len(runs(day)) for day in (*missed, bad, flaky)] == [
            2,
            1,
            1,
            1,
            1,
        ]
        assert statuses(bad) == ["failed"]
        told = sorted(
            (post["kind"], post["days"]) for post in inbox.to("webhook")
        )
        assert len(inbox.emails) == 2
        assert told == [("failed", [bad]), ("restated", [missed[0]])]

        # A run that is cancelled before it starts never gets to write its own record.
        queued = days_ago(20)
        origin = runs(bad)[0].remote_job_origin
        job_def = shop.definitions.resolve_job_def("sales_job")
        tags = {"dagster/partition": queued}
        instance.report_run_canceled(
            instance.create_run_for_job(
                job_def, tags=tags, remote_job_origin=origin
            )
        )
        assert wait_for(lambda: statuses(queued)) == ["cancelled"]
    log = (shop.folder / "dev.log").read_text()
    assert "SECRET" not in log
    assert "SensorExecutionError" not in log
