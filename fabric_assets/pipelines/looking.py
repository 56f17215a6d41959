"""The activities Lookup, GetMetadata and Delete."""

import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl

from fabric_assets.engines.local.onelake.folders import is_table
from fabric_assets.errors import SettingsError
from fabric_assets.expressions.values import as_text, key_in
from fabric_assets.pipelines.conversion import as_records
from fabric_assets.pipelines.formats import reader_of
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed
from fabric_assets.pipelines.sources import source_of
from fabric_assets.pipelines.stores import CopyDataset, Selection, Stores

# Fabric's limits on a Lookup's output.
_MOST_ROWS = 5000
_MOST_BYTES = 4 * 2**20
_TYPE_NAMES = {
    "Float64": "Double",
    "Float32": "Single",
    "Datetime": "DateTime",
    "Date": "DateTime",
}


def lookup(
    stores: Stores,
    settings: ActivityOptions,
    warn: Callable[[str], None],
) -> dict[str, Any]:
    """Runs a Lookup. Like Fabric's it keeps only the first 5,000 rows, but it says so."""
    read = source_of(stores, stores.dataset(settings), settings.part("source"))
    wants_one = settings.take("firstRowOnly", True)
    settings.refuse_the_rest()
    limit = 1 if wants_one else _MOST_ROWS + 1
    records: list[dict[str, Any]] = []
    for batch in read():
        rows = batch.rows[: limit - len(records)]
        records += rows if isinstance(rows, list) else as_records(rows)
    if wants_one:
        return {"firstRow": records[0]} if records else {}
    if len(records) > _MOST_ROWS:
        warn(
            f"A Lookup has more than {_MOST_ROWS:,} rows. As on Fabric, the rest are"
            " dropped.",
        )
    records = records[:_MOST_ROWS]
    if len(as_text(records).encode()) > _MOST_BYTES:
        raise ActivityFailed("Its result is larger than 4 MB.")
    return {"count": len(records), "value": records}


def get_metadata(stores: Stores, settings: ActivityOptions) -> dict[str, Any]:
    """Runs a GetMetadata, and returns the fields of its `fieldList`."""
    dataset = stores.dataset(settings)
    fields = [as_text(name) for name in settings.take("fieldList", [])]
    facts = (
        _of_table(stores, dataset)
        if dataset.is_table
        else _of_path(stores, dataset, settings)
    )
    settings.refuse_the_rest()
    if facts is None:
        if "exists" not in map(str.lower, fields):
            raise ActivityFailed(
                "What it asks about does not exist.",
                "PathNotFound",
            )
        return {"exists": False}
    facts["exists"] = lambda: True
    keys = [
        key_in(facts, name) or settings.refuse(f"fieldList: {name}")
        for name in fields
    ]
    return {key: facts[key]() for key in keys}


# By field. Each is worked out only if it is asked for.
FileMetadata = dict[str, Callable[[], Any]]


def _of_columns(columns: Callable[[], pl.Schema]) -> FileMetadata:
    def structure() -> list[dict[str, str]]:
        kinds = {name: type(kind).__name__ for name, kind in columns().items()}
        return [
            {"name": name, "type": _TYPE_NAMES.get(kind, kind)}
            for name, kind in kinds.items()
        ]

    return {"structure": structure, "columnCount": lambda: len(columns())}


def _of_table(stores: Stores, dataset: CopyDataset) -> FileMetadata | None:
    """The metadata fields of a table, or None if it does not exist."""
    location, folder = stores.table_of(dataset)
    if dataset.store == "lakehouse" and not is_table(folder):
        return None
    return _of_columns(stores.rows(location, folder).collect_schema)


def _of_path(
    stores: Stores,
    dataset: CopyDataset,
    settings: ActivityOptions,
) -> FileMetadata | None:
    """The metadata fields of a file or a folder, or None if it does not exist."""
    path = stores.path(dataset, *stores.location(dataset))
    store = settings.part("storeSettings")
    format_settings = settings.part("formatSettings")
    store.ignore("type", "recursive", "maxConcurrentConnections")
    format_settings.ignore("type")
    parse = (
        None
        if dataset.format == "Binary"
        else reader_of(dataset, format_settings)
    )
    children = sorted(path.iterdir()) if path.is_dir() else []
    wanted = Selection(path, children).modified_within(store).files
    if not path.exists():
        return None

    def kind(entry: Path) -> str:
        return "Folder" if entry.is_dir() else "File"

    modified = datetime.fromtimestamp(path.stat().st_mtime, UTC)
    facts: FileMetadata = {
        "itemName": lambda: path.name,
        "itemType": lambda: kind(path),
        "lastModified": lambda: f"{modified:%FT%T}Z",
    }
    if path.is_dir():
        return facts | {
            "childItems": lambda: [
                {"name": entry.name, "type": kind(entry)} for entry in wanted
            ],
        }
    facts["size"] = lambda: path.stat().st_size
    if parse:
        facts |= _of_columns(lambda: pl.DataFrame(next(parse(path))).schema)
    return facts


def delete(stores: Stores, settings: ActivityOptions) -> dict[str, Any]:
    """Runs a Delete of files. What is not there is no fault."""
    dataset = stores.dataset(settings)
    if dataset.is_table:
        raise SettingsError("A Delete of a table cannot be run here.")
    store = {
        "recursive": settings.take("recursive"),
        **settings.take("storeSettings", {}),
    }
    store_options = ActivityOptions(store, "storeSettings")
    selection = stores.selection(dataset, store_options)
    settings.ignore(
        "enableLogging",
        "logStorageSettings",
        "maxConcurrentConnections",
    )
    dataset.options.ignore(
        "columnDelimiter",
        "quoteChar",
        "escapeChar",
        "firstRowAsHeader",
    )
    dataset.options.ignore(
        "compressionCodec",
        "compression",
        "sheetName",
        "encodingName",
    )
    settings.refuse_the_rest()
    store_options.refuse_the_rest()
    for file in selection.files:
        file.unlink()
    root = selection.root
    must_stay = root.is_symlink() or root.name == "Files"
    if selection.is_whole_folder and root.is_dir() and not must_stay:
        shutil.rmtree(root)
    return {"filesDeleted": len(selection.files)}
