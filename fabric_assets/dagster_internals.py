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
from dagster.components.utils.translation import (
    TranslationFn,
    TranslationFnResolver,
)

# Evaluations are immutable, and have no method that changes their target.
from dagster_shared.record import replace as replace_fields

__all__ = [
    "CheckTarget",
    "TranslationFn",
    "TranslationFnResolver",
    "replace_fields",
]

StepContext = dg.AssetExecutionContext | dg.OpExecutionContext
_SQLITE_LOCK_SECONDS = 60  # how long to wait for another process's write


def latest_materialisations(
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    days: Collection[str | None],
) -> dict[str | None, dg.EventLogRecord]:
    """An asset's latest materialisation of each day, and under None its latest of all.

    The public call would page through all history.
    """
    latest: dict[str | None, dg.EventLogRecord] = {}
    if None in days:
        for record in instance.fetch_materializations(key, limit=1).records:
            latest[None] = record

    named_days = set(filter(None, days))
    if not named_days:
        return latest
    kind = dg.DagsterEventType.ASSET_MATERIALIZATION
    id_by_day = instance.get_latest_storage_id_by_partition(
        key,
        kind,
        named_days,
    )
    if id_by_day:
        wanted = dg.AssetRecordsFilter(
            key,
            storage_ids=list(id_by_day.values()),
        )
        for record in instance.fetch_materializations(
            wanted,
            len(id_by_day),
        ).records:
            latest[record.partition_key] = record
    return latest


def report_in_run(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    result: dg.AssetMaterialization | dg.AssetCheckEvaluation,
) -> None:
    """Writes a materialisation or a check's result into a run's log, from outside the run.

    Dagster stores only one runless check for a partition.
    """
    if isinstance(result, dg.AssetMaterialization):
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION
        data = StepMaterializationData(result)
        event = dg.DagsterEvent(
            kind.value,
            run.job_name,
            event_specific_data=data,
        )
    else:
        kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION
        event = dg.DagsterEvent(
            kind.value,
            run.job_name,
            event_specific_data=result,
        )
    instance.report_dagster_event(event, run.run_id)


def plan_in_run(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    key: dg.AssetKey,
    partition: str,
) -> None:
    """Records that a run planned to materialise this partition.

    A partition's page shows the last run that planned it, and a red banner if that failed.
    """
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
    """Makes an asset's days show as failed, by recording a failed run that planned them."""
    run = instance.add_run(dg.DagsterRun(name))
    for day in days:
        plan_in_run(instance, run, key, day)
    instance.report_run_failed(run, cause)


def leave_green(
    instance: dg.DagsterInstance,
    name: str,
    keys: Collection[dg.AssetKey],
    day: str,
) -> None:
    """Keeps a run that changed nothing from turning assets red: a later run plans them."""
    run = instance.add_run(
        dg.DagsterRun(name, status=dg.DagsterRunStatus.SUCCESS),
    )
    for key in keys:
        plan_in_run(instance, run, key, day)


def leave_missing(
    context: dg.AssetExecutionContext,
    name: str,
    days: Sequence[str],
) -> None:
    """Keeps a failing run from turning days red: a later run plans them, and ends well."""
    instance = context.instance
    partitions = context.assets_def.partitions_def
    run = instance.add_run(
        dg.DagsterRun(name, status=dg.DagsterRunStatus.SUCCESS),
    )
    for key in context.selected_asset_keys:
        for day in days:
            plan_in_run(instance, run, key, day)
    kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED
    for spec in context.assets_def.check_specs:
        is_selected = spec.key in context.selected_asset_check_keys
        if not is_selected or spec.partitions_def != partitions:
            continue
        subset = None
        if partitions:
            subset = partitions.subset_with_partition_keys(
                days,
            ).to_serializable_subset()
        data = AssetCheckEvaluationPlanned(
            asset_key=spec.asset_key,
            check_name=spec.name,
            partitions_subset=subset,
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
        self,
        asset_graph: AssetGraph,
        *args: Any,
        **kwargs: Any,
    ) -> dg.JobDefinition:
        keys = self.selection.resolve(asset_graph)
        policy = dg.BackfillPolicy.multi_run(1)
        assets = []
        for asset in asset_graph.assets_defs:
            if asset.keys & keys:
                attributes = {
                    **asset.get_attributes_dict(),
                    "backfill_policy": policy,
                }
                asset = dg.AssetsDefinition.dagster_internal_init(**attributes)
            assets.append(asset)
        return super().resolve(AssetGraph.from_assets(assets), *args, **kwargs)


def active_backfills(instance: dg.DagsterInstance) -> list[str]:
    """The ids of the backfills that have not ended. Backfills have no public API."""
    active = [
        BulkActionStatus.REQUESTED,
        BulkActionStatus.CANCELING,
        BulkActionStatus.FAILING,
    ]
    backfills = instance.get_backfills(BulkActionsFilter(statuses=active))
    return [backfill.backfill_id for backfill in backfills]


def backfill_launch_time(
    instance: dg.DagsterInstance,
    backfill_id: str,
) -> float | None:
    """When a backfill was launched, or the first one that it repeats.

    None if that was deleted.
    """
    backfill = instance.get_backfill(backfill_id)
    if backfill and (first_id := backfill.tags.get("dagster/root_backfill_id")):
        backfill = instance.get_backfill(first_id)
    return backfill.backfill_timestamp if backfill else None


def partitions_of_backfill(
    instance: dg.DagsterInstance,
    backfill_id: str,
    asset: dg.AssetKey,
) -> set[str]:
    """The partitions of an asset that a backfill is to run, over all its runs."""
    backfill = instance.get_backfill(backfill_id)
    if backfill is None:
        return set()
    if not backfill.asset_backfill_data:  # it is a job's
        return set(backfill.partition_names or ())
    subsets = backfill.asset_backfill_data.target_subset.partitions_subsets_by_asset_key
    return (
        set(subsets[asset].get_partition_keys()) if asset in subsets else set()
    )


def tag_run(
    instance: dg.DagsterInstance,
    run_id: str,
    tags: Mapping[str, str],
) -> None:
    """Adds tags to an existing run.

    Runs can be searched only by tags, and the public API sets them only at a launch.
    """
    instance.add_run_tags(run_id, tags)


def run_events(
    instance: dg.DagsterInstance,
    run_id: str,
    *kinds: dg.DagsterEventType,
) -> Sequence[dg.EventLogEntry]:
    """A run's events of these kinds. The public API reads events by asset, not by run."""
    return instance.all_logs(run_id, set(kinds))


def first_event_time(instance: dg.DagsterInstance, run_id: str) -> float | None:
    """When a run's first event was logged. The public API has no events by run."""
    events = instance.get_records_for_run(run_id, limit=1).records
    return events[0].timestamp if events else None


def planned_assets(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
) -> set[dg.AssetKey]:
    """The assets that a run is to materialise.

    Its own `asset_selection` is empty when it runs a whole job.
    """
    if not run.execution_plan_snapshot_id:
        return set()
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    return set(plan.asset_selection)


def planned_steps(instance: dg.DagsterInstance, run: dg.DagsterRun) -> set[str]:
    if not run.execution_plan_snapshot_id:
        return set()
    plan = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id)
    return set(plan.step_keys_to_execute)


def planned_checks(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
) -> set[dg.AssetCheckKey]:
    """The asset checks that a run is to evaluate.

    Unlike its `asset_check_selection`, this is right for a whole job and a re-execution.
    """
    entries = run_events(
        instance,
        run.run_id,
        dg.DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED,
    )
    return {
        entry.get_dagster_event().asset_check_planned_data.asset_check_key
        for entry in entries
    }


def first_tick_since(cron: str, timezone: str, since: datetime) -> datetime:
    """When a schedule was first due after this time, by Dagster's own reading of cron."""
    from dagster._utils.schedules import schedule_execution_time_iterator

    return next(
        schedule_execution_time_iterator(since.timestamp(), cron, timezone),
    )


def last_run_that_planned(
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    day: str | None,
) -> str | None:
    """The run whose outcome the day's page shows."""
    latest = instance.get_latest_planned_materialization_info(key, day)
    return latest.run_id if latest else None


def end_dead_run(instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    """Marks a run whose process is gone as cancelled or failed.

    Dagster's default launcher cannot notice that a run's process was killed.
    """
    if run.status == dg.DagsterRunStatus.CANCELING:
        instance.report_run_canceled(run)
    else:
        instance.report_run_failed(run, "The run's process died.")


def free_slots_of_ended_runs(instance: dg.DagsterInstance) -> None:
    """Frees the concurrency slots that ended or deleted runs still hold.

    The daemon does this too, but the command line may be used without one.
    """
    slots = instance.event_log_storage
    if slots.supports_global_concurrency_limits:
        # Dagster+ cannot list them, and frees them itself.
        with suppress(NotImplementedError):
            for run_id in slots.get_concurrency_run_ids():
                run = instance.get_run_by_id(run_id)
                if run is None or run.is_finished:
                    slots.free_concurrency_slots_for_run(run_id)


def pool_limit(instance: dg.DagsterInstance, pool: str) -> int | None:
    """A pool's concurrency limit, or else the default. Only Dagster's command line shows it."""
    own = {
        entry.name: entry.limit
        for entry in instance.event_log_storage.get_pool_limits()
    }
    return own.get(pool) or instance.global_op_concurrency_default_limit


def log_with_metadata(
    context: StepContext,
    message: str,
    metadata: Mapping[str, Any],
) -> None:
    """Logs a message as an event, since the UI makes links of metadata and not of log text."""
    context.instance.report_engine_event(
        message,
        context.run,
        EngineEventData(metadata),
    )


def step_key(context: StepContext) -> str:
    """The running step's key. Unlike the op's name, it tells a dynamic graph's steps apart."""
    return context.get_step_execution_context().step.key


def upstream_spec(
    context: dg.AssetExecutionContext,
    key: dg.AssetKey,
) -> dg.AssetSpec:
    """The spec of an asset that the step depends on. The public API gives only its key."""
    return context.job_def.asset_layer.get(key).to_asset_spec()


def upstream_partitions(
    context: dg.AssetExecutionContext,
    key: dg.AssetKey,
    day: str,
) -> list[str]:
    """The partitions of an upstream asset that one day depends on.

    The public call maps all of a run's days together, and each day needs its own.
    """
    graph = context.job_def.asset_layer.asset_graph
    [own] = context.assets_def.keys
    parents = graph.get_parent_partition_keys_for_child(day, key, own)
    return list(parents.partitions_subset.get_partition_keys())


def job_with_logger(
    repository: dg.RepositoryDefinition,
    name: str | None,
    logger: logging.Logger,
) -> dg.JobDefinition:
    """The named job, or else the one behind "Materialize", with `logger` as its console.

    A run cannot be given a logger.
    """
    job = (
        repository.get_job(name)
        if name
        else repository.get_implicit_global_asset_job_def()
    )
    return job.with_logger_defs(
        {"console": dg.LoggerDefinition(lambda _: logger)},
    )


def load_repositories(
    module: str | None,
    file: str | None,
) -> list[dg.RepositoryDefinition]:
    """What `dagster dev` would load from a module, a workspace.yaml or a pyproject.toml.

    Dagster's public loaders start a server for each location.
    """
    from dagster._core.definitions.reconstruct import (
        repository_def_from_target_def,
    )
    from dagster._core.types.loadable_target_origin import LoadableTargetOrigin
    from dagster._core.workspace.load import location_origins_from_yaml_paths
    from dagster._core.workspace.load_target import get_origins_from_toml
    from dagster._grpc.utils import get_loadable_targets

    origins = [
        LoadableTargetOrigin(
            module_name=module,
            working_directory=str(Path.cwd()),
        ),
    ]
    if file:
        is_toml = file.endswith(".toml")
        locations = (
            get_origins_from_toml(file)
            if is_toml
            else location_origins_from_yaml_paths([file])
        )
        origins = [location.loadable_target_origin for location in locations]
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
    repositories = (
        repository_def_from_target_def(target.target_definition)
        for target in targets
    )
    return list(filter(None, repositories))


def is_preview(tick: dg.SensorEvaluationContext) -> bool:
    """Whether a sensor's tick is a preview in the UI, which must send nothing.

    The daemon says when the sensor was started or last ticked; a preview says neither.
    Nor does `build_sensor_context`, but that comes from no code location and so has no
    log key.
    """
    is_from_daemon = (
        tick.last_sensor_start_time or tick.last_tick_completion_time
    )
    return bool(tick.log_key) and not is_from_daemon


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
                engines[shard] = create_engine(
                    url,
                    connect_args={"timeout": _SQLITE_LOCK_SECONDS},
                )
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
