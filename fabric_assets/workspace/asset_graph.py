"""Which assets a workspace has, and which depends on which.

It knows nothing of Dagster.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter
from typing import NamedTuple

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.job import WorkspaceJob
from fabric_assets.project.lineage.graph import without_cycles
from fabric_assets.project.manifest import ItemEntry, ModelEntry
from fabric_assets.project.steps import Step

Subject = Location | Step  # a step that owns no table is an asset itself
# A semantic model, or a pipeline outside the job, is known by its path.
Asset = Subject | str
Edge = tuple[Asset, Asset]  # upstream, downstream


class _Feeds(NamedTuple):
    """What one step reads, by the table that it goes into."""

    by_table: dict[Location, list[Location]]
    # Reads that lead to none of the step's tables, and so count for them all.
    of_all: list[Location]


class AssetGraph:
    """The job's own assets, and every other table, view and semantic model of the folder.

    Attributes:
        subjects: What each step materialises.
        owners: The step whose asset a subject is. That includes the tables that only
            its skipped activities fill, which are never materialised on this machine.
        items: The assets that are items, by path.
        assets: All of them. If two would get one key, the earlier keeps it.
        upstream: What each asset depends on, without cycles.
        cut: What each asset is also made from, though Dagster cannot be told so.
    """

    def __init__(self, job: WorkspaceJob) -> None:
        self._job = job
        self._lineage = job.manifest.lineage
        self.subjects: dict[Step, list[Subject]] = {
            step: [*job.owned_by(step)] or [step] for step in job.steps
        }
        # Its own asset records each run, even if no table changed.
        for step in job.watched_steps:
            self.subjects[step] = [*job.owned_by(step), step]
        self.owners: dict[Subject, Step] = {
            subject: step
            for step, subjects in self.subjects.items()
            for subject in subjects
        }
        for table, step in job.skipped_tables.items():
            self.owners[table] = step
        self._feeds: dict[Step, _Feeds] = {}
        self._copying = {
            location: self._pipelines_copying_to(location)
            for location in job.inputs
        }
        self.items: dict[str, ItemEntry] = {
            item.path: item for item in self._items()
        }
        self.assets: dict[Asset, None] = dict.fromkeys(self._assets())

        edges = [
            *self._edges_among_steps(),
            *sorted(self._other_edges(), key=self._cutting_order),
        ]
        edges = [
            (source, target) for source, target in edges if source != target
        ]

        self.upstream: dict[Asset, list[Asset]] = {
            asset: [] for asset in self.assets
        }
        for source, target in without_cycles(edges):
            self.upstream[target].append(source)
        self.cut: dict[Asset, list[Asset]] = defaultdict(list)
        for source, target in dict.fromkeys(edges):
            if source not in self.upstream[target]:
                self.cut[target].append(source)

    def upstream_first(self) -> Iterable[Asset]:
        return TopologicalSorter(self.upstream).static_order()

    def _pipelines_copying_to(self, location: Location) -> list[ItemEntry]:
        """The pipelines outside the job that copy data into one of its inputs."""
        if location in self.owners:
            return []
        return [
            pipeline
            for pipeline in self._job.manifest.pipelines
            if any(map(location.overlaps, pipeline.copies_to))
            and pipeline.name not in self._job.pipelines
        ]

    def _items(self) -> Iterator[ItemEntry]:
        yield from self._job.run_first
        for pipelines in self._copying.values():
            yield from pipelines
        yield from (
            model for model in self._job.manifest.models if model.tables
        )

    def _assets(self) -> Iterator[Asset]:
        job = self._job
        yield from (item.path for item in job.run_first)
        yield from job.inputs
        yield from self.owners
        yield from sorted(job.logs, key=str)
        yield from self.items
        yield from (table.place for table in job.manifest.tables)

    def _edges_among_steps(self) -> Iterator[Edge]:
        """Yields the edges that decide the order of a run. None of them is ever cut."""
        for subject, step in self.owners.items():
            for earlier in step.after:
                for asset in self._waited_for(subject, step, earlier):
                    yield asset, subject
            for item, waiting in self._job.run_first.items():
                if step in waiting:
                    yield item.path, subject

    def _waited_for(
        self,
        subject: Subject,
        step: Step,
        earlier: Step,
    ) -> Iterable[Subject]:
        """The assets of the step `earlier` that one subject of `step` depends on.

        If the step reads none of the earlier one's tables, it depends on them all.
        """
        owners = self._job.owners
        tables = [
            table
            for table in step.after[earlier]
            if owners.get(table) is earlier
        ]
        if not tables:
            return self.subjects[earlier]
        sources = self._sources(step, subject)
        # A table that is read only through a view is no subject's source, so all wait.
        direct_reads = self._direct_reads(step)
        return [
            table
            for table in sorted(tables, key=str)
            if table in sources or table not in direct_reads
        ]

    def _other_edges(self) -> Iterator[Edge]:
        """Yields the edges that only show lineage, and may be cut to break a cycle."""
        for asset in self.assets:
            for source in self._other_sources(asset):
                yield source, asset

    def _other_sources(self, asset: Asset) -> Iterator[Asset]:
        if isinstance(asset, str):
            item = self.items[asset]
            if isinstance(item, ModelEntry):
                yield from item.tables
        elif step := self.owners.get(asset):
            for source in self._sources(step, asset):
                # Another step's table is waited for, or else comes from an earlier run.
                is_of_another_step = self.owners.get(source, step) is not step
                if source in self.assets and not is_of_another_step:
                    yield source
        elif isinstance(asset, Location):
            for pipeline in self._copying.get(asset, ()):
                yield pipeline.path
            if asset not in self._job.logs:
                sources = self._lineage.sources_of(asset)
                yield from (
                    source for source in sources if source in self.assets
                )

    def _cutting_order(self, edge: Edge) -> int:
        """A sort key for edges: of a cycle's edges, the one that sorts last is cut.

        An edge into a view is cut first, and one between the job's own assets last.
        """
        source, target = edge
        if isinstance(target, Location) and self._job.manifest.is_view(target):
            return 2
        if source in self.owners and target in self.owners:
            return 0
        return 1

    def _direct_reads(self, step: Step) -> dict[Location, None]:
        """What a step reads by its own name and not through a view, as an ordered set."""
        return {
            effect.place: None
            for effect in step.reading.effects
            if effect.place and effect.kind == "read" and not effect.is_indirect
        }

    def _sources(self, step: Step, subject: Subject) -> list[Location]:
        """The tables and files from which a step makes one of its subjects."""
        if step not in self._feeds:
            self._feeds[step] = self._feeds_of(step)
        feeds = self._feeds[step]
        own = (
            feeds.by_table.get(subject, [])
            if isinstance(subject, Location)
            else []
        )
        if subject in self._job.skipped_tables:
            return own
        return [*own, *feeds.of_all]

    def _feeds_of(self, step: Step) -> _Feeds:
        by_table: dict[Location, list[Location]] = defaultdict(list)
        for effect in CodeReading.of_all([step.reading, step.skipped]).effects:
            if effect.place and self.owners.get(effect.place) is step:
                by_table[effect.place] += effect.sources
        followed = {
            source for sources in by_table.values() for source in sources
        }
        of_all = [
            location
            for location in self._direct_reads(step)
            if location not in followed
            and self.owners.get(location) is not step
        ]
        return _Feeds(by_table, of_all)
