"""Some of Dagster's buttons change its records and run none of our code. This looks afterwards."""

from collections.abc import Callable

import dagster as dg

from fabric_assets.automation.false_checks import put_back_results
from fabric_assets.automation.false_days import restore_deleted_failures, withdraw_false_reports
from fabric_assets.dagster_internals import CheckStatus, ShownCheck, latest_checks, newest_event_id
from fabric_assets.publish.dataset import Dataset
from fabric_assets.publish.store import Store


def correct_records(
    instance: dg.DagsterInstance,
    dataset: Dataset,
    assets: dg.AssetsDefinition,
    open_store: Callable[[], Store],
    cursor: str | None,
) -> str:
    """Returns the next cursor: the last materialisation seen, and a mark of all that is stored."""
    last_event, _, last_mark = (cursor or "").partition(" ")
    seen = int(last_event) if last_event else None
    seen = withdraw_false_reports(instance, dataset, open_store, seen)
    # Reading the checks takes longer with each day of history, so it waits for a change.
    mark = _mark(instance, assets)
    if mark != last_mark:
        shown = latest_checks(instance, assets.check_keys)
        orphans = _of_deleted_runs(instance, shown)
        if orphans and assets.partitions_def:
            restore_deleted_failures(instance, dataset, assets.partitions_def, open_store, orphans)
        put_back_results(instance, shown, orphans)
    return f"{seen} {mark}"


def _mark(instance: dg.DagsterInstance, assets: dg.AssetsDefinition) -> str:
    """An asset's last run is the only trace of one that was both made and deleted since a tick."""
    records = instance.get_asset_records(list(assets.keys))
    last_runs = sorted({record.asset_entry.last_run_id or "" for record in records})
    return f"{newest_event_id(instance)}/{instance.get_runs_count()}/{','.join(last_runs)}"


def _of_deleted_runs(instance: dg.DagsterInstance, shown: list[ShownCheck]) -> list[ShownCheck]:
    """The checks of a day that a run failed or never reached, where that run is gone."""
    unpassed = [
        check
        for check in shown
        if check.latest_execution_status != CheckStatus.SUCCEEDED
        and check.partition_key
        and check.latest_planned_run_id
    ]
    run_ids = list({check.latest_planned_run_id for check in unpassed})
    kept = set(instance.get_run_ids(dg.RunsFilter(run_ids=run_ids))) if run_ids else set()
    return [check for check in unpassed if check.latest_planned_run_id not in kept]
