"""Compares two versions of a table: its columns, its sums, and its rows.

The tables are streamed. Only a 64-bit hash of each row is held in memory.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_EXAMPLE_ROWS = 3
# Spark adds floating-point numbers in no fixed order, so their last digits mean
# nothing.
_SIGNIFICANT_DIGITS = 12
# A column that repeats a value within so many rows is no key, and need not be read to
# its end.
_ROWS_TO_RULE_OUT_A_KEY = 10_000


@dataclass
class TableDiff:
    status: Literal["same", "changed", "added", "removed"]
    rows: tuple[int | None, int | None]  # of the base and the head
    sums: dict[str, tuple[float, float]] = field(
        default_factory=dict
    )  # those that differ
    columns_added: list[str] = field(default_factory=list)
    columns_removed: list[str] = field(default_factory=list)
    columns_retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    key: list[str] = field(default_factory=list)  # by which rows were matched
    rows_added: int = 0
    rows_removed: int = 0
    rows_changed: int = 0  # without a key, such a row is one removed and one added
    examples: dict[str, pl.DataFrame] = field(default_factory=dict)


class _Version:
    """One version of a table, whose values are hashed so that they match the other
    version's.
    """

    def __init__(self, rows: pl.LazyFrame, other: pl.LazyFrame) -> None:
        self.rows = rows
        self.schema = rows.collect_schema()
        self._other_schema = other.collect_schema()

    def column(self, name: str) -> pl.Expr:
        """By position, since Polars would take a name such as `^a$` for a pattern."""
        return pl.nth(self.schema.names().index(name))

    def hash_of(self, names: Sequence[str]) -> pl.Expr:
        values = (
            self._comparable(name).alias(str(place)) for place, name in enumerate(names)
        )
        return pl.struct(values).hash()

    def hashed(self, names: Sequence[str], key: Sequence[str]) -> pl.DataFrame:
        """For each row, a hash of these columns as `row`, and one of any key as `key`."""
        of_key = {"key": self.hash_of(key)} if key else {}
        return _streamed(self.rows.select(row=self.hash_of(names), **of_key))

    def digests(self, groups: Sequence[Sequence[str]]) -> tuple[int, ...]:
        """For each group of columns a number that depends on its rows, and not on their
        order.
        """
        sums = (
            self.hash_of(names).sum().alias(str(place))
            for place, names in enumerate(groups)
        )
        return _streamed(self.rows.select(sums)).row(0)

    def may_be_key(self, names: Sequence[str]) -> bool:
        first = self.rows.head(_ROWS_TO_RULE_OUT_A_KEY).select(self.hash_of(names))
        return _is_unique(_streamed(first).to_series())

    def having(self, names: Sequence[str], hashes: Hashes) -> pl.LazyFrame:
        return self.rows.filter(self.hash_of(names).is_in(pl.Series(hashes).implode()))

    def _comparable(self, name: str) -> pl.Expr:
        column = self.column(name)
        kind = self.schema[name]
        other_kind = self._other_schema[name]
        is_retyped = kind != other_kind
        if (
            kind.is_numeric()
            and other_kind.is_numeric()
            and (is_retyped or kind.is_float())
        ):
            return column.cast(pl.Float64).round_sig_figs(_SIGNIFICANT_DIGITS)
        if is_retyped and kind.is_nested():
            return pl.struct(value=column).struct.json_encode()
        return column.cast(pl.String, strict=False) if is_retyped else column


def compare(
    base: pl.LazyFrame | None,
    head: pl.LazyFrame | None,
    ignored: Sequence[str] = (),
    keys: Sequence[Sequence[str]] = (),
) -> TableDiff:
    """`keys` are tried in turn.

    Failing those, the first column without repeats is the key.

    Example:
        compare(pl.LazyFrame({"n": [1]}), pl.LazyFrame({"n": [2]})).sums == {"n": (1, 2)}
    """
    if base is None or head is None:
        diff = TableDiff(
            "added" if base is None else "removed", (_count(base), _count(head))
        )
        diff.rows_removed, diff.rows_added = (count or 0 for count in diff.rows)
        return diff

    diff = TableDiff("same", (None, None))
    old = _Version(base, head)
    new = _Version(head, base)
    diff.columns_added = [name for name in new.schema if name not in old.schema]
    diff.columns_removed = [name for name in old.schema if name not in new.schema]
    shared = [name for name in old.schema if name in new.schema]
    diff.columns_retyped = {
        name: (str(old.schema[name]), str(new.schema[name]))
        for name in shared
        if old.schema[name] != new.schema[name]
    }
    diff.ignored = [name for name in shared if name in ignored]
    if compared := [name for name in shared if name not in ignored]:
        _compare_rows(diff, old, new, compared, keys)
    else:
        diff.rows = _count(base), _count(head)

    has_other_columns = (
        diff.columns_added or diff.columns_removed or diff.columns_retyped
    )
    has_other_rows = diff.rows_added or diff.rows_removed or diff.rows_changed
    if has_other_columns or has_other_rows or diff.rows[0] != diff.rows[1]:
        diff.status = "changed"
    return diff


def unrepeatable_columns(one: pl.LazyFrame, other: pl.LazyFrame) -> list[str]:
    """Those that differ between two runs of the same code, such as a time or a random
    id.
    """
    first = _Version(one, other)
    second = _Version(other, one)

    def are_equal(names: list[str]) -> bool:
        return first.digests([names]) == second.digests([names])

    def looks_like_a_row_number(name: str) -> bool:
        return first.schema[name].is_integer() and _is_unique(
            first.hashed([name], [])["row"]
        )

    shared = [name for name in first.schema if name in second.schema]
    varying = _differing_columns(first, second, shared)
    rest = [name for name in shared if name not in varying]
    if not rest or are_equal(rest):
        return varying
    # A row number may have the same values in each run, and give them to other rows.
    steady: list[str] = []
    for name in sorted(rest, key=looks_like_a_row_number):
        if are_equal([*steady, name]):
            steady.append(name)
    return [name for name in shared if name not in steady]


def _streamed(rows: pl.LazyFrame) -> pl.DataFrame:
    return rows.collect(engine="streaming")


def _count(rows: pl.LazyFrame | None) -> int | None:
    return None if rows is None else _streamed(rows.select(pl.len())).item()


def _differing_columns(old: _Version, new: _Version, names: list[str]) -> list[str]:
    if not names:
        return []
    each = [[name] for name in names]
    pairs = zip(names, old.digests(each), new.digests(each), strict=True)
    return [name for name, before, after in pairs if before != after]


def _compare_rows(
    diff: TableDiff,
    old: _Version,
    new: _Version,
    names: list[str],
    keys: Sequence[Sequence[str]],
) -> None:
    for key in _possible_keys(old, new, names, keys):
        before = old.hashed(names, key)
        after = new.hashed(names, key)
        diff.rows = before.height, after.height
        old_hashes = _ascending(before["row"])
        new_hashes = _ascending(after["row"])
        if np.array_equal(old_hashes, new_hashes):
            return
        if not key or (_is_unique(before["key"]) and _is_unique(after["key"])):
            diff.key = key
            break
    removed = _surplus(old_hashes, new_hashes)
    added = _surplus(new_hashes, old_hashes)
    diff.sums = _differing_sums(old, new, names)

    identity = diff.key or names
    if diff.key:
        removed = _keys_of_rows(before, removed)
        added = _keys_of_rows(after, added)
    changed = (
        np.intersect1d(removed, added, assume_unique=True) if diff.key else removed[:0]
    )
    removed = _surplus(removed, changed)
    added = _surplus(added, changed)
    diff.rows_added = len(added)
    diff.rows_removed = len(removed)
    diff.rows_changed = len(changed)

    for kind, version, hashes in (
        ("added", new, added),
        ("removed", old, removed),
        ("before", old, changed),
        ("after", new, changed),
    ):
        if len(hashes):
            chosen = hashes[:_EXAMPLE_ROWS]
            rows = version.having(identity, chosen).head(len(chosen))
            in_order = rows.sort(
                version.hash_of(identity)
            )  # so `before` and `after` are paired
            diff.examples[kind] = _streamed(in_order.select(map(version.column, names)))


def _surplus(hashes: Hashes, others: Hashes) -> Hashes:
    """Those that `others` lacks, or has fewer times. Both are in ascending order."""
    if not len(others):
        return hashes
    number_among_equals = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    partner = np.searchsorted(others, hashes) + number_among_equals
    lacks_partner = (partner >= len(others)) | (
        others.take(partner, mode="clip") != hashes
    )
    surplus: Hashes = hashes[lacks_partner]
    return surplus


def _ascending(hashes: pl.Series) -> Hashes:
    return np.sort(hashes.to_numpy())


def _is_unique(hashes: pl.Series) -> bool:
    in_order = _ascending(hashes)
    return not (in_order[1:] == in_order[:-1]).any()


def _keys_of_rows(hashed: pl.DataFrame, rows: Hashes) -> Hashes:
    return _ascending(
        hashed.filter(pl.col("row").is_in(pl.Series(rows).implode()))["key"]
    )


def _possible_keys(
    old: _Version, new: _Version, names: list[str], keys: Sequence[Sequence[str]]
) -> Iterator[list[str]]:
    """The last is no key at all."""
    own_names = {name.lower(): name for name in names}
    given = [[own_names.get(name.lower(), "") for name in key] for key in keys]
    may_be_ids = [
        [name]
        for name in names
        if old.schema[name].is_integer() or old.schema[name] == pl.String
    ]
    for key in filter(all, [*given, *may_be_ids] if len(names) > 1 else []):
        if old.may_be_key(key) and new.may_be_key(key):
            yield key
    yield []


def _differing_sums(
    old: _Version, new: _Version, names: list[str]
) -> dict[str, tuple[float, float]]:
    """A column with the same values is left out, in whatever order they are added."""
    numbers = [
        n for n in names if old.schema[n].is_numeric() and new.schema[n].is_numeric()
    ]
    if not numbers:
        return {}
    pairs = zip(numbers, _totals(old, numbers), _totals(new, numbers), strict=True)
    return {
        name: (before, after)
        for name, (before, old_digest), (after, new_digest) in pairs
        if old_digest != new_digest and before != after
    }


def _totals(version: _Version, names: list[str]) -> list[tuple[float, int]]:
    """Each column's sum without NaN and infinity, and a digest of its values."""

    def total(name: str) -> pl.Expr:
        column = version.column(name)
        kind = version.schema[name]
        if kind.is_float():
            return pl.when(column.is_finite()).then(column.cast(pl.Float64)).sum()
        return (column.cast(pl.Int128) if kind.is_integer() else column).sum()

    def plain(value: Any) -> float:
        if isinstance(value, float):
            return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
        return value if isinstance(value, int) else float(value)

    wanted = [*map(total, names), *(version.hash_of([name]).sum() for name in names)]
    named = (one.alias(str(place)) for place, one in enumerate(wanted))
    row = _streamed(version.rows.select(named)).row(0)
    return list(zip(map(plain, row[: len(names)]), row[len(names) :], strict=True))
