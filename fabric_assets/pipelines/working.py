"""Does a pipeline's work on this machine: its notebooks, and its activities on data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.engines.local.resource import LocalJob
from fabric_assets.engines.runner import Compute
from fabric_assets.errors import FabricAssetsError, SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.folder import Item
from fabric_assets.notebook_source.redaction import without_secrets
from fabric_assets.pipelines import copying, looking
from fabric_assets.pipelines.options import ActivityOptions
from fabric_assets.pipelines.results import ActivityFailed, ActivityRun
from fabric_assets.pipelines.stores import Stores
from fabric_assets.project.settings import Project

_INDENT = "  "
_NOTEBOOK_ERROR_CODE = "2451"  # Fabric's, for a notebook that failed


@dataclass
class LocalWorker:
    """Runs a pipeline's notebooks and its activities on data, on this machine."""

    project: Project
    onelake: Path
    job: LocalJob  # a pattern for each notebook's own
    show: Callable[[str], None]
    compute: Compute = field(default_factory=Compute)
    at: datetime | None = None
    day: str = ""  # for notebooks that have a `day_parameter`
    warnings: list[str] = field(default_factory=list)

    def arguments_of(
        self,
        item: Item,
        passed: dict[str, Any],
    ) -> dict[str, Any]:
        config = self.project.config.of(item.name)
        day = (
            {config.day_parameter: self.day}
            if config.day_parameter and self.day
            else {}
        )
        return passed | config.parameters | day

    def run_notebook(
        self,
        key: str,
        item: Item,
        arguments: dict[str, Any],
        time_limit: timedelta,
    ) -> dict[str, Any]:
        """Runs a notebook, and returns the activity's output. Its error fails the activity."""
        values = self.arguments_of(item, arguments)
        if odd := [name for name in values if not name.isidentifier()]:
            raise SettingsError(
                f"It passes {odd[0]!r}, which is no name of a parameter.",
            )
        notebook = self.project.folder.notebook(item)
        # As on Fabric, even a notebook without a parameter cell gets the values.
        notebook = notebook.with_parameter_names(values) if values else notebook
        notebook = replace(notebook.for_parameters(values), watches_writes=True)
        job = replace(self.job, time_limit=min(time_limit, self.job.time_limit))
        job.is_for_pipeline = True
        try:
            exit_value = job.run(notebook, values, self.compute).exit_value
        except FabricAssetsError as error:
            self.after_notebook(item, values, job, has_succeeded=False)
            if isinstance(error, SettingsError):
                raise
            about = {
                "ename": "Error",
                "evalue": str(error),
                "traceback": [error.detail],
            }
            output = _notebook_output("Failed", None, about)
            raise ActivityFailed(
                str(error),
                _NOTEBOOK_ERROR_CODE,
                output,
                error.detail,
            ) from None
        self.after_notebook(item, values, job, has_succeeded=True)
        return _notebook_output("Succeeded", exit_value, None)

    def after_notebook(
        self,
        item: Item,
        values: dict[str, Any],
        job: LocalJob,
        *,
        has_succeeded: bool,
    ) -> None:
        """Is called after each notebook, for a subclass that keeps track of writes."""

    def note_write(self, table: Location, has_finished: bool) -> None:
        """Is called before and after a Copy writes a table, for such a subclass."""

    def run_on_data(
        self,
        key: str,
        kind: str,
        settings: dict[str, Any],
    ) -> dict[str, Any]:
        folder = self.project.folder
        folders = Folders.of_onelake(self.onelake, folder.names())
        stores = Stores(folder, folders, lambda: self.at or datetime.now(UTC))
        options = ActivityOptions(settings)
        if kind == "copy":
            return copying.copy(stores, options, self.note_write)
        if kind == "lookup":
            return looking.lookup(stores, options, self.warnings.append)
        if kind == "delete":
            return looking.delete(stores, options)
        return looking.get_metadata(stores, options)

    def show_start(self, title: str, depth: int) -> None:
        self.show(_INDENT * depth + title)

    def show_end(self, run: ActivityRun) -> None:
        if run.not_run:
            outcome = f"not run, because {run.not_run}"
        elif run.status == "Skipped":
            outcome = "skipped"
        else:
            outcome = f"{run.status.lower()} in {run.seconds:.1f} s"
        self.show(
            without_secrets(f"{_INDENT * run.depth}{run.name}: {outcome}"),
        )


def _notebook_output(
    status: str,
    exit_value: str | None,
    error: Any,
) -> dict[str, Any]:
    result = {
        "runStatus": status,
        "exitValue": exit_value,
        "error": error,
        "runId": "local",
    }
    return {
        "status": status,
        "result": result,
        "message": "",
        "executionDuration": 0,
    }
