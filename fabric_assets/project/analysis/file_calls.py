"""What calls of pandas, Polars, DuckDB, pathlib and Python's own file functions read and write.

Each function gives the call's value, or None if the call is not one that it knows.
"""

import posixpath
import re
from typing import Any

import sqlglot
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import TokenType

from fabric_assets.project.analysis.effects import ReadFrom, Recorder, Target
from fabric_assets.project.analysis.spark_calls import record_write
from fabric_assets.project.analysis.values import (
    HOLE,
    Call,
    Unknown,
    listing,
    path_value,
    sources_of,
    text_of,
    with_holes,
)

_IN_A_LAKEHOUSE = re.compile("(file:/*)?(/lakehouse/|abfss:|Files/|Tables/)")
_FORMATS = "csv|parquet|excel|json|ndjson|pickle|feather|ipc|avro|xml|orc|fwf"
_READERS = re.compile(
    f"(read|scan)_({_FORMATS}|delta|table)|ExcelFile|load_workbook|delta_scan",
)
_WRITERS = re.compile(f"(to|write|sink)_({_FORMATS})|ExcelWriter")
_PATH_KEYWORDS = (
    "path",
    "source",
    "file",
    "io",
    "filepath_or_buffer",
    "path_or_buf",
    "filename",
)
_IN_MEMORY = re.compile("BytesIO|StringIO")
_TEMPORARY = f"/tmp/{HOLE}"


def python_path(recorder: Recorder, path: Any) -> Target:
    """Where a path that Python code opens leads.

    Unlike Spark, Python starts a relative path on the machine's own disk.
    """
    text = with_holes(text_of(path))
    is_buffer = isinstance(path, Unknown) and (
        _IN_MEMORY.search(path.path) or path.facts.get("is_open_file")
    )
    may_be_in_a_lakehouse = _IN_A_LAKEHOUSE.match(text) or text.startswith(HOLE)
    if is_buffer or not may_be_in_a_lakehouse:
        return Target(text, is_in_a_lakehouse=False)
    return recorder.path(path)


def data_frame_call(recorder: Recorder, call: Call) -> Unknown | None:
    """Records a call of a reader or writer of pandas, Polars or deltalake."""
    path = call.argument(0, *_PATH_KEYWORDS, "target", "table_or_uri")
    is_column_function = "functions" in call.words or (
        not call.owner and "to_" in call.name
    )
    if path is None or is_column_function:
        return None
    if call.name in (
        "write_delta",
        "write_deltalake",
        "sink_delta",
        "to_delta",
    ):
        sources = call.called.sources | sources_of(call.args[1:], call.options)
        rows = Unknown(
            sources=sources,
            facts={"empty": call.facts.get("empty")},
        )
        # It may be given a DeltaTable, in the place of a path.
        table = path.facts.get("table") if isinstance(path, Unknown) else None
        target = table or python_path(recorder, path)
        record_write(recorder, rows, target, call.options.get("mode"))
        return Unknown()
    if _READERS.fullmatch(call.name):
        paths = path if isinstance(path, list) else [path]
        read = [
            recorder.note("read", python_path(recorder, each)) for each in paths
        ]
        return Unknown(
            "rows",
            sources_of(path).union(*read),
            {"is_open_file": True},
        )
    if _WRITERS.fullmatch(call.name):
        recorder.note(
            "overwrite",
            python_path(recorder, path),
            call.called.sources,
        )
        return Unknown(facts={"is_open_file": True})
    return None


def duckdb_call(recorder: Recorder, call: Call) -> Unknown | None:
    """Records the files that DuckDB's SQL reads and writes, which it names in quotes."""
    is_query = call.name in ("sql", "execute", "query")
    if not (is_query and call.facts.get("module") == "duckdb"):
        return None
    text = with_holes(text_of(call.argument(0, "query")))
    try:
        tokens = sqlglot.tokenize(text.replace(HOLE, "_unknown_"), "duckdb")
    except SqlglotError:
        tokens = []
    if not tokens or text.lstrip().startswith(HOLE):
        recorder.cannot_follow(
            "runs DuckDB on SQL that is put together in a run",
        )
    sources: ReadFrom = call.called.sources
    # Padded, so that each token has two words before it.
    words = ["", "", *(token.text.lower() for token in tokens)]
    for index, token in enumerate(tokens):
        if token.token_type != TokenType.STRING:
            continue
        function, before = words[index : index + 2]
        # As in read_csv('a.csv'), or read_csv(['a.csv']).
        is_in_a_reader = bool(_READERS.match(function)) or function == "("
        is_argument = before in ("(", "[") and is_in_a_reader
        is_path = is_argument or before in ("from", "join", "to")
        value = token.text.replace("_unknown_", HOLE)
        if before == "to":
            recorder.note("overwrite", python_path(recorder, value), sources)
        elif is_path or _IN_A_LAKEHOUSE.match(value):
            sources |= recorder.note("read", python_path(recorder, value))
    return Unknown("rows", sources, {"module": "duckdb"})


def standard_library_call(recorder: Recorder, call: Call) -> Any:
    """Records a call of `open`, `os`, `shutil`, `glob`, `tempfile` or `pathlib`."""
    first = call.argument(0, "file", "path", "src", "pathname")
    match call.owner, call.name:
        case "" | "io" | "gzip" | "codecs", "open":
            return _open(recorder, first, call.argument(1, "mode"))
        case _, "Path" | "PurePath" | "PurePosixPath":
            return path_value(posixpath.join("", *map(text_of, call.args)))
        case "tempfile", _:
            return Unknown(facts={"text": _TEMPORARY, "is_temporary": True})
        case ("os", "listdir" | "walk" | "scandir") | (
            "glob",
            "glob" | "iglob",
        ):
            recorder.note("read", python_path(recorder, first))
            if call.owner == "glob":  # only it gives whole paths
                return listing(re.sub(r"[*?].*", HOLE, text_of(first)))
            return Unknown()
        case ("os", "remove" | "unlink" | "rmdir") | ("shutil", "rmtree"):
            recorder.note("drop", python_path(recorder, first))
        case ("os", "rename" | "replace") | ("shutil", "move"):
            _move(recorder, first, call.argument(1, "dst"))
        case "shutil", "copy" | "copy2" | "copyfile" | "copytree":
            sources = recorder.note("read", python_path(recorder, first))
            recorder.note(
                "overwrite",
                python_path(recorder, call.argument(1, "dst")),
                sources,
            )
        case _ if "file" in call.facts:
            return _path_method(recorder, call, call.facts["file"])
    return None


def _path_method(recorder: Recorder, call: Call, path: str) -> Any:
    """Records a call of a method of the `pathlib.Path` at `path`."""
    match call.name:
        case "joinpath":
            return path_value(posixpath.join(path, *map(text_of, call.args)))
        case "resolve" | "absolute" | "as_posix" | "expanduser":
            return path_value(path)
        case "open":
            return _open(recorder, path, call.argument(0, "mode"))
        case "read_text" | "read_bytes":
            return Unknown(
                "rows",
                recorder.note("read", python_path(recorder, path)),
            )
        case "glob" | "rglob" | "iterdir":
            recorder.note("read", python_path(recorder, path))
            return listing(f"{path}/{HOLE}")
        case "write_text" | "write_bytes":
            recorder.note(
                "overwrite",
                python_path(recorder, path),
                sources_of(call.args),
            )
        case "unlink" | "rmdir":
            recorder.note("drop", python_path(recorder, path))
        case "rename" | "replace" if len(call.args) == 1:
            _move(recorder, path, call.args[0])
    return Unknown()


def _open(recorder: Recorder, path: Any, mode: Any) -> Unknown:
    target = python_path(recorder, path)
    letters = text_of(mode or "r")
    sources: ReadFrom = frozenset()
    if letters.startswith("r"):
        sources = recorder.note("read", target)
    else:
        recorder.note(
            "append" if letters.startswith("a") else "overwrite",
            target,
        )
    return Unknown("rows", sources, {"is_open_file": True})


def _move(recorder: Recorder, source: Any, destination: Any) -> None:
    recorder.note("overwrite", python_path(recorder, destination))
    recorder.note("drop", python_path(recorder, source))
