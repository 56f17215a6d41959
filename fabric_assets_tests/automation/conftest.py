from contextlib import closing

import dagster as dg
import pytest

from fabric_assets_tests.support.inbox import Inbox


@pytest.fixture
def shop(shop, tmp_path):
    """With an instance on disk, which schedules need."""
    shop.instance.dispose()
    (home := tmp_path / "home").mkdir()
    shop.instance = dg.DagsterInstance.local_temp(str(home), {"telemetry": {"enabled": False}})
    return shop


@pytest.fixture
def inbox():
    with closing(Inbox()) as found:
        yield found


@pytest.fixture
def tick(shop):
    """Evaluates a sensor, keeping its cursor, and returns the runs that it asks for."""
    cursors = {}

    def evaluate(name):
        definitions = shop.definitions
        with dg.build_sensor_context(
            shop.instance,
            cursors.get(name),
            definitions=definitions,
            resources=definitions.resources,
        ) as context:
            found = definitions.resolve_sensor_def(name).evaluate_tick(context)
        cursors[name] = found.cursor
        return found.run_requests

    return evaluate
