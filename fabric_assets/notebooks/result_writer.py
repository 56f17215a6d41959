"""Writes a notebook's `result` as Parquet, then a report that says what was written.

This file's text is appended to the user's notebook, so it needs nothing but PySpark 3.5 or later.
"""

import json
import re
import secrets
from collections.abc import Iterator
from datetime import date
from typing import Any, cast

from pyspark.sql import DataFrame, SparkSession, types

_DAY = "batch_date"
_VIEW = "fabric_assets_result"
_WRITE_SETTINGS = {
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.parquet.writeLegacyFormat": "false",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.adaptive.enabled": "true",  # without it, a rebalance cannot split a large day
    "spark.sql.maxConcurrentOutputFileWriters": "8",  # else the rows are first sorted by day
}
# What a Delta table holds with no table feature, apart from arrays, maps and structs.
_PLAIN_TYPE = re.compile(
    r"string|(tiny|small|big)?int|float|double|decimal\(\d+,\d+\)|boolean|binary|date|timestamp"
)
_BETTER_TYPES = {"timestamp_ntz": "timestamp", "void": "the type that it should have"}


def write_result(variables: dict[str, Any]) -> None:
    """`variables` are the notebook's globals."""
    token, daily = variables["fabric_assets_run_token"], variables["fabric_assets_daily"]
    execution = f"{token}-{secrets.token_hex(3)}"
    result = variables.get("result")
    schema = problem = None
    if isinstance(result, DataFrame):
        spark, schema = result.sparkSession, result.schema.jsonValue()
        problem = " ".join(_problems(result, daily)) or None
        if not problem:
            _write_rows(result, f"{variables['fabric_assets_table_uri']}/{execution}", daily)
    else:
        spark = SparkSession.builder.getOrCreate()
        problem = (
            "The notebook left no `result`. End it with `result = ` and a Spark DataFrame."
            if result is None
            else f"`result` is a {type(result).__module__}.{type(result).__name__}, not a Spark "
            "DataFrame. Convert it, such as with spark.createDataFrame(result)."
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
    _write_whole(spark, uri, json.dumps(report))


def _as_day(value: object) -> str | None:
    """A notebook may have parsed its parameter into a date under the same name."""
    if isinstance(value, date):
        return value.isoformat()[:10]
    return value if isinstance(value, str) else None


def _problems(result: DataFrame, daily: bool) -> Iterator[str]:
    if result.isStreaming:
        yield "`result` is a stream. Read with spark.read, not spark.readStream."
    kinds = {field.name: field.dataType.simpleString() for field in result.schema}
    if daily and _DAY not in kinds:
        yield f"`result` has no column {_DAY}. Add it, as the date that each row belongs to."
    elif daily and kinds[_DAY] != "date":
        yield f"{_DAY} is of type {kinds[_DAY]}. Cast it to date."
    elif daily and len(kinds) == 1:
        yield f"`result` has no column but {_DAY}. Add the columns to publish."
    yield from _type_problems("", result.schema)


def _type_problems(column: str, kind: types.DataType) -> Iterator[str]:
    if isinstance(kind, types.StructType):
        if not kind.fields:
            yield f"`{column or 'result'}` has no columns. Give it at least one."
        seen = set()
        for field in kind.fields:
            name = f"{column}.{field.name}" if column else field.name
            if field.name.lower() in seen:
                yield f"Two columns are named {name!r}, ignoring case. Drop or rename one."
            seen.add(field.name.lower())
            if not re.fullmatch(r"[^ ,;{}()=\x00-\x1f]+", field.name):
                yield (
                    f"A Delta table cannot have a column named {name!r}. Use alias() to give it "
                    "a name without spaces or any of ,;{}()="
                )
            yield from _type_problems(name, field.dataType)
    elif isinstance(kind, types.ArrayType):
        yield from _type_problems(column, kind.elementType)
    elif isinstance(kind, types.MapType):
        yield from _type_problems(column, kind.keyType)
        yield from _type_problems(column, kind.valueType)
    elif not _PLAIN_TYPE.fullmatch(found := kind.simpleString()):
        yield (
            f"Column {column!r} holds {found}, which a plain Delta table cannot. "
            f"Cast it to {_BETTER_TYPES.get(found, 'a string, a number or an array')}."
        )


def _write_rows(result: DataFrame, uri: str, daily: bool) -> None:
    spark = result.sparkSession
    settings = spark.conf
    before = {name: settings.get(name, None) for name in _WRITE_SETTINGS}
    try:
        for name, value in _WRITE_SETTINGS.items():
            settings.set(name, value)
        # A rebalance gathers a small day into one file, and shares a large one between tasks.
        # It is asked for in SQL, because Spark 3.5's DataFrame.hint cannot name its column.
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


def _write_whole(spark: SparkSession, uri: str, text: str) -> None:
    """The file appears whole or not at all."""
    to_path = cast(Any, spark._jvm).org.apache.hadoop.fs.Path
    path, draft = to_path(uri), to_path(f"{uri}.part")
    system = path.getFileSystem(spark._jsc.hadoopConfiguration())
    stream = system.create(draft, False)
    try:
        stream.write(text.encode())
    finally:
        stream.close()
    if not system.rename(draft, path):
        raise OSError(f"Could not write {uri}")
