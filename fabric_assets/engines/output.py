"""Reads a notebook's output: its progress for the log, and whether its failure is worth
a retry.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from logging import Logger

from fabric_assets.errors import JobFailed, NotebookError
from fabric_assets.notebook_source.transcript import PRINTED

_HEADER = "Traceback (most recent call last)"

_BATCH_LINES = 50
_EXCEPTION = re.compile(r"(?m)^(?:[\w.]+\.)?([A-Z]\w*)(?::(?: |$)|(?<=Error)$)")
# The same code on the same data raises these again. Any other exception is worth
# another try.
_CODE_ERRORS = re.compile(
    r"(PySpark)?(Assertion|Attribute|File(Exists|NotFound)|IsADirectory"
    r"|Import|Indentation|Index|Key|ModuleNotFound|Name"
    r"|NotImplemented|Recursion|Syntax|Tab|Type|UnboundLocal|UnicodeDecode|Usage|Value"
    r"|ZeroDivision)Error"
    r"|(Analysis|Arithmetic|ArrayIndexOutOfBounds|DateTime|IllegalArgument|NumberFormat|Parse"
    r"|SparkUpgrade|UnsupportedOperation)Exception"
)
# Delta and Spark raise these as plain Java exceptions.
_BROKEN_RULE = re.compile(
    r"\[(DELTA_(?!CONCURRENT)\w+|USER_RAISED_EXCEPTION)\]|NotInMountpoint"
)
# Spark wraps some faults of its machines and storage in the exceptions above.
_PASSING_CAUSES = re.compile(
    r"OutOfMemoryError|ExecutorLostFailure|FetchFailed|(Socket|Connect|Timeout)Exception"
    r"|Connection (reset|refused)|Operation failed: \"[^\"]*\", (429|5\d\d)"
)


def last_traceback(output: str) -> str:
    """The last Python traceback in a log, without its colours."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", output)
    start = text.rfind(_HEADER)
    if start < 0 and (
        found := re.search(r"(?m)^(Syntax|Indentation|Tab|Usage)Error: ", text)
    ):
        start = found.start()  # IPython prints these without a traceback
    return text[start:][:10_000] if start >= 0 else ""


def notebook_failure(
    what: str, traceback: str, fallback: str = "", links: Mapping[str, str] = {}
) -> NotebookError | JobFailed:
    """The error to raise.

    It says `what` failed, then the exception, or else `fallback`.
    """
    last = traceback[max(0, traceback.rfind(_HEADER)) :]
    found = _EXCEPTION.search(last)
    raised = last[found.start(1) :] if found else fallback
    cause = raised.strip().partition("\n")[0][:600]
    is_known = (found and _CODE_ERRORS.fullmatch(found[1])) or _BROKEN_RULE.search(
        raised
    )
    code_is_wrong = is_known and not _PASSING_CAUSES.search(raised)
    error = NotebookError if code_is_wrong else JobFailed
    return error(
        f"{what}: {cause}" if cause else f"{what}.", detail=traceback, links=links
    )


@dataclass
class ProgressLog:
    log: Logger
    _shown: int = 0

    def show(self, entries: Sequence[tuple[str, str]]) -> None:
        """Takes the whole transcript so far, and logs the part that is new."""
        new = entries[self._shown :]
        for kind, group in groupby(new, key=lambda entry: entry[0]):
            lines = [_spelled_out(text) for _, text in group]
            size = _BATCH_LINES if kind == PRINTED else 1
            for start in range(0, len(lines), size):
                batch = lines[start : start + size]
                self._shown += len(batch)
                self.log.info("\n".join(batch))


def _spelled_out(line: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
