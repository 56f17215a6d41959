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

# CELL ********************

import polars as pl

orders = pl.read_delta("/lakehouse/default/Tables/raw_orders")
products = pl.read_delta("/lakehouse/default/Tables/raw_products")
notebookutils.notebook.exit(orders.join(products, on="product", how="anti").height)
