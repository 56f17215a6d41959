"""python -m benchmarks.pipelines [--repeats N]: times a pipeline through each way to call it.

The pipeline copies a Parquet file into each of some tables, and a notebook then sums them.
Each table has three rules. The large workspace has ten times as many tables.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from runpy import run_path
from unittest.mock import patch

import dagster as dg
import polars as pl
from dagster_graphql import DagsterGraphQLClient
from deltalake import write_deltalake

from benchmarks.measure import forget_settings
from benchmarks.workspaces import command, process
from fabric_assets import api, cli, workspace_definitions
from fabric_assets.pytest_plugin import OneLake
from fabric_assets_tests.support.dev import dagster_dev
from fabric_assets_tests.support.shop import Shop, wait_for
from fabric_assets_tests.support.standin.api import Fabric
from fabric_assets_tests.support.standin.client import StandInResource
from fabric_assets_tests.support.standin.pool import Pool
from fabric_assets_tests.support.team import PYTHON
from fabric_assets_tests.support.workspaces import (
    Workspace,
    activity,
    call,
    files,
    table,
)

Works = Iterator[tuple[str, Callable[[], object]]]
ROWS = 100_000  # of each table
_QUIET = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
_RULES = {
    "not_null": ["note"],
    "unique": ["id"],
    "accepted_values": {"shop": [*range(7)]},
}
_SUMS = """
import polars as pl
tables = "/lakehouse/default/Tables"
rows = pl.concat([{scans}])
totals = rows.group_by("shop").agg(pl.col("amount").sum() * 1).collect()
totals.write_delta(f"{{tables}}/totals", mode="overwrite")
"""
_PROJECT = """
import dagster as dg
from fabric_assets import workspace_definitions

jobs = [
    dg.define_asset_job("run", dg.AssetSelection.all()),
    dg.define_asset_job("check", dg.AssetSelection.all_asset_checks()),
]
defs = dg.Definitions.merge(
    workspace_definitions("shop"),
    dg.Definitions(jobs=jobs, executor=dg.in_process_executor),  # as `fabric-assets dev` has
)
"""


def sales() -> pl.DataFrame:
    number = pl.int_range(ROWS)
    note = pl.format("order {}", number * 7)
    return pl.select(id=number, shop=number % 7, amount=number / 8, note=note)


def make_workspace(names: list[str]) -> Workspace:
    workspace = Workspace(Path("shop").absolute())
    workspace.lakehouse("Bronze")
    scans = ", ".join(f"pl.scan_delta(f'{{tables}}/{name}')" for name in names)
    workspace.notebook("Sums", _SUMS.format(scans=scans), **PYTHON)
    copies = [
        activity(
            f"Copy {name}",
            "Copy",
            source=files("Parquet", f"{name}.parquet"),
            sink=table(name) | {"tableActionOption": "Overwrite"},
        )
        for name in names
    ]
    sums = call("Sums", after=[copy["name"] for copy in copies])
    workspace.pipeline("Nightly", *copies, sums)
    workspace.configure(checks={f"bronze.{name}": _RULES for name in names})

    identity = [
        "-c",
        "user.name=Benchmark",
        "-c",
        "user.email=benchmark@example.org",
    ]
    for arguments in (["init"], ["add", "shop"], ["commit", "-m", "Base"]):
        subprocess.run(
            ["git", *identity, *arguments], check=True, capture_output=True
        )
    return workspace


def commands(workspace: Workspace) -> Works:
    own_arguments = {
        "run": [],
        "check": [],
        "plan": [],
        "plan TABLE": ["bronze.t0"],
        "sql": ["SELECT shop, sum(amount) FROM bronze.t0 GROUP BY shop"],
        "status": [],
        "history": [],
    }
    for name, arguments in own_arguments.items():
        yield (
            f"{name}, command",
            partial(command, name.split()[0], "shop", *arguments),
        )

    def change_and_diff() -> None:
        notebook = workspace.path / "Sums.Notebook/notebook-content.py"
        notebook.write_text(notebook.read_text().replace("* 1", "* 1 * 2", 1))
        command("diff", "shop")

    yield "diff, command", change_and_diff


def python(workspace: Workspace) -> Works:
    """In a process that has made its imports."""
    load = "import project; project.defs.get_repository_def().load_all_definitions()"
    yield "load the definitions, Python", partial(process, "-c", load)
    definitions = run_path("project.py")["defs"]
    with dg.DagsterInstance.from_config(".dagster") as instance:
        for name in ("run", "check"):
            job = definitions.resolve_job_def(name)
            yield (
                f"{name}, Python",
                partial(job.execute_in_process, _QUIET, instance),
            )
    run_pipeline = OneLake(Path("onelake").absolute()).run_pipeline
    pipeline = workspace.path / "Nightly.DataPipeline"
    yield "onelake.run_pipeline, Python", partial(run_pipeline, pipeline)


def ui(shop: Shop) -> Works:
    """From the request that the Launch button makes to the end of the run."""
    with dagster_dev(shop, "project") as (url, instance):
        client = DagsterGraphQLClient("127.0.0.1", int(url.rpartition(":")[2]))

        def launch(job: str) -> None:
            run_id = client.submit_job_execution(job)
            wait_for(lambda: instance.get_run_by_id(run_id).is_finished)
            assert instance.get_run_by_id(run_id).is_success, job

        for name in ("run", "check"):
            yield f"{name}, UI", partial(launch, name)


def on_the_stand_in(workspace: Workspace, names: list[str]) -> Works:
    """Our own share of the work on Fabric. The stand-in's pipeline takes no time."""
    Path("fabric").mkdir()
    with (
        closing(Pool(Path("fabric").absolute())) as pool,
        closing(Fabric(pool, None)) as fabric,
        patch.object(api, "FabricSparkResource", StandInResource),
        patch.dict(os.environ, FABRIC_WORKSPACE="Retail Data"),
        dg.DagsterInstance.from_config(".dagster") as instance,
    ):
        os.environ |= {
            f"FABRIC_{name.upper()}": url
            for name, url in fabric.addresses.items()
        }
        bronze = fabric.folder.with_name(fabric.add("Lakehouse", "Bronze"))
        (bronze / "Files").mkdir(parents=True)
        for name in names:
            sales().write_parquet(bronze / f"Files/{name}.parquet")
        for name in (*names, "totals"):
            write_deltalake(bronze / "Tables" / name, sales())

        def commit_to_each_table(_parameters: object) -> None:
            for name in (*names, "totals"):
                write_deltalake(
                    bronze / "Tables" / name, sales().clear(), mode="append"
                )

        pipeline_id = fabric.deploy(workspace.path, commit_to_each_table)[
            "Nightly"
        ]
        started = workspace_definitions("shop")
        job = started.resolve_job_def(started.jobs[0].name)
        yield (
            "start and check it, stand-in",
            partial(job.execute_in_process, _QUIET, instance),
        )

        def pull() -> None:
            arguments = ["fabric-assets", "pull", "shop", "--replace"]
            with (
                patch("sys.argv", arguments),
                Path(os.devnull).open("w") as nowhere,
                redirect_stdout(nowhere),
                redirect_stderr(nowhere),
            ):
                try:
                    cli.main()
                except SystemExit as stopped:
                    if stopped.code:
                        raise

        yield "pull, stand-in", pull

        watched = workspace_definitions(
            "shop", pipelines={"Nightly": {"watch": True}}
        )
        sensor = watched.resolve_sensor_def("shop_watch_Nightly")
        fabric.run_on_schedule(pipeline_id)

        def tick() -> list[dg.RunRequest]:
            context = dg.build_sensor_context(instance, definitions=watched)
            return sensor.evaluate_tick(context).run_requests

        yield "the watching sensor's tick, stand-in", tick
        record = watched.resolve_job_def(sensor.job_name).execute_in_process
        tags = tick()[-1].tags
        yield (
            "record a watched run, stand-in",
            partial(record, _QUIET, instance, tags=tags),
        )


def time_one_size(
    count: int, options: argparse.Namespace
) -> Iterator[tuple[str, float]]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
        Shop(Path(scratch)) as shop,
    ):
        names = [f"t{number}" for number in range(count)]
        workspace = make_workspace(names)
        Path("onelake/Bronze/Files").mkdir(parents=True)
        for name in names:
            sales().write_parquet(f"onelake/Bronze/Files/{name}.parquet")
        Path("project.py").write_text(_PROJECT)
        Path(".dagster").mkdir()  # so that Dagster's history is on disk
        Path(".dagster/dagster.yaml").write_text("telemetry: {enabled: false}")
        command("run", "shop")

        ways = {
            "command": commands(workspace),
            "Python": python(workspace),
            "UI": ui(shop),
            "stand-in": on_the_stand_in(workspace, names),
        }
        for way in options.ways or ways:
            for name, work in ways[way]:
                times = [_seconds(work) for _ in range(options.repeats)]
                yield name, statistics.median(times)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ways", nargs="*", help="of command, Python, UI and stand-in"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tables", type=int, nargs="+", default=[5, 50])
    options = parser.parse_args()
    forget_settings()
    cells = defaultdict(list)
    for count in options.tables:
        for name, seconds in time_one_size(count, options):
            cells[name].append(f"{seconds:.2f} s")
            print(f"| {name} | {' | '.join(cells[name])} |", flush=True)


if __name__ == "__main__":
    main()
