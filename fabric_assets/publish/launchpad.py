"""What a run was launched with. Dagster checks the types of a config, but not its limits."""

from collections.abc import Mapping
from typing import Any, TypeVar

import dagster as dg
from pydantic import ValidationError

from fabric_assets.lakehouse.tables import NO_DAY
from fabric_assets.publish.dataset import Dataset

ConfigT = TypeVar("ConfigT", bound=dg.Config)


def read_config(kind: type[ConfigT], values: Mapping[str, Any]) -> tuple[ConfigT, str | None]:
    """The config, or else the defaults and what is wrong with it.

    As a typed argument of the step, a bad value would end in pydantic's traceback, and be retried.
    """
    try:
        return kind(**values), None
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))} cannot be {fault['input']!r}: "
            f"{fault['msg'].removeprefix('Value error, ').replace('Input should', 'it should')}."
            for fault in error.errors()
        ]
        return kind(), " ".join([*faults, "Change it in the Launchpad, and launch again."])


def names_days(context: dg.OpExecutionContext) -> bool:
    return context.has_partition_key or context.has_partition_key_range


def chosen_days(context: dg.AssetExecutionContext, dataset: Dataset) -> list[str]:
    """Empty for a daily dataset's run without a partition, such as Checks > Execute all."""
    if not dataset.is_daily:
        return [NO_DAY]
    return list(context.partition_keys) if names_days(context.op_execution_context) else []
