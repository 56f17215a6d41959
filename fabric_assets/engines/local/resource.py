"""Runs notebooks in a child process, on this machine."""

import os
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from logging import Logger
from pathlib import Path

from pydantic import Field

from fabric_assets.engines.local import jvm, workers
from fabric_assets.engines.local.worker import Order
from fabric_assets.engines.output import ProgressLog
from fabric_assets.engines.runner import (
    Compute,
    Context,
    Job,
    Outcome,
    Program,
    SparkResource,
    Usage,
    only_on_fabric,
)
from fabric_assets.errors import FabricAssetsError, JobFailed, JobTimedOut
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.files import SAMPLE, Lakehouse
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.notebook_source.notebook import Notebook, Value, Writes

_STAGE_SECONDS = 15


class LocalSparkResource(SparkResource):
    """Runs notebooks on Spark on this machine, with a folder as the lakehouse."""

    folder: str = "./lakehouse"
    reads_sample: bool = Field(
        default=False, description="Whether tables that it lacks are read from the sample data."
    )

    engine: str | None = Field(
        default=None, description="`spark`: the sales job runs on Apache Spark too."
    )

    def open_lakehouse(self) -> Lakehouse:
        lakehouse, sample = Lakehouse.in_folder(Path(self.folder)), Path(self.folder, SAMPLE)
        if self.reads_sample and sample.is_dir():
            return replace(lakehouse, sample=Lakehouse.in_folder(sample))
        return lakehouse

    @contextmanager
    def claim(self, context: Context, scope: Sequence[str], work: str) -> Iterator[Job]:
        # A local job dies with its process, so there is none to take over.
        yield LocalJob(self.time_limit, self.open_lakehouse(), self.engine, log=context.log)


@dataclass
class LocalJob:
    time_limit: timedelta
    lakehouse: Lakehouse | None = None  # None for a notebook that is given every path in full
    engine: str | None = None
    workspace: Folder | None = None  # then `lakehouse` is the OneLake that holds its lakehouses
    token: str = field(default_factory=new_token)
    log: Logger | None = None  # without one, what the notebook prints is dropped
    usage: Usage = field(default_factory=Usage)
    writes: Writes | None = None
    _cores: int | None = None

    def run(
        self,
        program: Program,
        parameters: Mapping[str, Value],
        compute: Compute,
        is_done: Callable[[], bool] | None = None,
    ) -> Outcome:
        self.usage, self.writes = Usage(), None
        if not isinstance(program, Notebook):
            raise only_on_fabric(program if isinstance(program, str) else program.name)
        engine: workers.Engine = "python" if program.runs_without_spark else "spark"
        engine = "sail" if program.may_run_on_sail and self.engine != "spark" else engine
        config = jvm.prepare(compute.spark_properties) if engine == "spark" else {}
        sample = self.lakehouse and self.lakehouse.sample
        roots = (found.native_root if found else None for found in (self.lakehouse, sample))
        order = Order(
            program,
            parameters,
            config,
            next(roots),
            next(roots),
            self.workspace,
            Path.cwd(),
            dict(os.environ),
            _STAGE_SECONDS,
        )
        started = time.monotonic()
        try:
            with workers.borrowed(engine, config) as worker:
                worker.send(order)
                ending = self._follow(worker)
        finally:
            self.usage = Usage(None, round(time.monotonic() - started, 3), self._cores)
        if isinstance(ending, FabricAssetsError):
            raise ending
        exit_value, read_sample = ending
        return Outcome(
            exit_value,
            running_seconds=self.usage.running_seconds,
            core_seconds=self.usage.core_seconds,
            read_sample=read_sample or None,
        )

    def _follow(self, worker: workers.Worker) -> tuple[str | None, bool] | FabricAssetsError:
        deadline = time.monotonic() + self.time_limit.total_seconds()
        progress = ProgressLog(self.log) if self.log else None
        while (left := deadline - time.monotonic()) > 0:
            try:
                kind, content = worker.messages.get(timeout=min(left, 0.5))
            except queue.Empty:
                continue
            if kind == "spent":
                raise content  # which kills the worker
            if kind in ("done", "failed"):
                ending: tuple[str | None, bool] | FabricAssetsError = content
                return ending
            if kind == "died":
                raise JobFailed("The notebook's process died. It may have run out of memory.")
            if kind == "cores":
                self._cores = content
            elif kind == "writes":
                self.writes = content
            elif progress and kind == "printed":
                progress.show(content)
            elif progress:
                progress.log.info(content)
        raise JobTimedOut(
            f"The notebook passed its time limit of {self.time_limit} and was cancelled. "
            "Raise the timeout."
        )
