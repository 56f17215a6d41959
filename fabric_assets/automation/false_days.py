"""Turns a day red again that "Report materialization events" or a deleted run made green."""

from collections.abc import Callable

import dagster as dg

from fabric_assets.dagster_internals import ShownCheck, fail_days
from fabric_assets.lakehouse.tables import NO_DAY
from fabric_assets.publish.checks import latest_materialisations
from fabric_assets.publish.dataset import AUDIT_CHECK, STATUS_TABLE, Dataset
from fabric_assets.publish.events import cause_events
from fabric_assets.publish.outcomes import Failed
from fabric_assets.publish.store import Store

_REPORTED = (
    '"Report materialization events" publishes nothing, and the day has no rows or its last run '
    'failed. Use "Materialize".'
)
_DELETED = (
    "The day's last run failed, and was deleted. `fabric-assets status` has the cause. "
    'Use "Materialize".'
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
            _turn_red(instance, key, false_days, "reported_but_not_published", _REPORTED)
    return newest


def restore_deleted_failures(
    instance: dg.DagsterInstance,
    dataset: Dataset,
    partitions: dg.PartitionsDefinition[str],
    open_store: Callable[[], Store],
    of_deleted_runs: list[ShownCheck],
) -> None:
    """Without its failed run, a day shows as the run before left it."""
    for key in dataset.assets.values():
        audit = dg.AssetCheckKey(key, AUDIT_CHECK)
        days = [c.partition_key or NO_DAY for c in of_deleted_runs if c.check_key == audit]
        shown = instance.get_status_by_partition(key, days, partitions) or {}
        green = [day for day, status in shown.items() if status and status.name == "MATERIALIZED"]
        states = open_store().states(green) if green else {}
        if failed := [day for day, state in states.items() if not state.is_sound]:
            _turn_red(instance, key, failed, "failed_run_deleted", _DELETED)


def _turn_red(
    instance: dg.DagsterInstance, key: dg.AssetKey, days: list[str], run_name: str, cause: str
) -> None:
    fail_days(instance, run_name, key, days, cause)
    for event in cause_events([key], dict.fromkeys(days, Failed("configuration", cause))):
        instance.report_runless_asset_event(event)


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
