"""Hides the secrets that `getSecret` has given out, in all that a notebook prints or
raises.

Libraries quote, encode and cut what they put in a message. So a secret is looked for in
its usual encodings, and any long enough piece of one is hidden too. On Fabric this file
is added to the notebook as text, so it needs only the standard library.
"""

import base64
import json
import re
from urllib.parse import quote, quote_plus

SECRET_CALLS = ("getSecret", "getToken")  # of notebookutils.credentials

_HIDDEN = "[REDACTED]"
_PIECE_LENGTH = 12  # shorter pieces would hide ordinary words

_whole: set[str] = set()
_pieces: set[str] = set()


def remember(secret: str) -> None:
    forms = {
        secret,
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
        quote(secret),
        quote(secret, safe=""),
        quote_plus(secret),
        base64.b64encode(secret.encode()).decode(),
    }
    _whole.update(forms)
    _pieces.update(
        form[start : start + _PIECE_LENGTH] for form in forms for start in _starts(form)
    )


def _starts(text: str) -> range:
    return range(len(text) - _PIECE_LENGTH + 1)


def without_whole_secrets(text: str) -> str:
    """For a value that others go on to use, in which a chance likeness must stay."""
    for secret in sorted(_whole, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return text


def without_secrets(text: str) -> str:
    if not _whole:
        return text
    text = without_whole_secrets(text)
    hidden = bytearray(len(text))
    for start in _starts(text):
        if text[start : start + _PIECE_LENGTH] in _pieces:
            hidden[start : start + _PIECE_LENGTH] = b"\1" * _PIECE_LENGTH
    for run in reversed(list(re.finditer(b"\1+", hidden))):
        text = text[: run.start()] + _HIDDEN + text[run.end() :]
    return text
