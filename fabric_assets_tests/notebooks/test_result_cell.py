import json
import re
import sys
from contextlib import suppress
from datetime import UTC, date, datetime
from types import SimpleNamespace

import polars as pl
import pytest

from fabric_assets.engines.local import jvm
from fabric_assets.engines.local.cells import NotebookExit
from fabric_assets.engines.local.onelake.children import Notebooks
from fabric_assets.engines.local.onelake.files import Disk, Files
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.injection import with_helper
from fabric_assets.notebook_source.notebook import Notebook

TIMESTAMPS = "spark.sql.parquet.outputTimestampType"


@pytest.fixture(scope="module")
def spark(java):
    """In this process, since the tests restart Python by hand."""
    from pyspark.sql import SparkSession

    session = SparkSession.builder.config(map=jvm.prepare({})).getOrCreate()
    yield session
    session.stop()


@pytest.fixture
def run(spark, tmp_path, monkeypatch):
    """At `%pip`, Python restarts and loses its variables, but for parameters that are `kept`."""

    folders = Folders.of_lakehouse(tmp_path, [], None)
    files = Files(folders, Disk(folders, tmp_path))

    def restart():
        utils = SimpleNamespace(
            fs=files, notebook=SimpleNamespace(exit=Notebooks(*[None] * 3).exit)
        )
        monkeypatch.setitem(sys.modules, "notebookutils", utils)
        return {"spark": spark, "notebookutils": utils}

    def run_notebook(*cells, daily=True, kept=False):
        parameters = {
            "fabric_assets_run_token": "token",
            "fabric_assets_work_uri": f"file://{tmp_path}/work",
            "fabric_assets_table_uri": f"file://{tmp_path}/table",
            "fabric_assets_daily": daily,
        }
        cells = tuple(
            Cell(cell) if isinstance(cell, str) else cell for cell in cells
        )
        notebook = with_helper(
            Notebook("mine", cells, leaves_result=True), on_fabric=True
        )
        variables = restart()
        with suppress(NotebookExit):
            for cell in notebook.cells:
                if cell.code.startswith("%pip"):
                    variables = restart() | (parameters if kept else {})
                else:
                    exec(cell.code, variables)
                if cell.kind == "parameters":
                    variables |= parameters
        [path] = tmp_path.glob("work/result-*")
        report = json.loads(path.read_text())
        assert path.name == f"result-{report['execution']}.json"
        return report, sorted(
            tmp_path.glob(f"table/{report['execution']}/**/*.parquet")
        )

    return run_notebook


def test_each_small_day_is_one_file_whatever_names_the_notebook_rebound(
    spark, run
):
    before = spark.conf.get(TIMESTAMPS)
    report, files = run("""
import datetime
from pyspark.sql.functions import *
first_day, last_day = "2026-03-01", datetime.date(2026, 3, 2)
result = spark.range(0, 10, 1, 4).selectExpr(
    "id as `a.b`", "date_add(date'2026-03-01', int(id % 2)) as batch_date",
    "timestamp'2026-03-01 10:00:00.123456Z' as at", "map('k', array(struct(1.5 as x))) as nested",
    "cast('x' as varchar(3)) as short"
)
spark = json = re = str = isinstance = exec = globals = len = type = None
""")
    assert re.fullmatch("token-[0-9a-f]{6}", report["execution"])
    assert report["run_token"] == "token"
    assert report["problem"] is None
    assert report["first_day"] == "2026-03-01"
    assert report["last_day"] == "2026-03-02"
    assert report["schema"]["fields"][1]["type"] == "date"
    assert [file.parent.name for file in files] == [
        f"batch_date={date(2026, 3, n)}" for n in (1, 2)
    ]
    rows = pl.read_parquet(files[1], hive_partitioning=False)
    assert sorted(rows["a.b"]) == [1, 3, 5, 7, 9]
    assert rows["at"][0] == datetime(2026, 3, 1, 10, 0, 0, 123456, UTC)
    assert spark.conf.get(TIMESTAMPS) == before


def test_a_table_without_days_has_no_day_folders(run):
    report, [file] = run("result = spark.range(0, 10, 1, 4)", daily=False)
    assert file.parent.name == report["execution"]
    assert report["first_day"] is None
    assert pl.read_parquet(file).height == 10


PIP = "%pip install x"
PARAMETERS = Cell("n = 0", "parameters")


@pytest.mark.parametrize("end", ["pass", "notebookutils.notebook.exit('')"])
@pytest.mark.parametrize(
    ("start", "kept"),
    [([PIP], False), ([PIP, PARAMETERS], False), ([PARAMETERS, PIP], False)],
)
def test_a_result_is_written_after_pip_has_restarted_python(
    run, start, kept, end
):
    _, [file] = run(
        *start, "result = spark.range(3)", end, daily=False, kept=kept
    )
    assert pl.read_parquet(file).height == 3


def test_parameters_that_a_restart_lost_are_explained_before_the_next_cell(run):
    with pytest.raises(RuntimeError, match="above the parameter cell"):
        run(PARAMETERS, "%pip install $package", "1 / 0")


def selecting(columns):
    return f'result = spark.sql("select current_date() as batch_date{columns}")'


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("del spark", "left no `result`"),
        ("result = [1]", "list, not a Spark DataFrame"),
        ("result = spark.range(1)", "no column batch_date"),
        (
            "result = spark.sql('select 1 as a, now() as batch_date')",
            "Cast it to date",
        ),
        (selecting(""), "no column but batch_date"),
        (selecting(", 1 as a, 2 as A"), "Two columns are named 'A'"),
        (selecting(", sum(1)"), "named 'sum(1)'"),
        (selecting(", array(struct(1 as `a b`)) as s"), "named 's.a b'"),
        (selecting(", null as a"), "'a' holds void"),
        (
            selecting(", map(1, localtimestamp()) as a"),
            "'a' holds timestamp_ntz",
        ),
        (selecting(", now() - now() as a"), "'a' holds interval"),
    ],
)
def test_a_result_that_cannot_be_published_is_explained_and_not_written(
    run, code, words
):
    report, files = run(code)
    assert words in report["problem"]
    assert files == []
