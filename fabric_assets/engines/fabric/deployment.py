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
# Hexadecimal digits, by which `is_copy` knows a copy's name.
_VERSION_LENGTH = 12
_LONGEST_NAME = 100
_NEEDS_ESCAPING = re.compile(r'[^ -~]|["\\]')


def protect(value: Value) -> Value:
    """Returns a parameter for a deployed notebook, in a form that no quoting can spoil.

    Fabric pastes text into Python source, and how it escapes some characters is not
    documented.
    """
    if not isinstance(value, str):
        return value
    if _NEEDS_ESCAPING.search(value) or value.startswith(ENCODED):
        return ENCODED + base64.b64encode(value.encode()).decode()
    return value


def shipped(notebook: Notebook) -> Notebook:
    """Returns the notebook as Fabric gets it: with the helper, and a versioned name."""
    if not notebook.is_t_sql:
        notebook = with_helper(notebook, on_fabric=True)
    digest = hashlib.sha256(notebook.source.encode()).hexdigest()
    version = digest[:_VERSION_LENGTH]
    name = re.sub(r"[^\w-]+", "_", notebook.name)[:_LONGEST_NAME]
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

    def find_folder() -> str | None:
        for page in workspace.transport.page_by_page(
            path,
            patience=EXTRAS_SECONDS,
        ):
            for folder in page:
                is_at_top = not folder.get("parentFolderId")
                if is_at_top and folder["displayName"] == FOLDER:
                    return str(folder["id"])
        return None

    with suppress(AccessError, Rejected, TransientError):
        folder_id = find_folder()
        if folder_id:
            return folder_id
        with suppress(Rejected, ReplyLost):  # another run may have just made it
            body = {"displayName": FOLDER}
            reply = workspace.transport.request(
                "POST",
                path,
                body=body,
                repeatable=False,
                patience=EXTRAS_SECONDS,
            )
            return str(reply.json()["id"])
        return find_folder()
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
    """Makes sure that the workspace has a copy with exactly this code. Returns its id."""
    notebook = shipped(original)
    for _ in range(_TRIES):
        for item in workspace.items("Notebook"):
            if item.display_name == notebook.name:
                _undo_edits(workspace, item, notebook)
                return item.id
        try:
            return _create(workspace, notebook)
        except (Rejected, ReplyLost) as error:
            # Another run may have created it, and new items can be listed late.
            if isinstance(error, Rejected) and error.code not in _NAME_TAKEN:
                raise
            workspace.clock.sleep(_PAUSE_SECONDS)
    raise TransientError(
        f"Could neither create nor find the notebook {notebook.name}.",
    )


def _undo_edits(
    workspace: WorkspaceClient,
    item: FabricItem,
    notebook: Notebook,
) -> None:
    """Gives an existing copy the notebook's code again, if someone has changed it."""
    if item.description != DESCRIPTION:
        raise SettingsError(
            f"The workspace has a notebook named {notebook.name} that"
            " fabric-assets did not create, so it is left alone. Rename it in"
            " Fabric.",
        )
    stored = _definition(workspace, item.id, notebook.name)
    # Fabric reformats what it stores, so only the code is compared.
    if _code(stored) == _code(notebook):
        return
    reply = workspace.transport.request(
        "POST",
        f"{workspace.path}/notebooks/{item.id}/updateDefinition",
        body={"definition": definition_of(notebook)},
    )
    workspace.finish(reply, has_result=False)


def _create(workspace: WorkspaceClient, notebook: Notebook) -> str:
    body = {
        "displayName": notebook.name,
        "description": DESCRIPTION,
        "definition": definition_of(notebook),
    }
    folder_id = copies_folder(workspace)
    if folder_id:
        body["folderId"] = folder_id
    reply = workspace.transport.request(
        "POST",
        f"{workspace.path}/notebooks",
        body=body,
        repeatable=False,
    )
    return str(workspace.finish(reply)["id"])


def fetch(workspace: WorkspaceClient, name: str) -> tuple[str, Notebook]:
    """The id and the content of a notebook in the workspace, by its name or GUID."""
    item_id = workspace.item_id("Notebook", name)
    if is_guid(name):
        names = {
            item.id: item.display_name for item in workspace.items("Notebook")
        }
        name = names.get(item_id, name)
    return item_id, _definition(workspace, item_id, name)


def _definition(
    workspace: WorkspaceClient,
    item_id: str,
    name: str,
) -> Notebook:
    reply = workspace.transport.request(
        "POST",
        f"{workspace.path}/notebooks/{item_id}/getDefinition",
        {"format": "ipynb"},
    )
    for part in workspace.finish(reply)["definition"]["parts"]:
        if part["path"].endswith(".ipynb"):
            source = base64.b64decode(part["payload"]).decode("utf-8-sig")
            document = from_ipynb(source)
            return Notebook(
                name,
                document.cells,
                document.metadata,
                from_workspace=True,
            )
    raise TransientError(f"Fabric gave no content for the notebook {name}.")


def _code(notebook: Notebook) -> list[Cell]:
    return [cell for cell in notebook.code_cells if cell.code]
