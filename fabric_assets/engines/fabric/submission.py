"""The requests that start each type of item, and the Spark time that a request stands
for.
"""

import base64
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fabric_assets.config import CORES_BY_SIZE
from fabric_assets.engines.fabric.deployment import is_deployed
from fabric_assets.engines.fabric.models import FabricItem, LivySession
from fabric_assets.engines.fabric.transport import Rejected
from fabric_assets.engines.fabric.workspace import (
    DATAFLOWS,
    KIND_BY_TYPE,
    PIPELINES,
    Runnable,
    WorkspaceClient,
    is_guid,
)
from fabric_assets.engines.runner import Compute, Usage, WorkspaceItem
from fabric_assets.errors import AccessError, SettingsError
from fabric_assets.notebook_source.notebook import Notebook, Value, restarts_python

_TYPES = ((bool, "Boolean"), (int, "Integer"), (float, "Number"), (str, "Text"))

_STARTER_NODE_CORES = 8
_STARTER_EXECUTORS = 1


def check_finite(parameters: Mapping[str, Value]) -> None:
    for name, value in parameters.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise SettingsError(
                f"The parameter {name} is {value}, which Fabric cannot take."
            )


def _parameter(name: str, value: Value) -> dict[str, Value]:
    kind = next(kind for python, kind in _TYPES if isinstance(value, python))
    return {"name": name, "type": kind, "value": value}


def notebook_body(
    workspace: WorkspaceClient,
    lakehouse_id: str | None,
    parameters: Mapping[str, Value],
    compute: Compute,
    notebook: Notebook,
) -> dict[str, Any]:
    """Sends only what was asked for: any size gives up the fast starter pool."""
    check_finite(parameters)
    if any(map(restarts_python, notebook.cells)):  # else Fabric refuses %pip in a job
        parameters = {"_inlineInstallationEnabled": True, **parameters}
    listed = [_parameter(name, value) for name, value in parameters.items()]
    if notebook.is_t_sql:
        return {"parameters": listed, "executionData": {"compute": "DataWarehouse"}}
    if not (
        on_spark := not notebook.runs_without_spark
    ):  # a Python notebook has no driver, executors, pool or Spark properties
        compute = Compute(environment=compute.environment)
    config: dict[str, Any] = {}
    if lakehouse_id:
        holder = workspace.beside(notebook.lakehouse_workspace)
        config["defaultLakehouse"] = holder.reference(lakehouse_id)
    for role, size in (
        ("driver", compute.driver_size),
        ("executor", compute.executor_size),
    ):
        if size:
            config |= {f"{role}Memory": size, f"{role}Cores": CORES_BY_SIZE[size]}
    if compute.executors:
        config["numExecutors"] = compute.executors
    if compute.pool:
        by = "id" if is_guid(compute.pool) else "name"
        config["instancePool"] = {
            by: compute.pool,
            "type": compute.pool_type or "Workspace",
        }
    if compute.environment:
        environment = workspace.item_id("Environment", compute.environment)
        config["attachedEnvironment"] = workspace.reference(environment)
    if properties := compute.spark_properties:
        config["sparkProperties"] = [
            {"key": k, "value": v} for k, v in properties.items()
        ]
    if notebook.session_tag and on_spark:
        config["highConcurrencyModeOptions"] = {
            "enabled": True,
            "sessionTag": notebook.session_tag,
        }
    return {
        "parameters": listed,
        "executionData": {
            "compute": "Spark" if on_spark else "Jupyter",
            "computeConfiguration": config,
        },
    }


def job_definition_body(
    workspace: WorkspaceClient, lakehouse_id: str, arguments: str, compute: Compute
) -> dict[str, Any]:
    data: dict[str, Any] = {"defaultLakehouseId": workspace.reference(lakehouse_id)}
    if arguments:
        data["commandLineArguments"] = arguments
    if compute.environment:
        data["environmentId"] = workspace.reference(
            workspace.item_id("Environment", compute.environment)
        )
    return {"executionData": data}


def usage_of(session: LivySession, execution_data: Mapping[str, Any]) -> Usage:
    """Each size is the session's, else the one in the request, else the starter pool's."""
    sent = execution_data.get("computeConfiguration", {})
    driver = _first_count(
        session.driver_cores, sent.get("driverCores"), _STARTER_NODE_CORES
    )
    each = _first_count(
        session.executor_cores, sent.get("executorCores"), _STARTER_NODE_CORES
    )
    executors = _first_count(
        session.num_executors, sent.get("numExecutors"), _STARTER_EXECUTORS
    )
    queued = session.queued_duration
    running = session.running_duration
    return Usage(
        queued.seconds if queued else None,
        running.seconds if running else None,
        (
            None
            if execution_data.get("compute", "Spark") != "Spark"
            else driver + executors * each
        ),
    )


def _first_count(*values: object) -> int:
    counts = (int(str(value)) for value in values if str(value).isdecimal())
    return next(filter(None, counts))


def runnable_items(workspace: WorkspaceClient) -> list[FabricItem]:
    listed = map(
        FabricItem.model_validate, workspace.transport.pages(f"{workspace.path}/items")
    )
    items = [
        item for item in listed if item.type in KIND_BY_TYPE and not is_deployed(item)
    ]
    if not any(item.folder_id for item in items):
        return items
    folders = {
        found["id"]: found
        for found in workspace.transport.pages(f"{workspace.path}/folders")
    }

    def path_of(folder_id: str | None) -> list[str]:
        folder = folders.get(folder_id)
        return (
            [*path_of(folder.get("parentFolderId")), folder["displayName"]]
            if folder
            else []
        )

    return [
        item.model_copy(update={"folder": "/".join(path_of(item.folder_id)) or None})
        for item in items
    ]


def item_body(
    runnable: Runnable, item: WorkspaceItem, parameters: Mapping[str, Value]
) -> dict[str, Any]:
    # Without it, a dataflow that came from git runs as it was last published.
    newest = (
        {"executeOption": "ApplyChangesIfNeeded"} if runnable.kind == DATAFLOWS else {}
    )
    if not parameters:
        return {"executionData": newest} if newest else {}
    check_finite(parameters)
    declared = _declared_parameters(runnable)
    if declared is not None and (unknown := sorted(parameters.keys() - declared)):
        raise SettingsError(
            f"The {item.type} {item.name} has no parameter {', '.join(unknown)}. "
            f"It takes {', '.join(sorted(declared)) or 'none'}."
        )
    if runnable.kind == PIPELINES:
        return {"executionData": {"parameters": dict(parameters)}}
    listed = [
        {"parameterName": n, "type": "Automatic", "value": v}
        for n, v in parameters.items()
    ]
    return {"executionData": {**newest, "parameters": listed}}


def _declared_parameters(runnable: Runnable) -> set[str] | None:
    """A misspelt name would leave the item on its default.

    None if Fabric will not tell.
    """
    workspace = runnable.workspace
    # An identity may be allowed to run an item, and not to read its definition.
    with suppress(AccessError, LookupError, ValueError):
        try:
            if runnable.kind == DATAFLOWS:
                return {
                    p["name"]
                    for p in workspace.transport.pages(f"{runnable.path}/parameters")
                }
            if runnable.kind != PIPELINES:
                return set()
            reply = workspace.transport.request(
                "POST", f"{runnable.path}/getDefinition"
            )
            parts = {
                part["path"]: part
                for part in workspace.finish(reply)["definition"]["parts"]
            }
        except Rejected as error:
            return set() if error.code == "DataflowNotParametricError" else None
        content = json.loads(
            base64.b64decode(parts["pipeline-content.json"]["payload"])
        )
        return set(content["properties"].get("parameters") or ())
    return None
