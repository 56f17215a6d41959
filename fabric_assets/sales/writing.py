"""The write step of the sales job: Spark reads the input, and sums it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import polars as pl

from fabric_assets.ids import fingerprint
from fabric_assets.lakehouse.columns import polars_schema
from fabric_assets.lakehouse.ledger import Entry, lazily_by_day
from fabric_assets.lakehouse.reading import scan_files
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.publish.attempts import Attempt, Figures
from fabric_assets.publish.outcomes import Draft, Failed, Progress
from fabric_assets.publish.store import note_inputs
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.guards.publishing import Export
from fabric_assets.sales.inputs import requests
from fabric_assets.sales.inputs.files import Inputs, find_inputs
from fabric_assets.sales.job.contract import (
    DayResult,
    Problem,
    Request,
    Result,
    Rules,
)
from fabric_assets.sales.job.names import shorten
from fabric_assets.sales.repair.erased import Erasures
from fabric_assets.sales.repair.stored_days import (
    Totals,
    derived_tables,
    draft_of,
    summed_again,
)
from fabric_assets.sales.tables import RawFacts
from fabric_assets.steps.spark_jobs import SparkRunner, note_job


def _refused(problem: Problem, figures: Figures = Figures()) -> Failed:  # noqa: B008
    return Failed(
        "data",
        problem.message,
        figures,
        cells=list(map(asdict, problem.cells)),
    )


@dataclass(frozen=True)
class Writer:
    """Has Spark read an attempt's input, and turns what it wrote into drafts."""

    feed: Feed
    runner: SparkRunner
    rules: Rules
    attempt: Attempt
    export: Export  # filled in here, for the guards

    @contextmanager
    def from_input(self, asked: list[str]) -> Iterator[Progress]:
        """Gives each day's draft, or why it has none. The job's files last while the block does."""
        inputs = find_inputs(self.feed.settings, self.feed.lakehouse, asked)
        note_inputs(self.attempt, inputs.days)
        days: dict[str, Draft | Failed] = {}
        for day, day_input in inputs.days.items():
            if day_input.missing:
                days[day] = Failed("data", day_input.missing)
            elif not day_input.files:
                days[day] = self._draft(
                    day,
                    DayResult(covered=False),
                    inputs,
                    [],
                    {},
                )
        to_read = [day for day in inputs.days if day not in days]
        if not to_read:
            yield days
            return

        erasures = Erasures.of(self.feed)
        rules = self.rules
        if borrowed := erasures.columns_to_borrow(rules):
            rules = replace(
                rules,
                keep_columns=[*(rules.keep_columns or ()), *borrowed],
            )
        request = requests.load_request(self.feed, rules, inputs, to_read)
        raw = self.feed.raw_rows()
        request = replace(
            request,
            own_names=raw.own_names,
            reserved_names=raw.foreign_columns,
        )
        versions = [inputs.days[day].version for day in to_read]
        with self._on_spark(request, versions) as (result, totals):
            read = self._read_days(to_read, inputs, result, totals)
            yield {**days, **self._without_erased(read, erasures)}

    def _without_erased(self, days: Progress, erasures: Erasures) -> Progress:
        """Takes the people who were erased out of the drafts, the rejects and the messages."""
        cleaned = dict(days)
        changed = {}
        raw = self.feed.raw.name
        if not erasures.known:
            return days
        if self.attempt.rejects:
            erasures.remove_rejects(self.attempt.rejects)
        for day, outcome in days.items():
            if isinstance(outcome, Failed):
                cells = [
                    cell
                    for cell in outcome.cells
                    if erasures.redacted(repr(cell["value"]))
                    == repr(cell["value"])
                ]
                cleaned[day] = replace(
                    outcome,
                    message=erasures.redacted(outcome.message),
                    cells=cells,
                )
            elif isinstance(outcome, Draft):
                content = erasures.applied_to(
                    outcome.contents[raw],
                    erasures.columns_to_borrow(self.rules),
                )
                cleaned[day] = replace(
                    outcome,
                    contents={**outcome.contents, raw: content},
                )
                if RawFacts.of(content.entry).erased:
                    changed[day] = content
        # A grouped column may have been blanked.
        return cleaned | summed_again(
            self.feed,
            self.rules,
            self.attempt,
            changed,
        )

    def _read_days(
        self,
        days: list[str],
        inputs: Inputs,
        result: Result,
        totals: Totals,
    ) -> Progress:
        """Each day's draft or failure, by the job's result."""
        if any(file.rejected for file in result.files.values()):
            self.attempt.rejects = (
                f"{self.feed.folder('rejects')}/{result.execution}"
            )
        inputs_now = self.feed.inputs(days)
        staged = self.feed.raw.staged_files(result.execution)
        self.export.rows_by_date = result.rows_by_date
        self.export.described = _describe_dates(result)
        read: dict[str, Draft | Failed] = {}
        for day in days:
            day_result = result.days.get(day) or DayResult(result.problem)
            if inputs_now[day].version != inputs.days[day].version:
                read[day] = Failed(
                    "transient",
                    "The input changed while it was being read. Run again.",
                )
            elif day_result.problem:
                read[day] = _refused(day_result.problem, _figures(day_result))
            else:
                read[day] = self._draft(
                    day,
                    day_result,
                    inputs,
                    staged.get(day, []),
                    totals,
                )
        return read

    def _draft(
        self,
        day: str,
        day_result: DayResult,
        inputs: Inputs,
        files: Sequence[DataFile],
        totals: Totals,
    ) -> Draft:
        """The guards read the entry's facts, of this day and later of its neighbours."""
        day_input = inputs.days[day]
        is_daily = not (day_input.holds_many_days or inputs.is_delta)
        dates = self.export.rows_by_date
        idle = sorted(
            {file.path for file in day_input.files} - set(day_result.sources),
        )
        facts = RawFacts(
            cut=self.feed.cut,
            absent=not day_result.covered,
            sources=[] if inputs.is_delta else day_result.sources,
            idle_sources=idle if is_daily else None,
            rejected=day_result.rejected,
            filtered=day_result.filtered,
            export_end=(
                (max(dates), dates[max(dates)])
                if dates and not is_daily
                else None
            ),
        )
        entry = Entry(
            self.attempt.id,
            day_result.rows,
            day_input.version,
            self.feed.rows_version,
            is_sample=self.feed.settings.uses_sample,
        )
        raw = Content(
            facts.recorded_in(entry),
            files,
            columns=dict.fromkeys(day_result.columns, "string"),
        )
        return draft_of(
            self.feed,
            self.rules,
            self.attempt,
            day,
            raw,
            totals,
            _figures(day_result),
        )

    @contextmanager
    def _on_spark(
        self,
        request: Request,
        input_versions: object,
    ) -> Iterator[tuple[Result, Totals]]:
        feed = self.feed
        notebook = requests.sales_notebook(request.rules)
        work = fingerprint(
            replace(request, siblings=[]),
            self.attempt.tables,
            input_versions,
            notebook.source,
            notebook.modules(),
        )
        with self.runner.job(feed, self.attempt, work) as job:
            folder = requests.totals_folder(feed, job)
            if derived_tables(self.feed, self.attempt):
                request = replace(
                    request,
                    totals_uri=feed.lakehouse.uri(folder),
                )
            self.runner.context.log.info(
                f"Running {len(request.days)} day(s) on Spark.",
            )
            result, outcome = requests.run_request(
                feed,
                job,
                request,
                self.runner.compute,
            )
            note_job(self.attempt, outcome)
            yield (
                result,
                {
                    table.name: self._read_totals(
                        table,
                        f"{folder}/{result.execution}",
                        request.days,
                    )
                    for table in derived_tables(self.feed, self.attempt)
                },
            )

    def _read_totals(
        self,
        table: Table,
        folder: str,
        days: list[str],
    ) -> dict[str, tuple[int, pl.LazyFrame]]:
        lakehouse = self.feed.lakehouse
        files = lakehouse.walk(
            f"{folder}/{'breakdown' if table == self.feed.breakdown else 'aggregated'}",
        )
        addresses = [
            f"{lakehouse.native_root}/{f.path}"
            for f in files
            if f.name.endswith(".parquet")
        ]
        scan = scan_files(lakehouse, addresses, polars_schema(table.columns))
        return lazily_by_day(scan.drop("_path"), days)


def _figures(day_result: DayResult) -> Figures:
    return Figures(
        rows=day_result.rows,
        rejected=day_result.rejected,
        filtered=day_result.filtered,
        undated_rejects=day_result.undated_rejects,
    )


def _describe_dates(result: Result) -> str:
    return ", ".join(
        f"{shorten(name, 200)} has "
        + (
            f"{file.first_date} to {file.last_date}"
            if file.first_date
            else "no rows"
        )
        for name, file in list(result.files.items())[-3:]
    )
