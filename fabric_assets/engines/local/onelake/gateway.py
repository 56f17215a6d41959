"""Sees each call from Python to Java, and puts the catalog's names in the place of Fabric's.

Every way to name a table passes here: PySpark of either runtime, `delta.tables`, and a
notebook's own calls through `_jsparkSession`. So no class of theirs is replaced, and
none can be missed.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from py4j.java_gateway import JavaClass, JavaMember

from fabric_assets.engines.local import isolation
from fabric_assets.engines.local.onelake.addresses import Mounts, absolute
from fabric_assets.engines.local.onelake.catalog import (
    SessionCatalog,
    SessionTable,
)
from fabric_assets.engines.local.onelake.folders import why_owned
from fabric_assets.engines.local.onelake.refusal import refuse, unsupported
from fabric_assets.engines.local.onelake.statements import (
    FABRICS_PROPERTY,
    Statements,
    check_is_writable,
)
from fabric_assets.notebook_source.sql import name_parts, quoted

JavaCall = Callable[..., Any]

# Java's methods, by what their first argument is.
_READING_A_TABLE = {
    "table",
    "tableExists",
    "getTable",
    "listColumns",
    "refreshTable",
    "cacheTable",
    "uncacheTable",
    "isCached",
    "recoverPartitions",
}
_WRITING_A_TABLE = {
    "saveAsTable",
    "insertInto",
    "writeTo",
    "toTable",
    "mergeInto",
    "tableName",
    "createTable",
    "createExternalTable",
}
_OF_A_DATABASE = {
    "listTables",
    "databaseExists",
    "getDatabase",
    "setCurrentDatabase",
}
_OF_A_PATH = {
    "load",
    "save",
    "start",
    "location",
    "parquet",
    "csv",
    "json",
    "orc",
    "text",
}
_OF_AN_EXPRESSION = {"expr", "filter"}
_CLONING = {"clone", "cloneAtVersion", "cloneAtTimestamp"}
# After these, a table that was named earlier may have come into being.
_CREATING = {
    "saveAsTable",
    "toTable",
    "createTable",
    "createExternalTable",
    "execute",
    "create",
    "replace",
    "createOrReplace",
    *_CLONING,
}
_HARMLESS_TO_A_TABLE = {
    "toDF",
    "history",
    "detail",
    "as",
    "alias",
    "toString",
    *_CLONING,
}
_LASTING_IN_SPARK = {"addFile", "addArchive", "addJar", "setCheckpointDir"}
_OUTSIDE_FORMATS = re.compile(
    r"(?i)jdbc|kafka|kusto|eventhubs|cosmos\..*|com\.microsoft\..*",
)

_active: list["Gateway | None"] = [None]
_own_work = threading.local()


class Gateway:
    """Translates one notebook's calls to Java, while `watching` lasts."""

    def __init__(self, catalog: SessionCatalog, mounts: Mounts) -> None:
        self._catalog = catalog
        self._mounts = mounts
        self._statements = Statements(catalog, mounts)
        self._to_settle: set[SessionTable] = set()
        # Why a DeltaTable must not be changed, by its Java id.
        self._owned: dict[str, str] = {}
        # Java's ids for the settings that all share.
        self._hadoop_settings: set[str] = set()
        self._undo: list[Callable[[], None]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        _patch_py4j()
        _active[0] = self
        try:
            yield
        finally:
            _active[0] = None
            for undo in reversed(self._undo):
                undo()

    def mount(self, arguments: tuple[Any, ...]) -> None:
        for text in arguments:
            if isinstance(text, str) and "://" in text:
                with _as_own_work():
                    self._mounts.prepare_for(text)

    def call(
        self,
        member: JavaMember,
        original: JavaCall,
        arguments: tuple[Any, ...],
    ) -> Any:
        """Makes one call to Java, with its names and paths translated."""

        def send(*arguments: Any) -> Any:
            with _as_own_work(False):
                self.mount(arguments)
                return original(*arguments)

        try:
            with _as_own_work():
                result = self._translated(member, send, *arguments)
                if member.name in _CREATING:
                    for table in list(self._to_settle):
                        if self._catalog.settle(table):
                            self._to_settle.discard(table)
                return result
        except Exception as error:
            with _as_own_work():
                text = f"{error} {_java_stack_trace(error)}"
            reason = self._mounts.reason_in(text)
            if reason:
                refuse(reason)
            raise

    def _translated(
        self,
        member: JavaMember,
        send: JavaCall,
        *arguments: Any,
    ) -> Any:
        name = member.name
        reason = self._owned.get(member.target_id)
        if reason:
            if name not in _HARMLESS_TO_A_TABLE:
                refuse(reason)
            if name in ("as", "alias"):
                return self._noting_owner(send(*arguments), reason)
        if name in ("forName", "forPath", "isDeltaTable", "convertToDelta"):
            return self._delta_table(name, send, *arguments)
        if arguments and isinstance(arguments[0], str):
            return self._with_text_first(member, send, *arguments)

        if name == "listTables":
            self._catalog.register_all(self._catalog.database([]))
        result = send(*arguments)
        if name == "newSession":
            self._catalog.enter(result)
        elif name == "hadoopConfiguration":
            self._hadoop_settings.add(result._target_id)
        return result

    def _with_text_first(
        self,
        member: JavaMember,
        send: JavaCall,
        text: str,
        *rest: Any,
    ) -> Any:
        name = member.name
        if name == "sql":
            return self._statements.run(
                text,
                lambda statement: send(statement, *rest),
            )
        if name in ("tableExists", "getTable", "listColumns") and rest:
            # A database, then a table.
            known_name, _ = self._statements.known_name(f"{text}.{rest[0]}")
            return send(known_name)
        if name in _READING_A_TABLE:
            known_name, _ = self._statements.known_name(text)
            return send(known_name, *rest)
        if name in _WRITING_A_TABLE or (name in _CLONING and "/" not in text):
            return send(
                self._name_to_write(text),
                *map(self._with_absolute_path, rest),
            )
        if name in _OF_A_DATABASE:
            return self._of_database(name, send, text, *rest)
        if name in _OF_A_PATH or name in _CLONING:
            return send(self._path(member, text), *rest)
        if (
            name == "option"
            and text.lower() == "path"
            and isinstance(rest[0], str)
        ):
            return send(text, self._path(member, rest[0]))
        if name in _OF_AN_EXPRESSION and re.search(r"(?i)\bselect\b", text):
            return send(self._statements.with_known_names(f"({text}\n)"), *rest)
        if name in ("property", "tableProperty"):
            return send(FABRICS_PROPERTY.sub("", text), *rest)

        if name == "jdbc":
            unsupported("a connection through JDBC")
        if name == "format" and _OUTSIDE_FORMATS.fullmatch(text):
            unsupported(f"a connection through {text}")
        if name in _LASTING_IN_SPARK:
            isolation.spent_because.append(f"Spark keeps what {name} gave it")
        is_setter = name.startswith(("set", "unset"))
        if is_setter and member.target_id in self._hadoop_settings:
            self._restore_afterwards(member.container, text)
        return send(text, *rest)

    def _restore_afterwards(self, hadoop_settings: Any, name: str) -> None:
        before = hadoop_settings.get(name)
        if before:
            self._undo.append(partial(hadoop_settings.set, name, before))
        else:
            self._undo.append(partial(hadoop_settings.unset, name))

    def _name_to_write(self, name: str) -> str:
        known_name, table = self._statements.known_name(name)
        if table:
            check_is_writable(table, changes_rows=True)
            self._to_settle.add(table)
        return known_name

    def _with_absolute_path(self, options: Any) -> Any:
        if isinstance(options, dict) and "path" in options:
            return options | {
                "path": absolute(self._catalog.folders, options["path"]),
            }
        return options

    def _of_database(
        self,
        method: str,
        send: JavaCall,
        name: str,
        *rest: Any,
    ) -> Any:
        parts = name_parts(name)
        database = self._catalog.database(parts)
        if method == "listTables":
            self._catalog.register_all(database)
        result = send(quoted(database.name), *rest)
        if method == "setCurrentDatabase":
            self._catalog.use(parts)
        return result

    def _path(self, member: JavaMember, path: str) -> str:
        """Turns a reader's or writer's path into an address.

        Other classes have methods of the same names, whose text is no path.
        """
        if member.target_id.startswith("z:"):  # py4j's mark of a static method
            return path
        kind = member.container.getClass().getName()
        if not re.search(r"(Reader|Writer|DeltaTable\w*)$", kind):
            return path
        if not kind.endswith("Reader"):
            reason = self._why_owned(path)
            if reason:
                refuse(reason)
        return absolute(self._catalog.folders, path)

    def _why_owned(self, path: str) -> str | None:
        """Returns why a path must not be written, or None.

        A `file:` address may be, since our own result cell writes by one.
        """
        if "Tables" not in path or path.startswith(("file:", "/")):
            return None
        return why_owned(self._catalog.folders.path(path))

    def _delta_table(self, method: str, send: JavaCall, *arguments: Any) -> Any:
        has_text_second = len(arguments) >= 2 and isinstance(arguments[1], str)
        if not has_text_second:  # such as Class.forName
            return send(*arguments)
        session, text, *rest = arguments
        if method in ("forPath", "isDeltaTable"):
            result = send(session, absolute(self._catalog.folders, text), *rest)
            reason = self._why_owned(text) if method == "forPath" else None
        else:
            name, table = self._statements.known_name(text)
            result = send(session, name, *rest)
            reason = why_owned(table.folder) if table else None
        return self._noting_owner(result, reason) if reason else result

    def _noting_owner(self, delta_table: Any, reason: str) -> Any:
        self._owned[delta_table._target_id] = reason
        return delta_table


def _java_stack_trace(error: Exception) -> object:
    """Returns Java's frames, whose attribute differs between versions of PySpark."""
    older = getattr(error, "stackTrace", "")
    return getattr(error, "_stackTrace", older)


@contextmanager
def _as_own_work(is_own: bool = True) -> Iterator[None]:
    """Our own calls to Java go straight through."""
    before = getattr(_own_work, "is_on", False)
    _own_work.is_on = is_own
    try:
        yield
    finally:
        _own_work.is_on = before


@cache
def _patch_py4j() -> None:
    call_method = JavaMember.__call__
    construct = JavaClass.__call__

    def watching_gateway() -> Gateway | None:
        return None if getattr(_own_work, "is_on", False) else _active[0]

    def watched_method(member: JavaMember, *arguments: Any) -> Any:
        if gateway := watching_gateway():
            return gateway.call(member, partial(call_method, member), arguments)
        return call_method(member, *arguments)

    def watched_constructor(kind: JavaClass, *arguments: Any) -> Any:
        if gateway := watching_gateway():
            gateway.mount(arguments)
        return construct(kind, *arguments)

    JavaMember.__call__ = watched_method
    JavaClass.__call__ = watched_constructor
