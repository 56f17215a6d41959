"""Keeps a restored day from the runs that were asked for before the restore."""

from collections.abc import Iterable
from datetime import UTC, datetime

import dagster as dg

from fabric_assets.dagster_internals import (
    backfill_launch_time,
    first_event_time,
)
from fabric_assets.ids import first_token_at
from fabric_assets.lakehouse.ledger import Ledger
from fabric_assets.publish.attempts import Attempt, Attempts
from fabric_assets.publish.outcomes import Kept

STAYS_RESTORED = Kept(
    "The day was restored after this run was first asked for. "
    "To replace the restored rows, launch a new run for the day.",
)
# Stands for the time of a run or a backfill that has been deleted, so that the restore
# stays.
_LONG_AGO = 0.0


def later_restores(
    context: dg.AssetExecutionContext,
    attempts: Attempts,
    ledger: Ledger,
    days: Iterable[str],
) -> dict[str, Attempt]:
    """The restores, by day, that are live and were made since this run was first asked for.

    `ledger` is that of the dataset's first table. An earlier try of this very run does
    not count, so a restore that was cut short can be finished.
    """
    run = context.run
    asked_for = first_token_at(_first_asked_for(context.instance, run))
    newer_days = [
        day for day in days if day in ledger and ledger[day].attempt > asked_for
    ]
    restores = {}
    for attempt in attempts.covering(newer_days):
        is_ours = attempt.root_run_id == (run.root_run_id or run.run_id)
        if attempt.action != "restore" or is_ours:
            continue
        [day] = attempt.days
        if ledger[day].attempt == attempt.id:
            restores[day] = attempt
    return restores


def _first_asked_for(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
) -> datetime:
    """When the request was made that the run carries out, however often it was repeated since."""
    first_run = (
        instance.get_run_by_id(run.root_run_id) if run.root_run_id else run
    )
    if first_run is None:
        return datetime.fromtimestamp(_LONG_AGO, UTC)

    times = [_launch_time(instance, first_run)]
    # A re-execution loses the tags of a backfill that has ended, and its first run has
    # them.
    for tags in (run.tags, first_run.tags):
        if backfill_id := tags.get("dagster/backfill"):
            times.append(
                backfill_launch_time(instance, backfill_id) or _LONG_AGO,
            )
    return datetime.fromtimestamp(min(times), UTC)


def _launch_time(instance: dg.DagsterInstance, run: dg.DagsterRun) -> float:
    """The time of the run's first event.

    SQLite keeps the run's own only to the second.
    """
    return first_event_time(instance, run.run_id) or _LONG_AGO
