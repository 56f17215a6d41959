"""Where a table's name or a path leads among a workspace's lakehouses.

Touches no storage.
"""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from posixpath import normpath
from urllib.parse import unquote

from fabric_assets.errors import SettingsError

MOUNT = "/lakehouse/default"
DEFAULT_SCHEMA = "dbo"
NO_DEFAULT = (
    "The notebook has no default lakehouse. Give it one in fabric-assets.yaml, as "
    "`notebooks: {<its name>: {lakehouse: <name>}}`."
)
GUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
OUTSIDE_ADDRESS = re.compile(r"(?i)(abfss?|wasbs?)://[^@/]+@[^/]+(/.*)?")
_ONELAKE = re.compile(
    r"(?i)abfss?://(?P<workspace>[^@/]+)@[^/]*(onelake|fabric\.microsoft)[^/]*"
    r"/+(?P<item>[^/]+?)(\.Lakehouse)?(/(?P<path>.*))?",
)
_MOST_SHORTCUT_HOPS = 5  # as on Fabric. It also ends a circle of shortcuts


@dataclass(frozen=True, eq=False)
class Location:
    """A table, file or folder in a lakehouse.

    As on Fabric, the case of the lakehouse's name does not matter.

    Example:
        str(Location("Gold", "Tables/dbo/orders")) == "gold.dbo.orders"
    """

    lakehouse: str
    path: str  # such as Tables/dbo/orders, or Files/raw/a.csv
    workspace: str | None = None  # if the address named one

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[str, str]:
        return self.lakehouse.lower(), self.path

    def overlaps(self, other: "Location") -> bool:
        """Whether one is the other, or lies within it."""
        ours = f"{self.lakehouse}/{self.path}/".lower()
        theirs = f"{other.lakehouse}/{other.path}/".lower()
        return ours.startswith(theirs) or theirs.startswith(ours)

    @property
    def key(self) -> tuple[str, ...]:
        """In lower case: a table's lakehouse, schema if it has one, and name."""
        return (self.lakehouse.lower(), *self.path.lower().split("/")[1:])

    @property
    def is_table(self) -> bool:
        return self.path.startswith("Tables/")

    def __str__(self) -> str:
        return (
            table_name(self.key)
            if self.is_table
            else f"{self.lakehouse}/{self.path}"
        )


def table_name(key: Sequence[str]) -> str:
    """Joins a table's key with dots. A part that has a dot of its own is quoted."""
    return ".".join(f"`{part}`" if "." in part else part for part in key)


@dataclass(frozen=True)
class LakehouseFacts:
    """What the workspace's folder says about one lakehouse."""

    name: str
    # None for one that the folder does not describe.
    has_schemas: bool | None = None
    # By path. None stands for a target outside the workspace.
    shortcuts: Mapping[str, Location | None] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """A made-up GUID, for a notebook that asks for it to build an address."""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.name.lower()))


@dataclass(frozen=True)
class NameResolver:
    """Resolves tables' names and paths as one notebook would.

    Example:
        With Bronze as the default lakehouse, `table(["orders"])` and
        `path("Tables/orders")` both lead to Bronze's table `orders`.
    """

    # By each name and GUID, in lower case.
    lakehouses: Mapping[str, LakehouseFacts]
    default: str | None = None
    database: str | None = None  # the lakehouse and schema that `USE` chose
    schema: str | None = None
    workspace: str | None = None  # if `USE` named one
    # For a plan, since Fabric may have lakehouses that git lacks.
    takes_any_name: bool = False

    def lakehouse(self, name: str | None = None) -> LakehouseFacts:
        """The lakehouse of this name or GUID, or else the default one."""
        name = name or self.default
        if not name:
            raise SettingsError(NO_DEFAULT)
        if name.lower() in self.lakehouses:
            return self.lakehouses[name.lower()]
        for facts in self.lakehouses.values():
            if facts.id == name:
                return facts
        if self.takes_any_name and not GUID.fullmatch(name):
            return LakehouseFacts(name)
        raise SettingsError(
            f"The lakehouse '{name}' is not known here. Say where it leads in"
            f" fabric-assets.yaml, as `lakehouses: {{{name}: <name>}}`.",
        )

    def namespace(
        self,
        parts: Sequence[str],
    ) -> tuple[LakehouseFacts, str | None]:
        """The lakehouse and schema that the parts before a table's own name stand for.

        Example:
            For `Gold.dbo.orders` the parts are ["Gold", "dbo"].
        """
        parts = _without_catalog(parts)
        if not parts or [part.lower() for part in parts] == ["default"]:
            return self.lakehouse(self.database), self.schema
        if len(parts) == 1:
            return self._lakehouse_or_schema(parts[0])
        if self._is_workspace_and_lakehouse(parts):
            return self.lakehouse(parts[-1]), None
        return self.lakehouse(parts[-2]), parts[-1]

    def _lakehouse_or_schema(
        self,
        name: str,
    ) -> tuple[LakehouseFacts, str | None]:
        """What `gold` stands for in `gold.orders`."""
        named = self.lakehouses.get(name.lower())
        own = self.lakehouses.get((self.database or self.default or "").lower())
        if own and own.has_schemas is not False:
            # Among lakehouses with schemas it is a schema, even if a lakehouse is
            # called so.
            both_have_schemas = own.has_schemas and named and named.has_schemas
            if not named or (both_have_schemas and named != own):
                return own, name
        return self.lakehouse(name if named or own else None), None

    def _is_workspace_and_lakehouse(self, parts: Sequence[str]) -> bool:
        """Whether two parts are these, and not a lakehouse and its schema."""
        if len(parts) != 2:
            return False
        first = self.lakehouses.get(parts[0].lower())
        first_may_have_schemas = first and first.has_schemas is not False
        return (
            parts[1].lower() in self.lakehouses and not first_may_have_schemas
        )

    def workspace_of(self, parts: Sequence[str]) -> str | None:
        """The workspace that the parts before a table's own name give, or else that `USE` did."""
        parts = _without_catalog(parts)
        if len(parts) == 3 or self._is_workspace_and_lakehouse(parts):
            return parts[0]
        return self.workspace

    def table(self, parts: Sequence[str]) -> Location:
        """Where a table's name leads. `parts` is the name, split at its dots."""
        lakehouse, schema = self.namespace(parts[:-1])
        if (schema or DEFAULT_SCHEMA).lower() == DEFAULT_SCHEMA:
            schema = DEFAULT_SCHEMA if lakehouse.has_schemas else None
        folders = [
            name.lower() for name in (schema, parts[-1]) if name is not None
        ]
        if any("/" in name or not name.strip(".") for name in folders):
            raise SettingsError(
                f"'{'.'.join(parts)}' cannot be the name of a table.",
            )
        path = "/".join(["Tables", *folders])
        workspace = self.workspace_of(parts[:-1])
        return self._past_shortcuts(Location(lakehouse.name, path, workspace))

    def path(self, text: str) -> Location | None:
        """Where a path or an address leads.

        None for a path on the machine's own disk.
        """
        location = self._as_written(text)
        if location is None:
            return None
        path = normpath(location.path.strip("/") or ".")
        if path.split("/")[0] == "..":
            raise SettingsError(f"{text} leads out of its lakehouse.")
        if path == ".":
            path = ""
        path = re.sub(
            r"(?i)^(tables|files)\b",
            lambda top: top[0].title(),
            path,
        )
        return self._past_shortcuts(replace(location, path=path))

    def _as_written(self, text: str) -> Location | None:
        """Splits a path into its lakehouse and the rest, which is not yet tidied."""
        if address := _ONELAKE.fullmatch(text):
            lakehouse = self.lakehouse(unquote(address["item"]))
            return Location(
                lakehouse.name,
                address["path"] or "",
                address["workspace"],
            )
        if mounted := re.fullmatch(rf"(?:file:/*?)?{MOUNT}(/.*)?", text):
            return Location(self.lakehouse().name, mounted[1] or "")
        if re.match(r"file:|/(?!(Files|Tables)(/|$))", text):
            return None
        if "://" in text:
            raise SettingsError(
                f"{text.partition('?')[0]} is outside OneLake, and nothing is fetched."
                " Give it a local folder in fabric-assets.yaml, as `local: {paths:"
                " {<address>: <lakehouse>/Files/<folder>}}`.",
            )
        return Location(self.lakehouse().name, text)

    def is_shortcut(self, lakehouse: str, path: str) -> bool:
        """Whether a path is a shortcut, or lies within one."""
        facts = self.lakehouses.get(lakehouse.lower()) or LakehouseFacts(
            lakehouse,
        )
        return any(_lies_within(path, shortcut) for shortcut in facts.shortcuts)

    def _past_shortcuts(
        self,
        location: Location,
        hops: int = _MOST_SHORTCUT_HOPS,
    ) -> Location:
        """Follows shortcuts within the workspace to where the data lies."""
        for shortcut, target in self.lakehouse(
            location.lakehouse,
        ).shortcuts.items():
            if target and hops and _lies_within(location.path, shortcut):
                rest = location.path[len(shortcut) :]
                beyond = replace(
                    target,
                    path=target.path + rest,
                    workspace=location.workspace,
                )
                return self._past_shortcuts(beyond, hops - 1)
        return location


def _without_catalog(parts: Sequence[str]) -> Sequence[str]:
    if parts and parts[0].lower() == "spark_catalog":
        return parts[1:]
    return parts


def _lies_within(path: str, folder: str) -> bool:
    return f"{path}/".lower().startswith(f"{folder}/".lower())
