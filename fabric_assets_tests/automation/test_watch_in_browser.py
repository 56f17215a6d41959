"""A watched pipeline under the real daemon. TEST_PICTURES names a folder for pictures of the UI."""

import pytest
from playwright.sync_api import expect

from fabric_assets_tests.automation.test_browser import ended, in_the_ui
from fabric_assets_tests.automation.test_workspace_in_browser import picture
from fabric_assets_tests.support.shop import wait_for
from fabric_assets_tests.support.standin.pipelines import activity_run
from fabric_assets_tests.workspace.conftest import target, workspace  # noqa: F401
from fabric_assets_tests.workspace.test_pipelines_on_fabric import nightly  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.fabric]

DEFINITIONS = """
from fabric_assets import workspace_definitions
from fabric_assets_tests.support.standin.client import StandInResource

defs = workspace_definitions("my workspace", resource=StandInResource)
"""


def test_the_daemon_records_each_run_and_alerts(shop, fabric, inbox, nightly):
    nightly.workspace.configure(
        pipelines={"Nightly": {"watch": True}}, sensor_seconds=2
    )
    (shop.folder / "watched.py").write_text(DEFINITIONS)
    addresses = {
        f"fabric_{name}": url for name, url in fabric.addresses.items()
    }
    shop.set(
        fabric_workspace="Retail Data",
        alert_webhook_url=inbox.url("webhook"),
        **addresses,
    )
    fabric.run_on_schedule(
        nightly.id, activities=[activity_run("Copy"), activity_run("Clean")]
    )
    nightly.error = "it broke"
    fabric.run_on_schedule(
        nightly.id, activities=[activity_run("Clean", error="KeyError: 'n'")]
    )

    with in_the_ui(shop, "watched") as (page, url, instance):
        ended(instance, 2)
        wait_for(lambda: inbox.to("webhook"))
        page.goto(f"{url}/assets/pipelines/Nightly")
        expect(page.get_by_text("activities").first).to_be_visible()
        picture(page, "watched")
        statuses = [run.status.value for run in reversed(instance.get_runs())]

    assert statuses == ["SUCCESS", "FAILURE"]
    [alert] = inbox.to("webhook")
    assert alert["causes"][0].endswith("Clean failed: KeyError: 'n'")
    assert fabric.onelake.changes == []
