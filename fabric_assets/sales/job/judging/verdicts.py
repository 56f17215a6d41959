"""Judges each day on its own, from what was read."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cache
from pathlib import Path

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import ALL_ROWS_REMOVED, BadCell, DayResult, Problem, Rules
from fabric_assets.sales.job.formats.layout import kept_columns
from fabric_assets.sales.job.judging import advice, meaning, repeats
from fabric_assets.sales.job.judging.evidence import Day
from fabric_assets.sales.job.names import grouped, printable, shorten
from fabric_assets.sales.job.output import Tally, counts
from fabric_assets.sales.job.reading import Reading
from fabric_assets.sales.job.rejects import SHOWN, Reject, one_value
from fabric_assets.sales.job.users_sql import FILTER_ADVICE
from fabric_assets.sales.job.values import currencies
from fabric_assets.sales.job.values.amounts import money


def _causes(samples: list[Reject]) -> str:
    firsts = [same[0] for same in grouped(samples, lambda s: (s.source, s.reason)).values()][:3]
    lines = (f", line {sample.line:,}" * bool(sample.cell.line) for sample in firsts)
    return "; ".join(f"{printable(s.cell.file)}{next(lines)}: {s.reason}" for s in firsts)


def _named(tallies: Iterable[Tally]) -> str:
    return ", ".join(map(printable, sorted({tally.name for tally in tallies})[:SHOWN]))


def _total(tallies: Iterable[Tally]) -> int:
    return int(sum(tally.total for tally in tallies) * 10**6)


@dataclass
class _Rows:
    """Of one day, or those without a date."""

    tallies: list[Tally]
    samples: list[Reject]
    rules: Rules

    def __post_init__(self) -> None:
        self.accepted = [tally for tally in self.tallies if tally.fate is None]
        self.rows, self.filtered, self.rejected = counts(self.tallies)

    def filter_fault(self) -> Problem | None:
        if failed := [tally for tally in self.tallies if tally.fate == fates.FILTER_FAILED]:
            fault = f"has a row dated {failed[0].date} on which SALES_FILTER failed"
            return Problem(f"{_named(failed)} {fault}. {FILTER_ADVICE}")
        # Null is not false: such a row holds an amount, and may well be a sale.
        if found := [sample for sample in self.samples if sample.fate == fates.FILTER_UNDECIDED]:
            remedy = advice.for_undecided_filter(shorten(found[0].cell.column or ""), self.rules)
            return Problem(f"{_causes(found[:1])}: {remedy}", [s.cell for s in found[:SHOWN]])
        return None

    def too_many_rejects(self, rows: int, of_what: str = "") -> Problem | None:
        if not self.rejected or self.rejected / rows <= self.rules.max_rejected:
            return None
        fault = f"{self.rejected:,} of {rows:,} rows rejected{of_what}. {_causes(self.samples)}."
        remedy = advice.for_rejects(self.samples, self.rejected, rows, self.rules)
        return Problem(f"{fault} {remedy}", [sample.cell for sample in self.samples[:SHOWN]])

    def nothing_left(self, turned_down: Iterable[BadCell] = ()) -> Problem:
        met = sorted(set(turned_down), key=lambda cell: cell.value or "")
        values = ", ".join(list(dict.fromkeys(f"'{cell.value}'" for cell in met))[:3])
        seen = f", where '{met[0].column}' holds {values}" if met else ""
        said = f"{_named(self.tallies)}: no row is left. "
        said += f"SALES_FILTER left out {self.filtered:,}{seen}. " * bool(self.filtered)
        said += f"{self.rejected:,} were rejected. {_causes(self.samples)}. " * bool(self.rejected)
        said += f"If that really means no sales, set SALES_ALLOW={ALL_ROWS_REMOVED}."
        return Problem(said, [*met, *(sample.cell for sample in self.samples)][:SHOWN])

    def off_day(self, day: str) -> Problem | None:
        """File by file too, so that a small shop's resent file cannot hide behind a large one."""
        files = grouped(self.accepted, lambda tally: tally.name).values()
        stale = [file for file in files if all(tally.date != day for tally in file)]
        for group in (self.accepted, *stale):
            # A bar's day ends after midnight, but a file of nothing else is another day's.
            night = str(date.fromisoformat(day) + timedelta(1)) if group is self.accepted else None
            elsewhere = [t for t in group if t.date not in (day, t.is_early and night)]
            off, rows = counts(elsewhere)[0], counts(group)[0]
            if off and off / rows > self.rules.max_off_day:
                worst = max(elsewhere, key=lambda tally: tally.rows)
                remedy = "they are late sales, raise SALES_MAX_OFF_DAY"
                if sum(t.rows for t in elsewhere if t.date == worst.date) * 2 > rows:
                    remedy = "files are named for another day than their sales, "
                    remedy += "set SALES_FILE_DAY_OFFSET"
                return Problem(
                    f"{off:,} of {rows:,} rows are not dated {day}, such as {worst.date} in "
                    f"{printable(worst.name)}. A resent or cumulative export would count twice. "
                    f"If {remedy}."
                )
        return None

    def mixed_currencies(self) -> Problem | None:
        """A day has one currency, and a file that marks some amounts must mark them all."""
        marked = [tally for tally in self.accepted if tally.currency]
        files = {tally.source for tally in marked}
        unmarked = [t for t in self.accepted if t.source in files and not (t.currency or t.is_zero)]
        found = currencies.conflicting({str(tally.currency) for tally in marked})
        if self.rules.currencies or not (found or unmarked):
            return None
        parts = grouped(marked + unmarked, lambda tally: one_value(tally.currency or "unmarked"))
        totals = ", ".join(f"{money(_total(parts[name]))} {name}" for name in sorted(parts)[:SHOWN])
        code = currencies.meanings(str(marked[0].currency).split()[0])[0]
        what = "only some amounts say their currency"
        remedy = f"If all are in {code}, set SALES_CURRENCIES={code}. "
        remedy += "If not, fill in the others' and list all of them there."
        if listed := ", ".join(map(one_value, found[:SHOWN])):
            what = f"amounts in different currencies ({listed}) cannot be added"
            remedy = "To total each on its own, list them in SALES_CURRENCIES. SALES_DERIVED can "
            remedy += "turn other names into ISO codes."
        columns = "\n".join(tally.currency_columns or "" for tally in marked)
        names = sorted(set(map(shorten, filter(None, columns.splitlines()))))
        if len(names) > 1:
            remedy = f"Name the amounts' currency, {' or '.join(names)}, in SALES_CURRENCY_COLUMN."
        elif names:
            remedy += f" If '{names[0]}' is not their currency, set SALES_CURRENCY_COLUMN=none."
        return Problem(f"{_named(marked)}: {what}. They hold {totals}. {remedy}")


def judge_days(reading: Reading) -> tuple[dict[str, DayResult], Problem | None]:
    """The days, and the problem that fails them all if there is one."""
    request, rules, found = reading.request, reading.request.rules, reading.found
    tallies = grouped(found.tallies, lambda tally: reading.day_of(tally.source, tally.date))
    samples = grouped(found.samples, lambda sample: reading.day_of(sample.source, sample.date))
    filtered = grouped(found.filtered, lambda item: reading.day_of(*item[:2]))
    refusals = {reading.files[n].day: reading.refused[n] for n in reversed(reading.refused)}
    daily, checks_removal = all(f.day for f in request.files), ALL_ROWS_REMOVED not in rules.allow
    everything, undated = counts(found.tallies), _Rows(tallies[None], samples[None], rules)
    common = refusals.get(None) or undated.too_many_rejects(sum(everything))
    # With no date read at all, every day would look like one without sales.
    if checks_removal and undated.rejected and not any(tally.date for tally in found.tallies):
        common = common or undated.nothing_left()
    columns = cache(lambda layout: kept_columns(layout, request))
    dated, days, sound = sorted(filter(None, tallies)), {}, {}
    for day in request.days or dated:
        own = _Rows(tallies[day], samples[day], rules)
        is_empty = checks_removal and not own.rows
        # In an input of many days, a day of other things than sales is one without sales.
        is_closed = is_empty and not (daily or own.rejected) and everything[0] > 0
        problem = common or refusals.get(day) or own.filter_fault()
        of_day = "" if daily else f" on {day}"
        problem = problem or own.too_many_rejects(own.rows + own.filtered + own.rejected, of_day)
        if is_empty and not is_closed and (own.rejected or any(t.date for t in own.tallies)):
            problem = problem or own.nothing_left(cell for *_, cell in filtered[day])
        numbers = {tally.source for tally in own.tallies if tally.fate in (None, fates.FILTERED)}
        sources = [reading.sources[number] for number in sorted(numbers)]
        days[day] = DayResult(
            problem=problem or own.off_day(day),
            covered=daily or (bool(own.tallies) and not is_closed),
            rows=own.rows,
            # Rows without a date belong to no day, and so are counted with the input's last.
            filtered=own.filtered + undated.filtered * (day in dated[-1:]),
            rejected=own.rejected,
            undated_rejects=undated.rejected,
            sources=sorted({source.file.name for source in sources}),
            columns=list(dict.fromkeys(name for s in sources for name in columns(s.layout))),
        )
        if own.rows and not days[day].problem:
            sound[day] = own
    # A fraction of the rows shows nothing of how they compare.
    problems = {} if request.sample else _compare_rows(reading, sound)
    for day, own in sound.items():
        days[day].problem = problems.get(day) or own.mixed_currencies()
    return days, common


def _compare_rows(reading: Reading, days: dict[str, _Rows]) -> dict[str, Problem | None]:
    """Each day is a task. One export's days together may show what none does alone."""
    sources, request = reading.sources, reading.request
    saved = grouped(reading.found.evidence, lambda item: item[0])

    def examine(case: tuple[list[Path], int, int]) -> tuple[Problem | None, float, Problem | None]:
        day = Day(sources, request, *case)
        problem = repeats.find(day) or meaning.total_rows(day) or meaning.unsigned_amounts(day)
        return problem, *meaning.order_amounts(day)

    cases = [([p for _, p in saved[d]], own.rows, _total(own.accepted)) for d, own in days.items()]
    findings = reading.cluster.spread(examine, cases)
    together = sum(bits for _, bits, _ in findings)
    return {
        day: problem or (whole_orders if max(bits, together) > meaning.SURE_BITS else None)
        for day, (problem, bits, whole_orders) in zip(days, findings, strict=True)
    }
