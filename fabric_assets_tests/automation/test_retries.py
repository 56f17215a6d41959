import dagster as dg
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run

from fabric_assets import Settings, build_definitions
from fabric_assets.errors import JobFailed
from fabric_assets_tests.support.shop import failure, green

A = "2026-03-01"
B = "2026-03-02"
C = "2026-03-03"


def test_retries_wait_five_and_then_fifteen_minutes_in_one_pool():
    [sales] = build_definitions(Settings()).assets
    policy = sales.op.retry_policy
    assert policy.max_retries == 2
    assert [policy.calculate_delay(n) for n in (1, 2)] == [300, 900]
    assert sales.op.pool == "fabric_spark"


def test_a_passing_fault_is_retried(shop):
    def outage():
        raise JobFailed("Lost an executor.")

    shop.set(sales_retries=2)
    shop.sell(A, 1)
    shop.script.before = [outage, outage]
    assert shop.run(A).success
    assert [row["error"] for row in shop.statuses(A)] == [
        "Lost an executor."
    ] * 2 + [None]


def test_a_retry_redoes_neither_finished_days_nor_bad_data(shop):
    shop.set(sales_retries=2)
    shop.sell(A, 1)
    shop.sell(B, "bad")
    shop.sell(C, 3)
    shop.script.before = [lambda: shop.sell(C, 4)]
    result = shop.run(A, C)
    assert shop.script.runs == [[A, B, C], [C]]
    assert set(green(result)) == {A, C}
    assert f"{B}:" in failure(result)
    assert result.retry_attempts_for_node("sales") == 1


def test_re_executing_a_failed_range_redoes_only_its_failed_days(shop):
    shop.sell(A, 1)
    shop.sell(B, "bad")
    first = shop.run(A, B)
    shop.sell(B, 2)
    job = shop.definitions.resolve_job_def("sales_job")
    run = shop.instance.create_run_for_job(
        job,
        tags=first.dagster_run.tags,
        root_run_id=first.run_id,
        parent_run_id=first.run_id,
    )
    assert execute_run(
        InMemoryJob(job.with_executor_def(dg.in_process_executor)),
        run,
        shop.instance,
    ).success
    assert shop.script.runs == [[A, B], [B]]
    assert shop.totals() == {A: (1, 1), B: (2, 1)}
