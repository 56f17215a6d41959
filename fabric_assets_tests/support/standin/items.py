"""Pipelines, dataflows and copy jobs in the stand-in, and the workspace's folders."""

import base64
import json
import traceback
import uuid

SUBMIT_ROUTES = {
    "Notebook": [("notebooks", "execute")],
    "SparkJobDefinition": [("sparkJobDefinitions", "sparkjob")],
    "DataPipeline": [("dataPipelines", "execute"), ("items", "Pipeline")],
    "Dataflow": [("dataflows", "execute")],
    "CopyJob": [("items", "Execute")],
}


def parameters_in(body, collection):
    """Each route has its own place for parameters, and ignores any others without a word."""
    inner = body.get("executionData", {}).get("parameters", ())
    if collection == "notebooks":
        return {p["name"]: p["value"] for p in body.get("parameters", ())}
    if collection == "dataflows":
        return {p["parameterName"]: p["value"] for p in inner}
    return dict(inner) if collection == "items" else {}


def do_work(work, parameters):
    try:
        if work:
            work(parameters)
    except Exception as error:
        failure = {
            "errorCode": "Failed",
            "message": f"An activity failed: {error}",
        }
        return {"traceback": traceback.format_exc(), "failure": failure}
    return {}


def pipeline_definition(names, content=None):
    parameters = {name: {"type": "string"} for name in names}
    content = content or {"properties": {"parameters": parameters}}
    payload = base64.b64encode(json.dumps(content).encode()).decode()
    part = {
        "path": "pipeline-content.json",
        "payload": payload,
        "payloadType": "InlineBase64",
    }
    return {"definition": {"parts": [part]}}


def folder_id(folders, path):
    """Adds the folders of the path that are missing."""
    parent, _, name = path.rpartition("/")
    folder = {
        "id": str(uuid.uuid5(uuid.NAMESPACE_URL, path)),
        "displayName": name,
        "parentFolderId": folder_id(folders, parent) if parent else None,
    }
    if folder not in folders:
        folders.append(folder)
    return folder["id"]
