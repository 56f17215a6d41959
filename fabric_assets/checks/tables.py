"""Judges a table as it is: by what is usual for it, and by the user's pandera schema."""

import pkgutil
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_assets.errors import SettingsError, summary

if TYPE_CHECKING:
    import polars as pl

    from fabric_assets.checks.validation import Schema

# A count is far from another at three times or a third of it, unless they differ by few
# rows.
_FAR_RATIO = 3
_FEW_ROWS = 100
_ROWS_TRIED_FIRST = (
    1000  # a column that has a value among these need not be read to its end
)


@dataclass(frozen=True)
class TableShape:
    """What a table looks like."""

    columns: Mapping[str, str] = field(default_factory=dict)  # each with its type
    rows: int | None = None
    oddities: Sequence[str] = ()  # what is unusual about it


def load_schema(given: Any, folder: Path) -> "Schema":
    """From a dotted name or a YAML file.

    Both are looked for in `folder` and the working folder.
    """
    import pandera.polars as pa
    import yaml

    from fabric_assets.checks.validation import refuse_repairs

    try:
        if isinstance(given, str) and given.endswith((".yaml", ".yml")):
            file = folder / given if (folder / given).exists() else Path(given)
            written = yaml.safe_load(file.read_text("utf-8-sig"))
            written["schema_type"] = (
                "polars_dataframe"  # a file for pandas says the same things
            )
            schema = pa.DataFrameSchema.from_yaml(yaml.safe_dump(written))
        elif isinstance(given, str):
            sys.path += [
                path for path in (str(Path.cwd()), str(folder)) if path not in sys.path
            ]
            schema = pkgutil.resolve_name(given)
        else:
            schema = given
    except Exception as error:  # the user's own file
        raise SettingsError(f"checks: cannot load {given}. {summary(error)}") from None
    is_model = isinstance(schema, type) and issubclass(schema, pa.DataFrameModel)
    if not (is_model or isinstance(schema, pa.DataFrameSchema)):
        raise SettingsError(f"checks: {given} is no model or schema of pandera.polars.")
    refuse_repairs(schema)
    return schema


def shape_of(
    rows: "pl.LazyFrame",
    earlier_columns: Mapping[str, str] = {},
    earlier_counts: Sequence[int] = (),
    known_count: int | None = None,
) -> TableShape:
    """Looks at a table, and compares it with what it was.

    `earlier_counts` are oldest first.

    The rows are counted unless `known_count` is given.
    """
    import polars as pl

    columns = {name: str(kind) for name, kind in rows.collect_schema().items()}
    count = (
        rows.select(pl.len()).collect().item() if known_count is None else known_count
    )
    oddities = []
    if count == 0:
        oddities.append("It is empty.")
    elif blank := _all_null(
        rows, _all_null(rows.head(_ROWS_TRIED_FIRST), list(columns))
    ):
        oddities.append(f"These columns are entirely null: {', '.join(blank)}.")

    kinds = {name.lower(): kind for name, kind in columns.items()}
    for name, earlier_kind in earlier_columns.items():
        if name.lower() not in kinds:
            oddities.append(f"The column {name} has vanished.")
        elif kinds[name.lower()] != earlier_kind:
            oddities.append(
                f"The column {name} was {earlier_kind}, and is {kinds[name.lower()]}."
            )

    if count and earlier_counts:
        # A table that grows steadily is far from its median, but near its last count.
        usual = statistics.median_low(earlier_counts)
        if _is_far(count, usual) and _is_far(count, earlier_counts[-1]):
            oddities.append(f"It has {count:,} rows, where {usual:,} is usual.")
    return TableShape(columns, count, oddities)


def _is_far(count: int, other: int) -> bool:
    smaller, larger = sorted((count, other))
    return (
        smaller > 0 and larger - smaller > _FEW_ROWS and larger > _FAR_RATIO * smaller
    )


def _all_null(rows: "pl.LazyFrame", columns: list[str]) -> list[str]:
    import polars as pl

    if not columns:
        return []
    counts = rows.select(pl.selectors.by_name(columns).count()).collect(
        engine="streaming"
    )
    return [column for column in columns if not counts[column].item()]
