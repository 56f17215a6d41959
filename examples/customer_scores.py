"""raw_sales to an audited table of customer scores: dagster dev -f examples/customer_scores.py"""

from pathlib import Path

import dagster as dg
import pandera.polars as pa

from fabric_assets import (
    build_definitions,
    daily_partitions,
    notebook_asset,
    spark_resource,
)


class Scores(pa.DataFrameModel):
    customer: str = pa.Field(unique=True)
    score: float = pa.Field(ge=0, le=100)


scores = notebook_asset(
    "scores",
    Path(__file__).parent / "notebooks/scores.ipynb",
    schema=Scores,
    partitions_def=daily_partitions(),
    deps=["raw_sales"],
)
defs = dg.Definitions.merge(
    build_definitions(),
    dg.Definitions(assets=[scores], resources={"spark": spark_resource()}),
)
