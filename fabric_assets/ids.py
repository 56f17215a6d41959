"""Tokens that name attempts and jobs, and fingerprints that tell whether something has
changed.
"""

import hashlib
import json
import uuid
from datetime import UTC, datetime


def new_token() -> str:
    """Unique, and sorts by time."""
    return f"{first_token_at(datetime.now(UTC))}-{uuid.uuid4().hex[:6]}"


def first_token_at(moment: datetime) -> str:
    """Text that sorts before each token made from this moment on, which is given in
    UTC.
    """
    return f"{moment:%Y%m%dT%H%M%S%f}"


def fingerprint(*things: object) -> str:
    return hashlib.sha256(
        json.dumps(things, sort_keys=True, default=repr).encode()
    ).hexdigest()[:16]
