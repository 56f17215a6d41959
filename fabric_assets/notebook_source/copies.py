"""Tells the copies that we deploy from a workspace's own notebooks, on Fabric and in git."""

import re

DESCRIPTION = "Deployed by fabric-assets. Edits are undone at the next run."
FOLDER = "fabric-assets copies"  # in the workspace


def is_copy(name: str, description: object) -> bool:
    """Whether we made it.

    A copy that someone has saved under another name is theirs.
    """
    is_versioned = re.fullmatch(r".*_[0-9a-f]{12}", name)
    return description == DESCRIPTION and bool(is_versioned)
