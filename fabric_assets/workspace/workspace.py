"""A workspace's job, with the place where it runs and how it is watched."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.checks.rules import TableRules, load_rules
from fabric_assets.config import Alerting, Timing
from fabric_assets.engines.fabric.resource import FabricSparkResource
from fabric_assets.lakehouse.days import NO_DAY, name_days
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.manifest import ModelEntry
from fabric_assets.project.settings import matches
from fabric_assets.project.steps import Step
from fabric_assets.steps.dataset import Dataset, partitions_of
from fabric_assets.workspace.sites import LocalTarget, RunTarget
from fabric_assets.workspace.specs import Specs, Translate, plain
from fabric_assets.workspace.tasks import NotebookTask

if TYPE_CHECKING:
    from fabric_assets.engines.fabric.workspace import WorkspaceClient
    from fabric_assets.workspace.records import WorkspaceRecords

WORKSPACE_KEY = "fabric-assets/workspace"  # in an asset's metadata


@dataclass(frozen=True)
class WorkspaceDataset(Dataset["WorkspaceRecords"]):
    """All of a workspace's steps as one dataset, so that one fault gives one alert."""

    step_prefix: str = ""
    is_scheduled: bool = False

    @property
    def has_deadline(self) -> bool:
        return self.is_scheduled

    @property
    def page(self) -> str:
        return "asset-groups"

    def has_step(self, step_key: str) -> bool:
        return step_key.startswith(self.step_prefix)

    def days_of_run(self, tags: Mapping[str, str]) -> list[str]:
        """A run's days, or `[NO_DAY]`: steps that are not daily can be run without one."""
        return super().days_of_run(tags) or [NO_DAY]

    def headline(self, news: str, days: list[str]) -> str:
        named_days = list(filter(None, days))
        headline = f"{self.name} {news}"
        return (
            f"{headline}: {name_days(named_days)}" if named_days else headline
        )


@dataclass(repr=False)
class Workspace:
    """A planned job, with where it runs, its checks and its Dagster assets."""

    job: WorkspaceJob
    target: RunTarget
    timing: Timing
    alerting: Alerting
    translate: Translate = lambda spec, name: spec
    # As the user gave them.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def short_name(self) -> str:
        return self.timing.named(plain(self.job.project.folder.path.name))

    @property
    def name(self) -> str:
        return f"{self.short_name}_notebooks"

    @cached_property
    def rules(self) -> dict[Location, TableRules]:
        """The user's checks, by table. Raises for anything misspelt."""
        project = self.job.project
        find = self.job.manifest.table
        return {
            find(name): load_rules(name, given, project.folder.path, find)
            for name, given in project.config.checks.items()
        }

    @cached_property
    def rules_of_a_run(self) -> dict[Location, TableRules]:
        """The checks that a run makes: not those of a table that only a skipped activity fills."""
        skipped = (self.job.whole or self.job).skipped_tables
        return {
            table: rules
            for table, rules in self.rules.items()
            if table not in skipped
        }

    @property
    def on_fabric(self) -> bool:
        return not isinstance(self.target, LocalTarget)

    @cached_property
    def checked_apart(self) -> list[Location]:
        """The tables whose checks are a step of their own."""
        job = self.job
        tables = []
        for table in self.rules_of_a_run:
            owner = job.owners.get(table)
            # A step that restores on failure checks its tables itself.
            is_checked_by_owner = owner is not None and owner.restores
            # A run of chosen notebooks checks only what they write.
            is_outside_the_choice = owner is None and job.whole is not None
            if is_checked_by_owner or is_outside_the_choice:
                continue
            if not job.is_only_watched(table):
                tables.append(table)
        return tables

    @cached_property
    def checked_models(self) -> list[ModelEntry]:
        """The semantic models that a run of ours checks.

        The others follow a watched pipeline.
        """
        return [
            model
            for model in self.job.checked_models
            if not all(step.is_watched for step in self.job.steps_before(model))
        ]

    @cached_property
    def specs(self) -> Specs:
        return Specs(self.job, partitions_of(self.timing), self.translate)

    @cached_property
    def tasks(self) -> list[NotebookTask]:
        """Each notebook, followed by the checks of its tables.

        The inputs' checks come first.
        """
        job = self.job
        tasks = [
            NotebookTask.of_check(job, table)
            for table in self.rules_of_a_run
            if table not in job.owners
        ]
        for step in job.started_steps:
            tasks.append(NotebookTask.of_step(step))
            for table in job.owned_by(step):
                if table in self.rules:
                    tasks.append(NotebookTask.of_check(job, table))
        return [*tasks, *map(NotebookTask.of_model, self.checked_models)]

    @cached_property
    def dataset(self) -> WorkspaceDataset:
        """The job as one dataset, which is what the sensors and the alerts work on."""
        used = {
            *self.job.inputs,
            *self.rules,
            *(item.path for item in self.job.run_first),
        }
        outside = [
            spec for asset, spec in self.specs.outside.items() if asset in used
        ]
        started = [
            spec
            for step in self.job.started_steps
            for spec in self.specs.all_of(step)
        ]
        specs = [*started, *outside]
        return WorkspaceDataset(
            name=self.name,
            assets={spec.key.to_user_string(): spec.key for spec in specs},
            resource_key=f"{self.name}_spark",
            timing=self.timing,
            find_store=lambda lakehouse, instance: self.open_records(),
            is_daily=bool(self.job.daily_steps),
            job=f"{self.name}_job",
            step_prefix=f"{self.short_name}__",
            is_scheduled=bool(self.job.project.config.cron),
        )

    def specs_of(self, step: Step) -> list[dg.AssetSpec]:
        """A step's assets.

        The very first carries the workspace, for the command line to find.
        """
        specs = self.specs.all_of(step)
        if step is self.job.steps[0]:
            specs[0] = specs[0].merge_attributes(metadata={WORKSPACE_KEY: self})
        return specs

    def objections(self, steps: list[Step]) -> list[str]:
        """Why a run of these steps must not start."""
        objections = self.target.objections(steps) + self._other_versions(steps)
        objections += self._unwanted_calls(steps)
        if not any(step.is_pipeline for step in steps):
            return objections
        for activity, location in self.job.endangered:
            if any(
                self.target.lakehouse(location.lakehouse).walk(location.path),
            ):
                objections.append(
                    f"{activity} would delete {location}, which a skipped Copy does not"
                    " fill again. Name it in `local.skip` too.",
                )
        return objections

    def _other_versions(self, steps: list[Step]) -> list[str]:
        """An objection for each pipeline of which Fabric would run another version."""
        pipelines = [step for step in steps if step.is_pipeline]
        if not (pipelines and self.on_fabric):
            return []
        from fabric_assets.workspace.same_version import version_objections

        fabric = self.fabric
        project = self.job.project
        return [
            line
            for step in pipelines
            for line in version_objections(fabric, project, step)
        ]

    def _unwanted_calls(self, steps: list[Step]) -> Iterator[str]:
        """Yields an objection for each excluded notebook or watched pipeline that would run.

        Fabric runs all of a pipeline, also what the settings say is not to be run from here.
        """
        project = self.job.project
        watched = [
            name
            for name, own in (project.config.pipelines or {}).items()
            if own.watch
        ]
        if not self.on_fabric:
            return
        for step in steps:
            for item in filter(None, map(project.folder.at, step.item_paths)):
                is_excluded = matches(item.name, project.config.exclude)
                if item.type == "Notebook" and is_excluded:
                    yield (
                        f"{step.name} would run {item.name} on Fabric, though `exclude`"
                        " names it. Deactivate its activity, or name that in"
                        " `local.skip` instead."
                    )
                elif item.type == "DataPipeline" and item.name in watched:
                    yield (
                        f"{step.name} would start {item.name}, which has `watch: true`."
                    )

    @property
    def fabric(self) -> "WorkspaceClient":
        """The signed-in workspace, of one that is on Fabric."""
        assert isinstance(self.target.spark, FabricSparkResource)
        return self.target.spark.connect().workspace

    def open_records(self) -> "WorkspaceRecords":
        from fabric_assets.workspace.records import WorkspaceRecords

        prefix = self.timing.named("")
        cron = self.job.project.config.cron
        return WorkspaceRecords(
            self.target.home(prefix),
            (),
            prefix,
            self.name,
            self.tasks,
            cron,
        )
