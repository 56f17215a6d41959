"""What a day is on its way through write, audit and publish, and how it can end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from fabric_assets.checks.validation import Violation
from fabric_assets.errors import FailureKind
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.publish.attempts import Figures


@dataclass(frozen=True)
class Audit:
    """What the audit found in one table's rows of one day."""

    violation: Violation | None = None
    rows: int = 0
    preview: pl.DataFrame | None = None
    warning: str | None = None  # from checks that only warn


Audits = Mapping[str, Audit]  # by table name


@dataclass(frozen=True)
class Draft:
    """A day that is written, and not live."""

    contents: Mapping[str, Content]  # by table name
    figures: Figures = field(default_factory=Figures)
    audits: Audits = field(default_factory=dict)


@dataclass(frozen=True)
class Published(Draft):
    """A draft that every table has committed."""


@dataclass(frozen=True)
class Kept:
    """The day is published already, and rightly stays as it is."""

    reason: str


@dataclass(frozen=True)
class Failed:
    """Nothing of the day went live; it keeps what it had."""

    kind: FailureKind
    message: str
    figures: Figures = field(default_factory=Figures)
    audits: Audits = field(default_factory=dict)
    # Where the bad values are; never whole rows.
    cells: Sequence[Mapping[str, object]] = ()


@dataclass(frozen=True)
class Undecided:
    """A check that had too little to go on, and so gives no warning."""

    reason: str


Verdict = str | Undecided | None  # a text is a warning, and None a pass
Warnings = Mapping[str, Mapping[str, Verdict]]  # by day and check name
DayOutcome = Published | Kept | Failed
# Each day, as far as it has come.
Progress = Mapping[str, Draft | Kept | Failed]


def drafts_of(days: Progress) -> dict[str, Draft]:
    return {
        day: outcome
        for day, outcome in days.items()
        if isinstance(outcome, Draft)
    }


def first_violation(audits: Audits) -> Violation | None:
    return next(
        (audit.violation for audit in audits.values() if audit.violation),
        None,
    )
