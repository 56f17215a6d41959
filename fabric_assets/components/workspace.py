"""A workspace's pipelines, notebooks and other runnable items, as assets declared in YAML."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Self

import dagster as dg
from dagster.components import (
    DefsStateConfig,
    DefsStateConfigArgs,
    ResolvedDefsStateConfig,
)
from pydantic import BaseModel, PrivateAttr, TypeAdapter

from fabric_assets.api import daily_partitions
from fabric_assets.components.base import SharedAttributes, asset_keys
from fabric_assets.components.scaffolders import WorkspaceScaffolder
from fabric_assets.components.selection import (
    REFRESH,
    Selected,
    SelectedItem,
    Selector,
    select,
)
from fabric_assets.dagster_internals import TranslationFn, TranslationFnResolver
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.errors import SettingsError
from fabric_assets.ids import fingerprint
from fabric_assets.steps.dataset import (
    NO_DAY_CHOSEN,
    POOL,
    check_translation,
    names_days,
)
from fabric_assets.steps.upstream import when_upstream_is_published

_LISTING = TypeAdapter(list[SelectedItem])
_NAME_HASH_LENGTH = 8
_ON_SPARK = ("Notebook", "SparkJobDefinition")
# By default Dagster would ask Fabric again at every `dg` command.
_KEPT_UNTIL_REFRESHED = DefsStateConfigArgs.local_filesystem().model_copy(
    update={"refresh_if_dev": False},
)
Translation = Annotated[
    TranslationFn[SelectedItem],
    TranslationFnResolver[SelectedItem](lambda item: {"item": item}),
]


@dg.scaffold_with(WorkspaceScaffolder)
class FabricWorkspaceComponent(dg.StateBackedComponent, SharedAttributes):
    """Runs a Fabric workspace's pipelines, notebooks, dataflows, copy jobs and Spark jobs.

    Each selected item is an asset. `dg utils refresh-defs-state` fetches the list of
    items.

    Example:
        ```yaml
        type: fabric_assets.FabricWorkspaceComponent
        attributes:
          items:
            - name: Load exports
              type: DataPipeline
              day_parameter: day
        ```
    """

    items: Annotated[
        list[Selector],
        dg.Resolver.default(
            description="Which items become assets, and how they run.",
        ),
    ]
    translation: Annotated[
        Translation | None,
        dg.Resolver.default(
            description=(
                "Each asset's key, group, owners and so on. Templates see `spec`, and "
                "`item` with its `name`, `type`, `id` and `description`."
            ),
        ),
    ] = None
    defs_state: ResolvedDefsStateConfig = _KEPT_UNTIL_REFRESHED

    _folder_name: str = PrivateAttr("")

    @classmethod
    def resolve_from_model(
        cls,
        context: dg.ResolutionContext,
        model: BaseModel,
    ) -> Self:
        component: Self = super().resolve_from_model(context, model)  # type: ignore[no-untyped-call, unused-ignore]
        component._folder_name = context.resolve_source_relative_path(".").name
        return component

    @property
    def defs_state_config(self) -> DefsStateConfig:
        """Where the list of items is kept.

        Its key names the workspace, so that one's list never passes for another's.
        """
        workspace = fingerprint(self.settings().backend().workspace)
        key = f"FabricWorkspaceComponent[{self._folder_name}-{workspace}]"
        return DefsStateConfig.from_args(self.defs_state, default_key=key)

    def get_asset_spec(
        self,
        spec: dg.AssetSpec,
        item: SelectedItem,
    ) -> dg.AssetSpec:
        """Override this to change an asset's key, group or owners.

        Example:
            def get_asset_spec(self, spec, item):
                return spec.replace_attributes(group_name=item.type.lower())
        """
        return self.translation(spec, item) if self.translation else spec

    def write_state_to_path(self, state_path: Path) -> None:
        """Fetches the list of items from Fabric, and saves it. Dagster calls this."""
        listing = [
            SelectedItem(
                id=item.id,
                name=item.display_name,
                type=item.type,
                description=item.description,
            )
            for item in self._fabric().list_items()
        ]
        state_path.write_bytes(_LISTING.dump_json(sorted(listing, key=str)))

    def build_defs_from_state(
        self,
        context: dg.ComponentLoadContext,
        state_path: Path | None,
    ) -> dg.Definitions:
        """Returns an asset for each selected item of the saved list. Dagster calls this."""
        if not self.items:
            return dg.Definitions()
        fabric = self._fabric()
        if state_path is None:
            # With no assets here, those downstream would run without them.
            raise SettingsError(
                f"The items of '{fabric.workspace}' are not known yet. Run `{REFRESH}`.",
            )
        listing = _LISTING.validate_json(state_path.read_bytes())
        chosen = select(listing, self.items)
        specs = self._specs(chosen)
        # A key of its own, so that components can share a code location.
        keys = [spec.key.path for spec in specs.values()]
        resource_key = f"fabric_workspace_{fingerprint(keys)}"
        return dg.Definitions(
            assets=[
                _asset(item, chosen[item], specs[item], resource_key)
                for item in chosen
            ],
            resources={resource_key: fabric},
        )

    def _fabric(self) -> FabricSparkResource:
        settings = self.settings()
        if not settings.backend().on_fabric:
            raise SettingsError(
                "FabricWorkspaceComponent needs the attributes workspace and lakehouse,"
                " or FABRIC_WORKSPACE and FABRIC_LAKEHOUSE. The lakehouse records the"
                " running jobs.",
            )
        fabric = self.spark(settings)
        assert isinstance(fabric, FabricSparkResource)
        return fabric

    def _specs(
        self,
        chosen: dict[SelectedItem, Selected],
    ) -> dict[SelectedItem, dg.AssetSpec]:
        days = daily_partitions(self.settings())
        specs: dict[SelectedItem, dg.AssetSpec] = {}
        items_by_key: dict[dg.AssetKey, SelectedItem] = {}
        for item, selected in chosen.items():
            is_daily = bool(selected.day_parameter)
            follows = selected.deps or selected.after
            given = dg.AssetSpec(
                _asset_name(item),
                description=item.description or f"Runs the {item}.",
                deps=asset_keys(selected.deps),
                group_name="fabric",
                kinds={"fabric"},
                metadata={"item_name": item.name, "item_type": item.type},
                partitions_def=days if is_daily else None,
                automation_condition=(
                    when_upstream_is_published(daily=is_daily)
                    if follows
                    else None
                ),
            )
            spec = check_translation(given, self.get_asset_spec(given, item))
            specs[item] = spec
            other = items_by_key.setdefault(spec.key, item)
            if other != item:
                raise SettingsError(
                    f"The {other} and the {item} both have the key"
                    f" {spec.key.to_user_string()}. Select only one, or tell them apart"
                    " with a translation such as key_prefix: '{{ item.type }}'.",
                )
        for item, spec in specs.items():  # now that every key is known
            earlier = {specs[other].key for other in chosen[item].after}
            missing = earlier - {dep.asset_key for dep in spec.deps}
            specs[item] = spec.merge_attributes(deps=sorted(missing, key=str))
        return specs


def _asset_name(item: SelectedItem) -> str:
    """Turns an item's name into an asset's: `Load São João` gives load_sao_joao.

    Dagster's names can hold no other letters.
    """
    decomposed = unicodedata.normalize("NFKD", item.name)
    unaccented = re.sub("[\u0300-\u036f]", "", decomposed).casefold()
    words = re.findall("[a-z0-9]+", unaccented)
    loses_letters = any(
        letter.isalpha() and not letter.isascii() for letter in unaccented
    )
    if loses_letters or not words:
        words.append(fingerprint(item.name)[:_NAME_HASH_LENGTH])
    name = "_".join(words)
    try:
        dg.op(name=name)(lambda: None)
    except dg.DagsterInvalidDefinitionError:
        # It is a reserved word, such as `import` or `config`.
        return f"{name}_item"
    return name


def _asset(
    item: SelectedItem,
    selected: Selected,
    spec: dg.AssetSpec,
    resource_key: str,
) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=f"run_{spec.key.to_python_identifier()}",
        specs=[spec],
        # Each day is a job of its own, and succeeds or fails alone.
        backfill_policy=(
            dg.BackfillPolicy.multi_run(1) if selected.day_parameter else None
        ),
        pool=POOL if item.type in _ON_SPARK else None,
        required_resource_keys={resource_key},
    )
    def run(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        fabric: FabricSparkResource = getattr(context.resources, resource_key)
        runs = [selected.parameters]
        name = selected.day_parameter
        if name:
            if not names_days(context.op_execution_context):
                raise dg.Failure(NO_DAY_CHOSEN, allow_retries=False)
            # A run launched for a range turns all of its days green, so each of them
            # must run.
            runs = [
                {**selected.parameters, name: day}
                for day in context.partition_keys
            ]
        outcomes = [
            fabric.run_item(context, item.type, item.name, values)
            for values in runs
        ]
        return dg.MaterializeResult(
            metadata=outcomes[0].metadata if len(runs) == 1 else None,
        )

    return run
