"""The three assets and their jobs. Heavy imports wait until a run needs them."""

import socket
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from fabric_assets.compute.owner import HOST_TAG
from fabric_assets.compute.runner import SparkResource, dagster_errors
from fabric_assets.sales.columns import (
    AGGREGATED,
    AGGREGATED_SALES,
    AUDIT_CHECK,
    RAW,
    RAW_SALES,
    STATUS,
    USUAL_CHECK,
)
from fabric_assets.sales.config import POOL, SalesConfig, TrialConfig
from fabric_assets.settings import Settings
from fabric_assets.status.columns import JOB_STATUS

_CHECKS = (
    (RAW, AUDIT_CHECK, "Every row has a date, an amount and a source file, and none is lost."),
    (AGGREGATED, AUDIT_CHECK, "Dates are unique; totals and counts equal those of the raw rows."),
    (AGGREGATED, USUAL_CHECK, "Warns when volume, total or duration is far from recent days'."),
    (STATUS, AUDIT_CHECK, "Attempts are unique and complete, and each failure has its cause."),
)


def daily_partitions(settings: Settings) -> dg.DailyPartitionsDefinition:
    return dg.DailyPartitionsDefinition(
        start_date=str(settings.sales_start_date),
        timezone=settings.sales_timezone,
        end_offset=int(settings.sales_refresh_today),
    )


def sales_assets(settings: Settings) -> dg.AssetsDefinition:
    """One step makes all three, because job_status must be written when the others fail."""
    named, partitions = settings.named, daily_partitions(settings)

    def spec(
        name: str, description: str, columns: Mapping[str, tuple[str, str]], *deps: str
    ) -> dg.AssetSpec:
        schema = dg.TableSchema(
            [dg.TableColumn(column, *about) for column, about in columns.items()]
        )
        return dg.AssetSpec(
            named(name),
            description=description,
            deps=list(map(named, deps)),
            metadata={"dagster/column_schema": schema, "dagster/table_name": named(name)},
            kinds={"deltalake"} if name == STATUS else {"spark", "deltalake"},
            group_name=named("sales"),
            partitions_def=partitions,
            skippable=True,
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)  # checks per partition
        checks = [
            dg.AssetCheckSpec(
                name,
                asset=named(table),
                description=text,
                blocking=name == AUDIT_CHECK,
                partitions_def=partitions,
            )
            for table, name, text in _CHECKS
        ]

    @dg.multi_asset(
        name=named("sales"),
        specs=[
            spec(RAW, "A row for each sale, with its file's other columns as text.", RAW_SALES),
            spec(
                AGGREGATED,
                "A row for each date in a day's input: total and orders.",
                AGGREGATED_SALES,
                RAW,
            ),
            spec(
                STATUS,
                "A row for each day and attempt: outcome, cause and time.",
                JOB_STATUS,
                AGGREGATED,
            ),
        ],
        check_specs=checks,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.multi_run(settings.sales_days_per_run),
        retry_policy=dg.RetryPolicy(
            settings.sales_retries, settings.sales_retry_seconds, dg.Backoff.EXPONENTIAL
        )
        if settings.sales_retries
        else None,
        pool=POOL,
        required_resource_keys={named("sales_spark")},
    )
    def sales(context: dg.AssetExecutionContext, config: SalesConfig) -> Iterator[Any]:
        context.instance.add_run_tags(context.run.run_id, {HOST_TAG: socket.gethostname()})
        with dagster_errors():
            from fabric_assets.sales.step import materialise

            yield from materialise(context, settings, spark_of(context, settings), config)

    return sales


def spark_of(context: Any, settings: Settings) -> SparkResource:
    """Each feed has a resource key of its own, so that feeds can share a code location."""
    spark: SparkResource = getattr(context.resources, settings.named("sales_spark"))
    return spark


def trial_job(settings: Settings) -> dg.JobDefinition:
    """A job without assets, so that a trial can turn no partition green or red."""

    @dg.op(
        name=settings.named("trial"),
        pool=POOL,
        required_resource_keys={settings.named("sales_spark")},
    )
    def run_trial(context: dg.OpExecutionContext, config: TrialConfig) -> None:
        with dagster_errors():
            from fabric_assets.sales.feed import Feed
            from fabric_assets.sales.trial import trial

            spark = spark_of(context, settings)
            feed = Feed(settings, spark.open_lakehouse())
            context.add_output_metadata(trial(context, feed, spark, context.partition_keys, config))

    @dg.job(
        name=settings.named("sales_trial"),
        description="Reads a fraction of a day's rows, reports time and counts, publishes nothing.",
        partitions_def=daily_partitions(settings),
    )
    def sales_trial() -> None:
        run_trial()

    return sales_trial
