"""Decides when to alert. Failures come from Dagster's runs, so a lakehouse outage alerts too."""

import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import dagster as dg
from pydantic import BaseModel

from fabric_assets.automation import runs
from fabric_assets.automation.channels import Alert, channels, send
from fabric_assets.compute.runner import fingerprint
from fabric_assets.errors import summary
from fabric_assets.sales.columns import AGGREGATED
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.wording import grouped, name_days
from fabric_assets.settings import Settings

_GIVE_UP = timedelta(days=3)
_SEND_SECONDS = 25  # a sensor's tick has 60
_RETRY_TAG_SECONDS = 2  # Dagster marks a run for retry just after it reports the failure
_LATE = "late"


class Outgoing(BaseModel):
    alert: Alert
    channels: list[str]
    since: datetime


class Trouble(BaseModel):
    """A day that people have been told about."""

    cause: str
    since: datetime


class State(BaseModel):
    """The sensor's cursor."""

    started: datetime
    last_event: int = 0
    waiting: list[str] = []  # failed runs whose backfill goes on
    troubles: dict[str, Trouble] = {}
    deadline_checked: str = ""
    outbox: list[Outgoing] = []


def tick(
    context: dg.SensorEvaluationContext, settings: Settings, open_feed: Callable[[], Feed]
) -> str:
    instance, now = context.instance, datetime.now(UTC)
    state = State.model_validate_json(context.cursor) if context.cursor else State(started=now)
    alerts = failures(state, instance, settings)
    try:
        alerts += recoveries(state, settings, open_feed)
    except Exception as error:  # the other alerts matter most when the lakehouse is out of reach
        context.log.warning(f"Could not look for recovered days: {summary(error)}")
    alerts += lateness(state, settings, open_feed, settings.now())
    state.outbox += [
        Outgoing(alert=a, channels=list(channels(settings)), since=now) for a in alerts
    ]

    down: dict[str, str] = {}
    deadline = time.monotonic() + _SEND_SECONDS
    for item in state.outbox:
        if time.monotonic() < deadline:
            down |= send(settings, item.alert, set(item.channels) - down.keys())
            item.channels = [name for name in item.channels if name in down]
    state.outbox = [item for item in state.outbox if item.channels and now - item.since < _GIVE_UP]
    for name, why in down.items():
        context.log.warning(f"Could not alert by {name} ({why}); it will be tried again.")
    context.update_cursor(state.model_dump_json())
    return f"{len(alerts)} new alert(s); {len(state.outbox)} waiting to be sent."


def _link(settings: Settings, path: str | None = None) -> str:
    page = path or f"assets/{settings.named(AGGREGATED)}?view=partitions"
    return f"{settings.alert_dagster_url.rstrip('/')}/{page}"


def failures(state: State, instance: dg.DagsterInstance, settings: Settings) -> list[Alert]:
    # On the first tick, a minute back: a run can fail while the daemon is still starting.
    new = dg.RunStatusChangeRecordsFilter(
        dg.DagsterEventType.RUN_FAILURE,
        after_storage_id=state.last_event or None,
        after_timestamp=None if state.last_event else state.started.timestamp() - 60,
    )
    for record in instance.fetch_run_status_changes(new, limit=200, ascending=True).records:
        if time.time() - record.timestamp < _RETRY_TAG_SECONDS:
            break
        state.last_event = record.storage_id
        state.waiting.append(record.run_id)

    active = runs.active_backfills(instance) if state.waiting else []
    groups = defaultdict(list)
    failed, state.waiting = filter(None, map(instance.get_run_by_id, state.waiting)), []
    for run in failed:
        backfill = run.tags.get("dagster/backfill")
        if runs.will_retry(run) or not runs.days_of(instance, run, settings):
            continue
        if backfill in active:
            state.waiting.append(run.run_id)
        else:
            groups[f"runs/b/{backfill}" if backfill else f"runs/{run.run_id}"].append(run)

    alerts = []
    for page, group in groups.items():
        causes = {d: c for run in group for d, c in runs.causes(instance, run, settings).items()}
        news = {d: c for d, c in causes.items() if _is_news(state.troubles.get(d), c)}
        ended = instance.get_run_stats(group[0].run_id).end_time or time.time()
        for day, cause in news.items():
            state.troubles[day] = Trouble(
                cause=_kind(cause), since=datetime.fromtimestamp(ended, UTC)
            )
        if news:
            alert = Alert(
                kind="failed",
                title=f"{settings.named('sales')} failed: {name_days(sorted(news))}",
                days=sorted(news),
                causes=grouped(news),
                attempts=max(runs.attempts_made(instance, run) for run in group),
                link=_link(settings, page),
            )
            alerts.append(alert)
    return alerts


def _kind(cause: str) -> str:
    """The same fault has other ids and counts each time."""
    return fingerprint([word for word in cause.split() if not any(map(str.isdigit, word))])


def _is_news(known: Trouble | None, cause: str) -> bool:
    return known is None or known.cause != _kind(cause)


def recoveries(state: State, settings: Settings, open_feed: Callable[[], Feed]) -> list[Alert]:
    if not state.troubles:
        return []
    last = {
        day: attempt
        for attempt in open_feed().attempts.covering(state.troubles.keys())
        for day in attempt.days.keys() & state.troubles.keys()
    }
    days = sorted(
        day
        for day, attempt in last.items()
        if attempt.days[day].status == "succeeded"
        and attempt.end_time
        and attempt.end_time > state.troubles[day].since
    )
    for day in days:
        del state.troubles[day]
    if not days:
        return []
    title = f"{settings.named('sales')} recovered: {name_days(days)}"
    return [Alert(kind="recovered", title=title, days=days, link=_link(settings))]


def lateness(
    state: State, settings: Settings, open_feed: Callable[[], Feed], now: datetime
) -> list[Alert]:
    """Judged on yesterday's partition, so that backfilling an old day hides nothing."""
    yesterday = now.date() - timedelta(1)
    day = str(yesterday)
    if settings.alert_deadline == "off" or yesterday < settings.sales_start_date:
        return []
    deadline = datetime.combine(now.date(), settings.alert_deadline, now.tzinfo)
    if not state.started <= deadline <= now or state.deadline_checked == day:
        return []
    state.deadline_checked = day
    if day in state.troubles:
        return []
    try:
        found = open_feed().states([day])[day]
        # With SALES_REFRESH_TODAY, what is published may be only part of the day.
        if found.is_current or (found.published and not settings.sales_refresh_today):
            return []
        cause = found.input.missing or "Its run has not finished, or none was started."
    except Exception as error:
        cause = f"The lakehouse cannot be read: {summary(error)}"
    state.troubles[day] = Trouble(cause=_LATE, since=now)
    title = f"{settings.named('sales')} is late: {day} was not published by {deadline:%H:%M}"
    return [Alert(kind="late", title=title, days=[day], causes=[cause], link=_link(settings))]
