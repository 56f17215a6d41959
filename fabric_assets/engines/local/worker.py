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
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabric_assets.engines.local.onelake import refusal
from fabric_assets.errors import FabricAssetsError, JobFailed, summary
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.notebook_source.notebook import Notebook, Value
from fabric_assets.notebook_source.transcript import Transcript

_OUTPUT_SECONDS = 0.2
Send = Callable[[str, object], None]


@dataclass(frozen=True)
class Order:
    notebook: Notebook
    parameters: Mapping[str, Value]
    config: Mapping[str, str]
    storage: str | None  # a workspace's OneLake, or else the one lakehouse if there is one
    sample: str | None
    workspace: Folder | None
    folder: Path  # the parent's, like the environment
    environment: Mapping[str, str]
    stage_seconds: float


def _start_sail() -> Any:
    os.environ |= {"SPARK_CONNECT_MODE_ENABLED": "1", "RUST_LOG": "off"}
    from pysail.spark import SparkConnectServer
    from pyspark.sql.connect.session import SparkSession

    server = SparkConnectServer("127.0.0.1", 0)
    server.start()
    assert server.listening_address
    spark: Any = SparkSession.builder.remote(
        f"sc://127.0.0.1:{server.listening_address[1]}"
    ).create()
    spark.server = server  # it stops when nothing refers to it
    return spark


def _start_spark(config: dict[str, str]) -> Any:
    from fabric_assets.engines.local import jvm

    try:
        java = threading.Thread(target=jvm.launch, args=[config])
        java.start()
        from dagster_pyspark import LazyPySparkResource

        java.join()
        return LazyPySparkResource(spark_config=config).spark_session
    except Exception:
        jvm.check_java()
        raise


def _cores_of(context: Any) -> int:
    local = re.match(r"local\[(\d+|\*)", context.master)
    return int(local[1]) if local and local[1] != "*" else int(context.defaultParallelism)


def _active_stages(context: Any) -> str:
    tracker = context.statusTracker()
    stages = filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))
    return " ".join(
        f"Spark stage {stage.stageId}: {stage.numCompletedTasks} of {stage.numTasks} tasks done."
        for stage in stages
    )


def _without_secrets(text: str) -> str:
    for secret in sorted(refusal.secrets, key=len, reverse=True):
        text = text.replace(secret, "[REDACTED]").replace(repr(secret)[1:-1], "[REDACTED]")
    return text


class _Printed:
    """One for the process, since a notebook's logger keeps its stream for the next notebook."""

    transcript = Transcript()

    def write(self, text: str) -> int:
        self.transcript.write(_without_secrets(text))
        return len(text)

    def writelines(self, lines: list[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.__stderr__, name)


def _report(
    transcript: Transcript, context: Any, order: Order, ended: threading.Event, send: Send
) -> None:
    sent, stages, stages_due = 0, "", time.monotonic() + order.stage_seconds
    while True:
        is_last = ended.wait(_OUTPUT_SECONDS)
        if len(entries := list(transcript.entries)) > sent:
            send("printed", entries)
            sent = len(entries)
        if is_last:
            return
        if context and time.monotonic() >= stages_due:
            stages_due = time.monotonic() + order.stage_seconds
            with suppress(Exception):
                before, stages = stages, _active_stages(context)
                if stages and stages != before:
                    send("stages", stages)


def _run(order: Order, spark: Any, is_sail: bool, send: Send) -> object:
    from fabric_assets.engines.local.cells import Kernel

    os.chdir(order.folder)
    own = {name: os.environ[name] for name in ("SPARK_CONNECT_MODE_ENABLED",) if is_sail}
    os.environ.clear()
    os.environ |= {**order.environment, **own}
    transcript = _Printed.transcript = Transcript()
    context, ended = spark.sparkContext if spark and not is_sail else None, threading.Event()
    send("cores", _cores_of(context) if context else os.cpu_count())
    reporter = threading.Thread(target=_report, args=[transcript, context, order, ended, send])
    reporter.start()
    try:
        with redirect_stdout(_Printed()), redirect_stderr(_Printed()):
            if is_sail:
                kernel = Kernel({"spark": spark}, transcript)
                return kernel.run(order.notebook, order.parameters), False
            from fabric_assets.engines.local.onelake.running import run_order

            exit_value, read_sample = run_order(order, spark, transcript, send)
            return exit_value and _without_secrets(exit_value), read_sample
    finally:
        transcript.end_line()
        ended.set()
        reporter.join()


def main() -> None:
    gc.set_threshold(50_000)  # starting an engine is mostly imports, which leave no garbage
    orders, replies, lock = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    waiting: queue.Queue[Order] = queue.Queue()

    def send(kind: str, content: object) -> None:
        with lock:
            replies.write(pickle.dumps((kind, content)))
            replies.flush()

    def listen() -> None:
        with suppress(EOFError):
            while True:
                waiting.put(pickle.load(orders))
        os._exit(0)  # the parent is gone, and Java ends with this process

    engine, config = pickle.load(orders)
    threading.Thread(target=listen, daemon=True).start()
    spark, own_threads = None, set[threading.Thread]()
    while True:
        order = None
        try:
            if engine == "spark" and (spark is None or spark.sparkContext._jsc is None):
                spark = _start_spark(config)
                importlib.import_module("fabric_assets.engines.local.onelake.session")
            elif engine == "sail" and spark is None:  # which serves only the sales job
                spark = _start_sail()
                importlib.import_module("fabric_assets.sales.job.job")
            order = waiting.get()
            own_threads = set(threading.enumerate())
            send("done", _run(order, spark, engine == "sail", send))
        except Exception as error:
            order or waiting.get()
            fault = error if isinstance(error, FabricAssetsError) else JobFailed(summary(error))
            message, detail = map(_without_secrets, (str(fault), fault.detail))
            # Threads that a refused notebook started must not go on writing.
            started = set(threading.enumerate()) - own_threads
            is_spent = bool(started & refusal.stopped_threads) and len(started) > 1
            send("spent" if is_spent else "failed", type(fault)(message, detail=detail))
