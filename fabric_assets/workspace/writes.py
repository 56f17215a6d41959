"""Tells whether a notebook that ended without an error has written its tables."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Location, NameResolver
from fabric_assets.notebook_source.notebook import Writes
from fabric_assets.notebook_source.sql import quoted
from fabric_assets.notebook_source.statements import (
    UnreadableSql,
    read_statement,
)
from fabric_assets.project.analysis.effects import (
    FILLING,
    path_target,
    table_target,
)
from fabric_assets.project.steps import Step

_OF_ROWS = (*FILLING, "update", "delete", "empty")


@dataclass
class SeenWrites:
    """The writes that a notebook made while it ran."""

    # By table: whether its last one did.
    finished: dict[Location, bool] = field(default_factory=dict)
    # False if some write could not be seen, or not be placed.
    is_complete: bool = True

    @classmethod
    def of(
        cls,
        writes: Writes | None,
        names: NameResolver,
        as_address: Callable[[str], str],
    ) -> "SeenWrites":
        """Resolves a running notebook's writes to tables.

        `as_address` turns a path as the notebook had it into one that `names` understands.
        """
        seen = cls(is_complete=writes is not None)
        for location, has_finished in _locations(
            writes or [],
            names,
            as_address,
        ):
            if location is None:
                seen.is_complete = False
            elif location.is_table:
                seen.finished[location] = has_finished
        return seen


def _locations(
    writes: Writes,
    names: NameResolver,
    as_address: Callable[[str], str],
) -> Iterator[tuple[Location | None, bool]]:
    """Yields where each write went, or None if that is unknown, and whether it finished.

    A write is given by a table's name, by a path, or as SQL.
    """
    for kind, text, has_finished in writes:
        if kind == "name":
            yield table_target(names, text).place, has_finished
        elif kind == "path":
            target = path_target(names, as_address(text))
            if target.is_in_a_lakehouse:
                yield target.place, has_finished
        else:
            try:
                statements = read_statement(text)
            except UnreadableSql:
                yield None, has_finished
                continue
            for statement in statements:
                if statement.action == "use":
                    with suppress(SettingsError):
                        lakehouse, schema = names.namespace(statement.target)
                        names = replace(
                            names,
                            database=lakehouse.name,
                            schema=schema,
                        )
                elif statement.action in _OF_ROWS:
                    name = ".".join(
                        quoted(as_address(part)) for part in statement.target
                    )
                    yield table_target(names, name).place, has_finished


@dataclass(frozen=True)
class Unwritten:
    message: str
    is_fault: bool  # else the notebook may just have had nothing to write


def unwritten_tables(
    step: Step,
    tables: Collection[Location],
    seen: SeenWrites,
    committed: Collection[Location],
    existing: Collection[Location],
) -> dict[Location, Unwritten]:
    """Finds the tables that a notebook did not write, each with what to say about it.

    `committed` are the tables whose logs show a write, and `existing` those that are
    there now.
    """
    # A write through a view is seen under the view's name, which is no table's.
    is_complete = seen.is_complete and all(
        table in existing
        for table, has_finished in seen.finished.items()
        if has_finished
    )
    unwritten = {}
    for table in tables:
        kinds = {effect.kind for effect in step.reading.changes_of(table)}
        only_declares = kinds <= {"declare", "redeclare"} and table in existing
        has_no_rows_to_write = only_declares or step.reading.makes_view(table)
        is_surely_unwritten = is_complete or table not in existing
        if seen.finished.get(table) is False:
            message = (
                f"{step.name} caught the error of a write to {table}, and did not"
                " redo it."
            )
            unwritten[table] = Unwritten(message, is_fault=True)
        elif (
            table in seen.finished or table in committed or has_no_rows_to_write
        ):
            continue
        elif table in step.reading.always_fills and is_surely_unwritten:
            message = (
                f"{step.name} ended without writing {table}, which its code always"
                " writes."
            )
            unwritten[table] = Unwritten(message, is_fault=True)
        else:
            state = (
                "missing"
                if step.is_pipeline and table not in existing
                else "unchanged"
            )
            unwritten[table] = Unwritten(
                f"{step.name} left {table} {state}.",
                is_fault=False,
            )
    return unwritten
