"""Files of one day that repeat each other, and those that only look alike. A day for each case."""

import random
from datetime import date, timedelta

import pytest

PRICES = {"tea": 2, "cake": 3, "jam": 5, "bun": 1}
HEADER = "order_date,order_id,product,exported_at,amount\n"


def shop(seed, rows):
    return random.Random(seed).choices(list(PRICES), [6, 2, 1, 1], k=rows)


def sold(*products, at=""):
    return [("", product, at, PRICES.get(product, 1)) for product in products]


def orders(amounts, at=""):
    return [(order, "x", at, amount) for order, amount in amounts.items()]


BUSY = shop(1, 300)
NOON = "2026-12-01 12:00"
NIGHT = "2026-12-01 23:00"
REPEATS = {
    "a copy": (sold("tea", "tea"), sold("tea", "tea")),
    "one identical sale": (sold("tea"), sold("tea")),
    "one row longer": (sold(*BUSY), sold(*BUSY, "tea")),
    "one row longer, sorted": (sold(*BUSY), sold(*sorted([*BUSY, "jam"]))),
    "noon and night": (sold(*BUSY[:120], at=NOON), sold(*BUSY, at=NIGHT)),
    "newest first": (sold(*BUSY[180:]), sold(*BUSY)),
    "one-off rows": (sold(*"abcdefghij"), sold(*"zjihgfedcby")),
    "same ids, exported again": (
        orders({1: 5, 2: 7}, NOON),
        orders({1: 5, 2: 7}, NIGHT),
    ),
    "same ids, one corrected": (
        orders({1: 5, 2: 7, 3: 9}),
        orders({1: 5, 2: 7, 3: 8}),
    ),
    "another shop between": (
        orders({1: 5, 2: 7, 3: 9}),
        orders({1: 1, 2: 2, 3: 3}),
        orders({1: 5, 2: 7, 3: 9, 4: 1}),
    ),
    "shifts that overlap": (
        orders({n: n for n in range(50)}),
        orders({n: n for n in range(48, 99)}),
    ),
}
DISTINCT = {
    "quiet shops": (sold("tea", "tea", "cake"), sold("tea", "cake", "jam")),
    "busy shops": tuple(sold(*shop(seed, 300 + seed)) for seed in range(8)),
    "a small shop and a large one": (sold(*shop(2, 40)), sold(*shop(3, 900))),
    "busy shops whose receipts restart": tuple(
        orders(dict(enumerate(random.Random(seed).choices([2, 3], k=200))))
        for seed in range(4)
    ),
    "receipts that restart": (
        orders({1: 5, 2: 7, 3: 9}),
        orders({1: 4, 2: 7, 3: 1}),
    ),
}


def as_files(cases):
    days = {
        name: str(date(2026, 1, 1) + timedelta(n))
        for n, name in enumerate(cases)
    }
    files = {}
    for name, day in days.items():
        for number, rows in enumerate(cases[name]):
            lines = (",".join(map(str, (day, *row))) + "\n" for row in rows)
            files[f"{day} ({number}).csv"] = HEADER + "".join(lines), day
    return files, days


def right_total(files):
    return sum(row[-1] for rows in files for row in rows), sum(map(len, files))


@pytest.fixture(scope="module")
def judged(load):
    files, days = as_files(REPEATS | DISTINCT)
    return load(files), days


@pytest.mark.parametrize("name", REPEATS)
def test_files_that_repeat_each_other_are_refused(judged, name):
    loaded, days = judged
    day = days[name]
    names = f"{day} (0).csv and {day} ({len(REPEATS[name]) - 1}).csv"
    assert loaded.refusal(day).startswith(f"{names} repeat each other")
    assert loaded.refusal(day).endswith("SALES_ALLOW=repeated_rows.")
    assert loaded.summed(day) == {}


@pytest.mark.parametrize("name", DISTINCT)
def test_shops_that_sell_the_same_things_are_added_into_one_file(judged, name):
    loaded, days = judged
    assert loaded.summed(days[name]) == {
        days[name]: right_total(DISTINCT[name])
    }
    assert len(list(loaded.root.glob(f"raw/*/batch_date={days[name]}/*"))) == 1


def test_the_setting_waives_every_such_refusal(load):
    files, days = as_files(REPEATS)
    loaded = load(files, allow=["repeated_rows"])
    for name, day in days.items():
        assert loaded.summed(day) == {day: right_total(REPEATS[name])}


def test_a_copy_saved_in_another_form_is_found_in_a_many_day_input(load):
    first = (
        "order_date,note,amount\n2026-08-20 10:15:30,a,1.50\n2026-08-21,b,2\n"
    )
    second = "amount;order_date;note\n1,5;20/08/2026 10:15;a\n"
    loaded = load(
        {"x.csv": first, "x (1).csv": second}, ["2026-08-20", "2026-08-21"]
    )
    assert "x (1).csv and x.csv repeat each other" in loaded.refusal(
        "2026-08-20"
    )
    assert loaded.summed("2026-08-21") == {"2026-08-21": (2, 1)}


DAY = "2026-08-13"
TILLS = {
    name: (
        "order_date,shop,receipt,amount\n"
        + "".join(f"{DAY},{row}\n" for row in rows),
        DAY,
    )
    for name, rows in {
        "lisbon.csv": [
            "Lisbon,1,10",
            "Lisbon,1,1",
            "Lisbon,2,20",
            "Lisbon,3,30",
        ],
        "madrid.csv": ["Madrid,1,5", "Madrid,2,6"],
    }.items()
}


def test_ids_that_restart_in_each_file_are_refused(load):
    refusal = load(TILLS, order_id_columns=["receipt"]).refusal()
    assert "several columns in SALES_ORDER_ID_COLUMN" in refusal
    assert refusal.endswith("SALES_ALLOW=shared_order_ids.")


@pytest.mark.parametrize(
    ("rules", "count"),
    [
        ({"order_id_columns": ["shop", "receipt"]}, 5),
        ({"order_id_columns": ["source_file", "receipt"]}, 5),
        ({"order_id_columns": ["receipt"], "allow": ["shared_order_ids"]}, 3),
    ],
)
def test_following_the_advice_counts_the_orders(load, rules, count):
    assert load(TILLS, **rules).summed(DAY) == {DAY: (72, count)}


def test_the_file_name_in_the_id_does_not_hide_a_copy(load):
    files = {"a.csv": TILLS["lisbon.csv"], "b.csv": TILLS["lisbon.csv"]}
    assert (
        "repeat each other"
        in load(files, order_id_columns=["source_file", "receipt"]).refusal()
    )


def test_the_parts_of_an_id_cannot_run_together(load):
    rows = ["a|b,c", "a,b|c", "a\\,|c", "ab,", ",ab", ",", " , "]
    content = "shop,receipt,order_date,amount\n" + "".join(
        f"{row},{DAY},1\n" for row in rows
    )
    loaded = load(
        {"a.csv": (content, DAY)}, order_id_columns=["shop", "receipt"]
    )
    assert loaded.summed(DAY) == {DAY: (7, 7)}
    assert loaded.days[DAY].columns == ["shop", "receipt"]
    ids = ["a\\|b|c", "a|b\\|c", "a\\\\|\\|c", "ab|", "|ab", None, None]
    assert loaded.raw(DAY)["order_id"].to_list() == ids


@pytest.mark.parametrize("keep_columns", [None, [], ["note"]])
@pytest.mark.parametrize(
    ("header", "other_header"),
    [
        ("order_id,note", "order_id,note"),
        ("till,note", "till,note"),
        ("till,note", "till,remark"),
    ],
)
def test_a_copy_is_found_whichever_columns_are_kept_or_renamed(
    load, keep_columns, header, other_header
):
    rows = "".join(f"{DAY},{n},item {n},{n}\n" for n in range(1, 6))
    files = {
        name: (f"order_date,{columns},amount\n{rows}", DAY)
        for name, columns in {"a.csv": header, "b.csv": other_header}.items()
    }
    assert (
        "repeat each other" in load(files, keep_columns=keep_columns).refusal()
    )


def exported(numbers, *, ids=True, status="paid", more=0):
    """Each sale has its own minute, product and amount."""
    return [
        f"{f'A{700 + n}' if ids else ''},{DAY} 10:{n:02},item {n},{status},{10 + n * 7 % 40 + more}"
        for n in numbers
    ]


def saved(*exports):
    header = "order_id,order_date,product,status,amount\n"
    return {
        f"{n}.csv": (header + "\n".join(rows), DAY)
        for n, rows in enumerate(exports)
    }


@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("is_appended", [True, False])
@pytest.mark.parametrize(
    ("numbers", "change"),
    [
        (range(29, -1, -1), {"status": "shipped"}),
        ([*range(12), *range(13, 40)], {}),
        (range(20, 50), {"more": 1}),
    ],
    ids=["newest first", "one voided", "overlapping and corrected"],
)
def test_a_second_export_is_found_in_any_order_and_place(
    load, ids, is_appended, numbers, change
):
    first = exported(range(30), ids=ids)
    second = exported(numbers, ids=ids, **change)
    files = saved(first + second) if is_appended else saved(first, second)
    assert "would count twice" in load(files).refusal()


def test_fees_and_refunds_under_an_orders_id_and_time_are_no_repeats(load):
    sales = exported(range(30))
    fees = [row.rsplit(",", 3)[0] + ",shipping,paid,1" for row in sales]
    refunds = [",-".join(row.rsplit(",", 1)) for row in sales]
    total = sum(int(row.rsplit(",", 1)[1]) for row in sales)
    assert load(saved(sales + fees)).summed(DAY) == {DAY: (total + 30, 60)}
    assert load(saved(sales, refunds)).summed(DAY) == {DAY: (0, 60)}


def test_two_stores_in_one_file_are_judged_as_in_two(load):
    rows = [
        f"{n},{DAY},wash,{store},12"
        for store in ("Faro", "Porto")
        for n in range(1, 41)
    ]
    assert load(saved(rows)).summed(DAY) == {DAY: (960, 80)}
    assert load(saved(rows[:40], rows[40:])).summed(DAY) == {DAY: (960, 80)}


def test_an_overlap_is_found_in_a_file_that_is_sorted_by_product(load):
    chance = random.Random(1)
    minutes = [
        (name, n) for name in PRICES for n in range(60) if chance.random() < 0.7
    ]
    rows = [
        f",{DAY} 10:{n:02},{name},paid,{PRICES[name]}" for name, n in minutes
    ]
    refusal = load(saved(rows[:120] + rows[90:])).refusal()
    assert "30 row(s) would count twice" in refusal


def test_a_loaders_own_id_hides_no_copy(load):
    def loaded_as(batch):
        return [
            row.replace("paid", f"raw-{batch}-{n}")
            for n, row in enumerate(exported(range(9)))
        ]

    assert (
        "repeat each other"
        in load(saved(loaded_as("a"), loaded_as("b"))).refusal()
    )


def test_sales_that_stand_twice_in_a_sorted_file_are_found(load):
    rows = exported(range(60))
    assert (
        "15 row(s) would count twice"
        in load(saved(sorted(rows + rows[::4]))).refusal()
    )
    # Some customers buy two of a thing, but then others buy three.
    assert load(saved(sorted(rows + rows[::4] + rows[::20]))).refusal() == ""


def test_no_total_is_promised_where_a_filter_may_hide_a_cancellation(load):
    night = exported(range(5), status="void") + exported(range(5, 40))
    refusal = load(
        saved(exported(range(20)), night), filter="status <> 'void'"
    ).refusal()
    assert "Take the newer file's orders out of the older. If" in refusal


def test_a_short_run_of_few_prices_may_come_again_far_down_a_file(load):
    teas = [
        f",{DAY},tea,paid,{price}"
        for price in random.Random(3).choices([2, 4, 6], k=17)
    ]
    others = [f",{DAY},item {n},paid,{n}" for n in range(40)]
    assert load(saved(others[:20] + teas + teas + others[20:])).refusal() == ""
    assert "17 row(s) would count twice" in load(saved(teas + teas)).refusal()
