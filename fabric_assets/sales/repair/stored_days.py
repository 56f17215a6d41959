"""Sums stored raw rows again, for a rebuild or a restore. It needs no Spark."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import polars as pl

from fabric_assets.lakehouse.columns import polars_schema
from fabric_assets.lakehouse.files import polars_access
from fabric_assets.lakehouse.ledger import Entry, lazily_by_day
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import Table
from fabric_assets.publish.attempts import Attempt, Figures
from fabric_assets.publish.outcomes import Draft, Failed
from fabric_assets.sales.audit import recount
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.job.contract import Rules
from fabric_assets.sales.job.names import group_sources
from fabric_assets.sales.tables import Counting, RawFacts

# Rows for the derived tables, with their count: by table, then by day.
Totals = Mapping[str, Mapping[str, tuple[int, pl.LazyFrame]]]
_DAMAGED = Failed(
    "data",
    "A published file is damaged or gone. Load this day again from its input.",
)


def derived_tables(feed: Feed, attempt: Attempt) -> list[Table]:
    """The tables of totals that an attempt publishes."""
    return [table for table in feed.tables[1:] if table.name in attempt.tables]


def _counting(feed: Feed, rules: Rules, table: Table) -> Counting:
    return Counting(
        by_order_id=bool(rules.order_id_columns),
        by_currency=bool(rules.currencies),
        groups=tuple(rules.group_by) if table == feed.breakdown else (),
    )


def draft_of(
    feed: Feed,
    rules: Rules,
    attempt: Attempt,
    day: str,
    raw: Content,
    totals: Totals,
    figures: Figures,
) -> Draft:
    """A day's draft: its raw rows, and its part of each table's totals."""
    contents = {feed.raw.name: raw}
    for table in derived_tables(feed, attempt):
        nothing = 0, pl.LazyFrame(schema=polars_schema(table.columns))
        count, rows = totals.get(table.name, {}).get(day, nothing)
        entry = _counting(feed, rules, table).recorded_in(
            Entry(raw.entry.attempt, count),
        )
        contents[table.name] = Content(entry, rows=rows, columns=table.columns)
    return Draft(contents, figures)


def left_out_of(entry: Entry) -> Figures:
    """A stored day's counts of rejected and filtered rows."""
    facts = RawFacts.of(entry)
    return Figures(rejected=facts.rejected, filtered=facts.filtered)


def summed_again(
    feed: Feed,
    rules: Rules,
    attempt: Attempt,
    days: Mapping[str, Content | Failed],
) -> dict[str, Draft | Failed]:
    """Sums each day's files of raw_sales, live or not. A day that has failed stays so."""
    tables = derived_tables(feed, attempt)
    raw = feed.raw_rows()
    if feed.breakdown in tables:
        days = _without_missing_groups(feed, days)

    def totals_of(sources: Mapping[str, Content]) -> Totals:
        files = [file for source in sources.values() for file in source.files]
        new_columns = {
            name for source in sources.values() for name in source.columns
        }
        totals = {}
        for table in tables:
            counting = _counting(feed, rules, table)
            rows = recount.breakdown(raw, files, counting, new_columns)
            types = polars_schema(table.columns)
            typed = rows.select(types.names()).cast(types)
            totals[table.name] = lazily_by_day(typed.lazy(), sources)
        return totals

    def add_up(sources: Mapping[str, Content]) -> dict[str, Draft | Failed]:
        try:
            with reading():
                totals = totals_of(sources)
        except Unreadable:
            if len(sources) > 1:  # so that damage fails only its own day
                return {
                    day: add_up({day: source})[day]
                    for day, source in sources.items()
                }
            return dict.fromkeys(sources, _DAMAGED)
        return {
            day: draft_of(
                feed,
                rules,
                attempt,
                day,
                source,
                totals,
                left_out_of(source.entry),
            )
            for day, source in sources.items()
        }

    sound = {
        day: source
        for day, source in days.items()
        if isinstance(source, Content)
    }
    failed = {
        day: source
        for day, source in days.items()
        if isinstance(source, Failed)
    }
    return add_up(sound) | failed


def live_days(feed: Feed, days: Sequence[str]) -> dict[str, Content | Failed]:
    """Each day's published raw rows, for a rebuild.

    A rebuild reads no input, so it cannot mend a day whose newer input has failed.
    """
    raw = feed.raw_rows().state
    sources: dict[str, Content | Failed] = {}
    for day, state in feed.states(days).items():
        entry = raw.ledger.get(day)
        if entry is None:
            message = (
                f"{raw.table.name} does not hold {day}. Materialise it first."
            )
            sources[day] = Failed("data", message)
            continue
        last = state.last
        has_newer_input = last and last.input_version not in (
            None,
            entry.input_version,
        )
        if last and last.status == "failed" and has_newer_input:
            sources[day] = Failed(
                "data",
                f"The input is newer than {raw.table.name}, and failed: {last.error} To"
                " rebuild from the published rows instead, `restore` their attempt.",
            )
            continue
        files = raw.files_by_day.get(day, [])
        rows = sum(file.rows for file in files)
        sources[day] = Content(replace(entry, rows=rows), files)
    return sources


def _without_missing_groups(
    feed: Feed,
    days: Mapping[str, Content | Failed],
) -> dict[str, Content | Failed]:
    """Fails a day that was stored without a grouped column, which is no blank one."""
    checked = dict(days)
    options = feed.lakehouse.options() or None
    for day, content in days.items():
        if isinstance(content, Failed) or not content.files:
            continue
        with suppress(Unreadable), reading():  # summing names a damaged file
            address = feed.raw.address(content.files[0].path)
            scan = pl.scan_parquet(
                address,
                glob=False,
                **polars_access(options),
            )
            names = scan.collect_schema().names()
            if missing := [
                group
                for group in feed.settings.groups
                if not group_sources(group, names)
            ]:
                checked[day] = Failed(
                    "data",
                    f"{feed.raw.name} has no column '{missing[0]}' for the day. Check "
                    "SALES_GROUP_BY, or load the day again from its input.",
                )
    return checked
