"""Adds the cells that run `helper` to a notebook."""

import ast
import base64
import inspect
import json
import re
import zlib
from dataclasses import replace

from fabric_assets.notebook_source import (
    helper,
    redaction,
    transcript,
    write_watch,
)
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook, restarts_python

# An install that names no variable.
_INSTALL = re.compile(r"(?m)^%(pip|conda) +(un)?install\b[^\n${\\]*$\n?")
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
    """Returns the notebook with the cells that start and finish the helper.

    The helper starts after the parameters, and again wherever Python may have restarted.
    A local run follows the cells and imports the package by itself, so it needs only
    the result.
    """
    required = []
    if notebook.leaves_result:
        required.append(helper.RUN_TOKEN)
    if on_fabric and notebook.must_prove_end:
        required.append(helper.PROOF_URI)
    start = _START.format(source=_helper_source(notebook), required=required)
    first_start = start
    if on_fabric and notebook.package:
        first_start += f"\n_fabric_assets.unpack({_bundle(notebook)!r})"

    if on_fabric:
        notebook = _with_installs_first(notebook)
    notebook = notebook.with_parameter_names([*required, helper.PROGRESS_URI])
    cells = []
    started = False
    for cell in notebook.cells:
        cells.append(cell)
        if started and restarts_python(cell):
            cells.append(Cell(start))
        elif cell.kind == "parameters" and not started:
            cells.append(Cell(first_start))
            started = True
    notebook = replace(notebook, cells=tuple(cells))
    notebook = notebook.with_last_cell(f"{start}\n_fabric_assets.finish()")
    return _with_announcements(notebook) if on_fabric else notebook


def _helper_source(notebook: Notebook) -> str:
    """Returns the helper's code as string literals, one to a line."""
    modules = [transcript, redaction, helper]
    if notebook.watches_writes:
        modules.append(write_watch)
    source = "".join(map(inspect.getsource, modules))
    lines = source.splitlines(keepends=True)
    return "\n".join(f"        {line!r}" for line in lines)


def _bundle(notebook: Notebook) -> str:
    """Packs the modules that ship with the notebook, for `Helper.unpack`."""
    modules = json.dumps(notebook.modules())
    compressed = zlib.compress(modules.encode())
    return base64.b64encode(compressed).decode()


def _with_installs_first(notebook: Notebook) -> Notebook:
    """Moves each install to the top, below `%%configure`.

    An install restarts Python. Before the parameters and the helper, that loses nothing.
    """
    settings = []
    installs = []
    others = []
    for cell in notebook.cells:
        if cell.kind != "markdown" and not cell.magic:
            for install in _INSTALL.finditer(cell.code):
                installs.append(Cell(install[0].strip()))
            cell = replace(cell, code=_INSTALL.sub("", cell.code))
        if cell.magic == "configure":
            settings.append(cell)
        else:
            others.append(cell)
    if not installs:
        return notebook
    return replace(notebook, cells=(*settings, *installs, *others))


def _with_announcements(notebook: Notebook) -> Notebook:
    """Each of the user's cells announces itself: in its first line, or else from a cell before."""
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
