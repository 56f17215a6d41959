"""A writer without a JVM, for tests of all that happens around Spark.

It reads plain CSV files with ISO dates, and writes what the sales notebook would. With
TEST_REAL_SPARK=1 the real notebook runs in its place, which shows that the two agree.
"""

import csv
import datetime
import os
import time
import uuid
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import polars as pl
from pydantic import TypeAdapter

from fabric_assets import LocalSparkResource, Outcome
from fabric_assets.engines.runner import Usage
from fabric_assets.sales.job.contract import (
    BadCell,
    DayResult,
    FileReport,
    Problem,
    Request,
    Result,
)
from fabric_assets.sales.job.formats.layout import is_kept
from fabric_assets.sales.job.names import table_names

IS_REAL = os.environ.get("TEST_REAL_SPARK") == "1"
# While the lakehouse folder holds the first file, a job waits, and says so with the second.
HOLD = "hold"
HELD = "held"
OURS = {
    "order_date": pl.Date,
    "amount": pl.Decimal(18, 6),
    "order_id": pl.String,
    "source_file": pl.String,
    "sale_currency": pl.String,
}


@dataclass
class Script:
    """The days of each Spark run so far, and what is to happen around the next ones."""

    runs: list = field(default_factory=list)
    before: list = field(default_factory=list)
    after: list = field(default_factory=list)


# By lakehouse folder, since Dagster copies resources.
SCRIPTS = defaultdict(Script)


class ScriptedSpark(LocalSparkResource):
    fake: bool = not IS_REAL

    @contextmanager
    def claim(self, context, scope, work):
        with super().claim(context, scope, work) as job:
            yield ScriptedJob(
                job, SCRIPTS[self.folder], self.fake, Path(self.folder)
            )


class ScriptedJob:
    def __init__(self, job, script, fake, folder):
        self.folder = folder
        self.job = job
        self.token = job.token
        self.script = script
        self.fake = fake
        self.usage = Usage()

    def run(self, program, parameters, compute, is_done=None):
        work = local(parameters["work_uri"])
        request = Request.parse((work / "request.json").read_text())
        self.script.runs.append(request.days)
        while (self.folder / HOLD).exists():  # for a run in another process
            (self.folder / HELD).touch()
            time.sleep(0.1)
        if self.script.before:
            self.script.before.pop(0)()
        if self.fake:
            result = Result(
                dict(parameters), f"{self.token}-{uuid.uuid4().hex[:6]}"
            )
            load(request, result)
            (work / f"result-{result.execution}.json").write_bytes(
                TypeAdapter(Result).dump_json(result)
            )
            outcome = Outcome()
            self.usage = Usage(running_seconds=6.0, cores=2)
        else:
            outcome = self.job.run(program, parameters, compute)
            self.usage = self.job.usage
        if self.script.after:
            self.script.after.pop(0)()
        return outcome


def local(uri):
    return Path(uri.removeprefix("file://"))


def write(folder, frame):
    folder.mkdir(parents=True)
    frame.write_parquet(folder / "part-0.parquet")


def load(request, result):
    result.days = {
        day: DayResult(covered=bool(request.files[0].day))
        for day in request.days
    }
    sales = defaultdict(list)
    dates = Counter()
    for file in request.files:
        report = result.files[file.name] = FileReport()
        for line, row in enumerate(csv.DictReader(local(file.uri).open()), 2):
            date = row.pop("order_date")
            text = row.pop("amount")
            order_id = row.pop("order_id", "")
            day = result.days.get(file.day or date, DayResult())
            day.covered = True
            report.first_date = report.first_date or date
            report.last_date = date
            if not text.lstrip("-").replace(".", "").isdigit():
                day.rejected += 1
                message = f"{file.name}: unreadable amount in amount: '{text}'"
                day.problem = Problem(
                    message, [BadCell(file.name, line, "amount", text)]
                )
                continue
            others = dict(
                zip(
                    table_names(
                        list(row),
                        set(),
                        request.own_names,
                        request.reserved_names,
                    ).values(),
                    row.values(),
                    strict=True,
                )
            )
            others = {
                name: v
                for name, v in others.items()
                if is_kept(request.rules, name)
            }
            day.rows = day.rows + 1
            day.sources = sorted({*day.sources, file.name})
            day.columns = list(dict.fromkeys([*day.columns, *others]))
            ours = (
                datetime.date.fromisoformat(date),
                Decimal(text),
                order_id or None,
                file.name,
                row.get("currency"),
            )
            sales[file.day or date].append(
                dict(zip(OURS, ours, strict=True)) | others
            )
            dates[date] += not file.day
    result.rows_by_date = dict(+dates)
    good = {
        day: pl.DataFrame(sales[day], infer_schema_length=None).cast(OURS)
        for day, found in result.days.items()
        if found.rows and not found.problem
    }
    for day, rows in good.items():
        write(
            local(request.raw_uri) / result.execution / f"batch_date={day}",
            rows,
        )
    add_up(request, result, good)


def add_up(request, result, days):
    if not (request.totals_uri and days):
        return
    frames = [
        rows.with_columns(batch_date=pl.lit(day).str.to_date())
        for day, rows in days.items()
    ]
    rows = pl.concat(frames, how="diagonal").with_columns(
        date="order_date", currency="sale_currency"
    )
    rules = request.rules
    orders = pl.len()
    ids = pl.col("order_id")
    amount = pl.col("amount")
    if rules.order_id_columns:
        orders = ids.drop_nulls().n_unique() + ids.null_count()
    groups = [
        pl.col(name).replace("", None)
        for name in rules.group_by
        if name in rows.columns
    ]
    for name, keys in {"aggregated": [], "breakdown": groups}.items():
        totals = rows.group_by(
            "batch_date", "date", *keys, *["currency"] * bool(rules.currencies)
        ).agg(
            *([] if rules.currencies else [pl.col("currency").max()]),
            total_amount=amount.sum().cast(pl.Decimal(28, 6)),
            refunds=amount.filter(amount < 0).sum().cast(pl.Decimal(28, 6)),
            orders=orders.cast(pl.Int64),
        )
        write(local(request.totals_uri) / result.execution / name, totals)
