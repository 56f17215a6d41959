"""Turns attempt records into the job_status table, which can always be made anew from them."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache
from typing import TYPE_CHECKING, get_args

import polars as pl
from deltalake.exceptions import DeltaError

from fabric_assets.lakehouse.columns import column_types, polars_schema
from fabric_assets.lakehouse.days import NO_DAY
from fabric_assets.lakehouse.delta_log import commit_versions, read_commits
from fabric_assets.lakehouse.ledger import is_in_days, split_by_day
from fabric_assets.lakehouse.replacing import SMALL_FILE_ROWS, without_rows
from fabric_assets.lakehouse.tables import (
    OWN_ROWS,
    DamagedFile,
    DataFile,
    Table,
    until_no_conflict,
)
from fabric_assets.publish.attempts import ONE_UNIT, Attempt, Attempts, Status
from fabric_assets.publish.status_columns import JOB_STATUS

if TYPE_CHECKING:
    import pandera.polars as pa

    from fabric_assets.checks.validation import Violation

COLUMNS = {name: kind for name, (kind, _) in JOB_STATUS.items()}
_TYPES = polars_schema(COLUMNS)
_ORDER = ("batch_date", "attempt", "attempt_id")
# Those at some days, oldest first.
ReadAttempts = Callable[[Collection[str]], list[Attempt]]


@cache
def schema() -> "pa.DataFrameSchema":
    import pandera.polars as pa

    required = ("run_id", "attempt", "status", "start_time", "attempt_id")
    status = pl.col("status")
    rules = {
        "status is known": status.is_in(get_args(Status)),
        "only a running attempt has no end": (
            (status == "running") == pl.col("end_time").is_null()
        ),
        "a failure has a cause": (status != "failed")
        | pl.col("error").is_not_null(),
        "counts are not negative": (
            pl.min_horizontal("rows_processed", "rows_rejected", 0) == 0
        ),
    }
    return pa.DataFrameSchema(
        {
            name: pa.Column(dtype, nullable=name not in required)
            for name, dtype in _TYPES.items()
        },
        checks=[
            pa.Check(
                lambda data, rule=rule: data.lazyframe.select(rule),
                error=name,
            )
            for name, rule in rules.items()
        ],
        unique=["batch_date", "attempt", "notebook", "tables"],
        name="job_status",
    )


@dataclass(frozen=True)
class StatusRows:
    """One dataset's rows of some days.

    A day whose rows fail the check keeps its old ones.
    """

    rows: pl.DataFrame
    violations: Mapping[str, "Violation"]
    attempts: Sequence[Attempt]  # what the rows were made from, oldest first

    def attempts_at(self, day: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if day in attempt.days]


def to_rows(
    attempts: list[Attempt],
    days: Collection[str] | None = None,
) -> pl.DataFrame:
    """Takes one dataset's attempts, oldest first."""
    tries: Counter[str] = Counter()
    rows = []
    for attempt in attempts:
        for day in attempt.days.keys() & set(
            attempt.days if days is None else days,
        ):
            record = attempt.days[day]
            figures = record.figures
            tries[day] += 1
            running = record.status == "running"
            by_unit = {
                unit: str(total)
                for unit, total in figures.totals.items()
                if unit
            }
            notes = filter(None, [record.note, *record.warnings.values()])
            rows.append(
                {
                    "batch_date": None
                    if day == NO_DAY
                    else date.fromisoformat(day),
                    "run_id": attempt.run_id,
                    "attempt": attempt.number or tries[day],
                    "status": record.status,
                    "start_time": attempt.start_time,
                    "end_time": None
                    if running
                    else attempt.end_time or attempt.start_time,
                    "rows_processed": figures.rows,
                    "rows_rejected": figures.rejected,
                    "error": record.error,
                    "rows_filtered": figures.filtered,
                    "undated_rejects": figures.undated_rejects,
                    "rejects_folder": attempt.rejects,
                    "total_amount": figures.totals.get(ONE_UNIT),
                    "duration_seconds": attempt.seconds,
                    "days_in_attempt": attempt.day_count,
                    "queued_seconds": attempt.queued_seconds,
                    "running_seconds": attempt.running_seconds,
                    "tables": ", ".join(attempt.tables),
                    "forced": attempt.forced,
                    "max_rejected": attempt.max_rejected,
                    "cost_tags": json.dumps(
                        attempt.cost_tags,
                        ensure_ascii=False,
                    ),
                    "job_id": attempt.job_id,
                    "job_url": attempt.links.get("snapshot"),
                    "attempt_id": attempt.id,
                    "core_seconds": attempt.share_of(day, attempt.core_seconds),
                    "action": attempt.action,
                    "failure_kind": record.kind,
                    "note": " ".join(notes) or None,
                    "totals": json.dumps(by_unit) if by_unit else None,
                    "notebook": attempt.notebook,
                },
            )
    return pl.DataFrame(rows, schema=_TYPES).sort(_ORDER)


def _checked(
    attempts: list[Attempt],
    days: Collection[str] | None = None,
) -> StatusRows:
    from fabric_assets.checks.validation import violation

    rows = to_rows(attempts, days)
    violations = {}
    if violation(schema(), rows):
        by_day = {
            day: violation(schema(), part)
            for day, part in split_by_day(rows).items()
        }
        violations = {day: fault for day, fault in by_day.items() if fault}
    return StatusRows(rows, violations, attempts)


def refresh(
    table: Table,
    ours: ReadAttempts,
    shared: Attempts,
    days: Collection[str],
    label: Mapping[str, str],
) -> StatusRows:
    """Brings our rows of `days` up to date.

    A damaged or lost table is made anew from `shared`.
    """
    try:
        return _replace_rows(table, ours, shared, days, label)
    except DeltaError:
        if not _log_is_damaged(table):
            raise
    table.lakehouse.delete_folder(table.folder)
    return _replace_rows(table, ours, shared, days, label)


def _log_is_damaged(table: Table) -> bool:
    if not table.lakehouse.walk(f"{table.folder}/{OWN_ROWS}"):
        return False  # it may be someone else's table
    try:
        return not all(read_commits(table, commit_versions(table)))
    except ValueError:
        return True


@until_no_conflict
def _replace_rows(
    table: Table,
    ours: ReadAttempts,
    shared: Attempts,
    days: Collection[str],
    label: Mapping[str, str],
) -> StatusRows:
    snapshot = table.ensure()
    if table.add_columns(snapshot, COLUMNS):
        snapshot = table.ensure()
    # Read at each try, so that the last writer always writes the newest state.
    checked = _checked(ours(days), days)
    sound_days = set(days) - checked.violations.keys()
    new = checked.rows.filter(is_in_days(sound_days))
    live = table.live_files(snapshot)
    types = polars_schema(column_types(snapshot))
    # Other datasets have rows for the same days.
    is_ours = pl.col("attempt_id").is_in(new["attempt_id"].implode())

    change = None
    if live:
        with suppress(DamagedFile):
            old = _read(
                table,
                [
                    f
                    for f in live
                    if f.may_hold(days) or f.rows < SMALL_FILE_ROWS
                ],
                types,
            )
            old = old.filter(is_in_days(sound_days) & is_ours).select(
                new.columns,
            )
            if old.sort(_ORDER).equals(new):
                return checked
            added, removed, carried = without_rows(
                table,
                live,
                types,
                sound_days,
                is_ours,
            )
            change = added, removed, [*carried, new]
    added, removed, frames = change or ([], live, _all_rows(shared))
    rows = pl.concat([pl.DataFrame(schema=types), *frames], how="diagonal")
    added += table.write_rows(
        rows.sort("batch_date", "start_time", "attempt").lazy(),
    )
    if added or removed:
        table.commit(snapshot, added, removed, label)
    return checked


def _read(
    table: Table,
    files: list[DataFile],
    types: pl.Schema,
) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=types)]
    for file in files:
        with table.reading(file):
            frames.append(table.scan([file], types).drop("_path").collect())
    return pl.concat(frames)


def _all_rows(shared: Attempts) -> list[pl.DataFrame]:
    from fabric_assets.checks.validation import violation

    datasets = list(shared.everything().values())
    rows = pl.concat([pl.DataFrame(schema=_TYPES), *map(to_rows, datasets)])
    # As it nearly always is, and one check is far quicker.
    if not violation(schema(), rows):
        return [rows]
    return [
        checked.rows.filter(~is_in_days(checked.violations))
        for checked in map(_checked, datasets)
    ]
