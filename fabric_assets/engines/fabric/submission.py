"""The requests that start each type of item, and the Spark time that a request stands for."""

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
from fabric_assets.notebook_source.notebook import (
    Notebook,
    Value,
    restarts_python,
)

_TYPES = ((bool, "Boolean"), (int, "Integer"), (float, "Number"), (str, "Text"))

_STARTER_NODE_CORES = 8
_STARTER_EXECUTORS = 1


def check_finite(parameters: Mapping[str, Value]) -> None:
    for name, value in parameters.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise SettingsError(
                f"The parameter {name} is {value}, which Fabric cannot take.",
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
    """Returns the request that starts a notebook.

    It holds only what was asked for, since any size gives up the fast starter pool.
    """
    check_finite(parameters)
    # Else Fabric refuses %pip in a job.
    if any(map(restarts_python, notebook.cells)):
        parameters = {"_inlineInstallationEnabled": True, **parameters}
    listed = [_parameter(name, value) for name, value in parameters.items()]
    if notebook.is_t_sql:
        return {
            "parameters": listed,
            "executionData": {"compute": "DataWarehouse"},
        }

    on_spark = not notebook.runs_without_spark
    if not on_spark:
        # A Python notebook has no driver, executors, pool or Spark properties.
        compute = Compute(environment=compute.environment)
    config: dict[str, Any] = {}
    if lakehouse_id:
        holder = workspace.beside(notebook.lakehouse_workspace)
        config["defaultLakehouse"] = holder.reference(lakehouse_id)
    config |= _compute_configuration(workspace, compute)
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


def _compute_configuration(
    workspace: WorkspaceClient,
    compute: Compute,
) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if compute.driver_size:
        config["driverMemory"] = compute.driver_size
        config["driverCores"] = CORES_BY_SIZE[compute.driver_size]
    if compute.executor_size:
        config["executorMemory"] = compute.executor_size
        config["executorCores"] = CORES_BY_SIZE[compute.executor_size]
    if compute.executors:
        config["numExecutors"] = compute.executors
    if compute.pool:
        pool_key = "id" if is_guid(compute.pool) else "name"
        config["instancePool"] = {
            pool_key: compute.pool,
            "type": compute.pool_type or "Workspace",
        }
    if compute.environment:
        environment = workspace.item_id("Environment", compute.environment)
        config["attachedEnvironment"] = workspace.reference(environment)
    if compute.spark_properties:
        config["sparkProperties"] = [
            {"key": name, "value": value}
            for name, value in compute.spark_properties.items()
        ]
    return config


def job_definition_body(
    workspace: WorkspaceClient,
    lakehouse_id: str,
    arguments: str,
    compute: Compute,
) -> dict[str, Any]:
    data: dict[str, Any] = {
        "defaultLakehouseId": workspace.reference(lakehouse_id),
    }
    if arguments:
        data["commandLineArguments"] = arguments
    if compute.environment:
        data["environmentId"] = workspace.reference(
            workspace.item_id("Environment", compute.environment),
        )
    return {"executionData": data}


def usage_of(session: LivySession, execution_data: Mapping[str, Any]) -> Usage:
    """Returns the Spark time that a session took.

    Each size is the session's, else the one in the request, else the starter pool's.
    """
    sent = execution_data.get("computeConfiguration", {})
    driver = _first_count(
        session.driver_cores,
        sent.get("driverCores"),
        _STARTER_NODE_CORES,
    )
    per_executor = _first_count(
        session.executor_cores,
        sent.get("executorCores"),
        _STARTER_NODE_CORES,
    )
    executors = _first_count(
        session.num_executors,
        sent.get("numExecutors"),
        _STARTER_EXECUTORS,
    )
    queued = session.queued_duration
    running = session.running_duration
    on_spark = execution_data.get("compute", "Spark") == "Spark"
    return Usage(
        queued_seconds=queued.seconds if queued else None,
        running_seconds=running.seconds if running else None,
        cores=driver + executors * per_executor if on_spark else None,
    )


def _first_count(*values: object) -> int:
    """Returns the first of the values that is a whole number above zero."""
    counts = (int(str(value)) for value in values if str(value).isdecimal())
    return next(filter(None, counts))


def runnable_items(workspace: WorkspaceClient) -> list[FabricItem]:
    """Lists the items that can be run, without our copies, each with its folder."""
    items = []
    for row in workspace.transport.pages(f"{workspace.path}/items"):
        item = FabricItem.model_validate(row)
        if item.type in KIND_BY_TYPE and not is_deployed(item):
            items.append(item)
    if not any(item.folder_id for item in items):
        return items
    listed = workspace.transport.pages(f"{workspace.path}/folders")
    folders = {folder["id"]: folder for folder in listed}

    def path_of(folder_id: str | None) -> list[str]:
        folder = folders.get(folder_id)
        if not folder:
            return []
        parents = path_of(folder.get("parentFolderId"))
        return [*parents, folder["displayName"]]

    placed = []
    for item in items:
        path = "/".join(path_of(item.folder_id))
        placed.append(item.model_copy(update={"folder": path or None}))
    return placed


def item_body(
    runnable: Runnable,
    item: WorkspaceItem,
    parameters: Mapping[str, Value],
) -> dict[str, Any]:
    """Returns the request that starts a pipeline, a dataflow or a copy job."""
    options = {}
    if runnable.kind == DATAFLOWS:
        # Without it, a dataflow that came from git runs as it was last published.
        options["executeOption"] = "ApplyChangesIfNeeded"
    if not parameters:
        return {"executionData": options} if options else {}
    check_finite(parameters)
    declared = _declared_parameters(runnable)
    if declared is not None:
        # A misspelt name would leave the item on its default.
        unknown = sorted(parameters.keys() - declared)
        if unknown:
            raise SettingsError(
                f"The {item.type} {item.name} has no parameter {', '.join(unknown)}. "
                f"It takes {', '.join(sorted(declared)) or 'none'}.",
            )
    if runnable.kind == PIPELINES:
        return {"executionData": {"parameters": dict(parameters)}}
    listed = [
        {"parameterName": name, "type": "Automatic", "value": value}
        for name, value in parameters.items()
    ]
    return {"executionData": {**options, "parameters": listed}}


def _declared_parameters(runnable: Runnable) -> set[str] | None:
    """Returns the names of an item's parameters, or None if Fabric will not tell."""
    # An identity may be allowed to run an item, and not to read its definition.
    with suppress(AccessError, LookupError, ValueError):
        try:
            if runnable.kind == DATAFLOWS:
                listed = runnable.workspace.transport.pages(
                    f"{runnable.path}/parameters",
                )
                return {parameter["name"] for parameter in listed}
            if runnable.kind == PIPELINES:
                return _pipeline_parameters(runnable)
            return set()
        except Rejected as error:
            return set() if error.code == "DataflowNotParametricError" else None
    return None


def _pipeline_parameters(pipeline: Runnable) -> set[str]:
    workspace = pipeline.workspace
    reply = workspace.transport.request(
        "POST",
        f"{pipeline.path}/getDefinition",
    )
    definition = workspace.finish(reply)["definition"]
    parts = {part["path"]: part for part in definition["parts"]}
    payload = parts["pipeline-content.json"]["payload"]
    content = json.loads(base64.b64decode(payload))
    return set(content["properties"].get("parameters") or ())
