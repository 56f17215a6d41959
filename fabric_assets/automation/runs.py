"""What Dagster's runs say about a dataset's days, however they were launched."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from fabric_assets.dagster_internals import planned_assets, planned_steps, run_events
from fabric_assets.steps.dataset import AnyDataset, find_runs

_MOST_CAUSES = 5  # of the steps that failed in one run
_UNFINISHED = [
    dg.DagsterRunStatus[name]
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]


def days_of(instance: dg.DagsterInstance, run: dg.DagsterRun, dataset: AnyDataset) -> list[str]:
    """The days that a run is to publish, in our job or in a user's; none for any other run."""
    days = dataset.days_of_run(run.tags)
    is_ours = days and not planned_assets(instance, run).isdisjoint(dataset.assets.values())
    return days if is_ours else []


def has_ended(instance: dg.DagsterInstance, run_id: str) -> bool:
    """Also true of a run that was deleted."""
    run = instance.get_run_by_id(run_id)
    return run is None or run.is_finished


def was_interrupted(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Whether someone terminated one of the run's steps."""
    entries = run_events(instance, run.run_id, dg.DagsterEventType.STEP_FAILURE)
    sources = (entry.get_dagster_event().step_failure_data.error_source for entry in entries)
    return any(source and source.value == "INTERRUPT" for source in sources)


def will_retry(run: dg.DagsterRun) -> bool:
    return run.tags.get("dagster/will_retry") == "true"


def busy_days(instance: dg.DagsterInstance, dataset: AnyDataset) -> set[str]:
    """Days that are queued or running, or whose crashed run is about to be retried."""
    runs = list(find_runs(instance, dg.RunsFilter(statuses=_UNFINISHED)))
    crashed = dg.RunsFilter(
        tags={"dagster/will_retry": "true"}, updated_after=datetime.now(UTC) - timedelta(hours=1)
    )
    runs += [
        run for run in find_runs(instance, crashed) if "dagster/auto_retry_run_id" not in run.tags
    ]
    return {day for run in runs for day in days_of(instance, run, dataset)}


def attempts_made(instance: dg.DagsterInstance, run: dg.DagsterRun) -> int:
    """Over the run's own retries and those of the runs that it retries."""
    restarts = run_events(instance, run.run_id, dg.DagsterEventType.STEP_RESTARTED)
    parent = instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
    return 1 + len(restarts) + (attempts_made(instance, parent) if parent else 0)


def causes(instance: dg.DagsterInstance, run: dg.DagsterRun, dataset: AnyDataset) -> dict[str, str]:
    """Why each day of a failed run failed. Empty if only some other asset's step did."""
    kinds = dg.DagsterEventType
    entries = run_events(
        instance, run.run_id, kinds.STEP_FAILURE, kinds.STEP_SUCCESS, kinds.RUN_FAILURE
    )
    events = [entry.get_dagster_event() for entry in entries]
    step_failures = [event for event in events if event.is_step_failure]
    failures = [event for event in step_failures if dataset.has_step(event.step_key or "")]
    if not step_failures:  # the run itself failed, which is ours if one of our steps had not ended
        succeeded = {event.step_key for event in events if event.is_step_success}
        if any(map(dataset.has_step, planned_steps(instance, run) - succeeded)):
            failures = [event for event in events if not event.is_step_event][:1]

    for event in failures:
        failure = getattr(event.event_specific_data, "user_failure_data", None)
        if failure and "failed_days" in failure.metadata:
            return dict(failure.metadata["failed_days"].value)
    lines = list(dict.fromkeys(map(_first_line, failures)))
    cause = " ".join(lines[:_MOST_CAUSES])
    return dict.fromkeys(dataset.days_of_run(run.tags), cause) if cause else {}


def _first_line(failure: dg.DagsterEvent) -> str:
    error = getattr(failure.event_specific_data, "error", None)
    while error and error.cause:
        error = error.cause
    message = (error.message if error else failure.message) or "The run failed."
    line = message.strip().partition("\n")[0]
    return line.removeprefix("dagster._core.definitions.events.Failure: ")[:600]
