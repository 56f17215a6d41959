"""Days as ISO text: ranges of them, and naming them in few words."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, timedelta

DAY = "batch_date"
NO_DAY = ""  # stands for the day in a table that has none

_MOST_DAYS_NAMED = 10

_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?"
)
# A number or a date, such as -1,200.50, 2026-03-01 or 01-Mar-2026, or a list such as 2,
# 3 and 7.
_NUMBER = rf"(?:(?<![a-z])(?:{_MONTH})[ _-]?)?-?\d+"
_FIGURES = re.compile(
    rf"{_NUMBER}(?:(?:[ .,:/_-]|, | and )?{_NUMBER})*",
    re.IGNORECASE,
)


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
    """A line for each cause, with its days.

    Past the limit, one line has all the other days.

    Messages that differ only in their numbers and dates are one cause. The first day's
    is shown.
    """
    days_by_cause = defaultdict(list)
    for day, message in sorted(causes.items()):
        cause = message if day == NO_DAY else _FIGURES.sub("#", message)
        days_by_cause[cause].append(day)

    groups = list(days_by_cause.values())
    lines = [_cause_line(days, causes) for days in groups[:limit]]
    if other_days := sorted(day for days in groups[limit:] for day in days):
        lines.append(f"{_name_every_day(other_days)}: see job_status.")
    return lines


def _cause_line(days: list[str], messages: Mapping[str, str]) -> str:
    example = messages[days[0]]
    if days == [NO_DAY]:
        return example
    if all(messages[day] == example for day in days):
        return f"{_name_every_day(days)}: {example}"
    return f"{_name_every_day(days)}: For example, on {days[0]}: {example}"


def _name_every_day(days: list[str]) -> str:
    """Like `name_days`, but many days with gaps between them are named by their spans."""
    if (
        len(days) > _MOST_DAYS_NAMED
        and NO_DAY not in days
        and len(consecutive(days)) > 1
    ):
        return name_spans(days)
    return name_days(days)
