"""A table's checks as `fabric-assets.yaml` gives them: a pandera schema, and rules as
dbt has.

As in dbt, a null fails only `not_null`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, ValidationError

from fabric_assets.checks.queries import parse_query, run_query, tables_in
from fabric_assets.checks.tables import load_schema
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Location

if TYPE_CHECKING:
    import polars as pl

    from fabric_assets.checks.validation import Schema

SCHEMA = "schema"

_EXAMPLE_ROWS = 5
_AGE = re.compile(r"(\d+) ?([mhdw])")
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_BUILT_IN = (SCHEMA, "written", "looks_usual")


class _Written(BaseModel, extra="forbid"):
    pandera: Any = Field(default=None, alias=SCHEMA)
    not_null: list[str] = []
    unique: list[str | list[str]] = []
    accepted_values: dict[str, list[Any]] = {}
    references: dict[str, str] = {}
    fresh: dict[str, str] = {}
    sql: dict[str, str] = {}


@dataclass(frozen=True)
class Surroundings:
    """What a rule may look at beside its own table."""

    rows_of: Callable[[Location], "pl.LazyFrame"]
    now: datetime


@dataclass(frozen=True)
class Breach:
    message: str  # has the count or the figure, and no row
    count: int = 0
    examples: "pl.DataFrame | None" = None


@dataclass(frozen=True)
class Rule:
    name: str  # of its asset check, such as not_null_amount
    title: str  # as the YAML has it, such as not_null: amount
    columns: tuple[str, ...]
    test: Callable[["pl.LazyFrame", Surroundings], Breach | None]
    other_tables: Mapping[Location, tuple[str, ...]] = field(
        default_factory=dict
    )  # with columns

    def breach(self, rows: "pl.LazyFrame", around: Surroundings) -> Breach | None:
        """A column's name matches in any case, as in Spark."""
        try:
            return self.test(rows, around)
        except SettingsError as error:
            return Breach(str(error))


@dataclass(frozen=True)
class TableRules:
    schema: "Schema | None"
    rules: Sequence[Rule] = ()

    @property
    def names(self) -> list[str]:
        """Of its asset checks."""
        return [SCHEMA] * (self.schema is not None) + [rule.name for rule in self.rules]


def load_rules(
    table: str, given: Any, folder: Path, find_table: Callable[[str], Location]
) -> TableRules:
    """`given` is what `checks` has for one table. Raises for anything misspelt."""
    if not isinstance(given, dict):
        return TableRules(load_schema(given, folder))
    try:
        written = _Written.model_validate(given)
        rules = list(_rules_of(written, find_table))
    except ValidationError as error:
        fault = error.errors()[0]
        known = "schema, not_null, unique, accepted_values, references, fresh and sql"
        cause = (
            f"is no rule. There are {known}"
            if "extra" in fault["type"]
            else fault["msg"]
        )
        raise SettingsError(f"checks: {table}: {fault['loc'][0]}: {cause}.") from None
    except SettingsError as error:
        raise SettingsError(f"checks: {table}: {error}") from None
    names = [*_BUILT_IN, *(rule.name for rule in rules)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SettingsError(
            f"checks: {table}: two checks would be named {repeated[0]}."
        )
    if not rules and written.pandera is None:
        raise SettingsError(f"checks: {table} has no rule.")
    schema = None if written.pandera is None else load_schema(written.pandera, folder)
    return TableRules(schema, rules)


def _rules_of(
    written: _Written, find_table: Callable[[str], Location]
) -> Iterator[Rule]:
    def rule(kind: str, columns: Sequence[str], test: Any, **more: Any) -> Rule:
        name = _plain("_".join([kind, *columns]))
        return Rule(name, f"{kind}: {', '.join(columns)}", tuple(columns), test, **more)

    for column in written.not_null:
        yield rule("not_null", [column], partial(_not_null, column))
    for key in written.unique:
        columns = [key] if isinstance(key, str) else key
        yield rule("unique", columns, partial(_unique, columns))
    for column, values in written.accepted_values.items():
        yield rule("accepted_values", [column], partial(_accepted, column, values))
    for column, target in written.references.items():
        table_name, _, other_column = target.rpartition(".")
        other = find_table(table_name or target)
        test = partial(_references, column, other, other_column)
        yield rule("references", [column], test, other_tables={other: (other_column,)})
    for column, limit in written.fresh.items():
        age = _AGE.fullmatch(limit)
        if age is None:
            raise SettingsError(
                f"fresh: {limit} is not an age such as 30m, 12h, 2d or 1w."
            )
        oldest = timedelta(**{_UNITS[age[2]]: int(age[1])})
        yield rule("fresh", [column], partial(_fresh, column, oldest))
    for name, text in written.sql.items():
        query = parse_query(text)
        named = (
            ".".join(part.sql("databricks") for part in t.parts)
            for t in tables_in(query)
        )
        others = dict.fromkeys(map(find_table, named), ())
        yield Rule(
            _plain(name), f"sql: {name}", (), partial(_sql, text, find_table), others
        )


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _column(rows: "pl.LazyFrame", name: str) -> "pl.Expr":
    import polars as pl

    names = rows.collect_schema().names()
    for position, own in enumerate(names):
        if own.lower() == name.lower():
            return pl.nth(position)
    raise SettingsError(f"there is no column {name}")


def _kind(rows: "pl.LazyFrame", name: str) -> "pl.DataType":
    return rows.select(_column(rows, name)).collect_schema().dtypes()[0]


def _by_pandera(rows: "pl.LazyFrame", holds: "pl.Expr", fault: str) -> Breach | None:
    import pandera.polars as pa

    pa.DataFrameSchema().get_backend(rows)  # registers pandera's checks for Polars
    check = pa.Check(lambda data: data.lazyframe.select(holds.fill_null(True)))
    broken = ~check(rows).check_output.collect().to_series()
    if not broken.any():
        return None
    examples = rows.filter(~holds).head(_EXAMPLE_ROWS).collect(engine="streaming")
    return _breach(int(broken.sum()), fault, examples)


def _breach(count: int, fault: str, examples: "pl.DataFrame") -> Breach:
    return Breach(
        f"{count:,} {'row' if count == 1 else 'rows'} {fault}", count, examples
    )


def _not_null(name: str, rows: "pl.LazyFrame", around: Surroundings) -> Breach | None:
    return _by_pandera(rows, _column(rows, name).is_not_null(), "with a null")


def _unique(
    names: list[str], rows: "pl.LazyFrame", around: Surroundings
) -> Breach | None:
    import polars as pl

    key = [_column(rows, name) for name in names]
    has_null = pl.any_horizontal(column.is_null() for column in key)
    return _by_pandera(
        rows, has_null | pl.struct(key).is_unique(), "with a repeated value"
    )


def _accepted(
    name: str, values: list[Any], rows: "pl.LazyFrame", around: Surroundings
) -> Breach | None:
    """YAML makes a number of `1`, so the values are compared in the column's type."""
    import polars as pl

    column = _column(rows, name)
    kind = _kind(rows, name)
    texts = [
        str(v).lower() if isinstance(v, bool) else str(v)
        for v in values
        if v is not None
    ]
    accepted = pl.Series(texts, dtype=pl.String)
    if kind.is_numeric():
        accepted = accepted.cast(kind, strict=False).drop_nulls()
    else:
        column = column.cast(pl.String)
    return _by_pandera(rows, column.is_in(accepted.implode()), "with another value")


def _references(
    name: str,
    other: Location,
    other_name: str,
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    import polars as pl

    targets = around.rows_of(other)
    kinds = {_kind(rows, name), _kind(targets, other_name)}
    shared: Any = kinds.pop() if len(kinds) == 1 else pl.String
    if len(kinds) > 1 and all(kind.is_numeric() for kind in kinds):
        shared = pl.Decimal(38, 12)
    known = targets.select(
        _column(targets, other_name).cast(shared).drop_nulls().unique()
    )
    is_known = (
        _column(rows, name).cast(shared).is_in(known.collect().to_series().implode())
    )
    return _by_pandera(
        rows, is_known, f"with a value that is not in {other}.{other_name}"
    )


def _fresh(
    name: str, oldest: timedelta, rows: "pl.LazyFrame", around: Surroundings
) -> Breach | None:
    """A date counts from its midnight, and a time without a zone is in UTC."""
    newest = rows.select(_column(rows, name).max()).collect().item()
    if newest is None:
        return Breach("there is no value")
    try:
        moment = datetime.fromisoformat(newest) if isinstance(newest, str) else newest
        moment = (
            moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        )
    except (ValueError, TypeError):
        return Breach("its values are not dates or times")
    age = around.now - moment.replace(tzinfo=moment.tzinfo or UTC)
    if age <= oldest:
        return None
    shown = newest if isinstance(newest, date) else moment
    return Breach(f"the newest value is {shown}, which is {_in_words(age)} old")


def _in_words(age: timedelta) -> str:
    hours, minutes = divmod(age.seconds // 60, 60)
    parts = {"d": age.days, "h": hours, "m": minutes}
    return " ".join(f"{count}{unit}" for unit, count in parts.items() if count) or "0m"


def _sql(
    text: str,
    find_table: Callable[[str], Location],
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    from fabric_assets.lakehouse.names import table_name

    found = run_query(
        parse_query(text), lambda name: around.rows_of(find_table(table_name(name)))
    )
    return (
        _breach(found.height, "came back", found.head(_EXAMPLE_ROWS))
        if found.height
        else None
    )
