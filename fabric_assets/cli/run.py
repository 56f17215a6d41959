"""`fabric-assets run`: the UI's own jobs in this process, with their log as a progress line."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import dagster as dg
from rich.status import Status
from rich.text import Text

from fabric_assets.automation.runs import causes
from fabric_assets.automation.watchdog import fail_dead_runs
from fabric_assets.cli.output import err, out, print_table
from fabric_assets.cli.project import CommandTarget, in_memory_instance
from fabric_assets.config import Timing
from fabric_assets.dagster_internals import job_with_logger, lasting_connections
from fabric_assets.engines.owner import HOST_TAG, this_host
from fabric_assets.errors import FabricAssetsError, SettingsError
from fabric_assets.lakehouse.days import (
    NO_DAY,
    days_between,
    grouped,
    name_days,
)
from fabric_assets.lakehouse.files import SAMPLE
from fabric_assets.publish.attempts import Attempt, DayRecord, Figures
from fabric_assets.sales.inputs.preview import name_cell
from fabric_assets.steps import sample_runs
from fabric_assets.steps.dataset import (
    COMMAND_TAG,
    PLANNED_TAG,
    RunConfig,
    range_tags,
)
from fabric_assets.steps.metadata import name_totals


@dataclass
class Summary:
    """What the runs of one command did, by day."""

    records: dict[str, DayRecord] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False

    def add_attempt(self, attempt: Attempt) -> None:
        self.records |= attempt.days
        note_by_day = {}
        for day, record in attempt.days.items():
            if record.error:
                self.failed[day] = record.error
            note = " ".join(
                filter(None, [record.note, *record.warnings.values()]),
            )
            if note:
                note_by_day[day] = note
        self.notes += grouped(note_by_day)
        if attempt.rejects:
            self.notes.append(f"Rejected rows are kept in {attempt.rejects}.")


class ProgressPrinter(logging.Handler):
    """A log handler that shows a run's own messages, without Dagster's events."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        message = getattr(record, "dagster_meta", {}).get("orig_message", "")
        is_event = bool(getattr(record, "dagster_event", None))
        if "blocked by limit" in message:
            self._show("Waiting for another Spark run to finish.")
        elif record.levelno == logging.INFO and not is_event:
            self._show(message)


def _refusal(result: dg.ExecuteInProcessResult) -> str | None:
    """The message of a step that failed with no day at fault."""
    failures = (
        event.step_failure_data.user_failure_data
        for event in result.get_step_failure_events()
    )
    return next((failure.description for failure in failures if failure), None)


class Executor:
    """Runs a dataset's Dagster jobs in this process."""

    def __init__(
        self,
        target: CommandTarget,
        days: list[str],
        show: Callable[[str], None],
    ) -> None:
        self._target = target
        self._dataset = target.dataset
        self._instance = target.instance
        self._tags = {
            "dagster/max_retries": "0",
            HOST_TAG: this_host(),
            COMMAND_TAG: "true",
        }
        if self._dataset.is_daily:
            self._tags[PLANNED_TAG] = f"{days[0]}/{days[-1]}"
        self._logger = logging.Logger("progress", logging.DEBUG)
        self._logger.addHandler(ProgressPrinter(show))
        fail_dead_runs(target.instance)

    def _execute(
        self,
        job: str | None,
        op: str,
        days: list[str],
        config: Mapping[str, Any],
        assets: list[dg.AssetKey] | None = None,
    ) -> dg.ExecuteInProcessResult:
        """Runs a job for these days in this process, with `config` for its step `op`."""
        run_config = {
            "ops": {op: {"config": config}},
            "loggers": {"console": {}},
        }
        day_tags = range_tags(days) if self._dataset.is_daily else {}
        with lasting_connections(self._instance):
            definition = job_with_logger(
                self._target.repository,
                job,
                self._logger,
            )
            return definition.execute_in_process(
                run_config,
                self._instance,
                raise_on_error=False,
                asset_selection=assets,
                tags=day_tags | self._tags,
            )

    def materialise(
        self,
        days: list[str],
        config: Mapping[str, Any],
        summary: Summary,
        *,
        rebuilds: bool,
    ) -> None:
        """Runs the dataset for these days, and adds what happened to `summary`."""
        dataset = self._dataset
        if rebuilds:
            assets = dataset.keys[1:]  # all but the raw rows
        elif dataset.job:
            assets = None  # the job has its own selection
        else:
            assets = dataset.keys
        result = self._execute(dataset.job, dataset.name, days, config, assets)
        self._add_failures(result, days, summary)

        with suppress(FabricAssetsError):  # its cause is among the failures
            lakehouse = self._target.spark.open_lakehouse()
            store = dataset.find_store(lakehouse, self._instance)
            for attempt in store.attempts.covering(days):
                if attempt.run_id == result.run_id:
                    summary.add_attempt(attempt)

    def _add_failures(
        self,
        result: dg.ExecuteInProcessResult,
        days: list[str],
        summary: Summary,
    ) -> None:
        if not result.success:
            cause_by_day = causes(
                self._instance,
                result.dagster_run,
                self._dataset,
            )
            if not cause_by_day:
                cause = _refusal(result) or "The run was stopped."
                cause_by_day = dict.fromkeys(days, cause)
            summary.failed |= cause_by_day
        for event in result.get_step_failure_events():
            data = event.step_failure_data
            if data.error_source and data.error_source.value == "INTERRUPT":
                summary.interrupted = True
            facts = (
                data.user_failure_data.metadata
                if data.user_failure_data
                else {}
            )
            cells = getattr(facts.get("bad_values"), "records", ())
            summary.notes += [f"  {name_cell(record.data)}" for record in cells]

    def trial(
        self,
        days: list[str],
        sample: float,
    ) -> tuple[dict[str, object], str | None]:
        """The trial's figures, and why it failed if it did."""
        named = self._dataset.timing.named
        result = self._execute(
            named("sales_trial"),
            named("trial"),
            days,
            {"sample": sample},
        )
        metadata: Mapping[str, dg.MetadataValue[Any]] = {}
        fault = None if result.success else "The trial was stopped."
        for event in result.all_events:
            if event.is_successful_output:
                metadata = event.step_output_data.metadata
            elif event.is_step_failure:
                data = event.step_failure_data
                fault = data.error_display_string
                if data.user_failure_data:
                    metadata = data.user_failure_data.metadata
                    fault = data.user_failure_data.description
        return {name: value.value for name, value in metadata.items()}, fault


def run_days(
    target: CommandTarget,
    first: date | None,
    last: date | None,
    options: Mapping[str, Any],
    sample: float | None = None,
    *,
    rebuilds: bool = False,
) -> bool:
    """Runs a dataset for a range of days and prints the totals. Returns whether all passed."""
    dataset = target.dataset
    timing = target.dataset.timing
    feed_options = options.keys() - RunConfig.model_fields.keys()
    if (sample or rebuilds or feed_options) and not target.is_feed:
        raise SettingsError(
            f"That is for a sales feed, and {dataset.name} is a notebook.",
        )
    if not dataset.is_daily and (first or last):
        raise SettingsError(f"{dataset.name} has no days.")
    days = checked_days(timing, first, last) if dataset.is_daily else [NO_DAY]
    with ExitStack() as stack:
        if timing.uses_sample and target.is_feed:
            err.print(
                f"{sample_runs.NOTICE} Its tables are in the lakehouse's folder"
                f" {SAMPLE}.",
            )
            if sample_runs.shows_real_days(target.instance, dataset):
                err.print(
                    "Dagster shows real days of this feed, so the run stays out of its"
                    " history.",
                )
                target = replace(
                    target,
                    instance=stack.enter_context(in_memory_instance()),
                )
        status = stack.enter_context(err.status("Starting"))
        executor = Executor(target, days, partial(show_progress, status))
        summary = Summary()
        if sample:
            return _show_trial(*executor.trial(days, sample))
        for start in range(0, len(days), timing.days_per_run):
            chunk = days[start : start + timing.days_per_run]
            show_progress(
                status,
                f"{name_days(chunk)} ({start} of {len(days)} days done)",
            )
            executor.materialise(chunk, options, summary, rebuilds=rebuilds)
            if summary.interrupted:
                break
    _show_totals(summary.records, is_feed=target.is_feed)
    for line in grouped(summary.failed, limit=len(summary.failed)):
        err.print(line, style="red")
    for note in summary.notes:
        err.print(note)
    return not summary.failed


def checked_days(
    settings: Timing,
    first: date | None,
    last: date | None,
) -> list[str]:
    """The days from `first` to `last`, by default yesterday. Raises if they cannot be run."""
    today = settings.now().date()
    newest = today if settings.refresh_today else today - timedelta(1)
    if last is None:
        # Yesterday, unless the range starts today and today may be run.
        yesterday = today - timedelta(days=1)
        last = max(yesterday, min(first or date.min, newest))
    first = first or last
    if max(first, last) > newest:
        raise SettingsError(
            f"{max(first, last)} is not over yet in {settings.timezone}. "
            "To run today's unfinished day, set SALES_REFRESH_TODAY=true.",
        )
    if first > last:
        raise SettingsError(f"--from {first} is after --to {last}.")
    if first < settings.start_date:
        raise SettingsError(
            f"{first} is before SALES_START_DATE, {settings.start_date}.",
        )
    return days_between(first, last)


def show_progress(status: Status, message: str) -> None:
    if err.is_terminal:
        status.update(Text(message))
    else:
        err.print(message)


def _show_totals(records: Mapping[str, DayRecord], *, is_feed: bool) -> None:
    """Prints a row for each day, and the sum of those that succeeded."""
    if not records:
        return
    rows = [
        _totals_row(day, record.status, [record.figures])
        for day, record in sorted(records.items())
    ]
    if len(rows) > 1:
        succeeded = [
            record.figures
            for record in records.values()
            if record.status == "succeeded"
        ]
        rows.append(
            _totals_row(
                "All",
                f"{len(succeeded)} of {len(records)}",
                succeeded,
            ),
        )
    header = ["Day", "Status", "Rows"]
    if is_feed:
        header += ["Rejected", "Orders", "Total"]
    print_table(header, (row[: len(header)] for row in rows))


def _totals_row(
    label: str,
    status: str,
    days: list[Figures],
) -> tuple[object, ...]:
    totals: dict[str, Decimal] = defaultdict(Decimal)
    for figures in days:
        for currency, total in figures.totals.items():
            totals[currency] += total
    rows = _sum_if_known([figures.rows for figures in days])
    rejected = _sum_if_known([figures.rejected for figures in days])
    orders = _sum_if_known([figures.counts.get("orders") for figures in days])
    return (label, status, rows, rejected, orders, name_totals(totals))


def _sum_if_known(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _show_trial(figures: Mapping[str, object], fault: str | None) -> bool:
    for name, value in figures.items():
        out.print(f"{name.replace('_', ' ')}: {value}")
    if fault:
        err.print(fault, style="red")
    out.print("This was a trial: nothing was published.")
    return not fault
