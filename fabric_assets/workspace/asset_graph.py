"""Which assets a workspace has, and which depends on which.

It knows nothing of Dagster.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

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
        self._feeds: dict[
            Step, tuple[dict[Location, list[Location]], list[Location]]
        ] = {}
        self._copying = {
            place: self._pipelines_copying_to(place) for place in job.inputs
        }
        self.items: dict[str, ItemEntry] = {item.path: item for item in self._items()}
        self.assets: dict[Asset, None] = dict.fromkeys(self._assets())

        edges = [
            *self._edges_among_steps(),
            *sorted(self._other_edges(), key=self._cutting_order),
        ]
        edges = [(source, target) for source, target in edges if source != target]
        self.upstream: dict[Asset, list[Asset]] = {asset: [] for asset in self.assets}
        for source, target in without_cycles(edges):
            self.upstream[target].append(source)
        self.cut: dict[Asset, list[Asset]] = defaultdict(list)
        for source, target in dict.fromkeys(edges):
            if source not in self.upstream[target]:
                self.cut[target].append(source)

    def upstream_first(self) -> Iterable[Asset]:
        return TopologicalSorter(self.upstream).static_order()

    def _pipelines_copying_to(self, place: Location) -> list[ItemEntry]:
        return [
            pipeline
            for pipeline in self._job.manifest.pipelines
            if any(map(place.overlaps, pipeline.copies_to))
            and pipeline.name not in self._job.pipelines
            and place not in self.owners
        ]

    def _items(self) -> Iterator[ItemEntry]:
        yield from self._job.run_first
        for pipelines in self._copying.values():
            yield from pipelines
        yield from (model for model in self._job.manifest.models if model.tables)

    def _assets(self) -> Iterator[Asset]:
        job = self._job
        yield from (item.path for item in job.run_first)
        yield from job.inputs
        yield from self.owners
        yield from sorted(job.logs, key=str)
        yield from self.items
        yield from (table.place for table in job.manifest.tables)

    def _edges_among_steps(self) -> Iterator[Edge]:
        """These decide the order of a run, so none of them is ever cut."""
        job = self._job
        for subject, step in self.owners.items():
            sources = self._sources(step, subject)
            for earlier, tables in step.after.items():
                owned = [table for table in tables if job.owners.get(table) is earlier]
                waited_for: Iterable[Subject] = self.subjects[earlier]
                if owned:
                    # A table that it reads only through a view is no source of any
                    # subject.
                    direct = self._direct_reads(step)
                    waited_for = [
                        t
                        for t in sorted(owned, key=str)
                        if t in sources or t not in direct
                    ]
                yield from ((asset, subject) for asset in waited_for)
            for item, waiting in job.run_first.items():
                if step in waiting:
                    yield item.path, subject

    def _other_edges(self) -> Iterator[Edge]:
        for asset in self.assets:
            if isinstance(asset, str):
                item = self.items[asset]
                tables = item.tables if isinstance(item, ModelEntry) else ()
                yield from ((table, asset) for table in tables)
            elif step := self.owners.get(asset):
                # A table of another step is waited for, or else it comes from an
                # earlier run.
                sources = (s for s in self._sources(step, asset) if s in self.assets)
                yield from (
                    (s, asset) for s in sources if self.owners.get(s, step) is step
                )
            elif isinstance(asset, Location):
                yield from (
                    (pipeline.path, asset) for pipeline in self._copying.get(asset, ())
                )
                if asset not in self._job.logs:
                    sources = (
                        s for s in self._lineage.sources_of(asset) if s in self.assets
                    )
                    yield from ((source, asset) for source in sources)

    def _cutting_order(self, edge: Edge) -> int:
        """The last edge of a cycle is cut.

        That is best one from a table back into a view.
        """
        source, target = edge
        if isinstance(target, Location) and self._job.manifest.is_view(target):
            return 2
        if source in self.owners and target in self.owners:
            return 0
        return 1

    def _direct_reads(self, step: Step) -> dict[Location, None]:
        effects = (
            e for e in step.reading.effects if e.kind == "read" and not e.is_indirect
        )
        return dict.fromkeys(effect.place for effect in effects if effect.place)

    def _sources(self, step: Step, subject: Subject) -> list[Location]:
        """What feeds a step's table.

        A read that feeds none of its tables counts for them all.
        """
        if step not in self._feeds:
            self._feeds[step] = self._feeds_of(step)
        by_table, of_all = self._feeds[step]
        own = by_table.get(subject, []) if isinstance(subject, Location) else []
        return own if subject in self._job.skipped_tables else [*own, *of_all]

    def _feeds_of(
        self, step: Step
    ) -> tuple[dict[Location, list[Location]], list[Location]]:
        by_table: dict[Location, list[Location]] = defaultdict(list)
        for effect in CodeReading.of_all([step.reading, step.skipped]).effects:
            if effect.place and self.owners.get(effect.place) is step:
                by_table[effect.place] += effect.sources
        followed = {source for sources in by_table.values() for source in sources}
        of_all = [
            place
            for place in self._direct_reads(step)
            if place not in followed and self.owners.get(place) is not step
        ]
        return by_table, of_all
