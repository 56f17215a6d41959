from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from babel.dates import format_date
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_assets.sales.inputs.files import complete_rules
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.values import amounts, currencies
from fabric_assets.sales.job.values import date_forms as forms
from fabric_assets.sales.job.values.dates import read_dates

DAY = date(2026, 8, 13)
BEFORE = date(2026, 8, 12)


def dates(texts, order=None, date_format=None, column=0):
    rules = complete_rules(
        Rules(date_format=date_format, timezone="Europe/Lisbon"), is_delta=False
    )
    return dict(
        zip(
            texts,
            read_dates(pa.array(list(texts)), order, rules)[column].to_pylist(),
            strict=True,
        )
    )


def test_dates_that_need_no_order():
    expected = dict.fromkeys(
        [
            *(
                "2026-08-13",
                " 2026-08-13 ",
                "2026/08/13",
                "2026.8.13",
                "20260813",
                "2026-Aug-13",
            ),
            *(
                "2026-08-13 23:59:59.999",
                "2026-08-13T00:00",
                "2026-08-13 1:05 PM",
                "20260813T101500",
            ),
            *(
                "13 Aug 2026",
                "13-AUG-26",
                "13AUG2026",
                "August 13, 2026",
                "Aug. 13th, 2026 at 3 pm",
            ),
            *(
                "Thursday, August 13, 2026",
                "Thu, 13 Aug 2026 10:00:00 GMT",
                "２０２６-08-13",
            ),
            *(
                "2026-08-12T23:30:00Z",
                "2026-08-12 23:30:00 UTC",
                "2026-08-12T19:30:00.5-04:00",
            ),
            *(
                "2026-08-14 01:00:00 +0530",
                "Aug 12, 2026 11:30 PM +00",
                "2026-08-13 3:05\u202fa.m.",
            ),
        ],
        DAY,
    )
    expected |= {
        "2026-08-13 12:30 AM +02:00": BEFORE,
        "08/08/2026": date(2026, 8, 8),
    }
    expected |= dict.fromkeys(
        [
            *(
                "",
                "2026",
                "2026-08",
                "2026-02-30",
                "2026-13-01",
                "46247",
                "0001-01-01",
                "today",
            ),
            *("2026-08-13 garbage", "2026-08-13 25:00", "01/08/2026"),
            *("2026-08-13T10:00+99:00", "13 Augx 2026", "Aug 2026"),
        ]
    )
    assert dates(expected) == expected


@pytest.mark.parametrize(
    ("order", "texts", "other_way"),
    [
        (
            forms.DAY_FIRST,
            ["13/08/2026", "13.8.26", "13-08-2026 9:05", "13. 8. 2026"],
            "08/13/2026",
        ),
        (
            forms.MONTH_FIRST,
            ["8/13/2026", "08-13-26", "8/13/26, 11:59:59 PM"],
            "13/08/2026",
        ),
    ],
)
def test_a_date_is_never_read_the_other_way_round(order, texts, other_way):
    expected = {**dict.fromkeys(texts, DAY), other_way: None}
    assert dates(expected, order) == expected


@pytest.mark.parametrize(
    ("date_format", "expected"),
    [
        (
            "%y/%m/%d",
            {
                "26/08/13": DAY,
                "26/08/13 10:00": DAY,
                "2026-08-13": DAY,
                "13/08/2026": None,
            },
        ),
        ("%Y-%d-%m", {"2026-13-08": DAY, "2026-12-08": BEFORE}),
        ("%H.%M %d%m%Y%z", {"23.30 12082026+0000": DAY}),
        ("%d %B %Y %I:%M %p", {"13 August 2026 11:30 PM": DAY}),
    ],
)
def test_a_format_settles_any_order(date_format, expected):
    assert (
        dates(expected, forms.order_of_format(date_format), date_format)
        == expected
    )


AMOUNTS = {
    ".": {
        "1234.5": [
            "1234.50",
            "1,234.50",
            "1 234.5",
            "1'234.50",
            "1’234.50",
            "+1234.5",
            "1.2345E3",
        ],
        "-1234.5": [
            "-$1,234.50",
            "$-1234.5",
            "(1,234.50)",
            "$ (1,234.50)",
            "($1,234.50)",
            "1234.5-",
        ],
        "-5": ["−5", "–5.00 €", "USD -5", "5.00- EUR", "-5."],
        "1234567.89": [
            "12,34,567.89",
            "₹12,34,567.89",
            "US$1,234,567.89",
            "1,234,567.89 usd",
        ],
        "0": ["-", " $-   ", "—", "0.0000004"],
        "0.000001": ["0.0000005", "1e-6"],
        "-0.000001": ["-0.0000005"],
        "0.5": [".5", "０.５"],
        None: [
            *(
                "",
                "NaN",
                "Infinity",
                "-inf",
                "1e30",
                "1000000000000",
                "1e999999999",
                "#N/A",
                "$",
            ),
            *(
                "1,23",
                "1,2345.00",
                "1.2.3",
                "12 kg",
                "5 PCS",
                "about 5",
                "--5",
                "(-5)",
                "(5",
                "5%",
            ),
            *("1 2", "0x10", "1d", "50¢", "12.-", "0,123"),
        ],
    },
    ",": {
        "1234.5": [
            "1234,5",
            "1.234,50 €",
            "1\u00a0234,50\u00a0zł",
            "R$ 1.234,50",
            "kr. 1.234,50",
        ],
        "1250": ["1.250"],
        None: ["12.5", "1,234.50", "12,-"],
    },
    None: {"1250": ["1250", "1 250", "$1250"], None: ["1.250", "1,250", "1.5"]},
}


@pytest.mark.parametrize("mark", AMOUNTS)
def test_amounts(mark):
    expected = {
        t: value and Decimal(value)
        for value, texts in AMOUNTS[mark].items()
        for t in texts
    }
    found = amounts.read_amounts(pa.array(list(expected)), mark)[0].to_pylist()
    assert dict(zip(expected, found, strict=True)) == expected


@pytest.mark.parametrize(
    ("written", "conflict"),
    [
        (["€", "EUR", "eur"], False),
        (["$", "US$"], False),
        (["$ USD", "$ CAD"], True),
        (["€", "£"], True),
    ],
)
def test_currencies_conflict_unless_one_fits_all(written, conflict):
    assert bool(currencies.conflicting(written)) == conflict


def test_each_month_is_read_as_its_locale_writes_it():
    expected = {
        format_date(day, width, locale): day
        for locale in ("es", "es_MX", "pt", "pt_PT", "fr", "de", "de_AT", "it")
        for width in ("d MMM y", "dd-MMM-yy", "long", "full")
        for day in (date(2026, month, 13) for month in range(1, 13))
    }
    expected |= dict.fromkeys(
        [
            *(
                "13 de agosto de 2026 a las 9:15",
                "jeudi 13 août 2026 à 09:15",
                "13 AOUT 2026",
            ),
            *(
                "13. August 2026 um 9:15 Uhr",
                "13 ago 2026 11:20:00 p. m.",
                "ago. 13, 2026",
            ),
            *("qui., 13/08/2026", "Thursday, August 13th, 2026 at 3 PM"),
        ],
        DAY,
    )
    expected |= {
        "1er août 2026": date(2026, 8, 1),
        "1.º de agosto de 2026": date(2026, 8, 1),
    }
    expected |= {
        "mar 13, 2026": date(2026, 3, 13),
        "mar, 11 ago 2026": date(2026, 8, 11),
    }
    expected |= {"13 jui 2026": None, "13 agosto": None}
    assert dates(expected, forms.DAY_FIRST) == expected


def test_a_zone_name_is_refused_only_if_its_meanings_differ_on_the_date():
    texts = [
        "12 16:30 PDT",
        "14 00:30 CEST",
        "12 16:30 GMT-7",
        "13 00:30 BST",
        "13 12:00 CST",
    ]
    expected = {f"2026-08-{text}": DAY for text in texts}
    expected |= {
        "2026-08-13 03:00 CST": None,
        "2026-08-13 10:00": DAY,
        "2026-08-13 10:00Z": DAY,
    }
    assert dates(expected) == expected
    found = dates(expected, column=2)
    assert [
        text for text, fault in found.items() if fault == "unclear_zone"
    ] == ["2026-08-13 03:00 CST"]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.text("0159.,-() €e", max_size=9)),
    st.sampled_from([".", ",", None]),
)
def test_a_column_of_amounts_reads_as_each_does_alone(texts, mark):
    alone = [amounts._rounded(text, mark, amounts.MONEY) for text in texts]
    assert (
        amounts.read_amounts(pa.array(texts, pa.string()), mark)[0].to_pylist()
        == alone
    )


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.datetimes(
        datetime.fromisoformat("1970-01-01"),
        datetime.fromisoformat("2100-01-01"),
    ),
    st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%S.%fZ",
            "%d/%m/%Y %I:%M:%S.%f %p +00:00",
            "%Y%m%dT%H%M%S.%f+00:00",
        ]
    ),
)
def test_a_time_keeps_its_minutes_and_seconds(moment, form):
    [found] = dates([moment.strftime(form)], forms.DAY_FIRST, column=1).values()
    assert found == moment.replace(tzinfo=UTC)
