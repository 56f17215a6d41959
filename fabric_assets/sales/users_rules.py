"""Holds each day's rows of raw_sales to pandera rules that the user has added."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date

import polars as pl

from fabric_assets.lakehouse.tables import DAY
from fabric_assets.lakehouse.validation import Schema, violation
from fabric_assets.publish.outcomes import Audit, Draft, first_violation
from fabric_assets.sales.feed import Feed, RawRows

_NOTE = "has-own-rules"


def note_users_rules(feed: Feed, *, has_rules: bool) -> None:
    """For the command line, which cannot see the definitions that Dagster has loaded."""
    if has_rules:
        feed.lakehouse.create(feed.folder(_NOTE), b"yes")
    elif why_not_from_command(feed):
        feed.lakehouse.delete([feed.folder(_NOTE)])


def why_not_from_command(feed: Feed) -> str | None:
    try:
        feed.lakehouse.read(feed.folder(_NOTE))
    except FileNotFoundError:
        return None
    return (
        "This feed's last run in Dagster had a schema of your own, which `fabric-assets run` "
        "cannot load and so could not check. Materialise the days in Dagster."
    )


def check_users_rules(
    raw: RawRows, drafts: Mapping[str, Draft], schema: Schema
) -> dict[str, Draft]:
    """Types are ours to decide, so `amount: float` serves for the decimal column."""
    table, checked = raw.state.table, dict(drafts)
    for day, draft in drafts.items():
        content = draft.contents[table.name]
        if first_violation(draft.audits) or not content.entry.rows:
            continue
        types = {**dict.fromkeys(content.columns, pl.String()), **raw.state.schema}
        del types[DAY]
        rows = table.scan(content.files, types).drop("_path")
        rows = rows.with_columns(pl.lit(date.fromisoformat(day)).alias(DAY))
        if found := violation(schema, rows, name=table.name, check_types=False):
            checked[day] = replace(draft, audits={table.name: Audit(found)})
    return checked
