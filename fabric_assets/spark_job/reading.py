"""Reads the input in one pass, writing raw Parquet as it goes, and counts what it wrote.

Each file is read as its head suggests. What the head could not show (a quoted line break, the
date order, the decimal mark) surfaces among the rejects, and then the pass is repeated.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from fabric_assets.spark_job import conventions, faults, forms
from fabric_assets.spark_job.contract import Problem, Refusal, Request
from fabric_assets.spark_job.layout import Layout
from fabric_assets.spark_job.names import key
from fabric_assets.spark_job.records import read_records
from fabric_assets.spark_job.rows import MONEY, to_rows
from fabric_assets.spark_job.sources import Inspector, Source
from fabric_assets.spark_job.storage import Storage, literal_path
from fabric_assets.spark_job.values import plain

ASIDE = "aside"  # the batch_date of rows that are counted but not published
_WRITTEN = (
    f"order_date date, amount {MONEY}, order_id string, source_file string, _fate string, "
    "_currency string, _identity long, "
    "_reject struct<text: string, date: string, amounts: array<string>>, batch_date string"
)
_SPLIT_BYTES = 256 << 20


@dataclass(frozen=True)
class Tally:
    """Rows of one file that share a date, a fate and a currency."""

    file: str
    date: str | None
    fate: str | None
    currency: str | None
    rows: int
    amount: Decimal

    @property
    def rejected(self) -> bool:
        return self.fate not in (None, faults.BLANK, faults.FILTERED)


@dataclass
class Reading:
    sources: dict[str, Source] = field(default_factory=dict)
    refused: dict[str, Problem] = field(default_factory=dict)
    tallies: list[Tally] = field(default_factory=list)
    written: DataFrame | None = None

    def refuse(self, name: str, problem: Problem) -> None:
        self.refused.setdefault(name, replace(problem, message=f"{name} {problem.message}"))


class Reader:
    def __init__(self, spark: SparkSession, request: Request, raw_uri: str, scratch_uri: str):
        self._spark, self._request, self._raw_uri = spark, request, raw_uri
        self._inspector = Inspector(spark, request.rules, scratch_uri)
        self._reading = Reading()

    def read(self) -> Reading:
        reading = self._reading
        for file in self._request.files:
            try:
                reading.sources[file.name] = self._inspector.inspect(file)
            except Refusal as refusal:
                reading.refuse(file.name, refusal.problem)
        self._settle_layouts()
        while self._write():
            self._count()
            self._learn_from_rejects()
            if not self._settle_layouts():
                break
        for name, source in reading.sources.items():
            order = source.layout.date_order
            if problem := conventions.unsettled(name, source.clues, order, self._request.rules):
                reading.refused.setdefault(name, problem)
        return reading

    @cached_property
    def _other_siblings(self) -> list[Source]:
        found = []
        for file in self._request.siblings:
            with suppress(Refusal):
                found.append(self._inspector.inspect(file))
        return found

    def _settle_layouts(self) -> bool:
        """Applies all that is known by now, and says whether any file must be read anew."""
        rules, sources = self._request.rules, self._reading.sources
        open_quotes = {t.file for t in self._reading.tallies if t.fate == faults.OPEN_QUOTE}
        changed = False
        for name, source in sources.items():

            def siblings(layout: Layout = source.layout) -> Iterator[conventions.Clues]:
                header = list(map(key, layout.header))
                for other in (*sources.values(), *self._other_siblings):
                    if list(map(key, other.layout.header)) == header:
                        yield other.clues

            layout = replace(
                source.layout,
                multiline=source.layout.multiline or name in open_quotes,
                date_order=conventions.date_order(source.clues, rules, siblings),
                decimal_mark=conventions.decimal_mark(source.clues, rules),
            )
            changed |= layout != source.layout
            source.layout = layout
        return changed

    def _rows(self) -> list[DataFrame]:
        request, sources = self._request, list(self._reading.sources.values())
        groups = defaultdict(list)
        for source in sources:
            groups[source.layout].append(source)
        identify = len({source.file.day for source in sources}) < len(sources)
        frames = []
        for layout, group in groups.items():
            records = read_records(self._spark, group, request.rules)
            if request.sample:
                records = records.sample(request.sample, seed=0)
            try:
                frames.append(to_rows(records, layout, request.rules, identify=identify))
            except Refusal as refusal:
                for source in group:
                    self._reading.refuse(source.file.name, refusal.problem)
        return frames

    def _write(self) -> bool:
        request, sources = self._request, self._reading.sources.values()
        tasks = self._plan_splits(sum(source.size for source in sources))
        frames = self._rows()
        if not frames:
            return False
        rows = reduce(lambda a, b: a.unionByName(b, allowMissingColumns=True), frames)
        many_days = any(source.file.day is None for source in sources)
        day = F.col("order_date").cast("string") if many_days else F.col("_file_day")
        wanted = F.col("_fate").isNull() & F.lit(request.task == "load")
        if many_days:
            wanted &= day.isin(request.days)
        rows = rows.withColumn("batch_date", F.when(wanted, day).otherwise(ASIDE))
        if many_days and request.task == "load":
            rows = _by_day(rows, tasks if len(request.days) > 1 else None)
        Storage(self._spark).delete(self._raw_uri)
        rows.drop("_file_day").write.partitionBy("batch_date").parquet(self._raw_uri)
        return True

    def _plan_splits(self, size: int) -> int:
        """Gives every core equal work, in pieces that make Parquet files of a good size."""
        cores = self._spark.sparkContext.defaultParallelism
        tasks = cores * (1 + size // (cores * _SPLIT_BYTES))
        split = max(size // tasks + 1, 4 << 20)
        self._spark.conf.set("spark.sql.files.maxPartitionBytes", split)
        return tasks

    def _count(self) -> None:
        written = self._spark.read.schema(_WRITTEN).parquet(literal_path(self._raw_uri))
        counted = written.groupBy("source_file", "order_date", "_fate", "_currency").agg(
            F.count("*"), F.sum("amount")
        )
        self._reading.written = written
        self._reading.tallies = [
            Tally(file, day and day.isoformat(), fate, currency, rows, amount or Decimal(0))
            for file, day, fate, currency, rows, amount in counted.collect()
        ]

    def _learn_from_rejects(self) -> None:
        reading = self._reading
        telling = (faults.DATE, faults.AMOUNT)
        if reading.written is None or not any(tally.fate in telling for tally in reading.tallies):
            return
        rejects = reading.written.where(F.col("batch_date") == ASIDE)
        rejects = rejects.where(F.col("_fate").isin(*telling))
        # One example of each date, and of each shape of number, is all the evidence there is.
        date_text = F.regexp_extract(F.lower(plain(F.col("_reject.date"))), forms.NUMERIC_DATE, 0)
        amount = F.col("amount_text")
        shape = F.regexp_replace(F.regexp_replace(amount, "(?<=[0-9.,])[0-9]", "9"), "[1-8]", "9")
        examples = (
            rejects.select("source_file", date_text.alias("date_text"), "_reject.amounts")
            .withColumn("amount_text", F.explode("amounts"))
            .groupBy("source_file", F.when(F.length(amount) <= 40, shape))
            .agg(F.min(amount), F.collect_set("date_text"))
        )
        for name, _, example, dates in examples.toLocalIterator():
            reading.sources[name].clues.see_amounts([example or ""])
            reading.sources[name].clues.see_dates(sorted(dates))


def _by_day(rows: DataFrame, tasks: int | None) -> DataFrame:
    """Of other days' rows, keeps only what is counted. Gathers each day into few files."""
    counted = ("order_date", "amount", "source_file", "batch_date")
    published = F.col("batch_date") != ASIDE
    slim = rows.withColumns(
        {
            name: F.when(published, F.col(f"`{name}`"))
            for name in rows.columns
            if name not in counted and not name.startswith("_")
        }
    )
    return slim.repartition(tasks, "order_date") if tasks else slim
