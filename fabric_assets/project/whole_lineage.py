"""Adds the lineage of the whole folder to a manifest: its tables, their flows, and its models."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Location
from fabric_assets.notebook_source.folder import Item
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.graph import (
    Flow,
    flows_of,
    flows_of_notebook,
    joined,
)
from fabric_assets.project.lineage.items import MALFORMED, ItemReader
from fabric_assets.project.lineage.models import ModelReading, read_model
from fabric_assets.project.manifest import (
    DirectLakeTable,
    Manifest,
    ModelEntry,
    TableEntry,
    identity_of,
)
from fabric_assets.project.notebooks import NotebookReader, unresolved_in
from fabric_assets.project.pipeline_reading import PipelineReading
from fabric_assets.project.settings import (
    NotebookConfig,
    PipelineConfig,
    Project,
)


def with_lineage(
    project: Project,
    manifest: Manifest,
    reader: NotebookReader,
    items: ItemReader,
) -> Manifest:
    """Gives the manifest with `flows`, `tables`, `models` and `unresolved` filled in."""
    lineage = _WholeLineage(project, manifest, reader, items)
    lineage.read_notebooks()
    lineage.read_databases()
    lineage.read_dataflows_and_copy_jobs()
    lineage.read_pipelines()
    models = tuple(
        map(lineage.read_model, project.folder.of_type("SemanticModel")),
    )
    lineage.follow_shortcuts()
    return Manifest(
        items=manifest.items,
        notebooks=manifest.notebooks,
        pipelines=manifest.pipelines,
        scheduled=manifest.scheduled,
        tables=tuple(lineage.tables()),
        models=models,
        procedures=tuple(items.databases.of_kind("procedure")),
        flows=joined(lineage.flows),
        unresolved=tuple(dict.fromkeys(lineage.unresolved)),
    )


class _WholeLineage:
    """Collects the flows and the tables of each kind of item in turn."""

    def __init__(
        self,
        project: Project,
        manifest: Manifest,
        reader: NotebookReader,
        items: ItemReader,
    ) -> None:
        self._project = project
        self._manifest = manifest
        self._reader = reader
        self._items = items
        # Every one that is named anywhere.
        self._locations: set[Location] = set()
        self._readers: dict[Location, list[str]] = defaultdict(list)
        self._writers: dict[Location, list[str]] = defaultdict(list)
        self.flows: list[Flow] = []
        self.unresolved: list[str] = []

    def read_notebooks(self) -> None:
        for notebook in self._manifest.notebooks:
            if notebook.is_t_sql:
                self._add(
                    self._items.read_item(self._project.item(notebook.path)),
                )
                continue
            self.flows += flows_of_notebook(notebook.name, notebook.reading)
            for table in notebook.reading.tables("read"):
                self._readers[table].append(notebook.path)
            for table in notebook.reading.writes:
                self._writers[table].append(notebook.path)
        self._locations |= {*self._readers, *self._writers}

    def read_databases(self) -> None:
        """Adds the tables, views and procedures of each Warehouse and SQL database.

        A procedure's flows come from the writes in its reading. A view writes nothing, so
        its one flow, from what it reads to the view itself, is added here.
        """
        databases = self._items.databases
        self.unresolved += databases.unreadable
        self._locations |= {
            *databases.of_kind("table"),
            *databases.of_kind("view"),
        }
        for view in databases.of_kind("view"):
            reading = databases.reading_of(view)
            self._add(reading)
            self.flows.append(
                Flow(view, tuple(reading.places("read")), f"view {view}"),
            )
        for procedure in databases.of_kind("procedure"):
            self._add(databases.reading_of(procedure))

    def read_dataflows_and_copy_jobs(self) -> None:
        for kind in ("Dataflow", "CopyJob"):
            for item in self._project.folder.of_type(kind):
                self._add(self._items.read_item(item))

    def read_pipelines(self) -> None:
        """Adds the flows of every pipeline.

        A child is read with what its callers pass, and on its defaults only if none calls it.
        """
        configured = self._project.config.pipelines or {}
        top = {pipeline.path for pipeline in self._manifest.top_pipelines}
        starts = [
            pipeline
            for pipeline in self._manifest.pipelines
            if pipeline.path in top or pipeline.name in configured
        ]
        followed: set[str] = set()
        for pipeline in (*starts, *self._manifest.pipelines):
            if pipeline.path in followed and pipeline.name not in configured:
                continue
            parameters = configured.get(
                pipeline.name,
                PipelineConfig(),
            ).parameters
            reading = PipelineReading(
                self._project,
                self._manifest,
                self._reader,
                self._items,
                pipeline,
                parameters,
                on_fabric=True,
            )
            followed.update(reading.paths)
            self.flows += reading.flows
            self.unresolved += reading.unresolved
            whole = reading.reading()
            self._locations.update([*whole.tables("read"), *whole.writes])

        for pipeline in self._manifest.pipelines:
            revealed = [
                effect.place for effect in pipeline.revealed if effect.place
            ]
            self.flows += (
                Flow(location, (), f"pipeline {pipeline.name}")
                for location in revealed
            )
            for location in {*pipeline.copies_to, *revealed}:
                self._writers[location].append(pipeline.path)
        self._locations.update(self._writers)
        for flow in self.flows:
            self._locations.update((flow.target, *flow.sources))

    def read_model(self, item: Item) -> ModelEntry:
        try:
            reading = read_model(
                item,
                self._items.stores,
                self._items.databases,
            )
        except MALFORMED as error:
            problem = (
                f"The semantic model {item.name} cannot be read: {error!r}"
            )
            reading = ModelReading(problems=[problem])
        self.unresolved += reading.problems
        tables = list(reading.tables)
        for schema, name in reading.unplaced:
            tables += self._only_table_named(schema or DEFAULT_SCHEMA, name)
        self._locations.update(tables)
        return ModelEntry(
            **identity_of(self._project.folder, item),
            tables=tuple(dict.fromkeys(tables)),
            direct_lake=tuple(
                DirectLakeTable(
                    place=location,
                    columns=tuple(dict.fromkeys(columns)),
                )
                for location, columns in reading.direct_lake.items()
            ),
        )

    def _only_table_named(self, schema: str, name: str) -> list[Location]:
        """A list of the one table with this name in any store, or else an empty one.

        Git does not hold the id of a lakehouse's SQL endpoint, by which a model may name it.
        """
        spellings = {(name.lower(),), (schema.lower(), name.lower())}
        alike = [
            location
            for location in self._locations
            if location.is_table and location.key[1:] in spellings
        ]
        return alike if len(alike) == 1 else []

    def follow_shortcuts(self) -> None:
        """Adds a flow into each shortcut from its target.

        Of a shortcut to a whole schema, only the tables that something uses can be known.
        """
        stores = self._items.stores
        links = (
            link
            for link in stores.shortcuts
            if link.is_table and not stores.is_schema(link)
        )
        self._locations.update(links)
        waiting = sorted(self._locations, key=str)
        while waiting:
            link = waiting.pop()
            target = stores.shortcut_target(link)
            if target:
                self.flows.append(
                    Flow(link, (target,), f"shortcut in {link.lakehouse}"),
                )
            if target and target not in self._locations:
                self._locations.add(target)
                waiting.append(target)

    def tables(self) -> Iterator[TableEntry]:
        tables = [location for location in self._locations if location.is_table]
        return map(self._entry_of, sorted(tables, key=str))

    def _entry_of(self, location: Location) -> TableEntry:
        """The manifest's entry for a table, view or shortcut."""
        stores = self._items.stores
        database = stores.database(location.lakehouse)
        entry = TableEntry(
            place=location,
            store_type=database.type if database else "Lakehouse",
            readers=tuple(self._readers.get(location, ())),
            writers=tuple(self._writers.get(location, ())),
        )
        if definition := self._items.databases.definitions.get(location):
            defined = {
                "kind": "table" if definition.kind == "table" else "view",
                "file": (
                    definition.file.relative_to(
                        self._project.folder.path,
                    ).as_posix()
                ),
                "columns": definition.columns,
            }
            return entry.model_copy(update=defined)
        schema = replace(location, path=location.path.rpartition("/")[0])
        if location in stores.shortcuts or schema in stores.shortcuts:
            return entry.model_copy(update={"kind": "shortcut"})
        return entry

    def _add(self, reading: CodeReading) -> None:
        self.flows += flows_of(reading)
        self.unresolved += unresolved_in(reading, "", NotebookConfig())
        self._locations.update(reading.tables("read"))
