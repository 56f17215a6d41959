"""Warns of a published day that is unusual, or whose total was restated."""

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
    f"{WINDOW_DAYS} before this one, and there are fewer.",
)
_WEEK = 7
_LONGEST_LIST = 300


def warnings_of(
    feed: Feed,
    attempt: Attempt | None,
    published: Mapping[str, Draft],
) -> Warnings:
    """Says of each published day whether it is unusual, and whether it was restated.

    Without an attempt, the days were published before, so nothing has been restated.
    """
    settings = feed.settings
    ledger = feed.raw_rows().state.ledger
    window = days_between(shifted(min(published), -WINDOW_DAYS), max(published))
    earlier = feed.attempts.covering(window)
    timed = earlier
    totals_before: dict[str, Mapping[str, Decimal]] = {}
    if attempt:
        earlier = [other for other in earlier if other.id != attempt.id]
        timed = [] if attempt.day_count > 1 else [*earlier, attempt]
        totals_before = _totals_before(earlier, ZoneInfo(settings.timezone))
    history = _history(ledger, window, timed)
    pattern = input_pattern(settings)
    offset = timedelta(days=settings.file_day_offset)
    is_rebuild = attempt and attempt.action == "rebuild"
    unread_inputs = feed.inputs(list(published)) if is_rebuild else {}

    def undated(name: str, day: str) -> str:
        return without_date(
            name,
            pattern.text,
            date.fromisoformat(day) + offset,
        )

    def usualness(day: str) -> Verdict:
        odd = oddities(
            date.fromisoformat(day),
            history,
            settings.unusual_factor,
        )
        doubts = [
            *(odd or ()),
            absent_sources(day, ledger, undated),
            long_silence(day, ledger),
        ]
        unread = unread_inputs.get(day)
        if (
            unread
            and unread.files
            and unread.version != ledger[day].input_version
        ):
            doubts.append(
                f"the input is newer than {feed.raw.name}, and this rebuild did not read it",
            )
        if any(doubts):
            return "; ".join(filter(None, doubts))
        return _TOO_FEW_DAYS if odd is None else None

    warnings: dict[str, dict[str, Verdict]] = {}
    for day in published.keys() & ledger.keys():
        if day >= str(settings.now().date()):
            warnings[day] = {USUAL_CHECK: _NOT_OVER}
            continue
        totals = published[day].figures.totals
        warnings[day] = {
            RESTATED: _restatement(totals_before.get(day, {}), totals),
            USUAL_CHECK: usualness(day),
        }
    return warnings


def _history(
    ledger: Ledger,
    days: Sequence[str],
    attempts: Sequence[Attempt],
) -> dict[date, dict[str, float]]:
    """The measures of each published day, with the seconds that it took if it ran alone."""
    history = {
        date.fromisoformat(day): measures(ledger[day])
        for day in days
        if day in ledger
    }
    for attempt in attempts:
        day = date.fromisoformat(min(attempt.days))
        # Only a day that ran alone has a duration of its own.
        ran_alone = (
            attempt.day_count == 1 and attempt.running_seconds is not None
        )
        if (
            ran_alone
            and attempt.action == "load"
            and attempt.seconds
            and day in history
        ):
            history[day]["seconds"] = attempt.seconds
    return history


def _totals_before(
    attempts: Sequence[Attempt],
    zone: ZoneInfo,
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


def _restatement(
    old: Mapping[str, Decimal],
    new: Mapping[str, Decimal],
) -> str | None:
    """The warning, if a day's total in any currency has changed noticeably."""
    # A total of no named currency cannot be set against those of several.
    if not old or (ONE_UNIT in old) != (ONE_UNIT in new):
        return None
    for unit in {*old, *new}:
        before = old.get(unit, Decimal(0))
        after = new.get(unit, Decimal(0))
        if abs(after - before) > abs(before) * _RESTATED_BY:
            return f"The total changed from {name_totals(old)} to {name_totals(new)}."
    return None


# rows, a total for each currency, and perhaps seconds.
Measures = Mapping[str, float]


def measures(entry: Entry) -> dict[str, float]:
    """What a day is compared by: its rows, and its total in each currency."""
    by_name: dict[str, float] = {"rows": entry.rows}
    for unit, total in RawFacts.of(entry).totals.items():
        by_name[f"total {unit}".strip()] = float(total)
    return by_name


def oddities(
    day: date,
    history: Mapping[date, Measures],
    factor: float,
) -> list[str] | None:
    """Names each measure that is far from usual.

    None if there are too few days to tell.
    """
    window = (day - timedelta(days=back) for back in range(1, WINDOW_DAYS + 1))
    recent = [history[earlier] for earlier in window if earlier in history]
    if len(recent) < MIN_DAYS or day not in history:
        return None

    def near(value: float, usual: float | None) -> bool:
        if usual is None:
            return False
        low, high = sorted((usual / factor, usual * factor))
        return low <= value <= high

    unusual = []
    week_ago = history.get(day - timedelta(days=_WEEK), {})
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
    day: str,
    ledger: Ledger,
    undated: Callable[[str, str], str],
) -> str | None:
    """Names the files that came on all recent days and not on this one.

    `undated` gives a day's file name without that day in it.
    """

    def names(of_day: str) -> list[str]:
        facts = RawFacts.of(ledger[of_day])
        files = [*facts.sources, *(facts.idle_sources or ())]
        return [undated(name, of_day) for name in files]

    earlier = (shifted(day, -back) for back in range(1, WINDOW_DAYS + 1))
    with_sales = [
        other for other in earlier if other in ledger and ledger[other].rows
    ]
    recent = [names(other) for other in with_sales[:_SOURCE_DAYS]]
    today = names(day)
    if len(recent) < _MIN_SOURCE_DAYS or not today:
        return None

    absent = set(recent[0]).intersection(*recent) - set(today)
    absent = absent or _fewer_of_a_kind(today, recent)
    # One export that is renamed, as a monthly file is, has not gone.
    is_one_export = len(today) == 1 == max(map(len, recent))
    if not absent or is_one_export:
        return None
    # Older records do not name the files without sales, so only the count can tell.
    knows_every_file = RawFacts.of(ledger[day]).idle_sources is not None
    if not knows_every_file and len(today) >= min(map(len, recent)):
        return None
    listed = shorten(", ".join(sorted(absent)), _LONGEST_LIST)
    return f"nothing came from {listed}, which came on each of the last {len(recent)} days"


def _fewer_of_a_kind(today: list[str], recent: list[list[str]]) -> set[str]:
    """For names that hold a time or a serial number: the kinds of which fewer came."""

    def kinds(names: list[str]) -> Counter[str]:
        return Counter(re.sub("[0-9]+", "#", name) for name in names)

    usual = [kinds(names) for names in recent]
    came = kinds(today)
    return {
        kind
        for kind in usual[0]
        if came[kind] < min(counts[kind] for counts in usual)
    }


def long_silence(day: str, ledger: Ledger) -> str | None:
    """Says so when the day extends a run of empty days beyond the feed's longest."""
    if ledger[day].rows:
        return None
    backwards = (shifted(day, -back) for back in range(_HABIT_DAYS))
    is_empty = [
        not ledger[other].rows for other in backwards if other in ledger
    ]
    silence = len(list(takewhile(bool, is_empty)))
    before = is_empty[silence:]
    while before and before[-1]:
        before.pop()  # empty days before the first sale are no habit
    earlier_silences = [
        len(list(run)) for empty, run in groupby(before) if empty
    ]
    longest = max(earlier_silences, default=0)
    # A feed that is not a week old may yet show a weekly closed day.
    tolerated = max(longest, 1) if len(before) < _WEEK else longest
    if silence <= tolerated:
        return None
    return (
        f"no sales for {silence} day(s) in a row, against at most"
        f" {longest} before; check that the export still runs"
    )
