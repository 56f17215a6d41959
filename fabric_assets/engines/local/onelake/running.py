"""Runs a notebook beside local lakehouses, with a fresh session and namespace."""

import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric_assets.engines.local.cells import Kernel
from fabric_assets.engines.local.onelake import utils
from fabric_assets.engines.local.onelake.files import Files
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.engines.local.onelake.refusal import refuse, refusing, until_refused
from fabric_assets.engines.local.worker import Order, Send
from fabric_assets.notebook_source.folder import Folder
from fabric_assets.notebook_source.injection import with_helper
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.notebook_source.transcript import Transcript
from fabric_assets.notebook_source.write_watch import WriteWatch

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_AS_ON_FABRIC = {
    "spark.sql.ansi.enabled": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.sources.default": "delta",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
}


@dataclass
class _Run:
    folders: Folders
    workspace: Folder | None
    transcript: Transcript
    files: Files
    spark: Any = None
    watch: WriteWatch | None = None

    def notebook(
        self, notebook: Notebook, parameters: Mapping[str, Any], is_child: bool
    ) -> str | None:
        context = utils.run_context(notebook.name, self.folders, self.workspace, is_child)
        modules = utils.fabric_modules(self.files, self.workspace, context, self._child)
        variables: dict[str, Any] = {
            name: modules[name] for name in ("notebookutils", "mssparkutils")
        }
        variables |= {"display": _display, "displayHTML": _display}
        if self.spark:
            modules |= utils.delta_modules()
            variables |= {
                "spark": self.spark,
                "sc": self.spark.sparkContext,
                "sqlContext": self.spark,
            }
            _activate(self.spark, self.folders)  # Java knows the active session by thread
            for key, value in utils.trident_settings(context).items():
                self.spark.conf.set(key, value)
        parents = {name: sys.modules[name] for name in modules if is_child}
        sys.modules.update(modules)
        if notebook.watches_writes:
            self.watch = WriteWatch(self.spark)
        try:
            return Kernel(variables, self.transcript, self.folders).run(notebook, parameters)
        finally:
            sys.modules.update(parents)

    def _child(self, name: str, arguments: Mapping[str, Any]) -> str:
        """It shares its parent's session and lakehouse."""
        if not (self.workspace and (item := self.workspace.find("Notebook", name))):
            refuse(f"It runs the notebook '{name}', which is not in the workspace's folder.")
        values = {
            key: value for key, value in arguments.items() if key != "useRootDefaultLakehouse"
        }
        with refusing():
            child = self.workspace.notebook(item)
            own = self.workspace.names(child).default
            child = child.with_parameter_names(values) if values else child
        if own not in (None, self.folders.names.default) and not arguments.get(
            "useRootDefaultLakehouse"
        ):
            raise ValueError(
                f"The notebook {name} has another default lakehouse than its caller. "
                "Pass useRootDefaultLakehouse."
            )
        return self.notebook(child, values, is_child=True) or ""


def run_order(
    order: Order, shared: Any, transcript: Transcript, send: Send
) -> tuple[str | None, bool]:
    """Gives the notebook's exit value, and whether it read sample data."""
    notebook = order.notebook
    if notebook.leaves_result:
        notebook = with_helper(notebook, on_fabric=False)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fabric-assets-")))
        storage, workspace = Path(order.storage or scratch / "lakehouse"), order.workspace
        if workspace:
            folders = Folders.of_onelake(storage, workspace.names(notebook))
        else:
            sample = Path(order.sample) if order.sample else None
            folders = Folders.of_lakehouse(storage, notebook.lakehouse_references, sample)
        if workspace:  # so that what it leaves in its working folder is thrown away, as on Fabric
            os.chdir(scratch)
            stack.callback(os.chdir, order.folder)
        run = _Run(folders, workspace, transcript, Files(folders, None if shared else Path.cwd()))
        if shared:
            settings = notebook.configuration.get("conf") or {}
            config = {k: v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()}
            run.spark = stack.enter_context(
                _session(shared, folders, scratch, {**config, **order.config})
            )
        try:
            exit_value = until_refused(partial(run.notebook, notebook, order.parameters, False))
        finally:
            if run.watch:
                run.watch.stop()
                send("writes", run.watch.writes)
    return exit_value, bool(folders.sample_tables_read)


@contextmanager
def _session(
    shared: "SparkSession", folders: Folders, scratch: Path, config: Mapping[str, str]
) -> Iterator["SparkSession"]:
    from pyspark.errors import AnalysisException
    from pyspark.logger import PySparkLogger

    from fabric_assets.engines.local.onelake import frames, session, writing

    PySparkLogger.getLogger("SQLQueryContextLogger").setLevel(logging.CRITICAL)  # it is raised too
    frames.take_over_writers()
    writing.forget_turns()
    spark = session.Session(shared, folders, scratch)
    # A session starts with the settings of whichever notebook started Spark.
    for key, _ in spark.sparkContext.getConf().getAll():
        if key not in config and spark.conf.isModifiable(key):
            spark.conf.unset(key)
    for key, value in {**_AS_ON_FABRIC, **config}.items():
        with suppress(AnalysisException):  # fixed when Spark starts, such as its memory
            spark.conf.set(key, value)
    try:
        yield spark
    finally:
        if shared.sparkContext._jsc:  # else the notebook has stopped Spark
            # Sessions share these.
            spark.catalog.clearCache()
            spark._jsparkSession.sharedState().globalTempViewManager().clear()
            for kept in shared.sparkContext._jsc.getPersistentRDDs().values():
                kept.unpersist(False)


def _activate(spark: Any, folders: Folders) -> None:
    """Makes it the session that PySpark hands out, and sets where an RDD's relative paths start."""
    from pyspark.sql import SparkSession

    SparkSession._instantiatedSession = SparkSession._activeSession = spark
    java, default = spark._jvm, folders.names.default
    java.org.apache.spark.sql.SparkSession.setActiveSession(spark._jsparkSession)
    java.org.apache.spark.sql.SparkSession.setDefaultSession(spark._jsparkSession)
    hadoop = java.org.apache.hadoop.fs
    files = hadoop.FileSystem.get(java.java.net.URI("file:///"), spark._jsc.hadoopConfiguration())
    files.setWorkingDirectory(
        hadoop.Path(str(folders.lakehouse(default) if default else Path.cwd()))
    )


def _display(shown: Any, *options: object, summary: bool = False, **named: object) -> None:
    if hasattr(type(shown), "sparkSession"):
        (shown.summary() if summary else shown).show()
    else:
        print(shown)
