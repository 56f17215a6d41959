"""Chooses what `run --resume` runs: what failed or waited, and what builds on that."""

from dataclasses import dataclass, field

from fabric_assets.lakehouse.names import Place
from fabric_assets.project.manifest import ItemEntry
from fabric_assets.project.steps import Step
from fabric_assets.workspace.records import WorkspaceRecords
from fabric_assets.workspace.repeats import RepeatGuard
from fabric_assets.workspace.tasks import Task
from fabric_assets.workspace.workspace import Workspace


@dataclass
class Remainder:
    """What is left of one night."""

    steps: list[Step] = field(default_factory=list)
    checks: list[Place] = field(default_factory=list)  # besides those of the steps' own tables
    items: list[ItemEntry] = field(default_factory=list)  # of `run_items`


def unfinished_days(workspace: Workspace, records: WorkspaceRecords) -> list[str]:
    states = (state for task in workspace.tasks for state in records.red_states(task))
    return sorted({state.day for state in states})


def remainder_of(workspace: Workspace, guard: RepeatGuard, *, is_named: bool) -> Remainder:
    """For the guard's day. If the user has named that day, what never ran for it counts too."""
    job, records, day = workspace.job, guard.records, guard.request.day

    def is_unfinished(task: Task) -> bool:
        state = records.last(task, day)
        if state is None:
            return is_named
        return not state.has_succeeded and (state.day == day or is_named)

    def has_failed(task: Task) -> bool:
        state = records.last(task, day)
        return bool(state and state.has_run and is_unfinished(task))

    remainder = Remainder()
    chosen: set[Step] = set()
    for step in job.steps:
        if step.takes_day and not day:
            continue
        checks = [Task.of_check(job, t) for t in job.owned_by(step) if t in workspace.schemas]
        # A failed check is mended in the notebook, and new tables are new input for their readers.
        is_outdated = any(map(has_failed, checks)) or not chosen.isdisjoint(step.after)
        is_safe = is_outdated and not guard.refusal(step, chosen)
        if is_unfinished(Task.of_step(step)) or is_safe:
            chosen.add(step)
            remainder.steps.append(step)
    remainder.checks = [
        table
        for table in workspace.checked_apart
        if job.owners.get(table) not in chosen and is_unfinished(Task.of_check(job, table))
    ]
    # An item has no attempts. It is run again if a notebook that follows it only waited.
    states = {step: records.last(Task.of_step(step), day) for step in remainder.steps}
    waited = {step for step, state in states.items() if not (state and state.has_run)}
    remainder.items = [item for item, steps in job.run_first.items() if waited.issuperset(steps)]
    return remainder
