"""Refreshes the semantic model "Sales" after each publish of sales_breakdown.

Needs dagster-powerbi, SALES_GROUP_BY, and a service principal in the AZURE_ variables.
"""

import dagster as dg
from dagster_powerbi import (
    PowerBIServicePrincipal,
    PowerBIWorkspace,
    build_semantic_model_refresh_asset_definition,
    load_powerbi_asset_specs,
)

from fabric_assets import build_definitions, when_upstream_is_published


@dg.definitions
def defs() -> dg.Definitions:
    power_bi = PowerBIWorkspace(
        workspace_id=dg.EnvVar("POWER_BI_WORKSPACE_ID"),
        credentials=PowerBIServicePrincipal(
            tenant_id=dg.EnvVar("AZURE_TENANT_ID"),
            client_id=dg.EnvVar("AZURE_CLIENT_ID"),
            client_secret=dg.EnvVar("AZURE_CLIENT_SECRET"),
        ),
    )
    specs = load_powerbi_asset_specs(power_bi, use_workspace_scan=False)
    [model] = [
        spec
        for spec in specs
        if spec.key == dg.AssetKey(["semantic_model", "Sales"])
    ]
    model = model.replace_attributes(
        deps=["sales_breakdown"],
        automation_condition=when_upstream_is_published(daily=False),
    )
    refresh = build_semantic_model_refresh_asset_definition("power_bi", model)
    return dg.Definitions.merge(
        build_definitions(),
        dg.Definitions(assets=[refresh], resources={"power_bi": power_bi}),
    )
