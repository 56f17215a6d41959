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
from fabric_assets.project.lineage.tsql import ObjectName, TSqlStatement, read_t_sql
from fabric_assets.project.lineage.tsql_tokens import UnreadableTSql

# Stands in a pipeline's SQL for an expression whose value only a run tells.
UNKNOWN_PART = "_unknown_part_"

_SYSTEM_SCHEMAS = ("sys", "information_schema", "queryinsights")
_DEFINING = ("view", "procedure", "function")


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
            place for place, defined in self.definitions.items() if defined.kind == kind
        ]

    def is_view(self, place: Location) -> bool:
        return place in self.definitions and self.definitions[place].kind == "view"

    def reading_of(
        self, routine: Location, callers: tuple[Location, ...] = ()
    ) -> CodeReading:
        """What a view, function or procedure does, with the procedures that it calls."""
        return _without_scratch(self._with_scratch(routine, callers))

    def _with_scratch(
        self, routine: Location, callers: tuple[Location, ...]
    ) -> CodeReading:
        """The same with its `#temporary` tables, which it shares with its caller."""
        if routine not in self._readings:
            definition = self.definitions[routine]
            maker = f"{definition.kind} {routine}"
            context = _Context(
                routine.lakehouse, maker, routine.key[1], (*callers, routine)
            )
            self._readings[routine] = self._read(definition.statements, context)
        return self._readings[routine]

    def read_script(self, text: str, store: str, maker: str) -> CodeReading:
        """What a script does in that Warehouse, database or lakehouse's SQL endpoint."""
        try:
            return _without_scratch(
                self._read(read_t_sql(text), _Context(store, maker))
            )
        except UnreadableTSql as error:
            return CodeReading(
                problems=(f"The {maker} cannot be read, because {error}.",)
            )

    def tables_beneath(self, places: Iterable[Location]) -> list[Location]:
        """The tables that hold these places' rows, past every view and shortcut."""

        def sources(place: Location) -> list[Location]:
            return self.reading_of(place).places("read") if self.is_view(place) else []

        tables = (
            place for place in reachable(places, sources) if not self.is_view(place)
        )
        return sorted(set(map(self._stores.past_shortcuts, tables)), key=str)

    def _read_file(self, item: Item, file: Path) -> None:
        # Its place tells of the table, even if its text cannot.
        if file.parent.name == "Tables":
            table = self._stores.table(item.name, file.parents[1].name, file.stem)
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
                place = self._stores.table(item.name, "".join(qualifiers[-1:]), name)
                kind = "table" if is_table else statement.action
                self.definitions[place] = Definition(
                    kind, file, columns=statement.columns
                )
                routine = None if is_table else self.definitions[place]
                statement = replace(statement, action="read", target=())
            if routine:
                routine.statements.append(statement)

    def _read(
        self, statements: Sequence[TSqlStatement], context: _Context
    ) -> CodeReading:
        parts = []
        for statement in statements:
            names = [statement.target, *statement.sources]
            if any(UNKNOWN_PART in part for name in names for part in name):
                parts.append(
                    _problem(
                        context, "names a table or procedure that only a run tells"
                    )
                )
            elif statement.action == "unresolved":
                parts.append(_problem(context, statement.problem))
            elif statement.action == "use":
                context = replace(
                    context, store="".join(statement.target) or context.store
                )
            elif statement.action == "call":
                parts.append(self._call(statement.target, context))
                if table := self._place(statement.into, context):
                    rows = tuple(parts[-1].places("read"))
                    parts.append(
                        CodeReading((Effect("append", table, context.maker, rows),))
                    )
            else:
                parts.append(CodeReading(tuple(self._effects(statement, context))))
        effects = [effect for part in parts for effect in part.effects]
        problems = dict.fromkeys(problem for part in parts for problem in part.problems)
        return CodeReading(tuple(effects), problems=tuple(problems))

    def _call(self, name: ObjectName, context: _Context) -> CodeReading:
        procedure = self._place(name, context)
        if procedure is None or procedure in context.callers:
            return CodeReading()
        if procedure not in self.definitions:
            return _problem(context, f"calls {procedure}, which is not in the folder")
        return self._with_scratch(procedure, context.callers)

    def _effects(self, statement: TSqlStatement, context: _Context) -> Iterator[Effect]:
        named = [self._place(name, context) for name in statement.sources]
        sources = [place for place in named if place]
        for function in (self._place(name, context) for name in statement.functions):
            definition = self.definitions.get(function) if function else None
            is_own = definition and definition.kind == "function"
            if function and is_own and function not in context.callers:
                sources += self.reading_of(function, context.callers).places("read")
        for source in sources:
            yield Effect("read", source, context.maker)

        target = self._place(statement.target, context)
        if target is None:
            return
        kind: EffectKind
        match statement.action:
            case "rename":
                yield Effect("overwrite", target, context.maker, tuple(sources))
                yield from (Effect("drop", old, context.maker) for old in sources)
            case "view":
                yield Effect(
                    "overwrite", target, context.maker, tuple(sources), is_view=True
                )
            case "procedure" | "function" | "call" | "use" | "unresolved":
                pass
            case kind:
                yield Effect(
                    kind, self._written_through(target), context.maker, tuple(sources)
                )

    def _written_through(self, target: Location) -> Location:
        """A write to a view of one table is a write to that table."""
        tables = self.tables_beneath([target]) if self.is_view(target) else []
        return tables[0] if len(tables) == 1 else target

    def _place(self, name: ObjectName, context: _Context) -> Location | None:
        """None for a system view, or a table of a linked server."""
        if not 0 < len(name) <= 3:
            return None
        store, schema, table = ("", "", *name)[-3:]
        if schema in _SYSTEM_SCHEMAS:
            return None
        if not schema:  # a routine looks in its own schema first
            in_own_schema = self._stores.table(
                store or context.store, context.schema, table
            )
            if in_own_schema in self.definitions:
                return in_own_schema
        return self._stores.table(store or context.store, schema, table)


def _problem(context: _Context, what: str) -> CodeReading:
    return CodeReading(problems=(f"The {context.maker} {what}.",))


def _without_scratch(reading: CodeReading) -> CodeReading:
    return replace(reading, effects=tuple(_past_scratch_tables(reading.effects)))


def _past_scratch_tables(effects: Sequence[Effect]) -> Iterator[Effect]:
    """Leaves out `#temporary` tables, table variables, and tables that are made and dropped.

    What went into one counts as a source of whatever is filled from it.
    """
    last_kinds = {
        effect.place: effect.kind for effect in effects if effect.kind != "read"
    }
    made = {
        effect.place for effect in effects if effect.kind in ("overwrite", "declare")
    }

    def is_scratch(place: Location) -> bool:
        is_dropped_again = place in made and last_kinds[place] == "drop"
        return is_dropped_again or place.key[-1].startswith(("#", "@"))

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
