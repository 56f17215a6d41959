"""sales_breakdown."""

import polars as pl
import pytest
from deltalake import DeltaTable

from fabric_assets_tests.support.shop import checks, failure, green

A = "2026-03-01"
B = "2026-03-02"
HEADER = "order_date,order_id,store,product,amount\n"


@pytest.fixture
def shop(fake_shop):
    fake_shop.set(
        sales_group_by="Store",
        sales_order_id_column="order_id",
        sales_max_off_day=0.9,
    )
    fake_shop.write(
        f"{A}.csv",
        f"{HEADER}{A},a,Faro,tea,5\n{A},a,Faro,mug,-2\n{A},b,,tea,1\n",
    )
    fake_shop.write(
        f"{B}.csv", f"{HEADER}{A},a,Faro,pot,10\n{B},c,Faro,tea,7\n"
    )
    return fake_shop


def by(shop, group):
    sums = pl.col("total_amount", "refunds", "orders").sum()
    rows = (
        shop.table("sales_breakdown")
        .group_by(pl.col("date").cast(str), group)
        .agg(sums)
        .rows()
    )
    return {(day, value): tuple(measures) for day, value, *measures in rows}


def test_blank_groups_are_kept_and_a_late_line_adds_no_order(shop):
    assert all(shop.run(day).success for day in (B, A))
    assert by(shop, "store") == {
        (A, "Faro"): (13, -2, 1),
        (A, None): (1, 0, 1),
        (B, "Faro"): (7, 0, 1),
    }
    assert shop.table("sales_breakdown").columns == [
        *(
            "batch_date",
            "date",
            "store",
            "currency",
            "total_amount",
            "refunds",
            "units",
            "orders",
        )
    ]
    assert checks(shop.run(A, B, skip_unchanged=True))[
        "sales_breakdown", B
    ].passed


def test_a_new_grouping_is_rebuilt_from_raw_sales_alone(shop, cli):
    shop.run(A, B)
    for path in (shop.lakehouse / "Files/in").iterdir():
        path.unlink()
    shop.set(sales_group_by="product")
    assert f"fabric-assets rebuild --from {A} --to {B}" in cli("status")[1]
    assert cli("rebuild", "--from", A, "--to", B)[0] == 0
    assert by(shop, "product")[A, "tea"] == (6, 0, 2)
    assert "rebuild" not in cli("status")[1]

    shop.set(sales_group_by="till")
    assert "no column 'till'" in failure(shop.run(A, only="sales_breakdown"))


def test_a_day_whose_newer_input_failed_gets_a_new_grouping_by_a_restore(
    shop, cli
):
    shop.run(A)
    shop.write(f"{A}.csv", f"{HEADER}{A},a,Faro,tea,bad\n")
    shop.run(A)
    shop.set(sales_group_by="product")
    code, _, message = cli("rebuild", "--to", A)
    assert code == 1
    assert "`restore` their attempt" in message
    assert cli("restore", A, "--attempt", 1)[0] == 0
    assert by(shop, "product") == {
        (A, "tea"): (6, 0, 2),
        (A, "mug"): (-2, -2, 1),
    }


def test_a_day_that_was_published_before_the_grouping_is_not_green_in_it(shop):
    shop.set(sales_group_by=None)
    shop.run(A)
    shop.set(sales_group_by="store")
    assert green(shop.run(A, skip_unchanged=True), "sales_breakdown") == [A]
    assert by(shop, "store")[A, None] == (1, 0, 1)


@pytest.mark.parametrize("measure", ["total_amount", "refunds", "orders"])
def test_a_wrong_measure_fails_its_day_in_every_table(shop, measure):
    def spoil():
        for path in shop.lakehouse.glob(
            "Files/*/work/*/totals/*/breakdown/*.parquet"
        ):
            rows = pl.read_parquet(path)
            wrong = pl.col(measure) + (pl.col("date").cast(str) == B).cast(
                pl.Int64
            )
            rows.with_columns(wrong.cast(rows.schema[measure])).write_parquet(
                path
            )

    shop.script.after = [spoil]
    assert (
        f"{measure} equals the raw data's"
        in checks(shop.run(A, B))["sales_breakdown", B].description
    )
    assert shop.published() == [A]


def test_it_must_add_up_to_the_published_totals(shop):
    shop.run(A)
    DeltaTable(shop.lakehouse / "Tables/aggregated_sales").update(
        {"total_amount": "99"}
    )
    assert "equals that of aggregated_sales" in failure(
        shop.run(A, only="sales_breakdown")
    )
