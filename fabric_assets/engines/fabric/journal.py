"""The jobs that are submitted and not yet collected, and the files that each leaves.

Fabric has no idempotency key, so this is what lets a new attempt find a dead one's job.
Each change is a new file; the newest of a token holds.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from fabric_assets.engines.owner import Owner
from fabric_assets.errors import FabricAssetsError
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.files import STATE, Lakehouse
from fabric_assets.notebook_source.notebook import Writes

_PROGRESS = f"{STATE}/progress"

_FOLDER = f"{STATE}/jobs"
_LONGEST_JOB = timedelta(days=7)


@dataclass(frozen=True)
class Proof:
    """A file that shows that the notebook got its parameters and reached its end.

    Fabric has been seen to call a failed notebook Completed, to run one on its
    defaults, and to lose an exit value.
    """

    lakehouse: Lakehouse
    path: str

    @property
    def uri(self) -> str:
        return self.lakehouse.uri(self.path)

    def read(self) -> tuple[bool, str | None]:
        """Whether the notebook reached its end, and its exit value."""
        try:
            content = json.loads(self.lakehouse.read(self.path))
            return True, content["exit_value"]
        except (
            FileNotFoundError,
            ValueError,
        ):  # never written, or not to its end
            return False, None

    def writes(self) -> Writes | None:
        """What the notebook reported of its writes, if it watched them."""
        content = json.loads(self.lakehouse.read(self.path))
        writes: Writes | None = content.get("writes")
        return writes

    def is_written(self) -> bool:
        reached_end, _ = self.read()
        return reached_end

    def delete(self) -> None:
        self.lakehouse.delete([self.path])


@dataclass(frozen=True)
class ProgressFile:
    """The file in which a deployed notebook keeps what it has printed."""

    lakehouse: Lakehouse
    token: str

    @property
    def path(self) -> str:
        return f"{_PROGRESS}/{self.token}.json"

    @property
    def uri(self) -> str:
        return self.lakehouse.uri(self.path)

    def read(self) -> tuple[str, list[tuple[str, str]]]:
        """Which execution of the notebook wrote it, and its transcript so far."""
        content = json.loads(self.lakehouse.read(self.path))
        return content["execution"], content["entries"]

    def delete(self) -> None:
        """Deletes the file, and any that an earlier delete missed."""
        with suppress(FabricAssetsError):
            stale_before = datetime.now(UTC) - _LONGEST_JOB
            paths = []
            for file in self.lakehouse.walk(_PROGRESS):
                if file.path == self.path or file.modified < stale_before:
                    paths.append(file.path)
            self.lakehouse.delete(paths)


class JournalEntry(BaseModel):
    """What is known of one job, from just before its submit until it is collected."""

    token: str
    work: str
    scope: list[str]
    owner: Owner | None  # None once released
    revision: int = 0
    released_at: datetime | None = None
    kind: str | None = None
    item_id: str | None = None
    session_name: str | None = None  # set just before each submit
    # Only for work that must not run twice.
    earlier_jobs: list[str] | None = None
    job_id: str | None = None
    submitted_at: datetime | None = None
    completed: bool = False
    must_prove_end: bool = False
    writes_progress: bool = False
    # An attempt has reported this job's usage.
    counted_job_id: str | None = None


class Journal:
    """The entries of the unfinished jobs, kept as files in the lakehouse."""

    def __init__(self, lakehouse: Lakehouse) -> None:
        self._lakehouse = lakehouse

    def entries(self) -> list[JournalEntry]:
        """Returns each job's newest entry that can be read."""
        files = self._lakehouse.walk(_FOLDER)
        newest_first = sorted(files, key=lambda file: file.path, reverse=True)
        by_token: dict[str, JournalEntry] = {}
        for file in newest_first:
            token, _, _ = file.name.partition(".")
            if token in by_token:
                continue
            # It may have been collected just now, or be damaged.
            with suppress(FileNotFoundError, ValueError):
                content = self._lakehouse.read(file.path)
                by_token[token] = JournalEntry.model_validate_json(content)
        return list(reversed(by_token.values()))

    def save(self, entry: JournalEntry) -> None:
        entry.revision += 1
        # If the watchdog and a new owner write the same revision, the owner's sorts
        # last and holds.
        state = "owned" if entry.owner else "free"
        path = f"{_FOLDER}/{entry.token}.{entry.revision:06}.{state}.{new_token()}.json"
        self._lakehouse.create(path, entry.model_dump_json().encode())

    def release(self, entry: JournalEntry) -> None:
        """Gives up the job, so that another attempt may take it over."""
        entry.owner = None
        entry.released_at = datetime.now(UTC)
        self.save(entry)

    def proof(self, entry: JournalEntry) -> Proof:
        return Proof(self._lakehouse, f"{STATE}/proofs/{entry.token}.json")

    def progress_file(self, entry: JournalEntry) -> ProgressFile:
        return ProgressFile(self._lakehouse, entry.token)

    def remove(self, entry: JournalEntry) -> None:
        """Deletes a job's entry, with its progress file and its proof."""
        if entry.writes_progress:
            self.progress_file(entry).delete()
        if entry.must_prove_end:
            self.proof(entry).delete()
        files = self._lakehouse.walk(_FOLDER)
        revisions = [
            file.path for file in files if file.name.startswith(entry.token)
        ]
        self._lakehouse.delete(sorted(revisions))
