"""Keeps runs and job_status true when a run could not do so itself."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from fabric_assets.automation.runs import causes, days_of, has_ended
from fabric_assets.dagster_internals import (
    end_dead_run,
    free_slots_of_ended_runs,
    last_run_that_planned,
    run_events,
)
from fabric_assets.engines.owner import HOST_TAG, started_by, this_host
from fabric_assets.engines.runner import SparkResource
from fabric_assets.publish.attempts import Attempt, DayRecord
from fabric_assets.publish.outcomes import Failed
from fabric_assets.publish.records import Records
from fabric_assets.publish.store import Store
from fabric_assets.steps.dataset import Dataset, find_runs
from fabric_assets.steps.events import cause_events, show_status


def fail_dead_runs(instance: dg.DagsterInstance) -> None:
    """Fails each run of this machine whose process is gone, and frees its pool's slot."""
    running_here = dg.RunsFilter(
        statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING],
        tags={HOST_TAG: this_host()},
    )
    for run in find_runs(instance, running_here):
        starts = run_events(instance, run.run_id, dg.DagsterEventType.RUN_START)
        if not starts:
            continue
        pid = starts[-1].get_dagster_event().pid
        is_gone = pid and not started_by(pid, starts[-1].timestamp)
        if is_gone and not has_ended(instance, run.run_id):
            end_dead_run(instance, run)
    free_slots_of_ended_runs(instance)


def sweep(
    store: Records,
    spark: SparkResource,
    instance: dg.DagsterInstance,
    grace: timedelta,
) -> str:
    """Closes dead attempts, and cancels the jobs that nobody has followed for `grace`.

    Returns a summary for the sensor's tick.
    """
    # A process that this one cannot see is dead once its time is up, and must free its
    # pool's slot.
    for attempt in store.running_attempts():
        run = instance.get_run_by_id(attempt.run_id)
        owner = attempt.owner
        if not (run and owner) or run.is_finished:
            continue
        is_overdue = owner.gone_by < datetime.now(UTC)
        if is_overdue and not owner.is_alive(instance):
            end_dead_run(instance, run)
    closed = store.close_dead_attempts(instance)
    cancelled = spark.cancel_abandoned(instance, grace)
    return (
        f"Closed {closed} dead attempt(s); cancelled"
        f" {', '.join(cancelled) or 'no job'}."
    )


def record_ending(
    dataset: Dataset,
    store: Store,
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
) -> None:
    """Brings `job_status` and the assets' pages up to date after a run has ended."""
    days = days_of(instance, run, dataset)
    store.close_dead_attempts(instance)
    if not any(
        attempt.run_id == run.run_id
        for attempt in store.attempts.covering(days)
    ):
        _record_unstarted(dataset, store, instance, run)
    show_status(instance, run, dataset, store.refresh_status(days))
    if run.status == dg.DagsterRunStatus.FAILURE:
        _show_causes(dataset, instance, run)


def _show_causes(
    dataset: Dataset,
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
) -> None:
    """Shows on the assets why a run died, if its step could not say so itself.

    A day that has been run again since is left alone.
    """
    observations = run_events(
        instance,
        run.run_id,
        dg.DagsterEventType.ASSET_OBSERVATION,
    )
    if any(entry.step_key == dataset.name for entry in observations):
        return
    for day, cause in causes(instance, run, dataset).items():
        for key in dataset.assets.values():
            if last_run_that_planned(instance, key, day or None) == run.run_id:
                for event in cause_events(
                    [key],
                    {day: Failed("transient", cause)},
                ):
                    instance.report_runless_asset_event(event)


def _record_unstarted(
    dataset: Dataset,
    store: Store,
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
) -> None:
    """Files an attempt for a run that made none.

    A run can be cancelled in the queue, or fail before it reaches the lakehouse.
    """
    if run.status == dg.DagsterRunStatus.CANCELED:
        error = "The run was terminated before it began."
        inputs = store.inputs(days_of(instance, run, dataset))
        records = {
            day: DayRecord(
                status="cancelled",
                error=error,
                input_version=day_input.version,
            )
            for day, day_input in inputs.items()
        }
    else:
        records = {
            day: DayRecord(status="failed", error=cause, kind="transient")
            for day, cause in causes(instance, run, dataset).items()
        }
    stored = instance.get_run_record_by_id(run.run_id)
    if records and stored:
        created = stored.create_timestamp.astimezone(UTC)
        attempt = Attempt(
            id=f"{created:%Y%m%dT%H%M%S%f}-{run.run_id[:6]}",
            run_id=run.run_id,
            root_run_id=run.root_run_id or run.run_id,
            tables=list(dataset.assets),
            days=records,
            day_count=len(records),
            start_time=created,
            end_time=(
                datetime.fromtimestamp(stored.end_time, UTC)
                if stored.end_time
                else created
            ),
        )
        store.attempts.file(attempt, "closed")
