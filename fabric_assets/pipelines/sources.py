"""The rows that a Lookup or a Copy reads."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC
from itertools import groupby
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import polars as pl

from fabric_assets.engines.local.onelake.folders import is_table
from fabric_assets.expressions.times import Moment
from fabric_assets.expressions.values import as_text
from fabric_assets.pipelines import selects
from fabric_assets.pipelines.formats import Rows, in_parts, reader_of
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed
from fabric_assets.pipelines.stores import CopyDataset, Stores

_ONLY_FOR_SPEED = (
    "type",
    "queryTimeout",
    "partitionOption",
    "partitionSettings",
    "isolationLevel",
)
_OF_A_BAD_FILE = (
    ValueError,
    OSError,
    EOFError,
    csv.Error,
    BadZipFile,
    pl.exceptions.PolarsError,
)


@dataclass(frozen=True)
class Batch:
    """Some rows of one file, or of a table or query.

    Large ones come in several batches.
    """

    path: Path  # from the source's folder, or else a name for the table
    rows: Rows


def source_of(
    stores: Stores,
    dataset: CopyDataset,
    source: ActivityOptions,
) -> Callable[[], Iterator[Batch]]:
    """Takes a source's options, and returns the function that reads its rows.

    So an option that is refused comes before any reading.
    """
    source.ignore(
        *_ONLY_FOR_SPEED,
        "maxConcurrentConnections",
        "disableMetricsCollection",
    )
    added = source.take("additionalColumns", [])
    read = (
        _table(stores, dataset, source)
        if dataset.is_table
        else _files(stores, dataset, source)
    )
    return lambda: (_with_columns(batch, added) for batch in read())


def whole_files(batches: Iterator[Batch]) -> list[Batch]:
    """Joins batches into one for each file."""
    whole = []
    for path, group in groupby(batches, lambda batch: batch.path):
        parts: list[Any] = [batch.rows for batch in group]
        whole.append(
            Batch(path, pl.concat(parts) if len(parts) > 1 else parts[0]),
        )
    return whole


def _table(
    stores: Stores,
    dataset: CopyDataset,
    source: ActivityOptions,
) -> Callable[[], Iterator[Batch]]:
    """The function that reads a table, as of a version or a time, or runs a query."""
    options = dataset.options
    options.ignore("database")
    schema = options.take("schema")
    name = options.take("table")
    path = Path(
        ".".join(map(as_text, filter(None, [schema, name or "data", "rows"]))),
    )
    query = source.take("sqlReaderQuery")
    if query or dataset.store != "lakehouse":
        tree = query or selects.whole_table(schema, name)
        return lambda: iter(
            [Batch(path, selects.select(stores, dataset, tree))],
        )

    version = source.take("versionAsOf")
    time = source.take("timestampAsOf")
    as_of = version
    if time:
        as_of = Moment.parse(time).clock.replace(tzinfo=UTC)
    elif version:
        as_of = int(version)

    def read() -> Iterator[Batch]:
        location, folder = stores.table(dataset.item, schema, name)
        if not is_table(folder):
            raise ActivityFailed(f"The table {location} does not exist.")
        return (
            Batch(path, part)
            for part in in_parts(stores.rows(location, folder, as_of))
        )

    return read


def _files(
    stores: Stores,
    dataset: CopyDataset,
    source: ActivityOptions,
) -> Callable[[], Iterator[Batch]]:
    """The function that reads each file that the source selects."""
    selection = stores.selection(dataset, source.part("storeSettings"))
    parse = reader_of(dataset, source.part("formatSettings"))

    def read(file: Path) -> Iterator[Batch]:
        path = file.relative_to(selection.root)
        try:
            yield from (Batch(path, part) for part in parse(file))
        except ActivityFailed as error:
            raise ActivityFailed(f"{path}: {error}") from None
        except _OF_A_BAD_FILE as error:  # its message may go on to quote a row
            cause = str(error).partition("\n")[0].split(": ")[:2]
            raise ActivityFailed(
                f"{path} is no {dataset.format}: {': '.join(cause)}",
            ) from None

    return lambda: (
        batch for file in selection.existing_files() for batch in read(file)
    )


def _with_columns(batch: Batch, added: list[dict[str, Any]]) -> Batch:
    """Adds a source's `additionalColumns`: constants, copies of columns, or the file's name."""
    rows = batch.rows
    of_file = {
        "$$FILEPATH": batch.path.as_posix(),
        "$$FILENAME": batch.path.name,
    }
    for column in added:
        name = column["name"]
        value = as_text(column.get("value"))
        copied = (
            value.removeprefix("$$COLUMN:")
            if value.startswith("$$COLUMN:")
            else None
        )
        value = of_file.get(value, value)
        if isinstance(rows, list):
            rows = [
                row | {name: row.get(copied) if copied else value}
                for row in rows
            ]
        elif name in rows.columns or (copied and copied not in rows.columns):
            raise ActivityFailed(
                f"The column {name} cannot be added to these rows.",
            )
        elif rows.width:
            rows = rows.with_columns(
                (rows[copied] if copied else pl.lit(value)).alias(name),
            )
    return Batch(batch.path, rows)
