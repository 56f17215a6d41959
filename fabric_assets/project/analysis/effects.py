"""What a notebook does to tables and files, as far as its code tells."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Location, NameResolver
from fabric_assets.notebook_source.sql import name_parts, quoted
from fabric_assets.notebook_source.statements import TableAction
from fabric_assets.project.analysis.interpreter import Branch, CodeInterpreter
from fabric_assets.project.analysis.values import HOLE, text_of, with_holes

# `drop` is also a file that is deleted or moved away.
EffectKind = Literal["read"] | TableAction
FILLING: tuple[EffectKind, ...] = ("overwrite", "append", "merge")
REMOVING: tuple[EffectKind, ...] = (
    "delete",
    "redeclare",
    "empty",
    "drop",
    "restore",
)
WIPING: tuple[EffectKind, ...] = ("overwrite", "empty", "redeclare", "drop")
ReadFrom = frozenset[Location]
_FILE_FORMATS = ("delta", "parquet", "csv", "json", "orc", "text")


@dataclass(frozen=True)
class Target:
    """A name or path in the code, and where it leads."""

    text: str
    place: Location | None = None  # None if the code does not tell
    problem: str | None = None  # why not, if there is more to say
    # False on the driver's disk, and outside OneLake.
    is_in_a_lakehouse: bool = True


@dataclass(frozen=True)
class Effect:
    """One read of, or change to, a table or a file."""

    kind: EffectKind
    # None if the code does not tell; for files, the part that it does tell.
    place: Location | None
    cell: str
    sources: tuple[Location, ...] = ()
    target: str = ""  # as the code has it
    problem: str | None = None  # why there is no place
    is_view: bool = False
    # A read of a table that lies beneath a Warehouse's view.
    is_indirect: bool = False


@dataclass(frozen=True)
class TemporaryView:
    sources: ReadFrom
    # If it is a whole Delta table, which a MERGE can then change.
    table: Target | None = None


def table_target(names: NameResolver, name: Any) -> Target:
    """Where a table's name leads, such as `silver.orders`."""
    text = text_of(name)
    parts = name_parts(with_holes(text))
    if (
        len(parts) == 2
        and parts[0].lower() in _FILE_FORMATS
        and "/" in parts[1]
    ):
        return path_target(names, parts[1])  # such as delta.`Tables/orders`
    if len(parts) == 4:  # workspace.lakehouse.schema.table
        # A workspace that a run asks for is this one.
        parts[0] = parts[0].replace(HOLE, "")
    if not text.strip() or HOLE in "".join(parts):
        return Target(text)
    try:
        return Target(text, names.table(parts))
    except SettingsError as error:
        return Target(text, problem=str(error))


def path_target(names: NameResolver, path: Any) -> Target:
    """Where a path leads.

    A path with a wildcard or an unknown part leads to the folder above that part.
    """
    # A mount stands for its source.
    text = re.sub("^file:/*(?=abfss:)", "", text_of(path))
    known, is_cut = _known_start(text)
    # `builtin` and `env` are the notebook's own resources.
    if re.match(r"https?://|(\./)?(builtin|env)/", known):
        return Target(text, is_in_a_lakehouse=False)
    is_only_a_root = re.fullmatch(r"\w+://[^/]*/?|/|file:/*|/lakehouse/", known)
    if not known or (is_cut and is_only_a_root):
        return Target(text)

    try:
        location = names.path(known)
    except SettingsError as error:
        is_outside = "outside OneLake" in str(error)
        return Target(
            text,
            problem=str(error),
            is_in_a_lakehouse=not is_outside,
        )
    if location is None:
        return Target(text, is_in_a_lakehouse=False)
    top, *folders = location.path.split("/")
    if top not in ("Tables", ""):
        return Target(text, location)
    if is_cut or not folders:  # it could be any table
        return Target(text)
    return Target(text, _table_at(names, location, folders))


def _known_start(path: str) -> tuple[str, bool]:
    """A path up to its first segment that has a hole or a wildcard, and whether it has one."""
    path = with_holes(path)
    # An address is still of use if its workspace or its host is unknown.
    path = re.sub(f"^(abfss://)[^@/]*{HOLE}[^@/]*@", r"\1_@", path)
    path = re.sub(f"^(abfss://[^@/]*@)[^/]*{HOLE}[^/]*", r"\1onelake", path)
    start, *rest = re.split(f"[^/]*[{HOLE}*?{{]", path, maxsplit=1)
    return start, bool(rest)


def _table_at(
    names: NameResolver,
    location: Location,
    folders: list[str],
) -> Location:
    """The table that these folders below `Tables` lead to, or into.

    A path is literal: where there are schemas, `Tables/x` is not the table `dbo.x`.
    """
    has_schemas = names.lakehouse(location.lakehouse).has_schemas
    if (
        not has_schemas
        and len(folders) > 1
        and folders[0].lower() == DEFAULT_SCHEMA
    ):
        folders = folders[1:]
    depth = 1 if has_schemas is False else 2
    return replace(location, path="Tables/" + "/".join(folders[:depth]).lower())


@dataclass
class Recorder:
    """Collects one notebook's effects while its code is being followed."""

    names: NameResolver
    python: CodeInterpreter
    cell: str = ""
    effects: list[Effect] = field(default_factory=list)
    # Code that could not be followed.
    problems: list[str] = field(default_factory=list)
    views: dict[str, TemporaryView] = field(default_factory=dict)
    schemas: set[str] = field(
        default_factory=lambda: {DEFAULT_SCHEMA, "default"},
    )
    may_have_exited: bool = False
    _fills: dict[Location, list[tuple[Branch, ...]]] = field(
        default_factory=lambda: defaultdict(list),
    )

    def table(self, name: Any) -> Target:
        """Where a table's name leads. Nowhere, if its qualifier could mean two things."""
        target = table_target(self.names, name)
        parts = name_parts(target.text)
        if (
            target.place
            and len(parts) == 2
            and self._may_be_schema_or_lakehouse(parts[0])
        ):
            problem = f"{parts[0]} may be a schema or a lakehouse, and the folder does not say."
            return Target(target.text, problem=problem)
        return target

    def _may_be_schema_or_lakehouse(self, word: str) -> bool:
        if word.lower() in (
            *self.schemas,
            *self.names.lakehouses,
            *_FILE_FORMATS,
        ):
            return False
        return self.names.lakehouse(self.names.database).has_schemas is None

    def path(self, path: Any) -> Target:
        return path_target(self.names, path)

    def note(
        self,
        kind: EffectKind,
        target: Target,
        sources: Iterable[Location] = (),
        *,
        is_view: bool = False,
    ) -> ReadFrom:
        """Records one effect, and returns its location as the source of what is made from it."""
        if not target.is_in_a_lakehouse:
            return frozenset()
        effect = Effect(
            kind=kind,
            place=target.place,
            cell=self.cell,
            sources=tuple(sorted(sources, key=str)),
            target=target.text,
            problem=target.problem,
            is_view=is_view,
        )
        self.effects.append(effect)
        if target.place is None:
            return frozenset()
        if kind in FILLING and not (is_view or self.may_have_exited):
            self._fills[target.place].append(self.python.branches)
        return frozenset([target.place])

    def cannot_follow(self, what: str) -> None:
        self.problems.append(f"{self.cell} {what}.")

    def view_named(self, name: Any) -> TemporaryView | None:
        parts = name_parts(text_of(name).lower())
        is_temporary = len(parts) == 1 or parts[0] == "global_temp"
        return self.views.get(parts[-1]) if is_temporary else None

    def read_table(self, name: Any) -> ReadFrom:
        """Records a read of a table. For a temporary view, it returns that view's sources."""
        view = self.view_named(name)
        return view.sources if view else self.note("read", self.table(name))

    def use(self, parts: Sequence[str]) -> None:
        """Follows SQL's `USE`, which changes what later names are relative to."""
        try:
            lakehouse, schema = self.names.namespace(parts)
        except SettingsError:
            self.cannot_follow(
                f"uses the database {'.'.join(map(quoted, parts))}",
            )
        else:
            workspace = self.names.workspace_of(parts)
            self.names = replace(
                self.names,
                database=lakehouse.name,
                schema=schema,
                workspace=workspace,
            )

    def always_filled(self) -> list[Location]:
        """The tables that are filled whichever way the code's conditions go."""
        return [
            location
            for location, paths in self._fills.items()
            if location.is_table and _covers_all(paths)
        ]


def _covers_all(paths: Sequence[tuple[Branch, ...]]) -> bool:
    """Whether a run is sure to take one of these ways through the code's branches.

    It is, if one has no branch at all, or if each side of some condition is covered.
    """
    if () in paths:
        return True
    below: dict[Branch, list[tuple[Branch, ...]]] = defaultdict(list)
    for first, *rest in paths:
        below[first].append(tuple(rest))
    covered = {branch for branch, rests in below.items() if _covers_all(rests)}
    return any(covered.issuperset(branch.alternatives()) for branch in covered)
