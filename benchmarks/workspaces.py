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
from fabric_assets.pytest_plugin import OneLake
from fabric_assets_tests.support.team import PYTHON
from fabric_assets_tests.support.workspaces import Workspace

Timings = Iterator[tuple[str, float]]
_TABLES = "/lakehouse/default/Tables/"
_BARE = """
import sys; from pathlib import Path; from fabric_assets.pytest_plugin import OneLake
for notebook in sorted(Path(sys.argv[1]).glob("*.Notebook")):
    OneLake(Path("bare").resolve()).run(notebook)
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
    timed(f"Parquet, {millions} million rows", lambda: whole.write.mode("overwrite").parquet("Files/p"))
    timed(f"saveAsTable, {millions} million rows", lambda: whole.write.mode("overwrite").saveAsTable(name))
    merge = DeltaTable.forName(spark, name).alias("t").merge(some.alias("s"), "t.id = s.id")
    timed(f"merge 1,000 into {millions} million", merge.whenMatchedUpdateAll().whenNotMatchedInsertAll().execute)
    timed(f"append 1,000 to {millions} million", lambda: some.write.mode("append").saveAsTable(name))
notebookutils.notebook.exit(json.dumps(seconds))
"""


def chain(folder: Path, length: int) -> Path:
    """Each notebook makes its table from the one before."""
    (workspace := Workspace(folder / f"chain{length}")).lakehouse("Bronze")
    for number in range(length):
        source = f"spark.table('t{number - 1}')" if number else "spark.range(1000)"
        change = "selectExpr('id + 1 id').distinct().write.mode('overwrite')"
        workspace.notebook(f"N{number:04}", f"{source}.{change}.saveAsTable('t{number}')")
    return workspace.path


def process(*arguments: object, **settings: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | settings, check=True, capture_output=True)
    return time.perf_counter() - start


def command(*arguments: object, **settings: str) -> float:
    return process("-m", "fabric_assets", *arguments, **settings)


def graphs(folder: Path) -> Timings:
    for length in (100, 1000):
        path = chain(folder, length)
        yield f"plan, {length} notebooks", command("plan", path)
        load = f"import fabric_assets as f; f.workspace_definitions({str(path)!r}).get_repository_def().load_all_definitions()"
        yield f"load the definitions, {length} notebooks", process("-c", load)
    yield "1 notebook, bare", process("-c", _BARE, chain(folder, 1))
    yield "20 notebooks, bare in one session", process("-c", _BARE, chain(folder, 20))
    yield "run, 20 notebooks", command("run", chain(folder, 20))
    yield "status, 20 notebooks", command("status", chain(folder, 20))


def steps(folder: Path) -> Timings:
    """What a step costs beyond its notebook. These notebooks need no Spark, and do very little."""
    for length in (100, 1000):
        workspace = Workspace(folder / f"python{length}")
        workspace.lakehouse("Bronze")
        for number in range(length):
            source = f"pl.read_delta('{_TABLES}t{number - 1}')" if number else "pl.select(n=1)"
            code = f"{source}.write_delta('{_TABLES}t{number}', mode='overwrite')"
            workspace.notebook(f"N{number:04}", f"import polars as pl\n{code}", **PYTHON)
        seconds = command("run", workspace.path, LOCAL_ONELAKE=tempfile.mkdtemp(dir=folder))
        yield f"run, for each of {length} Python notebooks, with the notebook", seconds / length


def writes(folder: Path) -> Timings:
    onelake, small = OneLake(folder / "warm"), chain(folder, 1) / "N0000.Notebook"
    onelake.run(small)
    start = time.perf_counter()
    onelake.run(small)
    yield "a warm test", time.perf_counter() - start
    notebook = Workspace(folder / "writes").notebook("Writes", _WRITES)
    yield from json.loads(onelake.run(notebook) or "").items()


def main() -> None:
    parts = {part.__name__: part for part in (graphs, steps, writes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    options, seconds = parser.parse_args(), defaultdict(list)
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
                print(f"| {name} | {statistics.median(seconds.pop(name)):.3g} |", flush=True)


if __name__ == "__main__":
    main()
