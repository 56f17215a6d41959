"""What Dagster asks of the sales notebook and what it answers, as JSON. Days are ISO text."""

import json
from dataclasses import dataclass, field
from typing import Literal

Task = Literal["load", "preview"]

# The guards that SALES_ALLOW can waive.
REPEATED_ROWS = "repeated_rows"
TOTAL_ROWS = "total_rows"
SHARED_ORDER_IDS = "shared_order_ids"
ALL_ROWS_REMOVED = "all_rows_removed"
UNSIGNED_AMOUNTS = "unsigned_amounts"
PARTIAL_REPLIES = "partial_replies"


@dataclass(frozen=True)
class Rules:
    """The settings that decide what a file means."""

    date_column: str = "order_date"
    # Multiplied.
    amount_columns: list[str] = field(default_factory=lambda: ["amount"])
    # Together they name an order.
    order_id_columns: list[str] = field(default_factory=list)
    # unset: any of the usual names; "none": no column.
    currency_column: str | None = None
    # ISO codes that may mix.
    currencies: list[str] = field(default_factory=list)
    filter: str | None = None
    keep_columns: list[str] | None = None
    columns: list[str] | None = None
    date_format: str | None = None
    decimal_mark: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    # unset: UTC, in which no offset may move a sale's date.
    timezone: str | None = None
    # "order", "line", or unset: as "line", unless plainly wrong.
    amount_per: str | None = None
    # snake_case names, for the breakdown.
    group_by: list[str] = field(default_factory=list)
    # New columns, as Spark SQL.
    derived: dict[str, str] = field(default_factory=dict)
    # Of other languages than English, in lower case. Months have their numbers.
    month_names: dict[str, int] = field(default_factory=dict)
    weekday_names: list[str] = field(default_factory=list)
    # With their codes or signs.
    currency_names: dict[str, str] = field(default_factory=dict)
    max_rejected: float = 0
    max_off_day: float = 0.1
    allow: list[str] = field(default_factory=list)  # the guards that are waived

    def __hash__(self) -> int:  # for caches
        return hash((self.date_format, self.timezone))

    @property
    def sql(self) -> str:
        return " ".join(filter(None, [self.filter, *self.derived.values()]))

    @property
    def has_sql(self) -> bool:
        return bool(self.filter or self.derived)

    @property
    def needs_spark(self) -> bool:
        return self.has_sql or self.amount_per == "order"


@dataclass(frozen=True)
class InputFile:
    uri: str
    name: str
    size: int
    day: str | None = None  # None for a file of many days
    # Of folders such as `order_date=2026-08-13`, or a Delta table's partitions.
    folder_values: dict[str, str | None] = field(
        default_factory=dict,
        hash=False,
    )
    # Of a Delta table's file: each column's name by its stored one, and the rows that
    # are deleted.
    column_names: dict[str, str] = field(default_factory=dict, hash=False)
    # A bit for each row, zlib-compressed, as base64.
    deleted_rows: str | None = None


@dataclass(frozen=True)
class Request:
    task: Task
    rules: Rules
    days: list[str]  # empty in a preview of many-day files: every day found
    files: list[InputFile]
    raw_uri: str
    totals_uri: str | None  # None when only raw_sales is wanted
    rejects_uri: str
    # Only settle day against month.
    siblings: list[InputFile] = field(default_factory=list)
    sample: float | None = None
    # At most, of a day, for the rules that compare rows.
    evidence_rows: int = 500_000
    piece_bytes: int = 16 << 20  # how much of a file a task holds at once
    # Our columns that go by another name, in a table where a file's column had the name
    # first.
    own_names: dict[str, str] = field(default_factory=dict)
    # Of other tools' columns there.
    reserved_names: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, text: str) -> "Request":
        fields = json.loads(text)
        fields["rules"] = Rules(**fields["rules"])
        for key in ("files", "siblings"):
            fields[key] = [InputFile(**file) for file in fields[key]]
        return cls(**fields)


@dataclass(frozen=True)
class BadCell:
    """Where a fault is. `value` is all that may be shown of the row."""

    file: str
    line: int | None = None
    column: str | None = None
    value: str | None = None


@dataclass(frozen=True)
class Problem:
    """Why a day fails. It reaches logs and alerts, so it never holds a whole row."""

    message: str
    cells: list[BadCell] = field(default_factory=list)


class Refusal(Exception):
    """A file cannot be read without guessing.

    The message is to follow the file's name.
    """

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class DayResult:
    problem: Problem | None = None
    covered: bool = True  # False when no row of a many-day input has this date
    rows: int = 0
    filtered: int = 0  # with any notes and totals below the last sale
    rejected: int = 0
    undated_rejects: int = 0  # in a many-day input, these belong to no one day
    sources: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)


@dataclass
class FileReport:
    layout: dict[str, str] = field(default_factory=dict)
    problem: Problem | None = None
    rows: int = 0
    filtered: int = 0
    rejected: int = 0
    first_date: str | None = None
    last_date: str | None = None
    # Whole rows, in a preview only.
    reject_samples: list[str] = field(default_factory=list)


@dataclass
class Result:
    """Written last. `execution` names the folders that hold the files it wrote."""

    parameters: dict[str, str]
    execution: str
    days: dict[str, DayResult] = field(default_factory=dict)
    files: dict[str, FileReport] = field(default_factory=dict)
    # many-day input: accepted rows.
    rows_by_date: dict[str, int] = field(default_factory=dict)
    # Preview: date, currency, total and orders.
    totals: list[tuple[str, str | None, str, int]] = field(default_factory=list)
    # A fault of the input or settings that fails every day.
    problem: Problem | None = None
    error: str | None = None  # any other fault, in one line
    traceback: str | None = None
