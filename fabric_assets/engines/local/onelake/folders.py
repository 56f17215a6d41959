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

LAKE_VIEW = "fabric-assets.lakeView"  # a table's property: the statement that builds it


def is_table(folder: Path) -> bool:
    return any((folder / "_delta_log").glob("*.json"))


def properties_of(table: Path) -> dict[str, str]:
    """Empty if the log cannot be read, which is then Spark's to report."""
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        return DeltaTable(table).metadata().configuration
    except DeltaError:
        return {}


def why_owned(path: Path) -> str | None:
    """Says so, if the path is in or around a table that one of our audited datasets
    publishes.
    """
    around = [*path.glob("*/"), *path.glob("*/*/")] if not is_table(path) else []
    for table in filter(is_table, [path, *path.parents, *around]):
        properties = properties_of(table)
        if "fabric-assets.format" in properties:
            owner = properties.get("fabric-assets.owner", "fabric-assets")
            return (
                f"The table {table.name} belongs to {owner}, which audits what it"
                " publishes there. Write to another table."
            )
    return None


def refuse_if_owned(path: Path) -> None:
    if reason := why_owned(path):
        refuse(reason)


def child(parent: Path, name: str) -> Path:
    """The entry of that name in any case, or else where it would be."""
    if (parent / name).exists() or not parent.is_dir():
        return parent / name
    return next(
        (p for p in parent.iterdir() if p.name.lower() == name.lower()), parent / name
    )


def folder_of(lakehouse: Path, path: str) -> Path:
    """Finds a table in any case, and whether or not it lies in `dbo`."""
    top, *names = path.split("/")
    if top != "Tables":
        return lakehouse / path
    other_names = (
        names[1:] if names[:1] == [DEFAULT_SCHEMA] else [DEFAULT_SCHEMA, *names]
    )
    as_given = _below(lakehouse / top, names)
    other = _below(lakehouse / top, other_names)
    return other if is_table(other) and not as_given.exists() else as_given


def _below(folder: Path, names: Sequence[str]) -> Path:
    for name in names:
        folder = child(folder, name)
    return folder


@dataclass
class Folders:
    names: NameResolver
    root: Path  # holds a folder for each lakehouse
    own_folders: Mapping[str, Path] = field(default_factory=dict)  # but for these
    sample: Path | None = (
        None  # a lakehouse that is read for the tables that the default lacks
    )
    outside: Mapping[str, str] = field(default_factory=dict)  # `local.paths`
    home: str | None = (
        None  # where relative paths start, while that is not the default lakehouse
    )

    @classmethod
    def of_onelake(
        cls, root: Path, names: NameResolver, outside: Mapping[str, str] = {}
    ) -> "Folders":
        """Makes each lakehouse's folders and shortcuts.

        A folder that is there is a lakehouse, even if the workspace does not mention
        it.
        """
        root.mkdir(parents=True, exist_ok=True)
        there = (path.name for path in root.glob("[!.]*/"))
        lakehouses = {name.lower(): LakehouseFacts(name) for name in there} | dict(
            names.lakehouses
        )
        folders = cls(replace(names, lakehouses=lakehouses), root, outside=outside)
        for facts in {
            facts.name: facts for facts in names.lakehouses.values()
        }.values():
            lakehouse = folders.lakehouse(facts.name)
            for top in (
                "Files",
                f"Tables/{DEFAULT_SCHEMA}" if facts.has_schemas else "Tables",
            ):
                (lakehouse / top).mkdir(parents=True, exist_ok=True)
            for path, target in facts.shortcuts.items():
                link = lakehouse / (path[0].upper() + path[1:])
                if target and not (link.is_symlink() or link.exists()):
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(folders.of(target))
        return folders

    @classmethod
    def of_lakehouse(
        cls, folder: Path, known_as: Sequence[str], sample: Path | None
    ) -> "Folders":
        only = LakehouseFacts(known_as[0] if known_as else folder.name)
        lakehouses = dict.fromkeys(map(str.lower, (folder.name, *known_as)), only)
        return cls(
            NameResolver(lakehouses, only.name),
            folder.parent,
            {only.name: folder},
            sample,
        )

    def lakehouse(self, name: str) -> Path:
        return self.own_folders.get(name) or child(self.root, name)

    def lakehouses(self) -> list[Path]:
        names = {facts.name for facts in self.names.lakehouses.values()}
        return [self.lakehouse(name) for name in sorted(names)]

    def of(self, location: Location) -> Path:
        """Whether or not it exists."""
        return folder_of(self.lakehouse(location.lakehouse), location.path)

    def outside_folders(self) -> Iterator[tuple[str, Path]]:
        """Each outside address that has a local folder, the longest first."""
        for address in sorted(self.outside, key=len, reverse=True):
            lakehouse, _, path = self.outside[address].partition("/")
            yield (
                address.rstrip("/"),
                self.lakehouse(self.names.lakehouse(lakehouse).name) / path,
            )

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
        # Spark escapes the addresses that it gives out.
        is_escaped = text.startswith("file:") and Path(unquote(str(literal))).exists()
        return (
            Path(unquote(str(literal)))
            if is_escaped and not literal.exists()
            else literal
        )

    def unmounted(self, text: str) -> str:
        """Puts the default lakehouse's folder in the place of a leading
        /lakehouse/default.
        """
        found = re.match(rf"(file:/*?)?{MOUNT}(?=/|$)", text)
        if not (found and self.names.default):
            return text
        return (
            f"{found[1] or ''}{self.lakehouse(self.names.default)}{text[found.end() :]}"
        )
