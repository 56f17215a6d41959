"""What the sales notebook does: read the request, do the work, write the result last."""

import json
import re
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from fabric_assets.spark_job import overlaps, rejects, verdicts
from fabric_assets.spark_job.aggregation import aggregate
from fabric_assets.spark_job.contract import DayResult, Problem, Request, Result
from fabric_assets.spark_job.reading import ASIDE, Reader
from fabric_assets.spark_job.records import with_file_facts
from fabric_assets.spark_job.rows import MONEY
from fabric_assets.spark_job.storage import Storage, literal_path


def main(spark: SparkSession, run_token: str, work_uri: str) -> None:
    if not run_token or not work_uri:
        raise ValueError("This notebook was given no parameters. Run it through fabric-assets.")
    storage = Storage(spark)
    # Fabric may run one submission twice, so each execution has folders of its own.
    attempt = f"{run_token}-{uuid.uuid4().hex[:6]}"
    result = Result({"run_token": run_token, "work_uri": work_uri}, attempt)
    scratch_uri = f"{work_uri}/{attempt}"
    try:
        request = Request.parse(storage.read(f"{work_uri}/request.json").decode())
        with _configured(spark, request):
            if request.task == "aggregate":
                _rebuild(spark, request, result)
            else:
                _load(spark, request, result, scratch_uri)
    except Exception as error:
        result.problem = _filter_fault(error)
        if result.problem is None:
            result.error, result.traceback = _root_cause(error), traceback.format_exc()
    storage.delete(scratch_uri)
    storage.write(f"{work_uri}/result-{attempt}.json", json.dumps(asdict(result)))
    if result.traceback:
        raise RuntimeError(result.traceback)


def _root_cause(error: Exception) -> str:
    """A JVM error's first line only says that a call failed."""
    causes = re.findall(r"(?m)^(?:Caused by)?: (.+)", str(error))
    line = causes[-1] if causes else f"{type(error).__name__}: {error}".splitlines()[0]
    return str(line)[:500]


def _filter_fault(error: Exception) -> Problem | None:
    """Our own expressions raise none of these, so they come from the user's condition."""
    found = re.search(
        r"\[(CAST_INVALID_INPUT|DIVIDE_BY_ZERO|CANNOT_PARSE_\w+)\][^.\n]*", str(error)
    )
    return found and Problem(
        f"SALES_FILTER failed on a row: {found[0]}. The file's columns are text: "
        "compare one as a number with try_cast(name as double)."
    )


@contextmanager
def _configured(spark: SparkSession, request: Request) -> Iterator[None]:
    settings = {
        "spark.sql.session.timeZone": request.rules.timezone,
        "spark.sql.legacy.parquet.nanosAsLong": "true",
        # Writes the usual few partitions without sorting the rows first.
        "spark.sql.maxConcurrentOutputFileWriters": "8",
        # The JVM does not compile longer methods, so Spark must not generate them.
        "spark.sql.codegen.hugeMethodLimit": "8000",
        "spark.sql.files.maxPartitionBytes": "128m",
    }
    if request.rules.filter:
        # Without it, Spark compares text with a whole number by dropping the decimals.
        settings["spark.sql.ansi.enabled"] = "true"
    before = {name: spark.conf.get(name) or "" for name in settings}
    for name, value in settings.items():
        spark.conf.set(name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            spark.conf.set(name, value)


def _load(spark: SparkSession, request: Request, result: Result, scratch_uri: str) -> None:
    raw_uri = f"{request.raw_uri}/{result.attempt}"
    reading = Reader(spark, request, raw_uri, scratch_uri).read()
    samples = rejects.review(reading, request, f"{request.rejects_uri}/{result.attempt}")
    result.files = verdicts.judge_files(reading, request, samples)
    result.days, result.problem = verdicts.judge_days(
        reading, request, samples, overlaps.find(reading, request)
    )
    if reading.written is None:
        return
    good = [day for day, found in result.days.items() if found.rows and not found.problem]
    if request.task == "preview":
        accepted = reading.written.where(F.col("_fate").isNull())
        totals = aggregate(accepted, by_order_id=bool(request.rules.order_id_column)).collect()
        result.totals = {str(day): (str(total), orders) for day, total, orders in sorted(totals)}
    elif good:
        raw = reading.written.where(F.col("batch_date").isin(good))
        _write_aggregate(raw.withColumn("of", F.lit(result.attempt)), request, result)
    Storage(spark).delete(f"{raw_uri}/batch_date={ASIDE}")


def _rebuild(spark: SparkSession, request: Request, result: Result) -> None:
    scan = spark.read.schema(f"order_date date, amount {MONEY}, order_id string").parquet(
        *(literal_path(file.uri) for file in request.files)
    )
    raw = with_file_facts(scan, {file.uri: file for file in request.files}).select(
        "order_date",
        "amount",
        "order_id",
        F.col("source_file").alias("of"),
        F.col("file_day").alias("batch_date"),
    )
    _write_aggregate(raw, request, result)
    result.days = {day: DayResult() for day in request.days}


def _write_aggregate(raw: DataFrame, request: Request, result: Result) -> None:
    """The `of=` folder names the attempt whose raw rows were summed."""
    if request.aggregated_uri:
        totals = aggregate(raw, "of", "batch_date", by_order_id=bool(request.rules.order_id_column))
        if len(request.days) > 1 or request.rules.order_id_column:
            totals = totals.repartition(
                raw.sparkSession.sparkContext.defaultParallelism, "batch_date"
            )
        uri = f"{request.aggregated_uri}/{result.attempt}"
        totals.write.partitionBy("of", "batch_date").parquet(uri)
