"""Checks a table against the user's schema, and records the verdict as an attempt."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import polars as pl

from fabric_assets.errors import AccessError, CapacityPaused, TransientError, summary
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.names import Place
from fabric_assets.project.job import Job
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.records import Facts, WorkspaceRecords
from fabric_assets.workspace.tables import Tables, Version
from fabric_assets.workspace.tasks import Task

if TYPE_CHECKING:
    from fabric_assets.checks.validation import Schema, Violation

# Polars reports some faults of a file by a panic, which is no Exception.
UNREADABLE = (Exception, pl.exceptions.PanicException)


@dataclass(frozen=True)
class SchemaVerdict:
    version: Version | None
    violation: "Violation | None" = None
    warning: str | None = None  # of the schema's checks that only warn

    @property
    def fault(self) -> str | None:
        return self.violation.message if self.violation else None


@dataclass(frozen=True)
class TableChecks:
    job: Job
    schemas: Mapping[Place, "Schema"]
    records: WorkspaceRecords
    tables: Tables

    def judge(self, table: Place, day: str) -> SchemaVerdict:
        """Judges the table as it is. What another red day wrote does not count against `day`."""
        from fabric_assets.checks.validation import Violation, violation, warning

        version = self.tables.version(table)
        if version is None:
            writers = (self.job.whole or self.job).writers.get(table, ())
            is_view = any(step.reading.makes_view(table) for step in writers)
            cause = "is a view, and only a table can be checked" if is_view else "does not exist"
            return SchemaVerdict(None, Violation.of_all_rows(f"{table} {cause}."))
        left_out = set(self._files_of_other_red_days(table, day))
        schema = self.schemas[table]
        try:
            rows = self.tables.scan(table, version, left_out)
            return SchemaVerdict(
                version, violation(schema, rows, name=str(table)), warning(schema, rows)
            )
        except (AccessError, CapacityPaused, TransientError):
            raise
        except UNREADABLE as error:
            message = f"{table} cannot be read to check it. {summary(error)}"
            return SchemaVerdict(version, Violation.of_all_rows(message))

    def _files_of_other_red_days(self, table: Place, day: str) -> Iterator[str]:
        task = Task.of_check(self.job, table)
        if not (task.takes_day and day):
            return
        red_days = {state.day for state in self.records.red_states(task)} - {day}
        changes = [
            change
            for step in (self.job.whole or self.job).writers.get(table, ())
            for red_day in red_days
            for attempt in self.records.newest_first(Task.of_step(step), red_day)
            for change in attempt.facts.changes or ()
            if change.table == table and self.tables.has(table, change.after)
        ]
        for change in changes:
            for commit in self.tables.commits(table, change.before, change.after):
                if commit.holds_only_own_rows:
                    yield from commit.added_files

    def record(self, table: Place, night: Night, verdict: SchemaVerdict) -> None:
        task = Task.of_check(self.job, table)
        if task.takes_day and not night.day:
            return  # a verdict on the whole table is no one day's
        attempt = self.records.new_attempt(task, night, new_token(), Facts(checked=verdict.version))
        record = attempt.days[night.day]
        record.status = "failed" if verdict.fault else "succeeded"
        record.error = verdict.fault
        record.kind = "data" if verdict.fault else None
        record.warnings = {f"schema of {table}": verdict.warning} if verdict.warning else {}
        attempt.end_time = datetime.now(UTC)
        self.records.attempts(task).file(attempt, "ended")

    def fault(self, table: Place, night: Night, day: str) -> str | None:
        """What is wrong with the table on that day. It is judged unless this night just did so."""
        last = self.records.last(Task.of_check(self.job, table), day)
        is_of_this_night = last and last.has_run and last.attempt.run_id == night.run_id
        if last and is_of_this_night and last.facts.checked == self.tables.version(table):
            return last.record.error
        verdict = self.judge(table, day)
        self.record(table, night.model_copy(update={"day": day}), verdict)
        return verdict.fault
