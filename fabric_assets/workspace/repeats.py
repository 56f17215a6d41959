"""Keeps a notebook from appending the same rows twice by accident.

A notebook that has appended is not repeated for the same partition, in a re-execution,
after it was interrupted, or by hand while the run in which it appended is unfinished.
Any other run is a new night.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.effects import WIPING
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.notebooks import open_effects, open_problems
from fabric_assets.project.steps import Step, record_key_of, upstream_of
from fabric_assets.workspace.changes import Change, changes_since, was_taken_out
from fabric_assets.workspace.records import (
    PipelineProgress,
    TaskAttempt,
    WorkspaceRecords,
)
from fabric_assets.workspace.tables import Tables, Versions
from fabric_assets.workspace.tasks import NotebookTask

FORCE_TAG = "fabric-assets/force"
RESUME_TAG = "fabric-assets/resume"
AT_TAG = "fabric-assets/at"
ADVICE = (
    "If another notebook failed, `run FOLDER --resume` runs only that and what waited."
    " If this one did, first take out the rows that it appended; for a notebook,"
    " `on_failure: restore` does that for you in future. To run it all the same, add"
    f" --force, or in Dagster launch a new run with the tag {FORCE_TAG}=true."
)
_UNKNOWN_TABLES = "tables that its code does not show"


@dataclass(frozen=True)
class NightRequest:
    """How a run came about."""

    day: str
    root_run_id: str = ""  # shared with its retries and re-executions
    is_by_hand: bool = True
    is_forced: bool = False
    resumes: bool = False
    # The time that a pipeline is to take for the present.
    at: datetime | None = None


def may_append_unseen(step: Step) -> bool:
    """Whether a notebook may append to a table that only its run would tell."""
    appends = any(
        effect.kind == "append"
        for effect in open_effects(step.reading, step.config)
    )
    return appends or bool(open_problems(step.reading, step.config))


def versions_before(step: Step, earlier: TaskAttempt) -> Versions:
    """The versions that the step's tables had when an earlier attempt began."""
    stored = earlier.facts.before
    return {
        table: stored[str(table)]
        for table in step.reading.writes
        if str(table) in stored
    }


@dataclass(frozen=True)
class RepeatGuard:
    """Decides, from earlier attempts, whether running a step would append rows twice."""

    job: WorkspaceJob
    records: WorkspaceRecords
    tables: Tables
    request: NightRequest

    def refusal(
        self,
        step: Step,
        yet_to_run: Collection[Step] = (),
    ) -> str | None:
        """Why running this step now would append twice, if it would.

        `yet_to_run` are the steps that this run has before it, which may empty its
        tables first.
        """
        if self.progress_to_resume(step):
            return None
        replaced: set[Location] = set()
        restored: set[str | None] = set()
        for earlier in self._earlier_attempts(step):
            restored.add(earlier.facts.restored_attempt)
            if earlier.attempt.id in restored:
                continue
            changes = self.changes_of(step, earlier)
            tables = [
                str(table)
                for table in self._appended(step, earlier, changes)
                if table not in replaced
                and not self._is_wiped(table, step, earlier, yet_to_run)
            ]
            is_unseen = may_append_unseen(step) and earlier.has_died
            if is_unseen or earlier.facts.may_have_appended_unseen:
                tables.append(_UNKNOWN_TABLES)
            if tables:
                occasion = self._why_it_is_a_repeat(earlier)
                if not occasion:
                    return None
                verb = (
                    "may have appended"
                    if _UNKNOWN_TABLES in tables
                    else "appended"
                )
                return f"{step.name} {verb} to {', '.join(tables)} {occasion}."
            if earlier.has_succeeded and not self.request.day:
                break
            replaced |= {change.table for change in changes if change.replaced}
        return self._appended_by_a_caller(step)

    def _appended_by_a_caller(self, step: Step) -> str | None:
        """A refusal if a pipeline ran this step, appended to its tables, and then failed."""
        if self.request.is_forced or not self.request.is_by_hand:
            return None
        pipelines = self.job.manifest.pipelines

        def callers_of(path: str) -> list[str]:
            return [
                pipeline.path
                for pipeline in pipelines
                if path in pipeline.calls
            ]

        own = self.records.last_run(NotebookTask.of_step(step))
        callers = reachable(callers_of(step.entry.path), callers_of)
        for path in sorted(callers - {step.entry.path}):
            caller = self.job.manifest.pipeline_at[path]
            task = NotebookTask(
                key=record_key_of(caller),
                name=caller.name,
                tables=(),
                takes_day=False,
            )
            last = self.records.last_run(task)
            if last is None or last.has_succeeded:
                continue
            # The step has run since.
            if own and own.attempt.id > last.attempt.id:
                continue
            appended = self._appended(step, last, last.facts.changes or [])
            tables = [
                str(table) for table in appended if table in step.reading.writes
            ]
            if tables:
                return (
                    f"{caller.name}, which runs {step.name}, appended to"
                    f" {', '.join(tables)} at {last.attempt.start_time:%F %R} UTC, in a"
                    " run that did not end green."
                )
        return None

    def progress_to_resume(self, step: Step) -> PipelineProgress | None:
        """How far a failed pipeline came, if this run is to go on from there."""
        task = NotebookTask.of_step(step)
        last = self.records.last_run(task) if step.is_pipeline else None
        if last is None or last.day != self.request.day:
            return None
        is_wanted = (
            self.request.resumes
            or last.attempt.root_run_id == self.request.root_run_id
        )
        return last.facts.progress if is_wanted else None

    def _earlier_attempts(self, step: Step) -> Iterator[TaskAttempt]:
        """The attempts that a run now could repeat, newest first."""
        task = NotebookTask.of_step(step)
        last = None if step.takes_day else self.records.last_run(task)
        cut_short = []
        if last and last.day != self.request.day and _is_cut_short(last):
            cut_short.append(last)
        attempts = chain(
            cut_short,
            self.records.newest_first(task, self.request.day),
        )
        return (attempt for attempt in attempts if attempt.has_run)

    def changes_of(self, step: Step, earlier: TaskAttempt) -> list[Change]:
        """What an earlier attempt did to its tables.

        One that died could not record that, so it is given all that has happened since.
        """
        if earlier.has_died:
            before = versions_before(step, earlier)
            return changes_since(
                self.tables,
                step.reading,
                step.reading.writes,
                before,
            )
        return earlier.facts.changes or []

    def _appended(
        self,
        step: Step,
        earlier: TaskAttempt,
        changes: list[Change],
    ) -> list[Location]:
        """The tables that an earlier attempt appended to, and that still have those rows.

        Logs do not count.
        """
        if earlier.record.facts:
            tables = [
                change.table
                for change in changes
                if change.appended
                and self.tables.has(change.table, change.after)
                and not was_taken_out(self.tables, change)
            ]
        elif earlier.has_succeeded:
            # An earlier release recorded no changes, so the code must tell.
            wiped = step.reading.tables(*WIPING)
            tables = [
                table
                for table in step.reading.tables("append")
                if table not in wiped
            ]
        else:
            tables = []
        return [table for table in tables if table not in self.job.logs]

    def _is_wiped(
        self,
        table: Location,
        step: Step,
        earlier: TaskAttempt,
        yet_to_run: Collection[Step],
    ) -> bool:
        """Whether another notebook has replaced the table since, or is about to."""
        coming = upstream_of(step).intersection(yet_to_run)
        whole_steps = self.job.whole.steps if self.job.whole else []
        for other in (*self.job.steps, *whole_steps):
            wipes_it = table in other.reading.tables(*WIPING)
            # One that reads the table may have carried the rows over.
            reads_it = table in other.reading.tables("read")
            if reads_it or not wipes_it:
                continue
            if other in coming:
                return True
            last = self.records.last_run(NotebookTask.of_step(other))
            if last and last.attempt.id > earlier.attempt.id:
                changes = last.facts.changes or ()
                if any(
                    change.table == table and change.replaced
                    for change in changes
                ):
                    return True
        return False

    def _why_it_is_a_repeat(self, earlier: TaskAttempt) -> str | None:
        """The end of the refusal's sentence, or None if this run is no repeat of that attempt."""
        request = self.request
        when = f"{earlier.attempt.start_time:%F %R} UTC"
        # A re-execution copies the run's tags, so there the tag is no choice of the
        # user's.
        if earlier.attempt.root_run_id == request.root_run_id:
            return f"at {when}, in an earlier try of this run"
        if request.is_forced:
            return None
        if _is_cut_short(earlier):
            return f"at {when}, and was interrupted"
        if request.day:
            return f"for {request.day} already, at {when}"
        night = self.records.nights.get(earlier.facts.night or 0)
        if night is None or night.run_id != earlier.attempt.run_id:
            return None
        if request.is_by_hand and not self.records.is_settled(night):
            return f"at {when}, in a run that did not end green"
        return None


def _is_cut_short(attempt: TaskAttempt) -> bool:
    return attempt.has_died or attempt.facts.was_interrupted
