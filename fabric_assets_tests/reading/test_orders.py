"""Orders that span lines, blank and damaged amounts, and derived columns."""

import io
from decimal import Decimal

import polars as pl
import pytest

A, B, C, D, E = (f"2026-08-{n}" for n in range(13, 18))
HEADER = "id,order_date,item,price,amount\n"
BY_ORDER = {"order_id_columns": ["id"], "amount_per": "order"}


def daily(**days):
    return {
        f"{n}.csv": (HEADER + text.format(d=globals()[n]), globals()[n])
        for n, text in days.items()
    }


def parquet(text):
    pl.read_csv(text.encode(), infer_schema=False).write_parquet(
        buffer := io.BytesIO()
    )
    return buffer.getvalue()


def test_each_orders_amount_counts_once_and_every_line_is_kept(load):
    loaded = load(
        daily(
            A="1,{d},a,1,5\n2,{d},a,1,7\n1,,b,4,\n2,{d},b,6,7\n,{d},c,1,1\n,{d},c,1,1\n",
            B="1,{d},a,1,5\n1,{d},b,4,6\n2,{d},a,1,1\n",
            C="1,{d},a,1,\n1,{d},b,4,\n2,{d},a,1,1\n",
            D="1,{d},a,1,#VALUE!\n1,{d},b,4,\n2,{d},a,1,1\n",
            E=f"1,{{d}},a,1,5\n1,{D},b,4,5\n",
        ),
        **BY_ORDER,
    )
    assert loaded.summed(A) == {A: (14, 4)}
    assert loaded.raw(A).height == 6
    assert (
        "line 2: the lines of an order hold different amounts or dates: '1'"
        in loaded.refusal(B)
    )
    assert "no line of an order holds its amount" in loaded.refusal(C)
    assert "#VALUE!" in loaded.refusal(D)
    assert "different amounts or dates" in loaded.refusal(E)


def test_order_level_amounts_are_refused_only_where_they_are_plain(load):
    repeated = (
        "1,{d},a,1.50,5\n1,{d},b,3.50,5\n2,{d},a,1.50,3\n2,{d},c,1.00,3\n"
    )
    files = daily(
        A=repeated, B="1,{d},a,1.5,5\n1,,b,3.5,\n2,{d},a,1,3\n2,,c,2,\n"
    )
    unnamed = load({"A.csv": files["A.csv"]}).refusal()
    assert "SALES_AMOUNT_PER=order and SALES_ORDER_ID_COLUMN=id" in unnamed
    assert "first line only" in load({"B.csv": files["B.csv"]}).refusal()
    as_parquet = {"a.parquet": (parquet(files["A.csv"][0]), A)}
    assert (
        "SALES_AMOUNT_PER"
        in load(as_parquet, order_id_columns=["id"]).refusal()
    )
    assert load(as_parquet, amount_per="line").summed(A) == {A: (16, 4)}

    ordinary = daily(
        A="1,{d},a,5.0,5\n1,{d},a,5.0,5\n2,{d},b,3.0,3\n2,{d},b,3.0,3\n3,{d},b,3.0,3\n"
    )
    assert load(ordinary, order_id_columns=["id"]).summed(A) == {A: (19, 3)}


def test_a_filter_that_cannot_decide_on_a_sale_says_how_to_write_it(load):
    files = daily(A="1,{d},a,1,5\n2,{d},,1,7\n3,,,,\n")
    refusal = load(files, filter="item = 'a'", max_rejected=1).refusal()
    assert (
        "line 3: SALES_FILTER is neither true nor false: 'item' is blank"
        in refusal
    )
    for verdict, total in (("false", (5, 1)), ("true", (12, 2))):
        condition = f"coalesce(item = 'a', {verdict})"
        assert condition in refusal
        loaded = load(files, filter=f"{condition} and amount is not null")
        assert loaded.refusal() == ""
        assert loaded.summed(A) == {A: total}


def test_a_filter_hides_no_damage_in_what_it_tests(load):
    files = daily(
        A="1,{d},a,1,5\n2,{d},a,1,#VALUE!\n", B="1,{d},a,1,5\n2,#####,a,1,1\n"
    )
    loaded = load(files, filter="nvl(amount, 0) > 0 and order_date is not null")
    assert "#VALUE!" in loaded.refusal(A)
    assert "#####" in loaded.refusal(B)


def test_derived_columns_serve_as_date_amount_and_id(load):
    derived = {
        "order_date": "make_date(int(y), int(m), int(d))",
        "net": "decimal(cents) / 100",
        "receipt": "concat(shop, '-', n)",
    }
    rules = {
        "derived": derived,
        "amount_columns": ["net"],
        "order_id_columns": ["receipt"],
    }
    header = "y;m;d;shop;n;cents\n"
    files = {
        "a.csv": (
            f"Report\n{header}2026;8;13;x;1;1250\n{header}2026;8;13;y;1;5\nTotal;;;;;1255",
            A,
        ),
        "b.csv": (f"{header}2026;8;14;x;1;#REF!\n2026;13;14;x;2;1\n", B),
    }
    loaded = load(files, filter="shop <> 'z'", date_format="%d/%m/%Y", **rules)
    assert loaded.refusal(A) == ""
    assert loaded.summed(A) == {A: (Decimal("12.55"), 2)}
    assert "2 of 2 rows rejected" in loaded.refusal(B)
    assert "#REF!" in loaded.refusal(B)


@pytest.mark.parametrize(
    "sql", ["nothing + 1", "1 +* 1", "sum(price)", "raise_error(item)"]
)
def test_a_bad_derivation_is_named_and_quotes_no_row(load, sql):
    refusal = load(
        daily(A="1,{d},SECRET,1,5\n"), derived={"amount": sql}
    ).refusal()
    assert "SALES_DERIVED" in refusal
    assert "SECRET" not in refusal


def test_currency_columns_are_found_by_their_values(load):
    days = {
        A: ("usd", "eur"),
        B: ("cup", "pen"),
        C: ("€", "$"),
        D: ("BRL", "BRL"),
    }
    files = {
        f"{day}.csv": (
            f"order_date,x,amount\n{day},{one},1\n{day},{two},2\n",
            day,
        )
        for day, (one, two) in days.items()
    }
    files["e.parquet"] = (
        parquet(f"order_date,Währung,amount\n{E},CHF,1\n{E},EUR,2\n"),
        E,
    )
    loaded = load(files)
    assert [
        day for day in loaded.days if "currencies" in loaded.refusal(day)
    ] == [
        A,
        C,
        E,
    ]
    assert loaded.raw(D)["sale_currency"].to_list() == ["BRL"] * 2


def test_parquet_copies_that_differ_in_their_export_time_repeat_each_other(
    load,
):
    def export(at):
        return parquet(
            "order_date,amount,at\n"
            + "".join(f"{A},{n},{at}\n" for n in range(5))
        ), A

    assert (
        "repeat each other" in load({"a": export(B), "b": export(C)}).refusal()
    )


def test_backslash_quotes_may_first_show_far_down_a_file(load):
    filler = f"1,{A},{'x' * 100},1,0\n" * 1500
    rows = f'2,{A},"27\\", \\\\ \\"hd\\"",1,5\n3,{A},"\\"a\\"",1,7\n'
    loaded = load({"a.csv": (HEADER + filler + rows, A)})
    assert loaded.refusal() == ""
    assert loaded.summed(A) == {A: (12, 1502)}
    assert loaded.raw(A).filter(id="2")["item"].to_list() == ['27", \\ "hd"']


def test_a_free_gift_does_not_disagree_with_its_orders_amount(load):
    files = daily(
        A="1,{d},gift,0,0\n1,{d},a,2,5\n1,{d},b,3,5\n2,{d},gift,0,0\n2,{d},gift,0,\n"
    )
    assert load(files, **BY_ORDER).summed(A) == {A: (5, 2)}
