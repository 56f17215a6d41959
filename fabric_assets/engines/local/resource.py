"""Runs notebooks in a child process, on this machine."""

import json
import logging
import os
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from logging import Logger
from pathlib import Path

from pydantic import Field

from fabric_assets.dagster_internals import StepContext
from fabric_assets.engines.local import launch, workers
from fabric_assets.engines.local.messages import NotebookRequest
from fabric_assets.engines.local.onelake.folders import child
from fabric_assets.engines.output import ProgressLog
from fabric_assets.engines.runner import (
    Compute,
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
from fabric_assets.lakehouse.names import MOUNT
from fabric_assets.notebook_source.environment import environment_of
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.notebook_source.notebook import Notebook, Value, Writes

_STAGE_SECONDS = 15
_WAIT_SECONDS = 0.5  # for a message, at a time


class LocalSparkResource(SparkResource):
    """Runs notebooks on Spark on this machine, with a folder as the lakehouse.

    Example:
        spark = LocalSparkResource(folder="./lakehouse")
        defs = dg.Definitions(assets=[scores], resources={"spark": spark})
    """

    folder: str = "./lakehouse"
    reads_sample: bool = Field(
        default=False,
        description="Whether tables that it lacks are read from the sample data.",
    )

    engine: str | None = Field(
        default=None,
        description="`spark`: the sales job runs on Apache Spark too.",
    )

    def open_lakehouse(self) -> Lakehouse:
        lakehouse = Lakehouse.in_folder(Path(self.folder))
        sample = Path(self.folder, SAMPLE)
        if self.reads_sample and sample.is_dir():
            return replace(lakehouse, sample=Lakehouse.in_folder(sample))
        return lakehouse

    @contextmanager
    def claim(
        self,
        context: StepContext,
        scope: Sequence[str],
        work: str,
    ) -> Iterator[Job]:
        # A local job dies with its process, so there is none to take over.
        yield LocalJob(
            self.time_limit,
            self.open_lakehouse(),
            self.engine,
            log=context.log,
        )


@dataclass(frozen=True)
class Terminal:
    """The user's terminal, for the debugger."""

    ask: Callable[[str], str]  # as `input` does
    stops_at_error: bool = False


@dataclass
class LocalJob:
    """Runs a notebook in a worker process, and relays its output."""

    time_limit: timedelta
    # None for a notebook that is given every path in full.
    lakehouse: Lakehouse | None = None
    engine: str | None = None
    # With a workspace, `lakehouse` is the OneLake that holds its lakehouses.
    workspace: Folder | None = None
    token: str = field(default_factory=new_token)
    # Without one, what the notebook prints is dropped.
    log: Logger | None = None
    # Without one, the notebook runs on past a breakpoint.
    terminal: Terminal | None = None
    is_for_pipeline: bool = False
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
        self.usage = Usage()
        self.writes = None
        if not isinstance(program, Notebook):
            raise only_on_fabric(
                program if isinstance(program, str) else program.name,
            )
        process, request = self._prepare(
            program,
            parameters,
            compute.spark_properties,
        )
        started = time.monotonic()
        try:
            with workers.borrowed(process) as worker:
                worker.send(request)
                ending = self._follow(worker)
        finally:
            seconds = round(time.monotonic() - started, 3)
            self.usage = Usage(running_seconds=seconds, cores=self._cores)
        if isinstance(ending, FabricAssetsError):
            raise ending
        exit_value, read_sample = ending
        return Outcome(
            exit_value,
            running_seconds=self.usage.running_seconds,
            core_seconds=self.usage.core_seconds,
            read_sample=read_sample or None,
        )

    def _prepare(
        self,
        notebook: Notebook,
        parameters: Mapping[str, Value],
        properties: Mapping[str, str],
    ) -> tuple[workers.Launch, NotebookRequest]:
        storage = self.lakehouse.native_root if self.lakehouse else None
        sample = self.lakehouse.sample if self.lakehouse else None
        environment = environment_of(notebook, self.workspace)
        if notebook.package or notebook.may_run_on_sail:
            on_sail = notebook.may_run_on_sail and self.engine != "spark"
            process = launch.for_sales_job(
                on_sail=on_sail,
                properties=properties,
            )
        else:
            libraries = [
                self._located(name, notebook) for name in environment.libraries
            ]
            environment = replace(environment, libraries=tuple(libraries))
            tell = (
                self.log.info if self.log else logging.getLogger(__name__).info
            )
            process = launch.for_notebook(
                notebook,
                environment,
                tell,
                properties,
            )

        configured = notebook.configuration.get("conf") or {}
        settings = {}
        for name, value in {**environment.spark_settings, **configured}.items():
            settings[name] = (
                value if isinstance(value, str) else json.dumps(value)
            )
        return process, NotebookRequest(
            notebook=notebook,
            parameters=parameters,
            spark_settings={**settings, **properties},
            storage=storage,
            sample=sample.native_root if sample else None,
            workspace=self.workspace,
            folder=Path.cwd(),
            environment=dict(os.environ),
            stage_seconds=_STAGE_SECONDS,
            stops_at_error=bool(self.terminal and self.terminal.stops_at_error),
            is_for_pipeline=self.is_for_pipeline,
        )

    def _located(self, library: str, notebook: Notebook) -> str:
        """A file among the notebook's resources or in its lakehouse gets its path here."""
        resource = library.removeprefix("./").removeprefix("builtin/")
        if "builtin/" in library[: len("./builtin/")] and notebook.resources:
            return str(notebook.resources / resource)
        if not (library.startswith(MOUNT) and self.lakehouse):
            return library
        folder = Path(self.lakehouse.native_root)
        if self.workspace:
            folder = child(
                folder,
                self.workspace.names(notebook).lakehouse().name,
            )
        return f"{folder}{library.removeprefix(MOUNT)}"

    def _follow(
        self,
        worker: workers.Worker,
    ) -> tuple[str | None, bool] | FabricAssetsError:
        deadline = time.monotonic() + self.time_limit.total_seconds()
        progress = ProgressLog(self.log) if self.log else None
        is_spent = False
        while (left := deadline - time.monotonic()) > 0:
            try:
                kind, content = worker.messages.get(
                    timeout=min(left, _WAIT_SECONDS),
                )
            except queue.Empty:
                continue
            match kind:
                case "done" | "failed":
                    if is_spent:
                        worker.kill()
                    ending: tuple[str | None, bool] | FabricAssetsError = (
                        content
                    )
                    return ending
                case "died":
                    raise JobFailed(
                        "The notebook's process died. It may have run out of memory.",
                    )
                case "spent":
                    is_spent = True
                case "cores":
                    self._cores = content
                case "writes":
                    self.writes = content
                case "prompt":
                    worker.send(self._answer(content))
                    deadline = time.monotonic() + left
                case "printed" if progress:
                    progress.show(content)
                case "stages" if progress:
                    progress.log.info(content)
        raise JobTimedOut(
            f"The notebook passed its time limit of {self.time_limit} and was"
            " cancelled. Raise the timeout.",
        )

    def _answer(self, prompt: str) -> str | None:
        if self.terminal:
            with suppress(EOFError, OSError):
                return self.terminal.ask(prompt)
        if self.log:
            self.log.info(
                "There is no terminal for the debugger, so the notebook goes on.",
            )
        return None
