"""Storage and Delta commits, in a folder, and over HTTP against Azurite and the stand-in."""

import json
import os
import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta

import polars as pl
import pytest

from fabric_assets.lakehouse import replacing
from fabric_assets.lakehouse.days import days_between
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.ledger import Entry, read_state
from fabric_assets.lakehouse.replacing import Content, merge_files, replace_days
from fabric_assets.lakehouse.tables import Table, by_day
from fabric_assets.lakehouse.vacuum import expired_files
from fabric_assets_tests.support import azurite
from fabric_assets_tests.support.tools import program

A = "2026-03-01"
B = "2026-03-02"
RETENTION = "delta.deletedFileRetentionDuration"


@pytest.fixture(scope="module")
def azurite_url():
    with azurite.running(program("azurite-blob")) as url:
        yield url


@pytest.fixture(params=["folder", "azurite", "onelake"])
def table(request, tmp_path, monkeypatch):
    if request.param == "folder":
        lakehouse = Lakehouse.in_folder(tmp_path / "São João [1] 100%")
    elif request.param == "onelake":
        lakehouse = (
            request.getfixturevalue("fabric").resource().open_lakehouse()
        )
    else:
        url = request.getfixturevalue("azurite_url")
        monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", url)
        lakehouse = azurite.new_lakehouse(url, uuid.uuid4().hex)
    found = Table(lakehouse, "sales", {"batch_date": "date", "n": "long"})
    found.ensure()
    return found


def write(table, day, new_columns=(), **columns):
    files = table.write_rows(pl.LazyFrame(columns), day)
    return {
        day: Content(
            Entry(str(columns)),
            files,
            columns=dict.fromkeys(new_columns, "string"),
        )
    }


def publish(table, contents):
    replace_days(table, lambda state: contents, {})


def tidy(table, days=0, in_use=lambda path: False):
    table.lakehouse.delete(
        doomed := expired_files(table, timedelta(days), in_use)
    )
    return doomed


def published(table):
    return by_day(table.live_files(table.snapshot()))


def numbers(table):
    return sorted(
        table.scan(
            table.live_files(table.snapshot()), {"n": pl.Int64}
        ).collect()["n"]
    )


def test_files_are_created_once_listed_and_deleted(table):
    lakehouse = table.lakehouse
    lakehouse.create("Files/a b/é.txt", b"first")
    lakehouse.create("Files/a b/é.txt", b"second")
    assert lakehouse.read("Files/a b/é.txt") == b"first"
    assert lakehouse.children("Files")[0] == ["Files/a b"]
    lakehouse.delete_folder("Files/a b")
    assert lakehouse.walk("Files") == lakehouse.walk("Files/nowhere") == []


def test_a_commit_replaces_its_days_only_and_keeps_the_plain_protocol(table):
    publish(table, write(table, A, n=[1]) | write(table, B, n=[2]))
    publish(table, write(table, A, n=[3, 4]))
    protocol = table.snapshot().protocol()
    assert numbers(table) == [2, 3, 4]
    assert protocol.min_reader_version == 1
    assert protocol.min_writer_version == 2


def test_writers_of_the_same_new_day_neither_lose_nor_double_it(table):
    def race(day, n):
        files = write(table, day, [f"column_{n}"], n=[n])
        start.wait()
        publish(table, files)

    days = [f"2026-04-0{n}" for n in range(1, 7)]
    start = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        for day in days:
            list(pool.map(race, [day] * 3, range(3)))
    assert {
        day: len(files) for day, files in published(table).items()
    } == dict.fromkeys(days, 1)
    assert read_state(table, table.snapshot()).ledger.keys() == set(days)
    assert len(table.snapshot().schema().fields) == 5


def test_runs_can_create_a_table_at_the_same_time(table):
    fresh = Table(table.lakehouse, "fresh", table.columns)
    with ThreadPoolExecutor(4) as pool:
        assert [
            found.version() for found in pool.map(Table.ensure, [fresh] * 4)
        ] == [0] * 4


def test_a_narrower_day_keeps_earlier_days_columns(table):
    publish(table, write(table, A, ["shop"], n=[1], shop=["Faro"]))
    publish(table, write(table, B, n=[2]))
    assert [field.name for field in table.snapshot().schema().fields] == [
        "batch_date",
        "n",
        "shop",
    ]


def test_committing_live_files_again_changes_nothing(table):
    files = write(table, A, n=[1])
    publish(table, files)
    publish(table, files)
    assert numbers(table) == [1]


def test_a_day_that_is_no_longer_wanted_is_not_committed(table):
    def plan(state):
        if not state.ledger:
            publish(table, write(table, A, n=[0]))  # another run gets in first
        return {
            day: content
            for day, content in contents.items()
            if day not in state.ledger
        }

    contents = write(table, A, n=[1]) | write(table, B, n=[2])
    replace_days(table, plan, {})
    assert numbers(table) == [0, 2]


def test_tidying_removes_replaced_and_abandoned_files_only(table):
    publish(table, write(table, A, n=[1]))
    publish(table, write(table, A, n=[2]))
    write(table, B, n=[3])
    [live_attempt] = write(table, B, n=[4])[B].files
    tidy(table, in_use=lambda path: path.endswith(live_attempt.path))
    left = {
        file.name
        for file in table.lakehouse.walk(table.folder)
        if "batch_date" in file.path
    }
    assert left == {
        f.path.rpartition("/")[2] for f in (live_attempt, *published(table)[A])
    }
    assert numbers(table) == [2]
    checkpoint = json.loads(
        table.lakehouse.read("Tables/sales/_delta_log/_last_checkpoint")
    )
    assert checkpoint["version"] == 2


def test_tidying_shortens_the_log_and_the_table_goes_on(table):
    for n in range(12):
        publish(table, write(table, A, n=[n]))
    tidy(table)
    tidy(table)  # the checkpoint that the first one made is now in the past
    commits = [
        f
        for f in table.lakehouse.walk(f"{table.folder}/_delta_log")
        if f.name.endswith(".json")
    ]
    publish(table, write(table, B, n=[20]))
    assert len(commits) == 1
    assert numbers(table) == [11, 20]


def test_an_old_file_stays_for_the_whole_retention_after_it_was_replaced(
    tmp_path,
):
    table = Table(
        Lakehouse.in_folder(tmp_path),
        "sales",
        {"batch_date": "date", "n": "long"},
    )
    table.ensure().alter.set_table_properties({RETENTION: "interval 7 days"})
    old = write(table, A, n=[1])
    os.utime(path := table.address(old[A].files[0].path), (0, 0))
    publish(table, old)
    publish(table, write(table, A, n=[2]))
    commit = max(tmp_path.glob("Tables/sales/_delta_log/*.json"))

    def replaced(days_ago):
        stamp = f'"deletionTimestamp":{int(time.time() - days_ago * 86400)}000'
        commit.write_text(
            re.sub('"deletionTimestamp":[0-9]+', stamp, commit.read_text())
        )

    replaced(days_ago=29)
    table.snapshot().create_checkpoint()  # which forgets the removal
    assert [tidy(table, 30) for _ in range(2)] == [[], []]
    assert (
        table.snapshot().metadata().configuration[RETENTION]
        == "interval 30 days"
    )
    replaced(days_ago=31)
    assert [str(tmp_path / found) for found in tidy(table, 30)] == [path]


def test_large_days_are_added_without_rewriting_others_and_merged_into_few_files(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(replacing, "SMALL_FILE_ROWS", 2)
    table = Table(
        Lakehouse.in_folder(tmp_path),
        "sums",
        {"batch_date": "date", "n": "long"},
        False,
    )

    def publish_rows(day, *values):
        rows = pl.LazyFrame(
            {"batch_date": date.fromisoformat(day), "n": values}
        )
        before = set(table.live_files(table.ensure()))
        publish(table, {day: Content(Entry("a", len(values)), rows=rows)})
        return len(before - set(table.live_files(table.snapshot())))

    assert {
        publish_rows(day, 1, 1) for day in days_between(A, "2026-03-20")
    } == {0}
    merge_files(table, 8, {})
    assert len(table.live_files(table.snapshot())) == 5
    assert publish_rows(B, 5) == 1
    state = read_state(table, table.snapshot())
    assert sum(numbers(table)) == 43
    assert any(entry.edited for entry in state.ledger.values()) is False
