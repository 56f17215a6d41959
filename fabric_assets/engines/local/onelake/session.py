"""One notebook's own Spark session, with a catalog and mounts that nobody else has used."""

import importlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from pyspark import SparkContext
from pyspark.sql import DataFrameReader, DataFrameWriter, SparkSession
from pyspark.sql import catalog as spark_catalog

from fabric_assets.engines.local import jvm
from fabric_assets.engines.local.onelake.addresses import Mounts
from fabric_assets.engines.local.onelake.catalog import SessionCatalog
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.engines.local.onelake.gateway import Gateway
from fabric_assets.engines.local.onelake.refusal import unsupported
from fabric_assets.notebook_source.sql import is_like

# While Java starts, since nearly every notebook needs them.
importlib.import_module("delta.tables")
importlib.import_module("deltalake")


class Session(SparkSession):
    def stop(self) -> None:
        """Leaves Spark running for the cells and notebooks that follow."""


@contextmanager
def opened(
    context: SparkContext,
    folders: Folders,
    settings: Mapping[str, str],
) -> Iterator[tuple[SparkSession, SessionCatalog]]:
    """Gives a new session and its catalog, and cleans up after them."""
    # What these log is raised too.
    logging.getLogger("SQLQueryContextLogger").disabled = True
    logging.getLogger("DataFrameQueryContextLogger").disabled = True
    with ExitStack() as stack:
        mounts = stack.enter_context(closing(Mounts(context, folders)))
        spark = _new_session(context)
        stack.callback(_clean_up, spark)
        jvm.apply_settings(spark, settings)
        catalog = SessionCatalog(spark._jsparkSession, folders)
        _add_what_fabric_has(spark, catalog)
        stack.enter_context(Gateway(catalog, mounts).watching())
        yield spark, catalog


def _new_session(context: SparkContext) -> SparkSession:
    """Makes a session with a catalog of its own.

    `newSession` would share the catalog, and emptying that would delete the tables.
    """
    java: Any = context._jvm
    java.SparkSession.clearDefaultSession()
    java.SparkSession.clearActiveSession()
    spark = Session(context)
    SparkSession._instantiatedSession = spark
    SparkSession._activeSession = spark
    # It serves only Spark's UI, and each session would add one.
    listener = spark._jsparkSession.sharedState().statusStore().listener().get()
    context._jsc.sc().removeSparkListener(listener)
    return spark


def activate(spark: SparkSession) -> None:
    """Makes this the active session of the calling thread, as Java knows it by thread."""
    java: Any = spark._jvm
    java.SparkSession.setActiveSession(spark._jsparkSession)


def _add_what_fabric_has(spark: SparkSession, catalog: SessionCatalog) -> None:
    def list_databases(
        pattern: str | None = None,
    ) -> list[spark_catalog.Database]:
        names = (
            name
            for name in catalog.schema_names()
            if is_like(name, pattern or "*")
        )
        return [
            spark_catalog.Database(name, "spark_catalog", None, "")
            for name in names
        ]

    vars(spark.catalog)["listDatabases"] = list_databases
    for kind in (DataFrameReader, DataFrameWriter):
        kind.synapsesql = lambda *_: unsupported("synapsesql")  # type: ignore[union-attr]


def _clean_up(spark: SparkSession) -> None:
    context: Any = spark.sparkContext
    if not context._jsc:  # the notebook has stopped Spark
        return
    for stream in spark.streams.active:
        stream.stop()
    context._jsc.sc().cancelAllJobs()
    spark.catalog.clearCache()
    # Delta keeps each table's state by its address, and the next OneLake may have the
    # same.
    context._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    for kept in context._jsc.getPersistentRDDs().values():
        kept.unpersist(False)
