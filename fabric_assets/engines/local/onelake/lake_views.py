"""Fabric's materialized lake views.

Here each is a table that has its statement as a property.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from pyspark.errors import AnalysisException

from fabric_assets.engines.local.onelake.catalog import (
    SessionCatalog,
    SessionTable,
)
from fabric_assets.engines.local.onelake.folders import (
    LAKE_VIEW,
    is_table,
    properties_of,
)
from fabric_assets.engines.local.onelake.refusal import unsupported
from fabric_assets.notebook_source import sql
from fabric_assets.notebook_source.sql import Token, literal, name_parts

Run = Callable[[str], Any]

_BEGINNING = re.compile(
    "(create (or replace )?|drop |alter |refresh |show (create )?)materialized lake"
    " views? ",
)
# A property: what bare names in its query mean.
_ORIGIN = "fabric-assets.lakeViewOrigin"
_KEYWORDS = re.compile(r"(?i)materialized\s+lake\s+view")
_CONSTRAINT = re.compile(
    r"(?is)CONSTRAINT\s+(?P<name>\S+)\s+CHECK\s*(?P<rule>\(.*\))"
    r"(\s*ON\s+MISMATCH\s+(?P<action>DROP|FAIL))?",
)


def is_about_one(beginning: str) -> bool:
    return bool(_BEGINNING.match(beginning))


def run(
    text: str,
    tokens: list[Token],
    catalog: SessionCatalog,
    run_with: Callable[..., Any],
    send: Run,
) -> Any:
    """Runs a statement about a lake view, as statements about its table.

    `run_with` runs a statement that Spark knows, through a function that sends it.
    """

    def run_plain(statement: str) -> Any:
        return run_with(statement, send)

    beginning = sql.beginning_of(tokens)
    named = [
        token
        for token, role in sql.roles_of(tokens)
        if role in ("table", "namespace")
    ]
    if beginning.startswith("show materialized"):
        namespace = name_parts(named[0].written) if named else []
        return run_plain(_listing(catalog, namespace))
    if beginning.startswith(("drop", "alter")):
        return run_plain(_KEYWORDS.sub("TABLE", text, count=1))
    view = catalog.table(name_parts(named[0].written))
    if not view:
        unsupported("a lake view of no lakehouse")
    if beginning.startswith("create"):
        if " if not exists " in beginning and is_table(view.folder):
            return run_plain("SELECT 1 WHERE false")
        if is_table(view.folder) and _statement_of(view) is None:
            raise AnalysisException(
                f"{view.name} is a table, and not a materialized lake view.",
            )
        verb = (
            "CREATE OR REPLACE"
            if beginning.startswith("create or")
            else "CREATE"
        )
        return _build(verb, view, text, catalog.origin(), run_plain)

    statement = _statement_of(view)
    if statement is None:
        raise AnalysisException(f"{view.name} is not a materialized lake view.")
    if beginning.startswith("show"):
        return run_plain(f"SELECT {literal(statement)} AS createtab_stmt")
    origin = _origin_of(view)
    with catalog.session_of(origin) as session:
        run_there = partial(run_with, send=session.sql)
        return _build("CREATE OR REPLACE", view, statement, origin, run_there)


def _statement_of(view: SessionTable) -> str | None:
    return properties_of(view.folder).get(LAKE_VIEW)


def _origin_of(view: SessionTable) -> dict[str, Any]:
    """Returns what bare names meant when it was made: by default, its own lakehouse."""
    stored = properties_of(view.folder).get(_ORIGIN, "null")
    own_lakehouse = {"default": view.database.lakehouse.name, "schema": None}
    return json.loads(stored) or own_lakehouse


def _listing(catalog: SessionCatalog, namespace: list[str]) -> str:
    database = catalog.database(namespace)
    names = [
        name
        for name in database.table_names()
        if _statement_of(SessionTable(database, name))
    ]
    listed = ", ".join(map(literal, names))
    return f"SELECT explode(CAST(array({listed}) AS array<string>)) AS name"


def _build(
    verb: str,
    view: SessionTable,
    statement: str,
    origin: object,
    run_plain: Run,
) -> Any:
    """Writes a lake view's table, and stores its statement with it."""
    tokens = sql.tokens_of(statement)
    name = next(
        token for token, role in sql.roles_of(tokens) if role == "table"
    )
    after_name = tokens[tokens.index(name) + 1 :]
    outermost = list(_outermost(after_name))
    starts = [
        token for token in outermost if token.word in ("as", "select", "with")
    ]
    if not starts:
        raise AnalysisException(
            "A materialized lake view needs AS and a query.",
        )
    query_start = starts[0]

    clauses_start = name.end
    conditions = ["true"]
    if after_name[0].word == "(":
        closing = next(token for token in outermost if token.word == ")")
        conditions += _conditions(statement[after_name[0].end : closing.start])
        clauses_start = closing.end
    clauses = statement[clauses_start : query_start.start]
    if query_start.word == "as":
        query = statement[query_start.end :]
    else:
        query = statement[query_start.start :]
    query = query.rstrip().rstrip(";")
    where = " AND ".join(conditions)
    rows = f"SELECT * FROM ({query}\n) WHERE {where}"

    whole_name = _whole_name(view)
    run_plain(f"{verb} TABLE {whole_name} {clauses}\nAS {rows}")
    properties = {LAKE_VIEW: statement, _ORIGIN: json.dumps(origin)}
    stored = ", ".join(
        f"{literal(key)} = {literal(value)}"
        for key, value in properties.items()
    )
    return run_plain(f"ALTER TABLE {whole_name} SET TBLPROPERTIES ({stored})")


def _outermost(tokens: list[Token]) -> Iterator[Token]:
    """Yields the tokens outside all brackets, with the closing brackets."""
    depth = 0
    for token in tokens:
        if token.word == "(":
            depth += 1
        elif token.word == ")":
            depth -= 1
        if depth == 0:
            yield token


def _whole_name(view: SessionTable) -> str:
    database = view.database
    schema = database.folder.name
    if schema == "Tables":
        schema = "dbo"
    parts = (database.lakehouse.name, schema, view.name)
    return ".".join(map(sql.quoted, parts))


def _conditions(constraints: str) -> list[str]:
    """Returns a condition for each constraint, which drops a row or raises at it."""
    conditions = []
    for text in _split_at_commas(constraints):
        constraint = _CONSTRAINT.fullmatch(text.strip())
        if constraint is None:
            raise AnalysisException(f"Cannot read the constraint {text}")
        rule = constraint["rule"]
        action = constraint["action"] or "FAIL"
        if action.upper() == "DROP":
            conditions.append(rule)
        else:
            failure = literal(
                f"A row breaks the constraint {constraint['name']}.",
            )
            conditions.append(f"assert_true({rule}, {failure}) IS NULL")
    return conditions


def _split_at_commas(text: str) -> list[str]:
    """Splits SQL at the commas outside brackets, and drops its comments."""
    tokens = sql.tokens_of(text)
    commas = {token for token in _outermost(tokens) if token.word == ","}
    pieces = [""]
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token in commas:
            pieces.append("")
            continue
        pieces[-1] += token.written
        is_joined = following and following.start == token.end
        if not is_joined:
            pieces[-1] += " "
    return pieces
