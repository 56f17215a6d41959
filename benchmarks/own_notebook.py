"""One notebook's code, run two ways. Usage: own_notebook.py asset|script INPUT DAY"""

import json
import sys
from pathlib import Path

way, source, day = sys.argv[1:]
CODE = f"""
from pyspark.sql import functions as F

schema = '''order_id string, order_date date, customer string, store string, product string,
    quantity int, amount decimal(18,2)'''
result = spark.read.csv({Path(source).as_uri()!r}, schema, header=True).select(
    F.col("order_date").alias("batch_date"),
    F.col("order_date").alias("date"),
    "order_id", "customer", "store", "product",
    F.col("amount").alias("total_amount"),
    F.lit(1).alias("orders"),
)
"""


def as_script() -> None:
    from pyspark.sql import SparkSession

    local = dict.fromkeys(
        ("spark.driver.host", "spark.driver.bindAddress"), "127.0.0.1"
    )
    builder = SparkSession.builder.master("local[*]").config(
        "spark.ui.enabled", "false"
    )
    scope = {"spark": builder.config(map=dict(local)).getOrCreate()}
    exec(CODE + "result.write.parquet('out')", scope)


def as_asset() -> None:
    import dagster as dg
    import pandera.polars as pa

    from fabric_assets import notebook_asset, spark_resource

    cells = [
        {"cell_type": "code", "source": code, "metadata": {"tags": tags}}
        for code, tags in (
            ("first_day = last_day = ''", ["parameters"]),
            (CODE, []),
        )
    ]
    Path("lines.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": {}, "nbformat": 4})
    )
    rules = {
        "customer": pa.Column(str),
        "total_amount": pa.Column(checks=pa.Check.ge(0)),
    }
    asset = notebook_asset(
        "lines",
        "lines.ipynb",
        schema=pa.DataFrameSchema(rules),
        partitions_def=dg.DailyPartitionsDefinition(day),
    )
    dg.materialize(
        [asset],
        instance=dg.DagsterInstance.get(),
        resources={"spark": spark_resource()},
        partition_key=day,
    )


{"asset": as_asset, "script": as_script}[way]()
