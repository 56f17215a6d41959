"""One of our Delta tables: opening it, reading its files, and committing files in place."""

import json
import re
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import polars as pl
import tenacity
from deltalake import (
    CommitProperties,
    DeltaTable,
    Transaction,
    WriterProperties,
)
from deltalake.exceptions import (
    CommitFailedError,
    DeltaError,
    TableNotFoundError,
)
from deltalake.transaction import AddAction, RemoveAction

from fabric_assets.errors import DataError, SettingsError
from fabric_assets.lakehouse.catalog import logged_files
from fabric_assets.lakehouse.columns import (
    Columns,
    DeltaType,
    column_types,
    delta_schema,
)
from fabric_assets.lakehouse.days import DAY, NO_DAY
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.reading import Unreadable, reading, scan_files

FORMAT_PROPERTY = "fabric-assets.format"
FORMAT = "3"
OWNER_PROPERTY = "fabric-assets.owner"
OWN_ROWS = "rows"  # the folder of the files that Dagster's process writes
ROW_GROUP = 1_000_000  # Direct Lake limits row groups as it does files
# VACUUM passes over folders that start with an underscore.
LEDGERS = "_fabric_assets"
# What we write in a table's folder, committed or not. The first is an execution's own
# folder.
OUR_FOLDERS = re.compile(
    rf"(?:[0-9]{{8}}T[0-9]{{12}}-[^/]+|{OWN_ROWS}|{LEDGERS})/",
)
_STAGED = re.compile(rf"[^/]+(?:/{DAY}=([^/]+))?/[^/._][^/]*\.parquet")

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
_MOST_COMMIT_TRIES = 50


def is_lost_race(error: BaseException) -> bool:
    """Whether a commit failed because another writer's came first.

    deltalake knows that by the status 409, but OneLake may answer 412.
    """
    return isinstance(error, CommitFailedError) or (
        isinstance(error, OSError | DeltaError)
        and "412 Precondition Failed" in str(error)
    )


def until_no_conflict(function: FunctionT) -> FunctionT:
    """Repeats a function that opens a fresh snapshot and commits on it, until it wins the race.

    deltalake's own retries would let two writers of a new day both succeed, doubling
    it.
    """
    retrying = tenacity.retry(
        retry=tenacity.retry_if_exception(is_lost_race),
        wait=tenacity.wait_random_exponential(multiplier=0.02, max=2),
        stop=tenacity.stop_after_attempt(_MOST_COMMIT_TRIES),
        reraise=True,
    )
    return cast(FunctionT, retrying(function))


@dataclass(frozen=True)
class DataFile:
    """A Parquet file of one of our tables."""

    path: str  # within the table's folder
    size: int
    rows: int
    # The days that it may hold. In a table partitioned by day, they are the same day.
    first_day: str = "0001-01-01"
    last_day: str = "9999-12-31"

    def may_hold(self, days: Iterable[str]) -> bool:
        """Whether the file's range takes in any of these days."""
        return any(
            day == NO_DAY or self.first_day <= day <= self.last_day
            for day in days
        )


class DamagedFile(DataError):
    def __init__(self, table: "Table", file: DataFile) -> None:
        super().__init__(f"{table.folder}/{file.path} is damaged or gone.")
        self.file = file


def by_day(files: Iterable[DataFile]) -> dict[str, list[DataFile]]:
    """Groups files that each hold one day."""
    days = defaultdict(list)
    for file in files:
        days[file.first_day].append(file)
    return dict(days)


@dataclass(frozen=True)
class Table:
    """A Delta table that fabric-assets owns, whether or not it exists yet.

    Example:
        table = Table(lakehouse, "raw_sales", columns, owner="raw_sales")
        snapshot = table.ensure()
    """

    lakehouse: Lakehouse
    name: str
    columns: Mapping[str, DeltaType]  # those that it is created with
    partitioned: bool = True  # by day
    retention_days: int = 30
    # The asset that publishes it, unless all share it.
    owner: str = "fabric-assets"
    if_foreign: str = field(default="Use another name.", compare=False)

    @property
    def folder(self) -> str:
        schema, _, name = self.name.rpartition(".")
        return (
            f"Tables/{schema}/{name}"
            if schema
            else f"{self.lakehouse.tables}/{name}"
        )

    @property
    def _location(self) -> str:
        return f"{self.lakehouse.native_root}/{self.folder}"

    @property
    def properties(self) -> dict[str, str]:
        """The Delta properties that mark the table as ours, and set its retention."""
        keep = f"interval {self.retention_days} days"
        return {
            FORMAT_PROPERTY: FORMAT,
            OWNER_PROPERTY: self.owner,
            "delta.checkpointInterval": "10",
            # deltalake cleans the log with a batch delete, which OneLake refuses.
            # Upkeep does it.
            "delta.enableExpiredLogCleanup": "false",
            # So that anyone's VACUUM keeps what ours keeps.
            "delta.deletedFileRetentionDuration": keep,
            "delta.logRetentionDuration": keep,
        }

    def any_snapshot(self) -> DeltaTable | None:
        """The table as it is now, whoever made it, or None if there is none."""
        try:
            return DeltaTable(
                self._location,
                storage_options=self.lakehouse.options(),
            )
        except TableNotFoundError:
            return None

    def snapshot(self) -> DeltaTable | None:
        """Like `any_snapshot`, but refuses a table that is not ours to write."""
        if (table := self.any_snapshot()) is None:
            return None
        properties = table.metadata().configuration
        stored_format = properties.get(FORMAT_PROPERTY)
        if stored_format is None:
            raise self._foreign()
        if stored_format != FORMAT:
            raise SettingsError(
                f"{self.folder} has format {stored_format}. Upgrade fabric-assets.",
            )
        if (owner := properties.get(OWNER_PROPERTY)) != self.owner:
            raise self.belongs_to(f"the asset {owner}")
        if bool(table.metadata().partition_columns) != self.partitioned:
            raise SettingsError(
                f"{self.folder} was made {'without' if self.partitioned else 'with'}"
                f" days, and that cannot change. {self.if_foreign}",
            )
        if properties.get("delta.columnMapping.mode", "none").lower() != "none":
            raise SettingsError(
                f"Someone set delta.columnMapping.mode on {self.folder}, and"
                " fabric-assets cannot write such a table. Drop that feature with"
                " ALTER TABLE ... DROP FEATURE.",
            )
        self._apply_deletions(table)
        return table

    @until_no_conflict
    def _apply_deletions(self, snapshot: DeltaTable) -> None:
        """Rewrites the files that have deletion vectors, so that each file holds only live rows."""
        if "deletionVectors" not in (snapshot.protocol().reader_features or ()):
            return
        snapshot.update_incremental()
        days = {
            file.least or ""
            for file in logged_files(snapshot, DAY)
            if file.deletions
        }
        if not days:
            return
        # Unlike compaction, ordering rewrites a file that stands alone too. Any column
        # that is neither nested nor the partition will do to order by.
        partition_column = DAY if self.partitioned else None
        any_column = next(
            name
            for name, kind in column_types(snapshot).items()
            if isinstance(kind, str) and name != partition_column
        )
        snapshot.optimize.z_order(
            [any_column],
            [(DAY, "in", sorted(days))] if self.partitioned else None,
            writer_properties=WriterProperties(compression="SNAPPY"),
            commit_properties=CommitProperties(max_commit_retries=0),
        )

    def belongs_to(self, other: str) -> SettingsError:
        """The error for a table that `other` owns."""
        return SettingsError(
            f"{self.folder} belongs to {other}, so {self.owner} leaves it alone."
            f" {self.if_foreign} If that asset was renamed to this one, run once with"
            " `take_over: true` in the Launchpad, or with --take-over.",
        )

    def _foreign(self) -> SettingsError:
        return SettingsError(
            f"{self.folder} was not created by fabric-assets, so it is left alone. "
            + self.if_foreign,
        )

    def _is_free(self) -> bool:
        """Whether the table's folder holds no file of anyone else's."""
        for file in self.lakehouse.walk(self.folder):
            path = file.path.removeprefix(f"{self.folder}/")
            if not (path.startswith("_delta_log/") or OUR_FOLDERS.match(path)):
                return False
        return True

    def claim(self) -> None:
        """Raises unless Spark may write in the folder.

        Creates the table if it has columns.
        """
        if self.columns:
            self.ensure()
        elif not (self.snapshot() or self._is_free()):
            raise self._foreign()

    def ensure(self) -> DeltaTable:
        """Opens the table, after creating it if its folder holds nothing of anyone else's."""
        if table := self.snapshot():
            return table
        if self._is_free():
            try:
                DeltaTable.create(
                    self._location,
                    delta_schema(self.columns),
                    partition_by=[DAY] if self.partitioned else None,
                    configuration=self.properties,
                    raise_if_key_not_exists=False,
                    storage_options=self.lakehouse.options(),
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
            except (DeltaError, OSError):
                if not self.snapshot():  # else another run created it just now
                    raise
        if table := self.snapshot():
            return table
        raise self._foreign()

    def add_columns(
        self,
        snapshot: DeltaTable,
        columns: Mapping[str, DeltaType],
    ) -> bool:
        """Adds those of `columns` that the table lacks. True if that took a commit."""
        known = {field.name.lower() for field in snapshot.schema().fields}
        if new := {
            name: kind
            for name, kind in columns.items()
            if name.lower() not in known
        }:
            snapshot.alter.add_columns(
                delta_schema(new).fields,
                commit_properties=CommitProperties(max_commit_retries=0),
            )
        return bool(new)

    def live_files(self, snapshot: DeltaTable) -> list[DataFile]:
        """The files that a snapshot's rows lie in, each with its range of days."""
        return [
            DataFile(
                file.path,
                file.size,
                file.rows or 0,
                file.least or DataFile.first_day,
                file.greatest or DataFile.last_day,
            )
            for file in logged_files(snapshot, range_of=DAY)
        ]

    def staged_files(self, execution: str) -> dict[str, list[DataFile]]:
        """The files that one execution on Spark left for each day.

        Their rows are not counted.
        """
        files = []
        for file in self.lakehouse.walk(f"{self.folder}/{execution}"):
            path = file.path.removeprefix(f"{self.folder}/")
            if staged := _STAGED.fullmatch(path):
                day = staged[1] or NO_DAY
                files.append(
                    DataFile(
                        path,
                        file.size,
                        rows=0,
                        first_day=day,
                        last_day=day,
                    ),
                )
        return by_day(files)

    def address(self, path: str) -> str:
        """The address of a path within the table's folder, for Polars and deltalake."""
        return f"{self._location}/{path}"

    def scan(
        self,
        files: Iterable[DataFile],
        schema: Mapping[str, pl.DataType],
    ) -> pl.LazyFrame:
        """Reads files of this table, live or not.

        `_path` is the address of each row's file.
        """
        return scan_files(
            self.lakehouse,
            [self.address(file.path) for file in files],
            schema,
        )

    @contextmanager
    def reading(self, file: DataFile) -> Iterator[None]:
        """Names the file when it cannot be read."""
        try:
            with reading():
                yield
        except Unreadable as error:
            raise DamagedFile(self, file) from error

    def write_rows(
        self,
        rows: pl.LazyFrame,
        day: str | None = None,
        path: str | None = None,
    ) -> list[DataFile]:
        """Writes one file, or none if there are no rows.

        It is not live until it is committed.

        A partitioned table needs the `day`.
        """
        folder = f"{OWN_ROWS}/{DAY}={day}" if self.partitioned else OWN_ROWS
        path = path or f"{folder}/part-{uuid.uuid4().hex}.parquet"
        days = pl.col(DAY).cast(pl.String) if day is None else pl.lit(day)
        with tempfile.TemporaryDirectory() as scratch:
            local = Path(scratch, "rows.parquet")
            rows.sink_parquet(
                local,
                compression="snappy",
                row_group_size=ROW_GROUP,
            )
            figures = pl.scan_parquet(local).select(
                pl.len(),
                first=days.min(),
                last=days.max(),
            )
            count, first_day, last_day = figures.collect(
                engine="streaming",
            ).row(0)
            if not count:
                return []
            self.lakehouse.upload(f"{self.folder}/{path}", local)
            size = local.stat().st_size
        known_days = filter(None, [first_day, last_day])
        return [DataFile(path, size, count, *known_days)]

    def commit(
        self,
        snapshot: DeltaTable,
        added: Sequence[DataFile],
        removed: Collection[DataFile],
        label: Mapping[str, str],
        transaction: Transaction | None = None,
        *,
        changes_data: bool = True,
        columns: Columns | None = None,
    ) -> None:
        """Commits on this snapshot or not at all; see `until_no_conflict`.

        With new `columns`, the added files take the place of all that the table has.
        """
        now = int(time.time() * 1000)
        # A path may not be added and removed at once, as it would be if a live file
        # came again.
        staying = {file.path for file in added} & {
            file.path for file in removed
        }
        actions: list[AddAction | RemoveAction] = []
        for file in added:
            if file.path not in staying:
                partition = self.partition_of(file)
                statistics = self.statistics(file)
                actions.append(
                    AddAction(
                        file.path,
                        file.size,
                        partition,
                        now,
                        changes_data,
                        statistics,
                    ),
                )
        for file in removed:
            # With new columns the mode is "overwrite", which removes the old files
            # itself.
            if file.path not in staying and not columns:
                partition = self.partition_of(file)
                actions.append(
                    RemoveAction(
                        file.path,
                        changes_data,
                        now,
                        file.size,
                        dict(partition),
                    ),
                )
        snapshot.create_write_transaction(
            actions,
            "overwrite" if columns else "append",
            delta_schema(columns) if columns else snapshot.schema(),
            partition_by=[DAY] if self.partitioned else None,
            commit_properties=CommitProperties(
                dict(label),
                max_commit_retries=0,
                app_transactions=[transaction] if transaction else None,
            ),
        )

    def partition_of(self, file: DataFile) -> dict[str, str]:
        return {DAY: file.first_day} if self.partitioned else {}

    def statistics(self, file: DataFile) -> str:
        """A file's statistics as the log holds them, so that readers can skip it."""
        stats: dict[str, Any] = {"numRecords": file.rows}
        if not self.partitioned and file.first_day not in (
            DataFile.first_day,
            NO_DAY,
        ):
            stats |= {
                "minValues": {DAY: file.first_day},
                "maxValues": {DAY: file.last_day},
            }
        return json.dumps(stats)
