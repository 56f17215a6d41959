"""Gives Spark a statement with names that its catalog knows.

Nothing else in it is changed.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from pyspark.errors import AnalysisException

from fabric_assets.engines.local.onelake import lake_views
from fabric_assets.engines.local.onelake.addresses import Mounts, absolute
from fabric_assets.engines.local.onelake.catalog import (
    Database,
    SessionCatalog,
    SessionTable,
)
from fabric_assets.engines.local.onelake.folders import (
    LAKE_VIEW,
    properties_of,
    refuse_if_owned,
)
from fabric_assets.notebook_source import sql
from fabric_assets.notebook_source.sql import (
    NAME,
    Token,
    literal,
    name_parts,
    quoted,
)

SendSql = Callable[[str], Any]  # runs a statement with the caller's parameters

_FILE_FORMATS = (
    "delta",
    "parquet",
    "csv",
    "json",
    "orc",
    "text",
    "avro",
    "binaryfile",
)
_SCHEMA = "(schema|database|namespace)"
_CHANGING_ROWS = ("insert", "merge", "update", "delete", "truncate")
_CHANGING = (
    "create",
    "replace",
    "drop",
    "alter",
    "restore",
    "vacuum",
    "optimize",
    "reorg",
    "convert",
    "comment",
    "fsck",
)
# Only Microsoft's Delta knows this property, and it changes only the order within
# files.
FABRICS_PROPERTY = re.compile(r"(?i)^(['\"`]?)delta\.(?=parquet\.vorder\.)")


@dataclass
class _Rewritten:
    text: str
    # In the order in which they are named.
    tables: list[SessionTable] = field(default_factory=list)
    target: SessionTable | None = None  # the one that it changes
    database: Database | None = None  # of a statement such as CREATE SCHEMA
    namespace: Sequence[str] = ()  # that, as it was written


class Statements:
    """Rewrites and runs a notebook's SQL, and keeps the folders in step with it."""

    def __init__(self, catalog: SessionCatalog, mounts: Mounts) -> None:
        self._catalog = catalog
        self._mounts = mounts
        catalog.rewrite = self.with_known_names

    def known_name(self, name: str) -> tuple[str, SessionTable | None]:
        """Returns a table's name as Spark's catalog knows it, and the table."""
        if not re.fullmatch(NAME, name.strip()):
            return name, None  # for Spark's own error
        parts = name_parts(name)
        if _is_path(parts):
            file_format, path = parts
            address = absolute(self._catalog.folders, path)
            return f"{file_format}.{quoted(address)}", None
        table = self._catalog.table(parts)
        if table is None or len(parts) == 1:
            return name, table
        return _spelled(table, parts), table

    def with_known_names(self, query: str) -> str:
        return self._rewrite(query, sql.tokens_of(query)).text

    def run(self, text: str, send: SendSql) -> Any:
        """Runs one of the notebook's statements through `send`, and returns its rows."""
        text = self._with_names_filled_in(text, send)
        tokens = sql.tokens_of(text)
        beginning = sql.beginning_of(tokens)
        if lake_views.is_about_one(beginning):
            return lake_views.run(text, tokens, self._catalog, self.run, send)
        if beginning.startswith("execute immediate ") and tokens[2].is_text:
            return self._run_immediate(text, tokens[2], send)
        if re.match(f"show {_SCHEMA}s ", beginning):
            return send(self._schema_listing(tokens))
        if beginning.startswith("explain "):
            has_mode = re.match(
                "explain (extended|formatted|cost|codegen) ",
                beginning,
            )
            explained = tokens[2:] if has_mode else tokens[1:]
            return send(self._rewrite(text, explained).text)

        rewritten = self._rewrite(text, tokens)
        if rewritten.database:
            return self._run_on_database(rewritten, beginning, send)
        if re.match("show (tables|views|table extended) ", beginning):
            self._catalog.register_all(self._catalog.database([]))
        if rewritten.target:
            return self._run_change(rewritten, text, tokens, send)
        return send(rewritten.text)

    def _run_immediate(self, text: str, inner: Token, send: SendSql) -> Any:
        """Runs EXECUTE IMMEDIATE, whose literal `inner` holds the statement to rewrite."""
        before = text[: inner.start]
        after = text[inner.end :]

        def send_wrapped(statement: str) -> Any:
            return send(before + literal(statement) + after)

        return self.run(sql.text_of(inner.written), send_wrapped)

    def _with_names_filled_in(self, text: str, send: SendSql) -> str:
        """Puts in the names that `${setting}` and `IDENTIFIER(:name)` stand for."""
        settings = self._catalog.session.conf()
        text = re.sub(
            r"\$\{([\w.]+)\}",
            lambda match: settings.get(match[1], match[0]),
            text,
        )
        if "identifier" not in text.lower():
            return text
        tokens = sql.tokens_of(text)
        words = [token.word for token in tokens]
        for index in reversed(range(len(tokens))):
            is_call = words[index : index + 2] == ["identifier", "("]
            if not is_call or ")" not in words[index:]:
                continue
            keyword = tokens[index]
            opening = tokens[index + 1]
            closing = tokens[words.index(")", index)]
            expression = text[opening.end : closing.start]
            if "(" in expression or "?" in words:
                continue
            name = send(f"SELECT {expression}").first().getString(0)
            # Anything but a name stays as it is, and so never becomes SQL.
            if re.fullmatch(NAME, name):
                text = text[: keyword.start] + name + text[closing.end :]
        return text

    def _rewrite(self, text: str, tokens: list[Token]) -> _Rewritten:
        rewritten = _Rewritten(text)
        roles = list(sql.roles_of(tokens))
        target_start = _start_of_target(tokens)
        replacements: dict[Token, str] = {}
        longer_names: dict[tuple[str, ...], SessionTable] = {}
        for token, role in roles:
            if role == "table":
                is_target = (
                    target_start is not None and token.start >= target_start
                )
                if is_target:
                    target_start = None
                replacements[token], table = self._table_at(
                    text,
                    token,
                    is_target,
                )
                if not table:
                    continue
                rewritten.tables.append(table)
                if is_target:
                    rewritten.target = table
                if token.is_name:
                    parts = tuple(name_parts(token.word))
                    for start in range(len(parts) - 1):
                        longer_names[parts[start:]] = table
            elif role == "namespace" and token.is_name:
                rewritten.namespace = name_parts(token.written)
                rewritten.database = self._catalog.database(rewritten.namespace)
                replacements[token] = quoted(rewritten.database.name)
            elif role == "location":
                path = sql.text_of(token.written)
                is_written = target_start is None
                replacements[token] = self._address(path, is_written)
        for token, role in roles:
            if role == "other":
                replacements[token] = _other_word(
                    text,
                    token,
                    tokens,
                    longer_names,
                )
        for token in sorted(
            replacements,
            key=lambda token: token.start,
            reverse=True,
        ):
            text = text[: token.start] + replacements[token] + text[token.end :]
        rewritten.text = text
        self._mounts.prepare_for(text)
        return rewritten

    def _table_at(
        self,
        text: str,
        token: Token,
        is_target: bool,
    ) -> tuple[str, SessionTable | None]:
        if token.is_name:
            parts = name_parts(token.written)
            if is_target and _is_path(parts):
                self._address(parts[1], is_written=True)
            return self.known_name(token.written)
        value = sql.text_of(token.written)
        if re.search(r"(?i)table_changes\s*\(\s*$", text[: token.start]):
            name, table = self.known_name(value)
            return literal(name), table
        return self._address(value, is_target), None

    def _address(self, path: str, is_written: bool) -> str:
        folders = self._catalog.folders
        if is_written and "Tables" in path and not path.startswith("file:"):
            refuse_if_owned(folders.path(path))
        return literal(absolute(folders, path))

    def _run_change(
        self,
        rewritten: _Rewritten,
        text: str,
        tokens: list[Token],
        send: SendSql,
    ) -> Any:
        target = rewritten.target
        assert target
        beginning = sql.beginning_of(tokens)
        if self.is_hidden(target, rewritten.text):
            return send(rewritten.text)
        check_is_writable(
            target,
            changes_rows=not beginning.startswith(_CHANGING),
        )
        was_a_view = target.view_file.exists()
        result = send(rewritten.text)
        if not beginning.startswith(("create ", "replace ", "drop ", "alter ")):
            return result

        words = [token.word for token in tokens]
        is_rename = "rename" in words
        defines_view = re.match(
            "(create (or replace )?|alter )view ",
            beginning,
        )
        last_named = rewritten.tables[-1]
        if is_rename and was_a_view:
            target.view_file.rename(last_named.view_file)
        elif defines_view and "as" in words:
            keyword = tokens[words.index("as")]
            query = text[keyword.end :].rstrip("; \n")
            keeps_old_view = was_a_view and "view if not exists " in beginning
            if not keeps_old_view:
                self._catalog.keep_view(target, query)
        changed = {target}
        if is_rename:
            changed.add(last_named)
        for table in changed:
            self._catalog.settle(table)
        return result

    def is_hidden(self, table: SessionTable, text: str) -> bool:
        """Whether a temporary view hides the table, as the text has only its bare name."""
        spark_catalog = self._catalog.session.sessionState().catalog()
        temporary_view = spark_catalog.getRawTempView(table.name)
        statement = text.lower()
        is_bare = str(table) not in statement
        return bool(
            is_bare
            and temporary_view.isDefined()
            and not statement.startswith("create"),
        )

    def _run_on_database(
        self,
        rewritten: _Rewritten,
        beginning: str,
        send: SendSql,
    ) -> Any:
        database = rewritten.database
        assert database
        if beginning.startswith("create "):
            self._catalog.refuse_if_ambiguous(
                rewritten.namespace,
                makes_schema=True,
            )
            if (
                database.lakehouse.has_schemas is False
                and not database.is_permanent
            ):
                raise AnalysisException(
                    f"The lakehouse {database.lakehouse.name} has no schemas.",
                )
            condition = (
                "IF NOT EXISTS " if " if not exists " in beginning else ""
            )
            location = literal(database.address(database.folder))
            return send(
                f"CREATE SCHEMA {condition}{quoted(database.name)} LOCATION {location}",
            )
        if beginning.startswith("drop "):
            if database.is_permanent:
                raise AnalysisException(
                    f"{'.'.join(rewritten.namespace)} cannot be dropped.",
                )
            refuse_if_owned(database.folder)
        if beginning.startswith(("drop ", "show ", "analyze ")):
            self._catalog.register_all(database)
        result = send(rewritten.text)
        if beginning.startswith("use "):
            self._catalog.use(rewritten.namespace)
        return result

    def _schema_listing(self, tokens: list[Token]) -> str:
        """Returns a query that gives what SHOW SCHEMAS gives on Fabric."""
        namespaces = [
            token for token, role in sql.roles_of(tokens) if role == "namespace"
        ]
        lakehouse = None
        if namespaces:
            lakehouse = name_parts(namespaces[0].written)[-1]
        names = self._catalog.schema_names(lakehouse)
        last = tokens[-1]
        pattern = sql.text_of(last.written) if last.is_text else "*"
        matching = [
            literal(name) for name in names if sql.is_like(name, pattern)
        ]
        listed = ", ".join(matching)
        return f"SELECT explode(CAST(array({listed}) AS array<string>)) AS namespace"


def check_is_writable(table: SessionTable, *, changes_rows: bool) -> None:
    """Refuses a change to a feed's table.

    Like Fabric, it also fails a change to the rows of a lake view.
    """
    refuse_if_owned(table.folder)
    if not changes_rows or not table.folder.exists():
        return
    if LAKE_VIEW in properties_of(table.folder):
        raise AnalysisException(
            f"{table.name} is a materialized lake view, which takes no writes.",
        )


def _is_path(parts: Sequence[str]) -> bool:
    return (
        len(parts) == 2
        and parts[0].lower() in _FILE_FORMATS
        and "/" in parts[1]
    )


def _spelled(table: SessionTable, parts: Sequence[str]) -> str:
    return f"{quoted(table.database.name)}.{quoted(parts[-1])}"


def _start_of_target(tokens: list[Token]) -> int | None:
    """Returns where the verb is, in a statement that changes a table.

    The next table is its target.
    """
    if tokens and tokens[0].word in _CHANGING:
        # The longest such beginning is CREATE OR REPLACE GLOBAL TEMPORARY.
        modifiers = {token.word for token in tokens[1:5]}
        if modifiers & {"temp", "temporary", "function"}:
            return None
        return 0
    depth = 0
    for token, following in pairwise(tokens):
        if token.word == "(":
            depth += 1
        elif token.word == ")":
            depth -= 1
        if depth != 0:
            continue
        if token.word == "select":
            return None
        is_used_as_name = following.word in ("(", ",", "as")
        if token.word in _CHANGING_ROWS and not is_used_as_name:
            return token.start
    return None


def _other_word(
    text: str,
    token: Token,
    tokens: list[Token],
    tables: dict[tuple[str, ...], SessionTable],
) -> str:
    """Rewrites a word that is not itself a table, a schema or a location.

    A column such as `gold.dbo.orders.id` follows its table's new name, and V-Order is
    dropped.
    """
    if token.word == "vorder" and tokens[0].word == "optimize":
        return ""
    if tokens[0].word in _CHANGING and FABRICS_PROPERTY.match(token.written):
        return FABRICS_PROPERTY.sub(r"\1", token.written)
    if not (token.is_name and tables):
        return token.written
    parts = name_parts(token.written)
    is_before_star = text[token.end :].lstrip().startswith(".")
    # The last part is a column, unless `.*` follows.
    longest = len(parts) if is_before_star else len(parts) - 1
    for length in range(longest, 1, -1):
        qualifier = tuple(part.lower() for part in parts[:length])
        table = tables.get(qualifier)
        if table:
            column = [quoted(part) for part in parts[length:]]
            return ".".join([str(table), *column])
    return token.written
