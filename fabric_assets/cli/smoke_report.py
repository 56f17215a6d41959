"""The report of `doctor --smoke`, in a form that can be passed on."""

import platform
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from fabric_assets.lakehouse.names import GUID

REPORT_FILE = Path("fabric-assets-smoke.txt")

_ADDRESS = re.compile(r"\b[a-z][a-z0-9+.-]*://\S+|\S+@\S+", re.IGNORECASE)
# Nothing that we print is so long without a space.
_TOKEN = re.compile(r"[\w+/=~.-]{32,}")
# Our errors list the tenant's items so.
_QUOTED_NAME = re.compile(r"(?<!\w)'[^'\n]*'")


def write_report(lines: Sequence[str], private: Iterable[str]) -> Path:
    """Writes each probe's line without ids, addresses, tokens or any of the `private` texts."""
    heading = (
        f"fabric-assets {version('fabric-assets')}, Python {platform.python_version()},"
        f" {datetime.now(UTC):%F}"
    )
    hidden = sorted(filter(None, private), key=len, reverse=True)
    shareable = [_without_private_parts(line, hidden) for line in lines]
    REPORT_FILE.write_text("\n".join([heading, "", *shareable, ""]), "utf-8")
    return REPORT_FILE


def _without_private_parts(line: str, private: Sequence[str]) -> str:
    line = _ADDRESS.sub("<address>", line)
    line = GUID.sub("<id>", line)
    for text in private:
        line = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "<private>", line)
    line = _QUOTED_NAME.sub("'<name>'", line)
    return _TOKEN.sub("<token>", line)
