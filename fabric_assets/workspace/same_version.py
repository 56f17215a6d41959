"""Confirms that a Fabric workspace has the folder's version of a pipeline, before it is started.

Git's status settles that at once, and for every kind of item. Where it does not, the
definitions of the pipeline, its children and its notebooks are compared.
"""

import base64
import json
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fabric_assets.engines.fabric.deployment import fetch
from fabric_assets.engines.fabric.transport import Rejected
from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.errors import AccessError, FabricAssetsError
from fabric_assets.lakehouse.names import GUID
from fabric_assets.notebook_source.files import read_notebook
from fabric_assets.notebook_source.folder import Item, read_json
from fabric_assets.project.settings import Project
from fabric_assets.project.steps import Step
from fabric_assets.workspace.in_place import code_lines

_COMPARED = ("activities", "parameters", "variables", "libraryVariables")
# Not compared. A Warehouse's host differs between workspaces.
_IGNORED_KEYS = ("endpoint", "description")
_PATIENCE_SECONDS = 60


def version_objections(
    workspace: WorkspaceClient,
    project: Project,
    step: Step,
) -> list[str]:
    """Why Fabric would not run what the folder has for this pipeline."""
    items = _items_of(project, step)
    if _git_says_same(workspace, project):
        return []
    differing = []
    for item in items:
        try:
            difference = _difference_of(workspace, project, item)
        except (AccessError, Rejected) as error:
            return [
                f"The workspace's version of {item.name} cannot be confirmed. {error}",
            ]
        if difference:
            differing.append(f"{item.name} ({difference})")
    if not differing:
        return []
    return [
        f"Fabric would run its own {', '.join(differing)}, and the folder has another"
        " version. Update the workspace from git, or the folder from the workspace.",
    ]


def _items_of(project: Project, step: Step) -> list[Item]:
    """The notebooks and pipelines that a pipeline's step runs, with their helpers."""
    folder = project.folder
    items = [folder.at(path) for path in step.item_paths]
    items += (folder.find("Notebook", name) for name in step.reading.parts)
    compared = (
        item
        for item in items
        if item and item.type in ("Notebook", "DataPipeline")
    )
    return list(dict.fromkeys(compared))


def git_status(workspace: WorkspaceClient) -> dict[str, Any]:
    """The workspace's git status, as Fabric gives it.

    Raises if the workspace has no git, or if this identity has no git credentials.
    """
    path = f"{workspace.path}/git/status"
    reply = workspace.transport.request("GET", path, patience=_PATIENCE_SECONDS)
    return dict(workspace.finish(reply, patience=_PATIENCE_SECONDS))


def _git_says_same(workspace: WorkspaceClient, project: Project) -> bool:
    """Whether both are at one commit, and neither has changed any of the folder's items since."""
    head = _clean_commit(project.folder.path)
    if head is None:
        return False
    with suppress(FabricAssetsError):
        status = git_status(workspace)
        changed = {
            (change.get("itemMetadata") or {}).get("displayName")
            for change in status.get("changes") or ()
            if change.get("workspaceChange")
        }
        is_untouched = changed.isdisjoint(
            item.name for item in project.folder.items
        )
        return status.get("workspaceHead") == head and is_untouched
    return False


def _clean_commit(folder: Path) -> str | None:
    """The commit that the folder is at.

    None if it has changes of its own, or no git.
    """

    def git(*arguments: str) -> str:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            capture_output=True,
            check=True,
        )
        return done.stdout.decode(errors="replace").strip()

    with suppress(OSError, subprocess.CalledProcessError):
        is_tracked = git("ls-files", ".")
        if is_tracked and not git("status", "--porcelain", "."):
            return git("rev-parse", "HEAD")
    return None


def _difference_of(
    workspace: WorkspaceClient,
    project: Project,
    item: Item,
) -> str | None:
    """Where the workspace's item first differs from the folder's."""
    if item.type == "Notebook":
        _, ours = read_notebook(item.path, lambda name, near: None)
        _, theirs = fetch(workspace, item.name)
        is_same = code_lines(ours.cells) == code_lines(theirs.cells)
        return None if is_same else "in its code"

    our_names = {
        item_id: other.name
        for other in project.folder.items
        for item_id in other.ids
    }
    for item_id, name in project.config.items.items():
        our_names[item_id.lower()] = name
    listed = workspace.transport.pages(f"{workspace.path}/items")
    their_names = {
        other["id"].lower(): other["displayName"] for other in listed
    }
    our_content = read_json(item.path / "pipeline-content.json")
    their_content = pipeline_content(workspace, item.name)
    path = first_difference(our_content, their_content, our_names, their_names)
    return f"at {path}" if path else None


def first_difference(
    ours: Mapping[str, Any],
    theirs: Mapping[str, Any],
    our_names: Mapping[str, str],
    their_names: Mapping[str, str],
) -> str | None:
    """The path at which two versions of `pipeline-content.json` first differ, if they do.

    `our_names` and `their_names` give each side's item names, by id.
    """
    comparison = _Comparison(our_names, their_names)
    for part in _COMPARED:
        own = ours["properties"].get(part)
        for path in comparison.differences(
            own,
            theirs["properties"].get(part),
            part,
        ):
            return path
    return None


def pipeline_content(workspace: WorkspaceClient, name: str) -> dict[str, Any]:
    """Fetches the `pipeline-content.json` of the workspace's pipeline of this name."""
    path = f"{workspace.path}/dataPipelines/{workspace.item_id('DataPipeline', name)}"
    definition = workspace.finish(
        workspace.transport.request("POST", f"{path}/getDefinition"),
    )
    parts = {
        part["path"]: part["payload"]
        for part in definition["definition"]["parts"]
    }
    return dict(json.loads(base64.b64decode(parts["pipeline-content.json"])))


class _Comparison:
    """Compares two pipeline definitions.

    Two ids are the same if they name one item, or if the folder does not know its own:
    the id of a connection, or of a lakehouse elsewhere, differs between workspaces.
    """

    def __init__(
        self,
        our_names: Mapping[str, str],
        their_names: Mapping[str, str],
    ) -> None:
        self._our_names = our_names
        self._their_names = their_names

    def differences(self, ours: Any, theirs: Any, path: str) -> Iterator[str]:
        """Yields the path of each value that differs, such as `activities/Load/type`."""
        if _is_unset(ours) and _is_unset(theirs):
            return
        # Their order means nothing.
        if _are_activities(ours) and _are_activities(theirs):
            ours = {activity["name"]: activity for activity in ours}
            theirs = {activity["name"]: activity for activity in theirs}
        if isinstance(ours, dict) and isinstance(theirs, dict):
            for key in sorted({*ours, *theirs} - set(_IGNORED_KEYS)):
                yield from self.differences(
                    ours.get(key),
                    theirs.get(key),
                    f"{path}/{key}",
                )
        elif (
            isinstance(ours, list)
            and isinstance(theirs, list)
            and len(ours) == len(theirs)
        ):
            for own, other in zip(ours, theirs, strict=True):
                yield from self.differences(own, other, path)
        elif not self._are_the_same(ours, theirs):
            yield path

    def _are_the_same(self, ours: Any, theirs: Any) -> bool:
        if ours == theirs:
            return True
        are_ids = all(
            isinstance(text, str) and GUID.fullmatch(text)
            for text in (ours, theirs)
        )
        if not are_ids:
            return False
        our_name = self._our_names.get(ours.lower())
        return our_name is None or our_name == self._their_names.get(
            theirs.lower(),
        )


def _is_unset(value: Any) -> bool:
    return value is None or value in ([], {})


def _are_activities(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(entry, dict)
        and "typeProperties" in entry
        and "name" in entry
        for entry in value
    )
