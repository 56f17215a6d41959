"""Runs a pandera schema and explains what failed."""

from dataclasses import dataclass

import pandera.polars as pa
import polars as pl
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaErrors


@dataclass(frozen=True)
class Violation:
    message: str
    failing_rows: int
    sample: pl.DataFrame


def violation(schema: pa.DataFrameSchema, frame: pl.DataFrame) -> Violation | None:
    """Takes a DataFrame: on a LazyFrame, pandera checks no values."""
    try:
        # PANDERA_* variables, set for some other project, must not switch the audit off.
        with config_context(True, ValidationDepth.SCHEMA_AND_DATA):
            schema.validate(frame, lazy=True)
    except SchemaErrors as errors:
        cases = errors.failure_cases
        counts = cases.group_by("column", "check", maintain_order=True).len()
        rows = cases["index"].drop_nulls().unique().sort()
        found = "; ".join(f"{column}: {check} ({n:,})" for column, check, n in counts.iter_rows())
        sample = frame[rows.head(5)] if len(rows) else frame.head(5)
        return Violation(
            f"{schema.name} failed its check. {found}", len(rows) or len(frame), sample
        )
    return None
