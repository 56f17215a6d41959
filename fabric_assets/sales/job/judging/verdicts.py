"""Judges each day on its own, from what was read: first by its counts, then by its rows."""

from collections.abc import Iterator
from functools import cache, partial

from fabric_assets.sales.job import fates
from fabric_assets.sales.job.contract import (
    ALL_ROWS_REMOVED,
    DayResult,
    Problem,
)
from fabric_assets.sales.job.formats.layout import kept_columns
from fabric_assets.sales.job.judging import (
    order_amounts,
    repeats,
    signs,
    thinning,
    total_rows,
)
from fabric_assets.sales.job.judging.counts import DayCounts, total_of
from fabric_assets.sales.job.judging.evidence import DayRows
from fabric_assets.sales.job.names import grouped
from fabric_assets.sales.job.output import counts
from fabric_assets.sales.job.reading import Reading

# A day's files of evidence, its number of rows, and its total in millionths.
_Case = tuple[list[thinning.SavedBatch], int, int]


def judge_days(reading: Reading) -> tuple[dict[str, DayResult], Problem | None]:
    """Each day's result, and the problem that fails them all if there is one."""
    judge = _Judge(reading)
    days = reading.request.days or judge.dated_days
    by_day = {day: judge.counts_of(day) for day in days}
    results = {
        day: judge.result_by_counts(day, own) for day, own in by_day.items()
    }

    sound = {
        day: own
        for day, own in by_day.items()
        if own.rows and not results[day].problem
    }
    # A fraction of the rows shows nothing of how they compare.
    problems = {} if reading.request.sample else _compare_rows(reading, sound)
    for day, own in sound.items():
        results[day].problem = problems.get(day) or own.mixed_currencies()
    return results, judge.common_problem


class _Judge:
    """Sorts what was read by day. What belongs to no one day lies under None."""

    def __init__(self, reading: Reading) -> None:
        report = reading.report
        day_of = reading.day_of
        self._reading = reading
        self._rules = reading.request.rules
        self._tallies = grouped(
            report.tallies,
            lambda tally: day_of(tally.source, tally.date),
        )
        self._samples = grouped(
            report.samples,
            lambda sample: day_of(sample.source, sample.date),
        )
        self._turned_down = grouped(
            report.filtered,
            lambda item: day_of(*item[:2]),
        )
        self._refusals = {  # the first of each day's
            reading.files[name].day: reading.refused[name]
            for name in reversed(reading.refused)
        }
        self._has_daily_files = all(file.day for file in reading.request.files)
        self._guards_removal = ALL_ROWS_REMOVED not in self._rules.allow
        self._kept_columns = cache(
            lambda layout: kept_columns(layout, reading.request),
        )
        self._all_counts = counts(report.tallies)
        self._undated = self.counts_of(None)
        self.dated_days = sorted(filter(None, self._tallies))
        self.common_problem = next(
            filter(None, self._problems_of_all_days()),
            None,
        )

    def counts_of(self, day: str | None) -> DayCounts:
        return DayCounts(self._tallies[day], self._samples[day], self._rules)

    def _problems_of_all_days(self) -> Iterator[Problem | None]:
        yield self._refusals.get(None)
        yield self._undated.too_many_rejects(sum(self._all_counts))
        # With no date read at all, every day would look like one without sales.
        has_a_date = any(tally.date for tally in self._reading.report.tallies)
        if self._guards_removal and self._undated.rejected and not has_a_date:
            yield self._undated.nothing_left()

    def result_by_counts(self, day: str, own: DayCounts) -> DayResult:
        read_sources = {
            t.source for t in own.tallies if t.fate in (None, fates.FILTERED)
        }
        sources = [
            self._reading.sources[number] for number in sorted(read_sources)
        ]
        columns = (
            name
            for source in sources
            for name in self._kept_columns(source.layout)
        )
        filtered = own.filtered
        # Rows without a date are counted with the input's last day.
        if day in self.dated_days[-1:]:
            filtered += self._undated.filtered
        has_sales = bool(own.tallies) and not self._is_closed(own)
        return DayResult(
            problem=next(filter(None, self._problems_of(day, own)), None),
            covered=self._has_daily_files or has_sales,
            rows=own.rows,
            filtered=filtered,
            rejected=own.rejected,
            undated_rejects=self._undated.rejected,
            sources=sorted({source.file.name for source in sources}),
            columns=list(dict.fromkeys(columns)),
        )

    def _problems_of(
        self,
        day: str,
        own: DayCounts,
    ) -> Iterator[Problem | None]:
        """In the order in which they are worth telling."""
        yield self.common_problem
        yield self._refusals.get(day)
        yield own.filter_fault()
        where = "" if self._has_daily_files else f" on {day}"
        yield own.too_many_rejects(
            own.rows + own.filtered + own.rejected,
            where,
        )
        had_rows = own.rejected or any(tally.date for tally in own.tallies)
        if (
            self._guards_removal
            and had_rows
            and not own.rows
            and not self._is_closed(own)
        ):
            yield own.nothing_left(cell for *_, cell in self._turned_down[day])
        yield own.off_day(day)

    def _is_closed(self, own: DayCounts) -> bool:
        """In an input of many days, a day of other things than sales is one without sales."""
        accepted_on_all_days, _, _ = self._all_counts
        is_empty = self._guards_removal and not (own.rows or own.rejected)
        return (
            is_empty and not self._has_daily_files and accepted_on_all_days > 0
        )


def _compare_rows(
    reading: Reading,
    days: dict[str, DayCounts],
) -> dict[str, Problem | None]:
    """Runs the rules that compare rows, each day in a task of its own."""
    sources = reading.sources
    request = reading.request

    def examine(case: _Case) -> tuple[Problem | None, order_amounts.Finding]:
        saved, count, total = case
        rows = thinning.load(saved, count, request)
        is_whole = count <= request.evidence_rows
        day_of = partial(
            DayRows,
            sources,
            request,
            total=total,
            is_whole=is_whole,
        )
        day = day_of(rows)
        sample = day
        overlap = None
        if not is_whole:
            # Without ids, rows are compared as runs, which a row beside the sample
            # would break.
            in_sample = thinning.sample_of(
                rows,
                count,
                request,
                with_ends=bool(day.ids),
            )
            sample = day_of(in_sample) if len(in_sample) else day
            overlap = (
                None
                if day.ids
                else repeats.find_at_ends(day_of(thinning.ends_of(rows)))
            )
        problem = (
            repeats.find(sample)
            or overlap
            or total_rows.find(day)
            or signs.find(day)
        )
        return problem, order_amounts.find(sample)

    saved = reading.report.evidence_by_day()
    cases = [
        (saved[day], own.rows, total_of(own.accepted))
        for day, own in days.items()
    ]
    examined = reading.cluster.spread(examine, cases)

    # One export's days together may show what none of them does alone.
    bits_of_all_days = sum(finding.bits for _, finding in examined)
    problems = {}
    for day, (problem, finding) in zip(days, examined, strict=True):
        is_sure = max(finding.bits, bits_of_all_days) > order_amounts.SURE_BITS
        problems[day] = problem or (finding.problem if is_sure else None)
    return problems
