"""A team's pipelines in the stand-in: their definitions, runs and activities, and git's status."""

import base64
import json
import traceback
import uuid
from datetime import UTC, datetime

from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets_tests.support.standin.jobs import Job

_ACTIVITIES_IN_A_PAGE = 2


def activity_run(name, kind="Copy", error=None, seconds=1, **fields):
    """One row of the query for activities. It has an `error` even if it succeeded."""
    return {
        "activityName": name,
        "activityType": kind,
        "activityRunId": str(uuid.uuid4()),
        "pipelineName": str(uuid.uuid4()),
        "status": "Failed" if error else "Succeeded",
        "durationInMs": seconds * 1000,
        "error": {"errorCode": "2200" if error else "", "message": error or ""},
        "input": {"password": "in the input"},
        "output": {},
        **fields,
    }


class PipelineRoutes:
    def __init__(self):
        self.pipeline_contents = {}
        # As users report it; Microsoft's docs show a bare array.
        self.pages_activities = True
        self.child_activities = {}  # by the id of the child's run
        self.git_head = None  # None if the workspace is not connected to git
        self.changed_in_workspace = []  # the names of notebooks that are not committed
        self.is_viewer = False

    def deploy(self, folder, work=None):
        """Adds a folder's notebooks and pipelines as git would, and gives their ids by name.

        `work` is what each of the pipelines does.
        """
        ids = {item["displayName"]: item["id"] for item in self.items}
        logical_ids = {}
        pipelines = {}
        for file in sorted(folder.rglob(".platform")):
            platform = json.loads(file.read_text())
            kind = platform["metadata"]["type"]
            name = platform["metadata"]["displayName"]
            logical_ids[name] = platform["config"]["logicalId"]
            if kind == "Notebook":
                ids[name] = self.add(
                    kind,
                    name,
                    (file.parent / "notebook-content.py").read_text(),
                )
            elif kind == "DataPipeline":
                ids[name] = self.add(kind, name, work=work)
                pipelines[name] = (
                    file.parent / "pipeline-content.json"
                ).read_text()
        for name, text in pipelines.items():
            for item in logical_ids.keys() & ids.keys():
                text = text.replace(logical_ids[item], ids[item])
            content = self.pipeline_contents[ids[name]] = json.loads(text)
            content["properties"]["lastPublishTime"] = "2026-01-01T00:00:00Z"
            self.declared[ids[name]] = list(
                content["properties"].get("parameters") or ()
            )
        return ids

    def run_on_schedule(self, item_id, **fields):
        """Runs a pipeline to its end, as Fabric's own schedule does."""
        job = Job(
            item_id=item_id,
            job_type="Pipeline",
            invoke_type="Scheduled",
            **fields,
        )

        def execute(parameters):
            try:
                return {
                    "result": self.work[item_id]
                    and self.work[item_id](parameters)
                }
            except Exception as error:
                failure = {
                    "errorCode": "Failed",
                    "message": f"An activity failed: {error}",
                }
                return {"traceback": traceback.format_exc(), "failure": failure}

        job.run(execute)
        job.finished = job.finished or datetime.now(UTC)
        self.jobs.append(job)
        return job

    def _create_pipeline(self, query, body):
        """Takes only a pipeline of one Fail activity, whose message it works out."""
        [part] = body["definition"]["parts"]
        content = json.loads(base64.b64decode(part["payload"]))
        [fail] = content["properties"]["activities"]

        def work(parameters):
            message = ExpressionScope({"parameters": parameters}).evaluate(
                fail["typeProperties"]["message"]
            )
            self.jobs[-1].activities.append(
                activity_run(fail["name"], "Fail", message)
            )
            raise RuntimeError(message)

        declared = list(content["properties"]["parameters"])
        item_id = self.add(
            "DataPipeline", body["displayName"], work=work, parameters=declared
        )
        self.pipeline_contents[item_id] = content
        return self._later(self.items[-1])

    def _delete_pipeline(self, query, body, item_id):
        return self._delete(query, body, item_id)

    def _activities(self, query, body, run_id):
        runs = {
            job.id: job.activities for job in self.jobs
        } | self.child_activities
        has_times = {"lastUpdatedAfter", "lastUpdatedBefore"} <= body.keys()
        rows = runs.get(run_id, []) if has_times else []
        if not self.pages_activities:
            return 200, rows, {}
        start = int(body.get("continuationToken") or 0)
        end = start + _ACTIVITIES_IN_A_PAGE
        token = str(end) if end < len(rows) else None
        return 200, {"value": rows[start:end], "continuationToken": token}, {}

    def _git(self, query, body):
        if self.git_head is None:
            return (
                400,
                {
                    "errorCode": "WorkspaceNotConnectedToGit",
                    "message": "No git.",
                },
                {},
            )
        changes = [
            {
                "itemMetadata": {
                    "itemIdentifier": {"objectId": str(uuid.uuid4())},
                    "itemType": "Notebook",
                    "displayName": name,
                },
                "workspaceChange": "Modified",
                "conflictType": "None",
            }
            for name in self.changed_in_workspace
        ]
        head = {
            "workspaceHead": self.git_head,
            "remoteCommitHash": self.git_head,
        }
        return self._later({**head, "changes": changes})
