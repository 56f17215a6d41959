"""What Dagster's runs say about a feed's days, however they were launched."""

from datetime import UTC, date, datetime, timedelta

import dagster as dg
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus

from fabric_assets.sales.columns import AGGREGATED, RAW
from fabric_assets.sales.inputs import days_between
from fabric_assets.settings import Settings

RANGE_START, RANGE_END = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
_UNFINISHED = [
    dg.DagsterRunStatus[name]
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]


def days_of(instance: dg.DagsterInstance, run: dg.DagsterRun, settings: Settings) -> list[str]:
    """The days that a run is to publish, in our job or in a user's; none for any other run."""
    first = run.tags.get(RANGE_START) or run.tags.get("dagster/partition")
    if not first or not run.execution_plan_snapshot_id:
        return []
    planned = instance.get_execution_plan_snapshot(run.execution_plan_snapshot_id).asset_selection
    if planned.isdisjoint(dg.AssetKey(settings.named(table)) for table in (RAW, AGGREGATED)):
        return []
    last = run.tags.get(RANGE_END, first)
    return days_between(date.fromisoformat(first), date.fromisoformat(last))


def range_tags(days: list[str]) -> dict[str, str]:
    if len(days) == 1:
        return {"dagster/partition": days[0]}
    return {RANGE_START: days[0], RANGE_END: days[-1]}


def will_retry(run: dg.DagsterRun) -> bool:
    return run.tags.get("dagster/will_retry") == "true"


def active_backfills(instance: dg.DagsterInstance) -> list[str]:
    active = [BulkActionStatus.REQUESTED, BulkActionStatus.CANCELING, BulkActionStatus.FAILING]
    return [
        found.backfill_id for found in instance.get_backfills(BulkActionsFilter(statuses=active))
    ]


def busy_days(instance: dg.DagsterInstance, settings: Settings) -> set[str]:
    """Days that are queued or running, or whose crashed run is about to be retried."""
    runs = list(instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED)))
    crashed = dg.RunsFilter(
        tags={"dagster/will_retry": "true"}, updated_after=datetime.now(UTC) - timedelta(hours=1)
    )
    runs += [
        run for run in instance.get_runs(crashed) if "dagster/auto_retry_run_id" not in run.tags
    ]
    return {day for run in runs for day in days_of(instance, run, settings)}


def attempts_made(instance: dg.DagsterInstance, run: dg.DagsterRun) -> int:
    """Over the run's own retries and those of the runs that it retries."""
    restarts = instance.all_logs(run.run_id, dg.DagsterEventType.STEP_RESTARTED)
    parent = instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
    return 1 + len(restarts) + (attempts_made(instance, parent) if parent else 0)


def causes(instance: dg.DagsterInstance, run: dg.DagsterRun, settings: Settings) -> dict[str, str]:
    """Why each day of a failed run failed. Empty if only some other asset's step did."""
    kinds = dg.DagsterEventType
    entries = instance.all_logs(
        run.run_id, {kinds.STEP_FAILURE, kinds.STEP_SUCCESS, kinds.RUN_FAILURE}
    )
    for entry in entries:
        event = entry.get_dagster_event()
        if event.is_step_event and event.step_key != settings.named("sales"):
            continue
        if event.is_step_success:
            return {}
        failure = getattr(event.event_specific_data, "user_failure_data", None)
        if failure and "failed_days" in failure.metadata:
            return dict(failure.metadata["failed_days"].value)
        error = getattr(event.event_specific_data, "error", None)
        while error and error.cause:
            error = error.cause
        cause = (error.message if error else event.message) or "The run failed."
        line = (
            cause.strip()
            .partition("\n")[0]
            .removeprefix("dagster._core.definitions.events.Failure: ")
        )
        return dict.fromkeys(days_of(instance, run, settings), line[:600])
    return {}
