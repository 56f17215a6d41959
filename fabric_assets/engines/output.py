"""Reads a notebook's output: its progress for the log, and whether its failure is worth a retry."""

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
    r"|SparkUpgrade|UnsupportedOperation)Exception",
)
# Delta and Spark raise these as plain Java exceptions.
_BROKEN_RULE = re.compile(
    r"\[(DELTA_(?!CONCURRENT)\w+|USER_RAISED_EXCEPTION)\]|NotInMountpoint",
)
# Spark wraps some faults of its machines and storage in the exceptions above.
_PASSING_CAUSES = re.compile(
    r"OutOfMemoryError|ExecutorLostFailure|FetchFailed|(Socket|Connect|Timeout)Exception"
    r"|Connection (reset|refused)|Operation failed: \"[^\"]*\", (429|5\d\d)",
)
_LONGEST_TRACEBACK = 10_000  # characters
_LONGEST_CAUSE = 600
# IPython prints these without a traceback.
_BARE_ERROR = re.compile(r"(?m)^(Syntax|Indentation|Tab|Usage)Error: ")


def last_traceback(output: str) -> str:
    """Returns the last Python traceback in a log, without its colours."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", output)
    start = text.rfind(_HEADER)
    if start < 0:
        bare_error = _BARE_ERROR.search(text)
        if not bare_error:
            return ""
        start = bare_error.start()
    return text[start : start + _LONGEST_TRACEBACK]


def notebook_failure(
    what: str,
    traceback: str,
    fallback: str = "",
    links: Mapping[str, str] = {},
) -> NotebookError | JobFailed:
    """Returns the error to raise: NotebookError if the code is wrong, else JobFailed.

    It says `what` failed, then the exception, or else `fallback`.
    """
    start = max(0, traceback.rfind(_HEADER))
    last = traceback[start:]
    exception = _EXCEPTION.search(last)
    raised = last[exception.start(1) :] if exception else fallback

    first_line, _, _ = raised.strip().partition("\n")
    cause = first_line[:_LONGEST_CAUSE]
    message = f"{what}: {cause}" if cause else f"{what}."

    is_code_error = exception and _CODE_ERRORS.fullmatch(exception[1])
    would_recur = is_code_error or _BROKEN_RULE.search(raised)
    if would_recur and not _PASSING_CAUSES.search(raised):
        return NotebookError(message, detail=traceback, links=links)
    return JobFailed(message, detail=traceback, links=links)


@dataclass
class ProgressLog:
    """Logs a notebook's transcript as it grows, each line once."""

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
    """Writes each character that cannot be printed as its escape."""
    return "".join(
        char if char.isprintable() else repr(char)[1:-1] for char in line
    )
