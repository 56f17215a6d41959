"""Naming days and their causes in few words."""

from collections import defaultdict
from collections.abc import Mapping


def grouped(causes: Mapping[str, str], limit: int = 10) -> list[str]:
    """A line for each cause, with its days."""
    days = defaultdict(list)
    for day, cause in sorted(causes.items()):
        days[cause].append(day)
    lines = [f"{name_days(found)}: {cause}" for cause, found in list(days.items())[:limit]]
    if rest := [day for found in list(days.values())[limit:] for day in found]:
        lines.append(f"{name_days(sorted(rest))}: see job_status.")
    return lines


def name_days(days: list[str]) -> str:
    return ", ".join(days) if len(days) <= 10 else f"{len(days)} days from {days[0]} to {days[-1]}"
