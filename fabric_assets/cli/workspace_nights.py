"""The last nights in `status FOLDER`: outcome, duration, the slowest steps and their cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import dagster as dg

from fabric_assets.cli.output import out, print_table
from fabric_assets.cli.project import open_instance
from fabric_assets.engines.fabric.activity_runs import seconds_by_name
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import find_runs
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.records import (
    TaskAttempt,
    WorkspaceRecords,
    slowest,
)
from fabric_assets.workspace.watch.runs import RUN_TAG, UNREAD_TAG, runs_of
from fabric_assets.workspace.workspace import Workspace

_NIGHTS_SHOWN = 30
# By an attempt's status, the worst first.
_BAD_OUTCOMES = {
    "failed": "failed",
    "cancelled": "stopped",
    "waited": "not run",
}


@dataclass(frozen=True)
class _Row:
    start: datetime
    day: str
    outcome: str
    seconds: float | None
    seconds_by_step: Mapping[str, float]
    core_seconds: float | None = None


def show_nights(records: WorkspaceRecords, *, on_fabric: bool) -> None:
    """Prints the last nights that the job itself ran.

    Core-seconds are shown only on Fabric, where they say something of cost.
    """
    open_night = records.nights.open()
    rows = [
        _row_of_night(night, attempts, is_under_way=night == open_night)
        for night, attempts in records.last_nights(_NIGHTS_SHOWN)
        if attempts
    ]
    if not on_fabric:
        rows = [replace(row, core_seconds=None) for row in rows]
    if rows:
        _show("The last nights", rows)


def _row_of_night(
    night: Night,
    attempts: Sequence[TaskAttempt],
    *,
    is_under_way: bool,
) -> _Row:
    seconds_by_step: dict[str, float] = {}
    for entry in attempts:
        if entry.attempt.notebook and entry.has_run:
            seconds_by_step |= entry.facts.slowest or {
                entry.attempt.notebook: entry.attempt.seconds or 0,
            }
    start = min(entry.attempt.start_time for entry in attempts)
    ends = [
        entry.attempt.end_time
        for entry in attempts
        if entry.attempt.end_time and entry.has_run
    ]
    seconds = None
    if ends and not is_under_way:
        seconds = round((max(ends) - start).total_seconds(), 1)
    costs = [
        entry.attempt.core_seconds
        for entry in attempts
        if entry.attempt.core_seconds is not None
    ]
    return _Row(
        start=start,
        day=night.day,
        outcome="running" if is_under_way else _outcome_of(attempts),
        seconds=seconds,
        seconds_by_step=seconds_by_step,
        core_seconds=round(sum(costs)) if costs else None,
    )


def _outcome_of(attempts: Sequence[TaskAttempt]) -> str:
    """A night's outcome, such as "failed: Silver".

    Only each step's last attempt counts, so one that passed on a retry has not failed.
    """
    last = {
        entry.attempt.notebook or f"check of {entry.attempt.tables[0]}": entry
        for entry in attempts
    }
    for status, outcome in _BAD_OUTCOMES.items():
        names = [
            name
            for name, entry in last.items()
            if entry.record.status == status
        ]
        if names:
            return f"{outcome}: {names[0]}"
    return "succeeded"


def show_watched_nights(workspace: Workspace, step: Step) -> None:
    """Prints the last runs of a watched pipeline.

    Fabric's own list gives the runs. Only Dagster's history knows how their checks went.
    """
    rows = []
    with open_instance() as instance:
        for run in reversed(
            runs_of(workspace.fabric, step.name)[-_NIGHTS_SHOWN:],
        ):
            activities = run.activities(workspace.fabric)
            failed = [
                activity.name
                for activity in activities
                if activity.status == "Failed"
            ]
            if run.has_succeeded:
                outcome = _outcome_of_checks(instance, run.id)
            elif run.status == "Failed":
                outcome = f"failed: {failed[0]}" if failed else "failed"
            else:
                outcome = "stopped" if run.end else "running"
            rows.append(
                _Row(
                    run.start,
                    "",
                    outcome,
                    run.seconds,
                    seconds_by_name(activities),
                ),
            )
    if rows:
        _show(f"The last runs of {step.name}, which is watched", rows)
    else:
        out.print(f"Fabric lists no run of {step.name}.")


def _outcome_of_checks(instance: dg.DagsterInstance, run_id: str) -> str:
    """The outcome of a completed Fabric run, by the Dagster run that recorded it."""
    recordings = find_runs(instance, dg.RunsFilter(tags={RUN_TAG: run_id}))
    latest = recordings[0] if recordings else None
    if latest is None or not latest.is_finished or UNREAD_TAG in latest.tags:
        return "completed, not checked"
    return (
        "succeeded" if latest.is_success else "completed, and failed its checks"
    )


def _show(title: str, rows: Sequence[_Row]) -> None:
    out.print(f"\n{title}", style="bold")
    columns: dict[str, list[object]] = {
        "Started (UTC)": [f"{row.start:%F %R}" for row in rows],
        "Day": [row.day or None for row in rows],
        "Outcome": [row.outcome for row in rows],
        "Seconds": [row.seconds for row in rows],
        "Core-seconds": [row.core_seconds for row in rows],
        "Slowest": [_slowest_of(row) or None for row in rows],
    }
    filled = {
        name: cells for name, cells in columns.items() if set(cells) != {None}
    }
    print_table(list(filled), zip(*filled.values(), strict=True))


def _slowest_of(row: _Row) -> str:
    return ", ".join(
        f"{name} {seconds:g} s"
        for name, seconds in slowest(row.seconds_by_step).items()
    )
