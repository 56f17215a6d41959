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

sources = pl.DataFrame({"name": ["orders", "products", "returns"], "is_active": [True, True, False]})
sources.write_delta("/lakehouse/default/Tables/sources", mode="overwrite")

landing = "/lakehouse/default/Files/landing"
notebookutils.fs.put(f"{landing}/orders/north.csv", "id,product,units\n1,mug,2\n2,pen,10\n", True)
notebookutils.fs.put(f"{landing}/orders/south.csv", "id,product,units\n3,mug,1\n", True)
notebookutils.fs.put(f"{landing}/products/all.csv", "product,price\nmug,7.50\npen,1.20\n", True)
