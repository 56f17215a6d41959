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
from fabric_assets.workspace.fabric_pipeline_attempt import (
    FabricPipelineAttempt,
)
from fabric_assets.workspace.gate import describe, why_held_back
from fabric_assets.workspace.model_checks import ModelChecks
from fabric_assets.workspace.nights import Night
from fabric_assets.workspace.notebook_attempt import (
    NotebookAttempt,
    NotebookReport,
    measure_table,
)
from fabric_assets.workspace.pipeline_attempt import PipelineAttempt
from fabric_assets.workspace.records import AttemptFacts, TaskAttempt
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
    """An asset check's result, which passes if there is no `fault`."""
    return dg.AssetCheckResult(
        passed=not fault,
        asset_key=key,
        check_name=name,
        severity=(
            dg.AssetCheckSeverity.WARN
            if only_warns
            else dg.AssetCheckSeverity.ERROR
        ),
        description=as_text(fault or None),
        metadata=metadata,
    )


def results_of(
    key: dg.AssetKey,
    verdict: TableVerdict,
) -> Iterator[dg.AssetCheckResult]:
    """Yields a result for each check in a table's verdict, with a sample of failing rows."""
    for name, outcome in verdict.outcomes.items():
        if not outcome.fault:
            yield check_result(
                key,
                name,
                outcome.warning,
                only_warns=bool(outcome.warning),
            )
            continue
        metadata: dict[str, Any] = {"failing_rows": outcome.failing_rows}
        if outcome.examples is not None and outcome.examples.height:
            metadata["sample"] = as_table(outcome.examples)
        yield check_result(key, name, outcome.fault, **metadata)


def check_step(
    context: dg.AssetCheckExecutionContext,
    run: WorkspaceRun,
    table: Location,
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
        check_key = dg.AssetCheckKey(key, result.check_name or "")
        if check_key in context.selected_asset_check_keys:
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
        written
        and written.has_succeeded
        and written.attempt.run_id != night.run_id
    )
    if shows_day and was_red and is_of_earlier_run:
        passed = dg.AssetMaterialization(
            key,
            "It passes its check now.",
            partition=night.day,
        )
        context.op_execution_context.log_event(passed)


def model_check_step(
    context: dg.AssetCheckExecutionContext,
    run: WorkspaceRun,
    model: ModelEntry,
) -> Iterator[dg.AssetCheckResult]:
    """Fails the run if a Direct Lake model would break. No notebook waits for it."""
    night = run.night(context.log)
    workspace = run.workspace
    checks = ModelChecks(workspace.job, run.tables, workspace.on_fabric)
    fault, warning = checks.verdict(model)
    warnings = {f"{SOURCES_EXIST} of {model.name}": warning} if warning else {}
    run.records.note_check(
        NotebookTask.of_model(model),
        night,
        AttemptFacts(),
        fault,
        warnings,
    )
    key = workspace.specs.key(model.path)
    yield check_result(
        key,
        SOURCES_EXIST,
        fault or warning,
        only_warns=not fault,
    )
    if fault:
        raise dg.Failure(fault, allow_retries=False)


@dataclass
class NotebookStep:
    """The body of a notebook's or a pipeline's step."""

    context: dg.AssetExecutionContext
    run: WorkspaceRun
    step: Step

    def __post_init__(self) -> None:
        self._job = self.run.workspace.job
        self._specs = self.run.workspace.specs
        self._task = NotebookTask.of_step(self.step)
        self._owned = self._job.owned_by(self.step)

    def events(self) -> Iterator[Any]:
        """Runs the step if it is to run, and yields its materialisations and check results."""
        night = self.run.night(self.context.log)
        if not self.context.selected_asset_keys:
            yield from self._as_it_is(night)
        elif self.step.is_setup and self.run.records.has_ever_succeeded(
            self._task,
        ):
            yield from self._setup_that_is_done(night)
        else:
            self._pass_gate(night)
            self._mark_later_writers_due(night)
            yield from self._attempt(night)

    def _pass_gate(self, night: Night) -> None:
        """Raises, and records that the step waits, if something that it builds on is red."""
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
        """Records that the later writers of this step's tables must run, if this run omits them.

        A table is whole only once its last writer has followed.
        """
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
            for evaluation in unwritten_evaluations(
                self.run.workspace,
                step,
                state,
            ):
                self.context.log_event(evaluation)

    def _attempt(self, night: Night) -> Iterator[Any]:
        """Makes one attempt, yields its events, and raises if it failed."""
        log = self.context.log
        for_day = f" for {night.day}" if night.day else ""
        log.info(f"Starting {self.step.name}{for_day}.")
        attempt_class = self._kind_of_attempt()
        try:
            report = attempt_class(
                self.context,
                self.run,
                night,
                self.step,
            ).make()
        except INTERRUPTS:
            message = (
                f"{self.step.name} was terminated, and may have written only part"
                " of it."
            )
            for table in self._owned:
                self._log_check(
                    check_result(self._specs.key(table), WRITTEN, message),
                    night,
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
            metadata: dict[str, Any] = dict(url_metadata(error.links))
            if error.detail:
                metadata["traceback"] = dg.MetadataValue.text(error.detail)
            message = " ".join([str(error), *report.notes])
            raise dg.Failure(message, metadata, allow_retries=report.may_retry)

    def _kind_of_attempt(self) -> type[NotebookAttempt]:
        if not self.step.is_pipeline:
            return NotebookAttempt
        return (
            FabricPipelineAttempt
            if self.run.workspace.on_fabric
            else PipelineAttempt
        )

    def _materialisations(
        self,
        report: NotebookReport,
        night: Night,
    ) -> Iterator[Any]:
        """Reports each of the step's assets as materialised.

        The notebook writes all its tables, so those that were not selected are logged.
        """
        for subject in self._specs.subjects[self.step]:
            key = self._specs.key(subject)
            metadata = dict(report.metadata)
            data_version = report.attempt_id
            if isinstance(subject, Location) and subject in report.versions:
                version = report.versions[subject]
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
                    ),
                )

    def _of_table(
        self,
        report: NotebookReport,
        table: Location,
    ) -> dict[str, Any]:
        """The metadata of one table's materialisation: its columns and row counts."""
        counts = report.row_counts.get(table, {})
        metadata: dict[str, Any] = dict(counts)
        shape = report.shapes.get(table, TableShape())
        if shape.rows is not None:
            columns = [
                dg.TableColumn(name, kind)
                for name, kind in shape.columns.items()
            ]
            metadata["dagster/column_schema"] = dg.TableSchema(columns)
            metadata["dagster/row_count"] = shape.rows
        if self.step.takes_day:
            of_the_day = counts.get("rows_inserted", 0) + counts.get(
                "rows_updated",
                0,
            )
            metadata["dagster/partition_row_count"] = of_the_day
        return metadata

    def _results(
        self,
        report: NotebookReport,
        table: Location,
    ) -> Iterator[dg.AssetCheckResult]:
        """Yields the results of one table's checks, after an attempt."""
        key = self._specs.key(table)
        unwritten = report.unwritten.get(table)
        if report.is_restored:
            yield check_result(
                key,
                WRITTEN,
                f"The table was put back. {report.error}",
            )
        elif report.error:
            yield check_result(key, WRITTEN, str(report.error))
        else:
            yield check_result(
                key,
                WRITTEN,
                unwritten.message if unwritten else None,
                only_warns=True,
            )
        if report.has_ended_itself:
            oddities = report.shapes.get(table, TableShape()).oddities
            yield check_result(key, USUAL, " ".join(oddities), only_warns=True)
        if table in report.verdicts:
            yield from results_of(key, report.verdicts[table])

    def _setup_that_is_done(self, night: Night) -> Iterator[Any]:
        """Reports a set-up notebook's assets as they are, so that what follows it can run."""
        self.context.log.info(
            f"{self.step.name} has prepared this OneLake already.",
        )
        report = NotebookReport(
            self._task.key,
            versions=self.run.tables.versions(self._owned),
        )
        yield from self._materialisations(report, night)
        yield from self._as_it_is(night)

    def _as_it_is(self, night: Night) -> Iterator[Any]:
        """Runs the checks of the step's tables, without running its notebook."""
        records = self.run.records
        if self._task.takes_day and not night.day:
            states = records.states(self._task)
        else:
            last = records.last(self._task, night.day)
            states = [last] if last else []

        for table in self._owned:
            results = [
                self._last_written_result(table, states),
                self._usual_result(table, states),
            ]
            if self.step.restores and table in self.run.checks.rules:
                verdict = self.run.checks.judge(table, night.day)
                self.run.checks.record(table, night, verdict)
                results += results_of(self._specs.key(table), verdict)
            yield from self._if_selected(results, night)

    def _last_written_result(
        self,
        table: Location,
        states: list[TaskAttempt],
    ) -> dg.AssetCheckResult:
        """The check `written`, as the notebook's last attempts have left it."""
        key = self._specs.key(table)
        for state in states:
            if not state.has_succeeded:
                fault = describe(self._task, state)
                return check_result(
                    key,
                    WRITTEN,
                    fault,
                    only_warns=not state.has_run,
                )
        if states:
            warning = states[-1].facts.unwritten.get(str(table), "")
        else:
            warning = f"{self.step.name} has not been run from here."
        return check_result(key, WRITTEN, warning, only_warns=True)

    def _usual_result(
        self,
        table: Location,
        states: list[TaskAttempt],
    ) -> dg.AssetCheckResult:
        """The check `looks_usual`, of the table as it is now."""
        shape = TableShape()
        if version := self.run.tables.version(table):
            counts = (
                states[-1].facts.counts.get(str(table), []) if states else []
            )
            earlier_counts = counts[:-1]  # the last is that of this version
            shape = measure_table(
                self.run.tables,
                table,
                version,
                TableShape(),
                earlier_counts,
            )
        oddities = " ".join(shape.oddities)
        return check_result(
            self._specs.key(table),
            USUAL,
            oddities,
            only_warns=True,
        )

    def _if_selected(
        self,
        results: Any,
        night: Night,
    ) -> Iterator[dg.AssetCheckResult]:
        """Yields the results of the selected checks, which alone Dagster takes as outputs.

        The others are logged, unless the run is of checks only.
        """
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
        return (
            night.day
            if night.day and self.step in self._job.daily_steps
            else None
        )
