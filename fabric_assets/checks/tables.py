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
# A column that has a value among these need not be read to its end.
_ROWS_TRIED_FIRST = 1000


@dataclass(frozen=True)
class TableShape:
    """What a table looks like."""

    # Each with its type.
    columns: Mapping[str, str] = field(default_factory=dict)
    rows: int | None = None
    oddities: Sequence[str] = ()  # what is unusual about it


def load_schema(given: Any, folder: Path) -> "Schema":
    """Loads a pandera schema from a dotted name or a YAML file.

    Both are looked for in `folder` and the working folder.
    """
    import pandera.polars as pa
    import yaml

    from fabric_assets.checks.validation import refuse_repairs

    try:
        if isinstance(given, str) and given.endswith((".yaml", ".yml")):
            file = folder / given
            if not file.exists():
                file = Path(given)
            written = yaml.safe_load(file.read_text("utf-8-sig"))
            # A file for pandas says the same things.
            written["schema_type"] = "polars_dataframe"
            schema = pa.DataFrameSchema.from_yaml(yaml.safe_dump(written))
        elif isinstance(given, str):
            places = [str(Path.cwd()), str(folder)]
            sys.path += [place for place in places if place not in sys.path]
            schema = pkgutil.resolve_name(given)
        else:
            schema = given
    except Exception as error:  # the user's own file
        raise SettingsError(
            f"checks: cannot load {given}. {summary(error)}",
        ) from None
    is_model = isinstance(schema, type) and issubclass(
        schema,
        pa.DataFrameModel,
    )
    if not (is_model or isinstance(schema, pa.DataFrameSchema)):
        raise SettingsError(
            f"checks: {given} is no model or schema of pandera.polars.",
        )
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
    count = known_count
    if count is None:
        count = rows.select(pl.len()).collect().item()
    oddities = []
    if count == 0:
        oddities.append("It is empty.")
    else:
        suspects = _all_null(rows.head(_ROWS_TRIED_FIRST), list(columns))
        blank = _all_null(rows, suspects)
        if blank:
            oddities.append(
                f"These columns are entirely null: {', '.join(blank)}.",
            )

    kinds = {name.lower(): kind for name, kind in columns.items()}
    for name, earlier_kind in earlier_columns.items():
        kind = kinds.get(name.lower())
        if kind is None:
            oddities.append(f"The column {name} has vanished.")
        elif kind != earlier_kind:
            oddities.append(
                f"The column {name} was {earlier_kind}, and is {kind}.",
            )

    if count and earlier_counts:
        # A table that grows steadily is far from its median, but near its last count.
        usual = statistics.median_low(earlier_counts)
        if _is_far(count, usual) and _is_far(count, earlier_counts[-1]):
            oddities.append(f"It has {count:,} rows, where {usual:,} is usual.")
    return TableShape(columns, count, oddities)


def _is_far(count: int, other: int) -> bool:
    smaller, larger = sorted((count, other))
    if smaller <= 0 or larger - smaller <= _FEW_ROWS:
        return False
    return larger > _FAR_RATIO * smaller


def _all_null(rows: "pl.LazyFrame", columns: list[str]) -> list[str]:
    import polars as pl

    if not columns:
        return []
    value_counts = pl.selectors.by_name(columns).count()
    counts = rows.select(value_counts).collect(engine="streaming")
    return [column for column in columns if not counts[column].item()]
