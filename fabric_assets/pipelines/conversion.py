"""Turns a Copy's source rows into its sink's: mappings, types, and values as JSON."""

import base64
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import polars as pl

from fabric_assets.expressions.functions import to_bool
from fabric_assets.expressions.times import Moment
from fabric_assets.expressions.values import as_text, key_in
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed

_TIMESTAMP = pl.Datetime("us", "UTC")
_NAMES_OF_TYPES: dict[Any, str] = {
    pl.String: "string guid utf8 varchar nvarchar",
    pl.Int8: "sbyte byte",
    pl.Int16: "int16 short",
    pl.Int32: "int32 integer int",
    pl.Int64: "int64 long bigint",
    pl.Float32: "single float",
    pl.Float64: "double",
    pl.Boolean: "boolean",
    pl.Date: "date",
    _TIMESTAMP: "datetime datetimeoffset timestamp",
    pl.Binary: "byte[] binary",
}
_TYPES = {
    name: kind
    for kind, names in _NAMES_OF_TYPES.items()
    for name in names.split()
}
_PATH_STEP = re.compile(r"\['([^']*)'\]|\[(\d+)\]|\.?([^.\[$]+)")
_DEFAULT_PRECISION = 38  # of a decimal
_DEFAULT_SCALE = 18


@dataclass(frozen=True)
class _Mapping:
    # A column's name or position, or a path within a JSON record.
    source: str | int
    is_path: bool
    sink: str
    # The source's, then the sink's, as far as they are given.
    types: tuple[Any, ...]

    @property
    def json_path(self) -> str:
        return str(self.source) if self.is_path else f"$['{self.source}']"


class Translator:
    """Applies a Copy's `translator`: its column mappings and type conversions."""

    def __init__(self, options: ActivityOptions) -> None:
        options.choice("type", "TabularTranslator")
        options.ignore("typeConversion")
        conversion = options.part("typeConversionSettings")
        self._may_truncate = bool(conversion.take("allowDataTruncation", True))
        flattening = options.part("columnFlattenSettings")
        self._separator = flattening.take("flattenColumnDelimiter")
        as_json = options.take("mapComplexValuesToString", False)
        self._as_json = {
            list: as_json or flattening.take("treatArrayAsString", False),
            dict: as_json or flattening.take("treatStructAsString", False),
        }
        self._collection = options.take("collectionReference")
        self._mappings = [
            _mapping(ActivityOptions(mapping, "mappings"))
            for mapping in options.take("mappings", [])
        ]
        self._options = options

    @property
    def has_mappings(self) -> bool:
        return bool(self._mappings)

    def table(self, rows: pl.DataFrame | list[dict[str, Any]]) -> pl.DataFrame:
        """The rows under the sink's names, and in the types that the mappings give."""
        if isinstance(rows, list):
            flat = (
                self._mapped_records(rows)
                if self._mappings
                else map(self._flattened, rows)
            )
            frame = _frame_of(
                list(flat),
                [mapping.sink for mapping in self._mappings],
            )
            sources = [frame[mapping.sink] for mapping in self._mappings]
        else:
            frame = rows
            sources = [
                _column(rows, mapping.source) for mapping in self._mappings
            ]
        columns = []
        for mapping, column in zip(self._mappings, sources, strict=True):
            for kind in mapping.types:
                column = self.converted(column, kind)
            columns.append(column.alias(mapping.sink))
        return pl.DataFrame(columns) if columns else frame

    def _mapped_records(
        self,
        records: list[dict[str, Any]],
    ) -> Iterator[dict[str, Any]]:
        """Yields a row for each JSON record, or for each member of its `collectionReference`."""
        for record in records:
            members = [record]
            if self._collection:
                members = _at(record, self._collection) or [{}]
            for member in members:
                row: dict[str, Any] = {}
                for mapping in self._mappings:
                    path = mapping.json_path
                    # A path without `$` starts at the collection's member.
                    root = record if path.startswith("$") else member
                    row[mapping.sink] = self._plain(_at(root, path))
                yield row

    def _flattened(
        self,
        record: Mapping[str, Any],
        prefix: str = "",
    ) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for name, value in record.items():
            if (
                isinstance(value, dict)
                and self._separator
                and not self._as_json[dict]
            ):
                row |= self._flattened(value, prefix + name + self._separator)
            else:
                row[prefix + name] = self._plain(value)
        return row

    def _plain(self, value: Any) -> Any:
        """A JSON value as a cell. A nested one becomes text, if the settings allow that."""
        if not isinstance(value, list | dict):
            return value
        if not self._as_json[type(value)]:
            self._options.refuse("mappings, left out for nested JSON,")
        return as_text(value)

    def converted(self, column: pl.Series, kind: Any) -> pl.Series:
        """Casts a column to a type, and fails the activity at a value that does not fit."""
        try:
            result = _converted(column, kind)
        except (pl.exceptions.PolarsError, ValueError, ArithmeticError):
            fault = f"The column {column.name} has a value that is no {kind}."
            raise ActivityFailed(fault, "TypeConversionFailure") from None
        has_fixed_scale = kind.is_integer() or kind.is_decimal()
        must_be_exact = (
            column.dtype.is_numeric()
            and has_fixed_scale
            and not self._may_truncate
        )
        if must_be_exact and (result.cast(column.dtype) != column).any():
            raise ActivityFailed(
                f"The column {column.name} would be truncated to {kind}.",
            )
        return result


def _mapping(options: ActivityOptions) -> _Mapping:
    source = options.part("source")
    sink = options.part("sink")
    path = source.take("path")
    name = source.take("name")
    ordinal = source.take("ordinal")
    sink.ignore("ordinal")
    sink_name = sink.take("name") or name or sink.refuse("name, left out,")
    types = _type_of(source, is_source=True), _type_of(sink, is_source=False)
    options.refuse_the_rest()
    given = tuple(kind for kind in types if kind is not None)
    column = path or name or int(ordinal) - 1  # ordinals count from 1
    return _Mapping(
        source=column,
        is_path=bool(path),
        sink=sink_name,
        types=given,
    )


def _type_of(side: ActivityOptions, *, is_source: bool) -> Any:
    """The Polars type that one side of a mapping asks for, or None.

    A source's physical type is what it has already, so that is ignored.
    """
    side.ignore("length")
    logical = side.take("type")
    physical = side.take("physicalType")
    precision = side.take("precision", _DEFAULT_PRECISION)
    scale = side.take("scale", _DEFAULT_SCALE)
    candidates = [logical] if is_source else [physical, logical]
    for candidate in filter(None, candidates):
        name = str(candidate).lower()
        if name == "decimal":
            return pl.Decimal(int(precision), int(scale))
        if name in _TYPES:
            kind = _TYPES[name]
            return kind() if isinstance(kind, type) else kind
    return side.refuse(f"type: {logical}") if logical else None


def _column(rows: pl.DataFrame, source: str | int) -> pl.Series:
    if isinstance(source, int) and source < rows.width:
        return rows.to_series(source)
    if name := key_in(rows.schema, str(source)):
        return rows[name]
    raise ActivityFailed(f"The source has no column {source}.")


def _at(value: Any, path: str) -> Any:
    """Follows a path such as `$['a'].b[0]`. Null where it leads nowhere."""
    for quoted, index, plain in _PATH_STEP.findall(path):
        if index:
            has_item = isinstance(value, list) and int(index) < len(value)
            value = value[int(index)] if has_item else None
        else:
            value = (
                value.get(quoted or plain) if isinstance(value, dict) else None
            )
    return value


def _frame_of(records: list[dict[str, Any]], names: list[str]) -> pl.DataFrame:
    """A frame of flat records, with the columns in `names` first.

    A column whose values differ in type, or exceed 64 bits, is text, to lose no value.
    """
    columns = []
    present = (name for record in records for name in record)
    for name in dict.fromkeys([*names, *present]):
        values = [record.get(name) for record in records]
        kinds = {type(value) for value in values} - {type(None)}
        fits = all(
            abs(value) < 2**63 for value in values if isinstance(value, int)
        )
        if fits and kinds in ({int}, {bool}, {float}, {int, float}):
            columns.append(
                pl.Series(name, values, pl.Float64 if float in kinds else None),
            )
        else:
            texts = [
                None if value is None else as_text(value) for value in values
            ]
            columns.append(pl.Series(name, texts, pl.String))
    return pl.DataFrame(columns)


def _converted(column: pl.Series, kind: Any) -> pl.Series:
    """Casts a column as a Copy would. Raises if a value does not fit."""
    if column.dtype == kind or column.null_count() == len(column):
        return column.cast(kind)
    if kind == pl.String:
        return as_strings(column.to_frame()).to_series()
    if column.dtype == pl.String and kind == pl.Boolean:
        return _by_value(
            column,
            lambda text: to_bool({"0": 0, "1": 1}.get(text, text)),
            kind,
        )
    if column.dtype == pl.String and kind.is_temporal():
        column = _by_value(
            column,
            lambda text: Moment.parse(text).clock,
            pl.Datetime("us"),
        )
    elif column.dtype == pl.String and kind.is_numeric():
        column = column.str.strip_chars()
    elif column.dtype.is_temporal() != kind.is_temporal():
        raise ValueError(kind)
    elif column.dtype.is_float() and kind.is_decimal():
        return _by_value(
            column,
            lambda number: round(Decimal(repr(number)), kind.scale),
            kind,
        )
    return column.cast(kind)


def _by_value(
    column: pl.Series,
    convert: Callable[[Any], Any],
    kind: Any,
) -> pl.Series:
    """Converts a column in Python, once for each distinct value."""
    values = column.drop_nulls().unique()
    converted = pl.Series([convert(value) for value in values], dtype=kind)
    return column.replace_strict(
        values,
        converted,
        default=None,
        return_dtype=kind,
    )


def as_strings(rows: pl.DataFrame) -> pl.DataFrame:
    """Converts each value to text, as Fabric writes it in a text file."""
    columns = []
    for column in rows:
        if column.dtype == pl.Boolean:
            column = column.cast(pl.String).str.to_titlecase()
        elif column.dtype == pl.Datetime:
            column = column.dt.strftime("%F %T%.6f0")
        elif column.dtype.is_float():
            column = column.cast(pl.String).str.strip_suffix(".0")
        columns.append(column.cast(pl.String))
    return pl.DataFrame(columns)


def for_delta(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Casts to types that Delta has: times to UTC timestamps, and untyped nulls to text."""
    return rows.cast({pl.selectors.datetime(): _TIMESTAMP}).cast(
        {pl.Null: pl.String},
    )


def as_records(rows: pl.DataFrame) -> list[dict[str, Any]]:
    """Rows as an activity's output has them, in JSON's types. Dates and times are text."""
    records: list[dict[str, Any]] = json.loads(
        json.dumps(rows.to_dicts(), default=_as_json),
    )
    return records


def _as_json(value: Any) -> Any:
    """The JSON value for one that `json` cannot write by itself."""
    if isinstance(value, datetime):
        time = (
            value.astimezone(UTC).replace(tzinfo=None)
            if value.tzinfo
            else value
        )
        text = time.isoformat()
        if time.microsecond:
            text = text.rstrip("0")
        return f"{text}Z"
    if isinstance(value, date):
        return f"{value}T00:00:00Z"
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return (
        base64.b64encode(value).decode()
        if isinstance(value, bytes)
        else str(value)
    )
