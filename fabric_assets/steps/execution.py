"""One Dagster step of a dataset: which days need an attempt, the attempt, and its record."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from fabric_assets.dagster_internals import (
    lasting_connections,
    leave_missing,
    tag_run,
)
from fabric_assets.engines.owner import HOST_TAG, Owner, this_host
from fabric_assets.engines.runner import INTERRUPTS
from fabric_assets.errors import (
    FabricAssetsError,
    JobCancelled,
    SettingsError,
    TransientError,
    kind_of,
    summary,
)
from fabric_assets.ids import new_token
from fabric_assets.publish.attempts import (
    Attempt,
    AttemptAction,
    DayRecord,
    Status,
    StoredFile,
)
from fabric_assets.publish.outcomes import (
    DayOutcome,
    Draft,
    Failed,
    Kept,
    Published,
    Verdict,
    Warnings,
    first_violation,
)
from fabric_assets.publish.pipeline import Steps, write_audit_publish
from fabric_assets.publish.restoring import earlier_attempt
from fabric_assets.publish.store import Store
from fabric_assets.steps import sample_runs
from fabric_assets.steps.checks import DayReport, StepReport, endpoint_checks
from fabric_assets.steps.dataset import (
    COMMAND_TAG,
    ENDPOINT_CHECK,
    NO_DAY_CHOSEN,
    Dataset,
    chosen_days,
)
from fabric_assets.steps.due import plan_days
from fabric_assets.steps.events import cause_events, dagster_events, show_status

_NEWEST_DAYS_CHECKED = 31  # by a run of checks that names no day


@dataclass(frozen=True)
class RunOptions:
    """What this run was asked for, beyond its days and assets."""

    action: AttemptAction = "load"
    skip_unchanged: bool = False
    refusal: str | None = None  # why what was asked for cannot be done
    # For its attempt's record.
    settings: dict[str, Any] | None = None
    cost_tags: dict[str, str] = field(default_factory=dict)
    forced: bool = False
    max_rejected: float | None = None


def why_not_restore(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    store: Store,
    number: int | None,
) -> str | None:
    """Says why the attempt with this number cannot be restored, or None if it can.

    It is asked before there is an attempt of the run's own to record.
    """
    if number is None:
        return None
    days = chosen_days(context, dataset)
    if len(days) != 1 or selected_tables(context, dataset) != list(
        dataset.assets,
    ):
        return "restore_attempt takes one day, with all of the dataset's assets selected."
    try:
        earlier_attempt(store, days[0], number)
    except SettingsError as error:
        return str(error)
    return None


def selected_tables(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
) -> list[str]:
    """The names of the dataset's tables that the run is to publish."""
    return [
        name
        for name, key in dataset.assets.items()
        if key in context.selected_asset_keys
    ]


def showing_causes(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    body: Callable[[], Iterator[Any]],
) -> Iterator[Any]:
    """Runs a step's body.

    A fault outside any attempt, such as a 403, gets on the pages too.
    """
    try:
        with lasting_connections(context.instance):
            yield from body()
    except dg.Failure as failure:
        failure.allow_retries &= COMMAND_TAG not in context.run.tags
        raise
    except INTERRUPTS:
        raise
    except Exception as error:
        keys = [
            dataset.assets[table] for table in selected_tables(context, dataset)
        ]
        cause = Failed(
            kind_of(error),
            dataset.timing.as_written(summary(error)),
        )
        yield from cause_events(
            keys,
            dict.fromkeys(chosen_days(context, dataset), cause),
        )
        # Nobody sits out a retry's wait at a terminal.
        if COMMAND_TAG in context.run.tags:
            raise dg.Failure(cause.message, allow_retries=False) from None
        if isinstance(error, FabricAssetsError):
            error.args = (cause.message,)
        raise


def run_step(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    steps: Steps,
    options: RunOptions,
) -> Iterator[Any]:
    """Attempts the days that need it, audits those that stay, and yields Dagster's events.

    A run that selects no table runs only checks, or only `job_status`.
    """
    tag_run(context.instance, context.run.run_id, {HOST_TAG: this_host()})
    store = steps.store
    tables = selected_tables(context, dataset)
    days = chosen_days(context, dataset) or _days_to_check(context, store)
    dead_attempts = store.attempts.close_dead(context.instance)

    reports: dict[str, DayReport] = {}
    traceback = ""
    if tables and options.refusal:
        reports = _refused_days(steps, days, options.refusal)
        if never_run := [day for day in days if day not in reports]:
            leave_missing(context, "refused_run_changed_nothing", never_run)
            days = sorted(reports)
    elif tables:
        reports, traceback = _run_days(
            context,
            dataset,
            steps,
            options,
            days,
            tables,
        )

    # What stays as it is gets the same audit, so that no day is green unchecked.
    if tables:
        unchanged = [
            day for day in reports if isinstance(reports[day].outcome, Kept)
        ]
    else:
        unchanged = days if _wants_checks(context, dataset) else []
    live = steps.audit_published(unchanged) if unchanged else {}
    sound = {
        day: draft
        for day, draft in live.items()
        if not first_violation(draft.audits)
    }

    touched_days = set(days).union(*(attempt.days for attempt in dead_attempts))
    status = store.refresh_status(
        touched_days,
        {"dagster_run_id": context.run.run_id},
    )
    report = StepReport(
        days=days,
        reports=reports,
        live=live,
        status=status,
        tables=tables,
        traceback=traceback,
        live_warnings=_warnings(context, steps, None, sound),
        refusal=options.refusal,
    )

    green = list(filter(None, map(report.sound, reports)))
    _keep_sample_data_apart(context, dataset, green, days=list(reports))
    if tables:
        refreshes_endpoint = bool(green)
    else:
        selected = context.selected_asset_check_keys
        refreshes_endpoint = any(
            check.name == ENDPOINT_CHECK for check in selected
        )
    endpoint = (
        endpoint_checks(context, dataset, store) if refreshes_endpoint else []
    )
    yield from dagster_events(context, dataset, report, endpoint)


def _run_days(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    steps: Steps,
    options: RunOptions,
    days: list[str],
    tables: list[str],
) -> tuple[dict[str, DayReport], str]:
    """Makes one attempt at those of the days that need it.

    Returns a report for every day, and the traceback of a fault that hit the whole attempt.
    """
    settled, refused = plan_days(
        context,
        steps.store,
        days,
        tables,
        action=options.action,
        skip_unchanged=options.skip_unchanged,
    )
    remaining = [day for day in days if day not in settled]
    if not remaining:
        return settled, ""
    attempt = _new_attempt(context, dataset, steps, options, remaining, tables)
    attempted, traceback = _make_attempt(
        context,
        dataset,
        steps,
        attempt,
        refused,
    )
    return settled | attempted, traceback


def _wants_checks(context: dg.AssetExecutionContext, dataset: Dataset) -> bool:
    assets = dataset.assets.values()
    return any(
        check.asset_key in assets for check in context.selected_asset_check_keys
    )


def _keep_sample_data_apart(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    green: list[Draft],
    days: list[str],
) -> None:
    """Marks a run on sample data. A run on real input turns other sample days red."""
    contents = (
        content for draft in green for content in draft.contents.values()
    )
    if any(content.entry.is_sample for content in contents):
        sample_runs.mark(context, dataset)
    elif green or not dataset.timing.uses_sample:
        sample_runs.withdraw(context.instance, dataset, but=days)


def _days_to_check(
    context: dg.AssetExecutionContext,
    store: Store,
) -> list[str]:
    """The newest published days, for a run that names none.

    Only a run of checks may do that.
    """
    if context.selected_asset_keys:
        raise SettingsError(NO_DAY_CHOSEN)
    held = store.published_days()
    return sorted(filter(held.published, held.source))[-_NEWEST_DAYS_CHECKED:]


def _refused_days(
    steps: Steps,
    days: list[str],
    refusal: str,
) -> dict[str, DayReport]:
    """Dagster turns red each day that a failed run leaves out, so sound days are shown as kept.

    Days that never ran get no report.
    """
    return {
        day: DayReport(
            (
                Kept(f"The run changed nothing. {refusal}")
                if state.is_sound
                else Failed("configuration", refusal)
            ),
            None,
        )
        for day, state in steps.store.states(days).items()
        if state.published or state.last or state.has_failed
    }


def _new_attempt(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    steps: Steps,
    options: RunOptions,
    days: list[str],
    tables: list[str],
) -> Attempt:
    run = context.run
    return Attempt(
        id=new_token(),
        run_id=run.run_id,
        root_run_id=run.root_run_id or run.run_id,
        owner=Owner.current(run.run_id, dataset.spark(context).time_limit),
        action=options.action,
        tables=tables,
        days={day: DayRecord() for day in days},
        day_count=len(days),
        start_time=datetime.now(UTC),
        settings_version=steps.store.settings_version,
        settings=options.settings,
        cost_tags=options.cost_tags,
        forced=options.forced,
        max_rejected=options.max_rejected,
    )


def _make_attempt(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    steps: Steps,
    attempt: Attempt,
    refused: Mapping[str, Failed],
) -> tuple[dict[str, DayReport], str]:
    """Runs and records one attempt.

    Also returns the traceback of a fault that hit all of it.
    """
    store = steps.store
    days = list(attempt.days)
    store.attempts.save(attempt, "started")
    try:
        # job_status can catch up afterwards.
        with suppress(TransientError, OSError):
            store.refresh_status(days, attempt.label)
        # Before Spark writes in their folders: they may be someone else's.
        for table in store.tables:
            table.claim()
        outcomes = {**write_audit_publish(steps, attempt, refused), **refused}
    except INTERRUPTS:
        store.attempts.save(
            attempt.stopped("cancelled", "The run was terminated."),
            "ended",
        )
        rows = store.refresh_status(days, attempt.label)
        show_status(context.instance, context.run, dataset, rows)
        raise
    except Exception as error:
        trace = traceback.format_exc()
        if isinstance(error, FabricAssetsError):
            trace = error.detail
            attempt.links = attempt.links | error.links
        if trace:
            context.log.error(trace)
        status: Status = (
            "cancelled" if isinstance(error, JobCancelled) else "failed"
        )
        failure = Failed(
            kind_of(error),
            dataset.timing.as_written(summary(error)),
        )
        ended = attempt.stopped(status, failure.message, failure.kind)
        store.attempts.save(ended, "ended")
        return dict.fromkeys(days, DayReport(failure, ended)), trace

    return _record_outcomes(context, dataset, steps, attempt, outcomes), ""


def _record_outcomes(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    steps: Steps,
    attempt: Attempt,
    outcomes: dict[str, DayOutcome],
) -> dict[str, DayReport]:
    """Ends an attempt in which each day came to its own outcome, and saves its record."""
    attempt.end_time = datetime.now(UTC)
    for day, outcome in outcomes.items():
        if isinstance(outcome, Failed):
            outcomes[day] = replace(
                outcome,
                message=dataset.timing.as_written(outcome.message),
            )
    published = {
        day: outcome
        for day, outcome in outcomes.items()
        if isinstance(outcome, Published)
    }
    warnings = _warnings(context, steps, attempt, published)
    for day, record in attempt.days.items():
        attempt.days[day] = _recorded(
            record,
            outcomes[day],
            warnings.get(day, {}),
        )
    _share_out(attempt)
    steps.store.attempts.save(attempt, "ended")
    if attempt.rejects:
        context.log.warning(f"Rejected rows are kept in {attempt.rejects}.")
    return {
        day: DayReport(outcomes[day], attempt, warnings.get(day, {}))
        for day in attempt.days
    }


def _share_out(attempt: Attempt) -> None:
    """Shares the attempt's cost by the rows that Spark read.

    Without any, days share alike.
    """
    figures = {day: record.figures for day, record in attempt.days.items()}
    rows = {
        d: sum(filter(None, (f.rows, f.rejected, f.filtered)))
        for d, f in figures.items()
    }
    if total := sum(rows.values()):
        for day, record in attempt.days.items():
            record.share = rows[day] / total


def _warnings(
    context: dg.AssetExecutionContext,
    steps: Steps,
    attempt: Attempt | None,
    published: Mapping[str, Draft],
) -> Warnings:
    try:
        return steps.warnings(attempt, published) if published else {}
    except (
        FabricAssetsError,
        OSError,
    ) as error:  # the days are published, and must be recorded so
        context.log.warning(
            f"Could not compare with recent days: {summary(error)}",
        )
        return {}


def _recorded(
    record: DayRecord,
    outcome: DayOutcome,
    warnings: Mapping[str, Verdict],
) -> DayRecord:
    changes: dict[str, Any]
    match outcome:
        case Published(contents=contents, figures=figures):
            first = next(iter(contents.values()))
            changes = {
                "status": "succeeded",
                "figures": figures,
                "source_attempt": first.entry.attempt,
                "settings_version": first.entry.settings_version,
                "facts": first.entry.facts,
                "is_sample": first.entry.is_sample,
                "files": [
                    StoredFile(path=f.path, size=f.size, rows=f.rows)
                    for f in first.files
                ],
                "warnings": {
                    name: text
                    for name, text in warnings.items()
                    if isinstance(text, str)
                },
            }
        case Kept(reason=reason):
            changes = {"status": "kept", "note": reason}
        case Failed(kind=kind, message=message, figures=figures):
            unpublished = figures.model_copy(
                update={"totals": {}, "counts": {}},
            )
            changes = {
                "status": "failed",
                "kind": kind,
                "error": message,
                "figures": unpublished,
                "note": None,
            }
    return record.model_copy(update=changes)
