"""What `dagster dev` loads: the environment's feed, or the folder that `dev` was given."""

import os
from pathlib import Path

import dagster as dg

from fabric_assets.api import build_definitions

__all__ = ["build_definitions", "defs"]


def _of_folder(folder: Path) -> dg.Definitions:
    from fabric_assets.cli.project import load_workspace
    from fabric_assets.workspace.definitions import definitions_of, executor_of

    workspace = load_workspace(folder)
    # So that Materialize runs as the workspace's own job does.
    executor = dg.Definitions(executor=executor_of(workspace))
    return dg.Definitions.merge(definitions_of(workspace), executor)


_folder = os.environ.get("FABRIC_ASSETS_FOLDER")
defs = _of_folder(Path(_folder)) if _folder else build_definitions()
