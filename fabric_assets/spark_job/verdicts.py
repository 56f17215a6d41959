"""Judges each day on its own, from the counts of what was read."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fabric_assets.spark_job import currencies, faults
from fabric_assets.spark_job.contract import DayResult, FileReport, Problem, Request, Rules
from fabric_assets.spark_job.layout import DELIMITERS
from fabric_assets.spark_job.names import shorten
from fabric_assets.spark_job.reading import Reading, Tally
from fabric_assets.spark_job.rejects import Reject
from fabric_assets.spark_job.rows import kept_columns
from fabric_assets.spark_job.sources import Source

_SHOWN = 5


def _counts(tallies: Iterable[Tally]) -> tuple[int, int, int]:
    """Accepted, filtered and rejected rows."""
    accepted = filtered = rejected = 0
    for tally in tallies:
        accepted += tally.rows * (tally.fate is None)
        filtered += tally.rows * (tally.fate == faults.FILTERED)
        rejected += tally.rows * tally.rejected
    return accepted, filtered, rejected


def _too_many_rejects(
    rejected: int, rows: int, samples: list[Reject], rules: Rules
) -> Problem | None:
    if not rejected or rejected / rows <= rules.max_rejected:
        return None
    causes = dict.fromkeys(f"{s.file}: {shorten(s.reason, 200)}" for s in samples)
    remedy = "Correct the file"
    dates = [sample.date_text for sample in samples if sample.fate == faults.DATE]
    if any(re.fullmatch(r"[0-9]{5}(\.[0-9]+)?", text or "") for text in dates):
        remedy = "Format the spreadsheet's date column as dates before saving"
    elif any(dates):
        remedy += ", set SALES_DATE_FORMAT"
    return Problem(
        f"{rejected:,} of {rows:,} rows rejected. {'; '.join(list(causes)[:3])}. "
        f"{remedy}, or allow rejects with --max-rejected or SALES_MAX_REJECTED.",
        [str(sample) for sample in samples[:_SHOWN]],
    )


def _off_day(day: str, tallies: list[Tally], rules: Rules) -> Problem | None:
    """Judged file by file, so that a small shop's resent file cannot hide behind a large one."""
    by_file = defaultdict(list)
    for tally in tallies:
        if tally.fate is None:
            by_file[tally.file].append(tally)
    everything = [tally for accepted in by_file.values() for tally in accepted]
    stale = [group for group in by_file.values() if all(tally.date != day for tally in group)]
    for group in (everything, *stale):
        elsewhere = [tally for tally in group if tally.date != day]
        off, rows = sum(t.rows for t in elsewhere), sum(t.rows for t in group)
        if off and off / rows > rules.max_off_day:
            worst = max(elsewhere, key=lambda tally: tally.rows)
            return Problem(
                f"{off:,} of {rows:,} rows are not dated {day}, such as {worst.date} in "
                f"{worst.file}. A resent or cumulative export would count twice. Check the file, "
                "SALES_FILE_DAY_OFFSET and SALES_MAX_OFF_DAY."
            )
    return None


def _mixed_currencies(tallies: list[Tally]) -> Problem | None:
    marked = [tally for tally in tallies if tally.fate is None and tally.currency]
    if found := currencies.conflicting({tally.currency or "" for tally in marked}):
        files = ", ".join(sorted({tally.file for tally in marked})[:_SHOWN])
        return Problem(
            f"{files}: amounts in different currencies ({shorten(', '.join(found))}) cannot be "
            "added. Convert them, or give each currency a feed of its own with SALES_FILTER. If "
            "the amounts are converted already, set SALES_CURRENCY_COLUMN=none."
        )
    return None


def judge_files(reading: Reading, request: Request, samples: list[Reject]) -> dict[str, FileReport]:
    tallies, rejects = defaultdict(list), defaultdict(list)
    for tally in reading.tallies:
        tallies[tally.file].append(tally)
    for sample in samples:
        rejects[sample.file].append(f"{shorten(sample.reason, 200)} | {shorten(sample.text, 300)}")
    reports = {}
    for name in (file.name for file in request.files):
        dates = [tally.date for tally in tallies[name] if tally.date]
        reports[name] = FileReport(
            _describe(reading.sources[name]) if name in reading.sources else {},
            reading.refused.get(name),
            *_counts(tallies[name]),
            first_date=min(dates, default=None),
            last_date=max(dates, default=None),
            reject_samples=rejects[name][:_SHOWN],
        )
    return reports


def _describe(source: Source) -> dict[str, str]:
    layout = source.layout
    delimiter = DELIMITERS.get(layout.delimiter, layout.delimiter)
    return {
        "format": "Parquet" if layout.parquet_schema else f"CSV, {delimiter}-separated",
        "columns": ", ".join(shorten(name) for name in layout.header),
        "lines above the data": str(len(source.preamble)),
        "quoted line breaks": "yes" if layout.multiline else "no",
        "date order": layout.date_order or "not needed",
        "decimal mark": layout.decimal_mark or "not needed",
    }


def judge_days(
    reading: Reading, request: Request, samples: list[Reject], overlaps: dict[str, Problem]
) -> tuple[dict[str, DayResult], Problem | None]:
    """The days, and the problem that fails them all if there is one."""
    rules = request.rules
    file_days = {file.name: file.day for file in request.files}
    tallies: dict[str | None, list[Tally]] = defaultdict(list)
    rejects: dict[str | None, list[Reject]] = defaultdict(list)
    dates = defaultdict(list)
    for tally in reading.tallies:
        tallies[file_days[tally.file] or tally.date].append(tally)
        # A mistyped year must not make every day up to it look covered.
        if tally.date and tally.date <= request.today:
            dates[tally.file].append(tally.date)
    for sample in samples:
        rejects[file_days[sample.file] or sample.date].append(sample)
    refusals = {file_days[name]: problem for name, problem in reversed(reading.refused.items())}
    spans = [(min(found), max(found)) for found in dates.values()]
    daily = None not in file_days.values()

    undated = _counts(tallies[None])[2]
    everything = sum(_counts(reading.tallies))
    common = refusals.get(None) or _too_many_rejects(undated, everything, rejects[None], rules)

    columns = {
        layout: list(kept_columns(layout, rules).values())
        for layout in {source.layout for source in reading.sources.values()}
    }
    days = {}
    for day in request.days or sorted(filter(None, tallies)):
        accepted, filtered, rejected = _counts(tallies[day])
        sources = sorted({t.file for t in tallies[day] if t.fate in (None, faults.FILTERED)})
        layouts = dict.fromkeys(reading.sources[name].layout for name in sources)
        days[day] = DayResult(
            problem=common
            or refusals.get(day)
            or _too_many_rejects(rejected, accepted + filtered + rejected, rejects[day], rules)
            or _off_day(day, tallies[day], rules)
            or _mixed_currencies(tallies[day])
            or overlaps.get(day),
            covered=daily or bool(tallies[day]) or any(a <= day <= b for a, b in spans),
            rows=accepted,
            filtered=filtered,
            rejected=rejected,
            undated_rejects=undated,
            sources=sources,
            columns=list(dict.fromkeys(name for layout in layouts for name in columns[layout])),
        )
    return days, common
