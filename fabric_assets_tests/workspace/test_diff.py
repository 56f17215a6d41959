"""`diff` shows what a change does to the data, and nothing else."""

import json
import subprocess

import pytest

from fabric_assets_tests.support.team import T, copy

STAMPED = ".with_columns(at=__import__('time').time_ns(), id=pl.lit(__import__('uuid').uuid4().hex))"
# It appends only what it has not seen, so a copy of its own table would hide any change.
LOAD = f"""
new = pl.read_delta('{T}raw'){{}}
if os.path.exists('{T}seen'):
    new = new.join(pl.read_delta('{T}seen'), on='n', how='anti')
new.write_delta('{T}seen', mode='append')
"""


def git(*arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *arguments], text=True)


@pytest.fixture
def committed(team, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(team.folder / "cache"))
    team.put(
        "raw", n=[1, 2, 3], price=[1.5, 2.5, 4.0], note=["@all", "<b>", "a|`"]
    )
    team.notebook("Load", LOAD.format(""))
    team.notebook("Gold", copy("seen", "gold", change=STAMPED))
    team.notebook("Other", copy("raw", "other"))
    git("init", "-q")
    git("add", "ws")
    git("commit", "-qm", "Base")
    return team


def as_json(team):
    said = team.command("diff", "--json").said
    return json.JSONDecoder().raw_decode(said[said.index("{\n") :])[0]


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_an_unchanged_workspace_shows_no_difference_and_names_what_varies(
    committed,
):
    tables = as_json(committed)["tables"]
    assert {table["status"] for table in tables.values()} == {"same"}
    assert tables["bronze.gold"]["ignored"] == ["at", "id"]


def test_a_change_shows_even_after_a_run_and_nothing_of_the_users_is_touched(
    committed,
):
    assert committed.command("run").code == 0
    committed.notebook("Load", LOAD.format(".filter(pl.col('n') > 1).with_columns(pl.col('price').clip(0, 3))"))  # fmt: skip
    before = snapshot(committed.onelake.path), git("status", "--short", "ws")
    report = as_json(committed)
    gold = report["tables"]["bronze.gold"]
    assert gold["rows"] == [3, 2]
    assert gold["sums"] == {"n": [6, 5], "price": [8.0, 5.5]}
    assert [
        gold[f"rows_{kind}"] for kind in ("added", "removed", "changed")
    ] == [
        0,
        1,
        1,
    ]
    assert report["tables"]["bronze.other"]["status"] == "same"
    assert report["changed_items"] == ["Load (Notebook)"]
    assert before == (
        snapshot(committed.onelake.path),
        git("status", "--short", "ws"),
    )

    again = committed.command("diff").said
    assert "Starting Other" not in again
    assert again.count("Starting Load") == 1


def test_markdown_has_rows_only_when_asked_and_then_as_text(committed):
    committed.notebook("Other", copy("raw", "other", change=".filter(n=0)"))
    plain = committed.command("diff", "--markdown").said
    assert "3 -> 0" in plain
    assert "@all" not in plain
    assert "shows nothing" not in plain
    assert (
        "| ` @all ` |"
        in committed.command("diff", "--markdown", "--examples").said
    )


def test_a_failure_or_a_newly_failing_check_exits_1_and_an_old_one_does_not(
    committed,
):
    committed.configure(
        checks={
            "bronze.other": {"accepted_values": {"n": [1]}, "unique": ["n"]}
        }
    )
    git("commit", "-qam", "Checks")
    assert committed.command("diff").code == 0
    committed.notebook(
        "Other", copy("raw", "other", change=".with_columns(n=1)")
    )
    failed = committed.command("diff")
    assert failed.code == 1
    assert "failed `unique: n`" in failed.said
    committed.notebook("Other", copy("raw", "other"), "undefined_name")
    assert committed.command("diff").code == 1


def test_a_changed_notebook_that_writes_no_row_on_either_side_is_named(
    committed,
):
    committed.notebook("Other", copy("raw", "other", change=".filter(n=0)"))
    git("commit", "-qam", "Filter")
    committed.notebook("Other", copy("raw", "other", change=".filter(n=-1)"))
    assert "Other wrote no row" in committed.command("diff").said


def test_a_changed_notebook_outside_the_job_is_named(committed):
    committed.notebook("Draft", copy("raw", "draft"))
    committed.configure(exclude=["Draft"])
    assert (
        "Draft did not run, so the diff shows nothing"
        in committed.command("diff").said
    )


def test_a_check_in_the_first_settings_is_new_and_an_old_one_may_not_get_worse(
    committed,
):
    committed.configure(
        checks={"bronze.other": {"accepted_values": {"n": [1, 2]}}}
    )
    first = committed.command("diff")
    assert first.code == 1
    assert "fabric-assets.yaml (settings)" in first.said
    assert "on the base too" not in first.said
    git("add", "ws")
    git("commit", "-qm", "Check")
    committed.notebook(
        "Other", copy("raw", "other", change=".with_columns(pl.col('n') + 1)")
    )
    assert committed.command("diff").code == 1


def test_a_daily_job_is_compared_for_the_days_that_are_given(committed):
    team = committed
    team.put("dated", day=["2026-03-01", "2026-03-02"], n=[1, 2])
    daily = copy("dated", "of_day", change=".filter(day=day){}")
    team.notebook("Daily", daily.format(""), parameters="day = ''")
    team.configure(notebooks={"Daily": {"day_parameter": "day"}})
    git("add", "ws")
    git("commit", "-qm", "Add a daily notebook")
    team.notebook(
        "Daily",
        daily.format(".with_columns(pl.col('n') * 10)"),
        parameters="day = ''",
    )
    compared = team.command("diff", "--to", "2026-03-02")
    assert compared.code == 0
    assert "n 2 -> 20" in compared.said
