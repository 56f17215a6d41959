"""Decides which days are due, and turns them into the schedule's and the sensor's run requests."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import dagster as dg

from fabric_assets.automation.runs import busy_days
from fabric_assets.config import Timing
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.days import consecutive, days_between, name_days
from fabric_assets.publish.store import DayState, Store
from fabric_assets.steps.dataset import Dataset, range_tags
from fabric_assets.steps.due import is_due

_LONGEST_PAUSE_SECONDS = 6 * 3600
_REQUEST_TAG = "fabric-assets/request"


# Until then, yesterday's input may yet come, and the schedule has its turn.
_YESTERDAY_DUE = time(6)
_MOST_DOUBLINGS = 30  # of the pause, which keeps the power from overflowing
_DAY = timedelta(days=1)


def _request(
    dataset: Dataset,
    days: list[str],
    run_key: str,
    **tags: str,
) -> dg.RunRequest:
    # The schedule and the sensor can ask in the same instant; the second run then does
    # nothing.
    config = {"ops": {dataset.name: {"config": {"skip_unchanged": True}}}}
    if len(days) == 1:
        return dg.RunRequest(run_key, config, tags, partition_key=days[0])
    return dg.RunRequest(run_key, config, tags | range_tags(days))


def _due_days(
    dataset: Dataset,
    store: Store,
    instance: dg.DagsterInstance,
    days: list[str],
) -> dict[str, DayState]:
    """Those of the days that need a run and have none under way, each with its state."""
    if not days:
        return {}
    busy = busy_days(instance, dataset)
    return {
        day: state
        for day, state in store.states(days).items()
        if day not in busy and is_due(state, store.settings_version, instance)
    }


def scheduled(
    dataset: Dataset,
    store: Store,
    timing: Timing,
    instance: dg.DagsterInstance,
    tick: datetime,
) -> list[dg.RunRequest]:
    """The schedule's requests: for yesterday, and for today if `refresh_today` is set.

    Yesterday is asked for even if its input is missing, since that failure is worth an
    alert.
    """
    today = tick.astimezone(ZoneInfo(timing.timezone)).date()
    yesterday = today - _DAY
    first = max(yesterday, timing.start_date)
    last = today if timing.refresh_today else yesterday
    requests = []
    for day, state in _due_days(
        dataset,
        store,
        instance,
        days_between(first, last),
    ).items():
        has_input = state.input.files and not state.input.missing
        if day != str(today) or has_input:
            requests.append(_request(dataset, [day], run_key=day))
    return requests


def for_new_input(
    dataset: Dataset,
    store: Store,
    timing: Timing,
    instance: dg.DagsterInstance,
    cursor: str | None,
) -> dg.SensorResult:
    """The sensor's requests: for each recent day that is due, once its input has settled.

    The cursor holds when each version of the input was first seen.
    """
    local_now = timing.now()
    now = datetime.now(UTC).timestamp()
    today = local_now.date()
    first = max(today - timedelta(days=timing.lookback_days), timing.start_date)
    days = days_between(first, today - _DAY)
    if not days:
        return dg.SensorResult(
            skip_reason="The first partition has not ended yet.",
        )

    arrived = {
        day: state
        for day, state in _due_days(dataset, store, instance, days).items()
        if _has_arrived(day, state, local_now)
    }
    seen_before: dict[str, float] = json.loads(cursor or "{}")
    versions = filter(None, (state.input.version for state in arrived.values()))
    first_seen = {
        version: seen_before.get(version, now) for version in versions
    }
    settling = [
        day
        for day, state in arrived.items()
        if now - _quiet_since(state, first_seen) < timing.settle_seconds
    ]
    ready = {
        day: state for day, state in arrived.items() if day not in settling
    }

    requests = []
    paused = []
    for batch in _batches(ready, timing.days_per_run):
        states = [ready[day] for day in batch]
        key = _request_key(dataset, store, batch, states)
        tags = {_REQUEST_TAG: key}
        earlier_runs = instance.get_run_records(dg.RunsFilter(tags=tags))
        if now < _next_try(states, earlier_runs, timing):
            paused += batch
        else:
            run_key = f"{key}-{len(earlier_runs)}"
            requests.append(_request(dataset, batch, run_key, **tags))

    skip_reason = None if requests else _why_none(settling, paused)
    return dg.SensorResult(
        requests,
        skip_reason=skip_reason,
        cursor=json.dumps(first_seen),
    )


def _quiet_since(state: DayState, first_seen: dict[str, float]) -> float:
    """When a day's input last changed.

    A file's own time can lie in the future, so the time when it was first seen counts
    too.
    """
    if not state.input.modified:
        return 0
    return min(
        state.input.modified.timestamp(),
        first_seen[state.input.version or ""],
    )


def _request_key(
    dataset: Dataset,
    store: Store,
    days: list[str],
    states: list[DayState],
) -> str:
    """The same for each request for the same work.

    What is published is part of it, so that a file that is put back is published again.
    """
    versions = [
        (state.input.version, state.published and state.published.attempt)
        for state in states
    ]
    return f"{days[0]}-{fingerprint(dataset.name, days, versions, store.settings_version)}"


def _why_none(settling: list[str], paused: list[str]) -> str:
    reasons = []
    if settling:
        reasons.append(
            f"{name_days(settling)}: waiting for the input to settle.",
        )
    if paused:
        reasons.append(
            f"{name_days(paused)}: waiting for another try after a fault.",
        )
    return " ".join(reasons) or "No new input."


def _has_arrived(day: str, state: DayState, local_now: datetime) -> bool:
    """Whether a day's input is there, and can be taken to be whole."""
    day_input = state.input
    if day_input.missing:
        return False
    yesterday = str(local_now.date() - _DAY)
    is_overdue = day < yesterday or local_now.time() >= _YESTERDAY_DUE
    if day_input.modified is None:  # the shop was closed, so there is no file
        return is_overdue and not state.published
    if not day_input.holds_many_days:
        return True
    # A file of many days that was saved before the day ended may not hold it, or not
    # whole.
    saved_on = str(day_input.modified.astimezone(local_now.tzinfo).date())
    return saved_on > day or (saved_on == day and is_overdue)


def _next_try(
    states: list[DayState],
    earlier: Sequence[dg.RunRecord],
    timing: Timing,
) -> float:
    """When these days may be asked for again.

    The same input is asked for after ever longer pauses. New input does not wait.
    """
    ends = [record.end_time or 0 for record in earlier]
    for state in states:
        if not (
            state.last and state.last_attempt and state.last_attempt.end_time
        ):
            continue
        met_a_fault = state.last.kind in ("configuration", "transient")
        has_same_input = state.last.input_version in (None, state.input.version)
        if met_a_fault and has_same_input:
            ends.append(state.last_attempt.end_time.timestamp())
    if not ends:
        return 0
    doublings = min(len(earlier), _MOST_DOUBLINGS)
    pause = min(timing.retry_seconds * 2.0**doublings, _LONGEST_PAUSE_SECONDS)
    return max(ends) + pause


def _batches(days: dict[str, DayState], limit: int) -> list[list[str]]:
    """The days of each run to ask for.

    Up to `limit` consecutive days of a many-day input share a run, so that it is read
    once.
    """
    if not any(state.input.holds_many_days for state in days.values()):
        return [[day] for day in days]
    return [
        span[start : start + limit]
        for span in consecutive(days)
        for start in range(0, len(span), limit)
    ]
