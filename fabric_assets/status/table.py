"""Turns attempt records into the job_status table, which can always be made anew from them."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import date
from typing import get_args

import pandera.polars as pa
import polars as pl

from fabric_assets.lakehouse.tables import DTYPES, Table
from fabric_assets.lakehouse.validation import Violation, violation
from fabric_assets.status.attempts import Attempt, Attempts, Status
from fabric_assets.status.columns import JOB_STATUS

_TYPES = {name: DTYPES[kind] for name, (kind, _) in JOB_STATUS.items()}
_REQUIRED = ("batch_date", "run_id", "attempt", "status", "start_time", "attempt_id")
_STATUS = pl.col("status")
_RULES = {
    "status is known": _STATUS.is_in(get_args(Status)),
    "only a running attempt has no end": (_STATUS == "running") == pl.col("end_time").is_null(),
    "a failure has a cause": (_STATUS != "failed") | pl.col("error").is_not_null(),
    "counts are not negative": pl.min_horizontal("rows_processed", "rows_rejected", 0) == 0,
}
SCHEMA = pa.DataFrameSchema(
    {name: pa.Column(dtype, nullable=name not in _REQUIRED) for name, dtype in _TYPES.items()},
    checks=[
        pa.Check(lambda data, rule=rule: data.lazyframe.select(rule), error=name)
        for name, rule in _RULES.items()
    ],
    unique=["batch_date", "attempt"],
    name="job_status",
)


@dataclass
class Refreshed:
    rows: pl.DataFrame  # the whole table
    violations: dict[str, Violation] = field(default_factory=dict)


def to_rows(attempts: list[Attempt], days: Collection[str]) -> pl.DataFrame:
    tries: Counter[str] = Counter()
    rows = []
    for attempt in attempts:
        for day in attempt.days.keys() & set(days):
            record = attempt.days[day]
            tries[day] += 1
            running = record.status == "running"
            rows.append(
                {
                    "batch_date": date.fromisoformat(day),
                    "run_id": attempt.run_id,
                    "attempt": tries[day],
                    "status": record.status,
                    "start_time": attempt.start_time,
                    "end_time": None if running else attempt.end_time or attempt.start_time,
                    "rows_processed": record.rows,
                    "rows_rejected": record.rejected,
                    "error": record.error,
                    "rows_filtered": record.filtered,
                    "undated_rejects": record.undated_rejects,
                    "rejects_folder": attempt.rejects,
                    "total_amount": record.total,
                    "duration_seconds": attempt.seconds,
                    "days_in_attempt": len(attempt.days),
                    "queued_seconds": attempt.queued_seconds,
                    "running_seconds": attempt.running_seconds,
                    "tables": ", ".join(attempt.tables),
                    "forced": attempt.forced,
                    "max_rejected": attempt.max_rejected,
                    "cost_tags": json.dumps(attempt.cost_tags, ensure_ascii=False),
                    "job_id": attempt.job_id,
                    "job_url": attempt.job_url,
                    "attempt_id": attempt.id,
                }
            )
    return pl.DataFrame(rows, schema=_TYPES).sort("batch_date", "attempt")


def refresh(table: Table, attempts: Attempts, days: Collection[str]) -> Refreshed:
    """Replaces the rows of `days`. A day whose new rows fail the check keeps its old ones."""
    refreshed = Refreshed(table.empty())

    def change(old: pl.DataFrame) -> pl.DataFrame:
        # Read at each try, so that the last writer always writes the newest state.
        new = to_rows(attempts.covering(days), days)
        refreshed.violations = {}
        if violation(SCHEMA, new):
            for (day,), rows in new.group_by("batch_date"):
                if found := violation(SCHEMA, rows):
                    refreshed.violations[str(day)] = found
        replaced = pl.col("batch_date").cast(pl.String).is_in(set(days) - set(refreshed.violations))
        rows = pl.concat([old.filter(~replaced), new.filter(replaced)])
        refreshed.rows = rows.sort("batch_date", "attempt")
        return refreshed.rows

    table.rewrite(change)
    return refreshed
