"""`run FOLDER --on-save`: runs each notebook that is saved, on a Spark that stays warm."""

import tempfile
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from fabric_assets.cli.output import err, out
from fabric_assets.cli.project import load_workspace
from fabric_assets.cli.workspace_run import WorkspaceRunOptions, run_workspace
from fabric_assets.engines.local.class_archive import WARM_UP
from fabric_assets.engines.local.resource import LocalJob
from fabric_assets.engines.runner import Compute
from fabric_assets.errors import FabricAssetsError
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.settings import matches
from fabric_assets.workspace.undo import undo_last_tries
from fabric_assets.workspace.workspace import Workspace

_POLL_SECONDS = 0.1
_WARM_UP_TIME_LIMIT = timedelta(minutes=5)


def run_on_save(folder: Path, options: WorkspaceRunOptions) -> None:
    """Watches the folder and runs each notebook that is saved, until Ctrl-C."""
    known = _saved_times(folder)
    # If the warm-up fails, the first run will say why.
    with err.status("Warming Spark up"), suppress(FabricAssetsError):
        _warm_up(load_workspace(folder, options.module, on_fabric=False))
    with suppress(KeyboardInterrupt):
        while True:
            out.print(
                "Save a notebook to run it. Ctrl-C ends this.",
                style="bold",
            )
            while (now := _saved_times(folder)) == known:
                time.sleep(_POLL_SECONDS)
            saved = [
                file.parent for file in now if now[file] != known.get(file)
            ]
            known = now
            try:
                run_saved(folder, saved, options)
            except FabricAssetsError as error:
                err.print(str(error), style="red")


def _saved_times(folder: Path) -> dict[Path, int]:
    times = {}
    for file in folder.resolve().glob("**/*.Notebook/notebook-content.*"):
        if file.suffix in (".py", ".sql", ".ipynb"):
            with suppress(FileNotFoundError):  # an editor is replacing it
                times[file] = file.stat().st_mtime_ns
    return times


def _warm_up(workspace: Workspace) -> None:
    """Starts Spark as the first Spark notebook with a default lakehouse would need it."""
    folder = workspace.job.project.folder
    for item in folder.of_type("Notebook"):
        notebook = folder.notebook(item)
        if notebook.runs_without_spark or not folder.names(notebook).default:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            lakehouse = Lakehouse.in_folder(Path(scratch))
            job = LocalJob(_WARM_UP_TIME_LIMIT, lakehouse, None, folder)
            job.run(replace(notebook, cells=(WARM_UP,)), {}, Compute())
        return


def run_saved(
    folder: Path,
    saved: Collection[Path],
    options: WorkspaceRunOptions,
) -> None:
    """Runs the notebooks in these folders and all that follow them, as if for the first time."""
    whole = load_workspace(folder, options.module, on_fabric=False)
    paths = _to_run(whole, saved)
    if not paths:
        return
    choice = replace(options.choice, notebooks=paths)
    chosen = load_workspace(
        folder,
        options.module,
        on_fabric=False,
        choice=choice,
    )
    chosen.job.require_runnable()  # so that a half-written line undoes nothing
    undo_last_tries(chosen)
    run_workspace(
        folder,
        replace(options, choice=choice, force=True),
        lists_the_rest=False,
    )


def _to_run(workspace: Workspace, saved: Collection[Path]) -> list[str]:
    """The paths of the saved notebooks and of all that follow them, in the job's order.

    A helper is run through the notebooks that use it.
    """
    job = workspace.job
    items = list(
        filter(None, (job.project.folder.at(str(path)) for path in saved)),
    )
    names = {item.name for item in items}
    # Only a run of a pipeline that is one step tells what its notebooks are given.
    notebooks = [step for step in job.steps if not step.is_pipeline]
    steps = [
        step for step in notebooks if names & {step.name, *step.reading.parts}
    ]
    covered = {
        name for step in steps for name in (step.name, *step.reading.parts)
    }
    outside_the_job = [
        job.project.folder.path_of(item)
        for item in items
        if item.name not in covered
        and not matches(item.name, job.project.config.exclude)
    ]
    following = reachable(steps, job.followers.__getitem__)
    return [
        *outside_the_job,
        *(step.entry.path for step in notebooks if step in following),
    ]
