"""A git-synced workspace: its items, and the names by which its notebooks reach data."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import (
    GUID,
    LakehouseFacts,
    Location,
    NameResolver,
)
from fabric_assets.notebook_source.copies import is_copy
from fabric_assets.notebook_source.files import read_notebook
from fabric_assets.notebook_source.notebook import Notebook

Runtime = Literal["1.3", "2.0"]

_ITEM = re.compile(
    r"(.+)\.(Notebook|Lakehouse|DataPipeline|Environment|VariableLibrary|SemanticModel|Dataflow"
    r"|CopyJob|Warehouse|SQLDatabase|SparkJobDefinition|Report)",
)


def read_json(path: Path, default: Any = None) -> Any:
    """Reads a JSON file, or returns `default` if there is no such file."""
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return default
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Item:
    """A notebook, lakehouse or other Fabric item, as a folder in git."""

    type: str
    name: str
    path: Path
    logical_id: str = ""

    @property
    def ids(self) -> set[str]:
        """Its logical id, and the real id that it probably had where it was first made."""
        digits = self.logical_id.replace("-", "").lower()
        if not digits.strip("0"):
            return set()
        # Fabric makes a logical id by reversing the groups of the real one.
        groups = [
            digits[24:],
            digits[20:24],
            digits[16:20],
            digits[12:16],
            digits[8:12] + digits[:8],
        ]
        return {self.logical_id.lower(), "-".join(groups)}


def _items_in(folder: Path) -> Iterator[Item]:
    """Yields the items at any depth, without copies of ours that were committed."""
    for parent, folders, _ in os.walk(folder):
        plain_folders = []
        for name in sorted(folders):
            match = _ITEM.fullmatch(name)
            if match:
                item = Item(
                    type=match[2],
                    name=match[1],
                    path=Path(parent, name),
                )
                item, description = _with_platform_file(item)
                if not is_copy(item.name, description):
                    yield item
            elif not name.startswith("."):
                plain_folders.append(name)
        folders[:] = plain_folders  # the walk enters only these


def _with_platform_file(item: Item) -> tuple[Item, object]:
    """Returns the item with the name and id from its `.platform`, and its description.

    Where that file cannot be read, the folder's name will do.
    """
    description = None
    with suppress(SettingsError, KeyError, TypeError):
        platform = read_json(item.path / ".platform")
        metadata = platform["metadata"]
        item = replace(item, name=str(metadata["displayName"]))
        description = metadata.get("description")
        logical_id = platform["config"]["logicalId"]
        item = replace(item, logical_id=str(logical_id))
    return item, description


@dataclass(frozen=True)
class LocalSettings:
    """What a run on this machine must be told, because git does not hold it."""

    runtime: Runtime | None = None
    libraries: tuple[str, ...] = ()
    # A local folder by outside address.
    paths: Mapping[str, str] = field(default_factory=dict)
    value_set: str | None = None


@dataclass(frozen=True)
class Folder:
    """The folder to which a Fabric workspace is synced, with the user's settings."""

    path: Path
    # Where a name or GUID leads.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # A lakehouse by notebook.
    attached: Mapping[str, str] = field(default_factory=dict)
    local: LocalSettings = field(default_factory=LocalSettings)

    @cached_property
    def items(self) -> list[Item]:
        if not self.path.is_dir():
            raise SettingsError(f"{self.path} is not a folder.")
        return list(_items_in(self.path))

    def of_type(self, kind: str) -> list[Item]:
        return self._by_type.get(kind, [])

    def path_of(self, item: Item) -> str:
        """Returns the item's folder, relative to the workspace's."""
        return item.path.relative_to(self.path).as_posix()

    def at(self, path: str) -> Item | None:
        """Returns the item at a path, which may be relative to the workspace's folder."""
        return self._by_path.get(self.path / path)

    @cached_property
    def _by_path(self) -> dict[Path, Item]:
        return {item.path: item for item in self.items}

    @cached_property
    def _by_type(self) -> dict[str, list[Item]]:
        items: dict[str, list[Item]] = {}
        for item in self.items:
            items.setdefault(item.type, []).append(item)
        return items

    @cached_property
    def _by_reference(self) -> dict[tuple[str, str], list[Item]]:
        items: dict[tuple[str, str], list[Item]] = {}
        for item in self.items:
            for reference in {item.name.lower(), *item.ids}:
                items.setdefault((item.type, reference), []).append(item)
        return items

    def find(
        self,
        kind: str,
        reference: str,
        near: Path | None = None,
    ) -> Item | None:
        """Finds an item by its id, or by its name in any case.

        Of several, it takes the one in the folder closest to `near`.
        """

        def closeness(item: Item) -> tuple[bool, int]:
            shared = os.path.commonpath([item.path, near or self.path])
            return item.name == reference, len(shared)

        key = reference.lower()
        candidates = self._by_reference.get((kind, key))
        if not candidates:
            last_part = key.rpartition("/")[2]
            candidates = self._by_reference.get((kind, last_part), [])
        return max(candidates, key=closeness, default=None)

    def notebook(self, item: Item) -> Notebook:
        """Reads a notebook, with the helpers that it `%run`s in their place."""

        def find_helper(name: str, near: Path) -> Path | None:
            helper = self.find("Notebook", name, near)
            return helper.path if helper else None

        _, document = read_notebook(item.path, find_helper)
        notebook = Notebook(
            item.name,
            document.cells,
            document.metadata,
            path=item.path,
        )
        environment = self.find("Environment", notebook.environment_id)
        if environment is None:
            return notebook
        return replace(notebook, environment=environment.name)

    def names(self, notebook: Notebook | None = None) -> NameResolver:
        """Returns a resolver of table names, with the notebook's default lakehouse.

        If that lakehouse's name and GUID disagree, the name wins.
        """
        lakehouses = self._lakehouses
        references = self._lakehouse_references(notebook) if notebook else []
        if not references:
            return NameResolver(lakehouses)

        keys = [reference.lower() for reference in references]
        default = LakehouseFacts(references[0])
        for key in keys:
            if key in lakehouses:
                default = lakehouses[key]
                break
        from_notebook = dict.fromkeys(keys, default)
        return NameResolver(from_notebook | lakehouses, default.name)

    def _lakehouse_references(self, notebook: Notebook) -> list[str]:
        """Returns the names or GUIDs that are given for a notebook's default lakehouse.

        The settings come first, then a variable library, then the notebook itself.
        """
        if notebook.name in self.attached:
            return [self.attached[notebook.name]]
        references = []
        for library, variable in notebook.lakehouse_variables:
            values = self.variables(library) or {}
            value = values.get(variable)
            if value and isinstance(value, str):
                references.append(value)
        return references or notebook.lakehouse_references

    @cached_property
    def _lakehouses(self) -> dict[str, LakehouseFacts]:
        """Every known lakehouse, by each name or GUID that leads to it, in lower case."""
        items = self.of_type("Lakehouse")
        index = _LakehouseIndex()
        for item in items:
            index.add_item(item)
        for name, guid in self._attachments():
            index.add_attachment(name, guid)
        for name in self.attached.values():
            index.add_name(name)
        index.lead_names_to_themselves()
        for name, target in self.aliases.items():
            index.add_alias(name, target)
        for item in items:
            index.add_shortcuts(item)
        return index.by_reference()

    def _attachments(self) -> Iterator[tuple[str, str]]:
        """Yields the name and GUID of each notebook's default lakehouse."""
        for metadata in self.notebook_texts:
            name = re.search(
                r'"default_lakehouse_name": *"([^"\\/]+)"',
                metadata,
            )
            guid = re.search(r'"default_lakehouse": *"([^"]+)"', metadata)
            if name and guid:
                yield name[1], guid[1].lower()

    @property
    def notebook_texts(self) -> Iterator[str]:
        for item in self.of_type("Notebook"):
            for file in item.path.glob("notebook-content.*"):
                with suppress(OSError):  # reported when the notebook is read
                    yield file.read_text("utf-8", "replace")

    def variables(self, library: str) -> dict[str, Any] | None:
        """Returns a variable library's values, or None if there is no such library.

        The chosen value set overrides the defaults. As on Fabric, the case of the
        library's name matters.
        """
        item = self.find("VariableLibrary", library)
        if item is None or item.name != library:
            return None
        content = read_json(item.path / "variables.json", default={})
        defaults = content.get("variables", [])
        chosen_set = self.local.value_set or ""
        overrides = self.value_sets(item).get(chosen_set, [])
        return {
            variable["name"]: variable["value"]
            for variable in (*defaults, *overrides)
        }

    def value_sets(self, library: Item) -> dict[str, list[dict[str, Any]]]:
        """Returns the variables that each value set overrides, by the set's name."""
        overrides = {}
        for file in sorted(library.path.glob("valueSets/*.json")):
            content = read_json(file)
            name = content.get("name", file.stem)
            overrides[name] = content.get("variableOverrides") or []
        return overrides


class _LakehouseIndex:
    """Collects the lakehouses, and the names and GUIDs that lead to each.

    Every key is in lower case.
    """

    def __init__(self) -> None:
        self._facts: dict[str, LakehouseFacts] = {}
        # A key of `_facts`, by name or GUID.
        self._leads_to: dict[str, str] = {}

    def add_item(self, item: Item) -> None:
        key = item.name.lower()
        metadata = read_json(item.path / "lakehouse.metadata.json")
        has_schemas = None
        if metadata is not None:
            has_schemas = "defaultSchema" in metadata
        self._facts[key] = LakehouseFacts(item.name, has_schemas)
        for item_id in item.ids:
            self._leads_to[item_id] = key

    def add_name(self, name: str) -> None:
        self._facts.setdefault(name.lower(), LakehouseFacts(name))

    def add_attachment(self, name: str, guid: str) -> None:
        """Adds a notebook's default lakehouse.

        Notebooks tell of lakehouses that the folder lacks, and of GUIDs from elsewhere.
        """
        key = name.lower()
        if key in self._facts or guid not in self._leads_to:
            self.add_name(name)
            self._leads_to.setdefault(guid, key)

    def lead_names_to_themselves(self) -> None:
        for key in self._facts:
            self._leads_to[key] = key

    def add_alias(self, name: str, target: str) -> None:
        """Leads a name or GUID to `target`. A name takes its lakehouse's GUIDs along."""
        alias = name.lower()
        new_key = target.lower()
        old_key = self._leads_to.get(alias, alias)
        old_facts = self._facts.get(old_key, LakehouseFacts(""))
        self._facts.setdefault(new_key, replace(old_facts, name=target))
        if not GUID.fullmatch(name):
            for reference, key in self._leads_to.items():
                if key == old_key:
                    self._leads_to[reference] = new_key
        self._leads_to[alias] = new_key
        self._leads_to[new_key] = new_key

    def add_shortcuts(self, item: Item) -> None:
        shortcuts: dict[str, Location | None] = {}
        for shortcut in read_json(
            item.path / "shortcuts.metadata.json",
            default=[],
        ):
            target = shortcut.get("target", {}).get("oneLake") or {}
            parent = shortcut["path"].strip("/")
            shortcuts[f"{parent}/{shortcut['name']}"] = self._location_of(
                target,
            )
        key = item.name.lower()
        self._facts[key] = replace(self._facts[key], shortcuts=shortcuts)

    def _location_of(self, target: Mapping[str, Any]) -> Location | None:
        """Returns where a shortcut leads, or None if that is no known lakehouse."""
        item_id = str(target.get("itemId")).lower()
        key = self._leads_to.get(item_id, "")
        lakehouse = self._facts.get(key)
        if not lakehouse:
            return None
        return Location(lakehouse.name, target["path"].strip("/"))

    def by_reference(self) -> dict[str, LakehouseFacts]:
        return {
            reference: self._facts[key]
            for reference, key in self._leads_to.items()
        }
