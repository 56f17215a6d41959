"""A notebook file: Jupyter's `.ipynb`, or Fabric's git format in a `.py`."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any, Literal

from fabric_assets.errors import SettingsError

Value = str | int | float | bool
Parameters = Mapping[str, Value | date]
Format = Literal["ipynb", "fabricGitSource"]

_FIRST_LINE = "# Fabric notebook source"
_MARKER = re.compile(r"^# (CELL|PARAMETERS CELL|MARKDOWN|METADATA) \*{20} *$", re.MULTILINE)


@dataclass(frozen=True)
class Cell:
    code: str
    is_parameters: bool = False


@dataclass(frozen=True)
class Notebook:
    name: str
    format: Format
    source: str
    package: Path | None = None  # a subpackage that the notebook imports, to ship with it
    repeatable: bool = False  # running it twice at once harms nothing

    @classmethod
    def load(cls, path: Path) -> "Notebook":
        try:
            source = path.read_text("utf-8-sig")
            if path.suffix.lower() == ".ipynb":
                return cls(path.stem, "ipynb", _without_outputs(json.loads(source)))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SettingsError(f"Cannot read the notebook {path}: {error}") from error
        notebook = cls(path.stem, "fabricGitSource", source)
        if not source.startswith(_FIRST_LINE) or not notebook.cells:
            raise SettingsError(
                f"{path} is not a notebook. It must be an .ipynb file, or start with "
                f"'{_FIRST_LINE}' and have '# CELL {'*' * 20}' above each cell."
            )
        return notebook

    @property
    def cells(self) -> list[Cell]:
        """The cells that hold code."""
        if self.format == "ipynb":
            return [
                Cell("".join(cell["source"]).strip(), _is_parameters(cell))
                for cell in json.loads(self.source)["cells"]
                if cell["cell_type"] == "code"
            ]
        _, *parts = _MARKER.split(self.source)
        return [
            Cell(re.sub(r"(?m)^# MAGIC ?", "", code).strip(), kind == "PARAMETERS CELL")
            for kind, code in zip(parts[::2], parts[1::2], strict=True)
            if kind.endswith("CELL")
        ]

    def modules(self) -> dict[str, str]:
        """The source of what ships with the notebook, by path, under an empty top package."""
        if self.package is None:
            return {}
        top = self.package.parent
        paths = sorted(self.package.rglob("*.py"))
        sources = {
            path.relative_to(top.parent).as_posix(): path.read_text("utf-8") for path in paths
        }
        return {f"{top.name}/__init__.py": "", **sources}

    def with_cell_after_parameters(self, code: str) -> str:
        """The source with one more cell; unchanged if there is no parameter cell."""
        if self.format == "ipynb":
            document = json.loads(self.source)
            for index, cell in enumerate(document["cells"]):
                if _is_parameters(cell):
                    added = {**cell, "metadata": {}, "source": code.splitlines(keepends=True)}
                    if "id" in added:
                        added["id"] = "fabric-assets"
                    document["cells"].insert(index + 1, added)
                    break
            return json.dumps(document, indent=1)
        cells = [found for found in _MARKER.finditer(self.source) if found[1] != "METADATA"]
        ends = [found.start() for found in cells[1:]] + [len(self.source)]
        for found, end in zip(cells, ends, strict=True):
            if found[1] == "PARAMETERS CELL":
                return f"{self.source[:end]}\n# CELL {'*' * 20}\n\n{code}\n\n{self.source[end:]}"
        return self.source

    def check_parameters(self, parameters: Mapping[str, Value]) -> None:
        """A misspelt name would leave the notebook running on its default."""
        code = next((cell.code for cell in self.cells if cell.is_parameters), "")
        try:
            names = [node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)]
        except SyntaxError as error:
            raise SettingsError(
                f"The parameter cell of {self.name} is not Python: {error}"
            ) from None
        # Fabric's own switches, such as _inlineInstallationEnabled, are in no cell.
        if unknown := [name for name in parameters if name not in names and name[0] != "_"]:
            raise SettingsError(
                f"The notebook {self.name} has no parameter {', '.join(unknown)}. "
                "Assign a default in the cell that is marked as its parameter cell."
            )


def _is_parameters(cell: dict[str, Any]) -> bool:
    return "parameters" in cell.get("metadata", {}).get("tags", ())


def _without_outputs(document: dict[str, Any]) -> str:
    for cell in document["cells"]:
        cell["source"] = "".join(cell["source"]).splitlines(keepends=True)
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    document.setdefault("metadata", {}).setdefault("language_info", {"name": "python"})
    return json.dumps(document, indent=1)


def plain_values(parameters: Parameters) -> dict[str, Value]:
    """Parameters as both backends pass them. Dates and times become ISO text."""
    values: dict[str, Value] = {}
    for name, value in parameters.items():
        if not (name.isidentifier() and name.isascii() and len(name) <= 256):
            raise SettingsError(f"The parameter name {name!r} is not an ASCII identifier.")
        if name.lower() in map(str.lower, values):
            raise SettingsError(f"The parameter {name} differs from another only in case.")
        if isinstance(value, datetime) and value.tzinfo:
            value = value.astimezone(UTC)
        if isinstance(value, date):
            value = value.isoformat()
        if not isinstance(value, Value):
            raise SettingsError(
                f"The parameter {name} is a {type(value).__name__}. Fabric takes text, numbers, "
                "booleans and dates; pass anything else as JSON text."
            )
        values[name] = value
    return values
