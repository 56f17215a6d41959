"""The process that runs the stand-in's notebooks. It stays warm, as a starter pool does."""

import json
import os
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pyspark

from fabric_assets.engines.local.downloads import delta_jars, own_python

ON_FABRIC = """
pyspark py4j pyarrow numpy pandas dateutil six pytz tzdata openpyxl et_xmlfile xlrd delta
importlib_metadata zipp polars _polars_runtime_32 deltalake arro3 deprecated wrapt
typing_extensions
""".split()  # noqa: SIM905


class Pool:
    def __init__(self, folder):
        self.storage = folder / "onelake"
        self.workspace_id = str(uuid.uuid4())
        (self.storage / self.workspace_id).mkdir(parents=True)
        self.logs = folder / "logs"
        self.logs.mkdir()
        self._folder = folder
        self._lock = threading.Lock()
        # It starts with the first notebook, since many tests run none.
        self._process = None

    def _start(self):
        folder = self._folder
        libraries = folder / "libraries"
        libraries.mkdir()
        for path in Path(pyspark.__file__).parents[1].iterdir():
            if path.name.partition(".")[0] in ON_FABRIC:
                (libraries / path.name).symlink_to(path)
        # The executors too have only these libraries, and what the notebook ships to them.
        (python := folder / "python").write_text(
            f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{libraries}" exec "{sys.executable}" -S "$@"\n'
        )
        python.chmod(0o755)
        kernel = Path(__file__).with_name("kernel.py")
        jars = os.pathsep.join(map(str, delta_jars("2.0", own_python(), print)))
        return subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                kernel,
                libraries,
                self.storage,
                self.workspace_id,
                jars,
            ],
            cwd=folder,
            env={
                **os.environ,
                "PYTHONPATH": "",
                "PYSPARK_PYTHON": str(python),
                "SPARK_LOCAL_IP": "127.0.0.1",
                "SPARK_HOME": pyspark.__path__[0],
            },
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=(folder / "kernel.log").open("w"),
        )

    def execute(self, **job):
        with self._lock:
            self._process = self._process or self._start()
            print(json.dumps(job), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())

    def close(self):
        if self._process:
            self._process.kill()
            self._process.wait()
