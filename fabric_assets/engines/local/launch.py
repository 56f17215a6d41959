"""Chooses the process that a notebook runs in: its engine, its Python and its libraries."""

import os
from collections.abc import Mapping
from pathlib import Path

from fabric_assets.engines.local import downloads, jvm
from fabric_assets.engines.local.class_archive import with_class_archive
from fabric_assets.engines.local.downloads import Tell
from fabric_assets.engines.local.onelake.addresses import HADOOP_SETTINGS
from fabric_assets.engines.local.workers import Launch
from fabric_assets.notebook_source.environment import Environment
from fabric_assets.notebook_source.folder import Runtime
from fabric_assets.notebook_source.notebook import Notebook

_DELTA_EXTENSION = "io.delta.sql.DeltaSparkSessionExtension"
_AS_ON_FABRIC = {
    "spark.sql.ansi.enabled": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
}
_WITH_DELTA = {
    "spark.sql.catalog.spark_catalog": (
        "org.apache.spark.sql.delta.catalog.DeltaCatalog"
    ),
    "spark.sql.sources.default": "delta",
    "spark.sql.legacy.createHiveTableByDefault": "false",
    "spark.sql.streaming.checkpointFileManagerClass": (
        "{}.FileSystemBasedCheckpointFileManager"
    ),
}
_OF_RUNTIME: dict[Runtime, dict[str, str]] = {
    "1.3": {},
    "2.0": {
        "spark.databricks.delta.properties.defaults.enableDeletionVectors": "true",
        "spark.sql.orc.compression.codec": "zstd",
        # Delta's parser drops the `args` of `spark.sql` unless they are bound as on
        # Spark 4.0.
        "spark.sql.legacy.parameterSubstitution.constantsOnly": "true",
    },
}
_CHECKPOINT_PACKAGES = {
    "1.3": "org.apache.spark.sql.execution.streaming",
    "2.0": "org.apache.spark.sql.execution.streaming.checkpointing",
}
# These suit one machine, and none can change a result.
_TUNED = {
    "spark.databricks.delta.snapshotPartitions": "1",
    "spark.sql.sources.parallelPartitionDiscovery.parallelism": "2",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.sql.ui.explainMode": "simple",
}
# Java's best compiler is kept for the loops over rows. It would spend a core on
# planning queries.
_JAVA_OPTIONS = (
    "-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=20000 "
    "-XX:Tier4CompileThreshold=200000"
)
_OF_A_SESSION = ("spark.sql.", "spark.databricks.", "spark.microsoft.")


def is_of_session(setting: str) -> bool:
    """Whether Spark takes a setting after it has started."""
    return (
        setting.startswith(_OF_A_SESSION) and setting != "spark.sql.extensions"
    )


def for_sales_job(
    *,
    on_sail: bool,
    properties: Mapping[str, str] = {},
) -> Launch:
    """Returns the process for our own job, which writes plain files and needs no Delta."""
    python = downloads.own_python()
    if on_sail:
        return Launch("sail", python.executable, python.packages)
    config = jvm.prepare({**_AS_ON_FABRIC, **_fixed(properties)})
    return Launch("spark", python.executable, python.packages, config)


def for_notebook(
    notebook: Notebook,
    environment: Environment,
    tell: Tell,
    properties: Mapping[str, str] = {},
) -> Launch:
    """Returns the process for a user's notebook, and fetches what the cache lacks.

    Paths among the libraries must be whole.
    """
    runtime = environment.runtime
    needs_spark = not notebook.runs_without_spark
    if needs_spark:
        config = jvm.prepare(_fixed(properties))
        python = downloads.python_of(runtime, tell)
    else:
        config = {}
        python = downloads.own_python()
    libraries = downloads.library_folder(environment.libraries, python, tell)
    packages = python.packages
    if libraries:
        packages = (str(libraries), *packages)
    if not needs_spark:
        return Launch("python", python.executable, packages)

    jars = downloads.delta_jars(runtime, python, tell)
    launch = Launch(
        "delta",
        python.executable,
        packages,
        _with_delta(config, runtime, jars),
    )
    return with_class_archive(launch, python.pyspark_home, tell)


def _with_delta(
    config: dict[str, str],
    runtime: Runtime,
    jars: list[Path],
) -> dict[str, str]:
    package = _CHECKPOINT_PACKAGES[runtime]
    delta = {name: value.format(package) for name, value in _WITH_DELTA.items()}
    hadoop = {
        f"spark.hadoop.{name}": value for name, value in HADOOP_SETTINGS.items()
    }
    extensions = [_DELTA_EXTENSION, config.get("spark.sql.extensions")]
    class_path = [*map(str, jars), config.get("spark.driver.extraClassPath")]
    java_options = [_JAVA_OPTIONS, config["spark.driver.extraJavaOptions"]]
    joined = {
        "spark.driver.extraJavaOptions": " ".join(java_options),
        "spark.sql.extensions": ",".join(
            dict.fromkeys(filter(None, extensions)),
        ),
        "spark.driver.extraClassPath": os.pathsep.join(
            filter(None, class_path),
        ),
    }
    return (
        _AS_ON_FABRIC
        | delta
        | _OF_RUNTIME[runtime]
        | _TUNED
        | config
        | hadoop
        | joined
    )


def _fixed(properties: Mapping[str, str]) -> dict[str, str]:
    """Returns the properties that must be set before Spark starts."""
    return {
        name: value
        for name, value in properties.items()
        if not is_of_session(name)
    }
