"""`run FOLDER`: the workspace's own Dagster job, night by night, and a summary of what happened."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from datetime import date, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dagster as dg
from rich.status import Status

from fabric_assets import api
from fabric_assets.automation.runs import was_interrupted
from fabric_assets.automation.watchdog import fail_dead_runs
from fabric_assets.cli.output import err, out
from fabric_assets.cli.plan import show_not_run
from fabric_assets.cli.project import (
    home,
    in_memory_instance,
    open_instance,
    workspace_attributes,
)
from fabric_assets.cli.run import ProgressPrinter, checked_days, show_progress
from fabric_assets.cli.workspace_status import show_attempts
from fabric_assets.dagster_internals import job_with_logger, lasting_connections
from fabric_assets.engines.local.resource import Terminal
from fabric_assets.engines.owner import HOST_TAG, this_host
from fabric_assets.errors import ChoiceNeeded, SettingsError
from fabric_assets.lakehouse.days import NO_DAY
from fabric_assets.project.job import Choice
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import COMMAND_TAG
from fabric_assets.workspace.definitions import definitions_of
from fabric_assets.workspace.nights import LAST_DAY_TAG
from fabric_assets.workspace.records import WorkspaceRecords
from fabric_assets.workspace.repeats import (
    ADVICE,
    AT_TAG,
    FORCE_TAG,
    RESUME_TAG,
    NightRequest,
    RepeatGuard,
)
from fabric_assets.workspace.resume import (
    Remainder,
    days_not_begun,
    remainder_of,
    unfinished_days,
)
from fabric_assets.workspace.run import (
    WorkspaceRun,
    close_night,
    refuse_repeats,
)
from fabric_assets.workspace.sites import LocalTarget
from fabric_assets.workspace.specs import USUAL, WRITTEN
from fabric_assets.workspace.tables import Tables
from fabric_assets.workspace.tasks import NotebookTask
from fabric_assets.workspace.workspace import Workspace

# Someone is waiting, so a fault that may pass is tried again soon.
_RETRY_SECONDS = 1
_RUN_CONFIG = {"loggers": {"console": dict[str, Any]()}}


@dataclass(frozen=True)
class WorkspaceRunOptions:
    on_fabric: bool = False
    choice: Choice = field(default_factory=Choice)
    first: date | None = None
    last: date | None = None
    resume: bool = False
    force: bool = False
    module: str | None = None
    stops_at_error: bool = False  # in the debugger
    at: datetime | None = None


def run_workspace(
    folder: Path,
    options: WorkspaceRunOptions,
    *,
    lists_the_rest: bool = True,
) -> bool:
    """Runs a folder's job, prints what happened, and returns whether all passed.

    Raises ChoiceNeeded if nothing ran because the user must choose.
    """
    workspace = _open(folder, options.module, options.on_fabric, options.choice)
    workspace.job.require_runnable()
    for step in workspace.job.watched_steps:
        watched = f"{step.name} has `watch: true`, so only Fabric starts it."
        if not workspace.job.started_steps:
            raise ChoiceNeeded(
                f"Nothing was run. {watched} Dagster records its runs, `status` shows"
                " them, and `check` checks its tables now.",
            )
        err.print(watched, style="yellow")
    if options.stops_at_error:
        workspace.timing = workspace.timing.model_copy(update={"retries": 0})
    for warning in workspace.job.warnings:
        err.print(warning, style="yellow")
    with ExitStack() as stack:
        instance = stack.enter_context(open_instance())
        # Its steps' processes must share one.
        if options.on_fabric and not home().is_dir():
            settings = {"telemetry": {"enabled": False}}
            scratch = stack.enter_context(
                TemporaryDirectory(prefix="fabric-assets-"),
            )
            instance = stack.enter_context(
                dg.DagsterInstance.local_temp(scratch, settings),
            )
        stack.enter_context(lasting_connections(instance))
        status = stack.enter_context(err.status("Starting"))
        if isinstance(workspace.target, LocalTarget):
            workspace.target.terminal = Terminal(
                partial(_ask, status),
                options.stops_at_error,
            )
            workspace.target.show_activity = out.print
        runner = _Runner(
            workspace,
            instance,
            options,
            partial(show_progress, status),
        )
        runner.run_nights()
    has_passed = runner.report()
    if lists_the_rest:
        show_not_run(workspace.job)
    return has_passed


def run_apart(
    workspace: Workspace,
    options: WorkspaceRunOptions,
    show: Callable[[str], None],
) -> list[str]:
    """Runs a local workspace, leaves nothing in Dagster's history, and gives the faults."""
    workspace.job.require_runnable()
    assert isinstance(workspace.target, LocalTarget)
    workspace.target.show_activity = show
    with in_memory_instance() as instance:
        runner = _Runner(workspace, instance, options, show)
        runner.run_nights()
    return list(dict.fromkeys(runner.faults))


def _ask(status: Status, prompt: str) -> str:
    """Reads a line for the debugger, after stopping the spinner that would write over it."""
    status.stop()
    out.print(prompt, end="")
    return input()


def _open(
    folder: Path,
    module: str | None,
    on_fabric: bool,
    choice: Choice,
    **attributes: Any,
) -> Workspace:
    attributes = {**workspace_attributes(folder, module), **attributes}
    workspace = api.open_workspace(
        folder,
        attributes,
        on_fabric=on_fabric,
        choice=choice,
    )
    if "retry_seconds" not in workspace.timing.model_fields_set:
        workspace.timing = workspace.timing.model_copy(
            update={"retry_seconds": _RETRY_SECONDS},
        )
    return workspace


def _job_of(
    workspace: Workspace,
    show: Callable[[str], None],
) -> dg.JobDefinition:
    logger = logging.Logger("progress", logging.DEBUG)
    logger.addHandler(ProgressPrinter(show))
    repository = definitions_of(workspace).get_repository_def()
    return job_with_logger(repository, workspace.dataset.job, logger)


def job_on_fabric(
    folder: str,
    module: str | None,
    choice: dict[str, Any],
    resource: str,
) -> dg.JobDefinition:
    """Makes the job again in each step's process, which must sign in as this one does."""
    kind = pkgutil.resolve_name(resource)
    return _job_of(
        _open(Path(folder), module, True, Choice(**choice), resource=kind),
        err.print,
    )


class _Runner:
    """Runs a workspace's job for each of its days, and collects the faults."""

    def __init__(
        self,
        workspace: Workspace,
        instance: dg.DagsterInstance,
        options: WorkspaceRunOptions,
        show: Callable[[str], None],
    ) -> None:
        self._workspace = workspace
        self._instance = instance
        self._options = options
        self._job = _job_of(workspace, show)
        self._records: WorkspaceRecords = workspace.open_records()
        self._run_ids: list[str] = []
        self.faults: list[str] = []
        # For these, `--resume` also runs what never ran.
        self._named_days: list[str] = []

    def run_nights(self) -> None:
        fail_dead_runs(self._instance)
        night = self._records.nights.open()
        is_busy = night and night.is_alive(self._instance)
        if night and not is_busy:
            close_night(self._workspace, self._records, night, self._instance)
        days = self._days()
        # Else each night's first step sees to it.
        if not (self._options.resume or is_busy):
            for day in days:
                refuse_repeats(
                    self._workspace,
                    self._guard(day),
                    self._steps_to_run(),
                )
        for day, remainder in self._nights(days):
            run = self._execute(day, remainder)
            if was_interrupted(self._instance, run):
                break

    def _days(self) -> list[str]:
        """The days to run. With `--resume` and no range, those that are unfinished."""
        workspace = self._workspace
        options = self._options
        is_named = options.first or options.last
        if is_named and not workspace.dataset.is_daily:
            raise SettingsError(
                "No notebook has days. Give one a `day_parameter`.",
            )
        if options.resume and not is_named:
            self._named_days = days_not_begun(self._records)
            days = sorted(
                {*unfinished_days(workspace, self._records), *self._named_days},
            )
            if days and not workspace.dataset.is_daily:
                return [NO_DAY]
            return days
        if workspace.dataset.is_daily:
            self._named_days = checked_days(
                workspace.timing,
                options.first,
                options.last,
            )
            return self._named_days
        return [NO_DAY]

    def _steps_to_run(self) -> list[Step]:
        """The steps that we start, without set-up steps that have already succeeded."""
        return [
            step
            for step in self._workspace.job.started_steps
            if not (
                step.is_setup
                and self._records.has_ever_succeeded(NotebookTask.of_step(step))
            )
        ]

    def _guard(self, day: str) -> RepeatGuard:
        tables = Tables(self._workspace.target.lakehouse)
        request = NightRequest(
            day,
            is_forced=self._options.force,
            resumes=self._options.resume,
        )
        return RepeatGuard(self._workspace.job, self._records, tables, request)

    def _nights(
        self,
        days: list[str],
    ) -> Iterator[tuple[str, Remainder | None]]:
        """Each day, with what is left of it if that is all that is wanted."""
        options = self._options
        for day in days:
            if not options.resume:
                yield day, None
                continue
            is_named = day in self._named_days
            remainder = remainder_of(
                self._workspace,
                self._guard(day),
                is_named=is_named,
            )
            for step in remainder.kept_back:
                err.print(
                    f"{step.name} is not run again, because it would append twice. If"
                    " the rows that it appended are wrong, take them out, and run it"
                    " again.",
                    style="yellow",
                )
            for step in remainder.edited:
                err.print(
                    f"{step.name} has been edited since it ran. It is not run again,"
                    " because it had succeeded.",
                    style="yellow",
                )
            if remainder.steps or remainder.checks or remainder.models:
                yield day, remainder

    def _execute(self, day: str, remainder: Remainder | None) -> dg.DagsterRun:
        """Runs one night as one Dagster run, and keeps its id and its faults."""
        tags = {
            "dagster/max_retries": "0",
            COMMAND_TAG: "true",
            HOST_TAG: this_host(),
        }
        if self._options.force:
            tags[FORCE_TAG] = "true"
        if self._options.resume:
            tags[RESUME_TAG] = "true"
        if self._options.at:
            tags[AT_TAG] = self._options.at.isoformat()
        if day:
            tags["dagster/partition"] = day
            tags[LAST_DAY_TAG] = max(self._named_days, default=day)
        selection = self._selection(remainder) if remainder else {}
        result: dg.ExecuteInProcessResult | dg.JobExecutionResult
        has_several_steps = len(self._workspace.job.steps) > 1
        if self._options.on_fabric and has_several_steps and not remainder:
            result = dg.execute_job(
                self._in_processes(),
                self._instance,
                _RUN_CONFIG,
                tags,
            )
            log = dg.get_dagster_logger()
            WorkspaceRun(
                self._workspace,
                self._instance,
                result.dagster_run,
                log,
            ).finish()
        else:
            job = self._job.get_subset(**selection) if selection else self._job
            result = job.execute_in_process(
                _RUN_CONFIG,
                self._instance,
                raise_on_error=False,
                tags=tags,
            )
        self._run_ids.append(result.run_id)
        failures = result.get_step_failure_events()
        faults = [
            _traceback_of(event) + _message_of(event) for event in failures
        ]
        if not faults and not result.success:
            faults = ["The run was stopped."]
        self.faults += faults
        return result.dagster_run

    def _in_processes(self) -> Any:
        """The job in a form that each step's own process can build again."""
        options = self._options
        resource = type(self._workspace.target.spark)
        folder = str(self._workspace.job.project.folder.path)
        resource_name = f"{resource.__module__}:{resource.__qualname__}"
        arguments: Any = (
            folder,
            options.module,
            asdict(options.choice),
            resource_name,
        )
        return dg.build_reconstructable_job(
            __name__,
            job_on_fabric.__name__,
            arguments,
        )

    def _selection(self, remainder: Remainder) -> dict[str, Any]:
        """The assets and checks of what is left of a night, as arguments of `get_subset`."""
        workspace = self._workspace
        specs = workspace.specs
        owned = [
            table
            for step in remainder.steps
            for table in workspace.job.owned_by(step)
        ]
        checks = [(table, name) for table in owned for name in (WRITTEN, USUAL)]
        checked = (
            table
            for table in (*owned, *remainder.checks)
            if table in workspace.rules
        )
        checks += [
            (table, name)
            for table in checked
            for name in workspace.rules[table].names
        ]
        assets = {
            key for step in remainder.steps for key in specs.keys_of(step)
        }
        if self._options.on_fabric:
            assets |= {specs.key(item.path) for item in remainder.items}
        keys = {
            dg.AssetCheckKey(specs.key(table), name) for table, name in checks
        }
        keys |= {specs.model_check(model).key for model in remainder.models}
        return {"asset_selection": assets, "asset_check_selection": keys}

    def report(self) -> bool:
        """Prints the attempts and the faults, and returns whether all passed."""
        attempts = (
            self._records.attempts_of_runs(self._run_ids, ())
            if self._run_ids
            else []
        )
        faults = list(dict.fromkeys(self.faults))
        if faults and not attempts and all(ADVICE in fault for fault in faults):
            raise ChoiceNeeded("\n".join(faults))
        if not self._run_ids:
            out.print("Nothing has failed or is waiting, so nothing was run.")
        show_attempts(self._workspace, attempts)
        for fault in faults:
            err.print(fault, style="red")
        return not faults


def _traceback_of(failure: dg.DagsterEvent) -> str:
    data = failure.step_failure_data.user_failure_data
    trace = data.metadata.get("traceback") if data else None
    return f"{str(trace.value).rstrip()}\n" if trace else ""


def _message_of(failure: dg.DagsterEvent) -> str:
    data = failure.step_failure_data
    if data.user_failure_data and data.user_failure_data.description:
        return data.user_failure_data.description
    error = data.error
    # A step whose retries are used up has its last error there.
    while error and error.cause:
        error = error.cause
    message = error.message if error else data.error_display_string
    return message.strip().removeprefix(
        "dagster._core.definitions.events.Failure: ",
    )
