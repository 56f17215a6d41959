"""A feed that has run for years, and the time that its sensors then take."""

import time
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median

import dagster as dg

from fabric_assets import Settings, build_definitions
from fabric_assets.lakehouse.days import days_between
from fabric_assets.sales.feed import Feed
from fabric_assets.steps.dataset import range_tags
from fabric_assets_tests.support.fake_spark import ScriptedSpark

_TICKS = 7


def settings_of(folder: Path, last: date, days: int) -> dict[str, str]:
    return {
        "SALES_INPUT": str(folder / "input" / "{date}.csv"),
        "SALES_START_DATE": str(last - timedelta(days - 1)),
    }


def _settings(folder: Path, last: date, days: int) -> Settings:
    given = {
        name.lower(): value
        for name, value in settings_of(folder, last, days).items()
    }
    return Settings.model_validate(
        {**given, "local_lakehouse": folder / "kept" / "out"}
    )


def build(folder: Path, last: date, days: int, attempts: int) -> None:
    """Publishes each day, by the tests' writer without a JVM, into `kept/out` and `kept/home`.

    The further attempts are copies of those records, each of one day.
    """
    settings = _settings(folder, last, days)
    every_day = days_between(settings.sales_start_date, last)
    (folder / "input").mkdir(parents=True)
    for day in every_day:
        rows = "".join(f"{day},{n}.50\n" for n in range(10))
        (folder / "input" / f"{day}.csv").write_text(
            f"order_date,amount\n{rows}"
        )
    spark = ScriptedSpark(folder=str(settings.local_lakehouse))
    job = build_definitions(settings, spark).resolve_job_def("sales_job")
    quiet = {"loggers": {"console": {"config": {"log_level": "ERROR"}}}}
    with dg.DagsterInstance.from_config(
        str(folder / "kept" / "home")
    ) as instance:
        for start in range(0, days, 366):
            job.execute_in_process(
                quiet, instance, tags=range_tags(every_day[start : start + 366])
            )

    feed = Feed.of(settings.feed(), spark.open_lakehouse())
    made = {
        day: attempt
        for attempt in feed.attempts.covering(every_day)
        for day in attempt.days
    }
    for n in range(attempts):
        day = every_day[n * days // attempts]
        now = datetime.now(UTC)
        facts = {
            "id": f"{now:%Y%m%dT%H%M%S%f}-{n:06}",
            "start_time": now,
            "end_time": now,
        }
        copy = (
            made[day]
            .of_days([day])
            .model_copy(update={**facts, "day_count": 1})
        )
        feed.attempts.file(copy, "ended")
    feed.refresh_status(every_day)


def tick_seconds(folder: Path, last: date, days: int) -> dict[str, float]:
    """In this process, as Dagster's code server has it: each sensor keeps its cursor."""
    settings = _settings(folder, last, days).model_copy(
        update={"sales_settle_seconds": 0}
    )
    definitions = build_definitions(settings)
    cursors: dict[str, str | None] = {}
    with dg.DagsterInstance.from_config(
        str(folder / "kept" / "home")
    ) as instance:

        def tick(name: str) -> None:
            with dg.build_sensor_context(
                instance,
                cursors.get(name),
                definitions=definitions,
                resources=definitions.resources,
            ) as context:
                cursors[name] = (
                    definitions.resolve_sensor_def(name)
                    .evaluate_tick(context)
                    .cursor
                )

        works: dict[str, Callable[[], None]] = {
            f"a tick of {sensor.name}": partial(tick, sensor.name)
            for sensor in definitions.sensors or ()
        }
        return {
            name: median(_seconds(work) for _ in range(_TICKS))
            for name, work in works.items()
        }


def _seconds(work: Callable[[], None]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
