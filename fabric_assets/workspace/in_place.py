"""Whether the workspace's own notebook can run as it is, and what a copy of it would lack."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from fabric_assets.engines.fabric.deployment import fetch, protect, shipped
from fabric_assets.engines.fabric.transport import Rejected
from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.errors import AccessError
from fabric_assets.notebook_source.files import read_notebook
from fabric_assets.notebook_source.folder import Folder, Item
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.injection import MAX_CELLS
from fabric_assets.notebook_source.notebook import Notebook, Value
from fabric_assets.project.settings import Project

_OWN_NAME = "currentNotebookName"
# As in notebookutils.runtime.context["currentNotebookName"], or with .get().
_ASKS_OWN_NAME = re.compile(
    rf"""(?<![\w.)\]])[\w.]+(?:\[|\.get\()(?P<quote>["']){_OWN_NAME}["'](?:\]|(?:,[^()]*)?\))""",
)
_USES_RESOURCES = re.compile(
    r"(?<![\w-])builtin[/.]|\bbuiltin import\b|\bnbResPath\b|^%run +-b",
)


@dataclass(frozen=True)
class Placement:
    """How a notebook gets to Fabric. Exactly one of the two is given."""

    in_place_id: str | None = None
    why_copied: str | None = None


def placement_of(
    workspace: WorkspaceClient,
    project: Project,
    notebook: Notebook,
    values: Mapping[str, Value],
) -> Placement:
    """Decides whether the workspace's own notebook can run, or a copy must be deployed.

    `notebook` is the folder's, as it is to run with these values.
    """
    item = project.item(str(notebook.path))
    if reason := _alteration(project, item, notebook, values):
        return Placement(why_copied=reason)
    namesakes = [
        listed
        for listed in workspace.items("Notebook")
        if listed.display_name == item.name
    ]
    if len(namesakes) != 1:
        return Placement(
            why_copied="the workspace has no notebook of that name",
        )
    try:
        item_id, theirs = fetch(workspace, item.name)
        reason = _difference(workspace, project.folder, item, notebook, theirs)
    except (AccessError, Rejected) as error:
        return Placement(
            why_copied=f"the workspace's version cannot be confirmed ({error})",
        )
    return (
        Placement(why_copied=reason)
        if reason
        else Placement(in_place_id=item_id)
    )


def _alteration(
    project: Project,
    item: Item,
    notebook: Notebook,
    values: Mapping[str, Value],
) -> str | None:
    """Why it cannot run as it was written, whatever the workspace has."""
    if project.config.of(item.name).as_copy:
        return "`as_copy` says so"
    if notebook.session_tag and not notebook.runs_without_spark:
        return "only a copy can prove that it succeeded in a shared session"
    if notebook.cells != project.folder.notebook(item).cells:
        return "its parameter cell lacks a parameter, or computes with one"
    if any(protect(value) != value for value in values.values()):
        return "a parameter has characters that Fabric may not pass on intact"
    if values and notebook.installs_after_parameters:
        return "its %pip would lose its parameters"
    return None


def _difference(
    workspace: WorkspaceClient,
    folder: Folder,
    item: Item,
    notebook: Notebook,
    theirs: Notebook,
) -> str | None:
    """How the workspace's notebook differs from the one that is to run."""
    has_same_kernel = theirs.runs_without_spark == notebook.runs_without_spark
    if not (_has_same_code(item, theirs) and has_same_kernel):
        return "its code differs from the workspace's"
    if helper := differing_helper(workspace, folder, item):
        return f"its helper {helper} differs from the workspace's"
    if not is_attached_as(workspace, theirs, notebook):
        return "the workspace's has another default lakehouse"
    environment_id = notebook.environment_id
    if notebook.environment:
        environment_id = workspace.item_id("Environment", notebook.environment)
    if theirs.environment_id.lower() != environment_id.lower():
        return "the workspace's has another environment"
    return None


def is_attached_as(
    workspace: WorkspaceClient,
    theirs: Notebook,
    bound: Notebook,
) -> bool:
    """Whether a notebook of the workspace has the default lakehouse that `bound` is to run with."""
    if not bound.lakehouse:
        return not theirs.keeps_own_lakehouse
    holder = workspace.beside(bound.lakehouse_workspace)
    lakehouse_id = holder.item_id("Lakehouse", bound.lakehouse)
    if configured := theirs.configuration.get("defaultLakehouse"):
        wanted = {
            "name": bound.lakehouse,
            "id": lakehouse_id,
            "workspaceId": holder.id,
        }
        given = {"workspaceId": workspace.id, **configured}
        return all(
            str(given[key]).lower() == wanted[key].lower()
            for key in wanted.keys() & given
        )
    return (
        str(theirs.attached_lakehouse.get("default_lakehouse")).lower()
        == lakehouse_id
    )


def differing_notebook(
    workspace: WorkspaceClient,
    folder: Folder,
    item: Item,
) -> str | None:
    """The name of this notebook, or of a helper of it, if the workspace has other code for it."""
    _, theirs = fetch(workspace, item.name)
    if not _has_same_code(item, theirs):
        return item.name
    return differing_helper(workspace, folder, item)


def differing_helper(
    workspace: WorkspaceClient,
    folder: Folder,
    item: Item,
) -> str | None:
    """The first notebook that this one `%run`s, at any depth, with other code in the workspace."""
    helpers: dict[Item, None] = {}

    def note(name: str, near: Path) -> Path | None:
        helper = folder.find("Notebook", name, near)
        if helper is None:
            return None
        helpers[helper] = None
        return helper.path

    read_notebook(item.path, note)
    for helper in helpers:
        _, theirs = fetch(workspace, helper.name)
        if not _has_same_code(helper, theirs):
            return helper.name
    return None


def _has_same_code(item: Item, theirs: Notebook) -> bool:
    """Whether the workspace's notebook has the folder's code, and the same parameter cell.

    Parameters are set below that cell, so its position matters.
    """

    def of_parameters(cells: Iterable[Cell]) -> list[str]:
        return code_lines(cell for cell in cells if cell.kind == "parameters")

    _, ours = read_notebook(item.path, lambda name, near: None)
    has_same_parameters = of_parameters(ours.cells) == of_parameters(
        theirs.cells,
    )
    return has_same_parameters and code_lines(ours.cells) == code_lines(
        theirs.cells,
    )


def code_lines(cells: Iterable[Cell]) -> list[str]:
    """The code without blank lines and comments, which Fabric's two formats keep differently."""
    code = (cell.code for cell in cells if cell.kind != "markdown")
    lines = (line.rstrip() for text in code for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def with_own_name(notebook: Notebook) -> Notebook:
    """The notebook with its name written out where it asks for it, since a copy has another."""
    # Not safe within every kind of string.
    if re.search(r"""["'\\{}]""", notebook.name):
        return notebook

    def name(asked: re.Match[str]) -> str:
        return f"{asked['quote']}{notebook.name}{asked['quote']}"

    cells = (
        replace(cell, code=_ASKS_OWN_NAME.sub(name, cell.code))
        for cell in notebook.cells
    )
    return replace(notebook, cells=tuple(cells))


def faults_of_a_copy(notebook: Notebook) -> Iterator[str]:
    """Why a copy of this notebook would not do what the notebook does."""
    lines = code_lines(with_own_name(notebook).cells)
    if any(map(_USES_RESOURCES.search, lines)):
        yield "it uses its built-in resources, which a copy lacks"
    if any(_OWN_NAME in line for line in lines):
        yield f"it uses {_OWN_NAME}, and a copy has another name"
    count = len(shipped(notebook).code_cells)
    if count > MAX_CELLS:
        yield (
            f"a copy would have {count} cells with its helpers, and Fabric takes"
            f" {MAX_CELLS}"
        )
