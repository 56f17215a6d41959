"""The state of what a notebook asset depends on, day by day."""

from collections.abc import Mapping, Sequence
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
        self._found = [
            (dep, {day: self._needed(dep, day) for day in days})
            for dep in self._asset.deps
        ]
        self._upstream = [
            self._read(dep.asset_key, needed) for dep, needed in self._found
        ]

    @property
    def are_sample(self) -> bool:
        """Also before the sample feed has run, or if an earlier format left its days
        unmarked.
        """
        specs = (
            upstream_spec(self._context, upstream.key) for upstream in self._upstream
        )
        return any(upstream.sample for upstream in self._upstream) or any(
            sample_runs.ASSET_TAG in spec.tags for spec in specs
        )

    def inputs(self, own_version: str, days: Sequence[str]) -> dict[str, DayInput]:
        """`own_version` is that of the notebook's code and parameters."""
        return {day: self._input(day, own_version) for day in days}

    def _input(self, day: str, own_version: str | None) -> DayInput:
        versions = []
        faults = []
        for (_, needed), upstream in zip(self._found, self._upstream, strict=True):
            partitions = needed.get(day)
            if partitions is None:
                partitions = sorted({*upstream.versions, *upstream.red})
            versions.append(
                [upstream.versions.get(partition) for partition in partitions]
            )
            if red := sorted(set(upstream.red).intersection(partitions)):
                faults.append(
                    f"{upstream.key.to_user_string()} failed for {name_days(red)}."
                )
            if not self._uses_sample and (
                made_up := set(upstream.sample).intersection(partitions)
            ):
                name = upstream.key.to_user_string()
                faults.append(
                    f"{name} holds sample data for {name_days(sorted(made_up))}."
                )
        return DayInput(
            fingerprint(own_version, versions),
            missing=" ".join([*faults, "Mend that first."]) if faults else None,
            is_tracked=bool(versions)
            and all(found and all(found) for found in versions),
        )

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
        self, key: dg.AssetKey, needed: Mapping[str, list[str] | None]
    ) -> _Upstream:
        """Our own tables say how they stand, even after a run that Dagster did not see."""
        spec = upstream_spec(self._context, key)
        instance = self._context.instance
        wanted = {p for found in needed.values() for p in found or ()}
        partitions = None if None in needed.values() else sorted(wanted)
        if (dataset := Dataset.of(spec.metadata)) and key != dataset.status_asset:
            store = dataset.find_store(self._lakehouse, instance)
            store.upgrade()
            if found := _of_our_table(
                key, store, list(dataset.assets.values()).index(key), partitions
            ):
                return found
        days: list[str | None] = [None]
        red = []
        if spec.partitions_def:
            known = spec.partitions_def.get_partition_keys(
                dynamic_partitions_store=instance
            )
            names = list(known if partitions is None else partitions)
            shown = (
                instance.get_status_by_partition(key, names, spec.partitions_def) or {}
            )
            red = [
                name
                for name, status in shown.items()
                if status and status.name == "FAILED"
            ]
            days = list(names)
        latest = latest_materialisations(instance, key, days)
        return _Upstream(
            key, {day or NO_DAY: r.storage_id for day, r in latest.items()}, red
        )


def _of_our_table(
    key: dg.AssetKey, store: Store, position: int, days: list[str] | None
) -> _Upstream | None:
    """None if this lakehouse knows nothing of these days."""
    table = store.tables[position]
    held = store.published_days()
    ledger = held.ledgers[table.name]
    states = store.states(sorted(store.attempts.days()) if days is None else days)
    red = [day for day, state in states.items() if state.has_failed]
    # Another tool's edits cannot be told from one another, so they make the version
    # unknown.
    versions = {
        day: None if entry.edited else [entry.attempt, entry.digest]
        for day, entry in ledger.items()
        if days is None or day in states
    }
    sample = [day for day, entry in held.source.items() if entry.is_sample]
    return _Upstream(key, versions, red, sample) if versions or red or sample else None
