"""How a notebook's table follows its result's columns, and what its parameters reach."""

import json

import dagster as dg
import pandera.polars as pa
import polars as pl
import pytest

from fabric_assets import notebook_asset
from fabric_assets.lakehouse.columns import wider
from fabric_assets_tests.support.notebooks import DAYS, launch, query_asset
from fabric_assets_tests.support.shop import checks, failure

A = "2026-03-01"
B = "2026-03-02"


def publish(shop, select, *days, **config):
    asset = query_asset(
        shop, "t", f"{DAYS}, {select}" if days else select, daily=bool(days)
    )
    return launch(shop, asset, *days, **config)


def test_a_dropped_column_fails_the_day_unless_every_day_is_replaced(shop):
    publish(shop, "10d revenue", A)
    assert "`result` lacks revenue" in failure(publish(shop, "20d net", B))
    assert publish(shop, "20d net", A, B).success
    assert shop.table("t").columns == ["batch_date", "net"]


def test_a_daily_table_widens_and_keeps_its_old_rows(shop):
    publish(shop, "1 n, 1.5 price", A)
    assert publish(shop, "3000000000L n, 10.25 price", B).success
    assert publish(shop, "1 n, 1.5 price", A).success
    rows = shop.table("t").sort("batch_date")
    assert rows.select("n", pl.col("price").cast(str)).rows() == [
        (1, "1.50"),
        (3000000000, "10.25"),
    ]
    assert "n is string, and long" in failure(
        publish(shop, "'x' n, 1.5 price", A)
    )


def test_a_table_without_days_takes_each_results_columns_and_a_restores(shop):
    publish(shop, "1 n, 'a' old")
    assert publish(shop, "'x' n").success
    assert shop.table("t").to_dicts() == [{"n": "x"}]
    assert publish(shop, "'x' n", restore_attempt=1).success
    assert shop.table("t").to_dicts() == [{"n": 1, "old": "a"}]


@pytest.mark.parametrize(
    ("first", "second", "both"),
    [
        ("integer", "double", "double"),
        ("long", "double", None),
        ("integer", "decimal(5,2)", "decimal(12,2)"),
        ("decimal(38,0)", "decimal(5,2)", None),
        ("date", "timestamp", None),
    ],
)
def test_a_type_widens_only_without_loss(first, second, both):
    assert wider(first, second) == both


def test_a_name_may_have_a_schema(shop):
    shop.set(sales_prefix="dev")
    asset = query_asset(shop, "gold.dim_x", "1 n", daily=False)
    assert asset.key == dg.AssetKey(["gold", "dim_x"])
    assert launch(shop, asset).success
    assert shop.table("gold/dev_dim_x").rows() == [(1,)]


def test_a_warning_is_shown_and_recorded_and_the_day_is_published(shop):
    schema = pa.DataFrameSchema(
        {"n": pa.Column(int, pa.Check.gt(1, raise_warning=True))}
    )
    result = launch(
        shop, query_asset(shop, "t", f"{DAYS}, 1 n", schema=schema), A
    )
    assert result.success
    assert not checks(result, "schema_warnings")["t", A].passed
    assert "greater_than(1)" in shop.statuses(A)[0]["note"]


def run_cells(shop, *cells):
    cells = [
        {"cell_type": "code", "metadata": {"tags": tags}, "source": c}
        for c, *tags in cells
    ]
    cells.append(
        {
            "cell_type": "code",
            "source": "result = spark.sql(f\"select '{label}' label\")",
        }
    )
    (path := shop.folder / "n.ipynb").write_text(json.dumps({"cells": cells}))
    given = {"day": "2026-03-01", "region": "eu"}
    return launch(
        shop,
        notebook_asset("t", path, parameters=given, settings=shop.settings),
    )


def test_what_the_parameter_cell_computes_follows_the_parameters(shop):
    cell = "day = '2020-01-01'\nregion = day\nregion = region.upper()\nlabel = day[:7] + region"
    run_cells(
        shop,
        (cell, "parameters"),
        ("label = 'left by papermill'", "injected-parameters"),
    )
    assert shop.table("t").item() == "2026-03EU"


def test_a_second_parameter_cell_is_named(shop):
    result = run_cells(
        shop, ("day = 0", "parameters"), ("region = 0", "parameters")
    )
    assert "n, cell 1 and n, cell 2" in failure(result)
