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
from fabric_assets.workspace.records import TaskAttempt, WorkspaceRecords, slowest
from fabric_assets.workspace.watch.runs import RUN_TAG, UNREAD_TAG, runs_of
from fabric_assets.workspace.workspace import Workspace

_NIGHTS_SHOWN = 30


@dataclass(frozen=True)
class _Row:
    start: datetime
    day: str
    outcome: str
    seconds: float | None
    seconds_by_step: Mapping[str, float]
    core_seconds: float | None = None


def show_nights(records: WorkspaceRecords, *, on_fabric: bool) -> None:
    """Those of the job's own runs. Only Fabric's core-seconds say anything of cost."""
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
    night: Night, attempts: Sequence[TaskAttempt], *, is_under_way: bool
) -> _Row:
    seconds_by_step: dict[str, float] = {}
    for one in attempts:
        if one.attempt.notebook and one.has_run:
            seconds_by_step |= one.facts.slowest or {
                one.attempt.notebook: one.attempt.seconds or 0
            }
    start = min(one.attempt.start_time for one in attempts)
    ends = [
        one.attempt.end_time for one in attempts if one.attempt.end_time and one.has_run
    ]
    costs = [
        one.attempt.core_seconds
        for one in attempts
        if one.attempt.core_seconds is not None
    ]
    return _Row(
        start,
        night.day,
        "running" if is_under_way else _outcome_of(attempts),
        (
            round((max(ends) - start).total_seconds(), 1)
            if ends and not is_under_way
            else None
        ),
        seconds_by_step,
        round(sum(costs)) if costs else None,
    )


def _outcome_of(attempts: Sequence[TaskAttempt]) -> str:
    """By each step's last attempt, so that one that passed on a retry does not count as failed."""
    last = {
        one.attempt.notebook or f"check of {one.attempt.tables[0]}": one
        for one in attempts
    }
    for status, outcome in [
        ("failed", "failed"),
        ("cancelled", "stopped"),
        ("waited", "not run"),
    ]:
        if names := [name for name, one in last.items() if one.record.status == status]:
            return f"{outcome}: {names[0]}"
    return "succeeded"


def show_watched_nights(workspace: Workspace, step: Step) -> None:
    """Fabric's own list gives the runs.

    Only Dagster's history knows how their checks went.
    """
    rows = []
    with open_instance() as instance:
        for run in reversed(runs_of(workspace.fabric, step.name)[-_NIGHTS_SHOWN:]):
            activities = run.activities(workspace.fabric)
            failed = [one.name for one in activities if one.status == "Failed"]
            if run.has_succeeded:
                outcome = _outcome_of_checks(instance, run.id)
            elif run.status == "Failed":
                outcome = f"failed: {failed[0]}" if failed else "failed"
            else:
                outcome = "stopped" if run.end else "running"
            rows.append(
                _Row(run.start, "", outcome, run.seconds, seconds_by_name(activities))
            )
    if rows:
        _show(f"The last runs of {step.name}, which is watched", rows)
    else:
        out.print(f"Fabric lists no run of {step.name}.")


def _outcome_of_checks(instance: dg.DagsterInstance, run_id: str) -> str:
    recordings = find_runs(instance, dg.RunsFilter(tags={RUN_TAG: run_id}))
    if (
        not (recordings and recordings[0].is_finished)
        or UNREAD_TAG in recordings[0].tags
    ):
        return "completed, not checked"
    return (
        "succeeded" if recordings[0].is_success else "completed, and failed its checks"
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
    filled = {name: cells for name, cells in columns.items() if set(cells) != {None}}
    print_table(list(filled), zip(*filled.values(), strict=True))


def _slowest_of(row: _Row) -> str:
    return ", ".join(
        f"{name} {seconds:g} s"
        for name, seconds in slowest(row.seconds_by_step).items()
    )
