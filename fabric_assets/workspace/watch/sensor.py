"""One tick of a watched pipeline's sensor.

It has each finished run recorded, and alerts.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import dagster as dg
from pydantic import BaseModel

from fabric_assets.automation.alert_rules import AlertState
from fabric_assets.automation.alerts import deliver
from fabric_assets.automation.channels import Alert
from fabric_assets.automation.runs import causes, will_retry
from fabric_assets.dagster_internals import first_tick_since, is_preview
from fabric_assets.errors import FabricAssetsError, kind_of
from fabric_assets.lakehouse.days import NO_DAY
from fabric_assets.project.schedules import due_times, schedules_in_force
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import find_runs
from fabric_assets.workspace.specs import plain
from fabric_assets.workspace.watch.runs import (
    PIPELINE_TAG,
    RUN_TAG,
    WatchedRun,
    runs_of,
)
from fabric_assets.workspace.workspace import Workspace

# Older runs are history when watching begins.
_FIRST_LOOK_BACK = timedelta(days=1)
_LONGEST_LOOK_BACK = timedelta(days=35)  # for missed runs, after an outage
_MAY_START_LATE = timedelta(hours=1)
_MAY_START_EARLY = timedelta(minutes=5)
_OUTAGE_WORTH_AN_ALERT = timedelta(minutes=30)  # if its cause may pass
_RUNS_LISTED = 100  # Fabric lists only so many that have ended
_LISTINGS_REMEMBERED = 3
_MISSED_TIMES_NAMED = 5


class WatchCursor(BaseModel):
    """What the sensor remembers.

    If it is lost, run keys still have each run recorded once.
    """

    # The ids of runs on Fabric. None before the first look.
    requested: list[str] | None = None
    # Those of them whose recording has not yet ended, oldest first.
    unjudged: list[str] = []
    overdue: list[str] = []  # those that have had an alert for taking too long
    due_checked_until: datetime | None = None
    is_failing: bool = False
    # When a run was due, if none has started since.
    missed_at: datetime | None = None
    blind_since: datetime | None = None  # when Fabric first could not be asked
    has_alerted_blindness: bool = False
    alerts: AlertState = AlertState()


class Watcher:
    """One tick of a watched pipeline's sensor."""

    def __init__(
        self,
        context: dg.SensorEvaluationContext,
        workspace: Workspace,
        step: Step,
    ) -> None:
        self._context = context
        self._workspace = workspace
        self._step = step
        self._now = datetime.now(UTC)
        self._cursor = WatchCursor.model_validate_json(context.cursor or "{}")

    def tick(self) -> dg.SensorResult:
        """Asks for a recording of each newly finished run, and sends the alerts that are due."""
        alerts = list(self._alerts_of_recordings())
        requests: list[dg.RunRequest] = []
        status = "No run has ended since the last look."
        try:
            runs = runs_of(self._workspace.fabric, self._step.name)
        except FabricAssetsError as error:
            alerts += self._alert_of_blindness(error)
            status = f"Fabric could not be asked for its runs. {error}"
            self._context.log.warning(status)
        else:
            self._cursor.blind_since = None
            self._cursor.has_alerted_blindness = False
            requests = self._requests(runs)
            alerts += self._alert_of_missed_runs(runs)
            alerts += self._alerts_of_overdue_runs(runs)

        if not is_preview(self._context):
            deliver(
                self._cursor.alerts,
                alerts,
                self._workspace.alerting,
                self._context.log,
            )
        return dg.SensorResult(
            run_requests=requests,
            skip_reason=None if requests else status,
            cursor=self._cursor.model_dump_json(),
        )

    def _requests(self, runs: list[WatchedRun]) -> list[dg.RunRequest]:
        """A request for each finished run that is not yet recorded. It updates the cursor."""
        cursor = self._cursor
        ended = [run for run in runs if run.end]
        if cursor.requested is None:
            since = self._now - _FIRST_LOOK_BACK
            cursor.requested = [
                run.id for run in ended[:-1] if run.start < since
            ]
        new = [run.id for run in ended if run.id not in cursor.requested]
        # One that is not in this listing is kept a while, in case a page of it was left
        # out.
        remembered = _LISTINGS_REMEMBERED * max(len(ended), _RUNS_LISTED)
        cursor.requested = [*cursor.requested, *new][-remembered:]
        # A request that Dagster lost is made again. Its run key makes that safe.
        lost = [
            run_id
            for run_id in cursor.unjudged
            if self._recording_of(run_id) is None
        ]
        cursor.unjudged += new
        return [
            dg.RunRequest(
                run_key=run_id,
                tags={RUN_TAG: run_id, PIPELINE_TAG: self._step.name},
            )
            for run_id in lost + new
        ]

    def _recording_of(self, run_id: str) -> dg.DagsterRun | None:
        """The latest Dagster run that records this run on Fabric."""
        recordings = find_runs(
            self._context.instance,
            dg.RunsFilter(tags={RUN_TAG: run_id}),
        )
        return recordings[0] if recordings else None

    def _alerts_of_recordings(self) -> Iterator[Alert]:
        """Yields an alert for each run that failed or broke a check, and one on recovery."""
        cursor = self._cursor
        for run_id in list(cursor.unjudged):
            recording = self._recording_of(run_id)
            if (
                recording is None
                or not recording.is_finished
                or will_retry(recording)
            ):
                continue
            cursor.unjudged.remove(run_id)
            page = f"runs/{recording.run_id}"
            if not recording.is_success:
                dataset = replace(self._workspace.dataset, is_daily=False)
                by_day = causes(self._context.instance, recording, dataset)
                cause = by_day.get(
                    NO_DAY,
                    "Its recording was stopped, so it was not checked.",
                )
                yield self._alert("failed", "failed", cause, page)
            elif cursor.is_failing and not cursor.missed_at:
                yield self._alert("recovered", "has recovered", None, page)
            cursor.is_failing = not recording.is_success

    def _alert_of_blindness(self, error: FabricAssetsError) -> Iterator[Alert]:
        """Yields one alert when Fabric cannot be asked, unless that is brief and may pass."""
        cursor = self._cursor
        cursor.blind_since = cursor.blind_since or self._now
        is_brief = self._now - cursor.blind_since < _OUTAGE_WORTH_AN_ALERT
        may_pass = is_brief and kind_of(error) == "transient"
        if not (cursor.has_alerted_blindness or may_pass):
            cursor.has_alerted_blindness = True
            yield self._alert("failed", "cannot be watched", str(error))

    def _alert_of_missed_runs(self, runs: list[WatchedRun]) -> Iterator[Alert]:
        """Yields an alert if a run was due and none came, and no more until one does.

        A due time is met by any run that starts between it and the next.
        """
        cursor = self._cursor
        until = self._now - _MAY_START_LATE
        after = cursor.due_checked_until or until - _FIRST_LOOK_BACK
        due = self._due_times(max(after, until - _LONGEST_LOOK_BACK), until)
        if cursor.due_checked_until is None:
            due = due[-1:]
        cursor.due_checked_until = until

        starts = [run.start + _MAY_START_EARLY for run in runs]
        # The last window is open to any run that has started by now.
        last_window_end = self._now + 2 * _MAY_START_EARLY
        missed = []
        for due_time, next_time in pairwise([*due, last_window_end]):
            if not any(due_time <= start < next_time for start in starts):
                missed.append(due_time)
        if missed and not cursor.missed_at:
            cursor.missed_at = missed[0]
            times = ", ".join(
                f"{time:%F %R}" for time in missed[:_MISSED_TIMES_NAMED]
            )
            yield self._alert(
                "late",
                "did not run",
                f"A run was due at {times} UTC, and none came.",
            )

        if cursor.missed_at and any(
            start >= cursor.missed_at for start in starts
        ):
            cursor.missed_at = None
            cursor.is_failing = True  # until that run is seen to have passed

    def _due_times(self, after: datetime, until: datetime) -> list[datetime]:
        """When runs were due: by the pipeline's own schedules in the folder, or else by `cron`."""
        project = self._workspace.job.project
        schedules = schedules_in_force(
            project.folder.path / self._step.entry.path,
            after,
        )
        if schedules or not project.config.cron:
            return sorted(
                {
                    time
                    for schedule in schedules
                    for time in due_times(schedule, after, until)
                },
            )
        times = []
        zone = self._workspace.timing.timezone
        time = first_tick_since(
            project.config.cron,
            zone,
            after + timedelta(seconds=1),
        )
        while time <= until:
            times.append(time.astimezone(UTC))
            time = first_tick_since(
                project.config.cron,
                zone,
                time + timedelta(seconds=1),
            )
        return times

    def _alerts_of_overdue_runs(
        self,
        runs: list[WatchedRun],
    ) -> Iterator[Alert]:
        limit = self._workspace.target.spark.time_limit
        overdue = [
            run
            for run in runs
            if run.end is None and self._now - run.start > limit
        ]
        for run in overdue:
            if run.id not in self._cursor.overdue:
                cause = (
                    f"Its run of {run.start:%F %R} UTC has been under way for over"
                    f" {limit}."
                )
                yield self._alert("late", "has not ended", cause)
        self._cursor.overdue = [run.id for run in overdue]

    def _alert(
        self,
        kind: str,
        news: str,
        cause: str | None,
        page: str = "automation",
    ) -> Alert:
        """Builds an alert. Its title has the sensor's name, and no text from the user's files."""
        return Alert.model_validate(
            {
                "kind": kind,
                "title": f"{self._workspace.short_name} {plain(self._step.name)} {news}",
                "causes": [cause] if cause else [],
                "link": f"{self._workspace.alerting.dagster_url.rstrip('/')}/{page}",
            },
        )
