"""Reads notebooks from the workspace, and puts them there named by their content."""

import base64
import hashlib
import re
from contextlib import suppress
from dataclasses import replace

from fabric_assets.engines.fabric.models import FabricItem
from fabric_assets.engines.fabric.transport import Rejected, ReplyLost
from fabric_assets.engines.fabric.workspace import (
    EXTRAS_SECONDS,
    WorkspaceClient,
    is_guid,
)
from fabric_assets.errors import AccessError, SettingsError, TransientError
from fabric_assets.notebook_source.copies import DESCRIPTION, FOLDER, is_copy
from fabric_assets.notebook_source.formats import Cell, from_ipynb
from fabric_assets.notebook_source.helper import ENCODED
from fabric_assets.notebook_source.injection import with_helper
from fabric_assets.notebook_source.notebook import Notebook, Value

_NAME_TAKEN = ("ItemDisplayNameAlreadyInUse", "ItemDisplayNameNotAvailableYet")
_TRIES = 10
_PAUSE_SECONDS = 30


def protect(value: Value) -> Value:
    """A parameter for a deployed notebook, in a form that no quoting can spoil.

    Fabric pastes text into Python source, and how it escapes some characters is not
    documented.
    """
    if isinstance(value, str) and (
        re.search(r'[^ -~]|["\\]', value) or value.startswith(ENCODED)
    ):
        return ENCODED + base64.b64encode(value.encode()).decode()
    return value


def shipped(notebook: Notebook) -> Notebook:
    """The notebook as Fabric gets it."""
    notebook = notebook if notebook.is_t_sql else with_helper(notebook, on_fabric=True)
    version = hashlib.sha256(notebook.source.encode()).hexdigest()[:12]
    name = re.sub(r"[^\w-]+", "_", notebook.name)[:100]
    return replace(notebook, name=f"{name}_{version}")


def is_deployed(item: FabricItem) -> bool:
    """Whether it is one of our copies."""
    return is_copy(item.display_name, item.description)


def copies_folder(workspace: WorkspaceClient) -> str | None:
    """The id of the workspace's folder for our copies, which is made if it is missing.

    None if Fabric gives us no folder. A copy runs just as well at the top of the
    workspace.
    """
    path = f"{workspace.path}/folders"

    def listed() -> str | None:
        pages = workspace.transport.page_by_page(path, patience=EXTRAS_SECONDS)
        at_the_top = (
            one for page in pages for one in page if not one.get("parentFolderId")
        )
        return next(
            (str(one["id"]) for one in at_the_top if one["displayName"] == FOLDER), None
        )

    with suppress(AccessError, Rejected, TransientError):
        if folder_id := listed():
            return folder_id
        with suppress(Rejected, ReplyLost):  # another run may have just made it
            body = {"displayName": FOLDER}
            reply = workspace.transport.request(
                "POST", path, body=body, repeatable=False, patience=EXTRAS_SECONDS
            )
            return str(reply.json()["id"])
        return listed()
    return None


def definition_of(notebook: Notebook) -> dict[str, object]:
    """The notebook as Fabric's API takes it."""
    part = {
        "path": "notebook-content.ipynb",
        "payload": base64.b64encode(notebook.source.encode()).decode(),
        "payloadType": "InlineBase64",
    }
    return {"format": "ipynb", "parts": [part]}


def deploy(workspace: WorkspaceClient, original: Notebook) -> str:
    """The id of a notebook in the workspace that holds exactly this code."""
    notebook = shipped(original)
    definition = definition_of(notebook)
    notebooks = f"{workspace.path}/notebooks"
    for _ in range(_TRIES):
        for item in workspace.items("Notebook"):
            if item.display_name != notebook.name:
                continue
            if item.description != DESCRIPTION:
                raise SettingsError(
                    f"The workspace has a notebook named {notebook.name} that"
                    " fabric-assets did not create, so it is left alone. Rename it in"
                    " Fabric."
                )
            path = f"{notebooks}/{item.id}"
            # Fabric reformats what it stores, so only the code is compared.
            if _code(_definition(workspace, item.id, notebook.name)) != _code(notebook):
                body = {"definition": definition}
                reply = workspace.transport.request(
                    "POST", f"{path}/updateDefinition", body=body
                )
                workspace.finish(reply, has_result=False)
            return item.id
        try:
            new = {
                "displayName": notebook.name,
                "description": DESCRIPTION,
                "definition": definition,
            }
            if folder_id := copies_folder(workspace):
                new["folderId"] = folder_id
            reply = workspace.transport.request(
                "POST", notebooks, body=new, repeatable=False
            )
            return str(workspace.finish(reply)["id"])
        except (Rejected, ReplyLost) as error:
            # Another run may have created it, and new items can be listed late.
            if isinstance(error, Rejected) and error.code not in _NAME_TAKEN:
                raise
            workspace.clock.sleep(_PAUSE_SECONDS)
    raise TransientError(f"Could neither create nor find the notebook {notebook.name}.")


def fetch(workspace: WorkspaceClient, name: str) -> tuple[str, Notebook]:
    """The id and the content of a notebook in the workspace, by its name or GUID."""
    item_id = workspace.item_id("Notebook", name)
    if is_guid(name):
        names = {item.id: item.display_name for item in workspace.items("Notebook")}
        name = names.get(item_id, name)
    return item_id, _definition(workspace, item_id, name)


def _definition(workspace: WorkspaceClient, item_id: str, name: str) -> Notebook:
    reply = workspace.transport.request(
        "POST",
        f"{workspace.path}/notebooks/{item_id}/getDefinition",
        {"format": "ipynb"},
    )
    for part in workspace.finish(reply)["definition"]["parts"]:
        if part["path"].endswith(".ipynb"):
            document = from_ipynb(base64.b64decode(part["payload"]).decode("utf-8-sig"))
            return Notebook(
                name, document.cells, document.metadata, from_workspace=True
            )
    raise TransientError(f"Fabric gave no content for the notebook {name}.")


def _code(notebook: Notebook) -> list[Cell]:
    return [cell for cell in notebook.code_cells if cell.code]
