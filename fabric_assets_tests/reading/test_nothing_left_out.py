"""Each part of a file is counted, or the day fails and says which part and which setting."""

import io
import json
from decimal import Decimal

import openpyxl
import pytest

DAY = "2026-08-13"
HEADER = ["order_date", "note", "amount"]
SALES = [[DAY, "a", 10.1], [DAY, "b", 20.2]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in SALES]
WHOLE = {DAY: (Decimal("30.30"), 2)}


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    "more",
    [
        [[DAY, "c", 5]],
        [["Datum", "Notiz", "Betrag"], [DAY, "c", "5,00"]],
        [*[[]] * 200, [DAY, "c", 5]],
    ],
    ids=["no header", "another header", "far down"],
)
def test_numbers_on_a_second_sheet_fail_the_day_until_a_sheet_is_named(
    load, more
):
    files = {"a.xlsx": (workbook(Sales=[HEADER, *SALES], More=more), DAY)}
    refusal = load(files).refusal()
    assert "'More'" in refusal
    assert "SALES_SHEET=Sales" in refusal
    assert load(files, sheet="Sales").summed(DAY) == WHOLE


def test_a_cover_of_words_alone_is_passed_over(load):
    content = workbook(
        Cover=[["Daily sales"], ["Confidential"]], Sales=[HEADER, *SALES]
    )
    assert load({"a.xlsx": (content, DAY)}).summed(DAY) == WHOLE


def test_long_ids_that_a_workbook_stores_whole_count_orders(load):
    rows = [[DAY, 4000000000000001, 10.1], [DAY, 4000000000000002, 20.2]]
    content = workbook(Sales=[["order_date", "order_id", "amount"], *rows])
    loaded = load({"a.xlsx": (content, DAY)}, order_id_columns=["order_id"])
    assert loaded.summed(DAY) == WHOLE


@pytest.mark.parametrize(
    ("beside", "field"),
    [
        ({"has_more": True}, "has_more"),
        ({"done": False, "totalSize": 2}, "done"),
        ({"@odata.nextLink": "page2"}, "@odata.nextLink"),
        ({"meta": {"total_pages": 3}}, "meta.total_pages"),
        ({"count": 250}, "count"),
        ({"errors": [{"message": "Throttled"}]}, "errors"),
        ({"status": "error"}, "status"),
        ({"links": [{"rel": "next", "href": "page2"}]}, "links"),
        ({"paging": {"next": {"after": "a1"}}}, "paging.next.after"),
        ({"cursor": "a1"}, "cursor"),
        ({"offset": "itr/rec"}, "offset"),
        ({"timed_out": True}, "timed_out"),
        ({"refunds": [{"on": DAY, "refunded": "-5.00"}]}, "refunds"),
    ],
)
def test_a_reply_that_is_a_page_or_an_error_fails_the_day(load, beside, field):
    files = {"a.json": (json.dumps({"orders": RECORDS, **beside}), DAY)}
    refusal = load(files).refusal()
    assert f"'{field}'" in refusal
    assert "SALES_ALLOW=partial_replies" in refusal
    assert load(files, allow=["partial_replies"]).summed(DAY) == WHOLE


def test_a_reply_that_says_it_is_whole_is_read(load):
    beside = {
        "has_more": False,
        "next": None,
        "count": 2,
        "errors": [],
        "status": "ok",
    }
    content = json.dumps({"orders": RECORDS, **beside})
    assert load({"a.json": (content, DAY)}).summed(DAY) == WHOLE


def test_records_whose_fields_were_renamed_fail_the_day(load):
    renamed = {"created": DAY, "note": "c", "total": 5}
    content = "\n".join(map(json.dumps, [*RECORDS, renamed]))
    refusal = load({"a.jsonl": (content, DAY)}).refusal()
    assert "line 3" in refusal
    assert "renamed" in refusal
    assert "SALES_DERIVED" in refusal


CSV = f"order_date,note,amount\n{DAY},a,10.10\n{DAY},b,20.20\n"


@pytest.mark.parametrize(
    "last_line",
    ["Exported by the till", "Total,,30.30", "Rows,2", "(2 rows affected)"],
)
def test_a_last_line_without_a_number_of_its_own_is_a_note(load, last_line):
    assert load({"a.csv": (f"{CSV}{last_line}\n", DAY)}).summed(DAY) == WHOLE


@pytest.mark.parametrize(
    "last_line",
    [
        "c,5.00",
        ",5.00,",
        "5.00",
        f"c;{DAY};5.00",
        f'"c,{DAY},5.00"',
        "(500 rows affected)",
        "ORA-01555: snapshot too old",
    ],
)
def test_a_last_line_with_a_number_is_no_note(load, last_line):
    assert "line 4" in load({"a.csv": (f"{CSV}{last_line}\n", DAY)}).refusal()


@pytest.mark.parametrize("cut", ["-", "1", "19", "195.", "195.4"])
def test_a_file_that_is_cut_inside_its_last_amount_fails_the_day(load, cut):
    assert (
        "cut-off upload"
        in load({"a.csv": (f"{CSV}{DAY},c,{cut}", DAY)}).refusal()
    )


@pytest.mark.parametrize(
    "amounts",
    [["10.10", "20.20", "195.40"], ["10.1", "20.25", "19"], ["10", "200", "1"]],
)
def test_a_whole_file_needs_no_last_line_end(load, amounts):
    rows = [
        f"{DAY},item {number},{amount}" for number, amount in enumerate(amounts)
    ]
    loaded = load(
        {"a.csv": ("\n".join(["order_date,note,amount", *rows]), DAY)}
    )
    assert loaded.summed(DAY) == {DAY: (sum(map(Decimal, amounts)), 3)}


@pytest.mark.parametrize(
    "beside",
    [
        {"has_more": False, "next_cursor": "a1"},
        {"store": {"employee_count": 40}},
        {"error": {"code": 0, "message": "OK"}},
        {"offset": 0, "customers": [{"name": "Ana", "since": DAY}]},
    ],
)
def test_other_fields_of_a_whole_reply_do_not_fail_the_day(load, beside):
    content = json.dumps({"orders": RECORDS, **beside})
    assert load({"a.json": (content, DAY)}).summed(DAY) == WHOLE


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, [*RECORDS, {"error": "Throttled"}])),
        json.dumps([*RECORDS, {"errors": [{"message": "Throttled"}]}]),
        json.dumps({"orders": [], "errors": [{"message": "Throttled"}]}),
    ],
)
def test_an_error_in_the_place_of_a_record_fails_the_day(load, content):
    assert "tells of an error" in load({"a.json": (content, DAY)}).refusal()


def test_a_field_that_changes_only_its_spelling_stays_one_column(load):
    respelt = {"orderDate": DAY, "note": "b", "Amount": 20.2}
    content = json.dumps([RECORDS[0], respelt])
    assert load({"a.json": (content, DAY)}).summed(DAY) == WHOLE


def test_formulas_without_values_on_a_second_sheet_fail_the_day(load):
    content = workbook(Sales=[HEADER, *SALES], More=[[DAY, "c", "=2*3"]])
    assert "SALES_SHEET=Sales" in load({"a.xlsx": (content, DAY)}).refusal()
