"""The things in a workspace's job that have attempts: its notebooks, and its tables' checks."""

from pydantic import BaseModel

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.manifest import ModelEntry
from fabric_assets.project.steps import Step, record_key


class NotebookTask(BaseModel, frozen=True):
    """Something that has attempts: a notebook, a pipeline, or a table's or model's check."""

    key: str  # names the folder of its attempts
    name: str  # of the notebook, the table or the semantic model
    tables: tuple[str, ...]
    takes_day: bool
    is_check: bool = False
    is_setup: bool = False

    @property
    def title(self) -> str:
        return f"The check of {self.name}" if self.is_check else self.name

    @classmethod
    def of_step(cls, step: Step) -> "NotebookTask":
        return cls(
            key=step.record_key,
            name=step.name,
            tables=tuple(map(str, step.reading.writes)),
            takes_day=step.has_days,
            is_setup=step.is_setup,
        )

    @classmethod
    def of_model(cls, model: ModelEntry) -> "NotebookTask":
        """The check that a semantic model's tables and columns exist."""
        return cls(
            key=record_key(
                f"check_{model.name}",
                "model",
                model.name,
                model.logical_id,
            ),
            name=model.name,
            tables=tuple(str(used.place) for used in model.direct_lake),
            takes_day=False,
            is_check=True,
        )

    @classmethod
    def of_check(cls, job: WorkspaceJob, table: Location) -> "NotebookTask":
        """A table that is written day by day has a verdict for each day."""
        owner = (job.whole or job).owners.get(table) or job.owners.get(table)
        return cls(
            key=record_key(f"check_{table}", "check", str(table)),
            name=str(table),
            tables=(str(table),),
            takes_day=bool(owner and owner.takes_day),
            is_check=True,
        )
