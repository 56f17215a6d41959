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
# Gives a helper's path, from its name and its caller's folder.
Finder = Callable[[str, Path], Path | None]
# %run Helpers {"day": "2026-03-01"}, where the name may be quoted and the parameters
# span lines.
_RUN = re.compile(r"""(?m)^%run[ \t]+(?P<name>[^\n{]+)""")


def is_notebook_path(notebook: str | PathLike[str]) -> bool:
    """Whether this is a path on disk. Any other text names a notebook in the workspace."""
    if not isinstance(notebook, str):
        return True
    path = Path(notebook)
    has_notebook_suffix = path.suffix.lower() in (".ipynb", ".py", ".notebook")
    return has_notebook_suffix or path.stem == _CONTENT


def read_notebook(
    path: Path,
    find: Finder | None = None,
    callers: tuple[Path, ...] = (),
) -> tuple[str, Document]:
    """The notebook's name and content. `callers` are the notebooks that `%run` it."""
    path = path.absolute()
    if path.stem == _CONTENT and path.parent.suffix == _FOLDER_SUFFIX:
        path = path.parent
    if path.resolve() in callers:
        raise SettingsError(f"The notebook {path} runs itself through %run.")
    if len(callers) > _MAX_DEPTH:
        raise SettingsError(
            f"{path} lies deeper than Fabric's {_MAX_DEPTH} levels of %run.",
        )
    try:
        name = _name(path)
        file = _content_file(path)
        source = file.read_text("utf-8-sig")
        language = file.suffix.lower().lstrip(".")
        if language == "ipynb":
            document = from_ipynb(source)
        else:
            document = from_git_source(source, language)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise SettingsError(
            f"Cannot read the notebook {path}: {error}",
        ) from error
    cells: list[Cell] = []
    for number, cell in enumerate(document.cells, 1):
        cell = replace(
            cell,
            origin=f"{name}, cell {number}",
            file=str(file) if cell.line else "",
        )
        if len(cells) > _MAX_CELLS:
            raise SettingsError(
                f"With its helpers, {name} has over {_MAX_CELLS:,} cells.",
            )
        cells += _with_helpers(
            cell,
            folder=path.parent,
            find=find or _find_helper,
            callers=(*callers, path.resolve()),
        )
    return name, replace(document, cells=tuple(cells))


def _name(path: Path) -> str:
    platform_file = path / ".platform"
    if not platform_file.is_file():
        return path.stem
    platform = json.loads(platform_file.read_text("utf-8-sig"))
    return str(platform["metadata"]["displayName"])


def _content_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for extension in ("py", "ipynb", "sql", "scala", "r"):
        file = path / f"{_CONTENT}.{extension}"
        if file.is_file():
            return file
    raise FileNotFoundError(f"the folder has no {_CONTENT} file")


def _find_helper(name: str, folder: Path) -> Path | None:
    for file_name in (f"{name}{_FOLDER_SUFFIX}", f"{name}.ipynb", f"{name}.py"):
        if (folder / file_name).exists():
            return folder / file_name
    if is_notebook_path(name) and (folder / name).exists():
        return folder / name
    # A git folder keeps its name when its notebook is renamed.
    for path in sorted(folder.glob(f"*{_FOLDER_SUFFIX}")):
        if _name(path) == name:
            return path
    return None


def _with_helpers(
    cell: Cell,
    folder: Path,
    find: Finder,
    callers: tuple[Path, ...],
) -> Iterator[Cell]:
    """Yields a cell, with each `%run` replaced by the helper's cells.

    A `%run` of a helper that is not on disk stays, for Fabric to find in the workspace.
    """
    is_python = cell.kind == "code" and not cell.magic
    run = _RUN.search(cell.code) if is_python else None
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
                f"{cell.origin}: %run's parameters are not JSON: {error}",
            ) from None

    name = run["name"].strip().strip("\"'")
    helper_path = find(name, folder)
    if helper_path:
        _, helper = read_notebook(helper_path, find, callers)
        yield from _helper_cells(helper, parameters, cell.origin)
    else:
        yield replace(cell, code=run[0] + after[:end])

    rest = after[end:].strip()
    if rest:
        lines_before = cell.code.count("\n") - rest.count("\n")
        rest_cell = replace(cell, code=rest, line=cell.line + lines_before)
        yield from _with_helpers(rest_cell, folder, find, callers)


def _helper_cells(
    helper: Document,
    parameters: dict[str, object],
    origin: str,
) -> list[Cell]:
    """Returns the helper's code, with `parameters` assigned.

    They are assigned after its parameter cell, or else first.
    """
    for name in parameters:
        if not name.isidentifier():
            raise SettingsError(
                f"{origin}: %run's parameter {name!r} is not a Python name.",
            )
    cells = [
        cell
        for cell in helper.cells
        if cell.kind != "markdown" and cell.magic != "configure"
    ]
    if parameters:
        kinds = [cell.kind for cell in cells]
        position = 0
        if "parameters" in kinds:
            position = kinds.index("parameters") + 1
        assignments = [
            f"{name} = {value!r}" for name, value in parameters.items()
        ]
        cells.insert(position, Cell("\n".join(assignments), origin=origin))
    return [replace(cell, kind="code") for cell in cells]
