"""From raw_sales rows to aggregated_sales rows."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F


def aggregate(raw: DataFrame, *batch: str, by_order_id: bool) -> DataFrame:
    """One row per `batch` and date. Counted by id, a row without one is an order of its own."""
    orders = F.count("*")
    if by_order_id:
        orders = F.count_distinct("order_id") + F.count_if(F.col("order_id").isNull())
    return raw.groupBy(*batch, F.col("order_date").alias("date")).agg(
        F.sum("amount").cast("decimal(28,6)").alias("total_amount"), orders.alias("orders")
    )
