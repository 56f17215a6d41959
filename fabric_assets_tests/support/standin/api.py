"""Fabric's REST API. Every exchange is checked against the spec, when there is one."""

import base64
import json
import re
import threading
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from urllib.parse import quote

from fabric_assets_tests.support.standin import items, sql_endpoint
from fabric_assets_tests.support.standin.client import (
    SECRET,
    FastClock,
    StandInResource,
)
from fabric_assets_tests.support.standin.jobs import NO_STATE, Job, mangled
from fabric_assets_tests.support.standin.notebooks import (
    as_ipynb,
    code_cells,
    compute_type,
)
from fabric_assets_tests.support.standin.onelake import OneLake
from fabric_assets_tests.support.standin.pipelines import PipelineRoutes
from fabric_assets_tests.support.standin.server import serve, stop

W = "/workspaces/([^/]+)"
ROUTES = {
    "workspaces": "GET /workspaces",
    "workspace": f"GET {W}",
    "items": f"GET {W}/items",
    "lakehouse": f"GET {W}/lakehouses/([^/]+)",
    "create": f"POST {W}/notebooks",
    "read": f"POST {W}/notebooks/([^/]+)/getDefinition",
    "update": f"POST {W}/notebooks/([^/]+)/updateDefinition",
    "delete": f"DELETE {W}/notebooks/([^/]+)",
    "folders": f"GET {W}/folders",
    "create_folder": f"POST {W}/folders",
    "pipeline": f"POST {W}/dataPipelines/([^/]+)/getDefinition",
    "activities": f"POST {W}/datapipelines/pipelineruns/([^/]+)/queryactivityruns",
    "create_pipeline": f"POST {W}/dataPipelines",
    "delete_pipeline": f"DELETE {W}/dataPipelines/([^/]+)",
    "git": f"GET {W}/git/status",
    "dataflow_parameters": f"GET {W}/dataflows/([^/]+)/parameters",
    "refresh": f"POST {W}/sqlEndpoints/([^/]+)/refreshMetadata",
    "operation": "GET /operations/([^/]+)(/result)?",
    "submit": f"POST {W}/(\\w+)/([^/]+)/jobs/(\\w+)/instances",
    "instances": f"GET {W}/items/([^/]+)/jobs/instances",
    "poll": f"GET {W}/items/[^/]+/jobs/instances/([^/]+)",
    "cancel": f"POST {W}/items/[^/]+/jobs/instances/([^/]+)/cancel",
    "details": f"GET {W}/notebooks/[^/]+/jobs/execute/instances/([^/]+)",
    "sessions": f"GET {W}/\\w+/([^/]+)/livySessions",
    "log": f"GET {W}/\\w+/[^/]+/livySessions/([^/]+)/applications/[^/]+/logs",
}
SPARK_NOISE = (
    b"2026-01-01 06:35:01,120 INFO SparkContext [main]: Running Spark\n"
    b"26/01/01 06:35:02 WARN NativeCodeLoader: No native library\n"
    b"\tat org.apache.spark.SparkContext.<init>(SparkContext.scala:1)\n"
)
ELSEWHERE = "https://wabi-redirect.invalid"  # real replies point at other hosts


@dataclass
class Fault:
    status: int | None  # None drops the connection
    code: str = "Fault"
    headers: dict = field(default_factory=dict)
    takes_effect: bool = False
    body: object = None  # in place of an error's


def error(status, code, message="As a test asked.", headers=()):
    return status, {"errorCode": code, "message": message}, dict(headers)


class Fabric(PipelineRoutes):
    def __init__(self, pool, spec):
        super().__init__()
        self.pool = pool
        self.spec = spec
        self.workspace_id = pool.workspace_id
        self.items = []
        self.sources = {}
        self.operations = {}
        self.jobs = []
        self.next_jobs = []
        self.faults = defaultdict(list)
        self.calls = []
        self.violations = []
        self.schema = None
        self.careless_quoting = False
        self.tokens_valid_from = 0
        self.ignores_cancels = self.mangles_parameters = False
        # lakehouses, apart from `schema`, which holds for all.
        self.with_schemas = set()
        self.work = {}
        self.declared = {}
        self.folders = []
        # None while it is being provisioned.
        self.endpoint_id = str(uuid.uuid4())
        # each refresh's table statuses
        self.unreadable_tables = set()
        self.refreshes = []
        # How often a refresh is still running; None answers 200 at once.
        self.refresh_polls = 1
        self.other_workspaces = {
            str(uuid.uuid4()): name for name in ("HR", "Ops")
        }
        self.lakehouse_id = self.add("Lakehouse", "Sales")
        self.folder = pool.storage / self.workspace_id / self.lakehouse_id
        self.onelake = OneLake(pool.storage, self._accepts)
        self._servers = serve(self._respond), serve(self.onelake.respond)
        self.addresses = {
            "api_url": f"{self._servers[0].url}/v1",
            "onelake_url": self._servers[1].url,
        }

    @property
    def paused(self):
        return self.onelake.paused

    @paused.setter
    def paused(self, is_paused):
        self.onelake.paused = is_paused

    def close(self):
        for job in self.jobs:
            job.cancels += 1
            job.release.set()
        for server in self._servers:
            stop(server)

    def resource(self, **options):
        names = {"workspace": "Retail Data", "lakehouse": "Sales"}
        return StandInResource(**{**names, **self.addresses, **options})

    def add(
        self,
        kind,
        name,
        source=None,
        description="",
        *,
        work=None,
        parameters=None,
        folder=None,
    ):
        """`work` is what a pipeline, dataflow or copy job does: it gets the parameters, and fails
        the job by raising. `parameters` names those that it declares; without them its definition
        cannot be read. `folder` is a path such as "Loads/Daily"."""
        item = {
            "id": str(uuid.uuid4()),
            "type": kind,
            "displayName": name,
            "description": description,
        }
        if folder:
            item["folderId"] = items.folder_id(self.folders, folder)
        self.items.append(item)
        self.work[item["id"]] = work
        self.declared[item["id"]] = parameters
        self.sources[item["id"]] = source
        return item["id"]

    def add_elsewhere(self, workspace, lakehouse):
        """Adds a lakehouse to HR or Ops, and gives its folder."""
        [workspace_id] = [
            key
            for key, name in self.other_workspaces.items()
            if name == workspace
        ]
        item_id = self.add("Lakehouse", lakehouse)
        self.items[-1]["workspaceId"] = workspace_id
        return self.pool.storage / workspace_id / item_id

    def schema_of(self, lakehouse_id):
        return "dbo" if lakehouse_id in self.with_schemas else self.schema

    def times(self, route):
        return [when for name, when in self.calls if name == route]

    def _accepts(self, token, audience):
        secret, given, issued, *_ = [*token.split("-"), "", ""]
        return (secret, given) == (SECRET, audience) and float(
            issued
        ) >= self.tokens_valid_from

    def _respond(self, request):
        path = request.path.removeprefix("/v1")
        body = json.loads(request.body) if request.body else None
        matches = (
            (n, re.fullmatch(route, f"{request.method} {path}"))
            for n, route in ROUTES.items()
        )
        name, found = next(
            ((n, found) for n, found in matches if found), ("unknown", None)
        )
        self.calls.append((name, FastClock.time))
        fault = self.faults[name].pop(0) if self.faults[name] else None
        if not self._accepts(
            request.headers.get("Authorization", "").removeprefix("Bearer "),
            "api",
        ):
            reply = error(401, "TokenExpired")
        elif request.method == "POST" and not request.body:
            reply = error(411, "LengthRequired")
        elif (
            found
            and name in ("items", "lakehouse")
            and found[1] in self.other_workspaces
        ):
            query = {**request.query, "workspace": found[1]}
            reply = getattr(self, f"_{name}")(query, body, *found.groups()[1:])
        elif not found or (
            path.startswith("/workspaces/") and found[1] != self.workspace_id
        ):
            reply = error(404, "WorkspaceNotFound")
        elif (
            self.is_viewer and request.method != "GET" and name != "activities"
        ):
            reply = error(403, "InsufficientPrivileges")
        elif self.paused and name not in ("workspaces", "workspace", "items"):
            reply = error(404, "CapacityNotActive")
        elif not fault or fault.takes_effect:
            arguments = found.groups()[path.startswith("/workspaces/") :]
            reply = getattr(self, f"_{name}")(request.query, body, *arguments)
        if fault:
            reply = error(
                fault.status or 500, fault.code, headers=fault.headers
            )
        status, content, headers = reply
        # These two routes are in Microsoft's docs, not in the spec.
        is_in_spec = name not in ("log", "activities")
        if self.spec and is_in_spec and not (fault and fault.body is not None):
            found = self.spec.check(
                request.method, path, request.query, body, status, content
            )
            self.violations += [f"{name}: {violation}" for violation in found]
        if fault and fault.body is not None:
            content = fault.body
        if fault and fault.status is None:
            return None
        text = (
            content
            if isinstance(content, str)
            else ""
            if content is None
            else json.dumps(content)
        )
        return status, {"RequestId": uuid.uuid4(), **headers}, text.encode()

    def _page(self, query, values, size=100):
        start = int(query.get("continuationToken", "at=0=").split("=")[1])
        page = {"value": values[start : start + size]}
        if start + size < len(values):
            token = quote(f"at={start + size}=")
            page |= {
                "continuationToken": token,
                "continuationUri": f"{ELSEWHERE}?{token}",
            }
        return 200, page, {}

    def _later(self, result, polls=1):
        operation = str(uuid.uuid4())
        self.operations[operation] = ["Running"] * polls + ["Succeeded"], result
        headers = {
            "Location": f"{ELSEWHERE}/{operation}",
            "x-ms-operation-id": operation,
        }
        return 202, None, {**headers, "Retry-After": 20}

    def _operation(self, query, body, operation, wants_result):
        states, result = self.operations[operation]
        if wants_result:
            return 200, result, {}
        when = dict.fromkeys(
            ("createdTimeUtc", "lastUpdatedTimeUtc"), "2026-01-01T00:00:00Z"
        )
        return (
            200,
            {"status": states.pop(0) if states[1:] else states[0], **when},
            {"Retry-After": 20},
        )

    def _workspaces(self, query, body):
        others = [
            {"id": key, "displayName": name, "description": ""}
            for key, name in self.other_workspaces.items()
        ]
        return self._page(
            query, [*others, self._workspace(query, body)[1]], size=2
        )

    def _workspace(self, query, body):
        found = {
            "id": self.workspace_id,
            "displayName": "Retail Data",
            "description": "",
        }
        return 200, {**found, "capacityId": str(uuid.UUID(int=1))}, {}

    def _items(self, query, body):
        found = [
            item
            for item in self.items
            if query.get("type") in (None, item["type"])
        ]
        found = [
            item
            for item in found
            if item.get("workspaceId") == query.get("workspace")
        ]
        return self._page(query, found, size=2)

    def _folders(self, query, body):
        return self._page(query, self.folders)

    def _create_folder(self, query, body):
        if any(
            folder["displayName"] == body["displayName"]
            for folder in self.folders
        ):
            return error(409, "FolderDisplayNameAlreadyInUse")
        folder_id = items.folder_id(self.folders, body["displayName"])
        return 201, {"id": folder_id, "displayName": body["displayName"]}, {}

    def _lakehouse(self, query, body, item_id):
        if item_id not in self.sources:
            return error(404, "ItemNotFound")
        root = f"https://onelake.dfs.fabric.microsoft.com/{self.workspace_id}/{item_id}"
        properties = {
            "oneLakeTablesPath": f"{root}/Tables",
            "oneLakeFilesPath": f"{root}/Files",
        }
        properties["sqlEndpointProperties"] = {
            "id": self.endpoint_id,
            "provisioningStatus": "Success"
            if self.endpoint_id
            else "InProgress",
        }
        if self.schema_of(item_id):
            properties["defaultSchema"] = self.schema_of(item_id)
        return (
            200,
            {"id": item_id, "type": "Lakehouse", "properties": properties},
            {},
        )

    def _refresh(self, query, body, endpoint_id):
        if endpoint_id != self.endpoint_id:
            return error(404, "ItemNotFound")
        found = sql_endpoint.sync(
            self.folder / "Tables", bool(self.schema), self.unreadable_tables
        )
        self.refreshes.append(found)
        if self.refresh_polls is None:
            return 200, {"value": found}, {}
        return self._later({"value": found}, self.refresh_polls)

    def _pipeline(self, query, body, item_id):
        if self.declared.get(item_id) is None:
            return error(403, "InsufficientPrivileges")
        content = self.pipeline_contents.get(item_id)
        return self._later(
            items.pipeline_definition(self.declared[item_id], content)
        )

    def _dataflow_parameters(self, query, body, item_id):
        if self.declared.get(item_id) is None:
            return error(403, "InsufficientPrivileges")
        names = self.declared[item_id]
        about = {
            "type": "String",
            "isRequired": False,
            "description": "",
            "defaultValue": "",
        }
        return self._page(query, [{"name": n, **about} for n in names])

    def _delete(self, query, body, item_id):
        if item_id not in self.sources:
            return error(404, "ItemNotFound")
        del self.sources[item_id]
        self.items[:] = [item for item in self.items if item["id"] != item_id]
        return 200, None, {}

    def _create(self, query, body):
        if any(
            item["displayName"] == body["displayName"] for item in self.items
        ):
            return error(400, "ItemDisplayNameAlreadyInUse")
        item_id = self.add(
            "Notebook", body["displayName"], description=body["description"]
        )
        if "folderId" in body:
            self.items[-1]["folderId"] = body["folderId"]
        self._update(query, body, item_id)
        return self._later(self.items[-1])

    def _update(self, query, body, item_id):
        [part] = body["definition"]["parts"]
        self.sources[item_id] = base64.b64decode(part["payload"]).decode()
        return 200, None, {}

    def _read(self, query, body, item_id):
        if item_id not in self.sources:
            return error(404, "ItemNotFound")
        # Read back, a notebook is not byte for byte what was sent.
        assert query["format"] == "ipynb"
        payload = base64.b64encode(
            json.dumps(as_ipynb(self.sources[item_id])).encode()
        ).decode()
        part = {
            "path": "notebook-content.ipynb",
            "payload": payload,
            "payloadType": "InlineBase64",
        }
        return self._later({"definition": {"parts": [part]}})

    def _submit(self, query, body, collection, item_id, job_type):
        if item_id not in self.sources:
            return error(404, "ItemNotFound")
        [kind] = [item["type"] for item in self.items if item["id"] == item_id]
        if (collection, job_type) not in items.SUBMIT_ROUTES.get(kind, ()):
            return error(400, "InvalidJobType")
        sent_compute = body.get("executionData", {}).get("compute")
        if kind == "Notebook" and sent_compute != compute_type(
            self.sources[item_id]
        ):
            return error(400, "ComputeTypeMismatch")
        job = self.next_jobs.pop(0) if self.next_jobs else Job()
        job.item_id = item_id
        job.body = body
        source = self.sources[item_id]
        job.job_type = job_type
        job.parameters = items.parameters_in(body, collection)
        if self.mangles_parameters:
            job.parameters = {
                name: mangled(value) for name, value in job.parameters.items()
            }
        self.jobs.append(job)

        def execute(parameters):
            if kind not in ("Notebook", "SparkJobDefinition"):
                return items.do_work(self.work[item_id], parameters)
            cells = code_cells(source)
            attached = (
                as_ipynb(source)["metadata"]
                .get("dependencies", {})
                .get("lakehouse", {})
            )
            sent = job.config.get("defaultLakehouse", {}).get("itemId")
            holder = job.config.get("defaultLakehouse", {}).get("workspaceId")
            if holder in self.other_workspaces:
                sent = f"../{holder}/{sent}"
            if sent_compute == "DataWarehouse":
                return {}
            lakehouses = [
                {
                    "id": i["id"],
                    "name": i["displayName"],
                    "schema": self.schema_of(i["id"]),
                }
                for i in self.items
                if i["type"] == "Lakehouse" and "workspaceId" not in i
            ]
            return self.pool.execute(
                cells=cells,
                stdout=str(self.pool.logs / job.id),
                parameters=parameters,
                careless=self.careless_quoting,
                default=sent or attached.get("default_lakehouse"),
                lakehouses=lakehouses,
                on_spark=sent_compute == "Spark",
            )

        threading.Thread(target=job.run, args=[execute], daemon=True).start()
        location = f"{ELSEWHERE}/items/{item_id}/jobs/instances/{job.id}"
        return 202, None, {"Location": location, "Retry-After": 60}

    def _job(self, job_id):
        return next(job for job in self.jobs if job_id in (job.id, job.livy_id))

    def _instances(self, query, body, item_id):
        return self._page(
            query,
            [job.instance() for job in self.jobs if job.item_id == item_id],
        )

    def _poll(self, query, body, job_id):
        job = self._job(job_id)
        if not job.ended and not job.held:
            # The client's clock hurries, and real Spark does not.
            time.sleep(0.1)
        found = job.poll()
        return (200, found, {}) if found else (404, NO_STATE, {})

    def _cancel(self, query, body, job_id):
        job = self._job(job_id)
        if job.ended:
            return error(400, "JobAlreadyCompleted")
        if not self.ignores_cancels:
            job.cancels += 1
            job.release.set()
        return 202, None, {"Retry-After": 60}

    def _details(self, query, body, job_id):
        return 200, self._job(job_id).details(), {}

    def _sessions(self, query, body, item_id):
        return self._page(
            query,
            [job.session() for job in self.jobs if job.item_id == item_id],
        )

    def _log(self, query, body, livy_id):
        job = self._job(livy_id)
        printed = self.pool.logs / job.id
        content = SPARK_NOISE + (
            printed.read_bytes() if printed.exists() else b""
        )
        content += job.reply.get("traceback", "").encode()
        if query.get("isPartial") == "true":
            # As Microsoft documents.
            start = 0 if job.ended else int(query.get("offset", 0))
            content = content[start : start + int(query.get("size", 1 << 20))]
        return 200, content.decode(errors="ignore"), {}
