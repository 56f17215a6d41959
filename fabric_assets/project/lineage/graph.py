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
    """Of SQL, Copies and dataflows, where each effect names its maker and all of its sources."""
    for effect in reading.effects:
        if effect.place and effect.kind not in ("read", "drop", "maintain"):
            yield Flow(effect.place, effect.sources, effect.cell)


def flows_of_notebook(name: str, reading: CodeReading) -> Iterator[Flow]:
    """What a notebook reads, and cannot be followed into any table, counts for all of them."""
    files = [
        place for place in reading.places("overwrite", "append") if not place.is_table
    ]
    sources: dict[Location, list[Location]] = {
        place: [] for place in (*reading.writes, *files)
    }
    for effect in reading.effects:
        if effect.place in sources:
            sources[effect.place] += effect.sources
    followed = {source for own in sources.values() for source in own}
    others = [
        place for place in reading.places("read") if place not in {*followed, *sources}
    ]
    for target, own in sources.items():
        yield Flow(target, (*own, *others), f"notebook {name}")


def joined(flows: Iterable[Flow]) -> tuple[Flow, ...]:
    """One flow for each target and maker. A table is no source of itself."""
    sources: dict[tuple[Location, str], list[Location]] = defaultdict(list)
    for flow in flows:
        sources[flow.target, flow.maker] += (
            one for one in flow.sources if one != flow.target
        )
    return tuple(
        Flow(target, tuple(dict.fromkeys(own)), maker)
        for (target, maker), own in sources.items()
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

    def sources_of(self, place: Location) -> list[Location]:
        flows = self.into.get(place, ())
        return list(dict.fromkeys(source for flow in flows for source in flow.sources))

    def targets_of(self, place: Location) -> list[Location]:
        return list(dict.fromkeys(flow.target for flow in self.out_of.get(place, ())))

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
        for place in self._in_or_after_a_cycle():
            if any(place in group for group in groups):
                continue
            downstream = reachable(self.targets_of(place), self.targets_of)
            if place in downstream:
                groups.append(downstream & reachable([place], self.sources_of))
        return [sorted(group, key=str) for group in groups]

    def _in_or_after_a_cycle(self) -> list[Location]:
        """What is left once all that can be put in order is taken away."""
        order = TopologicalSorter(
            {place: self.sources_of(place) for place in self.into}
        )
        with suppress(CycleError):
            order.prepare()
        ordered: set[Location] = set()
        while ready := order.get_ready():
            order.done(*ready)
            ordered.update(ready)
        return [place for place in self.into if place not in ordered]


def reachable(
    start: Iterable[NodeT], neighbours: Callable[[NodeT], Iterable[NodeT]]
) -> set[NodeT]:
    """`start`, and all that can be reached from there."""
    seen = set(start)
    waiting = list(seen)
    while waiting:
        new = set(neighbours(waiting.pop())) - seen
        seen |= new
        waiting += new
    return seen


def without_cycles(edges: Iterable[tuple[NodeT, NodeT]]) -> list[tuple[NodeT, NodeT]]:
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
