"""The state of what a notebook asset depends on, day by day."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import dagster as dg

from fabric_assets.dagster_internals import (
    latest_materialisations,
    upstream_partitions,
    upstream_spec,
)
from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.days import NO_DAY, name_days
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.publish.store import DayInput, Store
from fabric_assets.steps import sample_runs
from fabric_assets.steps.dataset import Dataset


@dataclass(frozen=True)
class _Upstream:
    """One dependency. Each mapping is by its own partition."""

    key: dg.AssetKey
    versions: Mapping[str, object]
    red: Sequence[str]
    sample: Sequence[str] = ()  # made from sample data


class Dependencies:
    """What a notebook asset depends on, as it stood when the step began."""

    def __init__(
        self,
        context: dg.AssetExecutionContext,
        lakehouse: Lakehouse,
        days: Sequence[str],
        *,
        uses_sample: bool,
    ) -> None:
        self._uses_sample = uses_sample
        self._context = context
        self._lakehouse = lakehouse
        [self._asset] = context.assets_def.specs
        # For each dependency: the partitions that each day needs, and its state.
        self._needs = [
            self._needed_by_day(dep, days) for dep in self._asset.deps
        ]
        self._upstream = [
            self._read(dep.asset_key, needed)
            for dep, needed in zip(self._asset.deps, self._needs, strict=True)
        ]

    @property
    def are_sample(self) -> bool:
        """Whether any dependency is made from sample data.

        The asset's tag tells so even before the sample feed has run, or if an earlier
        format left its days unmarked.
        """
        if any(upstream.sample for upstream in self._upstream):
            return True
        for upstream in self._upstream:
            spec = upstream_spec(self._context, upstream.key)
            if sample_runs.ASSET_TAG in spec.tags:
                return True
        return False

    def inputs(
        self,
        own_version: str,
        days: Sequence[str],
    ) -> dict[str, DayInput]:
        """Returns each day's input: its version, and why it cannot be used, if so.

        `own_version` is that of the notebook's code and parameters.
        """
        return {day: self._input(day, own_version) for day in days}

    def _input(self, day: str, own_version: str | None) -> DayInput:
        versions = []
        faults = []
        for needed, upstream in zip(self._needs, self._upstream, strict=True):
            partitions = needed.get(day)
            if partitions is None:
                partitions = sorted({*upstream.versions, *upstream.red})
            versions.append(
                [upstream.versions.get(name) for name in partitions],
            )
            faults += self._faults(upstream, partitions)
        missing = None
        if faults:
            missing = " ".join([*faults, "Mend that first."])
        all_are_known = all(of_one and all(of_one) for of_one in versions)
        return DayInput(
            fingerprint(own_version, versions),
            missing=missing,
            is_tracked=bool(versions) and all_are_known,
        )

    def _faults(self, upstream: _Upstream, partitions: list[str]) -> list[str]:
        """Says why these partitions of a dependency must not be built on."""
        name = upstream.key.to_user_string()
        faults = []
        failed = set(upstream.red).intersection(partitions)
        if failed:
            faults.append(f"{name} failed for {name_days(sorted(failed))}.")
        made_up = set(upstream.sample).intersection(partitions)
        if made_up and not self._uses_sample:
            faults.append(
                f"{name} holds sample data for {name_days(sorted(made_up))}.",
            )
        return faults

    def _needed_by_day(
        self,
        dep: dg.AssetDep,
        days: Sequence[str],
    ) -> dict[str, list[str] | None]:
        return {day: self._needed(dep, day) for day in days}

    def _needed(self, dep: dg.AssetDep, day: str) -> list[str] | None:
        """The dependency's partitions that the day is made from.

        None stands for all.
        """
        theirs = upstream_spec(self._context, dep.asset_key).partitions_def
        ours = self._asset.partitions_def
        if theirs is None or ours is None:
            return None
        return upstream_partitions(self._context, dep.asset_key, day)

    def _read(
        self,
        key: dg.AssetKey,
        needed: Mapping[str, list[str] | None],
    ) -> _Upstream:
        """Reads the state of a dependency.

        Our own tables say how they stand, even after a run that Dagster did not see.
        """
        spec = upstream_spec(self._context, key)
        partitions = _union(needed.values())
        dataset = Dataset.of(spec.metadata)
        if dataset and key != dataset.status_asset:
            store = dataset.find_store(self._lakehouse, self._context.instance)
            store.upgrade()
            position = list(dataset.assets.values()).index(key)
            upstream = _of_our_table(key, store, position, partitions)
            if upstream:
                return upstream
        return self._read_from_dagster(key, spec.partitions_def, partitions)

    def _read_from_dagster(
        self,
        key: dg.AssetKey,
        partitions_def: dg.PartitionsDefinition[str] | None,
        partitions: list[str] | None,
    ) -> _Upstream:
        instance = self._context.instance
        days: list[str | None] = [None]
        red = []
        if partitions_def:
            known = partitions_def.get_partition_keys(
                dynamic_partitions_store=instance,
            )
            names = list(known if partitions is None else partitions)
            statuses = (
                instance.get_status_by_partition(key, names, partitions_def)
                or {}
            )
            for name, status in statuses.items():
                if status and status.name == "FAILED":
                    red.append(name)
            days = list(names)
        latest = latest_materialisations(instance, key, days)
        versions = {
            day or NO_DAY: record.storage_id for day, record in latest.items()
        }
        return _Upstream(key, versions, red)


def _union(needs: Iterable[list[str] | None]) -> list[str] | None:
    """Returns the partitions that any day needs. None stands for all."""
    union = set()
    for partitions in needs:
        if partitions is None:
            return None
        union.update(partitions)
    return sorted(union)


def _of_our_table(
    key: dg.AssetKey,
    store: Store,
    position: int,
    days: list[str] | None,
) -> _Upstream | None:
    """Reads a table's state, or returns None if this lakehouse knows nothing of it."""
    table = store.tables[position]
    published = store.published_days()
    ledger = published.ledgers[table.name]
    states = store.states(
        sorted(store.attempts.days()) if days is None else days,
    )
    red = [day for day, state in states.items() if state.has_failed]
    versions = {}
    for day, entry in ledger.items():
        if days is None or day in states:
            # Another tool's edits cannot be told apart, so the version is unknown.
            versions[day] = (
                None if entry.edited else [entry.attempt, entry.digest]
            )
    sample = [day for day, entry in published.source.items() if entry.is_sample]
    if not (versions or red or sample):
        return None
    return _Upstream(key, versions, red, sample)
