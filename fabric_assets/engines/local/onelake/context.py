"""What Fabric tells a notebook about its run.

The made-up ids lead to the local folders.
"""

import uuid
from typing import Any

from fabric_assets.engines.local.onelake.addresses import (
    ONELAKE_HOST,
    WORKSPACE_ID,
)
from fabric_assets.lakehouse.names import NameResolver
from fabric_assets.notebook_source.notebook import Notebook


class Record(dict[str, Any]):
    """A dict that, like Fabric's answers, also gives its values by attribute."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def getVariable(self, name: str) -> Any:
        return self[name]


def _id_of(name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def run_context(
    notebook: Notebook,
    names: NameResolver,
    workspace: str,
    *,
    is_for_pipeline: bool = False,
) -> Record:
    """`notebookutils.runtime.context`, with each key that Fabric documents."""
    default = names.lakehouse() if names.default else None
    return Record(
        currentNotebookName=notebook.name,
        currentNotebookId=_id_of(notebook.name),
        currentWorkspaceName=workspace,
        currentWorkspaceId=WORKSPACE_ID,
        defaultLakehouseName=default and default.name,
        defaultLakehouseId=default and default.id,
        defaultLakehouseWorkspaceName=default and workspace,
        defaultLakehouseWorkspaceId=default and WORKSPACE_ID,
        currentRunId=None,
        parentRunId=None,
        rootRunId=None,
        isForPipeline=is_for_pipeline,
        isForInteractive=False,
        isReferenceRun=False,
        referenceTreePath=None,
        rootNotebookId=None,
        rootNotebookName=None,
        rootWorkspaceId=None,
        rootWorkspaceName=None,
        activityId=str(uuid.uuid4()),
        hcReplId=None,
        clusterId=_id_of("cluster"),
        poolName="local",
        environmentId=notebook.environment_id or None,
        environmentWorkspaceId=WORKSPACE_ID
        if notebook.environment_id
        else None,
        userId=_id_of("user"),
        userName="local",
        currentKernel="jupyter"
        if notebook.runs_without_spark
        else "synapse_pyspark",
        productType="Fabric",
    )


def child_context(name: str, parent: Record) -> Record:
    """Returns the context of a notebook that `notebook.run` starts."""
    run_id = str(uuid.uuid4())
    return Record(
        parent,
        currentNotebookName=name,
        currentNotebookId=_id_of(name),
        currentRunId=run_id,
        parentRunId=parent.currentRunId,
        rootRunId=parent.rootRunId or run_id,
        isReferenceRun=True,
        referenceTreePath=(
            f"{parent.referenceTreePath or parent.currentNotebookName}/{name}"
        ),
        rootNotebookId=parent.rootNotebookId or parent.currentNotebookId,
        rootNotebookName=parent.rootNotebookName or parent.currentNotebookName,
        rootWorkspaceId=WORKSPACE_ID,
        rootWorkspaceName=parent.currentWorkspaceName,
    )


def trident_settings(context: Record) -> dict[str, str]:
    """What Fabric tells a notebook through Spark's settings."""
    settings = {
        "workspace.id": context.currentWorkspaceId,
        "workspace.name": context.currentWorkspaceName,
        "lakehouse.id": context.defaultLakehouseId,
        "lakehouse.name": context.defaultLakehouseName,
        "artifact.id": context.currentNotebookId,
        "artifact.workspace.id": context.currentWorkspaceId,
        "activity.id": context.activityId,
        "onelake.endpoint": f"https://{ONELAKE_HOST}",
    }
    return {
        f"trident.{name}": value for name, value in settings.items() if value
    }
