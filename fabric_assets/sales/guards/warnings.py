"""What people should hear of a day that is published: that it is unusual, or was
restated.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from decimal import Decimal
from itertools import groupby, takewhile
from statistics import median
from zoneinfo import ZoneInfo

from fabric_assets.lakehouse.days import days_between, shifted
from fabric_assets.lakehouse.ledger import Entry, Ledger
from fabric_assets.publish.attempts import ONE_UNIT, Attempt
from fabric_assets.publish.outcomes import Draft, Undecided, Verdict, Warnings
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.inputs.files import input_pattern, without_date
from fabric_assets.sales.job.names import shorten
from fabric_assets.sales.tables import USUAL_CHECK, RawFacts
from fabric_assets.steps.dataset import RESTATED
from fabric_assets.steps.metadata import name_totals

WINDOW_DAYS = 28
MIN_DAYS = 5
_NOTICEABLE_SECONDS = 60
_SOURCE_DAYS = 7
_MIN_SOURCE_DAYS = 3
_HABIT_DAYS = 370  # a yearly holiday is a habit too

_RESTATED_BY = Decimal("0.01")
_NOT_OVER = Undecided("Not compared: the day is not over yet.")
_TOO_FEW_DAYS = Undecided(
    f"Not compared: that takes {MIN_DAYS} published days among the "
    f"{WINDOW_DAYS} before this one, and there are fewer."
)


def warnings_of(
    feed: Feed, attempt: Attempt | None, published: Mapping[str, Draft]
) -> Warnings:
    """Says of each published day whether it is unusual, and whether it was restated.

    Without an attempt, the days were published before, so nothing has been restated.
    """
    settings = feed.settings
    ledger = feed.raw_rows().state.ledger
    window = days_between(shifted(min(published), -WINDOW_DAYS), max(published))
    earlier = [
        a for a in feed.attempts.covering(window) if not attempt or a.id != attempt.id
    ]
    timed = (
        []
        if attempt and attempt.day_count > 1
        else [*earlier, *filter(None, [attempt])]
    )
    history = _history(ledger, window, timed)
    before = _totals_before(earlier, ZoneInfo(settings.timezone)) if attempt else {}
    pattern = input_pattern(settings)
    offset = timedelta(settings.file_day_offset)
    inputs = (
        feed.inputs(list(published)) if attempt and attempt.action == "rebuild" else {}
    )

    def undated(name: str, day: str) -> str:
        return without_date(name, pattern.text, date.fromisoformat(day) + offset)

    warnings: dict[str, dict[str, Verdict]] = {}
    for day in published.keys() & ledger.keys():
        if day >= str(settings.now().date()):
            warnings[day] = {USUAL_CHECK: _NOT_OVER}
            continue
        odd = oddities(date.fromisoformat(day), history, settings.unusual_factor)
        doubts = [
            *(odd or ()),
            absent_sources(day, ledger, undated),
            long_silence(day, ledger),
        ]
        if (
            day in inputs
            and inputs[day].files
            and inputs[day].version != ledger[day].input_version
        ):
            doubts.append(
                f"the input is newer than {feed.raw.name}, and this rebuild did not"
                " read it"
            )
        warnings[day] = {
            RESTATED: _restatement(before.get(day, {}), published[day].figures.totals)
        }
        otherwise = _TOO_FEW_DAYS if odd is None else None
        warnings[day][USUAL_CHECK] = "; ".join(filter(None, doubts)) or otherwise
    return warnings


def _history(
    ledger: Ledger, days: Sequence[str], attempts: Sequence[Attempt]
) -> dict[date, dict[str, float]]:
    history = {
        date.fromisoformat(day): measures(ledger[day]) for day in days if day in ledger
    }
    for attempt in attempts:
        day = date.fromisoformat(min(attempt.days))
        # Only a day that ran alone has a duration of its own.
        ran_alone = attempt.day_count == 1 and attempt.running_seconds is not None
        if (
            ran_alone
            and attempt.action == "load"
            and attempt.seconds
            and day in history
        ):
            history[day]["seconds"] = attempt.seconds
    return history


def _totals_before(
    attempts: Sequence[Attempt], zone: ZoneInfo
) -> dict[str, Mapping[str, Decimal]]:
    """What was last published for each day once it was over.

    Until then its totals grow.
    """
    return {
        day: record.figures.totals
        for attempt in attempts
        for day, record in attempt.days.items()
        if record.status == "succeeded"
        and str(attempt.start_time.astimezone(zone).date()) > day
    }


def _restatement(old: Mapping[str, Decimal], new: Mapping[str, Decimal]) -> str | None:
    if not old or (ONE_UNIT in old) != (ONE_UNIT in new):
        return (
            None  # a total of no named currency cannot be set against those of several
        )
    pairs = (
        (old.get(unit, Decimal(0)), new.get(unit, Decimal(0))) for unit in {*old, *new}
    )
    if any(abs(now - was) > abs(was) * _RESTATED_BY for was, now in pairs):
        return f"The total changed from {name_totals(old)} to {name_totals(new)}."
    return None


Measures = Mapping[str, float]  # rows, a total for each currency, and perhaps seconds


def measures(entry: Entry) -> dict[str, float]:
    """What a day is compared by: its rows, and its total in each currency."""
    totals = RawFacts.of(entry).totals
    return {"rows": entry.rows} | {
        f"total {unit}".strip(): float(t) for unit, t in totals.items()
    }


def oddities(
    day: date, history: Mapping[date, Measures], factor: float
) -> list[str] | None:
    """Names each measure that is far from usual.

    None if there are too few days to tell.
    """
    recent = [
        history[d]
        for n in range(1, WINDOW_DAYS + 1)
        if (d := day - timedelta(n)) in history
    ]
    if len(recent) < MIN_DAYS or day not in history:
        return None

    def near(value: float, usual: float | None) -> bool:
        if usual is None:
            return False
        low, high = sorted((usual / factor, usual * factor))
        return low <= value <= high

    unusual = []
    week_ago = history.get(day - timedelta(7), {})
    for name, value in history[day].items():
        past = [earlier[name] for earlier in recent if name in earlier]
        if len(past) < MIN_DAYS:
            continue
        usual = median(past)
        if name == "seconds":
            odd = value > max(usual * factor, usual + _NOTICEABLE_SECONDS)
        else:  # a quiet Sunday is usual if last Sunday was quiet too
            odd = not near(value, usual) and not near(value, week_ago.get(name))
        if odd:
            unusual.append(f"{name} {value:,.0f} against a usual {usual:,.0f}")
    return unusual


def absent_sources(
    day: str, ledger: Ledger, undated: Callable[[str, str], str]
) -> str | None:
    """Names the files that came on all recent days and not on this one.

    `undated` gives a day's file name without that day in it.
    """

    def names(of_day: str) -> list[str]:
        facts = RawFacts.of(ledger[of_day])
        return [
            undated(n, of_day) for n in (*facts.sources, *(facts.idle_sources or ()))
        ]

    earlier = (shifted(day, -n) for n in range(1, WINDOW_DAYS + 1))
    recent = [names(d) for d in earlier if d in ledger and ledger[d].rows][
        :_SOURCE_DAYS
    ]
    today = names(day)
    if len(recent) < _MIN_SOURCE_DAYS or not today:
        return None
    absent = set(recent[0]).intersection(*recent) - set(today)
    if not absent:  # names may hold a time or a serial number
        kinds = [
            Counter(re.sub("[0-9]+", "#", name) for name in files)
            for files in (today, *recent)
        ]
        absent = {
            kind
            for kind in kinds[1]
            if kinds[0][kind] < min(k[kind] for k in kinds[1:])
        }
    # One export that is renamed, as a monthly file is, has not gone.
    if not absent or (len(today) == 1 == max(map(len, recent))):
        return None
    if RawFacts.of(ledger[day]).idle_sources is None and len(today) >= min(
        map(len, recent)
    ):
        return None
    listed = shorten(", ".join(sorted(absent)), 300)
    return (
        f"nothing came from {listed}, which came on each of the last {len(recent)} days"
    )


def long_silence(day: str, ledger: Ledger) -> str | None:
    """Says so when the day extends a run of empty days beyond the feed's longest."""
    if ledger[day].rows:
        return None
    days = (shifted(day, -n) for n in range(_HABIT_DAYS))
    is_empty = [not ledger[d].rows for d in days if d in ledger]
    silence = len(list(takewhile(bool, is_empty)))
    before = is_empty[silence:]
    # Empty days before the first sale are no habit. A new feed may yet show a weekly
    # closed day.
    while before and before[-1]:
        before.pop()
    runs = [len(list(run)) for empty, run in groupby(before) if empty]
    habit = max([*runs, int(len(before) < 7)])
    if silence <= habit:
        return None
    return (
        f"no sales for {silence} day(s) in a row, against at most"
        f" {max(runs, default=0)} before; check that the export still runs"
    )
