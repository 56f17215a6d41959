"""Runs a Data Pipeline's activities on this machine, one at a time.

It needs no Dagster.
"""
