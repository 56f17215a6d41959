"""Spark's errors: whose fault they are, and what may be said of them.

They often quote a row.
"""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

ItemT = TypeVar("ItemT")

# Faults of the storage or the machine. Their texts name paths and hosts, never rows.
_OUTSIDE = re.compile(
    r"azurebfs|Abfs\w+Exception|java\.net\.|javax\.net\.|java\.nio\.file\.|FileNotFound|OutOfMemory"
    r"|AccessControl|FileAlreadyExists|ParentNotDirectory|FSError|Interrupted|TaskKilled"
    r"|\[Errno |No space left|Mkdirs failed|Permission denied|Input/output"
    r" error|PATH_NOT_FOUND"
    r"|Job \d+ cancelled|SPARK_JOB_CANCELLED|SparkContext was shut"
    r" down|ExecutorLostFailure",
)
_LONGEST_SUMMARY = 500
_JAVA_CLASS = r"(?:[a-z]\w*\.)+[\w$]*(?:Exception|Error)\b"


def _causes(error: BaseException) -> list[str]:
    """The first line of the error and of each cause, the root cause last."""
    text = f"{type(error).__name__}: {error}".replace(
        "RuntimeError: External error: ",
        "",
    )
    # pyspark leaves the JVM's causes out of the text of the errors that it translates.
    stack = (
        getattr(error, "_stackTrace", None)
        or getattr(error, "stackTrace", None)
        or ""
    )
    later = re.findall(
        r"(?m)^(?:(?:Caused by)?: (.+)|([\w.]+(?:Error|Invalid)\b.*))",
        f"{text}\n{stack}",
    )
    return [
        text.splitlines()[0],
        *(of_java or of_python for of_java, of_python in later),
    ]


def _is_outside(cause: str) -> bool:
    # A quoted value may hold any word.
    return bool(_OUTSIDE.search(re.split("['\"]", cause)[0]))


def is_outside_fault(error: BaseException) -> bool:
    """Whether the storage, the machine or a cancel is to blame, and not what a file holds."""
    return isinstance(error, OSError) or any(map(_is_outside, _causes(error)))


def summary(error: BaseException) -> str:
    """The root cause in one line: in full if it cannot quote a row, else only its kind."""
    causes = _causes(error)
    if is_outside_fault(error):
        return next(filter(_is_outside, reversed(causes)), causes[0])[
            :_LONGEST_SUMMARY
        ]
    kind = re.match(rf"({_JAVA_CLASS}|\w+)(?:: (\[[A-Z_.]+\]))?", causes[-1])
    return (
        " ".join(filter(None, kind.groups())) if kind else type(error).__name__
    )


def safe_traceback(error: BaseException) -> str:
    """Where the error arose, in Python and in the JVM, without any message but the summary."""
    java = re.findall(
        rf"(?m)^(?:\tat [\w.$/<>]+\([\w.: ]+\)$|Caused by: {_JAVA_CLASS})",
        str(error),
    )
    frames = "".join(traceback.format_tb(error.__traceback__))
    cause = summary(error)
    if is_outside_fault(error):
        cause = f"OSError: {cause}"  # which is worth a retry
    return "\n".join(
        [f"Traceback (most recent call last):\n{frames}{cause}", *java],
    )


def failing(
    items: Sequence[ItemT],
    attempt: Callable[[Sequence[ItemT]], object],
) -> Iterator[tuple[ItemT, Exception]]:
    """The items on which `attempt` raises, found by halving.

    An outside fault is raised.
    """
    if not items:
        return
    try:
        attempt(items)
    except Exception as error:
        if is_outside_fault(error):
            raise
        if len(items) == 1:
            yield items[0], error
        else:
            middle = len(items) // 2
            yield from failing(items[:middle], attempt)
            yield from failing(items[middle:], attempt)
