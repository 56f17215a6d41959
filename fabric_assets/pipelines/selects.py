"""Runs a Lookup's or a Copy's T-SQL SELECT on DuckDB, over local copies of the tables."""

import re
from pathlib import Path

import polars as pl
import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from fabric_assets.checks.queries import parse_query, run_query, tables_in
from fabric_assets.errors import SettingsError
from fabric_assets.expressions.times import Moment
from fabric_assets.lakehouse.names import DEFAULT_SCHEMA
from fabric_assets.pipelines.stores import CopyDataset, Stores

_GIVING_THE_TIME = ("getdate", "getutcdate", "sysdatetime", "sysutcdatetime")
# CONVERT's styles, as DuckDB's formats.
_STYLES = {
    "23": "%Y-%m-%d",
    "101": "%m/%d/%Y",
    "103": "%d/%m/%Y",
    "108": "%H:%M:%S",
    "112": "%Y%m%d",
    "120": "%Y-%m-%d %H:%M:%S",
    "121": "%Y-%m-%d %H:%M:%S.%g",
    "126": "%Y-%m-%dT%H:%M:%S.%g",
}
# In DuckDB's SQL. T-SQL cuts off a fraction where DuckDB rounds, and its weeks begin on
# Sunday.
_HAS_FRACTIONS = "REGEXP_MATCHES(TYPEOF(:x), '^(DECIMAL|DOUBLE|FLOAT)')"
_TRUNCATED = "TRUNC(TRY_CAST(CAST(:x AS TEXT) AS DECIMAL(38, 18)))"
_WEEK = "DATE_TRUNC('week', CAST(:{} AS TIMESTAMP) + INTERVAL 1 DAY)"
# T-SQL ignores trailing spaces when it compares texts. A value of another type stays as it is.
_UNPADDED = (
    "IF(TYPEOF(:x) = 'VARCHAR', CAST_TO_TYPE(RTRIM(CAST(:x AS TEXT)), :x), :x)"
)
_COMPARISONS = (
    exp.EQ,
    exp.NEQ,
    exp.GT,
    exp.GTE,
    exp.LT,
    exp.LTE,
    exp.In,
    exp.Between,
)


def select(
    stores: Stores,
    dataset: CopyDataset,
    query: exp.Query | str,
) -> pl.DataFrame:
    """Runs a query as a Warehouse or SQL database would.

    Any fault stops the run, since it may be one of the translation and not of the query.
    """
    tree = parse_query(query, "tsql") if isinstance(query, str) else query
    grouped = _grouped_columns(tree)

    def find(name: list[str]) -> pl.LazyFrame | exp.Query:
        item, schema, table = name
        if view := _view(stores, item, schema, table):
            grouped.update(_grouped_columns(view))
            return _as_in_t_sql(stores, view, item)
        rows = stores.rows(*stores.table(item, schema, table))
        _refuse_padded_duplicates(rows, table, grouped)
        return rows

    settings = {"integer_division": "true"}
    # A Warehouse tells the case of text apart.
    if dataset.store == "fabricsqldatabase":
        settings["default_collation"] = "nocase"
    return run_query(_as_in_t_sql(stores, tree, dataset.item), find, settings)


def _grouped_columns(query: exp.Query) -> set[str]:
    """The names, in lower case, by which a query puts equal rows together. `*` is all."""
    groupings: list[exp.Expr] = list(query.find_all(exp.Group))
    for distinct in query.find_all(exp.Distinct):
        groupings.append(distinct.parent or distinct)
    groupings += [
        union
        for union in query.find_all(exp.SetOperation)
        if union.args.get("distinct")
    ]
    for window in query.find_all(exp.Window):
        groupings += window.args.get("partition_by") or []
    return {
        column.name.lower()
        for grouping in groupings
        for column in grouping.find_all(exp.Column, exp.Star)
    }


def _refuse_padded_duplicates(
    rows: pl.LazyFrame,
    table: str,
    grouped: set[str],
) -> None:
    """Refuses to group `a` beside `a `, which T-SQL takes for one value and DuckDB for two."""
    for name, kind in rows.collect_schema().items():
        if kind != pl.String or not grouped & {name.lower(), "*"}:
            continue
        values = pl.col(name)
        has_padded_duplicates = (
            values.n_unique() > values.str.strip_chars_end(" ").n_unique()
        )
        if rows.select(has_padded_duplicates).collect().item():
            raise SettingsError(
                f"{table}.{name} has values that differ only in trailing spaces, which "
                "cannot be grouped here as T-SQL does. Trim them in the local table.",
            )


def whole_table(schema: object, name: object) -> exp.Query:
    """The query for all rows of a table or a view."""
    return exp.select("*").from_(
        exp.table_(str(name), str(schema or DEFAULT_SCHEMA), quoted=True),
    )


def _as_in_t_sql(stores: Stores, query: exp.Query, item: str) -> exp.Query:
    """Rewrites a query in place, so that DuckDB gives what T-SQL would.

    Names are given in full, the time is the run's, and `+` between texts joins them.
    """
    for table in tables_in(query):
        table.set("db", exp.to_identifier(table.db or DEFAULT_SCHEMA))
        table.set("catalog", exp.to_identifier(table.catalog or item))
    now_text = Moment.of(stores.now()).clock.isoformat(" ")
    now = exp.cast(exp.Literal.string(now_text), "timestamp")
    for node in reversed(list(query.walk())):  # the innermost first
        is_named = (
            isinstance(node, exp.Anonymous)
            and node.name.lower() in _GIVING_THE_TIME
        )
        if is_named or isinstance(node, exp.CurrentTimestamp):
            node.replace(now.copy())
        elif isinstance(node, exp.Add) and any(
            map(_is_text, (node.left, node.right)),
        ):
            node.replace(exp.DPipe(this=node.left, expression=node.right))
        else:
            _keep_its_meaning(node)
    return query


def _keep_its_meaning(node: exp.Expr) -> None:
    """Rewrites what DuckDB also has, but computes otherwise."""
    function = node.this if isinstance(node, exp.Window) else node
    is_windowed = isinstance(node.parent, exp.Window) and node.arg_key == "this"
    if isinstance(node, exp.Convert):
        _rewrite_cast(node.replace(_as_cast(node)))
    elif isinstance(node, exp.Cast):
        _rewrite_cast(node)
    elif isinstance(node, _COMPARISONS):
        _compare_without_padding(node)
    elif isinstance(node, exp.Length) and not node.args.get("binary"):
        node.replace(
            _filled("LENGTH(RTRIM(:x))", x=exp.cast(node.this, "text")),
        )
    elif isinstance(node, exp.DateDiff) and node.text("unit").lower() == "week":
        days = (
            f"DATE_DIFF('day', {_WEEK.format('first')}, {_WEEK.format('last')})"
        )
        node.replace(
            _filled(f"({days} // 7)", first=node.expression, last=node.this),
        )
    elif isinstance(node, exp.Like) and "[" in node.expression.name:
        raise SettingsError("LIKE with [...] cannot be translated for DuckDB.")
    elif isinstance(function, exp.Avg) and not is_windowed:
        # In T-SQL, the average of integers is an integer.
        total = _in_place_of_avg(node, exp.Sum)
        count = _in_place_of_avg(node, exp.Count)
        node.replace(
            _filled("(:total / NULLIF(:count, 0))", total=total, count=count),
        )


def _compare_without_padding(comparison: exp.Expr) -> None:
    """Rewrites a comparison so that it ignores trailing spaces, as T-SQL does."""
    for operand in list(comparison.iter_expressions()):
        if isinstance(operand, exp.Literal | exp.National):
            operand.set("this", operand.name.rstrip(" "))
        elif isinstance(comparison, exp.In) and isinstance(
            operand,
            exp.Subquery,
        ):
            for selected in operand.selects:
                if not selected.is_star:
                    value = selected.unalias()
                    value.replace(_filled(_UNPADDED, x=value.copy()))
        elif not isinstance(operand, exp.Any | exp.All | exp.Null):
            operand.replace(_filled(_UNPADDED, x=operand.copy()))


def _filled(template: str, **parts: exp.Expr) -> exp.Expr:
    """Parses a template in DuckDB's SQL, and puts each part at its placeholder, such as `:x`."""
    return exp.replace_placeholders(
        sqlglot.parse_one(template, "duckdb"),
        **parts,
    )


def _as_cast(convert: exp.Convert) -> exp.Cast:
    """Turns CONVERT into CAST, with a style as the matching format of a time."""
    kind = convert.this
    value = convert.expression
    style = convert.args.get("style")
    if style is not None:
        pattern = _STYLES.get(style.name)
        if pattern is None:
            raise SettingsError(
                f"{convert.sql('tsql')} cannot be translated for DuckDB.",
            )
        arguments = [value, exp.convert(pattern)]
        if kind.is_type(*exp.DataType.TEXT_TYPES):
            value = exp.Anonymous(this="strftime", expressions=arguments)
        elif not pattern.startswith("%Y-"):  # which a cast reads by itself
            value = exp.Anonymous(this="strptime", expressions=arguments)
    cast = exp.TryCast if convert.args.get("safe") else exp.Cast
    return cast(this=value, to=kind)


def _rewrite_cast(cast: exp.Cast) -> None:
    """Makes a cast cut text to its size, and a number to its whole part, as T-SQL does."""
    kind = cast.to
    size = kind.expressions[0].name if kind.expressions else ""
    if kind.is_type(*exp.DataType.TEXT_TYPES) and size.isdigit():
        cast.replace(_filled(f"LEFT(:x, {size})", x=cast.copy()))
    elif kind.is_type(*exp.DataType.INTEGER_TYPES) and not kind.is_type("bit"):
        cut = cast.copy()
        cut.set("this", _filled(_TRUNCATED, x=cast.this))
        either = f"IF({_HAS_FRACTIONS}, :cut, :whole)"
        cast.replace(_filled(either, x=cast.this, cut=cut, whole=cast.copy()))


def _in_place_of_avg(node: exp.Expr, function: type[exp.Func]) -> exp.Expr:
    """A copy of an AVG with another function, over the same window if it has one."""
    copy = node.copy()
    if not isinstance(copy, exp.Window):
        return function(this=copy.this)
    copy.set("this", function(this=copy.this.this))
    return copy


def _is_text(node: exp.Expr) -> bool:
    """Whether an operand is sure to be text, so that `+` joins it.

    Text that is a number may be added to a number, so that is left for DuckDB to refuse.
    """
    is_words = node.is_string and not re.fullmatch(
        r"[-+\d. ]*\d[\d. ]*",
        node.name,
    )
    return is_words or isinstance(node, exp.DPipe | exp.National)


def _view(
    stores: Stores,
    item: str,
    schema: str,
    name: str,
) -> exp.Query | None:
    """The query of a view that the folder defines, or None if there is no such view."""
    folder = stores.workspace
    database = folder.find("Warehouse", item) or folder.find(
        "SQLDatabase",
        item,
    )
    if database is None:
        return None
    for file in database.path.glob("*/Views/*.sql"):
        file_schema = file.parents[1].name
        if (
            file_schema.lower() == schema.lower()
            and file.stem.lower() == name.lower()
        ):
            return _query_of_view(file, f"{schema}.{name}")
    return None


def _query_of_view(file: Path, name: str) -> exp.Query:
    try:
        text = re.sub(r"(?im)^\s*GO\s*$", "", file.read_text("utf-8-sig"))
        statements = sqlglot.parse(text, "tsql")
        create = next(
            node for node in statements if isinstance(node, exp.Create)
        )
    except (SqlglotError, StopIteration):
        raise SettingsError(f"The view {name} cannot be read.") from None
    query: exp.Query = create.expression
    if not isinstance(create.this, exp.Schema):
        return query
    # The view names its own columns.
    alias = exp.TableAlias(
        this=exp.to_identifier("v"),
        columns=create.this.expressions,
    )
    return exp.select("*").from_(exp.Subquery(this=query, alias=alias))
