"""`fabric-assets history`: what differed between each attempt at a day and what was published."""

from zoneinfo import ZoneInfo

from fabric_assets.cli.output import out
from fabric_assets.cli.project import CommandTarget
from fabric_assets.lakehouse.days import name_days
from fabric_assets.publish.attempts import Attempt
from fabric_assets.publish.changes import changes
from fabric_assets.publish.store import PublishedDays
from fabric_assets.sales.audit.late_rows import late_holders
from fabric_assets.steps.metadata import name_totals


def show_history(target: CommandTarget, day: str) -> None:
    """Prints each attempt at the day, and then what else bears on its total."""
    store = target.open_store()
    zone = ZoneInfo(target.dataset.timing.timezone)
    attempts = store.attempts.covering([day])
    held = store.published_days()
    live = _live_attempt(day, attempts, held)

    if not attempts:
        out.print(f"Nothing has run for {name_days([day])}.")
    for number, attempt in enumerate(attempts, 1):
        mark = " (published)" if attempt is live else ""
        out.print(
            f"Attempt {number}: {_summary(day, attempt, zone)}{mark}",
            style="bold",
        )
        record = attempt.days[day]
        notes = filter(
            None,
            (record.error, record.note, *record.warnings.values()),
        )
        for line in (*changes(day, attempt, attempts[: number - 1]), *notes):
            out.print(f"  {line}")

    if tables := held.edited(day):
        out.print(f"Since then the day has been edited in {', '.join(tables)}.")
    if others := late_holders(held.source, [day]).get(day):
        out.print(
            f"Late rows of {', '.join(others)} add to the sales of this date; see their"
            " history.",
        )


def _live_attempt(
    day: str,
    attempts: list[Attempt],
    held: PublishedDays,
) -> Attempt | None:
    """The last attempt that published the rows which the day holds now."""
    published = held.published(day)
    if published is None:
        return None
    sources = [
        attempt
        for attempt in attempts
        if attempt.days[day].source_attempt == published.attempt
    ]
    return sources[-1] if sources else None


def _summary(day: str, attempt: Attempt, zone: ZoneInfo) -> str:
    record = attempt.days[day]
    started = attempt.start_time.astimezone(zone)
    facts = [f"{started:%Y-%m-%d %H:%M}", attempt.action, record.status]
    if record.status == "succeeded":
        facts.append(f"{record.figures.rows or 0:,} rows")
        if record.figures.totals:
            facts.append(f"total {name_totals(record.figures.totals)}")
    return ", ".join(facts)
