"""Whether a day needs work, for automation that may ask and for a step that was asked."""

import dagster as dg

from fabric_assets.publish.attempts import AttemptAction
from fabric_assets.publish.outcomes import (
    DayOutcome,
    Failed,
    Kept,
)
from fabric_assets.publish.store import DayState, Store
from fabric_assets.steps.checks import DayReport
from fabric_assets.steps.restores import STAYS_RESTORED, later_restores

_AUTOMATION_TAGS = (
    "dagster/sensor_name",
    "dagster/schedule_name",
    "dagster/auto_materialize",
)
_EDITED = (
    "Another tool has edited the day's rows, and automation never undoes that, so they"
    " no longer follow their input. Materialise it yourself to replace them."
)


def is_due(
    state: DayState,
    settings_version: str | None,
    instance: dg.DagsterInstance,
) -> bool:
    """Whether automation should run the day.

    A day is due until its present input has been published, kept, or judged bad.
    """
    attempt = state.last_attempt
    last = state.last
    if attempt is None or last is None:
        return not state.is_current
    # Perhaps from the command line, which may have no run here.
    if last.status == "running":
        return not (attempt.owner and attempt.owner.is_alive(instance))
    same_input = last.input_version == state.input.version
    # Someone meant to stop it, but not to leave tables disagreeing.
    if last.status == "cancelled":
        return state.is_half_published or not (same_input or state.is_current)
    if last.status == "failed" and last.kind == "data":
        return not (same_input and attempt.settings_version == settings_version)
    return last.status == "failed" or not state.is_current


def is_automatic(run: dg.DagsterRun, *, skip_unchanged: bool) -> bool:
    """Whether automation asked for the run, or a person asked it to act likewise."""
    return skip_unchanged or any(tag in run.tags for tag in _AUTOMATION_TAGS)


def plan_days(
    context: dg.AssetExecutionContext,
    store: Store,
    days: list[str],
    tables: list[str],
    *,
    action: AttemptAction,
    skip_unchanged: bool,
) -> tuple[dict[str, DayReport], dict[str, Failed]]:
    """The days that need no new attempt, and those that must fail without a try."""
    restores = later_restores(
        context,
        store.attempts,
        store.published_days().source,
        days,
    )
    restored = {
        day: DayReport(STAYS_RESTORED, restore)
        for day, restore in restores.items()
    }
    if action != "load":
        return restored, {}
    others = [day for day in days if day not in restored]
    done, refused = _plan_load(
        context,
        store,
        others,
        tables,
        skip_unchanged=skip_unchanged,
    )
    return restored | done, refused


def _plan_load(
    context: dg.AssetExecutionContext,
    store: Store,
    days: list[str],
    tables: list[str],
    *,
    skip_unchanged: bool,
) -> tuple[dict[str, DayReport], dict[str, Failed]]:
    run = context.run
    parent = (
        context.instance.get_run_by_id(run.parent_run_id)
        if run.parent_run_id
        else None
    )
    resumes = context.retry_number > 0 or (
        parent is not None and not parent.is_success
    )
    automatic = is_automatic(run, skip_unchanged=skip_unchanged)
    if not days or not (resumes or automatic):
        return {}, {}

    done = {}
    refused = {}
    for day, state in store.states(days).items():
        if outcome := _settled(
            state,
            run,
            store,
            tables,
            skip_unchanged=skip_unchanged,
        ):
            done[day] = DayReport(outcome, state.last_attempt)
        elif automatic and state.edited and state.published:
            refused[day] = Failed("data", _EDITED)
    return done, refused


def _settled(
    state: DayState,
    run: dg.DagsterRun,
    store: Store,
    tables: list[str],
    *,
    skip_unchanged: bool,
) -> DayOutcome | None:
    """The outcome that the day's input already has, if another attempt would repeat it."""
    attempt = state.last_attempt
    record = state.last
    if not attempt or not record or record.input_version != state.input.version:
        return None

    is_this_run = attempt.run_id == run.run_id
    if record.status == "failed" and record.kind != "transient" and is_this_run:
        return Failed(record.kind or "data", record.error or "", record.figures)

    is_done = record.status in ("succeeded", "kept") and state.is_current
    if not is_done or set(state.behind).intersection(tables):
        return None
    if not (state.input.is_tracked or is_this_run):
        return None

    is_ours = attempt.root_run_id == (run.root_run_id or run.run_id)
    if is_ours and attempt.settings_version == store.settings_version:
        return Kept("An earlier try of this run published it.")
    return Kept("Its input has not changed.") if skip_unchanged else None
