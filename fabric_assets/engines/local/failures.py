"""Turns a notebook's exception into our error: where it was, and why, without Java's frames."""

import re
import sysconfig
import traceback
from pathlib import Path
from types import TracebackType

from fabric_assets.engines.output import notebook_failure
from fabric_assets.errors import FabricAssetsError, SettingsError
from fabric_assets.lakehouse.names import MOUNT
from fabric_assets.notebook_source.redaction import without_secrets

_LONGEST_CAUSE = 600
_MOST_CAUSES = 5  # of one exception, through `from`
# These hold libraries' frames, and ours.
_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    str(Path(__file__).parents[2]),
    "<frozen",
)
_HINTS = {
    "[SCHEMA_NOT_FOUND]": (
        "Git holds no schemas. If Fabric has this one, make its folder in the "
        "local lakehouse's Tables."
    ),
    "ModuleNotFoundError": (
        "If Fabric has this package, name it under `local: {libraries: [...]}` "
        "in fabric-assets.yaml."
    ),
    "NotInMountpointException": (
        f"Spark takes Files/x, abfss:// and file:, and not {MOUNT} or "
        "any other path that starts with a slash."
    ),
}


def explained(
    error: BaseException,
    cell: str,
    place: str = "",
) -> FabricAssetsError:
    """Returns our error for an exception that a cell raised.

    `place` is the file and line to name if no frame of the notebook's tells.
    """
    whole = without_secrets("".join(traceback.format_exception(error)))
    detail = without_secrets(_own_traceback(error))
    if isinstance(error, FabricAssetsError):
        return type(error)(f"{cell}: {error}", detail=error.detail or detail)

    cause = _cause_of(error)
    hints = [
        hint
        for sign, hint in _HINTS.items()
        if sign in f"{type(error).__name__} {error}"
    ]
    kind: type[FabricAssetsError] = type(notebook_failure(cell, whole))
    if MOUNT in cause and not hints:
        kind = SettingsError
        hints.append(
            f"{MOUNT} is not mounted here. It stands for the default lakehouse only at"
            f" the start of a parameter or of text in a cell, as in '{MOUNT}/Files/x'.",
        )
    place = _place_of(error) or place
    parts = [f"{cell}: {cause}"]
    if place:
        parts.append(f"({place})")
    return kind(" ".join(parts + hints), detail=detail)


def last_own_frame(error: BaseException) -> TracebackType | None:
    """The traceback from the notebook's first frame to its last, for the debugger."""
    entries = []
    trace = error.__traceback__
    while trace:
        if _is_the_users(trace.tb_frame.f_code.co_filename):
            entries.append(trace)
        trace = trace.tb_next
    shortened = None
    for entry in reversed(entries):
        shortened = TracebackType(
            shortened,
            entry.tb_frame,
            entry.tb_lasti,
            entry.tb_lineno,
        )
    return shortened


def shown_path(file: str) -> str:
    """Shortens a path that lies below the user's working folder."""
    path = Path(file)
    working_folder = users_folder[0]
    if path.is_relative_to(working_folder):
        return str(path.relative_to(working_folder))
    return file


users_folder = [Path.cwd()]  # a notebook's own working folder is a scratch one


def _is_the_users(file: str) -> bool:
    return not (file.startswith(_NOT_THE_USERS) or "-packages/" in file)


def _place_of(error: BaseException) -> str:
    frames = traceback.extract_tb(last_own_frame(error))
    if frames:
        file = frames[-1].filename
        line = frames[-1].lineno
    elif isinstance(error, SyntaxError) and error.filename:
        file = error.filename
        line = error.lineno
    else:
        return ""
    if Path(file).is_file():
        return f"{shown_path(file)}:{line}"
    return f"{file}, line {line}"


def _cause_of(error: BaseException) -> str:
    """One line, such as `KeyError: 'id'`."""
    name = type(error).__name__
    text = str(error.msg if isinstance(error, SyntaxError) else error).strip()
    java = getattr(error, "java_exception", None)
    if java:
        while java.getCause() and not str(java.getMessage()).startswith(
            "[DELTA_",
        ):
            java = java.getCause()
        name = java.getClass().getSimpleName()
        text = java.getMessage() or ""
    elif "Traceback (most recent call last)" in text:
        # It is that of a task, in a Python process of its own.
        raised = re.findall(r"(?m)^[\w.]+(?:Error|Exception)\b.*", text)
        if raised:
            text = raised[-1]
    line = without_secrets(text).partition("\n")[0][:_LONGEST_CAUSE]
    return f"{name}: {line}" if line else name


def _own_traceback(error: BaseException) -> str:
    pieces: list[str] = []
    cause: BaseException | None = error
    while cause and len(pieces) < _MOST_CAUSES:
        frames = traceback.format_list(
            traceback.extract_tb(last_own_frame(cause)),
        )
        # Spark's message goes on with its query plan, and Java's with its frames.
        is_of_spark = type(cause).__module__.startswith(
            ("pyspark", "py4j", "delta"),
        )
        if is_of_spark:
            ending = [f"{_cause_of(cause)}\n"]
        else:
            ending = traceback.format_exception_only(cause)
        heading = ["Traceback (most recent call last):\n"] if frames else []
        pieces.append("".join([*heading, *frames, *ending]))
        if cause.__cause__ or cause.__suppress_context__:
            cause = cause.__cause__
        else:
            cause = cause.__context__
    return "\nWhile that was being handled:\n\n".join(reversed(pieces))
