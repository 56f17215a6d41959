"""The functions that users call: they load the settings, and put the definitions together."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.local.resource import LocalSparkResource
from fabric_assets.engines.runner import Compute, SparkResource
from fabric_assets.env import Settings
from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.notebook import Parameters
from fabric_assets.notebooks.asset import define_asset, define_sensors
from fabric_assets.notebooks.spec import NotebookSpec
from fabric_assets.sales.assets import feed_definitions, sales_specs
from fabric_assets.steps.dataset import partitions_of

if TYPE_CHECKING:
    from fabric_assets.checks.validation import Schema
    from fabric_assets.project.job import Choice, WorkspaceJob
    from fabric_assets.workspace.sites import RunTarget
    from fabric_assets.workspace.workspace import Workspace

_ONLY_IN_PYTHON = (
    "settings",
    "translation",
    "resource",
)  # of a workspace's attributes


def spark_resource(settings: Settings | None = None) -> SparkResource:
    """Returns the resource for Fabric if the settings name a workspace, else local Spark.

    Example:
        defs = dg.Definitions(assets=[scores], resources={"spark": spark_resource()})
    """
    settings = settings or Settings.load()
    kind = (
        FabricSparkResource
        if settings.backend().on_fabric
        else LocalSparkResource
    )
    return kind(**resource_arguments(settings))


def resource_arguments(settings: Settings) -> dict[str, Any]:
    """Returns the arguments for the resource of the backend that the settings choose."""
    backend = settings.backend()
    shared = {
        "compute": settings.compute(),
        "timeout_minutes": backend.timeout_minutes,
    }
    if backend.on_fabric and not backend.lakehouse:
        raise SettingsError(
            "Set both FABRIC_WORKSPACE and FABRIC_LAKEHOUSE, or neither",
        )
    if backend.on_fabric:
        return shared | backend.model_dump(
            include={"workspace", "lakehouse", "api_url", "onelake_url"},
        )
    folder = backend.local_lakehouse.expanduser().resolve()
    return shared | {
        "folder": str(folder),
        "engine": backend.local_engine,
        "reads_sample": settings.feed().uses_sample,
    }


def daily_partitions(
    settings: Settings | None = None,
) -> dg.DailyPartitionsDefinition:
    """Returns the days of the sales assets, for your own assets to share.

    Example:
        @dg.asset(partitions_def=daily_partitions(), deps=["raw_sales"])
        def report(context: dg.AssetExecutionContext) -> None: ...
    """
    settings = settings or Settings.load()
    return partitions_of(settings.timing())


def build_definitions(
    settings: Settings | None = None,
    spark: SparkResource | None = None,
    *,
    schema: "Schema | None" = None,
) -> dg.Definitions:
    """Returns the definitions of one sales feed.

    For several feeds, give each its own SALES_PREFIX, and merge them. `schema` holds
    pandera rules of your own, which each day's rows of raw_sales must pass too.

    Example:
        eu = Settings(sales_prefix="eu", sales_input="Files/eu/{date}.csv")
        defs = build_definitions(eu)
    """
    settings = settings or Settings.load()
    feed = settings.feed()
    spark = spark or spark_resource(settings)
    if isinstance(spark, FabricSparkResource):
        feed = feed.model_copy(update={"uses_sample": False})
    return feed_definitions(
        feed,
        settings.alerting(),
        spark,
        sales_specs(feed),
        schema,
    )


def notebook_asset(
    name: str,
    notebook: str | PathLike[str],
    *,
    schema: "Schema | None" = None,
    partitions_def: dg.PartitionsDefinition[str] | None = None,
    parameters: Parameters | None = None,
    compute: Compute | None = None,
    allow_empty: bool = False,
    key_prefix: str | Sequence[str] = (),
    resource_key: str = "spark",
    settings: Settings | None = None,
    translate: Callable[[dg.AssetSpec], dg.AssetSpec] = lambda spec: spec,
    **asset_arguments: Any,
) -> dg.AssetsDefinition:
    """Runs a notebook, audits its `result`, and publishes it as the Delta table `name`.

    Args:
        notebook: An .ipynb or .py file, a Fabric git folder, or a workspace notebook's
            name. It gets `first_day` and `last_day`, and leaves a Spark DataFrame
            `result` that has a `batch_date` column.
        schema: A pandera.polars model or schema, which each day must pass to be
            published.
        partitions_def: Daily partitions. Without them, each run replaces the whole
            table.
        parameters: Further values for the notebook's parameter cell.
        allow_empty: Whether a day without rows is published. By default it fails.
        translate: Changes the asset's spec, even its key. The table keeps its name.
        asset_arguments: What `dagster.asset` takes, such as `deps`, `group_name` or
            `owners`.

    Example:
        scores = notebook_asset(
            "scores", "scores.ipynb", schema=Scores, partitions_def=daily_partitions()
        )
    """
    settings = settings or Settings.load()
    return define_asset(
        NotebookSpec(
            name,
            notebook,
            schema,
            parameters or {},
            compute,
            allow_empty,
        ),
        settings.timing(),
        settings.alerting(),
        on_fabric=settings.backend().on_fabric,
        prefix=[key_prefix] if isinstance(key_prefix, str) else key_prefix,
        partitions=partitions_def,
        resource_key=resource_key,
        translate=translate,
        asset_arguments=asset_arguments,
    )


def notebook_sensors(
    *assets: dg.AssetsDefinition,
    settings: Settings | None = None,
) -> list[dg.SensorDefinition]:
    """Returns the sensors for notebook assets that run unattended.

    They do what a step cannot once its process is killed: close its attempt, cancel
    its abandoned Fabric job, and alert.

    Example:
        defs = dg.Definitions(
            assets=[scores],
            sensors=notebook_sensors(scores),
            resources={"spark": spark_resource()},
        )
    """
    settings = settings or Settings.load()
    timing = settings.timing()
    alerting = settings.alerting()
    sensors: list[dg.SensorDefinition] = []
    for asset in assets:
        sensors += define_sensors(asset, timing, alerting)
    return sensors


def workspace_definitions(
    folder: str | PathLike[str],
    **attributes: Any,
) -> dg.Definitions:
    """Returns an asset for each table that a git-synced workspace's notebooks write.

    `attributes` are those of `fabric-assets.yaml`, and take their place. Three more are
    for Python: `translation`, a function from an asset's spec and its table's name to
    the spec to use; `resource`, your subclass of FabricSparkResource; and `settings`.

    Example:
        defs = workspace_definitions("my-workspace", checks={"silver.orders": Orders})
    """
    from fabric_assets.workspace.definitions import definitions_of

    return definitions_of(open_workspace(Path(folder), attributes))


def open_workspace(
    folder: Path,
    attributes: Mapping[str, Any] = {},
    *,
    on_fabric: bool | None = None,
    choice: "Choice | None" = None,
) -> "Workspace":
    """Reads a workspace's folder.

    By default it is on Fabric if FABRIC_WORKSPACE is set.

    A `choice` takes the place of its own job.
    """
    from fabric_assets.project.planning import plan_job
    from fabric_assets.project.revealed import read_revealed, revealed_file
    from fabric_assets.project.settings import Project
    from fabric_assets.workspace.workspace import Workspace

    settings = attributes.get("settings") or Settings.load()
    if on_fabric is None:
        on_fabric = settings.backend().on_fabric
    in_yaml = {
        name: value
        for name, value in attributes.items()
        if name not in _ONLY_IN_PYTHON
    }
    project = Project.load(folder, in_yaml)
    onelake = settings.backend().local_onelake.expanduser()
    revealed = (
        {} if on_fabric else read_revealed(revealed_file(onelake, folder))
    )
    job = plan_job(
        project,
        on_fabric=on_fabric,
        choice=choice,
        revealed=revealed,
    )
    if on_fabric:
        resource = attributes.get("resource") or FabricSparkResource
        target = _fabric_target(job, settings, resource)
    else:
        target = _local_target(job, settings)
    return Workspace(
        job,
        target,
        project.config.timing(settings.timing()),
        settings.alerting(),
        attributes.get("translation") or (lambda spec, name: spec),
        attributes,
    )


def _local_target(job: "WorkspaceJob", settings: Settings) -> "RunTarget":
    from fabric_assets.workspace.sites import OWN_LAKEHOUSE, LocalTarget

    backend = settings.backend()
    onelake = backend.local_onelake.expanduser().resolve()
    spark = LocalSparkResource(
        folder=str(onelake / OWN_LAKEHOUSE),
        compute=settings.compute(),
        timeout_minutes=backend.timeout_minutes,
    )
    return LocalTarget(job.project, spark, onelake)


def _fabric_target(
    job: "WorkspaceJob",
    settings: Settings,
    resource: type[FabricSparkResource],
) -> "RunTarget":
    from fabric_assets.workspace.on_fabric import FabricTarget

    backend = settings.backend()
    if not backend.on_fabric:
        raise SettingsError(
            "Set FABRIC_WORKSPACE to the name of the Fabric workspace.",
        )
    written = _written_lakehouses(job)
    candidates = [
        backend.lakehouse,
        *_owned_lakehouses(job),
        *written,
        *_known_lakehouses(job),
    ]
    home = next(filter(None, candidates), None)
    if home is None:
        raise SettingsError(
            "Set FABRIC_LAKEHOUSE to the lakehouse that is to hold job_status.",
        )
    spark = resource(
        lakehouse=home,
        compute=settings.compute(),
        timeout_minutes=backend.timeout_minutes,
        **backend.model_dump(include={"workspace", "api_url", "onelake_url"}),
    )
    homes = () if backend.lakehouse else written
    return FabricTarget(job.project, spark, homes, (job.whole or job).steps)


def _written_lakehouses(job: "WorkspaceJob") -> list[str]:
    names = set()
    for table in job.manifest.tables:
        if table.store_type == "Lakehouse" and table.writers:
            names.add(table.place.lakehouse)
    return sorted(names)


def _owned_lakehouses(job: "WorkspaceJob") -> list[str]:
    """Returns the lakehouses that hold a table which a step of the whole job owns."""
    tables = job.manifest.tables
    everywhere = {table.place for table in tables}
    in_lakehouses = {
        table.place for table in tables if table.store_type == "Lakehouse"
    }
    in_databases = everywhere - in_lakehouses
    whole_job = job.whole or job
    owned = whole_job.owners.keys() - in_databases
    return sorted({table.lakehouse for table in owned})


def _known_lakehouses(job: "WorkspaceJob") -> list[str]:
    lakehouses = job.project.folder.names().lakehouses
    return sorted(facts.name for facts in lakehouses.values())
