"""Adds the cells that run `helper` to a notebook."""

import ast
import base64
import inspect
import json
import re
import zlib
from dataclasses import replace

from fabric_assets.notebook_source import helper, redaction, transcript, write_watch
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook, restarts_python

_INSTALL = re.compile(
    r"(?m)^%(pip|conda) +(un)?install\b[^\n${\\]*$\n?"
)  # names no variable
MAX_CELLS = 256  # Fabric's limit

# The helper has a namespace of its own, because a notebook may rebind any name, even a
# builtin: `from pyspark.sql.functions import *` does.
_START = """\
# Added by fabric-assets: restores parameters, and reports the notebook's progress, result and end.
import builtins as _fabric_assets_builtins

if "_fabric_assets" not in _fabric_assets_builtins.globals():
    _fabric_assets_source = (
{source}
    )
    _fabric_assets_code = {{"__name__": "fabric_assets_helper"}}
    _fabric_assets_builtins.exec(_fabric_assets_source, _fabric_assets_code)
    _fabric_assets = _fabric_assets_code["Helper"](
        _fabric_assets_builtins.globals(),
        {required!r},
        _fabric_assets_code["Transcript"](),
        _fabric_assets_code.get("WriteWatch"),
    )"""


def with_helper(notebook: Notebook, *, on_fabric: bool) -> Notebook:
    """The helper starts after the parameters, and again wherever Python may have
    restarted.

    A local run follows the cells and imports the package by itself, so it needs only
    the result.
    """
    required = [helper.RUN_TOKEN] if notebook.leaves_result else []
    if on_fabric and notebook.must_prove_end:
        required.append(helper.PROOF_URI)
    source = "".join(map(inspect.getsource, (transcript, redaction, helper)))
    if notebook.watches_writes:
        source += inspect.getsource(write_watch)
    lines = "\n".join(f"        {line!r}" for line in source.splitlines(keepends=True))
    first = start = _START.format(source=lines, required=required)
    if on_fabric and notebook.package:
        bundle = base64.b64encode(
            zlib.compress(json.dumps(notebook.modules()).encode())
        ).decode()
        first += f"\n_fabric_assets.unpack({bundle!r})"

    notebook = _with_installs_first(notebook) if on_fabric else notebook
    cells = []
    started = False
    for cell in notebook.with_parameter_names([*required, helper.PROGRESS_URI]).cells:
        cells.append(cell)
        if started and restarts_python(cell):
            cells.append(Cell(start))
        elif cell.kind == "parameters" and not started:
            cells.append(Cell(first))
            started = True
    notebook = replace(notebook, cells=tuple(cells))
    notebook = notebook.with_last_cell(f"{start}\n_fabric_assets.finish()")
    return _with_announcements(notebook) if on_fabric else notebook


def _with_installs_first(notebook: Notebook) -> Notebook:
    """An install restarts Python.

    Before the parameters and the helper, that loses nothing.
    """
    installs: list[Cell] = []
    rest = []
    for cell in notebook.cells:
        found = (
            []
            if cell.kind == "markdown" or cell.magic
            else list(_INSTALL.finditer(cell.code))
        )
        installs += (Cell(line[0].strip()) for line in found)
        rest.append(replace(cell, code=_INSTALL.sub("", cell.code)) if found else cell)
    settings = [cell for cell in rest if cell.magic == "configure"]
    others = (cell for cell in rest if cell.magic != "configure")
    return (
        replace(notebook, cells=(*settings, *installs, *others))
        if installs
        else notebook
    )


def _with_announcements(notebook: Notebook) -> Notebook:
    """Each of the user's cells announces itself: in its first line, or else from a cell
    before.
    """
    room = MAX_CELLS - len(notebook.code_cells)
    cells = []
    started = False
    for cell in notebook.cells:
        if started and cell.kind == "code" and cell.origin and cell.code:
            call = (
                'if "_fabric_assets" in vars():'
                f" _fabric_assets.start_cell({cell.origin!a})"
            )
            if _takes_a_first_line(cell.code):
                cell = replace(cell, code=f"{call}\n{cell.code}")
            elif room > 0 and cell.magic != "configure":
                cells.append(Cell(call))
                room -= 1
        started = started or cell.kind == "parameters"
        cells.append(cell)
    return replace(notebook, cells=tuple(cells))


def _takes_a_first_line(code: str) -> bool:
    try:
        ast.parse(code)
    except (SyntaxError, ValueError):  # such as a magic, which must come first
        return False
    return "__future__" not in code
