"""What we use of Dagster beyond its public API. After an upgrade, a failure here names the call."""

import ast
import logging
import re
from datetime import UTC, datetime

import dagster as dg
import pytest
from dagster._annotations import is_public

from fabric_assets import dagster_internals as internals
from fabric_assets_tests.support.shop import ROOT

A = "2026-03-01"
B = "2026-03-02"
DAYS = dg.DailyPartitionsDefinition(A)
SOURCES = [
    path
    for path in ROOT.glob("fabric_assets/**/*.py")
    if path.stem != "dagster_internals"
]


def test_no_other_file_imports_a_private_module_or_calls_a_private_method_of_the_instance():
    private = set()
    for path in SOURCES:
        text = path.read_text()
        private.update(
            re.findall(r"(?m)^\s*from (dagster\._\S+|dagster_shared\S*)", text)
        )
        for node in ast.walk(ast.parse(text)):
            is_use = isinstance(node, ast.Attribute) and ast.unparse(
                node.value
            ).endswith("instance")
            if is_use and not is_public(getattr(dg.DagsterInstance, node.attr)):
                private.add(f"{path.name}: {node.attr}")
    assert private == set()


@pytest.fixture
def instance():
    with dg.instance_for_test(
        {"concurrency": {"pools": {"default_limit": 3}}}
    ) as found:
        yield found


@dg.asset(partitions_def=DAYS, metadata={"mark": 1})
def first():
    pass


def test_a_step_learns_how_its_dependencies_are_defined(instance):
    seen = {}
    window = dg.TimeWindowPartitionMapping(start_offset=-1)

    @dg.asset(
        partitions_def=DAYS, deps=[dg.AssetDep(first, partition_mapping=window)]
    )
    def second(context):
        seen["spec"] = internals.upstream_spec(context, first.key)
        seen["days"] = internals.upstream_partitions(context, first.key, B)
        seen["step"] = internals.step_key(context)
        internals.log_with_metadata(
            context, "Links.", {"page": dg.MetadataValue.url("http://x")}
        )

    run = dg.materialize(
        [first, second], selection=[second], partition_key=B, instance=instance
    )
    assert seen["spec"].metadata["mark"] == 1
    assert sorted(seen["days"]) == [A, B]
    assert seen["step"] == "second"
    events = internals.run_events(
        instance, run.run_id, dg.DagsterEventType.ENGINE_EVENT
    )
    assert "Links." in [event.get_dagster_event().message for event in events]


def test_a_runs_records_can_be_read_and_added_to(instance):
    run = dg.materialize(
        [first], partition_key=A, instance=instance
    ).dagster_run
    assert internals.planned_assets(instance, run) == {first.key}
    assert internals.last_run_that_planned(instance, first.key, A) == run.run_id
    internals.tag_run(instance, run.run_id, {"mark": "1"})
    assert instance.get_run_by_id(run.run_id).tags["mark"] == "1"
    internals.report_in_run(
        instance, run, dg.AssetMaterialization(first.key, partition=B)
    )
    latest = internals.latest_materialisations(instance, first.key, [A, B])
    assert [latest[day].run_id for day in (A, B)] == [run.run_id] * 2
    internals.fail_days(instance, "withdrawn", first.key, [A], "Not real.")
    assert (
        instance.get_status_by_partition(first.key, [A], DAYS)[A].name
        == "FAILED"
    )


def test_a_dead_run_is_ended_and_its_slot_freed(instance):
    run = instance.add_run(dg.DagsterRun("dead"))
    instance.event_log_storage.set_concurrency_slots("pool", 1)
    instance.event_log_storage.claim_concurrency_slot(
        "pool", run.run_id, "step"
    )
    internals.end_dead_run(instance, run)
    internals.free_slots_of_ended_runs(instance)
    assert instance.event_log_storage.get_concurrency_run_ids() == set()
    assert internals.pool_limit(instance, "pool") == 1
    assert internals.pool_limit(instance, "another") == 3


def test_backfills_can_be_listed(instance):
    from dagster._core.execution.backfill import (
        BulkActionStatus,
        PartitionBackfill,
    )

    instance.add_backfill(
        PartitionBackfill(
            "one",
            BulkActionStatus.REQUESTED,
            False,
            {},
            0.0,
            partition_names=[A],
            serialized_asset_backfill_data=None,
        )
    )
    assert internals.active_backfills(instance) == ["one"]
    assert internals.partitions_of_backfill(instance, "one", first.key) == {A}


def test_a_modules_definitions_load_and_run_with_our_logger():
    [repository] = internals.load_repositories(
        "fabric_assets.definitions", None
    )
    job = internals.job_with_logger(repository, None, logging.Logger("quiet"))
    assert list(job.loggers) == ["console"]


def test_a_tick_that_the_daemon_did_not_start_is_a_preview():
    def tick(**times):
        return dg.SensorEvaluationContext(
            None, log_key=["location", "sensor"], **times
        )

    assert internals.is_preview(tick())
    assert not internals.is_preview(tick(last_sensor_start_time=1.0))


@pytest.mark.filterwarnings("ignore::dagster.BetaWarning")
def test_a_job_backfills_day_by_day_while_its_assets_take_ranges():
    @dg.asset(
        partitions_def=DAYS, backfill_policy=dg.BackfillPolicy.multi_run(9)
    )
    def ranged():
        pass

    job = internals.DayByDayJob(
        "job", dg.AssetSelection.assets(ranged)
    ).with_metadata({"a": 1})
    definitions = dg.Definitions(
        [ranged], jobs=[job], executor=dg.in_process_executor
    )
    dg.Definitions.validate_loadable(definitions)
    assert (
        definitions.resolve_job_def(
            "job"
        ).backfill_policy.max_partitions_per_run
        == 1
    )
    assert (
        definitions.resolve_asset_graph().get(ranged.key).backfill_policy
        == ranged.backfill_policy
    )


def test_a_failing_run_can_leave_its_day_missing(instance):
    @dg.asset(partitions_def=DAYS)
    def refused(context):
        internals.leave_missing(context, "nothing", [A])
        raise dg.Failure

    dg.materialize(
        [refused], partition_key=A, instance=instance, raise_on_error=False
    )
    assert instance.get_status_by_partition(refused.key, [A], DAYS)[A] is None


def test_lasting_connections_store_events_for_others_to_read_and_leave_no_trace(
    tmp_path,
):
    key = dg.AssetKey("a")
    with dg.DagsterInstance.from_config(str(tmp_path)) as ours:
        with (
            internals.lasting_connections(ours),
            internals.lasting_connections(ours),
        ):
            assert "_connect" in vars(ours.event_log_storage)
            ours.report_runless_asset_event(dg.AssetMaterialization(key))
            with dg.DagsterInstance.from_config(str(tmp_path)) as theirs:
                assert theirs.get_latest_materialization_event(key)
        assert "_connect" not in vars(ours.event_log_storage)


def test_a_run_tells_its_planned_steps_and_checks(instance):
    @dg.asset_check(asset=first)
    def fine():
        return dg.AssetCheckResult(passed=True)

    run = dg.materialize(
        [first, fine], partition_key=A, instance=instance
    ).dagster_run
    assert internals.planned_steps(instance, run) == {"first", "first_fine"}
    assert internals.planned_checks(instance, run) == {fine.check_key}


def test_a_day_that_a_failed_run_planned_can_be_left_green(instance):
    @dg.asset(name="first", partitions_def=DAYS)
    def failing():
        raise dg.Failure

    dg.materialize([first], partition_key=A, instance=instance)
    dg.materialize(
        [failing], partition_key=A, instance=instance, raise_on_error=False
    )
    internals.leave_green(instance, "nothing", [first.key], A)
    assert (
        instance.get_status_by_partition(first.key, [A], DAYS)[A].name
        == "MATERIALIZED"
    )


def test_a_schedules_first_tick_is_in_its_own_zone():
    since = datetime(2026, 3, 1, 12, tzinfo=UTC)
    tick = internals.first_tick_since("0 2 * * *", "Asia/Tokyo", since)
    assert tick == datetime(2026, 3, 1, 17, tzinfo=UTC)
