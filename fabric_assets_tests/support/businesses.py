"""Makes up honest businesses' exports of one day, and spoils them as people do."""

import csv
import io
import zlib
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal

PRODUCTS = [
    "Tea",
    "Coffee",
    "Cake",
    "Jam",
    "Bun",
    "Soap",
    "Mug",
    "CUP",
    "PEN",
    "TOP",
    "Oil",
    "Rice",
]
BRANDS = ["Total", "Shell", "Castrol", "Soma", "Galp"]
STORES = ["Faro", "Porto", "Braga", "Evora"]


@dataclass(frozen=True)
class Day:
    day: str
    kind: str
    files: dict  # each name's rows, as dictionaries
    total: Decimal  # the true one
    id_column: str | None = None
    has_times: bool = False
    spoiling: str = ""
    # What a person who knows would do.
    truth: dict = field(default_factory=dict)

    def as_input(self):
        def text(rows):
            lines = csv.writer(content := io.StringIO())
            lines.writerows([list(rows[0]), *(row.values() for row in rows)])
            return content.getvalue()

        return {
            f"{self.day}-{name}.csv": (text(rows), self.day)
            for name, rows in self.files.items()
        }

    @property
    def largest(self):
        return max(self.files.items(), key=lambda item: len(item[1]))


# Columns of codes that are no order's id, each made from the sale's product and price.
CODES = {
    "sku": lambda chance, product, price: (
        f"P{zlib.crc32(product.encode()) % 9000 + 1000}"
    ),
    "loyalty_card": lambda chance, product, price: chance.randint(
        100_000, 999_999
    ),
    "till": lambda chance, product, price: chance.randint(1, 4),
    "cashier_no": lambda chance, product, price: f"E{chance.randint(10, 25)}",
    "postcode": lambda chance, product, price: chance.randint(1000, 9999),
    "Untaxed": lambda chance, product, price: int(price * 80),
    "best_before": lambda chance, product, price: (
        f"2031{chance.randint(10, 12)}15"
    ),
}


def a_day(chance, number, most_rows=100_000, least_rows=1):
    day = str(date(2020, 1, 1) + timedelta(number))
    # Every size, and small ones most, since those are the hardest to judge.
    count = int(
        least_rows * (most_rows / least_rows) ** (chance.random() ** 2.5)
    )
    kind = chance.choice(["kiosk", "chain", "subscriptions", "web shop"])
    has_times = chance.random() < 0.6
    id_column = chance.choice(
        ["order_id", "transaction_id", "Beleg", "ref", "code"]
    )
    if kind in ("kiosk", "chain") and chance.random() < 0.4:
        id_column = None
    names = PRODUCTS + [f"Item {n}" for n in range(chance.choice([0, 30, 300]))]
    if kind == "subscriptions":
        names = ["basic", "pro", "team"]
    prices = {
        name: Decimal(chance.randint(2, 400) * chance.choice([5, 10, 50])) / 100
        for name in names
    }
    first_id = 1 if chance.random() < 0.4 else chance.randint(1000, 90_000)
    extras = {
        "price": chance.random() < 0.5,
        "brand": chance.random() < 0.2,
        "currency": chance.random() < 0.2,
    }

    codes = []
    if not id_column and chance.random() < 0.6:
        codes = chance.sample(list(CODES), chance.randint(1, 3))

    def sales(store, count, first_id):
        seconds = sorted(
            chance.randint(8 * 3600, 22 * 3600) for _ in range(count)
        )
        rows = []
        for serial, second in enumerate(seconds, first_id):
            when = (
                f"{day} {second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}"
                if has_times
                else day
            )
            lines = chance.choice([1, 1, 2, 3]) if kind == "web shop" else 1
            for product in chance.sample(names, lines):
                quantity = (
                    1
                    if kind == "subscriptions"
                    else chance.choice([1, 1, 1, 2, 3])
                )
                row = {id_column: serial} if id_column else {}
                row |= {"order_date": when, "product": product}
                for name in codes:
                    row[name] = CODES[name](
                        chance, product, prices[product] * quantity
                    )
                if kind == "chain":
                    row["store"] = store
                if kind in ("web shop", "subscriptions"):
                    row["email"] = (
                        f"c{(serial * 7919 + first_id) % 99_991}@example.org"
                    )
                if extras["price"]:
                    row |= {"quantity": quantity, "price": prices[product]}
                if extras["brand"]:
                    row["brand"] = chance.choice(BRANDS)
                if extras["currency"]:
                    row["unit"] = "EUR"
                rows.append(row | {"amount": prices[product] * quantity})
        return (
            sorted(rows, key=lambda row: row["product"]) if is_sorted else rows
        )

    is_sorted = kind != "web shop" and chance.random() < 0.25
    stores = STORES[: chance.randint(2, 4)] if kind == "chain" else STORES[:1]
    files = {
        store: sales(
            store,
            max(
                1,
                int(
                    max(least_rows, count * chance.uniform(0.5, 1))
                    / len(stores)
                ),
            ),
            first_id if first_id == 1 else first_id + n * 2_000_000,
        )
        for n, store in enumerate(stores)
    }
    total = sum(row["amount"] for rows in files.values() for row in rows)
    return Day(day, kind, files, total, id_column, has_times)


def _sales(day, rows):
    """The rows of each order together."""
    orders = {}
    for number, row in enumerate(rows):
        orders.setdefault(
            row[day.id_column] if day.id_column else number, []
        ).append(row)
    return list(orders.values())


def _again(change, *, appended=False, part=False, newest_first=False):
    """A second export, in a file of its own or at the end of the first."""

    def spoil(chance, day):
        name, rows = day.largest
        sales = _sales(day, rows)
        # Either ids or times are enough, if the amounts stay and have some variety.
        is_varied = (
            change(rows[0])["amount"] == rows[0]["amount"]
            and day.kind != "subscriptions"
        )
        signs = (
            bool(day.id_column)
            + day.has_times
            + (is_varied and len(sales) >= 36)
        )
        if len(sales) < 12 or signs < 2:
            return None  # it might leave no evidence
        rows = [row | {"status": "paid"} for row in rows]
        low, high = (
            (len(sales) // 3, 2 * len(sales) // 3) if part else (0, len(sales))
        )
        first, second = (
            [r | {"status": "paid"} for s in some for r in s]
            for some in (sales[:high], sales[low:])
        )
        second = list(map(change, second[::-1] if newest_first else second))
        if appended and second[0].keys() != first[0].keys():
            return None
        files = (
            {name: first + second}
            if appended
            else {name: first, f"{name} (1)": second}
        )
        truth = {} if appended or part else {"remove": name}
        total = (
            day.total
            + sum(r["amount"] for r in second)
            - sum(r["amount"] for s in sales[low:] for r in s)
        )
        return replace(day, files=day.files | files, truth=truth, total=total)

    return spoil


def _copied(chance, day):
    name, rows = day.largest
    return replace(
        day, files=day.files | {f"{name} (1)": rows}, truth={"remove": name}
    )


def _total_row(chance, day):
    name, rows = day.largest
    kept = (
        rows[0]
        if chance.random() < 0.3 and not day.id_column
        else dict.fromkeys(rows[0], "")
    )
    total = kept | {
        "order_date": rows[-1]["order_date"],
        "product": chance.choice(["Total", "TOTAL:", "Soma"]),
    }
    total["amount"] = sum(row["amount"] for row in rows)
    rows = [*rows, total] if chance.random() < 0.7 else [total, *rows]
    return replace(
        day, files=day.files | {name: rows}, truth={"setting": "SALES_FILTER"}
    )


def _subtotals(chance, day):
    """A row labelled Total below each block of rows, as a report prints them."""
    name, rows = day.largest
    if len(rows) < 6:
        return None
    size = max(3, len(rows) // chance.choice([2, 10, 1000]))
    with_totals = []
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        total = dict.fromkeys(rows[0], "") | {
            "order_date": block[-1]["order_date"],
            "product": "Total",
            "amount": sum(row["amount"] for row in block),
        }
        with_totals += [*block, total]
    return replace(
        day,
        files=day.files | {name: with_totals},
        truth={"setting": "SALES_FILTER"},
    )


def _order_totals(chance, day):
    name, rows = day.largest
    sales = _sales(day, rows)
    if day.kind != "web shop" or sum(len(lines) > 1 for lines in sales) < 2:
        return None
    rows = [
        row | {"amount": sum(r["amount"] for r in lines)}
        for lines in sales
        for row in lines
    ]
    return replace(
        day, files={name: rows}, truth={"setting": "SALES_AMOUNT_PER"}
    )


def _other_currency(chance, day):
    name, rows = day.largest
    if len(rows) < 2:
        return None
    usual, other = chance.choice(
        [("", "USD"), ("Euro", "US Dollar"), ("EUR", "GBP"), ("", "$")]
    )
    last = len(rows) - 1
    rows = [
        row | {"unit": other if n == last else usual}
        for n, row in enumerate(rows)
    ]
    return replace(day, files=day.files | {name: rows}, total=None)


def _debit_or_credit(chance, day):
    name, rows = day.largest
    if len(day.files) > 1 or len(rows) < 2:
        return None
    column, sale, refund = chance.choice(
        [
            ("Soll/Haben", "H", "S"),
            ("entry", "Credit", "Debit"),
            ("D/C", "C", "D"),
        ]
    )
    rows = [row | {column: sale if n else refund} for n, row in enumerate(rows)]
    truth = {"setting": "SALES_DERIVED", "refund": refund}
    return replace(
        day,
        files={name: rows},
        total=day.total - 2 * rows[0]["amount"],
        truth=truth,
    )


_CHANGES = {
    "with a new column": lambda row: row | {"coupon": "none"},
    "with a later status": lambda row: row | {"status": "shipped"},
    "with corrected amounts": lambda row: row | {"amount": row["amount"] + 1},
    "unchanged": lambda row: row,
}
SPOILINGS = {
    **{
        f"exported again {how}": _again(change)
        for how, change in _CHANGES.items()
    },
    **{
        f"appended {how}": _again(change, appended=True)
        for how, change in _CHANGES.items()
    },
    "overlapping": _again(dict, part=True),
    "overlapping, appended": _again(dict, part=True, appended=True),
    "appended, newest first": _again(dict, appended=True, newest_first=True),
    "copied": _copied,
    "a total row": _total_row,
    "subtotals": _subtotals,
    "order totals": _order_totals,
    "another currency": _other_currency,
    "debit or credit": _debit_or_credit,
}


def spoiled(chance, day):
    """In a way that fits the day. Ways that fit few days are tried more often."""
    while True:
        [name] = chance.choices(
            list(SPOILINGS), [{"order totals": 12}.get(n, 1) for n in SPOILINGS]
        )
        if found := SPOILINGS[name](chance, day):
            return replace(found, spoiling=name)
