# Fabric notebook source

# METADATA ********************

# META {
# META   "kernel_info": {
# META     "name": "synapse_pyspark"
# META   },
# META   "dependencies": {
# META     "lakehouse": {
# META       "default_lakehouse": "2f3d0025-512b-4211-a0af-940b9d88f424",
# META       "default_lakehouse_name": "Gold"
# META     }
# META   }
# META }

# CELL ********************

# MAGIC %%sql
# MAGIC CREATE SCHEMA IF NOT EXISTS silver;
# MAGIC CREATE OR REPLACE TABLE silver.customers AS
# MAGIC SELECT id, upper(country) AS country FROM Bronze.customers
