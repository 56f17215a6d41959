"""Each use of Dagster that is not in its public API, so that an upgrade has one file to check.

test_dagster_internals.py calls each, and fails for any such call that is made
elsewhere.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationPlanned,
)

# A check's evaluation shows on a day's page only if it names the day's materialisation.
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as CheckTarget,
)
from dagster._core.definitions.assets.graph.asset_graph import AssetGraph
from dagster._core.definitions.unresolved_asset_job_definition import (
    UnresolvedAssetJobDefinition,
)
from dagster._core.events import (
    AssetMaterializationPlannedData,
    EngineEventData,
    StepMaterializationData,
)
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus

# The `translation` attribute, as Dagster's own components have it.
from dagster.components.utils.translation import TranslationFn, TranslationFnResolver

# Evaluations are immutable, and have no method that changes their target.
from dagster_shared.record import replace as replace_fields

__all__ = ["CheckTarget", "TranslationFn", "TranslationFnResolver", "replace_fields"]

StepContext = dg.AssetExecutionContext | dg.OpExecutionContext


def latest_materialisations(
    instance: dg.DagsterInstance, key: dg.AssetKey, days: Collection[str | None]
) -> dict[str | None, dg.EventLogRecord]:
    """By day. Under None is the asset's latest of all.

    The public call would page all history.
    """
    found: dict[str | None, dg.EventLogRecord] = {}
    if None in days and (newest := instance.fetch_materializations(key, 1).records):
        found[None] = newest[0]
    if named := set(filter(None, days)):
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION
        ids = list(
            instance.get_latest_storage_id_by_partition(key, kind, named).values()
        )
        wanted = dg.AssetRecordsFilter(key, storage_ids=ids)
        records = (
            instance.fetch_materializations(wanted, len(ids)).records if ids else []
        )
        found |= {record.partition_key: record for record in records}
    return found


def report_in_run(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    found: dg.AssetMaterialization | dg.AssetCheckEvaluation,
) -> None:
    """Into a run's log, from outside it.

    Dagster stores only one runless check for a partition.
    """
    if isinstance(found, dg.AssetMaterialization):
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION
        data = StepMaterializationData(found)
        event = dg.DagsterEvent(kind.value, run.job_name, event_specific_data=data)
    else:
        kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION
        event = dg.DagsterEvent(kind.value, run.job_name, event_specific_data=found)
    instance.report_dagster_event(event, run.run_id)


def plan_in_run(
    instance: dg.DagsterInstance, run: dg.DagsterRun, key: dg.AssetKey, partition: str
) -> None:
    """A partition's page shows the last run that planned it, and a red banner if that failed."""
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED
    data = AssetMaterializationPlannedData(key, partition or None)
    event = dg.DagsterEvent(kind.value, run.job_name, event_specific_data=data)
    instance.report_dagster_event(event, run.run_id, "DEBUG")


def fail_days(
    instance: dg.DagsterInstance,
    name: str,
    key: dg.AssetKey,
    days: Sequence[str],
    cause: str,
) -> None:
    """Dagster shows a day as failed only after a failed run that planned it, so this makes one."""
    run = instance.add_run(dg.DagsterRun(name))
    for day in days:
        plan_in_run(instance, run, key, day)
    instance.report_run_failed(run, cause)


def leave_green(
    instance: dg.DagsterInstance, name: str, keys: Collection[dg.AssetKey], day: str
) -> None:
    """Keeps a run that changed nothing from turning assets red: a later run plans them."""
    run = instance.add_run(dg.DagsterRun(name, status=dg.DagsterRunStatus.SUCCESS))
    for key in keys:
        plan_in_run(instance, run, key, day)


def leave_missing(
    context: dg.AssetExecutionContext, name: str, days: Sequence[str]
) -> None:
    """Keeps a failing run from turning days red: a later run plans them, and ends well."""
    instance = context.instance
    partitions = context.assets_def.partitions_def
    run = instance.add_run(dg.DagsterRun(name, status=dg.DagsterRunStatus.SUCCESS))
    for key in context.selected_asset_keys:
        for day in days:
            plan_in_run(instance, run, key, day)
    kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED
    for spec in context.assets_def.check_specs:
        if (
            spec.key in context.selected_asset_check_keys
            and spec.partitions_def == partitions
        ):
            subset = (
                partitions.subset_with_partition_keys(days).to_serializable_subset()
                if partitions
                else None
            )
            data = AssetCheckEvaluationPlanned(
                asset_key=spec.asset_key, check_name=spec.name, partitions_subset=subset
            )
            event = dg.DagsterEvent(kind.value, name, event_specific_data=data)
            instance.report_dagster_event(event, run.run_id, "DEBUG")


class DayByDayJob(UnresolvedAssetJobDefinition):
    """An asset job whose own backfills make a run for each day.

    Its assets keep their policy.

    A job's backfill gives each day its run's status, and crashes on re-executing a
    range from failure. `define_asset_job` takes no backfill policy.
    """

    def resolve(
        self, asset_graph: AssetGraph, *args: Any, **kwargs: Any
    ) -> dg.JobDefinition:
        keys = self.selection.resolve(asset_graph)
        policy = dg.BackfillPolicy.multi_run(1)
        assets = [
            (
                dg.AssetsDefinition.dagster_internal_init(
                    **{**asset.get_attributes_dict(), "backfill_policy": policy}
                )
                if asset.keys & keys
                else asset
            )
            for asset in asset_graph.assets_defs
        ]
        return super().resolve(AssetGraph.from_assets(assets), *args, **kwargs)


def active_backfills(instance: dg.DagsterInstance) -> list[str]:
    """Backfills have no public API."""
    active = [
        BulkActionStatus.REQUESTED,
        BulkActionStatus.CANCELING,
        BulkActionStatus.FAILING,
    ]
    found = instance.get_backfills(BulkActionsFilter(statuses=active))
    return [backfill.backfill_id for backfill in found]


def backfill_launch_time(
    instance: dg.DagsterInstance, backfill_id: str
) -> float | None:
    """When a backfill was launched, or the first one that it repeats.

    None if that was deleted.
    """
    backfill = instance.get_backfill(backfill_id)
    if backfill and (first_id := backfill.tags.get("dagster/root_backfill_id")):
        backfill = instance.get_backfill(first_id)
    return backfill.backfill_timestamp if backfill else None


def partitions_of_backfill(
    instance: dg.DagsterInstance, backfill_id: str, asset: dg.AssetKey
) -> set[str]:
    """All that a backfill is to run, over all its runs."""
    backfill = instance.get_backfill(backfill_id)
    if backfill and backfill.asset_backfill_data:
        subsets = (
            backfill.asset_backfill_data.target_subset.partitions_subsets_by_asset_key
        )
        return set(subsets[asset].get_partition_keys()) if asset in subsets else set()
    return set(backfill.partition_names or ()) if backfill else set()


def tag_run(instance: dg.DagsterInstance, run_id: str, tags: Mapping[str, str]) -> None:
    """Tags are the one thing by which runs can be searched, and only a launch can set them."""
    instance.add_run_tags(run_id, tags)


def run_events(
    instance: dg.DagsterInstance, run_id: str, *kinds: dg.DagsterEventType
) -> Sequence[dg.EventLogEntry]:
    """The public API reads events by asset, not by run."""
    return instance.all_logs(run_id, set(kinds))


def first_event_time(instance: dg.DagsterInstance, run_id: str) -> float | None:
    """When a run's first event was logged. The public API has no events by run."""
    events = instance.get_records_for_run(run_id, limit=1).records
    return events[0].timestamp if events else None


def planned_assets(
    instance: dg.DagsterInstance, run: dg.DagsterRun
) -> set[dg.AssetKey]:
    """A run's own `asset_selection` is empty when it runs a whole job."""
    if not run.execution_plan_snapshot_id:
        return set()
    return set(
        instance.get_execution_plan_snapshot(
            run.execution_plan_snapshot_id
        ).asset_selection
    )


def planned_steps(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[str]:
    if not run.execution_plan_snapshot_id:
        return set()
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    return set(plan.step_keys_to_execute)


def planned_checks(
    instance: dg.DagsterInstance, run: dg.DagsterRun
) -> set[dg.AssetCheckKey]:
    """Unlike a run's `asset_check_selection`, this is right for a whole job and a re-execution."""
    entries = run_events(
        instance, run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED
    )
    return {
        entry.get_dagster_event().asset_check_planned_data.asset_check_key
        for entry in entries
    }


def first_tick_since(cron: str, timezone: str, since: datetime) -> datetime:
    """When a schedule was first due after this time, by Dagster's own reading of cron."""
    from dagster._utils.schedules import schedule_execution_time_iterator

    return next(schedule_execution_time_iterator(since.timestamp(), cron, timezone))


def last_run_that_planned(
    instance: dg.DagsterInstance, key: dg.AssetKey, day: str | None
) -> str | None:
    """The run whose outcome the day's page shows."""
    latest = instance.get_latest_planned_materialization_info(key, day)
    return latest.run_id if latest else None


def end_dead_run(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """Dagster's default launcher cannot notice that a run's process was killed."""
    if run.status == dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(run)
    else:
        instance.report_run_failed(run, "The run's process died.")


def free_slots_of_ended_runs(instance: dg.DagsterInstance) -> None:
    """The daemon does this too, but the command line may be used without one."""
    slots = instance.event_log_storage
    if slots.supports_global_concurrency_limits:
        # Dagster+ cannot list them, and frees them itself.
        with suppress(NotImplementedError):
            for run_id in slots.get_concurrency_run_ids():
                if (run := instance.get_run_by_id(run_id)) is None or run.is_finished:
                    slots.free_concurrency_slots_for_run(run_id)


def pool_limit(instance: dg.DagsterInstance, pool: str) -> int | None:
    """Only Dagster's own command line shows it."""
    own = {
        found.name: found.limit
        for found in instance.event_log_storage.get_pool_limits()
    }
    return own.get(pool) or instance.global_op_concurrency_default_limit


def log_with_metadata(
    context: StepContext, message: str, metadata: Mapping[str, Any]
) -> None:
    """The UI makes links of an event's metadata, and not of log text."""
    context.instance.report_engine_event(
        message, context.run, EngineEventData(metadata)
    )


def step_key(context: StepContext) -> str:
    """Unlike the op's name, it tells the steps of a dynamic graph apart."""
    return context.get_step_execution_context().step.key


def upstream_spec(context: dg.AssetExecutionContext, key: dg.AssetKey) -> dg.AssetSpec:
    """A step is told the keys of its dependencies, but not how they are defined."""
    return context.job_def.asset_layer.get(key).to_asset_spec()


def upstream_partitions(
    context: dg.AssetExecutionContext, key: dg.AssetKey, day: str
) -> list[str]:
    """The public call maps all of a run's days together, and each day needs its own."""
    graph = context.job_def.asset_layer.asset_graph
    [own] = context.assets_def.keys
    found = graph.get_parent_partition_keys_for_child(day, key, own)
    return list(found.partitions_subset.get_partition_keys())


def job_with_logger(
    repository: dg.RepositoryDefinition, name: str | None, logger: logging.Logger
) -> dg.JobDefinition:
    """The named job, or else the one behind "Materialize".

    A run cannot be given a logger.
    """
    job = (
        repository.get_job(name)
        if name
        else repository.get_implicit_global_asset_job_def()
    )
    return job.with_logger_defs({"console": dg.LoggerDefinition(lambda _: logger)})


def load_repositories(
    module: str | None, file: str | None
) -> list[dg.RepositoryDefinition]:
    """What `dagster dev` would load from a module, a workspace.yaml or a pyproject.toml.

    Dagster's public loaders start a server for each location.
    """
    from dagster._core.definitions.reconstruct import repository_def_from_target_def
    from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
    from dagster._core.workspace.load import location_origins_from_yaml_paths
    from dagster._core.workspace.load_target import get_origins_from_toml
    from dagster._grpc.utils import get_loadable_targets

    origins = [
        LoadableTargetOrigin(module_name=module, working_directory=str(Path.cwd()))
    ]
    if file:
        is_toml = file.endswith(".toml")
        locations = (
            get_origins_from_toml(file)
            if is_toml
            else location_origins_from_yaml_paths([file])
        )
        origins = [found.loadable_target_origin for found in locations]
    targets = [
        target
        for origin in origins
        for target in get_loadable_targets(
            python_file=origin.python_file,
            module_name=origin.module_name,
            package_name=origin.package_name,
            autoload_defs_module_name=origin.autoload_defs_module_name,
            working_directory=origin.working_directory or str(Path.cwd()),
            attribute=origin.attribute,
            resolve_lazy_defs=True,
        )
    ]
    return list(
        filter(
            None, (repository_def_from_target_def(t.target_definition) for t in targets)
        )
    )


def is_preview(tick: dg.SensorEvaluationContext) -> bool:
    """The daemon says when the sensor was started or last ticked; a preview says neither.

    Nor does `build_sensor_context`, but that comes from no code location and so has no
    log key.
    """
    return bool(tick.log_key) and not (
        tick.last_sensor_start_time or tick.last_tick_completion_time
    )


@contextmanager
def lasting_connections(instance: dg.DagsterInstance) -> Iterator[None]:
    """Keeps the event log's SQLite files open, which makes a year's run twice as fast.

    Left alone, Dagster opens, syncs and closes them for each of its thousands of
    events, and compiles each statement anew.
    """
    storage: Any = instance.event_log_storage
    if not hasattr(storage, "path_for_shard") or "_connect" in vars(storage):
        yield
        return
    from sqlalchemy import create_engine

    engines: dict[str, Any] = {}
    own_connect = storage._connect

    @contextmanager
    def connect(shard: str) -> Iterator[Any]:
        if shard not in engines:
            with own_connect(shard):  # creates the file's tables
                url = storage.conn_string_for_shard(shard)
                engines[shard] = create_engine(url, connect_args={"timeout": 60})
        with storage._db_lock, engines[shard].begin() as connection:
            yield connection

    storage._connect = connect
    storage.has_table = cache(storage.has_table)
    try:
        yield
    finally:
        del storage._connect, storage.has_table
        for engine in engines.values():
            engine.dispose()
