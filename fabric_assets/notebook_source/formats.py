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
_PYTHON_KERNEL = {"name": "jupyter", "display_name": "Jupyter", "language": "Jupyter"}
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
    origin: str = field(default="", compare=False)  # for messages: "Helpers, cell 2"
    file: str = field(
        default="", compare=False
    )  # if the cell's lines are lines of a file
    line: int = field(default=0, compare=False)  # of its code's first line there

    @property
    def magic(self) -> str | None:
        """`sql` for a cell that starts with `%%sql`."""
        found = re.match(r"%%(\w+)", self.code)
        return found[1] if found and self.kind != "markdown" else None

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
        return _LINE_MAGIC.sub(lambda line: f"{line[1]}{MAGIC_CALL}({line[2]!r})", code)


@dataclass(frozen=True)
class Document:
    cells: tuple[Cell, ...]
    metadata: Mapping[str, Any]


def _cell(text: str, kind: CellKind, default_language: str) -> Cell:
    # As IPython does, the first line's indent is taken off every line.
    indent = re.findall(r"(?m)^[ \t]*(?=\S)", text)[:1]
    code = re.sub(f"(?m)^{''.join(indent)}", "", text).strip()
    magic = _MAGIC_BY_LANGUAGE.get(default_language.lower())
    if kind != "markdown" and magic and code and not code.startswith("%"):
        return Cell(f"%%{magic}\n{code}", kind)
    return Cell(code.removeprefix("%%pyspark").strip(), kind)


def from_ipynb(source: str) -> Document:
    """Leaves out outputs, which may hold data, and frozen cells, which Fabric does not
    run.
    """
    document = json.loads(source)
    metadata = document.get("metadata") or {}
    language = (metadata.get("language_info") or {}).get("name", "python")
    cells = []
    for cell in document["cells"]:
        about = cell.get("metadata") or {}
        kind: CellKind = (
            "parameters" if "parameters" in about.get("tags", ()) else "code"
        )
        if cell["cell_type"] != "code":
            kind = "markdown"
        # papermill leaves the values of its last run in a cell, which would override
        # ours.
        is_leftover = "injected-parameters" in about.get("tags", ())
        if not (is_leftover or (about.get("run_control") or {}).get("frozen")):
            cells.append(_cell("".join(cell["source"]), kind, language))
    metadata.pop("synapse_widget", None)  # the rows that `display` showed
    metadata.pop("widgets", None)
    return Document(tuple(cells), metadata)


def from_git_source(source: str, language: str) -> Document:
    """`language` is the file's extension.

    Raises ValueError for a file that is no notebook.
    """
    first_line = _FIRST_LINE.match(source)
    comment = first_line[1] if first_line else "#"
    marker = rf"(?m)^{comment} (CELL|PARAMETERS CELL|MARKDOWN|METADATA) \*{{20}} *$"
    _, *parts = re.split(marker, source)
    marker_lines = [
        n for n, line in enumerate(source.split("\n"), 1) if re.match(marker, line)
    ]
    if not first_line or not {"CELL", "PARAMETERS CELL"} & set(parts[::2]):
        raise ValueError(
            "it is not a notebook. It must be an .ipynb file, or start with "
            f"'# Fabric notebook source' and have '# CELL {'*' * 20}' above each cell."
        )
    cells: list[Cell] = []
    metadata: dict[str, Any] = {}
    for name, block, marker_line in zip(
        parts[::2], parts[1::2], marker_lines, strict=True
    ):
        if name != "METADATA":
            prefix = comment if name == "MARKDOWN" else f"{comment} MAGIC"
            text = re.sub(rf"(?m)^{prefix}( |$)", "", block)
            cell = _cell(text, _KIND_BY_MARKER[name], language)
            last_line = marker_line + text.rstrip().count("\n")
            cells.append(replace(cell, line=last_line - cell.code.count("\n")))
            continue
        about = json.loads(
            "".join(re.findall(rf"(?m)^{comment} META (.*)", block)) or "{}"
        )
        if not cells:
            metadata = metadata or about
        elif about.get("frozen"):  # metadata follows the cell that it describes
            cells.pop()
    return Document(tuple(cells), metadata)


def to_ipynb(document: Document) -> str:
    is_t_sql = (document.metadata.get("kernel_info") or {}).get(
        "name"
    ) == "sqldatawarehouse"
    metadata = {
        **document.metadata,
        "language_info": {"name": "sql" if is_t_sql else "python"},
    }
    if (metadata.get("kernel_info") or {}).get("name") == "jupyter":
        # Git marks a Python notebook by its kernel_info, and an .ipynb by these two.
        metadata.setdefault("kernelspec", _PYTHON_KERNEL)
        metadata["microsoft"] = {
            "language_group": "jupyter_python",
            **metadata.get("microsoft", {}),
        }
    if "microsoft" in metadata and not is_t_sql:
        metadata["microsoft"] = {**metadata["microsoft"], "language": "python"}
    cells = []
    for cell in document.cells:
        written: dict[str, Any] = {
            "cell_type": "markdown" if cell.kind == "markdown" else "code",
            "metadata": {"tags": ["parameters"]} if cell.kind == "parameters" else {},
            "source": (
                cell.code.removeprefix("%%sql\n" * is_t_sql).splitlines(keepends=True)
            ),
        }
        if cell.kind != "markdown":
            written |= {"outputs": [], "execution_count": None}
        cells.append(written)
    whole = {"nbformat": 4, "nbformat_minor": 4, "metadata": metadata, "cells": cells}
    return json.dumps(whole, indent=1)
