"""The Copy activity, from a lakehouse, Warehouse or SQL database into a lakehouse."""

import re
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import DeltaError

from fabric_assets.engines.local.onelake.folders import is_table, why_owned
from fabric_assets.errors import SettingsError, summary
from fabric_assets.expressions.values import key_in
from fabric_assets.lakehouse.names import Location
from fabric_assets.pipelines import formats
from fabric_assets.pipelines.conversion import Translator, for_delta
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed
from fabric_assets.pipelines.sources import Batch, source_of, whole_files
from fabric_assets.pipelines.stores import CopyDataset, Stores

# Told of a write to a table: before it begins, with False, and when it has finished,
# with True.
NoteWrite = Callable[[Location, bool], None]

_ONLY_FOR_SPEED = (
    "enableStaging",
    "stagingSettings",
    "parallelCopies",
    "dataIntegrationUnits",
)
_OF_ANY_SINK = (
    "type",
    "maxConcurrentConnections",
    "writeBatchSize",
    "writeBatchTimeout",
)
_NEEDS_MAPPING = re.compile(r"[ ,;{}()\n\t=]")  # in a column's name


def copy(
    stores: Stores,
    settings: ActivityOptions,
    note_write: NoteWrite,
) -> dict[str, Any]:
    """Runs a Copy activity, and returns its output. All its options are checked first."""
    settings.ignore(*_ONLY_FOR_SPEED, "validateDataConsistency", "logSettings")
    source = settings.part("source")
    sink = ActivityOptions(
        settings.take("sink") or settings.take("destination"),
        "sink",
    )
    sink.ignore(*_OF_ANY_SINK, "disableMetricsCollection")
    origin = stores.dataset(source)
    destination = stores.dataset(sink)
    work: Callable[[], dict[str, Any]]
    if "Binary" in (origin.format, destination.format):
        work = _binary_copy(stores, origin, source, destination, sink)
    else:
        read = source_of(stores, origin, source)
        translator = Translator(settings.part("translator"))
        write: Callable[[Iterator[Batch]], int]
        if destination.is_table:
            write = _TableSink.of(
                stores,
                destination,
                sink,
                translator,
                note_write,
            ).write
        else:
            write = _file_sink(stores, destination, sink, translator)
        work = lambda: _counts(read(), write, origin)  # noqa: E731
    settings.refuse_the_rest()
    sink.refuse_the_rest()
    details = [{"status": "Succeeded", "duration": 0}]
    return work() | {
        "errors": [],
        "copyDuration": 0,
        "executionDetails": details,
    }


def _counts(
    batches: Iterator[Batch],
    write: Callable[[Iterator[Batch]], int],
    origin: CopyDataset,
) -> dict[str, Any]:
    """Writes the batches, and returns the counts of rows and files for the Copy's output."""
    rows_read: Counter[Path] = Counter()

    def counted(batch: Batch) -> Batch:
        rows_read[batch.path] += len(batch.rows)
        return batch

    copied = write(map(counted, batches))
    files = {} if origin.is_table else {"filesRead": len(rows_read)}
    return {"rowsRead": rows_read.total(), "rowsCopied": copied, **files}


@dataclass(frozen=True)
class _FileNames:
    """Where the files of a sink go."""

    folder: Path
    name: str | None
    behaviour: str

    @classmethod
    def of(
        cls,
        stores: Stores,
        dataset: CopyDataset,
        sink: ActivityOptions,
    ) -> "_FileNames":
        folder, name = stores.location(dataset)
        store = sink.part("storeSettings")
        store.ignore("type", "maxConcurrentConnections", "blockSizeInMB")
        behaviour = store.choice(
            "copyBehavior",
            "PreserveHierarchy",
            "FlattenHierarchy",
            "MergeFiles",
        )
        if name:
            file = stores.path(dataset, folder, name)
            return cls(file.parent, file.name, "MergeFiles")
        return cls(stores.path(dataset, folder), None, behaviour)

    def save(self, source: Path, extension: str, content: bytes) -> Path:
        if self.behaviour == "PreserveHierarchy":
            file = self.folder / source.with_suffix(extension)
        else:
            file = self.folder / (
                self.name or f"data_{uuid.uuid4()}{extension}"
            )
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return file


def _binary_copy(
    stores: Stores,
    origin: CopyDataset,
    source: ActivityOptions,
    destination: CopyDataset,
    sink: ActivityOptions,
) -> Callable[[], dict[str, Any]]:
    """Takes the options of a Copy of binary files, and returns the function that does it."""
    if origin.format != destination.format:
        raise SettingsError("Binary files can be copied only to binary files.")
    source.ignore("type")
    source.part("formatSettings").ignore("type")
    store = source.part("storeSettings")
    moves = store.take("deleteFilesAfterCompletion", False)
    selection = stores.selection(origin, store)
    unpack = formats.unpacker_of(origin)
    pack = formats.packer_of(destination)
    names = _FileNames.of(stores, destination, sink)

    def work() -> dict[str, Any]:
        files = selection.existing_files()
        if len(files) > 1 and names.behaviour == "MergeFiles":
            raise ActivityFailed("Binary files cannot be merged into one.")
        for file in files:
            content = pack(unpack(file.read_bytes()))
            saved = names.save(
                file.relative_to(selection.root),
                file.suffix,
                content,
            )
            if moves and not saved.samefile(file):
                file.unlink()
        return {"filesRead": len(files), "filesWritten": len(files)}

    return work


def _file_sink(
    stores: Stores,
    dataset: CopyDataset,
    sink: ActivityOptions,
    translator: Translator,
) -> Callable[[Iterator[Batch]], int]:
    """Takes a file sink's options, and returns a function that writes rows and counts them."""
    encode, extension = formats.writer_of(dataset, sink.part("formatSettings"))
    names = _FileNames.of(stores, dataset, sink)

    def write(parts: Iterator[Batch]) -> int:
        batches = whole_files(parts)
        is_json = dataset.format == "Json" and not translator.has_mappings
        if names.behaviour == "MergeFiles":
            groups = [batches] if batches else []
        else:
            groups = [[batch] for batch in batches]
        files: list[tuple[Path, formats.Rows]] = []
        for group in groups:
            if is_json and isinstance(group[0].rows, list):
                records: list[Any] = [
                    row for batch in group for row in batch.rows
                ]
                files.append((group[0].path, records))
            else:
                tables = [
                    translator.table(batch.rows).lazy() for batch in group
                ]
                files.append((group[0].path, _joined(tables).collect()))
        for path, rows in files:
            names.save(path, extension, encode(rows))
        return sum(len(rows) for _, rows in files)

    return write


def _joined(frames: Sequence[pl.LazyFrame]) -> pl.LazyFrame:
    """Concatenates frames by their columns' names, whatever their case.

    A column keeps the spelling that it first comes with.
    """
    spellings: dict[str, str] = {}
    renamed = []
    for frame in frames:
        names = frame.collect_schema().names()
        if len({name.lower() for name in names}) < len(names):
            raise ActivityFailed(
                "The names of two columns differ only in case.",
            )
        if names:
            renamed.append(
                frame.rename(
                    {
                        name: spellings.setdefault(name.lower(), name)
                        for name in names
                    },
                ),
            )
    return (
        pl.concat(renamed, how="diagonal_relaxed")
        if renamed
        else pl.LazyFrame()
    )


@dataclass(frozen=True)
class _TableSink:
    """A lakehouse table that a Copy writes, with the options for doing so."""

    location: Location
    folder: Path
    action: str
    keys: list[str]  # of an upsert
    partitions: list[str]
    translator: Translator
    note_write: NoteWrite

    @classmethod
    def of(
        cls,
        stores: Stores,
        dataset: CopyDataset,
        sink: ActivityOptions,
        translator: Translator,
        note: NoteWrite,
    ) -> "_TableSink":
        sink.ignore("applyVOrder")
        action = sink.choice(
            "tableActionOption",
            "Append",
            "Overwrite",
            "OverwriteSchema",
            "Upsert",
        )
        keys = sink.part("upsertSettings").take("keys", [])
        is_partitioned = (
            sink.choice("partitionOption", "None", "PartitionByKey") != "None"
        )
        partitions = sink.take("partitionNameList", [])
        location, folder = stores.table_of(dataset)
        return cls(
            location=location,
            folder=folder,
            action=action,
            keys=keys,
            partitions=partitions if is_partitioned else [],
            translator=translator,
            note_write=note,
        )

    def write(self, batches: Iterator[Batch]) -> int:
        """Writes the batches to the table in one commit, and returns the number of rows.

        The rows wait on disk until all are read, so a bad file leaves the table as it is.
        """
        if reason := why_owned(self.folder):
            raise SettingsError(reason)
        table = DeltaTable(self.folder) if is_table(self.folder) else None
        # Fabric's editor writes OverwriteSchema. The older Overwrite replaces the
        # columns too.
        replaces = self.action.startswith("Overwrite")
        kept_schema = (
            pl.Schema(table.schema()) if table and not replaces else None
        )
        count = 0
        given: set[str] = set()
        parts: list[pl.LazyFrame] = []
        with tempfile.TemporaryDirectory() as scratch:
            for batch in batches:
                frame = self.translator.table(batch.rows)
                if not frame.width:
                    continue
                count += frame.height
                given |= {name.lower() for name in frame.columns}
                part = Path(scratch, f"{len(parts)}.parquet")
                frame = (
                    self._fitted(frame, kept_schema) if kept_schema else frame
                )
                frame.write_parquet(part, compression="lz4", statistics=False)
                parts.append(pl.scan_parquet(part, glob=False))
            if not parts and table and replaces:
                raise SettingsError(
                    f"It has no file with columns with which to overwrite {self.location}.",
                )
            if parts:
                rows = (
                    _joined(parts) if kept_schema else for_delta(_joined(parts))
                )
                self.note_write(self.location, False)
                try:
                    self._commit(table, rows, replaces, given)
                except DeltaError as error:
                    message = (
                        f"{self.location} cannot be written. {summary(error)}"
                    )
                    # Rows that break a constraint would fail on Fabric too.
                    if "validation" in str(error).lower():
                        raise ActivityFailed(message) from None
                    raise SettingsError(message) from None
                self.note_write(self.location, True)
        return count

    def _fitted(self, rows: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
        """Gives rows the columns and types of the existing table. A missing column is null."""
        if extra := [
            name for name in rows.columns if key_in(schema, name) is None
        ]:
            raise ActivityFailed(
                f"The table {self.location} has no column {', '.join(extra)}.",
            )
        columns = []
        if rows.width:
            for name, kind in schema.items():
                own = key_in(rows.schema, name)
                column = rows[own] if own else pl.Series([None] * rows.height)
                columns.append(
                    self.translator.converted(column.alias(name), kind),
                )
        return pl.DataFrame(columns)

    def _commit(
        self,
        table: DeltaTable | None,
        rows: pl.LazyFrame,
        replaces: bool,
        given: set[str],
    ) -> None:
        """Upserts, appends or overwrites, as the sink's action says.

        `given` are the source's columns in lower case. An upsert leaves the others alone.
        """
        schema = rows.collect_schema()
        if self.action == "Upsert":
            keys = [key_in(schema, key) for key in self.keys]
            if not keys or not given.issuperset(
                key.lower() for key in self.keys
            ):
                raise ActivityFailed(
                    "An upsert needs key columns that its rows have.",
                )
            if rows.select(keys).collect().is_duplicated().any():
                raise SettingsError(
                    "Two rows of its upsert have one key. Which wins is not known.",
                )
        if table and self.action == "Upsert":
            names = ('"{}"'.format(str(key).replace('"', '""')) for key in keys)
            same_key = " AND ".join(f"t.{name} = s.{name}" for name in names)
            merge = table.merge(
                rows.collect(),
                same_key,
                source_alias="s",
                target_alias="t",
            )
            others = [name for name in schema if name.lower() not in given]
            merge = merge.when_matched_update_all(except_cols=others)
            merge.when_not_matched_insert_all().execute()
        elif table and not replaces:
            write_deltalake(table, _as_stream(rows), mode="append")
        else:
            is_mapped = not table and any(map(_NEEDS_MAPPING.search, schema))
            write_deltalake(
                self.folder,
                _as_stream(rows),
                mode="append" if self.action == "Append" else "overwrite",
                schema_mode="overwrite" if table else None,
                partition_by=self.partitions or None,
                configuration=(
                    {"delta.columnMapping.mode": "name"} if is_mapped else None
                ),
            )


def _as_stream(rows: pl.LazyFrame) -> pa.RecordBatchReader:
    schema = pl.DataFrame(schema=rows.collect_schema()).to_arrow().schema
    batches = (
        batch
        for part in rows.collect_batches()
        for batch in part.to_arrow().to_batches()
    )
    return pa.RecordBatchReader.from_batches(schema, batches)
