"""Runs the command line, and dies by SIGKILL just before the named table's day commit."""

import os
import signal
import sys

from fabric_assets.cli import main
from fabric_assets.lakehouse.tables import Table

doomed, commit = sys.argv.pop(1), Table.replace_days


def replace_days(table, *arguments, **options):
    if table.name == doomed:
        os.kill(os.getpid(), signal.SIGKILL)
    commit(table, *arguments, **options)


Table.replace_days = replace_days
main()
