"""A notebook of the user's as a Dagster asset.

Heavy imports wait until a run needs them.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.automation import definitions as automation
from fabric_assets.config import Alerting, Timing
from fabric_assets.engines.runner import dagster_errors
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.notebooks.spec import NotebookSpec
from fabric_assets.steps.dataset import (
    AUDIT_CHECK,
    POOL,
    Dataset,
    RunConfig,
    check_spec,
    check_translation,
    endpoint_check_spec,
    explain_missing_day,
    retry_policy,
    warnings_check_specs,
)
from fabric_assets.steps.upstream import when_upstream_is_published

if TYPE_CHECKING:
    from fabric_assets.publish.store import Store

_STEP_ARGUMENTS = (
    "backfill_policy",
    "retry_policy",
    "pool",
    "op_tags",
    "hooks",
)


def define_asset(
    spec: NotebookSpec,
    timing: Timing,
    alerting: Alerting,
    *,
    on_fabric: bool,
    prefix: Sequence[str],
    partitions: dg.PartitionsDefinition[str] | None,
    resource_key: str,
    translate: Callable[[dg.AssetSpec], dg.AssetSpec],
    asset_arguments: dict[str, Any],
) -> dg.AssetsDefinition:
    """Builds the asset that `notebook_asset` describes, with its checks."""
    _check(spec.name, partitions)
    is_daily = partitions is not None
    table = timing.named(spec.name)
    step_arguments: dict[str, Any] = {
        "backfill_policy": (
            dg.BackfillPolicy.multi_run(timing.days_per_run)
            if is_daily
            else None
        ),
        "retry_policy": retry_policy(timing),
        "pool": POOL,
    }
    for argument in _STEP_ARGUMENTS:
        if argument in asset_arguments:
            step_arguments[argument] = asset_arguments.pop(argument)
    step_arguments["hooks"] = {
        *(step_arguments.get("hooks") or ()),
        explain_missing_day,
    }
    metadata: Mapping[str, Any] = asset_arguments.pop("metadata", None) or {}
    follows = when_upstream_is_published(daily=is_daily)
    defaults = {
        "description": f"The audited `result` of the notebook {spec.notebook}.",
        "kinds": {"spark", "deltalake"},
        "automation_condition": follows
        if asset_arguments.get("deps")
        else None,
    }
    given = dg.AssetSpec(
        dg.AssetKey([*prefix, *spec.name.split(".")]),
        partitions_def=partitions,
        metadata={"dagster/table_name": table, **metadata},
        skippable=True,
        **{**defaults, **asset_arguments},
    )
    asset = check_translation(given, translate(given))
    if asset.deps and not given.deps and asset.automation_condition is None:
        asset = asset.replace_attributes(automation_condition=follows)

    def find_store(
        lakehouse: Lakehouse,
        instance: dg.DagsterInstance,
    ) -> "Store":
        from fabric_assets.notebooks.store import NotebookStore

        return NotebookStore.find(lakehouse, instance, spec.name, asset, timing)

    name = asset.key.to_python_identifier()
    dataset = Dataset(
        name,
        {table: asset.key},
        resource_key,
        timing,
        find_store,
        is_daily=is_daily,
    )
    promise = "The rows are of the requested days, and pass the schema."
    check_specs = [
        check_spec(asset.key, AUDIT_CHECK, promise, partitions),
        *warnings_check_specs(asset, spec.schema),
    ]
    if on_fabric:
        check_specs.append(endpoint_check_spec(asset.key))

    @dg.multi_asset(
        name=dataset.name,
        specs=[dataset.attached_to(asset)],
        check_specs=check_specs,
        can_subset=True,
        required_resource_keys={resource_key},
        config_schema=RunConfig.to_fields_dict(),
        **step_arguments,
    )
    def run(context: dg.AssetExecutionContext) -> Iterator[Any]:
        from fabric_assets.automation.alerts import alerts_and_upkeep
        from fabric_assets.notebooks.steps import materialise
        from fabric_assets.steps.execution import showing_causes

        with dagster_errors(), alerts_and_upkeep(context, dataset, alerting):
            yield from showing_causes(
                context,
                dataset,
                lambda: materialise(context, dataset, spec),
            )

    return run


def define_sensors(
    asset: dg.AssetsDefinition,
    timing: Timing,
    alerting: Alerting,
) -> list[dg.SensorDefinition]:
    """Builds the sensors that clean up and alert for one notebook asset."""
    dataset = Dataset.of(next(iter(asset.specs)).metadata)
    if dataset is None or dataset.status_asset:
        raise SettingsError(f"{asset.op.name} was not made by notebook_asset.")
    return [
        automation.watchdog_sensor(dataset, timing),
        automation.alerts_sensor(dataset, timing, alerting),
        *automation.status_sensors(dataset, timing, f"{dataset.name}_status"),
    ]


def _check(name: str, partitions: dg.PartitionsDefinition[str] | None) -> None:
    if not re.fullmatch(
        r"([A-Za-z][A-Za-z0-9_]*\.)?[A-Za-z][A-Za-z0-9_]*",
        name,
    ):
        raise SettingsError(
            f"'{name}' is no table name. Use letters, digits and underscores, as in"
            " gold.dim_x.",
        )
    are_whole_days = (
        isinstance(partitions, dg.TimeWindowPartitionsDefinition)
        and partitions.is_basic_daily
        and partitions.fmt == "%Y-%m-%d"
    )
    if partitions is not None and not are_whole_days:
        raise SettingsError(
            f"{name}: partitions_def must be whole days, as daily_partitions() is.",
        )
