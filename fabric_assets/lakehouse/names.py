"""Where a table's name or a path leads among a workspace's lakehouses. Touches no storage."""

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
    r"/+(?P<item>[^/]+?)(\.Lakehouse)?(/(?P<path>.*))?"
)


@dataclass(frozen=True, eq=False)
class Place:
    """A table, file or folder. As on Fabric, the case of its lakehouse's name does not matter."""

    lakehouse: str
    path: str  # such as Tables/dbo/orders, or Files/raw/a.csv
    workspace: str | None = None  # if the address named one

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[str, str]:
        return self.lakehouse.lower(), self.path

    def overlaps(self, other: "Place") -> bool:
        """Whether one is the other, or lies within it."""
        ours, theirs = (f"{place.lakehouse}/{place.path}/".lower() for place in (self, other))
        return ours.startswith(theirs) or theirs.startswith(ours)

    @property
    def key(self) -> tuple[str, ...]:
        """In lower case: a table's lakehouse, schema if it has one, and name."""
        return (self.lakehouse.lower(), *self.path.lower().split("/")[1:])

    @property
    def is_table(self) -> bool:
        return self.path.startswith("Tables/")

    def __str__(self) -> str:
        return table_name(self.key) if self.is_table else f"{self.lakehouse}/{self.path}"


def table_name(key: Sequence[str]) -> str:
    return ".".join(f"`{part}`" if "." in part else part for part in key)


@dataclass(frozen=True)
class LakehouseFacts:
    name: str
    has_schemas: bool | None = None  # None for one that the folder does not describe
    # By path. None stands for a target outside the workspace.
    shortcuts: Mapping[str, Place | None] = field(default_factory=dict)

    @property
    def id(self) -> str:
        """Made up, for a notebook that asks for it to build an address."""
        return str(uuid.uuid5(uuid.NAMESPACE_URL, self.name.lower()))


@dataclass(frozen=True)
class Names:
    """The names as one notebook sees them."""

    lakehouses: Mapping[str, LakehouseFacts]  # by each name and GUID, in lower case
    default: str | None = None
    database: str | None = None  # the lakehouse and schema that `USE` chose
    schema: str | None = None
    workspace: str | None = None  # if `USE` named one
    takes_any_name: bool = False  # for a plan, since Fabric may have lakehouses that git lacks

    def lakehouse(self, name: str | None = None) -> LakehouseFacts:
        if not (name := name or self.default):
            raise SettingsError(NO_DEFAULT)
        known = self.lakehouses.get(name.lower())
        if known := known or next((f for f in self.lakehouses.values() if f.id == name), None):
            return known
        if self.takes_any_name and not GUID.fullmatch(name):
            return LakehouseFacts(name)
        raise SettingsError(
            f"The lakehouse '{name}' is not known here. Say where it leads in fabric-assets.yaml, "
            f"as `lakehouses: {{{name}: <name>}}`."
        )

    def namespace(self, parts: Sequence[str]) -> tuple[LakehouseFacts, str | None]:
        """The lakehouse and schema that the parts before a table's own name stand for."""
        parts = list(parts[1:] if parts and parts[0].lower() == "spark_catalog" else parts)
        if not parts or [part.lower() for part in parts] == ["default"]:
            return self.lakehouse(self.database), self.schema
        if len(parts) == 1:
            named = self.lakehouses.get(parts[0].lower())
            own = self.lakehouses.get((self.database or self.default or "").lower())
            # Among lakehouses with schemas, `gold.orders` is a schema's even if one is called gold.
            is_schema = own and own.has_schemas and named and named.has_schemas and named != own
            if own and own.has_schemas is not False and (not named or is_schema):
                return own, parts[0]
            return self.lakehouse(parts[0] if named or own else None), None
        if self._is_workspace_and_lakehouse(parts):
            return self.lakehouse(parts[-1]), None
        return self.lakehouse(parts[-2]), parts[-1]

    def _is_workspace_and_lakehouse(self, parts: Sequence[str]) -> bool:
        """Two parts may also be a lakehouse and its schema."""
        if len(parts) != 2:
            return False
        first, last = (self.lakehouses.get(part.lower()) for part in parts)
        return bool(last) and not (first and first.has_schemas is not False)

    def workspace_of(self, parts: Sequence[str]) -> str | None:
        """The workspace that the parts before a table's own name give, or else that `USE` did."""
        if parts and parts[0].lower() == "spark_catalog":
            parts = parts[1:]
        if len(parts) == 3 or self._is_workspace_and_lakehouse(parts):
            return parts[0]
        return self.workspace

    def table(self, parts: Sequence[str]) -> Place:
        lakehouse, schema = self.namespace(parts[:-1])
        if (schema or DEFAULT_SCHEMA).lower() == DEFAULT_SCHEMA:
            schema = DEFAULT_SCHEMA if lakehouse.has_schemas else None
        folders = [name.lower() for name in (schema, parts[-1]) if name is not None]
        if any("/" in name or not name.strip(".") for name in folders):
            raise SettingsError(f"'{'.'.join(parts)}' cannot be the name of a table.")
        workspace = self.workspace_of(parts[:-1])
        return self._past_shortcuts(
            Place(lakehouse.name, "/".join(["Tables", *folders]), workspace)
        )

    def path(self, text: str) -> Place | None:
        """None for a path on the machine's own disk."""
        if address := _ONELAKE.fullmatch(text):
            name, workspace = self.lakehouse(unquote(address["item"])).name, address["workspace"]
            place = Place(name, address["path"] or "", workspace)
        elif mounted := re.fullmatch(rf"(?:file:/*?)?{MOUNT}(/.*)?", text):
            place = Place(self.lakehouse().name, mounted[1] or "")
        elif re.match(r"file:|/(?!(Files|Tables)(/|$))", text):
            return None
        elif "://" in text:
            raise SettingsError(
                f"{text.partition('?')[0]} is outside OneLake, and nothing is fetched. Give it a "
                "local folder in fabric-assets.yaml, as `local: {paths: {<address>: "
                "<lakehouse>/Files/<folder>}}`."
            )
        else:
            place = Place(self.lakehouse().name, text)
        path = normpath(place.path.strip("/") or ".")
        if path.split("/")[0] == "..":
            raise SettingsError(f"{text} leads out of its lakehouse.")
        path = re.sub(r"(?i)^(tables|files)\b", lambda top: top[0].title(), path)
        return self._past_shortcuts(replace(place, path="" if path == "." else path))

    def is_shortcut(self, lakehouse: str, path: str) -> bool:
        facts = self.lakehouses.get(lakehouse.lower()) or LakehouseFacts(lakehouse)
        return any(f"{path}/".lower().startswith(f"{link.lower()}/") for link in facts.shortcuts)

    def _past_shortcuts(self, place: Place, hops: int = 5) -> Place:
        for path, target in self.lakehouse(place.lakehouse).shortcuts.items():
            if target and hops and f"{place.path.lower()}/".startswith(f"{path.lower()}/"):
                inner = target.path + place.path[len(path) :]
                beyond = replace(target, path=inner, workspace=place.workspace)
                return self._past_shortcuts(beyond, hops - 1)
        return place
