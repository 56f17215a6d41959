"""Removes one person from a feed's tables, old versions, rejects and records."""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import dagster as dg
import polars as pl

from fabric_assets.dagster_internals import run_events
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.delta_log import log_folder
from fabric_assets.lakehouse.files import File
from fabric_assets.lakehouse.ledger import TableState
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import Content, replace_days
from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.sales.audit import recount
from fabric_assets.sales.audit.late_rows import with_shared_orders_once
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.job.names import group_sources, snake_case
from fabric_assets.sales.repair.erased import Erasures
from fabric_assets.sales.tables import Counting, RawFacts

_LABEL = {"fabric_assets_operation": "erase"}


@dataclass(frozen=True)
class Erased:
    """What an erasure changed, and where the value is still to be found."""

    rows: int
    days: list[str]
    kept_columns: list[str]
    old_files: int
    rejects: int
    sources: list[str]  # input files, which are not ours to change
    traces: list[str]  # other files that quote the value
    runs: list[str]  # whose logs in Dagster do


def erase(
    feed: Feed,
    instance: dg.DagsterInstance,
    column: str,
    value: str,
    also: Collection[str] = (),
) -> Erased:
    """Blanks the file's own columns in each row whose `column` is `value`, in any case.

    Dates, amounts and order ids stay, so every total does. So do the grouped columns,
    but for `column` and those in `also`. Every step can be repeated.
    """
    text = feed.raw_rows().text_columns()
    names = [snake_case(name) for name in (column, *also)]
    if not value.strip() or not all(
        group_sources(name, text) for name in names
    ):
        raise SettingsError(
            f"Give a value, and columns of {feed.raw.name}: {', '.join(text)}.",
        )
    # A run that starts from now on applies the erasure by itself, so its files are left
    # alone.
    erasures = Erasures.of(feed).remember(names[0], value, names[1:])
    began = max(
        file.modified for file in feed.lakehouse.walk(feed.folder("erasures"))
    )
    if feed.attempts.unfinished():
        raise SettingsError(
            "A run is under way, and may publish the rows. Erase again once it ends.",
        )

    days, sources = _blank_live_rows(feed, erasures)
    _recount_breakdown(feed)
    old_files = _blank_old_files(feed, erasures, began)
    redacted_days = _redact_records(feed, erasures)
    # Any column of these may name them, so none of their old files stays.
    expired = [
        file
        for file in feed.lakehouse.walk(feed.folder("work"))
        if file.modified <= began
    ]
    expired += _unused_files(feed, feed.breakdown, began)
    if redacted_days:
        feed.refresh_status(redacted_days, _LABEL)
        expired += _unused_files(feed, feed.status, began)
    feed.lakehouse.delete([file.path for file in expired])
    rejects = erasures.remove_rejects(feed.folder("rejects"))
    quoted = re.compile(
        rf"""['"]{re.escape(value.strip())}\\*['"]""",
        re.IGNORECASE,
    )
    return Erased(
        rows=sources.total(),
        days=days,
        kept_columns=sorted(erasures.kept_columns(erasures.known[0], text)),
        old_files=old_files + len(expired),
        rejects=rejects,
        sources=sorted(sources),
        traces=list(_files_that_quote(feed, quoted, value.strip())),
        runs=_runs_that_quote(feed, instance, quoted),
    )


def _blank_live_rows(
    feed: Feed,
    theirs: Erasures,
) -> tuple[list[str], Counter[str]]:
    """Blanks the published rows. Gives the days that changed, and the rows by input file."""
    sources: Counter[str] = Counter()

    def plan(state: TableState) -> Mapping[str, Content]:
        sources.clear()
        contents = {}
        for day, files in state.files_by_day.items():
            cleaned = []
            for file in files:
                if blanked := theirs.blanked(file):
                    rows, their_sources = blanked
                    cleaned += feed.raw.write_rows(rows, day)
                    sources.update(their_sources["source_file"])
                else:
                    cleaned.append(file)
            if cleaned != files:
                contents[day] = Content(
                    RawFacts(erased=True).recorded_in(state.ledger[day]),
                    cleaned,
                )
        return contents

    return sorted(replace_days(feed.raw, plan, _LABEL)), sources


def _recount_breakdown(feed: Feed) -> None:
    """Sums sales_breakdown again, for every day that has ever had an erasure.

    So an erasure that was cut short is finished by the next.
    """

    def plan(state: TableState) -> Mapping[str, Content]:
        raw = feed.raw_rows()
        contents = {}
        for day, files in raw.state.files_by_day.items():
            entry = state.ledger.get(day)
            if not entry or not RawFacts.of(raw.state.ledger[day]).erased:
                continue
            rows = recount.breakdown(raw, files, Counting.of(entry))
            rows = with_shared_orders_once(raw, rows, entry)
            typed = rows.cast(
                {name: state.schema[name] for name in rows.columns},
            )
            contents[day] = Content(entry, rows=typed.lazy())
        return contents

    if feed.breakdown.snapshot():
        replace_days(feed.breakdown, plan, _LABEL)


def _unused_files(feed: Feed, table: Table, began: datetime) -> list[File]:
    """A table's Parquet files that are not live, and were there when the erasure began."""
    stored = feed.lakehouse.walk(table.folder)
    snapshot = table.snapshot()
    if snapshot is None:
        return []
    live = {
        f"{table.folder}/{file.path}" for file in table.live_files(snapshot)
    }
    return [
        file
        for file in stored
        if file.name.endswith(".parquet")
        and not file.path.startswith(log_folder(table))
        if file.path not in live and file.modified <= began
    ]


def _blank_old_files(feed: Feed, erasures: Erasures, began: datetime) -> int:
    """Blanks the raw files that are no longer live, and returns how many changed.

    They are written again where they lie, so that their attempts can still be restored.
    One that cannot be searched is deleted.
    """
    ledger = feed.raw_rows().state.ledger
    their_folders = [
        f"{DAY}={day}/"
        for day, entry in ledger.items()
        if RawFacts.of(entry).erased
    ]

    def can_search(file: DataFile) -> bool:
        if f"{DAY}=aside" in file.path:
            return False  # format 2 set whole lines aside, in no column
        # Without the column, their rows cannot be told from the day's others.
        is_of_their_day = any(folder in file.path for folder in their_folders)
        return not is_of_their_day or erasures.can_search(file)

    changed = 0
    for stored in _unused_files(feed, feed.raw, began):
        path = stored.path.removeprefix(f"{feed.raw.folder}/")
        file = DataFile(path, stored.size, rows=0)
        with suppress(Unreadable), reading():
            if can_search(file):
                if blanked := erasures.blanked(file):
                    rows, _ = blanked
                    changed += len(feed.raw.write_rows(rows, "", path))
                continue
        feed.lakehouse.delete([stored.path])
        changed += 1
    return changed


def _redact_records(feed: Feed, theirs: Erasures) -> set[str]:
    """Hides the value where an attempt's error quotes it, and returns those days."""
    days = set()
    for file in feed.lakehouse.walk(feed.attempts.folder):
        content = feed.lakehouse.read(file.path).decode()
        is_ours = file.path.rsplit("/", 2)[0] == feed.attempts.folder
        if is_ours and (redacted := theirs.redacted(content)) != content:
            feed.lakehouse.replace(file.path, redacted.encode())
            days |= json.loads(redacted)["days"].keys()
    return days


def _files_that_quote(
    feed: Feed,
    quoted: re.Pattern[str],
    value: str,
) -> Iterator[str]:
    """The files that still have the value, and that we cannot change.

    Other tools put statistics and predicates in a table's log.
    """
    for table in (*feed.tables, feed.status):
        for file in feed.lakehouse.walk(log_folder(table)):
            content = feed.lakehouse.read(file.path)
            if file.name.endswith(".parquet"):
                text = str(pl.read_parquet(io.BytesIO(content)).rows())
            else:
                text = content.decode()
            if quoted.search(text):
                yield file.path
    as_field = re.compile(rf'(?i)[",;|t] *{re.escape(value)} *[",;|\\]')
    for file in feed.lakehouse.walk(feed.folder("rejects")):
        if as_field.search(
            feed.lakehouse.read(file.path).decode(errors="replace"),
        ):
            yield file.path


def _runs_that_quote(
    feed: Feed,
    instance: dg.DagsterInstance,
    quoted: re.Pattern[str],
) -> list[str]:
    """The runs whose logs in Dagster have the value. Only a failure or a warning can."""
    attempts = feed.attempts.everything().get(feed.attempts.folder, [])
    suspects = {
        attempt.run_id
        for attempt in attempts
        if any(
            record.error or record.warnings for record in attempt.days.values()
        )
    }
    return [
        run_id
        for run_id in sorted(suspects)
        if quoted.search(
            str(run_events(instance, run_id, *dg.DagsterEventType)),
        )
    ]
