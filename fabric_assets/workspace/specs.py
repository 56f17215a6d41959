"""How a job's tables and notebooks become Dagster's assets."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import dagster as dg

from fabric_assets.checks.rules import SCHEMA, TableRules
from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.manifest import ModelEntry, TableEntry
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import check_translation
from fabric_assets.workspace.asset_graph import Asset, AssetGraph
from fabric_assets.workspace.descriptions import Descriptions, as_code

WRITTEN = "written"
USUAL = "looks_usual"
SOURCES_EXIST = "sources_exist"

Translate = Callable[[dg.AssetSpec, str], dg.AssetSpec]

_PROMISES = {
    WRITTEN: "The notebook's last run finished a write to the table.",
    USUAL: "It has rows, its usual columns and count, and no column that is all null.",
    SOURCES_EXIST: "Each table and column that the model reads by Direct Lake exists.",
    SCHEMA: "The rows pass the schema under `checks`.",
}


def plain(name: str) -> str:
    """Replaces what Dagster does not allow in a step's or a group's name with `_`."""
    return re.sub(r"[^A-Za-z0-9_]", "_", name)


class Specs:
    """An asset spec for each asset of the graph, as the user's translation gives it."""

    def __init__(
        self,
        job: WorkspaceJob,
        partitions: dg.PartitionsDefinition[str],
        translate: Translate,
    ) -> None:
        self._job = job
        self._partitions = partitions
        self._translate = translate
        self._graph = AssetGraph(job)
        self._descriptions = Descriptions(job, self._graph)
        self._taken: set[str] = set()
        self._untranslated_keys = {
            asset: self._new_key(asset) for asset in self._graph.assets
        }
        self._specs: dict[Asset, dg.AssetSpec] = {}
        # Since a translation may change a key.
        for asset in self._graph.upstream_first():
            self._specs[asset] = self._spec_of(asset)

        # A step must report its assets with those that others depend on first.
        position = {asset: number for number, asset in enumerate(self._specs)}
        self.subjects = {
            step: sorted(subjects, key=position.__getitem__)
            for step, subjects in self._graph.subjects.items()
        }
        self.made = {
            subject: self._specs[subject] for subject in self._graph.owners
        }
        self.outside = {
            asset: self._specs[asset]
            for asset in self._graph.assets
            if asset not in self.made
        }

    def key(self, asset: Asset) -> dg.AssetKey:
        return self._specs[asset].key

    def keys_of(self, step: Step) -> list[dg.AssetKey]:
        """The keys of the assets that a step materialises."""
        return [self.key(subject) for subject in self.subjects[step]]

    def all_of(self, step: Step) -> list[dg.AssetSpec]:
        """A step's assets, with the tables that only its skipped activities fill."""
        skipped = [
            table
            for table, owner in self._job.skipped_tables.items()
            if owner is step
        ]
        return [
            self.made[subject] for subject in (*self.subjects[step], *skipped)
        ]

    def model_check(self, model: ModelEntry) -> dg.AssetCheckSpec:
        """The spec of a model's check, which waits for the steps that may write its tables."""
        steps = self._job.steps_before(model)
        return dg.AssetCheckSpec(
            SOURCES_EXIST,
            asset=self.key(model.path),
            description=_PROMISES[SOURCES_EXIST],
            additional_deps=self._ends_of(steps),
        )

    def _ends_of(self, steps: Iterable[Step]) -> list[dg.AssetKey]:
        """The assets that are sure to be materialised when these steps succeed."""
        keys = []
        for step in steps:
            if step.is_watched:
                keys.append(self.key(step))
            else:
                keys += self.keys_of(step)
        return keys

    def checks(
        self,
        table: Location,
        rules: TableRules,
        *,
        is_apart: bool,
    ) -> list[dg.AssetCheckSpec]:
        """The specs of a table's `schema` check and of its rules.

        If they are a step of their own (`is_apart`), a rule also waits for the other
        tables that it compares with, unless that would make a cycle.
        """
        job = self._job
        owner = job.owners.get(table)
        readers = [
            step
            for step in job.steps
            if table
            in (*step.reading.tables("read"), *step.skipped.tables("read"))
        ]
        later_steps = reachable(
            [owner] if owner else readers,
            job.followers.__getitem__,
        )

        possible_writers: Iterable[Step] = []
        if not owner and not job.started_steps:
            possible_writers = job.watched_steps
        elif not owner and not readers:
            # A pipeline may fill a table that its code does not show.
            possible_writers = [step for step in job.steps if step.is_pipeline]
        first = self._ends_of(possible_writers)

        specs = []
        if rules.schema is not None:
            specs.append(self.check(table, SCHEMA, after=first))
        for rule in rules.rules:
            after = list(first)
            if is_apart and job.started_steps:
                for other in rule.other_tables:
                    if (
                        other in job.owners
                        and job.owners[other] not in later_steps
                    ):
                        after.append(self.key(other))
            specs.append(
                self.check(table, rule.name, as_code(rule.title), after),
            )
        return specs

    def check(
        self,
        table: Location,
        name: str,
        about: str = "",
        after: Iterable[dg.AssetKey] = (),
    ) -> dg.AssetCheckSpec:
        """The spec of one check of a table, which waits for the assets in `after`.

        It blocks the table's readers, unless it is `looks_usual`, or it is of an input and
        the readers are only watched.
        """
        made = self.made.get(table)
        can_block = made is not None or bool(self._job.started_steps)
        with warnings.catch_warnings(
            action="ignore",
            category=dg.PreviewWarning,
        ):
            return dg.AssetCheckSpec(
                name,
                asset=self.key(table),
                description=about or _PROMISES[name],
                additional_deps=list(dict.fromkeys(after)),
                blocking=name != USUAL and can_block,
                partitions_def=made.partitions_def if made else None,
            )

    def _name_parts(self, asset: Asset) -> tuple[str, ...]:
        """The parts of an asset's key, before they are made fit for Dagster."""
        if isinstance(asset, Step):
            prefix = "pipelines" if asset.is_pipeline else "notebooks"
            return prefix, asset.name
        if isinstance(asset, str):
            item = self._graph.items[asset]
            prefix = (
                "semantic_models"
                if isinstance(item, ModelEntry)
                else "pipelines"
            )
            return prefix, item.name
        if asset.is_table:
            return asset.key
        return asset.lakehouse.lower(), *asset.path.split("/")

    def _new_key(self, asset: Asset) -> dg.AssetKey:
        """Takes a key for the asset, adding underscores until it is unique.

        Dagster names a step's output after each key, so they must differ as identifiers.
        """
        parts = self._name_parts(asset)
        key = dg.AssetKey(
            [re.sub(r"[^A-Za-z0-9_.-]", "_", part) for part in parts],
        )
        while key.to_python_identifier() in self._taken:
            key = dg.AssetKey([*key.path[:-1], f"{key.path[-1]}_"])
        self._taken.add(key.to_python_identifier())
        return key

    def _spec_of(self, asset: Asset) -> dg.AssetSpec:
        step = None if isinstance(asset, str) else self._graph.owners.get(asset)
        spec = dg.AssetSpec(
            self._untranslated_keys[asset],
            deps=list(
                dict.fromkeys(map(self.key, self._graph.upstream[asset])),
            ),
            description=self._descriptions.of(asset),
            group_name=self._group_of(asset),
            kinds=self._kinds_of(asset, step),
            metadata=self._metadata_of(asset, step),
            code_version=step.code_version if step else None,
            partitions_def=self._partitions
            if step in self._job.daily_steps
            else None,
            skippable=step is not None,
        )
        if step is None:
            return self._translate(spec, ".".join(self._name_parts(asset)))
        name = step.name if asset is step else str(asset)
        return check_translation(spec, self._translate(spec, name))

    def _group_of(self, asset: Asset) -> str:
        """An asset's group. For a table: its lakehouse, its schema unless `dbo`, and `views`."""
        if not isinstance(asset, Location):
            return self._name_parts(asset)[0]
        schemas = [
            name
            for name in asset.key[1:-1]
            if asset.is_table and name != DEFAULT_SCHEMA
        ]
        views = ["views"] if self._job.manifest.is_view(asset) else []
        return plain("_".join([asset.lakehouse, *schemas, *views])).lower()

    def _kinds_of(self, asset: Asset, step: Step | None) -> set[str]:
        if isinstance(asset, str):
            is_model = isinstance(self._graph.items[asset], ModelEntry)
            return {"powerbi" if is_model else "azure"}
        kinds = set()
        if step:
            kinds.add("pipeline" if step.is_pipeline else "notebook")
        if isinstance(asset, Step):
            return kinds
        entry = self._job.manifest.table_at.get(asset) or TableEntry(
            place=asset,
        )
        if not asset.is_table:
            return {"file"}
        kinds.add("deltalake" if entry.store_type == "Lakehouse" else "sql")
        return kinds if entry.kind == "table" else kinds | {entry.kind}

    def _metadata_of(self, asset: Asset, step: Step | None) -> dict[str, Any]:
        root = self._job.project.folder.path
        metadata: dict[str, Any] = {}
        files: dict[str, Path] = {}  # by label
        if step:
            folder = root / step.entry.path
            files[step.name] = next(folder.glob("*-content.*"), folder)
            metadata["pipeline" if step.is_pipeline else "notebook"] = (
                step.entry.path
            )
        if isinstance(asset, Location) and asset.is_table:
            metadata["dagster/table_name"] = str(asset)
            entry = self._job.manifest.table_at.get(asset) or TableEntry(
                place=asset,
            )
            if entry.file:
                files["Definition"] = root / entry.file
            if entry.columns:
                columns = [
                    dg.TableColumn(name, kind)
                    for name, kind in entry.columns.items()
                ]
                metadata["dagster/column_schema"] = dg.TableSchema(columns)
        if files:
            metadata["dagster/code_references"] = _code_references(files)
        return metadata


def _code_references(
    files: Mapping[str, Path],
) -> dg.CodeReferencesMetadataValue:
    with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
        return dg.CodeReferencesMetadataValue(
            code_references=[
                dg.LocalFileCodeReference(file_path=str(file), label=label)
                for label, file in files.items()
            ],
        )
