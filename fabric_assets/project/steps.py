"""The steps of a workspace's job, and the order among them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.activities import RunsDay
from fabric_assets.project.analysis.effects import FILLING, WIPING
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.graph import reachable
from fabric_assets.project.manifest import (
    ItemEntry,
    NotebookEntry,
    PipelineEntry,
)
from fabric_assets.project.settings import NotebookConfig

_LONGEST_NAME = 60  # in a folder's name, which file systems limit
_DIGEST_LENGTH = 8


@dataclass(eq=False, repr=False)
class Step:
    """One notebook, or one whole pipeline, with the values that the job gives it."""

    entry: NotebookEntry | PipelineEntry
    config: NotebookConfig
    arguments: Mapping[str, Any]
    reading: CodeReading
    code_version: str
    # Of a pipeline on this machine: what its skipped activities would do on Fabric.
    skipped: CodeReading = field(default_factory=CodeReading)
    # Of a pipeline: itself, and all the items that it runs.
    item_paths: Sequence[str] = ()
    # A pipeline that Fabric starts, and whose runs are only recorded.
    is_watched: bool = False
    is_setup: bool = False
    # It has no day of its own, yet a later day cannot make up for one.
    needs_each_day: bool = False
    # The steps that it waits for, each with the tables that it reads from that one.
    after: dict["Step", set[Location]] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Step({self.name!r})"

    @property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def record_key(self) -> str:
        return record_key_of(self.entry)

    @cached_property
    def takes_day(self) -> bool:
        return any(
            isinstance(value, RunsDay) for value in self.arguments.values()
        )

    @property
    def has_days(self) -> bool:
        """Whether it has a state for each day, and not just that of its last run."""
        return self.takes_day or self.needs_each_day

    @property
    def is_pipeline(self) -> bool:
        return isinstance(self.entry, PipelineEntry)

    @property
    def restores(self) -> bool:
        return self.config.on_failure == "restore"

    def arguments_on(self, day: str) -> dict[str, Any]:
        """Its arguments, with this day as the value of its day's parameter."""
        return {
            name: day if isinstance(value, RunsDay) else value
            for name, value in self.arguments.items()
        }


def record_key_of(entry: ItemEntry) -> str:
    """Names the folder of a notebook's attempts.

    It stays when the notebook is moved.
    """
    # It tells the item from another of the same name.
    distinction = ""
    if isinstance(entry, PipelineEntry):
        distinction = entry.type
    elif isinstance(entry, NotebookEntry) and entry.has_twin:
        distinction = entry.path
    return record_key(entry.name, entry.name, entry.logical_id, distinction)


def record_key(name: str, *identity: str) -> str:
    """A folder's name that shows `name`, and that differs for each `identity`."""
    plain = "".join(
        char if char.isascii() and char.isalnum() else "_" for char in name
    )
    digest = fingerprint(*identity)[:_DIGEST_LENGTH]
    return f"workspace-{plain[:_LONGEST_NAME]}-{digest}"


def upstream_of(step: Step) -> set[Step]:
    """The steps that must have run before this one, however far back."""
    return reachable(step.after, lambda earlier: earlier.after)


def followers_of(steps: Iterable[Step]) -> dict[Step, list[Step]]:
    followers = defaultdict(list)
    for step in steps:
        for earlier in step.after:
            followers[earlier].append(step)
    return followers


def in_running_order(steps: Sequence[Step]) -> list[Step]:
    """Sorts steps so that each comes after those that it waits for, and else as given."""
    positions = {step: position for position, step in enumerate(steps)}
    followers = followers_of(steps)
    still_needs = {step: len(step.after) for step in steps}
    ready = [positions[step] for step in steps if not step.after]
    ordered = []
    while ready:
        step = steps[heapq.heappop(ready)]
        ordered.append(step)
        for follower in followers[step]:
            still_needs[follower] -= 1
            if not still_needs[follower]:
                heapq.heappush(ready, positions[follower])
    return ordered


def mark_those_that_need_each_day(steps: Sequence[Step]) -> None:
    """Finds the steps that add to a table from one that each day replaces, as from staging.

    The steps between the day's own and such a step need each day too.
    """
    daily = reachable(
        [step for step in steps if step.takes_day],
        followers_of(steps).__getitem__,
    )

    def replacing_inputs(step: Step) -> list[Step]:
        return [
            earlier
            for earlier, tables in step.after.items()
            if earlier in daily
            and not tables.isdisjoint(earlier.reading.tables(*WIPING))
        ]

    adding = [
        step
        for step in daily
        if step.takes_day or step.reading.tables("append", "merge")
    ]
    for step in reachable(filter(replacing_inputs, adding), replacing_inputs):
        step.needs_each_day = True


def writers_by_table(
    steps: Iterable[Step],
    logs: Iterable[Location] = (),
) -> dict[Location, list[Step]]:
    writers = defaultdict(list)
    for step in steps:
        for table in step.reading.writes:
            writers[table].append(step)
    ignored = set(logs)
    return {
        table: its_writers
        for table, its_writers in writers.items()
        if table not in ignored
    }


def lineage_links(
    steps: Sequence[Step],
    logs: Iterable[Location],
) -> Iterator[tuple[Step, Step, Location]]:
    """Yields a writer, a reader and the table or file, wherever a step reads another's output.

    Two steps that both write a table are not linked by it, since that says nothing of
    their order.
    """
    writers = writers_by_table(steps, logs)
    files = [
        (location, step)
        for step in steps
        for location in step.reading.places(*FILLING)
        if not location.is_table
    ]
    for reader in steps:
        for location in reader.reading.places("read"):
            if location in reader.reading.writes:
                continue
            sources = writers.get(location) or [
                step for file, step in files if file.overlaps(location)
            ]
            yield from (
                (writer, reader, location)
                for writer in sources
                if writer is not reader
            )
