"""Executes a notebook's cells in this process, as Fabric's kernel would."""

import ast
import linecache
import re
import sys
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from fabric_assets.engines.local import debugger, failures
from fabric_assets.engines.local.onelake import refusal
from fabric_assets.engines.local.onelake.folders import Folders, refuse_if_owned
from fabric_assets.lakehouse.names import OUTSIDE_ADDRESS
from fabric_assets.notebook_source.environment import installed_by
from fabric_assets.notebook_source.formats import MAGIC_CALL, Cell
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.notebook_source.sql import split_statements, tokens_of
from fabric_assets.notebook_source.transcript import Transcript

_CHANGE_NOTHING = (
    "matplotlib",
    "load_ext",
    "autoreload",
    "config",
    "lsmagic",
    "who",
    "whos",
)
_PACKAGE_TOOLS = ("pip", "pip3", "conda")
_SHOWS_ROWS = (
    "select",
    "with",
    "from",
    "values",
    "table",
    "(",
    "show",
    "desc",
    "describe",
)
# Of pandas, Polars, deltalake and their like, which would take an abfss address to the
# network.
_READS = re.compile(
    r"(read|scan)_\w+|DeltaTable|is_deltatable|ExcelFile|dataset",
)
_WRITES = re.compile(
    r"(write|sink)_\w+|to_(csv|parquet|excel|json|delta|pickle)|ExcelWriter",
)
_folders: list[Folders | None] = [None]  # of the notebook that is running
_LONGEST_PATH = 500  # longer text is data, and need not be searched to its end
_LOCAL_PATH = "_fabric_assets_local_path"


class NotebookExit(Exception):
    """What notebookutils.notebook.exit raises.

    As on Fabric, `except Exception` catches it.
    """


class Kernel:
    """Runs a notebook's cells one after another, in one namespace."""

    def __init__(
        self,
        variables: Mapping[str, Any],
        transcript: Transcript,
        folders: Folders | None = None,
        *,
        stops_at_error: bool = False,
        before_cell: Callable[[], None] = lambda: None,
    ) -> None:
        hooks = {MAGIC_CALL: _line_magic, _LOCAL_PATH: _local_path}
        self._scope = {"__name__": "__main__", **variables, **hooks}
        self._transcript = transcript
        self._folders = folders
        _folders[0] = folders
        self._stops_at_error = stops_at_error
        self._before_cell = before_cell
        # Of the SQL statement that is running, from its cell's first.
        self._line = 0

    def run(
        self,
        notebook: Notebook,
        parameters: Mapping[str, Any],
    ) -> str | None:
        """Runs the notebook, and returns its exit value."""
        caller = refusal.current_cell[0]
        try:
            return self._run(notebook, parameters)
        finally:
            refusal.current_cell[0] = caller

    def _run(
        self,
        notebook: Notebook,
        parameters: Mapping[str, Any],
    ) -> str | None:
        for cell in notebook.code_cells:
            where = (
                cell.origin or f"{notebook.name}, a cell added by fabric-assets"
            )
            refusal.current_cell[0] = where
            self._before_cell()
            if cell.origin and cell.kind == "code" and cell.code:
                self._transcript.start_cell(cell.origin)
            try:
                if notebook.is_t_sql:
                    refusal.unsupported("a T-SQL notebook")
                self._execute(cell, where)
            except NotebookExit as done:
                return str(done)
            except (Exception, SystemExit) as error:
                raise self._failure(error, cell, where) from None
            if cell.kind == "parameters":
                self._scope |= {
                    name: self._unmounted(value)
                    for name, value in parameters.items()
                }
        return None

    def _failure(
        self,
        error: BaseException,
        cell: Cell,
        where: str,
    ) -> Exception:
        place = ""
        if cell.file:
            place = f"{failures.shown_path(cell.file)}:{cell.line + self._line}"
        failure = failures.explained(error, where, place)
        if self._stops_at_error:
            trace = failures.last_own_frame(error)
            if trace:
                debugger.stop_at(trace, str(failure))
        return failure

    def _unmounted(self, value: Any) -> Any:
        if self._folders and isinstance(value, str):
            return self._folders.unmounted(value)
        return value

    def _execute(self, cell: Cell, where: str) -> None:
        self._line = 0
        if cell.magic in ("configure", "html", "markdown"):
            return
        if cell.magic == "sql" and "spark" in self._scope:
            self._execute_sql(cell)
        elif cell.python is None:
            refusal.unsupported(f"%%{cell.magic}")
        else:
            exec(self._compiled(cell, cell.python, where), self._scope)

    def _execute_sql(self, cell: Cell) -> None:
        text = cell.code.removeprefix("%%sql")
        for start, statement in split_statements(text):
            self._line = text.count("\n", 0, start)
            rows = self._scope["spark"].sql(statement)
            if tokens_of(statement)[0].word in _SHOWS_ROWS and rows.columns:
                rows.show()

    def _compiled(self, cell: Cell, code: str, where: str) -> Any:
        """Compiles a cell under its file's name and lines, for tracebacks and debugger."""
        if cell.file:
            linecache.checkcache(cell.file)
            code = "\n" * (cell.line - 1) + code
        else:
            linecache.cache[where] = (
                len(code),
                None,
                code.splitlines(keepends=True),
                where,
            )
        tree = ast.parse(code, cell.file or where)
        # Nothing can be mounted at /lakehouse/default here, so the text that names it
        # is changed.
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant):
                node.value = self._unmounted(node.value)
            elif isinstance(node, ast.Call):
                _localise_paths(node)
        return compile(
            ast.fix_missing_locations(tree),
            cell.file or where,
            "exec",
            dont_inherit=True,
        )


def _localise_paths(call: ast.Call) -> None:
    """If this calls a library's reader or writer, has its arguments pass through `_local_path`."""
    name = _library_function(call.func) or ""
    writes = bool(_WRITES.fullmatch(name))
    if writes or _READS.fullmatch(name):
        call.args[:2] = (_localising(value, writes) for value in call.args[:2])
        for keyword in call.keywords:
            keyword.value = _localising(keyword.value, writes)


def _library_function(called: ast.expr) -> str | None:
    """Returns the name of what is called, unless that is the notebook's own function.

    Its own functions get an address as it was written.
    """
    if isinstance(called, ast.Name) and called.id in (
        "DeltaTable",
        "write_deltalake",
    ):
        return called.id
    return called.attr if isinstance(called, ast.Attribute) else None


def _localising(value: ast.expr, writes: bool) -> ast.expr:
    if isinstance(value, ast.Starred):
        return value
    return ast.Call(
        func=ast.Name(_LOCAL_PATH, ast.Load()),
        args=[value, ast.Constant(writes)],
        keywords=[],
    )


def _local_path(value: Any, writes: bool) -> Any:
    """Turns an address into a path on this machine, and leaves other values alone.

    It is a plain function, so that a UDF that calls it can be sent to Spark's workers.
    """
    folders = _folders[0]
    if not folders or not isinstance(value, str):
        return value
    path = value
    if OUTSIDE_ADDRESS.fullmatch(value):
        path = str(folders.path(value))
    if writes and "/Tables/" in path[:_LONGEST_PATH]:
        refuse_if_owned(Path(path))
    return path


def _line_magic(line: str) -> None:
    words = line[1:].split()
    name = words[0] if words else ""
    with refusal.refusing():
        libraries = installed_by(line.strip())
    if name == "run":
        refusal.refuse(
            f"'{line}' names no .ipynb or .py file or .Notebook folder here, or shares"
            " its cell with other code.",
        )
    elif libraries is not None:
        _require_installed(libraries, sys._getframe(1).f_globals)
    elif name not in (*_CHANGE_NOTHING, *_PACKAGE_TOOLS):
        refusal.unsupported(f"{line[0]}{name}")


def _require_installed(
    libraries: list[str],
    variables: Mapping[str, Any],
) -> None:
    """Refuses a `%pip` line whose packages are missing.

    What could be told ahead was installed before the notebook began.
    """

    def value_of(reference: re.Match[str]) -> str:
        variable = reference[1] or reference[2]
        return str(variables.get(variable))

    for library in libraries:
        filled = re.sub(r"\{(\w+)\}|\$(\w+)", value_of, library)
        name = re.match(r"([A-Za-z][\w.-]*)([=<>~!\[ ]|$)", filled)
        is_file = filled.endswith((".txt", ".whl"))
        if (
            name
            and not is_file
            and not any(metadata.distributions(name=name[1]))
        ):
            refusal.refuse(
                f"This line cannot be followed ahead of the run, so {name[1]} was not"
                " installed. Name it under `local: {libraries: [...]}` in"
                " fabric-assets.yaml.",
            )
