import json
import re
from decimal import Decimal

import numpy as np
import pytest

from fabric_assets.sales.job.judging import returning_orders

HEADER = "order_date,note,amount\n"
DAY = "2026-08-13"
NEXT = "2026-08-14"


def sales(*rows):
    return HEADER + "".join(
        f"{day},{note},{amount}\n" for day, note, amount in rows
    )


def test_late_rows_keep_their_date_but_a_resent_file_fails(load):
    late = sales(*[(DAY, n, 1) for n in range(9)], ("2026-08-12", "late", 5))
    loaded = load({"a.csv": (late, DAY), "b.csv": (late, NEXT)})
    assert loaded.summed(DAY) == {DAY: (9, 9), "2026-08-12": (5, 1)}
    assert "10 of 10 rows are not dated 2026-08-14" in loaded.refusal(NEXT)


def test_a_small_resent_file_cannot_hide_behind_a_large_one(load):
    large = sales(*[(NEXT, n, 1) for n in range(50)])
    loaded = load(
        {"large.csv": (large, NEXT), "small.csv": (sales((DAY, "a", 1)), NEXT)}
    )
    assert "small.csv" in loaded.refusal(NEXT)


def test_a_many_day_file_covers_only_the_dates_of_its_rows(load):
    content = sales(
        ("2026-08-11", "a", 1), (DAY, "b", 2), ("2062-08-13", "typo", 3)
    )
    loaded = load({"a.csv": content}, ["2026-08-10", "2026-08-12", DAY, NEXT])
    found = [(day.covered, day.rows) for day in loaded.days.values()]
    assert found == [(False, 0), (False, 0), (True, 1), (False, 0)]
    assert loaded.result["rows_by_date"] == {
        "2026-08-11": 1,
        DAY: 1,
        "2062-08-13": 1,
    }


def test_a_header_alone_is_an_empty_day(load):
    day = load({"a.csv": (HEADER, DAY)}).days[DAY]
    assert day.problem is None
    assert day.covered is True
    assert day.rows == 0


def test_a_reject_fails_its_own_day_and_an_undated_one_fails_all(load):
    rows = [(DAY, "a", 1), (NEXT, "b", ""), (NEXT, "c", 1)]
    dated = load({"a.csv": sales(*rows)}, [DAY, NEXT])
    assert dated.refusal(DAY) == ""
    assert "1 of 2 rows rejected" in dated.refusal(NEXT)
    undated = load({"a.csv": sales(("soon", "x", 9), *rows)}, [DAY, NEXT])
    assert "'soon'" in undated.refusal(DAY)


def test_every_row_is_accepted_filtered_or_rejected_and_rejects_are_kept(load):
    content = (
        "order_date,Order Status,amount,pruned\n"
        f"{DAY},paid,1,\n{DAY}, paid ,2,\n{DAY},void,,\n{DAY},open,4,\n"
        f"{DAY},paid,#N/A,\n{DAY},paid,8,x,y\n"
    )
    rules = {
        "filter": "order_status = 'paid'",
        "max_rejected": 0.5,
        "keep_columns": [],
    }
    loaded = load({"a.csv": (content, DAY)}, **rules)
    day = loaded.days[DAY]
    assert day.rows == 2
    assert day.filtered == 2
    assert day.rejected == 2
    assert loaded.summed(DAY) == {DAY: (3, 2)}
    assert {
        (row["file"], row["text"], row["reason"][:11])
        for row in loaded.rejects()
    } == {
        ("a.csv", f"{DAY},paid,#N/A,", "unreadable "),
        ("a.csv", f"{DAY},paid,8,x,y", "more fields"),
    }


def test_allowing_rejects_never_allows_a_quote_to_hide_rows(read):
    content = sales((DAY, "a", 1), (DAY, '"b', 2), (DAY, "c", 3))
    assert "not closed" in read(content, max_rejected=1).refusal()


def test_a_filter_sees_amounts_in_forms_that_the_head_did_not_show(read):
    content = sales(*[(DAY, "filler", 0)] * 300, (DAY, "a", "$0.50"))
    assert read(content, filter="nvl(amount, 0) > 0").totals == {
        DAY: (Decimal("0.5"), 1)
    }


@pytest.mark.parametrize(
    "condition", ["nothing = 1", "note ==== 1", "note", "note > 0"]
)
def test_a_bad_filter_is_named(read, condition):
    assert (
        "SALES_FILTER"
        in read(sales((DAY, "0.5", 1)), filter=condition).refusal()
    )


def test_orders_are_distinct_ids_and_rows_without_one(read):
    content = sales(
        (DAY, "a", 1), (DAY, " a", 1), (DAY, "b", 1), (DAY, "", 1), (DAY, "", 1)
    )
    assert read(content, order_id_columns=["note"]).totals == {DAY: (5, 4)}


def test_day_against_month_comes_from_values_then_own_date_then_siblings(load):
    def shop(column, *dates):
        return f"order_date,{column},amount\n" + "".join(
            f"{text},a,1\n" for text in dates
        )

    same = ["08/08/2026"] * 9 + ["07/08/2026"]
    files = {
        "own.csv": (shop("a", "04/03/2026"), "2026-03-04"),
        "own-us.csv": (shop("a", "04/03/2026"), "2026-04-03"),
        "b-0808.csv": (shop("b", *same), "2026-08-08"),
        "b-0813.csv": (shop("b", "13/08/2026"), DAY),
        "uk-0813.csv": (shop("c", "13/08/2026"), DAY),
        "us-1010.csv": (
            shop("c", *["10/10/2026"] * 9, "10/09/2026"),
            "2026-10-10",
        ),
        "torn.csv": (
            shop("a", *["09/09/2026"] * 9, "08/09/2026"),
            "2026-09-09",
        ),
    }
    loaded = load(files, siblings=["b-0813.csv", "uk-0813.csv"])
    assert list(loaded.summed("2026-03-04")) == ["2026-03-04"]
    assert list(loaded.summed("2026-04-03")) == ["2026-04-03"]
    assert loaded.summed("2026-08-08") == {
        "2026-08-08": (9, 9),
        "2026-08-07": (1, 1),
    }
    assert "SALES_DATE_FORMAT" in loaded.refusal("2026-09-09")
    assert "SALES_DATE_FORMAT" in loaded.refusal("2026-10-10")


def test_a_value_far_down_a_file_outweighs_its_siblings(load):
    ours = sales(*[("01/02/2026", "a", 1)] * 300, ("01/13/2026", "b", 1))
    loaded = load(
        {"us.csv": ours, "pt.csv": sales(("13/08/2026", "c", 1))},
        task="preview",
    )
    assert loaded.totals == {
        "2026-01-02": (300, 300),
        "2026-01-13": (1, 1),
        DAY: (1, 1),
    }


def test_settings_settle_what_the_data_cannot(read):
    found = read(
        "order_date;amount\n01/08/2026;1.250\n",
        date_format="%d/%m/%Y",
        decimal_mark=",",
    )
    assert found.totals == {"2026-08-01": (1250, 1)}


def test_a_two_digit_year_that_may_come_first_is_never_guessed(load):
    def dated(*texts):
        return sales(*[(text, "a", 1) for text in texts])

    december = dated(*(f"25-12-{day:02}" for day in range(1, 32)))
    files = {
        "december.csv": (december, "2025-12-31"),
        "new year.csv": (
            dated("25/12/30", "26/01/02", "26/01/03"),
            "2026-01-03",
        ),
        "named.csv": (dated("25-Dec-01", "25-Dec-02"), "2025-12-02"),
        "one day.csv": (dated("25-12-13"), "2025-12-13"),
        "ordinary.csv": (dated("13.8.26", "14.8.26", "1.9.26"), NEXT),
        "ordinary day.csv": (dated("13.8.26"), DAY),
    }
    loaded = load(files, max_off_day=1)
    for day in ("2025-12-31", "2026-01-03", "2025-12-13", "2025-12-02"):
        assert "SALES_DATE_FORMAT, such as %y-%m-%d" in loaded.refusal(day)
    assert list(loaded.summed(NEXT)) == [DAY, NEXT, "2026-09-01"]
    assert list(loaded.summed(DAY)) == [DAY]
    told = load({"a.csv": december}, task="preview", date_format="%y-%m-%d")
    assert list(told.totals) == [f"2025-12-{day:02}" for day in range(1, 32)]


def test_a_file_of_many_days_borrows_no_date_order(load):
    files = {
        "1.csv": sales(("08/01/2026", "a", 1)),
        "2.csv": sales(("13/08/2026", "b", 1)),
    }
    assert (
        "1.csv does not tell whether the day"
        in load(files, task="preview").refusal()
    )


def test_a_day_whose_rows_were_all_removed_is_not_an_empty_day(load):
    content = sales((DAY, "Paid", 1), (DAY, "Void", 1), (NEXT, "paid", "?"))
    rules = {"filter": "note = 'paid'", "max_rejected": 1}
    loaded = load({"a.csv": content}, [DAY, NEXT], **rules)
    assert "left out 2, where 'note' holds 'Paid', 'Void'" in loaded.refusal(
        DAY
    )
    assert "1 were rejected" in loaded.refusal(NEXT)
    assert loaded.refusal(NEXT).endswith("SALES_ALLOW=all_rows_removed.")
    allowed = load(
        {"a.csv": content}, [DAY, NEXT], allow=["all_rows_removed"], **rules
    )
    assert [(d.problem, d.covered, d.rows) for d in allowed.days.values()] == [
        (None, True, 0)
    ] * 2


def test_a_day_that_the_filter_empties_beside_others_has_no_sales(load):
    content = sales((DAY, "void", 1), (NEXT, "paid", 2))
    day = load({"a.csv": content}, [DAY, NEXT], filter="note = 'paid'").days[
        DAY
    ]
    assert day.problem is None
    assert day.covered is False
    assert day.filtered == 1


def test_a_sale_after_midnight_is_no_sign_of_a_resent_file(load):
    rows = [(f"{DAY} 2{n}:00", n, 1) for n in range(4)]
    assert (
        load(
            {"a.csv": (sales(*rows, (f"{NEXT} 00:20", "a", 1)), DAY)}
        ).refusal()
        == ""
    )
    assert (
        "not dated"
        in load(
            {"a.csv": (sales(*rows, (f"{NEXT} 11:20", "a", 1)), DAY)}
        ).refusal()
    )


def test_notes_below_the_last_sale_are_counted_and_a_damaged_sale_there_is_not_one(
    load,
):
    day = load(
        {"a.csv": (sales((DAY, "a", 5), ("Total", "", 5)) + "Account: x", DAY)}
    ).days[DAY]
    assert day.problem is None
    assert day.rows == 1
    assert day.filtered == 2
    assert day.rejected == 0
    for last in (("", "b", 7), ("2026-08-", "b", "")):
        assert (
            "rejected"
            in load({"a.csv": (sales((DAY, "a", 5), last), DAY)}).refusal()
        )


def test_a_sale_with_its_own_id_is_no_total_whatever_it_is_called(load):
    rows = "".join(
        f"A{n},{DAY},{name},{a}\n"
        for n, (name, a) in enumerate([("a", 5), ("b", 5), ("Total", 10)])
    )
    assert load({"a.csv": (f"order_id,{HEADER}{rows}", DAY)}).summed(DAY) == {
        DAY: (20, 3)
    }


def test_a_day_of_more_rows_than_are_compared_still_shows_its_copy_and_its_total(
    load,
):
    header = f"order_id,{HEADER}"
    rows = "".join(f"A{n},{DAY},x,{n % 97}\n" for n in range(5000))
    copied = load(
        {"a.csv": (header + rows, DAY), "b.csv": (header + rows, DAY)},
        evidence_rows=100,
    )
    assert "repeat each other" in copied.refusal()
    summed = load(
        {"a.csv": (f"{header}{rows},{DAY},Total,240000\n", DAY)},
        evidence_rows=100,
    )
    assert "labelled as a total" in summed.refusal()


def test_an_input_with_no_readable_date_is_not_a_closed_shop(load):
    loaded = load({"a.csv": sales(("soon", "a", 1))}, [DAY], max_rejected=1)
    assert "no row is left" in loaded.refusal(DAY)


def test_a_filter_can_drop_late_rows(load):
    content = sales((DAY, "late", 1), (NEXT, "a", 2))
    rule = "order_date = batch_date"
    assert load({"a.csv": (content, NEXT)}, filter=rule).summed(NEXT) == {
        NEXT: (2, 1)
    }
    assert load({"a.csv": content}, [DAY], filter=rule).summed(DAY) == {
        DAY: (1, 1)
    }


AMOUNTS = ["10.1", "20.2", "35.5", "41", "17.35", "8.8"]


@pytest.mark.parametrize(
    "totals",
    [[("Total Cash", "65.8"), ("Total Card", "67.15")], [("", "132.95")]],
)
def test_rows_that_sum_all_the_others_stop_the_day(load, totals):
    rows = [
        *((DAY, "x", amount) for amount in AMOUNTS),
        *((DAY, *row) for row in totals),
    ]
    assert "total of 132.95" in load({"a.csv": sales(*rows)}).refusal(DAY)


@pytest.mark.parametrize("lead", ["00", "#"])
def test_an_id_is_the_same_with_a_lead(load, lead):
    def export(lead):
        lines = (
            f"{lead}{1001 + n},{DAY},{amount}\n"
            for n, amount in enumerate(AMOUNTS)
        )
        return "order_id,order_date,amount\n" + "".join(lines)

    assert "132.95" in load(
        {"a.csv": export(""), "b.csv": export(lead)}
    ).refusal(DAY)


@pytest.mark.parametrize(
    ("credit", "debit"), [("Haben", "Soll"), ("CRDT", "DBIT")]
)
def test_a_correction_does_not_hide_unsigned_debits(load, credit, debit):
    rows = (
        (DAY, credit, 750),
        (DAY, debit, 400),
        (DAY, credit, -20),
        (DAY, credit, 100),
    )
    assert "total of 430.00" in load({"a.csv": sales(*rows)}).refusal(DAY)


def test_a_documents_currency_is_that_of_its_sales(load):
    def export(code, amount):
        return f'{{"currency": "{code}", "sales": [{{"order_date": "{DAY}", "amount": {amount}}}]}}'

    refusal = load(
        {"a.json": export("EUR", 1), "b.json": export("JPY", 2)}
    ).refusal(DAY)
    assert "different currencies" in refusal


def test_another_days_file_does_not_hide_a_column_of_currencies(load):
    mixed = sales((NEXT, "EUR", 1), (NEXT, "USD", 2))
    plain = sales((DAY, "a gift", 1))
    loaded = load({"a.csv": (plain, DAY), "b.csv": (mixed, NEXT)})
    assert loaded.summed(DAY) == {DAY: (1, 1)}
    assert "different currencies" in loaded.refusal(NEXT)


def test_two_rows_that_large_exports_share_are_found(load):
    def export(numbers):
        rows = (
            f"A{n},{DAY} {n // 600:02}:{n // 10 % 60:02},x,{n % 97}\n"
            for n in numbers
        )
        return f"order_id,{HEADER}{''.join(rows)}", DAY

    files = {"a.csv": export(range(5002)), "b.csv": export(range(5000, 9000))}
    assert "repeat each other" in load(files, evidence_rows=100).refusal()


def till(*footers, shift=0):
    rows = (
        f"A{n + shift},{DAY},item {n},{amount}\n"
        for n, amount in enumerate(AMOUNTS[:3])
    )
    return f"order_id,{HEADER}{''.join(rows)}" + "".join(
        f",{DAY},{row}\n" for row in footers
    )


@pytest.mark.parametrize(
    "footers", [[",65.8"], [",80"], [",65.8", "VAT,12"], ["Tagessumme,65.8"]]
)
def test_one_files_total_is_found_beside_other_files(load, footers):
    files = {"a.csv": till(*footers), "b.csv": till(shift=10)}
    assert "SALES_ALLOW=total_rows" in load(files).refusal(DAY)


def test_a_large_sale_without_a_customer_is_no_total(load):
    content = till() + f"A9,{DAY},,500\n"
    assert load({"a.csv": content}).summed(DAY) == {DAY: (Decimal("565.8"), 4)}


def test_a_column_of_row_numbers_hides_no_copy(load):
    def export(numbers):
        rows = (
            f"{at},{DAY} 10:{n:02},tea,{n % 7}\n"
            for at, n in enumerate(numbers, 1)
        )
        return f"Row,{HEADER}{''.join(rows)}"

    for other in (range(39, -1, -1), range(20, 60)):
        files = {"a.csv": export(range(40)), "b.csv": export(other)}
        assert "repeat each other" in load(files).refusal(DAY)


def test_a_file_within_another_may_be_its_correction(load):
    refusal = load(
        {"a.csv": till() + f"A9,{DAY},void,5\n", "b.csv": till()}
    ).refusal(DAY)
    assert "in the other, for a total of 70.80" in refusal
    assert "remove the other instead, for a total of 65.80" in refusal


def test_the_advised_signs_let_no_later_surprise_through(load):
    rows = [(DAY, "Cr", 7), (DAY, "Dr", 4), (DAY, "Memo", 1)]
    advice = re.search(
        r"'Dr' is a refund.*?=(\{.*?\})\.",
        load({"a.csv": sales(*rows)}).refusal(),
    )
    for more, total in (
        ([], {DAY: (4, 3)}),
        ([(DAY, "Dr", -2)], {}),
        ([(DAY, "Debit", 2)], {}),
    ):
        loaded = load(
            {"a.csv": sales(*rows, *more)}, derived=json.loads(advice[1])
        )
        assert loaded.summed(DAY) == total


def test_sales_without_an_id_are_not_one_order(load):
    content = f"order_id,{HEADER}" + "".join(
        f"N/A,{DAY},{name},10\n" for name in "ab"
    )
    loaded = load(
        {"a.csv": content}, amount_per="order", order_id_columns=["order_id"]
    )
    assert loaded.summed(DAY) == {DAY: (20, 2)}


def test_subtotals_in_any_language_are_found_by_what_they_lack(load):
    first, second = (
        till(footer, shift=n) for n, footer in enumerate(["Razem,65.8"] * 2)
    )
    content = first + second.partition("\n")[2].replace("A", "B")
    assert "leave them out, for a total of 131.60" in load(
        {"a.csv": content}
    ).refusal(DAY)


def test_each_files_own_total_is_left_out_of_the_stated_one(load):
    def export(*more):
        amounts = [*map(Decimal, AMOUNTS), *more]
        return sales(
            *((DAY, "x", a) for a in reversed(amounts)),
            (DAY, "y", sum(amounts)),
        )

    refusal = load({"a.csv": export(), "b.csv": export(1, 2)}).refusal(DAY)
    assert "leave them out, for a total of 268.90" in refusal


@pytest.mark.parametrize(
    ("name", "sale", "refund", "is_side"),
    [
        ("type", "C", "D", True),
        ("DRCR", "C", "DB", True),
        ("Payment Direction", "Credit", "Debit", True),
        ("document", "Invoice", "Credit Note", True),
        ("zone", "C", "D", False),
        ("payment_type", "Credit", "Debit", False),
    ],
)
def test_sides_are_told_from_zones_and_cards(load, name, sale, refund, is_side):
    content = sales((DAY, sale, 750), (DAY, refund, 400)).replace(
        "note", name, 1
    )
    loaded = load({"a.csv": content})
    assert ("total of 350.00" in loaded.refusal(DAY)) == is_side
    assert loaded.summed(DAY) == ({} if is_side else {DAY: (1150, 2)})


@pytest.mark.parametrize(
    "header", [f"order_id,{HEADER}", "shop,order_date,orders,amount\n"]
)
def test_a_file_of_totals_beside_the_sales_stops_the_day(load, header):
    files = {"a.csv": till(), "summary.csv": f"{header},{DAY},Total,65.8\n"}
    assert "leave them out, for a total of 65.80" in load(files).refusal(DAY)


def test_the_advice_leaves_out_a_whole_footer(load):
    content = till("Subtotal,65.8", "VAT,13.16") + f",{DAY},Total,78.96\n"
    content = content.replace("A0,", f"A7,{DAY},a,1\nA8,{DAY},b,-1\nA0,")
    refusal = load({"a.csv": content}).refusal(DAY)
    assert "total of 65.80, set SALES_FILTER" in refusal
    assert "not in ('Subtotal', 'Total', 'VAT')" in refusal


def test_an_undated_sale_is_no_note_though_it_costs_what_the_others_do(load):
    for content in (
        till() + "A9,,item 9,65.8\n",
        sales((DAY, "tea", 5), ("", "tea", 5)),
    ):
        assert "rejected" in load({"a.csv": content}).refusal(DAY)


def test_a_customer_who_buys_the_same_again_is_no_order_of_two_lines(load):
    rows = [
        ("C1", "cash", 3),
        ("C2", "card", 4),
        ("C1", "card", 3),
        ("C3", "cash", 5),
    ]
    lines = "".join(
        f"{who},{DAY},{how},{amount}\n" for who, how, amount in rows
    )
    assert load({"a.csv": f"customer_id,{HEADER}{lines}"}).summed(DAY) == {
        DAY: (15, 4)
    }


def test_one_price_with_a_note_on_every_other_sale_has_no_totals(load):
    content = sales(*[(DAY, "gift" * (n % 2), 10) for n in range(12)])
    assert load({"a.csv": content}).summed(DAY) == {DAY: (120, 12)}


def test_one_debit_is_found_in_a_day_of_more_rows_than_are_compared(load):
    rows = [
        (DAY, "Debit" if n == 2500 else "Credit", 1 + n * 37 % 4999)
        for n in range(5000)
    ]
    assert "says debit or credit" in load(
        {"a.csv": sales(*rows)}, evidence_rows=10
    ).refusal(DAY)


def test_a_shop_with_two_equal_sales_is_no_file_of_totals(load):
    large = sales(*((DAY, "x", amount) for amount in AMOUNTS))
    files = {"a.csv": large, "b.csv": sales((DAY, "mug", 5), (DAY, "mug", 5))}
    assert load(files).summed(DAY) == {DAY: (Decimal("142.95"), 8)}


def numbered_export(numbers, amount=lambda n: 1 + n * 37 % 997):
    rows = (
        f"A{n},{DAY} {n // 3600 % 24:02}:{n // 60 % 60:02},x,{amount(n)}\n"
        for n in numbers
    )
    return f"order_id,{HEADER}{''.join(rows)}", DAY


AGAIN = [20_001, 20_002, 20_003]
SIZES = pytest.mark.parametrize("evidence_rows", [2_500, 500_000])


@SIZES
def test_three_orders_repeated_in_the_middle_of_another_file_are_found(
    load, evidence_rows
):
    later = [*range(40_000, 60_000), *AGAIN, *range(60_000, 80_000)]
    files = {
        "a.csv": numbered_export(range(40_000)),
        "b.csv": numbered_export(later),
    }
    refusal = load(files, evidence_rows=evidence_rows).refusal()
    assert "repeat each other" in refusal
    assert "3 row(s)" in refusal


@SIZES
def test_three_orders_repeated_further_down_one_file_are_found(
    load, evidence_rows
):
    numbers = [*range(60_000), *AGAIN, *range(60_000, 80_000)]
    loaded = load(
        {"a.csv": numbered_export(numbers)}, evidence_rows=evidence_rows
    )
    assert "repeats its own rows" in loaded.refusal()


@SIZES
def test_a_late_line_of_an_order_is_counted_once(load, evidence_rows):
    numbers = [*range(60_000), 20_001, *range(60_000, 80_000)]
    export = numbered_export(numbers, amount=lambda n: 2)
    loaded = load({"a.csv": export}, evidence_rows=evidence_rows)
    assert loaded.summed(DAY) == {DAY: (160_002, 80_001)}


def test_returning_orders_are_found_across_batches_and_ranges_of_hashes(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(returning_orders, "_ORDERS_COMPARED_AT_ONCE", 100)
    ids = np.random.default_rng(0).integers(1, 2**64, 1000, np.uint64)
    # Order 499 goes on in the second batch, which is no return.
    batches = [ids[:500], np.concatenate([ids[499:], ids[[0, 7, 300]]])]
    saved = [
        returning_orders.save(batch, tmp_path / f"{number}.npy")
        for number, batch in enumerate(batches)
    ]
    found = returning_orders.few_that_return(saved, evidence_rows=500_000)
    assert set(found) == set(ids[[0, 7, 300]])
