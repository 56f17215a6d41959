"""When Fabric's own schedules are due."""

import json
from datetime import UTC, datetime

import pytest

from fabric_assets.project.schedules import due_times, schedules_in_force

# Berlin's clocks go forward on Sunday, 29 March 2026.
BERLIN = {
    "localTimeZoneId": "W. Europe Standard Time",
    "startDateTime": "2026-01-01T00:00:00",
}
FRIDAY = datetime(2026, 3, 27, 12, tzinfo=UTC)
TUESDAY = datetime(2026, 3, 31, 12, tzinfo=UTC)
LAST_MONDAY = {
    "occurrenceType": "OrdinalWeekday",
    "weekIndex": "Fifth",
    "weekday": "Monday",
}
DAY_28 = {"occurrenceType": "DayOfMonth", "dayOfMonth": 28}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (
            {"type": "Daily", "times": ["06:00"]},
            ["28 05:00", "29 04:00", "30 04:00", "31 04:00"],
        ),
        (
            {
                "type": "Daily",
                "times": ["06:00"],
                "endDateTime": "2026-03-29T00:00:00",
            },
            ["28 05:00"],
        ),
        (
            {"type": "Weekly", "weekdays": ["Monday"], "times": ["06:00"]},
            ["30 04:00"],
        ),
        (
            {
                "type": "Monthly",
                "recurrence": 1,
                "occurrence": LAST_MONDAY,
                "times": ["06:00"],
            },
            ["30 04:00"],
        ),
        (
            {
                "type": "Monthly",
                "recurrence": 2,
                "occurrence": DAY_28,
                "times": ["06:00"],
            },
            ["28 05:00"],
        ),
        (
            {
                "type": "Monthly",
                "recurrence": 3,
                "occurrence": DAY_28,
                "times": ["06:00"],
            },
            [],
        ),
        ({"type": "Cron", "interval": 2880}, ["27 23:00", "29 22:00"]),
    ],
)
def test_each_type_of_schedule_is_due_by_its_own_zone(schedule, expected):
    due = due_times(BERLIN | schedule, FRIDAY, TUESDAY)
    assert [f"{time:%d %R}" for time in due] == expected


def test_one_that_is_off_or_has_run_out_is_not_in_force(tmp_path):
    schedules = [
        {
            "enabled": is_enabled,
            "configuration": BERLIN | {"endDateTime": f"{year}-01-01T00:00:00"},
        }
        for is_enabled, year in [(True, 2026), (False, 2030), (True, 2031)]
    ]
    (tmp_path / ".schedules").write_text(json.dumps({"schedules": schedules}))
    assert schedules_in_force(tmp_path, FRIDAY) == [
        schedules[2]["configuration"]
    ]
