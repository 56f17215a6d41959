"""Finds the tables and files that an activity's dataset names, in the local OneLake."""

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
    workspace: Folder
    folders: Folders
    now: Callable[[], datetime]

    def dataset(self, owner: ActivityOptions) -> CopyDataset:
        given = owner.part("datasetSettings")
        links = {
            name: given.take(name) for name in ("linkedService", "connectionSettings")
        }
        store, item_id, name = connection_of(links)
        given.ignore("annotations", "schema", "externalReferences", "description")
        kind = str(given.take("type"))
        return CopyDataset(
            kind, store, self._item(store, item_id, name), given.part("typeProperties")
        )

    def _item(self, store: str, item_id: Any, name: Any) -> str:
        """A lakehouse's SQL endpoint passes for a Warehouse, and has the lakehouse's name."""
        kinds = () if store == "lakehouse" else ("Warehouse", "SQLDatabase")
        items = (
            self.workspace.find(kind, str(key))
            for key in (item_id, name)
            for kind in kinds
        )
        if found := next(filter(None, items), None) or lakehouse_of(
            item_id, name, self.folders.names
        ):
            return found.name
        raise SettingsError(
            f"It uses {name} ({item_id}), which is not known here. Say where that leads"
            f" in fabric-assets.yaml, as `lakehouses: {{{item_id}: <name>}}`."
        )

    def table(self, item: str, schema: object, name: object) -> tuple[Location, Path]:
        """Whether or not it exists.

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
        place = names.table(["", item, schema, name])
        folder = folder_of(self.folders.lakehouse(place.lakehouse), place.path)
        return place, folder if folder.exists() else child(folder.parent, name)

    def table_of(self, dataset: CopyDataset) -> tuple[Location, Path]:
        options = dataset.options
        options.ignore("database")
        return self.table(dataset.item, options.take("schema"), options.take("table"))

    def rows(
        self, place: Location, folder: Path, version: int | datetime | None = None
    ) -> pl.LazyFrame:
        if not is_table(folder):
            raise SettingsError(
                f"It reads the table {place}, which is not in the local OneLake. Put it"
                " there."
            )
        table = DeltaTable(folder)
        if version is not None:
            table.load_as_version(version)
        return scan(table, {})

    def path(self, dataset: CopyDataset, *parts: object) -> Path:
        """Below the Files of the dataset's lakehouse."""
        relative = "/".join(as_text(part).strip("/") for part in parts if part)
        if ".." in relative.split("/"):
            raise SettingsError(f"The path {relative} leads out of its folder.")
        return self.folders.lakehouse(dataset.item) / "Files" / relative

    def location(self, dataset: CopyDataset) -> tuple[Any, Any]:
        """Its folder and its file's name, either of which may be missing."""
        location = dataset.options.part("location")
        location.ignore("type")
        return location.take("folderPath"), location.take("fileName")

    def selection(self, dataset: CopyDataset, store: ActivityOptions) -> "Selection":
        """The files that a source names: one, a folder's, those of a wildcard, or a list's."""
        folder, name = self.location(dataset)
        store.ignore("type", "maxConcurrentConnections", "disableMetricsCollection")
        is_recursive = bool(store.take("recursive", False))
        folder_pattern = store.take("wildcardFolderPath")
        name_pattern = store.take("wildcardFileName")
        root = self.path(dataset, folder)
        if listing := store.take("fileListPath"):
            lines = (
                _existing(self.path(dataset, listing))
                .read_text("utf-8-sig")
                .splitlines()
            )
            files = [
                _existing(self.path(dataset, folder, line.strip()))
                for line in lines
                if line
            ]
            return Selection(root, files)

        is_whole_folder = not (folder_pattern or name_pattern or name)
        if name and not (folder_pattern or name_pattern):
            file = self.path(dataset, folder, name)
            selection = Selection(root, [file] if file.is_file() else [], file)
        else:
            pattern = as_text(folder_pattern).strip("/")
            fixed = re.split(r"[^/]*[*?]", pattern)[0]
            root = self.path(dataset, fixed) if pattern else root
            rest = pattern.removeprefix(fixed).replace("[", "[[]")
            folders = sorted(root.glob(f"{rest}/")) if rest else [root]
            wanted = as_text(name_pattern or name or "*").replace("[", "[[]")
            found = (
                f for one in folders for f in one.glob("**/*" if is_recursive else "*")
            )
            files = sorted(
                {f for f in found if f.is_file() and fnmatchcase(f.name, wanted)}
            )
            selection = Selection(root, files, root, is_whole_folder and is_recursive)
        return selection.modified_within(store)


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
        start = store.take("modifiedDatetimeStart")
        end = store.take("modifiedDatetimeEnd")
        if not (start or end):
            return self
        first, limit = (
            Moment.parse(text).clock.replace(tzinfo=UTC).timestamp() if text else None
            for text in (start, end)
        )
        files = [
            f for f in self.files if (first or 0) <= f.stat().st_mtime < (limit or 1e18)
        ]
        return Selection(self.root, files, self.named)


def _existing(path: Path) -> Path:
    if not path.exists():
        shown = "Files" + str(path).partition("/Files")[2]
        raise ActivityFailed(f"{shown} does not exist.", "PathNotFound")
    return path
