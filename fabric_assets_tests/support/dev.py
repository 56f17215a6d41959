"""`fabric-assets dev`: the real webserver and daemon."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import dagster as dg
import psutil

from fabric_assets_tests.support.azurite import free_port, is_listening
from fabric_assets_tests.support.shop import ROOT, wait_for


@contextmanager
def dagster_dev(shop, module="fabric_assets.definitions"):
    """Yields the UI's address and the instance."""
    port = free_port()
    home = shop.folder / ".dagster"
    home.mkdir(exist_ok=True)
    # The shipped file, with its two waits shortened.
    (home / "dagster.yaml").write_text(
        (ROOT / "dagster.yaml").read_text().replace("seconds: 30", "seconds: 2")
    )
    (shop.folder / "workspace.yaml").write_text(
        f"load_from:\n  - python_module: {module}\n"
    )
    with (
        dg.DagsterInstance.from_config(str(home)) as instance,
        (shop.folder / "dev.log").open("w") as log,
    ):
        command = [
            sys.executable,
            "-m",
            "fabric_assets",
            "dev",
            "--port",
            str(port),
        ]
        process = psutil.Popen(
            command,
            env=shop.env,
            cwd=shop.folder,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        try:
            wait_for(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None, (shop.folder / "dev.log").read_text()
            yield f"http://127.0.0.1:{port}", instance
        finally:
            started = [process, *process.children(recursive=True)]
            process.terminate()
            for left in psutil.wait_procs(started, 5)[1]:
                with suppress(psutil.NoSuchProcess):
                    left.kill()
