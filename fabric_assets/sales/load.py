"""One attempt at some days: write on Spark, audit, publish. Each day succeeds or fails alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from fabric_assets.compute.runner import Compute, Context, Outcome, SparkResource, fingerprint
from fabric_assets.errors import TransientError
from fabric_assets.lakehouse.tables import DataFile
from fabric_assets.sales import exchange
from fabric_assets.sales.audit import Candidate, Findings, audit
from fabric_assets.sales.columns import AGGREGATED, RAW
from fabric_assets.sales.feed import Feed, raw_version
from fabric_assets.sales.guards import erasures
from fabric_assets.spark_job.contract import DayResult, InputFile, Problem, Request, Result
from fabric_assets.status.attempts import Attempt


@dataclass
class Load:
    """Fills in `attempt` as it goes. A day that is still running afterwards met an exception."""

    context: Context
    feed: Feed
    spark: SparkResource
    compute: Compute
    attempt: Attempt
    tables: Sequence[str]
    findings: dict[str, Findings] = field(default_factory=dict)
    bad_rows: dict[str, list[str]] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=Outcome)

    def run(self) -> None:
        # Before Spark writes in their folders: they may be someone else's.
        self.feed.raw.ensure()
        self.feed.aggregated.ensure()
        if RAW in self.tables:
            self._from_input()
        else:
            self._from_published_raw()

    @property
    def _open_days(self) -> list[str]:
        return [day for day, record in self.attempt.days.items() if record.status == "running"]

    def _fail(self, day: str, problem: Problem, *, may_pass: bool = False) -> None:
        record = self.attempt.days[day]
        record.status, record.error, record.may_pass = "failed", problem.message, may_pass
        # Whole rows would carry the columns that SALES_KEEP_COLUMNS leaves out.
        if self.feed.settings.sales_keep_columns is None:
            self.bad_rows[day] = problem.rows

    @contextmanager
    def _on_spark(self, request: Request, input_versions: object) -> Iterator[Result]:
        """If the process dies inside this block, the next attempt collects the same result."""
        attempt, notebook = self.attempt, exchange.sales_notebook()
        timeless = replace(request, today="", siblings=[])
        work = fingerprint(timeless, input_versions, notebook.source, notebook.modules())
        scope = [f"{self.feed.raw.name}/{day}" for day in attempt.days]
        with self.spark.claim(self.context, scope, work) as job:
            attempt.job_token = job.token
            self.feed.attempts.save(attempt, "submitted")
            self.context.log.info(f"Running {len(request.days)} day(s) on Spark.")
            result, self.outcome = exchange.run_notebook(self.feed, job, request, self.compute)
            attempt.job_id, attempt.job_url = (
                self.outcome.job_id,
                self.outcome.links.get("snapshot"),
            )
            attempt.queued_seconds = self.outcome.queued_seconds
            attempt.running_seconds = self.outcome.running_seconds
            yield result
        with suppress(TransientError):  # the days are published, and upkeep will remove it
            self.feed.lakehouse.delete_folder(exchange.work_folder(self.feed, job))

    def _from_input(self) -> None:
        feed, attempt = self.feed, self.attempt
        inputs = feed.inputs(self._open_days)
        for day, found in inputs.days.items():
            attempt.days[day].input_version = found.version
            if found.missing:
                self._fail(day, Problem(found.missing))
        closed = {
            day: DayResult(covered=False) for day in self._open_days if not inputs.days[day].files
        }
        days = [day for day in self._open_days if day not in closed]
        if not days:
            self._publish(closed, attempt.id)
            return

        rules = feed.settings.rules(attempt.max_rejected)
        request = exchange.make_request(feed, "load", rules, days, inputs.files(days))
        request = replace(request, siblings=inputs.siblings, force=attempt.forced)
        if AGGREGATED not in self.tables:
            request = replace(request, aggregated_uri=None)
        with self._on_spark(request, [inputs.days[day].version for day in days]) as result:
            now = feed.inputs(days)
            if any(file.rejected for file in result.files.values()):
                attempt.rejects = f"{feed.folder('rejects')}/{result.attempt}"
            for day in days:
                if now.days[day].version != inputs.days[day].version:
                    changed = Problem("The input changed while it was being read. Run again.")
                    self._fail(day, changed, may_pass=True)
                else:
                    self._take(day, result)
            found_days = closed | result.days
            self._publish({day: found_days[day] for day in self._open_days}, result.attempt)

    def _take(self, day: str, result: Result) -> None:
        found, record = result.days.get(day) or DayResult(result.problem), self.attempt.days[day]
        record.rows, record.rejected, record.filtered = found.rows, found.rejected, found.filtered
        record.undated_rejects = found.undated_rejects
        if found.problem:
            self._fail(day, found.problem)
        elif not found.covered and self.feed.settings.sales_missing_day == "fail":
            spans = ", ".join(
                f"{name} has " + (f"{f.first_date} to {f.last_date}" if f.first_date else "no rows")
                for name, f in list(result.files.items())[-3:]
            )
            self._fail(day, Problem(f"Input is missing: no file covers {day}; {spans}."))

    def _publish(self, days: Mapping[str, DayResult], folder: str) -> None:
        feed = self.feed
        for day, reason in erasures(feed.raw, days, force=self.attempt.forced).items():
            self._fail(day, Problem(reason))
        raw, summed = feed.raw.written(folder), feed.aggregated.written(folder)
        candidates = {}
        for day in days.keys() & self._open_days:
            if not days[day].rows:
                # An empty day gets files too, because their folder tells who published it.
                raw[day] = [feed.raw.write_file(f"{folder}/batch_date={day}", feed.raw.empty())]
                summed[day] = [self._empty_aggregate(day, folder)]
            wanted = summed[day] if AGGREGATED in self.tables else None
            candidates[day] = Candidate(raw[day], wanted, days[day].rows)
        good = self._audit(candidates)
        if good:
            columns = [name for day in good for name in days[day].columns]
            feed.raw.replace_days({day: self.findings[day].files[RAW] for day in good}, columns)
            self._publish_aggregates(good)

    def _empty_aggregate(self, day: str, version: str) -> DataFile:
        table = self.feed.aggregated
        return table.write_file(f"{self.attempt.id}/of={version}/batch_date={day}", table.empty())

    def _audit(self, candidates: Mapping[str, Candidate]) -> list[str]:
        self.context.log.info(f"Auditing {len(candidates)} day(s).")
        self.findings = audit(self.feed, dict(sorted(candidates.items())))
        for day, found in self.findings.items():
            if found.violation:
                self._fail(day, Problem(found.violation.message))
        return [day for day, found in self.findings.items() if not found.violation]

    def _publish_aggregates(self, days: Sequence[str]) -> None:
        versions = {day: raw_version(self.findings[day].files[RAW]) for day in days}

        def still_in_raw() -> list[str]:
            """Another run may have replaced a day since; then its totals are the ones to keep."""
            live = self.feed.raw.published()
            return [day for day in days if day in live and raw_version(live[day]) == versions[day]]

        if AGGREGATED in self.tables:
            files = {day: self.findings[day].files[AGGREGATED] for day in days}
            self.feed.aggregated.replace_days(files, among=still_in_raw)
        for day in days:
            record, found = self.attempt.days[day], self.findings[day]
            record.status, record.published = "succeeded", versions[day]
            record.total, record.orders = found.total, found.orders
            record.rows = sum(file.rows for file in found.files[RAW])
            record.rejected, record.filtered = record.rejected or 0, record.filtered or 0

    def _from_published_raw(self) -> None:
        feed, published = self.feed, self.feed.raw.published()
        for day in set(self._open_days) - published.keys():
            self._fail(day, Problem(f"{feed.raw.name} does not hold {day}. Materialise it first."))
        rows = {day: sum(file.rows for file in published[day]) for day in self._open_days}
        files = [
            InputFile(
                feed.lakehouse.uri(f"{feed.raw.folder}/{f.path}"), raw_version([f]), f.size, day
            )
            for day in self._open_days
            if rows[day]
            for f in published[day]
        ]

        def publish(summed: Mapping[str, list[DataFile]]) -> None:
            candidates = {}
            for day, count in rows.items():
                version = raw_version(published[day])
                totals = summed[day] if count else [self._empty_aggregate(day, version)]
                candidates[day] = Candidate(published[day], totals, count)
            self._publish_aggregates(self._audit(candidates))

        if not files:
            publish({})
            return
        days = [day for day in rows if rows[day]]
        request = exchange.make_request(feed, "aggregate", feed.settings.rules(), days, files)
        with self._on_spark(request, None) as result:
            publish(feed.aggregated.written(result.attempt))
