"""Exports of shop platforms and data tools, read with settings as a user writes them."""

import json
import re
from decimal import Decimal
from pathlib import Path

import pytest
from dotenv import dotenv_values

EXPORTS = Path(__file__).parent / "exports"
CASES = json.loads((EXPORTS / "cases.json").read_text())
DAYS = ["2026-07-31", "2026-08-13", "2026-08-14", "2026-11-14"]
A, B = DAYS[1:3]


@pytest.mark.parametrize(
    "case", CASES, ids=lambda case: case.get("file") or case["input"]
)
def test_export_gives_its_totals_or_its_refusal(with_settings, case):
    pattern = EXPORTS / (case.get("file") or case["input"])
    found = with_settings(pattern, case.get("settings", {}), DAYS)
    if refusal := found.refusal():
        assert "refusal_mentions" in case, refusal
        for words in case["refusal_mentions"]:
            assert words in refusal
    else:
        assert found.by_date() == {
            date: (Decimal(want["total_amount"]), want["orders"])
            for date, want in case["totals"].items()
        }


RECIPES = {
    "Shopify": (
        "Name,Financial Status,Currency,Total,Created at,Lineitem name\n"
        f"#1,paid,USD,30.00,{A} 22:05:00 -0400,Mug\n#1,,,,{A} 22:05:00 -0400,Cap\n"
        f"#2,voided,USD,9.00,{A} 10:00:00 -0400,Pin\n#3,paid,USD,0.30,{A} 11:00:00 -0400,Pin\n"
    ),
    "WooCommerce": (
        "Order Number,Order Status,Order Date,Order Total Amount,Item Name,Item Cost\n"
        f"1,Completed,{A} 10:05,30.00,Mug,20.00\n1,Completed,{A} 10:05,30.00,Cap,10.00\n"
        f"2,Cancelled,{A} 11:00,9.00,Pin,9.00\n3,Processing,{A} 12:00,0.30,Pin,0.30\n"
    ),
    "Amazon": (
        '"All amounts in USD, unless specified"\n"date/time","type","order id","product sales"\n'
        '"Aug 13, 2026 11:30:00 PM PDT","Order","A-1","40.30"\n'
        '"Aug 13, 2026 11:40:00 PM PDT","Refund","A-0","-10.00"\n'
        '"Aug 13, 2026 1:00:00 AM PDT","Transfer","","0"\n'
    ),
    "Square": (
        "Date,Time,Gross Sales,Net Sales,Transaction ID\n"
        f"{A},10:00:00,$40.30,$40.30,t1\n{A},11:00:00,-$10.00,-$10.00,t2\n"
    ),
    "Stripe": (
        "id,Created date (UTC),Amount,Currency,Converted Amount,Converted Currency,Status\n"
        f"ch_1,{B} 02:00:00,30.00,usd,30.00,usd,Paid\nch_2,{A} 12:00:00,0.25,eur,0.30,usd,Paid\n"
        f"ch_3,{A} 13:00:00,9.00,usd,,,Failed\n"
    ),
    "PayPal": (
        '"Date","Time","TimeZone","Type","Status","Currency","Gross","Transaction ID"\n'
        '"08/13/2026","10:00:00","PDT","Express Checkout Payment","Completed","USD","40.30","1"\n'
        '"08/13/2026","11:00:00","PDT","Payment Refund","Completed","USD","-10.00","2"\n'
        '"08/13/2026","12:00:00","PDT","General Withdrawal","Completed","USD","-1,000.00","3"\n'
    ),
}


@pytest.mark.parametrize("platform", RECIPES)
def test_the_manuals_recipe_gives_the_right_total(
    with_settings, tmp_path, platform
):
    page = (Path(__file__).parents[2] / "docs/platforms.md").read_text()
    (tmp_path / "recipe").write_text(
        re.search(f"(?s)## {platform}.*?```sh(.*?)```", page)[1]
    )
    (path := tmp_path / "export.csv").write_text(RECIPES[platform])
    found = with_settings(path, dotenv_values(tmp_path / "recipe"), [A, B])
    assert found.refusal() == ""
    assert found.by_date() == {A: (Decimal("30.30"), 2)}


def test_a_partitioned_delta_table_is_read_through_its_log(
    with_settings, tmp_path
):
    import polars as pl

    table = tmp_path / "table"
    rows = pl.DataFrame(
        {
            "order_date": [A, A, B],
            "shop": "Faro",
            "id": "a",
            "amount": [1, 2, 4],
        }
    )
    options = {"delta_write_options": {"partition_by": ["order_date", "shop"]}}
    rows.write_delta(table, **options)
    rows.with_columns(pl.col("amount") * 10).write_delta(
        table, mode="overwrite", **options
    )
    rows.head(1).write_delta(table, mode="append", **options)
    settings = {"SALES_ORDER_ID_COLUMN": "id", "SALES_FILTER": "shop = 'Faro'"}
    for pattern in (table, table / "order_date={date}/*/*.parquet"):
        assert with_settings(pattern, settings, [A, B]).by_date() == {
            A: (31, 1),
            B: (40, 1),
        }


def test_the_folders_of_a_plain_table_give_its_date(with_settings):
    assert with_settings(EXPORTS / "hive", {}, [A, B]).by_date()[B] == (7, 1)
