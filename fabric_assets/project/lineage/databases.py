"""The tables, views and procedures of the folder's Warehouses and SQL databases."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Location
from fabric_assets.notebook_source.folder import Folder, Item
from fabric_assets.project.analysis.effects import Effect, EffectKind
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.lineage.stores import DATABASE_TYPES, TableStores
from fabric_assets.project.lineage.tsql import (
    ObjectName,
    TSqlStatement,
    read_t_sql,
)
from fabric_assets.project.lineage.tsql_tokens import UnreadableTSql

# Stands in a pipeline's SQL for an expression whose value only a run tells.
UNKNOWN_PART = "_unknown_part_"

_SYSTEM_SCHEMAS = ("sys", "information_schema", "queryinsights")
_DEFINING = ("view", "procedure", "function")
_MOST_NAME_PARTS = 3  # database.schema.table. A fourth names a linked server


@dataclass
class Definition:
    """A table, view, procedure or function, as its file in the folder has it."""

    kind: str
    file: Path
    statements: list[TSqlStatement] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Context:
    """What a script's names are relative to."""

    store: str
    maker: str  # such as: procedure wh.dbo.load_orders
    schema: str = DEFAULT_SCHEMA
    callers: tuple[Location, ...] = ()


class Databases:
    """Reads every `.sql` file once, and tells what a procedure or a script does to tables."""

    def __init__(self, folder: Folder, stores: TableStores) -> None:
        self._folder = folder
        self._stores = stores
        self._readings: dict[Location, CodeReading] = {}
        self.definitions: dict[Location, Definition] = {}
        self.unreadable: list[str] = []
        for kind in DATABASE_TYPES:
            for item in folder.of_type(kind):
                # A saved query lies at the top, and may hold an old copy of a
                # definition.
                for file in sorted(item.path.glob("*/**/*.sql")):
                    self._read_file(item, file)

    def of_kind(self, kind: str) -> list[Location]:
        return [
            location
            for location, defined in self.definitions.items()
            if defined.kind == kind
        ]

    def is_view(self, location: Location) -> bool:
        return (
            location in self.definitions
            and self.definitions[location].kind == "view"
        )

    def reading_of(
        self,
        routine: Location,
        callers: tuple[Location, ...] = (),
    ) -> CodeReading:
        """What a view, function or procedure does, with the procedures that it calls."""
        return _without_scratch(self._with_scratch(routine, callers))

    def _with_scratch(
        self,
        routine: Location,
        callers: tuple[Location, ...],
    ) -> CodeReading:
        """What a routine does, including to `#temporary` tables, which its caller shares."""
        if routine not in self._readings:
            definition = self.definitions[routine]
            maker = f"{definition.kind} {routine}"
            context = _Context(
                routine.lakehouse,
                maker,
                routine.key[1],
                (*callers, routine),
            )
            self._readings[routine] = self._read(definition.statements, context)
        return self._readings[routine]

    def read_script(self, text: str, store: str, maker: str) -> CodeReading:
        """What a script does in that Warehouse, database or lakehouse's SQL endpoint."""
        try:
            return _without_scratch(
                self._read(read_t_sql(text), _Context(store, maker)),
            )
        except UnreadableTSql as error:
            return CodeReading(
                problems=(f"The {maker} cannot be read, because {error}.",),
            )

    def tables_beneath(self, locations: Iterable[Location]) -> list[Location]:
        """The tables that hold these places' rows, past every view and shortcut."""

        def sources(location: Location) -> list[Location]:
            return (
                self.reading_of(location).places("read")
                if self.is_view(location)
                else []
            )

        tables = (
            location
            for location in reachable(locations, sources)
            if not self.is_view(location)
        )
        return sorted(set(map(self._stores.past_shortcuts, tables)), key=str)

    def _read_file(self, item: Item, file: Path) -> None:
        """Adds the tables, views and routines that one `.sql` file defines."""
        # Its place tells of the table, even if its text cannot.
        if file.parent.name == "Tables":
            table = self._stores.table(
                item.name,
                file.parents[1].name,
                file.stem,
            )
            self.definitions[table] = Definition("table", file)
        try:
            statements = read_t_sql(file.read_text("utf-8-sig", "replace"))
        except UnreadableTSql as error:
            path = file.relative_to(self._folder.path).as_posix()
            self.unreadable.append(f"{path} cannot be read, because {error}.")
            return
        routine = None
        for statement in statements:
            is_table = statement.action == "declare" and routine is None
            if statement.action in _DEFINING or is_table:
                *qualifiers, name = statement.target or ("",)
                schema = qualifiers[-1] if qualifiers else ""
                location = self._stores.table(item.name, schema, name)
                kind = "table" if is_table else statement.action
                self.definitions[location] = Definition(
                    kind,
                    file,
                    columns=statement.columns,
                )
                routine = None if is_table else self.definitions[location]
                statement = replace(statement, action="read", target=())
            if routine:
                routine.statements.append(statement)

    def _read(
        self,
        statements: Sequence[TSqlStatement],
        context: _Context,
    ) -> CodeReading:
        """What these statements do, with the procedures that they call."""
        parts = []
        for statement in statements:
            names = [statement.target, *statement.sources]
            if any(UNKNOWN_PART in part for name in names for part in name):
                what = "names a table or procedure that only a run tells"
                parts.append(_problem(context, what))
            elif statement.action == "unresolved":
                parts.append(_problem(context, statement.problem))
            elif statement.action == "use":
                context = replace(
                    context,
                    store="".join(statement.target) or context.store,
                )
            elif statement.action == "call":
                called = self._call(statement.target, context)
                parts.append(called)
                # INSERT ... EXEC.
                if table := self._location(statement.into, context):
                    sources = tuple(called.places("read"))
                    append = Effect("append", table, context.maker, sources)
                    parts.append(CodeReading((append,)))
            else:
                parts.append(
                    CodeReading(tuple(self._effects(statement, context))),
                )
        effects = [effect for part in parts for effect in part.effects]
        problems = dict.fromkeys(
            problem for part in parts for problem in part.problems
        )
        return CodeReading(tuple(effects), problems=tuple(problems))

    def _call(self, name: ObjectName, context: _Context) -> CodeReading:
        procedure = self._location(name, context)
        if procedure is None or procedure in context.callers:
            return CodeReading()
        if procedure not in self.definitions:
            return _problem(
                context,
                f"calls {procedure}, which is not in the folder",
            )
        return self._with_scratch(procedure, context.callers)

    def _effects(
        self,
        statement: TSqlStatement,
        context: _Context,
    ) -> Iterator[Effect]:
        """Yields a statement's reads, also through the user's own functions, then its write."""
        named = [self._location(name, context) for name in statement.sources]
        sources = [location for location in named if location]
        for name in statement.functions:
            function = self._location(name, context)
            if function is None or function in context.callers:
                continue
            definition = self.definitions.get(function)
            if definition and definition.kind == "function":
                sources += self.reading_of(function, context.callers).places(
                    "read",
                )
        for source in sources:
            yield Effect("read", source, context.maker)

        target = self._location(statement.target, context)
        if target is None:
            return
        kind: EffectKind
        match statement.action:
            case "rename":
                yield Effect("overwrite", target, context.maker, tuple(sources))
                yield from (
                    Effect("drop", old, context.maker) for old in sources
                )
            case "view":
                yield Effect(
                    "overwrite",
                    target,
                    context.maker,
                    tuple(sources),
                    is_view=True,
                )
            case "procedure" | "function" | "call" | "use" | "unresolved":
                pass
            case kind:
                yield Effect(
                    kind,
                    self._written_through(target),
                    context.maker,
                    tuple(sources),
                )

    def _written_through(self, target: Location) -> Location:
        """The table that a write changes: for a view of just one table, that table."""
        tables = self.tables_beneath([target]) if self.is_view(target) else []
        return tables[0] if len(tables) == 1 else target

    def _location(self, name: ObjectName, context: _Context) -> Location | None:
        """The object that a name means. None for a system view, or a table of a linked server."""
        if not 0 < len(name) <= _MOST_NAME_PARTS:
            return None
        store, schema, table = ("", "", *name)[-_MOST_NAME_PARTS:]
        if schema in _SYSTEM_SCHEMAS:
            return None
        if not schema:  # a routine looks in its own schema first
            in_own_schema = self._stores.table(
                store or context.store,
                context.schema,
                table,
            )
            if in_own_schema in self.definitions:
                return in_own_schema
        return self._stores.table(store or context.store, schema, table)


def _problem(context: _Context, what: str) -> CodeReading:
    return CodeReading(problems=(f"The {context.maker} {what}.",))


def _without_scratch(reading: CodeReading) -> CodeReading:
    return replace(
        reading,
        effects=tuple(_past_scratch_tables(reading.effects)),
    )


def _past_scratch_tables(effects: Sequence[Effect]) -> Iterator[Effect]:
    """Leaves out `#temporary` tables, table variables, and tables that are made and dropped.

    What went into one counts as a source of whatever is filled from it.
    """
    last_kinds = {
        effect.place: effect.kind for effect in effects if effect.kind != "read"
    }
    made = {
        effect.place
        for effect in effects
        if effect.kind in ("overwrite", "declare")
    }

    def is_scratch(location: Location) -> bool:
        is_dropped_again = location in made and last_kinds[location] == "drop"
        return is_dropped_again or location.key[-1].startswith(("#", "@"))

    contents: dict[Location, list[Location]] = defaultdict(list)
    for effect in effects:
        assert effect.place
        sources: list[Location] = []
        for source in effect.sources:
            sources += contents[source] if is_scratch(source) else [source]
        sources = list(dict.fromkeys(sources))
        if not is_scratch(effect.place):
            yield replace(effect, sources=tuple(sources))
        elif effect.kind in ("drop", "empty", "overwrite", "declare"):
            contents[effect.place] = sources
        else:
            contents[effect.place] += sources
