"""The assets, jobs and sensors of watched pipelines.

Their bodies are imported when first run.
"""

from collections.abc import Callable, Iterator
from typing import Any

import dagster as dg

from fabric_assets.engines.runner import dagster_errors
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.manifest import ModelEntry
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import retry_policy
from fabric_assets.workspace.specs import USUAL, WRITTEN, plain
from fabric_assets.workspace.workspace import Workspace

# So that the runs that an outage has left are recorded in their order.
_POOL = "fabric_watch"


def watch_definitions(
    workspace: Workspace,
    step_name: Callable[[str], str],
) -> dg.Definitions:
    """A job and a sensor for each watched pipeline.

    `step_name` gives a name that is not taken.
    """
    job = workspace.job

    def arguments(name: str) -> dict[str, Any]:
        return {
            "name": step_name(name),
            "retry_policy": retry_policy(workspace.timing),
        }

    outside_tables = [
        table
        for table in workspace.rules
        if table not in job.owners and job.is_only_watched(table)
    ]
    table_checks = [
        _table_check(workspace, table, arguments(f"check_{table}"))
        for table in outside_tables
    ]
    model_checks = {
        model: _model_check(workspace, model, arguments(f"check_{model.name}"))
        for model in job.checked_models
        if model not in workspace.checked_models
    }

    parts = [dg.Definitions(assets=[*table_checks, *model_checks.values()])]
    for step in job.watched_steps:
        recording = _recording(workspace, step, arguments(step.name))
        checks = [
            check
            for model, check in model_checks.items()
            if step in job.steps_before(model)
        ]
        check_keys = [
            key
            for check in (*table_checks, *checks)
            for key in check.check_keys
        ]
        name = f"{workspace.short_name}_watch_{plain(step.name)}"
        watch_job = dg.define_asset_job(
            f"{name}_job",
            dg.AssetSelection.assets(recording)
            | dg.AssetSelection.checks(*check_keys),
            description=(
                "Records and checks one run of a pipeline on Fabric. It starts nothing."
            ),
            executor_def=dg.in_process_executor,
        )
        sensor = _sensor(workspace, step, name, watch_job.name)
        parts.append(
            dg.Definitions(
                assets=[recording],
                jobs=[watch_job],
                sensors=[sensor],
            ),
        )
    return dg.Definitions.merge(*parts)


def _recording(
    workspace: Workspace,
    step: Step,
    arguments: dict[str, Any],
) -> dg.AssetsDefinition:
    """The step that records a watched pipeline's run.

    Its tables' checks are part of it, so that a table that did not change is checked too.
    """
    specs = workspace.specs
    checks = []
    for table in workspace.job.owned_by(step):
        checks += [specs.check(table, WRITTEN), specs.check(table, USUAL)]
        if table in workspace.rules:
            checks += specs.checks(
                table,
                workspace.rules[table],
                is_apart=False,
            )

    @dg.multi_asset(
        description=(
            "Records a run of a pipeline that Fabric has started, and checks its"
            " tables."
        ),
        specs=workspace.specs_of(step),
        check_specs=checks,
        can_subset=True,
        pool=_POOL,
        **arguments,
    )
    def record_run(context: dg.AssetExecutionContext) -> Iterator[Any]:
        from fabric_assets.workspace.watch.recording import Recording

        with dagster_errors():
            yield from Recording(context, workspace, step).events()

    return record_run


def _table_check(
    workspace: Workspace,
    table: Location,
    arguments: dict[str, Any],
) -> dg.AssetsDefinition:
    specs = workspace.specs.checks(table, workspace.rules[table], is_apart=True)

    @dg.multi_asset_check(specs=specs, can_subset=True, **arguments)
    def check_table(
        context: dg.AssetCheckExecutionContext,
    ) -> Iterator[dg.AssetCheckResult]:
        from fabric_assets.workspace.watch.recording import check_outside_table

        with dagster_errors():
            yield from check_outside_table(context, workspace, table)

    return check_table


def _model_check(
    workspace: Workspace,
    model: ModelEntry,
    arguments: dict[str, Any],
) -> dg.AssetsDefinition:
    @dg.multi_asset_check(
        specs=[workspace.specs.model_check(model)],
        **arguments,
    )
    def check_model() -> Iterator[dg.AssetCheckResult]:
        from fabric_assets.workspace.watch.recording import check_watched_model

        with dagster_errors():
            yield from check_watched_model(workspace, model)

    return check_model


def _sensor(
    workspace: Workspace,
    step: Step,
    name: str,
    job_name: str,
) -> dg.SensorDefinition:
    @dg.sensor(
        job_name,
        name=name,
        description=(
            "Finds each finished run of a pipeline, and alerts of faults and missed"
            " runs."
        ),
        minimum_interval_seconds=workspace.timing.sensor_seconds,
        default_status=dg.DefaultSensorStatus.RUNNING,
    )
    def watch(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        from fabric_assets.workspace.watch.sensor import Watcher

        return Watcher(context, workspace, step).tick()

    return watch
