"""Rejected rows: tells totals footers from them, explains them, and keeps them."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from decimal import Decimal

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from fabric_assets.spark_job import faults, forms
from fabric_assets.spark_job.contract import Problem, Request, Rules
from fabric_assets.spark_job.dated_totals import is_sum
from fabric_assets.spark_job.layout import ANY_DELIMITER
from fabric_assets.spark_job.names import key, shorten
from fabric_assets.spark_job.reading import ASIDE, Reading, Tally
from fabric_assets.spark_job.sources import undecodable

_SAMPLES = 3
_STARTS_AS_TOTAL = re.compile(rf"(?i)^\W*{forms.TOTAL_WORD}\b")


@dataclass(frozen=True)
class Reject:
    file: str
    date: str | None
    fate: str
    amount: Decimal | None
    text: str
    date_text: str | None
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {shorten(self.text, 300)}"


def _reason(rules: Rules) -> Column:
    def shown(text: Column) -> Column:
        return F.concat(F.lit("'"), F.substring(F.coalesce(text, F.lit("")), 1, 40), F.lit("'"))

    amounts = [shown(F.get("_reject.amounts", i)) for i in range(len(rules.amount_columns))]
    fate = F.col("_fate")
    reason = F.when(
        fate == faults.DATE,
        F.concat(F.lit(f"unreadable date in {rules.date_column}: "), shown(F.col("_reject.date"))),
    ).when(
        fate == faults.AMOUNT,
        F.concat(
            F.lit(f"unreadable amount in {' x '.join(rules.amount_columns)}: "),
            F.concat_ws(" x ", *amounts),
        ),
    )
    for name, explanation in faults.EXPLANATIONS.items():
        reason = reason.when(fate == name, explanation)
    return reason.otherwise(undecodable(rules.encoding))


def review(reading: Reading, request: Request, uri: str) -> list[Reject]:
    """Returns samples of the rejects, after taking footers and fatal faults out of `reading`."""
    _refuse_other_headers(reading, request.rules)
    if reading.written is None or not any(tally.rejected for tally in reading.tallies):
        return []
    rejects = reading.written.where(
        (F.col("batch_date") == ASIDE) & ~F.col("_fate").isin(faults.BLANK, faults.FILTERED)
    ).select(
        F.col("source_file").alias("file"),
        F.col("order_date").cast("string").alias("date"),
        F.col("_fate").alias("fate"),
        "amount",
        F.col("_reject.text").alias("text"),
        F.col("_reject.date").alias("date_text"),
        _reason(request.rules).alias("reason"),
    )
    for footer in _footers(rejects, reading, request):
        _discount(reading, footer)
        is_footer = (F.col("file") == footer.file) & (F.col("text") == footer.text)
        rejects = rejects.where(~is_footer)
    if not any(tally.rejected for tally in reading.tallies):
        return []

    rank = F.row_number().over(Window.partitionBy("file", "date", "fate").orderBy("text"))
    ranked = rejects.withColumn("rank", rank).where(F.col("rank") <= _SAMPLES).drop("rank")
    samples = [Reject(*row) for row in ranked.orderBy("file", "date", "text").collect()]
    for fate in faults.FATAL:
        for sample in samples:
            if sample.fate == fate:
                reading.refuse(sample.file, Problem(sample.reason, [str(sample)]))
    if request.task == "load":
        if request.files[0].day is None:
            rejects = rejects.where(F.col("date").isNull() | F.col("date").isin(request.days))
        rejects.select("file", "date", "text", "reason").write.json(uri)
    return samples


def _refuse_other_headers(reading: Reading, rules: Rules) -> None:
    """Allowing the one reject, or filtering it out, would read the rows below it wrongly."""
    undated = (tally.date is None and tally.fate != faults.BLANK for tally in reading.tallies)
    if reading.written is None or not any(undated):
        return
    text = F.col("_reject.text")
    cells = F.split(F.lower(F.regexp_replace(text, r'[ _"\x{feff}]', "")), ANY_DELIMITER)
    found = reading.written.where((F.col("batch_date") == ASIDE) & F.col("order_date").isNull())
    for name in (rules.date_column, *rules.amount_columns):
        found = found.where(F.array_contains(cells, key(name)))
    for name, header in found.groupBy("source_file").agg(F.min(text)).collect():
        message = "has a second header with other columns. Save each export as a file of its own."
        reading.refuse(name, Problem(message, [f"{name}: {shorten(header, 300)}"]))


def _footers(rejects: DataFrame, reading: Reading, request: Request) -> list[Reject]:
    """A footer is a file's last row, has no date, and holds the sum of the rows above it."""
    undated = {tally.file for tally in reading.tallies if tally.rejected and tally.date is None}
    if not undated:
        return []
    last_lines = [reading.sources[name].last_line for name in undated]
    last_rows = defaultdict(list)
    for found in rejects.where(F.col("date").isNull() & F.col("text").isin(last_lines)).collect():
        if found.text == reading.sources[found.file].last_line:
            last_rows[found.file].append(Reject(*found))

    footers: list[Reject] = []
    if not last_rows or reading.written is None:
        return footers
    in_question = reading.written.where(F.col("source_file").isin(list(last_rows)))
    sums = {row[0]: row[1] for row in in_question.groupBy("source_file").sum("amount").collect()}
    for name, (row, *repeats) in last_rows.items():
        if repeats or row.fate not in (faults.DATE, faults.FEW_FIELDS):
            continue
        # "Total Care toothpaste" with a price and no date is a sale, and so a reject.
        labelled = bool(
            _STARTS_AS_TOTAL.match(row.text if row.amount is None else row.date_text or "")
        )
        if labelled and (len(request.rules.amount_columns) > 1 or request.sample):
            footers.append(row)  # its cells are no quantity and price, or most rows are unread
        elif row.amount is None and re.match(
            forms.TOTAL_LABEL, re.split(ANY_DELIMITER, row.text)[0]
        ):
            footers.append(row)  # its sum stands in another column, or is a formula
        elif (
            row.amount is not None
            and (labelled or not re.search("[0-9]", row.date_text or ""))
            and is_sum(row.amount, sums[name] - row.amount)
        ):
            footers.append(row)
    return footers


def _discount(reading: Reading, footer: Reject) -> None:
    def holds_footer(tally: Tally) -> bool:
        return (tally.file, tally.date, tally.fate) == (footer.file, None, footer.fate)

    tally = next(filter(holds_footer, reading.tallies))
    reading.tallies.remove(tally)
    if tally.rows > 1:
        reading.tallies.append(replace(tally, rows=tally.rows - 1))
