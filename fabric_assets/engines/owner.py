"""Who is doing a piece of work, and whether they are still there."""

import os
import socket
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Protocol

import psutil
from pydantic import BaseModel

# On a run: the machine whose process ids it refers to.
HOST_TAG = "fabric-assets/host"
# For the audit, the commits and a slow cancel, after the job's own time limit.
_MARGIN = timedelta(hours=2)
# Linux's number for the namespace outside any container.
_PROCESSES_OF_A_MACHINE = 0xEFFFFFFC
# A process's start time shifts a little with the clock.
_CLOCK_SHIFT_SECONDS = 5


class Runs(Protocol):
    """Dagster's record of runs."""

    def get_run_by_id(self, run_id: str) -> Any: ...


def this_host() -> str:
    """Names the processes that this one can see.

    Containers may share a name, and not those.
    """
    with suppress(OSError):
        processes = Path("/proc/self/ns/pid").stat().st_ino
        if processes != _PROCESSES_OF_A_MACHINE:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            return f"{socket.gethostname()} ({boot[:8]}-{processes})"
    return socket.gethostname()


class Owner(BaseModel, frozen=True):
    """The run and the process that are doing a piece of work."""

    run_id: str
    host: str
    pid: int
    process_start: float
    gone_by: datetime
    step: str | None = None

    @classmethod
    def current(cls, run_id: str, time_limit: timedelta) -> "Owner":
        return cls(
            run_id=run_id,
            host=this_host(),
            pid=os.getpid(),
            process_start=psutil.Process().create_time(),
            gone_by=datetime.now(UTC) + time_limit + _MARGIN,
        )

    def is_alive(self, instance: Runs | None) -> bool:
        """Whether it may still be working. On another host, only the time can tell."""
        run = instance.get_run_by_id(self.run_id) if instance else None
        if run and run.is_finished:
            return False
        if self.host != this_host():
            return datetime.now(UTC) < self.gone_by
        return started_by(self.pid, self.process_start)


def started_by(pid: int, timestamp: float) -> bool:
    """Whether the process runs, and is not a later one that was given the same id."""
    try:
        process = psutil.Process(pid)
        is_same = process.create_time() < timestamp + _CLOCK_SHIFT_SECONDS
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
