"""The child processes that run notebooks.

Each keeps its engine warm until this process ends.

A child can be killed at a time limit, and can have a Python and libraries of its own.
This module imports no Dagster, so that a worker can start while Dagster loads.
"""

import atexit
import os
import pickle
import queue
import subprocess
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import psutil

from fabric_assets.engines.local import jvm

# "spark" is Apache Spark alone, and "delta" is that with Delta Lake and the lakehouses.
Engine = Literal["sail", "spark", "delta", "python"]

_MOST_IDLE = 5  # each may hold a Java process
_ENDING_SECONDS = 120
_PICKLE_PROTOCOL = 5  # the child's Python may be older
_idle: list["Worker"] = []


@dataclass(frozen=True)
class Launch:
    """All that cannot change once a worker has started."""

    engine: Engine
    python: str
    packages: tuple[str, ...]  # the folders that it imports from
    spark_config: Mapping[str, str] = field(default_factory=dict)


class Worker:
    """A child process, to which requests are sent and from which `messages` come."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._process = subprocess.Popen(
            [
                launch.python,
                "-Pc",
                "from fabric_assets.engines.local.worker import main; main()",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(
                    [*launch.packages, _this_package()],
                ),
            },
            start_new_session=True,  # Ctrl-C is for its parent to act on
        )
        self.messages: queue.Queue[tuple[str, Any]] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        self.send((launch.engine, dict(launch.spark_config)))
        atexit.register(self.kill)

    def _listen(self) -> None:
        assert self._process.stdout
        with suppress(Exception), self._process.stdout as replies:
            while True:
                self.messages.put(pickle.load(replies))
        self.messages.put(("died", None))

    def send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # its death is among the messages
            self._process.stdin.write(pickle.dumps(message, _PICKLE_PROTOCOL))
            self._process.stdin.flush()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def finish(self) -> None:
        """Lets it and its Java end by themselves."""
        assert self._process.stdin
        with suppress(psutil.Error, OSError):
            started = psutil.Process(self._process.pid).children()
            self._process.stdin.close()
            _, still_alive = psutil.wait_procs(started, _ENDING_SECONDS)
            for process in still_alive:
                process.kill()

    def kill(self) -> None:
        with suppress(psutil.Error):
            child = psutil.Process(self._process.pid)
            if self.is_alive:
                for process in [child, *child.children(recursive=True)]:
                    with suppress(psutil.Error):
                        process.kill()
        self._process.wait()


@cache
def _this_package() -> str:
    """A folder from which another Python can import fabric_assets, and nothing else of ours."""
    folder = Path(jvm.scratch_folder(), "packages")
    folder.mkdir()
    (folder / "fabric_assets").symlink_to(Path(__file__).parents[2])
    return str(folder)


def start_early(launch: Launch) -> None:
    """Starts a worker ahead of its first use."""
    if not any(worker.launch == launch for worker in _idle):
        _idle.append(Worker(launch))


def _take_idle(launch: Launch) -> Worker | None:
    for worker in list(_idle):
        if worker.launch == launch and worker.is_alive:
            _idle.remove(worker)
            return worker
    return None


@contextmanager
def borrowed(launch: Launch) -> Iterator[Worker]:
    """A worker for one notebook. It is killed if the block raises."""
    worker = _take_idle(launch) or Worker(launch)
    try:
        yield worker
    except BaseException:
        worker.kill()
        raise
    _idle.append(worker)
    if len(_idle) > _MOST_IDLE:
        _idle.pop(0).kill()
