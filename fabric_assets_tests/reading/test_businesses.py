"""The rules about meaning, on made-up businesses. TEST_SEED varies them."""

import json
import os
import random
import re
from dataclasses import replace
from decimal import Decimal

import pytest

from fabric_assets_tests.support.businesses import SPOILINGS, a_day, spoiled

SEED = int(os.environ.get("TEST_SEED", "1"))
SIZES = pytest.mark.parametrize(
    ("count", "most_rows"),
    [(100, 1000), pytest.param(1000, 100_000, marks=pytest.mark.slow)],
)


def days(count, most_rows):
    return (
        a_day(random.Random(f"{SEED} {n}"), n, most_rows) for n in range(count)
    )


def judged(load, days):
    """Each day with its refusal and its total, a hundred to a run."""
    while some := [day for _, day in zip(range(100), days, strict=False)]:
        loaded = load(
            {
                name: file
                for day in some
                for name, file in day.as_input().items()
            }
        )
        totals = (
            {str(row[0]): row[3] for row in loaded.aggregated().rows()}
            if loaded.aggregated() is not None
            else {}
        )
        yield from (
            (day, loaded.refusal(day.day), totals.get(day.day)) for day in some
        )


@SIZES
def test_at_most_one_honest_day_in_a_hundred_is_stopped(load, count, most_rows):
    stopped = []
    for day, refusal, total in judged(load, days(count, most_rows)):
        if refusal:
            stopped.append(f"{day.kind}: {refusal}")
        else:
            assert total == day.total
    print(f"Stopped {len(stopped)} of {count}.", *stopped, sep="\n")
    assert len(stopped) <= count / 100


def followed(load, day, refusal):
    """Does what the message says for the true reading."""
    if name := day.truth.get("remove"):
        assert "Remove the older file" in refusal
        return load(
            replace(
                day, files={n: r for n, r in day.files.items() if n != name}
            ).as_input()
        )
    if day.truth["setting"] == "SALES_FILTER":
        return load(
            day.as_input(),
            filter=re.search(r"SALES_FILTER=(.*?)\. If", refusal)[1],
        )
    if day.truth["setting"] == "SALES_AMOUNT_PER":
        column = re.search(r"SALES_ORDER_ID_COLUMN=(\w+)", refusal)[1]
        return load(
            day.as_input(), amount_per="order", order_id_columns=[column]
        )
    advice = re.search(
        rf"If '{day.truth['refund']}' is a refund.*?SALES_DERIVED=(.*?\}})\.",
        refusal,
    )
    return load(day.as_input(), derived=json.loads(advice[1]))


def is_chance(day, refusal):
    """A brand named Total may cost what the rows beside it do, spoiled day or not."""
    return "SALES_ALLOW=total_rows" in refusal and day.spoiling not in (
        "a total row",
        "subtotals",
    )


@SIZES
def test_no_spoiled_day_is_green_and_the_advice_gives_the_true_total(
    load, count, most_rows
):
    missed = []
    tried = set()
    stopped_by_chance = 0
    bad_days = (
        spoiled(random.Random(f"{SEED} {day.day}"), day)
        for day in days(count, most_rows)
    )
    for day, refusal, _ in judged(load, bad_days):
        if not refusal:
            missed.append(
                (day.day, day.kind, day.spoiling, len(day.largest[1]))
            )
        elif (
            is_chance(day, refusal)
            or "labelled as a total in 'brand'" in refusal
        ):
            stopped_by_chance += 1
        elif day.truth:
            stated = map(
                Decimal, re.findall(r"(?:total of|or) (-?\d+\.\d+)", refusal)
            )
            assert day.total in stated, (day.spoiling, refusal)
            # SQL takes Apache Spark a second or two, so that is tried once for each kind of day.
            kind = day.spoiling, day.kind, day.has_times, bool(day.id_column)
            needs_spark = day.truth.get("setting") in (
                "SALES_FILTER",
                "SALES_DERIVED",
            )
            if not needs_spark or (count > 100 and kind not in tried):
                tried.add(kind)
                after = followed(load, day, refusal)
                if is_chance(day, after.refusal()):
                    stopped_by_chance += 1
                    continue
                assert after.refusal() == "", (day.spoiling, refusal)
                assert after.summed(day.day)[day.day][0] == day.total
    assert missed == []
    assert stopped_by_chance <= count / 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoiling", ["subtotals", "a total row", "copied", "overlapping"]
)
def test_a_day_past_the_size_that_is_compared_whole_gets_the_same_verdicts(
    load, spoiling
):
    chance = random.Random(f"{SEED} {spoiling}")
    bad_day = None
    while not bad_day:
        day = a_day(chance, 0, most_rows=700_000, least_rows=520_000)
        bad_day = SPOILINGS[spoiling](chance, day)

    honest = load(day.as_input())
    assert honest.refusal() == ""
    assert honest.summed(day.day)[day.day][0] == day.total
    assert "SALES_ALLOW=" in load(bad_day.as_input()).refusal()


def test_thinning_a_day_changes_no_verdict_on_its_totals(load):
    """With a small limit, days of a few thousand rows are thinned as large ones are."""
    honest_days = [
        a_day(random.Random(f"{SEED} {n}"), n, 4000, 2000) for n in range(12)
    ]
    honest = load(_as_input(honest_days), evidence_rows=500)
    assert honest.refusal() == ""

    for spoiling in ("subtotals", "a total row"):
        bad_days = [
            SPOILINGS[spoiling](random.Random(day.day), day)
            for day in honest_days
        ]
        loaded = load(_as_input(bad_days), evidence_rows=500)
        for day in bad_days:
            assert "SALES_ALLOW=total_rows" in loaded.refusal(day.day), (
                spoiling,
                day.day,
            )


def _as_input(days):
    return {name: file for day in days for name, file in day.as_input().items()}
