"""A workspace's attempts, from which the state of each notebook and table is derived."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from fabric_assets.config import Timing
from fabric_assets.dagster_internals import first_tick_since
from fabric_assets.engines.owner import Runs
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.days import NO_DAY
from fabric_assets.lakehouse.files import STATE
from fabric_assets.publish import job_status
from fabric_assets.publish.attempts import Attempt, Attempts, DayRecord
from fabric_assets.publish.records import Records
from fabric_assets.workspace.changes import Change
from fabric_assets.workspace.nights import Night, Nights
from fabric_assets.workspace.tables import Version
from fabric_assets.workspace.tasks import NotebookTask

_THREADS = 8
_SLOWEST_KEPT = 3


def slowest(seconds: Mapping[str, float]) -> dict[str, float]:
    """The few that took longest, the slowest first."""
    longest = Counter(seconds).most_common(_SLOWEST_KEPT)
    return {name: round(taken, 1) for name, taken in longest}


class PipelineProgress(BaseModel):
    """How far a pipeline came before it failed, so that it can go on from there."""

    at: datetime
    # Of what succeeded, by its place in the run.
    outputs: dict[str, dict[str, Any]] = {}
    parameters: str = ""  # a fingerprint of those that the run was given
    # False once an activity has appended and then failed, or a failed one's input was
    # replaced.
    is_resumable: bool = True


class AttemptFacts(BaseModel):
    """What a workspace adds to an attempt's record."""

    night: int | None = None
    takes_day: bool | None = None  # whether the notebook was given the day
    before: dict[str, Version] = {}  # its tables, when it began
    changes: list[Change] | None = None  # None if it died
    was_interrupted: bool = False
    may_have_appended_unseen: bool = False
    # An interrupted one, whose changes it undid first.
    restored_attempt: str | None = None
    # Each table's latest numbers of rows, oldest first.
    counts: dict[str, list[int]] = {}
    # By table: all of them, or those written for the day.
    rows: dict[str, int] = {}
    unwritten: dict[str, str] = {}  # by table: what its check `written` said
    progress: PipelineProgress | None = None
    # Of a pipeline: the seconds of its slowest activities.
    slowest: dict[str, float] = {}
    checked: Version | None = None  # of a check: the version that it judged


@dataclass(frozen=True)
class TaskAttempt:
    """An attempt of one task, which has just one day."""

    attempt: Attempt

    @property
    def day(self) -> str:
        return next(iter(self.attempt.days))

    @property
    def record(self) -> DayRecord:
        return self.attempt.days[self.day]

    @property
    def facts(self) -> AttemptFacts:
        return AttemptFacts.model_validate(self.record.facts)

    @property
    def has_succeeded(self) -> bool:
        return self.record.status == "succeeded"

    @property
    def has_run(self) -> bool:
        return self.record.status != "waited"

    @property
    def took_day(self) -> bool:
        return bool(self.record.facts.get("takes_day", self.day))

    @property
    def has_died(self) -> bool:
        """Whether its process was killed, so that only its beginning was recorded."""
        facts = self.record.facts
        return (
            "before" in facts
            and facts.get("changes") is None
            and self.record.status != "running"
        )


@dataclass(frozen=True)
class WorkspaceRecords(Records):
    """Reads and writes a workspace's nights, and the attempts of its tasks."""

    # Of the workspace's job.
    tasks: Sequence[NotebookTask] = field(default=(), compare=False)
    cron: str | None = None

    @property
    def nights(self) -> Nights:
        return Nights(
            self.lakehouse,
            f"{STATE}/{self.prefix}nights/{self.own_folder}",
        )

    def attempts(self, task: NotebookTask) -> Attempts:
        return self.attempts_of(task.key)

    def stored_keys(self) -> list[str]:
        """The keys of all tasks that have attempts in this lakehouse, whichever job they are in."""
        folders, _ = self.lakehouse.children(f"{STATE}/{self.prefix}attempts")
        names = (folder.rpartition("/")[2] for folder in folders)
        return [name for name in names if name.startswith("workspace-")]

    def newest_first(
        self,
        task: NotebookTask,
        day: str | None = None,
    ) -> Iterator[TaskAttempt]:
        return map(TaskAttempt, self.attempts(task).newest_first(day))

    def last(self, task: NotebookTask, day: str) -> TaskAttempt | None:
        """The attempt that gives a task its state.

        One that takes the day has a state for each.
        """
        if not task.takes_day:
            return next(self.newest_first(task), None)
        return next(
            (entry for entry in self.newest_first(task, day) if entry.took_day),
            None,
        )

    def last_run(self, task: NotebookTask) -> TaskAttempt | None:
        """The latest attempt at any day that did more than wait."""
        return next(
            (entry for entry in self.newest_first(task) if entry.has_run),
            None,
        )

    def states(self, task: NotebookTask) -> list[TaskAttempt]:
        """The last attempt at each day, or else the last of all."""
        if not task.takes_day:
            return list(filter(None, [self.last(task, NO_DAY)]))
        attempts = map(TaskAttempt, self.attempts(task).last_of_each_day())
        return sorted(
            (entry for entry in attempts if entry.took_day),
            key=lambda entry: entry.day,
        )

    def red_states(self, task: NotebookTask) -> list[TaskAttempt]:
        return [state for state in self.states(task) if not state.has_succeeded]

    def has_ever_succeeded(self, task: NotebookTask) -> bool:
        return any(entry.has_succeeded for entry in self.newest_first(task))

    def new_attempt(
        self,
        task: NotebookTask,
        night: Night,
        attempt_id: str,
        facts: AttemptFacts,
    ) -> Attempt:
        """A running attempt of a task in this night. It is not yet stored."""
        day = night.day
        facts = facts.model_copy(
            update={"night": night.number, "takes_day": task.takes_day},
        )
        has_tables = task.tables and not task.is_check
        return Attempt(
            id=attempt_id,
            run_id=night.run_id,
            root_run_id=night.root_run_id,
            action="check" if task.is_check else "load",
            notebook=None if task.is_check else task.name,
            number=self.attempts(task).count(day) + 1,
            tables=list(task.tables) if has_tables else [task.name],
            days={day: DayRecord(facts=facts.model_dump(mode="json"))},
            day_count=1,
            start_time=datetime.now(UTC),
        )

    def note_check(
        self,
        task: NotebookTask,
        night: Night,
        facts: AttemptFacts,
        fault: str | None,
        warnings: dict[str, str],
    ) -> None:
        """Records a check's verdict, which passed if there is no fault."""
        attempt = self.new_attempt(task, night, new_token(), facts)
        record = attempt.days[night.day]
        record.status = "failed" if fault else "succeeded"
        record.error = fault
        record.kind = "data" if fault else None
        record.warnings = warnings
        attempt.end_time = datetime.now(UTC)
        self.attempts(task).file(attempt, "ended")

    def note_waiting(
        self,
        task: NotebookTask,
        night: Night,
        reason: str,
    ) -> None:
        """Records that a task was due and did not run, unless that would hide its own failure."""
        state = self.last(task, night.day)
        if state and state.has_run and not state.has_succeeded:
            return
        # The id is the night's, so that two processes that close one night record this
        # once.
        attempt = self.new_attempt(
            task,
            night,
            f"{night.token}-{task.key[-8:]}",
            AttemptFacts(),
        )
        self.attempts(task).file(attempt.stopped("waited", reason), "closed")

    def since(self, task: NotebookTask, night: Night) -> Iterator[TaskAttempt]:
        """A task's attempts in this night and in later ones, newest first."""
        for entry in self.newest_first(task):
            if entry.attempt.id < night.token:
                return
            yield entry

    def is_settled(self, night: Night) -> bool:
        """Whether all that a night was to do has succeeded, then or since."""
        return all(
            self._has_succeeded_since(task, night) for task in night.planned
        )

    def _has_succeeded_since(self, task: NotebookTask, night: Night) -> bool:
        for entry in self.since(task, night):
            is_for_its_day = entry.day == night.day or not task.takes_day
            if entry.has_succeeded and is_for_its_day:
                return True
        return False

    def close(self, night: Night, instance: Runs | None) -> None:
        """Ends a night whose run is over.

        What it was to do and did not is left waiting.
        """
        for task in night.planned:
            self.attempts(task).close_dead(instance)
        begun = {task for task in night.planned if any(self.since(task, night))}
        touched = {
            table
            for task in begun
            if not task.is_check
            for table in task.tables
        }
        for task in set(night.planned) - begun:
            # A day that is appended already cannot be run again, so it would wait for
            # ever.
            is_untouched = touched.isdisjoint(task.tables)
            if not (is_untouched and self._has_appended(task, night.day)):
                reason = "Something before it failed, or the run was stopped."
                self.note_waiting(task, night, reason)
        try:
            self._show_in_job_status(night)
        finally:
            self.nights.end(night)

    def _has_appended(self, task: NotebookTask, day: str) -> bool:
        """Whether the task's last attempt at this day succeeded and appended rows."""
        last = next(self.newest_first(task, day), None) if day else None
        if not (last and last.has_succeeded):
            return False
        return any(change.appended for change in last.facts.changes or ())

    def _show_in_job_status(self, night: Night) -> None:
        """Writes the attempts of this night and the one before to the table job_status."""
        tasks = {
            task.key: task for task in (*self.tasks, *night.planned)
        }.values()
        # A night whose own turn at job_status failed is caught up with by the next.
        start = self.nights.get(night.number - 1) or night
        attempts = self._attempts_since(tasks, start)
        days = {day for attempt in attempts for day in attempt.days}
        if attempts:
            shared = self.attempts_of(None)
            label = {"dagster_run_id": night.run_id}
            job_status.refresh(
                self.status,
                lambda _: attempts,
                shared,
                days,
                label,
            )

    def _attempts_since(
        self,
        tasks: Iterable[NotebookTask],
        night: Night,
    ) -> list[Attempt]:
        with ThreadPoolExecutor(_THREADS) as pool:
            by_task = pool.map(
                lambda task: list(self.since(task, night)),
                tasks,
            )
            attempts = [
                entry.attempt for of_task in by_task for entry in of_task
            ]
        return sorted(attempts, key=lambda attempt: attempt.id)

    def upgrade(self, *, take_over: bool = False) -> None:
        """Earlier releases' attempts are read as they are."""

    def attempts_of_runs(
        self,
        run_ids: Collection[str],
        days: Collection[str],
    ) -> list[Attempt]:
        nights = self.nights.of_runs(run_ids)
        attempts = self._attempts_since(self.tasks, nights[0]) if nights else []
        return [attempt for attempt in attempts if attempt.run_id in run_ids]

    def last_nights(self, count: int) -> list[tuple[Night, list[TaskAttempt]]]:
        """The latest nights with their attempts, newest first."""
        last, _ = self.nights.last_number()
        with ThreadPoolExecutor(_THREADS) as pool:
            stored = pool.map(
                self.nights.get,
                range(last, max(0, last - count), -1),
            )
            nights = list(filter(None, stored))
        tasks = {
            task.key: task for night in nights for task in night.planned
        }.values()
        attempts = self._attempts_since(tasks, nights[-1]) if nights else []
        by_run = defaultdict(list)
        for attempt in attempts:
            by_run[attempt.run_id].append(TaskAttempt(attempt))
        return [(night, by_run[night.run_id]) for night in nights]

    def running_attempts(self) -> list[Attempt]:
        night = self.nights.open()
        tasks = night.planned if night else ()
        return [
            attempt
            for task in tasks
            for attempt in self.attempts(task).unfinished()
        ]

    def close_dead_attempts(self, instance: Runs | None) -> int:
        """Closes the open night if its run is gone. Returns how many attempts were running."""
        night = self.nights.open()
        if night is None or night.is_alive(instance):
            return 0
        running = len(self.running_attempts())
        self.close(night, instance)
        return running

    def recovered_days(self, failed_at: Mapping[str, datetime]) -> list[str]:
        """The failed days for which something has run since, and for which all is now green."""
        recovered = []
        for day, failure_time in failed_at.items():
            states = list(
                filter(None, (self.last(task, day) for task in self.tasks)),
            )
            has_run_since = any(
                state.attempt.start_time > failure_time for state in states
            )
            if has_run_since and all(state.has_succeeded for state in states):
                recovered.append(day)
        return sorted(recovered)

    def why_late(self, day: str, timing: Timing) -> str | None:
        """Names a notebook that has not succeeded since it was due, or returns None.

        It was due at the schedule's first tick in the last 24 hours.
        """
        now = timing.now()
        due = first_tick_since(
            self.cron or "",
            timing.timezone,
            now - timedelta(days=1),
        )
        if due > now:
            return None
        for task in self.tasks:
            last = next(self.newest_first(task), None)
            has_done = (
                last and last.has_succeeded and last.attempt.start_time >= due
            )
            if not (has_done or task.is_check or task.is_setup):
                return (
                    f"{task.name} has not succeeded since the run that was due at"
                    f" {due:%F %R}."
                )
        return None
