"""A trial run: a fraction of the rows, timed and counted, with nothing published."""

from dataclasses import replace
from typing import Any

import dagster as dg

from fabric_assets.engines.runner import SparkResource
from fabric_assets.errors import SettingsError
from fabric_assets.ids import new_token
from fabric_assets.lakehouse.days import grouped
from fabric_assets.sales.config import TrialConfig
from fabric_assets.sales.feed import Feed
from fabric_assets.sales.inputs import requests
from fabric_assets.sales.inputs.files import find_inputs
from fabric_assets.steps.dataset import NO_DAY_CHOSEN, names_days, read_config
from fabric_assets.steps.spark_jobs import work_folder


def trial(
    context: dg.OpExecutionContext,
    feed: Feed,
    spark: SparkResource,
) -> dict[str, Any]:
    """Does all that a run does on Spark, into a folder that is then deleted."""
    config, refusal = read_config(TrialConfig, context.op_config)
    if refusal or not names_days(context):
        raise SettingsError(refusal or NO_DAY_CHOSEN)
    days = context.partition_keys
    inputs = find_inputs(feed.settings, feed.lakehouse, days)
    problems = {
        day: day_input.missing
        for day, day_input in inputs.days.items()
        if day_input.missing
    }
    ready = [
        day for day in days if inputs.days[day].files and day not in problems
    ]
    if not ready:
        raise SettingsError(
            next(iter(problems.values()), "These days have no input to try."),
        )
    request = requests.load_request(feed, feed.settings.rules(), inputs, ready)
    with spark.claim(context, [], new_token()) as job:
        scratch = feed.lakehouse.uri(work_folder(feed, job))
        request = replace(
            request,
            sample=config.sample,
            raw_uri=f"{scratch}/raw",
            totals_uri=f"{scratch}/totals",
            rejects_uri=f"{scratch}/rejects",
        )
        compute = spark.compute.overridden_by(config.compute)
        result, outcome = requests.run_request(feed, job, request, compute)
    feed.lakehouse.delete_folder(work_folder(feed, job))

    for day in ready:
        if problem := (
            result.days[day].problem if day in result.days else result.problem
        ):
            problems[day] = problem.message
    counts = {
        name: sum(getattr(day, name) for day in result.days.values())
        for name in ("rows", "filtered", "rejected")
    }
    estimate = round(counts["rows"] / config.sample)
    report = {
        "sample": config.sample,
        **counts,
        "estimated_full_rows": estimate,
        **outcome.metadata,
    }
    if config.sample < 1 and not any(counts.values()):
        del report["estimated_full_rows"]
        report["hint"] = (
            f"A sample of {config.sample * 100:g}% took no row, so this trial shows"
            " nothing about the input. For a small file, set sample to 1."
        )
        context.log.warning(report["hint"])
    context.log.info(f"Trial: {report}. Nothing was published.")
    if problems:
        message = "\n".join(grouped(problems))
        raise dg.Failure(message, report, allow_retries=False)
    return report
