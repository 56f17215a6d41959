"""Corrects the check results that two of Dagster's buttons leave behind.

"Report evaluation" shows a pass that nothing checked. Deleting a run that was terminated or failed
leaves its checks in progress for ever.
"""

from itertools import islice

import dagster as dg

from fabric_assets.automation.runs import has_ended
from fabric_assets.dagster_internals import (
    CheckStatus,
    ShownCheck,
    check_history,
    report_in_own_run,
)

_REPORTED = '"Report evaluation" checks nothing. Use "Execute all" or "Materialize".'
_DELETED = "The run that was to check this ended early, and was deleted."
_PER_TICK = 100  # so that a deleted backfill of years does not time out; the next tick goes on
_LOOK_BACK = 50  # executions of one check for one day


def put_back_results(
    instance: dg.DagsterInstance, shown: list[ShownCheck], of_deleted_runs: list[ShownCheck]
) -> None:
    false = [
        (check, _REPORTED)
        for check in shown
        if check.latest_execution_status == CheckStatus.SUCCEEDED
        and not check.latest_planned_run_id
    ] + [
        (check, _DELETED)
        for check in of_deleted_runs
        if check.latest_execution_status == CheckStatus.PLANNED
    ]
    results = (
        result.with_metadata({**result.metadata, "put_back_because": reason})
        for check, reason in false
        if (result := _last_real_result(instance, check.check_key, check.partition_key))
    )
    if first := list(islice(results, _PER_TICK)):
        report_in_own_run(instance, "check_results_put_back", first)


def _last_real_result(
    instance: dg.DagsterInstance, key: dg.AssetCheckKey, day: str | None
) -> dg.AssetCheckEvaluation | None:
    """None while a run is still to check the day: anything stored now would hide its result."""
    for execution in check_history(instance, key, day, _LOOK_BACK):
        if not execution.run_id:
            continue
        if execution.status != CheckStatus.PLANNED:
            return execution.evaluation
        if not has_ended(instance, execution.run_id):
            return None
    return dg.AssetCheckEvaluation(
        key.asset_key,
        key.name,
        passed=False,
        severity=dg.AssetCheckSeverity.WARN,
        description='No run has checked this. Use "Materialize".',
        partition=day,
    )
