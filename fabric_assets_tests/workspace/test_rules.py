"""Checks in YAML, and the commands `check` and `sql`."""

from datetime import date

import pytest

from fabric_assets_tests.support.team import copy

RULES = {
    "not_null": ["amount"],
    "unique": ["id", ["id", "status"]],
    "accepted_values": {"status": ["paid"], "id": [1, 2]},
    "references": {"id": "bronze.ids.n"},
    "fresh": {"day": "2d"},
    "sql": {"no_refund": "SELECT * FROM bronze.t WHERE amount < 0"},
}


@pytest.fixture
def checked(team):
    team.put("raw", id=[1, 2, None, None], status=["paid", None] * 2, amount=[1.0] * 4, day=[date(2099, 1, 1)] * 4)  # fmt: skip
    team.put("source", n=["1", "2"])
    team.notebook("Load", copy("raw", "t"))
    team.notebook("Other ids", copy("source", "ids"))
    team.notebook("Report", copy("t", "report"))
    team.configure(checks={"bronze.t": RULES})
    return team


def test_a_null_fails_only_not_null(checked):
    result = checked.run()
    assert result.success, result.errors
    assert checked.shown("t", "unique_id_status") == "passed"
    assert checked.command("check").code == 0


def test_each_rule_is_a_check_of_its_own_with_its_count_and_rows(checked):
    checked.put("raw", id=[1, 1, 9], status=["paid", "lost", "paid"], amount=[None, -5.0, 1.0], day=[date(2026, 3, 1)] * 3)  # fmt: skip
    result = checked.run(tags={"fabric-assets/at": "2026-03-04T06:00+00:00"})
    counts = {name: check.metadata["failing_rows"].value for (_, name), check in result.failed.items() if name != "written"}  # fmt: skip
    assert counts == {
        "not_null_amount": 1,
        "unique_id": 2,
        "accepted_values_status": 1,
        "accepted_values_id": 1,
        "references_id": 1,
        "fresh_day": 0,
        "no_refund": 1,
    }
    assert "which is 3d 6h old" in result.errors
    assert (
        result.failed["t", "no_refund"]
        .metadata["sample"]
        .records[0]
        .data["status"]
        == "lost"
    )
    assert checked.column("report") is None
    alone = checked.command("check", "bronze.t")
    assert alone.code == 1
    assert (
        "bronze.t failed `unique: id`: 2 rows with a repeated value."
        in alone.said
    )


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        ({"bronze.tt": {"unique": ["id"]}}, "Did you mean 'bronze.t'"),
        ({"bronze.t": {"uniq": ["id"]}}, "uniq: is no rule"),
        ({"bronze.t": {"not_null": ["amuont"]}}, "Did you mean 'amount'"),
        (
            {"bronze.t": {"references": {"id": "bronze.ids.nn"}}},
            "column of bronze.ids",
        ),
        ({"bronze.t": {"fresh": {"day": "soon"}}}, "not an age"),
        (
            {"bronze.t": {"sql": {"x": "SELECT * FROM bronze.nothing"}}},
            "no table 'bronze.nothing'",
        ),
    ],
)
def test_plan_fails_on_what_is_misspelt(checked, checks, words):
    checked.run()
    checked.configure(checks=checks)
    planned = checked.command("plan")
    assert planned.code == 1
    assert words in planned.said


def test_a_warehouses_table_is_checked(team):
    team.notebook("N", "x = 1")
    team.workspace.item("Warehouse", "Wh", {"fin/Tables/Sales.sql": ""})
    team.onelake.put_table("wh.fin.sales", {"n": [1, 1]})
    team.configure(checks={"wh.fin.sales": {"unique": ["N"]}})
    assert (
        "wh.fin.sales failed `unique: N`: 2 rows" in team.command("check").said
    )


def test_sql_queries_local_tables_and_nothing_else(team):
    team.notebook("N", "x = 1")
    query = "with raw as (select * from raw) select sum(raw.n * b.n) s from raw, bronze.raw b"
    assert team.command("sql", query).said.split() == ["s", "9"]
    assert "one SELECT" in team.command("sql", "drop table bronze.raw").said
    assert (
        "disabled"
        in team.command(
            "sql", "select * from read_text('ws/fabric-assets.yaml')"
        ).said
    )


def test_a_query_may_give_an_interval(team):
    team.notebook("N", "pass")
    done = team.command(
        "sql", "SELECT n, n * INTERVAL 2 DAY AS delay FROM bronze.raw"
    )
    assert done.code == 0
    assert "4 days" in done.said


def test_no_in_the_settings_is_norway_and_not_false(team):
    team.put("shops", country=["NO", "PT"])
    team.notebook("N", copy("shops", "a"))
    settings = "automation: no\nchecks: {bronze.a: {accepted_values: {country: [NO, PT]}}}"
    (team.workspace.path / "fabric-assets.yaml").write_text(settings)
    assert team.command("run").code == 0


def test_no_is_false_for_a_parameter_whose_default_is_a_boolean(team):
    team.notebook(
        "N",
        "assert (full, country) == (False, 'NO')",
        copy("raw", "a"),
        parameters="full = True\ncountry = 'PT'",
    )
    settings = "notebooks: {N: {parameters: {full: no, country: NO}}}"
    (team.workspace.path / "fabric-assets.yaml").write_text(settings)
    assert team.command("run").code == 0
