"""Runs a notebook beside local lakehouses, with a fresh session and namespace."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

from fabric_assets.engines.local import failures, isolation
from fabric_assets.engines.local.cells import Kernel
from fabric_assets.engines.local.messages import NotebookRequest, Send
from fabric_assets.engines.local.onelake import utils
from fabric_assets.engines.local.onelake.children import Notebooks
from fabric_assets.engines.local.onelake.context import (
    Record,
    child_context,
    run_context,
    trident_settings,
)
from fabric_assets.engines.local.onelake.files import Disk, Files
from fabric_assets.engines.local.onelake.folders import Folders
from fabric_assets.engines.local.onelake.refusal import (
    refuse,
    refusing,
    until_refused,
)
from fabric_assets.notebook_source.injection import with_helper
from fabric_assets.notebook_source.notebook import Notebook
from fabric_assets.notebook_source.redaction import without_whole_secrets
from fabric_assets.notebook_source.transcript import Transcript
from fabric_assets.notebook_source.write_watch import WriteWatch

_USE_ROOT_LAKEHOUSE = "useRootDefaultLakehouse"


def run_order(
    request: NotebookRequest,
    spark_context: Any,
    transcript: Transcript,
    send: Send,
) -> tuple[str | None, bool]:
    """Gives the notebook's exit value, and whether it read sample data."""
    notebook = request.notebook
    if notebook.leaves_result:
        notebook = with_helper(notebook, on_fabric=False)
    failures.users_folder[0] = request.folder
    with ExitStack() as stack:
        scratch = Path(
            stack.enter_context(
                tempfile.TemporaryDirectory(prefix="fabric-assets-"),
            ),
        )
        stack.enter_context(isolation.put_back_afterwards())
        run = _Run(request, transcript, scratch)
        stack.callback(run.disk.remove_what_was_made)
        if request.workspace:
            # What it leaves in its working folder is thrown away, as on Fabric.
            os.chdir(scratch)
            sys.path.insert(0, str(scratch))
            stack.callback(os.chdir, request.folder)
        else:
            sys.path.insert(0, str(request.folder))

        catalog = None
        if spark_context:
            from fabric_assets.engines.local.onelake import session

            settings = {
                **trident_settings(run.context()),
                **request.spark_settings,
            }
            run.spark, catalog = stack.enter_context(
                session.opened(spark_context, run.folders, settings),
            )
        if notebook.watches_writes:
            watch = WriteWatch(run.spark)
            stack.callback(lambda: send("writes", watch.writes))
            stack.callback(watch.stop)
        value = until_refused(
            partial(run.notebook, notebook, request.parameters),
        )
    if value:
        value = without_whole_secrets(value)
    has_read_sample = bool(catalog and catalog.has_read_sample)
    return value, has_read_sample


class _Run:
    """A notebook and the children that it runs, which share its session and lakehouse."""

    def __init__(
        self,
        request: NotebookRequest,
        transcript: Transcript,
        scratch: Path,
    ) -> None:
        self.spark: Any = None
        self.folders = _folders_of(request, scratch)
        self.disk = Disk(self.folders, scratch)
        self._order = request
        self._transcript = transcript
        self._of_thread = threading.local()

        notebook = request.notebook
        workspace_name = (
            request.workspace.path.name if request.workspace else "local"
        )
        self._root_context = run_context(
            notebook,
            self.folders.names,
            workspace_name,
            is_for_pipeline=request.is_for_pipeline,
        )
        (scratch / "builtin").mkdir()
        # A copy, so that what it writes there stays out of git.
        if notebook.resources:
            shutil.copytree(
                notebook.resources,
                scratch / "builtin",
                dirs_exist_ok=True,
            )
        own_folder = scratch if request.workspace else request.folder
        files = Files(
            self.folders,
            self.disk,
            own_folder if notebook.runs_without_spark else None,
        )
        notebooks = Notebooks(
            self._child,
            self._cancel_spark_jobs,
            self.context,
        )
        self._modules = utils.fabric_modules(
            files,
            notebooks,
            request.workspace,
            self.context,
            scratch,
        )
        sys.modules.update(self._modules)

    def context(self) -> Record:
        """Each child has a thread of its own."""
        return cast(
            Record,
            getattr(self._of_thread, "context", self._root_context),
        )

    def notebook(
        self,
        notebook: Notebook,
        parameters: Mapping[str, Any],
        before_cell: Callable[[], None] = lambda: None,
    ) -> str | None:
        variables: dict[str, Any] = {
            "notebookutils": self._modules["notebookutils"],
            "mssparkutils": self._modules["mssparkutils"],
            "display": _display,
            "displayHTML": _display,
        }
        if self.spark:
            from fabric_assets.engines.local.onelake import session

            session.activate(self.spark)
            variables |= {"spark": self.spark, "sc": self.spark.sparkContext}
            variables["sqlContext"] = self.spark
        kernel = Kernel(
            variables,
            self._transcript,
            self.folders,
            stops_at_error=self._order.stops_at_error,
            before_cell=before_cell,
        )
        return kernel.run(notebook, parameters)

    def _child(
        self,
        name: str,
        arguments: Mapping[str, Any],
        parent: Record,
        before_cell: Callable[[], None],
    ) -> str:
        workspace = self._order.workspace
        item = workspace.find("Notebook", name) if workspace else None
        if not (workspace and item):
            refuse(
                f"It runs the notebook '{name}', which is not in the workspace's"
                " folder.",
            )
        values = {
            key: value
            for key, value in arguments.items()
            if key != _USE_ROOT_LAKEHOUSE
        }
        with refusing():
            child = workspace.notebook(item)
            own_lakehouse = workspace.names(child).default
            if values:
                child = child.with_parameter_names(values)
        is_elsewhere = own_lakehouse not in (None, self.folders.names.default)
        if is_elsewhere and not arguments.get(_USE_ROOT_LAKEHOUSE):
            raise ValueError(
                f"The notebook {name} has another default lakehouse than its caller. "
                f"Pass {_USE_ROOT_LAKEHOUSE}.",
            )
        self._of_thread.context = child_context(child.name, parent)
        return self.notebook(child, values, before_cell) or ""

    def _cancel_spark_jobs(self) -> None:
        if self.spark:
            self.spark.sparkContext.cancelAllJobs()


def _folders_of(request: NotebookRequest, scratch: Path) -> Folders:
    storage = Path(request.storage or scratch / "lakehouse")
    if request.workspace:
        names = request.workspace.names(request.notebook)
        return Folders.of_onelake(storage, names, request.workspace.local.paths)
    sample = Path(request.sample) if request.sample else None
    return Folders.of_lakehouse(
        storage,
        request.notebook.lakehouse_references,
        sample,
    )


def _display(
    shown: Any,
    *options: object,
    summary: bool = False,
    **named: object,
) -> None:
    if hasattr(type(shown), "sparkSession"):
        (shown.summary() if summary else shown).show()
    else:
        print(shown)
