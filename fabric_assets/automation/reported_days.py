"""Keeps Dagster's "Report materialization events" from turning a day green without rows.

That button runs none of our code, so the watchdog looks for its events afterwards.
"""

from collections.abc import Callable

import dagster as dg

from fabric_assets.dagster_internals import fail_days
from fabric_assets.lakehouse.tables import NO_DAY
from fabric_assets.publish.checks import latest_materialisations
from fabric_assets.publish.dataset import STATUS_TABLE, Dataset
from fabric_assets.publish.events import cause_events
from fabric_assets.publish.outcomes import Failed
from fabric_assets.publish.store import Store

_CAUSE = (
    '"Report materialization events" publishes nothing, and the day has no rows or its last run '
    'failed. Use "Materialize".'
)
_PAGE = 1000


def withdraw_false_reports(
    instance: dg.DagsterInstance,
    dataset: Dataset,
    open_store: Callable[[], Store],
    seen_up_to: int | None,
) -> int:
    """Turns such days red. Returns the id of the last event seen, to be passed in next time."""
    tables = dict(dataset.assets)
    if dataset.status_asset:
        tables[STATUS_TABLE] = dataset.status_asset
    newest = max(_newest_event(instance, key) for key in tables.values())
    if seen_up_to is None or newest <= seen_up_to:
        return newest
    for table, key in tables.items():
        days = _reported_days(instance, key, seen_up_to)
        if days and (false_days := _false_days(open_store(), table, days)):
            fail_days(instance, key, false_days, _CAUSE)
            failures = dict.fromkeys(false_days, Failed("configuration", _CAUSE))
            for event in cause_events([key], failures):
                instance.report_runless_asset_event(event)
    return newest


def _false_days(store: Store, table: str, days: list[str]) -> list[str]:
    if table == STATUS_TABLE:  # has a row for each attempt, however it ended
        attempted = {day for attempt in store.attempts.covering(days) for day in attempt.days}
        return [day for day in days if day not in attempted]
    states = store.states(days)
    return [day for day, state in states.items() if not state.is_sound or table in state.behind]


def _newest_event(instance: dg.DagsterInstance, key: dg.AssetKey) -> int:
    records = instance.fetch_materializations(key, 1).records
    return records[0].storage_id if records else 0


def _reported_days(instance: dg.DagsterInstance, key: dg.AssetKey, after: int) -> list[str]:
    """The days whose latest materialisation is newer than `after`, and came from no run."""
    days: set[str | None] = set()
    while records := instance.fetch_materializations(
        dg.AssetRecordsFilter(key, after_storage_id=after), _PAGE, ascending=True
    ).records:
        days |= {record.partition_key for record in records if not record.run_id}
        after = records[-1].storage_id
    latest = latest_materialisations(instance, key, days)
    return sorted(day or NO_DAY for day, record in latest.items() if not record.run_id)
