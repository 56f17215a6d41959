"""What Dagster asks of the sales notebook and what it answers, as JSON. Days are ISO text."""

import json
from dataclasses import dataclass, field
from typing import Literal

Task = Literal["load", "aggregate", "preview"]


@dataclass(frozen=True)
class Rules:
    """The settings that decide what a file means."""

    date_column: str = "order_date"
    amount_columns: list[str] = field(default_factory=lambda: ["amount"])  # multiplied
    order_id_column: str | None = None
    currency_column: str | None = None  # unset: any of the usual names; "none": no column
    filter: str | None = None
    keep_columns: list[str] | None = None
    columns: list[str] | None = None
    date_format: str | None = None
    decimal_mark: str | None = None
    encoding: str = "utf-8"
    timezone: str = "UTC"
    max_rejected: float = 0
    max_off_day: float = 0.1


@dataclass(frozen=True)
class InputFile:
    uri: str
    name: str  # for a published raw file: the attempt that wrote it
    size: int
    day: str | None = None  # None for a file of many days


@dataclass(frozen=True)
class Request:
    task: Task
    rules: Rules
    days: list[str]  # empty in a preview of many-day files: every day found
    files: list[InputFile]
    today: str
    raw_uri: str
    aggregated_uri: str | None  # None when only raw_sales is wanted
    rejects_uri: str
    siblings: list[InputFile] = field(default_factory=list)  # only settle day against month
    force: bool = False
    sample: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Request":
        fields = json.loads(text)
        fields["rules"] = Rules(**fields["rules"])
        for key in ("files", "siblings"):
            fields[key] = [InputFile(**file) for file in fields[key]]
        return cls(**fields)


@dataclass(frozen=True)
class Problem:
    """Why a day fails. Whole rows go in `rows`, never in `message`, which reaches alerts."""

    message: str
    rows: list[str] = field(default_factory=list)


class Refusal(Exception):
    """A file cannot be read without guessing."""

    def __init__(self, message: str, rows: list[str] | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(message, rows or [])


@dataclass
class DayResult:
    problem: Problem | None = None
    covered: bool = True  # False when no file of a many-day input spans the day
    rows: int = 0
    filtered: int = 0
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
    reject_samples: list[str] = field(default_factory=list)


@dataclass
class Result:
    """Written last. `attempt` names the folders that hold this execution's files."""

    parameters: dict[str, str]
    attempt: str
    days: dict[str, DayResult] = field(default_factory=dict)
    files: dict[str, FileReport] = field(default_factory=dict)
    totals: dict[str, tuple[str, int]] = field(default_factory=dict)  # preview: amount, orders
    problem: Problem | None = None  # a fault of the input or settings that fails every day
    error: str | None = None  # any other fault, in one line
    traceback: str | None = None
