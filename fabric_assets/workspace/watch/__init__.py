"""`watch: true`: records and checks the runs of a pipeline that Fabric's own schedule starts.

It only reads from Fabric. All that it remembers lies in Dagster's runs and a sensor's
cursor.
"""
