"""Corrects the check results that two of Dagster's buttons leave behind.

"Report evaluation" shows a pass that nothing checked. Deleting a run that was terminated or failed
leaves its checks in progress for ever. Neither runs our code, so the watchdog looks afterwards.
"""

from collections.abc import Collection, Iterator
from itertools import islice

import dagster as dg

from fabric_assets.dagster_internals import (
    CheckStatus,
    check_history,
    latest_checks,
    newest_event_id,
    report_in_own_run,
)

_REPORTED = '"Report evaluation" checks nothing. Use "Execute all" or "Materialize".'
_DELETED = "The run that was to check this ended early, and was deleted."
_PER_TICK = 100  # so that a deleted backfill of years does not time the tick out
_LOOK_BACK = 50  # executions of one check for one day


def correct_checks(
    instance: dg.DagsterInstance, keys: Collection[dg.AssetCheckKey], last_looked_at: str
) -> str:
    """Returns a mark of what Dagster had stored, to be passed in next time.

    Looking takes longer with each day of history, so it waits for a new event or a deleted run.
    """
    stored = f"{newest_event_id(instance)}/{instance.get_runs_count()}"
    if stored != last_looked_at and (
        results := list(islice(_true_results(instance, keys), _PER_TICK))
    ):
        report_in_own_run(instance, "check_results_put_back", results)
    return stored


def _true_results(
    instance: dg.DagsterInstance, keys: Collection[dg.AssetCheckKey]
) -> Iterator[dg.AssetCheckEvaluation]:
    shown = latest_checks(instance, keys)
    # Dagster itself shows a deleted run's check as skipped if it names no day.
    unfinished = [
        check
        for check in shown
        if check.latest_execution_status == CheckStatus.PLANNED and check.partition_key
    ]
    run_ids = {check.latest_planned_run_id for check in unfinished}
    kept = instance.get_run_ids(dg.RunsFilter(run_ids=list(run_ids))) if run_ids else []
    false = [
        (check, _REPORTED)
        for check in shown
        if check.latest_execution_status == CheckStatus.SUCCEEDED
        and not check.latest_planned_run_id
    ]
    false += [(check, _DELETED) for check in unfinished if check.latest_planned_run_id not in kept]
    for check, reason in false:
        if result := _last_real_result(instance, check.check_key, check.partition_key):
            yield result.with_metadata({**result.metadata, "put_back_because": reason})


def _last_real_result(
    instance: dg.DagsterInstance, key: dg.AssetCheckKey, day: str | None
) -> dg.AssetCheckEvaluation | None:
    """None while a run is still to check the day: anything stored now would hide its result."""
    for execution in check_history(instance, key, day, _LOOK_BACK):
        if not execution.run_id:
            continue
        if execution.status != CheckStatus.PLANNED:
            return execution.evaluation
        if (run := instance.get_run_by_id(execution.run_id)) and not run.is_finished:
            return None
    return dg.AssetCheckEvaluation(
        key.asset_key,
        key.name,
        passed=False,
        severity=dg.AssetCheckSeverity.WARN,
        description='No run has checked this. Use "Materialize".',
        partition=day,
    )
