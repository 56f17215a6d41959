"""Comparing two versions of a table finds what differs, and nothing else."""

import random
from datetime import date
from decimal import Decimal

import polars as pl
import pytest

from fabric_assets.checks.diff import compare, unrepeatable_columns

NAN = float("nan")
# Each column's type, and values that all differ from one another.
COLUMNS = {
    "count": (pl.Int64, [None, 0, 1, 2**62, 2**62 + 1]),
    "share": (pl.Float64, [None, NAN, 0.0, 0.1, 1e300, float("inf")]),
    "price": (pl.Decimal(12, 2), [None, Decimal("0.00"), Decimal("0.01")]),
    "^text$": (pl.String, [None, "", " ", "null", "a", "A"]),
    "day": (pl.Date, [None, date(1970, 1, 1), date(2026, 3, 4)]),
    "list": (
        pl.List(pl.Float64),
        [None, [], [None], [NAN], [1.0, 2.0], [2.0, 1.0]],
    ),
    "struct": (pl.Struct({"a": pl.String}), [None, {"a": None}, {"a": ""}]),
    "bytes": (pl.Binary, [None, b"", b"\xff"]),
}


@pytest.mark.parametrize("seed", range(150))
def test_one_planted_change_is_found_and_nothing_else(seed):
    chance = random.Random(seed)
    names = chance.sample(sorted(COLUMNS), chance.randint(1, len(COLUMNS)))
    rows = [
        {name: chance.choice(COLUMNS[name][1]) for name in names}
        for _ in range(20)
    ] * 2
    schema = {name: COLUMNS[name][0] for name in names}
    if has_key := chance.random() < 0.5:
        rows = [row | {"id": number} for number, row in enumerate(rows)]
        schema["id"] = pl.Int64

    def shuffled(rows):
        return pl.LazyFrame(chance.sample(rows, len(rows)), schema=schema)

    assert compare(shuffled(rows), shuffled(rows)).status == "same"
    assert unrepeatable_columns(shuffled(rows), shuffled(rows)) == []

    row, *others = rows
    name = chance.choice(names)
    value = chance.choice(
        [other for other in COLUMNS[name][1] if other is not row[name]]
    )
    changed_rows, expected = chance.choice(
        [
            ([*rows, row | {"id": -1}], (1, 0, 0)),
            (others, (0, 1, 0)),
            (
                [*others, row | {name: value}],
                (0, 0, 1) if has_key else (1, 1, 0),
            ),
        ]
    )
    found = compare(shuffled(rows), shuffled(changed_rows))
    assert found.status == "changed"
    assert (
        found.rows_added,
        found.rows_removed,
        found.rows_changed,
    ) == expected
    assert {example.height for example in found.examples.values()} == {1}
    if found.rows_changed:
        assert set(found.sums) <= {name}
        assert found.examples["after"]["id"].item() == row["id"]


def test_values_that_swap_rows_are_a_change_unless_they_do_so_in_any_two_runs():
    one, other = (
        pl.LazyFrame({"sk": [1, 2], "name": list(names)})
        for names in ("ab", "ba")
    )
    assert compare(one, other).rows_changed == 2
    assert unrepeatable_columns(one, other) == ["sk"]


def test_the_last_digits_of_a_floating_point_number_do_not_count():
    assert (
        compare(
            pl.LazyFrame({"x": [0.1 + 0.2]}), pl.LazyFrame({"x": [0.3]})
        ).status
        == "same"
    )


def test_an_emptied_table_has_lost_its_rows_and_its_sum():
    rows = pl.LazyFrame({"id": [1, 2], "x": [1.5, 2.0]})
    found = compare(rows, rows.clear())
    assert found.rows_removed == 2
    assert found.sums["x"] == (3.5, 0)
