"""What every kind of dataset keeps in a lakehouse, as alerts, the watchdog and upkeep see it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from fabric_assets.config import Timing
from fabric_assets.engines.owner import Runs
from fabric_assets.lakehouse.files import STATE, Lakehouse
from fabric_assets.lakehouse.tables import Table
from fabric_assets.publish import job_status
from fabric_assets.publish.attempts import Attempt, Attempts
from fabric_assets.publish.status_columns import STATUS_TABLE


@dataclass(frozen=True)
class Records(ABC):
    lakehouse: Lakehouse
    # That the dataset itself commits to, in the order of their commits.
    tables: Sequence[Table]
    prefix: str = ""  # of job_status and the working folders
    # For its records, among those of others with the same prefix.
    own_folder: str | None = None

    def folder(self, name: str) -> str:
        """One that only this dataset writes and cleans."""
        own = f"notebooks/{self.own_folder}/" if self.own_folder else ""
        return f"{STATE}/{self.prefix}{own}{name}"

    def attempts_of(self, own_folder: str | None) -> Attempts:
        """The records that share a job_status lie together, since it is made from them all."""
        below = f"/{own_folder}" if own_folder else ""
        return Attempts(self.lakehouse, f"{STATE}/{self.prefix}attempts{below}")

    @property
    def status(self) -> Table:
        """Datasets share it, so it takes no one's retention."""
        name = self.prefix + STATUS_TABLE
        table = Table(
            self.lakehouse,
            name,
            job_status.COLUMNS,
            partitioned=False,
        )
        return (
            replace(table, if_foreign=self.tables[0].if_foreign)
            if self.tables
            else table
        )

    @abstractmethod
    def upgrade(self, *, take_over: bool = False) -> None:
        """Brings what an earlier release stored up to date."""

    @abstractmethod
    def attempts_of_runs(
        self,
        run_ids: Collection[str],
        days: Collection[str],
    ) -> list[Attempt]:
        """What these Dagster runs attempted, oldest first. `days` are the runs' own."""

    @abstractmethod
    def running_attempts(self) -> list[Attempt]: ...

    @abstractmethod
    def close_dead_attempts(self, instance: Runs | None) -> int:
        """Ends the attempts whose process is gone, and gives their number."""

    @abstractmethod
    def recovered_days(self, failed_at: Mapping[str, datetime]) -> list[str]:
        """Those of these days that are sound again, by a run that ended after their failure."""

    @abstractmethod
    def why_late(self, day: str, timing: Timing) -> str | None:
        """Why the night's work is not done, now that its deadline has passed.

        None if it is.
        """
