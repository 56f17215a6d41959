"""Declares the schedules and sensors. Their bodies are imported when they first tick."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import dagster as dg

from fabric_assets.compute.runner import dagster_errors
from fabric_assets.errors import SettingsError
from fabric_assets.sales.assets import spark_of
from fabric_assets.settings import Settings

if TYPE_CHECKING:
    from fabric_assets.sales.feed import Feed

_ENDINGS = {
    "success": dg.DagsterRunStatus.SUCCESS,
    "failure": dg.DagsterRunStatus.FAILURE,
    "cancel": dg.DagsterRunStatus.CANCELED,
}


def automation(settings: Settings) -> dg.Definitions:
    named = settings.named
    resources = {named("sales_spark")}
    interval = settings.sales_sensor_seconds
    # What spends capacity starts switched off; what only keeps watch starts switched on.
    spending = "RUNNING" if settings.sales_automation else "STOPPED"
    has_channel = any(
        (
            settings.alert_email_to,
            settings.alert_teams_url,
            settings.alert_slack_url,
            settings.alert_webhook_url,
        )
    )

    def feed_of(context: Any) -> "Feed":
        from fabric_assets.sales.feed import Feed

        return Feed(settings, spark_of(context, settings).open_lakehouse())

    def on_schedule(context: dg.ScheduleEvaluationContext) -> Iterator[Any]:
        from fabric_assets.automation.requests import scheduled

        requests = scheduled(feed_of(context), context.instance, context.scheduled_execution_time)
        yield from requests
        if not requests:
            yield dg.SkipReason("Nothing has changed, or a run is under way.")

    try:
        schedule = dg.ScheduleDefinition(
            named("sales_schedule"),
            description="Runs yesterday, unless it is published from unchanged input.",
            cron_schedule=settings.sales_cron,
            execution_timezone=settings.sales_timezone,
            job_name=named("sales_job"),
            execution_fn=on_schedule,
            required_resource_keys=resources,
            default_status=dg.DefaultScheduleStatus[spending],
        )
    except dg.DagsterInvalidDefinitionError:
        raise SettingsError(
            f"SALES_CRON: '{settings.sales_cron}' is not five cron fields"
        ) from None

    def sensor(
        name: str, status: str, job: str | None = None
    ) -> Callable[..., dg.SensorDefinition]:
        return dg.sensor(
            job,
            name=named(name),
            minimum_interval_seconds=interval,
            required_resource_keys=resources,
            default_status=dg.DefaultSensorStatus[status],
        )

    @sensor("sales_input_sensor", spending, named("sales_job"))
    def input_sensor(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Requests each recent day whose input is new, late or changed, once for each version."""
        from fabric_assets.automation.requests import for_new_input

        return for_new_input(feed_of(context), context.instance, context.cursor)

    @sensor("sales_watchdog", "RUNNING")
    def watchdog(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Closes attempts whose process died, and cancels Fabric jobs that nobody will collect."""
        from fabric_assets.automation.dead_runs import fail_dead_runs
        from fabric_assets.automation.watch import sweep

        fail_dead_runs(context.instance)
        # Just opening the UI makes no request to Fabric.
        recent = dg.RunsFilter(updated_after=datetime.now(UTC) - timedelta(2))
        if not settings.sales_automation and not context.instance.get_runs_count(recent):
            return dg.SkipReason("Nothing has run lately.")
        return dg.SkipReason(sweep(feed_of(context), spark_of(context, settings), context.instance))

    @sensor("sales_alerts", "RUNNING" if has_channel else "STOPPED")
    def alerts(context: dg.SensorEvaluationContext) -> dg.SkipReason:
        """Alerts once for a failure, a missed deadline and a recovery."""
        from fabric_assets.automation.alerts import tick

        return dg.SkipReason(tick(context, settings, lambda: feed_of(context)))

    def status_sensor(ending: str) -> dg.SensorDefinition:
        def record(context: dg.RunStatusSensorContext) -> None:
            from fabric_assets.automation.runs import days_of
            from fabric_assets.automation.watch import record_ending

            if days_of(context.instance, context.dagster_run, settings):
                record_ending(feed_of(context), context.instance, context.dagster_run)

        return dg.RunStatusSensorDefinition(
            named(f"job_status_on_{ending}"),
            _ENDINGS[ending],
            record,
            description="Keeps job_status current when a run ends.",
            minimum_interval_seconds=interval,
            required_resource_keys=resources,
            default_status=dg.DefaultSensorStatus.RUNNING,
        )

    @dg.op(name=named("tidy"), required_resource_keys=resources)
    def tidy(context: dg.OpExecutionContext) -> None:
        from fabric_assets.automation.upkeep import tidy_up

        with dagster_errors():
            removed = tidy_up(feed_of(context), spark_of(context, settings), context.instance)
        context.add_output_metadata({"files_removed": removed})

    @dg.job(name=named("sales_upkeep"))
    def upkeep() -> None:
        """Removes abandoned, replaced and rejected files after their retention period."""
        tidy()

    upkeep_schedule = dg.ScheduleDefinition(
        named("sales_upkeep_schedule"),
        job=upkeep,
        cron_schedule="30 12 * * *",
        execution_timezone=settings.sales_timezone,
        default_status=dg.DefaultScheduleStatus[spending],
    )
    return dg.Definitions(
        jobs=[upkeep],
        schedules=[schedule, upkeep_schedule],
        sensors=[input_sensor, watchdog, alerts, *map(status_sensor, _ENDINGS)],
    )
