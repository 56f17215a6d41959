"""Run Spark notebooks on Microsoft Fabric from Dagster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fabric_assets.api import (
        build_definitions,
        daily_partitions,
        notebook_asset,
        notebook_sensors,
        spark_resource,
        workspace_definitions,
    )
    from fabric_assets.components.notebook import NotebookComponent
    from fabric_assets.components.project import FabricProjectComponent
    from fabric_assets.components.sales_feed import SalesFeedComponent
    from fabric_assets.components.workspace import FabricWorkspaceComponent
    from fabric_assets.engines.fabric.resource import FabricSparkResource
    from fabric_assets.engines.local.resource import LocalSparkResource
    from fabric_assets.engines.runner import Compute, Outcome, SparkResource
    from fabric_assets.env import Settings
    from fabric_assets.steps.upstream import when_upstream_is_published

__all__ = [
    "Compute",
    "FabricProjectComponent",
    "FabricSparkResource",
    "FabricWorkspaceComponent",
    "LocalSparkResource",
    "NotebookComponent",
    "Outcome",
    "SalesFeedComponent",
    "Settings",
    "SparkResource",
    "build_definitions",
    "daily_partitions",
    "notebook_asset",
    "notebook_sensors",
    "spark_resource",
    "when_upstream_is_published",
    "workspace_definitions",
]

# Imported on first use, so that the command line, and the job on Spark, need not load
# Dagster.
_HOMES = {
    "Compute": "engines.runner",
    "FabricProjectComponent": "components.project",
    "FabricSparkResource": "engines.fabric.resource",
    "FabricWorkspaceComponent": "components.workspace",
    "LocalSparkResource": "engines.local.resource",
    "NotebookComponent": "components.notebook",
    "Outcome": "engines.runner",
    "SalesFeedComponent": "components.sales_feed",
    "Settings": "env",
    "SparkResource": "engines.runner",
    "build_definitions": "api",
    "daily_partitions": "api",
    "notebook_asset": "api",
    "notebook_sensors": "api",
    "spark_resource": "api",
    "when_upstream_is_published": "steps.upstream",
    "workspace_definitions": "api",
}


def __dir__() -> list[str]:
    """`dg` finds the components by listing this module."""
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
