"""A cause is said once, with its days."""

import pytest

from fabric_assets.lakehouse.days import days_between, grouped
from fabric_assets_tests.support.shop import failure

A, B, C = days_between("2026-03-01", "2026-03-03")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            f"{A}.csv, line 2: 9.50 is wrong.",
            f"{B}.csv, line 10: -1,200.00 is wrong.",
        ),
        ("28-Feb-2026.csv is empty.", "01-Mar-2026.csv is empty."),
        ("See lines 2 and 3.", "See lines 4, 5 and 19."),
    ],
)
def test_messages_that_differ_in_numbers_and_dates_are_one_line(first, second):
    lines = grouped({B: second, A: first, C: "Input is missing."})
    assert lines == [
        f"{A}, {B}: For example, on {A}: {first}",
        f"{C}: Input is missing.",
    ]


def test_many_days_with_a_gap_are_all_named():
    days = [A, *days_between(C, "2026-03-20")]
    assert grouped(dict.fromkeys(days, "Empty.")) == [
        f"{A}, {C} to 2026-03-20: Empty."
    ]


def test_a_backfill_says_a_cause_once_and_job_status_keeps_each_days_own(
    fake_shop,
):
    fake_shop.sell(A, "bad")
    fake_shop.sell(B, 1, "bad")
    message = failure(fake_shop.run(A, B))
    [first] = fake_shop.statuses(A)
    [second] = fake_shop.statuses(B)
    assert message == f"{A}, {B}: For example, on {A}: {first['error']}"
    assert second["error"] != first["error"]
