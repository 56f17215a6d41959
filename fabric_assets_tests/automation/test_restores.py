"""A restore stays until someone asks for that very day."""

import time

import dagster as dg
import pytest
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from fabric_assets.steps import due

A = "2026-03-01"
B = "2026-03-02"
RESTORED = (1, 1)
LOADED = (100, 1)


@pytest.fixture
def shop(fake_shop):
    """Day A has been published twice, and B once."""
    fake_shop.sell(A, 1)
    fake_shop.sell(B, 2)
    fake_shop.run(A, B)
    fake_shop.sell(A, 100)
    fake_shop.run(A)
    return fake_shop


def re_execute(shop, earlier):
    job = shop.definitions.resolve_job_def("sales_job").with_executor_def(
        dg.in_process_executor
    )
    run = shop.instance.create_run_for_job(
        job,
        run_config=earlier.run_config,
        tags={
            name: value
            for name, value in earlier.tags.items()
            if "partition" in name
        },
        root_run_id=earlier.run_id,
        parent_run_id=earlier.run_id,
    )
    assert execute_run(InMemoryJob(job), run, shop.instance).success


def launch_backfill(shop, name, tags=()):
    """Returns the tags of its runs."""
    backfill = PartitionBackfill(
        backfill_id=name,
        status=BulkActionStatus.REQUESTED,
        from_failure=False,
        tags=dict(tags),
        backfill_timestamp=time.time(),
    )
    shop.instance.add_backfill(backfill)
    return {"dagster/backfill": name}


@pytest.mark.parametrize("amount", [3, "bad"], ids=["succeeded", "failed"])
def test_re_executing_an_earlier_run_keeps_the_restore_and_runs_the_other_days(
    shop, amount
):
    shop.sell(B, amount)
    earlier = shop.run(A, B).dagster_run
    shop.run(A, restore_attempt=1)
    shop.sell(B, 4)
    re_execute(shop, earlier)
    assert shop.totals() == {A: RESTORED, B: (4, 1)}
    assert shop.totals("raw_sales") == shop.totals()


def test_a_restore_that_the_plan_did_not_see_is_kept_at_the_commit(
    shop, monkeypatch
):
    earlier = shop.run(A).dagster_run
    shop.run(A, restore_attempt=1)
    monkeypatch.setattr(due, "later_restores", lambda *_: {})
    re_execute(shop, earlier)
    assert shop.totals()[A] == RESTORED
    assert "launch a new run" in shop.statuses(A)[-1]["note"]


def test_re_executing_an_earlier_restore_keeps_the_later_one(shop):
    earlier = shop.run(A, restore_attempt=2).dagster_run
    shop.run(A, restore_attempt=1)
    re_execute(shop, earlier)
    assert shop.totals()[A] == RESTORED


def test_a_backfill_from_before_the_restore_keeps_it_even_when_resumed(shop):
    first = launch_backfill(shop, "first")
    shop.run(A, restore_attempt=1)
    resumed = launch_backfill(
        shop, "resumed", {"dagster/root_backfill_id": "first"}
    )
    for tags in (first, resumed):
        result = shop.run(A, B, tags=tags)
        assert result.success
        assert shop.totals()[A] == RESTORED
    re_execute(shop, result.dagster_run)
    assert shop.totals()[A] == RESTORED


def test_another_days_run_and_a_rebuild_keep_the_restore(shop):
    shop.run(A, restore_attempt=1)
    shop.sell(B, 5)
    assert shop.run(B).success
    assert shop.run(A, B, only="aggregated_sales").success
    assert shop.totals() == {A: RESTORED, B: (5, 1)}


@pytest.mark.parametrize("is_backfill", [False, True])
def test_a_new_run_for_the_day_replaces_the_restore(shop, is_backfill):
    shop.run(A, restore_attempt=1)
    shop.run(A, tags=launch_backfill(shop, "new") if is_backfill else {})
    assert shop.totals()[A] == LOADED
