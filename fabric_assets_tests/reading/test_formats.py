"""Workbooks, archives, JSON, and the public test data's `formats/` and `columns/`."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from datetime import date
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
import xlwt

from fabric_assets_tests.support import delta_tables

CORPUS = Path(os.environ.get("SALES_CORPUS_DIR", "/nowhere"))
CASES = [
    case | {"file": f"{folder}/{case['file']}"}
    for folder in ("formats", "columns")
    if (CORPUS / folder).is_dir()
    for case in json.loads((CORPUS / folder / "cases.json").read_text())
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_a_case_gives_its_totals_or_its_refusal(with_settings, case):
    days = ["2025-12-31", "2026-08-13", "2026-08-14"]
    found = with_settings(CORPUS / case["file"], case.get("settings", {}), days)
    if refusal := found.refusal():
        assert "refusal_mentions" in case, refusal
        for words in case["refusal_mentions"]:
            assert words in refusal
    else:
        wanted = case["totals"].items()
        assert found.by_date() == {
            d: (Decimal(t["total_amount"]), t["orders"]) for d, t in wanted
        }


DAY = "2026-08-13"
HEADER = ["order_date", "note", "amount"]
DATE = date(2026, 8, 13)
CSV = f"order_date,note,amount\n{DAY},a,10.10\n{DAY},b,20.20\n"


def workbook(*rows, formats=(), merge=None, more_sheets=0):
    book = openpyxl.Workbook()
    for sheet in (
        book.active,
        *(book.create_sheet() for _ in range(more_sheets)),
    ):
        for row in (["Sales"], HEADER, *rows):
            sheet.append(row)
    for number, form in enumerate(formats, 3):
        book.active.cell(number, 3).number_format = form
    if merge:
        book.active.merge_cells(merge)
    book.save(content := io.BytesIO())
    return content.getvalue()


def old_workbook():
    sheet = (book := xlwt.Workbook()).add_sheet("Sales")
    for r, row in enumerate([HEADER, [DATE, "a", 10.1], [DATE, "b", 20.2]]):
        for c, value in enumerate(row):
            sheet.write(
                r,
                c,
                value,
                xlwt.easyxf(
                    num_format_str="D-M-YY" if value is DATE else "0.0"
                ),
            )
    book.save(content := io.BytesIO())
    return content.getvalue()


def zipped(members):
    with zipfile.ZipFile(
        content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED
    ) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


A = [DATE, "a\nb", 10.1]
B = [DATE, "c", 20.2]
RECORDS = [
    {"order_date": DAY, "amount": 10.1},
    {"amount": "20,20", "x": {"y": [1]}, "order_date": DAY},
]
LINES = "\n\n".join(map(json.dumps, RECORDS))
READABLE = {
    "workbook": workbook(A, B, ["Total", None, "=SUM(C3:C4)"]),
    "numbers beside text": workbook(A, ["13/08/2026", "c", "20,20"]),
    "a merged date": workbook(A, [None, *B[1:]], merge="A3:A4"),
    "accounting format": workbook(
        A,
        B,
        formats=['_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_)'] * 2,
    ),
    "old workbook": old_workbook(),
    "zip with litter": zipped(
        {"../../a.csv": CSV, "__MACOSX/._a.csv": "x", "empty/": ""}
    ),
    "workbook in a zip": zipped({"a.xlsx": workbook(A, B)}),
    "JSON Lines": LINES,
    "gzipped JSON": gzip.compress(
        json.dumps({"data": {"orders": RECORDS}}, indent=1).encode()
    ),
}
REFUSED = {
    "two sheets": (workbook(A, more_sheets=1), "SALES_SHEET"),
    "a merged amount": (
        workbook(A, [*B[:2], None], merge="C3:C4"),
        "line 4: unreadable amount in amount: '#merged",
    ),
    "a formula": (workbook(A, [*B[:2], "=1+1"]), "formula without a value"),
    "an error value": (workbook(A, [*B[:2], "#DIV/0!"]), "#DIV/0!"),
    "currencies in formats": (
        workbook(A, B, formats=["[$€-407] 0.00", '0.00 "USD"']),
        "(EUR, USD)",
    ),
    "two dollars in formats": (
        workbook(A, B, formats=["[$$-409]0", "[$$-1009]0"]),
        "(CAD, USD)",
    ),
    "Cr in a format": (
        workbook(A, B, formats=['0.00" Dr"', '0.00" Cr"']),
        "If Cr marks a refund",
    ),
    "OpenDocument": (
        zipped({"mimetype": "x", "content.xml": ""}),
        "Save it as .xlsx or CSV",
    ),
    "zip in a zip": (
        zipped({"a.zip": zipped({"a.csv": CSV})}),
        "archive inside another",
    ),
    "cut-off workbook": (workbook(A)[:-99], "cut-off"),
    "cut-off JSON": (LINES[:-5], "line 3, is not valid JSON"),
    "an API's error": (
        '{"errors": "no access", "orders": []}',
        "tells of an error",
    ),
}
PAST_A_LIMIT = {
    "zip bomb": lambda: zipped({"a.csv": bytes(257 << 20)}),
    "workbook bomb": lambda: zipped(
        {"xl/workbook.xml": "", "xl/sharedStrings.xml": bytes(257 << 20)}
    ),
    "members": lambda: zipped({f"{n}.csv": "" for n in range(10_001)}),
    "nested objects": lambda: '{"a":' * 100 + "1" + "}" * 100,
    "nested lists": lambda: '{"a":' + "[" * 100_000 + "]" * 100_000 + "}",
    "fields": lambda: "\n".join(json.dumps({f"f{n}": 1}) for n in range(5000)),
    "columns": lambda: workbook(A, [1] * 1001),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_format_is_read(load, name):
    loaded = load({"sales": (READABLE[name], DAY)})
    assert loaded.refusal() == ""
    assert loaded.summed(DAY) == {DAY: (Decimal("30.30"), 2)}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_rightly_is_refused_by_name(load, name):
    assert (
        REFUSED[name][1] in load({"sales": (REFUSED[name][0], DAY)}).refusal()
    )


def test_text_and_nested_fields_reach_the_table(load):
    assert load({"a": (READABLE["workbook"], DAY)}).raw(DAY)[
        "note"
    ].to_list() == [
        "a\nb",
        "c",
    ]
    assert set(load({"a": (LINES, DAY)}).raw(DAY)["x_y"]) == {None, "[1]"}
    raw = load({"a.zip": (READABLE["zip with litter"], DAY)}).raw(DAY)
    assert set(raw["source_file"]) == {"a.zip/../../a.csv"}


@pytest.mark.slow
@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit_a_file_is_refused_within_little_memory_and_time(
    tmp_path, name
):
    content = PAST_A_LIMIT[name]()
    (path := tmp_path / "sales").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    program = f"""
import resource
from pathlib import Path
from fabric_assets.sales.job.contract import InputFile, Request, Rules
from fabric_assets.sales.job.formats.opening import Opener
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
file = InputFile("", "", {path.stat().st_size})
request = Request("load", Rules(), [], [], "", None, "")
print(list(Opener(file, request, Path()).sources(Path("sales"), "sales")))
"""
    said = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert re.search("Refusal.*(limit|needs 1 to)", said)


def test_a_delta_table_may_map_its_columns_and_hide_rows(
    with_settings, tmp_path
):
    def column(number, name, kind):
        mapping = {
            "delta.columnMapping.id": number,
            "delta.columnMapping.physicalName": f"c{number}",
        }
        return delta_tables.field(name, kind, **mapping)

    fields = [
        column(1, "Order Date", "date"),
        column(2, "amount", "long"),
        column(3, "added", "string"),
    ]
    mode = {
        "delta.columnMapping.mode": "name",
        "delta.columnMapping.maxColumnId": "4",
    }
    table = tmp_path / "table"
    delta_tables.create(
        table,
        fields,
        ["Order Date"],
        (3, 7),
        mode,
        ["columnMapping", "deletionVectors"],
    )
    first = delta_tables.add(
        table, "a.parquet", {"c4": "dropped", "c2": [1, 20, 300]}, c1=DAY
    )
    first["add"] |= {
        "deletionVector": delta_tables.deletion_vector(row=1),
        "stats": '{"numRecords": 3}',
    }
    delta_tables.commit(
        table,
        first,
        delta_tables.add(table, "b.parquet", {"c2": [4000]}, c1=DAY),
    )
    loaded = with_settings(table, {}, [DAY])
    assert loaded.by_date() == {DAY: (4301, 3)}
    assert loaded.days[DAY].columns == ["added"]


@pytest.mark.parametrize("piece_bytes", [40, 97, 1000])
def test_a_file_reads_the_same_wherever_it_is_cut(load, piece_bytes):
    notes = [
        '"was:\n{d},x,9\n{d},x,9\n{d},x,9\n{d},x,9\nend"',
        '27" tv',
        '"a\r\nb"',
        "plain",
    ]
    rows = "".join(
        f"{DAY},{notes[n % 4].format(d=DAY)},{n}\r\n" for n in range(40)
    )
    files = {"a.csv": (f"order_date,note,amount\n{rows}{DAY},bad,x\n", DAY)}
    loaded = load(files, piece_bytes=piece_bytes, max_rejected=0.5)
    assert loaded.summed(DAY) == {DAY: (780, 40)}
    assert [reject["line"] for reject in loaded.rejects()] == [102]
