"""The types of a Delta table's columns, and how they may change."""

import json
import re
from collections.abc import Mapping
from typing import Any

import polars as pl
from deltalake import DeltaTable, Schema

from fabric_assets.errors import SettingsError

# As in a Delta schema's JSON: "long", or a nested type.
DeltaType = str | Mapping[str, Any]
Columns = Mapping[str, DeltaType]
_DIGITS = {"byte": 3, "short": 5, "integer": 10, "long": 20}
_FIT_A_DOUBLE = {"byte", "short", "integer", "float", "double"}
_MOST_DECIMAL_DIGITS = 38
_LONGEST_TYPE_SHOWN = 200
# What a nested type may say about nulls and comments, with the value that allows most.
_LOOSEST = {
    "nullable": True,
    "containsNull": True,
    "valueContainsNull": True,
    "metadata": {},
}


def delta_schema(columns: Columns) -> Schema:
    """The columns as deltalake takes them. All may be null."""
    fields = [
        {"name": name, "type": kind, "nullable": True, "metadata": {}}
        for name, kind in columns.items()
    ]
    return Schema.from_json(json.dumps({"type": "struct", "fields": fields}))


def columns_in(schema: Mapping[str, Any]) -> dict[str, DeltaType]:
    """The columns in the JSON of a Delta or Spark schema."""
    return {
        field["name"]: _nullable(field["type"]) for field in schema["fields"]
    }


def column_types(snapshot: DeltaTable) -> dict[str, DeltaType]:
    """The columns that a table has now."""
    return columns_in(json.loads(snapshot.schema().to_json()))


def columns_of(rows: pl.LazyFrame) -> dict[str, DeltaType]:
    """The columns that a table would need for these rows."""
    return columns_in(
        json.loads(Schema.from_arrow(rows.collect_schema()).to_json()),
    )


def polars_schema(columns: Columns) -> pl.Schema:
    """The columns as Polars takes them."""
    return pl.Schema(delta_schema(columns).to_arrow())


def _nullable(kind: Any) -> Any:
    """A type in which every nested part may be null.

    Spark's guess of what can be null changes with the query, and is no change of type.
    """
    if isinstance(kind, list):
        return [_nullable(part) for part in kind]
    if not isinstance(kind, dict):
        return kind
    return {
        name: _LOOSEST.get(name, _nullable(value))
        for name, value in kind.items()
    }


def _digits(kind: str) -> tuple[int, int] | None:
    """How many digits an exact number has before and after its point.

    None for other types.
    """
    if decimal := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", kind):
        precision = int(decimal[1])
        scale = int(decimal[2])
        return precision - scale, scale
    if kind in _DIGITS:
        return _DIGITS[kind], 0
    return None


def wider(first: DeltaType, second: DeltaType) -> DeltaType | None:
    """The type that holds every value of both exactly, or None if there is none.

    Example:
        wider("integer", "decimal(5,2)") == "decimal(12,2)"
    """
    if first == second:
        return first
    if not (isinstance(first, str) and isinstance(second, str)):
        return None
    if first in _DIGITS and second in _DIGITS:
        return max(first, second, key=_DIGITS.__getitem__)
    if {first, second} <= _FIT_A_DOUBLE:
        return "double"

    first_digits = _digits(first)
    second_digits = _digits(second)
    if not (first_digits and second_digits):
        return None
    whole_digits = max(first_digits[0], second_digits[0])
    scale = max(first_digits[1], second_digits[1])
    precision = whole_digits + scale
    if precision > _MOST_DECIMAL_DIGITS:
        return None
    return f"decimal({precision},{scale})"


def joined(table: str, stored: Columns, new: Columns) -> dict[str, DeltaType]:
    """The columns that hold both the stored rows and the new ones.

    Raises a SettingsError that names each column for which no type does.
    """
    stored_spellings = {name.lower(): name for name in stored}
    columns = dict(stored)
    faults = []
    for name, kind in new.items():
        stored_name = stored_spellings.get(name.lower(), name)
        if stored_name != name:
            faults.append(
                f"{name} is spelt {stored_name} in {table}. Rename it.",
            )
        elif for_both := wider(stored.get(name, kind), kind):
            columns[name] = for_both
        else:
            faults.append(
                f"{name} is {_shown(kind)}, and {_shown(stored[name])} in {table}. "
                "Cast it, or give it a new name.",
            )
    if faults:
        raise SettingsError(" ".join(faults))
    return columns


def _shown(kind: DeltaType) -> str:
    return (
        kind
        if isinstance(kind, str)
        else json.dumps(kind)[:_LONGEST_TYPE_SHOWN]
    )
