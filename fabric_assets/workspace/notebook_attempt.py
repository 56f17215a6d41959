"""One attempt at one notebook: runs it, sees what it wrote, and keeps the record."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import polars as pl

from fabric_assets.checks.tables import TableShape, shape_of
from fabric_assets.dagster_internals import StepContext
from fabric_assets.engines.owner import Owner
from fabric_assets.engines.runner import INTERRUPTS, Compute
from fabric_assets.errors import (
    ChoiceNeeded,
    DataError,
    FabricAssetsError,
    JobFailed,
    kind_of,
    summary,
)
from fabric_assets.ids import fingerprint, new_token
from fabric_assets.lakehouse.catalog import files_hold_plain_rows, logged_files
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.notebook import (
    Notebook,
    Writes,
    plain_values,
)
from fabric_assets.project.steps import Step
from fabric_assets.publish.attempts import Figures, Status
from fabric_assets.workspace.changes import (
    COMMIT_MARK,
    Change,
    changes_since,
    restore,
    why_not_restore,
)
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.records import AttemptFacts, TaskAttempt
from fabric_assets.workspace.repeats import (
    ADVICE,
    may_append_unseen,
    versions_before,
)
from fabric_assets.workspace.run import WorkspaceRun
from fabric_assets.workspace.specs import USUAL
from fabric_assets.workspace.table_checks import UNREADABLE, TableVerdict
from fabric_assets.workspace.tables import (
    Tables,
    Version,
    Versions,
    changed_rows,
)
from fabric_assets.workspace.tasks import NotebookTask
from fabric_assets.workspace.writes import (
    SeenWrites,
    Unwritten,
    unwritten_tables,
)

_COUNTS_KEPT = 7  # a week of row counts, against which the next is judged


@dataclass
class NotebookReport:
    """What became of one notebook, and of its tables."""

    attempt_id: str
    error: FabricAssetsError | None = None  # why the attempt failed
    # The notebook ran to its end, whatever its checks said.
    has_ended_itself: bool = False
    is_restored: bool = False
    may_retry: bool = False
    notes: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    versions: Versions = field(default_factory=dict)
    row_counts: dict[Location, dict[str, int]] = field(default_factory=dict)
    shapes: dict[Location, TableShape] = field(default_factory=dict)
    unwritten: dict[Location, Unwritten] = field(default_factory=dict)
    # With `on_failure: restore`.
    verdicts: dict[Location, TableVerdict] = field(default_factory=dict)


def measure_table(
    tables: Tables,
    table: Location,
    version: Version,
    earlier: TableShape,
    counts: list[int],
) -> TableShape:
    """Reads a table's columns and row count, and notes what is unusual about them.

    `earlier` and `counts` are what it is compared with. A table that cannot be read is
    only unusual, since Spark may well read it.
    """
    try:
        count = None
        # To count a table with mapped columns, as a Warehouse's, Polars would read
        # through it.
        if not files_hold_plain_rows(tables.open(table, version)):
            count = logged_shape(tables, table, version, with_count=True).rows
        return shape_of(
            tables.scan(table, version),
            earlier.columns,
            counts,
            count,
        )
    except UNREADABLE as error:
        return TableShape(
            oddities=[f"It cannot be read to check it. {summary(error)}"],
        )


def logged_shape(
    tables: Tables,
    table: Location,
    version: Version,
    *,
    with_count: bool,
) -> TableShape:
    """What a table's log says of one version. It reads no rows."""
    with suppress(Exception):  # then there is nothing to compare with
        delta = tables.open(table, version)
        delta.load_as_version(version.number)
        columns = {
            name: str(kind) for name, kind in pl.Schema(delta.schema()).items()
        }
        files = logged_files(delta) if with_count else []
        is_exact = all(
            file.rows is not None and not file.deletions for file in files
        )
        rows = sum(file.rows or 0 for file in files) if is_exact else None
        return TableShape(columns, rows)
    return TableShape()


class NotebookAttempt:
    """Runs one notebook once, checks what it wrote, and records the attempt."""

    def __init__(
        self,
        context: StepContext,
        run: WorkspaceRun,
        night: Night,
        step: Step,
    ) -> None:
        self._context = context
        self._run = run
        self._night = night
        self._step = step
        self._task = NotebookTask.of_step(step)
        self._job = run.workspace.job
        self._target = run.workspace.target
        self._tables = run.tables
        self._attempts = run.records.attempts(self._task)
        self._facts = AttemptFacts()
        self._before: Versions = {}
        self._marks: set[str] = set()  # that its commits may bear
        self._may_start = True
        self._writes: Writes | None = None

    def make(self) -> NotebookReport:
        """Makes the attempt, and returns its report, which holds the error if it failed.

        Raises only if it is refused or interrupted, or if nothing can be recorded.
        """
        self._prepare()
        earlier_shapes = {
            table: logged_shape(
                self._tables,
                table,
                version,
                with_count=str(table) not in self._facts.counts,
            )
            for table, version in self._before.items()
        }
        self._begin()
        report = NotebookReport(self._attempt.id)
        try:
            self._execute(report)
            seen = self._seen_writes()
            self._note_changes(report, seen)
            if report.has_ended_itself:
                self._judge(report, seen, earlier_shapes)
            if report.error:
                self._handle_failure(report, seen)
        except INTERRUPTS:
            self._facts.was_interrupted = True
            self._facts.may_have_appended_unseen = may_append_unseen(self._step)
            self._note_changes(report, SeenWrites())
            self._end("cancelled", "The run was terminated.")
            raise
        except Exception as error:
            # A fault of storage. With no changes recorded, it counts as interrupted.
            self._facts.changes = None
            self._end("failed", error)
            raise
        self._end(
            "failed" if report.error else "succeeded",
            report.error,
            report,
        )
        return report

    def _prepare(self) -> None:
        """Deals with an interrupted attempt, and refuses what would append twice."""
        self._attempts.close_dead(self._context.instance)
        last = self._run.records.last_run(self._task)
        refusal = self._run.guard.refusal(self._step)
        is_cut_short = last and (last.has_died or last.facts.was_interrupted)
        if last:
            self._facts.counts = last.facts.counts
        if last and last.has_died and self._target.jobs_outlive_their_step:
            # Its job may be there still. Then that is followed, and its writes are this
            # attempt's.
            if last.day == self._night.day:
                self._before = versions_before(self._step, last)
                self._marks = set(filter(None, [last.attempt.job_token]))
                self._may_start = refusal is None
                return
        elif last and is_cut_short and self._step.restores and self._undo(last):
            refusal = None
        if refusal:
            raise ChoiceNeeded(f"{refusal} It was not run again. {ADVICE}")
        self._before = self._tables.versions(self._step.reading.writes)

    def _undo(self, interrupted: TaskAttempt) -> bool:
        """Restores what an interrupted attempt wrote. Returns whether that was done."""
        changes = self._without_logs(
            self._run.guard.changes_of(self._step, interrupted),
        )
        marks = set(filter(None, [interrupted.attempt.job_token]))
        if why_not_restore(self._tables, self._step, changes, marks):
            return False
        if not changes or restore(self._tables, changes):
            return False
        self._facts.restored_attempt = interrupted.attempt.id
        self._context.log.info(
            f"Undid what {self._step.name} wrote before it was interrupted.",
        )
        return True

    def _begin(self) -> None:
        """Records that the attempt has started, with its tables' versions."""
        self._facts.before = {
            str(table): version for table, version in self._before.items()
        }
        attempt = self._run.records.new_attempt(
            self._task,
            self._night,
            new_token(),
            self._facts,
        )
        attempt.owner = Owner.current(
            attempt.run_id,
            self._target.spark.time_limit,
        )
        attempt.cost_tags = self._target.spark.compute.cost_tags
        attempt.forced = self._run.request.is_forced
        self._attempt = attempt
        self._record = attempt.days[self._night.day]
        self._record.settings_version = self._step.code_version
        self._facts = AttemptFacts.model_validate(self._record.facts)
        self._attempts.save(attempt, "started")

    def _execute(self, report: NotebookReport) -> None:
        """Runs the notebook, and puts its duration and any error in the report."""
        name = self._step.name
        started = time.monotonic()
        try:
            self._run_notebook(report)
            report.has_ended_itself = True
        except FabricAssetsError as error:
            if not str(error).startswith(name):
                error.args = (f"{name}: {error}",)
            report.error = error
            self._attempt.links |= error.links
        report.metadata["duration_seconds"] = round(
            time.monotonic() - started,
            1,
        )

    def _notebook(self, names: list[str]) -> Notebook:
        """The step's notebook, made ready to take parameters of these names."""
        project = self._job.project
        notebook = project.folder.notebook(project.item(self._step.entry.path))
        # As a pipeline does, it passes values even to a notebook without a parameter
        # cell.
        notebook = notebook.with_parameter_names(names) if names else notebook
        shows_append = bool(self._step.reading.places("append"))
        appends = shows_append or may_append_unseen(self._step)
        return replace(notebook, appends=appends, watches_writes=True)

    def _run_notebook(self, report: NotebookReport) -> None:
        """Claims a job on the target, runs the notebook in it, and records the job's figures."""
        attempt = self._attempt
        day = self._night.day
        values = plain_values(self._step.arguments_on(day))
        notebook = self._notebook(list(values)).for_parameters(values)
        scope = f"workspace/{self._step.entry.path}/{day}"
        work = fingerprint(scope, notebook, values)
        with self._target.claim(self._context, scope, work) as job:
            attempt.job_token = job.token
            self._marks.add(job.token)
            compute = Compute()
            if self._step.restores:
                # So that the mark outlasts a crash.
                self._attempts.save(attempt, "submitted")
                compute = Compute(spark_properties={COMMIT_MARK: job.token})
            try:
                notebook = replace(notebook, may_start=self._may_start)
                outcome = self._target.run(job, notebook, values, compute)
            finally:
                self._writes = job.writes
        report.metadata |= {
            name: value
            for name, value in outcome.metadata.items()
            if "seconds" not in name
        }
        attempt.job_id = outcome.job_id
        attempt.links = dict(outcome.links)
        attempt.queued_seconds = outcome.queued_seconds
        attempt.running_seconds = outcome.running_seconds
        attempt.core_seconds = outcome.core_seconds

    def _seen_writes(self) -> SeenWrites:
        """The writes that the notebook was seen to make while it ran."""
        project = self._job.project
        reading = self._step.reading
        if self._writes is None:
            return SeenWrites(is_complete=False)
        notebook = project.folder.notebook(project.item(self._step.entry.path))
        seen = SeenWrites.of(
            self._writes,
            project.folder.names(notebook),
            self._target.as_address,
        )
        if not self._target.sees_every_write:
            seen.is_complete &= not reading.children
            # The error of an SQL cell cannot be caught, so one that was sure to run has
            # finished.
            sql_cells = {
                cell.origin for cell in notebook.cells if cell.magic == "sql"
            }
            for table in reading.always_fills:
                cells = {effect.cell for effect in reading.changes_of(table)}
                if cells & sql_cells:
                    seen.finished.setdefault(table, True)
        return seen

    def _note_changes(self, report: NotebookReport, seen: SeenWrites) -> None:
        """Records what became of each table, also of those that the code did not show."""
        expected = self._step.reading.writes
        others = [table for table in seen.finished if table not in expected]
        for table in others:
            if version := self._tables.version(
                table,
                at=self._attempt.start_time,
            ):
                self._before[table] = version
        tables = [*expected, *others]
        changes = changes_since(
            self._tables,
            self._step.reading,
            tables,
            self._before,
        )
        self._facts.changes = changes
        report.versions = self._tables.versions(tables)
        report.notes += (
            f"{self._step.name} wrote {change.table}, which its code did not show."
            for change in changes
            if change.table in others and change.table not in self._job.logs
        )

    def _judge(
        self,
        report: NotebookReport,
        seen: SeenWrites,
        earlier_shapes: dict[Location, TableShape],
    ) -> None:
        """Checks the tables of a notebook that ran to its end, and reports any fault."""
        step = self._step
        changes = self._facts.changes or []
        caught = [
            table
            for table, has_finished in seen.finished.items()
            if not has_finished
        ]
        expected = dict.fromkeys([*step.reading.writes, *caught])
        tables = [table for table in expected if table not in self._job.logs]
        committed = [change.table for change in changes if change.is_write]
        report.unwritten = unwritten_tables(
            step,
            tables,
            seen,
            committed,
            existing=report.versions,
        )
        self._facts.unwritten = {
            str(table): unwritten.message
            for table, unwritten in report.unwritten.items()
        }

        for change in changes:
            commits = self._tables.commits(
                change.table,
                change.before,
                change.after,
            )
            report.row_counts[change.table] = changed_rows(commits)
        for table in self._tables_to_measure():
            if table in report.versions:
                self._measure(
                    report,
                    table,
                    earlier_shapes.get(table, TableShape()),
                )
            if step.restores and table in self._run.checks.rules:
                report.verdicts[table] = self._run.checks.judge(
                    table,
                    self._night.day,
                )

        faults = [
            unwritten.message
            for unwritten in report.unwritten.values()
            if unwritten.is_fault
        ]
        faults += filter(
            None,
            (verdict.fault for verdict in report.verdicts.values()),
        )
        if faults:
            report.error = DataError(" ".join(faults))
        for table, verdict in report.verdicts.items():
            if not faults and self._job.owners.get(table) is step:
                self._run.checks.record(table, self._night, verdict)

    def _tables_to_measure(self) -> list[Location]:
        return self._job.written_by(self._step)

    def _measure(
        self,
        report: NotebookReport,
        table: Location,
        earlier: TableShape,
    ) -> None:
        """Adds a table's shape to the report, and its row count to the record."""
        name = str(table)
        counts = self._facts.counts.get(name, [])
        if not counts and earlier.rows:
            counts = [earlier.rows]
        shape = measure_table(
            self._tables,
            table,
            report.versions[table],
            earlier,
            counts,
        )
        # It is not yet as it is meant to be.
        if self._job.writers_after(self._step, table):
            shape = replace(shape, oddities=())
        report.shapes[table] = shape
        if shape.rows is None:
            return
        written = report.row_counts.get(table, {})
        of_the_day = written.get("rows_inserted", 0) + written.get(
            "rows_updated",
            0,
        )
        self._facts.rows[name] = (
            of_the_day if self._step.takes_day else shape.rows
        )
        if table not in report.unwritten:
            self._facts.counts[name] = [*counts, shape.rows][-_COUNTS_KEPT:]

    def _handle_failure(self, report: NotebookReport, seen: SeenWrites) -> None:
        """Restores its tables if that is wanted, and decides whether another try is safe."""
        assert report.error
        step = self._step
        facts = self._facts
        changes = self._without_logs(facts.changes or [])
        facts.may_have_appended_unseen = (
            not seen.is_complete and may_append_unseen(step)
        )
        facts.was_interrupted = (
            not self._may_start and not report.has_ended_itself
        )
        if step.restores and changes:
            self._restore(report, changes)
        if report.is_restored:
            changes = []
            facts.changes = []
            facts.rows = {}

        would_append_again = (
            facts.may_have_appended_unseen
            or any(change.appended for change in changes)
            or any(
                not location.is_table
                for location in step.reading.places("append")
            )
        )
        if kind_of(report.error) == "transient":
            report.may_retry = not would_append_again
            if would_append_again:
                report.notes.append(
                    "It is not retried, because it would append again.",
                )
        if isinstance(report.error, JobFailed) and not self._may_start:
            report.may_retry = False

    def _restore(self, report: NotebookReport, changes: list[Change]) -> None:
        """Undoes the changes if they are all this attempt's own, and notes the outcome."""
        is_unmarked = (
            report.has_ended_itself and self._notebook([]).runs_without_spark
        )
        marks = None if is_unmarked else self._marks
        refusal = why_not_restore(self._tables, self._step, changes, marks)
        faults = [refusal] if refusal else restore(self._tables, changes)
        report.is_restored = not faults
        names = ", ".join(str(change.table) for change in changes)
        report.notes += faults or [f"Restored {names}."]

    def _without_logs(self, changes: list[Change]) -> list[Change]:
        return [
            change for change in changes if change.table not in self._job.logs
        ]

    def _end(
        self,
        status: Status,
        cause: Exception | str | None,
        report: NotebookReport | None = None,
    ) -> None:
        """Records the attempt's outcome, warnings and row count."""
        record = self._record
        record.status = status
        record.error = summary(cause) if isinstance(cause, Exception) else cause
        record.kind = kind_of(cause) if isinstance(cause, Exception) else None
        record.facts = self._facts.model_dump(mode="json")
        if report:
            record.note = " ".join(report.notes) or None
            record.warnings = {
                f"{USUAL} of {table}": f"{table}: {' '.join(shape.oddities)}"
                for table, shape in report.shapes.items()
                if shape.oddities and not report.is_restored
            }
        rows = self._facts.rows.values()
        record.figures = Figures(rows=sum(rows) if rows else None)
        self._attempt.end_time = datetime.now(UTC)
        self._attempts.save(self._attempt, "ended")
        if record.warnings:
            self._run.note_warnings()
