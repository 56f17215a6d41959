"""A fault fails its own days, says where it is, and shows no more of a row than one value."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fabric_assets.errors import JobFailed
from fabric_assets.sales.job.cluster import Cluster
from fabric_assets.sales.job.contract import InputFile, Request, Rules
from fabric_assets.sales.job.formats.csv_text import CsvSource
from fabric_assets.sales.job.reading import Reading

HEADER = "order_date,name,amount\n"
DAY = "2026-08-13"
NEXT = "2026-08-14"
THIRD = "2026-08-15"
GOOD = {"good.csv": (f"{HEADER}{DAY},a,5\n", DAY)}
FILLER = f"{NEXT},filler,0\n" * 12_000  # more than the head that is looked at


def fails_alone(loaded, words):
    assert loaded.summed(DAY) == {DAY: (5, 1)}
    assert words in loaded.refusal(NEXT)


def test_a_flipped_bit_in_a_parquet_page_fails_only_its_day(load, tmp_path):
    amount = 0x0102030405
    rows = pa.table({"order_date": [NEXT], "amount": [amount]})
    pq.write_table(
        rows, tmp_path / "out", compression="none", write_page_checksum=True
    )
    content = (tmp_path / "out").read_bytes()
    flipped = content.replace(
        amount.to_bytes(8, "little"), (amount ^ 1).to_bytes(8, "little"), 1
    )
    assert flipped != content
    files = GOOD | {
        "bad.parquet": (flipped, NEXT),
        "sound.parquet": (content, THIRD),
    }
    loaded = load(files, max_off_day=1)
    fails_alone(loaded, "bad.parquet is a damaged Parquet file")
    assert loaded.summed(THIRD) == {NEXT: (amount, 1)}


@pytest.mark.parametrize("daily", [True, False])
def test_a_filter_that_fails_on_one_row_fails_only_its_day(load, daily):
    good = f"{DAY},1,5\n"
    bad = f"{NEXT},1,5\n{NEXT},Ana,5\n"
    files = {"a.csv": (HEADER + good, DAY), "b.csv": (HEADER + bad, NEXT)}
    files = files if daily else {"b.csv": HEADER + good + bad}
    loaded = load(files, [DAY, NEXT], filter="name > 0", max_rejected=1)
    fails_alone(loaded, "b.csv has a row")
    assert "SALES_FILTER failed" in loaded.refusal(NEXT)


@pytest.mark.parametrize("megabytes", [20])
def test_a_huge_row_is_refused_before_spark_reads_it(load, megabytes):
    loaded = load(
        GOOD
        | {"huge.csv": (f"{HEADER}{NEXT},{'x' * (megabytes << 20)},1\n", NEXT)}
    )
    fails_alone(loaded, "huge.csv has a row longer than the limit")


@pytest.mark.parametrize("megabytes", [20])
def test_a_huge_row_of_many_lines_or_in_parquet_fails_only_its_day(
    load, tmp_path, megabytes
):
    note = ("x" * (1 << 18) + "\n") * megabytes * 4
    pl.DataFrame(
        {"order_date": [THIRD], "name": [note], "amount": [1]}
    ).write_parquet(tmp_path / "p")
    files = {
        "huge.csv": (f'{HEADER}{NEXT},"{note}",1\n', NEXT),
        "huge.parquet": ((tmp_path / "p").read_bytes(), THIRD),
    }
    loaded = load(GOOD | files)
    fails_alone(loaded, "longer than the limit")
    assert "longer than the limit" in loaded.refusal(THIRD)


def test_gzip_may_expand_only_so_far(load):
    loaded = load(GOOD | {"bomb.gz": (gzip.compress(bytes(257 << 20)), NEXT)})
    fails_alone(loaded, "bomb.gz unpacks to over")


def test_a_line_that_is_lost_refuses_its_file(monkeypatch, tmp_path):
    records = CsvSource.records
    monkeypatch.setattr(
        CsvSource, "records", lambda *given: (t[1:] for t in records(*given))
    )
    size = (tmp_path / "a.csv").write_text(f"{HEADER}{DAY},lost,1\n{DAY},b,1\n")
    request = Request(
        "load",
        Rules(),
        [DAY],
        [InputFile("a.csv", "a.csv", size, DAY)],
        "",
        None,
        "",
    )
    reading = Reading(
        Cluster(SimpleNamespace()), request, Path, tmp_path / "raw", tmp_path
    )
    reading.read()
    assert (
        "has 2 lines below its header, but 1 were read"
        in reading.refused["a.csv"].message
    )


SECRET = "Ana Silva"
LEAKS = {  # content, and the line, column and value at fault
    "no header": (f"{{d}},{SECRET},ana@example.org,4111111111111111,5\n", None),
    "no header and no date": (
        f"1786579200,{SECRET},5\n1786579201,Rui,6\n",
        None,
    ),
    "a title": (
        f"Report for {SECRET},Faro,Algarve,Portugal\nDay,Total\n{{d}},1\n",
        None,
    ),
    "sales above the header": (
        f"\n{{d}},{SECRET},1\n{HEADER}",
        (2, None, None),
    ),
    "second header": (
        f"{HEADER}{{d}},a,1\namount,{SECRET},order_date\n",
        (3, None, None),
    ),
    "bad amount": (
        f'T\n\n{HEADER}{{d}},"a\nb",1\n{{d}},{SECRET},n/a\n',
        (6, "amount", "n/a"),
    ),
    "bad date far down": (
        f"{HEADER}{FILLER}soon,{SECRET},1\n",
        (12_002, "order_date", "soon"),
    ),
    "another delimiter": (
        f"{HEADER}{{d}},a,1\nx;{SECRET};1,5,2\n",
        (3, "order_date", "x..."),
    ),
    "extra fields": (
        f"{HEADER}{{d}},a,1\n{{d}},{SECRET},1,2\n",
        (3, None, None),
    ),
    "open quote": (f'{HEADER}{{d}},"{SECRET},1\n{{d}},b,2\n', (2, None, None)),
    "name \x1b[2J": (f"{HEADER}{{d}},{SECRET},\n", (2, "amount", "")),
}
LEAK_DAYS = {
    name: f"2026-09-{number:02}" for number, name in enumerate(LEAKS, 1)
}


@pytest.fixture(scope="module")
def leaky(load):
    return load(
        {
            name: (LEAKS[name][0].format(d=day), day)
            for name, day in LEAK_DAYS.items()
        }
    )


@pytest.mark.parametrize("name", LEAKS)
def test_a_problem_gives_the_place_and_one_value(leaky, name):
    problem = leaky.days[LEAK_DAYS[name]].problem
    place = LEAKS[name][1]
    cells = [
        (cell["line"], cell["column"], cell["value"])
        for cell in problem["cells"]
    ]
    assert cells == ([place] if place else [])
    assert (
        f"line {place[0]:,}" in problem["message"]
        if place
        else "SALES_COLUMNS" in problem["message"]
    )
    assert problem["message"].isprintable()


def test_no_row_reaches_the_result_of_a_load(leaky):
    assert "Ana" not in json.dumps(leaky.result)


def test_lines_are_numbered_across_the_splits_of_a_large_file(load):
    content = HEADER + f"{DAY},{'x' * 200},1\n" * 30_000 + f"{DAY},a,?\n"
    assert (
        "a.csv, line 30,002"
        in load({"a.csv": (content, DAY)}, piece_bytes=1 << 20).refusal()
    )


def test_a_fault_of_the_storage_keeps_its_text_and_is_worth_a_retry(
    submit, tmp_path
):
    files = [
        InputFile(f"file://{tmp_path}/gone{n}.csv", f"gone{n}.csv", 9, DAY)
        for n in range(2)
    ]
    with pytest.raises(JobFailed, match=r"No such file.*gone[01].csv"):
        submit(tmp_path, "load", Rules(), [DAY], files)
