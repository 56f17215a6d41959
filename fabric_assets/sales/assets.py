"""The sales assets and their jobs. Heavy imports wait until a run needs them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.automation import definitions as automation
from fabric_assets.config import Alerting
from fabric_assets.dagster_internals import DayByDayJob
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.runner import SparkResource, dagster_errors
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.publish.status_columns import JOB_STATUS, STATUS_TABLE
from fabric_assets.sales.config import FeedConfig, SalesConfig, TrialConfig
from fabric_assets.sales.tables import (
    AGGREGATED,
    AGGREGATED_SALES,
    BREAKDOWN,
    RAW,
    RAW_SALES,
    USUAL_CHECK,
    sales_breakdown,
)
from fabric_assets.steps import sample_runs
from fabric_assets.steps.dataset import (
    AUDIT_CHECK,
    POOL,
    Dataset,
    check_spec,
    check_translation,
    endpoint_check_spec,
    explain_missing_day,
    partitions_of,
    retry_policy,
    warnings_check_specs,
)

if TYPE_CHECKING:
    from fabric_assets.checks.validation import Schema
    from fabric_assets.sales.feed import Feed

# By table name without the prefix, in the order of their commits.
FeedSpecs = Mapping[str, dg.AssetSpec]

_CHECKS = (
    (
        RAW,
        AUDIT_CHECK,
        "Every row has a date, an amount and a source file, and none is lost.",
    ),
    (
        AGGREGATED,
        AUDIT_CHECK,
        "Dates are unique; totals and counts equal those of the raw rows.",
    ),
    (
        AGGREGATED,
        USUAL_CHECK,
        "Warns of an unusual size, an absent source or a long silence.",
    ),
    (
        BREAKDOWN,
        AUDIT_CHECK,
        "Each measure equals the raw rows', and totals add up to the day's.",
    ),
    (
        STATUS_TABLE,
        AUDIT_CHECK,
        "Attempts are unique and complete, and each failure has its cause.",
    ),
)


def sales_specs(
    settings: FeedConfig,
    deps: Iterable[dg.AssetKey] = (),
    translate: Callable[
        [dg.AssetSpec, str],
        dg.AssetSpec,
    ] = lambda spec, table: spec,
) -> FeedSpecs:
    """The feed's assets.

    `translate` is given each with its table's name, without the prefix.
    """
    named = settings.named
    partitions = partitions_of(settings)
    specs: dict[str, dg.AssetSpec] = {}

    def add(
        table: str,
        about: str,
        columns: Mapping[str, tuple[str, str]],
        *upstream: dg.AssetKey,
    ) -> None:
        schema = dg.TableSchema(
            [dg.TableColumn(name, *rest) for name, rest in columns.items()],
        )
        given = dg.AssetSpec(
            named(table),
            description=(
                f"{sample_runs.NOTICE} {about}"
                if settings.uses_sample
                else about
            ),
            deps=upstream,
            metadata={
                "dagster/column_schema": schema,
                "dagster/table_name": named(table),
            },
            kinds={"deltalake"}
            if table == STATUS_TABLE
            else {"spark", "deltalake"},
            tags={sample_runs.ASSET_TAG: ""} if settings.uses_sample else {},
            group_name=named("sales"),
            partitions_def=partitions,
            skippable=True,
        )
        spec = check_translation(given, translate(given, table))
        if any(spec.key == other.key for other in specs.values()):
            raise SettingsError(
                f"The translation gives two tables the key {spec.key.to_user_string()}."
                " Use key_prefix, or a key with {{ table }} in it.",
            )
        # A translation's `deps` add to these, since the tables are made from one
        # another.
        kept = {dep.asset_key for dep in spec.deps}
        specs[table] = spec.merge_attributes(
            deps=[key for key in upstream if key not in kept],
        )

    add(
        RAW,
        "A row for each sale, with its file's other columns as text.",
        RAW_SALES,
        *deps,
    )
    if settings.groups:
        about_groups = (
            f"A row for each date and {', '.join(settings.groups)}. Amounts and units"
            " can be summed. Counted by id, `orders` cannot be summed over groups,"
            " since one order may have lines in several; for a day's orders use"
            " aggregated_sales."
        )
        add(
            BREAKDOWN,
            about_groups,
            sales_breakdown(settings.groups),
            specs[RAW].key,
        )
    about_totals = "A row for each date in a day's input: total and orders."
    add(AGGREGATED, about_totals, AGGREGATED_SALES, specs[RAW].key)
    about_status = "A row for each day and attempt: outcome, cause and time."
    add(STATUS_TABLE, about_status, JOB_STATUS, specs[AGGREGATED].key)
    return specs


def sales_dataset(
    settings: FeedConfig,
    specs: FeedSpecs | None = None,
) -> Dataset:
    named = settings.named
    specs = specs or sales_specs(settings)
    assets = {
        named(table): spec.key
        for table, spec in specs.items()
        if table != STATUS_TABLE
    }

    def find_feed(lakehouse: Lakehouse, instance: dg.DagsterInstance) -> "Feed":
        from fabric_assets.sales.feed import Feed

        owners = {table: key.to_user_string() for table, key in assets.items()}
        return Feed.of(settings, lakehouse, owners)

    return Dataset(
        named("sales"),
        assets,
        named(
            "sales_spark",
        ),  # a key of its own, so that feeds can share a code location
        settings,
        find_feed,
        specs[STATUS_TABLE].key,
        job=named("sales_job"),
    )


def sales_assets(
    settings: FeedConfig,
    dataset: Dataset,
    specs: FeedSpecs,
    schema: "Schema | None",
    *,
    on_fabric: bool,
) -> dg.AssetsDefinition:
    """One step makes them all, because job_status must be written when the others fail."""
    checks = [
        check_spec(specs[table].key, name, text, specs[table].partitions_def)
        for table, name, text in _CHECKS
        if table in specs
    ]
    checks += warnings_check_specs(specs[AGGREGATED], schema)
    if on_fabric:
        checks += [endpoint_check_spec(spec.key) for spec in specs.values()]

    @dg.multi_asset(
        name=dataset.name,
        specs=list(map(dataset.attached_to, specs.values())),
        check_specs=checks,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(settings.days_per_run),
        retry_policy=retry_policy(settings),
        pool=POOL,
        hooks={explain_missing_day},
        required_resource_keys={dataset.resource_key},
        config_schema=SalesConfig.to_fields_dict(),
    )
    def sales(context: dg.AssetExecutionContext) -> Iterator[Any]:
        from fabric_assets.automation.alerts import alerts_and_upkeep
        from fabric_assets.sales.steps import materialise
        from fabric_assets.steps.execution import showing_causes

        # A feed's sensor sends its alerts.
        with dagster_errors(), alerts_and_upkeep(context, dataset, Alerting()):
            yield from showing_causes(
                context,
                dataset,
                lambda: materialise(context, dataset, schema),
            )

    return sales


def trial_job(settings: FeedConfig, dataset: Dataset) -> dg.JobDefinition:
    """A job without assets, so that a trial can turn no partition green or red."""

    @dg.op(
        name=settings.named("trial"),
        pool=POOL,
        required_resource_keys={dataset.resource_key},
        config_schema=TrialConfig.to_fields_dict(),
    )
    def run_trial(context: dg.OpExecutionContext) -> None:
        with dagster_errors():
            from fabric_assets.sales.feed import Feed
            from fabric_assets.sales.inputs.trial import trial

            spark = dataset.spark(context)
            feed = Feed.of(settings, spark.open_lakehouse())
            context.add_output_metadata(trial(context, feed, spark))

    @dg.job(
        name=settings.named("sales_trial"),
        description=(
            "Reads a fraction of a day's rows, reports time and counts, publishes"
            " nothing."
        ),
        partitions_def=partitions_of(settings),
    )
    def sales_trial() -> None:
        run_trial()

    return sales_trial


def feed_definitions(
    settings: FeedConfig,
    alerting: Alerting,
    spark: SparkResource,
    specs: FeedSpecs,
    schema: "Schema | None",
) -> dg.Definitions:
    dataset = sales_dataset(settings, specs)
    on_fabric = isinstance(spark, FabricSparkResource)
    assets = sales_assets(settings, dataset, specs, schema, on_fabric=on_fabric)
    job = DayByDayJob(
        settings.named("sales_job"),
        dg.AssetSelection.assets(assets),
        description=(
            "Reads, audits and publishes sales. A backfill from here runs each day"
            " alone; one from the assets' pages starts Spark once for many."
        ),
    )
    try:
        daily_runs = automation.daily_runs(dataset, job.name, settings)
    except dg.DagsterInvalidDefinitionError:
        fault = f"SALES_CRON: '{settings.cron}' is not five cron fields"
        raise SettingsError(settings.as_written(fault)) from None
    return dg.Definitions.merge(
        dg.Definitions(
            assets=[assets],
            jobs=[job, trial_job(settings, dataset)],
            sensors=[
                automation.watchdog_sensor(dataset, settings),
                automation.alerts_sensor(dataset, settings, alerting),
                *automation.status_sensors(
                    dataset,
                    settings,
                    settings.named(STATUS_TABLE),
                ),
            ],
            resources={dataset.resource_key: spark},
        ),
        daily_runs,
        automation.daily_upkeep(dataset, settings),
    )
