"""A Direct Lake model that would break is a failed check."""

import shutil

import pytest

from fabric_assets_tests.support.team import T, copy
from fabric_assets_tests.support.workspaces import (
    activity,
    call,
    copying,
    dataset,
    logical_id,
    table,
)
from fabric_assets_tests.workspace.test_diff import git

RENAMED = f"""
pl.read_delta('{T}raw').rename({{'n': 'm'}}).write_delta(
    '{T}gold', mode='overwrite', delta_write_options={{'schema_mode': 'overwrite'}}
)
"""
NO_COLUMN = "The semantic model Sales uses the column N, which bronze.gold does not have."
NO_TABLE = (
    "The semantic model Sales uses the table bronze.gold, which does not exist."
)


@pytest.fixture
def team(team, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(team.folder / "cache"))
    team.notebook("Gold", copy("raw", "gold"))
    team.notebook("Other", copy("raw", "other"))
    team.workspace.model("Sales", gold=["N"])
    return team


def commit():
    git("init", "-q")
    git("add", "ws")
    git("commit", "-qm", "Base")


def test_a_renamed_column_fails_the_run_until_the_model_follows(team):
    assert team.command("run").code == 0
    team.notebook("Gold", RENAMED)
    done = team.command("run")
    assert done.code == 1
    assert NO_COLUMN in done.said
    assert NO_COLUMN in team.command("status").said
    assert NO_COLUMN in team.command("check").said

    team.workspace.model("Sales", gold=["m"])
    assert team.command("run", "--resume").code == 0
    assert NO_COLUMN not in team.command("status").said


def test_resume_runs_the_notebook_that_was_mended(team):
    team.notebook("Gold", RENAMED)
    assert team.command("run").code == 1
    team.notebook("Gold", RENAMED.replace("'m'", "'N'"))
    assert team.command("run", "--resume").code == 0


def test_a_named_notebook_is_checked_against_the_models_of_its_own_tables(team):
    team.notebook("Gold", RENAMED)
    assert team.command("run", "--notebook", "Other").code == 0
    assert NO_COLUMN in team.command("run", "--notebook", "Gold").said


def test_a_renamed_table_fails_the_run(team):
    team.notebook("Gold", copy("raw", "golden"))
    assert NO_TABLE in team.run().errors


def test_a_table_that_is_filled_outside_the_job_only_warns_here(team):
    team.configure(exclude=["Gold"])
    result = team.run()
    assert result.success
    assert (
        "not on this machine"
        in result.failed["Sales", "sources_exist"].description
    )


def test_a_table_that_someone_made_by_hand_on_fabric_only_warns_here(team):
    team.workspace.model("Sales", gold=["n"], calendar=["date"])
    result = team.run()
    assert result.success
    assert (
        "bronze.calendar" in result.failed["Sales", "sources_exist"].description
    )


def test_a_table_whose_name_only_the_run_tells_is_checked_on_the_first_run(
    team,
):
    team.notebook(
        "Gold",
        RENAMED.replace(f"'{T}gold'", f"'{T}' + name"),
        parameters="name = ''",
    )
    computed = call("Gold", name="Fill", after=["Set"])
    computed["typeProperties"]["parameters"] = {
        "name": {"value": "@variables('v')"}
    }
    naming = activity("Set", "SetVariable", variableName="v", value="gold")
    team.workspace.pipeline("P", naming, computed, variables={"v": "String"})
    assert NO_COLUMN in team.run().errors


def test_a_table_that_only_a_skipped_copy_fills_is_not_missed(team):
    outside = {"datasetSettings": dataset("SqlServerTable", store="SqlServer")}
    team.workspace.pipeline("P", copying(outside, table("gold")), call("Other"))
    team.configure(local={"skip": ["Copy"]})
    result = team.run()
    assert result.success
    assert result.failed == {}


def test_an_excluded_model_is_not_checked(team):
    team.notebook("Gold", RENAMED)
    team.configure(exclude=["Sales"])
    assert team.run().success


@pytest.mark.parametrize(
    ("code", "fault"), [(RENAMED, NO_COLUMN), (copy("raw", "x"), NO_TABLE)]
)
def test_a_change_that_breaks_a_model_fails_the_diff(team, code, fault):
    commit()
    team.notebook("Gold", code)
    done = team.command("diff")
    assert done.code == 1
    assert fault in done.said


def test_what_a_deleted_notebook_wrote_earlier_is_no_input_of_the_diff(team):
    commit()
    assert team.command("run").code == 0
    shutil.rmtree(team.workspace.path / "Gold.Notebook")
    assert NO_TABLE in team.command("diff").said


def test_a_renamed_shortcut_fails_the_run(team):
    target = {
        "oneLake": {"itemId": logical_id("Bronze"), "path": "Tables/gold"}
    }
    team.workspace.model("Report", "Mart", link=["n"])
    team.workspace.lakehouse(
        "Mart", shortcuts=[{"name": "new", "path": "Tables", "target": target}]
    )
    assert (
        "Report uses the table mart.link, which does not exist"
        in team.run().errors
    )
    team.workspace.model("Report", "Mart", new=["n"])
    assert team.run().success


def test_a_model_that_was_broken_before_does_not_fail_the_diff(team):
    team.notebook("Gold", RENAMED)
    commit()
    team.notebook("Other", copy("raw", "other", change=".head(1)"))
    done = team.command("diff")
    assert done.code == 0
    assert "fail on the base too: Sales, sources_exist" in done.said
