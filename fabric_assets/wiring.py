"""Puts one feed's assets, jobs, automation and resource together."""

import dagster as dg

from fabric_assets.automation.definitions import automation
from fabric_assets.compute.local import LocalSparkResource
from fabric_assets.compute.runner import Compute, SparkResource
from fabric_assets.fabric.resource import FabricSparkResource
from fabric_assets.sales.assets import sales_assets, trial_job
from fabric_assets.settings import Settings


def spark_resource(settings: Settings | None = None) -> SparkResource:
    """Fabric if the settings name a workspace, else local Spark."""
    settings = settings or Settings.load()
    compute = Compute(
        **{name: getattr(settings, f"fabric_{name}") for name in Compute.model_fields}
    )
    timeout = settings.fabric_timeout_minutes
    if settings.fabric_workspace and settings.fabric_lakehouse:
        return FabricSparkResource(
            workspace=settings.fabric_workspace,
            lakehouse=settings.fabric_lakehouse,
            api_url=settings.fabric_api_url,
            onelake_url=settings.fabric_onelake_url,
            compute=compute,
            timeout_minutes=timeout,
        )
    folder = str(settings.local_folder.resolve())
    return LocalSparkResource(folder=folder, compute=compute, timeout_minutes=timeout)


def build_definitions(
    settings: Settings | None = None, spark: SparkResource | None = None
) -> dg.Definitions:
    """The definitions of one feed. Give each feed its own SALES_PREFIX, and merge them."""
    settings = settings or Settings.load()
    assets = sales_assets(settings)
    job = dg.define_asset_job(
        settings.named("sales_job"),
        dg.AssetSelection.assets(assets),
        description="Reads, audits and publishes the sales of a day or of a range of days.",
    )
    return dg.Definitions.merge(
        dg.Definitions(
            assets=[assets],
            jobs=[job, trial_job(settings)],
            resources={settings.named("sales_spark"): spark or spark_resource(settings)},
        ),
        automation(settings),
    )
