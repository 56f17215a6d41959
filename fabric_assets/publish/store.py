"""What a dataset keeps in a lakehouse, and the state of each of its days."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from deltalake.exceptions import DeltaError

from fabric_assets.config import Timing
from fabric_assets.engines.owner import Runs
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.delta_log import until_next_commit
from fabric_assets.lakehouse.files import STATE
from fabric_assets.lakehouse.ledger import Entry, Ledger, TableState, read_state
from fabric_assets.lakehouse.tables import Table
from fabric_assets.publish import job_status, migration
from fabric_assets.publish.attempts import (
    Attempt,
    Attempts,
    DayRecord,
    StoredFile,
)
from fabric_assets.publish.records import Records


@dataclass(frozen=True)
class DayInput:
    """What a day is made from."""

    version: str | None = None  # changes whenever the input does
    files: Sequence[StoredFile] = ()
    missing: str | None = None  # why the day cannot run
    holds_many_days: bool = False
    is_tracked: bool = True  # False if it can change while its version stays

    @property
    def modified(self) -> datetime | None:
        return max(
            (file.modified for file in self.files if file.modified),
            default=None,
        )


def note_inputs(attempt: Attempt, inputs: Mapping[str, DayInput]) -> None:
    """Records in the attempt what each day is made from."""
    for day, day_input in inputs.items():
        attempt.days[day].input_version = day_input.version
        attempt.inputs[day_input.version or ""] = list(day_input.files)


@dataclass(frozen=True)
class PublishedDays:
    """What each of a dataset's tables holds, in the order of their commits."""

    ledgers: Mapping[str, Ledger]

    @property
    def source(self) -> Ledger:
        """The first table's. The others are derived from it."""
        return next(iter(self.ledgers.values()))

    def published(self, day: str) -> Entry | None:
        """The day's entry, once the last table to commit holds the same attempt as the first."""
        first = self.source.get(day)
        last = list(self.ledgers.values())[-1].get(day)
        if first and last and first.attempt and first.attempt == last.attempt:
            return first
        return None

    def edited(self, day: str) -> list[str]:
        """The tables in which another tool has changed the day."""
        return [
            name
            for name, days in self.ledgers.items()
            if day in days and days[day].edited
        ]

    def behind(self, day: str) -> list[str]:
        """The tables that lack the day's source rows, or were made from others."""
        attempts = {
            name: days[day].attempt
            for name, days in self.ledgers.items()
            if day in days
        }
        source = self.source[day].attempt if day in self.source else ""
        return [name for name in self.ledgers if attempts.get(name) != source]

    def is_half_published(self, day: str) -> bool:
        """Whether the first table has the day, and the last has not caught up."""
        return day in self.source and not self.published(day)


@dataclass(frozen=True)
class DayState:
    """All that is known of one day: its input, what is published, and its last attempt."""

    input: DayInput
    published: Entry | None
    is_half_published: bool
    behind: list[str]  # tables
    edited: list[str]  # the tables in which another tool has changed the day
    # Of the last attempt that was to replace the day's source rows.
    last: DayRecord | None
    last_attempt: Attempt | None

    @property
    def is_sound(self) -> bool:
        """Whether it is published, and no later attempt at its input has failed."""
        return self.published is not None and not (
            self.last and self.last.status == "failed"
        )

    @property
    def has_failed(self) -> bool:
        """Whether its last attempt failed, or left its tables at odds with one another."""
        return self.is_half_published or (
            self.last is not None and self.last.status == "failed"
        )

    @property
    def is_current(self) -> bool:
        """Whether it is published, and its input as it is now has had its turn."""
        if self.published is None:
            return False
        if self.input.version == self.published.input_version:
            return True
        if self.last is None or self.last.status != "kept":
            return False
        return self.last.input_version == self.input.version


@dataclass(frozen=True)
class Store(Records):
    """The records of a dataset that publishes its tables day by day, and those tables."""

    settings_version: str | None = field(default=None, compare=False)

    @property
    def attempts(self) -> Attempts:
        return self.attempts_of(self.own_folder)

    def upgrade(self, *, take_over: bool = False) -> None:
        """Brings what an earlier release stored up to date.

        Raises if a table is another's.
        """
        for table in self.tables:
            if table.name == self.status.name:
                raise SettingsError(
                    f"{table.name} is the table of attempts. Use another name.",
                )
            migration.settle_owner(
                table,
                partial(self._published, table),
                take_over=take_over,
            )
        # A damaged job_status is made anew at its next change.
        with suppress(DeltaError):
            migration.upgrade_table(
                self.status,
                lambda _: migration.Upgrade(columns=job_status.COLUMNS),
            )
            migration.settle_owner(
                self.status,
                lambda ledger: not ledger,
                take_over=False,
            )

    def _published(self, table: Table, ledger: Ledger) -> bool:
        """Whether this dataset published the newest day of a table that names no owner."""
        return self._notebook_attempt(table, ledger) is None

    def _notebook_attempt(self, table: Table, ledger: Ledger) -> Attempt | None:
        """The attempt that published the table's newest day, if a notebook asset made it."""
        if not ledger:
            return None
        day = max(ledger, key=lambda day: ledger[day].attempt)
        records = Attempts(
            self.lakehouse,
            f"{STATE}/attempts/{table.name}",
        ).covering([day])
        return next(
            (
                attempt
                for attempt in records
                if attempt.id == ledger[day].attempt
            ),
            None,
        )

    def inputs(self, days: Sequence[str]) -> Mapping[str, DayInput]:
        """What each day would be made from now. A dataset with an input overrides this."""
        return dict.fromkeys(days, DayInput())

    def state_of(self, table: Table) -> TableState | None:
        """A table's present snapshot and ledger, or None if it does not exist yet."""
        snapshot = table.snapshot()
        return None if snapshot is None else read_state(table, snapshot)

    def published_days(self) -> PublishedDays:
        return PublishedDays(
            {table.name: self._ledger(table) for table in self.tables},
        )

    def _ledger(self, table: Table) -> Ledger:
        def read() -> tuple[Ledger, bool]:
            state = self.state_of(table)
            return (state.ledger, state.is_recorded) if state else ({}, False)

        # After another tool's commit, the answer depends on data files too.
        return until_next_commit(
            table,
            "ledger",
            read,
            lambda answer: answer[1],
        )[0]

    def states(self, days: Sequence[str]) -> dict[str, DayState]:
        live = self.published_days()
        inputs = self.inputs(days)
        attempts = self.attempts.covering(days)
        last = {
            day: attempt
            for attempt in attempts
            for day in attempt.days
            if attempt.input_was_tried(day)
        }
        return {
            day: DayState(
                inputs[day],
                live.published(day),
                live.is_half_published(day),
                live.behind(day),
                live.edited(day),
                last[day].days[day] if day in last else None,
                last.get(day),
            )
            for day in days
        }

    def refresh_status(
        self,
        days: Collection[str],
        label: Mapping[str, str] = {},
    ) -> job_status.StatusRows:
        """Writes these days' rows of `job_status` again, from the attempts."""
        shared = self.attempts_of(None)
        return job_status.refresh(
            self.status,
            self.attempts.covering,
            shared,
            days,
            label,
        )

    def attempts_of_runs(
        self,
        run_ids: Collection[str],
        days: Collection[str],
    ) -> list[Attempt]:
        return [
            attempt
            for attempt in self.attempts.covering(days)
            if attempt.run_id in run_ids
        ]

    def running_attempts(self) -> list[Attempt]:
        return self.attempts.unfinished()

    def recovered_days(self, failed_at: Mapping[str, datetime]) -> list[str]:
        """A day has recovered when it is published, and its input has had a good run."""
        attempts = self.attempts.covering(failed_at.keys())
        last = {
            day: attempt
            for attempt in attempts
            for day in attempt.days
            if day in failed_at
        }
        failed_loads = {
            day: record.status == "failed"
            for attempt in attempts
            for day, record in attempt.days.items()
            if attempt.input_was_tried(day)
        }
        ended_well = [
            day
            for day, attempt in last.items()
            if attempt.days[day].status in ("succeeded", "kept")
            and not failed_loads.get(day)
            and attempt.end_time
            and attempt.end_time > failed_at[day]
        ]
        return (
            sorted(filter(self.published_days().published, ended_well))
            if ended_well
            else []
        )

    def why_late(self, day: str, timing: Timing) -> str | None:
        state = self.states([day])[day]
        # When today is refreshed, what is published may be only part of the day.
        if state.is_current or (state.published and not timing.refresh_today):
            return None
        return (
            state.input.missing
            or "Its run has not finished, or none was started."
        )

    def close_dead_attempts(self, instance: Runs | None) -> int:
        dead = self.attempts.close_dead(instance)
        if dead:
            self.refresh_status(
                {day for attempt in dead for day in attempt.days},
            )
        return len(dead)
