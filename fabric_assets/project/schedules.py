"""When Fabric's own schedules run an item, as its file `.schedules` says."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, time, timedelta, tzinfo
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from babel.core import get_global
from dateutil import rrule

from fabric_assets.errors import SettingsError
from fabric_assets.notebook_source.folder import read_json

_WEEKDAYS = (
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
    "Sunday",
)
_NEVER = datetime.fromisoformat("9999-01-01")
_WEEKS = ("First", "Second", "Third", "Fourth", "Fifth")


def schedules_in_force(
    item_folder: Path,
    at: datetime,
) -> list[Mapping[str, Any]]:
    """The `configuration` of each schedule that is switched on, and has not run out."""
    schedules = read_json(item_folder / ".schedules", {}).get("schedules", ())
    in_force = []
    try:
        for schedule in schedules:
            if not schedule.get("enabled"):
                continue
            configuration = schedule.get("configuration") or {}
            end = _moment(configuration, "endDateTime", _NEVER)
            if end > _naive(configuration, at):
                in_force.append(configuration)
        return in_force
    except (LookupError, ValueError) as error:
        raise SettingsError(
            f"Cannot read the schedules of {item_folder.name}: {error!r}",
        ) from None


def due_times(
    schedule: Mapping[str, Any],
    after: datetime,
    until: datetime,
) -> list[datetime]:
    """When one schedule was due in this span, oldest first.

    Example:
        due_times({"type": "Daily", "times": ["02:00"], ...}, yesterday, now)
    """
    start = _moment(schedule, "startDateTime", _naive(schedule, after))
    first = max(start, _naive(schedule, after))
    last = min(
        _moment(schedule, "endDateTime", _NEVER),
        _naive(schedule, until),
    )
    local_times = (
        local
        for local in _local_times(schedule, start, first, last)
        if first <= local <= last
    )
    moments = (
        local.replace(tzinfo=_zone(schedule)).astimezone(UTC)
        for local in local_times
    )
    return sorted(moment for moment in moments if after < moment <= until)


def _local_times(
    schedule: Mapping[str, Any],
    start: datetime,
    first: datetime,
    last: datetime,
) -> Iterator[datetime]:
    """Yields the local times at which a schedule is due, at least from `first` to `last`."""
    if schedule["type"] == "Cron":  # despite its name, an interval in minutes
        interval = timedelta(minutes=schedule["interval"])
        turns = range(
            (first - start) // interval,
            (last - start) // interval + 1,
        )
        yield from (start + turn * interval for turn in turns)
        return
    midnight = datetime.combine(start.date(), time())
    for day in rrule.rrule(dtstart=midnight, until=last, **_days_of(schedule)):
        yield from (
            datetime.combine(day, time.fromisoformat(text))
            for text in schedule["times"]
        )


def _days_of(schedule: Mapping[str, Any]) -> dict[str, Any]:
    """The days on which a schedule runs, as the arguments of dateutil's `rrule`."""
    if schedule["type"] == "Daily":
        return {"freq": rrule.DAILY}
    if schedule["type"] == "Weekly":
        return {
            "freq": rrule.WEEKLY,
            "byweekday": list(map(_WEEKDAYS.index, schedule["weekdays"])),
        }
    monthly = {"freq": rrule.MONTHLY, "interval": schedule["recurrence"]}
    occurrence = schedule["occurrence"]
    if occurrence["occurrenceType"] == "DayOfMonth":
        return {**monthly, "bymonthday": occurrence["dayOfMonth"]}
    week = _WEEKS.index(occurrence["weekIndex"]) + 1
    return {
        **monthly,
        "byweekday": rrule.weekday(
            _WEEKDAYS.index(occurrence["weekday"]),
            week,
        ),
    }


def _zone(schedule: Mapping[str, Any]) -> tzinfo:
    """A schedule's time zone, which Fabric names as Windows does: `W. Europe Standard Time`."""
    name = schedule.get("localTimeZoneId") or "UTC"
    return ZoneInfo(get_global("windows_zone_mapping").get(name, name))


def _naive(schedule: Mapping[str, Any], moment: datetime) -> datetime:
    """A moment as the clocks in the schedule's zone show it."""
    return moment.astimezone(_zone(schedule)).replace(tzinfo=None)


def _moment(
    schedule: Mapping[str, Any],
    key: str,
    default: datetime,
) -> datetime:
    """The schedule's start or end, as the clocks in its zone show it."""
    written = (
        datetime.fromisoformat(schedule[key]) if schedule.get(key) else default
    )
    return _naive(schedule, written) if written.tzinfo else written
