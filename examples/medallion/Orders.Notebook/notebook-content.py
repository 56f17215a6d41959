# Fabric notebook source

# METADATA ********************

# META {
# META   "kernel_info": {
# META     "name": "synapse_pyspark"
# META   },
# META   "dependencies": {
# META     "lakehouse": {
# META       "default_lakehouse": "ade1f18e-f080-4ec7-968d-87d87c96c506",
# META       "default_lakehouse_name": "Gold"
# META     }
# META   }
# META }

# CELL ********************

from delta.tables import DeltaTable

spark.sql("CREATE SCHEMA IF NOT EXISTS silver")
new = spark.table("Bronze.orders").dropDuplicates(["id"])
DeltaTable.createIfNotExists(spark).tableName("silver.orders").addColumns(new.schema).execute()
orders = DeltaTable.forName(spark, "silver.orders").alias("old")
merge = orders.merge(new.alias("new"), "old.id = new.id")
merge.whenMatchedUpdateAll().whenNotMatchedInsertAll().execute()
