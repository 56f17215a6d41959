"""What Dagster's runs say about a dataset's days, however they were launched."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from fabric_assets.dagster_internals import (
    planned_assets,
    planned_steps,
    run_events,
)
from fabric_assets.steps.dataset import AnyDataset, find_runs

_MOST_CAUSES = 5  # of the steps that failed in one run
_UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
    dg.DagsterRunStatus.CANCELING,
]
_LONGEST_CAUSE = 600
# After that, a promised retry is no longer waited for.
_RETRIED_WITHIN = timedelta(hours=1)


def days_of(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    dataset: AnyDataset,
) -> list[str]:
    """The dataset's days that a run is to publish, whatever job it is of."""
    days = dataset.days_of_run(run.tags)
    is_ours = days and not planned_assets(instance, run).isdisjoint(
        dataset.assets.values(),
    )
    return days if is_ours else []


def has_ended(instance: dg.DagsterInstance, run_id: str) -> bool:
    """Whether a run has finished, or was deleted."""
    run = instance.get_run_by_id(run_id)
    return run is None or run.is_finished


def was_interrupted(instance: dg.DagsterInstance, run: dg.DagsterRun) -> bool:
    """Whether someone terminated one of the run's steps."""
    for entry in run_events(
        instance,
        run.run_id,
        dg.DagsterEventType.STEP_FAILURE,
    ):
        source = entry.get_dagster_event().step_failure_data.error_source
        if source and source.value == "INTERRUPT":
            return True
    return False


def will_retry(run: dg.DagsterRun) -> bool:
    """Whether Dagster will launch this failed run again."""
    return run.tags.get("dagster/will_retry") == "true"


def busy_days(instance: dg.DagsterInstance, dataset: AnyDataset) -> set[str]:
    """Days that are queued or running, or whose crashed run is about to be retried."""
    runs = list(find_runs(instance, dg.RunsFilter(statuses=_UNFINISHED)))
    crashed = dg.RunsFilter(
        tags={"dagster/will_retry": "true"},
        updated_after=datetime.now(UTC) - _RETRIED_WITHIN,
    )
    for run in find_runs(instance, crashed):
        if "dagster/auto_retry_run_id" not in run.tags:
            runs.append(run)
    return {day for run in runs for day in days_of(instance, run, dataset)}


def attempts_made(instance: dg.DagsterInstance, run: dg.DagsterRun) -> int:
    """Counts the tries of a run, with its steps' retries and the runs that it retries."""
    restarts = run_events(
        instance,
        run.run_id,
        dg.DagsterEventType.STEP_RESTARTED,
    )
    count = 1 + len(restarts)
    if run.parent_run_id and (
        parent := instance.get_run_by_id(run.parent_run_id)
    ):
        count += attempts_made(instance, parent)
    return count


def causes(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    dataset: AnyDataset,
) -> dict[str, str]:
    """Why each day of a failed run failed.

    Empty if only some other asset's step did.
    """
    failures = _own_failures(instance, run, dataset)
    for event in failures:
        failure = getattr(event.event_specific_data, "user_failure_data", None)
        if failure and "failed_days" in failure.metadata:
            return dict(failure.metadata["failed_days"].value)
    lines = list(dict.fromkeys(map(_first_line, failures)))
    cause = " ".join(lines[:_MOST_CAUSES])
    if not cause:
        return {}
    return dict.fromkeys(dataset.days_of_run(run.tags), cause)


def _own_failures(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    dataset: AnyDataset,
) -> list[dg.DagsterEvent]:
    """The events that tell why the dataset's steps did not succeed in a run."""
    entries = run_events(
        instance,
        run.run_id,
        dg.DagsterEventType.STEP_FAILURE,
        dg.DagsterEventType.STEP_SUCCESS,
        dg.DagsterEventType.RUN_FAILURE,
    )
    events = [entry.get_dagster_event() for entry in entries]
    step_failures = [event for event in events if event.is_step_failure]
    if step_failures:
        return [
            event
            for event in step_failures
            if dataset.has_step(event.step_key or "")
        ]

    # The run itself failed, which is ours if one of our steps had not ended.
    succeeded = {event.step_key for event in events if event.is_step_success}
    unfinished = planned_steps(instance, run) - succeeded
    if not any(map(dataset.has_step, unfinished)):
        return []
    return [event for event in events if not event.is_step_event][:1]


def _first_line(failure: dg.DagsterEvent) -> str:
    """The first line of a failure's innermost error."""
    error = getattr(failure.event_specific_data, "error", None)
    while error and error.cause:
        error = error.cause
    message = (error.message if error else failure.message) or "The run failed."
    line = message.strip().partition("\n")[0]
    line = line.removeprefix("dagster._core.definitions.events.Failure: ")
    return line[:_LONGEST_CAUSE]
