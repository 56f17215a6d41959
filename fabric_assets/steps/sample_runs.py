"""Keeps runs on sample data from passing for real days in Dagster's history."""

from collections.abc import Collection

import dagster as dg

from fabric_assets.dagster_internals import (
    fail_days,
    latest_materialisations,
    run_events,
    tag_run,
)
from fabric_assets.ids import fingerprint
from fabric_assets.steps.dataset import AnyDataset, Dataset, find_runs

NOTICE = "Made-up sample data, because SALES_INPUT is not set."

ASSET_TAG = "sample-data"
_TAG = "fabric-assets/sample"
_NOT_REAL = 'The day was run only on sample data. Use "Materialize".'


def mark(context: dg.AssetExecutionContext, dataset: Dataset) -> None:
    tag_run(
        context.instance,
        context.run.run_id,
        {_TAG: dataset.name, _tag(dataset): "true"},
    )


def _tag(dataset: AnyDataset) -> str:
    """One run may hold several datasets."""
    return f"{_TAG}-{fingerprint(dataset.name)}"


def shows_real_days(instance: dg.DagsterInstance, dataset: Dataset) -> bool:
    for record in instance.fetch_materializations(dataset.last_asset, 1).records:
        run = instance.get_run_by_id(record.run_id) if record.run_id else None
        return run is None or _TAG not in run.tags
    return False


def withdraw(
    instance: dg.DagsterInstance, dataset: AnyDataset, but: Collection[str] = ()
) -> None:
    """Once there is real input, turns red each day that shows sample data.

    History stays.
    """
    tags = {_tag(dataset): "true"}, {_TAG: dataset.name}
    runs = {
        run.run_id: run
        for tag in tags
        for run in find_runs(instance, dg.RunsFilter(tags=tag))
    }
    if runs:
        for key in dataset.keys:
            kind = dg.DagsterEventType.ASSET_MATERIALIZATION
            days = {
                e.get_dagster_event().partition
                for run in runs
                for e in run_events(instance, run, kind)
            }
            latest = latest_materialisations(instance, key, days)
            shown = {
                day or "" for day, record in latest.items() if record.run_id in runs
            }
            if made_up := sorted(shown - set(but)):
                fail_days(instance, "sample_data_withdrawn", key, made_up, _NOT_REAL)
                for day in made_up:
                    cause = {"not_published_because": _NOT_REAL}
                    instance.report_runless_asset_event(
                        dg.AssetObservation(key, partition=day or None, metadata=cause)
                    )
    for run_id, run in runs.items():
        done = {
            name: "withdrawn"
            for tag in tags
            for name in tag
            if run.tags.get(name) == tag[name]
        }
        tag_run(instance, run_id, done)
