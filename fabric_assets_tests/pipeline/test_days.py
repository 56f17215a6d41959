"""What a run publishes, and what it leaves alone."""

import shutil
from decimal import Decimal

import dagster as dg
import polars as pl
import pytest

from fabric_assets import Settings, build_definitions
from fabric_assets_tests.support.shop import checks, failure, green

A, B, C, D = (f"2026-03-0{n}" for n in range(1, 5))
TABLES = ("raw_sales", "aggregated_sales", "job_status")


@pytest.fixture
def shop(fake_shop):
    return fake_shop


@pytest.fixture
def _real_spark(shop, spark):
    shop.spark = None


@pytest.mark.usefixtures("_real_spark")
def test_a_day_is_published_once_however_often_it_runs(shop):
    shop.sell(A, "10.10", "20.20", "-0.30")
    shop.run(A)
    result = shop.run(A)

    assert (
        shop.totals() == shop.totals("raw_sales") == {A: (Decimal("30.00"), 3)}
    )
    assert shop.table("raw_sales").columns == [
        *("batch_date", "order_date", "amount", "order_id", "source_file"),
        *("sale_time", "sale_units", "sale_currency", "note"),
    ]
    assert [
        (row["attempt"], row["status"], row["rows_processed"])
        for row in shop.statuses(A)
    ] == [
        (1, "succeeded", 3),
        (2, "succeeded", 3),
    ]
    assert {key: found.passed for key, found in checks(result).items()} == {
        (t, A): True for t in TABLES
    }
    metadata = result.asset_materializations_for_node("sales")[0].metadata
    assert [
        metadata[name].value for name in ("rows", "total", "rejects", "files")
    ] == [
        3,
        30,
        0,
        1,
    ]
    assert {"duration_seconds", "bytes", "preview"} <= metadata.keys()


@pytest.mark.usefixtures("_real_spark")
def test_in_a_range_each_day_succeeds_or_fails_alone(shop):
    shop.sell(A, 1)
    shop.sell(B, 2, "#N/A")
    shop.sell(D, 4)
    result = shop.run(A, D)

    assert f"{C}: Input is missing" in failure(result)
    assert green(result) == [A, D]
    assert green(result, "job_status") == [A, B, C, D]
    assert shop.totals() == {A: (1, 1), D: (4, 1)}
    assert "'#N/A'" in shop.statuses(B)[0]["error"]
    assert f"{C}: Input is missing" in failure(result)
    found = checks(result)
    assert [found["raw_sales", day].passed for day in (A, B, C, D)] == [
        True,
        False,
        False,
        True,
    ]
    assert "#N/A" in str(found["raw_sales", B].metadata["sample"])
    key = dg.AssetCheckKey(dg.AssetKey("raw_sales"), "audit")
    shown = shop.instance.event_log_storage.get_asset_check_partition_info(
        [key]
    )
    assert {info.partition_key for info in shown if info.is_current} == {
        A,
        B,
        C,
        D,
    }


@pytest.mark.filterwarnings("ignore::dagster.BetaWarning")
def test_a_good_range_lets_assets_downstream_run_and_logs_each_day_once(shop):
    shop.sell(A, 1)
    shop.sell(B, 2)
    [sales] = shop.definitions.assets

    @dg.asset(
        deps=["aggregated_sales"],
        partitions_def=sales.partitions_def,
        backfill_policy=sales.backfill_policy,
    )
    def report():
        return dg.MaterializeResult()

    tags = {
        "dagster/asset_partition_range_start": A,
        "dagster/asset_partition_range_end": B,
    }
    result = dg.materialize(
        [sales, report], resources=shop.definitions.resources, tags=tags
    )
    assert sorted(green(result)) == sorted(green(result, "report")) == [A, B]
    rows = {
        m.partition: m.metadata["total"].value
        for m in result.asset_materializations_for_node("sales")
        if "total" in m.metadata
    }
    assert rows == {A: 1, B: 2}


def test_markup_from_a_file_is_not_rendered_in_a_check(shop):
    shop.sell(A, "`![a](b)")
    description = checks(shop.run(A))["raw_sales", A].description
    assert description[:3] == "`` "
    assert description[-3:] == " ``"
    assert "'`![a](b)'" in description


def test_a_bad_export_never_erases_a_good_day(shop):
    for day in (A, B, C, D):
        shop.sell(day, 1, 1, 1)
    second_shop = shop.sell(D, 5, suffix="-faro")
    shop.run(A, D)
    before = shop.totals()

    shop.sell(A, 1)
    shop.sell(B)
    shop.sell(C).unlink()
    second_shop.unlink()
    shop.set(sales_missing_day="empty")
    message = failure(shop.run(A, D))
    assert shop.totals() == shop.totals("raw_sales") == before
    for words in ("from 3 rows to 1", "rows are kept", "lose its rows from"):
        assert words in message
    assert "from 3 rows to 0" in shop.statuses(B)[-1]["error"]

    assert green(shop.run(A, D, force=True)) == [A, B, D]
    assert (
        shop.totals()
        == shop.totals("raw_sales")
        == {A: (1, 1), C: (3, 3), D: (3, 3)}
    )
    assert shop.statuses(B)[-1]["forced"]


def test_closed_days_are_empty_but_failed_uploads_and_wrong_paths_are_not(shop):
    shop.set(sales_missing_day="empty", sales_min_files=2)
    assert "no file matches" in failure(shop.run(A))
    shop.sell(B, 1)
    shop.write(f"{C}.csv", "")
    result = shop.run(A, C)
    assert green(result) == [A]
    assert shop.totals() == {}
    assert "1 of the 2 files" in failure(result)
    assert "zero bytes" in failure(result)


@pytest.mark.usefixtures("_real_spark")
def test_one_run_can_allow_rejects_and_job_status_says_so(shop):
    shop.sell(A, 1, "x")
    assert shop.run(A, max_rejected=0.5).success
    [row] = shop.statuses(A)
    assert row["rows_processed"] == 1
    assert row["rows_rejected"] == 1
    assert row["max_rejected"] == 0.5
    assert list((shop.lakehouse / row["rejects_folder"]).glob("*.json"))


def test_in_a_many_day_input_a_day_without_rows_is_missing_unless_days_may_be_empty(
    shop,
):
    shop.write("all.csv", f"order_date,amount\n{A},-1\n{C},3\n")
    shop.set(sales_input="Files/in/all.csv")
    result = shop.run(A, D)
    assert green(result) == [A, C]
    assert shop.totals() == {A: (-1, 1), C: (3, 1)}
    assert f"no sale is dated {B}; all.csv has {A} to {C}" in failure(result)
    assert "SALES_MISSING_DAY=empty" in failure(result)
    shop.set(sales_missing_day="empty")
    assert shop.run(A, D).success is True
    assert shop.published() == [A, B, C, D]


@pytest.mark.usefixtures("_real_spark")
def test_each_asset_runs_alone_and_the_aggregate_needs_no_input(shop):
    path = shop.write(
        f"{A}.csv", f"order_date,order_id,amount\n{A},x,1\n{A},x,2\n"
    )
    shop.sell(B)
    assert "Materialise it first" in failure(
        shop.run(A, only="aggregated_sales")
    )
    assert green(shop.run(A, B, only="raw_sales"), "raw_sales") == [A, B]
    assert shop.totals() == {}
    assert shop.published() == []

    path.unlink()
    shop.set(sales_order_id_column="order_id")
    assert shop.run(A, B, only="aggregated_sales").success
    assert shop.totals() == {A: (3, 1)}
    assert shop.published() == [A, B]

    before = shop.table("job_status")
    shutil.rmtree(shop.lakehouse / "Tables/job_status")
    assert shop.run(A, B, only="job_status").success
    assert shop.table("job_status").equals(before)


def test_the_checks_alone_audit_their_own_published_day(shop):
    shop.sell(A, 1)
    shop.sell(B, 2)
    shop.run(A, B)
    [path] = shop.lakehouse.glob(f"Tables/raw_sales/*/batch_date={B}/*.parquet")
    path.write_bytes(b"damaged")
    selection = dg.AssetSelection.all_asset_checks()
    merged = dg.Definitions.merge(
        shop.definitions,
        dg.Definitions(jobs=[dg.define_asset_job("j", selection)]),
    )
    found = {
        day: checks(
            merged.resolve_job_def("j").execute_in_process(
                tags={"dagster/partition": day}
            )
        )
        for day in (A, B)
    }
    assert [found[day]["raw_sales", day].passed for day in (A, B)] == [
        True,
        False,
    ]


def test_a_day_that_fails_its_audit_publishes_nothing(shop):
    def spoil():
        for path in shop.lakehouse.glob(
            "Files/*/work/*/totals/*/aggregated/*.parquet"
        ):
            is_spoilt = pl.col("batch_date").cast(str) == B
            pl.read_parquet(path).with_columns(
                orders=pl.col("orders") + is_spoilt
            ).write_parquet(path)

    shop.script.after = [spoil]
    shop.sell(A, 1)
    shop.sell(B, 2)
    found = checks(shop.run(A, B))["aggregated_sales", B]
    assert shop.totals() == shop.totals("raw_sales") == {A: (1, 1)}
    assert found.passed is False
    assert found.metadata["failing_rows"].value == 1
    assert found.metadata["sample"].records[0].data["orders_expected"] == "1"


def test_a_file_that_grows_while_it_is_read_is_not_published(shop):
    shop.sell(A, 1)
    shop.script.after = [lambda: shop.sell(A, 1, 2)]
    assert "changed while it was being read" in failure(shop.run(A))
    assert shop.totals() == {}


@pytest.mark.usefixtures("_real_spark")
def test_a_trial_counts_but_neither_publishes_nor_materialises(shop):
    shop.sell(A, *[1] * 1000)
    result = shop.definitions.resolve_job_def("sales_trial").execute_in_process(
        {"ops": {"trial": {"config": {"sample": 0.1}}}}, partition_key=A
    )
    [output] = [
        e.step_output_data.metadata
        for e in result.all_events
        if e.is_successful_output
    ]
    assert 60 < output["rows"].value < 140
    assert output["running_seconds"].value > 0
    assert result.get_asset_materialization_events() == []
    assert [p.name for p in shop.lakehouse.rglob("*") if p.is_file()] == [
        f"{A}.csv"
    ]


def test_feeds_share_a_code_location_and_a_lakehouse(shop):
    feeds = [
        build_definitions(Settings(sales_prefix=prefix))
        for prefix in ("eu", "us_")
    ]
    merged = dg.Definitions.merge(*feeds)
    dg.Definitions.validate_loadable(merged)
    assert dg.AssetKey("us_raw_sales") in merged.resolve_all_asset_keys()

    shop.set(sales_prefix="eu", sales_file_day_offset=1)
    shop.write(f"{B}.csv", f"order_date,amount\n{A},1\n")
    shop.run(A)
    assert shop.totals("eu_aggregated_sales") == {A: (1, 1)}


@pytest.mark.parametrize("as_delta", [True, False])
def test_someone_elses_table_is_left_alone(shop, as_delta):
    folder = shop.lakehouse / "Tables" / "raw_sales"
    folder.mkdir(parents=True)
    frame = pl.DataFrame({"theirs": [1]})
    frame.write_delta(folder) if as_delta else frame.write_parquet(
        folder / "a.parquet"
    )
    before = sorted(folder.rglob("*"))
    shop.sell(A, 1)
    assert "SALES_PREFIX" in failure(shop.run(A))
    assert sorted(folder.rglob("*")) == before


def test_a_later_export_may_replace_a_file_and_another_shops_may_not(shop):
    day = "2026-03-01"
    first = shop.sell(day, 10, 20, 30)
    shop.run(day)
    first.unlink()
    other = shop.sell(day, 1, 2, 3, suffix="-porto")
    assert "would lose its rows" in failure(shop.run(day))
    other.unlink()
    shop.sell(day, 10, 20, 30, 5, suffix="_v2")
    assert shop.run(day).success
