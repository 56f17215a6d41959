"""Why a day changed, putting it back, and what it cost."""

import os

import pytest
from deltalake import DeltaTable

from fabric_assets_tests.support.shop import days_ago, failure

A = days_ago(3)
B = days_ago(2)


@pytest.fixture
def shop(fake_shop):
    fake_shop.set(sales_start_date=A, sales_group_by="note")
    return fake_shop


def test_a_day_is_restated_explained_restored_and_stays_restored(
    shop, cli, tick, inbox
):
    shop.set(**inbox.settings, alert_deadline="off")
    shop.sell(A, 100, 100)
    shop.sell(B, 1)
    shop.run(A, B)
    shop.sell(A, 100, 101)
    shop.run(A)
    shop.sell(A, 7, 7, 7, suffix="-faro")
    shop.sell(B, 1, "0.001")
    shop.set(sales_keep_columns="note")
    assert f"fabric-assets run --from {A} --to {B}" in cli("status")[1]
    shop.run(A, B)
    tick("sales_alerts")
    [post] = inbox.to("webhook")
    assert post["kind"] == "restated"
    assert post["causes"] == [f"{A}: The total changed from 201.00 to 222.00."]

    _, first, second, third = cli("history", A)[1].split("Attempt ")
    assert "total 200.00" in first
    assert f"file changed: {A}.csv" in second
    for words in (
        "(published)",
        f"new file: {A}-faro.csv",
        'SALES_KEEP_COLUMNS: unset to ["note"]',
    ):
        assert words in third

    other_day = shop.totals()[B]
    assert cli("restore", A, "--attempt", 1)[0] == 0
    assert tick("sales_input_sensor") == []
    shop.run(A, skip_unchanged=True)
    assert (
        shop.totals() == shop.totals("raw_sales") == {A: (200, 2), B: other_day}
    )
    assert shop.totals("sales_breakdown") == shop.totals()
    last = shop.statuses(A)[-1]
    assert last["attempt"] == 4
    assert last["action"] == "restore"
    assert last["total_amount"] == 200
    shop.sell(A, 5)
    assert [
        request.partition_key for request in tick("sales_input_sensor")
    ] == [A]


def test_only_rows_that_were_published_and_are_still_there_can_be_restored(
    shop, cli
):
    for amount in (1, "bad", 3):
        shop.sell(A, amount)
        shop.run(A)
    assert "Those that did: 1, 3" in cli("restore", A, "--attempt", 2)[2]
    assert "takes one day" in failure(shop.run(A, B, restore_attempt=1))
    min(shop.lakehouse.glob("Tables/raw_sales/2*/*/*.parquet")).unlink()
    assert "are gone" in failure(shop.run(A, restore_attempt=1))
    assert len(shop.statuses(A)) == 3
    assert shop.totals() == {A: (3, 1)}


def test_a_file_that_is_merely_saved_again_does_not_undo_a_restore(shop):
    for amount in (1, 100):
        shop.sell(A, amount)
        shop.run(A)
    shop.run(A, restore_attempt=1)
    shop.sell(A, 100, age=1000)
    assert shop.run(A, skip_unchanged=True).success
    assert shop.totals() == {A: (1, 1)}
    shop.sell(A, 2)
    shop.run(A, skip_unchanged=True)
    assert shop.totals() == {A: (2, 1)}


def test_a_restore_finds_its_rows_after_optimize_and_needs_no_old_file_afterwards(
    shop,
):
    shop.sell(A, 10, 20)
    shop.run(A)
    raw = shop.lakehouse / "Tables/raw_sales"
    DeltaTable(raw).optimize.z_order(["note"])
    DeltaTable(raw).vacuum(0, dry_run=False, enforce_retention_duration=False)
    shop.sell(A, 1000, 2000)
    shop.run(A)
    older = list(raw.glob("**/part-*.parquet"))
    assert shop.run(A, restore_attempt=1).success
    for path in older:  # as upkeep would, had it listed them before the restore
        path.unlink()
    assert shop.totals("raw_sales") == {A: (30, 2)}


def test_any_run_applies_retention(shop):
    shop.sell(A, 1)
    shop.run(A)
    shop.feed.lakehouse.create(
        path := "Files/fabric-assets/rejects/x/part.json", b"{}"
    )
    os.utime(shop.lakehouse / path, (0, 0))
    shop.run(A)
    assert not (shop.lakehouse / path).exists()


def test_the_days_of_a_run_share_its_cost_by_their_rows(shop):
    shop.sell(A, 1)
    shop.sell(B, 1, 2, 3)
    result = shop.run(A, days_ago(1))
    [attempt] = shop.feed.attempts.covering([A])
    shares = [
        share / attempt.core_seconds
        for share in shop.table("job_status")["core_seconds"]
    ]
    assert shares == pytest.approx([0.25, 0.75, 0])
    shown = [
        m.metadata for m in result.asset_materializations_for_node("sales")[:2]
    ]
    assert sum(m["duration_seconds"].value for m in shown) == pytest.approx(
        attempt.seconds, abs=0.02
    )
