# Fabric notebook source

# METADATA ********************

# META {
# META   "kernel_info": {
# META     "name": "synapse_pyspark"
# META   }
# META }

# PARAMETERS CELL ********************

input_path = ""
output_root = ""
day = ""

# CELL ********************

import notebookutils
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
output_path = f"{output_root}/day={day}"
spark.read.parquet(input_path).dropna(subset=["value"]).write.parquet(
    output_path, mode="overwrite"
)

# CELL ********************

notebookutils.notebook.exit(str(spark.read.parquet(output_path).count()))
