"""Follows a pipeline that is one step, and its children, without running it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets.expressions.values import Opaque
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.folder import Item
from fabric_assets.notebook_source.sql import name_parts
from fabric_assets.project import activities
from fabric_assets.project.activities import (
    Activity,
    Computed,
    RunsDay,
    constant,
)
from fabric_assets.project.analysis.effects import Effect
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.doubts import Question, as_message
from fabric_assets.project.lineage.graph import (
    Flow,
    flows_of,
    flows_of_notebook,
    reachable,
)
from fabric_assets.project.lineage.items import ItemReader
from fabric_assets.project.manifest import Manifest, PipelineEntry
from fabric_assets.project.notebooks import NotebookReader, unresolved_in
from fabric_assets.project.outside import why_outside
from fabric_assets.project.pipeline_faults import faults_of
from fabric_assets.project.settings import (
    NotebookConfig,
    Project,
    matches,
    names_activity,
)

# Among a pipeline's arguments, it makes the step daily when only a notebook within
# takes the day.
DAY_OF_A_NOTEBOOK = ""

_MOST_TURNS_FOLLOWED = 200  # of a loop over items that are written out
_MOST_ACTIVITIES_FOLLOWED = 20_000


@dataclass(frozen=True)
class _Position:
    """Where the reading is."""

    pipeline: PipelineEntry
    scope: ExpressionScope
    is_sure: bool = True  # that a run in which nothing fails comes here
    callers: tuple[str, ...] = ()
    runs: bool = True  # False within an activity that this machine skips


class PipelineReading:
    """What a pipeline does to tables with these arguments, and what it needs in order to run.

    On Fabric every activity counts. On this machine, those that are skipped are kept
    apart.
    """

    def __init__(
        self,
        project: Project,
        manifest: Manifest,
        reader: NotebookReader,
        items: ItemReader,
        entry: PipelineEntry,
        arguments: Mapping[str, Any],
        *,
        on_fabric: bool,
    ) -> None:
        self.entry = entry
        self.arguments = dict(arguments)
        self.paths: list[str] = []  # of the items that it runs
        self.flows: list[Flow] = []
        # In its activities, apart from notebooks.
        self.unresolved: list[str] = []
        self.endangered: list[tuple[str, Location]] = []
        self._project = project
        self._manifest = manifest
        self._reader = reader
        self._items = items
        self._on_fabric = on_fabric
        # By Copies and notebooks that every good run has.
        self._sure_fills: list[Location] = []
        self._skipped_readings: list[CodeReading] = []
        self._notebook_calls: list[tuple[Item, dict[str, Any]]] = []
        self._names = project.folder.names()
        self._readings: list[CodeReading] = []
        self._versions: set[str] = set()
        self._faults: list[str] = []
        self._cautions: list[str] = []
        self._outside: dict[str, str] = {}  # why, by activity
        # The activity, by the id that it calls.
        self._unknown_ids: dict[str, str] = {}
        self._is_sure_to_stop = False
        self._skipped_though_runnable: list[str] = []
        self._followed = 0
        self._follow_pipeline(entry, arguments, caller=None)

    @property
    def faults(self) -> list[str]:
        return list(dict.fromkeys(self._faults))

    def reading(self) -> CodeReading:
        """All that its activities do.

        A local run sees for itself which tables they have filled.
        """
        whole = CodeReading.of_all(self._readings)
        revealed = [
            effect
            for effect in self.entry.revealed
            if effect.place not in whole.writes
        ]
        sure = tuple(dict.fromkeys(self._sure_fills)) if self._on_fabric else ()
        # How it writes these is not said, so it is taken to append, which is the least
        # safe.
        stated = [
            Effect("append", table, self.entry.name)
            for table in self._stated_writes()
            if table not in whole.writes and self._on_fabric
        ]
        return replace(
            whole,
            effects=(*whole.effects, *revealed, *stated),
            always_fills=sure,
        )

    def _stated_writes(self) -> Iterator[Location]:
        """The tables that its setting `writes` names.

        A pattern stands for those that are known.
        """
        settings = (self._project.config.pipelines or {}).get(self.entry.name)
        known = [
            table.place
            for table in self._manifest.tables
            if table.kind == "table"
        ]
        if settings is None:
            return
        for pattern in settings.writes:
            if "*" in pattern:
                yield from (
                    table for table in known if matches(str(table), [pattern])
                )
                continue
            # A bare name is doubled, so that there is a store to look for.
            dotted = pattern if "." in pattern else f"{pattern}.{pattern}"
            store, *schema, name = name_parts(dotted)
            if not self._items.stores.find(store) or len(schema) > 1:
                raise SettingsError(
                    f"writes: {pattern} is no table of the folder's lakehouses and"
                    " Warehouses. Name it as `lakehouse.table` or"
                    " `lakehouse.schema.table`.",
                )
            yield self._items.stores.table(store, "".join(schema), name)

    def skipped(self) -> CodeReading:
        """What the activities that this machine does not run would do on Fabric."""
        return CodeReading.of_all(self._skipped_readings)

    def code_version(self) -> str:
        notebooks = {
            self._reader.code_version(*call) for call in self._notebook_calls
        }
        versions = sorted(self._versions | notebooks)
        constants = {
            name: value
            for name, value in self.arguments.items()
            if not isinstance(value, Opaque)
        }
        return fingerprint(versions, constants, self._project.config.local)

    def questions(self) -> list[Question]:
        """The questions that stop a run, if it is sure to reach an activity that cannot run."""
        return list(self._needs()) if self._is_sure_to_stop else []

    def cautions(self) -> list[str]:
        """The warnings to give before a run."""
        cautions = list(dict.fromkeys(self._cautions))
        if not self._is_sure_to_stop and (needs := list(self._needs())):
            message = as_message(needs, self._project.config)
            cautions.append(
                f"A run stops if it gets to one of these.\n{message}",
            )
        for pattern in self._project.config.local.skip:
            hidden = [
                where
                for where in self._skipped_though_runnable
                if names_activity(pattern, where)
            ]
            pipelines = {where.partition("/")[0] for where in hidden}
            if "/" not in pattern and len(pipelines) > 1:
                cautions.append(
                    f"`{pattern}` also skips {', '.join(sorted(set(hidden)))}.",
                )
        return cautions

    def _needs(self) -> Iterator[Question]:
        """Yields a question on each unknown id, and one on all that needs the outside world."""
        for reference, where in self._unknown_ids.items():
            yield Question(
                f"{where} calls {reference}, which is the id of no item in the folder."
                " Name the item in `items`, or the activity in `local.skip`.",
                {"items": {reference: "<name>"}},
            )
        if not self._outside:
            return
        by_reason = defaultdict(list)
        for where, reason in self._outside.items():
            by_reason[reason].append(where)
        lines = [
            f"   {where} {why}."
            for why, wheres in by_reason.items()
            for where in wheres
        ]
        skipped = [*self._outside, *(where for where, _ in self.endangered)]
        local: dict[str, Any] = {"skip": list(dict.fromkeys(skipped))}
        if used := [
            where for where in self._outside if self._is_output_used(where)
        ]:
            local["outputs"] = {where: {"<name>": "<value>"} for where in used}
        text = "\n".join(
            [
                f"{self.entry.name} needs the outside world:",
                *lines,
                (
                    "   Name each in `local.skip`, and put what it would have written in"
                    " the local OneLake. Give one whose output is used in `local.outputs`."
                ),
            ],
        )
        yield Question(text, {"local": local})

    def _is_output_used(self, where: str) -> bool:
        """Whether an activity that will run uses the output of the one at `where`."""
        pipeline_name, _, name = where.partition("/")
        pipeline = next(
            entry
            for entry in self._manifest.pipelines
            if entry.name == pipeline_name
        )
        reference = f"activity('{name}').output".lower()
        for activity in activities.all_activities(pipeline.activities):
            will_run = (
                f"{pipeline_name}/{activity['name']}" not in self._outside
            )
            if (
                will_run
                and reference in str(activities.own_settings(activity)).lower()
            ):
                return True
        return False

    def _follow_pipeline(
        self,
        pipeline: PipelineEntry,
        given: Mapping[str, Any],
        caller: _Position | None,
    ) -> None:
        """Follows a pipeline with these parameters, unless it is among its own callers."""
        runs = caller.runs if caller else True
        callers = caller.callers if caller else ()
        if pipeline.error and runs:
            self._faults.append(pipeline.error)
        if pipeline.path in callers:  # a run finds out whether that ends
            return
        if runs:
            self.paths.append(pipeline.path)
        scope = pipeline.scope_before_a_run(given, self._project.folder)
        variables = pipeline.library_variables(self._project.folder)
        known = {
            name: value
            for name, value in variables.items()
            if not isinstance(value, Opaque)
        }
        self._versions.add(fingerprint(pipeline.properties, known))
        is_sure = caller.is_sure if caller else True
        position = _Position(
            pipeline,
            scope,
            is_sure,
            (*callers, pipeline.path),
            runs,
        )
        self._follow_list(pipeline.activities, position)

    def _follow_list(
        self,
        listed: Sequence[Activity],
        position: _Position,
    ) -> None:
        """Follows the activities of one pipeline, loop or branch, in their order."""
        try:
            ordered = activities.in_order(listed)
        except ValueError as error:
            if position.runs:
                self._faults.append(f"{position.pipeline.name}: {error}")
            return

        succeeding: set[str] = set()  # in a run in which nothing fails
        for activity in ordered:
            follows_success = all(
                earlier in succeeding
                and ("succeeded" in conditions or "completed" in conditions)
                for earlier, conditions in activities.dependencies_of(activity)
            )
            mark = activity.get("onInactiveMarkAs", "Succeeded")
            if follows_success and mark == "Succeeded":
                succeeding.add(activity["name"].lower())
            self._followed += 1
            is_within_limit = self._followed < _MOST_ACTIVITIES_FOLLOWED
            if is_within_limit and not activities.is_inactive(activity):
                is_sure = position.is_sure and follows_success
                self._follow_activity(
                    activity,
                    replace(position, is_sure=is_sure),
                )
        if position.runs and not self._on_fabric:
            self._find_endangered(ordered, position)

    def _follow_activity(self, activity: Activity, position: _Position) -> None:
        """Takes in what one activity does, then follows the activities within it."""
        where = f"{position.pipeline.name}/{activity['name']}"
        if position.runs and not self._on_fabric:
            position = replace(
                position,
                runs=self._runs_here(where, activity, position),
            )
        if callee := activities.callee_of(activity):
            self._follow_call(where, activity, callee, position)
        else:
            if started := self._items.started_item(activity):
                self._note_item(started, position)
            reading = self._items.read_activity(where, activity, position.scope)
            self._note_tables(reading, runs=position.runs)
            if position.is_sure and activities.type_of(activity) == "copy":
                self._sure_fills += reading.tables("overwrite")
        for scope in _scopes_within(activity, position.scope):
            for inner in activities.inner_lists(activity):
                is_sure = (
                    position.is_sure and activities.type_of(activity) == "until"
                )
                self._follow_list(
                    inner,
                    replace(position, scope=scope, is_sure=is_sure),
                )

    def _runs_here(
        self,
        where: str,
        activity: Activity,
        position: _Position,
    ) -> bool:
        """Whether this machine runs an activity.

        Notes what a run would need to be told of it.
        """
        reason = why_outside(activity)
        if self._project.config.local.stands_in_for(where):
            if not reason:
                self._skipped_though_runnable.append(where)
            return False
        if reason:
            self._outside[where] = reason
            self._is_sure_to_stop |= position.is_sure
            return False
        self._faults += (
            f"{where} {fault}."
            for fault in faults_of(position.pipeline, activity)
        )
        return True

    def _note_item(self, item: Item, position: _Position) -> None:
        if position.runs:
            self.paths.append(self._project.folder.path_of(item))

    def _follow_call(
        self,
        where: str,
        activity: Activity,
        callee: tuple[str, Any],
        position: _Position,
    ) -> None:
        """Follows an activity into the notebook or the pipeline that it calls."""
        kind, written_id = callee
        reference = _or_unknown(constant, written_id, position.scope)
        if isinstance(reference, Opaque):
            unknown = CodeReading(
                problems=(f"{where} calls what only a run tells.",),
            )
            readings = (
                self._readings if position.runs else self._skipped_readings
            )
            readings.append(unknown)
            return
        item = self._project.called_item(kind, str(reference))
        if item is None:
            if position.runs and not self._on_fabric:
                self._unknown_ids.setdefault(str(reference), where)
                self._is_sure_to_stop |= position.is_sure
            elif position.runs:
                self._readings.append(
                    CodeReading(
                        problems=(
                            f"{where} calls an item outside the folder.",
                        ),
                    ),
                )
            return
        passed = activities.settings_of(activity).get("parameters") or {}
        value_of = (
            activities.notebook_argument if kind == "Notebook" else constant
        )
        given = {
            name.strip(): _or_unknown(value_of, setting, position.scope)
            for name, setting in passed.items()
        }
        if kind == "Notebook":
            self._follow_notebook(where, item, given, position)
        else:
            child = self._manifest.pipeline_at[
                self._project.folder.path_of(item)
            ]
            self._follow_pipeline(child, given, caller=position)

    def _follow_notebook(
        self,
        where: str,
        item: Item,
        given: Mapping[str, Any],
        position: _Position,
    ) -> None:
        """Takes in what a notebook does with the values that the activity at `where` gives it."""
        config = self._project.config
        if matches(item.name, config.exclude) and not self._on_fabric:
            return
        arguments = self._reader.arguments(item, given)
        self._note_item(item, position)
        if self._reader.is_t_sql(item):
            runs = position.runs and self._on_fabric
            self._note_tables(self._items.read_item(item), runs=runs)
            if position.runs and not self._on_fabric:
                self._outside[where] = "runs a T-SQL notebook"
            return

        reading = self._reader.read(item, arguments)
        self.flows += flows_of_notebook(item.name, reading)
        if not position.runs:
            self._skipped_readings.append(CodeReading(reading.effects))
            return
        if config.of(item.name).day_parameter and not self._on_fabric:
            self.arguments[DAY_OF_A_NOTEBOOK] = RunsDay()
        self._readings.append(
            replace(reading, children=(item.name, *reading.children)),
        )
        if position.is_sure:
            self._sure_fills += reading.always_fills
        self._notebook_calls.append((item, arguments))
        with suppress(SettingsError):  # it is among the reading's errors
            declared = self._project.folder.notebook(item).parameter_names()
            self._cautions += (
                f"{where} passes {name}, which is not in the parameter cell of"
                f" {item.name}."
                for name in given
                if name not in declared and not name.startswith("_")
            )

    def _note_tables(self, reading: CodeReading, *, runs: bool) -> None:
        """Takes in what an activity other than a notebook does to tables."""
        self.flows += flows_of(reading)
        self.unresolved += unresolved_in(reading, "", NotebookConfig())
        seen = self._items.as_a_run_sees_it(reading)
        if self._on_fabric:
            self._readings.append(seen)
        elif runs:  # a local run sees for itself what the activity does
            self._readings.append(replace(seen, problems=()))
        else:
            self._skipped_readings.append(seen)

    def _find_endangered(
        self,
        listed: Sequence[Activity],
        position: _Position,
    ) -> None:
        """Notes each Delete that clears the way for a Copy that is not run here.

        It would remove the files that the user has put there in that Copy's stead.
        """
        by_name = {activity["name"].lower(): activity for activity in listed}
        local = self._project.config.local

        def where(activity: Activity) -> str:
            return f"{position.pipeline.name}/{activity['name']}"

        def location_of(activity: Activity, side: str) -> Location | None:
            dataset = activities.datasets_of(activity).get(side, {})
            return activities.place_of(dataset, self._names, position.scope)

        def before(name: str) -> list[str]:
            return [
                earlier
                for earlier, _ in activities.dependencies_of(by_name[name])
            ]

        for name, activity in by_name.items():
            sinks = [
                location_of(inner, "sink")
                for inner in activities.all_activities([activity])
                if why_outside(inner) or local.stands_in_for(where(inner))
            ]
            for earlier_name in reachable(before(name), before):
                earlier = by_name[earlier_name]
                if activities.type_of(earlier) != "delete":
                    continue
                is_skipped = local.stands_in_for(where(earlier))
                if is_skipped or activities.is_inactive(earlier):
                    continue
                removed = location_of(earlier, "source")
                if removed and any(
                    sink and sink.overlaps(removed) for sink in sinks
                ):
                    self.endangered.append((where(earlier), removed))


def _or_unknown(value_of: Any, setting: Any, scope: ExpressionScope) -> Any:
    """`value_of(setting, scope)`, or `Opaque` if only a run can work that out."""
    try:
        return value_of(setting, scope)
    except Computed:
        return Opaque()


def _scopes_within(
    activity: Activity,
    scope: ExpressionScope,
) -> list[ExpressionScope]:
    """The scopes of an activity's inner ones: for a ForEach, one for each known item."""
    if activities.type_of(activity) != "foreach":
        return [scope]
    items = _or_unknown(
        constant,
        activities.settings_of(activity).get("items"),
        scope,
    )
    if (
        not isinstance(items, list)
        or not 0 < len(items) <= _MOST_TURNS_FOLLOWED
    ):
        items = [Opaque()]
    return [replace(scope, item=item) for item in items]
