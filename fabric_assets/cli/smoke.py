"""`doctor --smoke`: tries on a real tenant what no stand-in can confirm.

Each probe says what it saw, or raises with what was wrong.
"""

import logging
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from functools import cache, cached_property, partial
from pathlib import Path

import dagster as dg
import polars as pl

from fabric_assets.automation.runs import causes
from fabric_assets.cli.smoke_pipelines import TrialPipeline
from fabric_assets.config import Alerting, Timing
from fabric_assets.engines.fabric.deployment import (
    copies_folder,
    definition_of,
    deploy,
    is_deployed,
)
from fabric_assets.engines.fabric.job import SESSION_PREFIX
from fabric_assets.engines.fabric.models import FabricItem
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.fabric.workspace import NOTEBOOKS, Runnable
from fabric_assets.engines.output import last_traceback
from fabric_assets.engines.runner import Outcome, dagster_errors
from fabric_assets.errors import FabricAssetsError, JobTimedOut
from fabric_assets.lakehouse.days import DAY, grouped
from fabric_assets.lakehouse.delta_log import log_folder
from fabric_assets.lakehouse.files import STATE
from fabric_assets.lakehouse.tables import DataFile, Table, is_lost_race
from fabric_assets.notebook_source.copies import FOLDER
from fabric_assets.notebook_source.formats import Cell
from fabric_assets.notebook_source.notebook import Notebook, Value
from fabric_assets.project.planning import plan_job
from fabric_assets.project.settings import Project
from fabric_assets.sales.assets import (
    feed_definitions,
    sales_dataset,
    sales_specs,
)
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.feed import Feed
from fabric_assets.steps.dataset import range_tags
from fabric_assets.workspace.definitions import definitions_of
from fabric_assets.workspace.in_place import placement_of
from fabric_assets.workspace.on_fabric import FabricTarget
from fabric_assets.workspace.workspace import Workspace

_HEADER = "order_date,note,amount\n"
_CANCEL_AFTER_MINUTES = 2
_COMMITS_TO_A_CHECKPOINT = 11
_GRAPH = {
    "first": "spark.range(3)",
    "second": "spark.table('{prefix}_first').where('id > 0')",
}
_PYTHON_NOTEBOOK = {"kernel_info": {"name": "jupyter"}}
_ODD_COPIES = {
    "python": Notebook(
        "",
        (Cell("assert 'spark' not in vars()"),),
        _PYTHON_NOTEBOOK,
    ),
    "stop": Notebook("", (Cell("notebookutils.session.stop()"),)),
    "restart": Notebook(
        "",
        (Cell("notebookutils.session.restartPython()"), Cell("pass")),
    ),
}

_QUIET = dg.LoggerDefinition(
    lambda _: logging.Logger("quiet", logging.CRITICAL),
)
_DATE_LENGTH = len("2025-01-01")


@dataclass
class TrialFeed:
    """A sales feed under a random prefix, on which the probes work."""

    spark: FabricSparkResource
    instance: dg.DagsterInstance

    @cached_property
    def prefix(self) -> str:
        return f"smoke_{uuid.uuid4().hex[:8]}"

    @cached_property
    def settings(self) -> FeedConfig:
        """Defaults for all else, so that a real feed's settings and alerts do not apply."""
        return FeedConfig(
            prefix=self.prefix,
            input=f"Files/{self.prefix}/{{date}}*.csv",
            retries=0,
        )

    @cached_property
    def pipeline(self) -> TrialPipeline:
        return TrialPipeline(
            self.spark,
            f"{self.prefix}_pipeline",
            self.in_a_step,
        )

    @property
    def feed(self) -> Feed:
        return Feed.of(self.settings, self.spark.open_lakehouse())

    @property
    def commits(self) -> Table:
        """A table that only the probes of Delta commits write."""
        return Table(
            self.feed.lakehouse,
            f"{self.prefix}_commits",
            {DAY: "date"},
            False,
        )

    @property
    def tables(self) -> list[Table]:
        return [*self.feed.tables, self.feed.status, self.commits]

    def publish(self, files: Mapping[str, str]) -> None:
        """Runs the sales job for the days with which these files' names begin."""
        for name, content in files.items():
            self.feed.lakehouse.create(
                f"Files/{self.prefix}/{name}",
                content.encode(),
            )
        definitions = dg.Definitions.merge(
            feed_definitions(
                self.settings,
                Alerting(),
                self.spark,
                sales_specs(self.settings),
                None,
            ),
            dg.Definitions(loggers={"quiet": _QUIET}),
        )
        result = definitions.resolve_job_def(
            self.settings.named("sales_job"),
        ).execute_in_process(
            {"loggers": {"quiet": {}}},
            self.instance,
            raise_on_error=False,
            tags=range_tags(sorted({name[:_DATE_LENGTH] for name in files})),
        )
        if not result.success:
            cause_by_day = causes(
                self.instance,
                result.dagster_run,
                sales_dataset(self.settings),
            )
            raise FabricAssetsError(" ".join(grouped(cause_by_day)))

    def in_a_step(self, work: Callable[[dg.OpExecutionContext], str]) -> str:
        """Runs `work` inside a Dagster step, and returns its result."""

        @dg.op
        def probe(context: dg.OpExecutionContext) -> str:
            with dagster_errors():
                return work(context)

        @dg.job(logger_defs={"quiet": _QUIET})
        def smoke() -> None:
            probe()

        result = smoke.execute_in_process(
            {"loggers": {"quiet": {}}},
            self.instance,
        )
        return str(result.output_for_node("probe"))

    def notebooks(self) -> list[FabricItem]:
        """The notebooks that the probes have made in the workspace, as copies or not."""
        listed = self.spark.connect().workspace.items("Notebook")
        return [
            item for item in listed if item.display_name.startswith(self.prefix)
        ]

    def add_notebook(self, notebook: Notebook) -> str:
        """Puts a notebook in the workspace as it is, as git would. Gives its id."""
        workspace = self.spark.connect().workspace
        body = {
            "displayName": notebook.name,
            "description": (
                "Made by fabric-assets doctor --smoke, which deletes it again."
            ),
            "definition": definition_of(notebook),
        }
        path = f"{workspace.path}/notebooks"
        reply = workspace.transport.request(
            "POST",
            path,
            body=body,
            repeatable=False,
        )
        return str(workspace.finish(reply)["id"])

    def run_notebook(self, notebook: Notebook) -> Outcome:
        """Runs it in a step of its own, and raises if it fails."""
        outcomes = []

        def run(context: dg.OpExecutionContext) -> str:
            with self.spark.claim(
                context,
                [notebook.name],
                notebook.name,
            ) as job:
                outcomes.append(job.run(notebook, {}, self.spark.compute))
            return ""

        self.in_a_step(run)
        return outcomes[0]

    def remove(self) -> str:
        """Deletes the tables, files, notebooks and pipeline that the probes have made."""
        lakehouse = self.feed.lakehouse
        workspace = self.spark.connect().workspace
        folders = [
            f"Files/{self.prefix}",
            *(table.folder for table in self.tables),
        ]
        folders += [
            f"{lakehouse.tables}/{self.prefix}_{name}" for name in _GRAPH
        ]
        for parent in (STATE, f"{STATE}/notes"):
            children, _ = lakehouse.children(parent)
            folders += [
                child for child in children if f"/{self.prefix}_" in child
            ]
        for folder in folders:
            lakehouse.delete_folder(folder)
            # Spark's Delta leaves an empty folder within a table's log.
            for empty in ("/_delta_log/_staged_commits", "/_delta_log", ""):
                lakehouse.remove_if_empty(folder + empty)
        self.pipeline.remove()
        for item in self.notebooks():
            workspace.transport.request(
                "DELETE",
                f"{workspace.path}/notebooks/{item.id}",
            )
        if left := [folder for folder in folders if lakehouse.walk(folder)]:
            raise FabricAssetsError(f"Delete {', '.join(left)} by hand.")
        return f"removed all that is named {self.prefix}"


Probe = tuple[str, Callable[[], str]]
_AWKWARD: dict[str, Value] = {
    "text": "São \"João\" 'x' \\n C:\\new\nline {date} $HOME 😀",
    "whole": -7,
    "number": 0.1,
    "flag": True,
}


def probes(trial: TrialFeed) -> Iterator[Probe]:
    """Yields each probe with its name, in the order in which they must run."""
    in_order: dict[str, Callable[[TrialFeed], str]] = {
        "Two days of two files": _two_days,
        "A name with a space": _name_with_a_space,
        "An empty day": _empty_day,
        "A checkpoint": _checkpoint,
        "Two racing commits": _racing_commits,
        "A cancel": _cancel,
        "Awkward parameters, deployed notebook": partial(
            _parameters,
            in_place=False,
        ),
        "Awkward parameters, workspace notebook": partial(
            _parameters,
            in_place=True,
        ),
        "A workspace's graph": _graph,
        "The folder of copies": _folder_of_copies,
        "A notebook in place": _in_place,
        "An error in the driver's log": _error_in_driver_log,
        "A Python notebook's copy": partial(_copy_ends_well, name="python"),
        "A copy that stops its session": partial(_copy_ends_well, name="stop"),
        "A copy that restarts Python": partial(_copy_ends_well, name="restart"),
        "Session names": _session_names,
    }
    for name, probe in in_order.items():
        yield name, partial(probe, trial)

    yield from trial.pipeline.probes()

    refresh = cache(
        lambda: trial.spark.refresh_sql_endpoint(
            [each.name for each in trial.tables],
        ),
    )

    def endpoint(table: Table) -> str:
        status = refresh()[table.name]
        _require(bool(status.is_readable), status.detail)
        return status.detail

    for table in trial.tables:
        name = table.name.removeprefix(f"{trial.prefix}_")
        yield f"SQL endpoint, {name}", partial(endpoint, table)
    yield "Clean-up", trial.remove


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise FabricAssetsError(fault)


def _publishes(trial: TrialFeed, amounts: dict[str, list[str]]) -> str:
    """Publishes files with these amounts, and checks each day's total in both tables."""
    files = {}
    total_by_day: dict[str, Decimal] = defaultdict(Decimal)
    for name, sales in amounts.items():
        day = name[:_DATE_LENGTH]
        lines = [
            f"{day},{name} {number},{amount}\n"
            for number, amount in enumerate(sales)
        ]
        files[name] = _HEADER + "".join(lines)
        total_by_day[day] += sum(map(Decimal, sales))
    trial.publish(files)

    held = trial.feed.published_days()
    totals = []
    for day, total in sorted(total_by_day.items()):
        _require(bool(held.published(day)), f"{day} is not published.")
        for table, column in (
            (trial.feed.raw, "amount"),
            (trial.feed.aggregated, "total_amount"),
        ):
            rows = trial.spark.read_table(table.name).filter(
                pl.col(DAY) == date.fromisoformat(day),
            )
            actual = rows.select(pl.col(column).sum()).collect().item()
            _require(
                actual == total,
                f"{table.name} has {actual} for {day}, and not {total}.",
            )
        totals.append(f"{total} on {day}")
    return f"published {' and '.join(totals)}"


def _two_days(trial: TrialFeed) -> str:
    sales = {
        "01_a": ["1.10", "2"],
        "01_b": ["30"],
        "02_a": ["400.04"],
        "02_b": ["5000", "-6"],
    }
    return _publishes(
        trial,
        {f"2025-01-{name}.csv": amounts for name, amounts in sales.items()},
    )


def _name_with_a_space(trial: TrialFeed) -> str:
    return _publishes(
        trial,
        {"2025-01-03 São Paulo.csv": ["7"], "2025-01-03 b+c.csv": ["80"]},
    )


def _empty_day(trial: TrialFeed) -> str:
    return _publishes(trial, {"2025-01-04.csv": []})


def _one_row(table: Table) -> list[DataFile]:
    return table.write_rows(pl.LazyFrame({DAY: [date(2025, 1, 1)]}))


def _checkpoint(trial: TrialFeed) -> str:
    table = trial.commits
    for _ in range(_COMMITS_TO_A_CHECKPOINT):
        table.commit(table.ensure(), _one_row(table), [], {})
    log = [file.name for file in table.lakehouse.walk(log_folder(table))]
    _require("_last_checkpoint" in log, "The Delta log got no checkpoint.")
    rows = trial.spark.read_table(table.name).collect().height
    _require(
        rows == _COMMITS_TO_A_CHECKPOINT,
        f"{rows} rows were read back after the checkpoint.",
    )
    return f"{rows} commits read back"


def _racing_commits(trial: TrialFeed) -> str:
    """Two writers open the same version, and the second must be refused.

    A writer that looks before it commits would be refused anyway, so the store is asked
    too.
    """
    table = trial.commits
    first = table.ensure()
    second = table.ensure()
    table.commit(first, _one_row(table), [], {})
    path = f"Files/{trial.prefix}/race"
    lost = "Two runs at once could lose each other's days."
    created = [
        table.lakehouse.create(path, content)
        for content in (b"first", b"second")
    ]
    _require(
        created == [True, False],
        f"OneLake ignores create-if-absent. {lost}",
    )
    try:
        table.commit(second, _one_row(table), [], {})
    except Exception as error:
        if is_lost_race(error):
            return "the second was refused, as it must be"
        raise
    raise FabricAssetsError(f"Both commits were accepted. {lost}")


def _cancel(trial: TrialFeed) -> str:
    """Checks that Fabric cancels a notebook's job once it passes its time limit."""
    notebook = Notebook(
        f"{trial.prefix}_sleep",
        (Cell("import time\ntime.sleep(900)"),),
    )
    connection = replace(
        trial.spark.connect(),
        time_limit=timedelta(minutes=_CANCEL_AFTER_MINUTES),
    )

    def run_out_of_time(context: dg.OpExecutionContext) -> str:
        with connection.claim(context, [notebook.name], notebook.name) as job:
            try:
                job.run(notebook, {}, trial.spark.compute)
            except JobTimedOut:
                statuses = [listed.status for listed in job.runnable.jobs()]
                _require(
                    statuses == ["Cancelled"],
                    f"The job is {', '.join(statuses)}.",
                )
                return "the job stopped"
        raise FabricAssetsError("The job ended before it could be cancelled.")

    return trial.in_a_step(run_out_of_time)


def _parameters(trial: TrialFeed, *, in_place: bool) -> str:
    """Checks that awkward parameters reach a notebook unchanged.

    A deployed notebook gets them as base64. One that runs in place gets them as they are.
    """
    names = ", ".join(_AWKWARD)
    cells = (
        Cell("\n".join(f"{name} = None" for name in _AWKWARD), "parameters"),
        Cell(f"notebookutils.notebook.exit(ascii([{names}]))"),
    )
    notebook = Notebook(
        f"{trial.prefix}_echo",
        cells,
        must_prove_end=not in_place,
    )
    program = (
        deploy(trial.spark.connect().workspace, notebook)
        if in_place
        else notebook
    )

    def echo(context: dg.OpExecutionContext) -> str:
        with trial.spark.claim(context, [notebook.name], repr(program)) as job:
            got = job.run(program, _AWKWARD, trial.spark.compute).exit_value
        sent = ascii(list(_AWKWARD.values()))
        _require(
            got == sent,
            f"Sent {sent}, but the notebook's exit value is {got}.",
        )
        return "quotes, backslashes, a line break and numbers came back as sent"

    return trial.in_a_step(echo)


def _graph(trial: TrialFeed) -> str:
    """Two notebooks in a row, each bound to its lakehouse by name, and checked through the log."""
    spark = trial.spark
    prefix = trial.prefix
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in _GRAPH.items():
            code = f"{rows.format(prefix=prefix)}.write.saveAsTable('{prefix}_{name}')"
            item = Path(folder, f"{prefix}_{name}.Notebook")
            item.mkdir()
            (item / "notebook-content.ipynb").write_text(
                Notebook(name, (Cell(code),)).source,
            )
        attached = {
            f"{prefix}_{name}": {"lakehouse": spark.lakehouse}
            for name in _GRAPH
        }
        project = Project.load(Path(folder), {"notebooks": attached})
        timing = Timing(prefix=prefix, retries=0)
        workspace = Workspace(
            plan_job(project),
            FabricTarget(project, spark),
            timing,
            Alerting(),
        )
        job = definitions_of(workspace).resolve_job_def(f"{workspace.name}_job")
        quiet = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
        result = job.execute_in_process(
            quiet,
            trial.instance,
            raise_on_error=False,
        )
    faults = causes(trial.instance, result.dagster_run, workspace.dataset)
    _require(result.success, " ".join(faults.values()))
    counts = [
        event.step_materialization_data.materialization.metadata[
            "dagster/row_count"
        ].value
        for event in result.get_asset_materialization_events()
    ]
    _require(
        counts == [3, 2],
        f"The tables have {counts} rows, and not 3 and 2.",
    )
    return "two notebooks wrote their tables, in order"


def _folder_of_copies(trial: TrialFeed) -> str:
    folder_id = copies_folder(trial.spark.connect().workspace)
    copies = [item for item in trial.notebooks() if is_deployed(item)]
    _require(
        bool(folder_id) and all(item.folder_id == folder_id for item in copies),
        f"Copies are not put in the folder '{FOLDER}', and so lie at the top of the"
        " workspace.",
    )
    return f"{len(copies)} lie in '{FOLDER}'"


def _in_place(trial: TrialFeed) -> str:
    """A notebook reads back as the one that was sent, and runs without a copy."""
    connection = trial.spark.connect()
    attached = {
        "default_lakehouse": connection.lakehouse_id,
        "default_lakehouse_workspace_id": connection.workspace.id,
    }
    cells = (
        Cell("n = 1", "parameters"),
        Cell("notebookutils.notebook.exit(str(n))"),
    )
    own = Notebook(
        f"{trial.prefix}_own",
        cells,
        {"dependencies": {"lakehouse": attached}},
    )
    item_id = trial.add_notebook(own)
    with tempfile.TemporaryDirectory() as folder:
        item = Path(folder, f"{own.name}.Notebook")
        item.mkdir()
        (item / "notebook-content.ipynb").write_text(own.source)
        project = Project.load(Path(folder))
        notebook = project.folder.notebook(project.item(own.name))
        notebook = replace(
            notebook,
            lakehouse=trial.spark.lakehouse,
            must_prove_end=True,
        )
        placement = placement_of(connection.workspace, project, notebook, {})
    _require(
        placement.in_place_id == item_id,
        f"It would be copied: {placement.why_copied}.",
    )
    trial.run_notebook(replace(notebook, in_place_id=item_id))
    return "it was found to be the folder's, and ran without a copy"


def _error_in_driver_log(trial: TrialFeed) -> str:
    """Checks that a failed notebook leaves its traceback in the driver's log.

    In place, only this shows the failure of a notebook that Fabric calls Completed.
    """
    notebook = Notebook(
        f"{trial.prefix}_fails",
        (Cell("raise KeyError('on purpose')"),),
    )
    item_id = trial.add_notebook(notebook)
    with suppress(dg.Failure):
        trial.run_notebook(replace(notebook, in_place_id=item_id))
    runnable = Runnable(trial.spark.connect().workspace, NOTEBOOKS, item_id)
    logs = map(runnable.driver_output, runnable.sessions())
    _require(
        any("on purpose" in last_traceback(log) for log in logs),
        "The driver's log has no traceback of a failed notebook. Set `as_copy: true`"
        " for those whose success must be proved.",
    )
    return "its traceback is there"


def _copy_ends_well(trial: TrialFeed, *, name: str) -> str:
    trial.run_notebook(
        replace(
            _ODD_COPIES[name],
            name=f"{trial.prefix}_{name}",
            must_prove_end=True,
        ),
    )
    return "it ended well"


def _session_names(trial: TrialFeed) -> str:
    workspace = trial.spark.connect().workspace
    items = (
        Runnable(workspace, NOTEBOOKS, item.id) for item in trial.notebooks()
    )
    names = [
        session.livy_name or "" for item in items for session in item.sessions()
    ]
    _require(
        bool(names) and all(SESSION_PREFIX in name for name in names),
        "Fabric does not list a session under the name that was sent. When the reply to"
        " a submit is lost, its job cannot be found again.",
    )
    return f"{len(names)} listed as sent"
