"""Each column can be named, and following a message gives the right total."""

from decimal import Decimal

import pytest

DAY = "2026-08-13"


def table(header, *rows):
    lines = [f"order_date,{header}", *(f"{DAY},{row}" for row in rows)]
    return {"a.csv": ("\n".join(lines) + "\n", DAY)}


@pytest.mark.parametrize(
    ("header", "name", "total"),
    [
        ("Net,Net", "net_1", "30.00"),
        ("Net,Net", "net_2", "33.00"),
        ("Net value,Net Value", "Net value", "30.00"),
        ("Net value,Net Value", "Net Value", "33.00"),
    ],
)
def test_each_of_two_columns_with_one_name_can_be_the_amount(
    load, header, name, total
):
    loaded = load(
        table(header, "10.00,11.00", "20.00,22.00"), amount_columns=[name]
    )
    assert loaded.summed(DAY) == {DAY: (Decimal(total), 2)}


def test_two_amounts_of_one_name_that_differ_say_how_to_choose(load):
    refusal = load(table("amount,amount", "10.00,11.00")).refusal()
    assert "_2 for the second" in refusal


def test_an_apostrophe_before_a_minus_is_no_part_of_the_amount(load):
    loaded = load(table("note,amount", "a,100", "b,'-44"))
    assert loaded.summed(DAY) == {DAY: (56, 2)}


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (
            "Customer",
            ["Shop 21", "Shop 21", "Shop 22", "Shop 22", "Shop 23", "Shop 23"],
        ),
        (
            "Buyer",
            [
                "Ana Reis 1",
                "Ana Reis 1",
                "Rui Paz 2",
                "Rui Paz 2",
                "Eva Sá 3",
                "Eva Sá 3",
            ],
        ),
        (
            "Due",
            [
                "20260901",
                "20260901",
                "20260915",
                "20260915",
                "20261001",
                "20261001",
            ],
        ),
        (
            "Delivery",
            [
                "01.09.26",
                "01.09.26",
                "15.09.26",
                "15.09.26",
                "01.10.26",
                "01.10.26",
            ],
        ),
        ("Basis", ["144", "144", "360", "360", "900", "900"]),
    ],
)
def test_a_name_a_date_or_an_amount_is_not_taken_for_the_id(
    load, column, values
):
    amounts = ["165.60", "165.60", "414.00", "414.00", "1035.00", "1035.00"]
    products = ["Tea", "Jam", "Mug", "Oil", "Bun", "Pen"]
    rows = map(",".join, zip(values, products, amounts, strict=True))
    loaded = load(table(f"{column},product,amount", *rows))
    assert loaded.refusal() == ""
    assert loaded.summed(DAY) == {DAY: (Decimal("3229.20"), 6)}


@pytest.mark.parametrize(
    ("sale", "refund"), [("", "X"), ("0", "1"), ("40", "50")]
)
def test_a_column_named_debit_or_credit_is_asked_about_whatever_it_holds(
    load, sale, refund
):
    rows = [f"{sale},900.00", f"{sale},410.00", f"{refund},300.00"]
    refusal = load(table("Debit/Credit ind,amount", *rows)).refusal()
    assert f"If '{refund}' is a refund, for a total of 1010.00" in refusal


def test_a_column_named_debit_or_credit_with_one_value_is_not_asked_about(load):
    loaded = load(table("Debit/Credit ind,amount", "X,900.00", "X,410.00"))
    assert loaded.summed(DAY) == {DAY: (1310, 2)}


def test_an_export_that_starts_with_all_of_an_earlier_one_is_a_repeat(load):
    rows = [f"{DAY} 09:{n}5:10,item {n},{7 * n % 5 + 1}.50\n" for n in range(6)]
    files = {
        name: ("order_date,product,amount\n" + "".join(some), DAY)
        for name, some in {"noon.csv": rows[:3], "night.csv": rows}.items()
    }
    assert "night.csv and noon.csv repeat each other" in load(files).refusal()


@pytest.mark.parametrize(
    ("name", "total"),
    [("`Net value`", 30), ("`Net Value`", 3), ("net_value_1", 30)],
)
def test_a_derived_column_can_name_either_of_two(load, name, total):
    files = table("Net value,Net Value", "10.00,1.00", "20.00,2.00")
    assert load(files, derived={"amount": name}).summed(DAY) == {
        DAY: (total, 2)
    }


def test_sql_that_fits_two_columns_says_how_to_choose(load):
    files = table("Status,Status,amount", "paid,open,10.00", "open,paid,20.00")
    assert (
        "status_1 or status_2"
        in load(files, filter="status = 'paid'").refusal()
    )
    assert load(files, filter="status_2 = 'paid'").summed(DAY) == {DAY: (20, 1)}


@pytest.mark.parametrize(
    ("rows", "total"),
    [
        (
            [
                "A1,10.10",
                "A2,20.20",
                "A3,-5.00",
                "Total sales,30.30",
                "Total refunds,-5.00",
                "Net total,25.30",
            ],
            "25.30",
        ),
        (
            ["A1,5.00", "A2,10.10", "A3,20.20", "Subtotal,30.30", "A4,7.00"],
            "42.30",
        ),
    ],
)
def test_a_total_in_the_place_of_an_order_id_is_no_sale(load, rows, total):
    refusal = load(table("order_id,amount", *rows)).refusal()
    assert f"To leave them out, for a total of {total}" in refusal


def test_a_page_that_comes_twice_is_found_in_a_thinned_day(load):
    rows = [
        f"R{500_000 + n},{100 + n * 7919 % 30_000 / 100:.2f}"
        for n in range(40_000)
    ]
    files = table("order_id,amount", *rows[:20_000], *rows[19_900:])
    assert "repeats its own rows" in load(files, evidence_rows=15_000).refusal()
