import json
import logging
from datetime import UTC, datetime, time, timedelta

import dagster as dg
import pytest
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from fabric_assets import (
    daily_partitions,
    notebook_asset,
    notebook_sensors,
    spark_resource,
)
from fabric_assets.automation import alert_rules
from fabric_assets.automation.channels import Alert, channels, send
from fabric_assets.errors import AccessError, JobFailed
from fabric_assets.sales.assets import sales_dataset
from fabric_assets_tests.support.shop import days_ago, doctor, failure, green

A = days_ago(3)
B = days_ago(2)


@pytest.fixture(autouse=True)
def _alerting(shop, inbox, monkeypatch):
    shop.set(**inbox.settings, alert_deadline="off")
    monkeypatch.setattr(alert_rules, "RETRY_TAG_SECONDS", 0)


def test_a_bad_file_alerts_once_without_its_rows_and_once_more_on_recovery(
    shop, inbox, tick
):
    shop.write(f"{A}.csv", f"order_date,name,amount\n{A},Ana Silva,#N/A\n")
    result = shop.run(A)
    tick("sales_alerts")
    shop.run(A)
    tick("sales_alerts")
    [email] = inbox.emails
    [post] = inbox.to("webhook")
    assert post["kind"] == "failed"
    assert post["days"] == [A]
    assert post["attempts"] == 1
    assert post["link"].endswith(result.run_id)
    assert A in email["Subject"]
    assert "'#N/A'" in email.get_content()
    assert "Ana Silva" not in email.get_content() + json.dumps(post)

    shop.sell(A, 1)
    shop.run(A)
    tick("sales_alerts")
    tick("sales_alerts")
    assert [post["kind"] for post in inbox.to("webhook")] == [
        "failed",
        "recovered",
    ]


def test_the_alert_comes_after_the_last_retry_with_the_root_cause(
    shop, inbox, tick
):
    def outage(*_):
        tick("sales_alerts")
        assert inbox.posts == []
        raise JobFailed("Lost an executor.")

    shop.script.before = [outage] * 3
    shop.set(sales_retries=2)
    shop.sell(A, 1)
    shop.run(A)
    tick("sales_alerts")
    [post] = inbox.to("webhook")
    assert post["attempts"] == 3
    assert post["causes"] == [f"{A}: Lost an executor."]


def test_a_lakehouse_out_of_reach_alerts_too(shop, inbox, tick):
    shop.spark = None
    shop.set(local_lakehouse="/dev/null/x")
    shop.run(A)
    tick("sales_alerts")
    assert inbox.to("webhook")[0]["causes"][0].startswith(f"{A}: Cannot use")


@pytest.mark.parametrize(
    "known", ["last_sensor_start_time", "last_tick_completion_time"]
)
def test_a_preview_sends_nothing_and_leaves_the_alert_to_the_daemon(
    shop, inbox, known
):
    def evaluate(**times):
        with dg.SensorEvaluationContext(
            None,
            instance=shop.instance,
            repository_name="__repository__",
            sensor_name="sales_alerts",
            resources=shop.definitions.resources,
            **times,
        ) as context:
            return shop.definitions.resolve_sensor_def(
                "sales_alerts"
            ).evaluate_tick(context)

    shop.run(A)
    assert evaluate().cursor is None
    assert inbox.posts == []
    evaluate(**{known: 1.0})
    assert told(inbox) == [("failed", [A])]


@pytest.mark.parametrize("down", [set(), {"webhook"}])
def test_a_notebook_alerts_once_while_the_lakehouse_is_out_of_reach(
    shop, inbox, down
):
    shop.set(local_lakehouse="/dev/null/x")
    (path := shop.folder / "mine.py").write_text("# Fabric notebook source\n")
    asset = notebook_asset(
        "mine",
        path,
        partitions_def=daily_partitions(shop.settings),
        settings=shop.settings,
    )
    resources = {"spark": spark_resource(shop.settings)}
    inbox.down = down
    dg.materialize(
        [asset],
        instance=shop.instance,
        resources=resources,
        partition_key=A,
        raise_on_error=False,
    )
    assert told(inbox) == ([] if down else [("failed", [A])])

    inbox.down = set()
    [sensor] = [
        s
        for s in notebook_sensors(asset, settings=shop.settings)
        if "alerts" in s.name
    ]
    with dg.build_sensor_context(shop.instance, resources=resources) as context:
        cursor = sensor.evaluate_tick(context).cursor
    assert told(inbox) == [("failed", [A])]
    assert A in json.loads(cursor)["troubles"]  # so that its recovery is told


def test_a_backfill_alerts_once_when_it_is_over(shop, inbox, tick):
    backfill = PartitionBackfill(
        "fill",
        BulkActionStatus.REQUESTED,
        False,
        {},
        0.0,
        serialized_asset_backfill_data="{}",
    )
    shop.instance.add_backfill(backfill)
    for day in (A, B):
        shop.run(day, tags={"dagster/backfill": "fill"})
        tick("sales_alerts")
    assert inbox.posts == []
    shop.instance.update_backfill(
        backfill.with_status(BulkActionStatus.COMPLETED_FAILED)
    )
    tick("sales_alerts")
    assert [post["days"] for post in inbox.to("webhook")] == [[A, B]]


def test_a_channel_that_is_down_blocks_no_other_and_is_tried_again(
    shop, inbox, tick, caplog, capfd
):
    caplog.set_level(logging.DEBUG)
    shop.set(
        alert_slack_url=inbox.url("slack"),
        alert_teams_url="http://127.0.0.1:9/SECRET",
    )
    inbox.down = {"webhook"}
    shop.run(A)
    tick("sales_alerts")
    assert len(inbox.emails) == 1
    assert [name for name, _ in inbox.posts] == ["slack"]
    inbox.down = set()
    tick("sales_alerts")
    assert len(inbox.emails) == 1
    assert [name for name, _ in inbox.posts] == ["slack", "webhook"]
    logged = caplog.text + "".join(capfd.readouterr())
    assert "Could not alert by webhook (HTTP 503)" in logged
    assert "SECRET" not in logged


def test_text_stays_text_in_every_channel(shop, inbox):
    shop.set(
        alert_slack_url=inbox.url("slack"), alert_teams_url=inbox.url("teams")
    )
    cause = "<!channel> [pay](https://x.invalid) <b>é</b>\r\nBcc: x@example.org"
    alert = Alert(
        kind="failed",
        title="sales failed",
        causes=[cause],
        link="http://127.0.0.1:3000",
    )
    assert (
        send(
            shop.settings.alerting(), alert, channels(shop.settings.alerting())
        )
        == {}
    )
    [email] = inbox.emails
    [slack] = inbox.to("slack")
    [teams] = inbox.to("teams")
    assert email.get_content_type() == "text/plain"
    assert email["Bcc"] is None
    assert cause in email.get_content()
    assert slack["blocks"][1]["text"]["type"] == "plain_text"
    assert "<!channel>" not in json.dumps(slack)
    assert teams["attachments"][0]["content"]["body"][1]["inlines"] == [
        {"type": "TextRun", "text": cause}
    ]
    assert inbox.to("webhook")[0]["causes"] == [cause]


def test_lateness_is_judged_on_yesterday_once_a_day(shop):
    shop.set(alert_deadline="08:00", sales_missing_day="empty")
    shop.sell(days_ago(9), 1)
    assert shop.run(A).success  # an old day, backfilled just now
    eight = datetime.combine(datetime.now(UTC), time(8), UTC)

    def late(state, minutes, open_feed=lambda: shop.feed):
        settings = shop.settings
        rules = alert_rules.AlertRules(
            sales_dataset(settings.feed()),
            settings.alerting(),
            state,
            shop.instance,
            open_feed,
        )
        return rules.lateness(
            settings.timing(), eight + timedelta(minutes=minutes)
        )

    def fresh():
        return alert_rules.AlertState(started=eight - timedelta(hours=1))

    def no_access():
        raise AccessError("No access.")

    state = fresh()
    assert [[a.days for a in late(state, m)] for m in (-1, 1, 2)] == [
        [],
        [[days_ago(1)]],
        [],
    ]
    assert "No access." in late(fresh(), 1, no_access)[0].causes[0]
    shop.run(days_ago(1))
    assert late(fresh(), 1) == []


def test_doctor_sends_a_test_alert(shop, inbox, capsys):
    shop.sell(A, 1)
    assert doctor(shop, test_alert=True)
    assert len(inbox.emails) == 1
    assert inbox.to("webhook")[0]["kind"] == "test"
    inbox.down = {"webhook"}
    assert not doctor(shop, test_alert=True)
    assert "SECRET" not in capsys.readouterr().out


def told(inbox):
    return [(post["kind"], post["days"]) for post in inbox.to("webhook")]


def test_a_rebuild_after_a_failed_day_recovers_nothing(shop, inbox, tick):
    shop.sell(A, 1)
    shop.run(A)
    shop.sell(A, 1, "#N/A")
    shop.run(A)
    tick("sales_alerts")
    rebuild = shop.run(A, only="aggregated_sales")
    tick("sales_alerts")
    assert "The input is newer" in failure(rebuild)
    assert green(rebuild) == []
    assert "recovered" not in dict(told(inbox))


def test_an_absent_shop_is_named_once_and_the_day_is_published(
    shop, inbox, tick
):
    week = [days_ago(n) for n in range(8, 2, -1)]
    for day in week:
        for name in ("-faro", "-porto", "-lisboa"):
            shop.sell(day, 1, 2, suffix=name)
    shop.sell(week[-2], suffix="-faro")  # open, with no sales
    shop.sell(week[-1], suffix="-porto").unlink()
    for _ in range(2):
        assert shop.run(week[0], week[-1]).success
        tick("sales_alerts")
    assert told(inbox) == [("warning", [week[-1]])]
    assert "{date}-porto.csv" in inbox.to("webhook")[0]["causes"][0]
    assert shop.totals()[week[-1]] == (6, 4)


def test_an_export_that_has_died_alerts_once_it_is_silent_for_longer_than_ever(
    shop, inbox, tick
):
    shop.set(sales_missing_day="empty", sales_unusual_factor=1e9)
    days = [days_ago(n) for n in range(17, 1, -1)]
    for position, day in enumerate(days[:13]):
        if position % 7 < 6:
            shop.sell(day, 1)
    assert shop.run(
        days[0], days[13]
    ).success  # ends with the weekly closed day
    tick("sales_alerts")
    inbox.posts.clear()
    shop.run(days[14])
    tick("sales_alerts")
    assert told(inbox) == [("warning", [days[14]])]
    assert (
        "no sales for 2 day(s) in a row" in inbox.to("webhook")[0]["causes"][0]
    )
