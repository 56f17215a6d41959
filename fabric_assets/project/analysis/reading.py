"""Follows one notebook's cells, and those of the notebooks that it runs, to find its effects."""

import ast
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import MOUNT, Location, NameResolver
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.project.analysis import file_calls, spark_calls
from fabric_assets.project.analysis.effects import (
    FILLING,
    Effect,
    EffectKind,
    Recorder,
)
from fabric_assets.project.analysis.interpreter import (
    WORKSPACE_SETTINGS,
    CodeInterpreter,
    TooLong,
)
from fabric_assets.project.analysis.libraries import KNOWN_MODULES
from fabric_assets.project.analysis.sql_effects import record_sql
from fabric_assets.project.analysis.values import (
    HOLE,
    OWN_WORKSPACE,
    Call,
    Scope,
    Unknown,
    is_known,
    listing,
    sources_of,
    text_of,
    unset,
)

_MAX_NESTING = 5
_LIBRARY_CALLS = (
    file_calls.duckdb_call,
    spark_calls.delta_call,
    spark_calls.session_call,
    spark_calls.reader_or_writer_call,
    file_calls.standard_library_call,
    file_calls.data_frame_call,
)
# These facts are true of one value, and not of what a call on it gives.
_NOT_INHERITED = ("members", "text", "listed", "whole_table", "is_temporary")
_LAKEHOUSE_SETTINGS = ("trident.lakehouse.id", "trident.lakehouse.name")


class _Exit(Exception):
    """The notebook is sure to have called `notebook.exit`."""


@dataclass(frozen=True)
class CodeReading:
    """What one notebook's code tells, with one set of parameters."""

    effects: tuple[Effect, ...] = ()
    # The tables that it fills whatever a run finds.
    always_fills: tuple[Location, ...] = ()
    problems: tuple[str, ...] = ()  # code that could not be followed
    syntax_errors: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()  # the notebooks that it takes in by %run
    children: tuple[str, ...] = ()  # those that it runs through notebookutils

    @classmethod
    def of_all(cls, readings: Sequence["CodeReading"]) -> "CodeReading":
        """Joins readings into what they do together, one after the other."""
        joined: dict[str, Any] = {}
        for part in fields(cls):
            values = []
            for reading in readings:
                values += getattr(reading, part.name)
            joined[part.name] = tuple(dict.fromkeys(values))
        return cls(**joined)

    @property
    def parts(self) -> tuple[str, ...]:
        """The notebooks that run as a part of this one."""
        return *self.helpers, *self.children

    def places(self, *kinds: EffectKind) -> list[Location]:
        """The tables and files on which it has one of these effects, in the code's order."""
        locations = (
            effect.place for effect in self.effects if effect.kind in kinds
        )
        return list(dict.fromkeys(filter(None, locations)))

    def tables(self, *kinds: EffectKind) -> list[Location]:
        return [
            location for location in self.places(*kinds) if location.is_table
        ]

    def changes_of(self, location: Location) -> list[Effect]:
        """Its effects on one table or file, in order, without reads and maintenance."""
        return self._changes.get(location, [])

    @cached_property
    def _changes(self) -> dict[Location | None, list[Effect]]:
        changes: dict[Location | None, list[Effect]] = {}
        for effect in self.effects:
            if effect.kind not in ("read", "maintain"):
                changes.setdefault(effect.place, []).append(effect)
        return changes

    @cached_property
    def writes(self) -> list[Location]:
        """The tables that it creates or changes, without those that it drops before it ends."""
        changed = self.tables(
            *FILLING,
            "update",
            "delete",
            "declare",
            "redeclare",
            "empty",
            "restore",
        )
        return [
            table
            for table in changed
            if self.changes_of(table)[-1].kind != "drop"
        ]

    def makes_view(self, location: Location) -> bool:
        return any(effect.is_view for effect in self.changes_of(location))


def read(
    folder: Folder,
    notebook: Notebook,
    parameters: Mapping[str, Any],
    lakehouse: str | None = None,
) -> CodeReading:
    """Follows a notebook's code with these parameters, and returns what it would do.

    `lakehouse` is taken for the notebook's default, if it has none.
    """
    names = folder.names(notebook)
    names = replace(
        names,
        default=names.default or lakehouse,
        takes_any_name=True,
    )
    reader = _Reader(folder, names)
    try:
        reader.follow(notebook, parameters)
    except (TooLong, OverflowError, RecursionError, MemoryError):
        reader.recorder.cannot_follow("is too long to follow")
    # Of equal effects the last is kept, since what happens to a table last matters.
    newest_first = dict.fromkeys(reversed(reader.recorder.effects))
    return CodeReading(
        effects=tuple(reversed(newest_first)),
        always_fills=tuple(reader.recorder.always_filled()),
        problems=tuple(dict.fromkeys(reader.recorder.problems)),
        syntax_errors=tuple(dict.fromkeys(reader.syntax_errors)),
        helpers=tuple(sorted(reader.helpers)),
        children=tuple(sorted(reader.children)),
    )


class _Reader:
    """Feeds a notebook's cells to the interpreter, and handles its calls of libraries."""

    def __init__(self, folder: Folder, names: NameResolver) -> None:
        self._folder = folder
        self._python = CodeInterpreter(self._outside_call)
        self._running: list[str] = []
        self._mounts = {"default": MOUNT}
        self._lacks_values = False
        self.recorder = Recorder(names, self._python)
        self.syntax_errors: list[str] = []
        self.helpers: set[str] = set()
        self.children: set[str] = set()

    def follow(self, notebook: Notebook, parameters: Mapping[str, Any]) -> None:
        homes = {
            cell.origin.rpartition(", cell ")[0] for cell in notebook.code_cells
        }
        self.helpers |= homes - {notebook.name, ""}
        self._running.append(notebook.name)
        scope = Scope(dict(parameters))
        try:
            for cell in notebook.code_cells:
                self.recorder.cell = cell.origin
                self._follow_cell(cell, scope, parameters)
        except _Exit:
            pass
        self._running.pop()

    def _follow_cell(
        self,
        cell: Cell,
        scope: Scope,
        parameters: Mapping[str, Any],
    ) -> None:
        """Follows one cell, of SQL or Python. One that cannot be read is noted as a problem."""
        if cell.magic == "sql":
            record_sql(self.recorder, cell.code.removeprefix("%%sql"))
        elif cell.magic in ("spark", "sparkr"):
            self.recorder.cannot_follow("is Scala or R, which is not read")
        elif cell.code.startswith("%run"):
            self.recorder.cannot_follow(
                "has a %run of a notebook that is not in the folder",
            )
        try:
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse(cell.python or "").body
        except (SyntaxError, ValueError) as error:
            cause = (
                f"{error.msg}, line {error.lineno}"
                if isinstance(error, SyntaxError)
                else error
            )
            self.syntax_errors.append(f"{cell.origin} is not Python: {cause}.")
            return
        for statement in statements:
            self._python.block([statement], scope)
            if cell.kind == "parameters":
                self._set_parameters(statement, scope, parameters)
            if (
                isinstance(statement, ast.ImportFrom)
                and statement.names[0].name == "*"
            ):
                self._note_module((statement.module or "").partition(".")[0])

    def _set_parameters(
        self,
        statement: ast.stmt,
        scope: Scope,
        given: Mapping[str, Any],
    ) -> None:
        """Sets each parameter that a statement assigns to the value that the notebook is given.

        A blank or empty default waits for a value, so it counts as unset or unknown.
        """
        for node in ast.walk(statement):
            if not (
                isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ):
                continue
            value = given.get(node.id, scope.variables.get(node.id))
            is_blank = isinstance(value, str) and value.strip() in (
                "",
                "[]",
                "{}",
            )
            if value is None or is_blank:
                value = unset(node.id)
                self._lacks_values = True
            elif isinstance(value, list | tuple | dict) and not value:
                value = Unknown()
            scope.variables[node.id] = value

    def _note_module(self, module: str | None) -> None:
        if module is not None and module not in KNOWN_MODULES:
            self.recorder.cannot_follow(
                f"uses the module {module}, whose code is not read",
            )

    def _outside_call(self, call: Call) -> Any:
        """Records what a call of a library does, and returns what is known of its result."""
        self._note_module(call.facts.get("module"))
        if (value := self._fabric_call(call)) is not None:
            return value
        for library_call in _LIBRARY_CALLS:
            if (value := library_call(self.recorder, call)) is not None:
                return value
        # A figure for a log does not make it a copy of the table.
        if call.name == "count":
            return Unknown()
        facts = {
            name: fact
            for name, fact in call.facts.items()
            if name not in _NOT_INHERITED
        }
        facts["empty"] = spark_calls.gives_no_rows(call)
        sources = call.called.sources | sources_of(call.args, call.options)
        return Unknown(call.called.path, sources, facts)

    def _fabric_call(self, call: Call) -> Any:
        """Follows a call of `notebookutils`, or one that asks where the notebook is.

        Returns None for any other call, and for those that give no value.
        """
        first = call.argument(0, "path", "name", "dag", "DAG")
        members = call.facts.get("members", {})
        match call.owner, call.name:
            case "fs", _:
                return self._file_system_call(call)
            case "notebook", "exit":
                self._exit()
            case "notebook", "run":
                self._follow_child(first, call.argument(2, "arguments"))
            case "notebook", "runMultiple":
                self._follow_children(first)
            case "lakehouse", "get" | "getWithProperties":
                return self._lakehouse(first)
            case "variableLibrary", "getLibrary":
                variables = self._folder.variables(text_of(first)) or {}
                return Unknown(facts={"members": variables})
            case "variableLibrary", "get":
                # It is written as $(/**/library/variable).
                *_, library, variable = [
                    "",
                    *text_of(first).rstrip(")").split("/"),
                ]
                return (self._folder.variables(library) or {}).get(
                    variable,
                    Unknown(),
                )
            case _, "get" | "getVariable" if (
                isinstance(first, str) and first in members
            ):
                return members[first]
            case _, "get" if first in WORKSPACE_SETTINGS:
                return OWN_WORKSPACE
            case (
                _,
                "get_workspace_id"
                | "get_notebook_workspace_id"
                | "getWorkspaceName",
            ):
                return OWN_WORKSPACE
            case _, "resolve_workspace_id" | "resolve_workspace_name":
                is_own = call.argument(0, "workspace") in (None, OWN_WORKSPACE)
                return OWN_WORKSPACE if is_own else None
            case _, "get_lakehouse_id":
                return self.recorder.names.default or Unknown()
            case "conf", "get" if first in _LAKEHOUSE_SETTINGS:
                return self.recorder.names.default or Unknown()
        return None

    def _file_system_call(self, call: Call) -> Any:
        """Records a call of `notebookutils.fs`."""
        recorder = self.recorder
        first = call.argument(
            0,
            "dir",
            "file",
            "src",
            "source",
            "mountPoint",
            "path",
        )
        second = call.argument(1, "dest", "mountPoint")
        match call.name:
            case "rm":
                recorder.note("drop", recorder.path(first))
            case "put":
                recorder.note("overwrite", recorder.path(first))
            case "append":
                recorder.note("append", recorder.path(first))
            case "head":
                return Unknown(
                    "rows",
                    recorder.note("read", recorder.path(first)),
                )
            case "cp" | "fastcp":
                sources = recorder.note("read", recorder.path(first))
                recorder.note("overwrite", recorder.path(second), sources)
            case "mv":
                recorder.note("overwrite", recorder.path(second))
                recorder.note("drop", recorder.path(first))
            case "ls":
                return listing(f"{text_of(first).rstrip('/')}/{HOLE}")
            case "mount":
                self._mounts[text_of(second).strip("/")] = text_of(
                    first,
                ).rstrip("/")
            case "getMountPath":
                return self._mounts.get(text_of(first).strip("/"), Unknown())
        return Unknown()

    def _exit(self) -> None:
        """Follows `notebook.exit`, which ends the reading if it is sure to be called.

        An exit for want of a parameter's value says nothing of a run that has the value.
        """
        if self._python.branches:
            self.recorder.may_have_exited = True
        elif not self._lacks_values:
            raise _Exit

    def _lakehouse(self, name: Any) -> Unknown:
        """What `notebookutils.lakehouse.get` gives.

        The lakehouse's name serves as its id, since an address takes either.
        """
        names = self.recorder.names
        facts = names.lakehouses.get(text_of(name or names.default).lower())
        if facts is None:
            return Unknown()
        address = f"abfss://{OWN_WORKSPACE}@onelake.dfs.fabric.microsoft.com/{facts.name}"
        members = {
            "id": facts.name,
            "displayName": facts.name,
            "properties": {"abfsPath": address},
            "workspaceId": OWN_WORKSPACE,
        }
        return Unknown(facts={"members": members})

    def _follow_children(self, dag: Any) -> None:
        """Follows each notebook of a `runMultiple`, which takes a DAG or a list of names."""
        entries = dag.get("activities") if isinstance(dag, dict) else dag
        if not isinstance(entries, list):
            entries = [Unknown()]
        for entry in entries:
            activity = entry if isinstance(entry, dict) else {"path": entry}
            name = activity.get("path", activity.get("name"))
            self._follow_child(name, activity.get("args"))

    def _follow_child(self, name: Any, arguments: Any) -> None:
        """Follows a notebook that this one runs, if the folder has it and it is not running."""
        item = self._folder.find("Notebook", text_of(name))
        is_too_deep = len(self._running) > _MAX_NESTING
        if item is None or item.name in self._running or is_too_deep:
            what = (
                f"the notebook '{name}'"
                if is_known(name)
                else "a notebook chosen in a run"
            )
            self.recorder.cannot_follow(f"runs {what}, which cannot be read")
            return
        self.children.add(item.name)
        cell = self.recorder.cell
        try:
            child = self._folder.notebook(item)
        except SettingsError as error:
            self.syntax_errors.append(f"{cell}: {error}")
            return
        self.follow(child, arguments if isinstance(arguments, dict) else {})
        self.recorder.cell = cell
