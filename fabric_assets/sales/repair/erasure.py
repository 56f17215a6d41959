"""Removes one person from a feed's tables, their old versions, its rejects and its
records.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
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
    if not value.strip() or not all(group_sources(name, text) for name in names):
        raise SettingsError(
            f"Give a value, and columns of {feed.raw.name}: {', '.join(text)}."
        )
    # A run that starts from now on applies the erasure by itself, so its files are left
    # alone.
    theirs = Erasures.of(feed).remember(names[0], value, names[1:])
    began = max(file.modified for file in feed.lakehouse.walk(feed.folder("erasures")))
    if feed.attempts.unfinished():
        raise SettingsError(
            "A run is under way, and may publish the rows. Erase again once it ends."
        )

    days, sources = _blank_live_rows(feed, theirs)
    _recount_breakdown(feed)
    old_files = _blank_old_files(feed, theirs, began)
    redacted_days = _redact_records(feed, theirs)
    # Any column of these may name them, so none of their old files stays.
    doomed = [
        file
        for file in feed.lakehouse.walk(feed.folder("work"))
        if file.modified <= began
    ]
    doomed += _unused_files(feed, feed.breakdown, began)
    if redacted_days:
        feed.refresh_status(redacted_days, _LABEL)
        doomed += _unused_files(feed, feed.status, began)
    feed.lakehouse.delete([file.path for file in doomed])
    rejects = theirs.remove_rejects(feed.folder("rejects"))
    quoted = re.compile(rf"""['"]{re.escape(value.strip())}\\*['"]""", re.IGNORECASE)
    return Erased(
        rows=sources.total(),
        days=days,
        kept_columns=sorted(theirs.kept_columns(theirs.known[0], text)),
        old_files=old_files + len(doomed),
        rejects=rejects,
        sources=sorted(sources),
        traces=list(_files_that_quote(feed, quoted, value.strip())),
        runs=_runs_that_quote(feed, instance, quoted),
    )


def _blank_live_rows(feed: Feed, theirs: Erasures) -> tuple[list[str], Counter[str]]:
    """The days that changed, and the count of their rows from each input file."""
    sources: Counter[str] = Counter()

    def plan(state: TableState) -> Mapping[str, Content]:
        sources.clear()
        contents = {}
        for day, files in state.files_by_day.items():
            cleaned = []
            for file in files:
                if found := theirs.blanked(file):
                    cleaned += feed.raw.write_rows(found[0], day)
                    sources.update(found[1]["source_file"])
                else:
                    cleaned.append(file)
            if cleaned != files:
                contents[day] = Content(
                    RawFacts(erased=True).recorded_in(state.ledger[day]), cleaned
                )
        return contents

    return sorted(replace_days(feed.raw, plan, _LABEL)), sources


def _recount_breakdown(feed: Feed) -> None:
    """Of every day with an erasure, so that one that was cut short is finished by the
    next.
    """

    def plan(state: TableState) -> Mapping[str, Content]:
        raw = feed.raw_rows()
        contents = {}
        for day, files in raw.state.files_by_day.items():
            if (entry := state.ledger.get(day)) and RawFacts.of(
                raw.state.ledger[day]
            ).erased:
                rows = recount.breakdown(raw, files, Counting.of(entry))
                rows = with_shared_orders_once(raw, rows, entry)
                typed = rows.cast({name: state.schema[name] for name in rows.columns})
                contents[day] = Content(entry, rows=typed.lazy())
        return contents

    if feed.breakdown.snapshot():
        replace_days(feed.breakdown, plan, _LABEL)


def _unused_files(feed: Feed, table: Table, began: datetime) -> list[File]:
    stored = feed.lakehouse.walk(table.folder)
    snapshot = table.snapshot()
    if snapshot is None:
        return []
    live = {f"{table.folder}/{file.path}" for file in table.live_files(snapshot)}
    return [
        file
        for file in stored
        if file.name.endswith(".parquet")
        and not file.path.startswith(log_folder(table))
        if file.path not in live and file.modified <= began
    ]


def _blank_old_files(feed: Feed, theirs: Erasures, began: datetime) -> int:
    """Where they lie, so that their attempts can still be restored."""
    changed = 0
    ledger = feed.raw_rows().state.ledger
    their_days = [
        f"{DAY}={day}/" for day, entry in ledger.items() if RawFacts.of(entry).erased
    ]
    for stored in _unused_files(feed, feed.raw, began):
        file = DataFile(stored.path.removeprefix(f"{feed.raw.folder}/"), stored.size, 0)
        try:
            if (
                f"{DAY}=aside" in file.path
            ):  # format 2 set whole lines aside, in no column
                raise Unreadable
            with reading():
                # Without the column, their rows cannot be told from the day's others.
                if any(
                    day in file.path for day in their_days
                ) and not theirs.can_search(file):
                    raise Unreadable
                found = theirs.blanked(file)
                changed += (
                    len(feed.raw.write_rows(found[0], "", file.path)) if found else 0
                )
        except Unreadable:
            feed.lakehouse.delete([stored.path])
            changed += 1
    return changed


def _redact_records(feed: Feed, theirs: Erasures) -> set[str]:
    """An error may quote the value. Returns the days whose records did."""
    days = set()
    for file in feed.lakehouse.walk(feed.attempts.folder):
        content = feed.lakehouse.read(file.path).decode()
        is_ours = file.path.rsplit("/", 2)[0] == feed.attempts.folder
        if is_ours and (redacted := theirs.redacted(content)) != content:
            feed.lakehouse.replace(file.path, redacted.encode())
            days |= json.loads(redacted)["days"].keys()
    return days


def _files_that_quote(feed: Feed, quoted: re.Pattern[str], value: str) -> Iterator[str]:
    """Other tools put statistics and predicates in a table's log."""
    for table in (*feed.tables, feed.status):
        for file in feed.lakehouse.walk(log_folder(table)):
            content = feed.lakehouse.read(file.path)
            is_parquet = file.name.endswith(".parquet")
            text = str(
                pl.read_parquet(io.BytesIO(content)).rows()
                if is_parquet
                else content.decode()
            )
            if quoted.search(text):
                yield file.path
    as_field = re.compile(rf'(?i)[",;|t] *{re.escape(value)} *[",;|\\]')
    for file in feed.lakehouse.walk(feed.folder("rejects")):
        if as_field.search(feed.lakehouse.read(file.path).decode(errors="replace")):
            yield file.path


def _runs_that_quote(
    feed: Feed, instance: dg.DagsterInstance, quoted: re.Pattern[str]
) -> list[str]:
    """Only a failure or a warning shows a value."""
    attempts = feed.attempts.everything().get(feed.attempts.folder, [])
    runs = {
        a.run_id
        for a in attempts
        if any(d.error or d.warnings for d in a.days.values())
    }
    kinds = list(dg.DagsterEventType)
    return sorted(
        run for run in runs if quoted.search(str(run_events(instance, run, *kinds)))
    )
