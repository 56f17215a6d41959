"""Delta tables whose Parquet files are written first and committed in place."""

import io
import json
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import polars as pl
import tenacity
from deltalake import CommitProperties, DeltaTable, Field, Schema
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.schema import PrimitiveType
from deltalake.transaction import AddAction

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.files import Lakehouse

FORMAT_PROPERTY, FORMAT = "fabric-assets.format", "1"
_PROPERTIES = {
    FORMAT_PROPERTY: FORMAT,
    "delta.checkpointInterval": "10",
    # deltalake would clean the log with a batch delete, which OneLake refuses. `tidy` does it.
    "delta.enableExpiredLogCleanup": "false",
}
PARTITION = "batch_date"
DTYPES: dict[str, pl.DataType] = {
    "date": pl.Date(),
    "string": pl.String(),
    "long": pl.Int64(),
    "double": pl.Float64(),
    "boolean": pl.Boolean(),
    "timestamp": pl.Datetime("us", "UTC"),
    "decimal(18,6)": pl.Decimal(18, 6),
    "decimal(28,6)": pl.Decimal(28, 6),
}

# deltalake's own retries would let two writers of a new day both succeed, doubling it. So each
# try opens a fresh snapshot and commits on that snapshot only.
_ON_THIS_SNAPSHOT = CommitProperties(max_commit_retries=0)
_until_no_conflict = tenacity.retry(
    retry=tenacity.retry_if_exception_type(CommitFailedError),
    wait=tenacity.wait_random_exponential(0.02, max=2),
    stop=tenacity.stop_after_attempt(50),
    reraise=True,
)


@dataclass(frozen=True)
class DataFile:
    path: str  # within the table's folder
    size: int
    rows: int


def _schema(columns: Mapping[str, str]) -> Schema:
    return Schema([Field(name, PrimitiveType(kind)) for name, kind in columns.items()])


@dataclass(frozen=True)
class Table:
    lakehouse: Lakehouse
    name: str
    columns: Mapping[str, str]  # name to Delta type
    partitioned: bool = True

    @property
    def folder(self) -> str:
        return f"{self.lakehouse.tables}/{self.name}"

    @property
    def _location(self) -> str:
        return f"{self.lakehouse.native_root}/{self.folder}"

    def snapshot(self) -> DeltaTable | None:
        """The table as it is now, or None if there is none. Refuses someone else's table."""
        try:
            table = DeltaTable(self._location, storage_options=self.lakehouse.options())
        except TableNotFoundError:
            return None
        found = table.metadata().configuration.get(FORMAT_PROPERTY)
        if found is None:
            raise self._foreign()
        if found != FORMAT:
            raise SettingsError(f"{self.folder} has format {found}. Upgrade fabric-assets.")
        return table

    def _foreign(self) -> SettingsError:
        return SettingsError(
            f"{self.folder} was not created by fabric-assets, so it is left alone. "
            "Set SALES_PREFIX to use other table names."
        )

    def ensure(self) -> DeltaTable:
        """Opens the table, after creating it if its folder is empty."""
        if table := self.snapshot():
            return table
        strangers = [f for f in self.lakehouse.walk(self.folder) if "/_delta_log/" not in f.path]
        if not strangers:
            try:
                DeltaTable.create(
                    self._location,
                    _schema(self.columns),
                    partition_by=[PARTITION] if self.partitioned else None,
                    configuration=_PROPERTIES,
                    raise_if_key_not_exists=False,
                    storage_options=self.lakehouse.options(),
                    commit_properties=_ON_THIS_SNAPSHOT,
                )
            except DeltaError:
                if not self.snapshot():  # else another run created it just now
                    raise
        if table := self.snapshot():
            return table
        raise self._foreign()

    def published(self, snapshot: DeltaTable | None = None) -> dict[str, list[DataFile]]:
        """The live files of each day; in a table without partitions, under ""."""
        days: dict[str, list[DataFile]] = defaultdict(list)
        if table := snapshot or self.snapshot():
            for add in pl.DataFrame(table.get_add_actions(flatten=True)).iter_rows(named=True):
                file = DataFile(unquote(add["path"]), add["size_bytes"], add["num_records"] or 0)
                days[str(add.get(f"partition.{PARTITION}", ""))].append(file)
        return dict(days)

    def written(self, attempt: str) -> dict[str, list[DataFile]]:
        """The files that an attempt left for each day. Their rows are not counted yet."""
        days = defaultdict(list)
        layout = re.compile(rf"[^/]+(?:/of=[^/]+)?/{PARTITION}=([-0-9]+)/[^/._][^/]*\.parquet")
        for file in self.lakehouse.walk(f"{self.folder}/{attempt}"):
            if found := layout.fullmatch(file.path.removeprefix(f"{self.folder}/")):
                days[found[1]].append(DataFile(found[0], file.size, 0))
        return days

    def address(self, path: str) -> str:
        return f"{self._location}/{path}"

    def scan(self, paths: Iterable[str]) -> pl.LazyFrame:
        """Reads files of this table, live or not. `_path` is the address of each row's file."""
        return pl.scan_parquet(
            list(map(self.address, paths)),
            glob=False,
            hive_partitioning=False,
            include_file_paths="_path",
            extra_columns="ignore",
            missing_columns="insert",
            storage_options=self.lakehouse.options() or None,
            credential_provider=None,
        )

    def write_file(self, folder: str, frame: pl.DataFrame) -> DataFile:
        buffer = io.BytesIO()
        frame.write_parquet(buffer, compression="snappy")
        path = f"{folder}/part-{uuid.uuid4().hex}.parquet"
        self.lakehouse.create(f"{self.folder}/{path}", buffer.getvalue())
        return DataFile(path, buffer.tell(), frame.height)

    def empty(self) -> pl.DataFrame:
        """No rows, with the columns that a data file holds."""
        frame = pl.DataFrame(schema={name: DTYPES[kind] for name, kind in self.columns.items()})
        return frame.drop(PARTITION) if self.partitioned else frame

    @_until_no_conflict
    def replace_days(
        self,
        days: Mapping[str, Sequence[DataFile]],
        text_columns: Iterable[str] = (),
        among: Callable[[], Iterable[str]] | None = None,
    ) -> None:
        """One commit that replaces `days`, or those of them that `among` gives at each try."""
        table = self.ensure()
        live = self.published(table)
        wanted = set(among() if among else days)
        # Committing a live file would write an add and a remove for the same path.
        changed = {
            day: files
            for day, files in days.items()
            if day in wanted and {f.path for f in files} != {f.path for f in live.get(day, ())}
        }
        if not changed:
            return
        # A narrower schema would drop earlier days' columns.
        fields = {field.name: field for field in table.schema().fields}
        for name in text_columns:
            fields.setdefault(name, Field(name, PrimitiveType("string")))
        table.create_write_transaction(
            [_add(file, {PARTITION: day}) for day, files in changed.items() for file in files],
            mode="overwrite",
            schema=Schema(list(fields.values())),
            partition_by=[PARTITION],
            partition_filters=[(PARTITION, "in", list(changed))],
            commit_properties=_ON_THIS_SNAPSHOT,
        )

    @_until_no_conflict
    def rewrite(self, change: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        """Replaces a small table without partitions by `change` of its rows, if they differ."""
        table = self.ensure()
        paths = [file.path for file in self.published(table).get("", ())]
        before = self.scan(paths).drop("_path").collect() if paths else self.empty()
        after = change(before)
        if after.equals(before):
            return
        file = self.write_file("rows", after)
        table.create_write_transaction(
            [_add(file, {})],
            "overwrite",
            _schema(self.columns),
            commit_properties=_ON_THIS_SNAPSHOT,
        )

    def tidy(self, retention: timedelta, in_use: Callable[[str], bool]) -> int:
        """Deletes files that no reader needs any more, and counts them. Shortens the log."""
        table = self.snapshot()
        if table is None:
            return 0
        hours = int(retention / timedelta(hours=1))
        unused = table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True)
        doomed = [f"{self.folder}/{path}" for path in map(unquote, unused) if not in_use(path)]
        table.create_checkpoint()
        doomed += self._expired_log(datetime.now(UTC) - retention)
        self.lakehouse.delete(doomed)
        return len(doomed)

    def _expired_log(self, cutoff: datetime) -> list[str]:
        """What precedes the last checkpoint before `cutoff`. Every version since stays readable."""
        files = self.lakehouse.children(f"{self.folder}/_delta_log")[1]
        log = sorted((file for file in files if file.name[:20].isdigit()), key=lambda f: f.name)
        old = [
            f.name[:20] for f in log if f.name[20:] == ".checkpoint.parquet" and f.modified < cutoff
        ]
        return [file.path for file in log if old and file.name[:20] < old[-1]]


def _add(file: DataFile, partition: dict[str, str]) -> AddAction:
    stats = json.dumps({"numRecords": file.rows})
    return AddAction(file.path, file.size, partition, int(time.time() * 1000), True, stats)
