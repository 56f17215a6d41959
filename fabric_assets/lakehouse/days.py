"""Days as ISO text: ranges of them, and naming them in few words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, timedelta

DAY = "batch_date"
NO_DAY = ""  # stands for the day in a table that has none

_MOST_DAYS_NAMED = 10


def shifted(day: str, days: int) -> str:
    """The day that is this many days later, or earlier if the number is negative."""
    return str(date.fromisoformat(day) + timedelta(days))


def days_between(first: date | str, last: date | str) -> list[str]:
    """Each day from the first to the last, with both."""
    start = date.fromisoformat(str(first))
    end = date.fromisoformat(str(last))
    count = (end - start).days + 1
    return [str(start + timedelta(days)) for days in range(count)]


def consecutive(days: Iterable[str]) -> list[list[str]]:
    """The days in order, split at each gap."""
    spans: list[list[str]] = []
    for day in sorted(days):
        if spans and shifted(spans[-1][-1], 1) == day:
            spans[-1].append(day)
        else:
            spans.append([day])
    return spans


def name_spans(days: Iterable[str]) -> str:
    """Names days by their spans, such as: 2026-03-01 to 2026-03-04, 2026-03-09"""
    days = list(days)
    if days == [NO_DAY]:
        return name_days(days)
    names = []
    for span in consecutive(days):
        names.append(span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}")
    return ", ".join(names)


def name_days(days: list[str]) -> str:
    """Names each of a few days, or else their number, the first and the last."""
    if len(days) > _MOST_DAYS_NAMED:
        return f"{len(days)} days from {days[0]} to {days[-1]}"
    return ", ".join(days) or "the whole table"


def grouped(causes: Mapping[str, str], limit: int = 10) -> list[str]:
    """A line for each cause, with its days. Past the limit, one line has all the other days."""
    days_by_cause = defaultdict(list)
    for day, cause in sorted(causes.items()):
        days_by_cause[cause].append(day)

    lines: list[str] = []
    other_days = []
    for cause, days in days_by_cause.items():
        if len(lines) == limit:
            other_days += days
        elif days == [NO_DAY]:
            lines.append(cause)
        else:
            lines.append(f"{name_days(days)}: {cause}")
    if other_days:
        lines.append(f"{name_days(sorted(other_days))}: see job_status.")
    return lines
