"""Decides what is worth an alert. Each rule notes in the state what it has told."""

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

RETRY_TAG_SECONDS = 2  # Dagster marks a run for retry just after it reports the failure
_LATE = "late"
_TITLES = {RESTATED: "was restated"}
_REMEMBERED_WARNINGS = 500
_CLOCK_MARGIN = timedelta(minutes=5)


class Outgoing(BaseModel):
    alert: Alert
    channels: list[str]
    since: datetime


class Trouble(BaseModel):
    """A day that people have been told about."""

    cause: str
    since: datetime


class State(BaseModel):
    """One dataset's. A sensor keeps it in its cursor, so that an outage of the lakehouse alerts."""

    started: datetime = Field(default_factory=lambda: datetime.now(UTC))
    last_event: int = 0
    waiting: list[str] = []  # failed runs whose backfill goes on
    troubles: dict[str, Trouble] = {}
    deadline_checked: str = ""
    warnings_checked: datetime | None = None
    warned: dict[str, str] = {}  # what each day's last warning of each check was
    outbox: list[Outgoing] = []


def alerted_tag(dataset: AnyDataset) -> str:
    """Marks a run whose step has alerted. It holds the run's id, since a re-execution copies it."""
    return f"fabric-assets/alerted/{dataset.name}"


def _kind(cause: str) -> str:
    """The same fault has other ids and counts each time."""
    return fingerprint([word for word in cause.split() if not any(map(str.isdigit, word))])


@dataclass(frozen=True)
class AlertRules:
    dataset: AnyDataset
    alerting: Alerting
    state: State
    instance: dg.DagsterInstance
    open_store: Callable[[], Records]

    @property
    def _asset_page(self) -> str:
        return self.alerting.link(self.dataset.page)

    def from_records(self, log: Logger) -> list[Alert]:
        unreadable = self.unreadable_tables()
        try:
            return unreadable + self.recoveries() + self.warnings()
        except Exception as error:  # failures matter most when the lakehouse is out of reach
            log.warning(f"Could not look for recovered days and warnings: {summary(error)}")
            return unreadable

    @property
    def _unchecked_since(self) -> datetime:
        return (self.state.warnings_checked or self.state.started) - _CLOCK_MARGIN

    def unreadable_tables(self) -> list[Alert]:
        """The same fault of the SQL endpoint is told once a day."""
        tag, alerts = unreadable_tag(self.dataset), []
        tagged = dg.RunsFilter(tags={tag: "true"}, updated_after=self._unchecked_since)
        for record in self.instance.get_run_records(tagged):
            run = record.dagster_run
            cause = run.tags[f"{tag}-because"]
            told = f"{record.create_timestamp:%F} {_kind(cause)}"
            if told not in self.state.warned:
                self.state.warned[told] = ENDPOINT_CHECK
                title = f"{self.dataset.name} is published, but Fabric's SQL endpoint may lack it"
                link = self.alerting.link(f"runs/{run.run_id}")
                causes = cause.splitlines()
                alerts.append(Alert(kind="unreadable", title=title, causes=causes, link=link))
        return alerts

    def failed_runs(self) -> list[Alert]:
        """From Dagster's runs, once they will not be retried and their backfill is over."""
        state, instance = self.state, self.instance
        # On the first tick, a minute back: a run can fail while the daemon is still starting.
        new = dg.RunStatusChangeRecordsFilter(
            dg.DagsterEventType.RUN_FAILURE,
            after_storage_id=state.last_event or None,
            after_timestamp=None if state.last_event else state.started.timestamp() - 60,
        )
        for record in instance.fetch_run_status_changes(new, limit=200, ascending=True).records:
            if time.time() - record.timestamp < RETRY_TAG_SECONDS:
                break
            state.last_event = record.storage_id
            state.waiting.append(record.run_id)

        active = active_backfills(instance) if state.waiting else []
        groups = defaultdict(list)
        failed, state.waiting = filter(None, map(instance.get_run_by_id, state.waiting)), []
        for run in failed:
            backfill = run.tags.get("dagster/backfill")
            if runs.will_retry(run) or not runs.days_of(instance, run, self.dataset):
                continue
            if run.tags.get(alerted_tag(self.dataset)) == run.run_id:
                self._note_troubles(run)
            elif backfill in active:
                state.waiting.append(run.run_id)
            else:
                groups[f"runs/b/{backfill}" if backfill else f"runs/{run.run_id}"].append(run)

        alerts = []
        for page, group in groups.items():
            causes = {
                d: c for run in group for d, c in runs.causes(instance, run, self.dataset).items()
            }
            attempts = max(runs.attempts_made(instance, run) for run in group)
            alerts += self.failed_days(causes, page, attempts, self._end_of(group[0]))
        return alerts

    def _end_of(self, run: dg.DagsterRun) -> datetime:
        stored = self.instance.get_run_record_by_id(run.run_id)
        return datetime.fromtimestamp((stored and stored.end_time) or time.time(), UTC)

    def _note_troubles(self, run: dg.DagsterRun) -> None:
        """A step that could not reach the lakehouse left no note, and a recovery needs one."""
        ended = self._end_of(run)
        for day, cause in runs.causes(self.instance, run, self.dataset).items():
            self.state.troubles.setdefault(day, Trouble(cause=_kind(cause), since=ended))

    def failed_days(
        self, causes: Mapping[str, str], page: str, attempts: int, when: datetime
    ) -> list[Alert]:
        """A day that fails again for the same cause is no news."""
        troubles = self.state.troubles
        news = {
            d: c for d, c in causes.items() if d not in troubles or troubles[d].cause != _kind(c)
        }
        troubles |= {day: Trouble(cause=_kind(cause), since=when) for day, cause in news.items()}
        if not news:
            return []
        return [
            Alert(
                kind="failed",
                title=self.dataset.headline("failed", sorted(news)),
                days=sorted(filter(None, news)),
                causes=grouped(news),
                attempts=attempts,
                link=self.alerting.link(page),
            )
        ]

    def recoveries(self) -> list[Alert]:
        troubles = self.state.troubles
        failed_at = {day: trouble.since for day, trouble in troubles.items()}
        days = self.open_store().recovered_days(failed_at) if troubles else []
        if not days:
            return []
        for day in days:
            del troubles[day]
        title = self.dataset.headline("recovered", days)
        return [
            Alert(
                kind="recovered", title=title, days=list(filter(None, days)), link=self._asset_page
            )
        ]

    def warnings(self) -> list[Alert]:
        """Of days that were published all the same. The same warning of a day is sent once."""
        state, now = self.state, datetime.now(UTC)
        since = self._unchecked_since
        tagged = dg.RunsFilter(tags={warned_tag(self.dataset): "true"}, updated_after=since)
        warned_runs = {run.run_id: run for run in find_runs(self.instance, tagged)}
        days = {
            d
            for run in warned_runs.values()
            for d in runs.days_of(self.instance, run, self.dataset)
        }
        attempts = self.open_store().attempts_of_runs(warned_runs.keys(), days) if days else []
        latest = {
            (day, check): text
            for attempt in attempts
            for day, record in attempt.days.items()
            for check, text in record.warnings.items()
        }
        news: dict[str, dict[str, str]] = defaultdict(dict)
        for (day, check), text in latest.items():
            if state.warned.get(f"{day} {check}") != fingerprint(text):
                state.warned[f"{day} {check}"] = fingerprint(text)
                news[check][day] = text
        state.warnings_checked = now
        kept = max(_REMEMBERED_WARNINGS, len(latest))
        state.warned = dict(list(state.warned.items())[-kept:])
        return [
            Alert(
                kind="restated" if check == RESTATED else "warning",
                title=self.dataset.headline(_TITLES.get(check, "is unusual"), sorted(causes)),
                days=sorted(filter(None, causes)),
                causes=grouped(causes),
                link=self._asset_page,
            )
            for check, causes in news.items()
        ]

    def lateness(self, timing: Timing, now: datetime) -> list[Alert]:
        """Judged on yesterday's partition, so that backfilling an old day hides nothing."""
        state, yesterday = self.state, now.date() - timedelta(1)
        day = str(yesterday)
        if self.alerting.deadline == "off" or yesterday < timing.start_date:
            return []
        deadline = datetime.combine(now.date(), self.alerting.deadline, now.tzinfo)
        if not state.started <= deadline <= now or state.deadline_checked == day:
            return []
        state.deadline_checked = day
        subject = day if self.dataset.is_daily else NO_DAY
        if subject in state.troubles:
            return []
        try:
            cause = self.open_store().why_late(day, timing)
        except Exception as error:
            cause = f"The lakehouse cannot be read: {summary(error)}"
        if cause is None:
            return []
        state.troubles[subject] = Trouble(cause=_LATE, since=now)
        title = f"{self.dataset.name} is late: {day} was not published by {deadline:%H:%M}"
        return [Alert(kind="late", title=title, days=[day], causes=[cause], link=self._asset_page)]
