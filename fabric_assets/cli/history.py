"""`fabric-assets history`: what differed between each attempt at a day and what was published."""

from zoneinfo import ZoneInfo

from fabric_assets.cli.output import out
from fabric_assets.cli.project import Target
from fabric_assets.lakehouse.days import name_days
from fabric_assets.publish.changes import changes
from fabric_assets.sales.audit.late_rows import late_holders
from fabric_assets.steps.metadata import name_totals


def show_history(target: Target, day: str) -> None:
    store, zone = target.open_store(), ZoneInfo(target.dataset.timing.timezone)
    attempts, held = store.attempts.covering([day]), store.published_days()
    published = held.published(day)
    sources = [a for a in attempts if published and a.days[day].source_attempt == published.attempt]
    if not attempts:
        out.print(f"Nothing has run for {name_days([day])}.")
    for number, attempt in enumerate(attempts, 1):
        record = attempt.days[day]
        facts = [
            f"{attempt.start_time.astimezone(zone):%Y-%m-%d %H:%M}",
            attempt.action,
            record.status,
        ]
        if record.status == "succeeded":
            facts.append(f"{record.figures.rows or 0:,} rows")
            if record.figures.totals:
                facts.append(f"total {name_totals(record.figures.totals)}")
        is_live = bool(sources) and attempt is sources[-1]
        out.print(f"Attempt {number}: {', '.join(facts)}{' (published)' * is_live}", style="bold")
        notes = (record.error, record.note, *record.warnings.values())
        for line in (*changes(day, attempt, attempts[: number - 1]), *filter(None, notes)):
            out.print(f"  {line}")
    if tables := held.edited(day):
        out.print(f"Since then the day has been edited in {', '.join(tables)}.")
    if others := late_holders(held.source, [day]).get(day):
        out.print(
            f"Late rows of {', '.join(others)} add to the sales of this date; see their history."
        )
