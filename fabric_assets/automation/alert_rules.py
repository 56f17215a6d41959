"""Decides what is worth an alert. Each rule notes in the state what it has sent."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from logging import Logger

import dagster as dg
from pydantic import BaseModel, Field

from fabric_assets.automation import runs
from fabric_assets.automation.channels import Alert
from fabric_assets.config import Alerting, Timing
from fabric_assets.dagster_internals import active_backfills
from fabric_assets.errors import summary
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.days import NO_DAY, grouped
from fabric_assets.publish.records import Records
from fabric_assets.steps.dataset import (
    ENDPOINT_CHECK,
    RESTATED,
    AnyDataset,
    find_runs,
    unreadable_tag,
    warned_tag,
)

# Dagster marks a run for retry just after it reports the failure.
RETRY_TAG_SECONDS = 2
_LATE = "late"
_TITLES = {RESTATED: "was restated"}
_REMEMBERED_WARNINGS = 500
_CLOCK_MARGIN = timedelta(minutes=5)
_FAILURES_READ_IN_A_TICK = 200
# The first tick looks so far back, since a run can fail while the daemon is still
# starting.
_FIRST_LOOK_BACK_SECONDS = 60


class Outgoing(BaseModel):
    """An alert that is still to be sent by these channels."""

    alert: Alert
    channels: list[str]
    since: datetime


class AlertedDay(BaseModel):
    """A day whose failure or lateness was alerted, and that has not yet recovered."""

    cause: str
    since: datetime


class AlertState(BaseModel):
    """What one dataset's alerts remember between ticks.

    A sensor keeps it in its cursor, so that an outage of the lakehouse alerts too.
    """

    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    last_event: int = 0
    waiting: list[str] = []  # failed runs whose backfill goes on
    troubles: dict[str, AlertedDay] = {}
    deadline_checked: str = ""
    warnings_checked: datetime | None = None
    # What each day's last warning of each check was.
    warned: dict[str, str] = {}
    outbox: list[Outgoing] = []


def alerted_tag(dataset: AnyDataset) -> str:
    """The tag that marks a run whose step has alerted by itself.

    Its value is the run's id, since a re-execution copies the tags.
    """
    return f"fabric-assets/alerted/{dataset.name}"


def _kind(cause: str) -> str:
    """A hash of a cause's words that have no digits.

    The same fault has other ids and counts each time, and so gets the same hash.
    """
    words = [word for word in cause.split() if not any(map(str.isdigit, word))]
    return fingerprint(words)


@dataclass(frozen=True)
class AlertRules:
    """The rules for one dataset.

    Each gives the alerts that are news, and updates `state`.
    """

    dataset: AnyDataset
    alerting: Alerting
    state: AlertState
    instance: dg.DagsterInstance
    open_store: Callable[[], Records]

    @property
    def _asset_page(self) -> str:
        return self.alerting.link(self.dataset.page)

    def from_records(self, log: Logger) -> list[Alert]:
        """All alerts but those of failures and lateness."""
        unreadable = self.unreadable_tables()
        try:
            return unreadable + self.recoveries() + self.warnings()
        except Exception as error:
            # Failures matter most when the lakehouse is out of reach.
            log.warning(
                f"Could not look for recovered days and warnings: {summary(error)}",
            )
            return unreadable

    @property
    def _unchecked_since(self) -> datetime:
        return (
            self.state.warnings_checked or self.state.started
        ) - _CLOCK_MARGIN

    def unreadable_tables(self) -> list[Alert]:
        """Alerts for tables that the SQL endpoint did not read.

        One fault is sent once a day.
        """
        tag = unreadable_tag(self.dataset)
        tagged = dg.RunsFilter(
            tags={tag: "true"},
            updated_after=self._unchecked_since,
        )
        alerts = []
        for record in self.instance.get_run_records(tagged):
            run = record.dagster_run
            cause = run.tags[f"{tag}-because"]
            day_and_fault = f"{record.create_timestamp:%F} {_kind(cause)}"
            if day_and_fault in self.state.warned:
                continue
            self.state.warned[day_and_fault] = ENDPOINT_CHECK
            alert = Alert(
                kind="unreadable",
                title=(
                    f"{self.dataset.name} is published, but Fabric's SQL endpoint may"
                    " lack it"
                ),
                causes=cause.splitlines(),
                link=self.alerting.link(f"runs/{run.run_id}"),
            )
            alerts.append(alert)
        return alerts

    def failed_runs(self) -> list[Alert]:
        """Alerts for Dagster's failed runs, once they will not be retried.

        The runs of a backfill share one alert, when the backfill is over.
        """
        self._collect_new_failures()
        alerts = []
        for page, failed in self._ended_runs_by_page().items():
            causes: dict[str, str] = {}
            for run in failed:
                causes |= runs.causes(self.instance, run, self.dataset)
            attempts = max(
                runs.attempts_made(self.instance, run) for run in failed
            )
            alerts += self.failed_days(
                causes,
                page,
                attempts,
                self._end_of(failed[0]),
            )
        return alerts

    def _collect_new_failures(self) -> None:
        """Adds the runs that have failed since the last tick to `state.waiting`."""
        state = self.state
        earliest = None
        if not state.last_event:
            earliest = state.started.timestamp() - _FIRST_LOOK_BACK_SECONDS
        new_failures = dg.RunStatusChangeRecordsFilter(
            dg.DagsterEventType.RUN_FAILURE,
            after_storage_id=state.last_event or None,
            after_timestamp=earliest,
        )
        changes = self.instance.fetch_run_status_changes(
            new_failures,
            limit=_FAILURES_READ_IN_A_TICK,
            ascending=True,
        )
        for record in changes.records:
            if time.time() - record.timestamp < RETRY_TAG_SECONDS:
                break
            state.last_event = record.storage_id
            state.waiting.append(record.run_id)

    def _ended_runs_by_page(self) -> dict[str, list[dg.DagsterRun]]:
        """Takes out of `state.waiting` the runs to alert for, by their page in Dagster."""
        run_ids = self.state.waiting
        active = active_backfills(self.instance) if run_ids else []
        self.state.waiting = []
        by_page = defaultdict(list)
        for run in filter(None, map(self.instance.get_run_by_id, run_ids)):
            if runs.will_retry(run) or not runs.days_of(
                self.instance,
                run,
                self.dataset,
            ):
                continue
            backfill = run.tags.get("dagster/backfill")
            if run.tags.get(alerted_tag(self.dataset)) == run.run_id:
                self._note_troubles(run)
            elif backfill in active:
                self.state.waiting.append(run.run_id)
            elif backfill:
                by_page[f"runs/b/{backfill}"].append(run)
            else:
                by_page[f"runs/{run.run_id}"].append(run)
        return by_page

    def _end_of(self, run: dg.DagsterRun) -> datetime:
        stored = self.instance.get_run_record_by_id(run.run_id)
        return datetime.fromtimestamp(
            (stored and stored.end_time) or time.time(),
            UTC,
        )

    def _note_troubles(self, run: dg.DagsterRun) -> None:
        """Notes the days of a run whose step has alerted, so that their recovery alerts too.

        The step notes them itself, unless it could not reach the lakehouse.
        """
        ended = self._end_of(run)
        for day, cause in runs.causes(self.instance, run, self.dataset).items():
            self.state.troubles.setdefault(
                day,
                AlertedDay(cause=_kind(cause), since=ended),
            )

    def failed_days(
        self,
        causes: Mapping[str, str],
        page: str,
        attempts: int,
        when: datetime,
    ) -> list[Alert]:
        """One alert for these days, but for those that failed for the same cause before."""
        news = {}
        for day, cause in causes.items():
            earlier = self.state.troubles.get(day)
            if not earlier or earlier.cause != _kind(cause):
                news[day] = cause
                self.state.troubles[day] = AlertedDay(
                    cause=_kind(cause),
                    since=when,
                )
        if not news:
            return []
        alert = Alert(
            kind="failed",
            title=self.dataset.headline("failed", sorted(news)),
            days=sorted(filter(None, news)),
            causes=grouped(news),
            attempts=attempts,
            link=self.alerting.link(page),
        )
        return [alert]

    def recoveries(self) -> list[Alert]:
        """One alert for the days that were published since their failure was alerted."""
        if not self.state.troubles:
            return []
        failed_at = {
            day: trouble.since for day, trouble in self.state.troubles.items()
        }
        days = self.open_store().recovered_days(failed_at)
        if not days:
            return []
        for day in days:
            del self.state.troubles[day]
        alert = Alert(
            kind="recovered",
            title=self.dataset.headline("recovered", days),
            days=list(filter(None, days)),
            link=self._asset_page,
        )
        return [alert]

    def warnings(self) -> list[Alert]:
        """An alert for each check that has warned about published days.

        The same warning about a day is sent once.
        """
        state = self.state
        now = datetime.now(UTC)
        latest = self._latest_warnings()
        news_by_check: dict[str, dict[str, str]] = defaultdict(dict)
        for (day, check), text in latest.items():
            key = f"{day} {check}"
            if state.warned.get(key) != fingerprint(text):
                state.warned[key] = fingerprint(text)
                news_by_check[check][day] = text
        state.warnings_checked = now

        remembered = max(_REMEMBERED_WARNINGS, len(latest))
        state.warned = dict(list(state.warned.items())[-remembered:])
        return [
            Alert(
                kind="restated" if check == RESTATED else "warning",
                title=self.dataset.headline(
                    _TITLES.get(check, "is unusual"),
                    sorted(causes),
                ),
                days=sorted(filter(None, causes)),
                causes=grouped(causes),
                link=self._asset_page,
            )
            for check, causes in news_by_check.items()
        ]

    def _latest_warnings(self) -> dict[tuple[str, str], str]:
        """The text of each warning since the last look, by its day and check."""
        tagged = dg.RunsFilter(
            tags={warned_tag(self.dataset): "true"},
            updated_after=self._unchecked_since,
        )
        run_ids = set()
        days = set()
        for run in find_runs(self.instance, tagged):
            run_ids.add(run.run_id)
            days.update(runs.days_of(self.instance, run, self.dataset))
        if not days:
            return {}
        return {
            (day, check): text
            for attempt in self.open_store().attempts_of_runs(run_ids, days)
            for day, record in attempt.days.items()
            for check, text in record.warnings.items()
        }

    def lateness(self, timing: Timing, now: datetime) -> list[Alert]:
        """An alert if yesterday was not published by today's deadline.

        Only yesterday's partition counts, so that backfilling an old day hides nothing.
        """
        state = self.state
        yesterday = now.date() - timedelta(days=1)
        day = str(yesterday)
        if self.alerting.deadline == "off" or yesterday < timing.start_date:
            return []
        deadline = datetime.combine(
            now.date(),
            self.alerting.deadline,
            now.tzinfo,
        )
        passed_while_watching = state.started <= deadline <= now
        if not passed_while_watching or state.deadline_checked == day:
            return []
        state.deadline_checked = day

        subject = day if self.dataset.is_daily else NO_DAY
        if subject in state.troubles:
            return []  # its failure was alerted already
        try:
            cause = self.open_store().why_late(day, timing)
        except Exception as error:
            cause = f"The lakehouse cannot be read: {summary(error)}"
        if cause is None:
            return []
        state.troubles[subject] = AlertedDay(cause=_LATE, since=now)
        alert = Alert(
            kind="late",
            title=(
                f"{self.dataset.name} is late: {day} was not published by"
                f" {deadline:%H:%M}"
            ),
            days=[day],
            causes=[cause],
            link=self._asset_page,
        )
        return [alert]
