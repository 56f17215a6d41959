"""The sales tables: their names, their columns, and what their ledgers record of each day."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

from fabric_assets.lakehouse.days import DAY

if TYPE_CHECKING:
    from fabric_assets.lakehouse.ledger import Entry

RAW = "raw_sales"
AGGREGATED = "aggregated_sales"
BREAKDOWN = "sales_breakdown"
USUAL_CHECK = "like_recent_days"
# On raw_sales: JSON that renames those of our columns whose names a file's column had
# first.
NAMES_PROPERTY = "fabric-assets.names"


RAW_SALES = {
    "batch_date": ("date", "The partition: the day whose input held the row."),
    "order_date": ("date", "The sale's own date, in SALES_TIMEZONE."),
    "amount": ("decimal(18,6)", "Refunds are negative."),
    "order_id": (
        "string",
        "From SALES_ORDER_ID_COLUMN, or a column of this name.",
    ),
    "source_file": (
        "string",
        "The file's path below the fixed folders of SALES_INPUT.",
    ),
    "sale_time": ("timestamp", "UTC. Null if the file has no time of day."),
    "sale_units": (
        "decimal(18,6)",
        "From SALES_QUANTITY_COLUMN; null without it.",
    ),
    "sale_currency": (
        "string",
        "An ISO code, or the sign as written; null if the file has none.",
    ),
}
AGGREGATED_SALES = {
    "batch_date": (
        "date",
        "The partition: the day whose input held the sales.",
    ),
    "date": ("date", "The sales' own date. Sum by this column."),
    "total_amount": ("decimal(28,6)", "The sum of the amounts."),
    "orders": (
        "long",
        "Rows, or distinct ids when SALES_ORDER_ID_COLUMN is set.",
    ),
    "currency": (
        "string",
        "With SALES_CURRENCIES, each has a row. Never sum across them.",
    ),
}


def sales_breakdown(groups: Sequence[str]) -> dict[str, tuple[str, str]]:
    return {
        "batch_date": AGGREGATED_SALES["batch_date"],
        "date": AGGREGATED_SALES["date"],
        **dict.fromkeys(
            groups,
            ("string", "From SALES_GROUP_BY. Null where the file's is blank."),
        ),
        "currency": AGGREGATED_SALES["currency"],
        "total_amount": (
            "decimal(28,6)",
            "The sum of the amounts, refunds included.",
        ),
        "refunds": ("decimal(28,6)", "The sum of the negative amounts."),
        "units": (
            "decimal(28,6)",
            "The sum of the quantities; null without a quantity column.",
        ),
        "orders": (
            "long",
            "An order with lines in several groups counts in each of them.",
        ),
    }


class _Facts(BaseModel, frozen=True):
    @classmethod
    def of(cls, entry: "Entry") -> Self:
        return cls.model_validate(entry.facts)

    def recorded_in(self, entry: "Entry") -> "Entry":
        """The entry, with the facts that were given here in the place of its own."""
        given = self.model_dump(mode="json", exclude_unset=True)
        return replace(entry, facts={**entry.facts, **given})


class RawFacts(_Facts, frozen=True):
    """What the ledger of raw_sales records of a day. None is unknown."""

    cut: str | None = None  # the rule by which rows fell into days
    absent: bool = False  # the input had nothing for the day
    sources: list[str] = []  # the files that gave rows
    idle_sources: list[str] | None = None  # the daily files that gave none
    rejected: int | None = None
    filtered: int | None = None
    totals: dict[str, Decimal] = {}  # by currency
    currencies: list[str] = []
    late_dates: list[str] = []  # the other dates that its rows have
    erased: bool = False  # an erasure has blanked some of its rows
    # Of a restored day: digests of the rows that it undid, of all their columns and of
    # ours alone.
    undone: tuple[str, str] | None = None
    # Of an export of many days: the day's first sale, and the last date with its count
    # of rows.
    first_time: str | None = None
    export_end: tuple[str, int] | None = None


class Counting(_Facts, frozen=True):
    """How a day of a derived table was summed, as that table's ledger records it."""

    by_order_id: bool = False
    by_currency: bool = False
    groups: tuple[str, ...] = ()

    @property
    def keys(self) -> list[str]:
        return [
            DAY,
            "date",
            *self.groups,
            *(["currency"] if self.by_currency else []),
        ]
