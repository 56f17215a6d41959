"""Which lakehouse and environment a notebook's file runs with, in the target workspace."""

import json
from dataclasses import replace
from typing import NamedTuple

from fabric_assets.engines.fabric.models import FabricItem
from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.engines.runner import Compute
from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.notebook import Notebook


class Binding(NamedTuple):
    notebook: Notebook  # without the ids that mean nothing in this workspace
    lakehouse_id: str | None
    compute: Compute


def bind(
    workspace: WorkspaceClient,
    notebook: Notebook,
    usual_id: str,
    compute: Compute,
) -> Binding:
    """Chooses the lakehouse and the environment with which a notebook runs.

    `usual_id` is the resource's lakehouse.
    """
    lakehouse_id: str | None = usual_id
    if notebook.from_workspace and notebook.lakehouse is None:
        if notebook.keeps_own_lakehouse:
            lakehouse_id = None
        return Binding(notebook, lakehouse_id, compute)
    if notebook.lakehouse is not None:
        lakehouse_id = None  # for "", which asks for none
        if notebook.lakehouse:
            holder = workspace.beside(notebook.lakehouse_workspace)
            lakehouse_id = holder.item_id("Lakehouse", notebook.lakehouse)
        notebook = _without_own_lakehouse(notebook)
    elif notebook.must_prove_end:  # it may write wherever it likes
        _refuse_a_choice(workspace, notebook, usual_id)
    if notebook.environment or notebook.has_logical_environment:
        name = compute.environment or notebook.environment
        if not name:
            raise SettingsError(
                f"{notebook.name} is attached to an environment that is not in its"
                " folder. Name it in FABRIC_ENVIRONMENT or in the notebook's"
                " `compute`.",
            )
        compute = compute.overridden_by(Compute(environment=name))
        notebook = _without(notebook, "environment")
    return Binding(notebook, lakehouse_id, compute)


def _refuse_a_choice(
    workspace: WorkspaceClient,
    notebook: Notebook,
    usual_id: str,
) -> None:
    """Raises if the notebook's lakehouse is in the workspace, and is not the resource's."""
    attached = _attached_lakehouse(workspace, notebook)
    if attached and attached.id != usual_id:
        name = attached.display_name
        raise SettingsError(
            f"{notebook.name} is attached to the lakehouse {name}, and the"
            " resource has another. Say which it runs with, as in run_notebook(...,"
            f" lakehouse={name!r}).",
        )


def _attached_lakehouse(
    workspace: WorkspaceClient,
    notebook: Notebook,
) -> FabricItem | None:
    references = notebook.lakehouse_references
    if not references:
        return None
    lakehouses = workspace.items("Lakehouse")
    for reference in references:
        for lakehouse in lakehouses:
            if reference.lower() in (
                lakehouse.display_name.lower(),
                lakehouse.id,
            ):
                return lakehouse
    return None


def _without(notebook: Notebook, dependency: str) -> Notebook:
    metadata = dict(notebook.metadata)
    for section in ("dependencies", "trident"):
        attachments = metadata.get(section)
        if attachments:
            metadata[section] = {
                name: value
                for name, value in attachments.items()
                if name != dependency
            }
    return replace(notebook, metadata=metadata)


def _without_own_lakehouse(notebook: Notebook) -> Notebook:
    configuration = dict(notebook.configuration)
    configuration.pop("defaultLakehouse", None)
    cells = []
    for cell in notebook.cells:
        if cell.magic == "configure" and "defaultLakehouse" in cell.code:
            cell = replace(
                cell,
                code=f"%%configure\n{json.dumps(configuration)}",
            )
        cells.append(cell)
    return _without(replace(notebook, cells=tuple(cells)), "lakehouse")
