"""One Dagster run of a workspace: it takes its turn, and closes its records at the end."""

import os
import time
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from logging import Logger
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.automation import runs
from fabric_assets.automation.alerts import after_run
from fabric_assets.config import Alerting
from fabric_assets.dagster_internals import (
    leave_green,
    planned_assets,
    planned_checks,
    report_in_run,
    run_events,
    tag_run,
)
from fabric_assets.engines.owner import HOST_TAG, Owner, this_host
from fabric_assets.errors import (
    ChoiceNeeded,
    FabricAssetsError,
    SettingsError,
    kind_of,
    summary,
)
from fabric_assets.ids import new_token
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import NO_DAY_CHOSEN, find_runs, warned_tag
from fabric_assets.steps.metadata import as_text
from fabric_assets.workspace.gate import describe
from fabric_assets.workspace.nights import LAST_DAY_TAG, Night
from fabric_assets.workspace.records import TaskAttempt, WorkspaceRecords
from fabric_assets.workspace.repeats import (
    ADVICE,
    AT_TAG,
    FORCE_TAG,
    RESUME_TAG,
    NightRequest,
    RepeatGuard,
)
from fabric_assets.workspace.specs import SOURCES_EXIST, WRITTEN
from fabric_assets.workspace.table_checks import TableChecks
from fabric_assets.workspace.tables import Tables
from fabric_assets.workspace.tasks import NotebookTask

if TYPE_CHECKING:
    from fabric_assets.workspace.workspace import Workspace

_POLL_SECONDS = 1
_BACKFILL = "dagster/backfill"
_PARTITION = "dagster/partition"
_UNATTENDED = (
    "dagster/schedule_name",
    "dagster/sensor_name",
    "dagster/auto_materialize",
)
_UNDER_WAY = [dg.DagsterRunStatus.STARTING, dg.DagsterRunStatus.STARTED]


def refuse_repeats(
    workspace: "Workspace",
    guard: RepeatGuard,
    steps: list[Step],
) -> None:
    """Raises before anything runs, if one of these steps would append twice."""
    refusals: list[str] = []
    for step in steps:
        task = NotebookTask.of_step(step)
        guard.records.attempts(task).close_dead(None)
        last = guard.records.last_run(task)
        # Its own step can take the job over, or undo what it wrote, and refuses if it
        # cannot.
        may_be_taken_over = (
            last and last.has_died and workspace.target.jobs_outlive_their_step
        )
        may_be_undone = (
            last
            and step.restores
            and (last.has_died or last.facts.was_interrupted)
        )
        if may_be_taken_over or may_be_undone:
            continue
        if refusal := guard.refusal(step, steps):
            refusals.append(refusal)
    if refusals:
        causes = " ".join(refusals)
        raise ChoiceNeeded(
            f"Nothing was run, so that nothing is appended twice. {causes} {ADVICE}",
        )


@dataclass
class WorkspaceRun:
    """What the steps of one Dagster run share: its night, its records and its checks.

    Each step gets this as a resource. Steps in other processes have their own.
    """

    workspace: "Workspace"
    instance: dg.DagsterInstance
    dagster_run: dg.DagsterRun
    log: Logger
    _night: Night | None = None
    _refusal: FabricAssetsError | None = None

    @property
    def resources(self) -> Any:
        return SimpleNamespace(
            **{
                self.workspace.dataset.resource_key: self.workspace.target.spark,
            },
        )

    @cached_property
    def records(self) -> WorkspaceRecords:
        return self.workspace.open_records()

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.workspace.target.lakehouse)

    @cached_property
    def checks(self) -> TableChecks:
        return TableChecks(
            self.workspace.job,
            self.workspace.rules_of_a_run,
            self.records,
            self.tables,
            self.request.at,
        )

    @cached_property
    def guard(self) -> RepeatGuard:
        return RepeatGuard(
            self.workspace.job,
            self.records,
            self.tables,
            self.request,
        )

    @cached_property
    def request(self) -> NightRequest:
        run = self.dagster_run
        day, *more_days = self.workspace.dataset.days_of_run(run.tags)
        if more_days:
            raise SettingsError(
                "A workspace runs one day at a time. Launch a run for each day.",
            )
        is_unattended = any(tag in run.tags for tag in _UNATTENDED)
        return NightRequest(
            day,
            run.root_run_id or run.run_id,
            is_by_hand=not is_unattended,
            is_forced=run.tags.get(FORCE_TAG, "").lower() == "true",
            resumes=RESUME_TAG in run.tags,
            at=datetime.fromisoformat(run.tags[AT_TAG])
            if AT_TAG in run.tags
            else None,
        )

    @cached_property
    def _start(self) -> dg.EventLogEntry:
        return run_events(
            self.instance,
            self.dagster_run.run_id,
            dg.DagsterEventType.RUN_START,
        )[-1]

    def night(self, log: Logger) -> Night:
        """This run's night.

        The first step to ask begins it, once no other run is under way.
        """
        if self._refusal:
            raise self._refusal
        if self._night is None:
            tag_run(
                self.instance,
                self.dagster_run.run_id,
                {HOST_TAG: this_host()},
            )
            try:
                self._night = self._take_turn(log)
            except FabricAssetsError as error:
                if kind_of(error) != "transient":
                    self._refusal = error
                raise
        return self._night

    def _take_turn(self, log: Logger) -> Night:
        """Waits until no other night is open, and returns this run's, begun if need be."""
        self.workspace.job.require_runnable()
        nights = self.records.nights
        has_waited = False
        while True:
            number, has_ended = nights.last_number()
            other = None if has_ended else nights.get(number)
            if other and other.run_id == self.dagster_run.run_id:
                return other
            if other and not other.is_alive(self.instance):
                close_night(self.workspace, self.records, other, self.instance)
            elif other or self._follows_an_earlier_day():
                if not has_waited:
                    log.info(
                        "Waiting for another run of this workspace to end.",
                    )
                has_waited = True
                time.sleep(_POLL_SECONDS)
            elif night := self._begin(number + 1):
                return night

    def _follows_an_earlier_day(self) -> bool:
        """Whether a run for an earlier day of the same backfill is under way.

        Dagster starts several at once, and each night builds on the last.
        """
        backfill = self.dagster_run.tags.get(_BACKFILL)
        if not (backfill and self.request.day):
            return False
        under_way = dg.RunsFilter(
            tags={_BACKFILL: backfill},
            statuses=_UNDER_WAY,
        )
        days = (
            run.tags.get(_PARTITION, "")
            for run in find_runs(self.instance, under_way)
        )
        return any(day < self.request.day for day in days)

    def _begin(self, number: int) -> Night | None:
        """Records the night with this number. Returns None if another run began it first.

        Raises if the run must not start.
        """
        workspace = self.workspace
        request = self.request
        steps = self._planned_steps()
        if not request.day and any(step.takes_day for step in steps):
            raise SettingsError(NO_DAY_CHOSEN)
        if objections := workspace.objections(steps):
            raise SettingsError("Nothing was run. " + " ".join(objections))
        if request.is_by_hand:  # an unattended run does all that it can
            self._refuse_repeats(steps, number)

        process = {
            "pid": self._start.get_dagster_event().pid,
            "process_start": self._start.timestamp,
        }
        owner = Owner.current(
            self.dagster_run.run_id,
            workspace.target.spark.time_limit,
        )
        night = Night(
            number=number,
            token=new_token(),
            run_id=self.dagster_run.run_id,
            root_run_id=request.root_run_id,
            owner=owner.model_copy(update=process),
            day=request.day,
            last_day=self.dagster_run.tags.get(LAST_DAY_TAG, ""),
            planned=(
                *map(NotebookTask.of_step, steps),
                *self._planned_checks(),
            ),
        )
        return night if self.records.nights.begin(night) else None

    def _refuse_repeats(self, steps: list[Step], number: int) -> None:
        """Raises if a step would append twice, and keeps what was green so in the UI."""
        try:
            refuse_repeats(self.workspace, self.guard, steps)
        except ChoiceNeeded:
            # What looked unfinished has only just begun.
            if self.records.nights.get(number):
                return
            day = self.request.day
            states = {
                step: self.records.last(NotebookTask.of_step(step), day)
                for step in steps
            }
            green = [
                step
                for step, state in states.items()
                if state and state.has_succeeded
            ]
            _leave_green(self.workspace, self.instance, green, day)
            raise

    def _planned_steps(self) -> list[Step]:
        """The steps that this run has selected, without set-up that is done already."""
        assets = planned_assets(self.instance, self.dagster_run)
        steps = []
        for step in self.workspace.job.started_steps:
            specs = self.workspace.specs.all_of(step)
            if not any(spec.key in assets for spec in specs):
                continue
            task = NotebookTask.of_step(step)
            if not (step.is_setup and self.records.has_ever_succeeded(task)):
                steps.append(step)
        return steps

    def _planned_checks(self) -> list[NotebookTask]:
        """The checks with steps of their own that this run has selected."""
        workspace = self.workspace
        planned = planned_checks(self.instance, self.dagster_run)
        tasks = []
        for table in workspace.checked_apart:
            key = workspace.specs.key(table)
            names = workspace.rules[table].names
            if any(dg.AssetCheckKey(key, name) in planned for name in names):
                tasks.append(NotebookTask.of_check(workspace.job, table))
        for model in workspace.checked_models:
            key = workspace.specs.key(model.path)
            if dg.AssetCheckKey(key, SOURCES_EXIST) in planned:
                tasks.append(NotebookTask.of_model(model))
        return [
            task for task in tasks if self.request.day or not task.takes_day
        ]

    def note_warnings(self) -> None:
        """Tells the alerts that this run's attempts have warnings."""
        tag_run(
            self.instance,
            self.dagster_run.run_id,
            {warned_tag(self.workspace.dataset): "true"},
        )

    def finish_if_own(self) -> None:
        """Finishes the run, if this is the run's own process.

        A step's process cannot know that it is the last, so there a sensor finishes.
        """
        if self._start.get_dagster_event().pid == os.getpid():
            self.finish()

    def finish_if_open(self) -> None:
        """Closes the night of a run that has ended, if its own process did not."""
        night = self.records.nights.open()
        if night and night.run_id == self.dagster_run.run_id:
            close_night(self.workspace, self.records, night, self.instance)
        # The alerts have a sensor of their own, so this is for the upkeep.
        after_run(
            self,
            self.workspace.dataset,
            Alerting(),
            self.dagster_run.run_id,
            {},
            1,
        )

    def finish(self) -> None:
        """Closes the night, alerts and does the upkeep.

        The run's outcome stands regardless.
        """
        workspace = self.workspace
        run = self.dagster_run
        try:
            night = self.records.nights.open()
            if night and night.run_id == run.run_id:
                close_night(workspace, self.records, night, self.instance)
        except Exception as error:
            self.log.warning(
                f"The run's records were not closed: {summary(error)}",
            )
        was_stopped = runs.was_interrupted(self.instance, run)
        causes = (
            {}
            if was_stopped
            else runs.causes(self.instance, run, workspace.dataset)
        )
        attempts = runs.attempts_made(self.instance, run)
        after_run(
            self,
            workspace.dataset,
            workspace.alerting,
            run.run_id,
            causes,
            attempts,
        )


def close_night(
    workspace: "Workspace",
    records: WorkspaceRecords,
    night: Night,
    instance: dg.DagsterInstance,
) -> None:
    """Ends a night, and tells the UI of the tables whose own step could not: it waited or died."""
    records.close(night, instance)
    run = instance.get_run_by_id(night.run_id)
    planned = {task.key for task in night.planned}
    untouched = []
    for step in workspace.job.steps:
        task = NotebookTask.of_step(step)
        if run is None or task.key not in planned:
            continue
        state = records.last(task, night.day)
        if state is None:
            continue
        if state.has_died or not state.has_run:
            for evaluation in unwritten_evaluations(workspace, step, state):
                report_in_run(instance, run, evaluation)
        elif state.has_succeeded and state.attempt.run_id != night.run_id:
            untouched.append(step)
    _leave_green(workspace, instance, untouched, night.day)


def _leave_green(
    workspace: "Workspace",
    instance: dg.DagsterInstance,
    steps: list[Step],
    day: str,
) -> None:
    """Keeps these steps' assets green in the UI.

    Dagster shows all that a failed run had planned as failed, even what it did not touch.
    """
    for is_daily in (True, False):
        alike = [
            step
            for step in steps
            if is_daily == (step in workspace.job.daily_steps)
        ]
        if keys := [
            key for step in alike for key in workspace.specs.keys_of(step)
        ]:
            leave_green(
                instance,
                "refused_run_changed_nothing",
                keys,
                day if is_daily else "",
            )


def unwritten_evaluations(
    workspace: "Workspace",
    step: Step,
    state: TaskAttempt,
) -> list[dg.AssetCheckEvaluation]:
    """The check `written` of a step's tables, for an attempt that did not succeed.

    A table that only waits is yellow, so that it differs from the one that broke.
    """
    severity = dg.AssetCheckSeverity.WARN
    if state.has_run:
        severity = dg.AssetCheckSeverity.ERROR
    is_daily = state.day and step in workspace.job.daily_steps
    return [
        dg.AssetCheckEvaluation(
            workspace.specs.key(table),
            WRITTEN,
            passed=False,
            severity=severity,
            description=as_text(describe(NotebookTask.of_step(step), state)),
            partition=state.day if is_daily else None,
        )
        for table in workspace.job.owned_by(step)
    ]
