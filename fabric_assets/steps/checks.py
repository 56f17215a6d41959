"""What one step did, and the results of Dagster's asset checks for it, day by day."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from fabric_assets.dagster_internals import (
    CheckTarget,
    latest_materialisations,
    replace_fields,
    tag_run,
)
from fabric_assets.lakehouse.days import NO_DAY, name_days, name_spans
from fabric_assets.lakehouse.ledger import split_by_day
from fabric_assets.publish.attempts import Attempt
from fabric_assets.publish.job_status import StatusRows
from fabric_assets.publish.outcomes import (
    Audit,
    DayOutcome,
    Draft,
    Failed,
    Kept,
    Published,
    Undecided,
    Verdict,
    Warnings,
    first_violation,
)
from fabric_assets.publish.store import Store
from fabric_assets.steps import metadata
from fabric_assets.steps.dataset import (
    AUDIT_CHECK,
    ENDPOINT_CHECK,
    Dataset,
    unreadable_tag,
)
from fabric_assets.steps.metadata import Metadata, as_table, as_text

# characters; Postgres indexes a tag's value, and refuses a long one.
_TAG_LIMIT = 600


@dataclass(frozen=True)
class DayReport:
    """What became of one day in a step."""

    outcome: DayOutcome
    attempt: Attempt | None
    warnings: Mapping[str, Verdict] = field(default_factory=dict)


@dataclass(frozen=True)
class StepReport:
    """What one step did, from which all its events are made."""

    days: list[str]
    # Empty in a run of checks, or of job_status, alone.
    reports: Mapping[str, DayReport]
    live: Mapping[str, Draft]  # the audit of days that the step did not replace
    status: StatusRows
    tables: list[str]  # those that the step was to publish
    traceback: str = ""
    # Of the days in `live`.
    live_warnings: Warnings = field(default_factory=dict)
    refusal: str | None = None  # why the run made no attempt at all

    def sound(self, day: str) -> Draft | None:
        """What the day holds, if the step can vouch for it."""
        outcome = self.reports[day].outcome
        draft = self.live.get(day) if isinstance(outcome, Kept) else outcome
        if not isinstance(draft, Draft) or first_violation(draft.audits):
            return None
        return draft if draft.audits.keys() >= set(self.tables) else None

    @property
    def failures(self) -> dict[str, Failed]:
        """Why each day is red, in the order of the days."""
        failed = {
            day: Failed("configuration", violation.message)
            for day, violation in self.status.violations.items()
        }
        for day, report in self.reports.items():
            if isinstance(report.outcome, Failed):
                failed[day] = report.outcome
            elif not self.sound(day):
                failed[day] = Failed("data", self._why_unsound(day))
        return {day: failed[day] for day in self.days if day in failed}

    def _why_unsound(self, day: str) -> str:
        audits = self.live[day].audits if day in self.live else {}
        if violation := first_violation(audits):
            return violation.message
        lacking = ", ".join(
            table for table in self.tables if table not in audits
        )
        return f"{lacking} lacks the day. Materialise that alone."


Check = dg.AssetCheckEvaluation


def _check(
    key: dg.AssetKey,
    day: str,
    verdict: Verdict,
    facts: Metadata,
    name: str = AUDIT_CHECK,
) -> Check:
    """One check's result for one day. A verdict that is a text is a failure.

    It is an evaluation, because in a run of several days an AssetCheckResult has no
    partition.
    """
    if isinstance(verdict, Undecided):
        description: str | None = verdict.reason
        facts = {**facts, "compared": False}
    else:
        description = verdict
    return Check(
        asset_key=key,
        check_name=name,
        passed=not isinstance(verdict, str),
        metadata=facts,
        severity=dg.AssetCheckSeverity(
            "ERROR" if name == AUDIT_CHECK else "WARN",
        ),
        description=as_text(description),
        partition=day or None,
    )


def _audit_check(key: dg.AssetKey, day: str, audit: Audit) -> Check:
    fault = audit.violation.message if audit.violation else None
    return _check(key, day, fault, metadata.of_audit(audit))


def status_checks(
    key: dg.AssetKey,
    status: StatusRows,
    days: Iterable[str],
) -> list[Check]:
    """The audit of `job_status` for each day."""
    attempts = {
        day: rows.height for day, rows in split_by_day(status.rows).items()
    }
    return [
        _audit_check(
            key,
            day,
            Audit(status.violations.get(day), attempts.get(day, 0)),
        )
        for day in days
    ]


def table_checks(dataset: Dataset, step: StepReport) -> Iterator[Check]:
    """The results of the audits and the warnings, for each of the step's days."""
    for day in step.days:
        yield from _audit_checks(dataset, step, day)
        warnings = dict(step.live_warnings.get(day, {}))
        if day in step.reports:
            warnings.update(step.reports[day].warnings)
        for name, verdict in warnings.items():
            yield _check(dataset.last_asset, day, verdict, {}, name)


def _audit_checks(
    dataset: Dataset,
    step: StepReport,
    day: str,
) -> Iterator[Check]:
    report = step.reports.get(day)
    outcome = report.outcome if report else None
    audited = (
        outcome
        if isinstance(outcome, Published | Failed)
        else step.live.get(day)
    )
    audits = audited.audits if audited else {}
    for table, audit in audits.items():
        yield _audit_check(dataset.assets[table], day, audit)

    # Only bad data fails an audit. A 403 or an outage says nothing about the rows.
    if isinstance(outcome, Failed) and outcome.kind == "data":
        facts: dict[str, Any] = {
            "rows": outcome.figures.rows or 0,
            "rejects": outcome.figures.rejected or 0,
        }
        if outcome.cells:
            facts["sample"] = as_table(outcome.cells)
        for table in step.tables:
            if table not in audits:
                yield _check(dataset.assets[table], day, outcome.message, facts)

    if report is None:  # the run is of checks alone
        for table in dataset.assets.keys() - audits.keys():
            fault = f"There is nothing sound in {table} for {day or 'now'}."
            yield _check(dataset.assets[table], day, fault, {})


def not_compared(
    step: StepReport,
    checks: Iterable[Check],
    wanted: Collection[dg.AssetCheckKey],
) -> Iterator[Check]:
    """A passing result for each warning check that has none for a day.

    Dagster lists a check as failed if a failed run left any of its days without one.
    """
    judged = {
        (check.asset_check_key, check.partition or NO_DAY) for check in checks
    }
    verdict = Undecided(
        "Not compared: the run did not publish the day, or could not read others.",
    )
    for key in sorted(
        key for key in wanted if key.name not in (AUDIT_CHECK, ENDPOINT_CHECK)
    ):
        for day in step.days:
            if (key, day) not in judged:
                yield _check(key.asset_key, day, verdict, {}, key.name)


def summed_up(
    checks: Iterable[Check],
    wanted: Collection[dg.AssetCheckKey],
) -> Iterator[Check]:
    """The results of a run that names no day: each day at fault, then one for all.

    Sound days get no result of their own, which would hide why their newer input failed.
    """
    by_key = defaultdict(list)
    for check in checks:
        by_key[check.asset_check_key].append(check)
    for key in sorted(wanted):
        faulty = [check for check in by_key[key] if not check.passed]
        judged = [
            c.partition or NO_DAY
            for c in by_key[key]
            if "compared" not in c.metadata
        ]
        yield from faulty
        yield _overall(
            key,
            [check.partition or NO_DAY for check in faulty],
            judged,
        )


def _overall(
    key: dg.AssetCheckKey,
    failed: list[str],
    judged: list[str],
) -> Check:
    def result(verdict: Verdict) -> Check:
        return _check(
            key.asset_key,
            NO_DAY,
            verdict,
            {"days_checked": len(judged)},
            key.name,
        )

    if failed:
        return result(
            f"Failed for {name_days(failed)}. Partitions has each day's cause.",
        )
    if judged:
        passed = f"Passed for the newest published days: {name_spans(judged)}."
        return replace_fields(result(None), description=passed)
    if key.name != AUDIT_CHECK:
        return result(Undecided("Too few days are published to check this."))
    # A warning, because green would vouch for rows that do not exist, and red would
    # blame them.
    unaudited = result(
        'No day is published, so nothing was audited. Use "Materialize" first.',
    )
    return replace_fields(unaudited, severity=dg.AssetCheckSeverity.WARN)


def unfinished(key: dg.AssetKey, day: str) -> Check:
    """Makes Re-execute > From asset failure select the asset.

    Dagster takes an asset as done once any one day is materialised, unless a blocking
    check failed in the run. No asset declares this one, so only the run's log has it,
    and good days need none.
    """
    return Check(
        key,
        "run_finished_every_day",
        passed=False,
        description="The run left days undone. The step's failure says why.",
        blocking=True,
        partition=day or None,
    )


def with_targets(
    instance: dg.DagsterInstance,
    checks: list[Check],
) -> Iterator[Check]:
    """Gives each result the latest materialisation of its day.

    The UI shows a day's check only if it names that.
    """
    days = {check.partition for check in checks}
    keys = {check.asset_key for check in checks}
    latest = {key: latest_materialisations(instance, key, days) for key in keys}
    for check in checks:
        record = latest[check.asset_key].get(check.partition)
        target = record and CheckTarget(
            storage_id=record.storage_id,
            run_id=record.run_id,
            timestamp=record.timestamp,
        )
        yield replace_fields(check, target_materialization_data=target)


def endpoint_checks(
    context: dg.AssetExecutionContext,
    dataset: Dataset,
    store: Store,
) -> list[dg.AssetCheckEvaluation]:
    """Refreshes the SQL endpoint once, and gives a result for each table.

    None of them blocks, because the commits stand.
    """
    assets = dict(dataset.assets)
    if dataset.status_asset:
        assets[store.status.name] = dataset.status_asset
    synced = dataset.spark(context).refresh_sql_endpoint(list(assets)) or {}
    faults = [
        f"{table}: {sync.detail}"
        for table, sync in synced.items()
        if not (sync.is_readable or sync.is_pending)
    ]
    if faults:
        text = "\n".join(faults)
        context.log.warning(
            f"The SQL endpoint may not show what was published.\n{text}",
        )
        tag = unreadable_tag(dataset)
        tag_run(
            context.instance,
            context.run.run_id,
            {tag: "true", f"{tag}-because": text[:_TAG_LIMIT]},
        )
    return [
        dg.AssetCheckEvaluation(
            assets[table],
            ENDPOINT_CHECK,
            passed=bool(sync.is_readable),
            severity=dg.AssetCheckSeverity(
                "WARN" if sync.is_readable is None else "ERROR",
            ),
            description=as_text(sync.detail),
        )
        for table, sync in synced.items()
    ]
