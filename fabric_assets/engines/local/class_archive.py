"""A file of Java's classes, ready to use, with which Spark and Delta start sooner."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fabric_assets.engines.local import downloads, jvm
from fabric_assets.engines.local.messages import NotebookRequest
from fabric_assets.engines.local.workers import Launch, Worker
from fabric_assets.ids import fingerprint
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook

# It runs each of the usual parts of Spark and Delta once.
WARM_UP = Cell("""
spark.range(9).write.save("Files/t")
spark.read.load("Files/t").distinct().write.mode("overwrite").save("Files/t")
spark.sql("merge into delta.`Files/t` t using range(3) s on t.id = s.id when matched then delete")
""")
_JAVA_OPTIONS = "spark.driver.extraJavaOptions"


def with_class_archive(
    launch: Launch,
    pyspark_home: Path,
    tell: downloads.Tell,
) -> Launch:
    """Makes the archive if there is none.

    Java ignores one that is missing or does not fit.
    """
    java = Path(jvm.java()).resolve()
    class_path = launch.spark_config["spark.driver.extraClassPath"]
    stamps = [path.stat().st_mtime for path in (java, pyspark_home)]
    version = fingerprint(java, pyspark_home, stamps, class_path)
    folder = downloads.cache() / f"classes-{version}"
    if not folder.exists():
        tell(
            "Preparing Spark to start sooner. That takes half a minute, and is done"
            " once.",
        )
        with downloads.building(folder) as draft:
            _record(
                _with_option(
                    launch,
                    f"-XX:ArchiveClassesAtExit={draft}/spark.jsa",
                ),
            )
    return _with_option(launch, f"-XX:SharedArchiveFile={folder}/spark.jsa")


def _with_option(launch: Launch, option: str) -> Launch:
    options = f'{launch.spark_config[_JAVA_OPTIONS]} "{option}" -Xlog:disable'
    config: Mapping[str, str] = {**launch.spark_config, _JAVA_OPTIONS: options}
    return replace(launch, spark_config=config)


def _record(launch: Launch) -> None:
    """Runs the warm-up notebook to its end, at which Java writes the archive."""
    worker = Worker(launch)
    notebook = Notebook("Warm-up", (WARM_UP,))
    try:
        worker.send(
            NotebookRequest(
                notebook=notebook,
                parameters={},
                spark_settings={},
                storage=None,
                sample=None,
                workspace=None,
                folder=Path.cwd(),
                environment=dict(os.environ),
                stage_seconds=60,
            ),
        )
        while worker.messages.get()[0] not in ("done", "failed", "died"):
            pass
        worker.finish()
    finally:
        worker.kill()
