"""Shows a Fabric job's links and output while it runs.

No fault here reaches the job.
"""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from logging import Logger

from fabric_assets.engines.fabric.journal import ProgressFile
from fabric_assets.engines.fabric.models import LivySession
from fabric_assets.engines.fabric.transport import Clock
from fabric_assets.engines.fabric.workspace import NOTEBOOKS, Runnable
from fabric_assets.engines.output import ProgressLog
from fabric_assets.errors import FabricAssetsError, TransientError
from fabric_assets.notebook_source.transcript import Transcript

_CALL_SECONDS = 30  # two calls a minute, beside the four polls
_BUSY_SECONDS = 120  # the pause after Fabric was too busy for one
_READ_SECONDS = 2
_LAST_READ_SECONDS = 10
_LOG_MEBIBYTES = 2

POLL_SECONDS = 15
_WATCH_SECONDS = 4
_PAUSES_AFTER_RESULT = (1, 2, *[4] * 10)  # Fabric still has to stop the session
_SPARKS_OWN = re.compile(
    r"[\d/-]{8,10} [\d:,.]{8,12} (TRACE|DEBUG|INFO|WARN|ERROR|FATAL) +[\w.$]+("
    r" \[.*?\])?: "
    r"|\s+at [\w.$/<>]+\(.*\)|\s+\.\.\. \d+ more|\r?\[Stage \d+:",
)


class _FileOutput:
    """The output of a deployed notebook, which costs no API call."""

    def __init__(self, file: ProgressFile, log: Logger) -> None:
        self._file = file
        self._log = log
        self._shown: dict[str, ProgressLog] = {}  # by execution
        self.latest: tuple[str, list[tuple[str, str]]] = "", []
        self._reader: threading.Thread | None = None

    def show(self, patience: float, *, last: bool = False) -> None:
        # In a thread, because the storage client retries for minutes.
        is_reading = self._reader and self._reader.is_alive()
        if last or not is_reading:
            self._reader = threading.Thread(
                target=self._read,
                name="progress",
                daemon=True,
            )
            self._reader.start()
            self._reader.join(patience)
        execution, entries = self.latest
        progress = self._shown.setdefault(execution, ProgressLog(self._log))
        progress.show(entries)

    def _read(self) -> None:
        # Not there yet, half written, or out of reach.
        with suppress(Exception):
            self.latest = self._file.read()


class _DriverOutput:
    """The output of code that is run as it is, from the driver's log."""

    def __init__(self, runnable: Runnable, job_id: str, log: Logger) -> None:
        self._runnable = runnable
        self._job_id = job_id
        self._shown = ProgressLog(log)
        self._pages: Iterator[LivySession | None] = iter(())
        self._session: LivySession | None = None
        self.is_full = False

    def make_one_call(self) -> None:
        if self._session:
            self.show(self._session)
            return
        try:
            session = next(self._pages)
        except StopIteration:
            self._pages = self._runnable.search_session(
                self._job_id,
                patience=0,
            )
            session = next(self._pages)
        if session and session.spark_application_id:
            self._session = session
        elif session:  # Spark is still starting
            self._pages = iter(())

    def show(self, session: LivySession, *, last: bool = False) -> None:
        # Always from the start: Fabric ignores an offset once the job has ended.
        size = _LOG_MEBIBYTES * 1024 * 1024
        content = self._runnable.start_of_driver_output(
            session,
            size,
            patient=last,
        )
        *lines, unfinished = content.decode(errors="replace").split("\n")
        transcript = Transcript()
        if last:
            lines.append(unfinished)
        for line in lines:
            if not _SPARKS_OWN.match(line):
                transcript.write(f"{line}\n")
        if len(content) >= size:
            transcript.cut_off(f"{_LOG_MEBIBYTES} MiB")
        self.is_full = transcript.is_full
        self._shown.show(transcript.entries)


@dataclass
class JobProgress:
    """Shows a running job's links and output, with few calls to Fabric's API."""

    runnable: Runnable
    job_id: str
    log: Logger
    file: ProgressFile | None  # only a deployed notebook writes one
    show_links: Callable[[str, Mapping[str, str]], None]
    _links: dict[str, str] = field(default_factory=dict)
    _next_call: float = float("-inf")
    _asked_for_links: bool = False  # in the latest call

    def __post_init__(self) -> None:
        self._from_file = (
            _FileOutput(self.file, self.log) if self.file else None
        )
        self._from_driver = _DriverOutput(self.runnable, self.job_id, self.log)

    @property
    def _wants_driver_log(self) -> bool:
        return (
            self.runnable.has_sessions
            and not self.file
            and not self._from_driver.is_full
        )

    def read_file(self) -> None:
        with suppress(Exception):
            if self._from_file:
                self._from_file.show(_READ_SECONDS)

    @property
    def has_begun(self) -> bool:
        """Whether a deployed notebook has been seen to run a cell."""
        if not self._from_file:
            return False
        _, entries = self._from_file.latest
        return bool(entries)

    def ask_fabric(self) -> None:
        """Makes one API call, if one is due.

        The links and the driver's log take turns.
        """
        clock = self.runnable.workspace.clock
        if clock.now() < self._next_call:
            return
        wants_links = (
            self.runnable.kind == NOTEBOOKS and "spark_ui" not in self._links
        )
        is_logs_turn = self._asked_for_links and self._wants_driver_log
        self._asked_for_links = wants_links and not is_logs_turn
        pause = _CALL_SECONDS
        with suppress(Exception):
            try:
                if self._asked_for_links:
                    details = self.runnable.details(self.job_id, patience=0)
                    self.show_new_links(details.links)
                elif self._wants_driver_log:
                    self._from_driver.make_one_call()
            except TransientError:
                pause = _BUSY_SECONDS
        self._next_call = clock.now() + pause

    def show_new_links(self, links: Mapping[str, str]) -> None:
        if links.keys() - self._links.keys():
            self._links |= links
            with suppress(Exception):
                self.show_links(self.job_id, self._links)

    def show_the_rest(self, session: LivySession) -> None:
        """Shows the last of the output, once the job has ended."""
        with suppress(Exception):
            if self._from_file:
                self._from_file.show(_LAST_READ_SECONDS, last=True)
            elif self._wants_driver_log and session.spark_application_id:
                self._from_driver.show(session, last=True)


class Pace:
    """Spaces the polls of a job, and hastens them once its result is there."""

    def __init__(
        self,
        clock: Clock,
        is_done: Callable[[], bool] | None,
        show_output: Callable[[], None],
    ) -> None:
        self._clock = clock
        self._is_done = is_done
        self._show_output = show_output
        self._output_due = clock.now()
        self._short_pauses = iter(_PAUSES_AFTER_RESULT)
        self._result_seen_at: float | None = None

    @property
    def seconds_since_result(self) -> float:
        if self._result_seen_at is None:
            return 0
        return self._clock.now() - self._result_seen_at

    def wait(self, seconds: float, deadline: float) -> None:
        """Returns when the next poll is due: after `seconds`, or sooner once there is a result."""
        clock = self._clock
        if self._result_seen_at is not None:
            seconds = next(self._short_pauses, POLL_SECONDS)
        until = min(clock.now() + seconds, deadline)
        while (left := until - clock.now()) > 0:
            if clock.now() >= self._output_due:
                self._output_due = clock.now() + POLL_SECONDS
                self._show_output()
            longest_sleep = _WATCH_SECONDS if self._is_done else POLL_SECONDS
            clock.sleep(min(left, longest_sleep))
            if self._result_is_there():
                self._is_done = None
                self._result_seen_at = clock.now()
                return

    def _result_is_there(self) -> bool:
        with suppress(Exception):  # such as a file that is half written
            try:
                return bool(self._is_done and self._is_done())
            except FabricAssetsError:
                # The storage client retries for minutes, which would hold up every
                # poll.
                self._is_done = None
        return False
