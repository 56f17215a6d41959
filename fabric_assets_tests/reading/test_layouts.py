"""Many files go through one run, a day each, so each case also shows that it stands alone."""

import gzip
import io
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

HEADER = "order_date,note,amount\n"
# More than the head that is looked at.
FILLER = ("{d},filler" + "." * 100 + ",0\n") * 1_200
READABLE = {
    "tabs": "order_date\tnote\tamount\n{d}\ta, b\t10.10\n{d}\t\t20.20\n",
    "pipes and bare CR": 'order_date|note|amount\r{d}|"a|b"|10.10\r{d}|b|20.20\r',
    "sep line": "sep=;\r\norder_date;amount\r\n{d};10,10\r\n{d};20,20",
    "title rows": 'Sales, "all shops\nExported:,2026-01-01\n\n'
    + HEADER
    + "{d},a,10.10\n{d},b,20.20\n",
    "padded": 'order_date, note, amount\n{d}, "a, b", 10.10\n{d}, b, 20.20\n',
    "all quoted": '\ufeff"order_date","note","amount"\n'
    '"{d}","","10.10"\n"","",""\n"{d}","b","20.20"\n',
    "header with a line break": '"Order\nDate",AMOUNT\n{d},10.10\n{d},20.20\n',
    "trailing commas on every row": HEADER + "{d},a,10.10,,\n{d},b,20.20,,\n",
    "trailing comma on one row": HEADER + '{d},"a",10.10,\n{d},b,20.20\n',
    "empty last fields left off": "order_date,amount,note\n{d},10.10\n{d},20.20,b\n",
    "repeated amount column": "order_date,amount,Amount\n{d},10.10,10.10\n{d},20.20,20.20\n",
    "second header, with BOM": HEADER
    + "{d},a,10.10\n  \n\ufeffOrder Date,Note,Amount\n{d},b,20.20\n\x1a",
    "comment mark": "note,order_date,amount\n#1,{d},10.10\n#2,{d},20.20\n",
    "line breaks and inch marks": HEADER
    + '{d},27" tv,10.10\r\n{d},"a\r\n\r\n""b""\n",20.20\n',
    "a row quoted in a note": HEADER
    + '{d},"was:\n{d},x,99\nend",10.10\n{d},b,20.20\n',
    "footer without a label": HEADER
    + "{d},a,10.10\n{d},b,20.20\n,,30.30\n,,\n",
    "footer labelled in another column": HEADER
    + "{d},a,10.10\n{d},b,20.20\n,Grand total,30.30",
    "short footer": HEADER + "{d},a,10.10\n{d},b,20.20\nTotal:,30.30\n",
    "a shop called Total": HEADER + "{d},a,25.30\n{d},Total,5\n",
    "line break after the head": HEADER
    + FILLER
    + '{d},"a\nb",10.10\n{d},b,20.20\n',
    "a row quoted in a note after the head": HEADER
    + FILLER
    + '{d},"was:\n{d},x,99\nend",10.10\n{d},b,20.20\n',
    "line break after an inch mark": "size,note,order_date,amount\n"
    + ("1,filler" + "." * 100 + ",{d},0\n") * 1_200
    + '5" nail,"a, b, c\nd",{d},10.10\n1,b,{d},20.20\n',
    "other forms after the head": HEADER
    + FILLER
    + '{d:%d %b %Y},a,"€10,10"\n{d},b,"20,20 €"\n',
}
REFUSED = {
    "workbook": (b"PK\x03\x04\x14\x00", "cut-off zip archive or workbook"),
    "error page": (
        "<!DOCTYPE html><html><title>403 Forbidden</title>",
        "HTML page titled '403",
    ),
    "blank": ("\ufeff\r\n", "is blank"),
    "missing column": (
        "Date;Total\n{d};1\n",
        "found 'Date', 'Total'. Check SALES_DATE_COLUMN and",
    ),
    "no header": ("{d},a,10.10\n", "SALES_COLUMNS"),
    "sorted with its header": (
        "{d},a,10.10\n" + HEADER + "{d},b,1\n",
        "sales above its header",
    ),
    "utf-16": (
        (HEADER + "2026-01-01,a,1\n").encode("utf-16"),
        "SALES_ENCODING",
    ),
    "bad byte after the head": (
        HEADER + FILLER + "{d},caf\udce9,1\n",
        "SALES_ENCODING",
    ),
    "bad byte alone on a line": (
        HEADER + FILLER + "\udca0\udce9\n",
        "SALES_ENCODING",
    ),
    "cut-off gzip": (gzip.compress(HEADER.encode() * 99)[:-9], "cut-off gzip"),
    "cut-off Parquet": (b"PAR1\x15\x04 and no more", "cut-off Parquet"),
    "damaged Parquet": (
        b"PAR1\x15" + b"\xff" * 40 + b"\x10\0\0\0PAR1",
        "damaged Parquet",
    ),
    "cut off in the amount": (
        "order_date,amount,note\n{d},10.10,a\n{d},20.2",
        "middle of a row",
    ),
    "two stray quotes": (
        'order_date,amount,note\n{d},1,"box\n{d},2,b\n{d},3,27"\n',
        "not closed",
    ),
    "two unclosed quotes": (
        HEADER + '{d},"a,1\n{d},b,2\n{d},"c,3\n{d},d,4\n',
        "not closed",
    ),
    "unclosed quote in a long file": (
        HEADER + '{d},"a,1\n' + FILLER,
        "not closed",
    ),
    "text after a quote": (
        HEADER + '{d},"27" tv",1\n',
        "follows a closing quote",
    ),
    "split number, empty note": (
        "order_date,amount,note\n{d},5,a\n{d},1,010.10,\n",
        "more fields",
    ),
    "split number, unnamed column": (
        "order_date,amount,\n{d},5\n{d},1,010.10\n",
        "more fields",
    ),
    "split number, saved again": (
        "order_date,amount,\n{d},5,\n{d},1,250.5\n",
        "more fields",
    ),
    "field lost before the amount": (
        "order_date,n,amount,tax\n{d},1,5,1\n{d},5,1\n",
        "fewer fields",
    ),
    "repeated columns differ": (
        "order_date,amount,amount\n{d},1,2\n",
        "same name",
    ),
    "footer that does not add up": (
        HEADER + "{d},a,10.10\nTotal,,30.30\n",
        "'Total'",
    ),
    "dated footer that does not add up": (
        HEADER + "{d},a,1\n{d},b,2\n{d},Total,4\n",
        "in 'note'",
    ),
    "footer with a date": (
        HEADER + FILLER + "{d},a,10.10\n{d},b,20.20\n{d},TOTAL:,30.30\n",
        "for a total of 30.30, set SALES_FILTER",
    ),
    "total in the middle": (
        HEADER
        + FILLER
        + "{d},a,10.10\n{d},b,20.20\n{d},Total,30.30\n"
        + FILLER,
        "for a total of 30.30, set SALES_FILTER",
    ),
    "total on top": (
        HEADER + "{d},Grand total,30.30\n{d},a,10.10\n{d},b,20.20\n",
        "for a total of 30.30, set SALES_FILTER",
    ),
    "dated subtotals": (
        HEADER
        + "{d},a,1\n{d},Subtotal,1\n{d},b,2\n{d},Subtotal,2\n{d},Total,3\n",
        "3 row(s) labelled as a total",
    ),
    "undated sale that is not last": (
        HEADER + ",a,10.10\n{d},b,10.10\n",
        "unreadable date",
    ),
    "two currencies": (
        HEADER + "{d},a,€10.10\n{d},b,£20.20\n",
        "different currencies",
    ),
    "currency column": (
        "order_date,amount,Currency\n{d},1,EUR\n{d},2,USD\n",
        "EUR, USD",
    ),
    "two decimal marks": (
        "order_date;amount\n{d};1,5\n{d};2.5\n",
        "SALES_DECIMAL_MARK",
    ),
    "ambiguous amount after the head": (
        HEADER + FILLER + "{d},a,1.250\n",
        "SALES_DECIMAL_MARK",
    ),
    "two date orders": (
        HEADER + "13/08/2026,a,1\n08/14/2026,b,1\n",
        "SALES_DATE_FORMAT",
    ),
    "too many columns": (HEADER[:-1] + ",x" * 1000 + "\n", "limit is 1,000"),
    "endless first line": ("x" * 200_000, "limit of 128 KiB"),
    "endless row": (
        HEADER + "{d},a,1\n{d}," + "x" * 1_100_000 + ",1\n",
        "limit of 1 MiB",
    ),
}


def as_days(contents):
    days = {
        name: date(2026, 1, 1) + timedelta(n) for n, name in enumerate(contents)
    }

    def fill(content, day):
        if isinstance(content, bytes):
            return content
        return content.format(d=day).encode("utf-8", "surrogateescape")

    return {
        f"{n}.csv": (fill(contents[n], day), str(day))
        for n, day in days.items()
    }, days


@pytest.fixture(scope="module")
def run_of(load):
    """The run and the day of a case."""
    files, days = as_days(
        READABLE | {name: content for name, (content, _) in REFUSED.items()}
    )
    loaded = load(files)
    return lambda name: (loaded, str(days[name]))


@pytest.mark.parametrize("name", READABLE)
def test_layout_is_read(run_of, name):
    loaded, day = run_of(name)
    assert loaded.refusal(day) == ""
    assert loaded.summed(day) == {
        day: (Decimal("30.30"), 2 + READABLE[name].count("filler"))
    }


@pytest.mark.parametrize("name", REFUSED)
def test_file_is_refused_with_its_name_and_cause(run_of, name):
    loaded, day = run_of(name)
    refusal = loaded.refusal(day)
    assert f"{name}.csv" in refusal
    assert REFUSED[name][1] in refusal
    assert loaded.summed(day) == {}


def test_quoted_text_arrives_whole(run_of):
    loaded, day = run_of("line breaks and inch marks")
    notes = loaded.raw(day).sort("amount")["note"]
    assert notes.to_list() == ['27" tv', 'a\n\n"b"\n']


DAY = "2026-08-13"


def test_files_of_any_name_are_each_read_by_their_own_header(load):
    names = [
        "a [1] {x}*.csv",
        "São João (2)/b+c%20#?.csv",
        "_c.csv",
        ".d.csv",
        "e 10:30.csv",
        "f.gz",
    ]
    files = {
        name: (f"{HEADER}{DAY},{n},1\n", DAY) for n, name in enumerate(names)
    }
    files["swapped.csv"] = (f"amount;order_date\n10;{DAY}\n", DAY)
    files["packed.CSV.GZ"] = (
        gzip.compress(f"{HEADER}{DAY},z,100\n".encode()),
        DAY,
    )
    loaded = load(files)
    assert loaded.summed(DAY) == {DAY: (116, 8)}
    assert set(loaded.raw(DAY)["source_file"]) == set(files)


def test_other_columns_get_distinct_snake_case_names(load):
    header = ",OrderDate,Qty,Unit Price,amount,Batch Date,Descrição,x.y,X Y,CustomerID,Order ID,a`b"
    rules = {
        "date_column": "order date",
        "amount_columns": ["qty", "UNIT_PRICE"],
    }
    loaded = load(
        {"a.csv": (f"{header}\n0,{DAY},3,0.3333335,9,b, é ,1,2,c,o1,t\n", DAY)},
        **rules,
    )
    [row] = loaded.raw(DAY).to_dicts()
    assert row == {
        **{
            "order_date": date(2026, 8, 13),
            "amount": Decimal("1.000001"),
            "order_id": "o1",
        },
        **{
            "source_file": "a.csv",
            "column_1": "0",
            "qty": "3",
            "unit_price": "0.3333335",
        },
        **{
            "amount_2": "9",
            "batch_date_2": "b",
            "descricao": " é ",
            "x_y": "1",
            "x_y_2": "2",
        },
        **{
            "customer_id": "c",
            "a_b": "t",
            "sale_time": None,
            "sale_units": 3,
            "sale_currency": None,
        },
    }


def test_columns_that_are_not_kept_reach_no_file(load):
    content = f"order_date,amount,E-mail,Shop Name,order_id\n{DAY},1,ana@example.org,Faro,o1\n"
    loaded = load({"a.csv": (content, DAY)}, keep_columns=["shop_name"])
    assert loaded.days[DAY].columns == ["shop_name"]
    assert "ana@" not in loaded.raw(DAY).write_json()
    assert loaded.raw(DAY)["order_id"].to_list() == [None]


def test_with_quantity_and_price_only_a_labelled_footer_is_left_out(read):
    content = f"item,order_date,n,price\ntea,{DAY},2,3\n"
    rules = {"amount_columns": ["n", "price"]}
    footer = read(content + "Total,,2,\n", **rules)
    assert footer.refusal() == ""
    assert footer.totals == {DAY: (6, 1)}
    assert (
        "unreadable date"
        in read(content + "Total Care,,2,4\n", **rules).refusal()
    )


def test_the_date_of_a_footer_covers_no_day(load):
    content = f"{HEADER}2026-08-01,a,1\n2026-08-01,b,2\nTotal 2026-08-03,,3\n"
    days = load(
        {"all.csv": content}, ["2026-08-01", "2026-08-02", "2026-08-03"]
    ).days
    assert [(day.rows, day.covered) for day in days.values()] == [
        (2, True),
        (0, False),
        (0, False),
    ]


def test_rows_that_may_be_totals_are_settled_by_a_filter_or_allowed(load):
    files = {"a.csv": (f"{HEADER}{DAY},tea,20\n{DAY},Total,20\n", DAY)}
    assert re.search(
        "SALES_FILTER.*SALES_ALLOW=total_rows.$", load(files).refusal()
    )
    assert load(files, filter="note <> 'Total'").summed(DAY) == {DAY: (20, 1)}
    assert load(files, allow=["total_rows"]).summed(DAY) == {DAY: (40, 2)}


@pytest.mark.parametrize(
    "rules", [{"max_rejected": 0.5}, {"filter": "status = 'paid'"}]
)
def test_joined_exports_with_other_columns_are_refused_whatever_is_allowed(
    read, rules
):
    first = f"order_date,status,amount,n\n{DAY},paid,10,1\n"
    second = f"Order Date,status,n,Amount\n{DAY},paid,2,20\n"
    assert "second header" in read(first + second, **rules).refusal()


def test_the_currency_column_can_be_named_or_turned_off(read):
    content = (
        f"order_date,amount,currency,Moeda\n{DAY},1,EUR,EUR\n{DAY},2,USD,BRL\n"
    )
    assert "BRL, EUR" in read(content, currency_column="moeda").refusal()
    assert (
        "SALES_CURRENCY_COLUMN"
        in read(content, currency_column="moeada").refusal()
    )
    converted = read(content, currency_column="none")
    assert converted.refusal() == ""
    assert converted.totals == {DAY: (3, 2)}


def test_a_file_without_a_header_takes_the_named_columns(read):
    found = read(
        f"{DAY};a,b;10,10\n{DAY};c;20,20\n",
        columns=["order_date", "note", "amount"],
    )
    assert found.totals == {DAY: (Decimal("30.30"), 2)}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac-roman"])
def test_a_declared_encoding_keeps_accents(load, encoding):
    content = f"{HEADER}{DAY},Pão de açúcar,1\r\n".encode(encoding)
    assert (
        load({"a.csv": (content, DAY)}, encoding=encoding).raw(DAY)["note"][0]
        == "Pão de açúcar"
    )


def test_bytes_outside_a_declared_encoding_are_refused(read):
    assert (
        "SALES_ENCODING"
        in read(
            HEADER.encode() + b"2026-08-13,\x81,1\n", encoding="cp1252"
        ).refusal()
    )


def parquet(**columns):
    buffer = io.BytesIO()
    pl.DataFrame(columns).write_parquet(buffer)
    return buffer.getvalue(), DAY


def test_parquet_is_read_by_its_types(load):
    late = datetime(2026, 8, 13, 23, 30)  # noqa: DTZ001
    eve = datetime(2026, 8, 12, 23, 30, tzinfo=UTC)
    files = {
        "typed.parquet": parquet(
            order_date=[date(2026, 8, 13)], amount=[Decimal("1.250")]
        ),
        "instant.parquet": parquet(
            **{"Order Date": [eve], "amount": [10.125], "a.b": [[1]]}
        ),
        "nanos.parquet": parquet(
            order_date=pl.Series([late], dtype=pl.Datetime("ns")), amount=[100]
        ),
        "total.parquet": parquet(
            order_date=[DAY] * 3, x=["a", "b", "c"], amount=[1000, 2000, 0]
        ),
        "text.parquet": parquet(order_date=["13/08/2026"], amount=["1.000,50"]),
    }
    loaded = load(files, timezone="Europe/Lisbon")
    assert loaded.summed(DAY) == {DAY: (Decimal("4111.875"), 7)}, (
        loaded.refusal()
    )


@pytest.mark.parametrize("plain_rows", [0, 400])
def test_a_large_file_with_line_breaks_survives_being_split(load, plain_rows):
    rows = 600
    note = "\n".join(["x" * 40] * 20)
    content = (
        HEADER
        + f"{DAY},a,1\n" * plain_rows
        + f'{DAY},"{note}",1\n{DAY},b,1\n' * rows
    )
    loaded = load({"a.csv": (content, DAY)}, piece_bytes=50_000)
    count = plain_rows + 2 * rows
    assert loaded.summed(DAY) == {DAY: (count, count)}
    assert set(loaded.raw(DAY)["note"]) - {"a"} == {note, "b"}


def test_a_late_discovery_leaves_no_row_of_the_first_pass(load):
    days = [f"2026-08-{n}" for n in (20, 21, 22)]
    usual = HEADER + FILLER + "{d},a,x\n{d},b,1\n"
    # The second day is settled by a second write, and the third day by a third.
    texts = [
        usual,
        usual + "{d},c,2.0\n",
        usual + '{d},"was:\n{d},x,99\nend",3\n',
    ]
    files = {
        f"{d}.csv": (text.format(d=d), d)
        for d, text in zip(days, texts, strict=True)
    }
    loaded = load(files, max_rejected=0.1)
    assert [loaded.summed(day)[day] for day in days] == [
        (1, 1201),
        (3, 1202),
        (4, 1202),
    ]
    assert [
        (row["date"], row["text"][-1])
        for row in sorted(loaded.rejects(), key=str)
    ] == [(day, "x") for day in days]
