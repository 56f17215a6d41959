"""One attempt at a pipeline that is one step, on Fabric.

It starts the workspace's own.
"""

from collections.abc import Callable, Iterable
from datetime import datetime

from fabric_assets.engines.fabric.activity_runs import (
    ActivityLog,
    failures_among,
    seconds_by_name,
)
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.fabric.transport import Clock
from fabric_assets.engines.runner import Compute, WorkspaceItem
from fabric_assets.errors import FabricAssetsError
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.effects import WIPING
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.pipeline_reading import DAY_OF_A_NOTEBOOK
from fabric_assets.workspace.notebook_attempt import (
    NotebookAttempt,
    NotebookReport,
)
from fabric_assets.workspace.records import slowest
from fabric_assets.workspace.writes import SeenWrites

# A Warehouse publishes its Delta logs in the background. Others have seen that take up
# to 12 s.
_PAUSES_FOR_A_WAREHOUSE = (2, 4, 8, 16)


def wait_for_warehouses(
    job: WorkspaceJob,
    tables: Iterable[Location],
    has_changed: Callable[[Location], bool],
    clock: Clock,
) -> None:
    """Gives each Warehouse table that looks unchanged a little time to show its new version."""
    entries = (job.manifest.table_at.get(table) for table in tables)
    waiting = [
        entry.place
        for entry in entries
        if entry and entry.store_type != "Lakehouse"
    ]
    for pause in _PAUSES_FOR_A_WAREHOUSE:
        waiting = [table for table in waiting if not has_changed(table)]
        if not waiting:
            return
        clock.sleep(pause)


class FabricPipelineAttempt(NotebookAttempt):
    """Starts the workspace's own pipeline, and follows it to its end.

    Nothing is added to the pipeline, so only the tables' logs tell what it wrote.
    """

    def _run_notebook(self, report: NotebookReport) -> None:
        """Runs the pipeline on Fabric, logs its activities, and waits for its tables to show."""
        step = self._step
        spark = self._target.spark
        assert isinstance(spark, FabricSparkResource)
        workspace = spark.connect().workspace
        arguments = step.arguments_on(self._night.day)
        arguments.pop(DAY_OF_A_NOTEBOOK, None)

        log = ActivityLog(
            workspace,
            self._earliest_start(),
            self._context.log.info,
        )
        pipeline = WorkspaceItem(
            "DataPipeline",
            step.name,
            appends=True,
            may_start=self._may_start,
            on_poll=log.look,
        )
        scope = f"workspace/{step.entry.path}/{self._night.day}"
        work = fingerprint(scope, step.code_version, arguments)
        try:
            with self._target.claim(self._context, scope, work) as job:
                self._attempt.job_token = job.token
                outcome = job.run(pipeline, arguments, Compute())
        except FabricAssetsError as error:
            if failures := failures_among(list(log.activities.values())):
                error.args = (f"{failures} {error}",)
            raise
        finally:
            self._facts.slowest = slowest(
                seconds_by_name(list(log.activities.values())),
            )

        self._attempt.job_id = outcome.job_id
        self._attempt.running_seconds = outcome.running_seconds
        report.metadata["job_id"] = outcome.job_id
        if handled := failures_among(list(log.activities.values())):
            report.notes.append(f"{handled} The pipeline handled that.")
        wait_for_warehouses(
            self._job,
            step.reading.writes,
            self._has_changed,
            workspace.clock,
        )

    def _earliest_start(self) -> datetime:
        """When the job began, at the earliest. One that is taken over precedes this attempt."""
        return self._attempt.start_time - self._target.spark.time_limit

    def _has_changed(self, table: Location) -> bool:
        return self._tables.version(table) != self._before.get(table)

    def _seen_writes(self) -> SeenWrites:
        return SeenWrites(is_complete=False)

    def _note_changes(self, report: NotebookReport, seen: SeenWrites) -> None:
        """Records the changes, and marks appends to a Warehouse from the pipeline's own code.

        A Warehouse's log does not say how rows came.
        """
        super()._note_changes(report, seen)
        reading = self._step.reading
        cleared = reading.tables(*WIPING, "delete")
        only_appended = set(reading.tables("append")) - set(cleared)
        changes = list(self._facts.changes or ())
        for index, change in enumerate(changes):
            if change.table in only_appended and self._is_in_a_database(
                change.table,
            ):
                changes[index] = change.model_copy(update={"appended": True})
        self._facts.changes = changes

    def _is_in_a_database(self, table: Location) -> bool:
        entry = self._job.manifest.table_at.get(table)
        return bool(entry and entry.store_type != "Lakehouse")

    def _handle_failure(self, report: NotebookReport, seen: SeenWrites) -> None:
        super()._handle_failure(report, seen)
        report.may_retry = False  # its activities have retries of their own
