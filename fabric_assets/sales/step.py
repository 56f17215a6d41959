"""The body of the sales assets: one Dagster step, from its days to its events."""

import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from fabric_assets.compute.owner import Owner
from fabric_assets.compute.runner import (
    INTERRUPTS,
    SparkResource,
    fingerprint,
    new_token,
    url_metadata,
)
from fabric_assets.errors import FabricAssetsError, JobCancelled, may_pass, summary
from fabric_assets.sales.audit import Candidate, Findings, audit
from fabric_assets.sales.columns import AGGREGATED, RAW
from fabric_assets.sales.config import SalesConfig
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.load import Load
from fabric_assets.sales.report import Metadata, Report
from fabric_assets.settings import Settings
from fabric_assets.status.attempts import Attempt, DayRecord, Status
from fabric_assets.status.table import refresh


def materialise(
    context: dg.AssetExecutionContext, settings: Settings, spark: SparkResource, config: SalesConfig
) -> Iterator[Any]:
    feed, days = Feed(settings, spark.open_lakehouse()), list(context.partition_keys)
    report = Report(context, settings)
    tables = list(filter(report.is_selected, (RAW, AGGREGATED)))
    orphaned = {
        day for attempt in feed.attempts.close_dead(context.instance) for day in attempt.days
    }

    if tables:
        settled = _settled_days(context, feed, days, config, tables)
        done = [day for day, by in settled.items() if by.days[day].status == "succeeded"]
        findings = _audit_published(feed, done)
        for day, attempt in settled.items():
            report.day(day, attempt, findings.get(day), [])
        if todo := [day for day in days if day not in settled]:
            report.details = _attempt(context, feed, spark, config, report, tables, todo)
    else:
        _check_published(feed, days, report)
    report.status(days, refresh(feed.status, feed.attempts, orphaned.union(days)))
    yield from report.events()


def _settled_days(
    context: dg.AssetExecutionContext,
    feed: Feed,
    days: list[str],
    config: SalesConfig,
    tables: list[str],
) -> dict[str, Attempt]:
    """The days that need no new attempt, each with the attempt that settled it."""
    run = context.run
    parent = context.instance.get_run_by_id(run.parent_run_id) if run.parent_run_id else None
    resumes = context.retry_number > 0 or (parent is not None and not parent.is_success)
    if len(tables) < 2 or not (resumes or config.skip_unchanged):
        return {}
    settled = {}
    for day, state in feed.states(days).items():
        attempt, record = state.last_attempt, state.last
        if not attempt or not record or record.input_version != state.input.version:
            continue
        ours = attempt.root_run_id == (run.root_run_id or run.run_id)
        same_rules = attempt.rules_version == fingerprint(feed.settings.rules())
        done = record.status == "succeeded" and state.is_current
        bad_data = (
            record.status == "failed" and not record.may_pass and attempt.run_id == run.run_id
        )
        if bad_data or (done and (config.skip_unchanged or (ours and same_rules))):
            settled[day] = attempt
    return settled


def _attempt(
    context: dg.AssetExecutionContext,
    feed: Feed,
    spark: SparkResource,
    config: SalesConfig,
    report: Report,
    tables: list[str],
    days: list[str],
) -> Metadata:
    """Makes and records one attempt. Returns what explains a fault that hit all of it."""
    run, compute = context.run, spark.compute.overridden_by(config.compute)
    attempt = Attempt(
        id=new_token(),
        run_id=run.run_id,
        root_run_id=run.root_run_id or run.run_id,
        owner=Owner.current(run.run_id, spark.time_limit),
        tables=list(map(feed.settings.named, tables)),
        days={day: DayRecord() for day in days},
        start_time=datetime.now(UTC),
        rules_version=fingerprint(feed.settings.rules()),
        forced=config.force,
        max_rejected=feed.settings.rules(config.max_rejected).max_rejected,
        cost_tags=compute.cost_tags,
    )
    load = Load(context, feed, spark, compute, attempt, tables)
    details: Metadata = {}
    feed.attempts.save(attempt, "started")
    try:
        feed.refresh_status(days)
        load.run()
        attempt.end("failed", "The day was left unfinished.", may_pass=True)
        details |= url_metadata(load.outcome.links)
    except INTERRUPTS:
        attempt.end("cancelled", "The run was terminated.")
        feed.attempts.save(attempt, "ended")
        feed.refresh_status(days)
        raise
    except Exception as error:
        status: Status = "cancelled" if isinstance(error, JobCancelled) else "failed"
        attempt.end(status, summary(error), may_pass=may_pass(error))
        trace = traceback.format_exc()
        if isinstance(error, FabricAssetsError):
            trace, attempt.job_url = error.detail, error.links.get("snapshot", attempt.job_url)
            details |= url_metadata(error.links)
        if trace:
            context.log.error(trace)
            details["traceback"] = dg.MetadataValue.text(trace)
    feed.attempts.save(attempt, "ended")
    if attempt.rejects:
        context.log.warning(f"Rejected rows are kept in {attempt.rejects}.")
    for day in days:
        report.day(day, attempt, load.findings.get(day), load.bad_rows.get(day, []))
    return details


def _audit_published(feed: Feed, days: list[str]) -> dict[str, Findings]:
    if not days:
        return {}
    raw, summed = feed.raw.published(), feed.aggregated.published()
    candidates = {
        day: Candidate(raw[day], summed.get(day), sum(file.rows for file in raw[day]))
        for day in days
        if day in raw
    }
    return audit(feed, candidates)


def _check_published(feed: Feed, days: list[str], report: Report) -> None:
    """For a run of the checks alone."""
    if not (report.wants_check(RAW) or report.wants_check(AGGREGATED)):
        return
    findings = _audit_published(feed, days)
    for day in days:
        found = findings.get(day, Findings())
        report.findings(day, found)
        for table in {RAW, AGGREGATED} - found.checks.keys():
            report.check(table, day, f"There is nothing sound in {table} for {day}.", {})
