"""A dataset as Dagster knows it. It is light to import, since definitions need it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic

import dagster as dg
from pydantic import AfterValidator, Field, ValidationError
from typing_extensions import TypeVar

from fabric_assets.config import Timing
from fabric_assets.engines.runner import Compute, SparkResource
from fabric_assets.errors import SettingsError
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.days import NO_DAY, days_between, name_days
from fabric_assets.lakehouse.files import Lakehouse

if TYPE_CHECKING:
    from fabric_assets.publish.records import Records
    from fabric_assets.publish.store import Store


# Tags of a run that the command line started.
COMMAND_TAG = "fabric-assets/command"
# "first/last", over all the command's runs.
PLANNED_TAG = "fabric-assets/planned-days"


RANGE_START = "dagster/asset_partition_range_start"
RANGE_END = "dagster/asset_partition_range_end"

NO_DAY_CHOSEN = "The run names no day. Choose a partition, in Materialize or in the Launchpad."
_DATASET = "fabric-assets/dataset"
POOL = "fabric_spark"
AUDIT_CHECK = "audit"
ENDPOINT_CHECK = "sql_endpoint"
# The name of the warning that a published total has changed.
RESTATED = "restated"


def range_tags(days: list[str]) -> dict[str, str]:
    """The tags of a Dagster run for these days."""
    if len(days) == 1:
        return {"dagster/partition": days[0]}
    return {RANGE_START: days[0], RANGE_END: days[-1]}


class RunConfig(dg.Config):
    """What one run of any dataset can change, in the Launchpad or on the command line."""

    # The Launchpad leaves out a field whose default is None, so there 0 stands for it.
    restore_attempt: Annotated[
        int | None,
        AfterValidator(lambda number: number or None),
    ] = Field(
        default=0,
        ge=0,
        validate_default=True,
        description=(
            "Puts back one day's rows as this attempt in job_status published them. "
            "0 restores nothing."
        ),
    )
    take_over: bool = Field(
        default=False,
        description="Publish to tables that belong to this asset's earlier key.",
    )
    compute: Compute = Compute()


ItsRecords = TypeVar(
    "ItsRecords",
    bound="Records",
    default="Store",
    covariant=True,
)


@dataclass(frozen=True)
class Dataset(Generic[ItsRecords]):
    """Tables that are run and watched together: a feed's, a notebook's or a workspace's."""

    name: str  # of its step, if it has only one
    # By table name, in the order of their commits.
    assets: Mapping[str, dg.AssetKey]
    resource_key: str
    timing: Timing
    find_store: Callable[[Lakehouse, dg.DagsterInstance], ItsRecords]
    status_asset: dg.AssetKey | None = None
    is_daily: bool = True
    job: str | None = None  # its own, if it has one

    @property
    def has_deadline(self) -> bool:
        """Whether it is late if a night's work is not done by morning."""
        return self.status_asset is not None

    @property
    def page(self) -> str:
        """Where the UI shows it."""
        return f"assets/{self.last_asset.to_user_string()}?view=partitions"

    def has_step(self, step_key: str) -> bool:
        return step_key == self.name

    def days_of_run(self, tags: Mapping[str, str]) -> list[str]:
        """The days that a run with these tags would publish."""
        if not self.is_daily:
            return [NO_DAY]
        first = tags.get(RANGE_START) or tags.get("dagster/partition")
        return days_between(first, tags.get(RANGE_END, first)) if first else []

    def headline(self, news: str, days: list[str]) -> str:
        """An alert's title, such as `sales failed: 2026-03-01`."""
        return f"{self.name} {news}: {name_days(days)}"

    @property
    def last_asset(self) -> dg.AssetKey:
        return list(self.assets.values())[-1]

    @property
    def keys(self) -> list[dg.AssetKey]:
        return [*self.assets.values(), *filter(None, [self.status_asset])]

    def spark(self, context: Any) -> SparkResource:
        spark: SparkResource = getattr(context.resources, self.resource_key)
        return spark

    def open(self, context: Any, *, take_over: bool = False) -> ItsRecords:
        """Opens its records and upgrades them, in any context with resources and an instance."""
        store = self.find_store(
            self.spark(context).open_lakehouse(),
            context.instance,
        )
        store.upgrade(take_over=take_over)
        return store

    def attached_to(self, spec: dg.AssetSpec) -> dg.AssetSpec:
        """Puts the dataset in an asset's metadata, where commands and other assets find it."""
        return spec.merge_attributes(metadata={_DATASET: self})

    @staticmethod
    def of(metadata: Mapping[str, Any]) -> "Dataset | None":
        """The dataset that `attached_to` put in this metadata, if any."""
        dataset = metadata.get(_DATASET)
        return dataset if isinstance(dataset, Dataset) else None


AnyDataset = Dataset["Records"]


def partitions_of(timing: Timing) -> dg.DailyPartitionsDefinition:
    return dg.DailyPartitionsDefinition(
        start_date=str(timing.start_date),
        timezone=timing.timezone,
        end_offset=int(timing.refresh_today),
    )


def check_translation(
    given: dg.AssetSpec,
    translated: dg.AssetSpec,
) -> dg.AssetSpec:
    """Refuses a translation that changes an asset's days, or whether it may be skipped."""
    for name in ("partitions_def", "skippable"):
        if getattr(translated, name) != getattr(given, name):
            raise SettingsError(
                f"{given.key.to_user_string()}: a translation cannot change `{name}`. "
                "Choose the days with the component's own attributes.",
            )
    return translated


def check_spec(
    asset: dg.AssetKey,
    name: str,
    description: str,
    partitions: dg.PartitionsDefinition[str] | None,
) -> dg.AssetCheckSpec:
    """A check with a result for each day. Only the audit blocks."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.PreviewWarning)
        return dg.AssetCheckSpec(
            name,
            asset=asset,
            description=description,
            blocking=name == AUDIT_CHECK,
            partitions_def=partitions,
        )


def endpoint_check_spec(asset: dg.AssetKey) -> dg.AssetCheckSpec:
    promise = (
        "Fabric's SQL endpoint has read the table as it was last published."
    )
    return check_spec(asset, ENDPOINT_CHECK, promise, None)


def warnings_check_specs(
    asset: dg.AssetSpec,
    schema: Any,
) -> list[dg.AssetCheckSpec]:
    """The check for a schema's rules that only warn, if it has any.

    Raises if the schema would change rows.
    """
    if schema is None:  # then pandera, which is slow to import, can wait
        return []
    from fabric_assets.checks.validation import (
        WARNINGS_CHECK,
        has_warnings,
        refuse_repairs,
    )

    refuse_repairs(schema)
    promise = "The schema's checks with raise_warning hold."
    if not has_warnings(schema):
        return []
    return [
        check_spec(asset.key, WARNINGS_CHECK, promise, asset.partitions_def),
    ]


def retry_policy(timing: Timing) -> dg.RetryPolicy | None:
    policy = dg.RetryPolicy(
        timing.retries,
        timing.retry_seconds,
        dg.Backoff.EXPONENTIAL,
    )
    return policy if timing.retries else None


def warned_tag(dataset: AnyDataset) -> str:
    """The tag of a run whose attempts hold warnings, which spares the alerts a search."""
    return f"fabric-assets/warned-{fingerprint(dataset.name)}"


def unreadable_tag(dataset: AnyDataset) -> str:
    """The tag of a run after which the SQL endpoint did not read each table.

    The same name with `-because` says why.
    """
    return f"fabric-assets/unreadable-{fingerprint(dataset.name)}"


@dg.failure_hook
def explain_missing_day(context: dg.HookContext) -> None:
    """Says in the log that the run needs a partition.

    For an asset with daily deps, Dagster raises its own error before the step's code runs.
    """
    if "non-partitioned run" in str(context.op_exception):
        context.log.error(NO_DAY_CHOSEN)


ConfigT = TypeVar("ConfigT", bound=dg.Config)


def read_config(
    kind: type[ConfigT],
    values: Mapping[str, Any],
) -> tuple[ConfigT, str | None]:
    """The config, or else the defaults and what is wrong with it.

    As a typed argument of the step, a bad value would end in pydantic's traceback, and
    be retried.
    """
    try:
        return kind(**values), None
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc']))} cannot be {fault['input']!r}: "
            f"{fault['msg'].removeprefix('Value error, ').replace('Input should', 'it should')}."
            for fault in error.errors()
        ]
        return kind(), " ".join(
            [*faults, "Change it in the Launchpad, and launch again."],
        )


def names_days(context: dg.OpExecutionContext) -> bool:
    """Whether the run has a partition, or a range of them."""
    return context.has_partition_key or context.has_partition_key_range


def chosen_days(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
) -> list[str]:
    """The run's days. There are none in a run such as Checks > Execute all."""
    if not dataset.is_daily:
        return [NO_DAY]
    return (
        list(context.partition_keys)
        if names_days(context.op_execution_context)
        else []
    )


def find_runs(
    instance: dg.DagsterInstance,
    wanted: dg.RunsFilter,
) -> list[dg.DagsterRun]:
    return [record.dagster_run for record in instance.get_run_records(wanted)]
