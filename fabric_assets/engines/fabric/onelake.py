"""A Fabric lakehouse as files and tables, through OneLake's Blob API."""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import quote

import httpx
from obstore.store import AzureStore

from fabric_assets.engines.fabric.transport import (
    STORAGE_SCOPE,
    Tokens,
    Transport,
)
from fabric_assets.engines.fabric.workspace import WorkspaceClient, is_guid
from fabric_assets.errors import (
    AccessError,
    SettingsError,
    TransientError,
    raise_if_paused,
)
from fabric_assets.lakehouse.files import Lakehouse, RenewableOptions

if TYPE_CHECKING:
    from obstore.store import AzureBearerToken

_ABFSS = re.compile(
    r"abfss://([^@/]+)@([\w.-]*onelake\.[\w.-]+)/([^/]+)/(.*)",
    re.DOTALL,
)
_TOKEN_KEPT_SECONDS = 60
_DELETE_PAUSES = (1, 2, 4, 8, 15)


@dataclass
class _Remover:
    """Deletes one blob at a time: OneLake refuses the batch request that obstore's delete makes."""

    root_url: str
    transport: Transport
    tokens: Tokens
    # On the last path. An outage is not waited out again for each file.
    _gave_up: bool = False

    def __call__(self, path: str) -> None:
        pauses = [] if self._gave_up else list(_DELETE_PAUSES)
        while fault := self._try_once(path):
            if not pauses:
                self._gave_up = True
                raise TransientError(f"Could not delete {path}: {fault}.")
            self.transport.clock.sleep(pauses.pop(0))
        self._gave_up = False

    def _try_once(self, path: str) -> str | None:
        """Describes a fault that may pass, and raises for any other."""
        token = self.tokens.get(STORAGE_SCOPE).token
        headers = {
            "Authorization": f"Bearer {token}",
            "x-ms-version": "2023-11-03",
        }
        try:
            reply = self.transport.http.delete(
                f"{self.root_url}/{quote(path)}",
                headers=headers,
            )
        except httpx.TransportError as error:
            return type(error).__name__
        raise_if_paused(reply.text)
        status = reply.status_code
        fault = f"OneLake gave {reply.status_code}"
        if status in (200, 202, 404):
            return None
        if status in (408, 429) or status >= 500:
            return fault
        error_type = AccessError if status == 403 else TransientError
        raise error_type(f"Could not delete {path}: {fault}.")


def open_onelake(
    workspace: WorkspaceClient,
    lakehouse_id: str,
    endpoint: str,
    tokens: Tokens,
    *,
    is_warehouse: bool = False,
) -> Lakehouse:
    """Opens a lakehouse in OneLake. It goes by GUID, as a listing by name misses files."""
    if is_warehouse:
        properties = {
            "oneLakeFilesPath": f"{endpoint}/",
            "defaultSchema": "dbo",
        }
    else:
        properties = workspace.lakehouse_properties(lakehouse_id)
    host = re.sub(
        r"^\w+://(?:[^@/]*@)?([^/]+).*",
        r"\1",
        properties["oneLakeFilesPath"],
    )
    schema = properties.get("defaultSchema")
    plain_http = endpoint.startswith("http://")

    def bearer() -> "AzureBearerToken":
        token = tokens.get(STORAGE_SCOPE)
        return {
            "token": token.token,
            "expires_at": datetime.fromtimestamp(token.expires_on, UTC),
        }

    def renew() -> tuple[dict[str, str], int]:
        token = tokens.get(STORAGE_SCOPE)
        # Polars keeps it until then. Each minute it asks again, and `tokens` decides.
        return {"bearer_token": token.token}, int(
            time.time() + _TOKEN_KEPT_SECONDS,
        )

    def options() -> dict[str, str]:
        values = RenewableOptions(
            account_name="onelake",
            endpoint=endpoint,
            allow_http=str(plain_http).lower(),
            bearer_token=bearer()["token"],
        )
        values.renew = renew
        return values

    def elsewhere(uri: str) -> tuple[Lakehouse, str]:
        address = _ABFSS.fullmatch(uri)
        if not address:
            raise SettingsError(
                f"Fabric cannot read {uri}. Use a path in the lakehouse, such as"
                " Files/*.csv, or an abfss:// address in OneLake; reach other storage"
                " through a shortcut.",
            )
        workspace_name, _, item, path = address.groups()
        other = WorkspaceClient(workspace.transport, workspace_name)
        item_id = item
        if not is_guid(item):
            item_id = other.item_id(
                "Lakehouse",
                item.removesuffix(".Lakehouse"),
            )
        return open_onelake(other, item_id, endpoint, tokens), path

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
        remove=_Remover(
            f"{endpoint}/{workspace.id}/{lakehouse_id}",
            workspace.transport,
            tokens,
        ),
    )
