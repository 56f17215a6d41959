"""An audited notebook, declared in YAML."""

from pathlib import Path
from typing import Annotated, Any

import dagster as dg
from pydantic import Field

from fabric_assets.api import daily_partitions, notebook_asset, notebook_sensors
from fabric_assets.components.base import (
    ComputeValues,
    Deps,
    ParametersAttribute,
    TableAttributes,
    TableTranslation,
    about,
    asset_keys,
    check_schema,
    imported,
    read_compute,
)
from fabric_assets.components.scaffolders import NotebookScaffolder
from fabric_assets.env import Settings
from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.files import is_notebook_path
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.steps.dataset import POOL

_OF_THE_RESOURCE = {
    "workspace",
    "lakehouse",
    "local_lakehouse",
    "resource",
    "timeout_minutes",
}


@dg.scaffold_with(NotebookScaffolder)
class NotebookComponent(dg.Component, TableAttributes):
    """Runs a notebook, audits its `result`, and publishes it as a Delta table.

    Example:
        ```yaml
        type: fabric_assets.NotebookComponent
        attributes:
          name: scores
          notebook: scores.ipynb
          schema: my_project.schemas.Scores
        ```
    """

    name: Annotated[str, about("The name of the table, and of its asset.")]
    notebook: Annotated[
        str,
        about(
            "An .ipynb, .py or .Notebook path from this file's folder, or a workspace"
            " notebook.",
        ),
    ]
    pandera_schema: Annotated[
        Any,
        imported(
            "Dotted name of a pandera.polars model that each day must pass.",
        ),
    ] = Field(None, alias="schema")
    daily: Annotated[
        bool,
        about(
            "Whether it has daily partitions. If not, each run replaces the whole"
            " table.",
        ),
    ] = True
    deps: Deps = Field(default_factory=list)
    parameters: ParametersAttribute = Field(default_factory=dict)
    compute: ComputeValues = Field(default_factory=dict)
    allow_empty: Annotated[
        bool,
        about("Whether a day without rows is published."),
    ] = False
    sensors: Annotated[
        bool,
        about(
            "Whether sensors clean up and alert after a run that was killed.",
        ),
    ] = True
    pool: Annotated[str, about("The step's Dagster concurrency pool.")] = POOL
    op_tags: Annotated[dict[str, Any], about("The step's tags.")] = Field(
        default_factory=dict,
    )
    resource_key: Annotated[
        str | None,
        about("The key of a Spark resource that your project already defines."),
    ] = None
    translation: Annotated[
        TableTranslation | None,
        dg.Resolver.default(
            description=(
                "The asset's key, group, owners and more. Templates see `spec` and"
                " `table`."
            ),
        ),
    ] = None

    def get_asset_spec(self, spec: dg.AssetSpec, table: str) -> dg.AssetSpec:
        """Override this to change the asset's key, group or owners.

        Its table keeps its name.

        Example:
            def get_asset_spec(self, spec, table):
                return spec.replace_attributes(owners=["team:finance"])
        """
        return self.translation(spec, table) if self.translation else spec

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Returns the notebook's asset, sensors and resource. Dagster calls this."""
        settings = self.settings()
        resource_key = self.resource_key or f"{self.name}_notebook_spark"
        asset = notebook_asset(
            self.name,
            self._notebook_in(context.path),
            schema=check_schema(self.pandera_schema),
            partitions_def=daily_partitions(settings) if self.daily else None,
            parameters=self.parameters,
            compute=read_compute(self.compute),
            allow_empty=self.allow_empty,
            resource_key=resource_key,
            settings=settings,
            translate=lambda spec: self.get_asset_spec(spec, self.name),
            deps=asset_keys(self.deps),
            description=f"The audited `result` of the notebook {self.notebook}.",
            pool=self.pool,
            op_tags=self.op_tags,
        )
        return dg.Definitions(
            assets=[asset],
            sensors=notebook_sensors(asset, settings=settings)
            if self.sensors
            else [],
            resources=self._resources(resource_key, settings),
        )

    def _notebook_in(self, folder: Path) -> str | Path:
        if not is_notebook_path(self.notebook):
            return self.notebook
        path = folder / self.notebook
        # Checked now, so that `dg check defs` tells of a misspelt name.
        Notebook.load(path).check_parameters(self.parameters)
        return path

    def _resources(self, key: str, settings: Settings) -> dict[str, Any]:
        if self.resource_key is None:
            return {key: self.spark(settings)}
        ignored = sorted(self.model_fields_set & _OF_THE_RESOURCE)
        if ignored:
            raise SettingsError(
                f"{self.name}: give resource_key or {ignored[0]}, not both.",
            )
        return {}
