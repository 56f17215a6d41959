"""The tables among other tools, which compact, vacuum, edit and damage them."""

import json
import shutil

import polars as pl
import pytest
from deltalake import DeltaTable, Field

from fabric_assets.lakehouse.days import days_between
from fabric_assets_tests.support import delta_tables
from fabric_assets_tests.support.shop import days_ago, failure, green

pytestmark = pytest.mark.slow

A, B, C, EMPTY = DAYS = [days_ago(n) for n in (5, 4, 3, 2)]
TABLES = ("raw_sales", "aggregated_sales", "job_status")


@pytest.fixture
def shop(fake_shop):
    fake_shop.set(sales_start_date=A)
    for day in (A, B, C):
        fake_shop.sell(day, 1, 2)
    fake_shop.sell(EMPTY)
    assert fake_shop.run(A, EMPTY).success
    return fake_shop


def delta(shop, name):
    return DeltaTable(shop.lakehouse / "Tables" / name)


def maintain(shop):
    """As OPTIMIZE, a checkpoint, VACUUM and a cleaned log leave the tables."""
    for name in TABLES:
        table = delta(shop, name)
        table.optimize.z_order(
            [
                "attempt"
                if name == "job_status"
                else table.schema().fields[2].name
            ]
        )
        table.vacuum(
            0, dry_run=False, enforce_retention_duration=False, full=True
        )
        delta(shop, name).create_checkpoint()


def test_published_files_are_plain_and_commits_name_their_run(shop):
    for name in TABLES:
        table = delta(shop, name)
        columns = {field.name for field in table.schema().fields}
        for path in table.file_uris():
            rows = pl.read_parquet(path, hive_partitioning=False)
            folders = path.partition(name)[2].replace(
                "batch_date=", "", name == "raw_sales"
            )
            assert rows.height > 0
            assert set(rows.columns) <= columns
            assert "=" not in folders
        assert len(table.file_uris()) == (3 if name == "raw_sales" else 1)
    commit = next(iter(delta(shop, "raw_sales").history(1)))
    [row] = shop.statuses(A)
    assert commit["dagster_run_id"] == row["run_id"]
    assert commit["attempt_id"] == row["attempt_id"]
    [attempt] = shop.feed.attempts.covering([A])
    assert attempt.settings["SALES_INPUT"] == "Files/in/{date}*.csv"
    assert [
        file.path for file in attempt.inputs[attempt.days[A].input_version]
    ] == [f"{A}.csv"]


@pytest.mark.parametrize("log_is_cleaned", [False, True])
def test_maintenance_changes_nothing(shop, cli, tick, log_is_cleaned):
    before = cli("status")
    files = delta(shop, "raw_sales").file_uris()
    maintain(shop)
    assert not set(files) & set(delta(shop, "raw_sales").file_uris())
    for name in TABLES * log_is_cleaned:
        version = delta(shop, name).version()
        for path in shop.lakehouse.glob(f"Tables/{name}/_delta_log/*.json"):
            if int(path.stem) < version:
                path.unlink()
    assert cli("status") == before
    assert tick("sales_input_sensor") == []
    shop.sell(B, 5, 5)
    assert shop.run(A, B).success
    assert shop.run(C, only="aggregated_sales").success
    assert (
        shop.totals()
        == shop.totals("raw_sales")
        == {A: (3, 2), B: (10, 2), C: (3, 2)}
    )


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        (
            "raw_sales",
            lambda t: t.update(
                {"note": "'gone'"}, predicate=f"batch_date = '{B}'"
            ),
        ),
        ("raw_sales", lambda t: t.delete(f"batch_date = '{B}'")),
        (
            "aggregated_sales",
            lambda t: t.update({"orders": "9"}, predicate=f"date = '{B}'"),
        ),
        ("aggregated_sales", lambda t: t.delete(f"date = '{B}'")),
    ],
)
def test_an_edit_is_named_and_automation_never_undoes_it(
    shop, cli, tick, name, edit
):
    edit(delta(shop, name))
    edited = shop.table(name).filter(pl.col("batch_date").cast(str) == B).rows()
    maintain(shop)
    shop.sell(B, 1, 2)  # the same file, saved again
    shop.sell(C, 7, 7)
    assert [
        request.partition_key for request in tick("sales_input_sensor")
    ] == [B, C]
    assert "Another tool has edited" in failure(
        shop.run(B, C, skip_unchanged=True)
    )
    assert (
        shop.definitions.resolve_job_def("sales_upkeep")
        .execute_in_process()
        .success
    )
    assert (
        shop.table(name).filter(pl.col("batch_date").cast(str) == B).rows()
        == edited
    )
    assert f"left alone by automation, in {name}: {B}\n" in cli("status")[1]

    assert shop.run(B).success
    assert shop.totals()[B] == (3, 2)
    assert "Edited" not in cli("status")[1]


def test_a_restore_of_a_whole_table_is_an_edit_of_the_days_that_it_changed(
    shop, cli
):
    versions = {name: delta(shop, name).version() for name in TABLES[:2]}
    shop.sell(B, 8, 8)
    shop.run(B)
    for name, version in versions.items():
        delta(shop, name).restore(version)
        assert f"left alone by automation, in {name}: {B}\n" in cli("status")[1]


def damage(path):
    with open(path, "wb") as file:  # noqa: PTH123
        file.write(b"damaged")


def test_a_damaged_raw_file_fails_its_own_day_until_that_is_run_again(shop):
    [path] = shop.lakehouse.glob(f"Tables/raw_sales/*/batch_date={B}/*")
    damage(path)
    result = shop.run(A, C, skip_unchanged=True)
    assert green(result) == [A, C]
    assert path.name in failure(result)
    assert shop.run(A, C).success
    assert shop.totals("raw_sales")[B] == (3, 2)


def test_a_damaged_file_of_totals_stops_only_the_days_that_it_holds(shop):
    damage(delta(shop, "aggregated_sales").file_uris()[0])
    shop.sell(days_ago(1), 4)
    result = shop.run(C, days_ago(1))
    assert green(result) == [EMPTY, days_ago(1)]
    assert f"Materialise aggregated_sales for {A} to {C}" in failure(result)
    assert shop.run(A, C, only="aggregated_sales").success
    assert shop.totals() == shop.totals("raw_sales")


@pytest.mark.parametrize("part", ["rows/*.parquet", "_delta_log/*1.json"])
def test_a_damaged_job_status_is_made_anew_whole(shop, part):
    for path in shop.lakehouse.glob(f"Tables/job_status/{part}"):
        damage(path)
    assert shop.run(A).success
    assert shop.table("job_status")["attempt"].to_list() == [1, 2, 1, 1, 1]


def test_ten_years_leave_few_files(fake_shop):
    shop = fake_shop
    days = days_between("2015-01-01", "2024-12-31")
    shop.set(sales_input="Files/in/all.csv")
    shop.write(
        "all.csv", "order_date,amount\n" + "".join(f"{day},1\n" for day in days)
    )
    for start in range(0, len(days), 366):
        assert shop.run(days[start], days[start : start + 366][-1]).success
    assert len(shop.totals()) == len(days)
    assert [len(delta(shop, name).file_uris()) for name in TABLES[1:]] == [1, 1]


def test_a_process_that_remembers_a_table_notices_when_it_is_made_anew(shop):
    assert shop.published() == DAYS
    shutil.rmtree(shop.lakehouse / "Tables")
    assert shop.run(A, C).success  # with as many commits as before
    assert shop.published() == [A, B, C]


def test_a_deletion_vector_is_honoured(shop):
    raw = shop.lakehouse / "Tables/raw_sales"
    DeltaTable(raw).alter.set_table_properties(
        {"delta.enableDeletionVectors": "true"}
    )
    lines = (
        line
        for log in raw.glob("_delta_log/*.json")
        for line in log.read_text().splitlines()
    )
    adds = (json.loads(line).get("add") for line in lines)
    [add] = [
        add for add in adds if add and add["partitionValues"]["batch_date"] == B
    ]
    deleting = add | {"deletionVector": delta_tables.deletion_vector(row=1)}
    delta_tables.commit(raw, {"remove": add}, {"add": deleting})
    assert shop.run(B, only="aggregated_sales").success
    assert shop.totals()[B] == (1, 1)
    assert shop.run(B).success
    assert shop.totals("raw_sales")[B] == shop.totals()[B] == (3, 2)


@pytest.mark.parametrize(
    ("name", "kind"), [("discount", "double"), ("Discount", "string")]
)
def test_a_column_that_another_tool_added_is_left_to_it(shop, name, kind):
    delta(shop, "raw_sales").alter.add_columns(Field(name, kind))
    shop.write(
        f"{B}.csv", f"order_date,discount,amount\n{B},ten,1\n{B},two,2\n"
    )
    assert shop.run(B).success
    assert set(shop.table("raw_sales")["discount_2"]) == {"ten", "two", None}
