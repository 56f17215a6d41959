"""What calls of PySpark and of Delta's Python API read and write.

Each function gives the call's value, or None if the call is not one that it knows.
"""

import re
from typing import Any

from fabric_assets.project.analysis.effects import (
    EffectKind,
    ReadFrom,
    Recorder,
    Target,
    TemporaryView,
)
from fabric_assets.project.analysis.sql_effects import note_location, record_sql
from fabric_assets.project.analysis.values import (
    HOLE,
    Call,
    Unknown,
    is_known,
    sources_of,
    text_of,
)

_FILE_METHODS = (
    "load",
    "save",
    "start",
    "csv",
    "json",
    "parquet",
    "orc",
    "text",
    "xml",
    "delta",
)
_OPTION_METHODS = (
    "mode",
    "format",
    "option",
    "options",
    "partitionBy",
    "schema",
)
_V2_MODES = {
    "create": "overwrite",
    "createOrReplace": "overwrite",
    "replace": "overwrite",
    "overwrite": "overwrite",
    "overwritePartitions": "overwrite",
    "append": "append",
}
_BUILDERS: dict[str, EffectKind] = {
    "create": "declare",
    "createIfNotExists": "declare",
    "createOrReplace": "redeclare",
    "replace": "redeclare",
}
_SESSION = re.compile("(?i)spark|session|getOrCreate|sqlContext")
_NEVER_TRUE = re.compile(r"(?i)1\s*=\s*[02]|0\s*=\s*1|false")
_CONNECTORS = (
    "jdbc",
    "noop",
    "kafka",
    "eventhubs",
)  # formats that are not files


def session_call(recorder: Recorder, call: Call) -> Unknown | None:
    """Records a call of `spark.sql` or `spark.table`, or one that makes a temporary view."""
    query = call.argument(0, "sqlQuery") if call.name == "sql" else None
    if isinstance(query, str | Unknown):
        text = text_of(query)
        for key, value in call.options.items():
            stand_in = "(SELECT 1)" if isinstance(value, Unknown) else HOLE
            text = text.replace(f"{{{key}}}", stand_in)
        return Unknown(
            "rows",
            record_sql(recorder, text) | sources_of(call.options),
        )
    if call.name == "table" and (
        _side(call) == "read" or _SESSION.search(call.owner)
    ):
        name = call.argument(0, "tableName")
        view = recorder.view_named(name)
        whole = view.table if view else recorder.table(name)
        return Unknown(
            "rows",
            recorder.read_table(name),
            {"whole_table": whole},
        )
    if call.name == "createDataFrame":
        data = call.argument(0, "data")
        is_empty = data == [] or "emptyRDD" in getattr(data, "path", "")
        return Unknown("rows", sources_of(data), {"empty": is_empty})
    if re.fullmatch("create.*TempView|registerTempTable", call.name):
        view = TemporaryView(call.called.sources, call.facts.get("whole_table"))
        recorder.views[text_of(call.argument(0, "name")).lower()] = view
    elif call.name == "setCurrentDatabase":
        record_sql(recorder, f"USE {text_of(call.argument(0, 'dbName'))}")
    return None


def reader_or_writer_call(recorder: Recorder, call: Call) -> Unknown | None:
    """Follows a call on the builders behind `spark.read`, `rows.write` and `rows.writeTo`."""
    side = _side(call)
    if call.name == "writeTo":
        facts = {
            **call.facts,
            "side": "table",
            "name": call.argument(0, "table"),
        }
        return Unknown("writer", call.called.sources, facts)
    if side == "table" and call.name in _V2_MODES:
        target = recorder.table(call.facts["name"])
        record_write(recorder, call.called, target, _V2_MODES[call.name])
    elif side and call.name in _OPTION_METHODS:
        settings: dict[str, Any] = {
            call.name: call.argument(0, "saveMode", "source"),
        }
        if call.name == "option":
            settings = {
                text_of(call.argument(0, "key")).lower(): call.argument(
                    1,
                    "value",
                ),
            }
        facts = {**call.facts, **settings, **call.options, "side": side}
        if "writeStream" in call.words:
            facts["mode"] = "append"
        return Unknown("builder", call.called.sources, facts)
    elif call.name in ("saveAsTable", "toTable", "insertInto"):
        _save_as_table(recorder, call)
    elif side in ("read", "write") and call.name in _FILE_METHODS:
        return _by_path(recorder, call, side)
    return None


def _side(call: Call) -> str | None:
    """The builder that a call is on: "read", "write", "table" for `writeTo`, or None."""
    if side := call.facts.get("side"):
        return str(side)
    for side in ("write", "read"):
        if side in call.words or f"{side}Stream" in call.words:
            return side
    return None


def _save_as_table(recorder: Recorder, call: Call) -> None:
    table = recorder.table(call.argument(0, "name", "tableName"))
    mode = call.facts.get("mode")
    if call.name == "saveAsTable":
        mode = call.argument(2, "mode") or mode
    elif call.name == "insertInto" and call.argument(1, "overwrite") is True:
        mode = "overwrite"
    if not mode and call.name != "saveAsTable":
        mode = "append"
    record_write(recorder, call.called, table, mode)
    if path := call.options.get("path") or call.facts.get("path"):
        note_location(recorder, table, text_of(path))


def _by_path(recorder: Recorder, call: Call, side: str) -> Unknown | None:
    """Records a read or a write of files, as by `spark.read.csv` or `rows.write.save`."""
    takes_format = call.name in ("load", "save", "start")
    given_format = call.argument(1, "format") if takes_format else None
    file_format = text_of(given_format or call.facts.get("format"))
    path = call.argument(0, "path") or call.facts.get("path")

    is_connector = "." in file_format or file_format in _CONNECTORS
    # `spark.read.json` also takes rows that are in memory.
    origin = getattr(path, "path", "")
    is_of_rows = "rdd" in origin or "parallelize" in origin
    if is_connector or is_of_rows or (path is None and call.name == "start"):
        return Unknown("rows")

    paths = path if isinstance(path, list) else [path]
    if call.name == "parquet" and side == "read":
        paths = [*paths, *call.args[1:]]
    targets = list(map(recorder.path, paths))
    if side == "read":
        sources: ReadFrom = frozenset()
        for target in targets:
            sources |= recorder.note("read", target)
        whole_table = targets[0] if len(targets) == 1 else None
        return Unknown("rows", sources, {"whole_table": whole_table})

    mode_position = 2 if takes_format else 1
    mode = call.argument(mode_position, "mode") or call.facts.get("mode")
    for target in targets:
        record_write(recorder, call.called, target, mode)
    return None


def record_write(
    recorder: Recorder,
    rows: Unknown,
    target: Target,
    mode: Any,
) -> None:
    """Records a write of these rows in a Spark save mode, such as `append`.

    A mode that only a run would tell is taken for an append, which is the least safe.
    """
    mode = str(mode).lower() if is_known(mode) else "append"
    kinds: dict[str, EffectKind] = {
        "append": "append",
        "ignore": "declare",
        "merge": "merge",
    }
    kind = kinds.get(mode, "overwrite")
    if rows.facts.get("empty"):
        kind = "redeclare" if mode == "overwrite" else "declare"
    recorder.note(kind, target, rows.sources)


def gives_no_rows(call: Call) -> bool:
    """Whether the call's result has only columns, as `rows.limit(0)` has."""
    first = call.argument(0)
    if call.name in ("limit", "head"):
        return isinstance(first, int) and first == 0
    if call.name in ("where", "filter") and _NEVER_TRUE.fullmatch(
        text_of(first),
    ):
        return True
    was_empty = bool(call.facts.get("empty"))
    return call.name == "clear" or (
        was_empty and not call.name.startswith(("union", "join"))
    )


def delta_call(recorder: Recorder, call: Call) -> Unknown | None:
    """Records a call on a `DeltaTable`, of delta-spark or of deltalake."""
    if call.name == "forName":
        return _delta_table(recorder.table(call.argument(1, "tableOrViewName")))
    if call.name == "forPath":
        return _delta_table(recorder.path(call.argument(1, "path")))
    if call.name == "DeltaTable":
        return _delta_table(recorder.path(call.argument(0, "table_uri")))
    if call.owner == "DeltaTable" and call.name in _BUILDERS:
        return Unknown("delta", facts={"kind": _BUILDERS[call.name]})

    table = call.facts.get("table")
    if "kind" in call.facts and call.name in ("tableName", "location"):
        given = call.argument(0, "identifier", "location")
        target = (
            recorder.table(given)
            if call.name == "tableName"
            else recorder.path(given)
        )
        return Unknown("delta", facts={**call.facts, "table": table or target})
    if table is None:
        return None
    if call.name == "toDF" or call.name.startswith("to_"):
        return Unknown(
            "rows",
            recorder.note("read", table),
            {"whole_table": table},
        )
    if call.name == "merge":
        sources = sources_of(call.args, call.options)
        return Unknown("delta", sources, {**call.facts, "kind": "merge"})
    if call.name == "execute":
        recorder.note(
            call.facts.get("kind", "merge"),
            table,
            call.called.sources,
        )
    elif call.name in ("vacuum", "optimize", "compact"):
        recorder.note("maintain", table)
    elif call.name.startswith("restore"):
        recorder.note("restore", table)
    elif call.name == "update":
        recorder.note("update", table)
    elif call.name == "delete":
        has_condition = call.argument(0, "condition", "predicate") is not None
        recorder.note("delete" if has_condition else "empty", table)
    return Unknown() if call.name in ("history", "detail") else None


def _delta_table(target: Target) -> Unknown:
    return Unknown("delta", facts={"table": target})
