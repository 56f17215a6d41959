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
def test_each_of_two_columns_with_one_name_can_be_the_amount(load, header, name, total):
    loaded = load(table(header, "10.00,11.00", "20.00,22.00"), amount_columns=[name])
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
            ["20260901", "20260901", "20260915", "20260915", "20261001", "20261001"],
        ),
        (
            "Delivery",
            ["01.09.26", "01.09.26", "15.09.26", "15.09.26", "01.10.26", "01.10.26"],
        ),
        ("Basis", ["144", "144", "360", "360", "900", "900"]),
    ],
)
def test_a_name_a_date_or_an_amount_is_not_taken_for_the_id(load, column, values):
    amounts = ["165.60", "165.60", "414.00", "414.00", "1035.00", "1035.00"]
    products = ["Tea", "Jam", "Mug", "Oil", "Bun", "Pen"]
    rows = map(",".join, zip(values, products, amounts, strict=True))
    loaded = load(table(f"{column},product,amount", *rows))
    assert loaded.refusal() == ""
    assert loaded.summed(DAY) == {DAY: (Decimal("3229.20"), 6)}


@pytest.mark.parametrize(("sale", "refund"), [("", "X"), ("0", "1"), ("40", "50")])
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
