"""Storage and Delta commits, in a folder, and over HTTP against Azurite and the stand-in."""

import json
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import polars as pl
import pytest

from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.tables import Table
from fabric_assets_tests.support import azurite
from fabric_assets_tests.support.tools import program

A, B = "2026-03-01", "2026-03-02"


@pytest.fixture(scope="module")
def azurite_url():
    with azurite.running(program("azurite-blob")) as url:
        yield url


@pytest.fixture(params=["folder", "azurite", "onelake"])
def table(request, tmp_path, monkeypatch):
    if request.param == "folder":
        lakehouse = Lakehouse.in_folder(tmp_path / "São João [1] 100%")
    elif request.param == "onelake":
        lakehouse = request.getfixturevalue("fabric").resource().open_lakehouse()
    else:
        url = request.getfixturevalue("azurite_url")
        monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", url)
        lakehouse = azurite.new_lakehouse(url, uuid.uuid4().hex)
    found = Table(lakehouse, "sales", {"batch_date": "date", "n": "long"})
    found.ensure()
    return found


def write(table, day, **columns):
    return {day: [table.write_file(f"{uuid.uuid4().hex}/batch_date={day}", pl.DataFrame(columns))]}


def numbers(table):
    files = [file.path for found in table.published().values() for file in found]
    return sorted(table.scan(files).select("n").collect()["n"])


def test_files_are_created_once_listed_and_deleted(table):
    lakehouse = table.lakehouse
    lakehouse.create("Files/a b/é.txt", b"first")
    lakehouse.create("Files/a b/é.txt", b"second")
    assert lakehouse.read("Files/a b/é.txt") == b"first"
    assert lakehouse.children("Files")[0] == ["Files/a b"]
    lakehouse.delete_folder("Files/a b")
    assert lakehouse.walk("Files") == lakehouse.walk("Files/nowhere") == []


def test_a_commit_replaces_its_days_only_and_keeps_the_plain_protocol(table):
    table.replace_days(write(table, A, n=[1]) | write(table, B, n=[2]))
    table.replace_days(write(table, A, n=[3, 4]))
    protocol = table.snapshot().protocol()
    assert (numbers(table), protocol.min_reader_version, protocol.min_writer_version) == (
        [2, 3, 4],
        1,
        2,
    )


def test_writers_of_the_same_new_day_neither_lose_nor_double_it(table):
    def publish(day, n):
        files = write(table, day, n=[n])
        start.wait()
        table.replace_days(files, [f"column_{n}"])

    days = [f"2026-04-0{n}" for n in range(1, 7)]
    start = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        for day in days:
            list(pool.map(publish, [day] * 3, range(3)))
    assert {day: len(files) for day, files in table.published().items()} == dict.fromkeys(days, 1)
    assert len(table.snapshot().schema().fields) == 5


def test_runs_can_create_a_table_at_the_same_time(table):
    fresh = Table(table.lakehouse, "fresh", table.columns)
    with ThreadPoolExecutor(4) as pool:
        assert [found.version() for found in pool.map(Table.ensure, [fresh] * 4)] == [0] * 4


def test_a_narrower_day_keeps_earlier_days_columns(table):
    table.replace_days(write(table, A, n=[1], shop=["Faro"]), ["shop"])
    table.replace_days(write(table, B, n=[2]))
    assert [field.name for field in table.snapshot().schema().fields] == ["batch_date", "n", "shop"]


def test_committing_live_files_again_changes_nothing(table):
    files = write(table, A, n=[1])
    table.replace_days(files)
    table.replace_days(files)
    assert (table.snapshot().version(), numbers(table)) == (1, [1])


def test_a_day_that_is_no_longer_wanted_is_not_committed(table):
    table.replace_days(write(table, A, n=[1]) | write(table, B, n=[2]), among=lambda: [B])
    assert numbers(table) == [2]


def test_tidying_removes_replaced_and_abandoned_files_only(table):
    table.replace_days(write(table, A, n=[1]))
    table.replace_days(write(table, A, n=[2]))
    write(table, B, n=[3])
    [live_attempt] = write(table, B, n=[4])[B]
    table.tidy(timedelta(0), lambda path: path == live_attempt.path)
    left = {file.name for file in table.lakehouse.walk(table.folder) if "batch_date" in file.path}
    assert left == {f.path.rpartition("/")[2] for f in (live_attempt, *table.published()[A])}
    assert numbers(table) == [2]
    checkpoint = json.loads(table.lakehouse.read("Tables/sales/_delta_log/_last_checkpoint"))
    assert checkpoint["version"] == 2


def test_tidying_shortens_the_log_and_the_table_goes_on(table):
    for n in range(12):
        table.replace_days(write(table, A, n=[n]))
    table.tidy(timedelta(0), lambda path: False)
    commits = [
        f for f in table.lakehouse.walk(f"{table.folder}/_delta_log") if f.name.endswith(".json")
    ]
    table.replace_days(write(table, B, n=[20]))
    assert (len(commits), numbers(table)) == (1, [11, 20])


def test_an_old_file_that_was_replaced_just_now_stays_for_its_readers(tmp_path):
    table = Table(Lakehouse.in_folder(tmp_path), "sales", {"batch_date": "date", "n": "long"})
    table.ensure()
    old = write(table, A, n=[1])
    os.utime(table.address(old[A][0].path), (0, 0))
    table.replace_days(old)
    table.replace_days(write(table, A, n=[2]))
    assert [table.tidy(timedelta(30), lambda path: False) for _ in range(2)] == [0, 0]
