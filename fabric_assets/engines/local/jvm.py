"""How local Spark starts.

Imports no Dagster, so that it can start while Dagster loads.
"""

import atexit
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_assets.errors import SettingsError

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

_OLDEST_JAVA = 17
_starting = threading.Lock()
_HOW_TO_INSTALL = (
    "Local Spark needs Java 17 or later. Install it with 'sudo apt install"
    " openjdk-17-jre-headless' (Debian, Ubuntu), 'brew install --cask temurin@17'"
    " (macOS) or from adoptium.net, and put it on PATH or set JAVA_HOME."
)


def java() -> str:
    """Returns the path of Java, from JAVA_HOME or else PATH."""
    home = os.environ.get("JAVA_HOME")
    java = shutil.which("java", path=str(Path(home, "bin")) if home else None)
    if java is None:
        where = f"in JAVA_HOME ({home})" if home else "on PATH"
        raise SettingsError(f"There is no Java {where}. {_HOW_TO_INSTALL}")
    return java


def check_java() -> int:
    """The major version of a Java that Spark can use."""
    output = subprocess.run(
        [java(), "-version"],
        capture_output=True,
        text=True,
        check=False,
    ).stderr
    version = re.search(r'version "(?:1\.)?(\d+)', output)
    if not version or int(version[1]) < _OLDEST_JAVA:
        fault = f"is version {version[1]}" if version else "does not run"
        raise SettingsError(f"{java()} {fault}. {_HOW_TO_INSTALL}")
    return int(version[1])


@cache
def scratch_folder() -> str:
    """Returns the folder for Spark's temporary files, which is removed at exit.

    A worker is killed, so it cannot remove them itself.
    """
    folder = tempfile.mkdtemp(prefix="fabric-assets-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def prepare(properties: Mapping[str, str]) -> dict[str, str]:
    """Sets up the environment that the JVM inherits, and returns Spark's configuration."""
    java()
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    if os.environ.get("LC_ALL") in ("C", "POSIX"):
        # Else Java cannot open paths with accents.
        os.environ["LC_ALL"] = "C.UTF-8"
    options = [
        f"-Dlog4j2.configurationFile={Path(__file__).with_name('log4j2.properties').as_uri()}",
        "-XX:+UseParallelGC",
        "-XX:-UsePerfData",
        f'"-Djava.io.tmpdir={scratch_folder()}"',
    ]
    return {
        "spark.master": "local[*]",
        "spark.app.name": "fabric-assets",
        "spark.driver.memory": "2g",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": " ".join(options),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        "spark.sql.shuffle.partitions": str(os.cpu_count() or 1),
        "spark.sql.sources.parallelPartitionDiscovery.threshold": "100000",
        # It stays empty.
        "spark.sql.warehouse.dir": Path(scratch_folder(), "warehouse").as_uri(),
        # No checksum files beside the data, and no second rename of each file.
        "spark.hadoop.fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
        "spark.hadoop.mapreduce.fileoutputcommitter.algorithm.version": "2",
        "spark.hadoop.mapreduce.fileoutputcommitter.marksuccessfuljobs": "false",
        **properties,
    }


def start_spark(
    config: Mapping[str, str],
    imports: Sequence[str] = (),
) -> "SparkContext":
    """Starts Spark in this process.

    While Java starts, the modules `imports` are loaded.
    """
    import pyspark

    # The user's own may name another Spark or Python than this runtime's.
    os.environ["SPARK_HOME"] = pyspark.__path__[0]
    os.environ["PYSPARK_PYTHON"] = sys.executable
    try:
        starting = threading.Thread(target=_launch, args=[config])
        starting.start()
        for module in imports:
            importlib.import_module(module)
        starting.join()
        settings = pyspark.SparkConf().setAll(list(config.items()))
        return pyspark.SparkContext(conf=settings)
    except Exception:
        check_java()
        raise


def plain_session(
    context: "SparkContext",
    settings: Mapping[str, str],
) -> "SparkSession":
    """A fresh session that knows no lakehouse."""
    from pyspark.sql import SparkSession

    session = SparkSession(context).newSession()
    apply_settings(session, settings)
    return session


def apply_settings(
    session: "SparkSession",
    settings: Mapping[str, str],
) -> None:
    from pyspark.errors import AnalysisException

    for name, value in settings.items():
        # Fixed when Spark starts, such as its memory.
        with suppress(AnalysisException):
            session.conf.set(name, value)


def _launch(config: Mapping[str, str]) -> None:
    """Starts this process's JVM if it has none, as pyspark would, but relays its errors."""
    from pyspark import SparkConf, SparkContext
    from pyspark.java_gateway import launch_gateway

    with _starting:
        if (
            SparkContext._gateway is None
            and "PYSPARK_GATEWAY_PORT" not in os.environ
        ):
            settings = SparkConf().setAll(list(config.items()))
            reading_end, writing_end = os.pipe()
            threading.Thread(
                target=_relay_errors,
                args=[reading_end],
                daemon=True,
            ).start()
            try:
                gateway = launch_gateway(settings, {"stderr": writing_end})  # type: ignore[no-untyped-call]
            finally:
                os.close(writing_end)
            SparkContext._ensure_initialized(gateway=gateway)


def _relay_errors(pipe: int) -> None:
    """Passes on Java's errors, but for a warning that Spark's launcher always causes."""
    with open(pipe, "rb") as lines:
        for line in lines:
            if not line.startswith(b"WARNING: Using incubator modules"):
                with suppress(OSError):
                    os.write(2, line)
