"""Hides the secrets that `getSecret` has given out, in all that a notebook prints or raises.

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
    """Notes a secret, so that it is hidden from now on."""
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
    for form in forms:
        for start in _starts(form):
            _pieces.add(form[start : start + _PIECE_LENGTH])


def _starts(text: str) -> range:
    return range(len(text) - _PIECE_LENGTH + 1)


def without_whole_secrets(text: str) -> str:
    """Hides whole secrets, but not pieces of them.

    This is for a value that others go on to use, in which a chance likeness must stay.
    """
    for secret in sorted(_whole, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return text


def without_secrets(text: str) -> str:
    """Hides each secret, and each long enough piece of one."""
    if not _whole:
        return text
    text = without_whole_secrets(text)
    hidden = bytearray(len(text))  # 1 for each character to hide
    for start in _starts(text):
        end = start + _PIECE_LENGTH
        if text[start:end] in _pieces:
            hidden[start:end] = b"\1" * _PIECE_LENGTH
    runs = list(re.finditer(b"\1+", hidden))
    for run in reversed(runs):  # from the end, so that earlier positions hold
        text = text[: run.start()] + _HIDDEN + text[run.end() :]
    return text
