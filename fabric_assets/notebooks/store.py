"""A notebook asset's table and records, and the version of what each day is made from."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import dagster as dg

from fabric_assets.config import Timing
from fabric_assets.dagster_internals import run_events
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.lakehouse.ledger import Ledger
from fabric_assets.lakehouse.replacing import record
from fabric_assets.lakehouse.tables import Table
from fabric_assets.publish.store import DayInput, Store

UpstreamInputs = Callable[[Sequence[str]], Mapping[str, DayInput]]


@dataclass(frozen=True, kw_only=True)
class NotebookStore(Store):
    """The table and the records of one notebook asset."""

    key: dg.AssetKey
    instance: dg.DagsterInstance
    # Whether Dagster's history must show that a table without an owner is this asset's.
    needs_proof: bool = False
    # Only a step has them.
    find_inputs: UpstreamInputs | None = field(default=None, compare=False)

    @classmethod
    def find(
        cls,
        lakehouse: Lakehouse,
        instance: dg.DagsterInstance,
        name: str,
        asset: dg.AssetSpec,
        timing: Timing,
    ) -> "NotebookStore":
        """Returns an asset's store, which may be under a name from an older format."""
        owner = asset.key.to_user_string()
        if timing.prefix:
            owner += f" ({timing.prefix})"
        is_daily = asset.partitions_def is not None
        schema, dot, bare = name.rpartition(".")
        is_local = lakehouse.spark_root.startswith("file:")
        if schema and lakehouse.tables == "Tables" and not is_local:
            raise SettingsError(
                f"{name} names a schema, and the lakehouse has no schemas.",
            )

        def store(prefix: str) -> NotebookStore:
            table = Table(
                lakehouse,
                schema + dot + prefix + bare,
                {},
                is_daily,
                timing.retention_days,
                owner,
            )
            return cls(
                lakehouse,
                [table],
                prefix,
                name,
                key=asset.key,
                instance=instance,
            )

        # Format 2 gave a notebook's table no prefix, and kept it with the sample data
        # if any.
        older = replace(store(""), needs_proof=bool(timing.prefix))
        older._move_out_of_sample(was_made_from_it=bool(asset.deps))
        if timing.prefix and older.tables[0].any_snapshot():
            with suppress(SettingsError):
                older.upgrade()
                if older.tables[0].snapshot():
                    return older
        return store(timing.named(""))

    def _move_out_of_sample(self, *, was_made_from_it: bool) -> None:
        [table] = self.tables
        sample = self.lakehouse.sample
        if not sample or not Path(sample.native_root, table.folder).is_dir():
            return
        has_records = any(
            root.walk(self.attempts.folder) for root in (sample, self.lakehouse)
        )
        if table.any_snapshot() or not has_records:
            return
        older = replace(
            self,
            lakehouse=sample,
            tables=[replace(table, lakehouse=sample)],
            needs_proof=False,
        )
        older.upgrade()
        state = older.state_of(older.tables[0]) if was_made_from_it else None
        if state:
            marked = {
                day: replace(entry, is_sample=True)
                for day, entry in state.ledger.items()
            }
            record(state, marked, {})
        # The table goes last, so that a move that was cut short is finished.
        for folder in (self.attempts.folder, table.folder):
            source = Path(sample.native_root, folder)
            target = Path(self.lakehouse.native_root, folder)
            if source.is_dir():
                target.parent.mkdir(parents=True, exist_ok=True)
                source.rename(target)

    def _published(self, table: Table, ledger: Ledger) -> bool:
        """Whether it was this asset that published a table of an older format.

        Assets of one name shared their records, so only Dagster's history tells them apart.
        """
        attempt = self._notebook_attempt(table, ledger)
        if attempt is None:
            return not (ledger or self.needs_proof)
        events = run_events(
            self.instance,
            attempt.run_id,
            dg.DagsterEventType.ASSET_MATERIALIZATION,
        )
        keys = {event.get_dagster_event().asset_key for event in events}
        return self.key in keys or not (keys or self.needs_proof)

    def inputs(self, days: Sequence[str]) -> Mapping[str, DayInput]:
        return (
            self.find_inputs(days) if self.find_inputs else super().inputs(days)
        )
