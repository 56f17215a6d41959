"""Tokens that name attempts and jobs, and fingerprints that tell whether something has changed."""

import hashlib
import json
import uuid
from datetime import UTC, datetime

_RANDOM_DIGITS = 6  # tell apart tokens that are made in the same microsecond
_FINGERPRINT_DIGITS = 16


def new_token() -> str:
    """Returns a unique token. Tokens sort by the time when they were made."""
    moment = first_token_at(datetime.now(UTC))
    suffix = uuid.uuid4().hex[:_RANDOM_DIGITS]
    return f"{moment}-{suffix}"


def first_token_at(moment: datetime) -> str:
    """Returns text that sorts before each token made from this UTC moment on."""
    return f"{moment:%Y%m%dT%H%M%S%f}"


def fingerprint(*things: object) -> str:
    """Returns a short hash, which is the same whenever the values are."""
    text = json.dumps(things, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:_FINGERPRINT_DIGITS]
