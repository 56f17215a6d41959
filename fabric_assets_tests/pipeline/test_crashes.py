import json
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import dagster as dg
import pytest

from fabric_assets.cli.project import prepare_home
from fabric_assets.engines import owner
from fabric_assets.engines.fabric.journal import Journal, JournalEntry
from fabric_assets.errors import JobCancelled, JobFailed
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.tables import Table
from fabric_assets_tests.support.shop import Shop

DAY = "2026-03-01"
OLD = {DAY: (3, 2)}
NEW = {DAY: (30, 3)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "raw"), [("raw_sales", OLD), ("aggregated_sales", NEW)]
)
def test_after_kill_9_each_table_is_whole_and_the_next_run_puts_all_right(
    shop, before, raw
):
    shop.sell(DAY, 1, 2)
    shop.run(DAY)
    shop.sell(DAY, 10, 10, 10)
    process = shop.start(
        "-m", "fabric_assets_tests.support.crash_at", before, "run", "--to", DAY
    )
    output, _ = process.communicate()
    assert process.returncode == -signal.SIGKILL, output
    assert shop.totals("raw_sales") == raw
    assert shop.totals() == OLD
    assert not shop.feed.states([DAY])[DAY].is_current

    assert shop.run(DAY).success
    assert shop.totals("raw_sales") == shop.totals() == NEW
    assert [row["status"] for row in shop.statuses(DAY)] == [
        "succeeded",
        "failed",
        "succeeded",
    ]
    assert "died" in shop.statuses(DAY)[1]["error"]


@pytest.mark.slow
def test_a_killed_run_in_the_uis_history_blocks_neither_its_day_nor_the_pool(
    shop,
):
    home = prepare_home()
    shop.sell(DAY, 1, 2)
    for program in (
        ["fabric_assets_tests.support.crash_at", "raw_sales"],
        ["fabric_assets"],
    ):
        output, _ = shop.start("-m", *program, "run", "--to", DAY).communicate(
            timeout=150
        )
    assert shop.totals() == OLD, output
    with dg.DagsterInstance.from_config(str(home)) as instance:
        assert [run.status.value for run in instance.get_runs()] == [
            "SUCCESS",
            "FAILURE",
        ]


@pytest.mark.parametrize("table", ["raw_sales", "aggregated_sales"])
def test_an_overtaken_run_reports_what_is_published_and_not_its_own(
    fake_shop, monkeypatch, table
):
    shop = fake_shop
    commit = Table.commit
    overtaken = []

    def overtake():
        with Shop(shop.folder).scripted() as other:
            other.sell(DAY, 10, 10, 10)
            return other.run(DAY).success

    def commit_late(self, *arguments, **options):
        if self.name == table and not overtaken:
            overtaken.append(True)
            with ThreadPoolExecutor() as pool:
                assert pool.submit(overtake).result()
        commit(self, *arguments, **options)

    monkeypatch.setattr(Table, "commit", commit_late)
    shop.sell(DAY, 1, 2)
    result = shop.run(DAY)
    assert shop.totals("raw_sales") == shop.totals() == NEW
    assert shop.feed.states([DAY])[DAY].is_current
    assert (
        result.asset_materializations_for_node("sales")[1]
        .metadata["total"]
        .value
        == 30
    )
    assert [
        (row["status"], row["total_amount"]) for row in shop.statuses(DAY)
    ] == [
        ("kept", None),
        ("succeeded", 30),
    ]


def test_a_container_of_the_same_name_does_not_judge_this_ones_processes(
    monkeypatch,
):
    theirs = owner.Owner.current("run", timedelta(hours=1)).model_copy(
        update={"pid": 2**22 + 1}
    )
    assert not theirs.is_alive(None)
    monkeypatch.setattr(
        owner,
        "_PROCESSES_OF_A_MACHINE",
        0
        if "(" not in theirs.host
        else Path("/proc/self/ns/pid").stat().st_ino,
    )
    assert theirs.is_alive(None)


def test_a_damaged_journal_file_hides_no_other_job(tmp_path):
    journal = Journal(lakehouse := Lakehouse.in_folder(tmp_path))
    journal.save(JournalEntry(token="a", work="", scope=[], owner=None))
    for name in ("a.000002.free.x.json", "b.000001.free.x.json"):
        lakehouse.create(f"Files/fabric-assets/jobs/{name}", b'{"tok')
    assert [(entry.token, entry.revision) for entry in journal.entries()] == [
        ("a", 1)
    ]


@pytest.mark.parametrize(
    ("raised", "cause", "status"),
    [
        (JobFailed("x"), "NameError", ["failed"]),
        (JobCancelled("x"), "Py4JJavaError", ["cancelled"]),
        (JobFailed("x"), "OSError: Connection reset", ["failed", "succeeded"]),
    ],
)
def test_the_sales_notebook_is_retried_only_for_a_fault_that_may_pass(
    fake_shop, raised, cause, status
):
    def crash():
        [path] = fake_shop.lakehouse.glob(
            "Files/fabric-assets/work/*/result-*.json"
        )
        trace = f"Traceback (most recent call last):\n{cause}"
        path.write_text(
            json.dumps(
                json.loads(path.read_text())
                | {"error": cause, "traceback": trace}
            )
        )
        raise raised

    fake_shop.set(sales_retries=1)
    fake_shop.sell("2026-03-01", 1)
    fake_shop.script.after.append(crash)
    fake_shop.run("2026-03-01")
    assert [row["status"] for row in fake_shop.statuses("2026-03-01")] == status
