"""Shows the local lakehouses in Spark's catalog, which has one level of database.

Each lakehouse or schema is a database over its folder, and a table is registered when
it is first named. The folders stay the only record: a view is a file beside the tables,
and a table that lies elsewhere is a link.
"""

import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyspark import SparkContext
from pyspark.errors import AnalysisException

from fabric_assets.engines.local.onelake.addresses import (
    NO_LAKEHOUSE,
    address_of,
)
from fabric_assets.engines.local.onelake.folders import (
    Folders,
    child,
    folder_of,
    is_table,
)
from fabric_assets.engines.local.onelake.refusal import (
    refuse,
    refusing,
    unsupported,
)
from fabric_assets.lakehouse.names import (
    DEFAULT_SCHEMA,
    LakehouseFacts,
    NameResolver,
)
from fabric_assets.notebook_source.sql import quoted

_VIEW_SUFFIX = ".view"
_GIVEN_ARGUMENTS = 5  # of Spark's CatalogTable; the others keep their defaults
_VIEW_TEXT = 14  # its position among the arguments of Spark's CatalogTable


@dataclass(frozen=True)
class Database:
    """A lakehouse or one of its schemas, as a database in Spark's catalog."""

    name: str  # in Spark's catalog
    lakehouse: LakehouseFacts = field(compare=False)
    root: Path  # the lakehouse's folder
    folder: Path

    @property
    def is_permanent(self) -> bool:
        """Whether it is a lakehouse itself, or its schema `dbo`."""
        return self.folder in (
            self.root / "Tables",
            self.root / "Tables" / DEFAULT_SCHEMA,
        )

    def address(self, folder: Path) -> str:
        path = folder.relative_to(self.root).as_posix()
        return f"{address_of(self.lakehouse)}/{path}"

    def table_names(self) -> list[str]:
        """Returns the names of its tables and views, in lower case."""
        tables = [
            folder.name
            for folder in self.folder.glob("[!.]*")
            if is_table(folder)
        ]
        views = [
            file.stem[1:] for file in self.folder.glob(f".*{_VIEW_SUFFIX}")
        ]
        return sorted({name.lower() for name in (*tables, *views)})


@dataclass(frozen=True)
class SessionTable:
    """A table or view, whether or not it exists."""

    database: Database
    name: str

    def __str__(self) -> str:
        return f"{quoted(self.database.name)}.{quoted(self.name)}"

    @property
    def folder(self) -> Path:
        database = self.database
        if database.lakehouse.has_schemas is None and database.is_permanent:
            # Maybe in dbo.
            return folder_of(database.root, f"Tables/{self.name}")
        return child(database.folder, self.name)

    @property
    def view_file(self) -> Path:
        return self.database.folder / f".{self.name}{_VIEW_SUFFIX}"


class SessionCatalog:
    """Keeps the catalog of one Spark session in step with the lakehouses' folders."""

    def __init__(self, session: Any, folders: Folders) -> None:
        """`session` is Java's."""
        self.session = session
        self.folders = folders
        self.has_read_sample = False
        # Makes a view's query ready for Spark.
        self.rewrite: Callable[[str], str] = str
        self._java: Any = SparkContext._jvm
        self._external = session.sharedState().externalCatalog()
        self._lock = threading.RLock()
        self._views_being_made: set[SessionTable] = set()

        # Without a default lakehouse, a table with a bare name must not be saved just
        # anywhere.
        self._external.alterDatabase(
            self._database_entry("default", NO_LAKEHOUSE),
        )
        self.enter(session)

    def enter(self, session: Any) -> None:
        """Makes bare names in this session lead to the present lakehouse and schema."""
        names = self.folders.names
        if names.database or names.default:
            session.catalog().setCurrentDatabase(quoted(self.database([]).name))

    def use(self, parts: Sequence[str]) -> None:
        """Makes bare names lead to this lakehouse or schema, as USE does."""
        with refusing():
            lakehouse, schema = self.folders.names.namespace(
                self._as_fabric_names_it(parts),
            )
        self.folders.names = replace(
            self.folders.names,
            database=lakehouse.name,
            schema=schema,
        )

    def database(self, parts: Sequence[str]) -> Database:
        """Returns the database that the parts before a table's own name stand for.

        It is registered, if it exists.
        """
        names = self.folders.names
        with refusing():
            lakehouse, schema = names.namespace(self._as_fabric_names_it(parts))
        self.refuse_if_ambiguous(parts)
        schema = (schema or DEFAULT_SCHEMA).lower()
        _refuse_unless_a_folders_name(schema)
        root = self.folders.lakehouse(lakehouse.name)
        if schema == DEFAULT_SCHEMA and not lakehouse.has_schemas:
            name = lakehouse.name.lower()
            folder = root / "Tables"
        else:
            name = _name_of_schema(names, lakehouse, schema)
            folder = child(root / "Tables", schema)
        database = Database(name, lakehouse, root, folder)
        exists = database.is_permanent or (
            folder.is_dir() and not is_table(folder)
        )
        with self._lock:
            if exists and not self._external.databaseExists(name):
                entry = self._database_entry(name, database.address(folder))
                self._external.createDatabase(entry, True)
        return database

    def _as_fabric_names_it(self, parts: Sequence[str]) -> Sequence[str]:
        """Splits a name such as `gold__sales`, which Spark may have told the notebook."""
        if len(parts) != 1:
            return parts
        lakehouse, separator, schema = parts[0].partition("__")
        if separator and lakehouse in self.folders.names.lakehouses:
            return [lakehouse, schema]
        return parts

    def refuse_if_ambiguous(
        self,
        parts: Sequence[str],
        *,
        makes_schema: bool = False,
    ) -> None:
        """Refuses a name that may be a schema, or a lakehouse without schemas.

        In `silver.t`, `silver` may be either.
        """
        if len(parts) != 1:
            return
        [name] = parts
        names = self.folders.names
        current_name = names.database or names.default or ""
        current = names.lakehouses.get(current_name.lower())
        if not current or not current.has_schemas:
            return
        namesake = names.lakehouses.get(name.lower())
        if not namesake or namesake.has_schemas:
            return
        tables = self.folders.lakehouse(current.name) / "Tables"
        if makes_schema or child(tables, name).is_dir():
            refuse(
                f"{name} may be a schema of {current.name} or a lakehouse, and which"
                f" Fabric takes is not known. Write {current.name}.{name} or"
                f" {namesake.name}.dbo.",
            )

    def schema_names(self, lakehouse: str | None = None) -> list[str]:
        """Lists a lakehouse's schemas or, as on Fabric, the lakehouses if it has none."""
        names = self.folders.names
        with refusing():
            facts = names.lakehouse(lakehouse)
        if facts.has_schemas is False:
            return sorted(
                {other.name.lower() for other in names.lakehouses.values()},
            )
        tables = self.folders.lakehouse(facts.name) / "Tables"
        schemas = {DEFAULT_SCHEMA}
        for folder in tables.glob("[!.]*/"):
            if not is_table(folder):
                schemas.add(folder.name)
        return sorted(schemas)

    def table(self, parts: Sequence[str]) -> SessionTable | None:
        """Registers the table or view, if it exists.

        None if the name is no lakehouse's.
        """
        names = self.folders.names
        is_bare = len(parts) == 1
        if is_bare and not (names.database or names.default):
            return None
        first_part = parts[0].lower()
        if first_part == "global_temp":
            return None
        if first_part == "pbi" and len(parts) > 2:
            unsupported("a query of a semantic model")
        table = SessionTable(self.database(parts[:-1]), parts[-1].lower())
        _refuse_unless_a_folders_name(table.name)
        self.register(table, may_be_sample=is_bare)
        return table

    def register_all(self, database: Database) -> None:
        for name in database.table_names():
            self.register(SessionTable(database, name))

    def register(
        self,
        table: SessionTable,
        *,
        may_be_sample: bool = False,
    ) -> None:
        """Makes the catalog agree with the folder, which a notebook can also change by path."""
        sample = self.folders.sample if may_be_sample else None
        made_up = sample and folder_of(sample, f"Tables/{table.name}")
        folder = table.folder
        with self._lock:
            is_known = self._is_known(table)
            if is_table(folder):
                # Managed, so that DROP TABLE removes the folder. Of a link it removes
                # only that.
                address = table.database.address(folder)
                kind = "MANAGED"
            elif made_up and is_table(made_up):
                self.has_read_sample = True
                address = f"file:{made_up}"
                kind = "EXTERNAL"
            elif table.view_file.exists():
                if not is_known:
                    self._register_view(table)
                return
            else:
                if is_known:
                    self._forget(table)
                return
            if not is_known:
                entry = self._table_entry(table, address, kind)
                self._external.createTable(entry, True)

    def settle(self, table: SessionTable) -> bool:
        """Makes the folder agree with the catalog, after a statement that may create or drop.

        Gives whether the table exists.
        """
        folder = table.folder
        if not self._is_known(table):
            table.view_file.unlink(missing_ok=True)
            lakehouse = table.database.lakehouse.name
            path = folder.relative_to(table.database.root).as_posix()
            is_shortcut = self.folders.names.is_shortcut(lakehouse, path)
            if folder.is_symlink() and not is_shortcut:
                folder.unlink()
            return False
        entry = self._external.getTable(table.database.name, table.name)
        if entry.tableType().name() == "VIEW":
            return True
        provider = entry.provider().get().lower()
        if provider != "delta":
            self._drop(table)
            unsupported(f"a table in the format {provider}")
        address = unquote(entry.location().toString())
        location = self.folders.path(address).resolve()
        lies_elsewhere = location != folder.resolve()
        if lies_elsewhere and (folder.is_symlink() or not folder.exists()):
            folder.unlink(missing_ok=True)
            folder.symlink_to(
                os.path.relpath(location, folder.parent.resolve()),
            )
        return True

    def keep_view(self, view: SessionTable, query: str) -> None:
        """Stores a view that Spark has just made, with its names as they were written."""
        entry = self._external.getTable(view.database.name, view.name)
        aliases = ", ".join(map(quoted, entry.schema().fieldNames()))
        rows = self.session.sql(self.rewrite(query))
        selected = ", ".join(map(quoted, rows.columns()))
        stored = {
            "query": (
                f"SELECT * FROM (SELECT {selected} FROM ({query}\n)) AS v({aliases})"
            ),
            **self.origin(),
        }
        view.view_file.write_text(json.dumps(stored))

    def _register_view(self, view: SessionTable) -> None:
        if view in self._views_being_made:
            return
        stored = json.loads(view.view_file.read_text())
        self._views_being_made.add(view)
        try:
            with self.session_of(stored) as session:
                query = self.rewrite(stored["query"])
                try:
                    session.sql(f"CREATE VIEW {view} AS {query}")
                except AnalysisException:
                    # What it reads is gone. Spark says so when it is used, and lets it
                    # be dropped.
                    self._register_unresolved_view(view, query)
        finally:
            self._views_being_made.remove(view)

    def origin(self) -> dict[str, str | None]:
        """What bare names mean now, to be stored with a view."""
        names = self.folders.names
        return {
            "default": names.database or names.default,
            "schema": names.schema,
        }

    @contextmanager
    def session_of(self, origin: Mapping[str, Any]) -> Iterator[Any]:
        """Gives a session in which names and paths mean what they did at `origin`.

        No temporary view hides any of them.
        """
        names = self.folders.names
        home = self.folders.home
        self.folders.names = replace(
            names,
            database=origin["default"],
            schema=origin["schema"],
        )
        self.folders.home = origin["default"]
        try:
            session = self.session.cloneSession()
            session.sessionState().catalog().clearTempTables()
            self.enter(session)
            yield session
        finally:
            self.folders.names = names
            self.folders.home = home

    def _register_unresolved_view(self, view: SessionTable, query: str) -> None:
        address = view.database.address(view.folder)
        entry = self._table_entry(view, address, "VIEW", query)
        self._external.createTable(entry, True)

    def _is_known(self, table: SessionTable) -> bool:
        database = table.database.name
        return bool(
            self._external.databaseExists(database)
            and self._external.tableExists(database, table.name),
        )

    def _forget(self, table: SessionTable) -> None:
        """Takes a table out of the catalog, and leaves its folder.

        Dropping a managed table would remove the folder, with whatever is there now.
        """
        self._external.alterTable(
            self._table_entry(table, NO_LAKEHOUSE, "EXTERNAL"),
        )
        self._drop(table)

    def _drop(self, table: SessionTable) -> None:
        ignore_if_missing = True
        purge = False
        self._external.dropTable(
            table.database.name,
            table.name,
            ignore_if_missing,
            purge,
        )

    def _database_entry(self, name: str, address: str) -> Any:
        catalog = self._java.org.apache.spark.sql.catalyst.catalog
        return catalog.CatalogDatabase(
            name,
            "",
            self._uri(address),
            self._no_properties(),
        )

    def _table_entry(
        self,
        table: SessionTable,
        address: str,
        kind: str,
        query: str | None = None,
    ) -> Any:
        """Makes Spark's record of a table or view.

        As in Fabric's metastore, it has no columns. Delta takes those from the table's log.
        """
        spark_sql = self._java.org.apache.spark.sql
        catalog = spark_sql.catalyst.catalog
        some = self._java.scala.Some
        nothing = self._java.scala.Option.empty()
        storage = catalog.CatalogStorageFormat(
            some(self._uri(address)),
            nothing,
            nothing,
            nothing,
            False,
            self._no_properties(),
        )
        arguments = _default_arguments(self._java)
        if query:
            arguments = {**arguments, _VIEW_TEXT: some(query)}
        return catalog.CatalogTable(
            spark_sql.catalyst.TableIdentifier(
                table.name,
                some(table.database.name),
            ),
            getattr(catalog.CatalogTableType, kind)(),
            storage,
            spark_sql.types.StructType(),
            nothing if query else some("delta"),
            *arguments.values(),
        )

    def _uri(self, address: str) -> Any:
        return self._java.org.apache.hadoop.fs.Path(address).toUri()

    def _no_properties(self) -> Any:
        return self._java.PythonUtils.toScalaMap({})


@cache
def _default_arguments(java: Any) -> dict[int, Any]:
    """Returns the defaults of CatalogTable's later arguments, by position.

    Spark's versions differ in them.
    """
    kind = java.org.apache.spark.sql.catalyst.catalog.CatalogTable
    prefix = "apply$default$"
    numbers = sorted(
        int(name.removeprefix(prefix)) for name in dir(kind) if prefix in name
    )
    return {
        number: getattr(kind, f"{prefix}{number}")()
        for number in numbers
        if number > _GIVEN_ARGUMENTS
    }


def _name_of_schema(
    names: NameResolver,
    lakehouse: LakehouseFacts,
    schema: str,
) -> str:
    """Returns a schema's name in Spark's catalog, such as `gold__sales`.

    A schema of the default lakehouse keeps its own name, unless a lakehouse has that.
    """
    namesake = names.lakehouses.get(schema)
    is_taken = schema == "default" or (namesake and not namesake.has_schemas)
    if lakehouse.name == names.default and not is_taken:
        return schema
    return f"{lakehouse.name.lower()}__{schema}"


def _refuse_unless_a_folders_name(name: str) -> None:
    if "/" in name or not name.strip("."):
        refuse(f"'{name}' cannot be the name of a table or schema.")
