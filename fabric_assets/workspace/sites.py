"""Where a workspace's notebooks run, and where its lakehouses are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from fabric_assets.dagster_internals import StepContext
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.engines.local.resource import LocalJob, Terminal
from fabric_assets.engines.runner import Compute, Job, Outcome, SparkResource
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.notebook_source.notebook import Notebook, Value
from fabric_assets.project.settings import Project
from fabric_assets.project.steps import Step

OWN_LAKEHOUSE = "fabric_assets"  # locally, for job_status and the records


@dataclass
class RunTarget(ABC):
    """Where a job runs: on this machine, or in a Fabric workspace."""

    project: Project
    spark: SparkResource
    _lakehouses: dict[str, Lakehouse] = field(default_factory=dict, init=False)

    # So that a step that died leaves one to be taken over.
    jobs_outlive_their_step = False
    # Also those of SQL cells, and of notebooks that another runs.
    sees_every_write = True

    def lakehouse(self, name: str) -> Lakehouse:
        if name not in self._lakehouses:
            self._lakehouses[name] = self._open(name)
        return self._lakehouses[name]

    @abstractmethod
    def _open(self, name: str) -> Lakehouse: ...

    @abstractmethod
    def claim(
        self,
        context: StepContext,
        scope: str,
        work: str,
    ) -> AbstractContextManager[Job]: ...

    def run(
        self,
        job: Job,
        notebook: Notebook,
        parameters: Mapping[str, Value],
        compute: Compute,
    ) -> Outcome:
        return job.run(
            notebook,
            parameters,
            self.spark.compute.overridden_by(compute),
        )

    def home(self, prefix: str) -> Lakehouse:
        """The lakehouse of job_status and the records."""
        return self.spark.open_lakehouse()

    def objections(self, steps: Iterable[Step]) -> list[str]:
        """Why a run of these steps must not start."""
        return []

    def as_address(self, path: str) -> str:
        """A path that a running notebook used, as its code would have written it."""
        return path


@dataclass
class LocalTarget(RunTarget):
    """Runs notebooks on this machine, with a folder that stands in for OneLake."""

    onelake: Path
    terminal: Terminal | None = None
    # By default in Dagster's log.
    show_activity: Callable[[str], None] | None = None

    def folder_of(self, lakehouse: str) -> Path:
        return Folders(self.project.folder.names(), self.onelake).lakehouse(
            lakehouse,
        )

    def _open(self, name: str) -> Lakehouse:
        return Lakehouse.in_folder(self.folder_of(name))

    def claim(
        self,
        context: StepContext,
        scope: str,
        work: str,
    ) -> AbstractContextManager[Job]:
        return nullcontext(self.job(context))

    def job(self, context: StepContext) -> LocalJob:
        storage = Lakehouse.in_folder(self.onelake)
        folder = self.project.folder
        job = LocalJob(
            self.spark.time_limit,
            storage,
            workspace=folder,
            log=context.log,
        )
        job.terminal = self.terminal
        return job

    def as_address(self, path: str) -> str:
        on_disk = Path(
            unquote(path.removeprefix("file:"))
            if path.startswith("file:")
            else path,
        )
        if not on_disk.is_relative_to(self.onelake):
            return path
        return f"abfss://local@onelake/{on_disk.relative_to(self.onelake).as_posix()}"
