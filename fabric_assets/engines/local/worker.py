"""The child's side of `workers`: starts an engine, then runs each notebook that it is sent."""

import gc
import importlib
import os
import pickle
import queue
import re
import sys
import threading
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

from fabric_assets.engines.local import debugger, isolation
from fabric_assets.engines.local.messages import NotebookRequest
from fabric_assets.errors import FabricAssetsError, JobFailed, summary
from fabric_assets.notebook_source.redaction import without_secrets
from fabric_assets.notebook_source.transcript import Transcript

_OUTPUT_SECONDS = 0.2
# Starting an engine is mostly imports, which leave no garbage.
_ALLOCATIONS_PER_COLLECTION = 50_000


def _start_sail() -> Any:
    os.environ |= {"SPARK_CONNECT_MODE_ENABLED": "1", "RUST_LOG": "off"}
    from pysail.spark import SparkConnectServer
    from pyspark.sql.connect.session import SparkSession

    server = SparkConnectServer("127.0.0.1", 0)
    server.start()
    assert server.listening_address
    spark: Any = SparkSession.builder.remote(
        f"sc://127.0.0.1:{server.listening_address[1]}",
    ).create()
    spark.server = server  # it stops when nothing refers to it
    importlib.import_module("fabric_assets.sales.job.job")
    return spark


def _cores_of(context: Any) -> int:
    local = re.match(r"local\[(\d+|\*)", context.master)
    if local and local[1] != "*":
        return int(local[1])
    return int(context.defaultParallelism)


def _active_stages(context: Any) -> str:
    tracker = context.statusTracker()
    stages = filter(
        None,
        map(tracker.getStageInfo, tracker.getActiveStageIds()),
    )
    return " ".join(
        f"Spark stage {stage.stageId}: {stage.numCompletedTasks} of {stage.numTasks}"
        " tasks done."
        for stage in stages
    )


class _Printed:
    """Stands in for the standard streams, and writes to the present transcript.

    That is shared, since a notebook's logger keeps its stream for the next notebook.
    """

    transcript = Transcript()

    def write(self, text: str) -> int:
        self.transcript.write(without_secrets(text))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.__stderr__, name)


class _Child:
    def __init__(self) -> None:
        # The pipes are kept apart, so that nothing that a notebook prints or reads can
        # touch them.
        self._from_parent = os.fdopen(os.dup(0), "rb")
        self._to_parent = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._sending = threading.Lock()
        self._received: queue.Queue[Any] = queue.Queue()
        self._engine, self._config = pickle.load(self._from_parent)
        self._sail: Any = None
        self._context: Any = None
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with suppress(EOFError):
            while True:
                self._received.put(pickle.load(self._from_parent))
        os._exit(0)  # the parent is gone, and Java ends with this process

    def _send(self, kind: str, content: object) -> None:
        with self._sending:
            self._to_parent.write(pickle.dumps((kind, content)))
            self._to_parent.flush()

    def _ask(self, prompt: str) -> str | None:
        """Shows text on the user's terminal, and gives the line that they type."""
        self._send("printed", list(_Printed.transcript.entries))
        self._send("prompt", without_secrets(prompt))
        answer: str | None = self._received.get()
        return answer

    def serve(self) -> None:
        debugger.connect(self._ask)
        while True:
            request = None
            try:
                self._start_engine()
                request = self._received.get()
                ending = "done", self._run(request)
            except Exception as error:
                # The engine failed, which is the next request's answer.
                if not request:
                    self._received.get()
                ending = "failed", _sendable(error)
            if isolation.spent_because:
                self._send("spent", None)
            self._send(*ending)

    def _start_engine(self) -> None:
        """Starts the engine, unless it is running. A notebook may have stopped Spark."""
        is_running = self._context and self._context._jsc
        if self._engine == "sail":
            self._sail = self._sail or _start_sail()
        elif self._engine != "python" and not is_running:
            from fabric_assets.engines.local import jvm

            ahead = []
            if self._engine == "delta":
                ahead.append("fabric_assets.engines.local.onelake.session")
            self._context = jvm.start_spark(self._config, ahead)

    def _run(self, request: NotebookRequest) -> Any:
        os.chdir(request.folder)
        kept = {}
        if self._sail:
            name = "SPARK_CONNECT_MODE_ENABLED"
            kept[name] = os.environ[name]
        os.environ.clear()
        os.environ |= {**request.environment, **kept}
        transcript = Transcript()
        _Printed.transcript = transcript
        cores = _cores_of(self._context) if self._context else os.cpu_count()
        self._send("cores", cores)
        ended = threading.Event()
        reporter = threading.Thread(
            target=self._report,
            args=[transcript, request, ended],
        )
        reporter.start()
        try:
            with redirect_stdout(_Printed()), redirect_stderr(_Printed()):
                if self._engine in ("sail", "spark"):
                    return self._run_sales_job(request, transcript), False
                from fabric_assets.engines.local.onelake.running import (
                    run_order,
                )

                return run_order(request, self._context, transcript, self._send)
        finally:
            transcript.end_line()
            ended.set()
            reporter.join()

    def _run_sales_job(
        self,
        request: NotebookRequest,
        transcript: Transcript,
    ) -> str | None:
        from fabric_assets.engines.local import jvm
        from fabric_assets.engines.local.cells import Kernel

        spark = self._sail or jvm.plain_session(
            self._context,
            request.spark_settings,
        )
        kernel = Kernel({"spark": spark}, transcript)
        return kernel.run(request.notebook, request.parameters)

    def _report(
        self,
        transcript: Transcript,
        request: NotebookRequest,
        ended: threading.Event,
    ) -> None:
        """Sends the notebook's output as it grows, and now and then Spark's progress."""
        entries_sent = 0
        stages_sent = ""
        stages_due = time.monotonic() + request.stage_seconds
        while True:
            is_last = ended.wait(_OUTPUT_SECONDS)
            entries = list(transcript.entries)
            if len(entries) > entries_sent:
                self._send("printed", entries)
                entries_sent = len(entries)
            if is_last:
                return
            if self._context and time.monotonic() >= stages_due:
                stages_due = time.monotonic() + request.stage_seconds
                with suppress(Exception):
                    stages = _active_stages(self._context)
                    if stages and stages != stages_sent:
                        self._send("stages", stages)
                    stages_sent = stages


def _sendable(error: Exception) -> FabricAssetsError:
    if isinstance(error, FabricAssetsError):
        return type(error)(
            without_secrets(str(error)),
            detail=without_secrets(error.detail),
        )
    return JobFailed(without_secrets(summary(error)))


def main() -> None:
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    _Child().serve()
