"""The JSON record of every attempt.

Each change of state is a new file; none is overwritten.

An attempt under way is in `running/`. An ended one is filed under the month of each of
its days, with those days only, so that looking up a day costs the same however long the
history is.
"""

import json
from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from fabric_assets.engines.owner import Owner, Runs
from fabric_assets.errors import FailureKind, SettingsError
from fabric_assets.lakehouse.days import days_between
from fabric_assets.lakehouse.files import File, Lakehouse

Status = Literal[
    "running",
    "succeeded",
    "kept",
    "failed",
    "cancelled",
    "waited",
]
AttemptAction = Literal["load", "rebuild", "restore", "check"]
# A later stage wins: the run's own record (ended) over the watchdog's (closed).
STAGES = ("started", "submitted", "closed", "ended")
Stage = Literal["started", "submitted", "closed", "ended"]
_EARLY_STAGES = ("started", "submitted")
_THREADS = 8
RUNNING = "running"
_FORMAT = 2
_WITHOUT_DAYS = "no-day"
# The key of the total of a dataset whose amounts all have the same unit.
ONE_UNIT = ""


class Figures(BaseModel, frozen=True):
    """What was counted of one day."""

    rows: int | None = None
    rejected: int | None = None
    undated_rejects: int | None = None
    filtered: int | None = None
    # By unit, such as a currency; never to be added together.
    totals: dict[str, Decimal] = {}
    counts: dict[str, int] = {}  # whatever else the dataset counts


class StoredFile(BaseModel, frozen=True):
    """A file, as an attempt's record names it."""

    path: str
    size: int
    rows: int | None = None
    modified: datetime | None = None


class DayRecord(BaseModel):
    """What became of one day in one attempt."""

    status: Status = "running"
    error: str | None = None
    kind: FailureKind | None = None
    note: str | None = None  # why the day was kept
    warnings: dict[str, str] = {}  # by the name of the check that gave each
    input_version: str | None = None
    # The attempt that made the rows that are now published.
    source_attempt: str | None = None
    figures: Figures = Figures()
    share: float | None = None  # of the attempt's time and cost
    # What was published in the dataset's first table, as its ledger had it.
    files: list[StoredFile] = []
    settings_version: str | None = None
    facts: dict[str, Any] = {}
    is_sample: bool = False
    # What it replaced there. After OPTIMIZE, these are not the files that that attempt
    # wrote.
    replaced_attempt: str | None = None
    replaced_files: list[StoredFile] = []


class Attempt(BaseModel):
    """One try at one or more days, as it is stored."""

    format: int = _FORMAT
    id: str
    run_id: str
    root_run_id: str  # shared by a run's retries and re-executions
    owner: Owner | None = None
    action: AttemptAction = "load"
    notebook: str | None = None  # of a workspace
    # Among the attempts at its day, if it was counted when it began.
    number: int | None = None
    tables: list[str]
    days: dict[str, DayRecord]
    day_count: int  # `days` may be only one month's
    start_time: datetime
    end_time: datetime | None = None
    inputs: dict[str, list[StoredFile]] = {}  # by input version
    settings: dict[str, Any] | None = None
    settings_version: str | None = None
    forced: bool = False
    max_rejected: float | None = None
    cost_tags: dict[str, str] = {}
    rejects: str | None = None  # the folder that keeps them
    job_token: str | None = None
    job_id: str | None = None
    links: dict[str, str] = {}
    queued_seconds: float | None = None
    running_seconds: float | None = None
    core_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        if self.end_time is None:
            return None
        return round((self.end_time - self.start_time).total_seconds(), 1)

    @property
    def label(self) -> dict[str, str]:
        """Names the attempt in a Delta commit."""
        return {"dagster_run_id": self.run_id, "attempt_id": self.id}

    def share_of(self, day: str, whole: float | None) -> float | None:
        """The day's part of a time or a cost, so that sums over days are true."""
        if whole is None:
            return None
        share = self.days[day].share
        if share is None:
            share = 1 / self.day_count
        return whole * share

    def input_was_tried(self, day: str) -> bool:
        """Whether this attempt is the last word on the day's input as it then was.

        A load is, and so is a restore unless it has failed.
        """
        if self.action == "restore":
            return self.days[day].status in ("running", "succeeded")
        return self.action == "load"

    def stopped(
        self,
        status: Status,
        error: str,
        kind: FailureKind | None = None,
    ) -> "Attempt":
        """The attempt with all its days ended by one cause."""
        ending = {"status": status, "error": error, "kind": kind}
        days = {
            day: record.model_copy(update=ending)
            for day, record in self.days.items()
        }
        return self.model_copy(
            update={"days": days, "end_time": datetime.now(UTC)},
        )

    def of_days(self, days: Iterable[str]) -> "Attempt":
        """The attempt with only these days, and their inputs."""
        records = {day: self.days[day] for day in days}
        versions = {record.input_version for record in records.values()}
        inputs = {
            version: files
            for version, files in self.inputs.items()
            if version in versions
        }
        return self.model_copy(update={"days": records, "inputs": inputs})


def _month(day: str) -> str:
    return day[:7] or _WITHOUT_DAYS


@dataclass(frozen=True)
class _Name:
    """What a record's file name says, which is enough to tell whether it is worth reading."""

    id: str
    first: str
    last: str
    stage: str
    path: str


def _names(files: Iterable[File]) -> list[_Name]:
    """The last stage of each attempt in each folder."""
    names = []
    for file in files:
        match file.name.split("."):
            case [attempt_id, first, last, stage, "json"] if stage in STAGES:
                names.append(_Name(attempt_id, first, last, stage, file.path))
    names.sort(key=lambda name: (name.id, STAGES.index(name.stage)))
    return list(
        {
            (name.id, name.path.rpartition("/")[0]): name for name in names
        }.values(),
    )


@dataclass(frozen=True)
class Attempts:
    """One dataset's records."""

    lakehouse: Lakehouse
    folder: str

    def save(self, attempt: Attempt, stage: Stage) -> None:
        """Stores an attempt at this stage. An ended one leaves the folder of running ones."""
        if stage in _EARLY_STAGES:
            self._write(RUNNING, attempt, stage)
            return
        self.file(attempt, stage)
        self.lakehouse.delete(
            [self._path(RUNNING, attempt, early) for early in _EARLY_STAGES],
        )

    def file(self, attempt: Attempt, stage: Stage) -> None:
        """Puts an ended attempt under its months."""
        months = defaultdict(list)
        for day in attempt.days:
            months[_month(day)].append(day)
        for month, days in months.items():
            self._write(month, attempt.of_days(days), stage)

    def _path(self, folder: str, attempt: Attempt, stage: str) -> str:
        name = (
            f"{attempt.id}.{min(attempt.days)}.{max(attempt.days)}.{stage}.json"
        )
        return f"{self.folder}/{folder}/{name}"

    def _write(self, folder: str, attempt: Attempt, stage: Stage) -> None:
        content = attempt.model_dump_json(exclude_none=True).encode()
        self.lakehouse.create(self._path(folder, attempt, stage), content)

    def _list(self, folder: str) -> list[_Name]:
        return _names(self.lakehouse.children(f"{self.folder}/{folder}")[1])

    def _read_one(self, name: _Name) -> Attempt | None:
        """Reads a record. None if it has just moved on or is damaged, so that the rest go on."""
        try:
            document = json.loads(self.lakehouse.read(name.path))
            if document["format"] > _FORMAT:
                raise SettingsError(
                    f"{name.path} is from a later fabric-assets. Upgrade it.",
                )
            return Attempt.model_validate(document)
        except (
            FileNotFoundError,
            ValidationError,
            ValueError,
            KeyError,
            TypeError,
        ):
            return None

    def _read(self, names: list[_Name]) -> list[Attempt]:
        """Whole attempts from their parts, oldest first."""
        names = sorted(
            names,
            key=lambda name: (name.id, STAGES.index(name.stage)),
        )
        if not names:
            return []
        with ThreadPoolExecutor(_THREADS) as pool:
            parts = list(filter(None, pool.map(self._read_one, names)))
        attempts: dict[str, Attempt] = {}
        for part in parts:
            if earlier := attempts.get(part.id):
                part.days = earlier.days | part.days
                part.inputs = earlier.inputs | part.inputs
            attempts[part.id] = part
        return list(attempts.values())

    def covering(self, days: Collection[str]) -> list[Attempt]:
        """The attempts at any of these days, oldest first. They may lack their other days."""
        wanted = sorted(days)
        if not wanted:
            return []

        def spans_a_wanted_day(name: _Name) -> bool:
            return bisect_left(wanted, name.first) < bisect(wanted, name.last)

        # In this order, an attempt that ends meanwhile is seen at least once.
        running = self._read(
            list(filter(spans_a_wanted_day, self._list(RUNNING))),
        )
        with ThreadPoolExecutor(_THREADS) as pool:
            months = list(pool.map(self._list, {_month(day) for day in wanted}))
        ended_names = [
            name
            for names in months
            for name in names
            if spans_a_wanted_day(name)
        ]

        attempts = {attempt.id: attempt for attempt in running}
        for ended in self._read(ended_names):
            if ended.id in attempts:
                ended.days = attempts[ended.id].days | ended.days
            attempts[ended.id] = ended
        in_order = (attempts[attempt_id] for attempt_id in sorted(attempts))
        return [
            attempt
            for attempt in in_order
            if not attempt.days.keys().isdisjoint(days)
        ]

    def latest(self, count: int) -> list[Attempt]:
        """The newest `count` attempts, oldest first."""
        names = self._own_names()
        newest = set(sorted({name.id for name in names})[-count:])
        return self._read([name for name in names if name.id in newest])

    def newest_first(self, day: str | None = None) -> Iterator[Attempt]:
        """The attempts at one day, or at any. Each is read only when it is asked for.

        For a dataset whose attempts have one day each.
        """
        names = [
            name for name in self._single_names() if day in (None, name.first)
        ]
        yield from filter(None, map(self._read_one, reversed(names)))

    def last_of_each_day(self) -> list[Attempt]:
        """Each day's newest attempt, for a dataset whose attempts have one day each."""
        return self._read(
            list({name.first: name for name in self._single_names()}.values()),
        )

    def count(self, day: str) -> int:
        """The number of attempts at a day, for a dataset whose attempts have one day each."""
        return sum(name.first == day for name in self._single_names())

    def _single_names(self) -> list[_Name]:
        """The last stage of each attempt, oldest first."""
        return list({name.id: name for name in self._own_names()}.values())

    def everything(self) -> dict[str, list[Attempt]]:
        """All attempts by their folders: this dataset's, and those of datasets within it."""
        datasets = defaultdict(list)
        for name in _names(self.lakehouse.walk(self.folder)):
            if name.path.rpartition("/")[0] != self.folder:
                datasets[name.path.rsplit("/", 2)[0]].append(name)
        return {folder: self._read(names) for folder, names in datasets.items()}

    def days(self) -> set[str]:
        """Each day from the first to the last of any attempt, as the files' names tell."""
        days: set[str] = set()
        for first, last in {
            (name.first, name.last) for name in self._own_names()
        }:
            days.update(days_between(first, last) if first else (first, last))
        return days

    def _own_names(self) -> list[_Name]:
        names = _names(self.lakehouse.walk(self.folder))
        return [
            name for name in names if name.path.rsplit("/", 2)[0] == self.folder
        ]

    def unfinished(self) -> list[Attempt]:
        """The attempts that are under way, or whose process died before it could say so."""
        return self._read(self._list(RUNNING))

    def close_dead(self, instance: Runs | None) -> list[Attempt]:
        """Ends the attempts whose process is gone, and returns them."""
        dead = [
            attempt
            for attempt in self.unfinished()
            if not (attempt.owner and attempt.owner.is_alive(instance))
        ]
        for attempt in dead:
            run = instance.get_run_by_id(attempt.run_id) if instance else None
            if run and run.status.value in ("CANCELING", "CANCELED"):
                closed = attempt.stopped("cancelled", "The run was terminated.")
            else:
                cause = "The process died before the attempt ended."
                closed = attempt.stopped("failed", cause, "transient")
            self.save(closed, "closed")
        return dead
