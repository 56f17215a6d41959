"""python -m benchmarks.workspaces [--repeats N]: times workspaces and the local OneLake."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import forget_settings
from fabric_assets.engines.local.downloads import delta_jars, own_python
from fabric_assets.pytest_plugin import OneLake
from fabric_assets_tests.support.team import PYTHON
from fabric_assets_tests.support.workspaces import (
    Workspace,
    activity,
    copying,
    files,
    table,
)

Timings = Iterator[tuple[str, float]]
_TABLES = "/lakehouse/default/Tables/"
# The same cells in one session of Delta Spark as it comes: only the jars and Delta's two settings.
_AS_IT_COMES = """
import sys, tempfile, types
from pathlib import Path
from pyspark.sql import SparkSession

jars, *notebooks = sys.argv[1:]
spark = SparkSession.builder.config(map={
    "spark.driver.extraClassPath": jars,
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    "spark.sql.sources.default": "delta",
    "spark.sql.warehouse.dir": tempfile.mkdtemp(dir="."),
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}).getOrCreate()
notebookutils = types.SimpleNamespace(notebook=types.SimpleNamespace(exit=print))
for notebook in notebooks:
    exec(Path(notebook, "notebook-content.py").read_text())
"""
_LOAD = """
import sys, fabric_assets
fabric_assets.workspace_definitions(sys.argv[1]).get_repository_def().load_all_definitions()
"""
_OURS = """
import sys; from pathlib import Path; from fabric_assets.pytest_plugin import OneLake
print(OneLake(Path(sys.argv[1])).run(sys.argv[2]))
"""
_WRITES = """
import json, time
from delta.tables import DeltaTable

seconds = {}
def timed(name, work):
    start = time.perf_counter(); work(); seconds[name] = time.perf_counter() - start
def rows(first, end, files):
    return spark.range(first, end, 1, files).selectExpr("id", "id % 97 shop", "string(id * 7) note")
for millions in (1, 10):
    count, name = millions * 10**6, f"t{millions}"
    whole, some = rows(0, count, 2 * millions), rows(0, 1000, 1).selectExpr("id", "0L shop", "note")
    timed(f"saveAsTable, {millions} million rows", lambda: whole.write.mode("overwrite").saveAsTable(name))
    merge = DeltaTable.forName(spark, name).alias("t").merge(some.alias("s"), "t.id = s.id")
    timed(f"merge 1,000 into {millions} million", merge.whenMatchedUpdateAll().whenNotMatchedInsertAll().execute)
    timed(f"append 1,000 to {millions} million", lambda: some.write.mode("append").saveAsTable(name))
notebookutils.notebook.exit(json.dumps(seconds))
"""
_TEN_MILLION_LINES = """
import sys, polars as pl
n = pl.int_range(10**7)
pl.select(id=n, shop=n % 97, amount=n / 8, note=pl.format("order {}", n * 7)).write_csv(sys.argv[1])
"""
# An update of one row in a thousand gives the last two tables their deletion vectors.
_LARGE_TABLES = """
rows = spark.range(0, 10**7, 1, 8).selectExpr("id", "id % 97 shop", "id / 8 amount", "string(id * 7) note")
for name, vectors, mapping in [("plain", False, "none"), ("vectors", True, "none"), ("mapped", True, "name")]:
    options = {"delta.enableDeletionVectors": vectors, "delta.columnMapping.mode": mapping}
    rows.write.options(**options).saveAsTable(name)
    spark.sql(f"UPDATE {name} SET amount = amount + 1 WHERE id % 1000 = 0")
"""
_COMPARE = """
import resource, sys, time
from deltalake import DeltaTable
from fabric_assets.checks.diff import compare
from fabric_assets.lakehouse.catalog import scan

start = time.perf_counter()
found = compare(*(scan(DeltaTable(sys.argv[1], version), {}) for version in (0, 1)))
assert found.rows_changed == 10_000
print([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6])
"""


def chain(folder: Path, length: int) -> Path:
    """Each notebook makes its table from the one before."""
    (workspace := Workspace(folder / f"chain{length}")).lakehouse("Bronze")
    for number in range(length):
        source = (
            f"spark.table('t{number - 1}')" if number else "spark.range(1000)"
        )
        change = "selectExpr('id + 1 id').distinct().write.mode('overwrite')"
        workspace.notebook(
            f"N{number:04}", f"{source}.{change}.saveAsTable('t{number}')"
        )
    return workspace.path


def process(*arguments: object, **settings: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(
        command, env=os.environ | settings, check=True, capture_output=True
    )
    return time.perf_counter() - start


def command(*arguments: object, **settings: str) -> float:
    return process("-m", "fabric_assets", *arguments, **settings)


def as_it_comes(*notebooks: Path) -> tuple[float, str]:
    """The seconds, and what was printed."""
    jars = os.pathsep.join(map(str, delta_jars("2.0", own_python(), print)))
    line = [sys.executable, "-c", _AS_IT_COMES, jars, *notebooks]
    env = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    start = time.perf_counter()
    done = subprocess.run(
        line, env=env, check=True, capture_output=True, text=True
    )
    return time.perf_counter() - start, done.stdout


def graphs(folder: Path) -> Timings:
    for length in (100, 1000):
        path = chain(folder, length)
        yield f"plan, {length} notebooks", command("plan", path)
        yield (
            f"load the definitions, {length} notebooks",
            process("-c", _LOAD, path),
        )


def warehouses(folder: Path) -> Timings:
    """Made-up Warehouses, and the real workspace in the folder that BENCHMARK_WORKSPACE names."""
    paths = {
        f"{count} views": warehouse_of(folder, count) for count in (100, 1000)
    }
    if real := os.environ.get("BENCHMARK_WORKSPACE"):
        paths[Path(real).name] = Path(real)
    for name, path in paths.items():
        yield f"plan, {name}", command("plan", path)
        yield f"load the definitions, {name}", process("-c", _LOAD, path)


def warehouse_of(folder: Path, count: int) -> Path:
    """Each view reads a table, and a procedure fills the next table from it."""
    columns = [f"c{number}" for number in range(30)]
    definitions = {}
    for number in range(count):
        definitions[f"t{number}"] = (
            f"CREATE TABLE t{number} ({' int, '.join(columns)} int)"
        )
        definitions[f"v{number}"] = (
            f"CREATE VIEW v{number} AS SELECT {', '.join(columns)} FROM t{number}"
        )
        target = number + 1 if number % 10 else f"{number}_end"
        definitions[f"p{number}"] = (
            f"CREATE PROC p{number} AS INSERT t{target} SELECT * FROM v{number}"
        )
    workspace = Workspace(folder / f"warehouse{count}")
    workspace.warehouse("Wh", **definitions)
    return workspace.path


def nights(folder: Path) -> Timings:
    path = chain(folder, 20)
    yield (
        "20 notebooks, as it comes",
        as_it_comes(*sorted(path.glob("*.Notebook")))[0],
    )
    yield (
        "run, 20 notebooks",
        command("run", path, LOCAL_ONELAKE=tempfile.mkdtemp(dir=folder)),
    )


def starts(folder: Path) -> Timings:
    for count in (1, 1000):
        onelake = OneLake(Path(tempfile.mkdtemp(dir=folder)))
        for number in range(count):
            onelake.put_table(f"bronze.other{number}", {"n": [1]})
        seconds = command(
            "run", chain(folder, 1), LOCAL_ONELAKE=str(onelake.path)
        )
        yield f"run, 1 notebook beside {count} tables", seconds


def saves(folder: Path) -> Timings:
    """From the saving of a small notebook until its result is printed."""
    path = chain(folder, 1)
    line = [
        sys.executable,
        "-m",
        "fabric_assets",
        "run",
        str(path),
        "--on-save",
    ]
    env = os.environ | {
        "LOCAL_ONELAKE": tempfile.mkdtemp(dir=folder),
        "PYTHONUNBUFFERED": "1",
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, env=env, text=True, **streams) as watching:
        prompts = (
            line
            for line in watching.stdout
            if line.startswith("Save a notebook")
        )
        next(prompts)
        for name in ("first", "second"):
            start = time.perf_counter()
            (path / "N0000.Notebook/notebook-content.py").touch()
            next(prompts)
            yield f"--on-save, the {name} save", time.perf_counter() - start
        watching.terminate()


def steps(folder: Path) -> Timings:
    """What a step costs beyond its notebook. These notebooks need no Spark, and do very little."""
    for length in (100, 1000):
        workspace = Workspace(folder / f"python{length}")
        workspace.lakehouse("Bronze")
        for number in range(length):
            source = (
                f"pl.read_delta('{_TABLES}t{number - 1}')"
                if number
                else "pl.select(n=1)"
            )
            code = (
                f"{source}.write_delta('{_TABLES}t{number}', mode='overwrite')"
            )
            workspace.notebook(
                f"N{number:04}", f"import polars as pl\n{code}", **PYTHON
            )
        seconds = command(
            "run", workspace.path, LOCAL_ONELAKE=tempfile.mkdtemp(dir=folder)
        )
        yield (
            f"run, for each of {length} Python notebooks, with the notebook",
            seconds / length,
        )


def writes(folder: Path) -> Timings:
    """Each side in a new process, where the million rows warm Java up for the ten million."""
    notebook = Workspace(folder / "writes").notebook("Writes", _WRITES)
    for name, seconds in json.loads(
        as_it_comes(notebook)[1].splitlines()[-1]
    ).items():
        yield f"{name}, as it comes", seconds
    line = [sys.executable, "-c", _OURS, tempfile.mkdtemp(dir=folder), notebook]
    yield from json.loads(subprocess.check_output(line)).items()


def activities(folder: Path) -> Timings:
    """A ForEach whose one activity sets a variable, and so has no work of its own."""
    for count in (1000, 10_000):
        workspace = Workspace(folder / f"loop{count}")
        inner = activity(
            "Set", "SetVariable", variableName="v", value="@string(item())"
        )
        items = {"type": "Expression", "value": f"@range(0, {count})"}
        loop = activity(
            "Loop",
            "ForEach",
            items=items,
            activities=[inner],
            isSequential=True,
        )
        workspace.pipeline("Nightly", loop, variables={"v": "String"})
        seconds = command(
            "run", workspace.path, LOCAL_ONELAKE=tempfile.mkdtemp(dir=folder)
        )
        yield f"run, a ForEach of {count} items", seconds


def copies(folder: Path) -> Timings:
    (workspace := Workspace(folder / "copies")).lakehouse("Bronze")
    source = files("DelimitedText", "rows.csv", firstRowAsHeader=True)
    workspace.pipeline("Nightly", copying(source, table("rows")))
    onelake = OneLake(Path(tempfile.mkdtemp(dir=folder)))
    onelake.put_file("bronze/Files/rows.csv", "")
    process("-c", _TEN_MILLION_LINES, onelake.path / "bronze/Files/rows.csv")
    name = "run, a Copy of 10 million rows from CSV"
    yield from with_memory(
        name, "run", workspace.path, LOCAL_ONELAKE=str(onelake.path)
    )


def diffs(folder: Path) -> Timings:
    """The fifth of ten notebooks is changed, and then changed again."""
    path = chain(Path(tempfile.mkdtemp(dir=folder)), 10)
    identity = [
        "-c",
        "user.name=Benchmark",
        "-c",
        "user.email=benchmark@example.org",
    ]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Base"]):
        subprocess.run(
            ["git", *identity, *arguments],
            cwd=path,
            check=True,
            capture_output=True,
        )
    onelake = tempfile.mkdtemp(dir=folder)
    yield "run, 10 notebooks", command("run", path, LOCAL_ONELAKE=onelake)
    changed = path / "N0004.Notebook/notebook-content.py"
    for name in ("first", "second"):
        changed.write_text(changed.read_text().replace("id + 1", "id + 1 + 1"))
        yield f"diff, the {name}", command("diff", path, LOCAL_ONELAKE=onelake)


def large_tables(folder: Path) -> Timings:
    (workspace := Workspace(folder / "large")).lakehouse("Bronze")
    onelake = Path(tempfile.mkdtemp(dir=folder))
    process("-c", _OURS, onelake, workspace.notebook("Large", _LARGE_TABLES))
    rules = {
        "not_null": ["note"],
        "unique": ["id"],
        "accepted_values": {"shop": [*range(97)]},
    }
    for kind in ("plain", "vectors", "mapped"):
        workspace.configure(checks={f"bronze.{kind}": rules})
        name = f"check, three rules on 10 million rows, {kind}"
        yield from with_memory(
            name, "check", workspace.path, LOCAL_ONELAKE=str(onelake)
        )
        location = next(onelake.rglob(kind))
        line = [sys.executable, "-c", _COMPARE, location]
        seconds, gigabytes = json.loads(subprocess.check_output(line))
        yield f"compare 10 million rows, {kind}", seconds
        yield f"compare 10 million rows, {kind}, in GB", gigabytes


def with_memory(name: str, *arguments: object, **settings: str) -> Timings:
    """A command's seconds, and the most memory that one of its processes had."""
    line = [sys.executable, "-m", "fabric_assets", *map(str, arguments)]
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    start = time.perf_counter()
    started = subprocess.Popen(line, env=os.environ | settings, **silent)
    _, status, usage = os.wait4(started.pid, 0)
    assert status == 0, f"{name} failed"
    yield name, time.perf_counter() - start
    yield f"{name}, in GB", usage.ru_maxrss / 1e6


def main() -> None:
    notebooks = (graphs, warehouses, steps, nights, starts, saves, writes)
    parts = {
        p.__name__: p
        for p in (*notebooks, activities, copies, diffs, large_tables)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(parts)}; by default all"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    seconds = defaultdict(list)
    forget_settings()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path(".dagster").mkdir()  # so that Dagster's history is on disk
        Path(".dagster/dagster.yaml").write_text("telemetry: {enabled: false}")
        for part in options.names or parts:
            for _ in range(options.repeats):
                for name, taken in parts[part](Path(scratch)):
                    seconds[name].append(taken)
            for name in list(seconds):
                print(
                    f"| {name} | {statistics.median(seconds.pop(name)):.3g} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
