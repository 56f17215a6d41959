"""The SQL endpoint's verdict on each table."""

import polars as pl
import pytest

from fabric_assets import LocalSparkResource
from fabric_assets_tests.support.standin.api import Fault
from fabric_assets_tests.support.standin.client import FastClock

pytestmark = pytest.mark.fabric


def write(fabric, *folders):
    for folder in folders:
        pl.DataFrame({"n": [1]}).write_delta(fabric.folder / "Tables" / folder)


def verdicts(fabric, *tables):
    found = fabric.resource().refresh_sql_endpoint(tables)
    return [found[table].is_readable for table in tables]


@pytest.mark.parametrize("polls", [None, 1])
def test_one_refresh_judges_each_table(fabric, polls):
    write(fabric, "good", "refused", "gutted", "garbled")
    next(fabric.folder.glob("Tables/gutted/**/*.parquet")).unlink()
    next(fabric.folder.glob("Tables/garbled/_delta_log/*.json")).write_text("{")
    fabric.unreadable_tables = {"refused"}
    fabric.refresh_polls = polls
    started = FastClock.time
    found = verdicts(
        fabric, "good", "dbo.good", "refused", "gutted", "garbled", "absent"
    )
    assert found == [True, True, False, False, False, None]
    assert len(fabric.refreshes) == 1
    assert FastClock.time - started < 3


def test_a_table_of_another_schema_does_not_speak_for_ours(fabric):
    fabric.schema = "dbo"
    fabric.unreadable_tables = {"dbo.a"}
    write(fabric, "dbo/a", "other/a", "other/b", "dbo/c")
    found = verdicts(fabric, "a", "other.a", "b", "c", "dbo.c")
    assert found == [False, True, None, True, True]


@pytest.mark.parametrize(
    ("status", "verdict"),
    [
        (
            {
                "status": "NotRun",
                "lastSuccessfulSyncDateTime": "2999-01-01T00:00:00.1234567Z",
            },
            True,
        ),
        (
            {
                "status": "NotRun",
                "lastSuccessfulSyncDateTime": "2020-01-01T00:00:00Z",
            },
            None,
        ),
        ({"status": "NotRun", "error": {"errorCode": "Bad"}}, False),
        ({"status": "Novel"}, None),
    ],
)
def test_a_skipped_table_counts_only_if_its_last_commit_was_read(
    fabric, status, verdict
):
    write(fabric, "a")
    fabric.faults["refresh"] = [
        Fault(200, body={"value": [{"tableName": "a", **status}]})
    ]
    assert verdicts(fabric, "a") == [verdict]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"endpoint_id": None}, "still provisioning"),
        ({"paused": True}, "resume the capacity"),
        ({"refresh_polls": 999}, "did not finish"),
        (Fault(403), "Contributor"),
        (Fault(503), "503"),
        (Fault(200, body="<html>"), "JSONDecodeError"),
    ],
)
def test_a_fault_of_fabrics_leaves_no_verdict_within_minutes(
    fabric, setting, words
):
    write(fabric, "a")
    if isinstance(setting, Fault):
        fabric.faults["refresh"] = [setting]
    else:
        for name, value in setting.items():
            setattr(fabric, name, value)
    started = FastClock.time
    [sync] = fabric.resource().refresh_sql_endpoint(["a"]).values()
    assert sync.is_readable is None, sync
    assert words in sync.detail, sync
    assert len(fabric.times("refresh")) <= 1
    assert FastClock.time - started < 320


def test_local_spark_has_no_endpoint():
    assert LocalSparkResource().refresh_sql_endpoint(["a"]) is None
