"""One feed's tables, records and input in a lakehouse."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.files import SAMPLE, Lakehouse
from fabric_assets.lakehouse.ledger import read_state
from fabric_assets.lakehouse.tables import Table
from fabric_assets.publish.store import DayInput, Store
from fabric_assets.sales.config import FeedConfig
from fabric_assets.sales.inputs.files import find_inputs, input_pattern
from fabric_assets.sales.job.names import key
from fabric_assets.sales.stored_rows import RawRows
from fabric_assets.sales.tables import (
    AGGREGATED,
    AGGREGATED_SALES,
    BREAKDOWN,
    RAW,
    RAW_SALES,
    sales_breakdown,
)


@dataclass(frozen=True, kw_only=True)
class Feed(Store):
    settings: FeedConfig
    breakdown: Table  # one of `tables` only while SALES_GROUP_BY is set

    @classmethod
    def of(
        cls,
        settings: FeedConfig,
        lakehouse: Lakehouse,
        owners: Mapping[str, str] = {},
    ) -> "Feed":
        """Call `upgrade` before reading what is published.

        `owners` are asset keys, by table.
        """
        if settings.uses_sample:
            lakehouse = Lakehouse.in_folder(Path(lakehouse.native_root, SAMPLE))

        def table(name: str, columns: Mapping[str, tuple[str, str]]) -> Table:
            return Table(
                lakehouse,
                settings.named(name),
                {column: kind for column, (kind, _) in columns.items()},
                partitioned=name == RAW,
                retention_days=settings.retention_days,
                owner=owners.get(settings.named(name), settings.named(name)),
                if_foreign="Set SALES_PREFIX to use other table names.",
            )

        breakdown = table(BREAKDOWN, sales_breakdown(settings.groups))
        return cls(
            lakehouse,
            # aggregated_sales commits last, so a day is not published while any table
            # lacks it.
            [
                table(RAW, RAW_SALES),
                *([breakdown] if settings.groups else []),
                table(AGGREGATED, AGGREGATED_SALES),
            ],
            prefix=settings.named(""),
            settings_version=fingerprint(settings.meaning()),
            settings=settings,
            breakdown=breakdown,
        )

    @property
    def raw(self) -> Table:
        return self.tables[0]

    @property
    def aggregated(self) -> Table:
        return self.tables[-1]

    @property
    def rows_version(self) -> str:
        """Of the settings that shape a day's rows.

        Days published under others may be stale.
        """
        return fingerprint(self.settings.meaning(of_rows_only=True))

    @property
    def cut(self) -> str:
        """The rule by which rows fall into days."""
        settings = self.settings
        if input_pattern(settings).is_daily:
            return f"daily files, offset {settings.file_day_offset}"
        return f"{key(settings.date_column)} in {settings.timezone}"

    def upgrade(self, *, take_over: bool = False) -> None:
        from fabric_assets.sales.migration import (
            upgrade_records,
            upgrade_tables,
        )

        upgrade_records(self.attempts)
        upgrade_tables(self)
        super().upgrade(take_over=take_over)

    def inputs(self, days: Sequence[str]) -> Mapping[str, DayInput]:
        return find_inputs(self.settings, self.lakehouse, days).days

    def raw_rows(self) -> "RawRows":
        return RawRows(read_state(self.raw, self.raw.ensure()))
