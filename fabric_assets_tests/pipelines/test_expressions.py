"""The expression language. PIPELINE_EXPRESSIONS names a file with more cases."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets.expressions.functions import FUNCTIONS
from fabric_assets.expressions.values import ExpressionError


def evaluate(text, parameters=None):
    now = datetime(2026, 3, 29, 0, 30, tzinfo=UTC)
    return ExpressionScope(
        {"parameters": parameters or {}}, lambda: now
    ).evaluate(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a@b @@{x} @{div(-7, 2)}", "a@b @{x} -3"),
        ("@{createArray(1, 'a', true, null)}", '[1,"a",true,null]'),
        ("@concat('it''s ', 1.0, true)", "it's 1True"),
        ("@if(true, 1, json('{}').nothing)", 1),
        ('@json(\'{"A": {"b": [5]}}\').a?.B[0]', 5),
        ("@mod(-7, 2)", -1),
        ("@getPastTime(1, 'Month', 'dd MMM yy')", "28 Feb 26"),
        (
            "@convertFromUtc(addHours(utcNow(), 1), 'Romance Standard Time', 't')",
            "3:30 AM",
        ),
        (
            "@formatDateTime('2026-01-01T00:30:00+01:00')",
            "2025-12-31T23:30:00.0000000Z",
        ),
        ("@dataUriToString(dataUri('é'))", "é"),
        ("@xpath(xml('<a><n>2</n><n>3</n></a>'), 'sum(/a/n)')", 5),
    ],
)
def test_an_expression_has_its_value(text, value):
    assert evaluate(text) == value


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("@add(1, '2')", "needs Integer or Float, and got String"),
        ("@add(1, 2) + 3", "the end is expected"),
        ("@nothing()", "no function nothing"),
        ("@addDays('31/01/2026', 1)", "month must be"),
        ("@range(0, 100001)", "count must be"),
        ("@" + "not(" * 5000 + "true" + ")" * 5000, "nested over"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(text, words):
    with pytest.raises(ExpressionError, match=words):
        evaluate(text)


def test_the_labelled_cases_hold():
    if "PIPELINE_EXPRESSIONS" not in os.environ:
        pytest.skip("PIPELINE_EXPRESSIONS is not set")
    for case in json.loads(
        Path(os.environ["PIPELINE_EXPRESSIONS"]).read_text()
    ):
        try:
            value = json.dumps(
                evaluate(case["expression"], case.get("parameters"))
            )
        except ExpressionError:
            value = "error"
        assert value == (
            "error" if case.get("error") else json.dumps(case["value"])
        ), case


ATOMS = [
    "0",
    "-1",
    "2.5",
    "9223372036854775807",
    "1e308",
    "null",
    "true",
    "''",
    "'a'",
    "'<a/>'",
]
ATOMS += [
    "'0001-01-01T00:00:00+05:00'",
    "'9999-12-31'",
    "'Year'",
    "'UTC'",
    "json('{\"a\":[1]}')",
]
NAMES = [
    *FUNCTIONS,
    "if",
    "and",
    "utcNow",
    "rand",
    "guid",
    "item",
    "variables",
    "getPastTime",
]
CALLS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.builds(
        lambda name, arguments, member: (
            f"{name}({', '.join(arguments)}){member}"
        ),
        st.sampled_from(NAMES),
        st.lists(inner, max_size=3),
        st.sampled_from(["", "", "", ".a", "?.a", "[0]"]),
    ),
    max_leaves=5,
)


@settings(max_examples=3000, deadline=None, derandomize=True, database=None)
@given(CALLS | st.text("@{}()[].,'?a1 ", max_size=12))
def test_any_text_gives_a_value_of_json_or_a_clear_error(text):
    try:
        value = evaluate(f"@{text}")
    except ExpressionError:
        return
    assert json.loads(json.dumps(value, allow_nan=False)) == value
