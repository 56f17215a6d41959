"""Compares two versions of a table: its columns, its sums, and its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

_EXAMPLE_ROWS = 3
# Spark adds floating-point numbers in no fixed order, so their last digits mean nothing.
_SIGNIFICANT_DIGITS = 12
_COUNT = "(its number among equal rows)"


@dataclass
class TableDiff:
    status: Literal["same", "changed", "added", "removed"]
    rows: tuple[int | None, int | None]  # of the base and the head
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)  # those that differ
    columns_added: list[str] = field(default_factory=list)
    columns_removed: list[str] = field(default_factory=list)
    columns_retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    key: list[str] = field(default_factory=list)  # by which rows were matched
    rows_added: int = 0
    rows_removed: int = 0
    rows_changed: int = 0  # without a key, such a row is one removed and one added
    examples: dict[str, pl.DataFrame] = field(default_factory=dict)


def compare(
    base: pl.DataFrame | None,
    head: pl.DataFrame | None,
    ignored: Sequence[str] = (),
    keys: Sequence[Sequence[str]] = (),
) -> TableDiff:
    """`keys` are tried in turn. Failing those, the first column without repeats is the key.

    Example:
        compare(pl.DataFrame({"n": [1]}), pl.DataFrame({"n": [2]})).sums == {"n": (1, 2)}
    """
    if base is None or head is None:
        counts = (None if base is None else base.height, None if head is None else head.height)
        return TableDiff("added" if base is None else "removed", counts)

    diff = TableDiff("same", (base.height, head.height))
    diff.columns_added = [name for name in head.columns if name not in base.columns]
    diff.columns_removed = [name for name in base.columns if name not in head.columns]
    shared = [name for name in base.columns if name in head.columns]
    diff.columns_retyped = {
        name: (str(base.schema[name]), str(head.schema[name]))
        for name in shared
        if base.schema[name] != head.schema[name]
    }
    diff.ignored = [name for name in shared if name in ignored]
    compared = [name for name in shared if name not in ignored]
    diff.sums = _differing_sums(base, head, compared)
    if compared:
        _compare_rows(diff, *_comparable(base.select(compared), head.select(compared)), keys)

    differences = [diff.columns_added, diff.columns_removed, diff.columns_retyped, diff.sums]
    counted = diff.rows_added + diff.rows_removed + diff.rows_changed
    if any(differences) or counted or base.height != head.height:
        diff.status = "changed"
    return diff


def unrepeatable_columns(one: pl.DataFrame, other: pl.DataFrame) -> list[str]:
    """Those that differ between two runs of the same code, such as a time or a random id."""
    shared = [name for name in one.columns if name in other.columns]
    one, other = _comparable(one.select(shared), other.select(shared))
    varying = [name for name in shared if not _are_equal(one, other, [name])]
    # A row number may have the same values in each run, and give them to other rows.
    steady: list[str] = []
    rest = [name for name in shared if name not in varying]
    if _are_equal(one, other, rest):
        return varying
    for name in sorted(rest, key=lambda name: _looks_like_a_row_number(one[name])):
        if _are_equal(one, other, [*steady, name]):
            steady.append(name)
    return [name for name in shared if name not in steady]


def _looks_like_a_row_number(column: pl.Series) -> bool:
    return column.dtype.is_integer() and column.n_unique() == len(column)


def _are_equal(one: pl.DataFrame, other: pl.DataFrame, columns: list[str]) -> bool:
    """As sets of rows, in which a row may come several times."""
    if not columns:
        return True
    return one.select(columns).hash_rows().sort().equals(other.select(columns).hash_rows().sort())


def _comparable(base: pl.DataFrame, head: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """With one type for each column, which can be grouped and joined."""

    def plain(rows: pl.DataFrame, name: str) -> pl.Expr:
        column, kind = pl.nth(rows.columns.index(name)), rows.schema[name]
        is_retyped = base.schema[name] != head.schema[name]
        are_numbers = base.schema[name].is_numeric() and head.schema[name].is_numeric()
        if kind.is_nested():
            return pl.struct(v=column).struct.json_encode().alias(name)
        if are_numbers and (is_retyped or kind.is_float()):
            return column.cast(pl.Float64).round_sig_figs(_SIGNIFICANT_DIGITS)
        return column.cast(pl.String) if is_retyped else column

    return (
        base.select(plain(base, name) for name in base.columns),
        head.select(plain(head, name) for name in head.columns),
    )


def _differing_sums(
    base: pl.DataFrame, head: pl.DataFrame, columns: list[str]
) -> dict[str, tuple[float, float]]:
    sums = {}
    for name in columns:
        if base.schema[name].is_numeric() and head.schema[name].is_numeric():
            pair = _sum(base[name]), _sum(head[name])
            if pair[0] != pair[1]:
                sums[name] = pair
    return sums


def _sum(column: pl.Series) -> float:
    if column.dtype.is_integer():
        return int(column.cast(pl.Int128).sum())
    if column.dtype.is_decimal():
        return float(column.sum())
    finite = column.filter(column.is_finite()).cast(pl.Float64)
    total = finite.round_sig_figs(_SIGNIFICANT_DIGITS).sort().sum()
    return float(f"{total:.{_SIGNIFICANT_DIGITS}g}")


def _compare_rows(
    diff: TableDiff, base: pl.DataFrame, head: pl.DataFrame, keys: Sequence[Sequence[str]]
) -> None:
    if _are_equal(base, head, base.columns):
        return
    removed, added = _surplus(base, head), _surplus(head, base)
    diff.key = _key_of(base, head, keys)
    if diff.key:
        before = removed.join(added, diff.key, "semi", nulls_equal=True).sort(diff.key)
        after = added.join(removed, diff.key, "semi", nulls_equal=True).sort(diff.key)
        removed = removed.join(before, diff.key, "anti", nulls_equal=True)
        added = added.join(after, diff.key, "anti", nulls_equal=True)
        diff.rows_changed = before.height
        diff.examples = {"before": before, "after": after}
    diff.rows_added = added.height
    diff.rows_removed = removed.height
    examples = {"added": added, "removed": removed, **diff.examples}
    diff.examples = {
        kind: rows.head(_EXAMPLE_ROWS) for kind, rows in examples.items() if rows.height
    }


def _surplus(rows: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    """The rows that `other` lacks, or has fewer times."""
    numbered = pl.int_range(pl.len()).over(pl.struct(pl.all())).alias(_COUNT)
    ours, theirs = rows.with_columns(numbered), other.with_columns(numbered)
    return ours.join(theirs, ours.columns, "anti", nulls_equal=True).drop(_COUNT)


def _key_of(base: pl.DataFrame, head: pl.DataFrame, keys: Sequence[Sequence[str]]) -> list[str]:
    own_names = {name.lower(): name for name in base.columns}
    given = [[own_names.get(name.lower(), "") for name in key] for key in keys]
    may_be_ids = [[n] for n, kind in base.schema.items() if kind.is_integer() or kind == pl.String]
    for key in filter(all, [*given, *may_be_ids] if base.width > 1 else []):
        if not any(rows.select(key).is_duplicated().any() for rows in (base, head)):
            return key
    return []
