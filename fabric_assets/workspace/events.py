"""The bodies of a workspace's steps, which tell Dagster what became of each table."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import dagster as dg

from fabric_assets.checks.tables import TableShape
from fabric_assets.dagster_internals import plan_in_run
from fabric_assets.engines.runner import INTERRUPTS, url_metadata
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.manifest import ModelEntry
from fabric_assets.project.steps import Step
from fabric_assets.steps.metadata import as_table, as_text
from fabric_assets.workspace.fabric_pipeline_attempt import FabricPipelineAttempt
from fabric_assets.workspace.gate import describe, why_held_back
from fabric_assets.workspace.model_checks import ModelChecks
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.notebook_attempt import (
    NotebookAttempt,
    NotebookReport,
    look_at,
)
from fabric_assets.workspace.pipeline_attempt import PipelineAttempt
from fabric_assets.workspace.records import AttemptFacts
from fabric_assets.workspace.run import WorkspaceRun, unwritten_evaluations
from fabric_assets.workspace.specs import SOURCES_EXIST, USUAL, WRITTEN
from fabric_assets.workspace.table_checks import TableVerdict
from fabric_assets.workspace.tasks import NotebookTask


def check_result(
    key: dg.AssetKey,
    name: str,
    fault: str | None,
    *,
    only_warns: bool = False,
    **metadata: Any,
) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        passed=not fault,
        asset_key=key,
        check_name=name,
        severity=(
            dg.AssetCheckSeverity.WARN if only_warns else dg.AssetCheckSeverity.ERROR
        ),
        description=as_text(fault or None),
        metadata=metadata,
    )


def results_of(
    key: dg.AssetKey, verdict: TableVerdict
) -> Iterator[dg.AssetCheckResult]:
    for name, outcome in verdict.outcomes.items():
        if not outcome.fault:
            yield check_result(
                key, name, outcome.warning, only_warns=bool(outcome.warning)
            )
            continue
        metadata: dict[str, Any] = {"failing_rows": outcome.failing_rows}
        if outcome.examples is not None and outcome.examples.height:
            metadata["sample"] = as_table(outcome.examples)
        yield check_result(key, name, outcome.fault, **metadata)


def check_step(
    context: dg.AssetCheckExecutionContext, run: WorkspaceRun, table: Location
) -> Iterator[dg.AssetCheckResult]:
    """Checks one table against its schema and rules.

    If it fails, only the table's readers stop.
    """
    night = run.night(context.log)
    key = run.workspace.specs.key(table)
    task = NotebookTask.of_check(run.workspace.job, table)
    earlier = run.records.last(task, night.day)
    verdict = run.checks.judge(table, night.day)
    run.checks.record(table, night, verdict)
    if verdict.warning:
        run.note_warnings()
    for result in results_of(key, verdict):
        if (
            dg.AssetCheckKey(key, result.check_name or "")
            in context.selected_asset_check_keys
        ):
            yield result

    # The grid of partitions shows no checks, so the day itself is made red, and green
    # again.
    shows_day = task.takes_day and night.day
    if verdict.fault:
        if shows_day:
            plan_in_run(context.instance, context.run, key, night.day)
        raise dg.Failure(verdict.fault, allow_retries=False)
    owner = run.workspace.job.owners.get(table)
    written = owner and run.records.last(NotebookTask.of_step(owner), night.day)
    was_red = earlier and earlier.record.status == "failed"
    is_of_earlier_run = (
        written and written.has_succeeded and written.attempt.run_id != night.run_id
    )
    if shows_day and was_red and is_of_earlier_run:
        passed = dg.AssetMaterialization(
            key, "It passes its check now.", partition=night.day
        )
        context.op_execution_context.log_event(passed)


def model_check_step(
    context: dg.AssetCheckExecutionContext, run: WorkspaceRun, model: ModelEntry
) -> Iterator[dg.AssetCheckResult]:
    """Fails the run if a Direct Lake model would break. No notebook waits for it."""
    night = run.night(context.log)
    workspace = run.workspace
    fault, warning = ModelChecks(
        workspace.job, run.tables, workspace.on_fabric
    ).verdict(model)
    warnings = {f"{SOURCES_EXIST} of {model.name}": warning} if warning else {}
    run.records.note_check(
        NotebookTask.of_model(model), night, AttemptFacts(), fault, warnings
    )
    key = workspace.specs.key(model.path)
    yield check_result(key, SOURCES_EXIST, fault or warning, only_warns=not fault)
    if fault:
        raise dg.Failure(fault, allow_retries=False)


@dataclass
class NotebookStep:
    context: dg.AssetExecutionContext
    run: WorkspaceRun
    step: Step

    def __post_init__(self) -> None:
        self._job = self.run.workspace.job
        self._specs = self.run.workspace.specs
        self._task = NotebookTask.of_step(self.step)
        self._owned = self._job.owned_by(self.step)

    def events(self) -> Iterator[Any]:
        night = self.run.night(self.context.log)
        if not self.context.selected_asset_keys:
            yield from self._as_it_is(night)
        elif self.step.is_setup and self.run.records.has_ever_succeeded(self._task):
            yield from self._setup_that_is_done(night)
        else:
            self._pass_gate(night)
            self._mark_later_writers_due(night)
            yield from self._attempt(night)

    def _pass_gate(self, night: Night) -> None:
        reason = why_held_back(
            self._job,
            self.run.checks,
            self.step,
            night,
            is_forced=self.run.request.is_forced,
        )
        if reason is None:
            return
        self.run.records.note_waiting(self._task, night, reason)
        raise dg.Failure(reason, allow_retries=False)

    def _mark_later_writers_due(self, night: Night) -> None:
        """A table is whole only once its last writer has followed, which this run may not do."""
        planned = {task.key for task in night.planned}
        for table in self._job.written_by(self.step):
            for later in self._job.writers_after(self.step, table):
                if later.record_key in planned or self.step.is_setup:
                    continue
                reason = (
                    f"{self.step.name} has written {table} since, so {later.name} is"
                    " due."
                )
                self._mark_due(later, night, reason)

    def _mark_due(self, step: Step, night: Night, reason: str) -> None:
        task = NotebookTask.of_step(step)
        self.run.records.note_waiting(task, night, reason)
        state = self.run.records.last(task, night.day)
        if state and step in self._job.steps:
            for evaluation in unwritten_evaluations(self.run.workspace, step, state):
                self.context.log_event(evaluation)

    def _attempt(self, night: Night) -> Iterator[Any]:
        log = self.context.log
        log.info(
            f"Starting {self.step.name}" + (f" for {night.day}." if night.day else ".")
        )
        try:
            report = self._kind_of_attempt()(
                self.context, self.run, night, self.step
            ).make()
        except INTERRUPTS:
            message = (
                f"{self.step.name} was terminated, and may have written only part"
                " of it."
            )
            for table in self._owned:
                self._log_check(
                    check_result(self._specs.key(table), WRITTEN, message), night
                )
            raise
        for table, shape in report.shapes.items():
            for oddity in shape.oddities:
                log.warning(f"{table}: {oddity}")
        for note in report.notes:
            log.warning(note)

        if not report.error:
            yield from self._materialisations(report, night)
        for table in self._owned:
            yield from self._if_selected(self._results(report, table), night)
        if error := report.error:
            detail = (
                {"traceback": dg.MetadataValue.text(error.detail)}
                if error.detail
                else {}
            )
            metadata = {**url_metadata(error.links), **detail}
            message = " ".join([str(error), *report.notes])
            raise dg.Failure(message, metadata, allow_retries=report.may_retry)

    def _kind_of_attempt(self) -> type[NotebookAttempt]:
        if not self.step.is_pipeline:
            return NotebookAttempt
        return (
            FabricPipelineAttempt if self.run.workspace.on_fabric else PipelineAttempt
        )

    def _materialisations(self, report: NotebookReport, night: Night) -> Iterator[Any]:
        """The notebook writes all its tables, also those that were not selected."""
        for subject in self._specs.subjects[self.step]:
            key = self._specs.key(subject)
            metadata = dict(report.metadata)
            data_version = report.attempt_id
            if isinstance(subject, Location) and (
                version := report.versions.get(subject)
            ):
                data_version = f"{version.number}@{version.written}"
                metadata["delta_version"] = version.number
                metadata |= self._of_table(report, subject)
            if key in self.context.selected_asset_keys:
                yield dg.MaterializeResult(
                    asset_key=key,
                    metadata=metadata,
                    data_version=dg.DataVersion(data_version),
                )
            else:
                self.context.log_event(
                    dg.AssetMaterialization(
                        key,
                        metadata=metadata,
                        partition=self._partition(night),
                        tags={"dagster/data_version": data_version},
                    )
                )

    def _of_table(self, report: NotebookReport, table: Location) -> dict[str, Any]:
        counts = report.row_counts.get(table, {})
        metadata: dict[str, Any] = dict(counts)
        shape = report.shapes.get(table, TableShape())
        if shape.rows is not None:
            columns = [
                dg.TableColumn(name, kind) for name, kind in shape.columns.items()
            ]
            metadata["dagster/column_schema"] = dg.TableSchema(columns)
            metadata["dagster/row_count"] = shape.rows
        if self.step.takes_day:
            of_the_day = counts.get("rows_inserted", 0) + counts.get("rows_updated", 0)
            metadata["dagster/partition_row_count"] = of_the_day
        return metadata

    def _results(
        self, report: NotebookReport, table: Location
    ) -> Iterator[dg.AssetCheckResult]:
        key = self._specs.key(table)
        unwritten = report.unwritten.get(table)
        if report.is_restored:
            yield check_result(key, WRITTEN, f"The table was put back. {report.error}")
        elif report.error:
            yield check_result(key, WRITTEN, str(report.error))
        else:
            yield check_result(
                key, WRITTEN, unwritten.message if unwritten else None, only_warns=True
            )
        if report.has_ended_itself:
            oddities = report.shapes.get(table, TableShape()).oddities
            yield check_result(key, USUAL, " ".join(oddities), only_warns=True)
        if table in report.verdicts:
            yield from results_of(key, report.verdicts[table])

    def _setup_that_is_done(self, night: Night) -> Iterator[Any]:
        """What follows it must run, so its assets are reported as they are."""
        self.context.log.info(f"{self.step.name} has prepared this OneLake already.")
        report = NotebookReport(
            self._task.key, versions=self.run.tables.versions(self._owned)
        )
        yield from self._materialisations(report, night)
        yield from self._as_it_is(night)

    def _as_it_is(self, night: Night) -> Iterator[Any]:
        """The checks alone.

        `written` stays what the notebook's last attempt made it.
        """
        records = self.run.records
        task = self._task
        has_day = night.day or not task.takes_day
        states = list(
            filter(
                None,
                [records.last(task, night.day)] if has_day else records.states(task),
            )
        )
        red = next((state for state in states if not state.has_succeeded), None)
        for table in self._owned:
            key = self._specs.key(table)
            if red:
                fault = describe(task, red)
                results = [
                    check_result(key, WRITTEN, fault, only_warns=not red.has_run)
                ]
            else:
                never = f"{self.step.name} has not been run from here."
                fault = (
                    states[-1].facts.unwritten.get(str(table), "") if states else never
                )
                results = [check_result(key, WRITTEN, fault, only_warns=True)]

            shape = TableShape()
            if version := self.run.tables.version(table):
                counts = states[-1].facts.counts.get(str(table), []) if states else []
                shape = look_at(
                    self.run.tables, table, version, TableShape(), counts[:-1]
                )
            results.append(
                check_result(key, USUAL, " ".join(shape.oddities), only_warns=True)
            )
            if self.step.restores and table in self.run.checks.rules:
                verdict = self.run.checks.judge(table, night.day)
                self.run.checks.record(table, night, verdict)
                results += results_of(key, verdict)
            yield from self._if_selected(results, night)

    def _if_selected(self, results: Any, night: Night) -> Iterator[dg.AssetCheckResult]:
        """Dagster takes only selected checks as outputs, so the others are logged."""
        for result in results:
            key = dg.AssetCheckKey(result.asset_key, result.check_name)
            if key in self.context.selected_asset_check_keys:
                yield result
            elif self.context.selected_asset_keys:
                self._log_check(result, night)

    def _log_check(self, result: dg.AssetCheckResult, night: Night) -> None:
        assert result.asset_key
        evaluation = dg.AssetCheckEvaluation(
            result.asset_key,
            result.check_name or "",
            result.passed,
            result.metadata,
            severity=result.severity,
            description=result.description,
            partition=self._partition(night),
        )
        self.context.log_event(evaluation)

    def _partition(self, night: Night) -> str | None:
        return night.day if night.day and self.step in self._job.daily_steps else None
