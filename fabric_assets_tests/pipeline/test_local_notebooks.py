"""Notebooks as people write them for Fabric, on local Spark."""

import json
import os
import threading
from datetime import timedelta
from types import SimpleNamespace

import dagster as dg
import psutil
import pytest

from fabric_assets import Compute, LocalSparkResource
from fabric_assets.engines.local import resource
from fabric_assets.engines.local.resource import LocalJob
from fabric_assets.errors import NotebookError
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets_tests.fabric.test_jobs import AWKWARD, STARS, source
from fabric_assets_tests.fabric.test_progress import on_message, waiting_for
from fabric_assets_tests.support import delta_tables
from fabric_assets_tests.support.shop import failure, wait_for

NEXT = f"\n\n# CELL {STARS}\n\n"


@pytest.fixture
def lakehouse(tmp_path):
    delta_tables.write_all(tmp_path / "lakehouse/Tables")
    return tmp_path / "lakehouse"


@pytest.fixture
def run(spark, tmp_path):
    """Runs cells. The result's `tries` counts the first try and one retry, if that is allowed."""

    def materialise(*cells, notebook="mine.py", retries=1, **options):
        (tmp_path / "mine.py").write_text(source(NEXT.join(cells)))
        tries = []

        @dg.asset(retry_policy=dg.RetryPolicy(retries))
        def mine(context, spark: LocalSparkResource):
            tries.append(context.retry_number)
            return spark.run_notebook(
                context, notebook, {"a": AWKWARD}
            ).exit_value

        resources = {"spark": LocalSparkResource(**options)}
        result = dg.materialize_to_memory(
            [mine], resources=resources, raise_on_error=False
        )
        result.tries = len(tries)
        return result

    return materialise


@pytest.fixture
def evaluate(run):
    """The value of an expression after some cells, through JSON."""

    def value(*cells, **options):
        leave = f"import json\nnotebookutils.notebook.exit(json.dumps({cells[-1]}, default=str))"
        result = run(*cells[:-1], leave, **options)
        assert result.success, failure(result)
        return json.loads(result.output_for_node("mine"))

    return value


def test_parameters_arrive_as_text_and_exit_ends_the_notebook(run):
    assert (
        run("notebookutils.notebook.exit(a)\n1 / 0").output_for_node("mine")
        == AWKWARD
    )


def test_a_table_is_what_its_log_says_on_every_run(evaluate, lakehouse):
    names = "('sold', 'odd', 'nothing', 'erased')"
    sold, odd, nothing, erased, renamed, first = evaluate(
        f"[*(spark.table(name).sort('n').collect() for name in {names}),"
        " spark.table('renamed').collect(),"
        " spark.read.format('delta').option('versionAsOf', 1).load('Tables/sold').count()]"
    )
    assert sold == [[str(day), n, note] for day, n, note in delta_tables.SALES]
    assert [key for key, _ in odd] == delta_tables.ODD_KEYS
    assert nothing == []
    assert erased == [[0], [2]]
    assert renamed == [[7], [8]]
    assert first == 2

    table = lakehouse / "Tables/sold"
    delta_tables.commit(
        table,
        delta_tables.add(table, "z.parquet", {"n": [4]}, day="2026-03-03"),
    )
    assert evaluate("spark.sql('select sum(n) from sold').first()") == [10]


def test_partition_values_keep_their_types(evaluate, tmp_path):
    table = tmp_path / "lakehouse/Tables/typed"
    kinds = {
        "t": "timestamp",
        "d": "decimal(9,2)",
        "b": "boolean",
        "i": "integer",
    }
    values = {
        "t": "2026-03-01 01:02:03.000456",
        "d": "-1.50",
        "b": "true",
        "i": "-3",
    }
    fields = [
        delta_tables.field(name, kind)
        for name, kind in {**kinds, "n": "long"}.items()
    ]
    delta_tables.create(table, fields, kinds)
    delta_tables.commit(
        table, delta_tables.add(table, "a.parquet", {"n": [1]}, **values)
    )
    query = "select string(t), string(d), string(b), string(i) from typed"
    assert evaluate(f"spark.sql({query!r}).first()") == list(values.values())


def test_each_way_to_name_a_table_reads_it(evaluate, lakehouse):
    (broken := lakehouse / "Tables/n/_delta_log").mkdir(parents=True)
    (broken / f"{0:020}.json").write_text("not a log, and named like a column")
    frames = [
        "spark.read.table('SOLD').select('sold.n')",
        "spark.table('Sales.dbo.sold')",
        "spark.read.load('Tables/sold')",
        "SparkSession.builder.getOrCreate().table('dbo.sold')",
        "spark.table('copied')",
        "spark.sql('select sold.n from dbo.sold where n > :least', {'least': 0})",
        "spark.sql('select s.n from Sales.sold s join `Sales`.dbo.sold on s.n = sold.n')",
        "spark.sql('with sold as (select 9 n) select n from dbo.sold')",
        "spark.sql('select sales.sold n from (select n sold from Sales.sold) sales')",
        "spark.sql('from {t} select n where n in (select n from dbo.odd)', t=spark.table('sold'))",
        "spark.sql('create temp view odd as from odd select n where n < 4') and spark.table('odd')",
        "spark.sql('select n from identifier(:name)', {'name': 'sold'})",
        "spark.sql('select n from delta.`Tables/sold`')",
    ]
    totals, exists = evaluate(
        '# MAGIC %%configure -f\n# MAGIC {"defaultLakehouse": {"name": "Sales"}}',
        "# MAGIC %%sql\n# MAGIC -- it's a copy;\n"
        "# MAGIC create temp view copied as select n, ';' from sold; select 1; -- done",
        f"from pyspark.sql import SparkSession\nframes = [{', '.join(frames)}]",
        "[[sum(row.n for row in frame.collect()) for frame in frames],"
        " [spark.catalog.tableExists(name) for name in ('odd', 'dbo.odd', 'other.odd', 'none')]]",
    )
    assert totals == [6] * len(frames)
    assert exists == [True, True, False, False]


def test_files_and_the_utilities_mean_the_lakehouse(evaluate, tmp_path):
    found = evaluate(
        """
from notebookutils import mssparkutils
fs = mssparkutils.fs
fs.put("Files/in/a.csv", "1\\n")
fs.append("Files/in/a.csv", "2\\n")
fs.mkdirs("Files/copy")
fs.cp("Files/in/a.csv", "Files/copy")
fs.mv("Files/copy/a.csv", "Files/copy/b.csv")
fs.rm("Files/in", True)
rows = spark.read.csv(fs.ls("Files/copy")[0].path)
rows.write.parquet("Files/out")
display(rows, summary=True)
display([1])
name = "b.csv"
""",
        "[spark.read.parquet('Files/out').count(), fs.exists('Files/in'),"
        " fs.head('Files/copy/b.csv', 1), open(f'/lakehouse/default/Files/copy/{name}').read()]",
    )
    assert found == [2, False, "1", "1\n2\n"]
    assert sorted(
        path.name for path in (tmp_path / "lakehouse/Files").iterdir()
    ) == [
        "copy",
        "out",
    ]


def test_a_session_starts_as_fabrics_and_leaves_nothing_to_the_next(evaluate):
    state = (
        "[spark.conf.get('spark.sql.caseSensitive'), spark.conf.get('mine', None),"
        " spark.conf.get('spark.sql.cbo.enabled'), spark.catalog.tableExists('v'),"
        " spark.catalog.tableExists('global_temp.g'), spark.sql('select int(\"x\")').first()[0]]"
    )
    first = evaluate(
        '# MAGIC %%configure\n# MAGIC {"driverMemory": "56g", "conf": {"mine": 1}}',
        "spark.conf.set('spark.sql.caseSensitive', 'true')\n"
        "spark.range(1).createTempView('v')\nspark.range(1).createGlobalTempView('g')\n"
        "spark.stop()",
        state,
        compute=Compute(spark_properties={"spark.sql.cbo.enabled": "true"}),
    )
    assert first == ["true", "1", "true", True, True, None]
    assert evaluate(state) == ["false", None, "false", False, False, None]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("1 / 0", "mine, cell 2: ZeroDivisionError"),
        ("spark.table('other.sold')", "TABLE_OR_VIEW_NOT_FOUND"),
        ("spark.sql('select * from slod')", "TABLE_OR_VIEW_NOT_FOUND"),
        ("# MAGIC %%spark\n# MAGIC val x = 1", "Only Fabric can run %%spark"),
        ("%run Elsewhere", "'%run Elsewhere' names no .ipynb"),
        (
            "notebookutils.credentials.getToken('x')",
            "Only Fabric can run getToken",
        ),
        ("notebookutils.fs.rm('', True)", "whole lakehouse"),
        ("open('/lakehouse' + '/default/Files/x')", "is not mounted here"),
        (
            "spark.sql('/* new */ create table x using parquet as select 1')",
            "the format parquet",
        ),
    ],
)
def test_what_cannot_run_locally_is_named_and_not_retried(
    run, lakehouse, code, words
):
    before = sorted(lakehouse.rglob("*"))
    result = run(code)
    assert words in failure(result)
    assert result.tries == 1
    assert sorted(lakehouse.rglob("*")) == before


def test_a_missing_data_file_is_an_error_and_not_fewer_rows(run, lakehouse):
    (lakehouse / "Tables/odd/0.parquet").unlink()
    assert "0.parquet" in failure(run("spark.table('odd').count()"))


def test_a_workspace_notebook_needs_fabric(run):
    assert "Only Fabric can run 'Nightly'" in failure(
        run("", notebook="Nightly")
    )


def test_a_failed_job_has_its_usage(spark):
    job = LocalJob(timedelta(minutes=1))
    with pytest.raises(NotebookError):
        job.run(
            Notebook("mine", (Cell("import time\ntime.sleep(0.2)\n1 / 0"),)),
            {},
            Compute(),
        )
    assert job.usage.cores == os.cpu_count()
    assert job.usage.core_seconds >= 0.2 * job.usage.cores


def test_output_is_logged_while_the_notebook_runs_and_other_threads_keep_stdout(
    spark, tmp_path, capsys
):
    gate = tmp_path / "gate"
    messages = []

    def open_gate():
        other = threading.Thread(target=print, args=["status line"])
        other.start()
        other.join()
        gate.touch()

    @dg.op
    def mine(context):
        with on_message(context, "early", open_gate, messages):
            LocalSparkResource().run_notebook(context, "mine.py")

    cells = (
        f"print('early')\n{waiting_for(gate)}",
        "print('late\\x1b', end='')\n1 / 0",
    )
    (tmp_path / "mine.py").write_text(source(NEXT.join(cells)))
    result = dg.GraphDefinition("all", node_defs=[mine]).execute_in_process(
        raise_on_error=False
    )
    assert "ZeroDivisionError" in failure(result)
    assert messages == [
        "Running mine, cell 2.",
        "early",
        "Running mine, cell 3.",
        "late\\x1b",
    ]
    assert capsys.readouterr().out == "status line\n"


def test_without_a_log_nothing_is_printed(spark, capsys):
    notebook = Notebook(
        "mine", (Cell("print('stage')\nnotebookutils.notebook.exit(1)"),)
    )
    assert (
        LocalJob(timedelta(minutes=1)).run(notebook, {}, Compute()).exit_value
        == "1"
    )
    assert capsys.readouterr().out == ""


@pytest.mark.slow
def test_sparks_stages_are_logged(spark, monkeypatch):
    monkeypatch.setattr(resource, "_STAGE_SECONDS", 0)
    messages = []

    def stop_at(message):
        messages.append(message)
        raise KeyboardInterrupt

    endless = Cell(
        "spark.range(0, 10**15, 1, 3).selectExpr('max(xxhash64(id))').collect()"
    )
    job = LocalJob(timedelta(minutes=1), log=SimpleNamespace(info=stop_at))
    with pytest.raises(KeyboardInterrupt):
        job.run(Notebook("mine", (endless,)), {}, Compute())
    assert messages[0].endswith(": 0 of 3 tasks done.")
    assert job.usage.core_seconds > 0


@pytest.mark.slow
def test_the_time_limit_cancels_spark(run, spark):
    endless = "spark.range(10**15).selectExpr('max(xxhash64(id))').collect()"
    assert "time limit" in failure(run(endless, retries=0, timeout_minutes=0.3))
    children = psutil.Process().children(recursive=True)
    assert wait_for(
        lambda: all(child.cpu_percent(0.2) < 50 for child in children), 30
    )
