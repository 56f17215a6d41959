"""python -m benchmarks.interfaces [--repeats N]: times each feature through each way to call it."""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir
from datetime import date
from functools import partial
from pathlib import Path
from runpy import run_path
from unittest.mock import patch

import dagster as dg
from dagster_graphql import DagsterGraphQLClient

from benchmarks.data import write_day
from benchmarks.measure import forget_settings
from benchmarks.workspaces import chain, command, process
from fabric_assets_tests.support.dev import dagster_dev
from fabric_assets_tests.support.shop import Shop, days_ago, wait_for

Works = Iterator[tuple[str, Callable[[], object]]]
DAY = date.fromisoformat(days_ago(1))
# By the name of the work: its job, and the step's config.
_JOBS = {
    "run": ("sales_job", {}),
    "restore": ("sales_job", {"restore_attempt": 1}),
    "checks": ("checks", None),
    "upkeep": ("sales_upkeep", None),
    "workspace": ("workspace", None),
}
_PROJECT = """
import dagster as dg
from fabric_assets import build_definitions, workspace_definitions

jobs = [
    dg.define_asset_job("checks", dg.AssetSelection.checks_for_assets("raw_sales", "aggregated_sales")),
    dg.define_asset_job(
        "workspace",
        dg.AssetSelection.key_prefixes("bronze"),
        executor_def=dg.in_process_executor,  # as the workspace's own job has
    ),
]
defs = dg.Definitions.merge(build_definitions(), workspace_definitions({!r}), dg.Definitions(jobs=jobs))
"""


def _runs(
    way: str, start: Callable[[str, object, dict[str, str]], None]
) -> Works:
    for name, (job, config) in _JOBS.items():
        tags = (
            {"dagster/partition": str(DAY)}
            if name in ("run", "restore", "checks")
            else {}
        )
        config = {"ops": {"sales": {"config": config}}} if config else {}
        yield f"{name}, {way}", partial(start, job, config, tags)


def commands(shop: Shop, workspace: Path) -> Works:
    own = {
        "preview": [shop.folder / "input" / f"{DAY}.csv"],
        "run": [],
        "status": [],
        "history": [DAY],
        "restore": [DAY, "--attempt", 1],
        "erase": ["customer", "C100007"],
    }
    for name, arguments in own.items():
        yield f"{name}, command", partial(command, name, *arguments)
    yield "workspace, command", partial(command, "run", workspace)
    load = "import project; project.defs.get_repository_def().load_all_definitions()"
    yield "load the definitions, Python", partial(process, "-c", load)


def python(shop: Shop, workspace: Path) -> Works:
    """In a process that has made its imports, and whose engines stay warm."""
    definitions = run_path("project.py")["defs"]
    with dg.DagsterInstance.from_config(".dagster") as instance:

        def start(job: str, config: object, tags: dict[str, str]) -> None:
            quiet = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
            definitions.resolve_job_def(job).execute_in_process(
                config | quiet, instance, tags=tags
            )

        yield from _runs("Python", start)


def ui(shop: Shop, workspace: Path) -> Works:
    """From the request that the Launch button makes to the end of the run."""
    with dagster_dev(shop, "project") as (url, instance):
        client = DagsterGraphQLClient("127.0.0.1", int(url.rpartition(":")[2]))

        def start(job: str, config: object, tags: dict[str, str]) -> None:
            run_id = client.submit_job_execution(
                job, run_config=config, tags=tags
            )
            wait_for(lambda: instance.get_run_by_id(run_id).is_finished)
            assert instance.get_run_by_id(run_id).is_success, job

        yield from _runs("UI", start)


def formats(shop: Shop, rows: int) -> Works:
    for form in ("plain", "gz", "zip", "parquet", "jsonl", "json", "xlsx"):
        write_day(folder := shop.folder / form, DAY, rows, form)
        settings = {
            "SALES_INPUT": f"{folder}/{{date}}*",
            "LOCAL_LAKEHOUSE": f"{form}-out",
        }
        yield f"run, command, {form}", partial(command, "run", **settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", default="", help="the works whose names hold this, such as UI"
    )
    options = parser.parse_args()
    medians = defaultdict(list)
    forget_settings()
    for rows, notebooks in ((100_000, 2), (1_000_000, 20)):
        with (
            tempfile.TemporaryDirectory() as scratch,
            chdir(scratch),
            Shop(Path(scratch)) as shop,
        ):
            write_day(shop.folder / "input", DAY, rows)
            shop.set(sales_input=f"{scratch}/input/{{date}}*")
            Path("project.py").write_text(
                _PROJECT.format(str(path := chain(shop.folder, notebooks)))
            )
            Path(".dagster").mkdir()  # so that Dagster's history is on disk
            Path(".dagster/dagster.yaml").write_text(
                "telemetry: {enabled: false}"
            )
            ways = [
                formats(shop, rows // 5),
                *(way(shop, path) for way in (commands, python, ui)),
            ]
            with patch.dict(os.environ, shop.env):
                for name, work in (
                    found
                    for way in ways
                    for found in way
                    if options.only in found[0]
                ):
                    medians[name].append(
                        statistics.median(
                            _seconds(work) for _ in range(options.repeats)
                        )
                    )
                    print(
                        f"| {name} | {' | '.join(f'{s:.1f}' for s in medians[name])} |",
                        flush=True,
                    )


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


if __name__ == "__main__":
    main()
