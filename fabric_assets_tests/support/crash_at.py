"""Runs the command line, and dies by SIGKILL just before the named table's next commit."""

import os
import signal
import sys

from fabric_assets.cli import main
from fabric_assets.lakehouse.files import Lakehouse

doomed = sys.argv.pop(1)
create = Lakehouse.create


def create_unless_doomed(lakehouse, path, content):
    """A table's ledger is written just before its commit."""
    if f"/{doomed}/_fabric_assets/" in path:
        os.kill(os.getpid(), signal.SIGKILL)
    return create(lakehouse, path, content)


Lakehouse.create = create_unless_doomed
main()
