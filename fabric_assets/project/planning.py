"""Works out a workspace's job: which notebooks run, and in what order.

The workspace's pipelines or the user decide what runs. Reading the code only orders
notebooks that nothing else orders, and where it cannot, the job has questions in place
of a guess.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from pydantic_core import to_jsonable_python

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.activities import RunsDay
from fabric_assets.project.chains import Chain, NotAChain
from fabric_assets.project.doubts import (
    Question,
    doubts_about,
    for_notebook,
)
from fabric_assets.project.job import RUN_FIRST_TYPES, Choice, WorkspaceJob
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.lineage.items import ItemReader
from fabric_assets.project.manifest import (
    ItemEntry,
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
    in_running_order,
    lineage_links,
    mark_those_that_need_each_day,
    upstream_of,
    writers_by_table,
)

_RUNNABLE_TYPES = ("Notebook", "SparkJobDefinition", *RUN_FIRST_TYPES)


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
        choice.pipeline,
        {} if choice.notebooks else choice.parameters,
    )
    return (
        planner.chosen_notebooks(whole, choice) if choice.notebooks else whole
    )


class _Planner:
    """Reads a project's manifest, and turns it into steps in order."""

    def __init__(
        self,
        project: Project,
        on_fabric: bool,
        revealed: Revealed,
    ) -> None:
        self._project = project
        self._config = project.config
        self._on_fabric = on_fabric
        self._reader = NotebookReader(project)
        self._items = ItemReader(project.folder)
        self._manifest = read_manifest(
            project,
            self._reader,
            self._items,
            revealed,
        )
        self._logs = {self._manifest.table(name) for name in self._config.logs}
        self._questions: list[Question] = []
        # Why an item is not run, by its path.
        self._reasons: dict[str, str] = {}

    def whole_job(
        self,
        chosen: str | None,
        given: Mapping[str, str],
    ) -> WorkspaceJob:
        """Plans the workspace's own job, or that of the `chosen` pipeline.

        `given` are values for the pipelines' parameters.
        """
        check_local_names(self._config.local, self._manifest)
        pipelines = self._chosen_pipelines(chosen)
        declared = [
            name for pipeline in pipelines for name in pipeline.parameters
        ]
        if not self._questions:
            for name in given:
                if name not in declared:
                    raise unknown("pipeline's parameter named", name, declared)
        chain, readings = self._open(pipelines, given)
        is_open = bool(pipelines)
        if is_open:
            called = [
                *self._steps_of(chain),
                *map(self._pipeline_step, readings),
            ]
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
            self._project,
            self._manifest,
            steps,
            self._logs,
            names,
            self._questions,
        )
        for reading in readings:
            job.questions += reading.questions()
            job.faults += reading.faults
            job.cautions += reading.cautions()
            job.endangered += reading.endangered
        within = [path for reading in readings for path in reading.paths]
        job.not_run = self._not_run(job, [*chain.pipelines, *within])
        return job

    def chosen_notebooks(
        self,
        whole: WorkspaceJob,
        choice: Choice,
    ) -> WorkspaceJob:
        """Plans a job of just the chosen notebooks, in the order given.

        Each gets the values that it has in the whole job, under those that the user gives.
        """
        in_job = {step.entry.path: step.arguments for step in whole.steps}
        items = [self._project.item(name) for name in choice.notebooks]
        paths = [self._project.folder.path_of(item) for item in items]
        if len(set(paths)) < len(paths):
            raise SettingsError(
                "--notebook names a notebook twice. Give it a run of its own.",
            )
        for path in paths:
            for name, value in in_job.get(path, {}).items():
                if isinstance(value, RunsDay):
                    _refuse_a_given_day(name, choice.parameters)
        for item in items:
            _refuse_a_given_day(
                self._config.of(item.name).day_parameter,
                choice.parameters,
            )
        given = self._reader.typed_values(items, choice.parameters)
        steps = [
            self._step(
                self._manifest.notebook_at[path],
                in_job.get(path, {}),
                values,
            )
            for path, values in zip(paths, given, strict=True)
        ]
        for first, second in pairwise(steps):
            second.after[first] = set()
        for writer, reader, location in lineage_links(steps, self._logs):
            if steps.index(writer) < steps.index(reader):
                _link(writer, reader, location)
        job = WorkspaceJob(
            self._project,
            self._manifest,
            steps,
            self._logs,
            whole=whole,
        )
        job.not_run = dict.fromkeys(
            self._not_run(job, []),
            "--notebook does not name it",
        )
        return job

    def _chosen_pipelines(self, chosen: str | None) -> list[PipelineEntry]:
        """The pipelines that are the job. If that is in doubt, none, and a question is added."""
        by_name = {
            pipeline.name: pipeline for pipeline in self._manifest.pipelines
        }
        if chosen and chosen not in by_name:
            raise unknown("pipeline", chosen, by_name)
        if chosen:
            return [by_name[chosen]]
        if self._config.pipelines is not None:
            return [by_name[name] for name in self._config.pipelines]
        tops = [
            top
            for top in self._manifest.top_pipelines
            if top.name not in self._config.run_items
        ]
        if len(tops) > 1:
            names = ", ".join(pipeline.name for pipeline in tops)
            self._questions.append(
                Question(
                    f"No pipeline calls any of {names}. Which are the job? `pipelines:"
                    " []` runs the notebooks, in the order of their lineage.",
                    {"pipelines": ["<name>"]},
                ),
            )
            return []
        return tops

    def _open(
        self,
        pipelines: list[PipelineEntry],
        given: Mapping[str, str],
    ) -> tuple[Chain, list[PipelineReading]]:
        """The plain chains together, and a reading of each other pipeline, which is one step."""
        chain = Chain(self._project, self._manifest, self._on_fabric)
        configured = self._config.pipelines or {}
        readings = []
        for pipeline in pipelines:
            settings = configured.get(pipeline.name) or PipelineConfig()
            # Fabric's schedule gives it its values.
            if self._is_watched(pipeline):
                settings = settings.model_copy(update={"day_parameter": None})
            arguments = _arguments_of(pipeline, settings, given)
            # A copy, since a pipeline may turn out to be no chain half-way through.
            longer = replace(
                chain,
                calls=dict(chain.calls),
                pipelines=list(chain.pipelines),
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
        self,
        pipeline: PipelineEntry,
        arguments: Mapping[str, Any],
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
            entry=pipeline.entry,
            config=NotebookConfig(),
            arguments=pipeline.arguments,
            reading=pipeline.reading(),
            code_version=pipeline.code_version(),
            skipped=pipeline.skipped(),
            item_paths=tuple(dict.fromkeys(pipeline.paths)),
            is_watched=self._is_watched(pipeline.entry),
        )

    def _step(
        self,
        entry: NotebookEntry,
        passed: Mapping[str, Any] = {},
        given: Mapping[str, Any] = {},
    ) -> Step:
        """A notebook's step. Its settings override what is `passed`, and `given` overrides both."""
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
        """Whether a notebook may be an ordinary step. If not, the reason is noted."""
        if matches(entry.name, self._config.exclude):
            self._reasons[entry.path] = "`exclude` names it"
        elif entry.name in self._config.setup:
            self._reasons[entry.path] = "`setup` is never run on Fabric"
        return entry.path not in self._reasons

    def _steps_of(self, chain: Chain) -> list[Step]:
        """A step for each notebook of the chain. Their order holds across one that is left out."""
        steps: dict[str, Step] = {}
        ends: dict[str, list[Step]] = {}
        for path, call in chain.calls.items():
            entry = self._manifest.notebook_at[path]
            earlier = [
                step for before in sorted(call.after) for step in ends[before]
            ]
            if self._may_run(entry):
                steps[path] = self._step(entry, call.arguments)
                steps[path].after = {step: set() for step in earlier}
            ends[path] = [steps[path]] if path in steps else earlier
        return list(steps.values())

    def _included(
        self,
        chain: Chain,
        readings: list[PipelineReading],
    ) -> list[Step]:
        """A step for each notebook that `include` adds to the pipelines. `*` adds none."""
        patterns = [
            pattern for pattern in self._config.include if pattern != "*"
        ]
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
        """A step for each notebook that may run, and that is not just a part of another."""
        include = self._config.include
        steps = []
        for entry in self._manifest.notebooks:
            if include and not matches(entry.name, include):
                self._reasons[entry.path] = "`include` does not name it"
            elif self._may_run(entry):
                steps.append(self._step(entry))
        setup = [
            notebook
            for notebook in self._manifest.notebooks
            if notebook.name in self._config.setup
        ]
        readings = [(step.name, step.reading) for step in steps]
        readings += [(entry.name, entry.reading) for entry in setup]
        calls = {
            (name, part) for name, reading in readings for part in reading.parts
        }
        # What another notebook runs is no step, unless the two run each other.
        parts = {part for name, part in calls if (part, name) not in calls}
        return [
            step
            for step in steps
            if step.name not in parts or step.name in include
        ]

    def _order(
        self,
        steps: list[Step],
        free: list[Step],
        *,
        is_whole: bool,
    ) -> None:
        """Orders the steps by their settings, then by what they read and write.

        `free` are those that no pipeline orders. Where their order is in doubt, a question is
        added.
        """
        self._follow_settings(steps, is_whole)
        stated_order = {step: set(step.after) for step in steps}

        def is_stated_before(first: Step, second: Step) -> bool:
            return first in reachable(
                stated_order[second],
                stated_order.__getitem__,
            )

        unordered = set(free)
        for writer, reader, location in lineage_links(steps, self._logs):
            closes_a_cycle = (
                writer not in reader.after and reader in upstream_of(writer)
            )
            if not closes_a_cycle:
                _link(writer, reader, location)
            elif unordered & {writer, reader} and not is_stated_before(
                reader,
                writer,
            ):
                self._questions.append(
                    Question(
                        f"{reader.name} reads {location}, which {writer.name} writes, and "
                        f"{writer.name} depends on {reader.name}. Which runs first?",
                        for_notebook(writer, after=[reader.name]),
                    ),
                )

        all_writers = writers_by_table(in_running_order(steps), self._logs)
        for table, writers in all_writers.items():
            for first, second in pairwise(writers):
                _link(first, second)
                if unordered & {first, second} and not is_stated_before(
                    first,
                    second,
                ):
                    self._questions.append(_two_writers(table, first, second))
        for step in free:
            self._questions += doubts_about(step, steps)

    def _follow_settings(self, steps: list[Step], is_whole: bool) -> None:
        """Makes each step wait for those that its `after` names. Raises for a cycle."""
        # A notebook within a pipeline that is one step stands for that step.
        by_name = {}
        for step in steps:
            if step.is_pipeline:
                by_name.update(dict.fromkeys(step.reading.parts, step))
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
                        " Name that in `include`, or take it out of `after`.",
                    )
                if by_name[name] is step or step in upstream_of(by_name[name]):
                    raise SettingsError(
                        f"{step.name} and {name} are each to run after the other.",
                    )
                _link(by_name[name], step)

    def _with_setup_first(self, steps: list[Step]) -> list[Step]:
        """The steps in running order. On this machine, those of `setup` are put before them."""
        if self._on_fabric or not self._config.setup:
            return in_running_order(steps)
        by_name = {entry.name: entry for entry in self._manifest.notebooks}
        setup = [
            self._step(by_name[name])
            for name in dict.fromkeys(self._config.setup)
        ]
        for step in setup:
            step.is_setup = True
        for first, second in pairwise(setup):
            _link(first, second)
        for step in steps:
            if not step.after:
                _link(setup[-1], step)
        for writer, reader, location in lineage_links(
            [*setup, *steps],
            self._logs,
        ):
            if writer.is_setup and not reader.is_setup:
                _link(writer, reader, location)
        return in_running_order([*setup, *steps])

    def _not_run(
        self,
        job: WorkspaceJob,
        pipelines: list[str],
    ) -> dict[ItemEntry, str]:
        """Each runnable item that is not in the job, with the reason."""
        running = {*pipelines, *(step.entry.path for step in job.steps)}
        parts = {name for step in job.steps for name in step.reading.parts}
        otherwise = "it is not in the job"
        not_run = {}
        for item in self._manifest.items:
            is_part = item.type == "Notebook" and item.name in parts
            if (
                item.type not in _RUNNABLE_TYPES
                or item.path in running
                or is_part
            ):
                continue
            if item.name not in self._config.run_items:
                not_run[item] = self._reasons.get(item.path, otherwise)
            elif not self._on_fabric or job.whole:
                not_run[item] = "`run_items` are run only on Fabric"
        return not_run


def _arguments_of(
    pipeline: PipelineEntry,
    settings: PipelineConfig,
    given: Mapping[str, str],
) -> dict[str, Any]:
    """The values that the settings and the command line give a pipeline, in their types."""
    day = {settings.day_parameter: RunsDay()} if settings.day_parameter else {}
    arguments = to_jsonable_python(settings.parameters) | day
    for name in arguments:
        if name not in pipeline.parameters and not pipeline.error:
            raise unknown(
                f"parameter of {pipeline.name} named",
                name,
                pipeline.parameters,
            )
    _refuse_a_given_day(settings.day_parameter, given)
    arguments |= {
        name: text
        for name, text in given.items()
        if name in pipeline.parameters
    }
    try:
        values = pipeline.values(arguments)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    return {name: values.get(name) for name in arguments}


def _refuse_a_given_day(
    day_parameter: str | None,
    given: Mapping[str, str],
) -> None:
    """Raises if `--param` sets the day's parameter.

    A run that did not know its day could append that day a second time.
    """
    if day_parameter in given:
        raise SettingsError(
            f"{day_parameter} is the `day_parameter`. Give its day as `--from DAY --to"
            " DAY`.",
        )


def _link(first: Step, second: Step, through: Location | None = None) -> None:
    """Makes `second` wait for `first`, and notes the table that it reads from it."""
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
