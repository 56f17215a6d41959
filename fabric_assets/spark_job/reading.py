"""Reads the input in one pass, writing raw Parquet as it goes, and counts what it wrote.

Each file is read as its head suggests. What the head could not show (a quoted line break, another
form of date or amount, the date order, the decimal mark) surfaces among the rejects, and then the
pass is repeated. So it is when the sums show that a row with a date is a footer.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from fabric_assets.spark_job import conventions, dated_totals, faults, forms
from fabric_assets.spark_job.contract import Problem, Refusal, Request
from fabric_assets.spark_job.layout import Layout
from fabric_assets.spark_job.names import key, shorten
from fabric_assets.spark_job.records import read_records
from fabric_assets.spark_job.rows import MONEY, to_rows
from fabric_assets.spark_job.sources import Inspector, Source
from fabric_assets.spark_job.storage import Storage, literal_path
from fabric_assets.spark_job.values import plain

ASIDE = "aside"  # the batch_date of rows that are counted but not published
_WRITTEN = (
    f"order_date date, amount {MONEY}, order_id string, source_file string, _fate string, "
    "_currency string, _identity long, _labelled boolean, "
    "_reject struct<text: string, date: string, amounts: array<string>>, batch_date string"
)
_SPLIT_BYTES = 256 << 20
_MAX_COPIED_BYTES = 256 << 20
_MAX_EXAMPLES = 200_000  # only a column of free text has more shapes


@dataclass(frozen=True)
class Tally:
    """Rows of one file that share a date, a fate and a currency."""

    file: str
    date: str | None
    fate: str | None
    currency: str | None
    rows: int
    amounts: int  # rows whose amount could be read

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
            if not (self._settle_layouts() or self._settle_totals()):
                break
        for name, source in reading.sources.items():
            order = source.layout.date_order
            if problem := conventions.unsettled(name, source.clues, order, self._request.rules):
                reading.refused.setdefault(name, problem)
        return reading

    @cached_property
    def _other_siblings(self) -> list[Source]:
        found: list[Source] = []
        for file in self._request.siblings:
            # A look at a gzipped file, or one in another encoding, copies all of it.
            if (
                sum(other.size for other in found if other.uri != other.file.uri)
                > _MAX_COPIED_BYTES
            ):
                break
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

            mark = conventions.decimal_mark(source.clues, rules)
            layout = replace(
                source.layout,
                multiline=source.layout.multiline or name in open_quotes,
                date_order=conventions.date_order(source.clues, rules, siblings),
                decimal_mark=mark,
                odd_dates=source.clues.odd_dates,
                odd_amounts=source.clues.odd_amounts(mark),
            )
            changed |= layout != source.layout
            source.layout = layout
        return changed

    def _settle_totals(self) -> bool:
        """Says whether any file must be read anew, without its dated footer."""
        reading, request = self._reading, self._request
        labels = {
            name: source.layout.header[source.layout.label_at]
            for name, source in reading.sources.items()
            if source.layout.label_at is not None
        }
        if reading.written is None or not labels or request.sample:
            return False
        weighed = list(dated_totals.weigh(reading.written, list(labels)))
        for found in weighed:
            source = reading.sources[found.file]
            if found.is_footer:
                source.layout = replace(source.layout, skips_labelled=True)
            elif found.may_be_totals and not request.force:
                message = (
                    f"has {found.labelled_rows:,} row(s) labelled as a total in "
                    f"'{shorten(labels[found.file])}', which may count its sales twice. Leave them "
                    "out with SALES_FILTER or, if they really are sales, run with --force."
                )
                reading.refuse(found.file, Problem(message))
        return any(found.is_footer for found in weighed)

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
        writer = rows.drop("_file_day").write.option("parquet.size.statistics.enabled", False)
        writer.partitionBy("batch_date").parquet(self._raw_uri)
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
            F.count("*"), F.count("amount")
        )
        self._reading.written = written
        # A footer's date must not make the days up to it look covered.
        self._reading.tallies = [
            Tally(file, str(day) if day and fate != faults.BLANK else None, fate, *rest)
            for file, day, fate, *rest in counted.collect()
        ]

    def _learn_from_rejects(self) -> None:
        reading = self._reading
        telling = (faults.DATE, faults.AMOUNT, faults.FILTERED)
        unread = (
            t.date is None or t.amounts < t.rows for t in reading.tallies if t.fate in telling
        )
        if reading.written is None or not any(unread):
            return
        rows = reading.written.where((F.col("batch_date") == ASIDE) & F.col("_fate").isin(*telling))
        # One example of each numeric date, and of each shape of any other value, says it all.
        text, date_text = F.col("value.text"), F.col("_reject.date")
        values = F.concat(
            F.array(F.struct(F.lit(True).alias("is_date"), date_text.alias("text"))),
            F.transform(
                "_reject.amounts",
                lambda amount: F.struct(F.lit(False).alias("is_date"), amount.alias("text")),
            ),
        )
        numeric = F.regexp_extract(F.lower(plain(text)), forms.NUMERIC_DATE, 0)
        shape = F.regexp_replace(text, "(?<=[0-9.,])[0-9]|[1-8]", "9")
        examples = (
            rows.select("source_file", F.explode(values).alias("value"))
            .groupBy("source_file", "value.is_date", F.when(F.col("value.is_date"), numeric), shape)
            .agg(F.min(text))
            .limit(_MAX_EXAMPLES)
        )
        for name, is_date, _, _, example in examples.collect():
            clues = reading.sources[name].clues
            (clues.see_dates if is_date else clues.see_amounts)([example or ""])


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
