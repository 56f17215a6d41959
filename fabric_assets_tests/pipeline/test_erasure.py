import json

import polars as pl
import pytest
from deltalake import DeltaTable

from fabric_assets.sales.repair import erasure
from fabric_assets_tests.support.shop import days_ago, failure

A = days_ago(3)
B = days_ago(2)
HEADER = "order_date,email,name,store,amount\n"
ANA = "Ana@example.org,Ana Silva,Faro"
RUI = "rui@example.org,Rui,Faro"


@pytest.fixture
def shop(fake_shop):
    fake_shop.set(sales_start_date=A, sales_group_by="store")
    for amount in (1, 2):
        fake_shop.write(
            f"{A}.csv", f"{HEADER}{A},{ANA},{amount}\n{A},{RUI},4\n"
        )
        fake_shop.run(A)
    return fake_shop


def erase(shop, value="ana@example.org", column="Email"):
    return erasure.erase(shop.feed, shop.instance, column, value)


def stored_text(shop):
    texts = [
        str(pl.read_parquet(path).rows())
        for path in shop.lakehouse.rglob("*.parquet")
    ]
    texts += [path.read_text() for path in shop.lakehouse.rglob("*.json")]
    return "".join(texts).lower()


@pytest.mark.parametrize("group", ["store", "email"])
def test_an_erased_customer_is_in_no_file_after_any_load_or_restore(
    shop, cli, group
):
    shop.set(sales_group_by=group)
    shop.run(A)
    code, out, _ = cli("erase", "Email", "ana@example.org")
    assert code == 0
    assert "Blanked 1 row(s)" in out
    assert "still hold" not in out
    assert "ana@" not in stored_text(shop)
    assert shop.totals() == shop.totals("sales_breakdown") == {A: (6, 2)}

    shop.write(f"{A}-late.csv", f"{HEADER}{A},{ANA},10\n")
    assert shop.run(A, skip_unchanged=True).success
    assert shop.totals() == shop.totals("sales_breakdown") == {A: (16, 3)}
    assert shop.run(A, restore_attempt=1).success
    assert shop.totals() == {A: (5, 2)}
    assert "ana@" not in stored_text(shop)
    assert "ana silva" not in stored_text(shop)
    assert "rui" in stored_text(shop)


def test_only_that_customers_rejects_are_deleted(shop):
    columns = {"delimiter": ",", "columns": ["order_date", "Name", "qty"]}
    texts = [f"{A},2,x", f"{A},7,2", f"{A},22,x", f"{A},7,2,surplus"]
    rejects = "".join(
        json.dumps({"text": text, **columns}) + "\n" for text in texts
    )
    shop.feed.lakehouse.create(
        path := "Files/fabric-assets/rejects/x/a.json", rejects.encode()
    )
    done = erase(shop, "2", "name")
    left = (shop.lakehouse / path).read_text().splitlines()
    assert [json.loads(line)["text"] for line in left] == texts[1:]
    assert path in done.traces


def test_errors_lose_the_value_and_other_copies_are_named(shop):
    shop.write(f"{B}.csv", f"{HEADER}{B},1,x,y,ana@example.org\n")
    failed = shop.run(B)
    raw = DeltaTable(shop.lakehouse / "Tables/raw_sales")
    raw.optimize.z_order(["store"])
    raw.create_checkpoint()
    done = erase(shop)
    assert done.runs == [failed.run_id]
    assert any("checkpoint" in path for path in done.traces)
    assert "(erased)" in shop.statuses(B)[0]["error"]
    for path in (shop.lakehouse / "Tables/job_status/rows").iterdir():
        assert "ana@" not in str(pl.read_parquet(path).rows())
    assert "ana@" not in failure(shop.run(B))


def test_a_run_that_starts_during_an_erasure_keeps_its_work(shop, monkeypatch):
    work = "Files/fabric-assets/work/token/request.json"
    recount = erasure._recount_breakdown

    def meanwhile(feed):
        feed.lakehouse.create(work, b"{}")
        recount(feed)

    monkeypatch.setattr(erasure, "_recount_breakdown", meanwhile)
    erase(shop)
    assert (shop.lakehouse / work).exists()


def test_an_erasure_holds_where_its_column_is_not_kept(shop):
    shop.set(sales_keep_columns="store,name")
    shop.run(A)
    shop.set(sales_keep_columns=None)
    shop.run(A)
    erase(shop)
    shop.set(sales_keep_columns="store,name")
    assert shop.run(A).success
    assert set(shop.table("raw_sales")["email"]) == {None}
    assert "ana silva" not in stored_text(shop)
