"""A night is one Dagster run of a workspace. Its record says what the run was to do.

Nights are numbered, and only one process can create the next number's file. So the
record is also the lock by which a workspace's runs take turns.
"""

from collections.abc import Collection
from dataclasses import dataclass

from pydantic import BaseModel

from fabric_assets.engines.owner import Owner, Runs, this_host
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.workspace.tasks import NotebookTask

LAST_DAY_TAG = "fabric-assets/last_day"
_BEGUN = "json"
_ENDED = "ended"
_NIGHTS_SEARCHED = 400  # for a run's night: more than a year's backfill
_DIGITS = 6  # of a night's number, in its file's name


class Night(BaseModel, frozen=True):
    """One Dagster run of a workspace, and the tasks that it was to do."""

    number: int
    # Sorts after the ids of earlier nights' attempts, and before those of its own.
    token: str
    run_id: str
    root_run_id: str
    owner: Owner  # the run's own process, which outlasts those of its steps
    day: str
    last_day: str = ""  # of the command's backfill, if it is part of one
    planned: tuple[NotebookTask, ...]

    def is_alive(self, instance: Runs | None) -> bool:
        run = instance.get_run_by_id(self.run_id) if instance else None
        # A night may be longer than any one job.
        if run and self.owner.host != this_host():
            return not run.is_finished
        return self.owner.is_alive(instance)


@dataclass(frozen=True)
class Nights:
    """The folder in which a workspace's nights are recorded."""

    lakehouse: Lakehouse
    folder: str

    def _path(self, number: int, suffix: str) -> str:
        return f"{self.folder}/{number:0{_DIGITS}}.{suffix}"

    def last_number(self) -> tuple[int, bool]:
        """The number of the latest night, and whether that has ended.

        Before the first night it is `(0, True)`.
        """
        _, files = self.lakehouse.children(self.folder)
        names = {file.name for file in files}
        prefixes = (name[:_DIGITS] for name in names)
        number = max(
            (int(prefix) for prefix in prefixes if prefix.isdecimal()),
            default=0,
        )
        has_ended = number == 0 or f"{number:0{_DIGITS}}.{_ENDED}" in names
        return number, has_ended

    def get(self, number: int) -> Night | None:
        try:
            return Night.model_validate_json(
                self.lakehouse.read(self._path(number, _BEGUN)),
            )
        except FileNotFoundError:
            return None

    def open(self) -> Night | None:
        """The night that has begun and not ended, whether or not its run is alive."""
        number, has_ended = self.last_number()
        return None if has_ended else self.get(number)

    def of_runs(self, run_ids: Collection[str]) -> list[Night]:
        """The nights of these recent runs, oldest first."""
        last, _ = self.last_number()
        nights: list[Night] = []
        for number in range(last, max(0, last - _NIGHTS_SEARCHED), -1):
            if len(nights) == len(run_ids):
                break
            night = self.get(number)
            if night and night.run_id in run_ids:
                nights.append(night)
        return nights[::-1]

    def begin(self, night: Night) -> bool:
        """Stores a new night. Returns False if another run took its number first."""
        content = night.model_dump_json().encode()
        return self.lakehouse.create(self._path(night.number, _BEGUN), content)

    def end(self, night: Night) -> None:
        self.lakehouse.create(self._path(night.number, _ENDED), b"{}")
