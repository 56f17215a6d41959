"""Public data with known answers."""

import csv
from collections import defaultdict
from decimal import Decimal

import pytest

from fabric_assets_tests.support.shop import (
    ONLINE_RETAIL,
    expected_totals,
    failure,
    green,
)

pytestmark = pytest.mark.slow


def test_online_retail_by_day(shop, corpus):
    folder = corpus / "online-retail-by-day"
    shop.set(sales_input=f"{folder}/input/{{date}}.csv", **ONLINE_RETAIL)
    assert shop.run("2010-12-01", "2010-12-23").success
    assert shop.totals() == shop.totals("raw_sales") == expected_totals(folder)


def test_fabric_sales_in_one_file(shop, corpus):
    folder = corpus / "fabric-sales"
    shop.set(
        sales_input=f"{folder}/input/sales.csv",
        sales_missing_day="empty",
        sales_date_column="OrderDate",
        sales_quantity_column="Quantity",
        sales_price_column="UnitPrice",
        sales_order_id_column="SalesOrderNumber",
    )
    assert shop.run("2019-07-01", "2021-12-31").success
    assert shop.totals("raw_sales") == expected_totals(folder)
    totals = shop.totals()
    assert {day: found[0] for day, found in totals.items()} == {
        day: found[0] for day, found in expected_totals(folder).items()
    }
    assert sum(orders for _, orders in totals.values()) == 16_459


def test_dirty_data_fails_only_its_days_until_rejects_are_allowed(shop, corpus):
    folder = corpus / "ecommerce-dirty"
    [path] = (folder / "input").iterdir()
    rows = list(csv.DictReader(path.read_text().splitlines()))
    bad = {
        row["datetime"][:10]
        for row in rows
        if not (row["qty"] and row["price"])
    }
    expected = expected_totals(folder)
    shop.set(
        sales_input=str(path),
        sales_date_column="datetime",
        sales_quantity_column="qty",
        sales_price_column="price",
    )
    result = shop.run(min(expected), max(expected))
    assert set(green(result, "job_status")) - set(green(result)) == bad
    assert shop.run(min(expected), max(expected), max_rejected=1).success
    assert shop.totals() == expected


def test_online_retail_by_country_equals_a_plain_computation(shop, corpus):
    folder = corpus / "online-retail-by-day" / "input"
    expected = defaultdict(lambda: [0, 0, 0, set()])
    for path in folder.iterdir():
        for row in csv.DictReader(path.read_text().splitlines()):
            amount = Decimal(row["Quantity"]) * Decimal(row["UnitPrice"])
            group = expected[row["InvoiceDate"][:10], row["Country"]]
            group[0], group[1] = group[0] + amount, group[1] + min(amount, 0)
            group[2] += Decimal(row["Quantity"])
            group[3].add(row["InvoiceNo"])
    expected = {
        key: (*sums, len(orders)) for key, (*sums, orders) in expected.items()
    }

    def by_country():
        rows = shop.table("sales_breakdown").to_dicts()
        measures = ("total_amount", "refunds", "units", "orders")
        return {
            (str(r["date"]), r["country"]): tuple(map(r.get, measures))
            for r in rows
        }

    shop.set(
        sales_input=f"{folder}/{{date}}.csv",
        sales_order_id_column="InvoiceNo",
        **ONLINE_RETAIL,
    )
    shop.set(sales_group_by="Country")
    assert shop.run("2010-12-01", "2010-12-23").success
    assert by_country() == expected
    for groups in ("stockcode,CustomerID,source_file,InvoiceNo", "Country"):
        shop.set(sales_group_by=groups)
        result = shop.run("2010-12-01", "2010-12-23", only="sales_breakdown")
        assert result.success, failure(result)
    assert by_country() == expected
