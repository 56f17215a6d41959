"""Dagster+ refuses some calls that other instances answer, as dagster-cloud's source shows."""

import dagster as dg
import pytest

from fabric_assets import notebook_asset, notebook_sensors


@pytest.fixture
def shop(fake_shop, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError

    events = type(fake_shop.instance.event_log_storage)
    runs = type(fake_shop.instance.run_storage)
    monkeypatch.setattr(events, "supports_global_concurrency_limits", True)
    monkeypatch.setattr(events, "get_concurrency_run_ids", refuse)
    for name in ("get_cursor_values", "set_cursor_values"):
        monkeypatch.setattr(runs, name, refuse)
    return fake_shop


def test_every_sensor_of_a_feed_ticks(shop, tick):
    shop.sell("2026-03-01", 1)
    assert shop.run("2026-03-01").success
    for sensor in shop.definitions.sensors:
        tick(sensor.name)
    tick("sales_watchdog")
    assert (
        tick.last.skip_message == "Closed 0 dead attempt(s); cancelled no job."
    )


def test_a_notebook_that_fails_twice_alerts_once(shop, inbox):
    shop.set(**inbox.settings)
    asset = notebook_asset("mine", "absent.py", settings=shop.settings)
    resources = {"spark": shop.spark}
    for _ in range(2):
        dg.materialize(
            [asset],
            instance=shop.instance,
            resources=resources,
            raise_on_error=False,
        )
    for sensor in notebook_sensors(asset, settings=shop.settings)[:2]:
        with dg.build_sensor_context(
            shop.instance, resources=resources
        ) as context:
            sensor.evaluate_tick(context)
    assert [post["kind"] for post in inbox.to("webhook")] == ["failed"]
