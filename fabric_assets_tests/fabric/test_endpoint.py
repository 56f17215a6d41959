"""What a publish on Fabric does with the SQL endpoint, and with Fabric's own habits."""

from datetime import date

import polars as pl
import pytest

from fabric_assets.lakehouse.tables import until_no_conflict
from fabric_assets_tests.support.shop import checks, failure

pytestmark = pytest.mark.fabric
DAY = "2026-03-01"
NEXT = "2026-03-02"


@pytest.fixture
def shop(fabric_shop):
    return fabric_shop


@pytest.mark.slow
def test_an_unreadable_table_fails_its_check_and_alerts_once_and_the_commit_stands(
    shop, fabric, inbox, tick
):
    shop.set(**inbox.settings)
    tick("sales_alerts")
    fabric.unreadable_tables = {"raw_sales"}
    shop.sell(DAY, 1, 2)
    shop.sell(DAY, 4, suffix=" b")
    shop.sell(NEXT, 8)
    result = shop.run(DAY, NEXT)
    assert result.success, failure(result)
    assert shop.totals() == {DAY: (7, 3), NEXT: (8, 1)}
    assert len(fabric.times("refresh")) == 1
    assert {
        t: check.passed
        for (t, _), check in checks(result, "sql_endpoint").items()
    } == {
        "raw_sales": False,
        "aggregated_sales": True,
        "job_status": True,
    }
    [sales] = shop.definitions.assets
    assert sum(key.name == "sql_endpoint" for key in sales.check_keys) == 3
    assert fabric.jobs[0].native_engine == "true"  # as the session had it

    tick("sales_alerts")
    tick("sales_alerts")
    [alert] = inbox.to("webhook")
    assert alert["kind"] == "unreadable"
    assert alert["causes"][0][:10] == "raw_sales:"


def test_a_run_that_publishes_nothing_does_not_refresh(shop, fabric):
    assert "Input is missing" in failure(shop.run(DAY))
    assert fabric.times("refresh") == []


@pytest.mark.parametrize("status", [409, 412])
def test_a_lost_commit_race_is_tried_again(shop, fabric, monkeypatch, status):
    table = shop.feed.aggregated
    put = fabric.onelake._put
    tries = []
    table.ensure()

    def lose_the_first_race(path, request):
        is_lost = path.suffix == ".json" and len(tries) == 1
        return (status, {}, b"") if is_lost else put(path, request)

    @until_no_conflict
    def commit():
        tries.append(table.ensure())
        row = pl.LazyFrame({"batch_date": [date.fromisoformat(DAY)]})
        table.commit(tries[-1], table.write_rows(row), [], {})

    monkeypatch.setattr(fabric.onelake, "_put", lose_the_first_race)
    commit()
    assert len(tries) == 2
    assert len(table.live_files(table.ensure())) == 1
