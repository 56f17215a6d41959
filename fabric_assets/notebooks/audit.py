"""Judges a notebook's result: each day by the user's schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from fabric_assets.checks.validation import (
    Schema,
    Violation,
    violation,
    warning,
)
from fabric_assets.lakehouse.files import polars_access
from fabric_assets.lakehouse.reading import READ_ERRORS, raise_if_unreachable


@dataclass(frozen=True)
class DayAudit:
    violation: Violation | None
    rows: dict[str, int]  # by address; empty if a file cannot be read
    warning: str | None = None


def audit_days(
    schema: Schema | None,
    files: Mapping[str, Sequence[str]],
    options: dict[str, str],
    *,
    name: str | None = None,
) -> dict[str, DayAudit]:
    """Counts each day's rows, and checks them against the schema.

    `files` holds the addresses of each ISO day, or of "" for a table without days.
    `name` is passed on to `violation`. It raises only when storage cannot be reached.
    """
    audits = {}
    for day, addresses in files.items():
        try:
            audit = _audit_day(schema, day, addresses, options, name)
        except READ_ERRORS as error:
            raise_if_unreachable(error)
            cause = (
                f"Its files cannot be read together ({type(error).__name__})."
            )
            audit = _unreadable(_damage(addresses, options) or cause)
        else:
            # A damaged page shows only as a check that raised.
            if audit.violation and audit.violation.a_check_raised:
                damage = _damage(addresses, options)
                if damage:
                    audit = _unreadable(damage)
        audits[day] = audit
    return audits


def _audit_day(
    schema: Schema | None,
    day: str,
    addresses: Sequence[str],
    options: dict[str, str],
    name: str | None,
) -> DayAudit:
    if not addresses:
        return DayAudit(None, {})
    counts = {}
    columns = pl.Schema()
    for address in addresses:
        file = scan_result([address], options)
        columns.update(file.collect_schema())
        counts[address] = file.select(pl.len()).collect().item()
    rows = scan_result(addresses, options, columns)
    if schema is None:
        return DayAudit(None, counts)
    failure = violation(schema, rows, name=name, day=day)
    if failure:
        return DayAudit(failure, counts)
    return DayAudit(None, counts, warning(schema, rows, day=day))


def scan_result(
    addresses: Sequence[str],
    options: dict[str, str],
    columns: pl.Schema | None = None,
) -> pl.LazyFrame:
    return pl.scan_parquet(
        list(addresses),
        schema=columns,
        glob=False,
        hive_partitioning=False,
        missing_columns="insert",
        **polars_access(options),
    )


def _damage(addresses: Sequence[str], options: dict[str, str]) -> str | None:
    """Reads each file to its end, and names the first that cannot be read."""
    for address in addresses:
        try:
            for _ in scan_result([address], options).collect_batches():
                pass
        except READ_ERRORS as error:
            raise_if_unreachable(error)
            return (
                f"{address} is damaged or gone ({type(error).__name__}). Run the day"
                " again."
            )
    return None


def _unreadable(message: str) -> DayAudit:
    return DayAudit(Violation.of_all_rows(message), {})
