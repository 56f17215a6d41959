"""Reads a workspace's folder into its manifest.

It runs none of the workspace's code.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.evaluation import ExpressionScope
from fabric_assets.lakehouse.names import NO_DEFAULT, Location
from fabric_assets.notebook_source.folder import Item, read_json
from fabric_assets.project import activities
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.items import MALFORMED, ItemReader
from fabric_assets.project.manifest import (
    ItemEntry,
    Manifest,
    NotebookEntry,
    PipelineEntry,
    identity_of,
)
from fabric_assets.project.notebooks import NotebookReader, unresolved_in
from fabric_assets.project.revealed import Revealed
from fabric_assets.project.settings import Project
from fabric_assets.project.whole_lineage import with_lineage

# The constants of each call of a notebook.
Calls = dict[Item, list[dict[str, Any]]]


def read_manifest(
    project: Project,
    reader: NotebookReader | None = None,
    items: ItemReader | None = None,
    revealed: Revealed | None = None,
) -> Manifest:
    """Reads every item of the project's folder.

    Example:
        manifest = read_manifest(Project.load(Path("examples/medallion")))
    """
    folder = project.folder
    calls: Calls = defaultdict(list)
    pipelines = []
    for item in folder.of_type("DataPipeline"):
        pipeline = _pipeline(project, item, calls)
        writes = (revealed or {}).get(pipeline.path, ())
        pipelines.append(
            pipeline.model_copy(update={"revealed": tuple(writes)}),
        )
    reader = reader or NotebookReader(project)
    without_lineage = Manifest(
        items=tuple(
            ItemEntry(**identity_of(folder, item)) for item in folder.items
        ),
        notebooks=tuple(_notebooks(project, reader, calls)),
        pipelines=tuple(pipelines),
        tables=(),
        models=(),
        scheduled=tuple(
            item.name for item in folder.items if _is_scheduled(item)
        ),
    )
    return with_lineage(
        project,
        without_lineage,
        reader,
        items or ItemReader(folder),
    )


def _is_scheduled(item: Item) -> bool:
    if not (item.path / ".schedules").exists():
        return False
    # It is slow to import.
    from fabric_assets.project.schedules import schedules_in_force

    return bool(schedules_in_force(item.path, datetime.now(UTC)))


def _pipeline(project: Project, item: Item, calls: Calls) -> PipelineEntry:
    """Reads a pipeline's entry, and adds its calls of notebooks to `calls`."""
    identity = identity_of(project.folder, item)
    try:
        properties = read_json(item.path / "pipeline-content.json")[
            "properties"
        ]
        entry = PipelineEntry(**identity, properties=properties)
        return entry.model_copy(update=_links(project, entry, calls))
    except MALFORMED as error:
        cause = error if isinstance(error, SettingsError) else repr(error)
        return PipelineEntry(
            **identity,
            error=f"Cannot read the pipeline {item.name}: {cause}",
        )


def _links(
    project: Project,
    pipeline: PipelineEntry,
    calls: Calls,
) -> dict[str, Any]:
    """The fields `calls`, `copies_to` and `unresolved` of a pipeline's entry.

    It also adds the constant arguments of each active call to `calls`.
    """
    settings = (project.config.pipelines or {}).get(pipeline.name)
    scope = pipeline.scope_before_a_run(
        settings.parameters if settings else {},
        project.folder,
    )
    names = project.folder.names()
    called = []
    destinations = []
    unresolved = []
    for activity in activities.all_activities(pipeline.activities):
        where = f"{pipeline.name}/{activity['name']}"
        is_active = not activities.is_inactive(activity)
        sink = activities.datasets_of(activity).get("sink", {})
        if is_active and (location := activities.place_of(sink, names, scope)):
            destinations.append(location)
        if not (callee := activities.callee_of(activity)):
            continue
        kind, written_id = callee
        try:
            reference = str(activities.constant(written_id, scope))
        except activities.Computed:
            unresolved.append(f"{where} calls an item that only a run tells.")
            continue
        item = project.called_item(kind, reference)
        if item:
            called.append(project.folder.path_of(item))
            if is_active:
                calls[item].append(_constant_arguments(activity, scope))
        elif is_active:
            unresolved.append(unknown_id(where, reference))
    return {
        "calls": tuple(dict.fromkeys(called)),
        "copies_to": tuple(dict.fromkeys(destinations)),
        "unresolved": tuple(unresolved),
    }


def unknown_id(activity: str, reference: str) -> str:
    return (
        f"{activity} calls {reference}, which is the id of no item in the folder. Say"
        f" which is meant, as `items: {{{reference}: <its name>}}`."
    )


def _constant_arguments(
    activity: activities.Activity,
    scope: ExpressionScope,
) -> dict[str, Any]:
    constants = {}
    parameters = activities.settings_of(activity).get("parameters") or {}
    for name, given in parameters.items():
        with suppress(activities.Computed):
            constants[name.strip()] = activities.notebook_argument(given, scope)
    return constants


def _notebooks(
    project: Project,
    reader: NotebookReader,
    calls: Calls,
) -> Iterator[NotebookEntry]:
    """Yields each notebook's entry.

    One without a default lakehouse is read again in the lakehouse that fits it best.
    """
    items = project.folder.of_type("Notebook")
    readings = {item: reader.read_calls(item, calls[item]) for item in items}
    known = {
        effect.place
        for reading in readings.values()
        for effect in reading.effects
    }
    earlier_names = set()
    for item, reading in readings.items():
        unresolved = unresolved_in(
            reading,
            item.name,
            project.config.of(item.name),
        )
        lakehouse = None
        if any(effect.problem == NO_DEFAULT for effect in reading.effects):
            lakehouse = _likely_lakehouse(
                project,
                reader,
                item,
                calls[item],
                known - {None},
            )
        if lakehouse:
            reading = reader.read_calls(item, calls[item], lakehouse)
        yield NotebookEntry(
            **identity_of(project.folder, item),
            reading=reading,
            unresolved=tuple(unresolved),
            is_t_sql=reader.is_t_sql(item),
            likely_lakehouse=lakehouse,
            has_twin=item.name in earlier_names,
        )
        earlier_names.add(item.name)


def _likely_lakehouse(
    project: Project,
    reader: NotebookReader,
    item: Item,
    calls: Sequence[Mapping[str, Any]],
    known: set[Location | None],
) -> str | None:
    """The one lakehouse in which other notebooks use the most of this notebook's tables."""

    def shared_with_others(reading: CodeReading) -> int:
        return len(known & {effect.place for effect in reading.effects})

    scores = {
        lakehouse.name: shared_with_others(
            reader.read_calls(item, calls, lakehouse.name),
        )
        for lakehouse in project.folder.of_type("Lakehouse")
    }
    best = [
        name for name, score in scores.items() if score == max(scores.values())
    ]
    return best[0] if len(best) == 1 else None
