"""Rules that compare a day with the others: late rows, cuts, currencies and rolling exports."""

import pandera.polars as pa
import pytest

from fabric_assets.sales.guards import publishing
from fabric_assets_tests.support.shop import checks, days_ago, failure, green

MON, TUE, WED, THU = (f"2026-03-0{n}" for n in range(2, 6))
ORDERS = [
    [(MON, TUE)],
    [(MON,), (TUE,)],
    [(TUE,), (MON,)],
    [(TUE,), (MON,), (TUE,), (MON,)],
]


@pytest.fixture
def shop(fake_shop):
    fake_shop.set(sales_max_off_day=0.9)
    return fake_shop


def export(shop, name, header, *rows):
    lines = [header, *(",".join(map(str, row)) for row in rows)]
    return shop.write(f"{name}.csv", "\n".join(lines) + "\n")


def with_ids(shop, day, *rows):
    shop.set(sales_order_id_column="order_id")
    export(
        shop,
        day,
        "order_date,order_id,amount,exported_at",
        *((*row, day) for row in rows),
    )


@pytest.mark.parametrize("runs", ORDERS[:3])
def test_orders_that_the_next_file_repeats_never_count_twice(shop, runs):
    with_ids(shop, MON, (MON, "a", 10), (MON, "b", 20), (MON, "c", 30))
    with_ids(shop, TUE, (MON, "b", 20), (MON, "c", 30), (TUE, "d", 1))
    message = failure([shop.run(*days) for days in runs][-1])
    assert f"{TUE} repeats 2 sale(s) dated {MON}" in message
    assert len(shop.published()) == 1

    with_ids(shop, TUE, (TUE, "d", 1), (TUE, "e", 1))
    assert shop.run(MON, TUE).success
    assert shop.totals() == {MON: (60, 3), TUE: (2, 2)}


@pytest.mark.parametrize("runs", ORDERS)
def test_refunds_and_late_sales_count_and_a_late_line_adds_no_order(shop, runs):
    with_ids(shop, MON, (MON, "a", 10), (MON, "b", 20))
    with_ids(
        shop,
        TUE,
        (MON, "a", -10),
        (MON, "b", 5),
        (MON, "new", 20),
        (TUE, "a", -1),
    )
    assert all(shop.run(*days).success for days in runs)
    assert shop.totals() == {MON: (45, 3), TUE: (-1, 1)}
    assert shop.run(
        MON, TUE, skip_unchanged=True
    ).success  # audits what is live

    with_ids(shop, MON, (MON, "a", 10), (MON, "z", 20))
    assert shop.run(MON).success
    assert shop.totals()[MON] == (45, 4)


def test_two_late_files_cannot_both_bring_the_same_sale(shop):
    with_ids(shop, TUE, (MON, "a", 10), (TUE, "b", 1))
    with_ids(shop, WED, (MON, "a", 10), (WED, "c", 1))
    assert green(shop.run(TUE, WED)) == [TUE]


def test_without_ids_late_rows_are_repeats_if_they_match_in_every_column(shop):
    header = "order_date,product,amount,exported_at"
    export(shop, MON, header, (MON, "tea", 2, 1), (MON, "mug", 8, 1))
    export(shop, TUE, header, (MON, "pot", 8, 2), (TUE, "tea", 2, 2))
    export(
        shop,
        WED,
        header,
        (MON, "tea", 2, 3),
        (MON, "mug", 8, 3),
        (WED, "tea", 2, 3),
    )
    result = shop.run(MON, WED)
    assert green(result) == [MON, TUE]
    assert "SALES_ALLOW=repeated_rows" in failure(result)
    shop.set(sales_allow="repeated_rows")
    assert shop.run(WED).success


def test_days_cut_by_different_rules_are_never_neighbours(shop, cli):
    export(shop, MON, "order_date,amount", (MON, 1))
    export(shop, TUE, "order_date,amount", (MON, 2), (TUE, 4))
    export(shop, WED, "order_date,amount", (WED, 8))
    shop.run(MON, WED)
    before = shop.totals()
    shop.set(sales_input="Files/in/*.csv")
    assert f"Backfill {MON} to {WED} together" in failure(
        shop.run(MON, force=True)
    )
    assert (
        cli("run", "--from", MON, "--to", WED, SALES_DAYS_PER_RUN="2")[0] == 0
    )
    assert shop.totals() == before == {MON: (3, 2), TUE: (4, 1), WED: (8, 1)}

    shop.set(sales_timezone="Asia/Tokyo")
    assert green(shop.run(TUE, WED)) == []
    shop.set(sales_allow="mixed_cuts")
    assert shop.run(TUE, WED).success


def test_a_feed_has_one_currency_unless_it_lists_several(shop, cli):
    for day, currency in ((MON, "GBP"), (TUE, "EUR"), (WED, "EUR")):
        export(shop, day, "order_date,amount,currency", (day, 10, currency))
    result = shop.run(MON, WED)
    assert green(result) == [TUE, WED]
    assert "SALES_CURRENCIES" in failure(result)
    assert green(shop.run(MON)) == []

    shop.set(sales_currencies="EUR,GBP")
    code, out, _ = cli("run", "--from", MON, "--to", WED)
    assert code == 0
    assert out.split()[-4:] == ["20.00", "EUR,", "10.00", "GBP"]
    assert shop.table("aggregated_sales").sort("date")[
        "currency"
    ].to_list() == [
        "GBP",
        "EUR",
        "EUR",
    ]
    assert shop.statuses(MON)[-1]["total_amount"] is None


def test_a_day_that_leaves_a_rolling_export_stays_as_it_is(shop, tick):
    days = [days_ago(n) for n in range(6, 1, -1)]
    shop.set(
        sales_input="Files/in/last.csv",
        sales_start_date=days[0],
        sales_settle_seconds=0,
    )

    def rolls_to(*rows_by_day):
        rows = (
            (day, 60)
            for day, count in zip(days, rows_by_day, strict=False)
            for _ in range(count)
        )
        export(shop, "last", "order_date,amount", *rows)
        return shop.run(
            days[0], days[len(rows_by_day) - 1], skip_unchanged=True
        )

    assert all(
        rolls_to(*rows).success
        for rows in ((4, 4, 4), (3, 4, 4, 4), (0, 1, 4, 4, 4))
    )
    assert shop.totals() == dict.fromkeys(days, (240, 4))
    assert [row["status"] for row in shop.statuses(days[0])] == [
        "succeeded",
        "kept",
        "kept",
    ]
    assert all(state.is_current for state in shop.feed.states(days).values())

    assert rolls_to(0, 0, 4, 3, 5).success  # a correction inside the export
    assert shop.totals()[days[3]] == (180, 3)


def test_a_correction_to_the_first_day_of_an_export_that_has_not_moved_is_published(
    shop,
):
    shop.set(sales_input="Files/in/all.csv")
    for count in (4, 3):
        export(shop, "all", "order_date,amount", *[(MON, 60)] * count, (TUE, 1))
        assert shop.run(MON, TUE).success
    assert shop.totals()[MON] == (180, 3)


def test_raw_sales_gathers_only_so_many_columns(shop, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_TABLE_COLUMNS", 9)
    for day, column in ((MON, "a"), (TUE, "b"), (WED, "a")):
        export(shop, day, f"order_date,amount,{column}", (day, 1, "x"))
    result = shop.run(MON, WED)
    assert green(result) == [MON, WED]
    assert "SALES_KEEP_COLUMNS" in failure(result)


def test_a_users_own_rules_fail_the_day_that_breaks_them(shop):
    class Plausible(pa.DataFrameModel):
        amount: float = pa.Field(lt=10000)
        note: str = pa.Field(unique=True)

    shop.schema = Plausible
    shop.sell(MON, 1, 2)
    shop.sell(TUE, 1, 10000)
    result = shop.run(MON, TUE)
    found = checks(result)["raw_sales", TUE]
    assert shop.totals() == {MON: (3, 2)}
    assert found.metadata["failing_rows"].value == 1
    assert "less_than(10000)" in found.description
