"""Fabric's materialized lake views. Here each is a table that has its statement as a property."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.errors import AnalysisException

from fabric_assets.engines.local.onelake.catalog import Catalog, Table
from fabric_assets.engines.local.onelake.folders import LAKE_VIEW, is_table, properties_of
from fabric_assets.engines.local.onelake.refusal import unsupported
from fabric_assets.notebook_source import sql
from fabric_assets.notebook_source.sql import Token, literal, name_parts

Run = Callable[[str], Any]

_BEGINNING = re.compile(
    "(create (or replace )?|drop |alter |refresh |show (create )?)materialized lake views? "
)
_KEYWORDS = re.compile(r"(?i)materialized\s+lake\s+view")
_CONSTRAINT = re.compile(
    r"(?is)CONSTRAINT\s+(?P<name>\S+)\s+CHECK\s*(?P<rule>\(.*\))"
    r"(\s*ON\s+MISMATCH\s+(?P<action>DROP|FAIL))?"
)


def is_about_one(beginning: str) -> bool:
    return bool(_BEGINNING.match(beginning))


def run(text: str, tokens: list[Token], catalog: Catalog, run_plain: Run) -> Any:
    """`run_plain` runs a statement that Spark knows."""
    beginning = sql.beginning_of(tokens)
    named = [token for token, role in sql.roles_of(tokens) if role in ("table", "namespace")]
    if beginning.startswith("show materialized"):
        return run_plain(_listing(catalog, name_parts(named[0].written) if named else []))
    if beginning.startswith(("drop", "alter")):
        return run_plain(_KEYWORDS.sub("TABLE", text, count=1))
    view = catalog.table(name_parts(named[0].written)) or unsupported("a lake view of no lakehouse")
    if beginning.startswith("create"):
        if " if not exists " in beginning and is_table(view.folder):
            return run_plain("SELECT 1 WHERE false")
        verb = "CREATE OR REPLACE" if beginning.startswith("create or") else "CREATE"
        return _build(verb, view, text, run_plain)

    statement = _statement_of(view)
    if statement is None:
        raise AnalysisException(f"{view.name} is not a materialized lake view.")
    if beginning.startswith("show"):
        return run_plain(f"SELECT {literal(statement)} AS createtab_stmt")
    return _build("CREATE OR REPLACE", view, statement, run_plain)


def _statement_of(view: Table) -> str | None:
    return properties_of(view.folder).get(LAKE_VIEW)


def _listing(catalog: Catalog, namespace: list[str]) -> str:
    database = catalog.database(namespace)
    names = [name for name in database.table_names() if _statement_of(Table(database, name))]
    return f"SELECT explode(CAST(array({', '.join(map(literal, names))}) AS array<string>)) AS name"


def _build(verb: str, view: Table, statement: str, run_plain: Run) -> Any:
    tokens = sql.tokens_of(statement)
    name = next(token for token, role in sql.roles_of(tokens) if role == "table")
    after_name = tokens[tokens.index(name) + 1 :]
    outermost = list(_outermost(after_name))
    query_start = next((t for t in outermost if t.word in ("as", "select", "with")), None)
    if query_start is None:
        raise AnalysisException("A materialized lake view needs AS and a query.")

    clauses_start = name.end
    conditions = ["true"]
    if after_name[0].word == "(":
        closing = next(token for token in outermost if token.word == ")")
        conditions += _conditions(statement[after_name[0].end : closing.start])
        clauses_start = closing.end
    clauses = statement[clauses_start : query_start.start]
    query = statement[query_start.end if query_start.word == "as" else query_start.start :]
    rows = f"SELECT * FROM ({query.rstrip().rstrip(';')}\n) WHERE {' AND '.join(conditions)}"
    schema = view.database.folder.name if view.database.folder.name != "Tables" else "dbo"
    whole_name = ".".join(map(sql.quoted, (view.database.lakehouse.name, schema, view.name)))
    run_plain(f"{verb} TABLE {whole_name} {clauses}\nAS {rows}")
    stored = f"{literal(LAKE_VIEW)} = {literal(statement)}"
    return run_plain(f"ALTER TABLE {whole_name} SET TBLPROPERTIES ({stored})")


def _outermost(tokens: list[Token]) -> Iterator[Token]:
    """Those outside all brackets, with the closing brackets."""
    depth = 0
    for token in tokens:
        depth += (token.word == "(") - (token.word == ")")
        if depth == 0:
            yield token


def _conditions(constraints: str) -> list[str]:
    """One for each constraint: it drops a row, or raises an error at it."""
    tokens = sql.tokens_of(constraints)
    pieces: list[list[str]] = [[]]
    commas = {token for token in _outermost(tokens) if token.word == ","}
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token in commas:
            pieces.append([])
        else:
            is_joined = following and following.start == token.end
            pieces[-1].append(token.written if is_joined else f"{token.written} ")
    conditions = []
    for piece in pieces:
        found = _CONSTRAINT.fullmatch("".join(piece).strip())
        if found is None:
            raise AnalysisException(f"Cannot read the constraint {''.join(piece)}")
        if (found["action"] or "").upper() == "DROP":
            conditions.append(found["rule"])
        else:
            failure = literal(f"A row breaks the constraint {found['name']}.")
            conditions.append(f"assert_true({found['rule']}, {failure}) IS NULL")
    return conditions
