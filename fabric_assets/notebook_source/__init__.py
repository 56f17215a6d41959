"""Notebooks as text: formats, `%run`, parameters and the cells that we add.

Runs nothing.
"""
