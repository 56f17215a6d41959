"""The folders on this machine that a notebook's names and paths lead to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from fabric_assets.engines.local.onelake.refusal import refuse, refusing
from fabric_assets.lakehouse.names import (
    DEFAULT_SCHEMA,
    MOUNT,
    LakehouseFacts,
    Location,
    NameResolver,
)

# A table's property: the statement that builds it.
LAKE_VIEW = "fabric-assets.lakeView"


def is_table(folder: Path) -> bool:
    return any((folder / "_delta_log").glob("*.json"))


def properties_of(table: Path) -> dict[str, str]:
    """Returns a table's properties.

    There are none if the log cannot be read, which is then Spark's to report.
    """
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        return DeltaTable(table).metadata().configuration
    except DeltaError:
        return {}


def why_owned(path: Path) -> str | None:
    """Returns why a path must not be changed, or None if it may be.

    It must not if it is in or around a table that one of our audited datasets publishes.
    """
    candidates = [path, *path.parents]
    if not is_table(path):
        candidates += path.glob("*/")
        candidates += path.glob("*/*/")
    for table in filter(is_table, candidates):
        properties = properties_of(table)
        if "fabric-assets.format" in properties:
            owner = properties.get("fabric-assets.owner", "fabric-assets")
            return (
                f"The table {table.name} belongs to {owner}, which audits what it"
                " publishes there. Write to another table."
            )
    return None


def refuse_if_owned(path: Path) -> None:
    reason = why_owned(path)
    if reason:
        refuse(reason)


def child(parent: Path, name: str) -> Path:
    """Returns the entry of that name in any case, or else where it would be."""
    as_given = parent / name
    if as_given.exists() or not parent.is_dir():
        return as_given
    for entry in parent.iterdir():
        if entry.name.lower() == name.lower():
            return entry
    return as_given


def folder_of(lakehouse: Path, path: str) -> Path:
    """Finds a table in any case, and whether or not it lies in `dbo`."""
    top, *names = path.split("/")
    if top != "Tables":
        return lakehouse / path
    if names and names[0] == DEFAULT_SCHEMA:
        other_names = names[1:]
    else:
        other_names = [DEFAULT_SCHEMA, *names]
    as_given = _below(lakehouse / top, names)
    other = _below(lakehouse / top, other_names)
    if is_table(other) and not as_given.exists():
        return other
    return as_given


def _below(folder: Path, names: Sequence[str]) -> Path:
    for name in names:
        folder = child(folder, name)
    return folder


@dataclass
class Folders:
    """Leads from a notebook's names and paths to folders on this machine."""

    names: NameResolver
    root: Path  # holds a folder for each lakehouse
    # The lakehouses that lie elsewhere than in `root`.
    own_folders: Mapping[str, Path] = field(default_factory=dict)
    # A lakehouse that is read for the tables that the default lacks.
    sample: Path | None = None
    outside: Mapping[str, str] = field(default_factory=dict)  # `local.paths`
    # Where relative paths start, while that is not the default lakehouse.
    home: str | None = None

    @classmethod
    def of_onelake(
        cls,
        root: Path,
        names: NameResolver,
        outside: Mapping[str, str] = {},
    ) -> "Folders":
        """Makes each lakehouse's folders and shortcuts.

        A folder that is there is a lakehouse, even if the workspace does not mention
        it.
        """
        root.mkdir(parents=True, exist_ok=True)
        lakehouses = {}
        for folder in root.glob("[!.]*/"):
            lakehouses[folder.name.lower()] = LakehouseFacts(folder.name)
        lakehouses.update(names.lakehouses)
        folders = cls(
            replace(names, lakehouses=lakehouses),
            root,
            outside=outside,
        )
        by_name = {facts.name: facts for facts in names.lakehouses.values()}
        for facts in by_name.values():
            folders._make_lakehouse(facts)
        return folders

    def _make_lakehouse(self, facts: LakehouseFacts) -> None:
        lakehouse = self.lakehouse(facts.name)
        tables = f"Tables/{DEFAULT_SCHEMA}" if facts.has_schemas else "Tables"
        for top in ("Files", tables):
            (lakehouse / top).mkdir(parents=True, exist_ok=True)
        for path, target in facts.shortcuts.items():
            capitalised = path[0].upper() + path[1:]
            link = lakehouse / capitalised
            if target and not (link.is_symlink() or link.exists()):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(self.of(target))

    @classmethod
    def of_lakehouse(
        cls,
        folder: Path,
        known_as: Sequence[str],
        sample: Path | None,
    ) -> "Folders":
        """Takes one folder as the only lakehouse, which also has the names `known_as`."""
        only = LakehouseFacts(known_as[0] if known_as else folder.name)
        lakehouses = {name.lower(): only for name in (folder.name, *known_as)}
        return cls(
            names=NameResolver(lakehouses, only.name),
            root=folder.parent,
            own_folders={only.name: folder},
            sample=sample,
        )

    def lakehouse(self, name: str) -> Path:
        return self.own_folders.get(name) or child(self.root, name)

    def lakehouses(self) -> list[Path]:
        names = {facts.name for facts in self.names.lakehouses.values()}
        return [self.lakehouse(name) for name in sorted(names)]

    def of(self, location: Location) -> Path:
        """Returns the folder of a location, whether or not it exists."""
        return folder_of(self.lakehouse(location.lakehouse), location.path)

    def outside_folders(self) -> Iterator[tuple[str, Path]]:
        """Each outside address that has a local folder, the longest first."""
        for address in sorted(self.outside, key=len, reverse=True):
            lakehouse, _, path = self.outside[address].partition("/")
            facts = self.names.lakehouse(lakehouse)
            yield address.rstrip("/"), self.lakehouse(facts.name) / path

    def path(self, given: object) -> Path:
        """Where a path or address leads. As on Fabric, nothing adds `dbo` to it."""
        text = str(given)
        for address, folder in self.outside_folders():
            if f"{text}/".startswith(f"{address}/"):
                if ".." in text.split("/"):
                    refuse(f"{text} leads out of its folder.")
                return folder / text.removeprefix(address).lstrip("/")
        with refusing():
            location = self.names.path(text)
        if location:
            return self.lakehouse(location.lakehouse) / location.path
        literal = Path(re.sub("^file:(//)?", "", text))
        if text.startswith("file:"):
            # Spark escapes the addresses that it gives out.
            unescaped = Path(unquote(str(literal)))
            if unescaped.exists() and not literal.exists():
                return unescaped
        return literal

    def unmounted(self, text: str) -> str:
        """Replaces a leading /lakehouse/default by the default lakehouse's folder."""
        mount = re.match(rf"(file:/*?)?{MOUNT}(?=/|$)", text)
        if not mount or not self.names.default:
            return text
        scheme = mount[1] or ""
        folder = self.lakehouse(self.names.default)
        rest = text[mount.end() :]
        return f"{scheme}{folder}{rest}"
