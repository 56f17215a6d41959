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
# A row that breaks a rule: its number from 1, the column, the check and the value.
_Case = tuple[int, str | None, str, str | None]

DAY_COLUMN = "batch_date"
_SAMPLE_ROWS = 5  # for each check that failed
_VALUE_LENGTH = 80
_CAUSE_LENGTH = 200
_SAMPLE_SCHEMA = {
    "row": pl.Int64,
    "column": pl.String,
    "check": pl.String,
    "value": pl.String,
}
# The name under which `raise_warning` checks report.
WARNINGS_CHECK = "schema_warnings"
# The text of other errors may quote rows.
_ERRORS_WITHOUT_VALUES = (
    pl.exceptions.ColumnNotFoundError,
    NameError,
    AttributeError,
)


@dataclass(frozen=True)
class Violation:
    """How some rows fail their schema."""

    message: str
    failing_rows: int  # all rows, when a fault is not one of particular rows
    # Row (from 1), column, check and value: never a whole row.
    sample: pl.DataFrame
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
    return (
        schema if isinstance(schema, pa.DataFrameSchema) else schema.to_schema()
    )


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
    used = [option for option, is_used in repairs.items() if is_used]
    if used:
        raise SettingsError(
            f"The schema {schema.name or ''} uses {', '.join(used)}, but the audit only"
            " judges rows and never changes them. Take that out, and make the change"
            " at the source.",
        )


def has_warnings(schema: Schema | None) -> bool:
    """Whether any of the schema's checks has `raise_warning`."""
    if not schema:
        return False
    schema = as_schema(schema)
    parts = [schema, *schema.columns.values()]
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
    schema: Schema,
    frame: pl.LazyFrame,
    *,
    day: str = "",
    from_text: bool = False,
) -> str | None:
    """Returns what the checks with `raise_warning` found, or None."""
    if not has_warnings(schema):
        return None
    verdict = _judge(schema, frame, "", day, from_text, of_warnings=True)
    return verdict.message if verdict else None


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
        rows = rows.with_columns(
            pl.lit(date.fromisoformat(day)).alias(DAY_COLUMN),
        )
    columns = _columns(schema, rows)
    types = _declared_types(schema, columns, rows)
    seen = rows.with_columns(
        _as_declared(rows.collect_schema(), types, from_text),
    )
    rules = list(_checks(schema, columns, seen, of_warnings=of_warnings))
    faults: list[str] = []
    if not of_warnings:
        checked_types = {} if from_text else types
        faults += _layout_faults(schema, columns, seen, checked_types)
        keyed = rows
        if day:
            keyed = rows.with_columns(pl.lit(day).alias(DAY_COLUMN))
        rules = [
            *_unread(rows, seen),
            *_nulls_and_keys(schema, columns, keyed),
            *rules,
        ]

    findings = _Findings(rows, height, faults)
    for rule in rules:
        findings.apply(rule)
    if not findings.faults:
        return None
    message = "; ".join(findings.faults)
    if not of_warnings:
        subject = name or schema.name or "The table"
        message = f"{subject} failed its check. {message}"
    return Violation(
        message=message,
        failing_rows=findings.failing_rows(),
        sample=pl.DataFrame(findings.sample, _SAMPLE_SCHEMA, orient="row"),
        a_check_raised=findings.a_check_raised,
    )


class _Findings:
    """What is wrong with some rows, as one rule after another is applied."""

    def __init__(
        self,
        rows: pl.LazyFrame,
        height: int,
        faults: list[str],
    ) -> None:
        self.faults = faults
        self.sample: list[_Case] = []
        self.a_check_raised = False
        self._rows = rows
        self._height = height
        # For each fault of particular rows.
        self._broken_rows: list[pl.Series] = []

    def apply(self, rule: _Rule) -> None:
        label = f"{rule.column}: {rule.name}" if rule.column else rule.name
        try:
            broken = rule.broken()
        except (Exception, pl.exceptions.PanicException) as error:
            # A check is the user's code, so it may raise anything.
            raise_if_unreachable(error)
            self.faults.append(f"{label} raised {_describe(error)}")
            self.a_check_raised = True
            return
        if not broken.any():
            return
        if len(broken) != self._height:  # a verdict on all rows together
            self.faults.append(label)
            return
        self._broken_rows.append(broken)
        cases = _cases(rule, broken, self._rows)
        self.sample += cases
        *_, first_value = cases[0]
        example = "" if first_value is None else f", such as {first_value!r}"
        self.faults.append(f"{label} ({broken.sum():,}{example})")

    def failing_rows(self) -> int:
        """Counts the rows at fault. That is all, if any fault is not of particular rows."""
        if len(self._broken_rows) != len(self.faults):
            return self._height
        breaks_any_rule = reduce(or_, self._broken_rows)
        return int(breaks_any_rule.sum())


def _describe(error: BaseException) -> str:
    """Names an error, with its text only if that cannot quote a row."""
    name = type(error).__name__
    if not isinstance(error, _ERRORS_WITHOUT_VALUES):
        return name
    first_line, _, _ = str(error).partition("\n")
    return f"{name}: {first_line[:_CAUSE_LENGTH]}"


def _columns(
    schema: pa.DataFrameSchema,
    rows: pl.LazyFrame,
) -> dict[str, list[str]]:
    """Returns, for each column of the schema, the stored columns that it stands for."""
    stored = rows.collect_schema().names()
    named = {
        name for name, column in schema.columns.items() if not column.regex
    }
    columns = {}
    for name, column in schema.columns.items():
        if column.regex:
            matches = rows.select(column.selector).collect_schema().names()
            columns[name] = [match for match in matches if match not in named]
        elif name in stored:
            columns[name] = [name]
        else:
            columns[name] = []
    return columns


def _declared_types(
    schema: pa.DataFrameSchema,
    columns: Mapping[str, list[str]],
    rows: pl.LazyFrame,
) -> dict[str, Any]:
    """Returns each stored column's type in the schema, or None where it gives none."""
    if not columns:
        return dict.fromkeys(rows.collect_schema(), schema.dtype)
    return {
        name: schema.dtype or schema.columns[declared].dtype
        for declared, matches in columns.items()
        for name in matches
    }


def _as_declared(
    stored: pl.Schema,
    types: Mapping[str, Any],
    from_text: bool,
) -> Iterator[pl.Expr]:
    """Lets `int`, `float` and `datetime` stand for each type of Spark's that is one."""
    for name, declared in types.items():
        column = pl.col(name)
        actual = stored[name]
        wanted: Any = getattr(declared, "type", None)
        fits_int = wanted == pl.Int64 and actual.is_integer()
        fits_float = wanted == pl.Float64 and actual.is_numeric()
        wants_naive_time = (
            isinstance(wanted, pl.Datetime) and not wanted.time_zone
        )
        if from_text and actual == pl.String:
            yield _parsed(column.str.strip_chars(), wanted, otherwise=column)
        elif fits_int or fits_float:
            if actual == pl.Float32:  # by way of text, a 32-bit 0.1 stays 0.1
                column = column.cast(pl.String)
            yield column.cast(wanted)
        elif wants_naive_time and actual == pl.Datetime:
            naive = column.dt.replace_time_zone(None)
            yield naive.dt.cast_time_unit(wanted.time_unit)


def _parsed(text: pl.Expr, wanted: Any, otherwise: pl.Expr) -> pl.Expr:
    """Reads text as the wanted type, and gives null where it is no such value.

    `1,250` could be two numbers, and so is none.
    """
    if wanted is not None and wanted.is_numeric():
        pointed = text.str.replace(
            r"^([-+]?\d+),(\d{1,2}|\d{4,})$",
            "${1}.${2}",
        )
        whole = pointed.str.replace(r"\.0*$", "")
        number = whole if wanted.is_integer() else pointed
        return number.cast(wanted, strict=False)
    if wanted == pl.Boolean:
        words = {"true": True, "1": True, "false": False, "0": False}
        return text.str.to_lowercase().replace_strict(words, default=None)
    if wanted == pl.Date:
        return text.str.to_date("%Y-%m-%d", strict=False)
    if wanted == pl.Datetime:
        return text.str.replace("T", " ").str.to_datetime(
            "%Y-%m-%d %H:%M:%S%.f",
            strict=False,
        )
    return otherwise


def _unread(rows: pl.LazyFrame, seen: pl.LazyFrame) -> Iterator[_Rule]:
    """Yields a rule for each column that was read from text: no value may be lost."""

    def is_unread(name: str) -> pl.Series:
        return _nulls(seen, name) & ~_nulls(rows, name)

    stored = rows.collect_schema()
    for name, kind in seen.collect_schema().items():
        if stored[name] == pl.String and kind != pl.String:
            yield _Rule(
                name,
                f"its text cannot be read as {kind}",
                partial(is_unread, name),
            )


def _layout_faults(
    schema: pa.DataFrameSchema,
    columns: Mapping[str, list[str]],
    rows: pl.LazyFrame,
    types: Mapping[str, Any],
) -> Iterator[str]:
    stored = rows.collect_schema()
    for name, matches in columns.items():
        if not matches and schema.columns[name].required:
            yield f"{name}: the column is missing"
    for name, wanted in types.items():
        if wanted is None:
            continue
        if not wanted.check(stored[name], pa.PolarsData(rows, name)):
            yield (
                f"{name}: dtype is {stored[name]}, not {wanted}, so cast it or mend the"
                " schema"
            )
    declared = [name for matches in columns.values() for name in matches]
    if schema.strict:
        for name in stored:
            if name not in declared:
                yield f"{name}: not in the strict schema"
    if schema.ordered:
        order = [name for name in declared if name != DAY_COLUMN]
        stored_order = [name for name in stored if name in order]
        if order != stored_order:
            yield f"the columns are not in the order {', '.join(order)}"


def _nulls_and_keys(
    schema: pa.DataFrameSchema,
    columns: Mapping[str, list[str]],
    rows: pl.LazyFrame,
) -> Iterator[_Rule]:
    for declared, matches in columns.items():
        column = schema.columns[declared]
        for name in matches:
            if not column.nullable:
                yield _Rule(name, "not_nullable", partial(_nulls, rows, name))
            if column.unique:
                yield _Rule(name, "unique", partial(_repeats, rows, [name]))
    keys: list[Any] = schema.unique or []
    if keys and isinstance(keys[0], str):  # one key, in place of a list of them
        keys = [keys]
    for key in keys:
        # An absent column is optional, or reported already. A misspelt one raises.
        present = [name for name in key if columns.get(name) != []]
        if present:
            label = f"unique({', '.join(key)})"
            yield _Rule(None, label, partial(_repeats, rows, present))


def _checks(
    schema: pa.DataFrameSchema,
    columns: Mapping[str, list[str]],
    rows: pl.LazyFrame,
    *,
    of_warnings: bool,
) -> Iterator[_Rule]:
    checks_by_column: list[tuple[str | None, Any]] = []
    for declared, matches in columns.items():
        for match in matches:
            checks_by_column.append((match, schema.columns[declared].checks))
    checks_by_column.append((None, schema.checks))
    for name, checks in checks_by_column:
        for check in checks:
            if check.raise_warning == of_warnings:
                label = str(check.error or check.name)
                yield _Rule(name, label, partial(_fails, check, rows, name))


def _fails(
    check: pa.Check,
    rows: pl.LazyFrame,
    column: str | None,
) -> pl.Series:
    passed: pl.Series = check(rows, column).check_output.collect().to_series()
    if passed.dtype != pl.Boolean:
        raise TypeError("A check must give booleans.")
    return ~passed


def _nulls(rows: pl.LazyFrame, name: str) -> pl.Series:
    """Marks the rows in which a column is null. As in pandera, NaN counts as null."""
    values = pl.col(name)
    if rows.collect_schema()[name].is_float():
        values = values.fill_nan(None)
    return rows.select(values.is_null()).collect(engine="streaming").to_series()


def _repeats(rows: pl.LazyFrame, key: Sequence[str]) -> pl.Series:
    """Marks the rows whose key occurs more than once.

    It holds 8 bytes for each row. Only keys whose hashes repeat are compared in full.
    """
    hashes = (
        rows.select(pl.struct(key).hash())
        .collect(engine="streaming")
        .to_series()
    )
    in_order = hashes.sort()
    suspects = in_order.filter(in_order == in_order.shift()).implode()
    # At first this marks every suspect. Those whose keys differ after all are then cleared.
    is_repeat = hashes.is_in(suspects)
    if is_repeat.any():
        keys = rows.select(key=pl.struct(key))
        is_suspect = pl.col("key").hash().is_in(suspects)
        suspect_keys = keys.filter(is_suspect).collect(engine="streaming")[
            "key"
        ]
        is_repeat.scatter(is_repeat.arg_true(), suspect_keys.is_duplicated())
    return is_repeat


def _cases(rule: _Rule, broken: pl.Series, rows: pl.LazyFrame) -> list[_Case]:
    """Returns the first rows that break a rule.

    Only a rule on one column has an offending value.
    """
    verdicts = broken.to_frame("broken").lazy().with_row_index()
    first = verdicts.filter("broken").head(_SAMPLE_ROWS)
    indexes = first.collect(engine="streaming")["index"].to_list()
    values: list[Any] = [None] * len(indexes)
    if rule.column:
        values = _values_at(rows, rule.column, indexes)
    cases: list[_Case] = []
    for index, value in zip(indexes, values, strict=True):
        text = None if value is None else str(value)[:_VALUE_LENGTH]
        cases.append((index + 1, rule.column, rule.name, text))
    return cases


def _values_at(rows: pl.LazyFrame, name: str, indexes: list[int]) -> list[Any]:
    """Returns a column's values in these rows, and reads no further than the last."""
    column = rows.select(value=pl.col(name))
    numbered = column.head(indexes[-1] + 1).with_row_index()
    chosen = numbered.filter(pl.col("index").is_in(indexes))
    return chosen.collect(engine="streaming")["value"].to_list()
