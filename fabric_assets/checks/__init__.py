"""Judges rows and tables. Imports no Dagster."""
