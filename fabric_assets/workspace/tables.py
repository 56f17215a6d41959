"""A workspace's tables, and what happened to them, as their Delta logs tell."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote

import polars as pl
from deltalake import DeltaTable
from pydantic import BaseModel

from fabric_assets.lakehouse.catalog import (
    Catalog,
    LogAction,
    commit_files,
    read_commit,
    scan,
)
from fabric_assets.lakehouse.files import File, Lakehouse
from fabric_assets.lakehouse.names import Location

# Spark and deltalake spell their counts differently.
_COUNTS = {
    "rows_inserted": ("numtargetrowsinserted", "numinsertedrows"),
    "rows_updated": ("numtargetrowsupdated", "numupdatedrows"),
    "rows_deleted": ("numtargetrowsdeleted", "numdeletedrows"),
}
_REWRITING = (
    "MERGE",
    "UPDATE",
    "DELETE",
    "OPTIMIZE",
    "RESTORE",
)  # their output is not new rows
_WRITING = ("WRITE", "MERGE", "UPDATE", "DELETE", "TRUNCATE", "STREAMING UPDATE")
_EVERY_ROW = (None, "", "[]", '["true"]', "true")  # predicates


class Version(BaseModel, frozen=True):
    folder: str
    number: int
    written: float  # tells a table from one that was dropped and made again


Versions = dict[Location, Version]


@dataclass(frozen=True)
class Commit:
    """One version of a table."""

    number: int
    actions: Sequence[LogAction]

    @property
    def info(self) -> dict[str, Any]:
        return next(
            (action["commitInfo"] for action in self.actions if "commitInfo" in action),
            {},
        )

    @property
    def operation(self) -> str:
        return str(self.info.get("operation")).upper()

    def _parameter(self, name: str) -> Any:
        return (self.info.get("operationParameters") or {}).get(name)

    def _files(self, kind: str) -> list[dict[str, Any]]:
        files = (action[kind] for action in self.actions if kind in action)
        return [file for file in files if file.get("dataChange", True)]

    @property
    def added_files(self) -> list[str]:
        return [unquote(file["path"]) for file in self._files("add")]

    @property
    def adds_rows(self) -> bool:
        """A file without statistics is taken to have rows."""
        statistics = (
            json.loads(file.get("stats") or "{}") for file in self._files("add")
        )
        return any(found.get("numRecords") != 0 for found in statistics)

    @property
    def is_write(self) -> bool:
        """ALTER, OPTIMIZE, VACUUM and creating an empty table are none."""
        is_of_rows = self.operation in _WRITING or self.operation.endswith("AS SELECT")
        return is_of_rows or bool(self._files("add") or self._files("remove"))

    @property
    def is_append(self) -> bool:
        return self.operation == "WRITE" and self._parameter("mode") == "Append"

    @property
    def is_overwrite(self) -> bool:
        is_by_mode = (
            self.operation == "WRITE" and self._parameter("mode") == "Overwrite"
        )
        return is_by_mode or "REPLACE TABLE" in self.operation

    @property
    def leaves_no_earlier_row(self) -> bool:
        removes = self.is_overwrite or self.operation in ("DELETE", "TRUNCATE")
        return removes and self._parameter("predicate") in _EVERY_ROW

    @property
    def holds_only_own_rows(self) -> bool:
        """Whether its files have just the rows that it brought, as when it writes one day."""
        return self.is_append or self.is_overwrite or self.number == 0

    @property
    def row_counts(self) -> dict[str, int]:
        statistics = (
            json.loads(file.get("stats") or "{}") for file in self._files("add")
        )
        in_files = sum(found.get("numRecords", 0) for found in statistics)
        metrics = {
            name.replace("_", "").lower(): int(value)
            for name, value in (self.info.get("operationMetrics") or {}).items()
            if str(value).isdecimal()
        }
        counts = {
            name: next(
                (metrics[spelling] for spelling in spellings if spelling in metrics), 0
            )
            for name, spellings in _COUNTS.items()
        }
        if self.operation not in _REWRITING:
            written = metrics.get(
                "numoutputrows", metrics.get("numaddedrows", in_files)
            )
            counts["rows_inserted"] += written
        return counts


def changed_rows(commits: Iterable[Commit]) -> dict[str, int]:
    counts = Counter(dict.fromkeys(_COUNTS, 0))
    for commit in commits:
        counts.update(commit.row_counts)
    return dict(counts)


@dataclass(frozen=True)
class Tables:
    open_lakehouse: Callable[[str], Lakehouse]
    # To see each table as it was then.
    as_of: Callable[[Location], datetime] | None = None

    def _log(self, table: Location) -> tuple[str, list[File]]:
        """The table's folder and its commits, of which there are none if there is no such table."""
        storage = self.open_lakehouse(table.lakehouse)
        # It is nearly always just there, which saves listing all the lakehouse's
        # tables.
        if commits := commit_files(storage, table.path):
            return table.path, commits
        _, *schema, name = table.key
        folder = Catalog(storage).find(name, *schema[:1])
        return (folder, commit_files(storage, folder)) if folder else ("", [])

    def version(self, table: Location, at: datetime | None = None) -> Version | None:
        """The table's newest version, or the one that it had `at` that time."""
        folder, commits = self._log(table)
        moment = at or (self.as_of(table) if self.as_of else None)
        while (
            moment
            and commits
            and self._time_of(table, folder, commits[-1], moment) >= moment
        ):
            commits.pop()
        if not commits:
            return None
        last = commits[-1]
        return Version(
            folder=folder, number=int(last.name[:20]), written=last.modified.timestamp()
        )

    def _time_of(
        self, table: Location, folder: str, commit: File, near: datetime
    ) -> datetime:
        """OneLake gives a file's time in whole seconds, so a close one is read from the commit."""
        if commit.modified.microsecond or abs(commit.modified - near) > timedelta(
            seconds=1
        ):
            return commit.modified
        number = int(commit.name[:20])
        actions = read_commit(self.open_lakehouse(table.lakehouse), folder, number)
        milliseconds = Commit(number, actions or []).info.get("timestamp")
        return (
            datetime.fromtimestamp(milliseconds / 1000, UTC)
            if milliseconds
            else commit.modified
        )

    def versions(self, tables: Iterable[Location]) -> Versions:
        """Of those that exist."""
        return {table: version for table in tables if (version := self.version(table))}

    def has(self, table: Location, version: Version) -> bool:
        """False once the table was dropped, even if it was made again."""
        files = commit_files(self.open_lakehouse(table.lakehouse), version.folder)
        wanted = f"{version.number:020}.json", version.written
        return wanted in ((file.name, file.modified.timestamp()) for file in files)

    def open(self, table: Location, version: Version) -> DeltaTable:
        delta = Catalog(self.open_lakehouse(table.lakehouse)).open(version.folder)
        if self.as_of and delta.version() != version.number:
            delta.load_as_version(version.number)
        return delta

    def scan(
        self, table: Location, version: Version, without: Iterable[str] = ()
    ) -> pl.LazyFrame:
        """The table's rows, but for those in the files `without`."""
        options = self.open_lakehouse(table.lakehouse).options()
        return scan(self.open(table, version), options, set(without))

    def commits(
        self, table: Location, before: Version | None, after: Version
    ) -> list[Commit]:
        """Those after `before` and up to `after`, oldest first."""
        storage = self.open_lakehouse(table.lakehouse)
        first = before.number + 1 if before and self.has(table, before) else 0
        numbers = range(first, after.number + 1)
        found = (
            (number, read_commit(storage, after.folder, number)) for number in numbers
        )
        return [
            Commit(number, actions) for number, actions in found if actions is not None
        ]
