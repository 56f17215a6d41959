"""A table's ledger: which attempt each day's rows came from, and whether others have edited them.

Each of our commits writes a new ledger file and names it in Delta's `txn` action, so
the two change together. That action survives OPTIMIZE, VACUUM and checkpoints, and it
serves for empty days too.
"""

import gzip
import hashlib
import json
import random
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from datetime import date
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

import polars as pl
from deltalake import DeltaTable, Transaction

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.columns import column_types, polars_schema
from fabric_assets.lakehouse.days import DAY, NO_DAY
from fabric_assets.lakehouse.delta_log import read_commits
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.tables import LEDGERS, DataFile, Table, by_day

APP_ID = "fabric-assets"
_CHUNK_ROWS = 2_000_000
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class Entry:
    """What a table holds for one day."""

    # The attempt that made the day's source rows; tables that agree have the same.
    attempt: str
    rows: int = 0
    input_version: str | None = None
    settings_version: str | None = None
    # The JSON of its writer's own model.
    facts: Mapping[str, Any] = field(default_factory=dict)
    digest: str | None = None  # of the rows, where days share files
    edited: bool = False  # by another tool, since we published it
    is_sample: bool = False  # made from sample data


Ledger = Mapping[str, Entry]


@dataclass(frozen=True)
class TableState:
    """One snapshot of a table, with its ledger brought up to date."""

    table: Table
    snapshot: DeltaTable
    ledger: Ledger
    # False if other tools have committed since the ledger was written.
    is_recorded: bool

    @cached_property
    def files(self) -> list[DataFile]:
        return self.table.live_files(self.snapshot)

    @cached_property
    def files_by_day(self) -> dict[str, list[DataFile]]:
        """Each day's files, in a table that is partitioned by day."""
        return by_day(self.files)

    @cached_property
    def schema(self) -> pl.Schema:
        return polars_schema(column_types(self.snapshot))

    def rows_of(self, days: Collection[str]) -> pl.LazyFrame:
        """The rows of these days, in a table whose days share files."""
        scan = self.table.scan(
            [file for file in self.files if file.may_hold(days)],
            self.schema,
        )
        return scan.drop("_path").filter(is_in_days(days))


def is_in_days(days: Collection[str]) -> pl.Expr:
    """The condition that a row is of one of these days. `NO_DAY` stands for a null."""
    dates = [date.fromisoformat(day) for day in days if day != NO_DAY]
    wanted = pl.Series(dates, dtype=pl.Date).implode()
    return pl.col(DAY).is_in(wanted).fill_null(NO_DAY in days)


def split_by_day(rows: pl.DataFrame) -> dict[str, pl.DataFrame]:
    """Each day's rows, by its ISO date."""
    parts = rows.partition_by(DAY, as_dict=True)
    return {str(day or NO_DAY): part for (day,), part in parts.items()}


def digest(rows: pl.DataFrame) -> str:
    """A hash of the rows, which their order and empty columns do not change.

    A column that a later day adds to the table is empty for the earlier days.
    """
    filled = sorted(
        column.name for column in rows if column.null_count() < rows.height
    )
    text = ""
    if filled:
        text = rows.select(filled).sort(filled).write_csv()
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]


def in_chunks(
    rows_by_day: Mapping[str, int],
    limit: int = _CHUNK_ROWS,
) -> Iterator[list[str]]:
    """Splits days into runs that have about `limit` rows each, to keep memory flat.

    Example:
        in_chunks({"a": 3, "b": 1, "c": 2}, limit=4) gives ["a", "b"], then ["c"].
    """
    chunk: list[str] = []
    rows = 0
    for day in sorted(rows_by_day):
        if chunk and rows + rows_by_day[day] > limit:
            yield chunk
            chunk = []
            rows = 0
        chunk.append(day)
        rows += rows_by_day[day]
    if chunk:
        yield chunk


def lazily_by_day(
    rows: pl.LazyFrame,
    days: Collection[str],
) -> dict[str, tuple[int, pl.LazyFrame]]:
    """Each day's count and rows.

    Few rows are read once, now. Many are read a day at a time, when they are needed.
    """
    per_day = rows.group_by(pl.col(DAY).cast(pl.String)).len()
    counts = dict.fromkeys(days, 0)
    counts.update(per_day.collect(engine="streaming").iter_rows())
    if sum(counts.values()) > _CHUNK_ROWS:
        return {
            day: (counts[day], rows.filter(is_in_days([day]))) for day in days
        }
    all_rows = rows.collect()
    no_rows = all_rows.clear()
    parts = split_by_day(all_rows)
    return {day: (counts[day], parts.get(day, no_rows).lazy()) for day in days}


def ledger_path(table: Table, number: int) -> str:
    return f"{table.folder}/{LEDGERS}/{number}.json.gz"


def write_ledger(
    table: Table,
    version: int,
    ledger: Ledger,
    files: Collection[DataFile],
) -> Transaction:
    """Stores the ledger for the commit `version`, which must carry the returned action."""
    # The time in microseconds, with three random digits to keep two writers apart.
    microseconds = time.time_ns() // 1000
    number = microseconds * 1000 + random.SystemRandom().randrange(1000)
    document = {
        "version": version,
        "days": {day: vars(entry) for day, entry in ledger.items()},
        "files": [] if table.partitioned else list(map(astuple, files)),
    }
    content = gzip.compress(json.dumps(document).encode(), compresslevel=1)
    if not table.lakehouse.create(ledger_path(table, number), content):
        return write_ledger(table, version, ledger, files)
    return Transaction(APP_ID, number)


@lru_cache(maxsize=16)
def _parsed(content: bytes) -> tuple[int, dict[str, Entry], list[DataFile]]:
    """A ledger file's version, entries and files.

    It is cached, because a run or a sensor reads the same ledger again and again.
    """
    document = json.loads(gzip.decompress(content))
    ledger = {day: Entry(**entry) for day, entry in document["days"].items()}
    files = [DataFile(*file) for file in document["files"]]
    return document["version"], ledger, files


def read_state(table: Table, snapshot: DeltaTable) -> TableState:
    """Reads a snapshot's ledger, and marks the days that other tools have edited since."""
    version, ledger, files = _stored_ledger(table, snapshot)
    state = TableState(
        table,
        snapshot,
        ledger,
        is_recorded=version == snapshot.version(),
    )
    if state.is_recorded:
        return state
    edited = {
        day: replace(ledger.get(day, Entry("")), edited=True)
        for day in _edited_days(state, version, files)
    }
    return replace(state, ledger=ledger | edited)


def _stored_ledger(
    table: Table,
    snapshot: DeltaTable,
) -> tuple[int, dict[str, Entry], list[DataFile]]:
    number = snapshot.transaction_version(APP_ID)
    if number is None:
        return 0, {}, []
    path = ledger_path(table, number)
    try:
        return _parsed(table.lakehouse.read(path))
    except (OSError, EOFError, ValueError) as error:
        raise SettingsError(
            f"{path} says which days {table.name} holds, and is damaged or gone. Put it"
            " back or, failing that, copy the newest other file of its folder to that"
            " name.",
        ) from error


def _edited_days(
    state: TableState,
    since: int,
    files_then: list[DataFile],
) -> set[str]:
    """The days whose rows other tools have changed after the commit `since`."""
    later_versions = range(since + 1, state.snapshot.version() + 1)
    commits = read_commits(state.table, later_versions)
    changes = []
    for commit in commits:
        for action in commit or ():
            file = action.get("add") or action.get("remove")
            # OPTIMIZE says that it changes none.
            if file and file.get("dataChange", True):
                changes.append(file)
    log_is_whole = None not in commits
    if not changes and log_is_whole:
        return set()

    if state.table.partitioned:
        days = {_day_of(change) for change in changes}
        return days if log_is_whole else days | _miscounted_days(state)

    has_days = any(entry.digest for entry in state.ledger.values())
    if has_days:
        return _differing_days(state, set(files_then) ^ set(state.files))

    rows_now = sum(file.rows for file in state.files)
    rows_then = sum(entry.rows for entry in state.ledger.values())
    return set(state.ledger) if changes or rows_now != rows_then else set()


def _day_of(change: Mapping[str, Any]) -> str:
    """The day of the file that a commit adds or removes."""
    partition_values = change.get("partitionValues") or {}
    if day := partition_values.get(DAY):
        return str(day)
    in_path = re.search(f"{DAY}=([^/]+)", unquote(change["path"]))
    return in_path[1] if in_path else NO_DAY


def _miscounted_days(state: TableState) -> set[str]:
    """The days whose files hold another number of rows than the ledger says."""
    rows: Counter[str] = Counter()
    for file in state.files:
        rows[file.first_day] += file.rows
    expected = Counter({day: entry.rows for day, entry in state.ledger.items()})
    return {
        day
        for day in rows.keys() | expected.keys()
        if rows[day] != expected[day]
    }


def _differing_days(
    state: TableState,
    changed: Collection[DataFile],
) -> set[str]:
    """The days whose rows no longer have the ledger's digest, and any new days.

    Days share files, so a rewritten file only says where to compare. If the files
    cannot be read, all the days that they may hold count as edited.
    """
    suspects = {
        day: entry.rows
        for day, entry in state.ledger.items()
        if any(file.may_hold([day]) for file in changed)
    }
    new_files = [file for file in state.files if file in changed]
    with suppress(Unreadable), reading():
        new_rows = state.table.scan(new_files, state.schema)
        days_in_new_files = new_rows.select(pl.col(DAY).unique()).collect()[DAY]
        differing = (
            set(map(str, days_in_new_files.drop_nulls())) - state.ledger.keys()
        )
        for days in in_chunks(suspects):
            rows_by_day = split_by_day(state.rows_of(days).collect())
            digests = {day: digest(rows) for day, rows in rows_by_day.items()}
            differing |= {
                day
                for day in days
                if digests.get(day) != state.ledger[day].digest
            }
        return differing
    return set(suspects)
