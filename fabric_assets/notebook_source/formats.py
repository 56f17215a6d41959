"""Reads Jupyter's `.ipynb` and Fabric's git format, and writes the former.

Whatever a notebook's default language was, it is Python once read: each cell in another
language starts with its magic, such as `%%sql`. So a PySpark cell can be added to any
notebook.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

CellKind = Literal["code", "parameters", "markdown"]

_MAGIC_BY_LANGUAGE = {
    "sql": "sql",
    "sparksql": "sql",
    "scala": "spark",
    "r": "sparkr",
    "sparkr": "sparkr",
}
_PYTHON_KERNEL = {
    "name": "jupyter",
    "display_name": "Jupyter",
    "language": "Jupyter",
}
MAGIC_CALL = "_fabric_assets_magic"
_LINE_MAGIC = re.compile(r"(?m)^([ \t]*)([%!][A-Za-z].*)")
_FIRST_LINE = re.compile(r"(#|--|//) Fabric notebook source")
_KIND_BY_MARKER: dict[str, CellKind] = {
    "CELL": "code",
    "PARAMETERS CELL": "parameters",
    "MARKDOWN": "markdown",
}


@dataclass(frozen=True)
class Cell:
    code: str
    kind: CellKind = "code"
    # For messages: "Helpers, cell 2".
    origin: str = field(default="", compare=False)
    # If the cell's lines are lines of a file: that file, and where its code starts.
    file: str = field(default="", compare=False)
    line: int = field(default=0, compare=False)

    @property
    def magic(self) -> str | None:
        """`sql` for a cell that starts with `%%sql`."""
        match = re.match(r"%%(\w+)", self.code)
        return match[1] if match and self.kind != "markdown" else None

    @property
    def python(self) -> str | None:
        """Its code with each line such as `%pip ...` as a call.

        None if it is another language.
        """
        if self.magic not in (None, "time", "capture", "python"):
            return None
        code = re.sub(r"^%%.*", "", self.code)
        if not _LINE_MAGIC.search(code):
            return code
        with suppress(SyntaxError, ValueError):
            ast.parse(code)
            return code  # such a line is within a string or brackets
        code = re.sub(r"(?m)^([ \t]*)%time ", r"\1", code)
        return _LINE_MAGIC.sub(
            lambda line: f"{line[1]}{MAGIC_CALL}({line[2]!r})",
            code,
        )


@dataclass(frozen=True)
class Document:
    cells: tuple[Cell, ...]
    metadata: Mapping[str, Any]


def _cell(text: str, kind: CellKind, default_language: str) -> Cell:
    # As IPython does, the first line's indent is taken off every line.
    first_indent = re.search(r"(?m)^[ \t]*(?=\S)", text)
    indent = first_indent[0] if first_indent else ""
    code = re.sub(f"(?m)^{indent}", "", text).strip()
    magic = _MAGIC_BY_LANGUAGE.get(default_language.lower())
    is_plain_code = kind != "markdown" and code and not code.startswith("%")
    if magic and is_plain_code:
        return Cell(f"%%{magic}\n{code}", kind)
    return Cell(code.removeprefix("%%pyspark").strip(), kind)


def from_ipynb(source: str) -> Document:
    """Reads a Jupyter notebook.

    It leaves out outputs, which may hold data, and frozen cells, which Fabric does not
    run.
    """
    document = json.loads(source)
    metadata = document.get("metadata") or {}
    language_info = metadata.get("language_info") or {}
    language = language_info.get("name", "python")
    cells = []
    for cell in document["cells"]:
        cell_metadata = cell.get("metadata") or {}
        tags = cell_metadata.get("tags", ())
        kind: CellKind = "code"
        if "parameters" in tags:
            kind = "parameters"
        if cell["cell_type"] != "code":
            kind = "markdown"
        # papermill leaves its last run's values in a cell, which would override ours.
        if "injected-parameters" in tags:
            continue
        run_control = cell_metadata.get("run_control") or {}
        if run_control.get("frozen"):
            continue
        text = "".join(cell["source"])
        cells.append(_cell(text, kind, language))
    metadata.pop("synapse_widget", None)  # the rows that `display` showed
    metadata.pop("widgets", None)
    return Document(tuple(cells), metadata)


def from_git_source(source: str, language: str) -> Document:
    """Reads a notebook in Fabric's git format. `language` is the file's extension.

    Raises ValueError for a file that is no notebook.
    """
    first_line = _FIRST_LINE.match(source)
    comment = first_line[1] if first_line else "#"
    marker = (
        rf"(?m)^{comment} (CELL|PARAMETERS CELL|MARKDOWN|METADATA) \*{{20}} *$"
    )
    _, *parts = re.split(marker, source)
    names = parts[::2]
    blocks = parts[1::2]
    marker_lines = [
        number
        for number, line in enumerate(source.split("\n"), 1)
        if re.match(marker, line)
    ]
    has_code = "CELL" in names or "PARAMETERS CELL" in names
    if not first_line or not has_code:
        raise ValueError(
            "it is not a notebook. It must be an .ipynb file, or start with "
            f"'# Fabric notebook source' and have '# CELL {'*' * 20}' above each cell.",
        )

    cells: list[Cell] = []
    metadata: dict[str, Any] = {}
    for name, block, marker_line in zip(
        names,
        blocks,
        marker_lines,
        strict=True,
    ):
        if name != "METADATA":
            prefix = comment if name == "MARKDOWN" else f"{comment} MAGIC"
            text = re.sub(rf"(?m)^{prefix}( |$)", "", block)
            cell = _cell(text, _KIND_BY_MARKER[name], language)
            last_line = marker_line + text.rstrip().count("\n")
            start_line = last_line - cell.code.count("\n")
            cells.append(replace(cell, line=start_line))
            continue
        json_lines = re.findall(rf"(?m)^{comment} META (.*)", block)
        block_metadata = json.loads("".join(json_lines) or "{}")
        if not cells:
            metadata = metadata or block_metadata
        elif block_metadata.get(
            "frozen",
        ):  # it follows the cell that it describes
            cells.pop()
    return Document(tuple(cells), metadata)


def kernel_name(metadata: Mapping[str, Any]) -> object:
    """Returns the kernel that a notebook's metadata names, or None."""
    kernel_info = metadata.get("kernel_info") or {}
    return kernel_info.get("name")


def to_ipynb(document: Document) -> str:
    """Returns the notebook as the text of an `.ipynb` file."""
    kernel = kernel_name(document.metadata)
    is_t_sql = kernel == "sqldatawarehouse"
    metadata = dict(document.metadata)
    metadata["language_info"] = {"name": "sql" if is_t_sql else "python"}
    if kernel == "jupyter":
        # Git marks a Python notebook by its kernel_info, and an .ipynb by these two.
        metadata.setdefault("kernelspec", _PYTHON_KERNEL)
        metadata["microsoft"] = {
            "language_group": "jupyter_python",
            **metadata.get("microsoft", {}),
        }
    if "microsoft" in metadata and not is_t_sql:
        metadata["microsoft"] = {**metadata["microsoft"], "language": "python"}
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 4,
        "metadata": metadata,
        "cells": [_ipynb_cell(cell, is_t_sql) for cell in document.cells],
    }
    return json.dumps(notebook, indent=1)


def _ipynb_cell(cell: Cell, is_t_sql: bool) -> dict[str, Any]:
    code = cell.code
    if is_t_sql:
        code = code.removeprefix("%%sql\n")
    source = code.splitlines(keepends=True)
    if cell.kind == "markdown":
        return {"cell_type": "markdown", "metadata": {}, "source": source}
    return {
        "cell_type": "code",
        "metadata": {"tags": ["parameters"]}
        if cell.kind == "parameters"
        else {},
        "source": source,
        "outputs": [],
        "execution_count": None,
    }
