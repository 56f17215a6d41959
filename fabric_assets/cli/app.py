"""The commands and their arguments.

Each imports only what it needs, to start quickly.
"""

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import AbstractContextManager, suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from dotenv import dotenv_values, load_dotenv

from fabric_assets.cli.output import err
from fabric_assets.errors import ChoiceNeeded, FabricAssetsError, SettingsError

if TYPE_CHECKING:
    from fabric_assets.cli.project import CommandTarget
    from fabric_assets.workspace.workspace import Workspace

app = typer.Typer(
    help=(
        "Runs Fabric workspaces and sales exports as checked Delta tables, here or on"
        " Fabric."
    ),
    add_completion=False,
    no_args_is_help=True,
    # They would print local variables, secrets among them.
    pretty_exceptions_enable=False,
)


_ISO = ["%Y-%m-%d"]
NameArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[DATASET]",
        help="A workspace's folder, or a step, asset or table. By default the feed.",
    ),
]
NameAndDay = Annotated[list[str], typer.Argument(metavar="[DATASET] [DAY]")]
FeedName = Annotated[
    str | None,
    typer.Option("--dataset", help="The feed, if there are several."),
]
Module = Annotated[
    str | None,
    typer.Option(
        "--module",
        "-m",
        help="The module that holds your definitions.",
    ),
]
OnFabric = Annotated[
    bool | None,
    typer.Option(
        "--fabric/--local",
        help="Of a workspace: on Fabric, or on this machine.",
    ),
]
ParametersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--param",
        metavar="NAME=VALUE",
        help="Of a workspace: a parameter. It repeats.",
    ),
]
Pipeline = Annotated[
    str | None,
    typer.Option(
        help="Of a workspace: this pipeline, in the place of its own job.",
    ),
]
At = Annotated[
    datetime | None,
    typer.Option(
        parser=datetime.fromisoformat,
        metavar="TIME",
        help="What utcNow() gives.",
    ),
]
First = Annotated[
    datetime | None,
    typer.Option(
        "--from",
        formats=_ISO,
        help="First day. By default the last.",
    ),
]
Last = Annotated[
    datetime | None,
    typer.Option("--to", formats=_ISO, help="Last day. By default yesterday."),
]
_DAGSTER_TARGET_OPTIONS = {
    "-m",
    "--module-name",
    "-f",
    "--python-file",
    "-w",
    "--workspace",
}


@app.command()
def run(
    name: NameArgument = None,
    first: First = None,
    last: Last = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help=(
                "Publish a day that shrinks, loses a file, or may count sales twice."
                " In a "
                "workspace, run what would append twice."
            ),
        ),
    ] = False,
    max_rejected: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Fraction of a day's rows that may be rejected.",
        ),
    ] = None,
    sample: Annotated[
        float | None,
        typer.Option(
            min=1e-9,
            max=1,
            help="Try this fraction of the rows; publish nothing.",
        ),
    ] = None,
    take_over: Annotated[
        bool,
        typer.Option(
            "--take-over",
            help="Publish to the tables of this asset's earlier key.",
        ),
    ] = False,
    notebook: Annotated[
        list[str] | None,
        typer.Option(help="Of a workspace: just this notebook. It repeats."),
    ] = None,
    pipeline: Pipeline = None,
    param: ParametersOption = None,
    at: At = None,
    pdb: Annotated[
        bool,
        typer.Option(
            "--pdb",
            help="Of a workspace: open the debugger at an error.",
        ),
    ] = False,
    on_save: Annotated[
        bool,
        typer.Option(
            "--on-save",
            help="Of a workspace: stay, and run what is saved.",
        ),
    ] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume",
            help="Of a workspace: only what failed or waited.",
        ),
    ] = False,
    on_fabric: OnFabric = None,
    module: Module = None,
) -> None:
    """Materialise a dataset for a day or a range of days, or run a workspace's folder.

    Exits with 0 if all passed, 1 if something failed, and 2 if you must first choose.
    """
    first_day = _date_of(first)
    last_day = _date_of(last)
    if folder := _workspace(name):
        if sample or take_over or max_rejected is not None:
            raise SettingsError(
                "That option is for a feed, and this is a workspace's folder.",
            )
        if on_fabric and (pdb or on_save or at):
            raise SettingsError(
                "--pdb, --on-save and --at work only on this machine.",
            )
        on_fabric = not (pdb or on_save) and _where_to_run(on_fabric)
        if not on_fabric:
            _start_spark_early(folder)
        from fabric_assets.cli.workspace_run import (
            WorkspaceRunOptions,
            run_workspace,
        )
        from fabric_assets.project.job import Choice

        _load_environment(first_day or last_day)
        chosen = WorkspaceRunOptions(
            on_fabric=on_fabric,
            choice=Choice(notebook or [], _parameters(param), pipeline),
            first=first_day,
            last=last_day,
            resume=resume,
            force=force,
            module=module,
            stops_at_error=pdb,
            at=_in_utc(at),
        )
        if on_save:
            from fabric_assets.cli.on_save import run_on_save

            run_on_save(folder, chosen)
        else:
            _exit(run_workspace(folder, chosen))
        return
    workspace_options = (notebook, pipeline, at, param, pdb, on_save, resume)
    if any(workspace_options) or on_fabric is not None:
        raise SettingsError(
            f"That option needs a workspace's folder, and '{name or ''}' is none.",
        )
    _start_engine_early()
    from fabric_assets.cli.run import run_days

    options = {
        "force": force or None,
        "max_rejected": max_rejected,
        "take_over": take_over or None,
    }
    given = {
        option: value for option, value in options.items() if value is not None
    }
    with _target(name, module, first or last) as target:
        _exit(run_days(target, first_day, last_day, given, sample))


@app.command()
def plan(
    folder: Path,
    table: Annotated[
        str | None,
        typer.Argument(
            help="Show only what is upstream and downstream of this table.",
        ),
    ] = None,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print JSON."),
    ] = False,
    pipeline: Pipeline = None,
    module: Module = None,
) -> None:
    """Show what a workspace's folder would run, in order, and what is left out.

    Runs nothing.
    """
    from fabric_assets.cli.plan import show_plan

    show_plan(folder, table, as_json, module, pipeline)


@app.command()
def diff(
    folder: Path,
    base: Annotated[
        str,
        typer.Option(metavar="REV", help="The commit to compare with."),
    ] = "HEAD",
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print JSON."),
    ] = False,
    markdown: Annotated[
        bool,
        typer.Option("--markdown", help="Print a comment for a pull request."),
    ] = False,
    examples: Annotated[
        bool,
        typer.Option(
            "--examples",
            help="Put example rows in the Markdown too.",
        ),
    ] = False,
    pipeline: Pipeline = None,
    param: ParametersOption = None,
    at: At = None,
    first: First = None,
    last: Last = None,
    module: Module = None,
) -> None:
    """Run a commit and the working tree on the same inputs, and compare their tables."""
    if as_json and markdown:
        raise SettingsError("Give either --json or --markdown.")
    _start_spark_early(folder)
    from fabric_assets.cli import diff, diff_output
    from fabric_assets.cli.workspace_run import WorkspaceRunOptions
    from fabric_assets.project.job import Choice

    _load_environment()
    choice = Choice(parameters=_parameters(param), pipeline=pipeline)
    report = diff.diff(
        folder,
        base,
        WorkspaceRunOptions(
            choice=choice,
            module=module,
            at=_in_utc(at),
            first=first.date() if first else None,
            last=last.date() if last else None,
        ),
    )
    if as_json:
        diff_output.print_json(report)
    elif markdown:
        diff_output.print_markdown(report, with_examples=examples)
    else:
        diff_output.print_text(report)
    _exit(report.has_passed)


@app.command()
def check(
    folder: Path,
    tables: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TABLE]..."),
    ] = None,
    on_fabric: OnFabric = None,
    module: Module = None,
) -> None:
    """Run a workspace's checks on its tables as they are, and no notebook."""
    from fabric_assets.cli.tables import check

    _exit(check(_open_workspace(folder, module, on_fabric), tables or []))


@app.command()
def sql(folder: Path, query: str, module: Module = None) -> None:
    """Query a workspace's local tables with DuckDB, by the names that `plan` shows."""
    from fabric_assets.cli import tables

    tables.query(_open_workspace(folder, module, on_fabric=False), query)


@app.command()
def pull(
    folder: Path,
    rows: Annotated[
        int | None,
        typer.Option(min=1, help="At most this many of each table."),
    ] = None,
    max_gb: Annotated[
        float,
        typer.Option(help="Copy nothing if there is more than this."),
    ] = 2,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Replace what is here already."),
    ] = False,
    pipeline: Pipeline = None,
    module: Module = None,
) -> None:
    """Copy a workspace's outside tables and files from Fabric into the local OneLake."""
    from fabric_assets.cli import pull

    _load_environment()
    _exit(pull.pull(folder, rows, max_gb, replace, module, pipeline))


@app.command()
def rebuild(
    name: NameArgument = None,
    first: First = None,
    last: Last = None,
    module: Module = None,
) -> None:
    """Sum a feed's published raw rows again, without reading the input."""
    from fabric_assets.cli.run import run_days

    with _target(name, module, first or last) as target:
        _exit(
            run_days(
                target,
                _date_of(first),
                _date_of(last),
                {},
                rebuilds=True,
            ),
        )


@app.command()
def history(
    name_and_day: NameAndDay,
    on_fabric: OnFabric = None,
    module: Module = None,
) -> None:
    """Show each attempt at a day: its outcome, its total, and which files and settings changed."""
    if folder := _workspace(name_and_day[0]):
        from fabric_assets.cli import workspace_status

        subject = name_and_day[1] if len(name_and_day) > 1 else None
        workspace_status.show_history(
            _open_workspace(folder, module, on_fabric),
            subject,
        )
        return
    from fabric_assets.cli.history import show_history

    name, day = _name_and_day(name_and_day)
    with _target(name, module) as target:
        show_history(target, _day_of(target, day))


@app.command()
def restore(
    name_and_day: NameAndDay,
    attempt: Annotated[
        int,
        typer.Option(min=1, help="Its number in `history`."),
    ],
    module: Module = None,
) -> None:
    """Put an earlier attempt's rows back, for that day alone."""
    from fabric_assets.cli.run import run_days
    from fabric_assets.publish.restoring import earlier_attempt

    name, day = _name_and_day(name_and_day)
    with _target(name, module, day) as target:
        # Before any run.
        earlier_attempt(target.open_store(), _day_of(target, day), attempt)
        _exit(run_days(target, day, day, {"restore_attempt": attempt}))


@app.command()
def erase(
    column: str,
    value: str,
    also: Annotated[
        list[str] | None,
        typer.Option(help="A grouped column that names them too."),
    ] = None,
    name: FeedName = None,
    module: Module = None,
) -> None:
    """Remove one person from raw_sales, its old versions and the rejects.

    This cannot be undone.
    """
    from fabric_assets.cli.status import erase_and_report

    with _target(name, module) as target:
        erase_and_report(target, column, value, also or [])


@app.command()
def preview(
    files: list[Path],
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print JSON."),
    ] = False,
    name: FeedName = None,
    module: Module = None,
) -> None:
    """Show how files will be read, with their totals and rejects. Publishes nothing."""
    _start_engine_early()
    from fabric_assets.cli.preview import show_preview

    with _target(name, module) as target:
        _exit(show_preview(target, files, as_json))


@app.command()
def status(
    name: NameArgument = None,
    on_fabric: OnFabric = None,
    module: Module = None,
) -> None:
    """Show recent attempts, how long they take, and days that are missing or out of date."""
    if folder := _workspace(name):
        from fabric_assets.cli import workspace_status

        workspace_status.show_status(_open_workspace(folder, module, on_fabric))
        return
    from fabric_assets.cli.status import show_status

    with _target(name, module) as target:
        show_status(target)


@app.command()
def doctor(
    name: NameArgument = None,
    test_alert: Annotated[
        bool,
        typer.Option("--test-alert", help="Send one to each channel."),
    ] = False,
    smoke: Annotated[
        bool,
        typer.Option(
            "--smoke",
            help="Try Fabric itself, on tables of its own. Runs some small jobs.",
        ),
    ] = False,
    on_fabric: OnFabric = None,
    module: Module = None,
) -> None:
    """Check the settings and everything that a run needs, and say how to mend each."""
    from fabric_assets.cli.doctor import examine, examine_workspace, smoke_test

    if folder := _workspace(name):
        workspace = _open_workspace(folder, module, on_fabric)
        spark = workspace.target.spark
        _exit(
            smoke_test(spark)
            if smoke
            else examine_workspace(workspace, test_alert),
        )
        return
    with _target(name, module) as target:
        _exit(
            smoke_test(target.spark) if smoke else examine(target, test_alert),
        )


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def dev(context: typer.Context) -> None:
    """Run `dagster dev`, on a workspace's FOLDER if you give one, with history in
    ./.dagster unless DAGSTER_HOME is set.
    """
    from fabric_assets.cli.layout import project_kind
    from fabric_assets.cli.project import prepare_home

    _load_environment()
    os.environ["DAGSTER_HOME"] = str(prepare_home())
    is_named = not _DAGSTER_TARGET_OPTIONS.isdisjoint(context.args)
    target = (
        []
        if is_named or project_kind()
        else ["-m", "fabric_assets.definitions"]
    )
    if context.args and not context.args[0].startswith("-"):
        from fabric_assets.workspace.definitions import definitions_of

        folder = Path(context.args.pop(0)).resolve()
        # So that a mistake gets a short message.
        definitions_of(_open_workspace(folder, module=None, on_fabric=None))
        os.environ["FABRIC_ASSETS_FOLDER"] = str(folder)
        target = ["-m", "fabric_assets.definitions"]
    # Dagster treats SIGTERM as it treats SIGINT, which a shell's `&` has told it to
    # ignore.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execv(
        sys.executable,
        [sys.executable, "-m", "dagster", "dev", *target, *context.args],
    )


def _start_engine_early() -> None:
    """Starts Sail in the background, while Dagster loads.

    If the run turns out not to need Sail, that costs half a second.
    """
    from fabric_assets.engines.local import launch, workers

    workers.start_early(launch.for_sales_job(on_sail=True))


def _start_spark_early(path: Path) -> None:
    """Starts Spark for the workspace's first Spark notebook, while Dagster loads."""
    from fabric_assets.engines.local import launch, workers
    from fabric_assets.notebook_source.environment import environment_of
    from fabric_assets.project.settings import Project

    def fetch_nothing(message: str) -> None:
        raise SettingsError(message)

    # The run itself says what is wrong, or fetches it.
    with suppress(FabricAssetsError):
        folder = Project.load(path).folder
        notebooks = map(folder.notebook, folder.of_type("Notebook"))
        for notebook in notebooks:
            if not notebook.runs_without_spark:
                environment = environment_of(notebook, folder)
                workers.start_early(
                    launch.for_notebook(notebook, environment, fetch_nothing),
                )
                return


def _in_utc(time: datetime | None) -> datetime | None:
    """Takes a time without a zone to be in UTC, and leaves any other as it is."""
    if time is None or time.tzinfo:
        return time
    return time.replace(tzinfo=UTC)


def _date_of(time: datetime | None) -> date | None:
    return time.date() if time else None


def _parameters(given: list[str] | None) -> dict[str, str]:
    """Parses the NAME=VALUE of each `--param`."""
    parameters = {}
    for text in given or ():
        name, equals_sign, value = text.partition("=")
        if not (name and equals_sign):
            raise SettingsError("Write each parameter as --param NAME=VALUE.")
        parameters[name] = value
    return parameters


def _where_to_run(on_fabric: bool | None) -> bool:
    """Whether to run on Fabric. Raises ChoiceNeeded if the user must say.

    FABRIC_WORKSPACE may be set only for `pull`, so it alone never starts a run there.
    """
    target = os.environ.get("FABRIC_WORKSPACE") or dotenv_values(".env").get(
        "FABRIC_WORKSPACE",
    )
    if target and on_fabric is None:
        raise ChoiceNeeded(
            f"Nothing was run. FABRIC_WORKSPACE is set to {target}. Add --fabric to run"
            " there and write its real tables, or --local to run on this machine.",
        )
    return bool(on_fabric)


def _workspace(name: str | None) -> Path | None:
    """The workspace's folder that an argument names, or None if it names none.

    A dataset's name may be a folder's too, so a bare name must hold a notebook or a
    pipeline.
    """
    if not name or not Path(name).is_dir():
        return None
    folder = Path(name)
    if "/" in name:
        return folder
    has_items = any(folder.rglob("*.Notebook")) or any(
        folder.rglob("*.DataPipeline"),
    )
    return folder if has_items else None


def _load_environment(first_day: date | None = None) -> None:
    from fabric_assets.env import Settings, start_no_later_than

    Settings.load()  # names any fault of `.env`
    # For AZURE_* and DAGSTER_HOME, as `dagster dev` does.
    load_dotenv(".env", encoding="utf-8-sig")
    if first_day and (advice := start_no_later_than(first_day)):
        err.print(advice)


def _open_workspace(
    folder: Path,
    module: str | None,
    on_fabric: bool | None,
) -> "Workspace":
    from fabric_assets.cli.project import load_workspace

    _load_environment()
    return load_workspace(folder, module, on_fabric=on_fabric)


def _target(
    name: str | None,
    module: str | None,
    first_day: date | None = None,
) -> "AbstractContextManager[CommandTarget]":
    from fabric_assets.cli.project import open_target

    _load_environment(
        first_day.date() if isinstance(first_day, datetime) else first_day,
    )
    return open_target(name, module)


def _name_and_day(words: list[str]) -> tuple[str | None, date | None]:
    """Parses `[DATASET] [DAY]`. A single word is a day if it starts with a digit."""
    *names, last = words
    if not names and not last[:1].isdigit():
        return last, None
    if len(names) <= 1:
        name = names[0] if names else None
        with suppress(ValueError):
            return name, date.fromisoformat(last)
    raise SettingsError(
        "Give a day such as 2026-03-01, after the dataset's name if you need one.",
    )


def _day_of(target: "CommandTarget", day: date | None) -> str:
    """The day as a partition key, or "" for a dataset without days. Raises for a mismatch."""
    if target.dataset.is_daily != bool(day):
        needs = "needs a day" if day is None else "has no days"
        raise SettingsError(f"{target.dataset.name} {needs}.")
    return str(day or "")


def _exit(succeeded: bool) -> None:
    if not succeeded:
        raise typer.Exit(1)


def main() -> None:
    # A command's start is mostly imports, which leave no garbage.
    gc.set_threshold(50_000)
    # Nor is there need to search all those modules for garbage as the process ends.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack a file's letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except ChoiceNeeded as question:
        err.print(str(question))
        sys.exit(2)
    except FabricAssetsError as error:
        err.print(str(error), style="red")
        sys.exit(1)
    except SystemExit as done:
        # Typer's 2 for a usage mistake would pass for a question.
        sys.exit(1 if done.code == 2 else done.code)
