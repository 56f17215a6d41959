"""The rules that need only a day's counts: of its rejects, its dates and its currencies."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import (
    ALL_ROWS_REMOVED,
    BadCell,
    Problem,
    Rules,
)
from fabric_assets.sales.job.judging import advice
from fabric_assets.sales.job.names import grouped, printable, shorten
from fabric_assets.sales.job.output import Tally, counts
from fabric_assets.sales.job.rejects import SHOWN, Reject, one_value
from fabric_assets.sales.job.users_sql import FILTER_ADVICE
from fabric_assets.sales.job.values import currencies
from fabric_assets.sales.job.values.amounts import money

_CAUSES_SHOWN = 3
_VALUES_SHOWN = 3
_MILLIONTHS = 10**6


def total_of(tallies: Iterable[Tally]) -> int:
    """In millionths."""
    return int(sum(tally.total for tally in tallies) * _MILLIONTHS)


@dataclass
class DayCounts:
    """What became of the rows of one day, or of those without a date."""

    tallies: list[Tally]
    samples: list[Reject]
    rules: Rules

    def __post_init__(self) -> None:
        self.accepted = [tally for tally in self.tallies if tally.fate is None]
        self.rows, self.filtered, self.rejected = counts(self.tallies)

    def filter_fault(self) -> Problem | None:
        """SALES_FILTER raised an error on a row, or was null for one.

        Null is not false: such a row holds an amount, and may well be a sale.
        """
        failed = [
            tally for tally in self.tallies if tally.fate == fates.FILTER_FAILED
        ]
        if failed:
            fault = (
                f"has a row dated {failed[0].date} on which SALES_FILTER failed"
            )
            return Problem(f"{_files_of(failed)} {fault}. {FILTER_ADVICE}")
        undecided = [
            sample
            for sample in self.samples
            if sample.fate == fates.FILTER_UNDECIDED
        ]
        if undecided:
            column = shorten(undecided[0].cell.column or "")
            remedy = advice.for_undecided_filter(column, self.rules)
            return Problem(
                f"{_causes(undecided[:1])}: {remedy}",
                _cells_of(undecided),
            )
        return None

    def too_many_rejects(self, of_rows: int, where: str = "") -> Problem | None:
        """More than SALES_MAX_REJECTED of that many rows.

        `where` is such as " on 2026-03-01".
        """
        if (
            not self.rejected
            or self.rejected / of_rows <= self.rules.max_rejected
        ):
            return None
        fault = (
            f"{self.rejected:,} of {of_rows:,} rows rejected{where}."
            f" {_causes(self.samples)}."
        )
        remedy = advice.for_rejects(
            self.samples,
            self.rejected,
            of_rows,
            self.rules,
        )
        return Problem(f"{fault} {remedy}", _cells_of(self.samples))

    def nothing_left(self, turned_down: Iterable[BadCell] = ()) -> Problem:
        """The filter or the allowed rejects took every row.

        Example:
            The filter asks for 'paid', and the export has begun to write 'Paid'.
        """
        cells = sorted(set(turned_down), key=lambda cell: cell.value or "")
        sentences = [f"{_files_of(self.tallies)}: no row is left."]
        if self.filtered:
            values = list(dict.fromkeys(f"'{cell.value}'" for cell in cells))[
                :_VALUES_SHOWN
            ]
            seen = (
                f", where '{cells[0].column}' holds {', '.join(values)}"
                if cells
                else ""
            )
            sentences.append(f"SALES_FILTER left out {self.filtered:,}{seen}.")
        if self.rejected:
            sentences.append(
                f"{self.rejected:,} were rejected. {_causes(self.samples)}.",
            )
        sentences.append(
            f"If that really means no sales, set SALES_ALLOW={ALL_ROWS_REMOVED}.",
        )
        return Problem(
            " ".join(sentences),
            [*cells, *_cells_of(self.samples)][:SHOWN],
        )

    def off_day(self, day: str) -> Problem | None:
        """Too many rows are dated another day, as when yesterday's file is sent again.

        Each file is judged too, so that a small shop's resent file cannot hide behind a
        large one.
        """
        # A bar's day ends after midnight, but a file of nothing else is another day's.
        next_day = str(date.fromisoformat(day) + timedelta(1))
        problem = self._too_many_of_other_days(
            self.accepted,
            day,
            small_hours_of=next_day,
        )
        for file in grouped(self.accepted, lambda tally: tally.name).values():
            if all(tally.date != day for tally in file):
                problem = problem or self._too_many_of_other_days(
                    file,
                    day,
                    small_hours_of=None,
                )
        return problem

    def _too_many_of_other_days(
        self,
        tallies: list[Tally],
        day: str,
        small_hours_of: str | None,
    ) -> Problem | None:
        def is_of_the_day(tally: Tally) -> bool:
            return tally.date == day or bool(
                tally.is_early and tally.date == small_hours_of,
            )

        elsewhere = [tally for tally in tallies if not is_of_the_day(tally)]
        rows = _rows_in(tallies)
        off_day = _rows_in(elsewhere)
        if not off_day or off_day / rows <= self.rules.max_off_day:
            return None
        worst = max(elsewhere, key=lambda tally: tally.rows)
        of_that_date = _rows_in(
            tally for tally in elsewhere if tally.date == worst.date
        )
        remedy = "they are late sales, raise SALES_MAX_OFF_DAY"
        if of_that_date * 2 > rows:
            remedy = (
                "files are named for another day than their sales, set"
                " SALES_FILE_DAY_OFFSET"
            )
        return Problem(
            f"{off_day:,} of {rows:,} rows are not dated {day}, such as {worst.date} in"
            f" {printable(worst.name)}. A resent or cumulative export would count"
            f" twice. If {remedy}.",
        )

    def mixed_currencies(self) -> Problem | None:
        """A day has one currency, and a file that marks some amounts must mark them all.

        Example:
            `5.00` above `$7.00`.
        """
        if self.rules.currencies:
            return None
        marked = [tally for tally in self.accepted if tally.currency]
        marking_files = {tally.source for tally in marked}
        unmarked = [
            tally
            for tally in self.accepted
            if tally.source in marking_files
            and not (tally.currency or tally.is_zero)
        ]
        conflicting = currencies.conflicting(
            {str(tally.currency) for tally in marked},
        )
        if not (conflicting or unmarked):
            return None

        what = "only some amounts say their currency"
        if conflicting:
            listed = ", ".join(map(one_value, conflicting[:SHOWN]))
            what = f"amounts in different currencies ({listed}) cannot be added"
        parts = grouped(
            marked + unmarked,
            lambda tally: one_value(tally.currency or "unmarked"),
        )
        totals = [
            f"{money(total_of(parts[name]))} {name}"
            for name in sorted(parts)[:SHOWN]
        ]
        remedy = _for_currencies(marked, are_conflicting=bool(conflicting))
        return Problem(
            f"{_files_of(marked)}: {what}. They hold {', '.join(totals)}. {remedy}",
        )


def _for_currencies(marked: list[Tally], *, are_conflicting: bool) -> str:
    named = "\n".join(tally.currency_columns or "" for tally in marked)
    columns = sorted({shorten(name) for name in named.splitlines() if name})
    if len(columns) > 1:
        return (
            f"Name the amounts' currency, {' or '.join(columns)}, in"
            " SALES_CURRENCY_COLUMN."
        )
    if are_conflicting:
        remedy = (
            "To total each on its own, list them in SALES_CURRENCIES. "
            "SALES_DERIVED can turn other names into ISO codes."
        )
    else:
        sign = str(marked[0].currency).split()[0]
        code = currencies.meanings(sign)[0]
        remedy = (
            f"If all are in {code}, set SALES_CURRENCIES={code}. "
            "If not, fill in the others' and list all of them there."
        )
    if columns:
        remedy += f" If '{columns[0]}' is not their currency, set SALES_CURRENCY_COLUMN=none."
    return remedy


def _rows_in(tallies: Iterable[Tally]) -> int:
    return sum(tally.rows for tally in tallies)


def _files_of(tallies: Iterable[Tally]) -> str:
    names = sorted({tally.name for tally in tallies})
    return ", ".join(map(printable, names[:SHOWN]))


def _cells_of(samples: list[Reject]) -> list[BadCell]:
    return [sample.cell for sample in samples[:SHOWN]]


def _causes(samples: list[Reject]) -> str:
    """The first reject of each file and reason, such as: a.csv, line 7: unreadable amount"""
    by_cause = grouped(samples, lambda sample: (sample.source, sample.reason))
    causes = []
    for first, *_ in list(by_cause.values())[:_CAUSES_SHOWN]:
        line = f", line {first.line:,}" if first.cell.line else ""
        causes.append(f"{printable(first.cell.file)}{line}: {first.reason}")
    return "; ".join(causes)
