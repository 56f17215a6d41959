"""The only hosts that ever get a token."""

from urllib.parse import urlsplit

API_URL = "https://api.fabric.microsoft.com/v1"
ONELAKE_URL = "https://onelake.blob.fabric.microsoft.com"


def check_host(url: str) -> str:
    parts = urlsplit(url)
    on_loopback = parts.hostname in ("127.0.0.1", "::1", "localhost")
    if parts.scheme != "https" and not (parts.scheme == "http" and on_loopback):
        raise ValueError("must be an https address, because it is sent a token")
    return url.rstrip("/")
