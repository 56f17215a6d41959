"""`fabric-assets run`: the same job as the UI's, in this process."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from rich.status import Status
from rich.text import Text

from fabric_assets.cli.home import open_instance
from fabric_assets.cli.output import err, money, out, print_table
from fabric_assets.compute import jvm
from fabric_assets.errors import FabricAssetsError, SettingsError
from fabric_assets.lakehouse.files import Lakehouse
from fabric_assets.sales.inputs import days_between, find_inputs
from fabric_assets.sales.wording import grouped, name_days
from fabric_assets.settings import Settings

if TYPE_CHECKING:
    import dagster as dg

    from fabric_assets.status.attempts import DayRecord


def run_days(
    settings: Settings,
    first: date | None,
    last: date | None,
    options: Mapping[str, Any],
    sample: float | None,
) -> bool:
    settings, days = _checked_days(settings, first, last)
    if not settings.on_fabric:
        _start_spark(settings, days)
    if settings.uses_sample:
        err.print(f"SALES_INPUT is not set, so this is sample data, in {settings.local_folder}.")

    with err.status("Starting") as status, open_instance() as instance:
        import dagster as dg

        from fabric_assets import wiring
        from fabric_assets.automation.runs import causes, range_tags
        from fabric_assets.sales.feed import Feed

        spark = wiring.spark_resource(settings)
        feed = Feed(settings, spark.open_lakehouse())
        loggers = dg.Definitions(
            loggers={"console": dg.LoggerDefinition(lambda _: _logger(status))}
        )
        definitions = dg.Definitions.merge(wiring.build_definitions(settings, spark), loggers)

        def execute(job: str, op: str, chunk: list[str], config: Mapping[str, Any]) -> Any:
            return definitions.resolve_job_def(settings.named(job)).execute_in_process(
                {"ops": {settings.named(op): {"config": config}}, "loggers": {"console": {}}},
                instance,
                raise_on_error=False,
                tags={**range_tags(chunk), "dagster/max_retries": "0"},
            )

        if sample:
            return _show_trial(execute("sales_trial", "trial", days, {"sample": sample}))

        records: dict[str, DayRecord] = {}
        failed: dict[str, str] = {}
        notes: list[str] = []
        for start in range(0, len(days), settings.sales_days_per_run):
            chunk = days[start : start + settings.sales_days_per_run]
            _progress(status, f"{name_days(chunk)} ({start} of {len(days)} days done)")
            result = execute("sales_job", "sales", chunk, options)
            if not result.success:
                failed |= causes(instance, result.dagster_run, settings) or dict.fromkeys(
                    chunk, "Stopped."
                )
                notes += _bad_rows(result)
            with suppress(FabricAssetsError):  # its cause is among the failures
                for attempt in feed.attempts.covering(chunk):
                    if attempt.run_id == result.run_id:
                        records |= attempt.days
                        if attempt.rejects:
                            notes.append(f"Rejected rows are kept in {attempt.rejects}.")
            if result.dagster_run.status == dg.DagsterRunStatus.CANCELED or any(
                record.status == "cancelled" for record in records.values()
            ):
                break
    _show_totals(records)
    for line in grouped(failed, limit=len(failed)):
        err.print(line, style="red")
    for note in notes:
        err.print(note)
    return not failed


def _checked_days(
    settings: Settings, first: date | None, last: date | None
) -> tuple[Settings, list[str]]:
    today = settings.now().date()
    newest = today if settings.sales_refresh_today else today - timedelta(1)
    last = last or max(today - timedelta(1), min(first or date.min, newest))
    first = first or last
    if max(first, last) > newest:
        raise SettingsError(
            f"{max(first, last)} is not over yet in {settings.sales_timezone}. "
            "To run today's unfinished day, set SALES_REFRESH_TODAY=true."
        )
    if first > last:
        raise SettingsError(f"--from {first} is after --to {last}.")
    changes: dict[str, Any] = {"sales_retries": 0}  # nobody sits out the waits at a terminal
    if first < settings.sales_start_date:
        if "sales_start_date" in settings.model_fields_set:
            raise SettingsError(f"{first} is before SALES_START_DATE, {settings.sales_start_date}.")
        err.print(f"To see these days in the UI, set SALES_START_DATE={first}.")
        changes["sales_start_date"] = first
    return settings.model_copy(update=changes), days_between(first, last)


def _start_spark(settings: Settings, days: list[str]) -> None:
    """While Dagster loads, and only if there is something to read."""
    inputs = find_inputs(settings, Lakehouse.in_folder(settings.local_folder), days)
    if files := inputs.files([day for day in days if not inputs.days[day].missing]):
        jvm.start_early(settings.fabric_spark_properties, sum(file.size for file in files))


def _progress(status: Status, message: str) -> None:
    if err.is_terminal:
        status.update(Text(message))
    else:
        err.print(message)


def _logger(status: Status) -> logging.Logger:
    class Progress(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            meta = getattr(record, "dagster_meta", {})
            if record.levelno == logging.INFO and not getattr(record, "dagster_event", None):
                _progress(status, meta.get("orig_message", ""))

    logger = logging.Logger("progress", logging.INFO)
    logger.addHandler(Progress())
    return logger


def _bad_rows(result: "dg.ExecuteInProcessResult") -> list[str]:
    rows = []
    for event in result.get_step_failure_events():
        failure = event.step_failure_data.user_failure_data
        if failure and (table := failure.metadata.get("rows")):
            rows += [f"  {record.data['row']}" for record in getattr(table, "records", ())]
    return rows


def _show_totals(records: "Mapping[str, DayRecord]") -> None:
    good = [record for record in records.values() if record.status == "succeeded"]
    rows: list[tuple[object, ...]] = [
        (day, r.status, r.rows, r.rejected, r.orders, None if r.total is None else money(r.total))
        for day, r in sorted(records.items())
    ]
    if len(rows) > 1:
        sums = [sum(getattr(r, name) for r in good) for name in ("rows", "rejected", "orders")]
        total = sum((record.total or Decimal(0) for record in good), Decimal(0))
        rows.append(("All", f"{len(good)} of {len(records)}", *sums, money(total)))
    if rows:
        print_table(("Day", "Status", "Rows", "Rejected", "Orders", "Total"), rows)


def _show_trial(result: "dg.ExecuteInProcessResult") -> bool:
    for event in result.all_events:
        failure = event.step_failure_data if event.is_step_failure else None
        report = event.step_output_data if event.is_successful_output else None
        for name, value in getattr(
            report or (failure and failure.user_failure_data), "metadata", {}
        ).items():
            out.print(f"{name.replace('_', ' ')}: {value.value}")
        if failure:
            cause = failure.user_failure_data
            err.print(cause.description if cause else failure.error_display_string, style="red")
    out.print("This was a trial: nothing was published.")
    return result.success
