import os
import shutil

import pytest


def program(name):
    """The path of a program that some tests need. CI provides them all, so there none skips."""
    if path := shutil.which(name):
        return path
    return (pytest.fail if os.environ.get("TEST_NEEDS_TOOLS") else pytest.skip)(
        f"{name} is not on PATH"
    )
