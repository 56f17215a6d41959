"""Judges rows, as they are stored, by a pandera schema, and explains what failed.

`schema.validate` is not used, because it holds all rows in memory and PANDERA_*
variables switch it off. Instead each check runs on its own over all rows, lazily.
Polars then streams a check that looks at one row at a time, and gives any other the
whole of its columns.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial, reduce
from operator import or_
from typing import Any

import pandera.polars as pa
import polars as pl

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.reading import raise_if_unreachable

Schema = pa.DataFrameSchema | type[pa.DataFrameModel]

DAY_COLUMN = "batch_date"
_SAMPLE_ROWS = 5  # for each check that failed
_VALUE_LENGTH = 80
_SAMPLE_SCHEMA = {
    "row": pl.Int64,
    "column": pl.String,
    "check": pl.String,
    "value": pl.String,
}
WARNINGS_CHECK = "schema_warnings"  # the name under which `raise_warning` checks report
# The text of other errors may quote rows.
_ERRORS_WITHOUT_VALUES = (pl.exceptions.ColumnNotFoundError, NameError, AttributeError)


@dataclass(frozen=True)
class Violation:
    message: str
    failing_rows: int  # all rows, when a fault is not one of particular rows
    sample: pl.DataFrame  # row (from 1), column, check and value: never a whole row
    a_check_raised: bool = False

    @classmethod
    def of_all_rows(cls, message: str, rows: int = 0) -> "Violation":
        return cls(message, rows, pl.DataFrame(schema=_SAMPLE_SCHEMA))


@dataclass(frozen=True)
class _Rule:
    column: str | None  # None for a rule on several columns
    name: str
    # True where it is broken: one bit for each row, or a verdict on all rows together.
    broken: Callable[[], pl.Series]


def as_schema(schema: Schema) -> pa.DataFrameSchema:
    return schema if isinstance(schema, pa.DataFrameSchema) else schema.to_schema()


def refuse_repairs(schema: Schema | None) -> None:
    """Raises for an option by which pandera would change the rows, and not the files."""
    if schema is None:
        return
    schema = as_schema(schema)
    parts = [schema, *schema.columns.values()]
    repairs = {
        "coerce": any(part.coerce for part in parts),
        "default": any(
            column.default is not None for column in schema.columns.values()
        ),
        'strict="filter"': schema.strict == "filter",
        "drop_invalid_rows": any(part.drop_invalid_rows for part in parts),
        "add_missing_columns": schema.add_missing_columns,
        "parsers": any(part.parsers for part in parts),
    }
    if used := [option for option, is_used in repairs.items() if is_used]:
        raise SettingsError(
            f"The schema {schema.name or ''} uses {', '.join(used)}, but the audit only"
            " judges rows and never changes them. Take that out, and make the change"
            " at the source."
        )


def has_warnings(schema: Schema | None) -> bool:
    parts = [found := as_schema(schema), *found.columns.values()] if schema else []
    return any(check.raise_warning for part in parts for check in part.checks)


def violation(
    schema: Schema,
    frame: pl.DataFrame | pl.LazyFrame,
    *,
    name: str | None = None,
    day: str = "",
    from_text: bool = False,
) -> Violation | None:
    """Judges all rows of `frame` together. `name` is what the message calls them.

    The `day` is a column only for a schema that names it. With `from_text`, a column of
    text is read as the type that the schema gives it, and no other type is checked.
    """
    return _judge(schema, frame, name, day, from_text, of_warnings=False)


def warning(
    schema: Schema, frame: pl.LazyFrame, *, day: str = "", from_text: bool = False
) -> str | None:
    """What the checks with `raise_warning` found."""
    if not has_warnings(schema):
        return None
    found = _judge(schema, frame, "", day, from_text, of_warnings=True)
    return found.message if found else None


def _judge(
    schema: Schema,
    frame: pl.DataFrame | pl.LazyFrame,
    name: str | None,
    day: str,
    from_text: bool,
    *,
    of_warnings: bool,
) -> Violation | None:
    schema = as_schema(schema)
    rows = frame.lazy()
    schema.get_backend(rows)  # registers pandera's checks for Polars
    height: int = rows.select(pl.len()).collect().item()
    if day and DAY_COLUMN in schema.columns:
        rows = rows.with_columns(pl.lit(date.fromisoformat(day)).alias(DAY_COLUMN))
    columns = _columns(schema, rows)
    types = _declared_types(schema, columns, rows)
    seen = rows.with_columns(_as_declared(rows.collect_schema(), types, from_text))
    rules = list(_checks(schema, columns, seen, of_warnings=of_warnings))
    faults: list[str] = []
    if not of_warnings:
        faults += _layout_faults(schema, columns, seen, {} if from_text else types)
        keyed = rows.with_columns(pl.lit(day).alias(DAY_COLUMN)) if day else rows
        rules = [*_unread(rows, seen), *_nulls_and_keys(schema, columns, keyed), *rules]

    broken_rows: list[pl.Series] = []
    a_check_raised = False
    sample: list[tuple[int, str | None, str, str | None]] = []
    for rule in rules:
        label = f"{rule.column}: {rule.name}" if rule.column else rule.name
        try:
            broken = rule.broken()
        except (
            Exception,
            pl.exceptions.PanicException,
        ) as error:  # a check is the user's code
            raise_if_unreachable(error)
            cause = str(error).partition("\n")[0][:200]
            detail = f": {cause}" if isinstance(error, _ERRORS_WITHOUT_VALUES) else ""
            faults.append(f"{label} raised {type(error).__name__}{detail}")
            a_check_raised = True
            continue
        if not broken.any():
            continue
        if len(broken) != height:
            faults.append(label)
            continue
        broken_rows.append(broken)
        cases = _cases(rule, broken, rows)
        sample += cases
        example = "" if cases[0][3] is None else f", such as {cases[0][3]!r}"
        faults.append(f"{label} ({broken.sum():,}{example})")
    if not faults:
        return None
    only_rows = len(broken_rows) == len(faults)
    opening = (
        ""
        if of_warnings
        else f"{name or schema.name or 'The table'} failed its check. "
    )
    return Violation(
        opening + "; ".join(faults),
        int(reduce(or_, broken_rows).sum()) if only_rows else height,
        pl.DataFrame(sample, _SAMPLE_SCHEMA, orient="row"),
        a_check_raised,
    )


def _columns(schema: pa.DataFrameSchema, rows: pl.LazyFrame) -> dict[str, list[str]]:
    """For each column of the schema, the stored columns that it stands for."""
    stored = rows.collect_schema().names()
    named = {name for name, column in schema.columns.items() if not column.regex}
    return {
        name: (
            [
                found
                for found in rows.select(column.selector).collect_schema().names()
                if found not in named
            ]
            if column.regex
            else [name] * (name in stored)
        )
        for name, column in schema.columns.items()
    }


def _declared_types(
    schema: pa.DataFrameSchema, columns: Mapping[str, list[str]], rows: pl.LazyFrame
) -> dict[str, Any]:
    """By stored column, in the schema's order. None where it gives no type."""
    if not columns:
        return dict.fromkeys(rows.collect_schema(), schema.dtype)
    return {
        name: schema.dtype or schema.columns[declared].dtype
        for declared, found in columns.items()
        for name in found
    }


def _as_declared(
    stored: pl.Schema, types: Mapping[str, Any], from_text: bool
) -> Iterator[pl.Expr]:
    """Lets `int`, `float` and `datetime` stand for each type of Spark's that is one."""
    for name, declared in types.items():
        column = pl.col(name)
        has = stored[name]
        wanted = getattr(declared, "type", None)
        if from_text and has == pl.String:
            yield _parsed(column.str.strip_chars(), wanted, column)
        elif (wanted == pl.Int64 and has.is_integer()) or (
            wanted == pl.Float64 and has.is_numeric()
        ):
            # By way of text, a 32-bit 0.1 stays 0.1.
            yield (column.cast(pl.String) if has == pl.Float32 else column).cast(wanted)
        elif (
            isinstance(wanted, pl.Datetime)
            and has == pl.Datetime
            and not wanted.time_zone
        ):
            yield column.dt.replace_time_zone(None).dt.cast_time_unit(wanted.time_unit)


def _parsed(text: pl.Expr, wanted: Any, otherwise: pl.Expr) -> pl.Expr:
    """Null where the text is no such value.

    `1,250` could be two numbers, and so is none.
    """
    if wanted is not None and wanted.is_numeric():
        pointed = text.str.replace(r"^([-+]?\d+),(\d{1,2}|\d{4,})$", "${1}.${2}")
        whole = pointed.str.replace(r"\.0*$", "")
        return (whole if wanted.is_integer() else pointed).cast(wanted, strict=False)
    if wanted == pl.Boolean:
        words = {"true": True, "1": True, "false": False, "0": False}
        return text.str.to_lowercase().replace_strict(words, default=None)
    if wanted == pl.Date:
        return text.str.to_date("%Y-%m-%d", strict=False)
    if wanted == pl.Datetime:
        return text.str.replace("T", " ").str.to_datetime(
            "%Y-%m-%d %H:%M:%S%.f", strict=False
        )
    return otherwise


def _unread(rows: pl.LazyFrame, seen: pl.LazyFrame) -> Iterator[_Rule]:
    def is_unread(name: str) -> pl.Series:
        return _nulls(seen, name) & ~_nulls(rows, name)

    stored = rows.collect_schema()
    for name, kind in seen.collect_schema().items():
        if stored[name] == pl.String != kind:
            yield _Rule(
                name, f"its text cannot be read as {kind}", partial(is_unread, name)
            )


def _layout_faults(
    schema: pa.DataFrameSchema,
    columns: Mapping[str, list[str]],
    rows: pl.LazyFrame,
    types: Mapping[str, Any],
) -> Iterator[str]:
    stored = rows.collect_schema()
    for name, found in columns.items():
        if not found and schema.columns[name].required:
            yield f"{name}: the column is missing"
    for name, wanted in types.items():
        if wanted is not None and not wanted.check(
            stored[name], pa.PolarsData(rows, name)
        ):
            yield (
                f"{name}: dtype is {stored[name]}, not {wanted}, so cast it or mend the"
                " schema"
            )
    declared = [name for found in columns.values() for name in found]
    if schema.strict:
        yield from (
            f"{name}: not in the strict schema"
            for name in stored
            if name not in declared
        )
    if schema.ordered:
        order = [name for name in declared if name != DAY_COLUMN]
        if order != [name for name in stored if name in order]:
            yield f"the columns are not in the order {', '.join(order)}"


def _nulls_and_keys(
    schema: pa.DataFrameSchema, columns: Mapping[str, list[str]], rows: pl.LazyFrame
) -> Iterator[_Rule]:
    for declared, found in columns.items():
        for name in found:
            if not schema.columns[declared].nullable:
                yield _Rule(name, "not_nullable", partial(_nulls, rows, name))
            if schema.columns[declared].unique:
                yield _Rule(name, "unique", partial(_repeats, rows, [name]))
    unique: list[Any] = schema.unique or []
    for key in [unique] if unique and isinstance(unique[0], str) else unique:
        # An absent column is optional, or reported already. A misspelt one raises.
        if present := [name for name in key if columns.get(name) != []]:
            yield _Rule(
                None, f"unique({', '.join(key)})", partial(_repeats, rows, present)
            )


def _checks(
    schema: pa.DataFrameSchema,
    columns: Mapping[str, list[str]],
    rows: pl.LazyFrame,
    *,
    of_warnings: bool,
) -> Iterator[_Rule]:
    checks = [
        (name, schema.columns[declared].checks)
        for declared in columns
        for name in columns[declared]
    ]
    for name, found in [*checks, (None, schema.checks)]:
        for check in found:
            if check.raise_warning == of_warnings:
                yield _Rule(
                    name,
                    str(check.error or check.name),
                    partial(_fails, check, rows, name),
                )


def _fails(check: pa.Check, rows: pl.LazyFrame, column: str | None) -> pl.Series:
    passed: pl.Series = check(rows, column).check_output.collect().to_series()
    if passed.dtype != pl.Boolean:
        raise TypeError("A check must give booleans.")
    return ~passed


def _nulls(rows: pl.LazyFrame, name: str) -> pl.Series:
    """As in pandera, NaN counts as null."""
    values = (
        pl.col(name).fill_nan(None)
        if rows.collect_schema()[name].is_float()
        else pl.col(name)
    )
    return rows.select(values.is_null()).collect(engine="streaming").to_series()


def _repeats(rows: pl.LazyFrame, key: Sequence[str]) -> pl.Series:
    """Holds 8 bytes for each row.

    Only keys whose hashes repeat are then compared in full.
    """
    hashes = rows.select(pl.struct(key).hash()).collect(engine="streaming").to_series()
    in_order = hashes.sort()
    suspects = in_order.filter(in_order == in_order.shift()).implode()
    broken = hashes.is_in(suspects)
    if broken.any():
        keys = rows.select(key=pl.struct(key)).filter(
            pl.col("key").hash().is_in(suspects)
        )
        broken.scatter(
            broken.arg_true(), keys.collect(engine="streaming")["key"].is_duplicated()
        )
    return broken


def _cases(
    rule: _Rule, broken: pl.Series, rows: pl.LazyFrame
) -> list[tuple[int, str | None, str, str | None]]:
    """The first rows that break a rule.

    Only a rule on one column has an offending value.
    """
    first = (
        broken.to_frame("broken")
        .lazy()
        .with_row_index()
        .filter("broken")
        .head(_SAMPLE_ROWS)
    )
    numbers = first.collect(engine="streaming")["index"].to_list()
    values = [None] * len(numbers)
    if rule.column:
        column = (
            rows.select(value=pl.col(rule.column))
            .head(numbers[-1] + 1)
            .with_row_index()
        )
        found = column.filter(pl.col("index").is_in(numbers)).collect(
            engine="streaming"
        )
        values = found["value"].to_list()
    return [
        (
            number + 1,
            rule.column,
            rule.name,
            None if value is None else str(value)[:_VALUE_LENGTH],
        )
        for number, value in zip(numbers, values, strict=True)
    ]
