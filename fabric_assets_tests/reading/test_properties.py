"""Random sales, saved in random mixes of the accepted forms, give their exact totals back."""

import csv
import gzip
import io
import json
import os
import re
from datetime import date, timedelta
from decimal import Decimal

from babel.dates import format_date
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

DATE_FORMS = [
    "%Y-%m-%d",
    "%Y-%m-%dT10:15:00",
    "%Y/%m/%d",
    "%d %b %Y",
    "%B %d, %Y 3:05 PM",
]
ORDERED_FORMS = ["%d/%m/%Y", "%d.%m.%y", "%m/%d/%Y", "%m-%d-%y 11:59 PM"]
NEGATIVES = ["-{}", "−{}", "({})", "{}-"]
FILES_PER_RUN = 6


@st.composite
def export(draw, month):
    """A file, its totals, and the settings that it may fairly ask for."""
    pick = lambda *options: draw(st.sampled_from(options))  # noqa: E731
    date_form = pick(*DATE_FORMS, *ORDERED_FORMS)
    negative = pick(*NEGATIVES)
    mark = pick(".", ",")
    places = pick(0, 2, 2, 3)
    currency = pick("{}", "{}", "${}", "{} €", "CHF {}")
    group = pick("", "," if mark == "." else ".", "\u00a0", "'")

    def money(amount):
        digits = f"{abs(amount):,.{places}f}".translate(
            {ord(","): group, ord("."): mark}
        )
        return (negative if amount < 0 else "{}").format(
            currency.format(digits)
        )

    sale = st.tuples(
        st.integers(0, 27).map(
            lambda days: date(2026, month, 1) + timedelta(days)
        ),
        st.integers(-(10**7), 10**9).map(
            lambda units: Decimal(units).scaleb(-places)
        ),
        st.text("ab é,;|\t\"'\\#\n", max_size=8),
    )
    sales = draw(st.lists(sale, min_size=1, max_size=8))
    header = [
        pick("order_date", "Order Date", "ORDERDATE "),
        pick("amount", " Amount"),
        f"note{month}",
    ]
    rows = [
        header,
        *(
            [day.strftime(date_form), money(amount), note]
            for day, amount, note in sales
        ),
    ]
    rows.insert(draw(st.integers(2, len(rows))), pick(header, ["", "", ""]))
    written = [amount for _, amount, _ in sales]
    if draw(st.booleans()):
        written.append(sum(written))
        rows.append(["Total", money(written[-1]), ""])

    order = draw(st.permutations(range(3)))
    delimiter = pick(",", ";", "\t", "|")
    quoting = pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    spare = pick([], [""])
    text = pick("", "\ufeff") + pick(
        "", "Sales report\n\n", f"sep={delimiter}\n"
    )
    for row in rows:
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(
            [row[i] for i in order] + spare
        )
        text += line.getvalue().removesuffix("\r\n") + pick("\n", "\r\n", "\r")

    totals = {}
    for day, amount, _ in sales:
        total, orders = totals.get(str(day), (0, 0))
        totals[str(day)] = total + amount, orders + 1
    days = {day.day for day, _, _ in sales}
    doubts = set()
    if date_form in ORDERED_FORMS and max(days) <= 12 and days != {month}:
        doubts.add("SALES_DATE_FORMAT")
    sizes = [abs(amount) for amount in written]
    if places == 3 and all(1 <= size < 1000 for size in sizes):
        doubts.add("SALES_DECIMAL_MARK")
    if places == 0 and group in (".", ",") and 1000 <= max(sizes) < 10**6:
        doubts.add("SALES_DECIMAL_MARK")
    return pick(bytes, bytes, gzip.compress)(text.encode()), totals, doubts


SEED = seed(int(os.environ.get("TEST_SEED", "1")))
EXAMPLES = settings(
    max_examples=int(os.environ.get("TEST_EXAMPLES", "8")),
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would take a Spark run for each step
    suppress_health_check=list(HealthCheck),
)


@SEED
@EXAMPLES
@given(st.tuples(*(export(month) for month in range(1, FILES_PER_RUN + 1))))
def test_any_mix_of_forms_gives_exact_totals_or_a_justified_refusal(
    load, exports
):
    loaded = load(
        {f"{n}.csv": content for n, (content, _, _) in enumerate(exports)},
        task="preview",
    )
    for number, (content, totals, doubts) in enumerate(exports):
        report = loaded.files[f"{number}.csv"]
        if doubts:
            assert any(
                setting in (report.problem or {}).get("message", "")
                for setting in doubts
            ), content
        else:
            assert report.problem is None, content
            assert report.reject_samples == [], content
            assert {day: loaded.totals.get(day) for day in totals} == totals, (
                content
            )
            assert report.rows == sum(orders for _, orders in totals.values())


ZONE = "America/New_York"
DATES = {
    "iso": str,
    "offset": lambda day: f"{day} 22:30:00 -0400",
    "zone name": lambda day: f"{day:%b %d, %Y} 10:30:00 PM EDT",
    "serial": lambda day: str((day - date(1899, 12, 30)).days),
    "p. m.": lambda day: f"{day:%d/%m/%Y} 8:30:00 p.\u00a0m.",
    **{
        locale: lambda day, locale=locale: format_date(day, "long", locale)
        for locale in ("es", "pt", "fr", "de", "it")
    },
}
AMOUNTS = {
    "plain": "{}.00".format,
    "dash": "{},-".format,
    "credit": lambda units: f"{abs(units)}.00 {'CR' if units < 0 else 'DR'}",
}


@st.composite
def platform_export(draw):
    """A file of orders that span lines, and its totals."""
    pick = lambda *options: draw(st.sampled_from(options))  # noqa: E731
    write_date = DATES[pick(*DATES)]
    write_amount = AMOUNTS[pick("plain", *AMOUNTS)]
    stated = pick(
        "on each line", "first line", "first line with the date", "repeated"
    )
    quote = pick('""', '\\"')
    currency = pick("EUR", "usd")
    order = st.tuples(
        st.integers(13, 15),
        st.integers(-99, 999).filter(bool),
        st.integers(2, 3),
    )
    lines = ["Order;Date;Item;Cost;Divisa;Total"]
    totals = {}
    for number, (day, units, count) in enumerate(
        draw(st.lists(order, min_size=2, max_size=5))
    ):
        day = date(2026, 8, day)
        total = units
        for line in range(count):
            when = write_date(day)
            amount = write_amount(units)
            if line and stated == "on each line":
                amount = write_amount(units + 1000)
                total = total + units + 1000
            elif line and stated != "repeated":
                when = "" if "date" in stated else when
                amount = ""
            lines.append(
                f'#{number};{when};"{line}7{quote}; tv";{line}.5;{currency};{amount}'
            )
        before = totals.get(str(day), (0, 0))
        totals[str(day)] = before[0] + total, before[1] + 1
    return "\n".join([*lines, ""]), totals


def advised(refusal):
    """The first setting that a refusal gives."""
    if found := re.search(r"SALES_DERIVED=(\{.*?\"\})", refusal):
        return "SALES_DERIVED", found[1]
    if "Set SALES_TIMEZONE" in refusal:
        return "SALES_TIMEZONE", ZONE
    return re.search(r"[Ss]et (SALES_\w+)=(\w+)", refusal).groups()


@SEED
@EXAMPLES
@given(platform_export())
def test_following_each_refusals_advice_leads_to_the_right_total(
    with_settings, tmp_path, export
):
    (content, totals) = export
    path = tmp_path / "orders.csv"
    path.write_text(content)
    chosen = {"SALES_DATE_COLUMN": "Date", "SALES_AMOUNT_COLUMN": "Total"}
    chosen["SALES_ORDER_ID_COLUMN"] = "Order"
    while refusal := (
        found := with_settings(path, chosen, sorted(totals))
    ).refusal():
        assert re.search(r"[Ss]et SALES_\w+[= ]", refusal), (refusal, content)
        name, value = advised(refusal)
        if name == "SALES_DERIVED":
            value = json.dumps(
                json.loads(chosen.get(name, "{}")) | json.loads(value)
            )
        assert chosen.get(name) != value, (
            refusal,
            content,
        )  # it has just failed
        chosen[name] = value
    assert found.by_date() == totals, (chosen, content)
