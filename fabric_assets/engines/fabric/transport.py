"""Signed-in requests to Fabric: tokens, retries, and errors in our own terms."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import httpx

from fabric_assets.errors import (
    AccessError,
    FabricAssetsError,
    TransientError,
    raise_if_paused,
)

if TYPE_CHECKING:
    from azure.core.credentials import AccessToken, TokenCredential


API_SCOPE = "https://api.fabric.microsoft.com/.default"
STORAGE_SCOPE = "https://storage.azure.com/.default"
_RENEW_SECONDS = 300

# How long one request rides out 429, 5xx and dropped connections.
PATIENCE_SECONDS = 600
_REPLY_SECONDS = 60
_FIRST_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 60
_LONGEST_FAULT = 600  # characters
_CAPACITY_FULL = 430  # a status that only Fabric uses
_ADVICE = {
    401: (
        "Fabric did not accept the sign-in. Check the tenant, and choose another with"
        " 'az login --tenant <id>' or AZURE_TENANT_ID. For a service principal, a"
        " Fabric admin must turn on 'Service principals can call Fabric public APIs'."
    ),
    403: "Give this identity the Contributor role in the workspace.",
    404: "Check the name or GUID, and that this identity has a role in the workspace.",
}


class Tokens:
    """Caches tokens, because a developer's sign-in starts the Azure CLI for each one."""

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
                    token = self._credential.get_token(scope)
                    self._cached[scope] = token
                except ClientAuthenticationError as error:
                    raise AccessError(
                        "Could not sign in to Azure. Run 'az login', or set"
                        " AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET, or"
                        " use a managed identity.",
                        detail=str(error),
                    ) from None
                except AzureError as error:
                    raise TransientError(
                        f"Could not reach the sign-in service: {error}",
                    ) from None
            return token

    def forget(self, scope: str) -> None:
        with self._lock:
            self._cached.pop(scope, None)


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class NotFound(AccessError):
    pass


class Rejected(FabricAssetsError):
    """Fabric understood the request and said no."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class ReplyLost(TransientError):
    """A request that must not be repeated blindly may or may not have taken effect."""


class CapacityFull(TransientError):
    pass


def is_capacity_fault(text: str) -> bool:
    return (
        "TooManyRequestsForCapacity" in text
        or "response code 430" in text.lower()
    )


def retry_after(response: httpx.Response, default: float) -> float:
    with suppress(ValueError):
        return max(1, float(response.headers.get("Retry-After", "")))
    return default


class Transport:
    """Sends requests to Fabric's API, and rides out the faults that may pass."""

    def __init__(self, base_url: str, tokens: Tokens, clock: Clock) -> None:
        self.clock = clock
        self._tokens = tokens
        self._base_url = base_url
        # Redirects and addresses in replies are never followed: tokens go to this host
        # alone.
        self.http = httpx.Client(
            timeout=_REPLY_SECONDS,
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def request(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None = None,
        body: object = None,
        *,
        repeatable: bool = True,
        patience: float = PATIENCE_SECONDS,
    ) -> httpx.Response:
        """Sends a request, and tries again for up to `patience` seconds.

        One that is not `repeatable` is sent again only if Fabric surely did not act on it.
        Else it raises ReplyLost, or CapacityFull.
        """
        deadline = self.clock.now() + patience
        pause = _FIRST_PAUSE_SECONDS
        renewed = False
        if method == "POST" and body is None:
            body = {}  # a POST without a length gets 411
        while True:
            headers = {
                "Authorization": f"Bearer {self._tokens.get(API_SCOPE).token}",
            }
            try:
                response = self.http.request(
                    method,
                    self._base_url + path,
                    params=params,
                    json=body,
                    headers=headers,
                )
            except httpx.TransportError as error:
                fault = f"{method} {path} failed: {type(error).__name__}"
                wait = pause
                arrived = not isinstance(
                    error,
                    httpx.ConnectError | httpx.ConnectTimeout,
                )
            else:
                if response.is_success:
                    return response
                if response.status_code == 401 and not renewed:
                    self._tokens.forget(API_SCOPE)
                    renewed = True
                    continue
                fault = _passing_fault(response, f"{method} {path}")
                wait = retry_after(response, pause)
                is_full = (
                    response.status_code == _CAPACITY_FULL
                    or is_capacity_fault(fault)
                )
                if is_full and not repeatable:
                    raise CapacityFull(fault)
                arrived = response.status_code != 429
            if arrived and not repeatable:
                raise ReplyLost(fault)
            if self.clock.now() + wait > deadline:
                raise TransientError(
                    f"Fabric stayed busy or out of reach. {fault}",
                )
            self.clock.sleep(wait)
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
            renewed = False

    def pages(self, path: str, **params: str) -> Iterator[dict[str, Any]]:
        """Yields the rows of a listing, over all of its pages."""
        for page in self.page_by_page(path, params):
            yield from page

    def page_by_page(
        self,
        path: str,
        params: Mapping[str, str] = {},
        patience: float = PATIENCE_SECONDS,
    ) -> Iterator[list[dict[str, Any]]]:
        """Yields the pages of a listing, with one request for each."""
        while True:
            page = self.request("GET", path, params, patience=patience).json()
            yield page["value"]
            if not page.get("continuationToken"):
                return
            # The token arrives percent-encoded, and httpx would encode it again.
            params = {
                **params,
                "continuationToken": unquote(page["continuationToken"]),
            }


def _passing_fault(response: httpx.Response, request: str) -> str:
    """Describes a fault that may pass, and raises for any other."""
    code = ""
    message = ""
    with suppress(ValueError, AttributeError):
        content = response.json()
        code = str(content.get("errorCode", ""))
        message = str(content.get("message", ""))
    raise_if_paused(code)
    status = response.status_code
    fault = f"{request} gave {status} {code}: {message}"[:_LONGEST_FAULT]
    request_id = response.headers.get("RequestId")
    if request_id:
        fault += f" (request {request_id})"
    if (
        status in (408, 429, _CAPACITY_FULL)
        or status >= 500
        or is_capacity_fault(fault)
    ):
        return fault
    if status in _ADVICE:
        error_type = NotFound if status == 404 else AccessError
        raise error_type(f"{fault}. {_ADVICE[status]}")
    raise Rejected(fault, code)
