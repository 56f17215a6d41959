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
from fabric_assets.lakehouse.files import File, Lakehouse, Options, polars_access
from fabric_assets.lakehouse.names import LakehouseFacts

if TYPE_CHECKING:
    import polars as pl
    from deltalake import DeltaTable


_ROOT = "Tables"
_DEFAULT_SCHEMA = "dbo"

LOG = "_delta_log"
Action = dict[str, dict[str, Any]]  # such as {"add": {"path": ...}}
_PLAIN_ADDRESS = re.compile(r"[-\w./:=@]+", re.ASCII)


@dataclass(frozen=True)
class Catalog:
    """Names are `table` or `schema.table`. As in Spark, their case does not matter."""

    lakehouse: Lakehouse

    def _folders(self, parent: str) -> list[str]:
        return sorted(folder.rpartition("/")[2] for folder in self.lakehouse.children(parent)[0])

    def _child(self, parent: str, name: str) -> str | None:
        folders = self._folders(parent)
        alike = [name] if name in folders else [f for f in folders if f.lower() == name.lower()]
        return f"{parent}/{alike[0]}" if alike else None

    def _is_table(self, folder: str) -> bool:
        return LOG in self._folders(folder)

    def _schema_folders(self, schema: str | None) -> list[str]:
        """Where a schema's tables may lie. Without schemas, Fabric calls `Tables` itself dbo."""
        default = self.lakehouse.tables.partition("/")[2] or _DEFAULT_SCHEMA
        if schema is None or schema.lower() == default.lower():
            return list(dict.fromkeys([self.lakehouse.tables, f"{_ROOT}/{default}"]))
        folder = self._child(_ROOT, schema)
        return [folder] if folder else []

    def find(self, table: str, schema: str | None = None) -> str | None:
        """The table's folder, such as `Tables/dbo/scores`."""
        folders = (self._child(parent, table) for parent in self._schema_folders(schema))
        return next((folder for folder in folders if folder and self._is_table(folder)), None)

    def names(self, schema: str | None = None) -> list[str]:
        return [
            name
            for parent in self._schema_folders(schema)
            for name in self._folders(parent)
            if self._is_table(f"{parent}/{name}")
        ]

    def with_schema(self, path: str) -> str:
        """Turns `Tables/x` into `Tables/dbo/x` if the lakehouse has schemas. Other paths stay."""
        root, _, rest = path.partition("/")
        first, _, deeper = rest.rstrip("/").partition("/")
        default = self.lakehouse.tables
        if root != _ROOT or not first or default in (_ROOT, f"{_ROOT}/{first}"):
            return path
        is_schema = first in self._folders(_ROOT)
        is_table = first in self._folders(default)
        # One name is a table, also one yet to be written. More names start with a schema.
        names_table = (is_table and not is_schema) if deeper else (is_table or not is_schema)
        return f"{default}/{rest}" if names_table else path

    def open(self, folder: str) -> "DeltaTable":
        from deltalake import DeltaTable

        location = f"{self.lakehouse.native_root}/{folder}"
        return DeltaTable(location, storage_options=self.lakehouse.options())

    def read(self, name: str) -> "pl.LazyFrame":
        """The table's rows at its present version."""
        from deltalake.exceptions import DeltaError

        schema, _, table = name.partition(".")
        folder = self.find(name) or (self.find(table, schema) if table else None)
        if folder is None:
            known = ", ".join(self.names()[:30]) or "none yet"
            raise SettingsError(
                f"The lakehouse has no Delta table named '{name}'. Its tables are: {known}. "
                "Name a table of another schema as schema.table."
            )
        try:
            return scan(self.open(folder), self.lakehouse.options())
        except DeltaError as error:
            raise SettingsError(
                f"The Delta table {name} cannot be read. {summary(error)}"
            ) from None


def commit_files(lakehouse: Lakehouse, folder: str) -> list[File]:
    """Of the table in this folder, oldest first."""
    files = lakehouse.children(f"{folder}/{LOG}")[1]
    commits = (file for file in files if file.name[:20].isdigit() and file.name[20:] == ".json")
    return sorted(commits, key=lambda file: file.name)


def read_commit(lakehouse: Lakehouse, folder: str, version: int) -> list[Action] | None:
    """None if it has been cleaned away."""
    try:
        lines = lakehouse.read(f"{folder}/{LOG}/{version:020}.json").splitlines()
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
    import polars as pl

    # Flattened, deltalake fails where only some files have a deletion vector.
    adds = pl.DataFrame(table.get_add_actions(flatten=False))
    if adds.is_empty():
        return []
    keys = table.metadata().partition_columns

    def part(column: str, name: str) -> pl.Expr:
        kind = adds.schema.get(column)
        is_known = isinstance(kind, pl.Struct) and name in kind.to_schema()
        return pl.col(column).struct.field(name) if is_known else pl.lit(None)

    def partition(kind: pl.DataType | None) -> pl.Expr:
        values = {key: part("partition", key) for key in keys}
        fields = [(value.cast(kind) if kind else value).alias(key) for key, value in values.items()]
        return pl.struct(fields) if keys else pl.lit(None)

    def bound(end: str) -> pl.Expr:
        return part("partition" if range_of in keys else end, range_of).cast(pl.String)

    rows = adds.select(
        "path",
        "size_bytes",
        "modification_time",
        "num_records",
        values=partition(None),
        texts=partition(pl.String()),
        least=bound("min"),
        greatest=bound("max"),
        deletions=part("deletion_vector", "pathOrInlineDv"),
    )
    return [
        LoggedFile(unquote(path), size, modified, count, values or {}, texts or {}, *ends)
        for path, size, modified, count, values, texts, *ends in rows.iter_rows()
    ]


def files_hold_plain_rows(table: "DeltaTable") -> bool:
    """False if the files may hold rows that were deleted, or columns under other names."""
    return not (_maps_columns(table) or "deletionVectors" in _reader_features(table))


def _reader_features(table: "DeltaTable") -> list[str]:
    return table.protocol().reader_features or []


def _maps_columns(table: "DeltaTable") -> bool:
    return table.protocol().min_reader_version == 2 or "columnMapping" in _reader_features(table)


def scan(
    table: "DeltaTable", storage_options: dict[str, str], without: Collection[str] = ()
) -> "pl.LazyFrame":
    """Polars streams the live files, unless only a Delta reader can tell their rows.

    Polars's own Delta reader takes deletion vectors, but not mapped columns, v2 checkpoints or an
    address with a character such as `[`. The files `without` are left out, if Polars streams them.
    """
    import polars as pl

    features = set(_reader_features(table))
    if any(feature.startswith("typeWidening") for feature in features):
        raise SettingsError(f"{table.table_uri} uses type widening, which only Spark can read.")
    files = logged_files(table)
    if not (_maps_columns(table) or any(file.deletions for file in files)):
        wanted = [file for file in files if file.path not in without]
        return _scan_files(table, wanted, storage_options)
    is_plain = all(map(_PLAIN_ADDRESS.fullmatch, table.file_uris()))
    is_own = not any(":/" in file.path for file in files)
    if not is_own and table.table_uri.startswith(("file:", "/")):
        raise SettingsError(
            f"{table.table_uri} is a changed clone, which only Spark can read here."
        )
    if is_plain and is_own and not _maps_columns(table) and "v2Checkpoint" not in features:
        return pl.scan_delta(
            table.table_uri, version=table.version(), **polars_access(storage_options)
        )

    # deltalake's own engine reads any table, though in no fixed order and without skipping files.
    def batches(
        columns: list[str] | None, condition: "pl.Expr | None", most_rows: int | None, _: int | None
    ) -> Iterator["pl.DataFrame"]:
        renewed = storage_options.renew()[0] if isinstance(storage_options, Options) else {}
        fresh = type(table)(table.table_uri, table.version(), {**storage_options, **renewed})
        wanted = pl.Schema({name: schema[name] for name in columns or schema})
        for batch in fresh.scan(columns=wanted.names()):
            rows = pl.DataFrame(batch).cast(wanted).head(most_rows or batch.num_rows)
            yield rows if condition is None else rows.filter(condition)
            if most_rows is not None and (most_rows := most_rows - rows.height) <= 0:
                return

    from polars.io.plugins import register_io_source

    schema = pl.Schema(table.schema())
    return register_io_source(batches, schema=schema)


def _scan_files(
    table: "DeltaTable", logged: list[LoggedFile], storage_options: dict[str, str]
) -> "pl.LazyFrame":
    """The live files of each partition, with that partition's values from the log."""
    import polars as pl

    schema, keys = pl.Schema(table.schema()), table.metadata().partition_columns
    root = table.table_uri.rstrip("/")
    addresses = defaultdict(list)
    root = unquote(root.removeprefix("file://")) if root.startswith("file:") else root
    for file in logged:
        # A shallow clone lists its source's files by their whole addresses.
        whole = _reachable(file.path, root)
        is_whole = whole.startswith(("/", "az://"))
        addresses[tuple(file.partition.values())].append(whole if is_whole else f"{root}/{whole}")
    partitions = [
        pl.scan_parquet(
            files,
            schema=schema,
            glob=False,
            hive_partitioning=False,
            missing_columns="insert",
            extra_columns="ignore",
            cast_options=pl.ScanCastOptions(  # Spark stores times as nanoseconds without a zone
                datetime_cast=["nanosecond-downcast", "convert-timezone"],
                missing_struct_fields="insert",
            ),
            **polars_access(storage_options),
        ).with_columns(
            pl.lit(value, schema[key]).alias(key) for key, value in zip(keys, values, strict=True)
        )
        for values, files in addresses.items()
    ]
    return pl.concat(partitions) if partitions else pl.LazyFrame(schema=schema)


def _reachable(path: str, table_root: str) -> str:
    """A file's path in a log, as Polars takes it. A local table's address leads to a folder."""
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
    raise SettingsError(f"{table_root} is a clone of a table that is not in the local OneLake.")


@dataclass(frozen=True)
class DeltaFile(File):
    partition_values: tuple[tuple[str, str | None], ...] = ()
    column_names: tuple[tuple[str, str], ...] = ()  # each as it is stored, and as the table has it
    deleted_rows: str | None = None  # a bit for each row, zlib-compressed, as base64


def live_files(lakehouse: Lakehouse, folder: str) -> list[DeltaFile]:
    import polars as pl
    from deltalake.exceptions import DeltaError

    try:
        table = Catalog(lakehouse).open(folder)
        files = logged_files(table)
        has_deletions = any(file.deletions for file in files)
        vectors = pl.DataFrame(table.deletion_vectors()).rows() if has_deletions else []
    except DeltaError as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(
            f"The log of the Delta table {folder} cannot be read: {cause}"
        ) from None
    deleted = {unquote(address).rpartition("/")[2]: _packed(kept) for address, kept in vectors}
    names = tuple(
        (str(field.metadata.get("delta.columnMapping.physicalName", field.name)), field.name)
        for field in table.schema().fields
        if _maps_columns(table) and field.name not in table.metadata().partition_columns
    )
    return [
        DeltaFile(
            f"{folder}/{file.path}".lstrip("/"),
            file.size,
            datetime.fromtimestamp(file.modified_ms / 1000, UTC),
            # A deletion or a renamed column changes the rows, and not the file.
            fingerprint(file.deletions, rows, names) if rows or names else None,
            tuple(file.partition_text.items()),
            names,
            rows,
        )
        for file in files
        for rows in [deleted.get(file.path.rpartition("/")[2])]
    ]


def _packed(kept: list[bool]) -> str:
    import numpy as np

    return base64.b64encode(zlib.compress(np.packbits(~np.array(kept, bool)).tobytes())).decode()
