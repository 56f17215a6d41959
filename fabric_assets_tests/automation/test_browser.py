"""Backfills in the real UI. TEST_SCREENSHOT and TEST_GRAPH_SCREENSHOT renew the pictures."""

import os
import re
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import dagster as dg
import pytest
from playwright.sync_api import expect, sync_playwright

from fabric_assets.dagster_internals import active_backfills
from fabric_assets.sales.inputs.files import sample_csv
from fabric_assets_tests.support.dev import dagster_dev
from fabric_assets_tests.support.fake_spark import HELD, HOLD
from fabric_assets_tests.support.notebooks import HEAD
from fabric_assets_tests.support.shop import days_ago, wait_for
from fabric_assets_tests.support.tools import program

pytestmark = pytest.mark.slow
LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def in_the_ui(shop, module):
    """Yields the page, the UI's address and the instance."""
    chromium = program("chromium")
    with (
        dagster_dev(shop, module) as (url, instance),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(
            executable_path=chromium, args=LOOPBACK_ONLY
        )
        page = browser.new_page(viewport={"width": 1400, "height": 880})
        page.add_init_script("localStorage.setItem('communityNux', '1')")
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        try:
            yield page, url, instance
        except Exception:
            page.screenshot(path=shop.folder / "failure.png")
            raise


def launch_every_day(page, address):
    page.goto(address)
    page.get_by_role("button", name=re.compile("Materialize.*…")).first.click()
    page.get_by_role("dialog").get_by_text("All", exact=True).click()
    page.get_by_role("button", name=re.compile("^Launch")).click()


@contextmanager
def after_a_backfill(shop, module="fabric_assets.definitions"):
    with in_the_ui(shop, module) as (page, url, instance):
        launch_every_day(page, f"{url}/asset-groups")
        wait_for(
            lambda: any(run.is_finished for run in instance.get_runs()), 300
        )
        assert len(instance.get_runs()) == 1
        yield page, url, instance


def test_a_week_with_one_bad_day_shows_six_green_and_one_red_with_its_reason(
    shop,
):
    shop.spark = None
    week = [days_ago(n) for n in range(7, 0, -1)]
    bad = week[3]
    for day in week:
        mistake = f"x-1,{day} 10:00,Faro,Mug,1,#N/A,c01\n" * (day == bad)
        shop.write(
            f"{day}.csv", sample_csv(date.fromisoformat(day)).decode() + mistake
        )
    shop.set(sales_start_date=week[0])

    with after_a_backfill(shop) as (page, url, _):
        page.goto(f"{url}/assets/aggregated_sales?view=partitions")
        expect(page.get_by_text("Materialized (6)")).to_be_visible()
        expect(page.get_by_text("Failed (1)")).to_be_visible()

        page.goto(f"{url}/assets/raw_sales?view=checks")
        page.get_by_text("Execution history").wait_for()
        page.get_by_role("tab", name="Partitions").last.click()
        expect(page.get_by_text("Passed (6)")).to_be_visible()
        page.get_by_text(bad).locator("visible=true").first.click()
        expect(
            page.get_by_text("unreadable amount in amount: '#N/A'")
        ).to_be_visible()
        if path := os.environ.get("TEST_SCREENSHOT"):
            page.screenshot(path=path)


def test_the_buttons_after_a_mixed_backfill_do_what_they_say(shop):
    good = days_ago(2)
    bad = days_ago(1)
    shop.set(
        sales_start_date=good, sales_group_by="note", sales_sensor_seconds=5
    )
    shop.sell(good, 1)
    shop.sell(bad, "#N/A")
    location = "fabric_assets_tests.support.fake_definitions"

    with after_a_backfill(shop, location) as (page, url, instance):

        def ended(count):
            wait_for(
                lambda: (
                    sum(run.is_finished for run in instance.get_runs()) == count
                )
            )
            return instance.get_runs()[0]

        def status_page_shows(status):
            page.goto(
                f"{url}/assets/job_status?view=partitions&partition={bad}"
            )
            expect(
                page.get_by_role("row", name=f"status {status}").first
            ).to_be_visible()
            expect(page.get_by_text("did not materialize")).to_have_count(0)

        backfill = ended(1)
        page.goto(f"{url}/assets/aggregated_sales?view=events")
        expect(
            page.get_by_text("unreadable amount in amount: '#N/A'")
        ).to_be_visible()

        page.goto(f"{url}/assets/aggregated_sales?view=checks")
        page.get_by_role("button", name="Execute all").click()
        assert ended(2).is_success
        page.reload()
        expect(
            page.get_by_text(f"Passed for the newest published days: {good}")
        ).to_be_visible()

        shop.sell(bad, 2)
        wait_for(lambda: not active_backfills(instance))
        re_execute = page.get_by_role("button", name=re.compile("^Re-execute"))
        page.goto(f"{url}/runs/{backfill.run_id}")
        re_execute.locator("xpath=following::button[1]").click()
        page.get_by_text("From asset failure").click()
        page.get_by_role("button", name="Confirm").click()
        mended = ended(3)
        assert mended.is_success is True
        assert shop.totals() == {good: (1, 1), bad: (2, 1)}
        status_page_shows("succeeded")

        (shop.lakehouse / HOLD).touch()
        page.goto(f"{url}/runs/{mended.run_id}")
        re_execute.click()
        wait_for((shop.lakehouse / HELD).exists)
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("button", name="Terminate 1 run").click()
        ended(4)
        status_page_shows("cancelled")


def ended(instance, count):
    wait_for(
        lambda: sum(run.is_finished for run in instance.get_runs()) == count,
        400,
    )
    wait_for(lambda: not active_backfills(instance))


def panel_shows(page, url, asset, day, *texts, in_history=False):
    page.goto(f"{url}/assets/{asset}?view=partitions&partition={day}")
    if in_history:
        page.get_by_role(
            "button", name="View all historical events (1)"
        ).click()
        page.get_by_role("dialog").get_by_text("Observation").click()
    for text in texts:
        expect(page.get_by_text(text).first).to_be_visible()


def launch_day(page, address, day):
    page.goto(address)
    page.get_by_role(
        "button", name=re.compile("Materialize( all)?…")
    ).first.click()
    page.get_by_role("dialog").get_by_role("textbox").first.fill(day)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Launch 1 run").click()


WITH_A_NOTEBOOK = """
import dagster as dg
from fabric_assets import daily_partitions, notebook_asset, spark_resource
from fabric_assets_tests.support import fake_definitions

daily = {"partitions_def": daily_partitions(), "deps": ["raw_sales"]}
own = {"assets": [notebook_asset("scores", "scores.py", **daily)]}
own["resources"] = {"spark": spark_resource()}
defs = dg.Definitions.merge(fake_definitions.defs, dg.Definitions(**own))
"""


def test_a_jobs_backfill_counts_its_days_and_a_failed_days_panel_has_its_cause(
    shop, inbox
):
    days = [days_ago(n) for n in range(8, 0, -1)]
    bad = days[2]
    other_bad = days[5]
    for day in days:
        shop.sell(day, "#N/A" if day in (bad, other_bad) else 1)
    # The daemon ticks once, before anything has failed.
    shop.set(
        sales_start_date=days[0],
        sales_sensor_seconds=3600,
        alert_deadline="off",
    )
    shop.set(**inbox.settings)
    (shop.folder / "scores.py").write_text(f"{HEAD}first_day = last_day = 0\n")
    (shop.folder / "project.py").write_text(WITH_A_NOTEBOOK)

    with in_the_ui(shop, "project") as (page, url, instance):
        job = f"{url}/locations/project/jobs/sales_job"

        def backfill_counts(*cells):
            page.goto(f"{url}/runs/b/{instance.get_backfills()[0].backfill_id}")
            expect(
                page.get_by_role("row", name=re.compile(" ".join(cells) + "$"))
            ).to_be_visible()

        launch_every_day(page, job)
        ended(instance, 8)
        backfill_counts("8", "0", "6", "2")
        panel_shows(
            page,
            url,
            "aggregated_sales",
            bad,
            "unreadable amount in amount",
            in_history=True,
        )
        page.goto(f"{url}/assets/aggregated_sales?view=checks")
        expect(page.locator("body")).to_contain_text(
            re.compile(r"like_recent_days\s*Succeeded")
        )

        page.goto(f"{url}/locations/project/sensors/sales_alerts")
        page.get_by_role("button", name="Preview tick result").click()
        page.get_by_role("button", name="Continue").click()
        expect(page.get_by_text("A preview sends no alerts.")).to_be_visible()
        assert inbox.posts == []

        launch_day(page, f"{url}/assets/scores", bad)
        ended(instance, 9)
        panel_shows(
            page,
            url,
            "scores",
            bad,
            f"raw_sales failed for {bad}",
            in_history=True,
        )

        shop.sell(bad, 2)
        shop.sell(other_bad, 2)
        backfill_counts("6", "2")
        page.get_by_role("button").last.click()
        page.get_by_text("Re-execute from failure").click()
        ended(instance, 11)
        backfill_counts("0", "2", "0")


def test_a_days_page_tells_of_a_restatement_and_of_a_restore_from_the_launchpad(
    shop,
):
    shop.set(sales_start_date=(day := days_ago(2)))
    location = "fabric_assets_tests.support.fake_definitions"
    with in_the_ui(shop, location) as (page, url, instance):
        for count, amounts in enumerate([[2], [2, 3]], 1):
            shop.sell(day, *amounts)
            launch_day(page, f"{url}/asset-groups", day)
            ended(instance, count)
        changes = (
            "The total changed from 2.00 to 5.00.",
            f"file changed: {day}.csv",
        )
        panel_shows(page, url, "aggregated_sales", day, *changes)

        page.goto(f"{url}/locations/{location}/jobs/sales_job/playground")
        page.get_by_role(
            "button", name=re.compile("Select a partition|Partition:")
        ).or_(page.get_by_placeholder("Partition")).first.click()
        page.get_by_text(day).last.click()
        expect(page.get_by_text(f"partition: {day}").first).to_be_visible()
        editor = page.locator(".CodeMirror").first
        expect(editor).to_contain_text("restore_attempt: 0")
        editor.evaluate(
            "({CodeMirror: c}) => c.setValue(c.getValue().replace('attempt: 0', 'attempt: 1'))"
        )
        page.wait_for_timeout(2000)
        page.get_by_role("button", name="Launch Run").click()
        ended(instance, 3)
        panel_shows(page, url, "aggregated_sales", day, "Restored attempt 1.")
        panel_shows(page, url, "job_status", day, "5.00", f"{day}.csv")


def test_a_workspaces_failed_check_stops_its_downstream_until_it_is_mended(
    shop, spark, monkeypatch
):
    monkeypatch.setenv(
        "FABRIC_ASSETS_FOLDER",
        str(Path(__file__).parents[2] / "examples/medallion"),
    )
    monkeypatch.setenv("LOCAL_ONELAKE", str(shop.folder / "onelake"))
    (
        orders := shop.folder / "onelake/Bronze/Files/landing/orders.csv"
    ).parent.mkdir(parents=True)
    orders.write_text("id,customer,day,amount\n1,7,2026-03-01,-5\n")

    def has_run(instance, count):
        return wait_for(
            lambda: (
                sum(run.is_finished for run in instance.get_runs()) == count
            ),
            300,
        )

    def is_made(instance, *key):
        return bool(instance.get_latest_materialization_event(dg.AssetKey(key)))

    with in_the_ui(shop, "fabric_assets.definitions") as (page, url, instance):
        page.goto(f"{url}/asset-groups")
        page.get_by_role(
            "button", name=re.compile("Materialize all")
        ).first.click()
        has_run(instance, 1)
        assert is_made(instance, "gold", "silver", "customers")
        assert not is_made(instance, "gold", "dbo", "revenue")
        page.goto(
            f"{url}/assets/gold/silver/orders?view=checks&checkDetail=schema"
        )
        page.get_by_text("schema", exact=True).first.click()
        expect(
            page.get_by_text("greater_than_or_equal_to(0)").first
        ).to_be_visible()

        orders.write_text("id,customer,day,amount\n1,7,2026-03-01,5\n")
        page.goto(f"{url}/runs/{instance.get_runs()[0].run_id}")
        page.get_by_role("button", name=re.compile("Re-execute")).first.click()
        has_run(instance, 2)
        assert is_made(instance, "gold", "dbo", "revenue")
        if path := os.environ.get("TEST_GRAPH_SCREENSHOT"):
            page.set_viewport_size({"width": 2000, "height": 700})
            page.goto(
                f"{url}/assets/gold/dbo/revenue?view=lineage&lineageScope=upstream&lineageDepth=9"
            )
            page.wait_for_timeout(8000)
            page.screenshot(path=path)
