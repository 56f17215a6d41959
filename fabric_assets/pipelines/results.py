"""What became of a pipeline's run, and of each of its activities."""

from dataclasses import dataclass, field
from typing import Any, Literal

ActivityStatus = Literal["Succeeded", "Failed", "Skipped"]


class ActivityFailed(Exception):
    """An activity failed as it would on Fabric, so the pipeline may handle that."""

    def __init__(
        self,
        message: str,
        code: str = "",
        output: Any = None,
        detail: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.output = output
        self.detail = detail  # a notebook's traceback


@dataclass
class ActivityRun:
    pipeline: str
    name: str
    type: str
    status: ActivityStatus
    depth: int = 0  # of loops, branches and child pipelines around it
    # Of the loops around it, such as: item 2 of 3, {"table":"a"}.
    turns: tuple[str, ...] = ()
    input: Any = None  # its settings, with the expressions worked out
    output: Any = None
    error: str | None = None
    error_code: str = ""
    detail: str = ""
    seconds: float = 0
    not_run: str | None = None  # why it has its status without having run
    # Of a container's failure: what failed within it.
    cause: "ActivityRun | None" = None

    @property
    def failure(self) -> str:
        """Names the pipeline, the activity, the loop's item and the cause."""
        if self.cause:
            return self.cause.failure
        turns = f" ({'; '.join(self.turns)})" if self.turns else ""
        return f"{self.pipeline}/{self.name}{turns} failed: {self.error}"


@dataclass
class PipelineRun:
    """Example: `run["Get sources"].output["count"]`, or `run.status == "Succeeded"`."""

    name: str
    status: ActivityStatus = "Succeeded"
    # As they ended, children's too.
    activities: list[ActivityRun] = field(default_factory=list)
    return_value: dict[str, Any] = field(default_factory=dict)
    cause: ActivityRun | None = None

    def runs_of(self, activity: str) -> list[ActivityRun]:
        """One for each turn of a loop.

        The name may be written as `Pipeline/Activity`.
        """
        return [
            run
            for run in self.activities
            if activity in (run.name, f"{run.pipeline}/{run.name}")
        ]

    def __getitem__(self, activity: str) -> ActivityRun:
        """Its last run."""
        if runs := self.runs_of(activity):
            return runs[-1]
        raise KeyError(activity)

    @property
    def failures(self) -> list[ActivityRun]:
        """Each activity that failed by itself, whether or not that was handled."""
        return [
            run
            for run in self.activities
            if run.error is not None and not run.cause
        ]
