"""Upgrades the two sales tables from format 1, in which paths said what was published.

raw_sales: <attempt>/batch_date=<day>/, with working columns and files without rows
aggregated_sales: <attempt>/of=<raw attempt>/batch_date=<day>/, partitioned by day
"""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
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
from fabric_assets.sales.tables import (
    NAMES_PROPERTY,
    RAW_SALES,
    Counting,
    RawFacts,
)

_NEW_COLUMNS = ("sale_time", "sale_units", "sale_currency")
# The newest raw files are written again without their working columns, up to this much.
# The rest stay as they are, so that upgrading a large table does not mean downloading
# it.
REWRITTEN_BYTES = 256 << 20
_THREADS = 8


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
    """Files the attempts of format 1, which kept every stage of each in one folder."""
    _, files = attempts.lakehouse.children(attempts.folder)
    old = [file for file in files if _stage(file) in STAGES]
    old.sort(key=lambda file: STAGES.index(_stage(file)))
    last_stages = {_attempt_id(file): file for file in old}
    with ThreadPoolExecutor(_THREADS) as pool:
        outcomes = pool.map(partial(_refile, attempts), last_stages.values())
        is_refiled = dict(zip(last_stages, outcomes, strict=True))
    # Early stages first, or a kill here would bring an ended attempt back to life.
    attempts.lakehouse.delete(
        [file.path for file in old if is_refiled[_attempt_id(file)]],
    )


def _attempt_id(file: File) -> str:
    return file.name.partition(".")[0]


def _stage(file: File) -> Stage:
    return cast(Stage, file.name.removesuffix(".json").rpartition(".")[2])


def _refile(attempts: Attempts, file: File) -> bool:
    """Files one record in today's form. False if it cannot be read: it then stays."""
    try:
        attempt = _converted(json.loads(attempts.lakehouse.read(file.path)))
    except (FileNotFoundError, ValueError, KeyError):
        return False
    attempts.save(attempt, _stage(file))
    return True


def _converted(old: dict[str, Any]) -> Attempt:
    """An attempt, from its JSON of format 1."""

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
                counts={}
                if day["orders"] is None
                else {"orders": day["orders"]},
            ),
        )

    days = {day: record(old_day) for day, old_day in old["days"].items()}
    read_no_input = len(old["tables"]) == 1 and not any(
        record_of_day.input_version for record_of_day in days.values()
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
    """Gives raw_sales a ledger and the new columns, and tidies its newest files."""
    table = feed.raw
    columns = column_types(snapshot)
    files = sorted(
        table.live_files(snapshot),
        key=lambda file: file.first_day,
        reverse=True,
    )
    ledger = _raw_ledger(feed, by_day(files))

    to_rewrite = []
    bytes_so_far = 0
    for file in files:
        bytes_so_far += file.size
        if file.rows and bytes_so_far <= REWRITTEN_BYTES:
            to_rewrite.append(file)
    stored = polars_schema(
        {name: kind for name, kind in columns.items() if name != DAY},
    )
    with ThreadPoolExecutor(_THREADS) as pool:
        copies = list(
            pool.map(
                partial(_without_working_columns, table, stored),
                to_rewrite,
            ),
        )
    rewritten = [
        file for file, copy in zip(to_rewrite, copies, strict=True) if copy
    ]
    empty = [file for file in files if not file.rows]

    names = {name: _free_name(name, columns) for name in _NEW_COLUMNS}
    renamed = {
        name: stored_as
        for name, stored_as in names.items()
        if stored_as != name
    }
    return Upgrade(
        added=[file for copy in copies for file in copy],
        removed=rewritten + empty,
        columns={names[name]: RAW_SALES[name][0] for name in _NEW_COLUMNS},
        properties={NAMES_PROPERTY: json.dumps(renamed)} if renamed else {},
        ledger=ledger,
    )


def _raw_ledger(
    feed: StoredFeed,
    days: Mapping[str, list[DataFile]],
) -> dict[str, Entry]:
    """Each day's entry, from its files' paths and the attempt that wrote them."""
    records = {
        (day, record.source_attempt): record
        for attempt in feed.attempts.covering(days)
        for day, record in attempt.days.items()
        if record.status == "succeeded" and record.input_version
    }

    def attempt_of(day: str) -> str:
        folder = days[day][0].path.partition("/")[0]
        if "=" not in folder:
            return folder
        # Files that OPTIMIZE wrote name no attempt. They hold the day's last success.
        successes = [attempt for of_day, attempt in records if of_day == day]
        if successes:
            return successes[-1] or ""
        return folder.replace("=", "-")

    def entry(day: str) -> Entry:
        attempt = attempt_of(day)
        record = records.get((day, attempt), DayRecord())
        rows = sum(file.rows for file in days[day])
        facts = _facts_of_format_1(feed, day, days[day], record)
        return facts.recorded_in(Entry(attempt, rows, record.input_version))

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(days, pool.map(entry, days), strict=True))


def with_missing_facts(
    feed: StoredFeed,
    day: str,
    content: Content,
    record: DayRecord,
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
    feed: StoredFeed,
    day: str,
    files: Sequence[DataFile],
    record: DayRecord,
) -> RawFacts:
    """A day's facts. Format 1 did not record how days were cut, so today's settings say."""
    return RawFacts(
        cut=feed.cut,
        rejected=record.figures.rejected,
        filtered=record.figures.filtered,
        **_facts(feed.raw, day, files),
    )


def _free_name(name: str, taken: Mapping[str, object]) -> str:
    candidates = (
        name if number == 1 else f"{name}_{number}" for number in count(1)
    )
    return next(candidate for candidate in candidates if candidate not in taken)


def _facts(table: Table, day: str, files: Sequence[DataFile]) -> dict[str, Any]:
    """What the guards ask of a published day. Nothing, if its files are damaged."""
    schema = {
        name: RAW_TYPES[name]
        for name in ("source_file", "order_date", "amount")
    }
    scan = table.scan(files, {**schema, "_currency": pl.String()})
    sums = scan.group_by("source_file", "order_date", "_currency").agg(
        pl.col("amount").cast(pl.Decimal(38, 6)).sum(),
    )
    with suppress(Unreadable), reading():
        by_source = sums.collect(engine="streaming")
        return {
            "sources": sorted(set(by_source["source_file"].drop_nulls())),
            "late_dates": sorted(
                set(map(str, by_source["order_date"])) - {day},
            ),
            "currencies": sorted(set(by_source["_currency"].drop_nulls())),
            "totals": {ONE_UNIT: str(by_source["amount"].sum())},
        }
    return {}


def _without_working_columns(
    table: Table,
    schema: pl.Schema,
    file: DataFile,
) -> list[DataFile]:
    """A copy of a raw file. None of a damaged one, which stays and fails only its own day."""
    with suppress(Unreadable), reading():
        return table.write_rows(
            table.scan([file], schema).drop("_path"),
            file.first_day,
        )
    return []


def _aggregated(feed: StoredFeed, snapshot: DeltaTable) -> Upgrade:
    """Writes aggregated_sales again as one file without partitions, with a ledger."""
    table = feed.aggregated
    source = feed.raw_rows().state.ledger
    files = replace(table, partitioned=True).live_files(snapshot)
    schema = polars_schema({**column_types(snapshot), **table.columns})
    stored = {name: kind for name, kind in schema.items() if name != DAY}
    days = by_day(files)

    def read(day: str) -> pl.DataFrame | None:
        """None for a damaged day, which then counts as unpublished, and is summed again."""
        with suppress(Unreadable), reading():
            rows = table.scan(days[day], stored).with_columns(
                pl.lit(day).str.to_date().alias(DAY),
            )
            return rows.select(schema.names()).collect()
        return None

    with ThreadPoolExecutor(_THREADS) as pool:
        rows_by_day = dict(zip(days, pool.map(read, days), strict=True))
    sound = {day: rows for day, rows in rows_by_day.items() if rows is not None}
    everything = pl.concat([pl.DataFrame(schema=schema), *sound.values()]).sort(
        DAY,
        "date",
    )
    digests = {
        day: digest(rows) for day, rows in split_by_day(everything).items()
    }
    ledger = {}
    for day, rows in sound.items():
        raw = source.get(day, Entry(""))
        _, is_named, rest = days[day][0].path.partition("/of=")
        counting = Counting(by_order_id=bool(feed.settings.order_id_column))
        attempt = rest.partition("/")[0] if is_named else raw.attempt
        entry = counting.recorded_in(
            Entry(attempt, rows.height, digest=digests.get(day)),
        )
        ledger[day] = RawFacts(
            late_dates=RawFacts.of(raw).late_dates,
        ).recorded_in(entry)
    return Upgrade(
        table.write_rows(everything.lazy()),
        files,
        table.columns,
        ledger=ledger,
    )
