"""A git-synced Fabric workspace, declared in YAML."""

from pathlib import Path
from typing import Annotated, Any

import dagster as dg

from fabric_assets.api import workspace_definitions
from fabric_assets.components.base import TableTranslation, about, imported
from fabric_assets.project.settings import WorkspaceConfig


def _as(name: str) -> dg.Resolver:
    """Describes an attribute as `fabric-assets.yaml` does its setting."""
    return about(WorkspaceConfig.model_fields[name].description or "")


class FabricProjectComponent(dg.Component, dg.Model, dg.Resolvable):
    """An asset for each table that a git-synced workspace's notebooks write, with checks.

    An attribute that is left out comes from the folder's own `fabric-assets.yaml`.

    Example:
        ```yaml
        type: fabric_assets.FabricProjectComponent
        attributes:
          folder: my-workspace
          exclude: [Customers]
        ```
    """

    folder: Annotated[str, about("The workspace's folder, from this file's.")]
    pipelines: Annotated[
        dict[str, Any] | list[str] | None,
        _as("pipelines"),
    ] = None
    setup: Annotated[list[str] | None, _as("setup")] = None
    logs: Annotated[list[str] | None, _as("logs")] = None
    items: Annotated[dict[str, str] | None, _as("items")] = None
    runtime: Annotated[str | None, _as("runtime")] = None
    local: Annotated[dict[str, Any] | None, _as("local")] = None
    own_assets: Annotated[list[str] | None, _as("own_assets")] = None
    include: Annotated[list[str] | None, _as("include")] = None
    exclude: Annotated[list[str] | None, _as("exclude")] = None
    lakehouses: Annotated[dict[str, str] | None, _as("lakehouses")] = None
    cron: Annotated[str | None, _as("cron")] = None
    notebooks: Annotated[dict[str, Any] | None, _as("notebooks")] = None
    checks: Annotated[dict[str, Any] | None, _as("checks")] = None
    run_items: Annotated[list[str] | None, _as("run_items")] = None
    allow_workspaces: Annotated[list[str] | None, _as("allow_workspaces")] = (
        None
    )
    max_parallel: Annotated[int | None, _as("max_parallel")] = None
    shared_sessions: Annotated[bool | None, _as("shared_sessions")] = None
    prefix: Annotated[str | None, _as("prefix")] = None
    start_date: Annotated[str | None, _as("start_date")] = None
    timezone: Annotated[str | None, _as("timezone")] = None
    refresh_today: Annotated[bool | None, _as("refresh_today")] = None
    retries: Annotated[int | None, _as("retries")] = None
    retry_seconds: Annotated[float | None, _as("retry_seconds")] = None
    retention_days: Annotated[int | None, _as("retention_days")] = None
    automation: Annotated[bool | None, _as("automation")] = None
    sensor_seconds: Annotated[int | None, _as("sensor_seconds")] = None
    orphan_minutes: Annotated[float | None, _as("orphan_minutes")] = None
    resource: Annotated[
        Any,
        imported(
            "Dotted name of your subclass of FabricSparkResource, to sign in your way.",
        ),
    ] = None
    translation: Annotated[
        TableTranslation | None,
        dg.Resolver.default(
            description=(
                "An asset's key, group and more. Templates see `spec` and `table`."
            ),
        ),
    ] = None

    def get_asset_spec(self, spec: dg.AssetSpec, table: str) -> dg.AssetSpec:
        """Override this to change how a table becomes an asset.

        Its lineage follows a new key.

        Example:
            def get_asset_spec(self, spec, table):
                return spec.replace_attributes(key=spec.key.with_prefix("fabric"))
        """
        return self.translation(spec, table) if self.translation else spec

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Returns the workspace's assets, checks, jobs and sensors. Dagster calls this."""
        given = {
            name: getattr(self, name) for name in WorkspaceConfig.model_fields
        }
        attributes = {
            name: value for name, value in given.items() if value is not None
        }
        attributes |= {
            "translation": self.get_asset_spec,
            "resource": self.resource,
        }
        return workspace_definitions(
            Path(context.path, self.folder),
            **attributes,
        )
