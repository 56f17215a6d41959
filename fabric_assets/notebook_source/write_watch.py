"""Runs inside a notebook, and notes each write to a table and whether it finished.

A Delta log cannot tell that: a merge that changes nothing leaves no version, and
neither does a write whose error the notebook caught. On Fabric this file is added to
the notebook as text, so it needs only the standard library.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# What a write is aimed at: ("name", "silver.orders"), ("path", "Tables/x") or ("sql", a
# statement).
Aim = tuple[str, str]

_AIM = "_fabric_assets_aim"
_MAY_WRITE = re.compile(
    r"(?i)\b(insert|merge|update|delete|truncate|create|replace|refresh|use)\b"
)
# Comments and quoted names are matched too, so that a quote within them starts no text.
_SQL_PIECE = re.compile(
    r"""(?s)(`[^`]*`)|--[^\n]*|/\*.*?\*/|('(?:\\.|[^'])*'|"(?:\\.|[^"])*")"""
)


def _without_texts(sql: str) -> str:
    """A statement's texts may be secrets or data, and do not say where it writes."""
    return _SQL_PIECE.sub(lambda piece: piece[1] or ("''" if piece[2] else " "), sql)


class WriteWatch:
    def __init__(self, spark: Any) -> None:
        self._outcomes: dict[Aim, bool] = {}
        self._originals: list[tuple[Any, str, Any]] = []
        watchers = [self._watch_deltalake, self._watch_polars]
        if spark is not None:
            watchers += [
                functools.partial(self._watch_spark, spark),
                self._watch_delta_tables,
            ]
        for watch in watchers:
            with suppress(Exception):  # a library that is not there writes nothing
                watch()

    @property
    def writes(self) -> list[tuple[str, str, bool]]:
        """Each aim, with whether the last write at it finished. The latest is last."""
        return [
            (*aim, has_finished) for aim, has_finished in list(self._outcomes.items())
        ]

    def stop(self) -> None:
        for owner, name, original in reversed(self._originals):
            setattr(owner, name, original)

    def _watch_spark(self, spark: Any) -> None:
        def of_sql(given: dict[str, Any]) -> Aim | None:
            sql = given["sqlQuery"]
            return ("sql", _without_texts(sql)) if _MAY_WRITE.search(sql) else None

        self._note(type(spark), "sql", of_sql)
        rows = spark.range(0)
        writer = type(rows.write)
        self._note(writer, "saveAsTable", lambda given: ("name", given["name"]))
        self._note(writer, "insertInto", lambda given: ("name", given["tableName"]))
        self._note(writer, "save", _path_aim)

        table_writer = type(rows.writeTo("any"))
        self._pass_on(type(rows), "writeTo", lambda given: ("name", given["table"]))
        for name in ("append", "overwrite", "overwritePartitions"):
            self._note(table_writer, name, _own_aim)
        for name in ("create", "replace", "createOrReplace"):
            self._note(table_writer, name, _own_aim)

        stream_writer = importlib.import_module(
            "pyspark.sql.streaming"
        ).DataStreamWriter
        self._note(stream_writer, "toTable", lambda given: ("name", given["tableName"]))
        self._note(stream_writer, "start", _path_aim)

    def _watch_delta_tables(self) -> None:
        delta = importlib.import_module("delta.tables")
        table = delta.DeltaTable
        merge = delta.DeltaMergeBuilder
        self._pass_on(
            table, "forName", lambda given: ("name", list(given.values())[-1])
        )
        self._pass_on(table, "forPath", _path_aim)
        for name in ("alias", "merge"):
            self._pass_on(table, name, _own_aim)
        for name in [name for name in vars(merge) if name.startswith(("when", "with"))]:
            self._pass_on(merge, name, _own_aim)
        self._note(table, "update", _own_aim)
        self._note(table, "delete", _own_aim)
        self._note(merge, "execute", _own_aim)

    def _watch_deltalake(self) -> None:
        deltalake = importlib.import_module("deltalake")
        self._note(
            deltalake,
            "write_deltalake",
            lambda given: _table_aim(given["table_or_uri"]),
        )
        self._pass_on(
            deltalake.DeltaTable, "merge", lambda given: _table_aim(given["self"])
        )
        for name in ("update", "delete"):
            self._note(
                deltalake.DeltaTable, name, lambda given: _table_aim(given["self"])
            )
        self._note(
            importlib.import_module("deltalake.table").TableMerger, "execute", _own_aim
        )

    def _watch_polars(self) -> None:
        """It may write without deltalake. A merge only gives deltalake's builder."""

        def of_target(given: dict[str, Any]) -> Aim | None:
            return None if given.get("mode") == "merge" else _table_aim(given["target"])

        polars = importlib.import_module("polars")
        self._note(polars.DataFrame, "write_delta", of_target)
        self._note(polars.LazyFrame, "sink_delta", of_target)

    def _note(
        self, owner: Any, name: str, aim_of: Callable[[dict[str, Any]], Aim | None]
    ) -> None:
        """Watches a function that writes."""

        def around(aim: Aim, call: Callable[[], Any]) -> Any:
            self._outcomes.pop(aim, None)
            self._outcomes[aim] = False
            result = call()
            self._outcomes[aim] = True
            return result

        self._wrap(owner, name, aim_of, around)

    def _pass_on(
        self, owner: Any, name: str, aim_of: Callable[[dict[str, Any]], Aim]
    ) -> None:
        """Has a function mark the builder that it gives with the table that it is for."""

        def around(aim: Aim, call: Callable[[], Any]) -> Any:
            builder = call()
            with suppress(Exception):
                vars(builder)[_AIM] = aim
            return builder

        self._wrap(owner, name, aim_of, around)

    def _wrap(
        self,
        owner: Any,
        name: str,
        aim_of: Callable[[dict[str, Any]], Aim | None],
        around: Callable[[Aim, Callable[[], Any]], Any],
    ) -> None:
        original = inspect.getattr_static(owner, name)
        function = getattr(original, "__func__", original)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            aim = None
            with suppress(Exception):  # then the call itself says what is wrong with it
                aim = aim_of(signature.bind(*args, **kwargs).arguments)
            call = functools.partial(function, *args, **kwargs)
            return around((aim[0], str(aim[1])), call) if aim else call()

        self._originals.append((owner, name, original))
        is_decorated = isinstance(original, classmethod | staticmethod)
        setattr(owner, name, type(original)(watched) if is_decorated else watched)


def _path_aim(given: dict[str, Any]) -> Aim:
    """An address's query may hold a signature."""
    return "path", str(given.get("path") or "").partition("?")[0]


def _table_aim(table: Any) -> Aim:
    """`table` is a path, or a table of deltalake."""
    return "path", str(getattr(table, "table_uri", table)).partition("?")[0]


def _own_aim(given: dict[str, Any]) -> Aim:
    """An empty name stands for a table that is not known."""
    aim: Aim = vars(given["self"]).get(_AIM, ("name", ""))
    return aim
