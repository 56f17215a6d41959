"""Chooses what `run --resume` runs: what failed or waited, and what builds on that."""

from dataclasses import dataclass, field
from datetime import date, timedelta

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.manifest import ItemEntry, ModelEntry
from fabric_assets.project.steps import Step
from fabric_assets.workspace.gate import inputs_of_another_day
from fabric_assets.workspace.records import WorkspaceRecords
from fabric_assets.workspace.repeats import RepeatGuard
from fabric_assets.workspace.tasks import NotebookTask
from fabric_assets.workspace.workspace import Workspace


@dataclass
class Remainder:
    """What is left of one night."""

    steps: list[Step] = field(default_factory=list)
    # Besides those of the steps' own tables.
    checks: list[Location] = field(default_factory=list)
    models: list[ModelEntry] = field(default_factory=list)  # to check
    items: list[ItemEntry] = field(default_factory=list)  # of `run_items`
    # outdated, but they would append twice.
    kept_back: list[Step] = field(default_factory=list)


def unfinished_days(workspace: Workspace, records: WorkspaceRecords) -> list[str]:
    states = (state for task in workspace.tasks for state in records.red_states(task))
    return sorted({state.day for state in states})


def days_not_begun(records: WorkspaceRecords) -> list[str]:
    """What is left of the last backfill from the command line, if that was cut short."""
    night = records.nights.get(records.nights.last_number()[0])
    if not (night and night.last_day):
        return []
    first = date.fromisoformat(night.day)
    last = date.fromisoformat(night.last_day)
    return [str(first + timedelta(days)) for days in range(1, (last - first).days + 1)]


def remainder_of(
    workspace: Workspace, guard: RepeatGuard, *, is_named: bool
) -> Remainder:
    """For the guard's day.

    If the user has named that day, what never ran for it counts too.
    """
    job = workspace.job
    records = guard.records
    day = guard.request.day

    def is_unfinished(task: NotebookTask) -> bool:
        state = records.last(task, day)
        if state is None:
            return is_named
        return not state.has_succeeded and (state.day == day or is_named)

    def has_failed(task: NotebookTask) -> bool:
        state = records.last(task, day)
        return bool(state and state.has_run and is_unfinished(task))

    def has_failed_check(step: Step) -> bool:
        checked = (table for table in job.written_by(step) if table in workspace.rules)
        tasks = [NotebookTask.of_check(job, table) for table in checked]
        # A model is mended in itself, or in a notebook, which has then changed since
        # its last run.
        last = records.last_run(NotebookTask.of_step(step))
        if last and last.record.settings_version != step.code_version:
            tasks += (
                NotebookTask.of_model(m)
                for m in job.checked_models
                if step in job.steps_before(m)
            )
        return any(map(has_failed, tasks))

    steps = [step for step in job.started_steps if day or not step.has_days]
    needed = {step for step in steps if is_unfinished(NotebookTask.of_step(step))}
    remainder = Remainder()
    chosen: set[Step] = set()
    while True:
        remainder.kept_back.clear()
        for step in steps:
            # A failed check is mended in the notebook, and new tables are new input for
            # readers.
            is_outdated = has_failed_check(step) or not chosen.isdisjoint(step.after)
            if step in needed or (is_outdated and not guard.refusal(step, chosen)):
                chosen.add(step)
            elif is_outdated:
                remainder.kept_back.append(step)
        # Staging that a later day has replaced must be filled for this day again.
        writers = {
            w for s in chosen for w, _, _ in inputs_of_another_day(job, records, s, day)
        }
        if writers <= chosen:
            break
        needed |= writers
    remainder.steps = [step for step in steps if step in chosen]
    remainder.checks = [
        table
        for table in workspace.checked_apart
        if job.owners.get(table) not in chosen
        and is_unfinished(NotebookTask.of_check(job, table))
    ]
    remainder.models = [
        model
        for model in workspace.checked_models
        if is_unfinished(NotebookTask.of_model(model))
        or not chosen.isdisjoint(job.steps_before(model))
    ]
    # An item has no attempts. It is run again if a notebook that follows it only
    # waited.
    states = {
        step: records.last(NotebookTask.of_step(step), day) for step in remainder.steps
    }
    waited = {step for step, state in states.items() if not (state and state.has_run)}
    remainder.items = [
        item for item, steps in job.run_first.items() if waited.issuperset(steps)
    ]
    return remainder
