"""Runs a Lookup's or a Copy's T-SQL SELECT on DuckDB, over local copies of the tables."""

import re

import polars as pl
import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from fabric_assets.checks.queries import parse_query, run_query, tables_in
from fabric_assets.errors import SettingsError
from fabric_assets.expressions.times import Moment
from fabric_assets.lakehouse.names import DEFAULT_SCHEMA
from fabric_assets.pipelines.stores import Dataset, Stores

_GIVING_THE_TIME = ("getdate", "getutcdate", "sysdatetime", "sysutcdatetime")


def select(stores: Stores, dataset: Dataset, query: exp.Query | str) -> pl.DataFrame:
    """Any fault stops the run, since it may be one of the translation and not of the query."""
    tree = parse_query(query, "tsql") if isinstance(query, str) else query

    def find(name: list[str]) -> pl.LazyFrame | exp.Query:
        item, schema, table = name
        if view := _view(stores, item, schema, table):
            return _as_in_t_sql(stores, view, item)
        return stores.rows(*stores.table(item, schema, table))

    settings = {"integer_division": "true"}
    if dataset.store == "fabricsqldatabase":  # a Warehouse tells the case of text apart
        settings["default_collation"] = "nocase"
    return run_query(_as_in_t_sql(stores, tree, dataset.item), find, settings)


def whole_table(schema: object, name: object) -> exp.Query:
    """It may be a view."""
    return exp.select("*").from_(exp.table_(str(name), str(schema or DEFAULT_SCHEMA), quoted=True))


def _as_in_t_sql(stores: Stores, query: exp.Query, item: str) -> exp.Query:
    """With its names in full, the run's time, and `+` between texts as their joining."""
    for table in tables_in(query):
        table.set("db", exp.to_identifier(table.db or DEFAULT_SCHEMA))
        table.set("catalog", exp.to_identifier(table.catalog or item))
    now = exp.cast(exp.Literal.string(Moment.of(stores.now()).clock.isoformat(" ")), "timestamp")
    for node in reversed(list(query.walk())):  # the innermost first
        is_named = isinstance(node, exp.Anonymous) and node.name.lower() in _GIVING_THE_TIME
        if is_named or isinstance(node, exp.CurrentTimestamp):
            node.replace(now.copy())
        elif isinstance(node, exp.Add) and any(map(_is_text, (node.left, node.right))):
            node.replace(exp.DPipe(this=node.left, expression=node.right))
    return query


def _is_text(node: exp.Expr) -> bool:
    """Text that is a number is added to a number, so that is left for DuckDB to refuse."""
    is_words = node.is_string and not re.fullmatch(r"[-+\d. ]*\d[\d. ]*", node.name)
    return is_words or isinstance(node, exp.DPipe | exp.National)


def _view(stores: Stores, item: str, schema: str, name: str) -> exp.Query | None:
    home = stores.workspace.find("Warehouse", item) or stores.workspace.find("SQLDatabase", item)
    for file in home.path.glob("*/Views/*.sql") if home else ():
        if (file.parts[-3].lower(), file.stem.lower()) != (schema.lower(), name.lower()):
            continue
        try:
            text = re.sub(r"(?im)^\s*GO\s*$", "", file.read_text("utf-8-sig"))
            made = next(s for s in sqlglot.parse(text, "tsql") if isinstance(s, exp.Create))
        except (SqlglotError, StopIteration):
            raise SettingsError(f"The view {schema}.{name} cannot be read.") from None
        query: exp.Query = made.expression
        if isinstance(made.this, exp.Schema):  # it names its columns
            alias = exp.TableAlias(this=exp.to_identifier("v"), columns=made.this.expressions)
            return exp.select("*").from_(exp.Subquery(this=query, alias=alias))
        return query
    return None
