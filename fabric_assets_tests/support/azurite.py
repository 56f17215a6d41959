"""Azure's storage emulator on loopback, with its published development account."""

import base64
import hashlib
import hmac
import socket
import subprocess
from contextlib import contextmanager, suppress
from email.utils import formatdate

import httpx
from obstore.store import AzureStore

from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets_tests.support.shop import wait_for

ACCOUNT = "devstoreaccount1"
KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def running(program):
    port = free_port()
    flags = [
        "--disableTelemetry",
        "--skipApiVersionCheck",
        "--inMemoryPersistence",
        "--silent",
    ]
    command = [
        program,
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        str(port),
        *flags,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: is_listening(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def new_lakehouse(url, container):
    headers = {
        "x-ms-date": formatdate(usegmt=True),
        "x-ms-version": "2021-08-06",
    }
    signed = (
        "PUT"
        + "\n" * 12
        + "".join(f"{name}:{value}\n" for name, value in headers.items())
    )
    signed += f"/{ACCOUNT}/{ACCOUNT}/{container}\nrestype:container"
    signature = hmac.digest(
        base64.b64decode(KEY), signed.encode(), hashlib.sha256
    )
    headers["Authorization"] = (
        f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
    )
    httpx.put(
        f"{url}/{ACCOUNT}/{container}?restype=container", headers=headers
    ).raise_for_status()
    store = AzureStore(container, prefix="item", use_emulator=True)
    root = f"az://{container}/item"
    return Lakehouse(store, root, root, lambda: {"use_emulator": "true"}, None)
