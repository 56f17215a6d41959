"""`watch: true`, against the stand-in Fabric."""

import json
import shutil
import time
from datetime import UTC, datetime, timedelta

import dagster as dg
import polars as pl
import pytest
from deltalake import write_deltalake

from fabric_assets import workspace_definitions
from fabric_assets_tests.support.shop import failure
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.jobs import Job
from fabric_assets_tests.support.standin.pipelines import activity_run
from fabric_assets_tests.support.team import PYTHON, copy
from fabric_assets_tests.workspace.test_pipelines_on_fabric import made, nightly  # noqa: F401

pytestmark = pytest.mark.fabric


class Daemon:
    """Ticks the sensor, and launches what it asks for, once for each run key."""

    def __init__(self, nightly, inbox, instance):
        self.nightly = nightly
        self.instance = instance
        self.cursor = None
        self._inbox = inbox
        self._run_keys = set()
        self.configure()

    def configure(self, **settings):
        self.nightly.workspace.configure(
            pipelines={"Nightly": {"watch": True}}, retries=0, **settings
        )

    def tick(self):
        """Loads the definitions anew, as after a restart. Gives the results of the new runs."""
        definitions = workspace_definitions(self.nightly.folder)
        sensor = definitions.resolve_sensor_def("my_workspace_watch_Nightly")
        context = dg.build_sensor_context(
            self.instance, self.cursor, definitions=definitions
        )
        evaluated = sensor.evaluate_tick(context)
        self.cursor = evaluated.cursor
        new = [
            one
            for one in evaluated.run_requests
            if one.run_key not in self._run_keys
        ]
        self._run_keys.update(request.run_key for request in new)
        job = definitions.resolve_job_def(sensor.job_name)
        return [
            job.execute_in_process(
                instance=self.instance, tags=request.tags, raise_on_error=False
            )
            for request in new
        ]

    def alerts(self):
        """Those since the last call, after one more tick."""
        self.tick()
        alerts = [
            (alert["kind"], *alert["causes"])
            for alert in self._inbox.to("webhook")
        ]
        self._inbox.posts.clear()
        return alerts


@pytest.fixture
def daemon(nightly, inbox, fabric, monkeypatch, tmp_path):
    monkeypatch.setenv("ALERT_WEBHOOK_URL", inbox.url("webhook"))
    (home := tmp_path / ".dagster").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    fabric.is_viewer = True
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield Daemon(nightly, inbox, instance)


@pytest.fixture
def only_reads(fabric):
    yield
    assert fabric.onelake.changes == []
    assert {route for route, _ in fabric.calls} <= {
        *(
            "workspaces",
            "workspace",
            "items",
            "lakehouse",
            "instances",
            "activities",
        )
    }


def ago(**span):
    return datetime.now(UTC) - timedelta(**span)


def rows_of(result, name):
    events = result.get_asset_materialization_events()
    [event] = [one for one in events if one.asset_key.path[-1] == name]
    return event.materialization.metadata["dagster/row_count"].value


def schedule_daily(daemon, due):
    configuration = {
        "type": "Daily",
        "times": [f"{due:%H:%M}"],
        "localTimeZoneId": "UTC",
    }
    schedules = {
        "schedules": [{"enabled": True, "configuration": configuration}]
    }
    (daemon.nightly.folder / "Nightly.DataPipeline/.schedules").write_text(
        json.dumps(schedules)
    )


def test_each_finished_run_is_recorded_once_and_nothing_is_written(
    daemon, fabric, only_reads
):
    assert daemon.tick() == []
    fabric.jobs.append(Job(item_id=daemon.nightly.id, status="InProgress"))
    fabric.run_on_schedule(
        daemon.nightly.id, activities=[activity_run("Copy", seconds=3)]
    )
    [result] = daemon.tick()

    assert result.success, failure(result)
    assert made(result) == {
        "bronze/a",
        "bronze/b",
        "wh/dbo/fact",
        "pipelines/Nightly",
    }
    [recorded] = [
        e
        for e in result.get_asset_materialization_events()
        if "Nightly" in e.asset_key.path
    ]
    [activity] = recorded.materialization.metadata["activities"].records
    assert activity.data["activity"] == "Copy"
    assert daemon.alerts() == []
    daemon.cursor = None
    assert daemon.tick() == []


def test_after_an_outage_each_run_is_judged_by_the_tables_that_it_left(
    daemon, fabric, only_reads
):
    daemon.configure(checks={"bronze.b": {"unique": ["n"]}})
    daemon.tick()
    for daemon.nightly.rows in ([1], [2, 2], [3, 4, 5]):
        fabric.run_on_schedule(daemon.nightly.id)
    fabric.jobs.reverse()  # Fabric promises no order
    results = daemon.tick()

    assert [rows_of(result, "b") for result in results] == [1, 2, 3]
    assert [result.success for result in results] == [True, False, True]
    assert daemon.alerts() == [
        (
            "failed",
            "bronze.b failed `unique: n`: 2 rows with a repeated value.",
        ),
        ("recovered",),
    ]


def test_history_from_before_the_watch_is_left_alone(daemon, fabric):
    for days in (9, 8):
        last = fabric.run_on_schedule(daemon.nightly.id, started=ago(days=days))
    [result] = daemon.tick()
    assert result.dagster_run.tags["fabric-assets/pipeline_run"] == last.id


def test_a_failed_run_alerts_once_with_its_activity(daemon, fabric, only_reads):
    daemon.nightly.error = "it broke"
    fabric.run_on_schedule(
        daemon.nightly.id, activities=[activity_run("Clean", error="KeyError")]
    )
    [result] = daemon.tick()
    assert made(result) == set()
    assert not any(
        check.passed for check in result.get_asset_check_evaluations()
    )
    [(kind, cause)] = daemon.alerts()
    assert kind == "failed"
    assert cause.endswith("Clean failed: KeyError")
    assert daemon.alerts() == []


def test_a_failed_run_is_red_without_the_query_for_activities(daemon, fabric):
    fabric.faults["activities"] = [Fault(404)]
    daemon.nightly.error = "it broke"
    fabric.run_on_schedule(daemon.nightly.id)
    assert "it broke" in failure(daemon.tick()[0])


def test_a_table_that_did_not_change_is_not_materialised_but_is_checked(
    daemon, fabric
):
    daemon.nightly.rows = [1, 1]
    fabric.run_on_schedule(daemon.nightly.id)
    daemon.tick()
    daemon.configure(checks={"wh.dbo.fact": {"unique": ["n"]}})
    daemon.nightly.skipped = {"Fact"}
    fabric.run_on_schedule(daemon.nightly.id)
    [result] = daemon.tick()
    assert "wh/dbo/fact" not in made(result)
    assert "wh.dbo.fact failed `unique: n`" in failure(result)


def test_outside_tables_and_models_are_checked_too(daemon, fabric, only_reads):
    daemon.configure(checks={"bronze.raw": {"accepted_values": {"n": [1]}}})
    daemon.nightly.workspace.model("Sales", b=["gone"])
    daemon.nightly.skipped = {"Fact"}
    fabric.run_on_schedule(daemon.nightly.id)
    daemon.tick()
    [(_, cause)] = daemon.alerts()
    assert "bronze.raw failed `accepted_values: n`" in cause
    assert "Sales uses the column gone" in cause


def test_a_check_that_cannot_read_its_table_fails_and_says_why(daemon, fabric):
    fabric.run_on_schedule(daemon.nightly.id)
    fabric.onelake.forbidden = True
    assert daemon.tick()[0].success
    daemon.configure(checks={"bronze.b": {"unique": ["n"]}})
    fabric.run_on_schedule(daemon.nightly.id)
    assert "OneLake role" in failure(daemon.tick()[0])


@pytest.mark.parametrize("by", ["its own schedule", "cron"])
def test_a_run_that_did_not_come_alerts_once_until_one_does(daemon, fabric, by):
    due = ago(hours=2)
    if by == "cron":
        daemon.configure(cron=f"{due.minute} {due.hour} * * *")
    else:
        schedule_daily(daemon, due)
    assert daemon.alerts() == [
        ("late", f"A run was due at {due:%F %R} UTC, and none came.")
    ]
    assert daemon.alerts() == []
    fabric.run_on_schedule(daemon.nightly.id)
    daemon.tick()
    assert daemon.alerts() == [("recovered",)]


@pytest.mark.parametrize(("due", "started"), [(120, 119), (30, None)])
def test_a_run_that_came_or_may_yet_come_is_not_missed(
    daemon, fabric, due, started
):
    schedule_daily(daemon, ago(minutes=due))
    fabric.run_on_schedule(
        daemon.nightly.id, started=ago(minutes=started or due + 24 * 60)
    )
    assert daemon.alerts() == []


def test_an_old_run_is_no_recovery_from_a_missed_one(daemon, fabric):
    schedule_daily(daemon, ago(hours=2))
    fabric.run_on_schedule(daemon.nightly.id, started=ago(hours=26))
    daemon.tick()
    assert [kind for kind, *_ in daemon.alerts()] == ["late"]


def test_an_outside_table_is_judged_as_it_was_when_the_run_ended(
    daemon, fabric
):
    daemon.configure(checks={"bronze.raw": {"unique": ["n"]}})
    for rows in ([1, 1], [1, 2]):
        raw = daemon.nightly.bronze / "Tables/raw"
        write_deltalake(raw, pl.DataFrame({"n": rows}), mode="overwrite")
        time.sleep(0.01)
        fabric.run_on_schedule(daemon.nightly.id)
    assert [result.success for result in daemon.tick()] == [False, True]


def test_a_table_that_another_step_writes_later_is_checked_too(daemon, fabric):
    daemon.nightly.workspace.notebook(
        "Later", "import polars as pl", copy("raw", "b"), **PYTHON
    )
    settings = {
        "include": ["Later"],
        "notebooks": {"Later": {"after": ["Nightly"]}},
    }
    daemon.configure(checks={"bronze.b": {"unique": ["n"]}}, **settings)
    daemon.nightly.rows = [1, 1]
    fabric.run_on_schedule(daemon.nightly.id)
    [result] = daemon.tick()
    assert "bronze.b failed `unique: n`" in failure(result)
    assert "bronze/b" in made(result)


def test_a_table_that_is_gone_fails_the_run(daemon, fabric):
    fabric.run_on_schedule(daemon.nightly.id)
    daemon.tick()
    shutil.rmtree(daemon.nightly.warehouse / "Tables/dbo/Fact")
    daemon.nightly.skipped = {"Fact"}
    fabric.run_on_schedule(daemon.nightly.id)
    assert "Nightly left wh.dbo.fact missing" in failure(daemon.tick()[0])


def test_a_run_that_never_ends_alerts_once(daemon, fabric):
    fabric.jobs.append(
        Job(
            item_id=daemon.nightly.id, status="InProgress", started=ago(hours=5)
        )
    )
    assert [kind for kind, _ in daemon.alerts()] == ["late"]
    assert daemon.alerts() == []


def test_lost_access_alerts_once_and_loses_no_run(daemon, fabric):
    daemon.tick()
    fabric.run_on_schedule(daemon.nightly.id)
    fabric.faults["instances"] = [Fault(403)] * 2
    assert [kind for kind, _ in daemon.alerts()] == ["failed"]
    assert daemon.alerts() == []
    assert len(daemon.tick()) == 1


def test_no_command_starts_it_and_status_lists_its_runs(
    daemon, fabric, cli, only_reads
):
    fabric.run_on_schedule(
        daemon.nightly.id, activities=[activity_run("Copy", seconds=7)]
    )
    daemon.tick()
    fabric.run_on_schedule(daemon.nightly.id)
    code, said = cli("run", daemon.nightly.folder, "--fabric")
    assert code == 2
    assert "only Fabric starts it" in said

    status = " ".join(cli("status", daemon.nightly.folder)[1].split())
    assert status.index("completed, not checked") < status.index("succeeded")
    assert "Copy 7 s" in status
    assert len(fabric.jobs) == 2


def test_a_notebook_of_ours_waits_for_a_watched_table_that_fails_its_check(
    daemon, fabric
):
    fabric.is_viewer = False
    daemon.nightly.workspace.notebook(
        "Report", "import polars as pl", copy("b", "c"), **PYTHON
    )
    daemon.configure(include=["Report"], checks={"bronze.b": {"unique": ["n"]}})
    definitions = workspace_definitions(daemon.nightly.folder)
    job = definitions.resolve_job_def("my_workspace_notebooks_job")

    daemon.nightly.rows = [1, 1]
    fabric.run_on_schedule(daemon.nightly.id)
    assert "its input bronze.b failed a check" in failure(
        job.execute_in_process(raise_on_error=False)
    )
    daemon.nightly.rows = [1, 2]
    fabric.run_on_schedule(daemon.nightly.id)
    assert made(job.execute_in_process()) == {"bronze/c"}
