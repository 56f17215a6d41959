"""Keeps job_status true when a run could not do so itself."""

from datetime import UTC, datetime, timedelta

import dagster as dg

from fabric_assets.automation.runs import causes, days_of
from fabric_assets.compute.runner import SparkResource
from fabric_assets.sales.feed import Feed
from fabric_assets.status.attempts import Attempt, DayRecord


def sweep(feed: Feed, spark: SparkResource, instance: dg.DagsterInstance) -> str:
    dead = feed.attempts.close_dead(instance)
    feed.refresh_status({day for attempt in dead for day in attempt.days})
    grace = timedelta(minutes=feed.settings.fabric_orphan_minutes)
    cancelled = spark.cancel_abandoned(instance, grace)
    return f"Closed {len(dead)} dead attempt(s); cancelled {', '.join(cancelled) or 'no job'}."


def record_ending(feed: Feed, instance: dg.DagsterInstance, run: dg.DagsterRun) -> None:
    days = days_of(instance, run, feed.settings)
    dead = feed.attempts.close_dead(instance)
    if not any(attempt.run_id == run.run_id for attempt in feed.attempts.covering(days)):
        _record_unstarted(feed, instance, run, days)
    feed.refresh_status({*days, *(day for attempt in dead for day in attempt.days)})


def _record_unstarted(
    feed: Feed, instance: dg.DagsterInstance, run: dg.DagsterRun, days: list[str]
) -> None:
    """A run can be cancelled in the queue, or fail before it reaches the lakehouse."""
    if run.status == dg.DagsterRunStatus.CANCELED:
        cancelled = DayRecord(status="cancelled", error="The run was terminated before it began.")
        records = dict.fromkeys(days, cancelled)
    else:
        records = {
            day: DayRecord(status="failed", error=cause, may_pass=True)
            for day, cause in causes(instance, run, feed.settings).items()
        }
    stored = instance.get_run_record_by_id(run.run_id)
    if records and stored:
        created = stored.create_timestamp.astimezone(UTC)
        attempt = Attempt(
            id=f"{created:%Y%m%dT%H%M%S%f}-{run.run_id[:6]}",
            run_id=run.run_id,
            root_run_id=run.root_run_id or run.run_id,
            tables=[],
            days=records,
            start_time=created,
            end_time=datetime.fromtimestamp(stored.end_time, UTC) if stored.end_time else created,
        )
        feed.attempts.save(attempt, "closed")
