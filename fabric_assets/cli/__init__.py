"""The `fabric-assets` command."""

from fabric_assets.cli.app import main

__all__ = ["main"]
