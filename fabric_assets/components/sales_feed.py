"""A sales feed, declared in YAML."""

from typing import Annotated, Any

import dagster as dg
from pydantic import Field

from fabric_assets.components.base import (
    ComputeValues,
    Deps,
    FeedAttributes,
    TableTranslation,
    asset_keys,
    check_schema,
    imported,
    read_compute,
)
from fabric_assets.components.scaffolders import SalesFeedScaffolder
from fabric_assets.sales.assets import feed_definitions, sales_specs


@dg.scaffold_with(SalesFeedScaffolder)
class SalesFeedComponent(dg.Component, FeedAttributes):
    """Turns daily sales exports into audited Delta tables, with their schedules and sensors.

    The attributes are the SALES_ settings, in lower case and without that prefix. What
    is left out comes from the environment.

    Example:
        ```yaml
        type: fabric_assets.SalesFeedComponent
        attributes:
          prefix: eu
          input: Files/eu/{date}.csv
        ```
    """

    deps: Deps = Field(default_factory=list)
    compute: ComputeValues = Field(default_factory=dict)
    pandera_schema: Annotated[
        Any,
        imported(
            "Dotted name of a pandera.polars model that raw_sales must pass too.",
        ),
    ] = Field(None, alias="schema")
    translation: Annotated[
        TableTranslation | None,
        dg.Resolver.default(
            description=(
                "Each asset's key, group, owners and so on. Templates see `spec`, and "
                "`table`, the table's name without the feed's prefix."
            ),
        ),
    ] = None

    def get_asset_spec(self, spec: dg.AssetSpec, table: str) -> dg.AssetSpec:
        """Override this to change an asset's key, group or owners.

        Its table keeps its name.

        Example:
            def get_asset_spec(self, spec, table):
                return spec.replace_attributes(group_name="retail")
        """
        return self.translation(spec, table) if self.translation else spec

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Returns the feed's assets, jobs, schedules and sensors. Dagster calls this."""
        settings = self.settings()
        feed = settings.feed().model_copy(
            update={"yaml_names": self.yaml_names()},
        )
        return feed_definitions(
            feed,
            settings.alerting(),
            self.spark(settings, read_compute(self.compute)),
            sales_specs(feed, asset_keys(self.deps), self.get_asset_spec),
            check_schema(self.pandera_schema),
        )
