"""A workspace's tables, and what happened to them, as their Delta logs tell."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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
# What these write is not new rows.
_REWRITING = ("MERGE", "UPDATE", "DELETE", "OPTIMIZE", "RESTORE")
_WRITING = (
    "WRITE",
    "MERGE",
    "UPDATE",
    "DELETE",
    "TRUNCATE",
    "STREAMING UPDATE",
)
_EVERY_ROW = (None, "", "[]", '["true"]', "true")  # predicates
_VERSION_DIGITS = 20  # with which a commit's file name begins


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
            (
                action["commitInfo"]
                for action in self.actions
                if "commitInfo" in action
            ),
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
    def removed_files(self) -> list[str]:
        return [unquote(file["path"]) for file in self._files("remove")]

    @property
    def restored_version(self) -> int | None:
        """The version that a RESTORE went back to, if it names one."""
        version = str(self._parameter("version"))
        if self.operation == "RESTORE" and version.isdecimal():
            return int(version)
        return None

    @property
    def adds_rows(self) -> bool:
        """Whether it adds a file with rows. One without statistics is taken to have some."""
        return any(
            stats.get("numRecords") != 0 for stats in self._file_statistics()
        )

    def _file_statistics(self) -> Iterator[dict[str, Any]]:
        for file in self._files("add"):
            yield json.loads(file.get("stats") or "{}")

    @property
    def is_write(self) -> bool:
        """Whether it writes rows. ALTER, OPTIMIZE, VACUUM and creating an empty table do not."""
        is_of_rows = self.operation in _WRITING or self.operation.endswith(
            "AS SELECT",
        )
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
        """How many rows it inserted, updated and deleted."""
        rows_in_files = sum(
            stats.get("numRecords", 0) for stats in self._file_statistics()
        )
        metrics = {}
        for name, value in (self.info.get("operationMetrics") or {}).items():
            if str(value).isdecimal():
                metrics[name.replace("_", "").lower()] = int(value)

        counts = {}
        for name, spellings in _COUNTS.items():
            given = [
                metrics[spelling]
                for spelling in spellings
                if spelling in metrics
            ]
            counts[name] = given[0] if given else 0
        if self.operation not in _REWRITING:
            added = metrics.get("numaddedrows", rows_in_files)
            counts["rows_inserted"] += metrics.get("numoutputrows", added)
        return counts


def changed_rows(commits: Iterable[Commit]) -> dict[str, int]:
    """The rows that these commits inserted, updated and deleted, summed."""
    counts = Counter(dict.fromkeys(_COUNTS, 0))
    for commit in commits:
        counts.update(commit.row_counts)
    return dict(counts)


@dataclass(frozen=True)
class Tables:
    """Reads the versions, commits and rows of a workspace's Delta tables."""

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

    def version(
        self,
        table: Location,
        at: datetime | None = None,
    ) -> Version | None:
        """The table's newest version, or the one that it had `at` that time.

        None if there was no such table.
        """
        folder, commits = self._log(table)
        if at is None and self.as_of:
            at = self.as_of(table)
        if at:
            while (
                commits
                and self._time_of(table, folder, commits[-1], near=at) >= at
            ):
                commits.pop()
        if not commits:
            return None
        last = commits[-1]
        number = int(last.name[:_VERSION_DIGITS])
        return Version(
            folder=folder,
            number=number,
            written=last.modified.timestamp(),
        )

    def _time_of(
        self,
        table: Location,
        folder: str,
        commit: File,
        near: datetime,
    ) -> datetime:
        """When a commit was made, exactly enough to compare it with `near`.

        OneLake gives a file's time in whole seconds, so a close one is read from the commit.
        """
        is_exact = commit.modified.microsecond != 0
        is_close = abs(commit.modified - near) <= timedelta(seconds=1)
        if is_exact or not is_close:
            return commit.modified
        number = int(commit.name[:_VERSION_DIGITS])
        actions = read_commit(
            self.open_lakehouse(table.lakehouse),
            folder,
            number,
        )
        milliseconds = Commit(number, actions or []).info.get("timestamp")
        if not milliseconds:
            return commit.modified
        return datetime.fromtimestamp(milliseconds / 1000, UTC)

    def versions(self, tables: Iterable[Location]) -> Versions:
        """The version of each of these tables that exists."""
        return {
            table: version
            for table in tables
            if (version := self.version(table))
        }

    def has(self, table: Location, version: Version) -> bool:
        """Whether the table's log still has this version. A table that was dropped does not."""
        files = commit_files(
            self.open_lakehouse(table.lakehouse),
            version.folder,
        )
        wanted = f"{version.number:020}.json", version.written
        return wanted in (
            (file.name, file.modified.timestamp()) for file in files
        )

    def open(self, table: Location, version: Version) -> DeltaTable:
        delta = Catalog(self.open_lakehouse(table.lakehouse)).open(
            version.folder,
        )
        if self.as_of and delta.version() != version.number:
            delta.load_as_version(version.number)
        return delta

    def scan(
        self,
        table: Location,
        version: Version,
        without: Iterable[str] = (),
    ) -> pl.LazyFrame:
        """The table's rows, but for those in the files `without`."""
        options = self.open_lakehouse(table.lakehouse).options()
        return scan(self.open(table, version), options, set(without))

    def commits(
        self,
        table: Location,
        before: Version | None,
        after: Version,
    ) -> list[Commit]:
        """The commits after `before` and up to `after`, oldest first.

        Without `before`, or if the table was dropped since, they start with its first.
        """
        storage = self.open_lakehouse(table.lakehouse)
        first = before.number + 1 if before and self.has(table, before) else 0
        commits = []
        for number in range(first, after.number + 1):
            actions = read_commit(storage, after.folder, number)
            if actions is not None:
                commits.append(Commit(number, actions))
        return commits
