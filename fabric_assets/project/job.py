"""A workspace's job: its steps in order, and what they read, write and check."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fabric_assets.errors import ChoiceNeeded, SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.effects import FILLING
from fabric_assets.project.doubts import (
    Question,
    as_message,
)
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.manifest import (
    ItemEntry,
    Manifest,
    ModelEntry,
)
from fabric_assets.project.settings import (
    Project,
    matches,
    unknown,
)
from fabric_assets.project.steps import (
    Step,
    followers_of,
    writers_by_table,
)

RUN_FIRST_TYPES = ("DataPipeline", "Dataflow", "CopyJob")


@dataclass(frozen=True)
class Choice:
    """What the user has asked for on the command line, in the place of the workspace's own job."""

    notebooks: Sequence[str] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)  # as text
    pipeline: str | None = None


@dataclass
class WorkspaceJob:
    """The steps that a run of a workspace makes. `planning.plan_job` works it out."""

    project: Project
    manifest: Manifest
    steps: list[Step]  # in running order
    logs: set[Location]
    # The names of those that are the job.
    pipelines: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    # Each with the reason.
    not_run: dict[ItemEntry, str] = field(default_factory=dict)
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
        errors = [
            error for step in self.steps for error in step.reading.syntax_errors
        ]
        errors += self.faults
        if errors:
            raise SettingsError(
                "\n".join(["Nothing was run.", *dict.fromkeys(errors)]),
            )
        if self.questions:
            message = as_message(self.questions, self.project.config)
            raise ChoiceNeeded(
                f"Nothing was run, because the job is in doubt.\n\n{message}",
            )
        if not self.steps:
            raise ChoiceNeeded(
                "Nothing was run: the job has no notebook. `plan` says why.",
            )
        for fault in self._restores_in_vain():
            raise SettingsError(fault)

    def _restores_in_vain(self) -> Iterator[str]:
        """Yields a fault for each `on_failure: restore` that could not be carried out."""
        own_steps = {step.entry.path for step in self.steps}
        for step in self.started_steps:
            for path in set(step.item_paths) - own_steps:
                notebook = self.manifest.notebook_at.get(path)
                if (
                    notebook
                    and self.project.config.of(notebook.name).on_failure
                    == "restore"
                ):
                    yield (
                        f"{notebook.name} has `on_failure: restore`, but runs inside "
                        f"{step.name}, which is one step. Its tables could not be put "
                        "back. Take the setting out."
                    )

    @property
    def watched_steps(self) -> list[Step]:
        return [step for step in self.steps if step.is_watched]

    @property
    def started_steps(self) -> list[Step]:
        """The steps that a run of the job starts: all but the watched pipelines."""
        return [step for step in self.steps if not step.is_watched]

    def is_only_watched(self, table: Location) -> bool:
        """Whether a table is checked after a watched pipeline's run, and not in a run of ours."""
        if owner := self.owners.get(table):
            return owner.is_watched
        return bool(self.steps) and not self.started_steps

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
        skipped = {}
        for step in self.steps:
            for table in step.skipped.writes:
                is_written = table in self.writers or table in self.logs
                if not (is_written or self.manifest.is_view(table)):
                    skipped[table] = step
        return skipped

    @cached_property
    def checked_models(self) -> list[ModelEntry]:
        """The Direct Lake models on a lakehouse or Warehouse that the job writes, or may write."""
        may_write_anywhere = any(map(_may_write_anywhere, self.steps))

        def is_concerned(model: ModelEntry) -> bool:
            tables = []
            for used in model.direct_lake:
                tables += [used.place, *self._shortcut_targets(used.place)]
            if self.whole:  # the user has named some notebooks
                return any(table in self.owners for table in tables)
            if may_write_anywhere:
                return bool(tables)
            return any(
                table.lakehouse in self.stores_reached for table in tables
            )

        excluded = self.project.config.exclude
        return [
            model
            for model in self.manifest.models
            if is_concerned(model) and not matches(model.name, excluded)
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
        """The tables that `own_assets` names. Raises for a name that fits none."""
        tables: set[Location] = set()
        for pattern in self.project.config.own_assets:
            fitting = [
                table.place
                for table in self.manifest.tables
                if matches(str(table.place), [pattern])
            ]
            tables.update(fitting or [self.manifest.table(pattern)])
        return tables

    def _shortcut_targets(self, table: Location) -> list[Location]:
        is_shortcut = self.manifest.table_at[table].kind == "shortcut"
        return self.manifest.lineage.sources_of(table) if is_shortcut else []

    def steps_before(self, model: ModelEntry) -> list[Step]:
        """The steps that write a model's tables, or every step if one has no known writer."""
        owners = [self.owners.get(used.place) for used in model.direct_lake]
        if None in owners:
            return self.steps
        return list(dict.fromkeys(filter(None, owners)))

    def written_by(self, step: Step) -> list[Location]:
        """The tables that a step writes, without the logs."""
        return [
            table for table in step.reading.writes if table not in self.logs
        ]

    def owned_by(self, step: Step) -> list[Location]:
        """The tables of which a step is the last writer."""
        return [
            table
            for table in step.reading.writes
            if self.owners.get(table) is step
        ]

    def writers_after(self, step: Step, table: Location) -> list[Step]:
        """The steps of the workspace's own job that write a table after this step does."""
        writers = (self.whole or self).writers.get(table, [])
        for position, writer in enumerate(writers):
            if writer.record_key == step.record_key:
                return writers[position + 1 :]
        return []

    @cached_property
    def followers(self) -> dict[Step, list[Step]]:
        return followers_of(self.steps)

    @cached_property
    def daily_steps(self) -> set[Step]:
        """The steps that take a day, and all that follow them, which must run for each day."""
        taking = [step for step in self.steps if step.takes_day]
        following = reachable(taking, self.followers.__getitem__)
        return {step for step in following if not step.is_watched}

    @cached_property
    def inputs(self) -> list[Location]:
        """The tables and files that the job reads, and does not write."""
        filled = {
            location
            for step in self.steps
            for location in step.reading.places(*FILLING)
        }
        files = [location for location in filled if not location.is_table]
        read = {
            location
            for step in self.steps
            for location in step.reading.places("read")
        }
        unwritten = read - filled - self.writers.keys() - self.logs
        inputs = (
            location
            for location in unwritten
            if not self.manifest.is_view(location)
            and not any(map(location.overlaps, files))
        )
        return sorted(inputs, key=str)

    @cached_property
    def run_first(self) -> dict[ItemEntry, list[Step]]:
        """Each item of `run_items`, with the steps that wait for it.

        Those are the steps that read what it fills, or else the job's first steps.
        """
        runnable = {
            item.name: item
            for item in self.manifest.items
            if item.type in RUN_FIRST_TYPES
        }
        first_steps = [step for step in self.steps if not step.after]
        waiting = {}
        for name in self.project.config.run_items:
            if name not in runnable:
                raise unknown("pipeline, dataflow or copy job", name, runnable)
            item = runnable[name]
            readers = []
            if pipeline := self.manifest.pipeline_at.get(item.path):
                if any(
                    path in self.manifest.notebook_at for path in pipeline.calls
                ):
                    raise SettingsError(
                        f"run_items: {name} runs notebooks, which would run twice.",
                    )
                readers = [
                    step
                    for step in self.steps
                    if _reads_any(step, pipeline.copies_to)
                ]
            waiting[item] = readers or list(first_steps)
        return {} if self.whole else waiting

    @property
    def warnings(self) -> list[str]:
        return [
            *self.cautions,
            *self._scheduled_twice(),
            *self._never_due(),
            *self._restores_in_vain(),
        ]

    def _never_due(self) -> Iterator[str]:
        """Yields a warning for each watched pipeline that has no schedule and no `cron`."""
        config = self.project.config
        if config.cron:
            return
        for name, settings in (config.pipelines or {}).items():
            if settings.watch and name not in self.manifest.scheduled:
                yield (
                    f"A missed run of {name} cannot be noticed, as the folder has no schedule"
                    " in force for it. Say when it is due, with `cron`."
                )

    def _scheduled_twice(self) -> Iterator[str]:
        """Yields a warning for each item that Fabric schedules, while `cron` runs its work too."""
        settings = self.project.config.pipelines or {}
        watched = [name for name, own in settings.items() if own.watch]
        started = {*self.pipelines, *(step.name for step in self.steps)} - set(
            watched,
        )
        if self.project.config.cron:
            for item in self.manifest.items:
                if (
                    item.name not in self.manifest.scheduled
                    or item.name in watched
                ):
                    continue
                pipeline = self.manifest.pipeline_at.get(item.path)
                called = set(pipeline.calls if pipeline else ())
                shared = [
                    step.name
                    for step in self.steps
                    if step.entry.path in called
                ]
                opening = f"Fabric runs {item.name} on a schedule of its own"
                if item.name in started:
                    yield f"{opening}. Switch that off, or its work is done twice."
                elif shared:
                    yield (
                        f"{opening}, so {', '.join(shared)} would run twice. It may do"
                        " more than this job, so keep it, and set `pipelines:"
                        f" {{{item.name}: {{watch: true}}}}`."
                    )


def _may_write_anywhere(step: Step) -> bool:
    """Whether a step has code that was not followed, or a write whose table is unknown."""
    if step.reading.problems:
        return True
    return any(
        effect.kind != "read" and not effect.place
        for effect in step.reading.effects
    )


def _reads_any(step: Step, locations: Sequence[Location]) -> bool:
    inputs = step.reading.places("read")
    return any(
        location.overlaps(read) for location in locations for read in inputs
    )
