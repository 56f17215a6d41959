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
    """Tags the run as one on sample data."""
    tag_run(
        context.instance,
        context.run.run_id,
        {_TAG: dataset.name, _tag(dataset): "true"},
    )


def _tag(dataset: AnyDataset) -> str:
    """A tag of the dataset's own, since one run may hold several datasets."""
    return f"{_TAG}-{fingerprint(dataset.name)}"


def shows_real_days(instance: dg.DagsterInstance, dataset: Dataset) -> bool:
    """Whether the dataset's latest materialisation is of real input."""
    for record in instance.fetch_materializations(
        dataset.last_asset,
        1,
    ).records:
        run = instance.get_run_by_id(record.run_id) if record.run_id else None
        return run is None or _TAG not in run.tags
    return False


def withdraw(
    instance: dg.DagsterInstance,
    dataset: AnyDataset,
    but: Collection[str] = (),
) -> None:
    """Turns red each day that shows sample data, once there is real input.

    The days in `but` are left alone. History stays.
    """
    marks = {_tag(dataset): "true", _TAG: dataset.name}
    runs = {}
    for name, value in marks.items():
        for run in find_runs(instance, dg.RunsFilter(tags={name: value})):
            runs[run.run_id] = run
    if not runs:
        return

    for key in dataset.keys:
        made_up = sorted(_days_shown_from(instance, key, runs) - set(but))
        if made_up:
            fail_days(
                instance,
                "sample_data_withdrawn",
                key,
                made_up,
                _NOT_REAL,
            )
        for day in made_up:
            cause = {"not_published_because": _NOT_REAL}
            observation = dg.AssetObservation(
                key,
                partition=day or None,
                metadata=cause,
            )
            instance.report_runless_asset_event(observation)
    for run_id, run in runs.items():
        own_marks = [
            name for name, value in marks.items() if run.tags.get(name) == value
        ]
        tag_run(instance, run_id, dict.fromkeys(own_marks, "withdrawn"))


def _days_shown_from(
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    run_ids: Collection[str],
) -> set[str]:
    """The days whose latest materialisation of an asset is from one of these runs."""
    days = {
        entry.get_dagster_event().partition
        for run_id in run_ids
        for entry in run_events(
            instance,
            run_id,
            dg.DagsterEventType.ASSET_MATERIALIZATION,
        )
    }
    latest = latest_materialisations(instance, key, days)
    return {
        day or "" for day, record in latest.items() if record.run_id in run_ids
    }
