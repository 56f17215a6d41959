"""One attempt at a pipeline that is one step, on this machine."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import dagster as dg

from fabric_assets.engines.local.resource import LocalJob
from fabric_assets.errors import NotebookError, SettingsError
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.folder import Item
from fabric_assets.notebook_source.redaction import without_secrets
from fabric_assets.pipelines.interpreter import PipelineInterpreter
from fabric_assets.pipelines.results import ActivityRun, PipelineRun
from fabric_assets.pipelines.working import LocalWorker
from fabric_assets.project.analysis.effects import Effect
from fabric_assets.project.manifest import PipelineEntry
from fabric_assets.project.notebooks import NotebookReader
from fabric_assets.project.outside import CONTROL_FLOW
from fabric_assets.project.revealed import revealed_file, save_revealed
from fabric_assets.workspace.changes import changes_since
from fabric_assets.workspace.notebook_attempt import (
    NotebookAttempt,
    NotebookReport,
)
from fabric_assets.workspace.records import PipelineProgress, slowest
from fabric_assets.workspace.sites import LocalTarget
from fabric_assets.workspace.writes import SeenWrites, unwritten_tables

_FAILURES_NAMED = 5


@dataclass
class _Worker(LocalWorker):
    """Keeps track of what is written and done, and does not do again what is done already."""

    attempt: "PipelineAttempt" = field(kw_only=True)
    progress: PipelineProgress = field(kw_only=True)
    earlier: PipelineProgress | None = field(kw_only=True)
    # By the activity that is running.
    written: dict[Location, bool] = field(default_factory=dict)
    was_done_before: bool = False
    # The tables and Copy sinks that have been written, and those of them that a failure
    # came after.
    outputs_so_far: set[Location | str] = field(default_factory=set)
    left_for_a_failure: set[Location | str] = field(default_factory=set)

    def run_notebook(
        self,
        key: str,
        item: Item,
        arguments: dict[str, Any],
        time_limit: timedelta,
    ) -> dict[str, Any]:
        run = super().run_notebook
        return self._once(key, lambda: run(key, item, arguments, time_limit))

    def run_on_data(
        self,
        key: str,
        kind: str,
        settings: dict[str, Any],
    ) -> dict[str, Any]:
        run = super().run_on_data
        output = self._once(key, lambda: run(key, kind, settings))
        if kind == "copy" and not self.written and not self.was_done_before:
            self._note_output(
                fingerprint(settings.get("sink")),
                is_replaced=True,
            )
        return output

    def _once(
        self,
        key: str,
        work: Callable[[], dict[str, Any]],
    ) -> dict[str, Any]:
        """Does an activity's work, unless the run that is resumed has its output already.

        It also notes whether this run could be resumed in its turn.
        """
        if self.earlier and key in self.earlier.outputs:
            self.was_done_before = True
            self.progress.outputs[key] = self.earlier.outputs[key]
            return self.earlier.outputs[key]
        started = datetime.now(UTC)
        self.written = {}
        try:
            output = self.progress.outputs[key] = work()
        except BaseException:
            if self.attempt.has_appended(self.written, started):
                self.progress.is_resumable = False
            self.left_for_a_failure |= self.outputs_so_far
            raise
        finally:
            self.attempt.seen.finished |= self.written
        for table in self.written:
            is_at_risk = table in self.left_for_a_failure
            self._note_output(
                table,
                is_replaced=is_at_risk
                and self.attempt.has_replaced(table, started),
            )
        return output

    def _note_output(
        self,
        target: Location | str,
        *,
        is_replaced: bool,
    ) -> None:
        """Notes that a table or a Copy's sink was written.

        A failed turn of a loop cannot be resumed once the next has replaced what it staged.
        """
        self.outputs_so_far.add(target)
        if is_replaced and target in self.left_for_a_failure:
            self.progress.is_resumable = False

    def note_write(self, table: Location, has_finished: bool) -> None:
        self.written[table] = has_finished

    def after_notebook(
        self,
        item: Item,
        values: dict[str, Any],
        job: LocalJob,
        *,
        has_succeeded: bool,
    ) -> None:
        self.written = self.attempt.writes_of(
            item,
            values,
            job,
            has_succeeded=has_succeeded,
        )

    def show_end(self, run: ActivityRun) -> None:
        if self.was_done_before:
            run.not_run = "it succeeded in the run that is resumed"
        super().show_end(run)
        self.attempt.report_tables(run, self.written)
        self.written = {}
        self.was_done_before = False


class PipelineAttempt(NotebookAttempt):
    """Runs a pipeline in the local interpreter, going on from its failure when it resumes."""

    seen: SeenWrites

    def _prepare(self) -> None:
        self._earlier = self._run.guard.progress_to_resume(self._step)
        self.seen = SeenWrites()
        self._reader = NotebookReader(self._job.project)
        # Of notebooks that succeeded, and lost a write.
        self._faults: dict[Location, str] = {}
        super()._prepare()

    def _run_notebook(self, report: NotebookReport) -> None:
        """Runs the pipeline here, and keeps its progress if it fails and can be resumed."""
        target = self._target
        entry = self._step.entry
        project = self._job.project
        assert isinstance(target, LocalTarget)
        assert isinstance(entry, PipelineEntry)
        earlier = self._earlier
        day = self._night.day
        at = earlier.at if earlier else self._run.request.at
        arguments = self._step.arguments_on(day)
        progress = PipelineProgress(
            at=at or datetime.now(UTC),
            parameters=fingerprint(arguments),
        )
        if earlier and earlier.parameters != progress.parameters:
            self._facts.progress = earlier
            raise SettingsError(
                f"{entry.name} failed with other parameters. Give the same --param to"
                " resume it.",
            )
        worker = _Worker(
            project,
            target.onelake,
            target.job(self._context),
            target.show_activity or self._context.log.info,
            target.spark.compute,
            at,
            day,
            attempt=self,
            progress=progress,
            earlier=earlier,
        )
        interpreter = PipelineInterpreter(
            project,
            self._job.manifest,
            worker,
            at,
        )
        try:
            result = interpreter.run(entry, arguments)
        finally:
            report.notes += dict.fromkeys(worker.warnings)
            self._facts.progress = (
                progress if progress.is_resumable and not self._faults else None
            )
        seconds: dict[str, float] = defaultdict(float)
        for run in result.activities:
            if run.type.lower() not in CONTROL_FLOW:
                seconds[run.name] += run.seconds
        self._facts.slowest = slowest(seconds)
        if result.cause:
            raise _failure_of(result)
        self._facts.progress = None
        report.notes += _notes_on(result)

    def writes_of(
        self,
        item: Item,
        values: dict[str, Any],
        job: LocalJob,
        *,
        has_succeeded: bool,
    ) -> dict[Location, bool]:
        """The tables that a notebook activity wrote, each with whether its write finished.

        A write that the notebook lost without failing is kept as a fault, until it is redone.
        """
        folder = self._job.project.folder
        names = folder.names(folder.notebook(item))
        seen = SeenWrites.of(job.writes, names, self._target.as_address)
        self.seen.is_complete &= seen.is_complete
        if has_succeeded:
            reading = self._reader.read(item, values)
            as_step = replace(
                self._step,
                entry=self._job.manifest.notebook_at[folder.path_of(item)],
            )
            as_step.reading = reading
            candidates = {*reading.writes, *seen.finished}
            tables = [
                table for table in candidates if table not in self._job.logs
            ]
            unwritten_by_table = unwritten_tables(
                as_step,
                tables,
                seen,
                committed=(),
                existing=self._tables.versions(tables),
            )
            for table, unwritten in unwritten_by_table.items():
                if unwritten.is_fault:
                    self._faults[table] = unwritten.message
        for table, has_finished in seen.finished.items():
            if has_finished:
                self._faults.pop(table, None)
        return seen.finished

    def has_appended(
        self,
        written: dict[Location, bool],
        since: datetime,
    ) -> bool:
        """Whether rows were appended to these tables since then, or may have been unseen."""
        tables = [table for table in written if table not in self._job.logs]
        versions = {
            table: self._tables.version(table, at=since) for table in tables
        }
        before = {
            table: version for table, version in versions.items() if version
        }
        changes = changes_since(
            self._tables,
            self._step.reading,
            tables,
            before,
        )
        return not self.seen.is_complete or any(
            change.appended for change in changes
        )

    def has_replaced(self, table: Location, since: datetime) -> bool:
        """Whether a write since then may have replaced the table's rows. A log's never does."""
        if table in self._job.logs:
            return False
        return not (
            self.seen.is_complete and self.has_appended({table: True}, since)
        )

    def report_tables(
        self,
        run: ActivityRun,
        written: dict[Location, bool],
    ) -> None:
        """Logs an observation of each table that an activity wrote, as that activity ends.

        The tables are materialised and checked when the pipeline ends.
        """
        specs = self._run.workspace.specs
        for table, has_finished in written.items():
            if has_finished and table in specs.made:
                about = f"Written by {run.pipeline}/{run.name}."
                observation = dg.AssetObservation(
                    specs.key(table),
                    about,
                    partition=self._night.day or None,
                )
                self._context.log_event(observation)

    def _seen_writes(self) -> SeenWrites:
        """The writes that finished, and those that a notebook lost without failing.

        A write that failed in a failed activity is the pipeline's to handle.
        """
        finished = {
            table: True
            for table, has_finished in self.seen.finished.items()
            if has_finished
        }
        return SeenWrites(
            finished | dict.fromkeys(self._faults, False),
            self.seen.is_complete,
        )

    def _note_changes(self, report: NotebookReport, seen: SeenWrites) -> None:
        """Records what became of each table that any of the activities tried to write.

        `seen` holds only the writes that count for the verdict, so it is not used here.
        """
        every_tried_table = SeenWrites(dict.fromkeys(self.seen.finished, True))
        notes = list(report.notes)
        super()._note_changes(report, every_tried_table)
        # That warns of each table that the code does not show, which in a pipeline is usual.
        report.notes = notes
        self._remember_revealed_tables(report)

    def _remember_revealed_tables(self, report: NotebookReport) -> None:
        """Saves the tables that only a run shows, so that `plan` and the graph have them.

        Lineage needs to know only whether a write appends. Any other counts as a merge.
        """
        entry = self._step.entry
        target = self._target
        assert isinstance(entry, PipelineEntry)
        assert isinstance(target, LocalTarget)
        kept = [
            effect
            for effect in entry.revealed
            if effect.place in report.versions
        ]
        new = [
            Effect(
                "append" if change.appended else "merge",
                change.table,
                entry.name,
            )
            for change in self._facts.changes or ()
            if change.table not in self._step.reading.writes
        ]
        if fingerprint([*kept, *new]) != fingerprint(list(entry.revealed)):
            file = revealed_file(target.onelake, self._job.project.folder.path)
            save_revealed(file, entry.path, [*kept, *new])
        self._new_tables = [
            effect.place
            for effect in new
            if effect.place and effect.place not in self._job.logs
        ]

    def _tables_to_measure(self) -> list[Location]:
        return [*super()._tables_to_measure(), *self._new_tables]

    def _judge(
        self,
        report: NotebookReport,
        seen: SeenWrites,
        *rest: Any,
    ) -> None:
        if self._earlier:  # what the resumed run wrote counts
            seen.finished |= {
                table: True
                for table in report.versions
                if table not in self._faults
            }
        super()._judge(report, seen, *rest)
        if report.error and self._faults:
            report.error.args = (" ".join(self._faults.values()),)

    def _handle_failure(self, report: NotebookReport, seen: SeenWrites) -> None:
        super()._handle_failure(report, seen)
        report.may_retry = False  # its activities have retries of their own


def _failure_of(result: PipelineRun) -> NotebookError:
    """Names what decided the outcome, then the other failures, which may be its cause."""
    assert result.cause
    messages = [result.cause.failure, *(run.failure for run in result.failures)]
    failures = list(dict.fromkeys(messages))
    lines = failures[:_FAILURES_NAMED]
    if len(failures) > _FAILURES_NAMED:
        lines.append(f"And {len(failures) - _FAILURES_NAMED} more.")
    detail = next((run.detail for run in result.failures if run.detail), "")
    return NotebookError(without_secrets("\n".join(lines)), detail=detail)


def _notes_on(result: PipelineRun) -> list[str]:
    """Notes on a run that succeeded: the failures that it handled, and what was not run."""
    handled = [
        f"{run.failure} The pipeline handled that." for run in result.failures
    ]
    not_run = [
        f"{run.pipeline}/{run.name}"
        for run in result.activities
        if run.not_run
        and not run.not_run.startswith(("it is inactive", "it succeeded"))
    ]
    listed = (
        [f"Not run here: {', '.join(dict.fromkeys(not_run))}."]
        if not_run
        else []
    )
    return list(map(without_secrets, [*handled[:_FAILURES_NAMED], *listed]))
