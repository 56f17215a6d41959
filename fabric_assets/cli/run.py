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
from fabric_assets.lakehouse.days import NO_DAY, days_between, grouped, name_days
from fabric_assets.lakehouse.files import SAMPLE
from fabric_assets.publish.attempts import DayRecord, Figures
from fabric_assets.sales.inputs.preview import name_cell
from fabric_assets.steps import sample_runs
from fabric_assets.steps.dataset import COMMAND_TAG, PLANNED_TAG, RunConfig, range_tags
from fabric_assets.steps.metadata import name_totals


@dataclass
class Summary:
    records: dict[str, DayRecord] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    interrupted: bool = False


class ProgressPrinter(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        message = getattr(record, "dagster_meta", {}).get("orig_message", "")
        if "blocked by limit" in message:
            self._show("Waiting for another Spark run to finish.")
        elif record.levelno == logging.INFO and not getattr(
            record, "dagster_event", None
        ):
            self._show(message)


def _refusal(result: dg.ExecuteInProcessResult) -> str | None:
    """The message of a step that failed with no day at fault."""
    failures = (
        e.step_failure_data.user_failure_data for e in result.get_step_failure_events()
    )
    return next((failure.description for failure in failures if failure), None)


class Executor:
    def __init__(
        self, target: CommandTarget, days: list[str], show: Callable[[str], None]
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
        with lasting_connections(self._instance):
            return job_with_logger(
                self._target.repository, job, self._logger
            ).execute_in_process(
                {"ops": {op: {"config": config}}, "loggers": {"console": {}}},
                self._instance,
                raise_on_error=False,
                asset_selection=assets,
                tags=(range_tags(days) if self._dataset.is_daily else {}) | self._tags,
            )

    def materialise(
        self,
        days: list[str],
        config: Mapping[str, Any],
        summary: Summary,
        *,
        rebuilds: bool,
    ) -> None:
        dataset = self._dataset
        assets = dataset.keys[1:] if rebuilds else None if dataset.job else dataset.keys
        result = self._execute(dataset.job, dataset.name, days, config, assets)
        if not result.success:
            found = causes(self._instance, result.dagster_run, dataset)
            summary.failed |= found or dict.fromkeys(
                days, _refusal(result) or "The run was stopped."
            )
        for event in result.get_step_failure_events():
            data = event.step_failure_data
            summary.interrupted |= bool(
                data.error_source and data.error_source.value == "INTERRUPT"
            )
            facts = data.user_failure_data.metadata if data.user_failure_data else {}
            cells = getattr(facts.get("bad_values"), "records", ())
            summary.notes += [f"  {name_cell(record.data)}" for record in cells]
        with suppress(FabricAssetsError):  # its cause is among the failures
            store = dataset.find_store(
                self._target.spark.open_lakehouse(), self._instance
            )
            for attempt in store.attempts.covering(days):
                if attempt.run_id == result.run_id:
                    summary.records |= attempt.days
                    summary.failed |= {
                        day: r.error for day, r in attempt.days.items() if r.error
                    }
                    notes = {
                        day: " ".join(filter(None, [r.note, *r.warnings.values()]))
                        for day, r in attempt.days.items()
                    }
                    summary.notes += grouped(
                        {day: note for day, note in notes.items() if note}
                    )
                    if attempt.rejects:
                        summary.notes.append(
                            f"Rejected rows are kept in {attempt.rejects}."
                        )

    def trial(
        self, days: list[str], sample: float
    ) -> tuple[dict[str, object], str | None]:
        """The trial's figures, and why it failed if it did."""
        named = self._dataset.timing.named
        result = self._execute(
            named("sales_trial"), named("trial"), days, {"sample": sample}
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
    dataset = target.dataset
    timing = target.dataset.timing
    if (
        sample or rebuilds or options.keys() - RunConfig.model_fields.keys()
    ) and not target.is_feed:
        raise SettingsError(
            f"That is for a sales feed, and {dataset.name} is a notebook."
        )
    if not dataset.is_daily and (first or last):
        raise SettingsError(f"{dataset.name} has no days.")
    days = checked_days(timing, first, last) if dataset.is_daily else [NO_DAY]
    with ExitStack() as stack:
        if timing.uses_sample and target.is_feed:
            err.print(
                f"{sample_runs.NOTICE} Its tables are in the lakehouse's folder"
                f" {SAMPLE}."
            )
            if sample_runs.shows_real_days(target.instance, dataset):
                err.print(
                    "Dagster shows real days of this feed, so the run stays out of its"
                    " history."
                )
                target = replace(
                    target, instance=stack.enter_context(in_memory_instance())
                )
        status = stack.enter_context(err.status("Starting"))
        executor = Executor(target, days, partial(show_progress, status))
        summary = Summary()
        if sample:
            return _show_trial(*executor.trial(days, sample))
        for start in range(0, len(days), timing.days_per_run):
            chunk = days[start : start + timing.days_per_run]
            show_progress(
                status, f"{name_days(chunk)} ({start} of {len(days)} days done)"
            )
            executor.materialise(chunk, options, summary, rebuilds=rebuilds)
            if summary.interrupted:
                break
    _show_totals(summary.records, 6 if target.is_feed else 3)
    for line in grouped(summary.failed, limit=len(summary.failed)):
        err.print(line, style="red")
    for note in summary.notes:
        err.print(note)
    return not summary.failed


def checked_days(settings: Timing, first: date | None, last: date | None) -> list[str]:
    today = settings.now().date()
    newest = today if settings.refresh_today else today - timedelta(1)
    last = last or max(today - timedelta(1), min(first or date.min, newest))
    first = first or last
    if max(first, last) > newest:
        raise SettingsError(
            f"{max(first, last)} is not over yet in {settings.timezone}. "
            "To run today's unfinished day, set SALES_REFRESH_TODAY=true."
        )
    if first > last:
        raise SettingsError(f"--from {first} is after --to {last}.")
    if first < settings.start_date:
        raise SettingsError(
            f"{first} is before SALES_START_DATE, {settings.start_date}."
        )
    return days_between(first, last)


def show_progress(status: Status, message: str) -> None:
    if err.is_terminal:
        status.update(Text(message))
    else:
        err.print(message)


def _show_totals(records: Mapping[str, DayRecord], width: int) -> None:
    def row(label: str, status: str, days: list[Figures]) -> tuple[object, ...]:
        totals: dict[str, Decimal] = defaultdict(Decimal)
        for figures in days:
            for currency, total in figures.totals.items():
                totals[currency] += total
        columns = [[f.rows, f.rejected, f.counts.get("orders")] for f in days]
        sums = [
            None if None in found else sum(filter(None, found))
            for found in zip(*columns, strict=True)
        ]
        return (label, status, *(sums or [0, 0, 0]), name_totals(totals))

    rows = [
        row(day, record.status, [record.figures])
        for day, record in sorted(records.items())
    ]
    if len(rows) > 1:
        good = [
            record.figures
            for record in records.values()
            if record.status == "succeeded"
        ]
        rows.append(row("All", f"{len(good)} of {len(records)}", good))
    if rows:
        header = ("Day", "Status", "Rows", "Rejected", "Orders", "Total")
        print_table(header[:width], (found[:width] for found in rows))


def _show_trial(figures: Mapping[str, object], fault: str | None) -> bool:
    for name, value in figures.items():
        out.print(f"{name.replace('_', ' ')}: {value}")
    if fault:
        err.print(fault, style="red")
    out.print("This was a trial: nothing was published.")
    return not fault
