"""A feed, a notebook asset and a workspace are watched alike."""

import os
import subprocess
import sys
import time

import dagster as dg
import polars as pl
import pytest

from fabric_assets.automation.alert_rules import RETRY_TAG_SECONDS
from fabric_assets.engines.local.resource import LocalSparkResource
from fabric_assets.errors import AccessError
from fabric_assets_tests.support.shop import ROOT, failure

DAY = "2026-03-01"
pytestmark = pytest.mark.slow
PROJECT = """
import os
import dagster as dg
import fabric_assets as fa
from fabric_assets.engines.local.resource import LocalJob
from fabric_assets_tests.support.notebooks import HEAD
from fabric_assets_tests.support.workspaces import Workspace

def definitions(kind):
    if kind == "feed":
        return fa.build_definitions(), "sales_job"
    if kind == "notebook":
        with open("scores.py", "w") as file:
            file.write(HEAD + "first_day = last_day = 0")
        asset = fa.notebook_asset("scores", "scores.py", partitions_def=fa.daily_partitions())
        jobs, sensors = [dg.define_asset_job("own", [asset])], fa.notebook_sensors(asset)
        resources = {"spark": fa.spark_resource()}
        return dg.Definitions([asset], jobs=jobs, sensors=sensors, resources=resources), "own"
    from pathlib import Path
    Workspace(Path("ws")).notebook("Load", "df.write.saveAsTable('a')", parameters="day = ''")
    daily = {"Load": {"day_parameter": "day"}}
    return fa.workspace_definitions("ws", notebooks=daily), "ws_notebooks_job"

def run(kind, instance, day):
    defs, job = definitions(kind)
    return defs.resolve_job_def(job).execute_in_process(
        instance=instance, partition_key=day, raise_on_error=False
    )

def die_in_the_job(kind, day):
    LocalJob.run = lambda *_, **__: os.kill(os.getpid(), 9)
    run(kind, dg.DagsterInstance.get(), day)
"""


class Watched:
    def __init__(self, kind, instance):
        self.kind = kind
        self.instance = instance
        self.cursors = {}
        self.project = {}
        exec(PROJECT, self.project)

    def run(self):
        return self.project["run"](self.kind, self.instance, DAY)

    def tick(self, suffix):
        definitions, _ = self.project["definitions"](self.kind)
        [sensor] = (
            sensor
            for sensor in definitions.sensors
            if sensor.name.endswith(suffix)
        )
        with dg.build_sensor_context(
            self.instance,
            self.cursors.get(suffix),
            definitions=definitions,
            resources=definitions.resources,
        ) as context:
            self.cursors[suffix] = sensor.evaluate_tick(context).cursor

    def tick_alerts(self):
        time.sleep(RETRY_TAG_SECONDS)
        self.tick("_alerts")


@pytest.fixture(params=["feed", "notebook", "workspace"])
def watched(request, shop, inbox, monkeypatch):
    shop.sell(DAY, 1)
    shop.set(alert_webhook_url=inbox.url("webhook"), alert_deadline="off")
    (home := shop.folder / "shared home").mkdir()
    (home / "dagster.yaml").write_text("telemetry: {enabled: false}")
    for name, value in {**shop.env, "DAGSTER_HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    with dg.DagsterInstance.from_config(str(home)) as instance:
        yield Watched(request.param, instance)


@pytest.fixture
def forbidden(monkeypatch):
    def refuse(_):
        raise AccessError("No access to the lakehouse (403).")

    monkeypatch.setattr(LocalSparkResource, "open_lakehouse", refuse)


def test_a_killed_run_fails_is_recorded_and_alerts_once(watched, shop, inbox):
    code = f"{PROJECT}\ndie_in_the_job({watched.kind!r}, {DAY!r})"
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    killed = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, check=False
    )
    assert killed.returncode == -9, killed.stderr
    watched.tick("_watchdog")
    assert watched.instance.get_runs()[0].status == dg.DagsterRunStatus.FAILURE
    [table] = shop.folder.glob("**/Tables/job_status")
    assert pl.read_delta(table)["status"].to_list() == ["failed"]

    watched.tick_alerts()
    watched.tick("_alerts")
    [alert] = inbox.to("webhook")
    assert alert["days"] == [DAY]
    assert "process died" in alert["causes"][0]


def test_a_403_before_anything_begins_alerts_once(watched, forbidden, inbox):
    assert "(403)" in failure(watched.run())
    watched.tick_alerts()
    [alert] = inbox.to("webhook")
    assert "(403)" in alert["causes"][0]


def test_an_alert_waits_for_a_channel_that_is_down(watched, forbidden, inbox):
    inbox.down.add("webhook")
    watched.run()
    watched.tick_alerts()
    assert inbox.posts == []
    inbox.down.clear()
    watched.tick("_alerts")
    watched.tick("_alerts")
    assert [alert["kind"] for alert in inbox.to("webhook")] == ["failed"]
