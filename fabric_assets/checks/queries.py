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
_SETTINGS = {
    "enable_external_access": "false",
    "autoinstall_known_extensions": "false",
}


def parse_query(text: str, dialect: str = "duckdb") -> exp.Query:
    """Parses a query. Raises unless the text is one query, which changes nothing."""
    try:
        statements = [
            statement
            for statement in sqlglot.parse(text, dialect)
            if not isinstance(statement, exp.Semicolon)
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
    """Returns the tables that a query reads.

    Its common table expressions are not included, nor are functions such as `range(3)`.
    """
    cte_names = {cte.alias.lower() for cte in query.find_all(exp.CTE)}
    real_table_ids = set()
    for scope in traverse_scope(query):
        for source in scope.sources.values():
            if isinstance(source, exp.Table):
                real_table_ids.add(id(source))

    tables = []
    for table in query.find_all(exp.Table):
        if not isinstance(table.this, exp.Identifier | exp.Dot):
            continue
        is_named_like_cte = not table.db and table.name.lower() in cte_names
        if not is_named_like_cte or _defines_itself(table, real_table_ids):
            tables.append(table)
    return tables


def _defines_itself(table: exp.Table, real_table_ids: set[int]) -> bool:
    """Whether it is the inner table in `WITH orders AS (SELECT * FROM orders)`."""
    cte = table.find_ancestor(exp.CTE)
    if not cte or cte.alias.lower() != table.name.lower():
        return False
    return id(table) in real_table_ids


def run_query(
    query: exp.Query,
    find: FindTable,
    settings: Mapping[str, str] = {},
) -> "pl.DataFrame":
    """Runs a query, and returns its rows.

    `settings` are DuckDB's. Raises SettingsError for any fault of the query.

    Example:
        run_query(parse_query("SELECT count(*) FROM orders"), lambda name: pl.scan_delta(...))
    """
    import duckdb

    frames: dict[str, pl.LazyFrame] = {}
    query = _with_own_names(query.copy(), find, frames, depth=0)
    try:
        with duckdb.connect(config={**_SETTINGS, **settings}) as connection:
            connection.execute("SET TimeZone = 'UTC'")
            for name, rows in frames.items():
                connection.register(name, rows)
            text = query.sql("duckdb", unsupported_level=ErrorLevel.RAISE)
            result: pl.DataFrame = _with_intervals_as_text(
                connection.sql(text),
            ).pl()
            return result
    except (duckdb.Error, SqlglotError) as error:
        message, _, _ = str(error).partition("\nLINE ")
        cause = " ".join(message.split())
        raise SettingsError(f"The query failed: {cause}") from None


def _with_intervals_as_text(
    rows: "duckdb.DuckDBPyRelation",
) -> "duckdb.DuckDBPyRelation":
    """Casts each column of intervals to text, since Polars has no type for them."""
    casts = ["::TEXT" if "INTERVAL" in str(kind) else "" for kind in rows.types]
    if not any(casts):
        return rows
    columns = []
    for index, name in enumerate(rows.columns):
        alias = exp.to_identifier(name, quoted=True).sql("duckdb")
        columns.append(f"#{index + 1}{casts[index]} AS {alias}")
    return rows.project(", ".join(columns))


def _with_own_names(
    query: exp.Query,
    find: FindTable,
    frames: dict[str, "pl.LazyFrame"],
    depth: int,
) -> exp.Query:
    """Renames each table, and adds its rows to `frames` under the new name.

    The table keeps its own name as an alias. A view is replaced by its query.
    """
    if depth > _DEEPEST_VIEW:
        raise SettingsError("The query uses a view that uses itself.")
    qualifiers = set()
    for table in tables_in(query):
        parts = [part.name for part in table.parts]
        qualifiers.add(tuple(part.lower() for part in parts[-2:]))
        alias = table.args.get("alias")
        if not alias:
            alias = exp.TableAlias(
                this=exp.to_identifier(parts[-1], quoted=True),
            )
        source = find(parts)
        if isinstance(source, exp.Query):
            view = _with_own_names(source.copy(), find, frames, depth + 1)
            joins = table.args.get("joins")
            table.replace(exp.Subquery(this=view, alias=alias, joins=joins))
        else:
            name = f"table_{len(frames)}"
            frames[name] = source
            table.set("this", exp.to_identifier(name))
            table.set("alias", alias)
            for key in ("db", "catalog", "hints"):
                table.set(key, None)
    for column in query.find_all(exp.Column):
        if (column.db.lower(), column.table.lower()) in qualifiers:
            column.set("db", None)
            column.set("catalog", None)
    return query
