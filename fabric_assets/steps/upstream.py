"""When an asset that reads a published table is due."""

from typing import Any

import dagster as dg


def when_upstream_is_published(
    *,
    daily: bool = True,
) -> "dg.AutomationCondition[Any]":
    """Requests each day, however old, once for each time that an upstream asset publishes it.

    One bad day fails a backfill's upstream step, so Dagster skips the downstream step
    for all days. `eager()` leaves them so: it looks at the latest day only, and trusts
    the run that updated the upstream asset to update this one too.

    Days that were published before the condition was switched on are not requested.
    Pass `daily=False` for an asset without partitions, which would otherwise wait until
    every day of an upstream asset's history is published.

    Example:
        @dg.asset(
            deps=["aggregated_sales"],
            partitions_def=daily_partitions(),
            automation_condition=when_upstream_is_published(),
        )
        def daily_report(): ...
    """
    when = dg.AutomationCondition
    published = when.any_deps_match(when.newly_updated())
    # Not one since(a | b): `|` drops the times by which Dagster orders the events of
    # one tick.
    not_yet_followed = published.since(
        when.newly_requested(),
    ) & published.since(when.newly_updated())
    # A run that was already under way may have read the old rows, so its end settles
    # nothing. Two assets that start on the same tick are taken to share a run, and so
    # to run in order: Dagster's executed_with_root_target() knows only the last day of
    # a range.
    running = when.run_in_progress()
    upstream_is_active = when.any_deps_match(running | when.newly_updated())
    shares_run = (running.newly_true() & upstream_is_active).since(~running)
    overtaken = (published & running & ~shares_run).since(
        when.newly_requested(),
    )
    # An external table is never materialized, so it would count as missing for good.
    materializable = dg.AssetSelection.all()
    has_input = (
        ~when.any_deps_missing().allow(materializable)
        if daily
        else when.all_deps_match(~when.missing()).allow(materializable)
    )
    return (
        (not_yet_followed | overtaken)
        & has_input
        & ~when.any_deps_in_progress()
        & ~when.in_progress()
    ).with_label("when_upstream_is_published")
