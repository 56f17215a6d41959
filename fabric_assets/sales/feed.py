"""One feed's tables, records and working folders in a lakehouse."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fabric_assets.lakehouse.files import STATE, Lakehouse
from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.sales.columns import AGGREGATED, AGGREGATED_SALES, RAW, RAW_SALES, STATUS
from fabric_assets.sales.inputs import DayInput, Inputs, find_inputs
from fabric_assets.settings import Settings
from fabric_assets.status.attempts import Attempt, Attempts, DayRecord
from fabric_assets.status.columns import JOB_STATUS


def raw_version(files: Sequence[DataFile]) -> str:
    """Raw files lie in `<attempt>/batch_date=<day>/`."""
    return files[0].path.partition("/")[0].replace("=", "-")


def summed_version(files: Sequence[DataFile]) -> str:
    """Aggregated files lie in `<attempt>/of=<raw attempt>/batch_date=<day>/`."""
    return files[0].path.partition("/of=")[2].partition("/")[0]


@dataclass(frozen=True)
class DayState:
    input: DayInput
    published: str | None  # the attempt that both tables hold
    published_input: str | None  # the version of the input that it read
    last: DayRecord | None
    last_attempt: Attempt | None

    @property
    def is_current(self) -> bool:
        return self.published_input == self.input.version


@dataclass(frozen=True)
class Feed:
    settings: Settings
    lakehouse: Lakehouse

    def _table(self, name: str, columns: Mapping[str, tuple[str, str]]) -> Table:
        types = {column: kind for column, (kind, _) in columns.items()}
        return Table(self.lakehouse, self.settings.named(name), types, partitioned=name != STATUS)

    @property
    def raw(self) -> Table:
        return self._table(RAW, RAW_SALES)

    @property
    def aggregated(self) -> Table:
        return self._table(AGGREGATED, AGGREGATED_SALES)

    @property
    def status(self) -> Table:
        return self._table(STATUS, JOB_STATUS)

    def folder(self, name: str) -> str:
        return f"{STATE}/{self.settings.named(name)}"

    @property
    def attempts(self) -> Attempts:
        return Attempts(self.lakehouse, self.folder("attempts"))

    def inputs(self, days: Sequence[str]) -> Inputs:
        return find_inputs(self.settings, self.lakehouse, days)

    def published(self) -> dict[str, str]:
        """The days that both tables hold from the same attempt, with that attempt."""
        raw = {day: raw_version(files) for day, files in self.raw.published().items()}
        summed = {day: summed_version(files) for day, files in self.aggregated.published().items()}
        return {day: version for day, version in raw.items() if summed.get(day) == version}

    def states(self, days: Sequence[str]) -> dict[str, DayState]:
        published, inputs = self.published(), self.inputs(days)
        sources: dict[tuple[str, str | None], str | None] = {}
        last: dict[str, Attempt] = {}
        for attempt in self.attempts.covering(days):
            for day, record in attempt.days.items():
                if record.input_version or record.status == "running":
                    last[day] = attempt
                if record.status == "succeeded" and record.input_version:
                    sources[day, record.published] = record.input_version
        return {
            day: DayState(
                inputs.days[day],
                published.get(day),
                sources.get((day, published.get(day))),
                last[day].days[day] if day in last else None,
                last.get(day),
            )
            for day in days
        }

    def refresh_status(self, days: Collection[str]) -> None:
        from fabric_assets.status.table import refresh

        if days:
            refresh(self.status, self.attempts, days)
