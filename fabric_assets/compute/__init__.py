"""The interface for running a notebook, and its local implementation."""
