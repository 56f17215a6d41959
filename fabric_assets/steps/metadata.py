"""What Dagster's pages show of a day. Text from files stays text."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import dagster as dg
import polars as pl

from fabric_assets.engines.runner import url_metadata
from fabric_assets.publish.attempts import Attempt, Figures
from fabric_assets.publish.changes import changes, input_files
from fabric_assets.publish.outcomes import Audit, Draft
from fabric_assets.steps import sample_runs

_PREVIEWED_ATTEMPTS = 5
_NAMED_CHANGES = 10
_LONGEST_CELL = 200  # characters


def money(amount: Decimal) -> str:
    """Writes an amount with every digit that is not zero, and at least two decimals."""
    whole, _, fraction = f"{amount:f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def name_totals(totals: Mapping[str, Decimal]) -> str:
    """Writes totals with their units, such as `12.50`, or `12.50 EUR, 3.00 GBP`."""
    return ", ".join(
        f"{money(total)} {unit}".strip()
        for unit, total in sorted(totals.items())
    )


Metadata = dict[str, Any]


def _shown(cell: object) -> str | None:
    if cell is None:
        return None
    if isinstance(cell, Decimal):
        return money(cell)
    return str(cell)[:_LONGEST_CELL]


def as_table(
    rows: pl.DataFrame | Sequence[Mapping[str, object]],
) -> dg.TableMetadataValue:
    """Makes a table of metadata, which unlike Markdown shows the files' text as text."""
    names = rows.columns if isinstance(rows, pl.DataFrame) else list(rows[0])
    cells = rows.to_dicts() if isinstance(rows, pl.DataFrame) else rows
    records = [
        dg.TableRecord({name: _shown(row[name]) for name in names})
        for row in cells
    ]
    return dg.MetadataValue.table(
        records,
        dg.TableSchema(list(map(dg.TableColumn, names))),
    )


def as_text(description: str | None) -> str | None:
    """Puts a check's description in a code span if it has markup, which the UI would render."""
    if description is None or not re.search(
        r"[\[*<`\\~&@\n]|\b_|://|www\.",
        description,
    ):
        return description
    fence = "`" * (1 + max(map(len, re.findall("`*", description))))
    return f"{fence} {' '.join(description.splitlines())} {fence}"


def _known(metadata: Metadata) -> Metadata:
    return {
        name: value for name, value in metadata.items() if value is not None
    }


def of_figures(figures: Figures) -> Metadata:
    """A day's totals and counts.

    Each unit has its own total, so that no plot runs from one currency into another.
    """
    totals = {
        f"total_{unit}".rstrip("_"): float(sum_)
        for unit, sum_ in figures.totals.items()
    }
    counts = {
        "rejects": figures.rejected,
        "filtered": figures.filtered,
        **figures.counts,
    }
    # The UI sorts plots by name, with capitals first, and has no other way to order
    # them.
    first_plots = {
        name.replace("total", "Total", 1): total
        for name, total in totals.items()
    }
    return _known({**first_plots, **totals, **counts})


def of_table(
    draft: Draft,
    table: str,
    day: str,
    attempt: Attempt | None,
) -> Metadata:
    """What a table's page shows of a day: its figures, its files, and its share of the cost."""
    audit = draft.audits[table]
    files = draft.contents[table].files
    metadata: Metadata = {"rows": audit.rows, **of_figures(draft.figures)}
    if next(iter(draft.contents.values())).entry.is_sample:
        metadata = {"sample_data": sample_runs.NOTICE, **metadata}
    if files:
        metadata |= {
            "files": len(files),
            "bytes": sum(file.size for file in files),
        }
    if audit.preview is not None:
        metadata["preview"] = as_table(audit.preview)
    if attempt:
        metadata |= _of_cost(day, attempt)
    return _known(metadata)


def _of_cost(day: str, attempt: Attempt) -> Metadata:
    """The day's own share of the attempt's time, so that a backfill makes no plateau in plots."""
    metadata: Metadata = {}
    seconds = {
        "duration_seconds": attempt.seconds,
        "core_seconds": attempt.core_seconds,
    }
    if snapshot := attempt.links.get("snapshot"):
        metadata |= url_metadata({"snapshot": snapshot})
        seconds["queued_seconds"] = attempt.queued_seconds
        seconds["running_seconds"] = attempt.running_seconds
    shares = {
        name: attempt.share_of(day, whole) for name, whole in seconds.items()
    }
    return metadata | {
        name: round(share, 2) for name, share in _known(shares).items()
    }


def of_history(day: str, attempts: Sequence[Attempt]) -> Metadata:
    """How the day's published rows differ from those before them.

    A rebuild replaces none.
    """
    published = [
        a
        for a in attempts
        if a.days[day].status == "succeeded" and a.action != "rebuild"
    ]
    if len(published) < 2:
        return {}
    *earlier, last = published
    old = earlier[-1].days[day].figures.totals
    new = last.days[day].figures.totals
    metadata: Metadata = {}
    if last.action == "restore":
        metadata["restored"] = last.days[day].note
    if old and old != new:
        metadata["restated"] = (
            f"The total changed from {name_totals(old)} to {name_totals(new) or 0}."
        )
    if differences := changes(day, last, attempts[: attempts.index(last)]):
        named = differences[:_NAMED_CHANGES]
        if unnamed := len(differences) - len(named):
            named.append(f"and {unnamed} more")
        metadata["what_changed"] = "; ".join(named)
    return _known(metadata)


def of_audit(audit: Audit) -> Metadata:
    """What an audit's check shows: the rows that failed it, or else how many passed."""
    if violation := audit.violation:
        return {
            "failing_rows": violation.failing_rows,
            "sample": as_table(violation.sample),
        }
    return {"rows": audit.rows}


def _attempt_row(day: str, number: int, attempt: Attempt) -> dict[str, object]:
    record = attempt.days[day]
    # A restore notes the input as it is now, which is not where its rows came from.
    files = input_files(day, attempt) if attempt.action == "load" else {}
    return {
        "attempt": number,
        "status": record.status,
        "total": name_totals(record.figures.totals) or None,
        "files": ", ".join(files) or None,
        "start_time": f"{attempt.start_time:%Y-%m-%d %H:%M} UTC",
        "rows": record.figures.rows,
        "rejects": record.figures.rejected,
        "note": record.error or record.note,
    }


def of_status(
    day: str,
    rows: pl.DataFrame,
    attempts: Sequence[Attempt],
) -> Metadata:
    """What the page of job_status shows of a day: how it last ended, and its newest attempts."""
    metadata: Metadata = {"attempts": rows.height}
    if rows.height:
        last = rows.row(-1, named=True)
        newest = list(enumerate(attempts, 1))[-_PREVIEWED_ATTEMPTS:]
        metadata |= {
            "status": last["status"],
            "error": last["error"],
            "note": last["note"],
            "rows": last["rows_processed"],
            "rejects": last["rows_rejected"],
            "core_seconds": last["core_seconds"],
            "preview": as_table(
                [_attempt_row(day, *numbered) for numbered in newest],
            ),
        }
    return _known(metadata)
