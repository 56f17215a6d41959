"""Executes uploaded notebooks, one JSON job a line. Run with -I -S, so that it can import the
standard library and what Fabric's runtimes have: neither Dagster nor the installed package.

It has its own mapping of names and addresses, so that no test compares our engine with itself.
"""

import json
import os
import re
import sys
import traceback
from contextlib import redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace

libraries, storage, workspace, jars = sys.argv[1:]
sys.path.append(libraries)
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
ROOT = f"abfss://{workspace}@onelake.dfs.fabric.microsoft.com"
home = [None]  # the id of the job's default lakehouse


class Exit(BaseException):
    pass


def leave(value):
    raise Exit(value)


def path_of(uri):
    return Path(
        storage,
        workspace,
        uri.split("/", 3)[3] if "://" in uri else f"{home[0]}/{uri}",
    )


def mv(source, target):
    path_of(source).rename(path_of(target))


def put(uri, text, overwrite=False):
    path = path_of(uri)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w" if overwrite else "x") as file:
        file.write(text)


def utilities():
    mounts = {}
    files = SimpleNamespace(
        put=put,
        mv=mv,
        exists=lambda uri: path_of(uri).exists(),
        mount=lambda source, name, options: mounts.update(
            {name: path_of(source)}
        ),
        unmount=mounts.pop,
        getMountPath=lambda name: str(mounts[name]),
    )
    return SimpleNamespace(
        notebook=SimpleNamespace(exit=leave),
        fs=files,
        session=SimpleNamespace(
            stop=lambda: leave(None), restartPython=lambda: None
        ),
        credentials=SimpleNamespace(
            getSecret=lambda vault, name: f"the-value-of-{name}"
        ),
    )


def start_spark():
    from pyspark.sql import SparkSession

    authority = f"{workspace}@onelake.dfs.fabric.microsoft.com"
    mount = f"spark.hadoop.fs.viewfs.mounttable.{authority}.linkFallback"
    config = {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.ansi.enabled": "false",  # as on Fabric
        "spark.sql.legacy.parameterSubstitution.constantsOnly": "true",  # for Delta's parser
        "spark.driver.extraClassPath": jars,
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.sources.default": "delta",
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.sql.artifact.isolation.enabled": "false",
        # abfss:// addresses lead to the stand-in's folder, and never to a network.
        "spark.hadoop.fs.abfss.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme",
        "spark.hadoop.fs.viewfs.overload.scheme.target.abfss.impl": "none",
        "spark.hadoop.fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
        mount: f"file://{storage}/{workspace}",
    }
    return SparkSession.builder.config(map=config).getOrCreate()


def literal(value, careless):
    """Fabric is known to escape quotes; a careless one would escape nothing else."""
    return (
        '"' + value.replace('"', '\\"') + '"'
        if careless and isinstance(value, str)
        else repr(value)
    )


def attach(shared, lakehouses, words):
    """A session with a catalog of its own, in which each table among the words has its name."""
    from pyspark.sql import SparkSession

    java = shared._jvm
    java.SparkSession.clearActiveSession()
    java.SparkSession.clearDefaultSession()
    java.org.apache.spark.sql.delta.DeltaLog.clearCache()
    spark = SparkSession(shared.sparkContext)
    # For getOrCreate.
    SparkSession._instantiatedSession = SparkSession._activeSession = spark
    java.SparkSession.setActiveSession(spark._jsparkSession)
    hadoop = java.org.apache.hadoop.fs
    files = hadoop.FileSystem.get(spark._jsc.hadoopConfiguration())
    files.setWorkingDirectory(
        hadoop.Path(str(Path(storage, workspace, home[0] or "none")))
    )
    for lakehouse in lakehouses:
        tables = Path(storage, workspace, lakehouse["id"], "Tables")
        is_default = lakehouse["id"] == home[0]
        databases = {lakehouse["name"]: tables / (lakehouse["schema"] or "")}
        if is_default and lakehouse["schema"]:
            schemas = {"dbo", *(path.name for path in tables.glob("*/"))}
            schemas |= set(
                re.findall(r"create schema if not exists (\w+)", words)
            )
            databases |= {name: tables / name for name in schemas}
        for name, folder in databases.items():
            if not (is_default or name.lower() in words):
                continue
            address = f"{ROOT}/{folder.relative_to(Path(storage, workspace))}"
            spark.sql(
                f"CREATE DATABASE IF NOT EXISTS `{name}` LOCATION '{address}'"
            )
            for table in {
                log.parent.parent.name
                for log in folder.glob("*/_delta_log/*.json")
            }:
                if table.lower() in re.findall(r"\w+", words):
                    location = f"{address}/{table}"
                    spark.sql(
                        f"CREATE TABLE `{name}`.`{table}` USING delta LOCATION '{location}'"
                    )
        if is_default:
            spark.sql(f"USE `{lakehouse['name']}`")
    return spark


def execute(scope, cells, parameters, careless, default, lakehouses, on_spark):
    home[0] = default
    utils = sys.modules["notebookutils"] = utilities()
    utils.mssparkutils = utilities()
    scope |= {"notebookutils": utils, "mssparkutils": utils.mssparkutils}
    after_cell = []
    events = SimpleNamespace(
        register=lambda event, call: after_cell.append(call)
    )
    scope["get_ipython"] = lambda: SimpleNamespace(events=events)
    scope["display"] = lambda *shown, **options: None
    own = [
        code
        for code, _ in cells
        if not code.startswith("# Added by fabric-assets")
    ]
    if on_spark and any(
        re.search(r"\bspark[.,]|SparkSession|^%%sql", code) for code in own
    ):
        words = " ".join([*own, *map(str, parameters.values())]).lower()
        scope["spark"] = attach(start_spark(), lakehouses, words)
        scope["_session"] = scope["spark"]
        scope["spark"].conf.set("spark.native.enabled", "true")
    given = dict(scope)
    for code, is_parameters in cells:
        code = code.replace(
            "/lakehouse/default",
            str(Path(storage, workspace, default or "none")),
        )
        # Python restarts, and every variable is lost.
        if code.startswith("%pip"):
            scope.clear()
            scope |= given
        elif code.startswith("%%sql"):
            for statement in filter(
                str.strip, code.removeprefix("%%sql").split(";")
            ):
                scope["spark"].sql(statement).collect()
        elif not code.startswith("%%configure"):
            result = SimpleNamespace(success=False)
            try:
                exec(code.removeprefix("%%pyspark"), scope)
                result.success = True
            finally:
                for call in after_cell:
                    call(result)
        if "restartPython()" in code and not code.startswith(
            "# Added by fabric-assets"
        ):
            scope.clear()
            scope |= given
        if is_parameters:
            exec(
                "\n".join(
                    f"{n} = {literal(v, careless)}"
                    for n, v in parameters.items()
                ),
                scope,
            )


for line in sys.stdin:
    path = list(sys.path)
    reply = {}
    scope = {}
    job = json.loads(line)
    try:
        with (
            Path(job.pop("stdout")).open("a", 1, "utf-8") as stdout,
            redirect_stdout(stdout),
        ):
            execute(scope, **job)
    except Exit as done:
        reply["exit"] = done.args[0]
    except Exception:
        reply["traceback"] = traceback.format_exc()
    if "_session" in scope:
        with suppress(Exception):  # the notebook may have stopped Spark
            reply["native_engine"] = scope["_session"].conf.get(
                "spark.native.enabled", None
            )
    with suppress(Exception):  # its patches must not reach the next job
        scope["_fabric_assets"]._watch.stop()
    sys.path[:] = path
    for name in [
        name for name in sys.modules if name.startswith("fabric_assets")
    ]:
        del sys.modules[name]
    print(json.dumps(reply), file=replies, flush=True)
