"""The lineage of a whole workspace: what each table is made from, and by which item."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.reading import CodeReading

NodeT = TypeVar("NodeT", bound=Hashable)


@dataclass(frozen=True)
class Flow:
    """One item fills one table, view or file."""

    target: Location
    sources: tuple[Location, ...]
    maker: str  # such as: procedure wh.dbo.load_orders, or: Copy Nightly/Load orders


def flows_of(reading: CodeReading) -> Iterator[Flow]:
    """Yields a flow for each write of SQL, a Copy or a dataflow.

    Their effects name their maker, and all of their sources.
    """
    for effect in reading.effects:
        if effect.place and effect.kind not in ("read", "drop", "maintain"):
            yield Flow(effect.place, effect.sources, effect.cell)


def flows_of_notebook(name: str, reading: CodeReading) -> Iterator[Flow]:
    """Yields a flow for each table and file that a notebook writes.

    A read that cannot be followed into any of them counts as a source of them all.
    """
    written = reading.places("overwrite", "append")
    files = [location for location in written if not location.is_table]
    sources: dict[Location, list[Location]] = {
        target: [] for target in (*reading.writes, *files)
    }
    for effect in reading.effects:
        if effect.place in sources:
            sources[effect.place] += effect.sources
    accounted_for = set(sources).union(*sources.values())
    other_reads = [
        read for read in reading.places("read") if read not in accounted_for
    ]
    for target, own_sources in sources.items():
        yield Flow(target, (*own_sources, *other_reads), f"notebook {name}")


def joined(flows: Iterable[Flow]) -> tuple[Flow, ...]:
    """One flow for each target and maker. A table is no source of itself."""
    sources: dict[tuple[Location, str], list[Location]] = defaultdict(list)
    for flow in flows:
        sources[flow.target, flow.maker] += (
            source for source in flow.sources if source != flow.target
        )
    return tuple(
        Flow(target, tuple(dict.fromkeys(all_sources)), maker)
        for (target, maker), all_sources in sources.items()
    )


class Lineage:
    """Looks up the flows into and out of a place.

    Example:
        lineage = Lineage(manifest.flows)
        [str(source) for source in lineage.sources_of(manifest.table("gold.dbo.revenue"))]
    """

    def __init__(self, flows: Iterable[Flow]) -> None:
        self.into: dict[Location, list[Flow]] = defaultdict(list)
        self.out_of: dict[Location, list[Flow]] = defaultdict(list)
        for flow in flows:
            self.into[flow.target].append(flow)
            for source in flow.sources:
                self.out_of[source].append(flow)

    def sources_of(self, location: Location) -> list[Location]:
        flows = self.into.get(location, ())
        return list(
            dict.fromkeys(source for flow in flows for source in flow.sources),
        )

    def targets_of(self, location: Location) -> list[Location]:
        return list(
            dict.fromkeys(
                flow.target for flow in self.out_of.get(location, ())
            ),
        )

    def edges(self) -> dict[tuple[Location, Location], list[str]]:
        """Each pair of an upstream and a downstream table or view, with the items that make it."""
        makers = defaultdict(list)
        for target, flows in self.into.items():
            for flow in flows:
                for source in flow.sources:
                    if source.is_table and target.is_table:
                        makers[source, target].append(flow.maker)
        return dict(makers)

    def cycles(self) -> list[list[Location]]:
        """Each group of places that are all made from each other."""
        groups: list[set[Location]] = []
        for location in self._in_or_after_a_cycle():
            if any(location in group for group in groups):
                continue
            downstream = reachable(self.targets_of(location), self.targets_of)
            if location in downstream:
                groups.append(
                    downstream & reachable([location], self.sources_of),
                )
        return [sorted(group, key=str) for group in groups]

    def _in_or_after_a_cycle(self) -> list[Location]:
        """The tables in a cycle or downstream of one, which a topological sort leaves over."""
        order = TopologicalSorter(
            {location: self.sources_of(location) for location in self.into},
        )
        with suppress(CycleError):
            order.prepare()
        ordered: set[Location] = set()
        while ready := order.get_ready():
            order.done(*ready)
            ordered.update(ready)
        return [location for location in self.into if location not in ordered]


def reachable(
    start: Iterable[NodeT],
    neighbours: Callable[[NodeT], Iterable[NodeT]],
) -> set[NodeT]:
    """`start`, and all that can be reached from there."""
    seen = set(start)
    waiting = list(seen)
    while waiting:
        new = set(neighbours(waiting.pop())) - seen
        seen |= new
        waiting += new
    return seen


def without_cycles(
    edges: Iterable[tuple[NodeT, NodeT]],
) -> list[tuple[NodeT, NodeT]]:
    """Keeps each (upstream, downstream) edge unless it would close a cycle with earlier ones.

    Example:
        without_cycles([("view", "table"), ("table", "view")]) == [("view", "table")]
    """
    kept = []
    downstream: dict[NodeT, list[NodeT]] = defaultdict(list)
    for source, target in dict.fromkeys(edges):
        if source not in reachable([target], downstream.__getitem__):
            kept.append((source, target))
            downstream[source].append(target)
    return kept
