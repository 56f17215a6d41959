"""A notebook of your own as a daily asset: dagster dev -f examples/drop_nulls.py"""

from pathlib import Path

import dagster as dg

from fabric_assets import SparkResource, spark_resource


@dg.asset(
    partitions_def=dg.DailyPartitionsDefinition("2025-01-01"),
    pool="fabric_spark",
)
def clean_events(
    context: dg.AssetExecutionContext, spark: SparkResource
) -> dg.MaterializeResult:
    """The day's events, less those without a value."""
    outcome = spark.run_notebook(
        context,
        Path(__file__).with_name("drop_nulls_notebook.py"),
        {
            "input_path": spark.uri(f"Files/events/{context.partition_key}"),
            "output_root": spark.uri("Files/clean_events"),
            "day": context.partition_key,
        },
    )
    return dg.MaterializeResult(metadata=outcome.metadata)


defs = dg.Definitions(
    assets=[clean_events], resources={"spark": spark_resource()}
)
