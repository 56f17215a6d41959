"""Finds a notebook on disk, and puts the helpers that it `%run`s in their place."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path

from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.formats import (
    Cell,
    Document,
    from_git_source,
    from_ipynb,
)

_FOLDER_SUFFIX = ".Notebook"
_CONTENT = "notebook-content"
_MAX_DEPTH = 5
_MAX_CELLS = 20_000
Finder = Callable[
    [str, Path], Path | None
]  # a helper's path, from its name and its caller's folder
# %run Helpers {"day": "2026-03-01"}, where the name may be quoted and the parameters
# span lines.
_RUN = re.compile(r"""(?m)^%run[ \t]+(?P<name>[^\n{]+)""")


def is_notebook_path(notebook: str | PathLike[str]) -> bool:
    """Any other text names a notebook in the workspace."""
    if not isinstance(notebook, str):
        return True
    return Path(notebook).suffix.lower() in (".ipynb", ".py", ".notebook") or (
        Path(notebook).stem == _CONTENT
    )


def read_notebook(
    path: Path, find: Finder | None = None, callers: tuple[Path, ...] = ()
) -> tuple[str, Document]:
    """The notebook's name and content. `callers` are the notebooks that `%run` it."""
    path = path.absolute()
    if path.stem == _CONTENT:
        path = path.parent if path.parent.suffix == _FOLDER_SUFFIX else path
    if path.resolve() in callers:
        raise SettingsError(f"The notebook {path} runs itself through %run.")
    if len(callers) > _MAX_DEPTH:
        raise SettingsError(
            f"{path} lies deeper than Fabric's {_MAX_DEPTH} levels of %run."
        )
    try:
        name = _name(path)
        file = _content_file(path)
        source = file.read_text("utf-8-sig")
        language = file.suffix.lower().lstrip(".")
        document = (
            from_ipynb(source)
            if language == "ipynb"
            else from_git_source(source, language)
        )
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise SettingsError(f"Cannot read the notebook {path}: {error}") from error
    cells: list[Cell] = []
    for number, cell in enumerate(document.cells, 1):
        cell = replace(
            cell, origin=f"{name}, cell {number}", file=str(file) if cell.line else ""
        )
        if len(cells) > _MAX_CELLS:
            raise SettingsError(
                f"With its helpers, {name} has over {_MAX_CELLS:,} cells."
            )
        cells += _with_helpers(
            cell, path.parent, find or _find_helper, (*callers, path.resolve())
        )
    return name, replace(document, cells=tuple(cells))


def _name(path: Path) -> str:
    platform = path / ".platform"
    if platform.is_file():
        return str(
            json.loads(platform.read_text("utf-8-sig"))["metadata"]["displayName"]
        )
    return path.stem


def _content_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for extension in ("py", "ipynb", "sql", "scala", "r"):
        if (file := path / f"{_CONTENT}.{extension}").is_file():
            return file
    raise FileNotFoundError(f"the folder has no {_CONTENT} file")


def _find_helper(name: str, folder: Path) -> Path | None:
    for file_name in (f"{name}{_FOLDER_SUFFIX}", f"{name}.ipynb", f"{name}.py"):
        if (folder / file_name).exists():
            return folder / file_name
    if is_notebook_path(name) and (folder / name).exists():
        return folder / name
    # A git folder keeps its name when its notebook is renamed.
    git_folders = sorted(folder.glob(f"*{_FOLDER_SUFFIX}"))
    return next((path for path in git_folders if _name(path) == name), None)


def _with_helpers(
    cell: Cell, folder: Path, find: Finder, callers: tuple[Path, ...]
) -> Iterator[Cell]:
    """A `%run` of a helper that is not on disk stays, for Fabric to find in the
    workspace.
    """
    run = _RUN.search(cell.code) if cell.kind == "code" and not cell.magic else None
    if run is None:
        yield cell
        return
    before = cell.code[: run.start()].strip()
    after = cell.code[run.end() :]
    if re.sub(r"(?m)^\s*#.*", "", before).strip():
        yield cell  # Fabric takes %run only in a cell without other code
        return
    parameters: dict[str, object] = {}
    end = 0
    if after.startswith("{"):
        try:
            parameters, end = json.JSONDecoder().raw_decode(after)
        except ValueError as error:
            raise SettingsError(
                f"{cell.origin}: %run's parameters are not JSON: {error}"
            ) from None
    if helper := find(run["name"].strip().strip("\"'"), folder):
        yield from _helper_cells(
            read_notebook(helper, find, callers)[1], parameters, cell.origin
        )
    else:
        yield replace(cell, code=run[0] + after[:end])
    if rest := after[end:].strip():
        line = cell.line + cell.code.count("\n") - rest.count("\n")
        yield from _with_helpers(
            replace(cell, code=rest, line=line), folder, find, callers
        )


def _helper_cells(
    helper: Document, parameters: dict[str, object], origin: str
) -> list[Cell]:
    """The helper's code, with `parameters` assigned after its parameter cell, or else
    first.
    """
    if bad := [name for name in parameters if not name.isidentifier()]:
        raise SettingsError(
            f"{origin}: %run's parameter {bad[0]!r} is not a Python name."
        )
    cells = [
        cell
        for cell in helper.cells
        if cell.kind != "markdown" and cell.magic != "configure"
    ]
    if parameters:
        place = next(
            (i + 1 for i, cell in enumerate(cells) if cell.kind == "parameters"), 0
        )
        assignments = "\n".join(
            f"{name} = {value!r}" for name, value in parameters.items()
        )
        cells.insert(place, Cell(assignments, origin=origin))
    return [replace(cell, kind="code") for cell in cells]
