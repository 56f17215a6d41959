"""Finds the tables and files that an activity's dataset names, in the local OneLake."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import polars as pl
from deltalake import DeltaTable

from fabric_assets.engines.local.onelake.folders import (
    Folders,
    child,
    folder_of,
    is_table,
)
from fabric_assets.errors import SettingsError
from fabric_assets.expressions.times import Moment
from fabric_assets.expressions.values import as_text
from fabric_assets.lakehouse.catalog import scan
from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Location
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed
from fabric_assets.project.activities import connection_of, lakehouse_of


@dataclass(frozen=True)
class CopyDataset:
    format: str  # such as LakehouseTable or DelimitedText
    store: str  # its kind in lower case, such as lakehouse
    item: str  # the name of its lakehouse, Warehouse or database
    options: ActivityOptions

    @property
    def is_table(self) -> bool:
        return self.format.endswith("Table")


@dataclass(frozen=True)
class Stores:
    """Resolves datasets to the tables and files of the local OneLake."""

    workspace: Folder
    folders: Folders
    now: Callable[[], datetime]

    def dataset(self, owner: ActivityOptions) -> CopyDataset:
        given = owner.part("datasetSettings")
        links = {
            name: given.take(name)
            for name in ("linkedService", "connectionSettings")
        }
        store, item_id, name = connection_of(links)
        given.ignore(
            "annotations",
            "schema",
            "externalReferences",
            "description",
        )
        kind = str(given.take("type"))
        return CopyDataset(
            kind,
            store,
            self._item(store, item_id, name),
            given.part("typeProperties"),
        )

    def _item(self, store: str, item_id: Any, name: Any) -> str:
        """The name of the lakehouse, Warehouse or database that a connection leads to.

        A lakehouse's SQL endpoint passes for a Warehouse, and has the lakehouse's name.
        """
        if store != "lakehouse":
            for reference in (item_id, name):
                for kind in ("Warehouse", "SQLDatabase"):
                    if database := self.workspace.find(kind, str(reference)):
                        return database.name
        if lakehouse := lakehouse_of(item_id, name, self.folders.names):
            return lakehouse.name
        raise SettingsError(
            f"It uses {name} ({item_id}), which is not known here. Say where that leads"
            f" in fabric-assets.yaml, as `lakehouses: {{{item_id}: <name>}}`.",
        )

    def table(
        self,
        item: str,
        schema: object,
        name: object,
    ) -> tuple[Location, Path]:
        """A table's location and its folder, whether or not it exists.

        A new one's folder has its name as it is written.
        """
        if not name:
            raise ActivityFailed("It names no table.")
        names = self.folders.names
        schema = as_text(schema) or DEFAULT_SCHEMA
        name = as_text(name)
        # A Warehouse, of which nothing has been copied.
        if item.lower() not in names.lakehouses:
            return (
                Location(item, "Tables/" + f"{schema}/{name}".lower()),
                self.folders.root / item / "none",
            )
        location = names.table(["", item, schema, name])
        folder = folder_of(
            self.folders.lakehouse(location.lakehouse),
            location.path,
        )
        return location, folder if folder.exists() else child(
            folder.parent,
            name,
        )

    def table_of(self, dataset: CopyDataset) -> tuple[Location, Path]:
        options = dataset.options
        options.ignore("database")
        return self.table(
            dataset.item,
            options.take("schema"),
            options.take("table"),
        )

    def rows(
        self,
        location: Location,
        folder: Path,
        version: int | datetime | None = None,
    ) -> pl.LazyFrame:
        if not is_table(folder):
            raise SettingsError(
                f"It reads the table {location}, which is not in the local OneLake. Put it"
                " there.",
            )
        table = DeltaTable(folder)
        if version is not None:
            table.load_as_version(version)
        return scan(table, {})

    def path(self, dataset: CopyDataset, *parts: object) -> Path:
        """The path of these parts below the Files of the dataset's lakehouse."""
        relative = "/".join(as_text(part).strip("/") for part in parts if part)
        if ".." in relative.split("/"):
            raise SettingsError(f"The path {relative} leads out of its folder.")
        return self.folders.lakehouse(dataset.item) / "Files" / relative

    def location(self, dataset: CopyDataset) -> tuple[Any, Any]:
        """A dataset's folder and its file's name, either of which may be missing."""
        location = dataset.options.part("location")
        location.ignore("type")
        return location.take("folderPath"), location.take("fileName")

    def selection(
        self,
        dataset: CopyDataset,
        store: ActivityOptions,
    ) -> "Selection":
        """The files that a source names: one, a folder's, those of a wildcard, or a list's."""
        folder, name = self.location(dataset)
        store.ignore(
            "type",
            "maxConcurrentConnections",
            "disableMetricsCollection",
        )
        is_recursive = bool(store.take("recursive", False))
        folder_pattern = store.take("wildcardFolderPath")
        name_pattern = store.take("wildcardFileName")
        root = self.path(dataset, folder)
        if listing := store.take("fileListPath"):
            text = _existing(self.path(dataset, listing)).read_text("utf-8-sig")
            names = [line.strip() for line in text.splitlines() if line]
            files = [
                _existing(self.path(dataset, folder, listed))
                for listed in names
            ]
            return Selection(root, files)

        has_wildcard = folder_pattern or name_pattern
        if name and not has_wildcard:
            file = self.path(dataset, folder, name)
            selection = Selection(
                root,
                [file] if file.is_file() else [],
                named=file,
            )
            return selection.modified_within(store)

        # The root is the part of a folder's pattern that comes before any wildcard.
        pattern = as_text(folder_pattern).strip("/")
        fixed = re.split(r"[^/]*[*?]", pattern)[0]
        if pattern:
            root = self.path(dataset, fixed)
        files = _matching_files(
            root,
            folder_pattern=pattern.removeprefix(fixed),
            name_pattern=as_text(name_pattern or name or "*"),
            is_recursive=is_recursive,
        )
        is_whole_folder = is_recursive and not has_wildcard
        selection = Selection(
            root,
            files,
            named=root,
            is_whole_folder=is_whole_folder,
        )
        return selection.modified_within(store)


def _matching_files(
    root: Path,
    *,
    folder_pattern: str,
    name_pattern: str,
    is_recursive: bool,
) -> list[Path]:
    """The files whose names fit a pattern, in the folders under `root` that fit another."""
    # Fabric's only wildcards are `*` and `?`.
    folder_pattern = folder_pattern.replace("[", "[[]")
    name_pattern = name_pattern.replace("[", "[[]")
    folders = root.glob(f"{folder_pattern}/") if folder_pattern else [root]
    depth = "**/*" if is_recursive else "*"
    files = set()
    for folder in folders:
        for entry in folder.glob(depth):
            if entry.is_file() and fnmatchcase(entry.name, name_pattern):
                files.add(entry)
    return sorted(files)


@dataclass(frozen=True)
class Selection:
    root: Path  # what the files' own paths start from
    files: list[Path]
    named: Path | None = None  # the file or folder that must exist
    is_whole_folder: bool = False

    def existing_files(self) -> list[Path]:
        if self.named:
            _existing(self.named)
        return self.files

    def modified_within(self, store: ActivityOptions) -> "Selection":
        """Keeps the files that were modified in the span that the settings give, if any."""
        start = store.take("modifiedDatetimeStart")
        end = store.take("modifiedDatetimeEnd")
        if not (start or end):
            return self
        first = _timestamp(start) if start else None
        limit = _timestamp(end) if end else None
        files = [
            file
            for file in self.files
            if (first or 0) <= file.stat().st_mtime < (limit or math.inf)
        ]
        return Selection(self.root, files, self.named)


def _existing(path: Path) -> Path:
    if not path.exists():
        shown = "Files" + str(path).partition("/Files")[2]
        raise ActivityFailed(f"{shown} does not exist.", "PathNotFound")
    return path


def _timestamp(text: str) -> float:
    return Moment.parse(text).clock.replace(tzinfo=UTC).timestamp()
