"""What the sales notebook does: read the request, do the work, write the result last."""

import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from pyspark.sql import SparkSession

from fabric_assets.sales.job import aggregation, failures, rejects
from fabric_assets.sales.job.aggregation import (
    aggregate,
    break_down,
    scan,
    write_totals,
)
from fabric_assets.sales.job.cluster import Cluster
from fabric_assets.sales.job.contract import Request, Result
from fabric_assets.sales.job.judging import files, verdicts
from fabric_assets.sales.job.judging.notes import set_notes_aside
from fabric_assets.sales.job.names import positions
from fabric_assets.sales.job.reading import Reading

Locate = Callable[[str], Path]

# A mount downloads a whole file when it is opened, unless it still has it. Each piece
# opens it.
_CACHE_SECONDS = 600


@contextmanager
def _locator() -> Iterator[Locate]:
    """Gives the path of an address.

    On Fabric it mounts each lakehouse, for the executors too.
    """
    mounted = []

    @cache
    def mount(lakehouse: str) -> str:
        utils = sys.modules["notebookutils"]
        # A mount of its own starts with an empty cache, so a replaced file is never
        # stale.
        name = f"/fabric_assets_{uuid.uuid4().hex}"
        utils.fs.mount(lakehouse, name, {"fileCacheTimeout": _CACHE_SECONDS})
        mounted.append(name)
        return str(utils.fs.getMountPath(name))

    def locate(uri: str) -> Path:
        if uri.startswith("file://"):
            return Path(os.fsdecode(uri.removeprefix("file://").encode()))
        *lakehouse, path = uri.split("/", 4)
        return Path(mount("/".join(lakehouse)), path)

    try:
        yield locate
    finally:
        for name in mounted:
            # The result is written, and the session's end unmounts too.
            with suppress(Exception):
                sys.modules["notebookutils"].fs.unmount(name)


def main(spark: SparkSession, run_token: str, work_uri: str) -> None:
    """The notebook's entry point.

    `work_uri` is the folder that holds `request.json`.
    """
    if not run_token or not work_uri:
        raise ValueError(
            "This notebook was given no parameters. Run it through fabric-assets.",
        )
    with _locator() as locate:
        _answer_request(spark, run_token, work_uri, locate)


def _answer_request(
    spark: SparkSession,
    run_token: str,
    work_uri: str,
    locate: Locate,
) -> None:
    # Fabric may run one submission twice, so each execution has folders of its own.
    execution = f"{run_token}-{uuid.uuid4().hex[:6]}"
    work = locate(work_uri)
    result = Result({"run_token": run_token, "work_uri": work_uri}, execution)
    try:
        request = Request.parse((work / "request.json").read_text("utf-8"))
        (work / execution).mkdir()
        with _configured(spark, request):
            _load(Cluster(spark), request, result, locate, work / execution)
    except Exception as error:
        result.error = failures.summary(error)
        result.traceback = failures.safe_traceback(error)
    shutil.rmtree(work / execution, ignore_errors=True)
    draft = work / f"result-{execution}.part"
    draft.write_text(json.dumps(asdict(result)))
    # So that it appears whole or not at all.
    draft.rename(draft.with_suffix(".json"))
    if result.traceback:
        raise RuntimeError(result.traceback)


@contextmanager
def _configured(spark: SparkSession, request: Request) -> Iterator[None]:
    """Sets what the job needs in Spark, and puts it back, since the session may be shared."""
    settings = {
        "spark.sql.session.timeZone": request.rules.timezone or "UTC",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "100000",
    }
    if request.rules.has_sql:
        settings |= {
            # Without it, Spark compares text with a whole number by dropping the
            # decimals.
            "spark.sql.ansi.enabled": "true",
            # Fabric's native engine has regular expressions of its own.
            "spark.native.enabled": "false",
            # Java's rules, as on Spark 3.5. ICU's take seconds to load.
            "spark.sql.icu.caseMappings.enabled": "false",
            "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        }
    before = {name: spark.conf.get(name, None) for name in settings}
    for name, value in settings.items():
        spark.conf.set(name, value)
    try:
        yield
    finally:
        for name, old in before.items():
            if old is None:
                spark.conf.unset(name)
            else:
                spark.conf.set(name, old)


def _load(
    cluster: Cluster,
    request: Request,
    result: Result,
    locate: Locate,
    work: Path,
) -> None:
    """Reads the files, judges each day, and sums the sound ones. Fills in `result`."""
    is_preview = request.task == "preview"
    raw = (
        work / "rows"
        if is_preview
        else locate(request.raw_uri) / result.execution
    )
    megabytes = sum(file.size for file in request.files) / 1e6
    print(
        f"Reading {len(request.files):,} file(s), {megabytes:,.1f} MB.",
        flush=True,
    )
    reading = Reading(cluster, request, locate, raw, work)
    reading.read()

    lines = sum(tally.lines for tally in reading.report.tallies)
    print(f"Judging {lines:,} lines.", flush=True)
    notes = set_notes_aside(reading)
    files.refuse_fatal(reading)
    result.days, result.problem = verdicts.judge_days(reading)
    result.files = files.reports(reading)
    result.rows_by_date = files.rows_by_date(reading)
    if not is_preview:
        folder = locate(request.rejects_uri) / result.execution
        keep = partial(rejects.keep, folder, reading.sources, request, notes)
        cluster.spread(keep, reading.report.reject_files)
    _sum(reading, result)


def _sum(reading: Reading, result: Result) -> None:
    """Deletes the raw files of failed days, and writes the other days' totals.

    A preview sums every day, and puts the totals in the result.
    """
    request = reading.request
    rules = request.rules
    is_preview = request.task == "preview"
    days = {
        day: verdict
        for day, verdict in result.days.items()
        if is_preview or not verdict.problem
    }
    raw_files = [
        (day, path) for day, path in reading.report.raw_files if day in days
    ]
    aggregation.remove_all_but(reading.raw, {path for _, path in raw_files})
    if not raw_files:
        return
    print(
        f"Summing {sum(verdict.rows for verdict in days.values()):,} rows.",
        flush=True,
    )

    if is_preview:
        totals = aggregate(scan(reading, raw_files), rules).orderBy(
            "date",
            "currency",
        )
        result.totals = [
            (str(day), currency, str(total), orders)
            for day, currency, total, orders in totals.collect()
        ]
        return
    if not request.totals_uri:
        return

    folder = reading.locate(request.totals_uri) / result.execution
    totals = aggregate(scan(reading, raw_files), rules, "batch_date")
    write_totals(totals, folder / "aggregated")
    if rules.group_by:
        stored = {"order_id", "source_file"}
        for verdict in days.values():
            stored.update(verdict.columns)
        group_columns = sorted(
            name for name in stored if positions(rules.group_by, name)
        )
        rows = scan(reading, raw_files, group_columns)
        write_totals(
            break_down(rows, rules, group_columns),
            folder / "breakdown",
        )
