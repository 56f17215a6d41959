"""Learns what a notebook reads and writes from its code, without running any of it."""
