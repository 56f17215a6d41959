"""A workspace as Dagster definitions: a step for each notebook and each check, and its automation.

The steps' bodies are imported when they first run, so that definitions load quickly.
"""

import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.automation import definitions as automation
from fabric_assets.dagster_internals import lasting_connections
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.engines.runner import dagster_errors
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.manifest import ItemEntry, ModelEntry
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import retry_policy
from fabric_assets.workspace.specs import USUAL, WRITTEN, plain
from fabric_assets.workspace.watch.definitions import watch_definitions
from fabric_assets.workspace.workspace import Workspace

if TYPE_CHECKING:
    from fabric_assets.workspace.run import WorkspaceRun

_USUAL_RECURSION_LIMIT = 1000  # Python's own


def executor_of(workspace: Workspace) -> dg.ExecutorDefinition:
    """The executor of the workspace's job.

    Locally it is one process, so that Spark starts once. On Fabric, notebooks run side by
    side.
    """
    if not isinstance(workspace.target.spark, FabricSparkResource):
        return dg.in_process_executor
    limit = workspace.job.project.config.max_parallel
    return dg.multiprocess_executor.configured({"max_concurrent": limit})


def definitions_of(workspace: Workspace) -> dg.Definitions:
    """The workspace's assets and checks, with its job, schedule and sensors."""
    return _Builder(workspace).definitions()


class _Builder:
    """Builds one workspace's definitions, and keeps its steps' names apart."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._job = workspace.job
        self._specs = workspace.specs
        self._run_key = f"{workspace.name}_run"
        self._step_names: set[str] = set()

    def definitions(self) -> dg.Definitions:
        workspace = self._workspace
        on_fabric = isinstance(workspace.target.spark, FabricSparkResource)
        items = list(self._job.run_first) if on_fabric else []
        steps = [
            *map(self._item_step, items),
            *map(self._notebook_step, self._job.started_steps),
        ]
        checks = [self._check_step(table) for table in workspace.checked_apart]
        checks += map(self._model_check_step, workspace.checked_models)
        # Dagster walks a chain of steps by recursion, with a call for each step.
        depth = _USUAL_RECURSION_LIMIT + len(steps) + len(checks)
        sys.setrecursionlimit(max(depth, sys.getrecursionlimit()))

        not_external = {
            *(item.path for item in items),
            *self._job.users_own_tables(),
        }
        external = [
            spec
            for asset, spec in self._specs.outside.items()
            if asset not in not_external
        ]
        spark = dg.ResourceDefinition.hardcoded_resource(workspace.target.spark)
        bound = dg.with_resources(
            [*steps, *checks],
            {self._run_key: self._run_resource()},
        )
        definitions = dg.Definitions(
            assets=[*bound, *external],
            resources={workspace.dataset.resource_key: spark},
        )
        parts = [definitions]
        if steps:
            parts.append(self._automation(steps, checks))
        if self._job.watched_steps:
            parts.append(watch_definitions(workspace, self._step_name))
        return dg.Definitions.merge(*parts)

    def _run_resource(self) -> dg.ResourceDefinition:
        """The resource that gives each step its `WorkspaceRun`, and finishes that at the end."""
        workspace = self._workspace

        @dg.resource(
            description="Takes the workspace's turn, and closes the run's records.",
        )
        def workspace_run(
            context: dg.InitResourceContext,
        ) -> Iterator["WorkspaceRun"]:
            from fabric_assets.workspace.run import WorkspaceRun

            assert context.instance
            assert context.run
            assert context.log
            run = WorkspaceRun(
                workspace,
                context.instance,
                context.run,
                context.log,
            )
            with lasting_connections(context.instance):
                try:
                    yield run
                finally:
                    run.finish_if_own()

        return workspace_run

    def _step_name(self, name: str) -> str:
        """Takes a step name that no other step has, adding underscores if it must."""
        step_name = self._workspace.dataset.step_prefix + plain(name)
        while step_name in self._step_names:
            step_name += "_"
        self._step_names.add(step_name)
        return step_name

    def _step_arguments(self, name: str) -> dict[str, Any]:
        return {
            "name": self._step_name(name),
            "required_resource_keys": {self._run_key},
            "retry_policy": retry_policy(self._workspace.timing),
        }

    def _notebook_step(self, step: Step) -> dg.AssetsDefinition:
        """The step of a notebook or a pipeline, with its assets and the checks that it makes."""
        workspace = self._workspace
        run_key = self._run_key
        owned = self._job.owned_by(step)
        checks = [
            self._specs.check(table, name)
            for table in owned
            for name in (WRITTEN, USUAL)
        ]
        if step.restores:
            for table in owned:
                if table in workspace.rules:
                    rules = workspace.rules[table]
                    checks += self._specs.checks(table, rules, is_apart=False)
        specs = workspace.specs_of(step)

        @dg.multi_asset(
            description="Runs a notebook, and sees that it has written its tables.",
            specs=specs,
            check_specs=checks,
            can_subset=True,
            **self._step_arguments(step.name),
        )
        def run_notebook(context: dg.AssetExecutionContext) -> Iterator[Any]:
            from fabric_assets.workspace.events import NotebookStep

            run = getattr(context.resources, run_key)
            with dagster_errors():
                yield from NotebookStep(context, run, step).events()

        return run_notebook

    def _check_step(self, table: Location) -> dg.AssetsDefinition:
        """The step that runs one table's `schema` check and rules."""
        run_key = self._run_key

        @dg.multi_asset_check(
            specs=self._specs.checks(
                table,
                self._workspace.rules[table],
                is_apart=True,
            ),
            can_subset=True,
            **self._step_arguments(f"check_{table}"),
        )
        def check_table(
            context: dg.AssetCheckExecutionContext,
        ) -> Iterator[dg.AssetCheckResult]:
            from fabric_assets.workspace.events import check_step

            run = getattr(context.resources, run_key)
            with dagster_errors():
                yield from check_step(context, run, table)

        return check_table

    def _model_check_step(self, model: ModelEntry) -> dg.AssetsDefinition:
        run_key = self._run_key

        @dg.multi_asset_check(
            specs=[self._specs.model_check(model)],
            **self._step_arguments(f"check_{model.name}"),
        )
        def check_model(
            context: dg.AssetCheckExecutionContext,
        ) -> Iterator[dg.AssetCheckResult]:
            from fabric_assets.workspace.events import model_check_step

            run = getattr(context.resources, run_key)
            with dagster_errors():
                yield from model_check_step(context, run, model)

        return check_model

    def _item_step(self, item: ItemEntry) -> dg.AssetsDefinition:
        """The step that starts one of `run_items` on Fabric."""
        spark = self._workspace.target.spark
        run_key = self._run_key
        assert isinstance(spark, FabricSparkResource)
        # What it does is not known, so it may not be safe to do twice.
        arguments = self._step_arguments(item.name)
        del arguments["retry_policy"]

        @dg.multi_asset(specs=[self._specs.outside[item.path]], **arguments)
        def run_item(
            context: dg.AssetExecutionContext,
        ) -> dg.MaterializeResult[None]:
            with dagster_errors():
                getattr(context.resources, run_key).night(context.log)
            outcome = spark.run_item(context, item.type, item.name)
            return dg.MaterializeResult(metadata=outcome.metadata)

        return run_item

    def _automation(
        self,
        steps: list[dg.AssetsDefinition],
        checks: list[dg.AssetsDefinition],
    ) -> dg.Definitions:
        """The job of these steps and checks, its sensors, and its schedule if there is a `cron`."""
        workspace = self._workspace
        dataset = workspace.dataset
        timing = workspace.timing
        check_keys = [key for check in checks for key in check.check_keys]
        assets = dg.AssetSelection.assets(*steps)
        selection = assets | dg.AssetSelection.checks(*check_keys)
        job = dg.define_asset_job(
            f"{workspace.name}_job",
            selection,
            executor_def=executor_of(workspace),
        )

        def close(context: dg.RunStatusSensorContext) -> None:
            from fabric_assets.automation.runs import days_of
            from fabric_assets.workspace.run import WorkspaceRun

            if days_of(context.instance, context.dagster_run, dataset):
                run = WorkspaceRun(
                    workspace,
                    context.instance,
                    context.dagster_run,
                    context.log,
                )
                run.finish_if_open()

        sensors = [
            automation.watchdog_sensor(dataset, timing),
            automation.alerts_sensor(dataset, timing, workspace.alerting),
            *automation.ending_sensors(
                dataset,
                timing,
                f"{workspace.name}_status",
                close,
            ),
        ]
        cron = self._job.project.config.cron
        schedules = [self._schedule(job.name, cron)] if cron else []
        return dg.Definitions(jobs=[job], schedules=schedules, sensors=sensors)

    def _schedule(self, job_name: str, cron: str) -> dg.ScheduleDefinition:
        workspace = self._workspace

        def on_schedule(context: dg.ScheduleEvaluationContext) -> dg.RunRequest:
            yesterday = context.scheduled_execution_time.date() - timedelta(
                days=1,
            )
            is_daily = workspace.dataset.is_daily
            return dg.RunRequest(
                partition_key=str(yesterday) if is_daily else None,
            )

        return dg.ScheduleDefinition(
            f"{workspace.name}_schedule",
            job_name=job_name,
            cron_schedule=cron,
            execution_timezone=workspace.timing.timezone,
            execution_fn=on_schedule,
            default_status=automation.schedule_status(workspace.timing),
        )
