"""A Fabric lakehouse as files and tables, through OneLake's Blob API."""

import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import quote

import httpx
from obstore.store import AzureStore

from fabric_assets.errors import SettingsError, TransientError
from fabric_assets.fabric.auth import STORAGE_SCOPE, Tokens
from fabric_assets.fabric.workspace import Workspace, is_guid
from fabric_assets.lakehouse.files import Lakehouse

if TYPE_CHECKING:
    from obstore.store import AzureBearerToken

_ABFSS = re.compile(r"abfss://([^@/]+)@([\w.-]*onelake\.[\w.-]+)/([^/]+)/(.*)", re.DOTALL)


def open_onelake(
    workspace: Workspace, lakehouse_id: str, endpoint: str, tokens: Tokens
) -> Lakehouse:
    """Always by GUID: listing by name misses files."""
    properties = workspace.lakehouse_properties(lakehouse_id)
    host = re.sub(r"^\w+://(?:[^@/]*@)?([^/]+).*", r"\1", properties["oneLakeFilesPath"])
    schema = properties.get("defaultSchema")
    plain_http = endpoint.startswith("http://")

    def bearer() -> "AzureBearerToken":
        token = tokens.get(STORAGE_SCOPE)
        return {"token": token.token, "expires_at": datetime.fromtimestamp(token.expires_on, UTC)}

    def options() -> dict[str, str]:
        return {
            "account_name": "onelake",
            "endpoint": endpoint,
            "allow_http": str(plain_http).lower(),
            "bearer_token": bearer()["token"],
        }

    def elsewhere(uri: str) -> tuple[Lakehouse, str]:
        found = _ABFSS.fullmatch(uri)
        if not found:
            raise SettingsError(
                f"Fabric cannot read {uri}. Use a path in the lakehouse, such as Files/*.csv, "
                "or an abfss:// address in OneLake; reach other storage through a shortcut."
            )
        other = Workspace(workspace.transport, found[1])
        item = found[3]
        item_id = (
            item if is_guid(item) else other.item_id("Lakehouse", item.removesuffix(".Lakehouse"))
        )
        return open_onelake(other, item_id, endpoint, tokens), found[4]

    def remove(path: str) -> None:
        """One blob at a time: OneLake refuses the batch request that obstore's delete makes."""
        url = f"{endpoint}/{workspace.id}/{lakehouse_id}/{quote(path)}"
        headers = {"Authorization": f"Bearer {bearer()['token']}", "x-ms-version": "2023-11-03"}
        try:
            status = http.delete(url, headers=headers).status_code
        except httpx.TransportError as error:
            raise TransientError(f"Could not delete {path}: {type(error).__name__}") from None
        if status not in (200, 202, 404):
            raise TransientError(f"Could not delete {path}: OneLake gave {status}.")

    http = workspace.transport.http
    bearer()  # a failed sign-in is clearer here than from inside the storage client
    store = AzureStore(
        container_name=workspace.id,
        prefix=lakehouse_id,
        account_name="onelake",
        endpoint=endpoint,
        client_options={"allow_http": plain_http},
        credential_provider=bearer,
    )
    return Lakehouse(
        store,
        spark_root=f"abfss://{workspace.id}@{host}/{lakehouse_id}",
        native_root=f"az://{workspace.id}/{lakehouse_id}",
        options=options,
        elsewhere=elsewhere,
        tables=f"Tables/{schema}" if schema else "Tables",
        remove=remove,
    )
