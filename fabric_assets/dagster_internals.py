"""Every private Dagster import, so that a Dagster upgrade has one file to check."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as CheckTarget,
)
from dagster._core.event_api import PartitionKeyFilter
from dagster._core.events import (
    AssetMaterializationPlannedData,
    EngineEventData,
    StepMaterializationData,
)
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from dagster._core.instance.config import dagster_instance_config
from dagster._core.storage.asset_check_execution_record import AssetCheckExecutionRecord
from dagster._core.storage.asset_check_execution_record import (
    AssetCheckExecutionRecordStatus as CheckStatus,
)
from dagster._core.storage.asset_check_execution_record import AssetCheckPartitionInfo as ShownCheck
from dagster.components.utils.translation import TranslationFn, TranslationFnResolver
from dagster_shared.record import replace as replace_fields

__all__ = [
    "CheckStatus",
    "CheckTarget",
    "EngineEventData",
    "ShownCheck",
    "TranslationFn",
    "TranslationFnResolver",
    "active_backfills",
    "check_history",
    "dagster_instance_config",
    "fail_days",
    "kept_connections",
    "latest_checks",
    "newest_event_id",
    "partitions_of_backfill",
    "plan_in_run",
    "replace_fields",
    "report_in_own_run",
    "report_in_run",
]


def report_in_run(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    found: dg.AssetMaterialization | dg.AssetCheckEvaluation,
) -> None:
    """Into a run's log, from outside it. Dagster stores only one runless check for a partition."""
    if isinstance(found, dg.AssetMaterialization):
        kind, data = dg.DagsterEventType.ASSET_MATERIALIZATION, StepMaterializationData(found)
        event = dg.DagsterEvent(kind.value, run.job_name, event_specific_data=data)
    else:
        kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION
        event = dg.DagsterEvent(kind.value, run.job_name, event_specific_data=found)
    instance.report_dagster_event(event, run.run_id)


def report_in_own_run(
    instance: dg.DagsterInstance, name: str, checks: Sequence[dg.AssetCheckEvaluation]
) -> None:
    """The run ends before its checks are stored, so that a tick that dies leaves none under way."""
    run = instance.add_run(dg.DagsterRun(name))
    for kind in (dg.DagsterEventType.RUN_START, dg.DagsterEventType.RUN_SUCCESS):
        instance.report_dagster_event(dg.DagsterEvent(kind.value, name), run.run_id)
    for check in checks:
        report_in_run(instance, run, check)


def plan_in_run(
    instance: dg.DagsterInstance, run: dg.DagsterRun, key: dg.AssetKey, partition: str
) -> None:
    """A partition's page shows the last run that planned it, and a red banner if that failed."""
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
    data = AssetMaterializationPlannedData(key, partition or None)
    event = dg.DagsterEvent(kind.value, run.job_name, event_specific_data=data)
    instance.report_dagster_event(event, run.run_id, "DEBUG")


def fail_days(
    instance: dg.DagsterInstance, name: str, key: dg.AssetKey, days: Sequence[str], cause: str
) -> None:
    """Dagster shows a day as failed only after a failed run that planned it, so this makes one."""
    run = instance.add_run(dg.DagsterRun(name))
    for day in days:
        plan_in_run(instance, run, key, day)
    instance.report_run_failed(run, cause)


def newest_event_id(instance: dg.DagsterInstance) -> int | None:
    return instance.event_log_storage.get_maximum_record_id()


def latest_checks(
    instance: dg.DagsterInstance, keys: Collection[dg.AssetCheckKey]
) -> list[ShownCheck]:
    """The execution that the UI shows for each check and day. Dagster+ does not list them."""
    try:
        return list(instance.event_log_storage.get_asset_check_partition_info(list(keys)))
    except NotImplementedError:
        return []


def check_history(
    instance: dg.DagsterInstance, key: dg.AssetCheckKey, day: str | None, limit: int
) -> Sequence[AssetCheckExecutionRecord]:
    """Newest first."""
    return instance.event_log_storage.get_asset_check_execution_history(
        key, limit, partition_filter=PartitionKeyFilter(key=day)
    )


def active_backfills(instance: dg.DagsterInstance) -> list[str]:
    active = [BulkActionStatus.REQUESTED, BulkActionStatus.CANCELING, BulkActionStatus.FAILING]
    found = instance.get_backfills(BulkActionsFilter(statuses=active))
    return [backfill.backfill_id for backfill in found]


def partitions_of_backfill(
    instance: dg.DagsterInstance, backfill_id: str, asset: dg.AssetKey
) -> set[str]:
    """All that a backfill is to run, over all its runs."""
    backfill = instance.get_backfill(backfill_id)
    if backfill and backfill.asset_backfill_data:
        subsets = backfill.asset_backfill_data.target_subset.partitions_subsets_by_asset_key
        return set(subsets[asset].get_partition_keys()) if asset in subsets else set()
    return set(backfill.partition_names or ()) if backfill else set()


@contextmanager
def kept_connections(instance: dg.DagsterInstance) -> Iterator[None]:
    """Dagster's SQLite storage opens its databases anew, and compiles its SQL, for each event.

    A year's run stores thousands, so in this block the connections stay open.
    """
    import sqlalchemy
    from dagster._core.storage.event_log import SqliteEventLogStorage

    storage = instance.event_log_storage
    if type(storage) is not SqliteEventLogStorage or "_connect" in vars(storage):
        yield
        return
    connect_anew, engines = storage._connect, dict[str, sqlalchemy.Engine]()

    @contextmanager
    def connect(shard: str) -> Iterator[Any]:
        if shard not in engines:
            with connect_anew(shard):  # creates the database
                url = storage.conn_string_for_shard(shard)
                engines[shard] = sqlalchemy.create_engine(url, connect_args={"timeout": 60})
        with storage._db_lock, engines[shard].begin() as connection:
            yield connection
        os.utime(storage.path_for_shard(shard))  # the UI's live log waits for this file to change

    vars(storage)["_connect"] = connect
    try:
        yield
    finally:
        del vars(storage)["_connect"]
        for engine in engines.values():
            engine.dispose()
