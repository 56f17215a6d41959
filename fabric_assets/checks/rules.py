"""A table's checks as `fabric-assets.yaml` gives them: a pandera schema, and rules as dbt has.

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
    """How a table breaks a rule."""

    message: str  # has the count or the figure, and no row
    count: int = 0
    examples: "pl.DataFrame | None" = None


@dataclass(frozen=True)
class Rule:
    """One rule on a table, which is one asset check."""

    name: str  # of its asset check, such as not_null_amount
    title: str  # as the YAML has it, such as not_null: amount
    columns: tuple[str, ...]
    test: Callable[["pl.LazyFrame", Surroundings], Breach | None]
    # Each with the columns of it that the rule reads.
    other_tables: Mapping[Location, tuple[str, ...]] = field(
        default_factory=dict,
    )

    def breach(
        self,
        rows: "pl.LazyFrame",
        around: Surroundings,
    ) -> Breach | None:
        """Tests the rows, and returns how they break the rule, or None.

        A column's name matches in any case, as in Spark.
        """
        try:
            return self.test(rows, around)
        except SettingsError as error:
            return Breach(str(error))


@dataclass(frozen=True)
class TableRules:
    """All of the user's checks on one table."""

    schema: "Schema | None"
    rules: Sequence[Rule] = ()

    @property
    def names(self) -> list[str]:
        """The names of its asset checks."""
        names = [rule.name for rule in self.rules]
        if self.schema is not None:
            names.insert(0, SCHEMA)
        return names


def load_rules(
    table: str,
    given: Any,
    folder: Path,
    find_table: Callable[[str], Location],
) -> TableRules:
    """Reads what `checks` has for one table. Raises for anything misspelt."""
    if not isinstance(given, dict):
        return TableRules(load_schema(given, folder))
    try:
        written = _Written.model_validate(given)
        rules = list(_rules_of(written, find_table))
    except ValidationError as error:
        fault = error.errors()[0]
        known = "schema, not_null, unique, accepted_values, references, fresh and sql"
        cause = fault["msg"]
        if "extra" in fault["type"]:
            cause = f"is no rule. There are {known}"
        raise SettingsError(
            f"checks: {table}: {fault['loc'][0]}: {cause}.",
        ) from None
    except SettingsError as error:
        raise SettingsError(f"checks: {table}: {error}") from None
    names = [*_BUILT_IN, *(rule.name for rule in rules)]
    repeated = [name for name in names if names.count(name) > 1]
    if repeated:
        raise SettingsError(
            f"checks: {table}: two checks would be named {repeated[0]}.",
        )
    if not rules and written.pandera is None:
        raise SettingsError(f"checks: {table} has no rule.")
    schema = (
        None
        if written.pandera is None
        else load_schema(written.pandera, folder)
    )
    return TableRules(schema, rules)


def _rules_of(
    written: _Written,
    find_table: Callable[[str], Location],
) -> Iterator[Rule]:
    def rule(kind: str, columns: Sequence[str], test: Any, **more: Any) -> Rule:
        name = _plain("_".join([kind, *columns]))
        title = f"{kind}: {', '.join(columns)}"
        return Rule(name, title, tuple(columns), test, **more)

    for column in written.not_null:
        yield rule("not_null", [column], partial(_not_null, column))
    for key in written.unique:
        columns = [key] if isinstance(key, str) else key
        yield rule("unique", columns, partial(_unique, columns))
    for column, values in written.accepted_values.items():
        yield rule(
            "accepted_values",
            [column],
            partial(_accepted, column, values),
        )
    for column, target in written.references.items():
        table_name, _, other_column = target.rpartition(".")
        other = find_table(table_name or target)
        test = partial(_references, column, other, other_column)
        yield rule(
            "references",
            [column],
            test,
            other_tables={other: (other_column,)},
        )
    for column, limit in written.fresh.items():
        yield rule(
            "fresh",
            [column],
            partial(_fresh, column, _parse_age(limit)),
        )
    for name, text in written.sql.items():
        yield _sql_rule(name, text, find_table)


def _parse_age(text: str) -> timedelta:
    age = _AGE.fullmatch(text)
    if age is None:
        raise SettingsError(
            f"fresh: {text} is not an age such as 30m, 12h, 2d or 1w.",
        )
    count, unit = age.groups()
    return timedelta(**{_UNITS[unit]: int(count)})


def _sql_rule(
    name: str,
    text: str,
    find_table: Callable[[str], Location],
) -> Rule:
    other_tables: dict[Location, tuple[str, ...]] = {}
    for table in tables_in(parse_query(text)):
        parts = [part.sql("databricks") for part in table.parts]
        location = find_table(".".join(parts))
        other_tables[location] = ()
    return Rule(
        name=_plain(name),
        title=f"sql: {name}",
        columns=(),
        test=partial(_sql, text, find_table),
        other_tables=other_tables,
    )


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


def _column(rows: "pl.LazyFrame", name: str) -> "pl.Expr":
    import polars as pl

    names = rows.collect_schema().names()
    for position, stored_name in enumerate(names):
        if stored_name.lower() == name.lower():
            return pl.nth(position)
    raise SettingsError(f"there is no column {name}")


def _kind(rows: "pl.LazyFrame", name: str) -> "pl.DataType":
    selected = rows.select(_column(rows, name))
    return selected.collect_schema().dtypes()[0]


def _by_pandera(
    rows: "pl.LazyFrame",
    holds: "pl.Expr",
    fault: str,
) -> Breach | None:
    import pandera.polars as pa

    # Registers pandera's checks for Polars.
    pa.DataFrameSchema().get_backend(rows)
    check = pa.Check(lambda data: data.lazyframe.select(holds.fill_null(True)))
    passed = check(rows).check_output.collect().to_series()
    broken = ~passed
    if not broken.any():
        return None
    examples = (
        rows.filter(~holds).head(_EXAMPLE_ROWS).collect(engine="streaming")
    )
    return _breach(int(broken.sum()), fault, examples)


def _breach(count: int, fault: str, examples: "pl.DataFrame") -> Breach:
    noun = "row" if count == 1 else "rows"
    return Breach(f"{count:,} {noun} {fault}", count, examples)


def _not_null(
    name: str,
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    return _by_pandera(rows, _column(rows, name).is_not_null(), "with a null")


def _unique(
    names: list[str],
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    import polars as pl

    key = [_column(rows, name) for name in names]
    has_null = pl.any_horizontal(column.is_null() for column in key)
    is_unique = pl.struct(key).is_unique()
    return _by_pandera(rows, has_null | is_unique, "with a repeated value")


def _accepted(
    name: str,
    values: list[Any],
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    """Tests that a column has only these values.

    YAML makes a number of `1`, so the values are compared in the column's type.
    """
    import polars as pl

    column = _column(rows, name)
    kind = _kind(rows, name)
    texts = []
    for value in values:
        if isinstance(value, bool):
            texts.append(str(value).lower())
        elif value is not None:
            texts.append(str(value))
    accepted = pl.Series(texts, dtype=pl.String)
    if kind.is_numeric():
        accepted = accepted.cast(kind, strict=False).drop_nulls()
    else:
        column = column.cast(pl.String)
    return _by_pandera(
        rows,
        column.is_in(accepted.implode()),
        "with another value",
    )


def _references(
    name: str,
    other: Location,
    other_name: str,
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    targets = around.rows_of(other)
    common_type = _common_type(_kind(rows, name), _kind(targets, other_name))
    target_column = _column(targets, other_name).cast(common_type)
    known = targets.select(target_column.drop_nulls().unique())
    known_values = known.collect().to_series().implode()
    is_known = _column(rows, name).cast(common_type).is_in(known_values)
    return _by_pandera(
        rows,
        is_known,
        f"with a value that is not in {other}.{other_name}",
    )


def _common_type(first: "pl.DataType", second: "pl.DataType") -> Any:
    """Returns a type in which the values of two columns can be compared."""
    import polars as pl

    if len({first, second}) == 1:
        return first
    if first.is_numeric() and second.is_numeric():
        return pl.Decimal(precision=38, scale=12)  # the widest that Spark has
    return pl.String


def _fresh(
    name: str,
    oldest: timedelta,
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    """Tests that a column's newest value is no older than `oldest`.

    A date counts from its midnight, and a time without a zone is in UTC.
    """
    newest = rows.select(_column(rows, name).max()).collect().item()
    if newest is None:
        return Breach("there is no value")
    try:
        moment = _as_datetime(newest)
    except (ValueError, TypeError):
        return Breach("its values are not dates or times")
    age = around.now - moment.replace(tzinfo=moment.tzinfo or UTC)
    if age <= oldest:
        return None
    shown = newest if isinstance(newest, date) else moment
    return Breach(f"the newest value is {shown}, which is {_in_words(age)} old")


def _as_datetime(value: Any) -> datetime:
    if isinstance(value, str):
        return datetime.fromisoformat(value)
    if isinstance(value, datetime):
        return value
    return datetime.combine(value, time())


def _in_words(age: timedelta) -> str:
    hours, minutes = divmod(age.seconds // 60, 60)
    parts = {"d": age.days, "h": hours, "m": minutes}
    words = [f"{count}{unit}" for unit, count in parts.items() if count]
    return " ".join(words) or "0m"


def _sql(
    text: str,
    find_table: Callable[[str], Location],
    rows: "pl.LazyFrame",
    around: Surroundings,
) -> Breach | None:
    from fabric_assets.lakehouse.names import table_name

    def rows_of(parts: list[str]) -> "pl.LazyFrame":
        location = find_table(table_name(parts))
        return around.rows_of(location)

    offending = run_query(parse_query(text), rows_of)
    if not offending.height:
        return None
    return _breach(offending.height, "came back", offending.head(_EXAMPLE_ROWS))
