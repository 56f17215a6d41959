"""`read_table` and `uri`, on both backends and outside any run."""

from concurrent.futures import ProcessPoolExecutor
from datetime import date
from multiprocessing import get_context

import dagster as dg
import polars as pl
import pytest

from fabric_assets import LocalSparkResource
from fabric_assets_tests.support.delta_tables import ODD_KEYS, SALES, write_all


@pytest.fixture(params=["local", "fabric", "fabric with schemas"])
def lakehouse(request, tmp_path):
    """A resource, and the folder of its default schema's tables."""
    if request.param == "local":
        folder = tmp_path / "my [1] 5% lakehouse"
        return LocalSparkResource(folder=str(folder)), folder / "Tables"
    fabric = request.getfixturevalue("fabric")
    fabric.schema = "dbo" if "schemas" in request.param else None
    return fabric.resource(), fabric.folder / "Tables" / (fabric.schema or "")


def test_a_table_is_read_as_its_log_describes_it(lakehouse):
    spark, tables = lakehouse
    write_all(tables)
    for name in ("sold", "SOLD", "dbo.sold"):
        assert spark.read_table(name).sort("n").collect().rows() == SALES
    first_day = spark.read_table("sold").filter(day=date(2026, 3, 1))
    assert first_day.collect().rows() == SALES[:1]
    assert (
        spark.read_table("odd").sort("n").collect()["key"].to_list() == ODD_KEYS
    )
    assert spark.read_table("erased").collect().rows() == [(0,), (2,)]
    nothing = spark.read_table("nothing").collect()
    assert nothing.height == 0
    assert nothing.schema == {"day": pl.Date, "n": pl.Int64}


def read_mapped_columns(resource_type, settings):
    renamed = resource_type(**settings).read_table("renamed")
    assert renamed.filter(pl.col("unit price") > 7).collect().rows() == [(8,)]
    assert renamed.head(1).collect().height == 1
    return renamed.select(pl.len()).collect().item()


def test_a_table_with_mapped_columns_is_read(lakehouse):
    """In another process: deltalake holds the GIL, which the stand-in needs to answer it."""
    spark, tables = lakehouse
    write_all(tables)
    settings = spark.model_dump(exclude_defaults=True)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert (
            pool.submit(read_mapped_columns, type(spark), settings).result()
            == 2
        )


def test_an_unknown_name_is_refused_with_the_known_ones(lakehouse):
    spark, tables = lakehouse
    write_all(tables)
    for name in ("slod", "other.sold", "../Tables/sold", ""):
        with pytest.raises(
            dg.Failure,
            match="Its tables are: erased, nothing, odd, renamed, sold",
        ):
            spark.read_table(name)


def test_a_path_under_tables_finds_its_schema(fabric):
    fabric.schema = "dbo"
    write_all(fabric.folder / "Tables/dbo")
    write_all(fabric.folder / "Tables/other")
    spark = fabric.resource()
    root = spark.uri("Files").removesuffix("Files")
    for path in ("sold", "new", "sold/", "sold/_delta_log"):
        assert spark.uri(f"Tables/{path}") == f"{root}Tables/dbo/{path}"
    for path in ("", "dbo", "dbo/sold", "other", "other/sold", "future/x"):
        assert spark.uri(f"Tables/{path}") == f"{root}Tables/{path}"
    assert spark.read_table("other.sold").collect().height == 3
