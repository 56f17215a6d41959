"""What a pipeline's activity, a copy job, a dataflow or a T-SQL notebook does to tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets.lakehouse.names import GUID, Location
from fabric_assets.notebook_source.folder import Folder, Item, read_json
from fabric_assets.project import activities
from fabric_assets.project.activities import Activity
from fabric_assets.project.analysis.effects import Effect, EffectKind
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.databases import UNKNOWN_PART, Databases
from fabric_assets.project.lineage.dataflows import read_dataflow
from fabric_assets.project.lineage.stores import TableStores, uses_unknown_store
from fabric_assets.project.outside import ON_DATA, SQL_STORES

# Raised by a file that does not have the shape that Fabric writes.
MALFORMED = (
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    RecursionError,
    SettingsError,
)

_FABRIC_STORES = ("lakehouse", *SQL_STORES)
_WAYS_TO_WRITE: dict[str, EffectKind] = {
    "overwrite": "overwrite",
    "overwriteschema": "overwrite",
    "upsert": "merge",
}
_STARTED_ITEMS = {
    "refreshdataflow": ("Dataflow", "dataflowId"),
    "invokecopyjob": ("CopyJob", "copyJobId"),
}


class _Unresolved(Exception):
    """The folder does not tell. The message ends a sentence that begins with the activity."""


class ItemReader:
    """Reads what activities, dataflows, copy jobs and T-SQL notebooks do to tables.

    It remembers what it has read, since the manifest and the job ask about the same items.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._readings: dict[Item, CodeReading] = {}
        self.stores = TableStores(folder)
        self.databases = Databases(folder, self.stores)

    def read_item(self, item: Item) -> CodeReading:
        """Reads a dataflow, a copy job or a T-SQL notebook."""
        if item not in self._readings:
            try:
                self._readings[item] = self._read_item(item)
            except MALFORMED as error:
                problem = (
                    f"The {item.type} {item.name} cannot be read: {error!r}"
                )
                self._readings[item] = CodeReading(problems=(problem,))
        return self._readings[item]

    def started_item(self, activity: Activity) -> Item | None:
        """The dataflow or copy job that an activity starts, if the folder has it."""
        kind, key = _STARTED_ITEMS.get(activities.type_of(activity), ("", ""))
        return self._folder.find(
            kind,
            str(activities.settings_of(activity).get(key)),
        )

    def read_activity(
        self,
        where: str,
        activity: Activity,
        scope: ExpressionScope,
    ) -> CodeReading:
        """Reads any activity but a call of a notebook or pipeline.

        `where` names it, as `Pipeline/Activity`.
        """
        try:
            return self._read_activity(where, activity, scope)
        except MALFORMED as error:
            return CodeReading(
                problems=(f"The activity {where} cannot be read: {error!r}",),
            )

    def _read_activity(
        self,
        where: str,
        activity: Activity,
        scope: ExpressionScope,
    ) -> CodeReading:
        kind = activities.type_of(activity)
        if item := self.started_item(activity):
            return self.read_item(item)
        if kind in _STARTED_ITEMS:
            return CodeReading(
                problems=(
                    f"{where} starts an item that is not in the folder.",
                ),
            )
        if kind in ON_DATA:
            return self._data_activity(
                f"{activity['type']} {where}",
                activity,
                scope,
            )
        if kind in ("script", "sqlserverstoredprocedure"):
            return self._sql_activity(f"activity {where}", activity, scope)
        return CodeReading()

    def as_a_run_sees_it(self, reading: CodeReading) -> CodeReading:
        """Resolves a reading's shortcuts, and adds a read of each table beneath a view it reads."""
        resolve = self.stores.past_shortcuts
        effects = []
        for effect in reading.effects:
            location = resolve(effect.place) if effect.place else None
            sources = tuple(map(resolve, effect.sources))
            effects.append(replace(effect, place=location, sources=sources))
            if (
                location
                and effect.kind == "read"
                and self.databases.is_view(location)
            ):
                beneath = self.databases.tables_beneath([location])
                effects += (
                    Effect("read", table, effect.cell, is_indirect=True)
                    for table in beneath
                )
        return replace(reading, effects=tuple(effects))

    def _read_item(self, item: Item) -> CodeReading:
        if item.type == "Dataflow":
            return read_dataflow(item, self.stores, self.databases)
        if item.type == "CopyJob":
            return self._copy_job(item)
        notebook = self._folder.notebook(item)
        attached = (notebook.metadata.get("dependencies") or {}).get(
            "warehouse",
        ) or {}
        store = self.stores.find(attached.get("default_warehouse"))
        if store is None:
            return CodeReading(
                problems=(
                    f"The notebook {item.name} has no Warehouse of the folder.",
                ),
            )
        code = "\n;\n".join(cell.code for cell in notebook.code_cells)
        return self.databases.read_script(code, store, f"notebook {item.name}")

    def _copy_job(self, item: Item) -> CodeReading:
        """Reads a copy job, each of its tables as the Copy activity that would do the same."""
        content = read_json(item.path / "copyjob-content.json")
        readings = []
        for entry in content.get("activities") or ():
            settings = {}
            for side in ("source", "destination"):
                own = entry["properties"].get(side) or {}
                common = content["properties"].get(side) or {}
                dataset = {
                    "type": common.get("type"),
                    "typeProperties": own.get("datasetSettings"),
                    "connectionSettings": {
                        "properties": common.get("connectionSettings"),
                    },
                }
                settings[side] = {**own, "datasetSettings": dataset}
            copy = {"type": "Copy", "typeProperties": settings}
            scope = activities.scope_before_a_run({})
            readings.append(
                self._data_activity(f"copy job {item.name}", copy, scope),
            )
        return CodeReading.of_all(readings)

    def _sql_activity(
        self,
        maker: str,
        activity: Activity,
        scope: ExpressionScope,
    ) -> CodeReading:
        """Reads a Script activity, or one that calls a stored procedure."""
        settings = activities.settings_of(activity)
        try:
            store = self._store(activity, scope)
            if store is None:  # by a connection, which git does not hold
                store = self.stores.find(_sql(settings.get("database"), scope))
        except _Unresolved as unresolved:
            return CodeReading(problems=(f"The {maker} {unresolved}.",))
        if store is None:
            return CodeReading(
                problems=(
                    f"The {maker} runs in a database outside the folder.",
                ),
            )
        scripts = [
            _sql(script.get("text"), scope)
            for script in settings.get("scripts") or ()
        ]
        if procedure := settings.get("storedProcedureName"):
            scripts.append(f"EXEC {_sql(procedure, scope)}")
        return self._scripts(scripts, store, maker)

    def _scripts(
        self,
        scripts: list[str],
        store: str,
        maker: str,
    ) -> CodeReading:
        if UNKNOWN_PART in (script.strip() for script in scripts):
            return CodeReading(
                problems=(
                    f"The {maker} runs SQL that is put together in a run.",
                ),
            )
        return self.databases.read_script("\n;\n".join(scripts), store, maker)

    def _data_activity(
        self,
        maker: str,
        activity: Activity,
        scope: ExpressionScope,
    ) -> CodeReading:
        """Reads a Copy, Lookup, GetMetadata or Delete."""
        try:
            source = self._source(maker, activity, scope)
        except _Unresolved as unresolved:
            source = CodeReading(problems=(f"The {maker} {unresolved}.",))
        try:
            sink = self._sink(
                maker,
                activity,
                scope,
                tuple(source.places("read")),
            )
        except _Unresolved as unresolved:
            # How it writes is not known either, so it is taken to append, which is the
            # least safe.
            sink = CodeReading(
                (Effect("append", None, maker, problem=f"It {unresolved}."),),
            )
        return CodeReading.of_all([source, sink])

    def _source(
        self,
        maker: str,
        activity: Activity,
        scope: ExpressionScope,
    ) -> CodeReading:
        """What an activity reads from its source dataset. A Delete drops it."""
        dataset = activities.datasets_of(activity).get("source", {})
        store = self._store(dataset, scope)
        if store is None:
            return CodeReading()
        settings = activities.settings_of(activity).get("source") or {}
        if query := settings.get("sqlReaderQuery") or settings.get("query"):
            return self._scripts([_sql(query, scope)], store, maker)
        if procedure := settings.get("sqlReaderStoredProcedureName"):
            return self._scripts(
                [f"EXEC {_sql(procedure, scope)}"],
                store,
                maker,
            )
        location = self._location(dataset, store, scope)
        if location is None and _is_table(dataset):
            raise _Unresolved("reads a table that only a run tells")
        kind: EffectKind = (
            "drop" if activities.type_of(activity) == "delete" else "read"
        )
        return CodeReading((Effect(kind, location, maker),) if location else ())

    def _sink(
        self,
        maker: str,
        activity: Activity,
        scope: ExpressionScope,
        sources: tuple[Location, ...],
    ) -> CodeReading:
        """What a Copy does to its destination, after any pre-copy script."""
        dataset = activities.datasets_of(activity).get("sink", {})
        store = self._store(dataset, scope)
        if store is None:
            return CodeReading()
        settings = activities.settings_of(activity)
        sink = settings.get("sink") or settings["destination"]
        before = self._scripts(
            [_sql(sink.get("preCopyScript"), scope)],
            store,
            maker,
        )
        way = _sql(
            sink.get("tableActionOption") or sink.get("writeBehavior"),
            scope,
        )
        kind: EffectKind = "overwrite"  # of a file
        if _is_table(dataset):
            kind = _WAYS_TO_WRITE.get(way.lower(), "append")
        location = self._location(dataset, store, scope)
        if location is None and not _is_table(dataset):
            return before
        return replace(
            before,
            effects=(*before.effects, Effect(kind, location, maker, sources)),
        )

    def _store(
        self,
        owner: Mapping[str, Any],
        scope: ExpressionScope,
    ) -> str | None:
        """The item that a dataset or activity is connected to.

        None if it is outside Fabric.
        """
        kind, item_id, name = activities.connection_of(owner)
        if kind not in _FABRIC_STORES:
            return None
        item_id = _sql(item_id, scope)
        if UNKNOWN_PART in item_id:
            raise _Unresolved(
                "uses a lakehouse or database that only a run tells",
            )
        store = self.stores.find(item_id, name)
        if store is None:
            raise _Unresolved(
                uses_unknown_store(
                    item_id if GUID.match(item_id) else str(name),
                ),
            )
        return store

    def _location(
        self,
        dataset: Mapping[str, Any],
        store: str,
        scope: ExpressionScope,
    ) -> Location | None:
        """The table or file that a dataset names, or None if only a run tells.

        For a file whose name is worked out, it is the folder.
        """
        settings = activities.settings_of(dataset)
        if _is_table(dataset):
            schema = _sql(settings.get("schema"), scope)
            table = _sql(settings.get("table"), scope)
            if not table or UNKNOWN_PART in schema + table:
                return None
            return self.stores.table(store, schema, table)
        location = settings.get("location") or {}
        folder = _sql(location.get("folderPath"), scope).strip("/")
        file = _sql(location.get("fileName"), scope).strip("/")
        if not location or UNKNOWN_PART in folder:
            return None
        parts = ["Files", folder, "" if UNKNOWN_PART in file else file]
        return Location(store, "/".join(filter(None, parts)))


def _is_table(dataset: Mapping[str, Any]) -> bool:
    return str(dataset.get("type")).endswith("Table")


def _sql(setting: Any, scope: ExpressionScope) -> str:
    """A setting as text, with UNKNOWN_PART for each `@{...}` whose value only a run tells."""
    return activities.text_with_gaps(setting, scope, UNKNOWN_PART)
