"""A workspace in the real UI. TEST_PICTURES names a folder for pictures of each stage."""

import os
import re

import pytest
from playwright.sync_api import expect

from fabric_assets_tests.automation.test_browser import (
    ended,
    in_the_ui,
    launch_every_day,
)
from fabric_assets_tests.support.shop import days_ago, wait_for
from fabric_assets_tests.support.team import Team, copy

pytestmark = pytest.mark.slow


@pytest.fixture
def team(shop, monkeypatch):
    monkeypatch.setenv("FABRIC_ASSETS_FOLDER", str(shop.folder / "ws"))
    monkeypatch.setenv("LOCAL_ONELAKE", str(shop.folder / "onelake"))
    return Team(shop.folder)


def picture(page, name):
    if folder := os.environ.get("TEST_PICTURES"):
        page.wait_for_timeout(2500)
        page.screenshot(path=f"{folder}/{name}.png")


def test_a_failure_a_terminate_and_new_rows_show_as_they_are(shop, team):
    signal = f"open({str(team.folder / 'waiting')!r}, 'w')"
    waiting = team.if_set("slow", f"{signal}; __import__('time').sleep(300)")
    team.notebook("Load", copy("raw", "a", "append"))
    team.notebook("Clean", team.failing(), copy("a", "b"), waiting)
    team.notebook("Report", copy("b", "c"))
    team.notebook("Other", copy("raw", "d"))
    team.set("broken")

    with in_the_ui(shop, "fabric_assets.definitions") as (
        page,
        url,
        team.instance,
    ):

        def materialise(table):
            page.goto(f"{url}/assets/bronze/{table}")
            page.get_by_role("button", name="Materialize").first.click()

        page.goto(f"{url}/asset-groups")
        page.get_by_role("button", name=re.compile("Materialize")).first.click()
        ended(team.instance, 1)
        first_run = team.instance.get_runs()[0].run_id
        assert [team.shown(table) for table in "abcd"] == [
            "passed",
            "ERROR",
            "WARN",
            "passed",
        ]
        page.goto(f"{url}/runs/{first_run}")
        expect(page.get_by_text("ws__Other").first).to_be_visible()
        picture(page, "failed run")

        page.goto(f"{url}/assets/bronze/b?view=checks")
        page.get_by_role("button", name="Execute all").click()
        ended(team.instance, 2)
        page.goto(f"{url}/assets/bronze/b?view=checks&checkDetail=written")
        page.get_by_text("written", exact=True).first.click()
        expect(
            page.get_by_text(re.compile("Clean failed")).first
        ).to_be_visible()
        picture(page, "checks executed")

        team.set("broken", False)
        page.goto(f"{url}/runs/{first_run}")
        re_execute = page.get_by_role("button", name=re.compile("^Re-execute"))
        re_execute.locator("xpath=following::button[1]").click()
        page.get_by_text("From failure", exact=True).click()
        ended(team.instance, 3)
        assert team.column("c") == [1, 2]
        picture(page, "from failure")

        materialise("a")
        ended(team.instance, 4)
        page.goto(f"{url}/assets/bronze/b?view=lineage")
        expect(page.get_by_text("Unsynced").first).to_be_visible()
        picture(page, "unsynced")

        team.set("slow")
        materialise("b")
        wait_for((team.folder / "waiting").exists, 120)
        page.goto(f"{url}/runs/{team.instance.get_runs()[0].run_id}")
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("button", name="Terminate 1 run").click()
        ended(team.instance, 5)
        assert team.shown("b") == "ERROR"
        page.goto(f"{url}/assets/bronze/b")
        expect(page.get_by_text("write_delta").first).to_be_visible()
        picture(page, "terminated")


def test_a_backfill_takes_its_days_in_turn_and_only_the_bad_one_is_red(
    shop, team
):
    days = [days_ago(n) for n in (3, 2, 1)]
    team.put("raw", day=days, n=[1, -2, 3])
    team.notebook(
        "Daily",
        copy("raw", "a", "append", ".filter(day=day)"),
        parameters="day = ''",
    )
    (team.workspace.path / "s.yaml").write_text(
        "columns: {n: {checks: {greater_than: 0}}}"
    )
    daily = {"Daily": {"day_parameter": "day"}}
    team.configure(
        notebooks=daily, checks={"bronze.a": "s.yaml"}, start_date=days[0]
    )

    with in_the_ui(shop, "fabric_assets.definitions") as (
        page,
        url,
        team.instance,
    ):
        launch_every_day(page, f"{url}/asset-groups")
        ended(team.instance, 3)
        page.goto(f"{url}/assets/bronze/a?view=partitions&partition={days[1]}")
        expect(page.get_by_text("Materialized (2)")).to_be_visible()
        expect(page.get_by_text("Failed (1)")).to_be_visible()
        picture(page, "backfill")
    history = team.command("history", "Daily").said
    assert re.findall(r"Daily +(\S+)", history) == days
