"""The format_1 folders are lakehouses as that format stores them. Every release must open them."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import count
from pathlib import Path

import polars as pl
import pytest
from deltalake import DeltaTable

from fabric_assets.lakehouse.days import days_between
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.sales import migration
from fabric_assets.sales.tables import RawFacts
from fabric_assets_tests.support.notebooks import DAYS as EACH_DAY
from fabric_assets_tests.support.notebooks import HEAD
from fabric_assets_tests.support.shop import ROOT, days_ago, failure

HERE = Path(__file__).parent
GOOD = "2026-03-01"
BAD = "2026-03-02"
# Late rows on the 2nd, empty days on the 3rd and 4th, and files with a column named sale_time.
DAYS = days_between("2026-03-01", "2026-03-05")
TABLES = ("raw_sales", "aggregated_sales", "job_status")


def test_format_1_opens_whole_and_takes_new_days(fake_shop):
    shop = fake_shop
    shutil.copytree(HERE / "format_1", shop.lakehouse)
    shop.sell(BAD, 5)
    assert shop.run(BAD).success
    assert shop.run(GOOD, only="aggregated_sales").success
    assert (
        shop.totals()
        == shop.totals("raw_sales")
        == {GOOD: (Decimal("30.30"), 2), BAD: (5, 1)}
    )
    assert set(shop.table("raw_sales")["shop"]) == {"Faro", "Porto", None}
    assert [row["status"] for row in shop.statuses(BAD)] == [
        "failed",
        "succeeded",
    ]


def test_an_attempt_of_format_1_is_restored_beside_a_published_day(fake_shop):
    shop = fake_shop
    shutil.copytree(HERE / "format_1", shop.lakehouse)
    shop.sell(GOOD, 7, 8)
    shop.sell(BAD, 5)
    assert shop.run(GOOD, BAD, force=True).success

    assert shop.run(GOOD, restore_attempt=1).success

    assert shop.totals() == {GOOD: (Decimal("30.30"), 2), BAD: (5, 1)}
    assert shop.totals("raw_sales") == shop.totals()
    facts = RawFacts.of(shop.feed.published_days().source[GOOD])
    assert facts.cut == shop.feed.cut
    assert facts.sources == [f"{GOOD}.csv"]


def release(shop, commit):
    """A folder that holds the package as it was released."""
    archive = subprocess.run(
        ["git", "archive", commit, "fabric_assets"],
        cwd=ROOT,
        capture_output=True,
        check=False,
    )
    if archive.returncode:
        pytest.skip("this checkout has no history")
    (old := shop.folder / "old").mkdir()
    subprocess.run(["tar", "x", "-C", old], input=archive.stdout, check=True)
    return old


def unpack(shop):
    """Returns a check that the lakehouse is upgraded, with every row and day."""
    shutil.rmtree(shop.lakehouse, ignore_errors=True)
    shutil.copytree(HERE / "format_1_awkward", shop.lakehouse)
    shop.set(
        sales_order_id_column="order_id",
        sales_max_off_day=0.5,
        sales_missing_day="empty",
    )
    before = {name: shop.table(name) for name in TABLES}

    def rows_are_whole():
        for name, old in before.items():
            assert (
                shop.table(name)
                .select(old.columns)
                .sort(old.columns)
                .equals(old.sort(old.columns))
            )

    def is_upgraded():
        rows_are_whole()
        assert shop.published() == DAYS
        assert not any(
            state.edited for state in shop.feed.states(DAYS).values()
        )
        assert (
            shop.feed.refresh_status(DAYS).rows["status"].to_list()
            == ["succeeded"] * 5
        )
        rows_are_whole()

    return rows_are_whole, is_upgraded


@pytest.mark.parametrize("rewritten_bytes", [0, migration.REWRITTEN_BYTES])
def test_racing_runs_upgrade_it_once(fake_shop, monkeypatch, rewritten_bytes):
    monkeypatch.setattr(migration, "REWRITTEN_BYTES", rewritten_bytes)
    _, is_upgraded = unpack(fake_shop)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda feed: feed.upgrade(), [fake_shop.feed] * 3))
    is_upgraded()
    raw, summed = (
        DeltaTable(fake_shop.lakehouse / "Tables" / name) for name in TABLES[:2]
    )
    assert len(raw.file_uris()) == 3
    assert len(summed.file_uris()) == 1
    stored = {
        name
        for path in raw.file_uris()
        for name in pl.read_parquet_schema(path)
    }
    assert ("_fate" in stored) == (rewritten_bytes == 0)


class Killed(BaseException):
    pass


def test_an_upgrade_that_is_killed_at_any_write_is_finished_by_the_next(
    fake_shop, monkeypatch
):
    def dying(method):
        def write(*arguments):
            if next(writes) >= last_write:
                raise Killed
            return method(*arguments)

        return write

    for last_write in count():  # noqa: B007
        (rows_are_whole, is_upgraded) = unpack(fake_shop)
        writes = count()
        with monkeypatch.context() as patch:
            for name in ("create", "upload", "delete"):
                patch.setattr(Lakehouse, name, dying(getattr(Lakehouse, name)))
            try:
                fake_shop.feed.upgrade()
                break
            except Killed:
                rows_are_whole()
        fake_shop.feed.upgrade()
        is_upgraded()
    assert last_write > 8


def test_a_files_column_keeps_its_name_and_ours_takes_a_suffix(shop):
    unpack(shop)
    day = "2026-03-06"
    header = "order_date,order_id,amount,sale_time\n"
    shop.write(f"{day}.csv", f"{header}{day} 10:15,f,€2,dusk\n{GOOD},a,€10,x\n")
    assert "repeats 1 sale(s)" in failure(shop.run(day))
    shop.write(f"{day}.csv", f"{header}{day} 10:15,f,€2,dusk\n{GOOD},a,€3,x\n")
    assert shop.run(day).success
    assert shop.run(GOOD, day, only="aggregated_sales").success
    [row] = shop.table("raw_sales").filter(order_id="f").to_dicts()
    assert row["sale_time"] == "dusk"
    assert row["sale_time_3"].hour == 10
    assert row["sale_currency"] is None
    assert row["sale_currency_2"] == "EUR"
    assert shop.totals()[GOOD] == (38, 3)


@pytest.mark.slow
def test_days_that_format_1_published_are_not_due_again(shop, tick):
    old = release(shop, "19d57b1")
    shop.sell(days_ago(3), 1)
    shop.sell(days_ago(2))
    run = shop.start(
        "-m",
        "fabric_assets",
        "run",
        "--from",
        days_ago(3),
        "--to",
        days_ago(2),
        PYTHONPATH=str(old),
    )
    output, _ = run.communicate()
    assert run.returncode == 0, output
    assert len(list(shop.lakehouse.glob("Tables/*/*/of=*"))) == 2, output
    assert tick("sales_input_sensor") == []
    assert shop.published() == [days_ago(3), days_ago(2)]


FORMAT_2_PROJECT = """
import dagster as dg
from fabric_assets import build_definitions, daily_partitions, notebook_asset, spark_resource

def scores(prefix):
    options = {"partitions_def": daily_partitions(), "key_prefix": prefix, "deps": ["raw_sales"]}
    return notebook_asset("scores", "scores.py", **options)

own = {"assets": [scores("eu"), scores("us")], "resources": {"spark": spark_resource()}}
defs = dg.Definitions.merge(build_definitions(), dg.Definitions(**own))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [{}, {"sales_prefix": "eu"}, {"sales_input": None}],
    ids=["plain", "prefix", "sample"],
)
def test_format_2_opens_whole_and_each_table_goes_to_its_publisher(shop, given):
    old = release(shop, "a071bdb")
    day = days_ago(2)
    shop.set(sales_start_date=day, **given)
    shop.sell(day, 3)
    (home := shop.folder / "home").mkdir()
    (shop.folder / "project.py").write_text(FORMAT_2_PROJECT)
    (shop.folder / "scores.py").write_text(
        f"{HEAD}first_day = last_day = 0\n\n# CELL {'*' * 20}\n\n"
        f'result = spark.sql(f"select {EACH_DAY}, 1 n")\n'
    )

    def python(*arguments, **env):
        process = shop.start("-m", *arguments, DAGSTER_HOME=str(home), **env)
        output, _ = process.communicate()
        return process.returncode, output

    tables = map(
        shop.settings.feed().named,
        ["raw_sales", "aggregated_sales", "job_status"],
    )
    select = ",".join([*tables, "us/scores"])
    code, output = python(
        "dagster",
        "asset",
        "materialize",
        "-m",
        "project",
        "--select",
        select,
        "--partition",
        day,
        PYTHONPATH=str(old),
    )
    assert code == 0, output

    _, output = python("fabric_assets", "status", "eu/scores", "-m", "project")
    assert (
        "Nothing has run" if "sales_prefix" in given else "belongs to"
    ) in output
    for name in ([], ["us/scores"]):
        code, output = python("fabric_assets", "status", *name, "-m", "project")
        assert code == 0, output
        assert f"Missing: {days_ago(1)}\n" in output
        assert "other settings" not in output
    code, output = python("fabric_assets", "run", "us/scores", "-m", "project")
    assert code == 0, output
    assert shop.table("scores").height == 2
