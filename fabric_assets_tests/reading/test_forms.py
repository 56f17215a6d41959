"""The files in forms/, each with its totals, the words of its refusal, or either."""

import json
from decimal import Decimal
from functools import cache
from pathlib import Path

import pytest

FORMS = Path(__file__).parent / "forms"
CASES = json.loads((FORMS / "cases.json").read_text())
RULES = {
    "SALES_DATE_COLUMN": lambda name: {"date_column": name},
    "SALES_AMOUNT_COLUMN": lambda name: {"amount_columns": [name]},
    "SALES_TIMEZONE": lambda name: {"timezone": name},
    "SALES_ENCODING": lambda name: {"encoding": name},
}


DAYS = {
    case["file"]: f"2020-01-{number:02}" for number, case in enumerate(CASES, 1)
}


@pytest.fixture(scope="module")
def load_with(load):
    """One run for all files with the same settings. Each is the input of a day of its own."""

    @cache
    def run(settings):
        names = [
            case["file"] for case in CASES if settings_of(case) == settings
        ]
        rules = {
            k: v
            for setting, value in settings
            for k, v in RULES[setting](value).items()
        }
        files = {
            name: ((FORMS / name).read_bytes(), DAYS[name]) for name in names
        }
        return load(files, max_off_day=1, **rules)

    return run


def settings_of(case):
    return tuple(case.get("settings", {}).items())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_form_gives_its_totals_or_its_refusal(load_with, case):
    found = load_with(settings_of(case))
    day = DAYS[case["file"]]
    if refusal := found.refusal(day):
        assert "refusal_mentions" in case, refusal
        rows = [
            row["text"]
            for row in found.rejects()
            if row["file"] == case["file"]
        ]
        for words in case["refusal_mentions"]:
            assert words in "\n".join([refusal, *rows])
    else:
        assert found.summed(day) == {
            date: (Decimal(want["total_amount"]), want["orders"])
            for date, want in case["totals"].items()
        }
