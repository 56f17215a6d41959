"""The items that hold tables: lakehouses, Warehouses and SQL databases."""

from dataclasses import replace

from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Location
from fabric_assets.notebook_source.folder import Folder, Item, read_json
from fabric_assets.project.activities import lakehouse_of

DATABASE_TYPES = ("Warehouse", "SQLDatabase")

_MOST_SHORTCUTS_IN_A_ROW = 5  # as on Fabric


class TableStores:
    """Says which table is meant by an item's id or name, a schema and a table's name."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._names = folder.names()
        # None stands for a target outside the folder.
        self.shortcuts: dict[Location, Location | None] = {}
        for lakehouse in folder.of_type("Lakehouse"):
            self._read_shortcuts(lakehouse)

    def find(self, *references: object) -> str | None:
        """The name of the first item that one of these ids or names leads to."""
        for reference in filter(None, references):
            # Also by `lakehouses`.
            lakehouse = lakehouse_of(reference, None, self._names)
            item = self.database(str(reference)) or lakehouse
            if item:
                return item.name
        return None

    def database(self, reference: str) -> Item | None:
        """The Warehouse or SQL database of this id or name."""
        items = (self._folder.find(kind, reference) for kind in DATABASE_TYPES)
        return next(filter(None, items), None)

    def table(self, store: str, schema: str | None, name: str) -> Location:
        """A table or view, by the name that it has there. It may be a shortcut.

        SQL calls a table of a lakehouse without schemas `dbo.orders`, and Spark calls
        it `orders`.
        """
        store = self.find(store) or store
        folders = [(schema or DEFAULT_SCHEMA).lower(), name.lower()]
        lakehouse = (
            None
            if self.database(store)
            else self._names.lakehouses.get(store.lower())
        )
        if (
            lakehouse
            and not lakehouse.has_schemas
            and folders[0] == DEFAULT_SCHEMA
        ):
            del folders[0]
        return Location(
            store,
            "/".join(["Tables", *(part.replace("/", "_") for part in folders)]),
        )

    def shortcut_target(self, location: Location) -> Location | None:
        """Where a place leads, if it is a shortcut within the folder or lies within one."""
        parts = location.path.split("/")
        for length in range(2, len(parts) + 1):
            link = replace(location, path="/".join(parts[:length]))
            if target := self.shortcuts.get(link):
                path = "/".join([target.path, *parts[length:]])
                return self._at(target.lakehouse, path)
        return None

    def past_shortcuts(self, location: Location) -> Location:
        """Follows shortcuts to other lakehouses, as a notebook sees them.

        One that leads to a Warehouse or SQL database is not followed.
        """
        for _ in range(_MOST_SHORTCUTS_IN_A_ROW):
            target = self.shortcut_target(location)
            if target is None or self.database(target.lakehouse):
                break
            location = target
        return location

    def is_schema(self, location: Location) -> bool:
        """Whether a shortcut stands for a whole schema, and not for one table."""
        lakehouse = self._names.lakehouses.get(location.lakehouse.lower())
        has_schemas = bool(lakehouse and lakehouse.has_schemas)
        return (
            has_schemas and location.is_table and location.path.count("/") == 1
        )

    def _read_shortcuts(self, lakehouse: Item) -> None:
        for shortcut in read_json(
            lakehouse.path / "shortcuts.metadata.json",
            [],
        ):
            link = self._at(
                lakehouse.name,
                f"{shortcut['path'].strip('/')}/{shortcut['name']}",
            )
            target = shortcut.get("target", {}).get("oneLake") or {}
            store = self.find(target.get("itemId"))
            self.shortcuts[link] = (
                self._at(store, target["path"]) if store else None
            )

    def _at(self, store: str, path: str) -> Location:
        """The location of a path in a store, such as `Tables/dbo/Orders`, in its usual case."""
        top, *folders = path.strip("/").split("/")
        if top.lower() != "tables":
            parts = [top.title(), *folders]
        elif len(folders) == 2:
            schema, name = folders
            return self.table(store, schema, name)
        else:
            parts = ["Tables", *map(str.lower, folders)]
        return Location(self.find(store) or store, "/".join(parts))


def uses_unknown_store(reference: str) -> str:
    """The end of a sentence about an id or name that leads to no item."""
    return (
        f"uses {reference}, which is no lakehouse or Warehouse of the folder. If it is"
        f" one, say which, as `lakehouses: {{{reference}: <name>}}`"
    )
