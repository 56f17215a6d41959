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
# Tells the aim from a call's arguments, by name. None if the call writes nothing.
AimReader = Callable[[dict[str, Any]], Aim | None]

_AIM = "_fabric_assets_aim"
_MAY_WRITE = re.compile(
    r"(?i)\b(insert|merge|update|delete|truncate|create|replace|refresh|use)\b",
)
# Comments and quoted names are matched too, so that a quote within them starts no text.
_SQL_PIECE = re.compile(
    r"""(?s)(`[^`]*`)|--[^\n]*|/\*.*?\*/|('(?:\\.|[^'])*'|"(?:\\.|[^"])*")""",
)


def _without_texts(sql: str) -> str:
    """Empties a statement's string literals, and drops its comments.

    They may be secrets or data, and do not say where it writes.
    """

    def replacement(piece: re.Match[str]) -> str:
        quoted_name, literal = piece.groups()
        if quoted_name:
            return quoted_name
        return "''" if literal else " "

    return _SQL_PIECE.sub(replacement, sql)


class WriteWatch:
    """Wraps the functions that write, in Spark, Delta, deltalake and Polars."""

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
            # A library that is not there writes nothing.
            with suppress(Exception):
                watch()

    @property
    def writes(self) -> list[tuple[str, str, bool]]:
        """Each aim, with whether the last write at it finished. The latest is last."""
        return [
            (*aim, has_finished)
            for aim, has_finished in list(self._outcomes.items())
        ]

    def stop(self) -> None:
        """Puts the original functions back."""
        for owner, name, original in reversed(self._originals):
            setattr(owner, name, original)

    def _watch_spark(self, spark: Any) -> None:
        self._note(type(spark), "sql", _sql_aim)

        frame = spark.range(0)
        writer = type(frame.write)
        self._note(writer, "saveAsTable", _name_aim("name"))
        self._note(writer, "insertInto", _name_aim("tableName"))
        self._note(writer, "save", _path_aim)

        table_writer = type(frame.writeTo("any"))
        self._pass_on(type(frame), "writeTo", _name_aim("table"))
        for name in ("append", "overwrite", "overwritePartitions"):
            self._note(table_writer, name, _builder_aim)
        for name in ("create", "replace", "createOrReplace"):
            self._note(table_writer, name, _builder_aim)

        streaming = importlib.import_module("pyspark.sql.streaming")
        stream_writer = streaming.DataStreamWriter
        self._note(stream_writer, "toTable", _name_aim("tableName"))
        self._note(stream_writer, "start", _path_aim)

    def _watch_delta_tables(self) -> None:
        def of_last_argument(arguments: dict[str, Any]) -> Aim:
            *_, table_name = arguments.values()
            return "name", table_name

        delta = importlib.import_module("delta.tables")
        table = delta.DeltaTable
        merge = delta.DeltaMergeBuilder
        self._pass_on(table, "forName", of_last_argument)
        self._pass_on(table, "forPath", _path_aim)
        for name in ("alias", "merge"):
            self._pass_on(table, name, _builder_aim)
        for name in list(vars(merge)):
            if name.startswith(("when", "with")):
                self._pass_on(merge, name, _builder_aim)
        self._note(table, "update", _builder_aim)
        self._note(table, "delete", _builder_aim)
        self._note(merge, "execute", _builder_aim)

    def _watch_deltalake(self) -> None:
        def of_argument(arguments: dict[str, Any]) -> Aim:
            return _table_aim(arguments["table_or_uri"])

        def of_self(arguments: dict[str, Any]) -> Aim:
            return _table_aim(arguments["self"])

        deltalake = importlib.import_module("deltalake")
        self._note(deltalake, "write_deltalake", of_argument)
        table = deltalake.DeltaTable
        self._pass_on(table, "merge", of_self)
        self._note(table, "update", of_self)
        self._note(table, "delete", of_self)
        merger = importlib.import_module("deltalake.table").TableMerger
        self._note(merger, "execute", _builder_aim)

    def _watch_polars(self) -> None:
        """Watches Polars, which may write without deltalake.

        Its merge writes nothing itself: it only returns deltalake's builder.
        """

        def of_target(arguments: dict[str, Any]) -> Aim | None:
            if arguments.get("mode") == "merge":
                return None
            return _table_aim(arguments["target"])

        polars = importlib.import_module("polars")
        self._note(polars.DataFrame, "write_delta", of_target)
        self._note(polars.LazyFrame, "sink_delta", of_target)

    def _note(self, owner: Any, name: str, aim_of: AimReader) -> None:
        """Watches a function that writes."""

        def around(aim: Aim, call: Callable[[], Any]) -> Any:
            self._outcomes.pop(aim, None)  # so that the latest is last
            self._outcomes[aim] = False
            result = call()
            self._outcomes[aim] = True
            return result

        self._wrap(owner, name, aim_of, around)

    def _pass_on(self, owner: Any, name: str, aim_of: AimReader) -> None:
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
        aim_of: AimReader,
        around: Callable[[Aim, Callable[[], Any]], Any],
    ) -> None:
        original = inspect.getattr_static(owner, name)
        function = getattr(original, "__func__", original)
        signature = inspect.signature(function)

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            aim = None
            # Then the call itself says what is wrong with it.
            with suppress(Exception):
                aim = aim_of(signature.bind(*args, **kwargs).arguments)
            call = functools.partial(function, *args, **kwargs)
            if not aim:
                return call()
            kind, target = aim
            return around((kind, str(target)), call)

        self._originals.append((owner, name, original))
        if isinstance(original, classmethod | staticmethod):
            decorator = type(original)
            setattr(owner, name, decorator(watched))
        else:
            setattr(owner, name, watched)


def _path_aim(arguments: dict[str, Any]) -> Aim:
    return _address_aim(arguments.get("path") or "")


def _table_aim(table: Any) -> Aim:
    """Returns the aim for a path, or for a table of deltalake."""
    return _address_aim(getattr(table, "table_uri", table))


def _address_aim(address: object) -> Aim:
    """Returns the aim for an address, without its query, which may hold a signature."""
    path, _, _ = str(address).partition("?")
    return "path", path


def _name_aim(parameter: str) -> AimReader:
    """Returns a function that takes the table's name from this parameter of a call."""
    return lambda arguments: ("name", arguments[parameter])


def _sql_aim(arguments: dict[str, Any]) -> Aim | None:
    sql = arguments["sqlQuery"]
    if not _MAY_WRITE.search(sql):
        return None
    return "sql", _without_texts(sql)


def _builder_aim(arguments: dict[str, Any]) -> Aim:
    """Returns the aim with which a builder was marked.

    An empty name stands for a table that is not known.
    """
    aim: Aim = vars(arguments["self"]).get(_AIM, ("name", ""))
    return aim
