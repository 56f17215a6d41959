"""Finds any Delta table of a lakehouse by its name, and reads it through its log."""

import base64
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from fabric_assets.errors import SettingsError, summary
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.files import (
    File,
    Lakehouse,
    RenewableOptions,
    polars_access,
)
from fabric_assets.lakehouse.names import LakehouseFacts

if TYPE_CHECKING:
    import polars as pl
    from deltalake import DeltaTable


_ROOT = "Tables"
_DEFAULT_SCHEMA = "dbo"

LOG = "_delta_log"
LogAction = dict[str, dict[str, Any]]  # such as {"add": {"path": ...}}
_PLAIN_ADDRESS = re.compile(r"[-\w./:=@]+", re.ASCII)
# A file of the log is named by its version, padded with zeros.
_VERSION_DIGITS = 20
_TABLES_NAMED = 30  # in the error for a table that is not there


@dataclass(frozen=True)
class Catalog:
    """A lakehouse's Delta tables, whoever wrote them.

    Names are `table` or `schema.table`. As in Spark, their case does not matter.

    Example:
        Catalog(lakehouse).read("gold.orders").collect()
    """

    lakehouse: Lakehouse

    def _folders(self, parent: str) -> list[str]:
        paths, _ = self.lakehouse.children(parent)
        return sorted(path.rpartition("/")[2] for path in paths)

    def _child(self, parent: str, name: str) -> str | None:
        """The folder of that name in `parent`.

        The exact spelling wins over another case.
        """
        folders = self._folders(parent)
        if name in folders:
            return f"{parent}/{name}"
        for folder in folders:
            if folder.lower() == name.lower():
                return f"{parent}/{folder}"
        return None

    def _is_table(self, folder: str) -> bool:
        return LOG in self._folders(folder)

    def _schema_folders(self, schema: str | None) -> list[str]:
        """Where a schema's tables may lie.

        Without schemas, Fabric calls `Tables` itself dbo.
        """
        default = self.lakehouse.tables.partition("/")[2] or _DEFAULT_SCHEMA
        if schema is None or schema.lower() == default.lower():
            return list(
                dict.fromkeys([self.lakehouse.tables, f"{_ROOT}/{default}"]),
            )
        folder = self._child(_ROOT, schema)
        return [folder] if folder else []

    def find(self, table: str, schema: str | None = None) -> str | None:
        """The table's folder, or None if there is no such table.

        Example:
            catalog.find("Scores") == "Tables/dbo/scores"
        """
        for parent in self._schema_folders(schema):
            folder = self._child(parent, table)
            if folder and self._is_table(folder):
                return folder
        return None

    def names(self, schema: str | None = None) -> list[str]:
        """The names of a schema's tables, by default of the default schema's."""
        return [
            name
            for parent in self._schema_folders(schema)
            for name in self._folders(parent)
            if self._is_table(f"{parent}/{name}")
        ]

    def with_schema(self, path: str) -> str:
        """Turns `Tables/x` into `Tables/dbo/x` if the lakehouse has schemas.

        Other paths stay as they are, such as `Files/x` and `Tables/gold/x`.
        """
        root, _, rest = path.partition("/")
        first, _, deeper = rest.rstrip("/").partition("/")
        default = self.lakehouse.tables
        if root != _ROOT or not first:
            return path
        if default in (_ROOT, f"{_ROOT}/{first}"):
            return path
        is_schema = first in self._folders(_ROOT)
        is_table = first in self._folders(default)
        if deeper:
            # Several names start with a schema, unless only a table has the first.
            names_table = is_table and not is_schema
        else:
            # One name is a table, also one that is yet to be written.
            names_table = is_table or not is_schema
        return f"{default}/{rest}" if names_table else path

    def open(self, folder: str) -> "DeltaTable":
        """Opens the table in a folder that `find` gave."""
        from deltalake import DeltaTable

        location = f"{self.lakehouse.native_root}/{folder}"
        return DeltaTable(location, storage_options=self.lakehouse.options())

    def read(self, name: str) -> "pl.LazyFrame":
        """The table's rows at its present version."""
        from deltalake.exceptions import DeltaError

        schema, _, table = name.partition(".")
        folder = self.find(name) or (
            self.find(table, schema) if table else None
        )
        if folder is None:
            known = ", ".join(self.names()[:_TABLES_NAMED]) or "none yet"
            raise SettingsError(
                f"The lakehouse has no Delta table named '{name}'. Its tables are:"
                f" {known}. Name a table of another schema as schema.table.",
            )
        try:
            return scan(self.open(folder), self.lakehouse.options())
        except DeltaError as error:
            raise SettingsError(
                f"The Delta table {name} cannot be read. {summary(error)}",
            ) from None


def commit_files(lakehouse: Lakehouse, folder: str) -> list[File]:
    """The files of the commits in a table's log, oldest first."""
    _, files = lakehouse.children(f"{folder}/{LOG}")
    commits = [file for file in files if is_in_log(file, ".json")]
    return sorted(commits, key=lambda file: file.name)


def is_in_log(file: File, ending: str | None = None) -> bool:
    """Whether a file is named by a version, and then by `ending` if that is given."""
    version = file.name[:_VERSION_DIGITS]
    rest = file.name[_VERSION_DIGITS:]
    return version.isdigit() and ending in (None, rest)


def version_of(file: File) -> int:
    """The version that a file of the log is named by."""
    return int(file.name[:_VERSION_DIGITS])


def read_commit(
    lakehouse: Lakehouse,
    folder: str,
    version: int,
) -> list[LogAction] | None:
    """The actions of one commit, or None if it has been cleaned from the log."""
    try:
        lines = lakehouse.read(
            f"{folder}/{LOG}/{version:020}.json",
        ).splitlines()
    except FileNotFoundError:
        return None
    return [json.loads(line) for line in lines if line.strip()]


class LoggedFile(NamedTuple):
    """A live file, as the table's log describes it."""

    path: str  # within the table's folder, unless the log gives a whole address
    size: int
    modified_ms: int
    rows: int | None
    partition: dict[str, Any]
    partition_text: dict[str, str | None]
    least: str | None  # of the column that was asked for, if the log knows it
    greatest: str | None
    deletions: str | None  # names its deletion vector, if it has one


def logged_files(table: "DeltaTable", range_of: str = "") -> list[LoggedFile]:
    """The table's live files, each with its range of the column `range_of`."""
    import polars as pl

    # Flattened, deltalake fails where only some files have a deletion vector.
    adds = pl.DataFrame(table.get_add_actions(flatten=False))
    if adds.is_empty():
        return []
    partition_columns = table.metadata().partition_columns

    def field_or_null(column: str, name: str) -> pl.Expr:
        kind = adds.schema.get(column)
        if isinstance(kind, pl.Struct) and name in kind.to_schema():
            return pl.col(column).struct.field(name)
        return pl.lit(None)

    def partition_values(*, as_text: bool) -> pl.Expr:
        if not partition_columns:
            return pl.lit(None)
        values = [
            field_or_null("partition", name).alias(name)
            for name in partition_columns
        ]
        if as_text:
            values = [value.cast(pl.String) for value in values]
        return pl.struct(values)

    def bound(statistic: str) -> pl.Expr:
        # The log has no statistics of a partition column, but has its one value.
        source = "partition" if range_of in partition_columns else statistic
        return field_or_null(source, range_of).cast(pl.String)

    rows = adds.select(
        "path",
        "size_bytes",
        "modification_time",
        "num_records",
        values=partition_values(as_text=False),
        texts=partition_values(as_text=True),
        least=bound("min"),
        greatest=bound("max"),
        deletions=field_or_null("deletion_vector", "pathOrInlineDv"),
    )
    return [
        LoggedFile(
            path=unquote(row["path"]),
            size=row["size_bytes"],
            modified_ms=row["modification_time"],
            rows=row["num_records"],
            partition=row["values"] or {},
            partition_text=row["texts"] or {},
            least=row["least"],
            greatest=row["greatest"],
            deletions=row["deletions"],
        )
        for row in rows.iter_rows(named=True)
    ]


def files_hold_plain_rows(table: "DeltaTable") -> bool:
    """False if the files may hold rows that were deleted, or columns under other names."""
    return not (
        _maps_columns(table) or "deletionVectors" in _reader_features(table)
    )


def _reader_features(table: "DeltaTable") -> list[str]:
    return table.protocol().reader_features or []


def _maps_columns(table: "DeltaTable") -> bool:
    return (
        table.protocol().min_reader_version == 2
        or "columnMapping" in _reader_features(table)
    )


def scan(
    table: "DeltaTable",
    storage_options: dict[str, str],
    without: Collection[str] = (),
) -> "pl.LazyFrame":
    """A table's rows, by the fastest of three readers that gets them right.

    1. Polars streams the Parquet files, if they hold just the table's rows. Only then
       are the files in `without` left out.
    2. Polars's Delta reader takes deletion vectors. It does not take mapped columns,
       v2 checkpoints, or an address with a character such as `[`.
    3. deltalake's own engine takes the rest.
    """
    import polars as pl

    features = set(_reader_features(table))
    if any(feature.startswith("typeWidening") for feature in features):
        raise SettingsError(
            f"{table.table_uri} uses type widening, which only Spark can read.",
        )

    files = logged_files(table)
    maps_columns = _maps_columns(table)
    has_deletions = any(file.deletions for file in files)
    if not (maps_columns or has_deletions):
        wanted = [file for file in files if file.path not in without]
        return _scan_files(table, wanted, storage_options)

    is_clone = any(":/" in file.path for file in files)
    is_local = table.table_uri.startswith(("file:", "/"))
    if is_clone and is_local:
        raise SettingsError(
            f"{table.table_uri} is a changed clone, which only Spark can read here.",
        )
    has_plain_addresses = all(map(_PLAIN_ADDRESS.fullmatch, table.file_uris()))
    needs_deltalake = is_clone or maps_columns or "v2Checkpoint" in features
    if has_plain_addresses and not needs_deltalake:
        access = polars_access(storage_options)
        return pl.scan_delta(table.table_uri, version=table.version(), **access)
    return _scan_with_deltalake(table, storage_options)


def _scan_with_deltalake(
    table: "DeltaTable",
    storage_options: dict[str, str],
) -> "pl.LazyFrame":
    """Reads any table, though in no fixed order and without skipping files."""
    import polars as pl
    from polars.io.plugins import register_io_source

    schema = pl.Schema(table.schema())

    def batches(
        columns: list[str] | None,
        condition: "pl.Expr | None",
        most_rows: int | None,
        _batch_size: int | None,
    ) -> Iterator["pl.DataFrame"]:
        # The scan is lazy, so the token may have expired since the table was opened.
        options = dict(storage_options)
        if isinstance(storage_options, RenewableOptions):
            fresh_token, _ = storage_options.renew()
            options |= fresh_token
        reopened = type(table)(table.table_uri, table.version(), options)

        wanted = pl.Schema({name: schema[name] for name in columns or schema})
        for batch in reopened.scan(columns=wanted.names()):
            rows = pl.DataFrame(batch).cast(wanted)
            rows = rows.head(most_rows or batch.num_rows)
            yield rows if condition is None else rows.filter(condition)
            if most_rows is not None:
                most_rows -= rows.height
                if most_rows <= 0:
                    return

    return register_io_source(batches, schema=schema)


def _scan_files(
    table: "DeltaTable",
    logged: list[LoggedFile],
    storage_options: dict[str, str],
) -> "pl.LazyFrame":
    """Reads the files of each partition, and adds that partition's values from the log."""
    import polars as pl

    schema = pl.Schema(table.schema())
    partition_columns = table.metadata().partition_columns
    partitions = []
    for values, addresses in _addresses_by_partition(table, logged).items():
        rows = pl.scan_parquet(
            addresses,
            schema=schema,
            glob=False,
            hive_partitioning=False,
            missing_columns="insert",
            extra_columns="ignore",
            cast_options=pl.ScanCastOptions(
                # Spark stores times as nanoseconds without a zone.
                datetime_cast=["nanosecond-downcast", "convert-timezone"],
                missing_struct_fields="insert",
            ),
            **polars_access(storage_options),
        )
        constants = [
            pl.lit(value, schema[name]).alias(name)
            for name, value in zip(partition_columns, values, strict=True)
        ]
        partitions.append(rows.with_columns(constants))
    if not partitions:
        return pl.LazyFrame(schema=schema)
    return pl.concat(partitions)


def _addresses_by_partition(
    table: "DeltaTable",
    logged: list[LoggedFile],
) -> dict[tuple[Any, ...], list[str]]:
    root = table.table_uri.rstrip("/")
    if root.startswith("file:"):
        root = unquote(root.removeprefix("file://"))
    addresses = defaultdict(list)
    for file in logged:
        address = _reachable(file.path, root)
        # A shallow clone lists its source's files by their whole addresses.
        if not address.startswith(("/", "az://")):
            address = f"{root}/{address}"
        addresses[tuple(file.partition.values())].append(address)
    return addresses


def _reachable(path: str, table_root: str) -> str:
    """A file's path in a log, as Polars takes it.

    A local table's address leads to a folder.
    """
    address = re.fullmatch(r"abfss://([^@]+)@[^/]+/([^/]+)/(.*)", path)
    if address is None:
        return re.sub("^file:(//)?", "", path)
    workspace, item, rest = address.groups()
    if not table_root.startswith("/"):
        return f"az://{workspace}/{item}/{rest}"
    onelake = Path(re.split("/(?:Tables|Files)/", table_root)[0]).parent
    for folder in onelake.iterdir():
        name = folder.name.lower()
        if item.lower() in (LakehouseFacts(name).id, name, f"{name}.lakehouse"):
            return f"{folder}/{rest}"
    raise SettingsError(
        f"{table_root} is a clone of a table that is not in the local OneLake.",
    )


@dataclass(frozen=True)
class DeltaFile(File):
    """A live file of a Delta table, with all that is needed to read it alone."""

    partition_values: tuple[tuple[str, str | None], ...] = ()
    # Each as it is stored, and as the table has it.
    column_names: tuple[tuple[str, str], ...] = ()
    # A bit for each row, zlib-compressed, as base64.
    deleted_rows: str | None = None


def live_files(lakehouse: Lakehouse, folder: str) -> list[DeltaFile]:
    """The live files of the table in a folder, for a reader that takes one file at a time."""
    import polars as pl
    from deltalake.exceptions import DeltaError

    vectors = []
    try:
        table = Catalog(lakehouse).open(folder)
        files = logged_files(table)
        if any(file.deletions for file in files):
            vectors = pl.DataFrame(table.deletion_vectors()).rows()
    except DeltaError as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(
            f"The log of the Delta table {folder} cannot be read: {cause}",
        ) from None
    deleted_by_file = {
        unquote(address).rpartition("/")[2]: _packed(is_kept)
        for address, is_kept in vectors
    }
    column_names = _stored_column_names(table)

    def described(file: LoggedFile) -> DeltaFile:
        deleted_rows = deleted_by_file.get(file.path.rpartition("/")[2])
        etag = None
        if deleted_rows or column_names:
            # A deletion or a renamed column changes the rows, and not the file.
            etag = fingerprint(file.deletions, deleted_rows, column_names)
        return DeltaFile(
            path=f"{folder}/{file.path}".lstrip("/"),
            size=file.size,
            modified=datetime.fromtimestamp(file.modified_ms / 1000, UTC),
            etag=etag,
            partition_values=tuple(file.partition_text.items()),
            column_names=column_names,
            deleted_rows=deleted_rows,
        )

    return [described(file) for file in files]


def _stored_column_names(table: "DeltaTable") -> tuple[tuple[str, str], ...]:
    """Under column mapping, each column's name in the files and in the table."""
    if not _maps_columns(table):
        return ()
    partition_columns = table.metadata().partition_columns
    return tuple(
        (
            str(
                field.metadata.get(
                    "delta.columnMapping.physicalName",
                    field.name,
                ),
            ),
            field.name,
        )
        for field in table.schema().fields
        if field.name not in partition_columns
    )


def _packed(is_kept: list[bool]) -> str:
    """A deletion vector in the form of `DeltaFile.deleted_rows`."""
    import numpy as np

    is_deleted = ~np.array(is_kept, bool)
    bits = np.packbits(is_deleted).tobytes()
    return base64.b64encode(zlib.compress(bits)).decode()
