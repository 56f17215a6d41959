"""The files that a run leaves, and totals rebuilt from them."""

import io
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

DAY = "2026-08-13"
NEXT = "2026-08-14"
THIRD = "2026-08-15"
OURS = ["order_date", "amount", "order_id", "source_file"]


def utc(*parts):
    return datetime(2026, *parts, tzinfo=UTC)


def test_only_published_rows_and_the_tables_columns_are_left(load):
    files = {
        "a.csv": (
            f"order_date,n,price,shop\n{DAY},1.5,2,Faro\n{DAY},x,2,Faro\n",
            DAY,
        ),
        "failed.csv": (f"order_date,n,price,other\n{DAY},1,2,a\n", NEXT),
        "closed.csv": ("order_date,n,price\n", THIRD),
    }
    loaded = load(files, amount_columns=["n", "price"], max_rejected=0.5)
    [raw] = [
        path for path in (loaded.root / "raw").rglob("*") if path.is_file()
    ]
    assert [path.name for path in raw.parent.parent.iterdir()] == [
        f"batch_date={DAY}"
    ]
    assert raw.parent.parent.name == loaded.result["execution"]
    assert set(pl.read_parquet_schema(raw)) == {
        *OURS,
        "n",
        "price",
        "shop",
        "sale_time",
        "sale_units",
        "sale_currency",
    }
    assert loaded.raw(DAY).select("amount", "sale_units").rows() == [
        (3, Decimal("1.5"))
    ]
    assert len(list(loaded.root.glob("totals/*/aggregated/*"))) == 1
    assert loaded.aggregated().rows() == [
        (date(2026, 8, 13), date(2026, 8, 13), None, 3, 1)
    ]
    assert loaded.aggregated().schema == {
        **{"batch_date": pl.Date, "date": pl.Date, "currency": pl.String},
        **{"total_amount": pl.Decimal(28, 6), "orders": pl.Int64},
    }


def test_the_time_of_a_sale_is_stored_in_utc(load):
    day = "2026-10-25"  # Lisbon's clocks go back, so 01:30 comes twice
    stored = io.BytesIO()
    twice = [utc(10, 25, 0, 30), utc(10, 25, 1, 30)]
    pl.DataFrame({"order_date": twice, "amount": [6, 7]}).write_parquet(stored)
    files = {
        "plain.csv": f"order_date,amount\n{day} 00:15:30.25,1\n{day},2\n",
        "odd.csv": "order_date,amount\n25/10/2026 3:05:09 PM,3\n"
        f"25 Oct 2026,4\n{day}T10:00:01+02,5\n",
        "typed.parquet": stored.getvalue(),
    }
    times = (
        load(files, [day], timezone="Europe/Lisbon")
        .raw(day)
        .sort("amount")["sale_time"]
    )
    assert times.dtype == pl.Datetime("us", "UTC")
    expected = [
        utc(10, 24, 23, 15, 30, 250_000),
        None,
        utc(10, 25, 15, 5, 9),
        None,
    ]
    assert times.to_list() == [*expected, utc(10, 25, 8, 0, 1), *twice]


@pytest.mark.parametrize(
    ("own_names", "ours", "theirs"),
    [
        ({}, "sale_time", "sale_time_2"),
        ({"sale_time": "sale_time_2"}, "sale_time_2", "sale_time"),
    ],
)
def test_a_column_named_like_ours_keeps_its_values(
    load, own_names, ours, theirs
):
    files = {
        "a.csv": (f"order_date,Sale Time,amount\n{DAY} 10:00,morning,1\n", DAY)
    }
    loaded = load(files, own_names=own_names)
    assert loaded.raw(DAY).select(ours, theirs).rows() == [
        (utc(8, 13, 10), "morning")
    ]
    assert loaded.days[DAY].columns == [theirs]


def money(day, *rows):
    return "order_date,amount,currency\n" + "".join(
        f"{day},{row}\n" for row in rows
    ), day


def test_a_currency_is_a_code_where_that_is_sure_and_must_not_mix(load):
    late = money(THIRD, *["1,USD"] * 10)[0] + f"{DAY},100,JPY\n", THIRD
    files = {
        "a.csv": money(DAY, "€1,", "2,eur", "3,Euros", "0,"),
        "b.csv": money(NEXT, "$1,", "$2,CAD"),
        "c.csv": late,
    }
    loaded = load(files, order_id_columns=["source_file", "currency"])
    assert loaded.raw(DAY)["sale_currency"].to_list() == [
        "EUR",
        "EUR",
        "EUR",
        None,
    ]
    assert loaded.raw(NEXT)["sale_currency"].to_list() == ["$", "CAD"]
    assert loaded.aggregated().drop("batch_date", "date").rows() == [
        ("EUR", 6, 4),
        ("CAD", 3, 2),
    ]
    assert "(JPY, USD)" in loaded.refusal(THIRD)
    assert "SALES_CURRENCIES" in loaded.refusal(THIRD)


def test_listed_currencies_get_a_total_each_and_others_are_rejects(load):
    files = {
        "a.csv": money(DAY, "£1,", "2,gbp", "$4,USD"),
        "b.csv": money(NEXT, "$1,", "1,JPY", "1,", "£1,USD", "1,CAD"),
    }
    loaded = load(files, currencies=["GBP", "USD", "CAD"])
    assert loaded.aggregated().drop("batch_date", "date").rows() == [
        ("GBP", 3, 2),
        ("USD", 4, 1),
    ]
    assert "4 of 5 rows rejected" in loaded.refusal(NEXT)
    assert "SALES_CURRENCIES" in loaded.refusal(NEXT)


def test_many_small_files_of_a_large_day_make_few_parquet_files(load):
    def sales(shop):
        return "order_date,note,amount\n" + "".join(
            f"{DAY},{shop}-{n},1\n" for n in range(6400)
        )

    loaded = load({f"{shop}.csv": (sales(shop), DAY) for shop in range(40)})
    assert (
        loaded.days[DAY].rows == 256_000
    )  # too many to be gathered into one file afterwards
    assert len(list((loaded.root / "raw").rglob("*.parquet"))) <= 8


def test_totals_are_exact_at_both_ends_of_an_amounts_range(load):
    amounts = ["999999999999.999999"] * 30 + [
        "-0.999999",
        "-123456789012.000001",
        "0.000001",
    ]
    content = "order_date,amount\n" + "".join(
        f"{DAY},{amount}\n" for amount in amounts
    )
    total = sum(map(Decimal, amounts))
    assert load({"a.csv": (content, DAY)}).summed(DAY) == {
        DAY: (total, len(amounts))
    }
