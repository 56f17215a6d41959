"""Lineage through Warehouses, pipelines, dataflows and shortcuts, and on to semantic models."""

import json

import dagster as dg
import pytest

from fabric_assets_tests.support.team import copy
from fabric_assets_tests.support.workspaces import (
    activity,
    call,
    copying,
    dataset,
    in_warehouse,
    logical_id,
    table,
)

FACT = (
    "CREATE TABLE [dbo].[Fact] ([Id] int NOT NULL, [Net] decimal(18, 2) NULL)"
)


def plan(team, *arguments):
    done = team.command("plan", *arguments, "--json")
    assert done.code == 0, done.said
    return json.loads(done.said)


def edges(team):
    return {
        " > ".join(edge).replace("wh.dbo.", "") for edge in plan(team)["edges"]
    }


def specs(team):
    return {
        spec.key.to_user_string(): spec
        for spec in team.definitions().resolve_all_asset_specs()
    }


def deps(spec):
    return {dep.asset_key.to_user_string() for dep in spec.deps}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "INSERT INTO a SELECT * FROM b INSERT c SELECT * FROM d",
            {"b > a", "d > c"},
        ),
        ("UPDATE x SET n = y.n FROM a x JOIN b y ON x.id = y.id", {"b > a"}),
        (
            "WITH w AS (SELECT * FROM b) INSERT INTO a SELECT * FROM w",
            {"b > a"},
        ),
        ("SELECT * INTO #t FROM b; INSERT INTO a SELECT * FROM #t", {"b > a"}),
        (
            "MERGE a USING b ON a.id = b.id WHEN MATCHED THEN UPDATE SET n = b.n;",
            {"b > a"},
        ),
        (
            "CREATE TABLE s AS SELECT * FROM b; INSERT a SELECT * FROM s; DROP TABLE s",
            {"b > a"},
        ),
        (
            "INSERT INTO a SELECT * FROM [Bronze].[dbo].[Raw]",
            {"bronze.raw > a"},
        ),
        (
            "-- INSERT INTO a SELECT * FROM b\nPRINT 'INSERT INTO a SELECT * FROM c'",
            set(),
        ),
        (
            "IF EXISTS (SELECT 1 FROM c) INSERT INTO a SELECT * FROM b, d",
            {"b > a", "d > a"},
        ),
    ],
)
def test_a_procedure_gives_edges_statement_by_statement(team, body, expected):
    team.workspace.warehouse(
        "Wh", load=f"CREATE PROCEDURE dbo.load AS BEGIN\n{body}\nEND"
    )
    assert edges(team) == expected


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        (
            "CREATE TABLE #t (n int); EXEC inner; INSERT a SELECT * FROM #t",
            "INSERT #t SELECT * FROM b",
        ),
        ("INSERT INTO a EXEC inner", "SELECT * FROM b"),
    ],
)
def test_rows_are_followed_from_a_procedure_into_its_caller(team, outer, inner):
    outer = outer.replace("inner", "dbo.second")
    team.workspace.warehouse(
        "Wh",
        first=f"CREATE PROC first AS {outer}",
        second=f"CREATE PROC second AS {inner}",
    )
    assert edges(team) == {"b > a"}


def test_a_write_to_a_view_reaches_its_table(team):
    team.workspace.warehouse(
        "Wh",
        v="CREATE VIEW v AS SELECT * FROM a",
        p="CREATE PROC p AS INSERT v SELECT * FROM b",
    )
    assert edges(team) == {"a > v", "b > a"}


@pytest.mark.parametrize("how", ["EXEC (@sql)", "EXEC sp_executesql @sql"])
def test_dynamic_sql_is_unresolved_and_gives_no_edge(team, how):
    body = (
        f"DECLARE @sql nvarchar(max) = 'INSERT INTO a SELECT * FROM b'; {how}"
    )
    team.workspace.warehouse("Wh", load=f"CREATE PROC dbo.load AS {body}")
    assert edges(team) == set()
    assert plan(team)["unresolved"] == [
        "The procedure wh.dbo.load runs dynamic SQL."
    ]


def test_each_edge_names_the_item_that_makes_it(team):
    target = {
        "oneLake": {"itemId": logical_id("Wh"), "path": "Tables/dbo/Fact"}
    }
    team.workspace.lakehouse(
        "Mart", shortcuts=[{"name": "f", "path": "/Tables", "target": target}]
    )
    team.workspace.warehouse(
        "Wh", Fact=FACT, v="CREATE VIEW dbo.v AS SELECT * FROM dbo.Fact"
    )
    sink = dataset(
        "DataWarehouseTable", "Wh", "DataWarehouse", schema="dbo", table="Fact"
    )
    text = {
        "type": "Expression",
        "value": "INSERT INTO s SELECT * FROM v WHERE d = '@{utcNow()}'",
    }
    team.workspace.pipeline(
        "P",
        copying(table("raw"), {"datasetSettings": sink}),
        in_warehouse("Sum", "Script", scripts=[{"text": text}]),
    )
    mashup = f"""section Section1;
        [DataDestinations = {{[Definition = [QueryName = "To"]]}}]
        shared Clean = let
            Lake = Lakehouse.Contents([]){{[lakehouseId = "{logical_id("Bronze")}"]}}[Data],
            Rows = Lake{{[Id = "raw", ItemKind = "Table"]}}[Data] in Rows;
        shared To = let
            Lake = Lakehouse.Contents([]){{[lakehouseId = "{logical_id("Bronze")}"]}}[Data],
            Rows = Lake{{[Id = "clean", ItemKind = "Table"]}}[Data] in Rows;"""
    team.workspace.item("Dataflow", "Tidy", {"mashup.pq": mashup})

    makers = {
        edge["downstream"]: edge["made_by"]
        for edge in plan(team)["edge_makers"]
    }
    assert makers == {
        "wh.dbo.fact": ["Copy P/Copy"],
        "wh.dbo.v": ["view wh.dbo.v"],
        "wh.dbo.s": ["activity P/Sum"],
        "bronze.clean": ["dataflow Tidy"],
        "mart.f": ["shortcut in Mart"],
    }


@pytest.fixture
def mart(team):
    """A notebook fills silver, and a procedure the Warehouse's Fact, through a view that reads Fact."""
    team.notebook("Silver", copy("raw", "silver"))
    team.workspace.warehouse(
        "Wh",
        Fact=FACT,
        fresh="CREATE VIEW dbo.fresh AS SELECT * FROM Bronze.dbo.silver EXCEPT SELECT * FROM Fact",
        load="CREATE PROCEDURE dbo.load AS INSERT INTO Fact SELECT * FROM fresh",
    )
    load = in_warehouse(
        "Load",
        "SqlServerStoredProcedure",
        ["Silver"],
        storedProcedureName="load",
    )
    team.workspace.pipeline("P", call("Silver"), load)
    team.workspace.model("Sales", "Wh", Fact=["Net"])
    team.configure(
        local={"skip": ["Load"]}, checks={"wh.fact": {"not_null": ["Net"]}}
    )
    return team


def test_a_cycle_is_shown_and_cut_where_a_view_reads_the_table_back(mart):
    assert plan(mart)["cycles"] == [["wh.dbo.fact", "wh.dbo.fresh"]]
    assets = specs(mart)
    assert deps(assets["wh/dbo/fact"]) == {"wh/dbo/fresh"}
    assert deps(assets["wh/dbo/fresh"]) == {"bronze/silver"}
    assert "also made from `wh.dbo.fact`" in assets["wh/dbo/fresh"].description
    assert deps(assets["semantic_models/Sales"]) == {"wh/dbo/fact"}


def test_a_warehouses_table_shows_its_columns_and_its_views_lie_apart(mart):
    assets = specs(mart)
    schema = assets["wh/dbo/fact"].metadata["dagster/column_schema"]
    assert [column.name for column in schema.columns] == ["Id", "Net"]
    assert assets["wh/dbo/fact"].kinds == {"sql", "pipeline"}
    assert assets["wh/dbo/fresh"].group_name == "wh_views"


def test_a_skipped_procedures_table_is_the_steps_asset_but_is_not_made_or_checked_here(
    mart,
):
    step = mart.definitions().get_assets_def(dg.AssetKey(["bronze", "silver"]))
    assert dg.AssetKey(["wh", "dbo", "fact"]) in step.keys
    result = mart.run()
    assert result.success
    assert set(result.made) == {"silver"}
    assert result.failed == {}


def test_plan_begins_with_a_summary(mart):
    summary = mart.command("plan").said.partition("\n\n")[0]
    assert "The pipeline P, as 1 step" in summary
    assert "1 more table written only on Fabric" in summary
    assert "1 cycle" in summary
    assert "Questions    None" in summary


def test_plan_of_one_table_shows_both_directions(mart):
    said = mart.command("plan", "bronze.silver").said
    upstream, _, downstream = said.partition("Downstream")
    assert "  bronze.raw  (by notebook Silver)" in upstream
    assert "    wh.dbo.fact  (by procedure wh.dbo.load)" in downstream
    assert "      the semantic model Sales" in downstream
    assert plan(mart, "bronze.raw")["models"] == ["Sales"]


def test_a_column_that_a_warehouses_definition_lacks_fails_the_run(mart):
    mart.workspace.model("Sales", "Wh", Fact=["Gross"])
    expected = "The semantic model Sales uses the column Gross, which wh.dbo.fact does not have."
    assert expected in mart.command("plan").said
    assert expected in mart.run().errors


def test_a_table_that_a_warehouses_files_lack_fails_the_run(mart):
    mart.workspace.model("Sales", "Wh", Facts=["Net"])
    assert (
        "uses the table wh.dbo.facts, which does not exist" in mart.run().errors
    )


def test_a_lookup_on_a_view_needs_the_tables_beneath_it(team):
    team.workspace.warehouse(
        "Wh", Fact=FACT, v="CREATE VIEW dbo.v AS SELECT * FROM dbo.Fact"
    )
    source = dataset("DataWarehouseTable", "Wh", "DataWarehouse")
    query = {"sqlReaderQuery": "SELECT * FROM v"}
    team.workspace.pipeline(
        "P", activity("Get", "Lookup", source=query, datasetSettings=source)
    )
    inputs = team.command("plan").said.partition("Outside inputs")[2]
    assert inputs.split() == ["wh.dbo.fact"]


def test_a_pipeline_outside_the_job_is_upstream_of_the_input_that_it_copies(
    team,
):
    team.notebook("Silver", copy("raw", "silver"))
    team.workspace.pipeline("Fetch", copying(table("source"), table("raw")))
    team.configure(pipelines=[])
    assert deps(specs(team)["bronze/raw"]) == {
        "pipelines/Fetch",
        "bronze/source",
    }


def test_own_assets_takes_a_pattern(mart):
    mart.configure(own_assets=["wh.dbo.fr*"])
    declared = {
        getattr(asset, "key", None)
        for asset in mart.definitions().assets
        if isinstance(asset, dg.AssetSpec)
    }
    assert dg.AssetKey(["wh", "dbo", "fresh"]) not in declared
    assert dg.AssetKey(["bronze", "raw"]) in declared
