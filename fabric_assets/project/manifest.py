"""All that is known of a workspace without running it, as a frozen value that survives JSON.

The manifest describes. It never decides what runs: see `job` for that.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets.expressions.values import Missing, Opaque, key_in
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.folder import Folder, Item
from fabric_assets.notebook_source.sql import name_parts
from fabric_assets.project.activities import of_type, scope_before_a_run
from fabric_assets.project.analysis.effects import Effect
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.graph import Flow, Lineage
from fabric_assets.project.settings import unknown


class ItemEntry(BaseModel, frozen=True):
    type: str
    name: str
    path: str  # of its folder, from the workspace's
    logical_id: str = ""


def identity_of(folder: Folder, item: Item) -> dict[str, Any]:
    """The fields that every item's entry has."""
    return {
        "type": item.type,
        "name": item.name,
        "path": folder.path_of(item),
        "logical_id": item.logical_id,
    }


class NotebookEntry(ItemEntry, frozen=True):
    # With each set of constants that any pipeline passes to it.
    reading: CodeReading = CodeReading()
    unresolved: tuple[str, ...] = ()
    is_t_sql: bool = False
    # If it has no default one: where most of its tables are.
    likely_lakehouse: str | None = None
    has_twin: bool = False  # an earlier notebook has the same name


class PipelineEntry(ItemEntry, frozen=True):
    """A pipeline's definition, and what it is known to call and to fill."""

    # Its activities, parameters and variables, as they are written.
    properties: dict[str, Any] = {}
    # The paths of the notebooks and pipelines that it names.
    calls: tuple[str, ...] = ()
    copies_to: tuple[Location, ...] = ()
    unresolved: tuple[str, ...] = ()
    # The writes that only its runs on this machine have shown.
    revealed: tuple[Effect, ...] = ()
    error: str | None = None  # why it cannot be read

    @property
    def activities(self) -> list[dict[str, Any]]:
        return self.properties.get("activities") or []

    @property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """The type and default of each, by its name."""
        return self.properties.get("parameters") or {}

    def values(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Each parameter's value in a run, in its type.

        Raises ValueError if one does not fit.
        """
        values = {}
        for name, about in self.parameters.items():
            key = key_in(given, name)
            value = about.get("defaultValue") if key is None else given[key]
            try:
                is_blank = (
                    value == ""
                    and "string" not in str(about.get("type")).lower()
                )
                values[name] = (
                    None if is_blank else of_type(value, about.get("type"))
                )
            except (ValueError, TypeError):
                fault = (
                    f"The parameter {name} of {self.name} must be of type"
                    f" {about.get('type')}."
                )
                raise ValueError(fault) from None
        return values

    def library_variables(self, folder: Folder) -> dict[str, Any]:
        """The value of each library variable that it uses, by alias.

        One that the folder lacks is `Missing`, which stops a run only if it is used.
        """
        values = {}
        for alias, about in (
            self.properties.get("libraryVariables") or {}
        ).items():
            library = about.get("libraryName")
            name = about.get("variableName")
            missing = Missing(
                f"The folder has no variable {name} in a library {library}.",
            )
            values[alias] = (folder.variables(str(library)) or {}).get(
                name,
                missing,
            )
        return values

    def scope_before_a_run(
        self,
        given: Mapping[str, Any],
        folder: Folder,
    ) -> ExpressionScope:
        """The scope of its expressions with these parameters, as far as it is known beforehand."""
        variables = self.library_variables(folder)
        known = {
            alias: Opaque() if isinstance(value, Missing) else value
            for alias, value in variables.items()
        }
        try:
            return scope_before_a_run(self.values(given), known)
        except ValueError:  # the run says so
            return scope_before_a_run(
                dict.fromkeys(self.parameters, Opaque()),
                known,
            )


class TableEntry(BaseModel, frozen=True):
    """A table, view or shortcut that any item of the folder defines or uses."""

    place: Location
    kind: Literal["table", "view", "shortcut"] = "table"
    store_type: str = "Lakehouse"  # or Warehouse, or SQLDatabase
    file: str | None = None  # that defines it, from the workspace's folder
    columns: dict[str, str] = {}  # the type of each, if that file tells
    readers: tuple[str, ...] = ()  # by path
    writers: tuple[str, ...] = ()


class DirectLakeTable(BaseModel, frozen=True):
    """A table that a semantic model reads in place, so that it breaks without these columns."""

    place: Location
    columns: tuple[str, ...]


class ModelEntry(ItemEntry, frozen=True):
    """A semantic model, with the tables and views that it uses."""

    tables: tuple[Location, ...] = ()
    direct_lake: tuple[DirectLakeTable, ...] = ()


class Manifest(BaseModel, frozen=True):
    """A workspace's items, tables and lineage, with ways to look them up."""

    items: tuple[ItemEntry, ...]
    notebooks: tuple[NotebookEntry, ...]
    pipelines: tuple[PipelineEntry, ...]
    tables: tuple[TableEntry, ...]
    models: tuple[ModelEntry, ...]
    # The names of the items that Fabric runs by itself.
    scheduled: tuple[str, ...] = ()
    # What each table is made from, and by which item.
    flows: tuple[Flow, ...] = ()
    procedures: tuple[Location, ...] = ()
    # What could not be followed, in any item but a notebook.
    unresolved: tuple[str, ...] = ()

    @cached_property
    def lineage(self) -> Lineage:
        return Lineage(self.flows)

    @cached_property
    def table_at(self) -> dict[Location, TableEntry]:
        return {table.place: table for table in self.tables}

    @cached_property
    def _table_by_key(self) -> dict[tuple[str, ...], Location]:
        return {table.place.key: table.place for table in self.tables}

    def is_view(self, location: Location) -> bool:
        """Whether it is a view of a Warehouse or SQL database."""
        return (
            location in self.table_at and self.table_at[location].kind == "view"
        )

    @cached_property
    def notebook_at(self) -> dict[str, NotebookEntry]:
        return {notebook.path: notebook for notebook in self.notebooks}

    @cached_property
    def pipeline_at(self) -> dict[str, PipelineEntry]:
        return {pipeline.path: pipeline for pipeline in self.pipelines}

    @property
    def top_pipelines(self) -> list[PipelineEntry]:
        """The pipelines that no other pipeline calls."""
        called = {
            path
            for pipeline in self.pipelines
            for path in pipeline.calls
            if path != pipeline.path
        }
        return [
            pipeline
            for pipeline in self.pipelines
            if pipeline.path not in called
        ]

    def table(self, name: str) -> Location:
        """A table by its name in the plan. The schema `dbo` may be left out."""
        key = tuple(name_parts(name.lower()))
        in_dbo = (key[0], "dbo", *key[1:])
        without_dbo = (key[0], *key[2:]) if key[1:2] == ("dbo",) else key
        for spelling in (key, in_dbo, without_dbo):
            if spelling in self._table_by_key:
                return self._table_by_key[spelling]
        raise unknown(
            "table",
            name,
            (str(table.place) for table in self.tables),
        )
