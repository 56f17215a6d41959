"""Runs inside a notebook: restores its parameters, and reports its progress, result and end.

`injection` adds this file as text, so it needs only the standard library and, for a
result, PySpark 3.5 or later. The notebook's parameters say which of these is wanted.
"""

import base64
import importlib
import json
import re
import secrets
import sys
import tempfile
import threading
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType

    from fabric_assets.notebook_source.transcript import Transcript
    from fabric_assets.notebook_source.write_watch import WriteWatch

# Within a notebook, the text of redaction.py comes before this file's.
if __name__ != "fabric_assets_helper":
    from fabric_assets.notebook_source.redaction import (
        SECRET_CALLS,
        remember,
        without_secrets,
        without_whole_secrets,
    )

PROGRESS_URI = "fabric_assets_progress_uri"
PROOF_URI = "fabric_assets_proof_uri"
RUN_TOKEN = "fabric_assets_run_token"
# Starts a text parameter that travels as base64.
ENCODED = "fabric-assets:base64:"

_PAUSE_SECONDS = 5  # between writes
_LAST_WRITE_SECONDS = 10
_DAY = "batch_date"
_VIEW = "fabric_assets_result"
_WRITE_SETTINGS = {
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.writeLegacyFormat": "false",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    # Without it, a rebalance cannot split a large day.
    "spark.sql.adaptive.enabled": "true",
    # Else the rows are first sorted by day.
    "spark.sql.maxConcurrentOutputFileWriters": "8",
}
# What a Delta table holds with no table feature, apart from arrays, maps and structs.
_PLAIN_TYPE = re.compile(
    r"string|(tiny|small|big)?int|float|double|decimal\(\d+,\d+\)|boolean|binary|date|timestamp",
)
_BETTER_TYPES = {
    "timestamp_ntz": "timestamp",
    "void": "the type that it should have",
}


class Helper:
    """Follows a notebook from its parameters to its end.

    It is made from the notebook's globals alone, so it can be made again after a restart.
    """

    def __init__(
        self,
        variables: dict[str, Any],
        required: list[str],
        transcript: "Transcript",
        watch_writes: "type[WriteWatch] | None" = None,
    ) -> None:
        for name, value in list(variables.items()):
            if isinstance(value, str) and value.startswith(ENCODED):
                variables[name] = base64.b64decode(
                    value.removeprefix(ENCODED),
                ).decode()
        if any(name not in variables for name in required):
            raise RuntimeError(
                "The notebook lost its parameters, as when %pip restarts Python. "
                "Move that cell above the parameter cell.",
            )
        if not all(variables[name] for name in required):
            raise RuntimeError(
                "The notebook got no parameters, so it would have run on its defaults.",
            )
        self._variables = variables
        self._proof_uri = PROOF_URI in required and variables[PROOF_URI]
        self._owes_result = RUN_TOKEN in required
        self._utils = importlib.import_module("notebookutils")
        uri = variables.get(PROGRESS_URI)
        self.progress = _Progress(transcript, uri, self._utils) if uri else None
        self._watch = (
            watch_writes(variables.get("spark")) if watch_writes else None
        )
        self._watch_for_the_end()
        self._watch_for_secrets()

    @property
    def _both_utils(self) -> tuple[Any, Any]:
        """`notebookutils`, and the same under its older name."""
        return self._utils, getattr(self._utils, "mssparkutils", self._utils)

    def _watch_for_secrets(self) -> None:
        """Notes each secret that the notebook is given.

        Fabric hides a secret in the output that it shows, but not in our copy of that.
        """
        for utils in self._both_utils:
            for name in SECRET_CALLS:
                with suppress(Exception):
                    get_secret = getattr(utils.credentials, name)
                    setattr(utils.credentials, name, _remembering(get_secret))

    def _watch_for_the_end(self) -> None:
        """Hooks into the ways in which a notebook can end early.

        One that calls exit, stops its session or fails never reaches its last cell.
        """
        for utils in self._both_utils:
            with suppress(Exception):
                utils.session.stop = self._finishing_before(utils.session.stop)
            with suppress(Exception):
                utils.notebook.exit = self._finishing(utils.notebook.exit)
        if self.progress:
            with suppress(Exception):
                events = self._variables["get_ipython"]().events
                events.register("post_run_cell", self.progress.flush_if_failed)

    def _finishing(self, leave: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def exit(value: Any) -> Any:
            self.finish(without_whole_secrets(str(value)))
            return leave(value)

        return exit

    def _finishing_before(
        self,
        stop_session: Callable[..., Any],
    ) -> Callable[..., Any]:
        def stop(*args: Any, **options: Any) -> Any:
            # In a `finally` or an `except`, the stop may be all that follows a failure.
            if sys.exc_info()[0] is None:
                self.finish()
            return stop_session(*args, **options)

        return stop

    def unpack(self, bundle: str) -> None:
        """Makes the modules that ship with the notebook importable, on the executors too."""
        path = str(
            Path(tempfile.mkdtemp(), f"fabric_assets_{uuid.uuid4().hex}.zip"),
        )
        sources = json.loads(zlib.decompress(base64.b64decode(bundle)))
        with zipfile.ZipFile(path, "w") as archive:
            for name, source in sources.items():
                archive.writestr(name, source)
        sys.path.insert(0, path)
        self._variables["spark"].sparkContext.addPyFile(path)
        packages = {name.partition("/")[0] for name in sources}
        for name in list(sys.modules):
            if name.partition(".")[0] in packages:
                del sys.modules[name]

    def start_cell(self, name: str) -> None:
        if self.progress:
            self.progress.start_cell(name)

    def finish(self, exit_value: str | None = None) -> None:
        """Writes the result, the proof of the end, and the rest of the output.

        It may be called twice, since one name for exit can lead to the other.
        """
        if self._owes_result:
            _write_result(self._variables, self._utils.fs)
            self._owes_result = False
        if self._proof_uri:
            proof = {
                "exit_value": exit_value,
                "writes": self._watch and self._watch.writes,
            }
            self._utils.fs.put(self._proof_uri, json.dumps(proof), True)
        if self.progress:
            self.progress.flush()


def _remembering(get_secret: Callable[..., Any]) -> Callable[..., Any]:
    def get(*args: Any, **options: Any) -> Any:
        secret = get_secret(*args, **options)
        if secret and isinstance(secret, str):
            remember(secret)
        return secret

    return get


class _Tee:
    def __init__(self, stdout: Any, copy: Callable[[str], None]) -> None:
        self._stdout = stdout
        self._copy = copy

    def write(self, text: str) -> Any:
        written = self._stdout.write(text)
        with suppress(Exception):
            self._copy(text)
        return written

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


class _Progress:
    """Keeps the transcript in a file in the lakehouse.

    No fault here may reach the notebook, and only the notebook's end waits for a write.
    """

    def __init__(self, transcript: "Transcript", uri: str, utils: Any) -> None:
        self._transcript = transcript
        self._uri = uri
        self._utils = utils
        # Fabric may run a job's notebook a second time.
        self._execution = uuid.uuid4().hex
        self._taken = 0  # how many entries the latest write had
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._hurry = threading.Event()

    def flush_if_failed(self, result: Any) -> None:
        if not getattr(result, "success", True):
            self.flush()

    def start_cell(self, name: str) -> None:
        with suppress(Exception):
            # A kernel may give each cell its own.
            if not isinstance(sys.stdout, _Tee):
                sys.stdout = _Tee(sys.stdout, self._printed)
            self._transcript.start_cell(name)
            self._write_soon()

    def flush(self) -> None:
        with suppress(Exception):
            self._transcript.end_line()
            self._hurry.set()
            if thread := self._write_soon():
                thread.join(_LAST_WRITE_SECONDS)
            self._hurry.clear()

    def _printed(self, text: str) -> None:
        self._transcript.write(without_secrets(text))
        self._write_soon()

    def _write_soon(self) -> threading.Thread | None:
        with self._lock:
            if (
                self._thread is None
                and len(self._transcript.entries) > self._taken
            ):
                self._thread = threading.Thread(
                    target=self._write_while_it_grows,
                    daemon=True,
                )
                self._thread.start()
            return self._thread

    def _write_while_it_grows(self) -> None:
        while True:
            with self._lock:
                entries = list(self._transcript.entries)
                if len(entries) == self._taken:
                    self._thread = None
                    return
                self._taken = len(entries)
            content = json.dumps(
                {"execution": self._execution, "entries": entries},
            )
            with suppress(Exception):
                self._utils.fs.put(self._uri, content, True)
            self._hurry.wait(_PAUSE_SECONDS)


def _write_result(variables: dict[str, Any], files: Any) -> None:
    """Writes `result` as Parquet, then a report that says what was written."""
    from pyspark.sql import DataFrame

    token = variables[RUN_TOKEN]
    daily = variables["fabric_assets_daily"]
    execution = f"{token}-{secrets.token_hex(3)}"
    result = variables.get("result")
    schema = None
    if isinstance(result, DataFrame):
        schema = result.schema.jsonValue()
        problem = " ".join(_problems(result, daily)) or None
        if not problem:
            table_uri = variables["fabric_assets_table_uri"]
            _write_rows(result, f"{table_uri}/{execution}", daily)
    elif result is None:
        problem = (
            "The notebook left no `result`. End it with `result = ` and a Spark"
            " DataFrame."
        )
    else:
        problem = (
            f"`result` is a {type(result).__module__}.{type(result).__name__}, not"
            " a Spark DataFrame. Convert it, such as with"
            " spark.createDataFrame(result)."
        )
    report = {
        "run_token": token,
        "execution": execution,
        "first_day": _as_day(variables.get("first_day")),
        "last_day": _as_day(variables.get("last_day")),
        "schema": schema,
        "problem": problem,
    }
    uri = f"{variables['fabric_assets_work_uri']}/result-{execution}.json"
    files.put(f"{uri}.part", json.dumps(report), True)
    # So that the report appears whole or not at all.
    files.mv(f"{uri}.part", uri)


def _as_day(value: object) -> str | None:
    """Returns a day as ISO text.

    A notebook may have parsed its parameter into a date under the same name.
    """
    if isinstance(value, date):
        return value.isoformat()[:10]
    return value if isinstance(value, str) else None


def _problems(result: "DataFrame", daily: bool) -> Iterator[str]:
    if result.isStreaming:
        yield "`result` is a stream. Read with spark.read, not spark.readStream."
    kinds = {
        field.name: field.dataType.simpleString() for field in result.schema
    }
    if daily and _DAY not in kinds:
        yield (
            f"`result` has no column {_DAY}. Add it, as the date that each row"
            " belongs to."
        )
    elif daily and kinds[_DAY] != "date":
        yield f"{_DAY} is of type {kinds[_DAY]}. Cast it to date."
    elif daily and len(kinds) == 1:
        yield f"`result` has no column but {_DAY}. Add the columns to publish."
    yield from _type_problems("", result.schema)


def _type_problems(column: str, kind: "DataType") -> Iterator[str]:
    from pyspark.sql import types

    if isinstance(kind, types.StructType):
        if not kind.fields:
            yield f"`{column or 'result'}` has no columns. Give it at least one."
        seen = set()
        for field in kind.fields:
            name = f"{column}.{field.name}" if column else field.name
            if field.name.lower() in seen:
                yield (
                    f"Two columns are named {name!r}, ignoring case. Drop or rename"
                    " one."
                )
            seen.add(field.name.lower())
            if not re.fullmatch(r"[^ ,;{}()=\x00-\x1f]+", field.name):
                yield (
                    f"A Delta table cannot have a column named {name!r}. Use alias() to"
                    " give it a name without spaces or any of ,;{}()="
                )
            yield from _type_problems(name, field.dataType)
    elif isinstance(kind, types.ArrayType):
        yield from _type_problems(column, kind.elementType)
    elif isinstance(kind, types.MapType):
        yield from _type_problems(column, kind.keyType)
        yield from _type_problems(column, kind.valueType)
    elif not _PLAIN_TYPE.fullmatch(kind.simpleString()):
        type_name = kind.simpleString()
        better_type = _BETTER_TYPES.get(
            type_name,
            "a string, a number or an array",
        )
        yield (
            f"Column {column!r} holds {type_name}, which a plain Delta table cannot. "
            f"Cast it to {better_type}."
        )


def _write_rows(result: "DataFrame", uri: str, daily: bool) -> None:
    spark = result.sparkSession
    settings = spark.conf
    before = {name: settings.get(name, None) for name in _WRITE_SETTINGS}
    try:
        for name, value in _WRITE_SETTINGS.items():
            settings.set(name, value)
        # A rebalance gathers a small day into one file, and shares a large one between
        # tasks. It is asked for in SQL, because Spark 3.5's DataFrame.hint cannot name
        # its column.
        result.createOrReplaceTempView(_VIEW)
        hint = f"REBALANCE({_DAY})" if daily else "REBALANCE"
        writer = spark.sql(f"SELECT /*+ {hint} */ * FROM {_VIEW}").write
        writer.parquet(uri, partitionBy=_DAY if daily else None)
    finally:
        spark.catalog.dropTempView(_VIEW)
        for name, old in before.items():
            if old is None:
                settings.unset(name)
            else:
                settings.set(name, old)
