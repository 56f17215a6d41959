"""Lookup, GetMetadata, Delete and Copy."""

import gzip
from datetime import UTC, date, datetime
from decimal import Decimal

import openpyxl
import polars as pl
import pytest

from fabric_assets.errors import NotebookError, SettingsError
from fabric_assets_tests.support.workspaces import (
    activity,
    copying,
    dataset,
    files,
    table,
)


def rows(team, name):
    return sorted(
        team.onelake.read_table(f"bronze.{name}").collect().rows(), key=str
    )


def put(team, path, content):
    team.onelake.put_file(f"Bronze/Files/{path}", content)


def test_text_by_wildcard_is_mapped_typed_and_marked_with_its_file(run, team):
    put(
        team,
        "in/a/1.csv",
        '\ufeffid;note;at\r\n007;"say \\"x\\";\nC:\\dir";03/04/2026\r\n',
    )
    put(team, "in/b/2.csv", "id;note;at\n8;a\\b;\n")
    put(team, "in/b/3.txt", "not;this\n")
    source = files("DelimitedText", columnDelimiter=";", firstRowAsHeader=True)
    source["storeSettings"] = {
        "wildcardFolderPath": "in/*",
        "wildcardFileName": "*.csv",
    }
    source["additionalColumns"] = [{"name": "file", "value": "$$FILEPATH"}]
    kinds = {
        "id": "Int32",
        "note": "String",
        "at": "DateTime",
        "file": "String",
    }
    mappings = [{"source": {"name": n}, "sink": {"name": n.upper(), "type": t}} for n, t in kinds.items()]  # fmt: skip
    result = run(copying(source, table("t"), translator={"mappings": mappings}))
    assert result["Copy"].output["rowsCopied"] == 2
    assert rows(team, "t") == [
        (7, 'say "x";\nC:\\dir', datetime(2026, 3, 4, tzinfo=UTC), "a/1.csv"),
        (8, "a\\b", None, "b/2.csv"),
    ]


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("Append", [(1, Decimal("1.00")), (1, Decimal("2.68")), (2, None)]),
        ("Upsert", [(1, Decimal("2.68")), (2, None)]),
        ("OverwriteSchema", [("1", 2.68), ("2", None)]),
    ],
)
def test_json_goes_into_a_table_that_is_there(run, team, action, expected):
    team.put("t", id=[1], price=[Decimal("1.00")])
    put(team, "a.json", '{"ID": "1", "price": 2.68}\n{"ID": "2"}')
    sink = table("t") | {
        "tableActionOption": action,
        "upsertSettings": {"keys": ["id"]},
    }
    assert run(copying(files("Json", "a.json"), sink)).status == "Succeeded"
    assert rows(team, "t") == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [("n\nx\n", "no Int64"), ("n,more\n1,2\n", "no column more"), ("n\n1,2\n", "is no DelimitedText")],
)  # fmt: skip
def test_a_bad_file_fails_the_copy_and_writes_nothing(
    run, team, content, words
):
    put(team, "a.csv", content)
    result = run(
        copying(
            files("DelimitedText", "a.csv", firstRowAsHeader=True), table("raw")
        )
    )
    assert words in result["Copy"].error
    assert team.column("raw") == [1, 2]


def test_nested_json_is_unrolled_by_its_mappings(run, team):
    put(team, "a.json", '[{"shop": {"id": 1}, "lines": [{"n": 5}, {"n": 6}]}]')
    paths = {"shop": "$['shop']['id']", "n": "['n']"}
    mappings = [
        {"source": {"path": path}, "sink": {"name": name}}
        for name, path in paths.items()
    ]
    translator = {"mappings": mappings, "collectionReference": "$['lines']"}
    run(copying(files("Json", "a.json"), table("t"), translator=translator))
    assert rows(team, "t") == [(1, 5), (1, 6)]


@pytest.mark.parametrize("kind", ["DelimitedText", "Json", "Parquet"])
def test_a_table_survives_a_file(run, team, kind):
    team.put(
        "t",
        n=[1, None],
        v=['a,"b"\\', "é\n"],
        on=[True, None],
        day=[date(2026, 3, 1), None],
    )
    before = rows(team, "t")
    file = files(
        kind,
        "out/x",
        **{"firstRowAsHeader": True} if kind == "DelimitedText" else {},
    )
    back = copying(file, table("t")) | {"name": "Back"}
    assert run(copying(table("t"), file), back).status == "Succeeded"
    assert rows(team, "t") == sorted(before * 2, key=str)


def test_a_workbooks_range_becomes_a_table_even_with_spaces_in_names(
    run, team, tmp_path
):
    book = openpyxl.Workbook()
    for row in (["Title"], ["Shop name", "n"], ["Faro", 2]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    put(team, "a.xlsx", (tmp_path / "a.xlsx").read_bytes())
    source = files(
        "Excel", "a.xlsx", sheetName="Sheet", range="A2", firstRowAsHeader=True
    )
    for _ in range(2):
        run(copying(source, table("t")))
    assert team.column("t", "Shop name") == ["Faro", "Faro"]


def test_files_are_moved_listed_and_deleted(run, team):
    put(team, "in/deep/a.bin", gzip.compress(b"x"))
    source = files("Binary", "in/", compression={"type": "gzip"})
    source["storeSettings"] = {
        "recursive": True,
        "deleteFilesAfterCompletion": True,
    }
    result = run(
        copying(source, files("Binary", "out/")),
        activity("Size", "GetMetadata", ["Copy"], **files("Binary", "out/deep/a.bin"), fieldList=["size"]),
        activity("Gone", "GetMetadata", ["Size"], **files("Binary", "in/deep/a.bin"), fieldList=["exists"]),
        activity("Clear", "Delete", ["Gone"], **files("Binary", "out/"), storeSettings={"recursive": True}),
        activity("Left", "GetMetadata", ["Clear"], **files("Binary", ""), fieldList=["childItems"]),
    )  # fmt: skip
    assert [one.output for one in result.activities[1:]] == [
        {"size": 1},
        {"exists": False},
        {"filesDeleted": 1},
        {"childItems": [{"name": "in", "type": "Folder"}]},
    ]


def test_a_select_reads_a_warehouses_copies_and_views(run, team):
    view = "CREATE VIEW [meta].[due] AS SELECT name, n / 2 AS half FROM meta.jobs WHERE last < GETDATE()"
    team.workspace.item("Warehouse", "Wh", {"meta/Views/due.sql": view})
    jobs = {
        "name": ["a", "b"],
        "n": [5, 1],
        "last": [date(2026, 3, 1), date(2026, 3, 9)],
    }
    team.onelake.put_table("wh.meta.jobs", pl.DataFrame(jobs))
    query = "SELECT TOP 5 'x_' + d.name AS [the name], half, (SELECT MAX(n) FROM Bronze.dbo.raw) m FROM meta.due d;"  # fmt: skip
    settings = {
        "datasetSettings": dataset("DataWarehouseTable", "Wh", "DataWarehouse")
    }
    lookup = activity("L", "Lookup", source={"sqlReaderQuery": query}, firstRowOnly=False, **settings)  # fmt: skip
    result = run(lookup, at=datetime(2026, 3, 5, tzinfo=UTC))
    assert result["L"].output["value"] == [
        {"the name": "x_a", "half": 2, "m": 2}
    ]
    with pytest.raises(SettingsError, match="one SELECT"):
        run(
            activity(
                "L",
                "Lookup",
                source={"sqlReaderQuery": "DELETE FROM meta.jobs"},
                **settings,
            )
        )


@pytest.mark.parametrize(
    ("sink", "settings", "words"),
    [
        (
            table("t"),
            {"enableSkipIncompatibleRow": True},
            "option enableSkipIncompatibleRow",
        ),
        (table("t") | {"preCopyScript": "x"}, {}, "option sink.preCopyScript"),
        (files("Json", "../../../out.json"), {}, "leads out"),
    ],
)
def test_what_is_not_implemented_is_refused(run, team, sink, settings, words):
    with pytest.raises(SettingsError, match=words):
        run(copying(table("raw"), sink, **settings))
    assert team.column("t") is None


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        (
            "CONVERT(varchar(10), CAST('2026-01-02 03:00' AS datetime2), 120)",
            "2026-01-02",
        ),
        ("CAST('abcdef' AS varchar(3))", "abc"),
        ("CAST(-2.7 AS int)", -2),
        ("CONVERT(int, '12')", 12),
        ("AVG(n)", 1),
        ("AVG(n * 1.0)", 1.5),
        ("AVG(n) OVER ()", 1),
        ("DATEDIFF(week, '2026-01-03', '2026-01-04')", 1),
        ("DATEDIFF(week, '2026-01-04', '2026-01-10')", 0),
        ("LEN('a ')", 1),
        ("IIF(CONCAT('a', '  ') = 'a', 1, 0)", 1),
        ("IIF(CONCAT('a', '') IN ('b', 'a '), 1, 0)", 1),
        ("IIF('a' IN (SELECT CONCAT('a', ' ') AS padded), 1, 0)", 1),
        ("IIF(CONCAT(' ', 'a') = 'a', 1, 0)", 0),
        ("IIF(CAST('2026-01-02' AS date) > '2026-01-01', 1, 0)", 1),
    ],
)
def test_a_select_keeps_its_t_sql_meaning(run, team, expression, value):
    team.workspace.item("Warehouse", "Wh", {})
    settings = {
        "datasetSettings": dataset("DataWarehouseTable", "Wh", "DataWarehouse")
    }
    source = {"sqlReaderQuery": f"SELECT {expression} AS v FROM Bronze.dbo.raw"}
    result = run(activity("L", "Lookup", source=source, **settings))
    assert result["L"].output["firstRow"] == {"v": value}


def test_texts_that_differ_only_in_padding_are_equal_and_are_not_grouped(
    run, team
):
    team.workspace.item("Warehouse", "Wh", {})
    team.onelake.put_table(
        "wh.dbo.jobs", pl.DataFrame({"kind": ["full  ", "full", "x"]})
    )
    settings = {
        "datasetSettings": dataset("DataWarehouseTable", "Wh", "DataWarehouse")
    }

    def looked_up(query):
        lookup = activity(
            "L", "Lookup", source={"sqlReaderQuery": query}, **settings
        )
        return run(lookup)["L"].output["firstRow"]

    assert looked_up("SELECT COUNT(*) AS n FROM jobs WHERE kind = 'full'") == {
        "n": 2
    }
    with pytest.raises(SettingsError, match="differ only in trailing spaces"):
        looked_up("SELECT DISTINCT kind FROM jobs")


@pytest.mark.parametrize("characters", [1, 7, 1000])
def test_text_gives_the_same_rows_wherever_it_is_cut(
    run, team, monkeypatch, characters
):
    monkeypatch.setattr(
        "fabric_assets.pipelines.formats._CHARACTERS_AT_ONCE", characters
    )
    source = files("DelimitedText", "a.csv", firstRowAsHeader=True)
    put(team, "a.csv", 'a,b\n"1\n2",x\n\n3,"y\n4,z"\n5,"q\\"\n6,r"\n')
    assert run(copying(source, table("t")))["Copy"].output["rowsRead"] == 3
    assert rows(team, "t") == [("1\n2", "x"), ("3", "y\n4,z"), ("5", 'q"\n6,r')]
    put(team, "a.csv", 'a,b\n0,x\n1,"abc\n2,x\n')
    with pytest.raises(NotebookError, match="never closed"):
        team.onelake.run_pipeline(
            team.workspace.pipeline("Q", copying(source, table("t")))
        )
    assert len(rows(team, "t")) == 3


def test_an_upsert_keeps_the_columns_that_its_source_lacks(run, team):
    team.put("t", id=[1], n=["a"], m=["keep"])
    put(team, "a.json", '{"id": 1, "n": "b"}')
    sink = table("t") | {
        "tableActionOption": "Upsert",
        "upsertSettings": {"keys": ["id"]},
    }
    run(copying(files("Json", "a.json"), sink))
    assert rows(team, "t") == [(1, "b", "keep")]


def test_no_digit_is_lost_to_or_from_json_and_names_match_in_any_case(
    run, team
):
    team.put("exact", id=[Decimal("12345678901234567.89")])
    run(copying(table("exact"), files("Json", "out/a.json")))
    assert (
        "12345678901234567.89"
        in next(team.onelake.path.rglob("a.json")).read_text()
    )
    put(team, "in/a.json", '{"id": 12345678901234567890123}')
    put(team, "in/b.json", '{"ID": "x"}')
    run(copying(files("Json", "in/"), table("t")))
    assert rows(team, "t") == [("12345678901234567890123",), ("x",)]
