"""Days, backfills, state and the commands of a workspace that is run night after night."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import pytest

from fabric_assets import api
from fabric_assets.automation.alert_rules import AlertRules, AlertState
from fabric_assets_tests.pipeline.test_stored_formats import release
from fabric_assets_tests.support.team import T, copy
from fabric_assets_tests.workspace.test_graph import POSITIVE

DAYS = ["2026-03-01", "2026-03-02", "2026-03-03"]
OF_THE_DAY = ".filter(day=day)"


@pytest.fixture
def daily(team):
    """A notebook that appends each day's rows, of which the second day's are negative."""
    team.put("raw", day=DAYS, n=[1, -2, 3])
    team.notebook(
        "Daily",
        team.failing(),
        copy("raw", "a", "append", OF_THE_DAY),
        parameters="day = ''",
    )
    team.configure(notebooks={"Daily": {"day_parameter": "day"}})
    return team


def test_executing_the_checks_keeps_a_failed_notebook_red(team):
    team.notebook("N", copy("raw", "a"), team.failing())
    assert team.run().success
    assert team.run_checks().success
    team.set("broken")
    team.run()
    assert "N failed" in team.run_checks().failed["a", "written"].description
    assert team.shown("a") == "ERROR"


@pytest.mark.slow
def test_after_a_terminate_the_ui_status_and_the_gate_agree(lasting_team):
    team = lasting_team
    stop = team.if_set(
        "stop", "os.kill(os.getppid(), 2); __import__('time').sleep(60)"
    )
    team.notebook("Load", copy("raw", "a"), stop)
    team.notebook("Gold", copy("a", "b"))
    assert team.run().success
    team.set("stop")
    assert team.command_apart("run") == 1
    assert team.statuses() == {"Load": "cancelled", "Gold": "waiting"}
    assert [team.shown("a"), team.shown("b")] == ["ERROR", "WARN"]
    assert "because Load was stopped" in team.run("b").errors


@pytest.mark.parametrize("was_daily", [True, False])
def test_a_failure_is_forgotten_once_the_notebook_has_passed_with_other_days(
    team, was_daily
):
    team.notebook(
        "Load", team.failing(), copy("raw", "a"), parameters="day = ''"
    )
    team.notebook("Gold", copy("a", "b"))
    with_days = {
        "day": DAYS[0],
        "notebooks": {"Load": {"day_parameter": "day"}},
    }
    team.set("broken")
    assert "undefined_name" in team.run(**with_days if was_daily else {}).errors
    team.set("broken", False)
    assert team.run(**{} if was_daily else with_days).success


def test_running_an_earlier_writer_alone_leaves_the_later_one_due(team):
    team.notebook("A", copy("raw", "t"), copy("raw", "u"))
    team.notebook("B", copy("raw", "t", "append"))
    team.notebook("C", copy("t", "c"))
    team.configure(notebooks={"B": {"after": ["A"]}})
    assert team.run().success
    assert "B is due" in team.run("u").failed["t", "written"].description
    assert team.statuses()["B"] == "waiting"
    assert "B has yet to run" in team.run("c").errors
    assert team.command("run", "--resume").code == 0
    assert team.column("c") == [1, 1, 2, 2]


def test_only_the_day_that_breaks_a_schema_is_red(daily):
    results = [
        daily.run(day=day, checks={"bronze.a": POSITIVE}) for day in DAYS
    ]
    assert [result.success for result in results] == [True, False, True]
    key = dg.AssetKey(["bronze", "a"])
    shown = daily.instance.get_status_by_partition(
        key, DAYS, dg.DailyPartitionsDefinition(DAYS[0])
    )
    assert [shown[day].name for day in DAYS] == [
        "MATERIALIZED",
        "FAILED",
        "MATERIALIZED",
    ]
    assert (
        results[2].made["a"].metadata["dagster/partition_row_count"].value == 1
    )


def test_a_red_day_stops_a_notebook_that_reads_every_day(daily):
    daily.notebook("All", copy("a", "b"))
    daily.set("broken")
    daily.run(day=DAYS[0])
    daily.set("broken", False)
    assert f"Daily failed for {DAYS[0]}" in daily.run(day=DAYS[1]).errors
    assert daily.command("run", "--resume").code == 0
    assert daily.column("b") == [-2, 1]


def test_new_rows_give_a_new_data_version_and_an_unchanged_table_keeps_its_own(
    team,
):
    team.notebook("N", team.if_set("news", copy("raw", "a")))

    def data_version():
        return team.run().made["a"].tags["dagster/data_version"]

    team.set("news")
    first = data_version()
    second = data_version()
    team.set("news", False)
    assert first != second == data_version()


def test_a_backfill_gives_what_that_many_nights_would(daily):
    daily.notebook(
        "Daily",
        copy("raw", "snapshot", change=OF_THE_DAY),
        parameters="day = ''",
    )
    daily.notebook("History", copy("snapshot", "history", "append"))
    assert daily.command("run", "--from", DAYS[0], "--to", DAYS[2]).code == 0
    assert daily.column("history", "day") == DAYS


def test_history_gives_a_tables_own_rows_and_a_days_whole_night(daily):
    daily.notebook("Gold", copy("raw", "b"), copy("a", "watermark"))
    daily.notebook("Last", "undefined_name", copy("b", "c"))
    daily.run(day=DAYS[0])
    [_, of_table] = daily.command("history", "bronze.b").said.splitlines()
    assert of_table.split()[-1] == "3"
    of_day = re.findall(
        rf"(\w+) +{DAYS[0]} +([a-z]+)", daily.command("history", DAYS[0]).said
    )
    assert of_day == [
        ("Daily", "succeeded"),
        ("Gold", "succeeded"),
        ("Last", "failed"),
    ]


@pytest.mark.slow
def test_runs_take_turns_also_after_a_dead_one(lasting_team):
    team = lasting_team
    busy = str(team.folder / "busy")
    alone = f"import time\nos.close(os.open({busy!r}, os.O_CREAT | os.O_EXCL))\ntime.sleep(3)"
    team.notebook(
        "N", team.killing(), alone, copy("raw", "a"), f"os.unlink({busy!r})"
    )
    team.set("killed")
    assert team.command_apart("run") == -9
    team.set("killed", False)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(team.command_apart, ["run"] * 3)) == [0] * 3


def test_a_workspace_that_is_set_for_pull_is_not_run_on_fabric_unasked(
    team, monkeypatch
):
    team.notebook("N", copy("raw", "a"))
    monkeypatch.setenv("FABRIC_WORKSPACE", "Prod")
    asked = team.command("run")
    assert asked.code == 2
    assert "--fabric" in asked.said
    assert team.command("run", "--local").code == 0


def test_doctor_makes_no_folder(team, monkeypatch):
    team.notebook("N", f"pl.DataFrame({{'n': [1]}}).write_delta('{T}a')")
    monkeypatch.setenv("LOCAL_ONELAKE", "elsewhere")
    monkeypatch.setattr(
        "fabric_assets.engines.local.jvm.check_java", lambda: 17
    )
    assert team.command("doctor").code == 0
    assert not Path("elsewhere").exists()


def test_a_scheduled_night_that_did_not_come_is_late(team):
    team.notebook("N", copy("raw", "a"))
    team.configure(cron="0 * * * *")
    workspace = api.open_workspace(team.workspace.path)
    evening = datetime.now(UTC).replace(hour=23, minute=59)

    def alerts():
        state = AlertState(started=evening - timedelta(1))
        dataset = workspace.dataset
        rules = AlertRules(
            dataset,
            workspace.alerting,
            state,
            team.instance,
            workspace.open_records,
        )
        return rules.lateness(workspace.timing, evening)

    [late] = alerts()
    assert late.kind == "late"
    assert "N has not succeeded since the run that was due" in late.causes[0]
    team.run()
    assert alerts() == []


def test_upkeep_removes_the_old_files_of_job_status(team):
    team.notebook("N", copy("raw", "a"))
    team.run()
    home = team.onelake.path / "fabric_assets"
    abandoned = (
        home / "Tables/job_status/rows/20260101T000000000000-abandoned.parquet"
    )
    abandoned.write_bytes(b"")
    os.utime(abandoned, (0, 0))
    # As on the next day.
    (home / "Files/fabric-assets/notes/ws_notebooks/upkeep").unlink()
    team.run()
    assert not abandoned.exists()
    assert (
        team.onelake.read_table("fabric_assets.job_status").collect().height
        == 2
    )


@pytest.mark.slow
def test_what_format_3_recorded_of_a_workspace_opens_whole(daily):
    daily.notebook("Gold", daily.failing("gold"), copy("a", "b"))
    daily.workspace.configure(notebooks={"Daily": {"day_parameter": "day"}})
    old = {**os.environ, "PYTHONPATH": str(release(daily, "f74b904"))}
    daily.set("gold")
    line = [
        sys.executable,
        "-m",
        "fabric_assets",
        "run",
        "ws",
        "--from",
        DAYS[0],
        "--to",
        DAYS[0],
    ]
    assert (
        subprocess.run(
            line, env=old, capture_output=True, check=False
        ).returncode
        == 1
    )
    before = daily.onelake.read_table("fabric_assets.job_status").collect()
    assert "notebook" not in before.columns

    assert daily.statuses() == {"Daily": "succeeded", "Gold": "failed"}
    assert daily.command("run", "--from", DAYS[0], "--to", DAYS[0]).code == 2
    daily.set("gold", False)
    assert daily.command("run", "--resume").code == 0
    assert daily.column("b") == [1]
    after = (
        daily.onelake.read_table("fabric_assets.job_status")
        .select(before.columns)
        .collect()
    )
    assert before.join(
        after, on=before.columns, how="anti", nulls_equal=True
    ).is_empty()
