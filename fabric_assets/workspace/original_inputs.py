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


class OriginalInputs:
    def __init__(self, workspace: Workspace, onelake: Path) -> None:
        self._onelake = onelake
        self._spans = sorted(_spans_of_attempts(workspace)) if onelake.is_dir() else []
        # Links among them.
        self.files = list(self._walk(onelake)) if onelake.is_dir() else []

    def copy_to(self, target: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        copy_entries(self.files, self._onelake, target)

    def _is_of_a_run(self, seconds: float) -> bool:
        count = bisect_right(
            self._spans, (seconds + _CLOCK_SLACK_SECONDS, float("inf"))
        )
        return bool(count) and seconds <= self._spans[count - 1][1]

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
        """Up to its last commit that no run made.

        Runs may have written it before that too.
        """
        commits = sorted((table / _LOG).glob("[0-9]" * 20 + ".json"))
        own = [commit for commit in commits if not self._is_of_a_run(_time_of(commit))]
        if not own:
            return
        for file in sorted(table.rglob("*")):
            is_later = file.name[:20].isdigit() and file.name[:20] > own[-1].stem
            is_stale = file.name == "_last_checkpoint" and own[-1] != commits[-1]
            if not (file.parent.name == _LOG and (is_later or is_stale)):
                yield file


def _time_of(commit: Path) -> float:
    """From the commit itself, which survives a copy of the folder."""
    with commit.open() as lines:
        for line in lines:
            if '"commitInfo"' in line and (
                time := json.loads(line)["commitInfo"].get("timestamp")
            ):
                return float(time) / 1000
    return commit.stat().st_mtime


def _spans_of_attempts(workspace: Workspace) -> Iterator[tuple[float, float]]:
    """Of every notebook that has run there, even one that has since been deleted or renamed."""
    records = workspace.open_records()
    for key in records.stored_keys():
        task = NotebookTask(key=key, name=key, tables=(), takes_day=False)
        for found in records.newest_first(task):
            if found.has_run and found.attempt.action != "check":
                end = found.attempt.end_time or datetime.now(UTC)
                yield found.attempt.start_time.timestamp(), end.timestamp()


def leads_within(entry: Path, root: Path) -> bool:
    return entry.is_symlink() and entry.resolve().is_relative_to(root.resolve())


def copy_entries(entries: list[Path], source: Path, target: Path) -> None:
    """No write to the copy can reach the source: a link within it is led within the copy."""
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
