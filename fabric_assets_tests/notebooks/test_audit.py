from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pandera.polars as pa
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandera.api.parsers import Parser

from fabric_assets import build_definitions, notebook_asset
from fabric_assets.checks import validation
from fabric_assets.errors import AccessError, SettingsError, TransientError
from fabric_assets.notebooks.audit import audit_days

A = "2026-03-01"
B = "2026-03-02"


@pytest.fixture
def write(tmp_path):
    def write_files(*frames):
        paths = []
        for frame in frames:
            paths.append(
                str(tmp_path / f"[{len(list(tmp_path.iterdir()))}].parquet")
            )
            pl.DataFrame(frame).write_parquet(paths[-1])
        return paths

    return write_files


@pytest.fixture
def judge(write):
    return lambda schema, *frames, **how: audit_days(
        schema, {A: write(*frames)}, {}, **how
    )[A]


class Scores(pa.DataFrameModel):
    customer: str = pa.Field(unique=True)
    score: float = pa.Field(ge=0, le=1)

    class Config:
        strict = True


def test_each_day_is_judged_alone_and_each_failing_row_counts_once(write):
    good = write({"customer": ["ann", "bob"], "score": [0.0, 1.0]})
    bad = write(
        {"customer": ["ann", "eve", "joe"], "score": [2.0, 0.5, float("nan")]},
        {"customer": ["ann"], "score": [0.5]},
    )
    audits = audit_days(Scores, {A: good, B: bad, "2026-03-03": []}, {})
    assert audits[A].violation is None
    assert audits[A].rows == {good[0]: 2}
    found = audits[B].violation
    assert found.failing_rows == 3
    assert list(audits[B].rows.values()) == [3, 1]
    assert found.sample.columns == ["row", "column", "check", "value"]
    assert (4, "customer", "unique", "ann") in found.sample.rows()
    assert (
        1,
        "score",
        "less_than_or_equal_to(1)",
        "2.0",
    ) in found.sample.rows()
    assert "joe" not in found.message + str(found.sample.rows())


@pytest.mark.parametrize(
    ("unique", "failing"),
    [(["a", "b"], 4), ([["a"], ["b"]], 44), (["batch_date", "a"], 5)],
)
def test_unique_holds_across_files(judge, unique, failing):
    first = {"a": [*range(40), None], "b": ["x"] * 41}
    found = judge(
        pa.DataFrameSchema(unique=unique),
        first,
        {"a": [3, None, 3], "b": list("xxy")},
    )
    assert found.violation.failing_rows == failing


def check(expression, **options):
    return pa.Check(lambda data: data.lazyframe.select(expression), **options)


@pytest.mark.parametrize(
    ("rule", "failing"),
    [
        (check(pl.col("a").sum() == 10), None),
        (check(pl.col("a").sum() < 8), 4),
        (check(pl.col("a") <= pl.col("a").mean()), 2),
        (check(pl.col("a").diff() < 0), 3),
        (check(pl.sum_horizontal(pl.all()) < 5), None),
        (check(pl.col("a")), 4),
        (pa.Check(lambda data: False), 4),
        (pa.Check(lambda value: value < 4, element_wise=True), 1),
        (pa.Check.gt(0), None),
        (pa.Check.gt(9, raise_warning=True), None),
    ],
)
def test_a_check_sees_the_whole_day(judge, rule, failing):
    for schema in (
        pa.DataFrameSchema(checks=rule),
        pa.DataFrameSchema({"a": pa.Column(int, rule)}),
    ):
        found = judge(schema, {"a": [1, 2]}, {"a": [3, 4]}).violation
        assert (found and found.failing_rows) == failing


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"text": pa.Column(int)}, {}, "String, not Int64"),
        (
            {"text": pa.Column(str)},
            {"strict": True},
            "a: not in the strict schema",
        ),
        (
            {"text": pa.Column(), "a": pa.Column()},
            {"ordered": True},
            "order text, a",
        ),
        (
            {"^t.*$": pa.Column(str, pa.Check.ne("2"), regex=True)},
            {},
            "text: not_equal_to(2) (1",
        ),
        ({}, {"dtype": int}, "text: dtype is String"),
        ({}, {"unique": ["misspelt"]}, "misspelt"),
    ],
)
def test_stored_rows_are_judged_as_they_are(judge, columns, options, words):
    found = judge(
        pa.DataFrameSchema(columns, **options),
        {"a": [1, None], "text": ["1", "2"]},
    )
    assert words in found.violation.message


def test_a_check_that_raises_fails_its_day_and_quotes_no_rows(write):
    def picky(data):
        if (rows := data.lazyframe.collect()).height > 1:
            raise ValueError(rows.rows())
        return True

    files = {A: write({"a": ["secret", "x"]}), B: write({"a": ["x"]})}
    audits = audit_days(
        pa.DataFrameSchema(checks=pa.Check(picky)), files, {}, name="scores"
    )
    assert (
        audits[A].violation.message
        == "scores failed its check. picky raised ValueError"
    )
    assert audits[B].violation is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(
            b"PAR1" + b"\xff" * 60 + path.read_bytes()[64:]
        ),
    ],
)
def test_a_damaged_file_fails_only_its_day_and_is_named(write, damage):
    rows = [
        {"customer": [f"{file}-{n}" for n in range(99)], "score": 0.5}
        for file in "ab"
    ]
    files = {A: write(*rows), B: write(*rows)}
    damage(Path(files[A][1]))
    audits = audit_days(Scores, files, {})
    assert f"{files[A][1]} is damaged" in audits[A].violation.message
    assert audits[B].violation is None


@pytest.mark.parametrize(
    ("column", "options", "name"),
    [
        ({"coerce": True}, {}, "coerce"),
        ({}, {"coerce": True}, "coerce"),
        ({"default": 0}, {}, "default"),
        ({}, {"drop_invalid_rows": True}, "drop_invalid_rows"),
        ({"parsers": Parser(lambda a: a)}, {}, "parsers"),
        ({}, {"add_missing_columns": True}, "add_missing_columns"),
        ({}, {"strict": "filter"}, "filter"),
    ],
)
def test_an_option_that_would_change_rows_is_refused_by_name(
    column, options, name
):
    schema = pa.DataFrameSchema({"a": pa.Column(int, **column)}, **options)
    with pytest.raises(SettingsError, match=name):
        notebook_asset("scores", "scores.py", schema=schema)
    with pytest.raises(SettingsError, match=name):
        build_definitions(schema=schema)


def test_the_natural_types_take_sparks_everyday_ones(judge):
    class Natural(pa.DataFrameModel):
        n: int = pa.Field(lt=1000)
        price: float = pa.Field(le=0.1)
        share: float = pa.Field(le=0.1)
        at: datetime = pa.Field(lt=datetime.fromisoformat("2026-03-02"))

    rows = {
        "n": pl.Series([1], dtype=pl.Int8),
        "price": [Decimal("0.10")],
        "share": pl.Series([0.1], dtype=pl.Float32),
        "at": [datetime(2026, 3, 1, 23, tzinfo=UTC)],
    }
    assert judge(Natural, rows).violation is None
    assert (
        "n: dtype is Float64"
        in judge(Natural, rows | {"n": [1.5]}).violation.message
    )


def test_an_exports_text_is_read_as_the_type_that_a_rule_needs():
    class Rules(pa.DataFrameModel):
        amount: float = pa.Field(lt=10000)
        qty: int = pa.Field(gt=0, nullable=True)
        kg: float = pa.Field(lt=2)

    amounts = pl.Series(
        [Decimal("9999.999999"), Decimal(10000), Decimal(1)],
        dtype=pl.Decimal(18, 6),
    )
    rows = pl.DataFrame(
        {"amount": amounts, "qty": [" 2.0", "0", None], "kg": ["1,5", "1", "x"]}
    )
    found = validation.violation(Rules, rows, from_text=True)
    assert sorted(found.sample.select("row", "column", "value").rows()) == [
        (2, "amount", "10000.000000"),
        (2, "qty", "0"),
        (3, "kg", "x"),
    ]


def test_a_check_that_only_warns_is_run(judge):
    schema = pa.DataFrameSchema(
        {"a": pa.Column(int, pa.Check.gt(1, raise_warning=True))}
    )
    audit = judge(schema, {"a": [1, 2]})
    assert audit.violation is None
    assert audit.warning == "a: greater_than(1) (1, such as '1')"


CHECKS = [
    pa.Check.gt(0),
    pa.Check.isin([1, 2]),
    pa.Check.ne(2),
    pa.Check.lt(3, ignore_na=False),
]
COLUMNS = st.builds(
    pa.Column,
    st.sampled_from([int, str, None]),
    st.lists(st.sampled_from(CHECKS), max_size=2),
    nullable=st.booleans(),
    unique=st.booleans(),
    required=st.booleans(),
)
VALUES = st.one_of(st.integers(0, 3), st.integers(1, 2), st.none())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from("abc"), COLUMNS, min_size=1, max_size=2),
    st.lists(st.tuples(VALUES, VALUES), max_size=3),
    st.booleans(),
    st.sampled_from([None, ["a", "b"]]),
)
def test_the_runner_passes_what_pandera_passes(columns, rows, strict, unique):
    schema = pa.DataFrameSchema(columns, strict=strict, unique=unique)
    frame = pl.DataFrame(rows, {"a": pl.Int64, "b": pl.Int64}, orient="row")
    try:
        schema.validate(frame)
    except pa.errors.SchemaError:
        assert validation.violation(schema, frame)
    else:
        assert validation.violation(schema, frame) is None


def test_a_table_without_days_or_schema_is_counted(write):
    [audit] = audit_days(None, {"": write({"a": range(9)})}, {}).values()
    assert audit.violation is None
    assert sum(audit.rows.values()) == 9


@pytest.mark.parametrize(
    ("status", "kind"), [(403, AccessError), (503, TransientError)]
)
def test_storage_that_refuses_is_not_taken_for_bad_data(status, kind):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {
            "account_name": "onelake",
            "endpoint": f"http://127.0.0.1:{server.server_port}",
            "allow_http": "true",
            "bearer_token": "fake",
            "max_retries": 0,
        }
        try:
            with pytest.raises(kind):
                audit_days(Scores, {A: ["az://workspace/a.parquet"]}, options)
        finally:
            server.shutdown()
