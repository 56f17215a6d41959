"""`fabric-assets status`."""

from collections import Counter
from datetime import date, timedelta
from itertools import groupby
from statistics import median
from zoneinfo import ZoneInfo

from fabric_assets import wiring
from fabric_assets.cli.output import out, print_table
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.inputs import days_between
from fabric_assets.sales.wording import grouped
from fabric_assets.settings import Settings
from fabric_assets.status.attempts import Attempt

_RECENT = 14


def show_status(settings: Settings) -> None:
    feed = Feed(settings, wiring.spark_resource(settings).open_lakehouse())
    feed.refresh_status({day for attempt in feed.attempts.close_dead(None) for day in attempt.days})
    attempts = feed.attempts.latest(_RECENT)
    if not attempts:
        out.print("Nothing has run yet. Start with: fabric-assets run")
        return
    zone = ZoneInfo(settings.sales_timezone)
    print_table(
        ("Started", "Days", "Outcome", "Seconds", "Rows"),
        (
            (
                f"{attempt.start_time.astimezone(zone):%Y-%m-%d %H:%M}",
                _spans(sorted(attempt.days)),
                _outcome(attempt),
                attempt.seconds,
                sum(day.rows or 0 for day in attempt.days.values()),
            )
            for attempt in attempts
        ),
    )
    _show_figures([attempt for attempt in attempts if attempt.end_time])
    last = {day: record for attempt in attempts for day, record in attempt.days.items()}
    for line in grouped({day: record.error for day, record in last.items() if record.error}):
        out.print(line, style="red")
    _show_gaps(feed)


def _outcome(attempt: Attempt) -> str:
    counts = Counter(day.status for day in attempt.days.values())
    return ", ".join(f"{n} {status}" if len(counts) > 1 else status for status, n in counts.items())


def _show_figures(ended: list[Attempt]) -> None:
    if not ended:
        return
    good = [attempt for attempt in ended if _outcome(attempt) == "succeeded"]
    out.print(f"\nLast {len(ended)} run(s): {len(good) / len(ended):.0%} succeeded.")
    # Runs that needed no Spark say nothing about compute.
    if seconds := [a.seconds or 0 for a in ended if a.job_token]:
        out.print(
            f"Duration with Spark: typical {median(seconds):.0f} s, worst {max(seconds):.0f} s."
        )


def _show_gaps(feed: Feed) -> None:
    settings, published = feed.settings, feed.published()
    days = days_between(settings.sales_start_date, settings.now().date() - timedelta(1))
    states = feed.states(sorted(published)) if published else {}
    gaps = {
        "Missing": [day for day in days if day not in published],
        "Input changed since publishing": [
            d for d, s in states.items() if s.input.files and not s.is_current
        ],
    }
    for label, found in gaps.items():
        out.print(f"{label}: {_spans(found) or 'none'}")


def _spans(days: list[str]) -> str:
    runs = groupby(enumerate(days), lambda item: date.fromisoformat(item[1]).toordinal() - item[0])
    spans = [[day for _, day in run] for _, run in runs]
    return ", ".join(span[0] if len(span) == 1 else f"{span[0]} to {span[-1]}" for span in spans)
