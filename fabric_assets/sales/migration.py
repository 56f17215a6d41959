"""Upgrades the two sales tables from format 1, in which file paths said what was
published.

raw_sales: <attempt>/batch_date=<day>/, with working columns and files without rows
aggregated_sales: <attempt>/of=<raw attempt>/batch_date=<day>/, partitioned by day
"""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, count
from typing import Any, Protocol, cast

import polars as pl
from deltalake import DeltaTable

from fabric_assets.errors import FailureKind
from fabric_assets.lakehouse.columns import column_types, polars_schema
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.files import File
from fabric_assets.lakehouse.ledger import Entry, digest, split_by_day
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile, Table, by_day
from fabric_assets.publish.attempts import (
    ONE_UNIT,
    STAGES,
    Attempt,
    Attempts,
    DayRecord,
    Figures,
    Stage,
)
from fabric_assets.publish.migration import Upgrade, upgrade_table
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.stored_rows import RAW_TYPES, RawRows
from fabric_assets.sales.tables import NAMES_PROPERTY, RAW_SALES, Counting, RawFacts

_NEW_COLUMNS = ("sale_time", "sale_units", "sale_currency")
# The newest raw files are written again without their working columns, up to this much.
# The rest stay as they are, so that upgrading a large table does not mean downloading
# it.
REWRITTEN_BYTES = 256 << 20


class StoredFeed(Protocol):
    """What an upgrade needs to know of a feed."""

    @property
    def settings(self) -> FeedConfig: ...

    @property
    def attempts(self) -> Attempts: ...

    @property
    def raw(self) -> Table: ...

    @property
    def aggregated(self) -> Table: ...

    @property
    def cut(self) -> str: ...

    def raw_rows(self) -> RawRows: ...


def upgrade_records(attempts: Attempts) -> None:
    """Format 1 kept every stage of every attempt in one folder."""
    old = [
        f
        for f in attempts.lakehouse.children(attempts.folder)[1]
        if _stage(f) in STAGES
    ]
    old.sort(key=lambda file: STAGES.index(_stage(file)))
    newest = {file.name.partition(".")[0]: file for file in old}
    with ThreadPoolExecutor(8) as pool:
        refiled = dict(
            zip(
                newest,
                pool.map(partial(_refile, attempts), newest.values()),
                strict=True,
            )
        )
    # Early stages first, or a kill here would bring an ended attempt back to life.
    attempts.lakehouse.delete(
        [file.path for file in old if refiled[file.name.partition(".")[0]]]
    )


def _stage(file: File) -> Stage:
    return cast(Stage, file.name.removesuffix(".json").rpartition(".")[2])


def _refile(attempts: Attempts, file: File) -> bool:
    """False for a record that cannot be read, which stays where it is."""
    try:
        attempt = _converted(json.loads(attempts.lakehouse.read(file.path)))
    except (FileNotFoundError, ValueError, KeyError):
        return False
    attempts.save(attempt, _stage(file))
    return True


def _converted(old: dict[str, Any]) -> Attempt:
    def record(day: dict[str, Any]) -> DayRecord:
        counts = {
            name: day[name]
            for name in ("rows", "rejected", "undated_rejects", "filtered")
        }
        kind: FailureKind = "transient" if day["may_pass"] else "data"
        return DayRecord(
            status=day["status"],
            error=day["error"],
            kind=kind if day["status"] == "failed" else None,
            input_version=day["input_version"],
            source_attempt=day["published"],
            figures=Figures(
                **counts,
                totals={} if day["total"] is None else {ONE_UNIT: day["total"]},
                counts={} if day["orders"] is None else {"orders": day["orders"]},
            ),
        )

    days = {day: record(found) for day, found in old["days"].items()}
    read_no_input = len(old["tables"]) == 1 and not any(
        d.input_version for d in days.values()
    )
    changes = {
        "format": 2,
        "action": "rebuild" if read_no_input else "load",
        "days": days,
        "day_count": len(days),
        "links": {"snapshot": old["job_url"]} if old["job_url"] else {},
    }
    return Attempt.model_validate(old | changes)


def upgrade_tables(feed: StoredFeed) -> None:
    upgrade_table(feed.raw, partial(_raw, feed))
    upgrade_table(feed.aggregated, partial(_aggregated, feed))


def _raw(feed: StoredFeed, snapshot: DeltaTable) -> Upgrade:
    table = feed.raw
    columns = column_types(snapshot)
    files = sorted(
        table.live_files(snapshot), key=lambda file: file.first_day, reverse=True
    )
    days = by_day(files)
    records = {
        (day, record.source_attempt): record
        for attempt in feed.attempts.covering(days)
        for day, record in attempt.days.items()
        if record.status == "succeeded" and record.input_version
    }

    def entry(day: str) -> Entry:
        # Files that OPTIMIZE wrote name no attempt. Then the day's last success is what
        # they hold.
        folder = days[day][0].path.partition("/")[0]
        known = (
            [attempt for of_day, attempt in records if of_day == day]
            if "=" in folder
            else []
        )
        attempt = known[-1] or "" if known else folder.replace("=", "-")
        record = records.get((day, attempt), DayRecord())
        return _facts_of_format_1(feed, day, days[day], record).recorded_in(
            Entry(attempt, sum(f.rows for f in days[day]), record.input_version)
        )

    ends = accumulate(file.size for file in files)
    to_rewrite = [
        f
        for f, end in zip(files, ends, strict=True)
        if f.rows and end <= REWRITTEN_BYTES
    ]
    stored = polars_schema(
        {name: kind for name, kind in columns.items() if name != DAY}
    )
    with ThreadPoolExecutor(8) as pool:
        ledger = dict(zip(days, pool.map(entry, days), strict=True))
        copies = list(
            pool.map(partial(_without_working_columns, table, stored), to_rewrite)
        )
    names = {name: _free_name(name, columns) for name in _NEW_COLUMNS}
    renamed = {
        name: stored_as for name, stored_as in names.items() if stored_as != name
    }
    return Upgrade(
        added=[file for copy in copies for file in copy],
        removed=[f for f, copy in zip(to_rewrite, copies, strict=True) if copy]
        + [file for file in files if not file.rows],
        columns={names[name]: RAW_SALES[name][0] for name in _NEW_COLUMNS},
        properties={NAMES_PROPERTY: json.dumps(renamed)} if renamed else {},
        ledger=ledger,
    )


def with_missing_facts(
    feed: StoredFeed, day: str, content: Content, record: DayRecord
) -> Content:
    """Gives rows that are to be restored the facts that a record of format 1 lacks.

    They get the same as if they had been live at the upgrade, so the guards can judge
    them.
    """
    if RawFacts.of(content.entry).cut is not None:
        return content
    facts = _facts_of_format_1(feed, day, content.files, record)
    return replace(content, entry=facts.recorded_in(content.entry))


def _facts_of_format_1(
    feed: StoredFeed, day: str, files: Sequence[DataFile], record: DayRecord
) -> RawFacts:
    """Format 1 did not record how days were cut, so today's settings stand for that."""
    return RawFacts(
        cut=feed.cut,
        rejected=record.figures.rejected,
        filtered=record.figures.filtered,
        **_facts(feed.raw, day, files),
    )


def _free_name(name: str, taken: Mapping[str, object]) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _facts(table: Table, day: str, files: Sequence[DataFile]) -> dict[str, Any]:
    """What the guards ask of a published day. Nothing, if its files are damaged."""
    schema = {name: RAW_TYPES[name] for name in ("source_file", "order_date", "amount")}
    scan = table.scan(files, {**schema, "_currency": pl.String()})
    sums = scan.group_by("source_file", "order_date", "_currency").agg(
        pl.col("amount").cast(pl.Decimal(38, 6)).sum()
    )
    with suppress(Unreadable), reading():
        found = sums.collect(engine="streaming")
        return {
            "sources": sorted(set(found["source_file"].drop_nulls())),
            "late_dates": sorted(set(map(str, found["order_date"])) - {day}),
            "currencies": sorted(set(found["_currency"].drop_nulls())),
            "totals": {ONE_UNIT: str(found["amount"].sum())},
        }
    return {}


def _without_working_columns(
    table: Table, schema: pl.Schema, file: DataFile
) -> list[DataFile]:
    """No file, if this one is damaged: it then stays, and fails only its own day."""
    with suppress(Unreadable), reading():
        return table.write_rows(
            table.scan([file], schema).drop("_path"), file.first_day
        )
    return []


def _aggregated(feed: StoredFeed, snapshot: DeltaTable) -> Upgrade:
    table = feed.aggregated
    source = feed.raw_rows().state.ledger
    files = replace(table, partitioned=True).live_files(snapshot)
    schema = polars_schema({**column_types(snapshot), **table.columns})
    stored = {name: kind for name, kind in schema.items() if name != DAY}
    days = by_day(files)

    def read(day: str) -> pl.DataFrame | None:
        """None for a damaged day, which then counts as unpublished, and is summed
        again.
        """
        with suppress(Unreadable), reading():
            rows = table.scan(days[day], stored).with_columns(
                pl.lit(day).str.to_date().alias(DAY)
            )
            return rows.select(schema.names()).collect()
        return None

    with ThreadPoolExecutor(8) as pool:
        found = dict(zip(days, pool.map(read, days), strict=True))
    sound = {day: rows for day, rows in found.items() if rows is not None}
    everything = pl.concat([pl.DataFrame(schema=schema), *sound.values()]).sort(
        DAY, "date"
    )
    digests = {day: digest(rows) for day, rows in split_by_day(everything).items()}
    ledger = {}
    for day, rows in sound.items():
        raw = source.get(day, Entry(""))
        _, is_named, rest = days[day][0].path.partition("/of=")
        counting = Counting(by_order_id=bool(feed.settings.order_id_column))
        attempt = rest.partition("/")[0] if is_named else raw.attempt
        entry = counting.recorded_in(
            Entry(attempt, rows.height, digest=digests.get(day))
        )
        ledger[day] = RawFacts(late_dates=RawFacts.of(raw).late_dates).recorded_in(
            entry
        )
    return Upgrade(
        table.write_rows(everything.lazy()), files, table.columns, ledger=ledger
    )
