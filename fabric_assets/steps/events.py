"""Tells Dagster what became of each day: materialisations, checks and the failure."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import dagster as dg

from fabric_assets.dagster_internals import (
    latest_materialisations,
    plan_in_run,
    report_in_run,
    tag_run,
)
from fabric_assets.engines.runner import url_metadata
from fabric_assets.lakehouse.days import grouped
from fabric_assets.lakehouse.ledger import split_by_day
from fabric_assets.publish.job_status import StatusRows
from fabric_assets.publish.outcomes import Failed, Kept
from fabric_assets.steps import checks, metadata
from fabric_assets.steps.checks import StepReport
from fabric_assets.steps.dataset import (
    ENDPOINT_CHECK,
    Dataset,
    chosen_days,
    warned_tag,
)
from fabric_assets.steps.metadata import Metadata, as_table

_MAX_CELLS = 20


def dagster_events(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    step: StepReport,
    endpoint: list[checks.Check],
) -> Iterator[Any]:
    """Yields a step's materialisations and then its checks.

    Raises afterwards if any day failed.
    """
    failures = step.failures
    ends_well = not (failures or step.refusal)
    verdicts = (
        verdict
        for report in step.reports.values()
        for verdict in report.warnings.values()
    )
    if any(isinstance(verdict, str) for verdict in verdicts):
        tag_run(
            context.instance,
            context.run.run_id,
            {warned_tag(dataset): "true"},
        )

    yield from _materialisation_events(
        context,
        dataset,
        step,
        ends_well=ends_well,
    )
    results = _check_results(context, dataset, step, ends_well=ends_well)
    yield from checks.with_targets(context.instance, results + endpoint)

    if not ends_well:
        undone = [dataset.assets[table] for table in step.tables]
        yield from cause_events(undone, failures)
        if step.days:
            for key in undone or context.selected_asset_keys:
                yield checks.unfinished(key, min(failures or step.days))
        raise _failure(step, failures)
    for name, spec in context.assets_def.check_specs_by_output_name.items():
        if spec.key in context.selected_asset_check_keys:
            # Else Dagster warns that the check is missing.
            yield dg.Output(None, name)


def _materialisation_events(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    step: StepReport,
    *,
    ends_well: bool,
) -> Iterator[Any]:
    for key, days in _materialisations(dataset, step).items():
        is_selected = key in context.selected_asset_keys
        # An attempt changes job_status, whether or not that is selected.
        is_changed_status = key == dataset.status_asset and bool(step.tables)
        if is_selected and ends_well:  # an output lets assets downstream run
            for day, facts in days.items():
                context.add_asset_metadata(facts, key, day or None)
            yield dg.MaterializeResult(asset_key=key)
        elif is_selected or is_changed_status:
            for (
                day,
                facts,
            ) in (
                days.items()
            ):  # an output would turn every day of the run green
                if not is_selected:
                    plan_in_run(context.instance, context.run, key, day)
                yield dg.AssetMaterialization(
                    key,
                    metadata=facts,
                    partition=day or None,
                )


def _check_results(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    step: StepReport,
    *,
    ends_well: bool,
) -> list[checks.Check]:
    wanted = context.selected_asset_check_keys
    of_tables = checks.table_checks(dataset, step)
    results = [check for check in of_tables if check.asset_check_key in wanted]
    if dataset.status_asset:
        of_status = checks.status_checks(
            dataset.status_asset,
            step.status,
            step.days,
        )
        results += [
            check
            for check in of_status
            if step.tables or check.asset_check_key in wanted
        ]

    if not chosen_days(context, dataset):
        of_days = [key for key in wanted if key.name != ENDPOINT_CHECK]
        return list(checks.summed_up(results, of_days))
    if not ends_well:
        results += list(checks.not_compared(step, results, wanted))
    return results


def cause_events(
    keys: Iterable[dg.AssetKey],
    failures: Mapping[str, Failed],
) -> Iterator[dg.AssetObservation]:
    """Puts each red day's cause on its assets' pages, without judging their rows."""
    for key in keys:
        for day, failed in failures.items():
            facts = {
                "not_published_because": failed.message,
                "failure_kind": failed.kind,
            }
            yield dg.AssetObservation(
                key,
                partition=day or None,
                metadata=facts,
            )


def show_status(
    instance: dg.DagsterInstance,
    run: dg.DagsterRun,
    dataset: Dataset,
    status: StatusRows,
) -> None:
    """Brings job_status's page up to its rows, for a run that ended without doing so."""
    if (key := dataset.status_asset) is None:
        return
    rows = split_by_day(status.rows)
    latest = latest_materialisations(instance, key, rows.keys())
    changed = []
    for day in sorted(rows.keys() - status.violations.keys()):
        facts = metadata.of_status(day, rows[day], status.attempts_at(day))
        last = latest[day].asset_materialization if day in latest else None
        shown = (
            {name: entry.value for name, entry in last.metadata.items()}
            if last
            else {}
        )
        differs = any(
            shown.get(name) != facts[name] for name in ("attempts", "status")
        )
        # That run will show its own end.
        if differs and facts["status"] != "running":
            changed.append(day)
            event = dg.AssetMaterialization(key, metadata=facts, partition=day)
            if run.asset_selection and key not in run.asset_selection:
                plan_in_run(instance, run, key, day)
            report_in_run(instance, run, event)
    for check in checks.with_targets(
        instance,
        checks.status_checks(key, status, changed),
    ):
        report_in_run(instance, run, check)


def _materialisations(
    dataset: Dataset,
    step: StepReport,
) -> dict[dg.AssetKey, dict[str, Metadata]]:
    made: dict[dg.AssetKey, dict[str, Metadata]] = {
        key: {} for key in dataset.assets.values()
    }
    for day, report in sorted(step.reports.items()):
        if draft := step.sound(day):
            note = (
                {"kept": report.outcome.reason}
                if isinstance(report.outcome, Kept)
                else {}
            )
            history = metadata.of_history(day, step.status.attempts_at(day))
            for table in draft.audits:
                made[dataset.assets[table]][day] = (
                    history
                    | metadata.of_table(draft, table, day, report.attempt)
                    | note
                )
    if dataset.status_asset:
        rows = split_by_day(step.status.rows)
        made[dataset.status_asset] = {
            day: metadata.of_status(
                day,
                rows.get(day, step.status.rows.clear()),
                step.status.attempts_at(day),
            )
            for day in step.days
            if day not in step.status.violations
        }
    return made


def _failure(step: StepReport, failures: Mapping[str, Failed]) -> dg.Failure:
    # No day is at fault, so none is recorded as failed or alerted.
    if step.refusal:
        none_failed = {"failed_days": dg.MetadataValue.json({})}
        return dg.Failure(step.refusal, none_failed, allow_retries=False)
    causes = {day: failed.message for day, failed in failures.items()}
    facts: Metadata = {"failed_days": dg.MetadataValue.json(causes)}
    for day in failures.keys() & step.reports.keys():
        if attempt := step.reports[day].attempt:
            facts |= url_metadata(attempt.links)
    if step.traceback:
        facts["traceback"] = dg.MetadataValue.text(step.traceback)
    cells = {
        tuple(cell.items()): cell
        for failed in failures.values()
        for cell in failed.cells
    }
    if cells:
        facts["bad_values"] = as_table(list(cells.values())[:_MAX_CELLS])
    retryable = any(failed.kind == "transient" for failed in failures.values())
    return dg.Failure(
        "\n".join(grouped(causes)),
        facts,
        allow_retries=retryable,
    )
