"""Declares a dataset's schedules and sensors.

Their bodies are imported when they first tick.
"""

import inspect
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import dagster as dg

from fabric_assets.config import Alerting, Timing
from fabric_assets.dagster_internals import is_preview
from fabric_assets.engines.runner import dagster_errors
from fabric_assets.steps import sample_runs
from fabric_assets.steps.dataset import AnyDataset, Dataset

_ENDINGS = {
    "success": dg.DagsterRunStatus.SUCCESS,
    "failure": dg.DagsterRunStatus.FAILURE,
    "cancel": dg.DagsterRunStatus.CANCELED,
}
Tick = dg.SensorEvaluationContext
# Without automation, the watchdog rests if nothing ran for so long.
_RECENT = timedelta(days=2)
_UPKEEP_CRON = "30 12 * * *"  # far from the night's runs


def _sensor(
    dataset: AnyDataset,
    timing: Timing,
    suffix: str,
    *,
    starts_on: bool,
    job: str | None = None,
) -> Callable[..., dg.SensorDefinition]:
    """A decorator that declares one of a dataset's sensors.

    The function's docstring becomes the description, which Dagster would not do by
    itself.
    """

    def declare(evaluate: Callable[..., Any]) -> dg.SensorDefinition:
        return dg.sensor(
            job,
            name=f"{dataset.name}_{suffix}",
            description=inspect.getdoc(evaluate),
            minimum_interval_seconds=timing.sensor_seconds,
            required_resource_keys={dataset.resource_key},
            default_status=dg.DefaultSensorStatus[
                "RUNNING" if starts_on else "STOPPED"
            ],
        )(evaluate)

    return declare


def schedule_status(timing: Timing) -> dg.DefaultScheduleStatus:
    """Whether a schedule starts switched on, which it does only with `automation`.

    What spends capacity starts switched off. What only keeps watch starts switched on.
    """
    return dg.DefaultScheduleStatus[
        "RUNNING" if timing.automation else "STOPPED"
    ]


def daily_runs(dataset: Dataset, job: str, timing: Timing) -> dg.Definitions:
    """The schedule and the sensor that run `job` for the days that are due."""

    def on_schedule(context: dg.ScheduleEvaluationContext) -> Iterator[Any]:
        from fabric_assets.automation.requests import scheduled

        when = context.scheduled_execution_time
        requests = scheduled(
            dataset,
            dataset.open(context),
            timing,
            context.instance,
            when,
        )
        yield from requests
        if not requests:
            yield dg.SkipReason("Nothing has changed, or a run is under way.")

    schedule = dg.ScheduleDefinition(
        f"{dataset.name}_schedule",
        description="Runs yesterday, unless it is published from unchanged input.",
        cron_schedule=timing.cron,
        execution_timezone=timing.timezone,
        job_name=job,
        execution_fn=on_schedule,
        required_resource_keys={dataset.resource_key},
        default_status=schedule_status(timing),
    )

    @_sensor(
        dataset,
        timing,
        "input_sensor",
        starts_on=timing.automation,
        job=job,
    )
    def input_sensor(context: Tick) -> dg.SensorResult:
        """Requests each recent day whose input is new, late or changed, or that met a fault."""
        from fabric_assets.automation.requests import for_new_input

        store = dataset.open(context)
        return for_new_input(
            dataset,
            store,
            timing,
            context.instance,
            context.cursor,
        )

    return dg.Definitions(schedules=[schedule], sensors=[input_sensor])


def watchdog_sensor(dataset: AnyDataset, timing: Timing) -> dg.SensorDefinition:
    """The sensor that cleans up after runs whose process has died."""

    @_sensor(dataset, timing, "watchdog", starts_on=True)
    def watchdog(context: Tick) -> dg.SkipReason:
        """Closes dead attempts, and cancels abandoned Fabric jobs."""
        from fabric_assets.automation.watchdog import fail_dead_runs, sweep

        fail_dead_runs(context.instance)
        if not timing.uses_sample:
            sample_runs.withdraw(context.instance, dataset)
        # Just opening the UI makes no request to Fabric.
        recent = dg.RunsFilter(updated_after=datetime.now(UTC) - _RECENT)
        if not timing.automation and not context.instance.get_run_records(
            recent,
            1,
        ):
            return dg.SkipReason("Nothing has run lately.")
        store = dataset.open(context)
        grace = timedelta(minutes=timing.orphan_minutes)
        return dg.SkipReason(
            sweep(store, dataset.spark(context), context.instance, grace),
        )

    return watchdog


def alerts_sensor(
    dataset: AnyDataset,
    timing: Timing,
    alerting: Alerting,
) -> dg.SensorDefinition:
    """The sensor that sends a dataset's alerts."""

    @_sensor(dataset, timing, "alerts", starts_on=alerting.has_channel)
    def alerts(context: Tick) -> dg.SkipReason:
        """Alerts once for a failure, a missed deadline, a warning and a recovery."""
        from fabric_assets.automation.alert_rules import AlertRules, AlertState
        from fabric_assets.automation.alerts import send_alerts, step_alerts
        from fabric_assets.automation.channels import Alert
        from fabric_assets.automation.runs import busy_days

        def failures(rules: AlertRules) -> list[Alert]:
            failed = [] if is_busy else rules.failed_runs()
            if not dataset.has_deadline:
                return failed
            return failed + rules.lateness(timing, timing.now())

        if is_preview(context):
            return dg.SkipReason("A preview sends no alerts.")
        is_busy = step_alerts(dataset) and busy_days(context.instance, dataset)
        if is_busy and not dataset.has_deadline:
            return dg.SkipReason(
                "A run is under way, and will alert by itself.",
            )
        state = AlertState.model_validate_json(context.cursor or "{}")
        sent = send_alerts(context, dataset, alerting, state, failures)
        context.update_cursor(state.model_dump_json())
        return dg.SkipReason(sent)

    return alerts


def status_sensors(
    dataset: Dataset,
    timing: Timing,
    name: str,
) -> list[dg.SensorDefinition]:
    """The sensors that bring `job_status` up to date when a run of the dataset ends."""

    def record(context: dg.RunStatusSensorContext) -> None:
        from fabric_assets.automation.runs import days_of
        from fabric_assets.automation.watchdog import record_ending

        if days_of(context.instance, context.dagster_run, dataset):
            record_ending(
                dataset,
                dataset.open(context),
                context.instance,
                context.dagster_run,
            )

    return ending_sensors(dataset, timing, name, record)


def ending_sensors(
    dataset: AnyDataset,
    timing: Timing,
    name: str,
    record: Callable[[dg.RunStatusSensorContext], None],
) -> list[dg.SensorDefinition]:
    """Sensors that call `record` for each run that ends, however it does."""
    return [
        dg.RunStatusSensorDefinition(
            f"{name}_on_{ending}",
            status,
            record,
            description="Keeps job_status current when a run ends.",
            minimum_interval_seconds=timing.sensor_seconds,
            required_resource_keys={dataset.resource_key},
            default_status=dg.DefaultSensorStatus.RUNNING,
        )
        for ending, status in _ENDINGS.items()
    ]


def daily_upkeep(dataset: Dataset, timing: Timing) -> dg.Definitions:
    """The job that tidies a dataset's files, with its schedule."""
    description = "Removes abandoned, replaced and rejected files after their retention period."

    @dg.op(
        name=f"{dataset.name}_tidy",
        required_resource_keys={dataset.resource_key},
    )
    def tidy(context: dg.OpExecutionContext) -> None:
        from fabric_assets.automation.upkeep import tidy_up

        with dagster_errors():
            removed = tidy_up(
                dataset.open(context),
                timing,
                dataset.spark(context),
                context.instance,
            )
        context.add_output_metadata({"files_removed": removed})

    @dg.job(name=f"{dataset.name}_upkeep", description=description)
    def upkeep() -> None:
        tidy()

    schedule = dg.ScheduleDefinition(
        f"{dataset.name}_upkeep_schedule",
        description=description,
        job=upkeep,
        cron_schedule=_UPKEEP_CRON,
        execution_timezone=timing.timezone,
        default_status=schedule_status(timing),
    )
    return dg.Definitions(jobs=[upkeep], schedules=[schedule])
