"""The activities of a pipeline's run on Fabric.

The query for them is not in Microsoft's spec. So it only ever explains a run: whatever
it answers, nothing here raises, and the run's own status decides.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from fabric_assets.engines.fabric.workspace import WorkspaceClient, is_guid
from fabric_assets.engines.runner import INTERRUPTS

_ENDED = ("Succeeded", "Failed", "Cancelled")
_CALLS_OF_PIPELINES = ("executepipeline", "invokepipeline")
_CONTAINERS = (
    "foreach",
    "until",
    "ifcondition",
    "switch",
    *_CALLS_OF_PIPELINES,
)
# Around the run's own times, since the query needs a window.
_MARGIN = timedelta(hours=1)
_PATIENCE_SECONDS = 10
_MOST_PAGES = 50
_DEEPEST_CHILD = 8
_LONGEST_ERROR = 500  # characters
_FAILURES_NAMED = 3
_SECONDS_BETWEEN_LOOKS = 30


@dataclass(frozen=True)
class FabricActivity:
    """One run of one activity.

    Its input and output are left out, since they may hold secrets.
    """

    id: str
    # After those of the activities that called its pipeline, as in: Run gold/Load
    name: str
    type: str
    status: str
    seconds: float | None
    error: str

    @property
    def is_container(self) -> bool:
        """Whether it only runs other activities, which then tell more than it does."""
        return self.type.lower() in _CONTAINERS

    def __str__(self) -> str:
        took = "" if self.seconds is None else f" after {self.seconds:g} s"
        cause = f": {self.error}" if self.error else "."
        return f"{self.name} {self.status.lower()}{took}{cause}"


def ended_activities(
    workspace: WorkspaceClient,
    run_id: str,
    since: datetime,
) -> list[FabricActivity]:
    """Returns the ended activities of a run and its children, as far as Fabric tells."""
    activities: list[FabricActivity] = []
    try:
        for activity in _activities_of(workspace, run_id, since, callers=()):
            activities.append(activity)
    except INTERRUPTS:
        raise
    except Exception:
        # Of any kind, since not even the reply's shape is promised.
        pass
    return [activity for activity in activities if activity.status in _ENDED]


def failures_among(activities: Sequence[FabricActivity]) -> str:
    """Names the activities that failed by themselves, and else their containers."""
    failed = [
        activity for activity in activities if activity.status == "Failed"
    ]
    causes = [activity for activity in failed if not activity.is_container]
    sentences = []
    for activity in causes or failed:
        sentence = f"{activity.name} failed: {activity.error}"
        if sentence not in sentences:
            sentences.append(sentence)
    shown = sentences[:_FAILURES_NAMED]
    more = len(sentences) - len(shown)
    if more:
        shown.append(f"And {more} more.")
    return " ".join(shown)


def seconds_by_name(activities: Sequence[FabricActivity]) -> dict[str, float]:
    """The time of each activity that does work of its own, over all of its turns."""
    seconds: dict[str, float] = {}
    for activity in activities:
        if activity.seconds is not None and not activity.is_container:
            seconds[activity.name] = (
                seconds.get(activity.name, 0) + activity.seconds
            )
    return seconds


@dataclass
class ActivityLog:
    """Shows each activity of a running pipeline once, when it has ended."""

    workspace: WorkspaceClient
    since: datetime
    show: Callable[[str], None]
    activities: dict[str, FabricActivity] = field(default_factory=dict)  # by id
    _next_look: float = 0

    def look(self, run_id: str, has_ended: bool) -> None:
        """Shows the activities that have newly ended, if it is time to ask again."""
        now = self.workspace.clock.now()
        if now < self._next_look and not has_ended:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        for activity in ended_activities(self.workspace, run_id, self.since):
            if activity.id not in self.activities:
                self.activities[activity.id] = activity
                self.show(str(activity))


def _activities_of(
    workspace: WorkspaceClient,
    run_id: str,
    since: datetime,
    callers: tuple[str, ...],
) -> Iterator[FabricActivity]:
    for row in query_activity_runs(workspace, run_id, since):
        names = (*callers, str(row["activityName"]))
        child = _child_run_of(row)
        if child and child != run_id and len(callers) < _DEEPEST_CHILD:
            # An older kind of child cannot be asked about.
            with suppress(Exception):
                yield from _activities_of(
                    workspace,
                    child,
                    since,
                    callers=names,
                )
        activity_id = row.get("activityRunId")
        if not activity_id:
            activity_id = (*names, row.get("iterationHash"))
        yield FabricActivity(
            id=str(activity_id),
            name="/".join(names),
            type=str(row.get("activityType")),
            status=str(row.get("status")),
            seconds=_seconds_of(row),
            error=_error_of(row),
        )


def _seconds_of(row: dict[str, Any]) -> float | None:
    milliseconds = row.get("durationInMs")
    if not isinstance(milliseconds, int | float):
        return None
    return milliseconds / 1000


def _error_of(row: dict[str, Any]) -> str:
    """Returns a failed activity's message, on one line."""
    if row.get("status") != "Failed":
        return ""
    error = row.get("error")
    if isinstance(error, dict):
        error = error.get("message")
    words = str(error or "").split()
    return " ".join(words)[:_LONGEST_ERROR]


def _child_run_of(row: dict[str, Any]) -> str | None:
    output = row.get("output")
    is_call = str(row.get("activityType")).lower() in _CALLS_OF_PIPELINES
    if not (is_call and isinstance(output, dict)):
        return None
    child = str(output.get("pipelineRunId") or output.get("runId"))
    return child if is_guid(child) else None


def query_activity_runs(
    workspace: WorkspaceClient,
    run_id: str,
    since: datetime,
) -> Iterator[Any]:
    """Yields the reply's rows as they are. Unlike the rest of this module, it raises."""
    path = f"{workspace.path}/datapipelines/pipelineruns/{run_id}/queryactivityruns"
    body = {
        "filters": [],
        "orderBy": [{"orderBy": "ActivityRunStart", "order": "ASC"}],
        "lastUpdatedAfter": f"{since.astimezone(UTC) - _MARGIN:%FT%TZ}",
        "lastUpdatedBefore": f"{datetime.now(UTC) + _MARGIN:%FT%TZ}",
    }
    for _ in range(_MOST_PAGES):
        reply = workspace.transport.request(
            "POST",
            path,
            body=body,
            patience=_PATIENCE_SECONDS,
        )
        content = reply.json()
        # Microsoft's docs show a bare array, and users report pages.
        page = content if isinstance(content, dict) else {"value": content}
        yield from page["value"]
        token = page.get("continuationToken")
        if not token or token == body.get("continuationToken"):
            return
        body["continuationToken"] = token
