"""Reads a workspace's folder into a manifest and a job.

Runs nothing, and imports no engine.
"""
