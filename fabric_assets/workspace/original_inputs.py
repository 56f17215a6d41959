"""Copies a local OneLake as it would be if no run had ever written to it.

Whatever was written while an attempt was under way is that attempt's.
"""

import json
import os
import shutil
from bisect import bisect_right
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fabric_assets.engines.local.onelake.folders import is_table
from fabric_assets.workspace.sites import OWN_LAKEHOUSE
from fabric_assets.workspace.tasks import NotebookTask
from fabric_assets.workspace.workspace import Workspace

_LOG = "_delta_log"
_CLOCK_SLACK_SECONDS = 0.005  # a file's time comes from a coarser clock
_VERSION_DIGITS = 20  # with which the name of a file in a Delta log begins


class OriginalInputs:
    """The files, folders and links of a local OneLake that no run has written."""

    def __init__(self, workspace: Workspace, onelake: Path) -> None:
        self._onelake = onelake
        self._spans = (
            sorted(_spans_of_attempts(workspace)) if onelake.is_dir() else []
        )
        # Links among them.
        self.files = list(self._walk(onelake)) if onelake.is_dir() else []

    def copy_to(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        copy_entries(self.files, self._onelake, target)

    def _is_of_a_run(self, seconds: float) -> bool:
        """Whether a timestamp falls within the last attempt that had begun by then."""
        latest_start = seconds + _CLOCK_SLACK_SECONDS
        begun = bisect_right(self._spans, (latest_start, float("inf")))
        if begun == 0:
            return False
        _, end = self._spans[begun - 1]
        return seconds <= end

    def _walk(self, folder: Path) -> Iterator[Path]:
        for entry in sorted(folder.iterdir()):
            if entry == self._onelake / OWN_LAKEHOUSE:
                continue
            if entry.is_file() or leads_within(entry, self._onelake):
                if not self._is_of_a_run(entry.lstat().st_mtime):
                    yield entry
            elif is_table(entry):
                yield from self._of_table(entry)
            elif entry.is_dir():
                yield entry
                yield from self._walk(entry)

    def _of_table(self, table: Path) -> Iterator[Path]:
        """Yields a table's files, with its log cut after the last commit that no run made.

        Runs may have written it before that too. A table that only runs wrote is left out.
        """
        commits = sorted(
            (table / _LOG).glob("[0-9]" * _VERSION_DIGITS + ".json"),
        )
        original = [
            commit
            for commit in commits
            if not self._is_of_a_run(_time_of(commit))
        ]
        if not original:
            return
        last_kept = original[-1]
        for file in sorted(table.rglob("*")):
            version = file.name[:_VERSION_DIGITS]
            is_later = version.isdigit() and version > last_kept.stem
            is_stale = (
                file.name == "_last_checkpoint" and last_kept != commits[-1]
            )
            is_cut = file.parent.name == _LOG and (is_later or is_stale)
            if not is_cut:
                yield file


def _time_of(commit: Path) -> float:
    """When a commit was made, by its own text if possible, which survives a copy."""
    with commit.open() as lines:
        for line in lines:
            if '"commitInfo"' not in line:
                continue
            milliseconds = json.loads(line)["commitInfo"].get("timestamp")
            if milliseconds:
                return float(milliseconds) / 1000
    return commit.stat().st_mtime


def _spans_of_attempts(workspace: Workspace) -> Iterator[tuple[float, float]]:
    """Yields the start and end of each attempt, even of a notebook that is gone since."""
    records = workspace.open_records()
    for key in records.stored_keys():
        task = NotebookTask(key=key, name=key, tables=(), takes_day=False)
        for entry in records.newest_first(task):
            if entry.has_run and entry.attempt.action != "check":
                end = entry.attempt.end_time or datetime.now(UTC)
                yield entry.attempt.start_time.timestamp(), end.timestamp()


def leads_within(entry: Path, root: Path) -> bool:
    """Whether `entry` is a symbolic link to something under `root`."""
    return entry.is_symlink() and entry.resolve().is_relative_to(root.resolve())


def copy_entries(entries: list[Path], source: Path, target: Path) -> None:
    """Copies these files, folders and links from under `source` to under `target`.

    A link within the source leads within the copy, so that no write can reach the source.
    """
    for entry in entries:
        copied = target / entry.relative_to(source)
        copied.parent.mkdir(parents=True, exist_ok=True)
        if leads_within(entry, source):
            inner = target / entry.resolve().relative_to(source.resolve())
            copied.symlink_to(os.path.relpath(inner, copied.parent))
        elif entry.is_dir():
            copied.mkdir(exist_ok=True)
        elif entry.exists():
            shutil.copy2(entry, copied)
