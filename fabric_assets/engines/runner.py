"""What assets know of Spark, wherever it runs."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import dagster as dg
from pydantic import AfterValidator, Field

from fabric_assets.config import check_size
from fabric_assets.dagster_internals import StepContext
from fabric_assets.errors import FabricAssetsError, SettingsError, kind_of
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.catalog import Catalog
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.notebook_source.files import is_notebook_path
from fabric_assets.notebook_source.notebook import (
    Notebook,
    Parameters,
    Value,
    Writes,
    plain_values,
)

if TYPE_CHECKING:
    import polars as pl

INTERRUPTS = (KeyboardInterrupt, dg.DagsterExecutionInterruptedError)


@dataclass(frozen=True)
class TableSync:
    """Whether a table can be read through the lakehouse's SQL endpoint."""

    is_readable: bool | None  # None if Fabric gave no verdict
    detail: str
    is_pending: bool = False  # a new table takes a while to be listed


Size = Annotated[str | None, AfterValidator(check_size)]


class Compute(dg.Config):
    """The Spark to run on.

    What is left out comes from the resource, then from the workspace.

    Example:
        Compute(executors=4, executor_size="56g", environment="Scoring")
    """

    driver_size: Size = Field(
        default=None,
        description="28g, 56g, 112g, 224g or 400g.",
    )
    executor_size: Size = Field(
        default=None,
        description="28g, 56g, 112g, 224g or 400g.",
    )
    executors: int | None = Field(default=None, ge=1, description="How many.")
    pool: str | None = Field(
        default=None,
        description="Name or GUID of a Spark pool.",
    )
    pool_type: str | None = Field(
        default=None,
        pattern="^(Workspace|Capacity)$",
        description="Workspace or Capacity.",
    )
    environment: str | None = Field(
        default=None,
        description="Name or GUID: libraries and runtime.",
    )
    spark_properties: dict[str, str] = Field(
        default={},
        description="Shown in the UI: no secrets.",
    )
    cost_tags: dict[str, str] = Field(
        default={},
        description="Recorded in job_status.",
    )

    def overridden_by(self, other: "Compute | None") -> "Compute":
        """Returns these settings, with those that `other` gives in their place.

        Spark properties and cost tags are merged by name.

        Example:
            Compute(executors=2, pool="Big").overridden_by(Compute(executors=8))
        """
        values = self.model_dump()
        overrides = other.model_dump(exclude_none=True) if other else {}
        for name, value in overrides.items():
            if isinstance(value, dict):
                values[name] = values[name] | value
            else:
                values[name] = value
        return Compute(**values)


@dataclass(frozen=True)
class JobDefinition:
    """A Spark Job Definition in the workspace."""

    name: str
    arguments: str


@dataclass(frozen=True)
class WorkspaceItem:
    """A Data Pipeline, Dataflow or Copy Job."""

    type: str
    name: str
    # A job of it that failed may have written, so none follows unasked.
    appends: bool = field(default=False, repr=False)
    # If not, only a job that is already there is collected.
    may_start: bool = field(default=True, repr=False)
    # Is given the job's id at each look at the job, and whether that has ended. It must
    # not raise.
    on_poll: Callable[[str, bool], None] | None = field(
        default=None,
        repr=False,
    )


# Text names a notebook in the workspace.
Program = Notebook | JobDefinition | WorkspaceItem | str


@dataclass(frozen=True)
class Usage:
    """The Spark time that one or more jobs took. What is not known is None."""

    queued_seconds: float | None = None
    running_seconds: float | None = None
    # Of several jobs, the mean over their running time.
    cores: float | None = None

    @property
    def core_seconds(self) -> float | None:
        if self.cores is None or self.running_seconds is None:
            return None
        return self.cores * self.running_seconds

    def __add__(self, other: "Usage") -> "Usage":
        queued = _sum_of_known(self.queued_seconds, other.queued_seconds)
        running = _sum_of_known(self.running_seconds, other.running_seconds)
        core_seconds = _sum_of_known(self.core_seconds, other.core_seconds)
        if core_seconds and running:
            return Usage(queued, running, cores=core_seconds / running)
        return Usage(queued, running, cores=other.cores or self.cores)


def _sum_of_known(*values: float | None) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


@dataclass(frozen=True)
class Outcome:
    """A job that ran to a successful end.

    Example:
        outcome = spark.run_notebook(context, "Score customers")
        context.log.info(f"Job {outcome.job_id} gave {outcome.exit_value}.")
    """

    exit_value: str | None = None
    job_id: str | None = None
    queued_seconds: float | None = None
    running_seconds: float | None = None
    links: Mapping[str, str] = field(default_factory=dict)
    # With those of any submits that failed before it.
    core_seconds: float | None = None
    # True if it read a table of the sample data.
    read_sample: bool | None = None

    @property
    def metadata(self) -> dict[str, Any]:
        """The known fields and the links, as metadata for Dagster.

        Example:
            return dg.MaterializeResult(metadata=outcome.metadata)
        """
        metadata = {}
        for name, value in vars(self).items():
            if value is not None and name != "links":
                metadata[name] = value
        return metadata | url_metadata(self.links)


def url_metadata(links: Mapping[str, str]) -> dict[str, dg.UrlMetadataValue]:
    return {name: dg.MetadataValue.url(url) for name, url in links.items()}


class Job(Protocol):
    """A claim on one piece of work, through which its program is run."""

    usage: Usage  # of the latest `run`, however that ended
    # Likewise, if the notebook `watches_writes` and could report them.
    writes: Writes | None

    @property
    def token(self) -> str:
        """Names the job.

        It is an earlier attempt's if that one's job is being taken over.
        """

    def run(
        self,
        program: Program,
        parameters: Mapping[str, Value],
        compute: Compute,
        is_done: Callable[[], bool] | None = None,
    ) -> Outcome:
        """Runs the program to its end, and returns only on success.

        When interrupted or out of time, it cancels the job and waits. `is_done` looks
        cheaply for the job's result. It only hastens the next poll of the job's status,
        which still decides.
        """


class Terminated(dg.DagsterExecutionInterruptedError, dg.DagsterError):
    """An interrupt that a retry policy lets through, because it is also a DagsterError."""


@contextmanager
def dagster_errors() -> Iterator[None]:
    """Tells Dagster which faults are worth a retry."""
    try:
        yield
    except INTERRUPTS as interrupt:
        raise Terminated("The run was terminated.") from interrupt
    except FabricAssetsError as error:
        metadata: dict[str, Any] = url_metadata(error.links)
        if error.detail:
            metadata["traceback"] = dg.MetadataValue.text(error.detail)
        retryable = kind_of(error) == "transient"
        raise dg.Failure(
            str(error),
            metadata,
            allow_retries=retryable,
        ) from None


def only_on_fabric(name: str) -> SettingsError:
    return SettingsError(
        f"Only Fabric can run '{name}'. Give the path of an .ipynb or .py notebook or"
        " of a .Notebook folder, or use a Fabric workspace and lakehouse.",
    )


class SparkResource(dg.ConfigurableResource[Any]):
    """Runs notebooks beside a lakehouse.

    Annotate with this to accept either backend.

    Example:
        @dg.asset
        def scores(context: dg.AssetExecutionContext, spark: SparkResource) -> None:
            spark.run_notebook(context, "scores.ipynb")
    """

    compute: Compute = Compute()
    timeout_minutes: float = Field(
        default=240,
        gt=0,
        description="A job is cancelled after this long.",
    )

    @property
    def time_limit(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)

    @abstractmethod
    def open_lakehouse(self) -> Lakehouse:
        """Returns the lakehouse, through which its files are read and written.

        Example:
            content = spark.open_lakehouse().read("Files/events.json")
        """

    @abstractmethod
    def claim(
        self,
        context: StepContext,
        scope: Sequence[str],
        work: str,
    ) -> AbstractContextManager[Job]:
        """Gives a job for the `work` fingerprint: a dead attempt's, or else a new one.

        Other jobs that dead attempts left within `scope` are cancelled first. Stay in
        the block until the job's result is safe, so that a crash leaves it to be
        collected.

        Example:
            with spark.claim(context, ["scores/2026-03-01"], work="version 1") as job:
                outcome = job.run(notebook, {}, spark.compute)
        """

    def cancel_abandoned(
        self,
        instance: dg.DagsterInstance,
        grace: timedelta,
    ) -> list[str]:
        """Cancels jobs that nobody has followed for `grace`, and returns their ids.

        Example:
            spark.cancel_abandoned(context.instance, grace=timedelta(minutes=20))
        """
        return []

    def unfinished_tokens(self) -> set[str]:
        """Returns the tokens of jobs that may outlive their process, and be collected.

        Example:
            may_be_collected = job.token in spark.unfinished_tokens()
        """
        return set()

    def refresh_sql_endpoint(
        self,
        tables: Sequence[str],
    ) -> dict[str, TableSync] | None:
        """Refreshes the lakehouse's SQL endpoint, and gives its verdict on each of `tables`.

        Name them `table` or `schema.table`. None where there is no endpoint, as on
        local Spark. A fault of Fabric's is not raised: it leaves each table without a
        verdict.

        Example:
            verdicts = spark.refresh_sql_endpoint(["gold.scores"])
        """
        return None

    def remove_old_notebooks(self) -> list[str]:
        """Deletes the deployed copies that have long had no job. Returns their names.

        Example:
            removed = spark.remove_old_notebooks()
        """
        return []

    def uri(self, path: str) -> str:
        """Returns what Spark calls a path in the lakehouse, such as `Tables/x`.

        Example:
            parameters = {"source": spark.uri("Files/events")}
        """
        with dagster_errors():
            lakehouse = self.open_lakehouse()
            return lakehouse.uri(Catalog(lakehouse).with_schema(path))

    def read_table(self, name: str) -> "pl.LazyFrame":
        """Reads a Delta table, named `table` or `schema.table`, as it is now.

        Example:
            scores = spark.read_table("gold.scores").collect()
        """
        with dagster_errors():
            lakehouse = self.open_lakehouse()
            tables = Catalog(lakehouse)
            if lakehouse.sample:
                sample_tables = Catalog(lakehouse.sample)
                if sample_tables.find(name) and not tables.find(name):
                    return sample_tables.read(name)
            return tables.read(name)

    def load_notebook(self, notebook: str | PathLike[str]) -> Notebook:
        """Reads a notebook's file or git folder, or fetches it from the workspace.

        Example:
            spark.load_notebook("Score.Notebook").parameter_names()
        """
        if is_notebook_path(notebook):
            return Notebook.load(Path(notebook))
        return self._fetch_notebook(str(notebook))

    def _fetch_notebook(self, name: str) -> Notebook:
        raise only_on_fabric(name)

    def run_notebook(
        self,
        context: StepContext,
        notebook: str | PathLike[str],
        parameters: Parameters | None = None,
        *,
        compute: Compute | None = None,
        lakehouse: str | None = None,
    ) -> Outcome:
        """Runs a notebook to its end, or raises dagster.Failure.

        `notebook` is a path that ends in .ipynb, .py or .Notebook, or the name or GUID
        of a notebook in the workspace. After a crash, the same call takes over the job
        that it had started. On Fabric, `lakehouse` names a file's default lakehouse. It
        is needed if the workspace has both the one that the file is attached to and the
        resource's.

        Example:
            spark.run_notebook(context, "scores.ipynb", {"day": context.partition_key})
        """
        with dagster_errors():
            program: Program = str(notebook)
            if is_notebook_path(notebook):
                program = replace(
                    self.load_notebook(notebook),
                    must_prove_end=True,
                    lakehouse=lakehouse,
                )
            elif lakehouse:
                raise SettingsError(
                    "`lakehouse` is for a file. A workspace notebook keeps its own.",
                )
            return self._run(
                context,
                program,
                plain_values(parameters or {}),
                compute,
            )

    def _run(
        self,
        context: StepContext,
        program: Program,
        values: dict[str, Value],
        compute: Compute | None,
    ) -> Outcome:
        if isinstance(program, Notebook):
            program = program.for_parameters(values)
        scope = _scope_of(context, program)
        work = fingerprint(scope, program, values)
        with self.claim(context, scope, work) as job:
            return job.run(program, values, self.compute.overridden_by(compute))


def _scope_of(context: StepContext, program: Program) -> list[str]:
    """Names what a job is for: its op and its program, for each partition."""
    if isinstance(context, dg.AssetExecutionContext):
        op_context = context.op_execution_context
    else:
        op_context = context
    partitions: Sequence[str] = [""]
    if op_context.has_partition_key or op_context.has_partition_key_range:
        partitions = op_context.partition_keys

    name = program if isinstance(program, str) else program.name
    # Items of different types may share a name.
    if isinstance(program, WorkspaceItem):
        name = f"{name}.{program.type}"
    op_name = op_context.op_def.name
    return [f"{op_name}/{name}/{partition}" for partition in partitions]
