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
from fabric_assets.lakehouse.names import GUID, LakehouseFacts, Location, NameResolver
from fabric_assets.notebook_source.copies import is_copy
from fabric_assets.notebook_source.files import read_notebook
from fabric_assets.notebook_source.notebook import Notebook

Runtime = Literal["1.3", "2.0"]

_ITEM = re.compile(
    r"(.+)\.(Notebook|Lakehouse|DataPipeline|Environment|VariableLibrary|SemanticModel|Dataflow"
    r"|CopyJob|Warehouse|SQLDatabase|SparkJobDefinition|Report)"
)


def read_json(path: Path, default: Any = None) -> Any:
    """`default` if there is no such file."""
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        return default
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"Cannot read {path}: {error}") from None


@dataclass(frozen=True)
class Item:
    type: str
    name: str
    path: Path
    logical_id: str = ""

    @property
    def ids(self) -> set[str]:
        """Its logical id, and the real id that it probably had where it was first made."""
        h = self.logical_id.replace("-", "").lower()
        real = f"{h[24:]}-{h[20:24]}-{h[16:20]}-{h[12:16]}-{h[8:12]}{h[:8]}"
        return {self.logical_id.lower(), real} if h.strip("0") else set()


def _items_in(folder: Path) -> Iterator[Item]:
    """The items at any depth, without copies of ours that someone has committed."""
    for parent, folders, _ in os.walk(folder):
        for name in sorted(folders):
            if found := _ITEM.fullmatch(name):
                item = Item(found[2], found[1], Path(parent, name))
                description = None
                with suppress(
                    SettingsError, KeyError, TypeError
                ):  # the folder's name will do
                    platform = read_json(item.path / ".platform")
                    item = replace(item, name=str(platform["metadata"]["displayName"]))
                    description = platform["metadata"].get("description")
                    item = replace(
                        item, logical_id=str(platform["config"]["logicalId"])
                    )
                if not is_copy(item.name, description):
                    yield item
        folders[:] = sorted(
            name
            for name in folders
            if not (name.startswith(".") or _ITEM.fullmatch(name))
        )


@dataclass(frozen=True)
class LocalSettings:
    """What a run on this machine must be told, because git does not hold it."""

    runtime: Runtime | None = None
    libraries: tuple[str, ...] = ()
    paths: Mapping[str, str] = field(
        default_factory=dict
    )  # a local folder by outside address
    value_set: str | None = None


@dataclass(frozen=True)
class Folder:
    path: Path
    aliases: Mapping[str, str] = field(
        default_factory=dict
    )  # where a name or GUID leads
    attached: Mapping[str, str] = field(default_factory=dict)  # a lakehouse by notebook
    local: LocalSettings = field(default_factory=LocalSettings)

    @cached_property
    def items(self) -> list[Item]:
        if not self.path.is_dir():
            raise SettingsError(f"{self.path} is not a folder.")
        return list(_items_in(self.path))

    def of_type(self, kind: str) -> list[Item]:
        return self._by_type.get(kind, [])

    def path_of(self, item: Item) -> str:
        """The item's folder, from the workspace's."""
        return item.path.relative_to(self.path).as_posix()

    def at(self, path: str) -> Item | None:
        """The item in this folder, which may be given from the workspace's."""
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
        found: dict[tuple[str, str], list[Item]] = {}
        for item in self.items:
            for reference in {item.name.lower(), *item.ids}:
                found.setdefault((item.type, reference), []).append(item)
        return found

    def find(self, kind: str, reference: str, near: Path | None = None) -> Item | None:
        """By id, or by name in any case.

        Of several, the one in the folder closest to `near`.
        """

        def closeness(item: Item) -> tuple[bool, int]:
            shared = os.path.commonpath([item.path, near or self.path])
            return item.name == reference, len(shared)

        found = self._by_reference.get((kind, reference.lower()))
        found = found or self._by_reference.get(
            (kind, reference.lower().rpartition("/")[2]), []
        )
        return max(found, key=closeness, default=None)

    def notebook(self, item: Item) -> Notebook:
        """With the helpers that it `%run`s in their place."""

        def helper(name: str, near: Path) -> Path | None:
            found = self.find("Notebook", name, near)
            return found.path if found else None

        _, document = read_notebook(item.path, helper)
        notebook = Notebook(
            item.name, document.cells, document.metadata, path=item.path
        )
        environment = self.find("Environment", notebook.environment_id)
        return replace(notebook, environment=environment.name if environment else None)

    def names(self, notebook: Notebook | None = None) -> NameResolver:
        """With the notebook's default lakehouse.

        If its name and GUID disagree, the name wins.
        """
        lakehouses = self._lakehouses
        named = self._lakehouse_references(notebook) if notebook else []
        known = (
            lakehouses[name.lower()] for name in named if name.lower() in lakehouses
        )
        default = next(known, None) or (LakehouseFacts(named[0]) if named else None)
        if default is None:
            return NameResolver(lakehouses)
        own = {name.lower(): default for name in named}
        return NameResolver({**own, **lakehouses}, default.name)

    def _lakehouse_references(self, notebook: Notebook) -> list[str]:
        """What the settings say, or else a variable library, or else the notebook
        itself.
        """
        if notebook.name in self.attached:
            return [self.attached[notebook.name]]
        values = (
            (self.variables(library) or {}).get(variable)
            for library, variable in notebook.lakehouse_variables
        )
        texts = [value for value in values if value and isinstance(value, str)]
        return texts or notebook.lakehouse_references

    @cached_property
    def _lakehouses(self) -> dict[str, LakehouseFacts]:
        items = self.of_type("Lakehouse")
        facts = {}
        for item in items:
            about = read_json(item.path / "lakehouse.metadata.json")
            has_schemas = None if about is None else "defaultSchema" in about
            facts[item.name.lower()] = LakehouseFacts(item.name, has_schemas)
        leads_to = {id_: item.name.lower() for item in items for id_ in item.ids}
        # Notebooks tell of the lakehouses that the folder lacks, and of GUIDs from
        # elsewhere.
        for name, guid in self._attachments():
            if name.lower() in facts or guid not in leads_to:
                facts.setdefault(name.lower(), LakehouseFacts(name))
                leads_to.setdefault(guid, name.lower())
        for name in self.attached.values():
            facts.setdefault(name.lower(), LakehouseFacts(name))
        leads_to |= {name: name for name in facts}
        for name, target in self.aliases.items():
            was = leads_to.get(name.lower(), name.lower())
            facts.setdefault(
                target.lower(), replace(facts.get(was, LakehouseFacts("")), name=target)
            )
            moved = [
                r
                for r, led in leads_to.items()
                if led == was and not GUID.fullmatch(name)
            ]
            leads_to |= dict.fromkeys(
                [*moved, name.lower(), target.lower()], target.lower()
            )
        for item in items:
            shortcuts: dict[str, Location | None] = {}
            for shortcut in read_json(item.path / "shortcuts.metadata.json", []):
                there = shortcut.get("target", {}).get("oneLake") or {}
                path = f"{shortcut['path'].strip('/')}/{shortcut['name']}"
                lakehouse = facts.get(
                    leads_to.get(str(there.get("itemId")).lower(), "")
                )
                shortcuts[path] = (
                    Location(lakehouse.name, there["path"].strip("/"))
                    if lakehouse
                    else None
                )
            facts[item.name.lower()] = replace(
                facts[item.name.lower()], shortcuts=shortcuts
            )
        return {reference: facts[name] for reference, name in leads_to.items()}

    def _attachments(self) -> Iterator[tuple[str, str]]:
        for metadata in self.notebook_texts:
            name = re.search(r'"default_lakehouse_name": *"([^"\\/]+)"', metadata)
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
        """A variable library's values: its defaults, under those of the chosen value
        set.

        As on Fabric, the case of the library's name matters.
        """
        item = self.find("VariableLibrary", library)
        if item is None or item.name != library:
            return None
        listed = read_json(item.path / "variables.json", {}).get("variables", [])
        overrides = self.value_sets(item).get(self.local.value_set or "", [])
        return {
            variable["name"]: variable["value"] for variable in (*listed, *overrides)
        }

    def value_sets(self, library: Item) -> dict[str, list[dict[str, Any]]]:
        """The variables that each set overrides, by its name."""
        files = sorted(library.path.glob("valueSets/*.json"))
        sets = {file.stem: read_json(file) for file in files}
        return {
            content.get("name", stem): content.get("variableOverrides") or []
            for stem, content in sets.items()
        }
