"""The probes of `doctor --smoke` for what starting and watching a pipeline assume of Fabric."""

import base64
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from fabric_assets.engines.fabric.activity_runs import (
    ended_activities,
    query_activity_runs,
)
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.fabric.workspace import WorkspaceClient
from fabric_assets.engines.runner import Compute, WorkspaceItem
from fabric_assets.errors import FabricAssetsError
from fabric_assets.workspace.same_version import (
    first_difference,
    git_status,
    pipeline_content,
)
from fabric_assets.workspace.watch.runs import runs_of

_SENT: dict[str, Any] = {"shops": [7, 8]}
_FAILING = "Fail with what was sent"
_EXPECTED_ERROR = "It got 2 shops"
# It always fails, since its error is the one thing by which a pipeline can answer.
_CONTENT = {
    "properties": {
        "parameters": {"shops": {"type": "array", "defaultValue": []}},
        "activities": [
            {
                "name": _FAILING,
                "type": "Fail",
                "dependsOn": [],
                "typeProperties": {
                    "message": {
                        "value": "It got @{length(pipeline().parameters.shops)} shops",
                        "type": "Expression",
                    },
                    "errorCode": "Smoke",
                },
            },
        ],
    },
}

InAStep = Callable[[Callable[[dg.OpExecutionContext], str]], str]


@dataclass
class TrialPipeline:
    """A pipeline of one activity, which touches no data."""

    spark: FabricSparkResource
    name: str
    in_a_step: InAStep
    _began: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def _workspace(self) -> WorkspaceClient:
        return self.spark.connect().workspace

    def probes(self) -> Iterator[tuple[str, Callable[[], str]]]:
        yield "A pipeline's definition", self._definition
        yield "A pipeline's parameters", self._parameters
        yield "A pipeline's list of runs", self._runs
        yield "A pipeline's activities", self._activities
        yield "Git status", self._git

    def remove(self) -> None:
        workspace = self._workspace
        for item in workspace.items("DataPipeline"):
            if item.display_name == self.name:
                workspace.transport.request(
                    "DELETE",
                    f"{workspace.path}/dataPipelines/{item.id}",
                )

    def _definition(self) -> str:
        """Creates the pipeline, and checks that Fabric gives its definition back unchanged."""
        workspace = self._workspace
        part = {
            "path": "pipeline-content.json",
            "payload": base64.b64encode(json.dumps(_CONTENT).encode()).decode(),
            "payloadType": "InlineBase64",
        }
        body = {"displayName": self.name, "definition": {"parts": [part]}}
        path = f"{workspace.path}/dataPipelines"
        workspace.finish(
            workspace.transport.request(
                "POST",
                path,
                body=body,
                repeatable=False,
            ),
        )
        returned = pipeline_content(workspace, self.name)
        if difference := first_difference(_CONTENT, returned, {}, {}):
            raise FabricAssetsError(
                f"Fabric gives it back changed at {difference}, so only git can confirm a"
                " version.",
            )
        return "it came back as it was sent"

    def _parameters(self) -> str:
        def start(context: dg.OpExecutionContext) -> str:
            try:
                with self.spark.claim(context, [self.name], self.name) as job:
                    job.run(
                        WorkspaceItem("DataPipeline", self.name),
                        _SENT,
                        Compute(),
                    )
            except FabricAssetsError as error:
                if _EXPECTED_ERROR in str(error):
                    return (
                        "a list arrived, and the run failed as it was meant to"
                    )
                raise
            raise FabricAssetsError(
                "Fabric calls a pipeline Completed though it failed.",
            )

        return self.in_a_step(start)

    def _runs(self) -> str:
        runs = runs_of(self._workspace, self.name)
        if [run.status for run in runs] != ["Failed"]:
            raise FabricAssetsError(
                f"It has {[run.status for run in runs]}, and not one failure.",
            )
        return f"its run is listed, and took {runs[0].seconds} s"

    def _activities(self) -> str:
        for run in runs_of(self._workspace, self.name):
            # For its own error.
            list(query_activity_runs(self._workspace, run.id, self._began))
            for activity in ended_activities(
                self._workspace,
                run.id,
                self._began,
            ):
                if (
                    activity.name == _FAILING
                    and _EXPECTED_ERROR in activity.error
                ):
                    return "the activity that failed is named, with its error"
        raise FabricAssetsError(
            "None is listed. Runs get their verdict, but name no activity.",
        )

    def _git(self) -> str:
        """A workspace need not have git, so this fails only for a reply that cannot be used."""
        try:
            status = git_status(self._workspace)
        except FabricAssetsError as error:
            return f"not given, so definitions are compared. {error}"
        if "workspaceHead" not in status:
            raise FabricAssetsError("It names no commit.")
        return f"it names the commit, and {len(status.get('changes') or ())} change(s)"
