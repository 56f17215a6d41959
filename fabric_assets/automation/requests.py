"""Which days the schedule and the input sensor ask for."""

import json
from datetime import UTC, date, datetime, time, timedelta
from itertools import groupby
from zoneinfo import ZoneInfo

import dagster as dg

from fabric_assets.automation.runs import busy_days, range_tags
from fabric_assets.compute.runner import fingerprint
from fabric_assets.sales.feed import DayState, Feed
from fabric_assets.sales.inputs import days_between
from fabric_assets.settings import Settings

# Until then, yesterday's input may yet come, and the schedule has its turn.
_YESTERDAY_DUE = time(6)


def _request(settings: Settings, days: list[str], run_key: str | None) -> dg.RunRequest:
    # The schedule and the sensor can ask in the same instant; the second run then does nothing.
    config = {"ops": {settings.named("sales"): {"config": {"skip_unchanged": True}}}}
    if len(days) == 1:
        return dg.RunRequest(run_key, config, partition_key=days[0])
    return dg.RunRequest(run_key, config, tags=range_tags(days))


def _needs_run(state: DayState, settings: Settings, instance: dg.DagsterInstance) -> bool:
    attempt, last = state.last_attempt, state.last
    if state.is_current:
        return False
    if attempt is None or last is None:
        return True
    if last.status == "running":  # from the command line, which has no run in this instance
        return not (attempt.owner and attempt.owner.is_alive(instance))
    judged = last.status == "failed" and not last.may_pass
    unchanged = (last.input_version, attempt.rules_version) == (
        state.input.version,
        fingerprint(settings.rules()),
    )
    return not (judged and unchanged)


def scheduled(feed: Feed, instance: dg.DagsterInstance, tick: datetime) -> list[dg.RunRequest]:
    settings = feed.settings
    today = tick.astimezone(ZoneInfo(settings.sales_timezone)).date()
    first = max(today - timedelta(1), settings.sales_start_date)
    days = days_between(first, today if settings.sales_refresh_today else today - timedelta(1))
    busy = busy_days(instance, settings)
    return [
        _request(settings, [day], day)
        for day, state in (feed.states(days) if days else {}).items()
        if day not in busy
        and _needs_run(state, settings, instance)
        and (day != str(today) or (state.input.files and not state.input.missing))
    ]


def for_new_input(feed: Feed, instance: dg.DagsterInstance, cursor: str | None) -> dg.SensorResult:
    """The cursor holds when each version of the input was first seen."""
    settings, now = feed.settings, datetime.now(UTC)
    local = settings.now()
    yesterday = local.date() - timedelta(1)
    first = max(local.date() - timedelta(settings.sales_lookback_days), settings.sales_start_date)
    days = days_between(first, yesterday)
    if not days:
        return dg.SensorResult(skip_reason="The first partition has not ended yet.")
    busy, states = busy_days(instance, settings), feed.states(days)
    before: dict[str, float] = json.loads(cursor or "{}")
    seen = {s.input.version: before.get(s.input.version, now.timestamp()) for s in states.values()}

    def is_due(day: str, state: DayState) -> bool:
        found = state.input
        if day in busy or found.missing or not _needs_run(state, settings, instance):
            return False
        if (
            state.last
            and state.last.status == "cancelled"
            and state.last.input_version == found.version
        ):
            return False  # someone meant to stop it
        overdue = day < str(yesterday) or local.time() >= _YESTERDAY_DUE
        if found.modified is None:  # a closed day
            return overdue and not state.published
        # A file of many days that was saved before the day ended may not hold it, or not whole.
        saved = str(found.modified.astimezone(local.tzinfo).date())
        if not found.files[0].day and (saved < day or (saved == day and not overdue)):
            return False
        # A file's own time can lie in the future, so the time since it was first seen counts too.
        quiet_since = min(found.modified.timestamp(), seen[found.version])
        return now.timestamp() - quiet_since >= settings.sales_settle_seconds

    due = [day for day in days if is_due(day, states[day])]
    requests = []
    for batch in _batches(due, states, settings.sales_days_per_run):
        # With what is published in the key, a file that is put back is published again.
        facts = [(day, states[day].input.version, states[day].published) for day in batch]
        requests.append(
            _request(settings, batch, f"{batch[0]}:{fingerprint(facts, settings.rules())}")
        )
    reason = None if requests else "No new input."
    return dg.SensorResult(requests, skip_reason=reason, cursor=json.dumps(seen))


def _batches(days: list[str], states: dict[str, DayState], limit: int) -> list[list[str]]:
    """Consecutive days of a many-day input share a run, so that it is read once."""

    def batch_key(item: tuple[int, str]) -> object:
        index, day = item
        files = states[day].input.files
        return date.fromisoformat(day).toordinal() - index if files and not files[0].day else day

    runs = [[day for _, day in group] for _, group in groupby(enumerate(days), batch_key)]
    return [run[start : start + limit] for run in runs for start in range(0, len(run), limit)]
