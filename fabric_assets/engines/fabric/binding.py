"""Which lakehouse and environment a notebook's file runs with, in the target workspace."""

import json
from dataclasses import replace
from typing import NamedTuple

from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.engines.runner import Compute
from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.notebook import Notebook


class Binding(NamedTuple):
    notebook: Notebook  # without the ids that mean nothing in this workspace
    lakehouse_id: str | None
    compute: Compute


def bind(
    workspace: WorkspaceClient, notebook: Notebook, usual_id: str, compute: Compute
) -> Binding:
    """`usual_id` is the resource's lakehouse."""
    if notebook.from_workspace and notebook.lakehouse is None:
        return Binding(
            notebook, None if notebook.keeps_own_lakehouse else usual_id, compute
        )
    lakehouse_id: str | None = usual_id
    if notebook.lakehouse is not None:
        holder = workspace.beside(notebook.lakehouse_workspace)
        lakehouse_id = (
            holder.item_id("Lakehouse", notebook.lakehouse)
            if notebook.lakehouse
            else None
        )
        notebook = _without_own_lakehouse(notebook)
    elif notebook.must_prove_end:  # it may write wherever it likes
        _refuse_a_choice(workspace, notebook, usual_id)
    if notebook.environment or notebook.has_logical_environment:
        if not (name := compute.environment or notebook.environment):
            raise SettingsError(
                f"{notebook.name} is attached to an environment that is not in its"
                " folder. Name it in FABRIC_ENVIRONMENT or in the notebook's"
                " `compute`."
            )
        compute = compute.overridden_by(Compute(environment=name))
        notebook = _without(notebook, "environment")
    return Binding(notebook, lakehouse_id, compute)


def _refuse_a_choice(
    workspace: WorkspaceClient, notebook: Notebook, usual_id: str
) -> None:
    named = [reference.lower() for reference in notebook.lakehouse_references]
    lakehouses = workspace.items("Lakehouse") if named else []
    fitting = (
        one
        for name in named
        for one in lakehouses
        if name in (one.display_name.lower(), one.id)
    )
    if (own := next(fitting, None)) and own.id != usual_id:
        raise SettingsError(
            f"{notebook.name} is attached to the lakehouse {own.display_name}, and the"
            " resource has another. Say which it runs with, as in run_notebook(...,"
            f" lakehouse={own.display_name!r})."
        )


def _without(notebook: Notebook, dependency: str) -> Notebook:
    sections = {
        section: {name: value for name, value in about.items() if name != dependency}
        for section in ("dependencies", "trident")
        if (about := notebook.metadata.get(section))
    }
    return replace(notebook, metadata={**notebook.metadata, **sections})


def _without_own_lakehouse(notebook: Notebook) -> Notebook:
    kept = {k: v for k, v in notebook.configuration.items() if k != "defaultLakehouse"}
    cells = (
        (
            replace(cell, code=f"%%configure\n{json.dumps(kept)}")
            if cell.magic == "configure" and "defaultLakehouse" in cell.code
            else cell
        )
        for cell in notebook.cells
    )
    return _without(replace(notebook, cells=tuple(cells)), "lakehouse")
