"""Works out a workspace's job: which notebooks run, and in what order.

The workspace's pipelines or the user decide what runs. Reading the code only orders
notebooks that nothing else orders, and where it cannot, the job has questions in place
of a guess.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from pydantic_core import to_jsonable_python

from fabric_assets.errors import ChoiceNeeded, SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.activities import RunsDay
from fabric_assets.project.analysis.effects import FILLING
from fabric_assets.project.chains import Chain, NotAChain
from fabric_assets.project.doubts import (
    Question,
    as_message,
    doubts_about,
    for_notebook,
)
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.lineage.items import ItemReader
from fabric_assets.project.manifest import (
    ItemEntry,
    Manifest,
    ModelEntry,
    NotebookEntry,
    PipelineEntry,
)
from fabric_assets.project.notebooks import NotebookReader
from fabric_assets.project.pipeline_faults import check_local_names
from fabric_assets.project.pipeline_reading import PipelineReading
from fabric_assets.project.reader import read_manifest
from fabric_assets.project.revealed import Revealed
from fabric_assets.project.settings import (
    NotebookConfig,
    PipelineConfig,
    Project,
    matches,
    unknown,
)
from fabric_assets.project.steps import (
    Step,
    followers_of,
    in_running_order,
    lineage_links,
    mark_those_that_need_each_day,
    upstream_of,
    writers_by_table,
)

_RUN_FIRST_TYPES = ("DataPipeline", "Dataflow", "CopyJob")
_RUNNABLE_TYPES = ("Notebook", "SparkJobDefinition", *_RUN_FIRST_TYPES)


@dataclass(frozen=True)
class Choice:
    """What the user has asked for on the command line, in the place of the workspace's own job."""

    notebooks: Sequence[str] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)  # as text
    pipeline: str | None = None


@dataclass
class WorkspaceJob:
    project: Project
    manifest: Manifest
    steps: list[Step]  # in running order
    logs: set[Location]
    # The names of those that are the job.
    pipelines: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    not_run: dict[ItemEntry, str] = field(default_factory=dict)  # each with the reason
    # Of its pipelines, which Fabric would refuse.
    faults: list[str] = field(default_factory=list)
    # About its pipelines, to say before a run.
    cautions: list[str] = field(default_factory=list)
    # Each Delete that comes before a skipped Copy, with the folder that the user may
    # have filled.
    endangered: list[tuple[str, Location]] = field(default_factory=list)
    # The workspace's own job, if this is the user's choice of notebooks.
    whole: "WorkspaceJob | None" = None

    def require_runnable(self) -> None:
        """Raises if a notebook does not parse, or if the user must first answer a question."""
        errors = [error for step in self.steps for error in step.reading.syntax_errors]
        if errors := errors + self.faults:
            raise SettingsError("\n".join(["Nothing was run.", *dict.fromkeys(errors)]))
        if self.questions:
            message = as_message(self.questions, self.project.config)
            raise ChoiceNeeded(
                f"Nothing was run, because the job is in doubt.\n\n{message}"
            )
        if not self.steps:
            raise ChoiceNeeded(
                "Nothing was run: the job has no notebook. `plan` says why."
            )

    @property
    def watched_steps(self) -> list[Step]:
        return [step for step in self.steps if step.is_watched]

    @property
    def started_steps(self) -> list[Step]:
        """Those that a run of the job starts, which is all but the watched pipelines."""
        return [step for step in self.steps if not step.is_watched]

    def is_only_watched(self, table: Location) -> bool:
        """Whether a table is checked after a watched pipeline's run, and not in a run of ours."""
        owner = self.owners.get(table)
        return (
            owner.is_watched if owner else bool(self.steps) and not self.started_steps
        )

    @cached_property
    def writers(self) -> dict[Location, list[Step]]:
        return writers_by_table(self.steps, self.logs)

    @cached_property
    def owners(self) -> dict[Location, Step]:
        """The last writer of each table, whose asset it is."""
        owners = {table: steps[-1] for table, steps in self.writers.items()}
        if self.whole is None:
            return owners
        return {
            table: step
            for table, step in owners.items()
            if self.whole.owners.get(table, step).record_key == step.record_key
        }

    @cached_property
    def skipped_tables(self) -> dict[Location, Step]:
        """The tables that only a pipeline's skipped activities would fill, with that pipeline."""
        return {
            table: step
            for step in self.steps
            for table in step.skipped.writes
            if table not in self.writers and table not in self.logs
            if not self.manifest.is_view(table)
        }

    @cached_property
    def checked_models(self) -> list[ModelEntry]:
        """The Direct Lake models on a lakehouse or Warehouse that the job writes, or may write."""
        effects = (effect for step in self.steps for effect in step.reading.effects)
        may_write_anywhere = any(e.kind != "read" and not e.place for e in effects)
        may_write_anywhere |= any(step.reading.problems for step in self.steps)

        def is_concerned(model: ModelEntry) -> bool:
            tables = [used.place for used in model.direct_lake]
            tables += (
                source for t in tables[:] for source in self._shortcut_targets(t)
            )
            if self.whole:  # the user has named some notebooks
                return any(table in self.owners for table in tables)
            return any(
                may_write_anywhere or t.lakehouse in self.stores_reached for t in tables
            )

        return [
            model
            for model in self.manifest.models
            if is_concerned(model)
            and not matches(model.name, self.project.config.exclude)
        ]

    @cached_property
    def stores_reached(self) -> set[str]:
        """The lakehouses and Warehouses that hold the job's tables, or shortcuts to them."""
        written = {*self.owners, *self.skipped_tables}
        shortcuts = (
            table.place
            for table in self.manifest.tables
            if not written.isdisjoint(self._shortcut_targets(table.place))
        )
        return {table.lakehouse for table in (*written, *shortcuts)}

    def users_own_tables(self) -> set[Location]:
        """Those that `own_assets` names. Raises for a name that fits none."""
        tables: set[Location] = set()
        for pattern in self.project.config.own_assets:
            fitting = [
                t.place
                for t in self.manifest.tables
                if matches(str(t.place), [pattern])
            ]
            tables.update(fitting or [self.manifest.table(pattern)])
        return tables

    def _shortcut_targets(self, table: Location) -> list[Location]:
        is_shortcut = self.manifest.table_at[table].kind == "shortcut"
        return self.manifest.lineage.sources_of(table) if is_shortcut else []

    def steps_before(self, model: ModelEntry) -> list[Step]:
        """Those that write a model's tables.

        If the code does not show them all, every step.
        """
        owners = [self.owners.get(used.place) for used in model.direct_lake]
        return (
            self.steps if None in owners else list(dict.fromkeys(filter(None, owners)))
        )

    def written_by(self, step: Step) -> list[Location]:
        return [table for table in step.reading.writes if table not in self.logs]

    def owned_by(self, step: Step) -> list[Location]:
        return [
            table for table in step.reading.writes if self.owners.get(table) is step
        ]

    def writers_after(self, step: Step, table: Location) -> list[Step]:
        """Those of the workspace's own job that write a table after this step does."""
        writers = (self.whole or self).writers.get(table, [])
        keys = [writer.record_key for writer in writers]
        return (
            writers[keys.index(step.record_key) + 1 :]
            if step.record_key in keys
            else []
        )

    @cached_property
    def followers(self) -> dict[Step, list[Step]]:
        return followers_of(self.steps)

    @cached_property
    def daily_steps(self) -> set[Step]:
        """Those that take a day, and all that follow them, which must run again for each day."""
        taking = [step for step in self.steps if step.takes_day]
        following = reachable(taking, self.followers.__getitem__)
        return {step for step in following if not step.is_watched}

    @cached_property
    def inputs(self) -> list[Location]:
        """The tables and files that the job reads, and does not write."""
        filled = {
            place for step in self.steps for place in step.reading.places(*FILLING)
        }
        files = [place for place in filled if not place.is_table]
        read = {place for step in self.steps for place in step.reading.places("read")}
        unwritten = read - filled - self.writers.keys() - self.logs
        inputs = (
            place
            for place in unwritten
            if not self.manifest.is_view(place) and not any(map(place.overlaps, files))
        )
        return sorted(inputs, key=str)

    @cached_property
    def run_first(self) -> dict[ItemEntry, list[Step]]:
        """Each item of `run_items`, with the steps that wait for it."""
        runnable = {
            i.name: i for i in self.manifest.items if i.type in _RUN_FIRST_TYPES
        }
        waiting = {}
        for name in self.project.config.run_items:
            if name not in runnable:
                raise unknown("pipeline, dataflow or copy job", name, runnable)
            pipeline = self.manifest.pipeline_at.get(runnable[name].path)
            if pipeline and any(
                path in self.manifest.notebook_at for path in pipeline.calls
            ):
                raise SettingsError(
                    f"run_items: {name} runs notebooks, which would run twice."
                )
            filled = pipeline.copies_to if pipeline else ()
            readers = [
                step
                for step in self.steps
                if any(
                    f.overlaps(place)
                    for f in filled
                    for place in step.reading.places("read")
                )
            ]
            waiting[runnable[name]] = readers or [
                step for step in self.steps if not step.after
            ]
        return {} if self.whole else waiting

    @property
    def warnings(self) -> list[str]:
        unscheduled = [
            f"A missed run of {name} cannot be noticed, as the folder has no schedule"
            " in force for it. Say when it is due, with `cron`."
            for name, own in (self.project.config.pipelines or {}).items()
            if own.watch
            and name not in self.manifest.scheduled
            and not self.project.config.cron
        ]
        return [*self.cautions, *self._scheduled_twice(), *unscheduled]

    def _scheduled_twice(self) -> Iterator[str]:
        """About each item that Fabric runs by itself, while `cron` runs some or all of its work."""
        settings = self.project.config.pipelines or {}
        watched = [name for name, own in settings.items() if own.watch]
        started = {*self.pipelines, *(step.name for step in self.steps)} - set(watched)
        if self.project.config.cron:
            for item in self.manifest.items:
                if item.name not in self.manifest.scheduled or item.name in watched:
                    continue
                pipeline = self.manifest.pipeline_at.get(item.path)
                called = set(pipeline.calls if pipeline else ())
                shared = [step.name for step in self.steps if step.entry.path in called]
                opening = f"Fabric runs {item.name} on a schedule of its own"
                if item.name in started:
                    yield f"{opening}. Switch that off, or its work is done twice."
                elif shared:
                    yield (
                        f"{opening}, so {', '.join(shared)} would run twice. It may do"
                        " more than this job, so keep it, and set `pipelines:"
                        f" {{{item.name}: {{watch: true}}}}`."
                    )


def plan_job(
    project: Project,
    *,
    on_fabric: bool = False,
    choice: Choice | None = None,
    revealed: Revealed | None = None,
) -> WorkspaceJob:
    """The workspace's job, or else just the chosen notebooks, in that order.

    Example:
        job = plan_job(Project.load(Path("examples/medallion")))
        [step.name for step in job.steps]
    """
    choice = choice or Choice()
    if choice.pipeline and choice.notebooks:
        raise SettingsError("Give either --pipeline or --notebook.")
    planner = _Planner(project, on_fabric, revealed or {})
    whole = planner.whole_job(
        choice.pipeline, {} if choice.notebooks else choice.parameters
    )
    return planner.chosen_notebooks(whole, choice) if choice.notebooks else whole


class _Planner:
    def __init__(self, project: Project, on_fabric: bool, revealed: Revealed) -> None:
        self._project = project
        self._config = project.config
        self._on_fabric = on_fabric
        self._reader = NotebookReader(project)
        self._items = ItemReader(project.folder)
        self._manifest = read_manifest(project, self._reader, self._items, revealed)
        self._logs = {self._manifest.table(name) for name in self._config.logs}
        self._questions: list[Question] = []
        self._reasons: dict[str, str] = {}  # why an item is not run, by its path

    def whole_job(self, chosen: str | None, given: Mapping[str, str]) -> WorkspaceJob:
        """`chosen` is a pipeline, and `given` are values for the pipelines' parameters."""
        check_local_names(self._config.local, self._manifest)
        pipelines = self._chosen_pipelines(chosen)
        declared = [name for pipeline in pipelines for name in pipeline.parameters]
        if not self._questions:
            for name in given.keys() - set(declared):
                raise unknown("pipeline's parameter named", name, declared)
        chain, readings = self._open(pipelines, given)
        is_open = bool(pipelines)
        if is_open:
            called = [*self._steps_of(chain), *map(self._pipeline_step, readings)]
            # With --pipeline, nothing else is wanted.
            free = [] if chosen else self._included(chain, readings)
        else:  # also while the pipelines are in doubt, so that the lineage can be shown
            called = []
            free = self._all_notebooks()
        steps = [*called, *free]
        is_in_doubt = bool(self._questions) and not is_open
        self._order(steps, free, is_whole=not chosen)
        if is_in_doubt:
            del self._questions[1:]
        steps = self._with_setup_first(steps)
        mark_those_that_need_each_day(steps)

        names = [pipeline.name for pipeline in pipelines]
        job = WorkspaceJob(
            self._project, self._manifest, steps, self._logs, names, self._questions
        )
        for reading in readings:
            job.questions += reading.questions()
            job.faults += reading.faults
            job.cautions += reading.cautions()
            job.endangered += reading.endangered
        within = [path for reading in readings for path in reading.paths]
        job.not_run = self._not_run(job, [*chain.pipelines, *within])
        return job

    def chosen_notebooks(self, whole: WorkspaceJob, choice: Choice) -> WorkspaceJob:
        """Each gets the values that it has in the whole job, under those that the user gives."""
        in_job = {step.entry.path: step.arguments for step in whole.steps}
        items = [self._project.item(name) for name in choice.notebooks]
        paths = [self._project.folder.path_of(item) for item in items]
        if len(set(paths)) < len(paths):
            raise SettingsError(
                "--notebook names a notebook twice. Give it a run of its own."
            )
        for path in paths:
            for name, value in in_job.get(path, {}).items():
                _refuse_a_given_day(
                    name if isinstance(value, RunsDay) else None, choice.parameters
                )
        for item in items:
            _refuse_a_given_day(
                self._config.of(item.name).day_parameter, choice.parameters
            )
        given = self._reader.typed_values(items, choice.parameters)
        steps = [
            self._step(self._manifest.notebook_at[path], in_job.get(path, {}), values)
            for path, values in zip(paths, given, strict=True)
        ]
        for first, second in pairwise(steps):
            second.after[first] = set()
        for writer, reader, place in lineage_links(steps, self._logs):
            if steps.index(writer) < steps.index(reader):
                _link(writer, reader, place)
        job = WorkspaceJob(
            self._project, self._manifest, steps, self._logs, whole=whole
        )
        job.not_run = dict.fromkeys(
            self._not_run(job, []), "--notebook does not name it"
        )
        return job

    def _chosen_pipelines(self, chosen: str | None) -> list[PipelineEntry]:
        by_name = {pipeline.name: pipeline for pipeline in self._manifest.pipelines}
        if chosen and chosen not in by_name:
            raise unknown("pipeline", chosen, by_name)
        if chosen:
            return [by_name[chosen]]
        if self._config.pipelines is not None:
            return [by_name[name] for name in self._config.pipelines]
        tops = [
            p
            for p in self._manifest.top_pipelines
            if p.name not in self._config.run_items
        ]
        if len(tops) > 1:
            names = ", ".join(pipeline.name for pipeline in tops)
            self._questions.append(
                Question(
                    f"No pipeline calls any of {names}. Which are the job? `pipelines:"
                    " []` runs the notebooks, in the order of their lineage.",
                    {"pipelines": ["<name>"]},
                )
            )
            return []
        return tops

    def _open(
        self, pipelines: list[PipelineEntry], given: Mapping[str, str]
    ) -> tuple[Chain, list[PipelineReading]]:
        """The plain chains together, and a reading of each other pipeline, which is one step."""
        chain = Chain(self._project, self._manifest, self._on_fabric)
        readings = []
        for pipeline in pipelines:
            settings = (self._config.pipelines or {}).get(
                pipeline.name
            ) or PipelineConfig()
            if self._is_watched(pipeline):  # Fabric's schedule gives it its values
                settings = settings.model_copy(update={"day_parameter": None})
            arguments = _arguments_of(pipeline, settings, given)
            longer = replace(
                chain, calls=dict(chain.calls), pipelines=list(chain.pipelines)
            )
            try:
                if settings.one_step or self._is_watched(pipeline):
                    raise NotAChain(f"{pipeline.name} is to be one step.")
                longer.add(pipeline, arguments)
            except NotAChain:
                readings.append(self._read(pipeline, arguments))
            else:
                chain = longer
        return chain, readings

    def _is_watched(self, pipeline: PipelineEntry) -> bool:
        settings = (self._config.pipelines or {}).get(pipeline.name)
        return self._on_fabric and bool(settings and settings.watch)

    def _read(
        self, pipeline: PipelineEntry, arguments: Mapping[str, Any]
    ) -> PipelineReading:
        return PipelineReading(
            self._project,
            self._manifest,
            self._reader,
            self._items,
            pipeline,
            arguments,
            on_fabric=self._on_fabric,
        )

    def _pipeline_step(self, pipeline: PipelineReading) -> Step:
        return Step(
            pipeline.entry,
            NotebookConfig(),
            pipeline.arguments,
            pipeline.reading(),
            pipeline.code_version(),
            pipeline.skipped(),
            item_paths=tuple(dict.fromkeys(pipeline.paths)),
            is_watched=self._is_watched(pipeline.entry),
        )

    def _step(
        self,
        entry: NotebookEntry,
        passed: Mapping[str, Any] = {},
        given: Mapping[str, Any] = {},
    ) -> Step:
        item = self._project.item(entry.path)
        arguments = self._reader.arguments(item, passed) | dict(given)
        return Step(
            entry,
            self._config.of(entry.name),
            arguments,
            self._reader.read(item, arguments),
            self._reader.code_version(item, arguments),
        )

    def _may_run(self, entry: NotebookEntry) -> bool:
        if matches(entry.name, self._config.exclude):
            self._reasons[entry.path] = "`exclude` names it"
        elif entry.name in self._config.setup:
            self._reasons[entry.path] = "`setup` is never run on Fabric"
        return entry.path not in self._reasons

    def _steps_of(self, chain: Chain) -> list[Step]:
        """The pipelines' order holds across a notebook that is left out."""
        steps: dict[str, Step] = {}
        ends: dict[str, list[Step]] = {}
        for path, call in chain.calls.items():
            entry = self._manifest.notebook_at[path]
            earlier = [step for before in sorted(call.after) for step in ends[before]]
            if self._may_run(entry):
                steps[path] = self._step(entry, call.arguments)
                steps[path].after = {step: set() for step in earlier}
            ends[path] = [steps[path]] if path in steps else earlier
        return list(steps.values())

    def _included(self, chain: Chain, readings: list[PipelineReading]) -> list[Step]:
        """A bare `*` names no notebook, so it adds none to a pipeline."""
        patterns = [pattern for pattern in self._config.include if pattern != "*"]
        called = {
            *chain.calls,
            *(path for reading in readings for path in reading.paths),
        }
        return [
            self._step(entry)
            for entry in self._manifest.notebooks
            if entry.path not in called
            and matches(entry.name, patterns)
            and self._may_run(entry)
        ]

    def _all_notebooks(self) -> list[Step]:
        include = self._config.include
        steps = []
        for entry in self._manifest.notebooks:
            if include and not matches(entry.name, include):
                self._reasons[entry.path] = "`include` does not name it"
            elif self._may_run(entry):
                steps.append(self._step(entry))
        setup = [n for n in self._manifest.notebooks if n.name in self._config.setup]
        readings = [(step.name, step.reading) for step in steps]
        readings += [(entry.name, entry.reading) for entry in setup]
        calls = {(name, part) for name, reading in readings for part in reading.parts}
        parts = {part for name, part in calls if (part, name) not in calls}
        return [
            step for step in steps if step.name not in parts or step.name in include
        ]

    def _order(self, steps: list[Step], free: list[Step], *, is_whole: bool) -> None:
        """Links the steps.

        `free` are those that no pipeline orders, where doubt is a question.
        """
        self._follow_settings(steps, is_whole)
        told = {step: set(step.after) for step in steps}

        def is_told_to_follow(first: Step, second: Step) -> bool:
            return first in reachable(told[second], told.__getitem__)

        unordered = set(free)
        for writer, reader, place in lineage_links(steps, self._logs):
            if writer in reader.after or reader not in upstream_of(writer):
                _link(writer, reader, place)
            elif unordered & {writer, reader} and not is_told_to_follow(reader, writer):
                self._questions.append(
                    Question(
                        f"{reader.name} reads {place}, which {writer.name} writes, and "
                        f"{writer.name} depends on {reader.name}. Which runs first?",
                        for_notebook(writer, after=[reader.name]),
                    )
                )
        for table, writers in writers_by_table(
            in_running_order(steps), self._logs
        ).items():
            for first, second in pairwise(writers):
                _link(first, second)
                if unordered & {first, second} and not is_told_to_follow(first, second):
                    self._questions.append(_two_writers(table, first, second))
        for step in free:
            self._questions += doubts_about(step, steps)

    def _follow_settings(self, steps: list[Step], is_whole: bool) -> None:
        by_name = {
            part: step
            for step in steps
            if step.is_pipeline
            for part in step.reading.parts
        }
        by_name |= {step.name: step for step in steps}
        for step in steps:
            for name in step.config.after or ():
                if name in self._config.setup:
                    continue
                if name not in by_name:
                    # It may be in the workspace's own job.
                    if self._questions or not is_whole:
                        continue
                    raise SettingsError(
                        f"{step.name} is to run after {name}, which is not in the job."
                        " Name that in `include`, or take it out of `after`."
                    )
                if by_name[name] is step or step in upstream_of(by_name[name]):
                    raise SettingsError(
                        f"{step.name} and {name} are each to run after the other."
                    )
                _link(by_name[name], step)

    def _with_setup_first(self, steps: list[Step]) -> list[Step]:
        if self._on_fabric or not self._config.setup:
            return in_running_order(steps)
        by_name = {entry.name: entry for entry in self._manifest.notebooks}
        setup = [
            self._step(by_name[name]) for name in dict.fromkeys(self._config.setup)
        ]
        for step in setup:
            step.is_setup = True
        for first, second in pairwise(setup):
            _link(first, second)
        for step in steps:
            if not step.after:
                _link(setup[-1], step)
        for writer, reader, place in lineage_links([*setup, *steps], self._logs):
            if writer.is_setup and not reader.is_setup:
                _link(writer, reader, place)
        return in_running_order([*setup, *steps])

    def _not_run(self, job: WorkspaceJob, pipelines: list[str]) -> dict[ItemEntry, str]:
        running = {*pipelines, *(step.entry.path for step in job.steps)}
        parts = {name for step in job.steps for name in step.reading.parts}
        otherwise = "it is not in the job"
        not_run = {}
        for item in self._manifest.items:
            is_part = item.type == "Notebook" and item.name in parts
            if item.type not in _RUNNABLE_TYPES or item.path in running or is_part:
                continue
            if item.name not in self._config.run_items:
                not_run[item] = self._reasons.get(item.path, otherwise)
            elif not self._on_fabric or job.whole:
                not_run[item] = "`run_items` are run only on Fabric"
        return not_run


def _arguments_of(
    pipeline: PipelineEntry, settings: PipelineConfig, given: Mapping[str, str]
) -> dict[str, Any]:
    day = {settings.day_parameter: RunsDay()} if settings.day_parameter else {}
    arguments = to_jsonable_python(settings.parameters) | day
    for name in arguments:
        if name not in pipeline.parameters and not pipeline.error:
            raise unknown(
                f"parameter of {pipeline.name} named", name, pipeline.parameters
            )
    _refuse_a_given_day(settings.day_parameter, given)
    arguments |= {
        name: text for name, text in given.items() if name in pipeline.parameters
    }
    try:
        values = pipeline.values(arguments)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return {name: values.get(name) for name in arguments}


def _refuse_a_given_day(day_parameter: str | None, given: Mapping[str, str]) -> None:
    """A run that did not know its day could append that day a second time."""
    if day_parameter in given:
        raise SettingsError(
            f"{day_parameter} is the `day_parameter`. Give its day as `--from DAY --to"
            " DAY`."
        )


def _link(first: Step, second: Step, through: Location | None = None) -> None:
    tables = second.after.setdefault(first, set())
    if through and through.is_table:
        tables.add(through)


def _two_writers(table: Location, first: Step, second: Step) -> Question:
    return Question(
        f"{first.name} and {second.name} both write {table}. Which runs first? If one"
        " is a copy, name it in `exclude`; if one only prepares the table, in `setup`."
        " If the table is a log, name it in `logs`.",
        for_notebook(second, after=[first.name]),
    )
