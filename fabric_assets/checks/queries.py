"""Runs one SELECT on DuckDB, over tables that the caller finds.

It can reach no file by itself.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import sqlglot
from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError
from sqlglot.optimizer.scope import traverse_scope

from fabric_assets.errors import SettingsError

if TYPE_CHECKING:
    import duckdb
    import polars as pl

# Takes the parts of a name. Gives a table's rows, or a view's query with its names in
# full.
FindTable = Callable[[list[str]], "pl.LazyFrame | exp.Query"]

_DEEPEST_VIEW = 32  # as in T-SQL
_SETTINGS = {"enable_external_access": "false", "autoinstall_known_extensions": "false"}


def parse_query(text: str, dialect: str = "duckdb") -> exp.Query:
    """Raises unless the text is one query, which changes nothing."""
    try:
        statements = [
            s for s in sqlglot.parse(text, dialect) if not isinstance(s, exp.Semicolon)
        ]
    except (SqlglotError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise SettingsError(f"The query cannot be read: {cause}") from None
    queries = list(filter(None, statements))
    query = queries[0] if len(queries) == 1 else None
    if not isinstance(query, exp.Query) or query.find(exp.Into):
        raise SettingsError("The query must be one SELECT.")
    return query


def tables_in(query: exp.Query) -> list[exp.Table]:
    """Without its own common table expressions, and functions such as `range(3)`."""
    own = {cte.alias.lower() for cte in query.find_all(exp.CTE)}
    real = {
        id(source)
        for scope in traverse_scope(query)
        for source in scope.sources.values()
        if isinstance(source, exp.Table)
    }
    return [
        table
        for table in query.find_all(exp.Table)
        if isinstance(table.this, exp.Identifier | exp.Dot)
        and (table.db or table.name.lower() not in own or _defines_itself(table, real))
    ]


def _defines_itself(table: exp.Table, real: set[int]) -> bool:
    """As in `WITH orders AS (SELECT * FROM orders)`."""
    around = table.find_ancestor(exp.CTE)
    return bool(
        around and around.alias.lower() == table.name.lower() and id(table) in real
    )


def run_query(
    query: exp.Query, find: FindTable, settings: Mapping[str, str] = {}
) -> "pl.DataFrame":
    """`settings` are DuckDB's. Raises SettingsError for any fault of the query.

    Example:
        run_query(parse_query("SELECT count(*) FROM orders"), lambda name: pl.scan_delta(...))
    """
    import duckdb

    frames: dict[str, pl.LazyFrame] = {}
    query = _with_own_names(query.copy(), find, frames, 0)
    try:
        with duckdb.connect(config={**_SETTINGS, **settings}) as connection:
            connection.execute("SET TimeZone = 'UTC'")
            for name, rows in frames.items():
                connection.register(name, rows)
            text = query.sql("duckdb", unsupported_level=ErrorLevel.RAISE)
            result: pl.DataFrame = _with_intervals_as_text(connection.sql(text)).pl()
            return result
    except (duckdb.Error, SqlglotError) as error:
        cause = " ".join(str(error).partition("\nLINE ")[0].split())
        raise SettingsError(f"The query failed: {cause}") from None


def _with_intervals_as_text(
    rows: "duckdb.DuckDBPyRelation",
) -> "duckdb.DuckDBPyRelation":
    """Polars has no type for them."""
    casts = ["::TEXT" if "INTERVAL" in str(kind) else "" for kind in rows.types]
    if not any(casts):
        return rows
    names = (
        exp.to_identifier(name, quoted=True).sql("duckdb") for name in rows.columns
    )
    columns = enumerate(zip(casts, names, strict=True), start=1)
    return rows.project(
        ", ".join(f"#{place}{cast} AS {name}" for place, (cast, name) in columns)
    )


def _with_own_names(
    query: exp.Query, find: FindTable, frames: dict[str, "pl.LazyFrame"], depth: int
) -> exp.Query:
    """Each table gets a name under which it is registered, and keeps its own as an
    alias.
    """
    if depth > _DEEPEST_VIEW:
        raise SettingsError("The query uses a view that uses itself.")
    qualifiers = set()
    for table in tables_in(query):
        parts = [part.name for part in table.parts]
        qualifiers.add(tuple(part.lower() for part in parts[-2:]))
        alias = table.args.get("alias") or exp.TableAlias(
            this=exp.to_identifier(parts[-1], True)
        )
        found = find(parts)
        if isinstance(found, exp.Query):
            view = _with_own_names(found.copy(), find, frames, depth + 1)
            table.replace(
                exp.Subquery(this=view, alias=alias, joins=table.args.get("joins"))
            )
        else:
            name = f"table_{len(frames)}"
            frames[name] = found
            for key, value in {"this": exp.to_identifier(name), "alias": alias}.items():
                table.set(key, value)
            for key in ("db", "catalog", "hints"):
                table.set(key, None)
    for column in query.find_all(exp.Column):
        if (column.db.lower(), column.table.lower()) in qualifiers:
            column.set("db", None)
            column.set("catalog", None)
    return query
