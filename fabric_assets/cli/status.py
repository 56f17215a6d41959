"""`fabric-assets status`."""

from collections import Counter
from datetime import timedelta
from statistics import median
from zoneinfo import ZoneInfo

from fabric_assets.cli.output import out, print_table
from fabric_assets.cli.project import CommandTarget
from fabric_assets.lakehouse.days import (
    NO_DAY,
    consecutive,
    days_between,
    grouped,
    name_spans,
)
from fabric_assets.publish.attempts import Attempt
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.repair.erasure import erase
from fabric_assets.sales.tables import Counting

_RECENT = 14


def erase_and_report(
    target: CommandTarget,
    column: str,
    value: str,
    also: list[str],
) -> None:
    """Erases one person from the feed, and prints what was done and what is left."""
    feed = target.feed_config and target.open_store()
    assert isinstance(feed, Feed)
    done = erase(feed, target.instance, column, value, also)
    out.print(
        f"Blanked {done.rows:,} row(s), of {name_spans(done.days) or 'no day'}.",
    )
    out.print(
        f"Cleaned {done.old_files:,} old file(s), and deleted {done.rejects:,} rejected"
        " row(s).",
    )
    out.print("Later loads and restores will blank their rows too.")
    lists = {
        "These rows keep the columns that the totals need": done.kept_columns,
        "Your input is unchanged, and holds them at least in": done.sources,
        "These files still hold that text": done.traces,
        "Dagster's log still holds that text, until you delete these runs": done.runs,
    }
    for label, items in lists.items():
        if items:
            out.print(f"{label}: {', '.join(items)}")


def show_status(target: CommandTarget) -> None:
    """Prints a dataset's recent attempts, and its days that are missing, edited or stale."""
    store = target.open_store()
    settings = target.dataset.timing
    attempts = store.attempts.latest(_RECENT)
    if not attempts:
        out.print("Nothing has run yet. Start with: fabric-assets run")
        return
    zone = ZoneInfo(settings.timezone)
    print_table(
        ("Started", "Days", "Outcome", "Seconds", "Rows"),
        (_attempt_row(attempt, zone) for attempt in attempts),
    )
    _show_figures([attempt for attempt in attempts if attempt.end_time])
    last = {
        day: record
        for attempt in attempts
        for day, record in attempt.days.items()
    }
    errors = {day: record.error for day, record in last.items() if record.error}
    for line in grouped(errors):
        out.print(line, style="red")
    held = store.published_days()
    days = days_between(
        settings.start_date,
        settings.now().date() - timedelta(1),
    )
    expected = days if target.dataset.is_daily else [NO_DAY]
    missing = [day for day in expected if not held.published(day)]
    out.print(f"Missing: {name_spans(missing) or 'none'}")
    if made_up := [
        day for day, entry in held.source.items() if entry.is_sample
    ]:
        out.print(f"Made from sample data: {name_spans(made_up)}")
    for table, ledger in held.ledgers.items():
        if edited := [day for day, entry in ledger.items() if entry.edited]:
            out.print(
                f"Edited, and so left alone by automation, in {table}:"
                f" {name_spans(edited)}",
            )
    if isinstance(store, Feed):
        _show_stale_days(store)


def _attempt_row(attempt: Attempt, zone: ZoneInfo) -> tuple[object, ...]:
    started = f"{attempt.start_time.astimezone(zone):%Y-%m-%d %H:%M}"
    rows = sum(day.figures.rows or 0 for day in attempt.days.values())
    return (
        started,
        name_spans(attempt.days),
        _outcome(attempt),
        attempt.seconds,
        rows,
    )


def _outcome(attempt: Attempt) -> str:
    """The status of the attempt's days, with counts if they differ: "2 succeeded, 1 failed"."""
    counts = Counter(day.status for day in attempt.days.values())
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _show_figures(ended: list[Attempt]) -> None:
    if not ended:
        return
    good = [
        attempt
        for attempt in ended
        if not any(day.error for day in attempt.days.values())
    ]
    out.print(
        f"\nLast {len(ended)} run(s): {len(good) / len(ended):.0%} succeeded.",
    )
    # Runs that needed no Spark say nothing about compute.
    if seconds := [
        attempt.seconds or 0 for attempt in ended if attempt.job_token
    ]:
        out.print(
            f"Duration with Spark: typical {median(seconds):.0f} s, worst"
            f" {max(seconds):.0f} s.",
        )


def _show_stale_days(feed: Feed) -> None:
    """Prints the published days whose input or settings have changed since."""
    settings = feed.settings
    held = feed.published_days()
    published = sorted(filter(held.published, held.source))
    inputs = feed.inputs(published) if published else {}
    differing = [
        day
        for day in published
        if inputs[day].version != held.source[day].input_version
    ]
    states = feed.states(differing) if differing else {}
    changed = [
        day
        for day, state in states.items()
        if state.input.files and not state.is_current
    ]
    out.print(
        f"Input changed since publishing: {name_spans(changed) or 'none'}",
    )
    name = f" {settings.named('sales')}" if settings.prefix else ""
    current = (None, feed.rows_version)  # days of 0.1.0 do not say
    stale = [
        day
        for day in published
        if held.source[day].settings_version not in current
    ]
    _offer(f"run{name}", "Published under other settings", stale)
    if settings.groups:
        groups = {
            day: list(Counting.of(entry).groups)
            for day, entry in held.ledgers[feed.breakdown.name].items()
        }
        behind = [
            day
            for day in published
            if groups.get(day) != settings.groups or held.behind(day)
        ]
        _offer(
            f"rebuild{name}",
            f"Not in {feed.breakdown.name} as it is grouped now",
            behind,
        )


def _offer(command: str, label: str, days: list[str]) -> None:
    """Prints the days, and the command that redoes each span of them."""
    if days:
        out.print(f"{label}: {name_spans(days)}. To redo them:")
    for span in consecutive(days):
        out.print(f"  fabric-assets {command} --from {span[0]} --to {span[-1]}")
