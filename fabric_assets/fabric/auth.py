"""Tokens for the API and for storage, renewed before they expire."""

import threading
import time
from typing import TYPE_CHECKING

from fabric_assets.errors import AccessError, TransientError

if TYPE_CHECKING:
    from azure.core.credentials import AccessToken, TokenCredential

API_SCOPE = "https://api.fabric.microsoft.com/.default"
STORAGE_SCOPE = "https://storage.azure.com/.default"
_RENEW_SECONDS = 300


class Tokens:
    """A cache, because a developer's sign-in starts the Azure CLI for every token."""

    def __init__(self, credential: "TokenCredential") -> None:
        self._credential = credential
        self._cached: dict[str, AccessToken] = {}
        self._lock = threading.Lock()

    def get(self, scope: str) -> "AccessToken":
        from azure.core.exceptions import AzureError, ClientAuthenticationError

        with self._lock:
            token = self._cached.get(scope)
            if token is None or token.expires_on - time.time() < _RENEW_SECONDS:
                try:
                    token = self._cached[scope] = self._credential.get_token(scope)
                except ClientAuthenticationError as error:
                    raise AccessError(
                        "Could not sign in to Azure. Run 'az login', or set AZURE_TENANT_ID, "
                        "AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or use a managed identity.",
                        detail=str(error),
                    ) from None
                except AzureError as error:
                    raise TransientError(f"Could not reach the sign-in service: {error}") from None
            return token

    def forget(self, scope: str) -> None:
        with self._lock:
            self._cached.pop(scope, None)
