"""Opens a plain chain, so that each of its notebooks can be a step of its own.

A plain chain is a pipeline that only calls notebooks, each once, in a fixed order and
with constant values.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets.project import activities
from fabric_assets.project.activities import Activity, Computed
from fabric_assets.project.manifest import Manifest, PipelineEntry
from fabric_assets.project.settings import Project


class NotAChain(Exception):
    """A pipeline is not a plain chain. The message names the activity, and says why."""


@dataclass(frozen=True)
class NotebookCall:
    arguments: Mapping[str, Any]
    after: frozenset[str]  # the paths of the notebooks that come just before it


@dataclass
class Chain:
    """The notebooks of one or more pipelines."""

    project: Project
    manifest: Manifest
    on_fabric: bool
    # By the notebook's path, in order.
    calls: dict[str, NotebookCall] = field(default_factory=dict)
    # By path, with the children.
    pipelines: list[str] = field(default_factory=list)

    def add(
        self,
        pipeline: PipelineEntry,
        given: Mapping[str, Any],
        before: frozenset[str] = frozenset(),
    ) -> frozenset[str]:
        """Adds a pipeline's calls, and gives the notebooks that have run when it is over."""
        if pipeline.error:
            raise SettingsError(pipeline.error)
        if pipeline.path in self.pipelines:
            raise NotAChain(
                f"The pipeline {pipeline.name} is called more than once.",
            )
        self.pipelines.append(pipeline.path)
        scope = pipeline.scope_before_a_run(given, self.project.folder)
        try:
            ordered = activities.in_order(pipeline.activities)
        except ValueError as error:
            raise NotAChain(str(error)) from None
        by_name = {activity["name"].lower(): activity for activity in ordered}
        needs = {
            name: _needs(pipeline, activity)
            for name, activity in by_name.items()
        }

        # By activity: the last notebooks that have run when it is over.
        ends: dict[str, frozenset[str]] = {}

        def last_notebooks_after(names: Iterable[str]) -> frozenset[str]:
            return (
                frozenset(path for name in names for path in ends[name])
                or before
            )

        for name, activity in by_name.items():
            start = last_notebooks_after(needs[name])
            where = f"{pipeline.name}/{activity['name']}"
            if (
                self.project.config.local.stands_in_for(where)
                and not self.on_fabric
            ):
                raise NotAChain(f"`local` names {where}.")
            try:
                ends[name] = self._add_activity(where, activity, scope, start)
            except Computed:
                raise NotAChain(
                    f"{where} has a value that only a run works out.",
                ) from None
        followed = {name for earlier in needs.values() for name in earlier}
        return last_notebooks_after(ends.keys() - followed)

    def _add_activity(
        self,
        where: str,
        activity: Activity,
        scope: ExpressionScope,
        before: frozenset[str],
    ) -> frozenset[str]:
        """Adds one activity's calls, and returns the last notebooks that have run after it."""
        if activities.is_inactive(activity):
            mark = activity.get("onInactiveMarkAs") or "Succeeded"
            if mark != "Succeeded":
                raise NotAChain(f"{where} is inactive, and counts as {mark}.")
            return before
        if not (callee := activities.callee_of(activity)):
            raise NotAChain(
                f"{where} is an activity of the type {activity.get('type')}.",
            )

        kind, written_id = callee
        reference = str(activities.constant(written_id, scope))
        if not (item := self.project.called_item(kind, reference)):
            raise NotAChain(
                f"{where} calls {reference}, which is the id of no item in the folder.",
            )
        path = self.project.folder.path_of(item)
        passed = (
            activities.settings_of(activity).get("parameters") or {}
        ).items()
        if kind == "DataPipeline":
            if not activities.waits_for_child(activity):
                raise NotAChain(
                    f"{where} does not wait for the pipeline that it starts.",
                )
            given = {
                name: activities.constant(value, scope)
                for name, value in passed
            }
            return self.add(self.manifest.pipeline_at[path], given, before)

        if path in self.calls:
            raise NotAChain(f"{where} calls {item.name} a second time.")
        settled = self.project.config.of(item.name)
        arguments = {
            name.strip(): activities.notebook_argument(value, scope)
            for name, value in passed
            if name.strip() not in (*settled.parameters, settled.day_parameter)
        }
        self.calls[path] = NotebookCall(arguments, before)
        return frozenset([path])


def _needs(pipeline: PipelineEntry, activity: Activity) -> list[str]:
    """The activities that must have succeeded before this one."""
    dependencies = activity.get("dependsOn") or []
    for dependency in dependencies:
        conditions = dependency.get("dependencyConditions") or []
        if conditions != ["Succeeded"]:
            raise NotAChain(
                f"{pipeline.name}/{activity['name']} follows"
                f" {dependency.get('activity')} on {' or '.join(conditions)}.",
            )
    return [
        str(dependency.get("activity")).lower() for dependency in dependencies
    ]
