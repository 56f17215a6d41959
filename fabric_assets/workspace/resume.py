"""Chooses what `run --resume` runs: what failed or waited, and what builds on that."""

from dataclasses import dataclass, field
from datetime import date, timedelta

from fabric_assets.errors import ChoiceNeeded
from fabric_assets.lakehouse.days import days_between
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
    # Outdated, but they would append twice.
    kept_back: list[Step] = field(default_factory=list)
    # Edited since they ran, but not run again, because they had succeeded.
    edited: list[Step] = field(default_factory=list)


def unfinished_days(
    workspace: Workspace,
    records: WorkspaceRecords,
) -> list[str]:
    states = (
        state for task in workspace.tasks for state in records.red_states(task)
    )
    return sorted({state.day for state in states})


def days_not_begun(records: WorkspaceRecords) -> list[str]:
    """What is left of the last backfill from the command line, if that was cut short."""
    number, _ = records.nights.last_number()
    night = records.nights.get(number)
    if not (night and night.last_day):
        return []
    next_day = date.fromisoformat(night.day) + timedelta(days=1)
    return days_between(next_day, date.fromisoformat(night.last_day))


def remainder_of(
    workspace: Workspace,
    guard: RepeatGuard,
    *,
    is_named: bool,
) -> Remainder:
    """What `--resume` runs for the guard's day.

    If the user has named that day, what never ran for it counts too.
    """
    return _Chooser(workspace, guard, is_named=is_named).remainder()


class _Chooser:
    """Works out, from the records, what is left to do for one day."""

    def __init__(
        self,
        workspace: Workspace,
        guard: RepeatGuard,
        *,
        is_named: bool,
    ) -> None:
        self._workspace = workspace
        self._job = workspace.job
        self._guard = guard
        self._records = guard.records
        self._day = guard.request.day
        self._is_named = is_named

    def remainder(self) -> Remainder:
        job = self._job
        steps, kept_back = self._steps()
        chosen = set(steps)
        checks = [
            table
            for table in self._workspace.checked_apart
            if job.owners.get(table) not in chosen
            and self._is_unfinished(NotebookTask.of_check(job, table))
        ]
        models = [
            model
            for model in self._workspace.checked_models
            if self._is_unfinished(NotebookTask.of_model(model))
            or not chosen.isdisjoint(job.steps_before(model))
        ]
        # An item has no attempts. It is run again if all that follow it only waited.
        waited = {step for step in steps if not self._has_run(step)}
        items = [
            item
            for item, followers in job.run_first.items()
            if waited.issuperset(followers)
        ]
        for step in kept_back:
            self._refuse_stale_tables(step, checks)
        edited = [
            step
            for step in job.started_steps
            if step not in (*steps, *kept_back) and self._was_edited(step)
        ]
        return Remainder(steps, checks, models, items, kept_back, edited)

    def _was_edited(self, step: Step) -> bool:
        last = self._records.last_run(NotebookTask.of_step(step))
        return bool(last and last.record.settings_version != step.code_version)

    def _refuse_stale_tables(self, step: Step, checks: list[Location]) -> None:
        """Raises if a table was mended by hand after the step had itself built on it.

        The check would now pass, and the step's other tables would keep the bad rows.
        """
        last = self._records.last_run(NotebookTask.of_step(step))
        if not (last and step.is_pipeline):
            return
        for change in last.facts.changes or ():
            table = change.table
            is_built_on = table in checks and table in step.reading.tables(
                "read"
            )
            if (
                is_built_on
                and self._guard.tables.version(table) != change.after
            ):
                raise ChoiceNeeded(
                    f"Nothing more was run. {table} was changed after {step.name} had made "
                    "other tables from it, and those are now out of date. Take out all the "
                    f"rows that {step.name} appended, and resume again. Or run the readers "
                    "of that table with --notebook, and start the next night with --force."
                )

    def _steps(self) -> tuple[list[Step], list[Step]]:
        """The steps to run, and the outdated ones that would append twice if they ran."""
        steps = [
            step
            for step in self._job.started_steps
            if self._day or not step.has_days
        ]
        needed = {
            step
            for step in steps
            if self._is_unfinished(NotebookTask.of_step(step))
        }
        chosen: set[Step] = set()
        while True:
            kept_back = []
            for step in steps:
                # A failed check is mended in the notebook, and new tables are new
                # input for their readers.
                has_new_input = not chosen.isdisjoint(step.after)
                is_outdated = self._has_failed_check(step) or has_new_input
                if step in needed:
                    chosen.add(step)
                    continue
                if not is_outdated:
                    continue
                if self._guard.refusal(step, chosen):
                    kept_back.append(step)
                else:
                    chosen.add(step)
            writers = self._writers_of_replaced_inputs(chosen)
            if writers <= chosen:
                return [step for step in steps if step in chosen], kept_back
            needed |= writers

    def _writers_of_replaced_inputs(self, steps: set[Step]) -> set[Step]:
        """The steps whose staging a later day has replaced, and which must fill it again."""
        writers = set()
        for step in steps:
            replaced = inputs_of_another_day(
                self._job,
                self._records,
                step,
                self._day,
            )
            for writer, _, _ in replaced:
                writers.add(writer)
        return writers

    def _has_run(self, step: Step) -> bool:
        state = self._records.last(NotebookTask.of_step(step), self._day)
        return bool(state and state.has_run)

    def _is_unfinished(self, task: NotebookTask) -> bool:
        state = self._records.last(task, self._day)
        if state is None:
            return self._is_named
        return not state.has_succeeded and (
            state.day == self._day or self._is_named
        )

    def _has_failed(self, task: NotebookTask) -> bool:
        state = self._records.last(task, self._day)
        return bool(state and state.has_run and self._is_unfinished(task))

    def _has_failed_check(self, step: Step) -> bool:
        """Whether a check has failed that running this step again may mend."""
        job = self._job
        checked = [
            table
            for table in job.written_by(step)
            if table in self._workspace.rules
        ]
        tasks = [NotebookTask.of_check(job, table) for table in checked]
        # A model is mended in itself, or in a notebook, which has then changed since
        # its last run.
        if self._was_edited(step):
            for model in job.checked_models:
                if step in job.steps_before(model):
                    tasks.append(NotebookTask.of_model(model))
        return any(map(self._has_failed, tasks))
