"""Reads what the items other than notebooks do to tables, from the source to the report."""
