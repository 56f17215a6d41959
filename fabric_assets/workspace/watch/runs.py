"""The runs of a watched pipeline, as Fabric lists them."""

from dataclasses import dataclass
from datetime import UTC, datetime

from fabric_assets.engines.fabric.activity_runs import (
    FabricActivity,
    ended_activities,
)
from fabric_assets.engines.fabric.models import JobInstance
from fabric_assets.engines.fabric.workspace import (
    PIPELINES,
    Runnable,
    WorkspaceClient,
)

# The id of the run on Fabric that a Dagster run records.
RUN_TAG = "fabric-assets/pipeline_run"
PIPELINE_TAG = "fabric-assets/pipeline"  # the name of that run's pipeline
# On a recording that had no access to a table.
UNREAD_TAG = "fabric-assets/tables_unread"


@dataclass(frozen=True)
class WatchedRun:
    id: str
    status: str
    failure: str
    start: datetime
    end: datetime | None  # None while it is under way

    @classmethod
    def of(cls, job: JobInstance) -> "WatchedRun":
        """Converts Fabric's job. One without a time, as in the queue, counts as of now."""
        now = datetime.now(UTC)
        end = (job.end_time_utc or now) if job.has_ended else None
        return cls(
            job.id,
            job.status,
            job.failure,
            job.start_time_utc or end or now,
            end,
        )

    @property
    def has_succeeded(self) -> bool:
        return self.status == "Completed"

    @property
    def seconds(self) -> float | None:
        return (
            round((self.end - self.start).total_seconds(), 1)
            if self.end
            else None
        )

    def activities(self, workspace: WorkspaceClient) -> list[FabricActivity]:
        return ended_activities(workspace, self.id, self.start)


def runs_of(workspace: WorkspaceClient, pipeline: str) -> list[WatchedRun]:
    """The runs of a pipeline that Fabric lists, oldest first.

    It lists only the last 100 that have ended. A run that it dropped, because another
    was under way, is left out.
    """
    runnable = Runnable(
        workspace,
        PIPELINES,
        workspace.item_id("DataPipeline", pipeline),
    )
    runs = (
        WatchedRun.of(job) for job in runnable.jobs() if job.status != "Deduped"
    )
    return sorted(runs, key=lambda run: run.start)
