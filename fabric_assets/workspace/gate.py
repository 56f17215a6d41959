"""Holds a notebook back while what it builds on is red, also from an earlier run."""

from collections.abc import Iterator

from fabric_assets.lakehouse.days import NO_DAY
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.steps import Step
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.records import TaskAttempt, WorkspaceRecords
from fabric_assets.workspace.table_checks import TableChecks
from fabric_assets.workspace.tasks import NotebookTask

_STATES = {
    "failed": "failed",
    "cancelled": "was stopped",
    "waited": "has yet to run",
    "running": "is still running",
}


def describe(task: NotebookTask, state: TaskAttempt) -> str:
    """Says what became of an attempt, and why.

    Example:
        Silver failed for 2026-03-01. Silver, cell 2: KeyError: 'id'
    """
    for_day = f" for {state.day}" if state.day else ""
    outcome = _STATES.get(state.record.status, state.record.status)
    return (
        f"{task.title} {outcome}{for_day}. {state.record.error or ''}".strip()
    )


def tables_built_on(
    job: WorkspaceJob,
    step: Step,
    earlier: Step,
) -> list[Location]:
    """The earlier step's tables that this one reads.

    If it reads none, it follows them all.
    """
    owned = job.owned_by(earlier)
    return [table for table in owned if table in step.after[earlier]] or owned


def inputs_of_another_day(
    job: WorkspaceJob,
    records: WorkspaceRecords,
    step: Step,
    day: str,
) -> Iterator[tuple[Step, Location, str]]:
    """Yields each input of the step that a run for another day has since replaced.

    Each is given as its writer, the table, and the day whose rows it holds.
    """
    if not step.has_days:
        return
    for earlier, tables in step.after.items():
        if earlier not in job.daily_steps:
            continue
        last = records.last_run(NotebookTask.of_step(earlier))
        if last is None or last.day in (day, NO_DAY):
            continue
        for change in last.facts.changes or ():
            if change.replaced and change.table in tables:
                yield earlier, change.table, last.day


def why_held_back(
    job: WorkspaceJob,
    checks: TableChecks,
    step: Step,
    night: Night,
    *,
    is_forced: bool,
) -> str | None:
    """Why a step must not run now, and what to do about it. None if it may run."""
    if job.whole:  # the user has named the notebooks
        return None
    cause = next(_red_inputs(job, checks, step, night), None)
    replaced = next(
        inputs_of_another_day(job, checks.records, step, night.day),
        None,
    )
    if replaced and not (cause or is_forced):
        writer, table, day = replaced
        cause = (
            f"{table} holds the rows of {day}, so {writer.name} must first run for"
            f" {night.day}"
        )
    if not cause:
        return None
    return (
        f"{step.name} was not run, because {cause.rstrip('.')}. Once that is mended, "
        "`fabric-assets run FOLDER --resume` runs what failed or waited."
    )


def _red_inputs(
    job: WorkspaceJob,
    checks: TableChecks,
    step: Step,
    night: Night,
) -> Iterator[str]:
    """Yields a sentence for each earlier step that is red, and each input that fails a check.

    A notebook that takes the day needs that day of its inputs. Any other needs every day.
    """
    records = checks.records
    for earlier in step.after:
        task = NotebookTask.of_step(earlier)
        if earlier.is_setup and records.has_ever_succeeded(task):
            continue
        states = (
            [records.last(task, night.day)]
            if step.has_days
            else records.states(task)
        )
        for state in filter(None, states):
            if not state.has_succeeded:
                yield describe(task, state)

    inputs = [
        table
        for earlier in step.after
        for table in tables_built_on(job, step, earlier)
    ]
    inputs += (
        table for table in step.reading.tables("read") if table in job.inputs
    )
    for table in inputs:
        if table not in checks.rules:
            continue
        task = NotebookTask.of_check(job, table)
        days = [night.day]
        if task.takes_day and not step.takes_day:
            days += (
                state.day
                for state in records.red_states(task)
                if state.day != night.day
            )
        for day in days:
            if fault := checks.fault(table, night, day):
                for_day = f" for {day}" if day and task.takes_day else ""
                yield f"its input {table} failed a check{for_day}. {fault}"
