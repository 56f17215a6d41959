"""`fabric-assets doctor`: each check says what it found, or raises with how to mend it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import dagster as dg
from deltalake.exceptions import DeltaError

from fabric_assets.automation.channels import Alert, channels, send
from fabric_assets.cli.output import out
from fabric_assets.cli.project import (
    SHIPPED_CONFIG,
    CommandTarget,
    home,
    in_memory_instance,
)
from fabric_assets.config import Alerting
from fabric_assets.dagster_internals import pool_limit
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.fabric.transport import API_SCOPE
from fabric_assets.engines.local import jvm
from fabric_assets.engines.runner import INTERRUPTS, SparkResource
from fabric_assets.env import Settings
from fabric_assets.errors import FabricAssetsError, SettingsError, summary
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.files import STATE
from fabric_assets.lakehouse.names import Location
from fabric_assets.lakehouse.tables import ROW_GROUP
from fabric_assets.notebook_source.copies import FOLDER as COPIES_FOLDER
from fabric_assets.project.lineage.stores import DATABASE_TYPES
from fabric_assets.project.steps import Step
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.inputs.files import input_pattern
from fabric_assets.steps.dataset import POOL
from fabric_assets.workspace.on_fabric import FabricTarget
from fabric_assets.workspace.sites import LocalTarget
from fabric_assets.workspace.tables import Tables
from fabric_assets.workspace.watch.runs import runs_of
from fabric_assets.workspace.workspace import Workspace

DoctorCheck = tuple[str, Callable[[], str]]


# Of a table's files, and of its row groups, on F2 to F32.
_DIRECT_LAKE_LIMIT = 1000
_NEAR = 0.8  # the share of that limit from which there is a warning
_SPARK_ROW_GROUP_BYTES = 128 * 1024 * 1024
_PATIENCE_SECONDS = 20  # someone is waiting for the answer


def examine(target: CommandTarget, test_alert: bool) -> bool:
    """Prints a line for each thing that a dataset's run needs. Returns whether all passed."""
    spark = target.spark
    alerting = Settings.load().alerting()
    location = (
        "Fabric" if isinstance(spark, FabricSparkResource) else "local Spark"
    )
    to_input: list[DoctorCheck] = [("Lakehouse", lambda: _lakehouse(target))]
    if target.is_feed:
        to_input.append(("Input", lambda: _input(target.feed_config, spark)))
    chains: list[list[DoctorCheck]] = [
        [("Settings", lambda: f"{target.dataset.name}, on {location}")],
    ]
    if isinstance(spark, FabricSparkResource):
        chains.append([*_connection_checks(spark), *to_input])
    else:
        chains += [[("Java", lambda: _java(target))], to_input]
    chains += [
        [("Pool limit", lambda: _pool_limit(target.instance))],
        [("Alerts", lambda: _alerts(alerting, test_alert))],
    ]
    results = [_run(chain) for chain in chains]
    with suppress(FabricAssetsError):  # the Lakehouse line has the cause
        for warning in _near_direct_lake_limits(target):
            out.print(f"warn  Direct Lake: {warning}", style="yellow")
    return all(results)


def examine_workspace(workspace: Workspace, test_alert: bool) -> bool:
    """Prints a line for each thing that a workspace's run needs. Returns whether all passed."""
    job = workspace.job
    target = workspace.target
    spark = workspace.target.spark

    def runnable() -> str:
        job.require_runnable()
        return (
            f"{len(job.steps)} step(s), and the checks of {len(workspace.rules)}"
            " table(s) load"
        )

    def bindings() -> str:
        if objections := target.objections(job.started_steps):
            raise SettingsError(" ".join(objections))
        if isinstance(spark, FabricSparkResource):
            for item in job.run_first:
                spark.connect().workspace.item_id(item.type, item.name)
        return "each notebook has its lakehouse and environment"

    def is_lakehouse(name: str) -> bool:
        """Only T-SQL can write to a Warehouse or a SQL database."""
        return not any(
            job.project.folder.find(kind, name) for kind in DATABASE_TYPES
        )

    def is_yet_to_be_made(lakehouse: str) -> bool:
        return (
            isinstance(target, LocalTarget)
            and not target.folder_of(lakehouse).exists()
        )

    def writable(name: str) -> str:
        if is_yet_to_be_made(name):
            return "the first run will make it"
        lakehouse = target.lakehouse(name)
        path = f"{STATE}/doctor-{new_token()}"
        lakehouse.create(path, b"")
        lakehouse.delete([path])
        return "can be written"

    def is_there(location: Location) -> bool:
        if is_yet_to_be_made(location.lakehouse):
            return False
        if location.is_table:
            return bool(Tables(target.lakehouse).version(location))
        parent = location.path.rpartition("/")[0]
        folders, files = target.lakehouse(location.lakehouse).children(parent)
        paths = [*folders, *(file.path for file in files)]
        return not location.path or location.path in paths

    def inputs() -> str:
        missing = [
            str(location) for location in job.inputs if not is_there(location)
        ]
        if missing:
            raise SettingsError(
                f"These tables and files are missing: {', '.join(missing)}.",
            )
        return "each outside table and file is there"

    start: list[DoctorCheck] = [("Java", lambda: f"version {jvm.check_java()}")]
    if isinstance(spark, FabricSparkResource):
        start = _connection_checks(spark)
    started = job.started_steps
    written = {
        table.lakehouse for step in started for table in step.reading.writes
    }
    checks: list[DoctorCheck] = [("Job", runnable)]
    if started:
        checks.append(("Bindings", bindings))
    has_notebooks = any(not step.is_pipeline for step in started)
    if isinstance(target, FabricTarget) and has_notebooks:
        checks.append(("Copies", partial(_copies, target, started)))
    for name in sorted(filter(is_lakehouse, written)):
        checks.append((f"Lakehouse {name}", partial(writable, name)))
    for step in job.watched_steps:
        checks.append(
            (f"Watching {step.name}", partial(_watching, workspace, step)),
        )
    checks += [
        ("Inputs", inputs),
        ("Alerts", lambda: _alerts(workspace.alerting, test_alert)),
    ]
    for warning in job.warnings:
        out.print(f"warn  {warning}", style="yellow")
    if not _run(start):
        return False
    results = [_run([check]) for check in checks]
    return all(results)


def _copies(target: FabricTarget, steps: list[Step]) -> str:
    """Says which notebooks would be deployed as copies and why, and what that means for git."""
    reasons = {
        step.name: target.why_copied(step)
        for step in steps
        if not step.is_pipeline
    }
    copied = [
        f"      {name}, because {why}" for name, why in reasons.items() if why
    ]
    if not copied:
        return "none, since each notebook runs in place"
    heading = (
        f"{len(copied)} of {len(reasons)} notebook(s) would be copied to the"
        f" workspace's folder '{COPIES_FOLDER}'. If the workspace is connected to git,"
        " copies show as uncommitted changes, and those block a change of branch. Do"
        " not commit them. Delete them when no run is under way, or leave that to"
        " upkeep."
    )
    return "\n".join([heading, *copied])


def _watching(workspace: Workspace, step: Step) -> str:
    """Reads a watched pipeline's runs and the logs of its tables. It writes nothing."""
    runs = runs_of(workspace.fabric, step.name)
    tables = Tables(workspace.target.lakehouse)
    versions = tables.versions(step.reading.writes)
    for table, version in versions.items():
        try:
            tables.open(table, version)
        except DeltaError as error:
            raise SettingsError(
                f"{table} cannot be read. {summary(error)}",
            ) from None
    missing = [
        str(table) for table in step.reading.writes if table not in versions
    ]
    report = f"{len(runs)} run(s) are listed, and {len(versions)} table(s) can be read"
    return (
        f"{report}; not there yet: {', '.join(missing)}" if missing else report
    )


def smoke_test(spark: SparkResource) -> bool:
    """Runs the probes on a real tenant, and writes a report. Returns whether all passed."""
    from fabric_assets.cli.smoke import TrialFeed, probes
    from fabric_assets.cli.smoke_report import write_report

    if not isinstance(spark, FabricSparkResource):
        raise SettingsError(
            "--smoke tries a real tenant. Set FABRIC_WORKSPACE and FABRIC_LAKEHOUSE.",
        )
    lines: list[str] = []
    results = [_run(_connection_checks(spark), report=lines)]
    private = [
        spark.workspace,
        spark.lakehouse,
        spark.compute.environment,
        spark.compute.pool,
    ]
    if all(results):
        workspace = spark.connect().workspace
        private.append(
            workspace.transport.request("GET", workspace.path).json()[
                "displayName"
            ],
        )
        with in_memory_instance() as instance:
            trial = TrialFeed(spark, instance)
            try:
                results = [
                    _run([probe], Exception, lines) for probe in probes(trial)
                ]
            except INTERRUPTS:
                _run([("Clean-up", trial.remove)])
                raise
    file = write_report(lines, filter(None, private))
    out.print(
        f"\n{file} has these lines without names, ids or secrets, so that you can"
        " share it.",
    )
    return all(results)


def _run(
    chain: list[DoctorCheck],
    expected: type[Exception] = FabricAssetsError,
    report: list[str] | None = None,
) -> bool:
    """Runs checks in order until one fails, and returns whether all passed.

    Each check's line is printed, and added to `report`.
    """
    has_passed = True
    for name, check in chain:
        try:
            line = f"ok    {name}: {check()}"
        except INTERRUPTS:
            raise
        except expected as error:
            is_worded = isinstance(error, FabricAssetsError | dg.Failure)
            line = f"FAIL  {name}: {error if is_worded else summary(error)}"
            has_passed = False
        out.print(line, style=None if has_passed else "red")
        if report is not None:
            report.append(line)
        if not has_passed:
            break
    return has_passed


def _java(target: CommandTarget) -> str:
    is_chosen = getattr(target.spark, "engine", None) == "spark"
    if target.is_feed and not (is_chosen or target.feed_config.rules().has_sql):
        return "not needed"
    return f"version {jvm.check_java()}"


def _connection_checks(spark: FabricSparkResource) -> list[DoctorCheck]:
    return [
        ("Sign-in", lambda: _sign_in(spark)),
        ("Workspace", lambda: _workspace(spark)),
    ]


def _sign_in(spark: FabricSparkResource) -> str:
    spark.connect().tokens.get(API_SCOPE)
    return "got a token"


def _workspace(spark: FabricSparkResource) -> str:
    workspace = spark.connect().workspace
    details = workspace.transport.request(
        "GET",
        workspace.path,
        patience=_PATIENCE_SECONDS,
    ).json()
    if not details.get("capacityId"):
        raise SettingsError(
            "It has no Fabric capacity. Assign one in the workspace's settings.",
        )
    if spark.compute.environment:
        workspace.item_id("Environment", spark.compute.environment)
    return f"{details['displayName']} ({workspace.id})"


def _lakehouse(target: CommandTarget) -> str:
    store = target.dataset.open(target)
    probe = f"{store.folder('work')}/{new_token()}"
    store.lakehouse.create(probe, b"")
    store.lakehouse.delete([probe])
    for table in (*store.tables, store.status):
        table.snapshot()
    return f"can write to {store.lakehouse.spark_root}"


def _near_direct_lake_limits(target: CommandTarget) -> Iterator[str]:
    """Yields a warning for each table that nears Direct Lake's limit on row groups."""
    store = target.dataset.open(target)
    for table in (*store.tables, store.status):
        snapshot = table.any_snapshot()
        files = table.live_files(snapshot) if snapshot else []
        groups = 0
        for file in files:
            # Spark, which writes the partitioned tables, cuts row groups by size.
            if table.partitioned:
                groups += math.ceil(file.size / _SPARK_ROW_GROUP_BYTES) or 1
            else:
                groups += math.ceil(file.rows / ROW_GROUP) or 1
        if groups >= _NEAR * _DIRECT_LAKE_LIMIT:
            advice = "Build reports on a table of totals."
            yield (
                f"{table.name} has {len(files):,} files and about {groups:,} row"
                f" groups. F2 to F32 allow {_DIRECT_LAKE_LIMIT:,} of each, and F64"
                " allows 5,000. "
                + (advice if table.partitioned else "Use an Import model.")
            )


def _input(settings: FeedConfig, spark: SparkResource) -> str:
    if settings.uses_sample:
        return "sample data, because SALES_INPUT is not set"
    pattern = input_pattern(settings)
    files = list(pattern.find(spark.open_lakehouse()))
    if not files:
        raise SettingsError(
            f"No file matches {pattern.text}. SALES_INPUT is relative to the lakehouse,"
            " such as Files/sales/{date}.csv, or absolute.",
        )
    days = sorted(match.day for match in files if match.day)
    span = f", named {days[0]} to {days[-1]}" if days else " of many days"
    return f"{len(files):,} file(s){span}"


def _pool_limit(instance: dg.DagsterInstance) -> str:
    if not home().is_dir():
        return "`dev` will set it"
    if not (limit := pool_limit(instance, POOL)):
        raise SettingsError(
            f"Nothing limits Spark runs. Copy {SHIPPED_CONFIG} to your Dagster home.",
        )
    return f"{limit} Spark run(s) at a time"


def _alerts(alerting: Alerting, test: bool) -> str:
    names = list(channels(alerting))
    if not test:
        return (
            f"{', '.join(names)}; try them with --test-alert"
            if names
            else "none set"
        )
    if not names:
        raise SettingsError(
            "No channel is set. Set ALERT_EMAIL_TO or an ALERT_*_URL.",
        )
    alert = Alert(
        kind="test",
        title="A test alert from fabric-assets",
        link=alerting.dagster_url,
    )
    if failed := send(alerting, alert, names):
        faults = ", ".join(f"{name} ({why})" for name, why in failed.items())
        raise SettingsError(
            f"Could not send by {faults}. Check its ALERT_ settings.",
        )
    return f"sent a test by {', '.join(names)}"
