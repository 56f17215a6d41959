# Fabric notebook source

# METADATA ********************

# META {
# META   "kernel_info": {
# META     "name": "jupyter"
# META   },
# META   "dependencies": {
# META     "lakehouse": {
# META       "default_lakehouse": "9b158ee7-fbc3-5b6a-aa84-463f71a87e2c",
# META       "default_lakehouse_name": "Shop"
# META     }
# META   }
# META }

# PARAMETERS CELL ********************

as_of = ""

# CELL ********************

import polars as pl

orders = pl.read_delta("/lakehouse/default/Tables/raw_orders")
products = pl.read_delta("/lakehouse/default/Tables/raw_products")
amount = pl.col("units").cast(int) * pl.col("price").cast(float)
revenue = orders.join(products, on="product").group_by("product").agg(revenue=amount.sum())
revenue = revenue.with_columns(as_of=pl.lit(as_of))
revenue.write_delta("/lakehouse/default/Tables/revenue", mode="overwrite")
