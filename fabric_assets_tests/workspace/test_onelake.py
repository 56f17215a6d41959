"""What an unchanged notebook does to local lakehouses."""

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from fabric_assets.errors import FabricAssetsError, NotebookError
from fabric_assets_tests.support.workspaces import logical_id

START = "frame((1, 'a'), (2, 'b'), (3, None)).write.saveAsTable('t')"
OLD = [[1, "a"], [2, "b"], [3, None]]


def test_every_kind_of_name_and_path_leads_to_its_folder(
    evaluate, workspace, onelake
):
    target = {
        "oneLake": {"itemId": logical_id("Gold"), "path": "Tables/sales/d"}
    }
    workspace.lakehouse(
        "Bronze",
        shortcuts=[{"name": "cut", "path": "/Tables", "target": target}],
    )
    host = "abfss://ws@onelake.dfs.fabric.microsoft.com"
    found = evaluate(
        f"""
        spark.sql("create schema gold.sales")
        for name in ("A", "bronze.b", "Gold.dbo.c", "ws.gold.sales.d"):
            spark.range(1).write.saveAsTable(name)
        for path in ("Tables/e", "{host}/Gold.Lakehouse/Tables/dbo/f", "{host}/{logical_id("Gold")}/Files/g"):
            spark.range(1).write.save(path)
        import polars
        outside_spark = polars.read_delta("{host}/Bronze.Lakehouse/Tables/a").height
        """,
        "[rows('cut'), outside_spark, rows('select gold.sales.d.id from gold.sales.d')]",
    )
    folders = sorted(
        str(log.parent.relative_to(onelake.path))
        for log in onelake.path.rglob("_delta_log")
    )
    assert found == [[[0]], 1, [[0]]]
    assert folders == [
        *(f"Bronze/Tables/{name}" for name in "abe"),
        *(
            f"Gold/{path}"
            for path in (
                "Files/g",
                "Tables/dbo/c",
                "Tables/dbo/f",
                "Tables/sales/d",
            )
        ),
    ]


@pytest.mark.parametrize(
    "code",
    [
        "spark.sql(\"delete from ws.bronze.dbo.t where ws.bronze.dbo.t.v <> 'a'\")",
        "DeltaTable.forPath(spark, 'Tables/t').delete('id = 2')",
        "spark.sql('create table c shallow clone t'); spark.sql('drop table if exists nothing'); spark.sql('delete from delta.`Tables/t` where id = 2')",
        "spark.sql('optimize t zorder by (id) vorder'); spark.sql(\"alter table t set tblproperties ('delta.parquet.vorder.enabled' = true)\"); spark.sql('delete from t where id = 2')",
    ],
)  # fmt: skip
def test_what_spark_leaves_is_read_without_it(evaluate, onelake, code):
    assert evaluate(START, code, "rows('t')") == [OLD[0], OLD[2]]
    assert sorted(
        map(list, onelake.read_table("bronze.t").collect().rows())
    ) == [
        OLD[0],
        OLD[2],
    ]


def test_a_clone_and_a_table_that_lies_elsewhere_last(evaluate, onelake):
    evaluate(
        START,
        "spark.sql('create table gold.dbo.c shallow clone t')",
        "spark.table('t').write.saveAsTable('e', path='Files/my e')",
        "0",
    )
    assert onelake.read_table("gold.dbo.c").collect().height == 3
    assert onelake.read_table("bronze.e").collect().height == 3
    found = evaluate(
        "before = rows('e'); spark.sql('drop table e'); spark.sql('drop table gold.dbo.c')",
        "[before, spark.read.load('Files/my e').count(), spark.catalog.tableExists('e')]",
    )
    assert found == [OLD, 3, False]
    assert not (onelake.path / "Gold/Tables/dbo/c").exists()


def test_javas_own_catalog_knows_the_tables(evaluate, onelake):
    onelake.put_table("gold.t", pl.DataFrame({"id": [1]}))
    names = "[('gold.dbo.t',), ('dbo', 't'), ('t',), ('u',)]"
    exists = f"[spark._jsparkSession.catalog().tableExists(*name) for name in {names}]"
    assert evaluate(exists, lakehouse="Gold") == [True, True, True, False]


def test_schemas_are_made_listed_used_and_dropped(evaluate, onelake):
    found = evaluate(
        "%%sql\ncreate schema s; create table s.t as select 1 n; create schema old; use s",
        "seen = [rows('t'), rows('show schemas'), rows('show tables in s'), spark.catalog.currentDatabase()]",
        "%%sql\ndrop schema old",
        "[*seen, [d.name for d in spark.catalog.listDatabases()]]",
        lakehouse="Gold",
    )
    assert found == [
        [[1]],
        [["dbo"], ["old"], ["s"]],
        [["s", "t", False]],
        "s",
        ["dbo", "s"],
    ]


def test_a_lake_view_is_built_refreshed_and_takes_no_writes(evaluate):
    make = "create materialized lake view if not exists v (constraint c check (id >= 1) on mismatch drop) as select * from u"
    found = evaluate(
        f"spark.range(2).write.saveAsTable('u'); spark.sql({make!r})",
        f"spark.sql('insert into u values (5)'); spark.sql({make!r}); kept = rows('v')",
        "spark.sql('refresh materialized lake view dbo.v full')",
        "try:\n    spark.sql('delete from v')\nexcept Exception as error:\n    said = str(error)",
        "[kept, rows('v'), rows('show materialized lake views'), 'takes no writes' in said]",
        lakehouse="Gold",
    )
    assert found == [[[1]], [[1], [5]], [["v"]], True]


def test_a_lake_views_constraint_can_fail_it(evaluate):
    with pytest.raises(NotebookError, match="breaks the constraint c"):
        evaluate("%%sql\ncreate materialized lake view v (constraint c check (id > 0)) as select * from range(2)", "0")  # fmt: skip


def test_a_view_lasts_into_another_notebook_and_can_outlive_its_table(evaluate):
    evaluate(START, "%%sql\ncreate view v (n) as select id from t -- all", "0")
    assert evaluate(
        "rows('select sum(n) from bronze.v')", lakehouse="Gold"
    ) == [[6]]
    evaluate("%%sql\ndrop table t", "0")
    with pytest.raises(NotebookError, match="TABLE_OR_VIEW_NOT_FOUND"):
        evaluate("rows('v')")
    assert (
        evaluate("%%sql\ndrop view v", "spark.catalog.tableExists('v')")
        is False
    )


def test_without_a_default_lakehouse_a_bare_name_is_saved_nowhere(evaluate):
    assert evaluate(
        "spark.range(1).createTempView('v')", "rows('v')", lakehouse=None
    ) == [[0]]
    with pytest.raises(FabricAssetsError, match="no default lakehouse"):
        evaluate(START, "0", lakehouse=None)


def test_an_outside_address_leads_to_its_local_folder(
    evaluate, workspace, onelake
):
    raw = "abfss://raw@acme.dfs.core.windows.net"
    workspace.configure(local={"paths": {f"{raw}/in": "Bronze/Files/raw"}})
    onelake.put_file("bronze/Files/raw/a.csv", "n\n7\n")
    found = evaluate(
        f"import pandas\n[file] = notebookutils.fs.ls('{raw}/in')",
        "[spark.read.csv(file.path).count(), int(pandas.read_csv(file.path).n[0]), sc.textFile(file.path).count()]",
    )
    assert found == [2, 7, 2]


def test_a_stream_needs_no_checkpoint_of_its_own(evaluate):
    stream = "spark.readStream.table('bronze.t').writeStream.trigger(availableNow=True)"
    each = "foreachBatch(lambda rows, _: rows.write.saveAsTable('gold.dbo.u')).start()"
    assert (
        evaluate(
            START, f"{stream}.{each}.awaitTermination()", "rows('gold.dbo.u')"
        )
        == OLD
    )


def test_earlier_frames_and_views_see_later_commits(evaluate):
    found = evaluate(
        "spark.sql('create table t (id int, v string) partitioned by (v)')",
        "early = spark.table('t').cache(); early.count(); early.createTempView('seen')",
        "%%sql\ncreate view kept as select v from t; insert into t values (1, 'a'); delete "
        "from t where id = 0",
        "[early.count(), rows('seen'), rows('kept'), rows('select * from t version as of 0'),"
        " sorted(t.name for t in spark.catalog.listTables())]",
    )
    assert found == [1, [[1, "a"]], [["a"]], [], ["kept", "seen", "t"]]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "spark.range(1).write.format('parquet').saveAsTable('x')",
            "in the format parquet",
        ),
        ("spark.read.format('jdbc').load()", "through jdbc"),
        ("spark.read.synapsesql('a.b.c')", "synapsesql"),
        (
            "spark.read.load('abfss://w@onelake.dfs.fabric.microsoft.com/0c3cc229-e969-5110-86dd-e0902a8c4ed0/Tables/x')",
            "is not known here",
        ),
        (
            "notebookutils.notebook.run('Mine', 9, {}, 'Prod')",
            "of the workspace Prod",
        ),
        (
            "DeltaTable.forName(spark, 'owned').alias('o').delete()",
            "belongs to scores",
        ),
        (
            "spark.range(1).write.mode('overwrite').parquet('Tables/owned')",
            "belongs to scores",
        ),
        (
            "spark.range(1).write.insertInto('bronze.owned')",
            "belongs to scores",
        ),
        ("spark.sql('drop table owned')", "belongs to scores"),
        (
            "spark.sql('with c as (select 1) insert into delta.`Tables/owned` from c select *')",
            "belongs to scores",
        ),
        ("spark.table('Elsewhere.x')", "lakehouses: {Elsewhere: <name>}"),
        (
            "spark.read.csv('abfss://c@account.dfs.core.windows.net/x')",
            "nothing is fetched",
        ),
        (
            "import sempy.fabric as fabric; fabric.list_datasets()",
            "sempy.fabric.list_datasets",
        ),
        (
            "notebookutils.credentials.getSecret('vault', 'my-key')",
            "SECRET_MY_KEY",
        ),
        ("spark.sql('delete from owned')", "belongs to scores"),
        ("notebookutils.fs.rm('Tables/owned', True)", "belongs to scores"),
        (
            "import polars; polars.DataFrame({'id': [2]}).write_delta('/lakehouse/default/Tables/owned', mode='append')",
            "belongs to scores",
        ),
        (
            "name = 'no-such-package'\n    %pip install {name}",
            "no-such-package was not installed",
        ),
    ],
)
def test_what_cannot_be_done_fails_even_inside_try(
    evaluate, onelake, code, words
):
    ours = {"fabric-assets.format": "3", "fabric-assets.owner": "scores"}
    write_deltalake(
        owned := onelake.path / "Bronze/Tables/owned", pl.DataFrame({"id": [1]})
    )
    DeltaTable(owned).alter.set_table_properties(
        ours, raise_if_not_exists=False
    )
    with pytest.raises(FabricAssetsError) as raised:
        evaluate(
            f"try:\n    {code}\nexcept:\n    spark.range(1).write.saveAsTable('fallback')",
            "1",
        )
    assert str(raised.value).startswith("Mine, cell 2: ")
    assert words in str(raised.value)
    assert not (onelake.path / "Bronze/Tables/fallback").exists()


def test_notebooks_run_each_other_and_keep_secrets(
    evaluate, workspace, monkeypatch, caplog
):
    monkeypatch.setenv("SECRET_KEY", "hunter2")
    workspace.notebook("deep/Helpers", "shared = 5")
    workspace.notebook(
        "Child", "mssparkutils.notebook.exit(int(n) + 1)", parameters="n = 0"
    )
    workspace.item(
        "VariableLibrary",
        "Lib",
        {"variables.json": {"variables": [{"name": "a", "value": 3}]}},
    )
    found = evaluate(
        "%run HELPERS",
        """
        print("It is", notebookutils.credentials.getSecret("vault", "key"))
        second = {"name": "b", "path": "Child", "args": {"n": "@activity('a').exitValue()"}, "dependencies": ["a"]}
        both = notebookutils.notebook.runMultiple({"activities": [second, {"name": "a", "path": "Child"}]})
        """,
        "[notebookutils.notebook.run('Child', 90, {'n': shared}), both['b']['exitVal'],"
        " notebookutils.variableLibrary.getLibrary('Lib').a,"
        " notebookutils.runtime.context['defaultLakehouseName']]",
    )
    assert found == ["6", "2", 3, "Bronze"]
    assert "It is [REDACTED]" in caplog.text


def test_a_python_notebook_needs_no_spark(workspace, onelake):
    onelake.put_table("bronze.orders", pl.DataFrame({"id": [1, 1]}))
    code = """
        import polars as pl
        rows = pl.read_delta("/lakehouse/default/Tables/orders").unique()
        rows.write_delta(f"abfss://w@onelake.dfs.fabric.microsoft.com/Gold.Lakehouse/Tables/dbo/{name}")
        assert "spark" not in globals()
    """
    notebook = workspace.notebook(
        "Py", code, parameters="name = ''", kernel_info={"name": "jupyter"}
    )
    onelake.run(notebook, name="orders")
    assert onelake.read_table("gold.dbo.orders").collect().height == 1


def test_a_temporary_view_does_not_change_a_lasting_one(evaluate):
    code = "spark.sql('create view v as select * from t'); spark.range(1).createTempView('t')"
    assert evaluate(START, code, "rows('v')") == OLD


def test_a_udf_may_call_a_librarys_reader(evaluate):
    code = """
        import io, pandas
        first = F.udf(lambda text: int(pandas.read_csv(io.StringIO(text)).n[0]), "int")
    """
    assert evaluate(
        code, "spark.range(1).select(first(F.lit('n\\n7'))).first()"
    ) == [7]


def test_a_views_names_and_paths_mean_what_they_did_when_it_was_made(
    evaluate, onelake
):
    for lakehouse, n in (("Bronze", 1), ("Gold", 3)):
        onelake.put_table(f"{lakehouse}.t", {"n": [n]})
        onelake.put_file(f"{lakehouse}/Files/x.csv", str(n))
    address = (
        "abfss://ws@onelake.dfs.fabric.microsoft.com/Gold.Lakehouse/Files/x.csv"
    )
    view = f"create view v as select * from csv.`Files/x.csv` union all select * from csv.`{address}`"
    evaluate(f"%%sql\ncreate materialized lake view m as select * from t; {view}", "0", lakehouse="Gold")  # fmt: skip
    found = evaluate(
        "spark.range(1).createTempView('t'); spark.sql('refresh materialized lake view gold.dbo.m')",
        "spark.sql('use gold.dbo'); name = spark.catalog.currentDatabase()",
        "[rows(f'{name}.m'), rows('gold.dbo.v'), rows(\"execute immediate 'select * from bronze.t'\")]",
    )
    assert found == [[[3]], [["3"], ["3"]], [[1]]]


def test_a_name_that_is_both_a_schemas_and_a_lakehouses_is_refused(evaluate):
    with pytest.raises(
        FabricAssetsError, match="may be a schema of Gold or a lakehouse"
    ):
        evaluate(
            "%%sql\ncreate schema if not exists bronze", "0", lakehouse="Gold"
        )


def test_removing_a_shortcut_keeps_its_target(evaluate, workspace, onelake):
    target = {"oneLake": {"itemId": logical_id("Gold"), "path": "Files/in"}}
    workspace.lakehouse(
        "Bronze",
        shortcuts=[{"name": "Cut", "path": "/Files", "target": target}],
    )
    onelake.put_file("Gold/Files/in/a.csv", "1")
    assert evaluate("n = spark.read.csv('Files/Cut').count(); notebookutils.fs.rm('Files/Cut', True)", "n") == 1  # fmt: skip
    assert (onelake.path / "Gold/Files/in/a.csv").exists()


def test_a_path_is_literal_where_there_are_schemas(evaluate, onelake):
    evaluate(
        "spark.range(1).write.format('delta').save('Tables/x')",
        "0",
        lakehouse="Gold",
    )
    assert (onelake.path / "Gold/Tables/x/_delta_log").is_dir()
    assert not (onelake.path / "Gold/Tables/dbo/x").exists()
