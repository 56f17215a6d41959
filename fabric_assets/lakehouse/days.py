"""Days as ISO text: ranges of them, and naming them in few words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, timedelta
from itertools import groupby

DAY = "batch_date"
NO_DAY = ""  # stands for the day in a table that has none


def shifted(day: str, days: int) -> str:
    return str(date.fromisoformat(day) + timedelta(days))


def days_between(first: date | str, last: date | str) -> list[str]:
    start, end = date.fromisoformat(str(first)), date.fromisoformat(str(last))
    return [str(start + timedelta(days)) for days in range((end - start).days + 1)]


def consecutive(days: Iterable[str]) -> list[list[str]]:
    """The days in order, split at each gap."""
    numbered = enumerate(sorted(days))
    runs = groupby(numbered, lambda item: date.fromisoformat(item[1]).toordinal() - item[0])
    return [[day for _, day in run] for _, run in runs]


def name_spans(days: Iterable[str]) -> str:
    if (days := list(days)) == [NO_DAY]:
        return name_days(days)
    spans = consecutive(days)
    return ", ".join(span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans)


def name_days(days: list[str]) -> str:
    if len(days) > 10:
        return f"{len(days)} days from {days[0]} to {days[-1]}"
    return ", ".join(days) or "the whole table"


def grouped(causes: Mapping[str, str], limit: int = 10) -> list[str]:
    """A line for each cause, with its days."""
    days = defaultdict(list)
    for day, cause in sorted(causes.items()):
        days[cause].append(day)
    lines = [
        cause if found == [NO_DAY] else f"{name_days(found)}: {cause}"
        for cause, found in list(days.items())[:limit]
    ]
    if rest := [day for found in list(days.values())[limit:] for day in found]:
        lines.append(f"{name_days(sorted(rest))}: see job_status.")
    return lines
