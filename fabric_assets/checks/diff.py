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
    """How a table's new version, the head, differs from its old one, the base."""

    status: Literal["same", "changed", "added", "removed"]
    rows: tuple[int | None, int | None]  # of the base and the head
    # Only those that differ.
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    columns_added: list[str] = field(default_factory=list)
    columns_removed: list[str] = field(default_factory=list)
    columns_retyped: dict[str, tuple[str, str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    key: list[str] = field(default_factory=list)  # by which rows were matched
    rows_added: int = 0
    rows_removed: int = 0
    # Without a key, such a row is one removed and one added.
    rows_changed: int = 0
    examples: dict[str, pl.DataFrame] = field(default_factory=dict)


class _Version:
    """One version of a table, whose values hash as the other version's do."""

    def __init__(self, rows: pl.LazyFrame, other: pl.LazyFrame) -> None:
        self.rows = rows
        self.schema = rows.collect_schema()
        self._other_schema = other.collect_schema()

    def shared_columns(self) -> list[str]:
        return [name for name in self.schema if name in self._other_schema]

    def column(self, name: str) -> pl.Expr:
        """Selects a column by position, since Polars takes `^a$` for a pattern."""
        position = self.schema.names().index(name)
        return pl.nth(position)

    def hash_of(self, names: Sequence[str]) -> pl.Expr:
        values = [self._comparable(name) for name in names]
        return pl.struct(_numbered(values)).hash()

    def hashed(self, names: Sequence[str], key: Sequence[str]) -> pl.DataFrame:
        """Hashes each row's columns as `row`, and its key, if there is one, as `key`."""
        hashes = {"row": self.hash_of(names)}
        if key:
            hashes["key"] = self.hash_of(key)
        return _streamed(self.rows.select(**hashes))

    def digest_of(self, names: Sequence[str]) -> pl.Expr:
        """Gives a number that depends on the columns' rows, and not on their order."""
        return self.hash_of(names).sum()

    def digests(self, groups: Sequence[Sequence[str]]) -> tuple[int, ...]:
        """Returns the digest of each group of columns."""
        return self.aggregate([self.digest_of(names) for names in groups])

    def aggregate(self, expressions: Sequence[pl.Expr]) -> tuple[Any, ...]:
        """Computes one value for each expression, in one pass over the rows."""
        values = self.rows.select(_numbered(expressions))
        return _streamed(values).row(0)

    def may_be_key(self, names: Sequence[str]) -> bool:
        """Whether these columns have no repeat among the first rows."""
        first_rows = self.rows.head(_ROWS_TO_RULE_OUT_A_KEY)
        hashes = _streamed(first_rows.select(self.hash_of(names)))
        return _is_unique(hashes.to_series())

    def having(self, names: Sequence[str], hashes: Hashes) -> pl.LazyFrame:
        """Keeps the rows in which these columns have one of the hashes."""
        wanted = pl.Series(hashes).implode()
        return self.rows.filter(self.hash_of(names).is_in(wanted))

    def _comparable(self, name: str) -> pl.Expr:
        """Converts a column to a form in which equal values of both versions match."""
        column = self.column(name)
        kind = self.schema[name]
        other_kind = self._other_schema[name]
        is_retyped = kind != other_kind
        are_numbers = kind.is_numeric() and other_kind.is_numeric()
        if are_numbers and (is_retyped or kind.is_float()):
            return column.cast(pl.Float64).round_sig_figs(_SIGNIFICANT_DIGITS)
        if not is_retyped:
            return column
        if kind.is_nested():
            return pl.struct(value=column).struct.json_encode()
        return column.cast(pl.String, strict=False)


def compare(
    base: pl.LazyFrame | None,
    head: pl.LazyFrame | None,
    ignored: Sequence[str] = (),
    keys: Sequence[Sequence[str]] = (),
) -> TableDiff:
    """Compares two versions of a table. None stands for a table that is not there.

    Rows are matched by the first of `keys` that has no repeats. Failing those, the first
    column without repeats is the key.

    Example:
        compare(pl.LazyFrame({"n": [1]}), pl.LazyFrame({"n": [2]})).sums == {"n": (1, 2)}
    """
    if base is None or head is None:
        base_count = _count(base)
        head_count = _count(head)
        return TableDiff(
            status="added" if base is None else "removed",
            rows=(base_count, head_count),
            rows_removed=base_count or 0,
            rows_added=head_count or 0,
        )

    diff = TableDiff(status="same", rows=(None, None))
    old = _Version(base, other=head)
    new = _Version(head, other=base)
    _compare_columns(diff, old, new)
    shared = old.shared_columns()
    diff.ignored = [name for name in shared if name in ignored]
    compared = [name for name in shared if name not in ignored]
    if compared:
        _compare_rows(diff, old, new, compared, keys)
    else:
        diff.rows = _count(base), _count(head)

    base_count, head_count = diff.rows
    has_other_columns = (
        diff.columns_added or diff.columns_removed or diff.columns_retyped
    )
    has_other_rows = diff.rows_added or diff.rows_removed or diff.rows_changed
    if has_other_columns or has_other_rows or base_count != head_count:
        diff.status = "changed"
    return diff


def _compare_columns(diff: TableDiff, old: _Version, new: _Version) -> None:
    diff.columns_added = [name for name in new.schema if name not in old.schema]
    diff.columns_removed = [
        name for name in old.schema if name not in new.schema
    ]
    for name in old.shared_columns():
        old_kind = old.schema[name]
        new_kind = new.schema[name]
        if old_kind != new_kind:
            diff.columns_retyped[name] = str(old_kind), str(new_kind)


def unrepeatable_columns(one: pl.LazyFrame, other: pl.LazyFrame) -> list[str]:
    """Returns the columns that differ between two runs of the same code.

    A time of loading and a random id are such columns.
    """
    first = _Version(one, other)
    second = _Version(other, one)

    def are_equal(names: list[str]) -> bool:
        return first.digests([names]) == second.digests([names])

    def looks_like_a_row_number(name: str) -> bool:
        if not first.schema[name].is_integer():
            return False
        hashes = first.hashed([name], key=[])
        return _is_unique(hashes["row"])

    shared = first.shared_columns()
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


def _numbered(expressions: Sequence[pl.Expr]) -> list[pl.Expr]:
    """Names each expression by its position, so that no two names clash."""
    return [
        expression.alias(str(position))
        for position, expression in enumerate(expressions)
    ]


def _count(rows: pl.LazyFrame | None) -> int | None:
    if rows is None:
        return None
    count: int = _streamed(rows.select(pl.len())).item()
    return count


def _differing_columns(
    old: _Version,
    new: _Version,
    names: list[str],
) -> list[str]:
    if not names:
        return []
    one_by_one = [[name] for name in names]
    old_digests = old.digests(one_by_one)
    new_digests = new.digests(one_by_one)
    pairs = zip(names, old_digests, new_digests, strict=True)
    return [name for name, before, after in pairs if before != after]


def _compare_rows(
    diff: TableDiff,
    old: _Version,
    new: _Version,
    names: list[str],
    keys: Sequence[Sequence[str]],
) -> None:
    """Fills in the counts, the sums and the examples of the rows that differ."""
    for key in _possible_keys(old, new, names, keys):
        before = old.hashed(names, key)
        after = new.hashed(names, key)
        diff.rows = before.height, after.height
        old_hashes = _ascending(before["row"])
        new_hashes = _ascending(after["row"])
        if np.array_equal(old_hashes, new_hashes):
            return
        if not key:
            break
        if _is_unique(before["key"]) and _is_unique(after["key"]):
            diff.key = key
            break
    removed = _surplus(old_hashes, new_hashes)
    added = _surplus(new_hashes, old_hashes)
    diff.sums = _differing_sums(old, new, names)

    changed: Hashes = np.empty(0, dtype=np.uint64)
    if diff.key:
        # A key that is both removed and added is that of a changed row.
        removed = _keys_of_rows(before, removed)
        added = _keys_of_rows(after, added)
        changed = np.intersect1d(removed, added, assume_unique=True)
        removed = _surplus(removed, changed)
        added = _surplus(added, changed)
    diff.rows_added = len(added)
    diff.rows_removed = len(removed)
    diff.rows_changed = len(changed)

    identity = diff.key or names
    for kind, version, hashes in (
        ("added", new, added),
        ("removed", old, removed),
        ("before", old, changed),
        ("after", new, changed),
    ):
        if len(hashes):
            diff.examples[kind] = _examples(version, names, identity, hashes)


def _examples(
    version: _Version,
    names: list[str],
    identity: list[str],
    hashes: Hashes,
) -> pl.DataFrame:
    """Returns a few of the rows whose `identity` columns have these hashes."""
    chosen = hashes[:_EXAMPLE_ROWS]
    rows = version.having(identity, chosen).head(len(chosen))
    # Sorted, so that the examples `before` and `after` are paired.
    in_order = rows.sort(version.hash_of(identity))
    columns = [version.column(name) for name in names]
    return _streamed(in_order.select(columns))


def _surplus(hashes: Hashes, others: Hashes) -> Hashes:
    """Returns the hashes that `others` lacks, or has fewer times. Both are ascending.

    Example:
        Of 1, 2, 2, 3 and 2, 3, the surplus is 1, 2.
    """
    if not len(others):
        return hashes
    # The nth of several equal hashes is paired with the nth such hash of `others`.
    first_equal = np.searchsorted(hashes, hashes)
    number_among_equals = np.arange(len(hashes)) - first_equal
    partner = np.searchsorted(others, hashes) + number_among_equals
    is_past_end = partner >= len(others)
    differs = others.take(partner, mode="clip") != hashes
    surplus: Hashes = hashes[is_past_end | differs]
    return surplus


def _ascending(hashes: pl.Series) -> Hashes:
    return np.sort(hashes.to_numpy())


def _is_unique(hashes: pl.Series) -> bool:
    in_order = _ascending(hashes)
    equals_previous = in_order[1:] == in_order[:-1]
    return not equals_previous.any()


def _keys_of_rows(hashed: pl.DataFrame, rows: Hashes) -> Hashes:
    wanted = pl.Series(rows).implode()
    matching = hashed.filter(pl.col("row").is_in(wanted))
    return _ascending(matching["key"])


def _possible_keys(
    old: _Version,
    new: _Version,
    names: list[str],
    keys: Sequence[Sequence[str]],
) -> Iterator[list[str]]:
    """Yields the keys that are worth trying, and last of all the empty one."""
    if len(names) > 1:
        for key in _candidate_keys(old, names, keys):
            if old.may_be_key(key) and new.may_be_key(key):
                yield key
    yield []


def _candidate_keys(
    version: _Version,
    names: list[str],
    keys: Sequence[Sequence[str]],
) -> list[list[str]]:
    """Returns the given keys whose columns exist, then each column that may be an id."""
    spellings = {name.lower(): name for name in names}
    candidates = []
    for key in keys:
        candidates.append([spellings.get(name.lower(), "") for name in key])
    for name in names:
        kind = version.schema[name]
        if kind.is_integer() or kind == pl.String:
            candidates.append([name])
    return [key for key in candidates if all(key)]


def _differing_sums(
    old: _Version,
    new: _Version,
    names: list[str],
) -> dict[str, tuple[float, float]]:
    """Returns the old and the new sum of each numeric column whose sum has changed.

    A column with the same values is left out, in whatever order they are added.
    """
    numbers = []
    for name in names:
        if old.schema[name].is_numeric() and new.schema[name].is_numeric():
            numbers.append(name)
    if not numbers:
        return {}
    old_totals = _totals(old, numbers)
    new_totals = _totals(new, numbers)
    sums = {}
    for name in numbers:
        old_sum, old_digest = old_totals[name]
        new_sum, new_digest = new_totals[name]
        if old_digest != new_digest and old_sum != new_sum:
            sums[name] = old_sum, new_sum
    return sums


def _totals(
    version: _Version,
    names: list[str],
) -> dict[str, tuple[float, int]]:
    """Returns each column's sum, and a digest of its values."""
    sums = [_sum_of(version, name) for name in names]
    digests = [version.digest_of([name]) for name in names]
    values = version.aggregate(sums + digests)
    totals = {}
    for position, name in enumerate(names):
        total = _as_number(values[position])
        digest = values[len(names) + position]
        totals[name] = total, digest
    return totals


def _sum_of(version: _Version, name: str) -> pl.Expr:
    """Sums a column, without NaN and infinity, and without overflow."""
    column = version.column(name)
    kind = version.schema[name]
    if kind.is_float():
        finite = pl.when(column.is_finite()).then(column.cast(pl.Float64))
        return finite.sum()
    if kind.is_integer():
        return column.cast(pl.Int128).sum()
    return column.sum()


def _as_number(value: Any) -> float:
    if isinstance(value, float):
        return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    if isinstance(value, int):
        return value
    return float(value)
