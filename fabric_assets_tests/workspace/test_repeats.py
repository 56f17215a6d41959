"""Nothing appends twice by accident, and `--resume` runs what is left."""

import pytest
from deltalake import DeltaTable

from fabric_assets_tests.support.team import T, copy
from fabric_assets_tests.support.workspaces import call

FIRST = "2026-03-01"
SECOND = "2026-03-02"
ONCE = [1, 2]
TWICE = [1, 1, 2, 2]
SCHEDULED = {"dagster/schedule_name": "nightly"}


@pytest.fixture
def failed_night(team):
    """Load has appended, and then Report has failed, and is mended."""
    team.notebook("Load", copy("raw", "a", "append"))
    team.notebook("Report", team.failing(), copy("a", "b"))
    team.set("broken")
    result = team.run()
    team.set("broken", False)
    return result


def test_by_hand_after_a_red_night_it_is_refused_and_resume_finishes_the_night(
    team, failed_night
):
    refused = team.command("run")
    assert refused.code == 2
    assert "--resume" in refused.said
    assert team.command("run", "--resume").code == 0
    assert team.column("a") == team.column("b") == ONCE
    assert "nothing was run" in team.command("run", "--resume").said
    assert team.command("run").code == 0
    assert team.column("b") == TWICE


def test_a_refusal_in_dagster_changes_no_state(team, failed_night):
    assert "appended to bronze.a" in team.run().errors
    assert team.statuses() == {"Load": "succeeded", "Report": "failed"}


def test_force_and_a_schedule_make_a_new_night(team, failed_night):
    assert team.command("run", "--force").code == 0
    team.set("broken")
    assert team.run(tags=SCHEDULED).made.keys() == {"a"}
    assert team.run(tags=SCHEDULED).made.keys() == {"a"}
    assert len(team.column("a")) == 8


def test_from_failure_runs_only_what_failed_and_all_is_refused(
    team, failed_night
):
    assert (
        "an earlier try of this run"
        in team.run_again(failed_night, from_failure=False).errors
    )
    assert team.run_again(failed_night, from_failure=True).made.keys() == {"b"}
    assert team.column("b") == ONCE


def test_a_re_execution_does_not_inherit_force(team):
    team.notebook("Load", copy("raw", "a", "append"))
    forced = team.run(tags={"fabric-assets/force": "true"})
    assert "an earlier try" in team.run_again(forced, from_failure=False).errors
    assert team.column("a") == ONCE


def test_a_partition_is_appended_once_and_a_backfill_over_it_runs_nothing(team):
    team.notebook("Load", copy("raw", "a", "append"), parameters="day = ''")
    team.configure(notebooks={"Load": {"day_parameter": "day"}})
    assert team.run(day=SECOND).success
    assert (
        f"for {SECOND} already" in team.run(day=SECOND, tags=SCHEDULED).errors
    )
    assert team.command("run", "--from", FIRST, "--to", SECOND).code == 2
    assert team.column("a") == ONCE
    assert (
        team.command("run", "--from", FIRST, "--to", SECOND, "--resume").code
        == 0
    )
    assert team.column("a") == TWICE


def test_what_is_emptied_first_overwritten_or_a_log_does_not_count(team):
    empty = f"from deltalake import DeltaTable\nDeltaTable('{T}a').delete()"
    team.put("a", n=[9])
    team.notebook("Clear", empty, copy("raw", "log", "append"))
    team.notebook(
        "Load",
        copy("raw", "a", "append"),
        copy("raw", "b"),
        copy("raw", "b", "append"),
    )
    team.notebook("Report", "undefined_name")
    team.workspace.pipeline(
        "P", call("Clear"), call("Load", ["Clear"]), call("Report", ["Load"])
    )
    team.configure(logs=["bronze.log"])
    assert [team.command("run").code for _ in range(2)] == [1, 1]
    assert team.column("a") == ONCE
    assert team.command("run", "--notebook", "Load").code == 2


def test_an_append_that_only_the_run_shows_counts_too(team):
    table = f"'{T}' + chr(os.getpid() * 0 + 97)"
    team.notebook(
        "Load",
        f"pl.read_delta('{T}raw').write_delta({table}, mode='append')",
        "oops",
    )
    team.workspace.pipeline("P", call("Load"))
    assert [team.command("run").code for _ in range(2)] == [1, 2]
    assert team.column("a") == ONCE


@pytest.mark.slow
def test_after_a_kill_it_waits_for_force_even_on_a_schedule(lasting_team):
    team = lasting_team
    team.notebook("Load", copy("raw", "a", "append"), team.killing())
    team.notebook("Other", copy("raw", "b"))
    team.set("killed")
    assert team.command_apart("run") == -9
    team.set("killed", False)
    assert team.statuses() == {"Load": "failed", "Other": "waiting"}
    assert [team.shown("a"), team.shown("b")] == ["ERROR", "WARN"]
    assert team.command("run", "--resume").code == 2
    scheduled = team.run(tags=SCHEDULED)
    assert "was interrupted" in scheduled.errors
    assert scheduled.made.keys() == {"b"}
    assert team.command("run", "--resume", "--force").code == 0
    assert team.column("a") == TWICE


def test_restore_undoes_a_killed_notebook_before_it_runs_again(
    spark, lasting_team
):
    team = lasting_team
    append = (
        "import os\nspark.table('raw').write.mode('append').saveAsTable('a')"
    )
    team.workspace.notebook("Load", append, team.killing())
    team.configure(notebooks={"Load": {"on_failure": "restore"}})
    team.put("a", n=[0])
    team.set("killed")
    assert team.command_apart("run") == -9
    team.set("killed", False)
    assert team.command("run").code == 0
    assert team.column("a") == [0, 1, 2]


def test_resume_after_a_failed_check_runs_its_notebook_unless_that_would_append(
    team,
):
    team.notebook("Load", copy("raw", "a", "append"))
    team.notebook("Clean", copy("raw", "b", change=".select(pl.col('n') - 1)"))
    (team.workspace.path / "s.yaml").write_text(
        "columns: {n: {checks: {greater_than: 1}}}"
    )
    team.configure(checks={"bronze.a": "s.yaml", "bronze.b": "s.yaml"})
    assert team.command("run").code == 1
    team.notebook("Clean", copy("raw", "b"))
    (team.workspace.path / "s.yaml").write_text(
        "columns: {n: {checks: {greater_than: 0}}}"
    )
    assert team.command("run", "--resume").code == 0
    assert team.column("a") == team.column("b") == ONCE


@pytest.mark.parametrize("takes_day", [True, False])
def test_a_failed_day_gets_its_own_staging_again(team, takes_day):
    team.put("raw", day=[FIRST, SECOND], n=[1, 2])
    team.notebook(
        "Stage",
        copy("raw", "s", change=".filter(day=day)"),
        parameters="day = ''",
    )
    team.notebook("Clean", copy("s", "c"))
    team.notebook(
        "Keep",
        team.failing(),
        copy("c", "kept", "append"),
        parameters="day = ''",
    )
    daily = ["Stage", "Keep"] if takes_day else ["Stage"]
    team.configure(notebooks={name: {"day_parameter": "day"} for name in daily})
    team.set("broken")
    failed = team.run(day=FIRST)
    team.set("broken", False)
    assert team.run(day=SECOND).success
    assert (
        f"holds the rows of {SECOND}"
        in team.run_again(failed, from_failure=True).errors
    )
    assert team.command("run", "--resume").code == 0
    assert team.column("kept") == [1, 2]


def test_resume_mends_a_table_of_two_writers_and_names_an_appender_that_it_leaves(
    team,
):
    team.put("raw", n=[-1])
    team.notebook("A", copy("raw", "a"), copy("raw", "z"))
    team.notebook("More", copy("raw", "a", "append"))
    team.notebook("Keep", copy("z", "y", "append"))
    (team.workspace.path / "s.yaml").write_text(
        "columns: {n: {checks: {greater_than: 0}}}"
    )
    team.configure(
        checks={"bronze.a": "s.yaml"}, notebooks={"More": {"after": ["A"]}}
    )
    assert team.command("run").code == 1
    team.put("raw", n=[1])
    resumed = team.command("run", "--resume")
    assert resumed.code == 0
    assert "Keep is not run again" in resumed.said
    assert team.column("a") == [1, 1]


@pytest.mark.slow
def test_resume_goes_on_with_a_backfill_that_was_killed(lasting_team):
    team = lasting_team
    team.put("raw", day=[FIRST, SECOND], n=[1, 2])
    load = copy("raw", "a", "append", ".filter(day=day)")
    team.notebook("Load", team.killing(), load, parameters="day = ''")
    team.configure(notebooks={"Load": {"day_parameter": "day"}})
    team.set("killed")
    assert team.command_apart("run", "--from", FIRST, "--to", SECOND) == -9
    team.set("killed", False)
    assert team.command("run", "--resume").code == 0
    assert team.column("a") == [1, 2]


def delta_table(team, name):
    return DeltaTable(team.onelake.path / "bronze/Tables" / name)


@pytest.mark.parametrize("how", ["delete", "restore"])
def test_a_day_whose_rows_were_taken_out_is_run_again(team, how):
    team.put("raw", day=[FIRST, SECOND, SECOND], n=[1, 2, 2])
    load = copy("raw", "a", "append", ".filter(day=day)")
    team.notebook("Load", load, parameters="day = ''")
    team.configure(
        notebooks={"Load": {"day_parameter": "day"}},
        checks={"bronze.a": {"unique": ["n"]}},
    )
    assert team.command("run", "--from", FIRST, "--to", SECOND).code == 1

    if how == "delete":
        delta_table(team, "a").delete(f"day = '{SECOND}'")
    else:
        delta_table(team, "a").restore(0)
    team.put("raw", day=[FIRST, SECOND, SECOND], n=[1, 2, 3])
    assert team.command("run", "--resume").code == 0
    assert team.column("a") == [1, 2, 3]
    assert team.command("run", "--from", FIRST, "--to", FIRST).code == 2


@pytest.fixture
def one_step(team):
    team.notebook("Load", copy("raw", "a", "append"))
    team.notebook("Report", copy("a", "total", change=".sum()"))
    team.workspace.pipeline("Nightly", call("Load"), call("Report", ["Load"]))
    team.configure(pipelines={"Nightly": {"one_step": True}})
    return team


def test_resume_does_not_turn_green_what_a_pipeline_made_from_bad_rows(
    one_step,
):
    one_step.put("raw", n=[1, -5])
    one_step.configure(checks={"bronze.a": {"accepted_values": {"n": [1]}}})
    assert one_step.command("run").code == 1
    delta_table(one_step, "a").delete("n < 0")
    resumed = one_step.command("run", "--resume")
    assert resumed.code == 2
    assert "now out of date" in resumed.said


def test_a_restore_that_could_not_be_carried_out_is_refused(one_step):
    one_step.configure(notebooks={"Load": {"on_failure": "restore"}})
    refused = one_step.command("run")
    assert refused.code == 1
    assert "could not be put back" in refused.said
    assert one_step.column("a") is None


def test_resume_names_an_edited_notebook_that_it_does_not_run(team):
    team.notebook("Load", copy("raw", "a"))
    team.notebook("Report", team.failing(), copy("a", "b"))
    team.set("broken")
    assert team.command("run").code == 1
    team.set("broken", False)
    team.notebook("Load", copy("raw", "a", change=".head(1)"))
    assert (
        "Load has been edited since it ran"
        in team.command("run", "--resume").said
    )
