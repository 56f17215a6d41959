"""Finding a notebook's fault: its place, the debugger, one function alone, and runs on saving."""

from pathlib import Path

import polars as pl
import pytest

from fabric_assets.cli.on_save import run_saved
from fabric_assets.cli.workspace_run import WorkspaceRunOptions
from fabric_assets.errors import FabricAssetsError, SettingsError
from fabric_assets_tests.support.team import copy


def line_of(file, text):
    lines = Path(file).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def test_an_error_has_the_file_and_line_of_the_notebooks_own_frames(team):
    team.notebook("Helpers", "def first(rows):\n    return rows['nothing']")
    team.notebook("N", "%run Helpers", "x = 1\nfirst(pl.DataFrame())")
    said = team.command("run").said
    helper, caller = (
        f"ws/{name}.Notebook/notebook-content.py" for name in ("Helpers", "N")
    )
    assert f"({helper}:{line_of(helper, 'nothing')})" in said
    assert f'{caller}", line {line_of(caller, "first(")}' in said
    assert "site-packages" not in said


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("%%sql\nselect 1;\nselect wrong", "UNRESOLVED_COLUMN"),
        ("from pyspark.sql.functions import udf\nspark.range(1).select(udf(lambda n: 1 // n)('id')).first()  # wrong", "ZeroDivisionError"),
        ("spark.sql('create table t (n int not null)')\nspark.sql('insert into t values (null)')  # wrong", "NOT_NULL"),
    ],
)  # fmt: skip
def test_an_error_of_spark_has_its_cause_and_none_of_javas_frames(
    spark, workspace, onelake, code, cause
):
    file = workspace.notebook("N", code) / "notebook-content.py"
    with pytest.raises(FabricAssetsError) as raised:
        onelake.run(file.parent)
    assert cause in str(raised.value)
    assert f"notebook-content.py:{line_of(file, 'wrong')})" in str(raised.value)
    assert "org.apache" not in raised.value.detail


@pytest.mark.parametrize(
    ("line", "options", "code"),
    [("breakpoint()\ny = 1", [], 0), ("x / 0", ["--pdb"], 1)],
)
def test_the_debugger_shows_the_notebooks_variables(
    team, monkeypatch, line, options, code
):
    commands = iter(["p x * 2", "continue"])
    monkeypatch.setattr("builtins.input", lambda: next(commands))
    team.notebook("N", line, parameters="x = 1")
    done = team.command("run", "--notebook", "N", "--param", "x=21", *options)
    assert "(Pdb) 42" in done.said
    assert done.code == code


def test_a_breakpoint_does_not_hold_up_an_unattended_run(team):
    team.notebook("N", "breakpoint()", copy("raw", "a"))
    assert team.run().success


def test_a_test_calls_one_function_of_a_helper(spark, workspace, onelake):
    code = "def at_least(rows, n):\n    return rows.where(rows.id >= n)\ndouble = lambda n: n * 2"
    helper = workspace.notebook("Helpers", code)
    assert onelake.call(
        helper, "at_least", pl.DataFrame({"id": [1, 2]}), n=2
    ).rows() == [(2,)]
    assert onelake.call(helper, "double", 4) == 8


def save(team, name):
    run_saved(
        team.workspace.path,
        [team.workspace.path / f"{name}.Notebook"],
        WorkspaceRunOptions(),
    )


def test_a_saved_notebook_and_its_followers_run_as_if_for_the_first_time(team):
    team.put("b", n=[0])
    team.notebook("Load", copy("raw", "a", "append"))
    team.notebook("Next", team.failing(), copy("a", "b", "append"))
    team.notebook("Other", copy("raw", "c", "append"))
    assert team.command("run").code == 0
    team.notebook(
        "Load", copy("raw", "a", "append", ".select(pl.col('n') * 10)")
    )
    for is_broken in (False, True, False):
        team.set("broken", is_broken)
        save(team, "Load")
    assert team.column("b") == [0, 10, 20]
    assert team.column("c") == [1, 2]


def test_a_save_undoes_nobody_elses_write(team):
    team.notebook("Load", copy("raw", "a", "append"))
    save(team, "Load")
    pl.DataFrame({"n": [9]}).write_delta(
        team.onelake.path / "bronze/Tables/a", mode="append"
    )
    with pytest.raises(SettingsError, match="something else has written"):
        save(team, "Load")
    assert team.column("a") == [1, 2, 9]
