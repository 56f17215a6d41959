"""The JSON record of every attempt. Each change of state is a new file; none is overwritten."""

from bisect import bisect, bisect_left
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, ValidationError

from fabric_assets.compute.owner import Owner
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.files import Lakehouse

if TYPE_CHECKING:
    import dagster as dg

Status = Literal["running", "succeeded", "failed", "cancelled"]
# In the order in which they override each other: a process's own word beats a verdict on it.
_STAGES = ("started", "submitted", "closed", "ended")
Stage = Literal["started", "submitted", "closed", "ended"]


class DayRecord(BaseModel):
    status: Status = "running"
    error: str | None = None
    may_pass: bool = False  # the fault lay not in the data or the settings
    input_version: str | None = None
    published: str | None = None  # the folder of the raw files that the day was made from
    rows: int | None = None
    rejected: int | None = None
    undated_rejects: int | None = None
    filtered: int | None = None
    total: Decimal | None = None
    orders: int | None = None


class Attempt(BaseModel):
    format: Literal[1] = 1
    id: str
    run_id: str
    root_run_id: str  # shared by a run's retries and re-executions
    owner: Owner | None = None
    tables: list[str]
    days: dict[str, DayRecord]
    start_time: datetime
    end_time: datetime | None = None
    rules_version: str | None = None
    forced: bool = False
    max_rejected: float | None = None
    cost_tags: dict[str, str] = {}
    rejects: str | None = None  # the folder that keeps them
    job_token: str | None = None
    job_id: str | None = None
    job_url: str | None = None
    queued_seconds: float | None = None
    running_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        if self.end_time is None:
            return None
        return round((self.end_time - self.start_time).total_seconds(), 1)

    def end(self, status: Status, error: str | None, *, may_pass: bool = False) -> None:
        """Gives this outcome to the days that have none yet."""
        self.end_time = datetime.now(UTC)
        for day in self.days.values():
            if day.status == "running":
                day.status, day.error, day.may_pass = status, error, may_pass


@dataclass(frozen=True)
class _Name:
    """A file's name holds enough to tell whether it is worth reading."""

    id: str
    first: str
    last: str
    stage: str
    path: str


@dataclass(frozen=True)
class Attempts:
    lakehouse: Lakehouse
    folder: str

    def save(self, attempt: Attempt, stage: Stage) -> None:
        name = f"{attempt.id}.{min(attempt.days)}.{max(attempt.days)}.{stage}.json"
        self.lakehouse.create(f"{self.folder}/{name}", attempt.model_dump_json().encode())

    def _newest(self) -> list[_Name]:
        names = []
        for file in self.lakehouse.walk(self.folder):
            match file.name.split("."):
                case [attempt_id, first, last, stage, "json"] if stage in _STAGES:
                    names.append(_Name(attempt_id, first, last, stage, file.path))
        names.sort(key=lambda name: (name.id, _STAGES.index(name.stage)))
        return list({name.id: name for name in names}.values())

    def _read(self, names: list[_Name]) -> list[Attempt]:
        def read(name: _Name) -> Attempt:
            try:
                return Attempt.model_validate_json(self.lakehouse.read(name.path))
            except ValidationError as error:
                raise SettingsError(
                    f"{name.path} is damaged, or was written by a later fabric-assets. "
                    "Upgrade, or move the file away."
                ) from error

        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(read, names))

    def covering(self, days: Collection[str]) -> list[Attempt]:
        """Attempts at any of these days, oldest first."""
        if not days:
            return []
        wanted = sorted(days)
        near = [n for n in self._newest() if bisect_left(wanted, n.first) < bisect(wanted, n.last)]
        return [attempt for attempt in self._read(near) if not attempt.days.keys().isdisjoint(days)]

    def latest(self, count: int) -> list[Attempt]:
        return self._read(self._newest()[-count:])

    def unfinished(self) -> list[Attempt]:
        return self._read([name for name in self._newest() if name.stage in _STAGES[:2]])

    def close_dead(self, instance: "dg.DagsterInstance | None") -> list[Attempt]:
        """Ends the attempts whose process is gone, and returns them."""
        dead = [a for a in self.unfinished() if not (a.owner and a.owner.is_alive(instance))]
        for attempt in dead:
            run = instance.get_run_by_id(attempt.run_id) if instance else None
            if run and run.status.value in ("CANCELING", "CANCELED"):
                attempt.end("cancelled", "The run was terminated.")
            else:
                attempt.end("failed", "The process died before the attempt ended.", may_pass=True)
            self.save(attempt, "closed")
        return dead
