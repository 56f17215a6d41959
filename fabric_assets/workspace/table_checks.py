"""Checks a table against the user's schema and rules, and records the verdict as an attempt."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from typing import TYPE_CHECKING

import polars as pl

from fabric_assets.checks.rules import SCHEMA, Rule, Surroundings, TableRules
from fabric_assets.errors import (
    AccessError,
    CapacityPaused,
    SettingsError,
    TransientError,
    summary,
)
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.workspace.changes import Change
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.records import AttemptFacts, WorkspaceRecords
from fabric_assets.workspace.tables import Tables, Version
from fabric_assets.workspace.tasks import NotebookTask

if TYPE_CHECKING:
    from fabric_assets.checks.validation import Schema

# Polars reports some faults of a file by a panic, which is no Exception.
UNREADABLE = (Exception, pl.exceptions.PanicException)


@dataclass(frozen=True)
class CheckOutcome:
    fault: str | None = None  # a schema's may quote a value
    summary: str = ""  # the same without any
    failing_rows: int = 0
    examples: pl.DataFrame | None = None
    warning: str | None = None  # of a schema's checks that only warn


@dataclass(frozen=True)
class TableVerdict:
    version: Version | None
    outcomes: Mapping[str, CheckOutcome]  # by the name of the asset check

    @property
    def fault(self) -> str | None:
        faults = (outcome.fault for outcome in self.outcomes.values())
        return " ".join(dict.fromkeys(filter(None, faults))) or None

    @property
    def warning(self) -> str | None:
        return next(
            filter(
                None,
                (outcome.warning for outcome in self.outcomes.values()),
            ),
            None,
        )


@dataclass(frozen=True)
class TableChecks:
    """Runs the user's checks on tables, and records their verdicts."""

    job: WorkspaceJob
    rules: Mapping[Location, TableRules]
    # None for one who only judges whole tables.
    kept_records: WorkspaceRecords | None
    tables: Tables
    now: datetime | None = None  # by which `fresh` judges, if not the present

    @property
    def records(self) -> WorkspaceRecords:
        assert self.kept_records
        return self.kept_records

    def judge(self, table: Location, day: str) -> TableVerdict:
        """Judges the table as it is.

        What another red day wrote does not count against `day`.
        """
        rules = self.rules[table]
        version = self.tables.version(table)
        if version is None:
            writers = (self.job.whole or self.job).writers.get(table, ())
            is_view = any(step.reading.makes_view(table) for step in writers)
            cause = (
                "is a view, and only a table can be checked"
                if is_view
                else "does not exist"
            )
            missing = CheckOutcome(f"{table} {cause}.", f"{table} {cause}.")
            return TableVerdict(None, dict.fromkeys(rules.names, missing))

        left_out = set(self._files_of_other_red_days(table, day))

        @cache  # so that the rules share one reading of the table's log
        def rows_of(location: Location) -> pl.LazyFrame:
            if location == table:
                return self.tables.scan(table, version, without=left_out)
            other_version = self.tables.version(location)
            if other_version is None:
                raise SettingsError(f"{location} does not exist")
            return self.tables.scan(location, other_version)

        around = Surroundings(rows_of, self.now or datetime.now(UTC))
        judges = {}
        if rules.schema is not None:
            judges[SCHEMA] = partial(_by_schema, table, rules.schema, around)
        for rule in rules.rules:
            judges[rule.name] = partial(_by_rule, table, rule, around)
        outcomes = {
            name: _safely(table, judge) for name, judge in judges.items()
        }
        return TableVerdict(version, outcomes)

    def _files_of_other_red_days(
        self,
        table: Location,
        day: str,
    ) -> Iterator[str]:
        """Yields the data files that were written for other days whose check is red."""
        task = NotebookTask.of_check(self.job, table)
        if not (task.takes_day and day):
            return
        red_days = {state.day for state in self.records.red_states(task)} - {
            day,
        }
        changes: list[Change] = []
        for step in (self.job.whole or self.job).writers.get(table, ()):
            writer = NotebookTask.of_step(step)
            for red_day in red_days:
                for attempt in self.records.newest_first(writer, red_day):
                    changes += attempt.facts.changes or ()
        for change in changes:
            if change.table != table or not self.tables.has(
                table,
                change.after,
            ):
                continue
            for commit in self.tables.commits(
                table,
                change.before,
                change.after,
            ):
                if commit.holds_only_own_rows:
                    yield from commit.added_files

    def record(
        self,
        table: Location,
        night: Night,
        verdict: TableVerdict,
    ) -> None:
        task = NotebookTask.of_check(self.job, table)
        if task.takes_day and not night.day:
            return  # a verdict on the whole table is no one day's
        warnings = (
            {f"schema of {table}": verdict.warning} if verdict.warning else {}
        )
        facts = AttemptFacts(checked=verdict.version)
        self.records.note_check(task, night, facts, verdict.fault, warnings)

    def fault(self, table: Location, night: Night, day: str) -> str | None:
        """What is wrong with the table on that day.

        It is judged unless this night just did so.
        """
        last = self.records.last(NotebookTask.of_check(self.job, table), day)
        if last and last.has_run and last.attempt.run_id == night.run_id:
            is_unchanged = last.facts.checked == self.tables.version(table)
            if is_unchanged:
                return last.record.error
        verdict = self.judge(table, day)
        self.record(table, night.model_copy(update={"day": day}), verdict)
        return verdict.fault


def _safely(table: Location, judge: Callable[[], CheckOutcome]) -> CheckOutcome:
    """Runs a check. A table that cannot be read fails it, but a fault of the service raises."""
    try:
        return judge()
    except (AccessError, CapacityPaused, TransientError):
        raise
    except UNREADABLE as error:
        fault = f"{table} cannot be read to check it."
        return CheckOutcome(f"{fault} {summary(error)}", fault)


def _by_schema(
    table: Location,
    schema: "Schema",
    around: Surroundings,
) -> CheckOutcome:
    from fabric_assets.checks.validation import violation, warning

    rows = around.rows_of(table)
    breach = violation(schema, rows, name=str(table))
    if breach is None:
        return CheckOutcome(warning=warning(schema, rows))
    without_values = f"{table} failed `schema`: {breach.failing_rows:,} row(s)."
    return CheckOutcome(
        breach.message,
        without_values,
        breach.failing_rows,
        breach.sample,
    )


def _by_rule(table: Location, rule: Rule, around: Surroundings) -> CheckOutcome:
    breach = rule.breach(around.rows_of(table), around)
    if breach is None:
        return CheckOutcome()
    fault = f"{table} failed `{rule.title}`: {breach.message.rstrip('.')}."
    return CheckOutcome(fault, fault, breach.count, breach.examples)
