"""Records one finished run of a watched pipeline in Dagster, and checks the tables that it left."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import dagster as dg
import polars as pl

from fabric_assets.checks.tables import TableShape
from fabric_assets.dagster_internals import tag_run
from fabric_assets.engines.fabric.activity_runs import (
    FabricActivity,
    failures_among,
)
from fabric_assets.errors import AccessError, SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.manifest import ModelEntry
from fabric_assets.project.steps import Step
from fabric_assets.steps.metadata import as_table
from fabric_assets.workspace.events import check_result, results_of
from fabric_assets.workspace.fabric_pipeline_attempt import wait_for_warehouses
from fabric_assets.workspace.model_checks import ModelChecks
from fabric_assets.workspace.notebook_attempt import logged_shape, measure_table
from fabric_assets.workspace.specs import SOURCES_EXIST, USUAL, WRITTEN
from fabric_assets.workspace.table_checks import TableChecks
from fabric_assets.workspace.tables import Tables, Version, changed_rows
from fabric_assets.workspace.watch.runs import (
    PIPELINE_TAG,
    RUN_TAG,
    UNREAD_TAG,
    WatchedRun,
    runs_of,
)
from fabric_assets.workspace.workspace import Workspace

# A Warehouse's commit counts as the run's if it is published this soon after its end.
_LATE_COMMITS = timedelta(minutes=2)
_COUNTS_COMPARED = 7
_MOST_ACTIVITIES_SHOWN = 200
_CANNOT_READ = "A Viewer cannot read OneLake: give this identity a OneLake role that may read it."


class Recording:
    """Turns one finished run of a watched pipeline into materialisations and check results.

    The run is the one that the sensor names, or else the last that has ended. Tables are
    seen as that run left them, even if it is recorded after later ones have run.
    """

    def __init__(
        self,
        context: dg.AssetExecutionContext,
        workspace: Workspace,
        step: Step,
    ) -> None:
        self._context = context
        self._workspace = workspace
        self._step = step
        self._owned = workspace.job.owned_by(step)
        self._faults: list[str] = []  # each fails the recording
        self._run, self._tables = _as_the_run_left_them(
            workspace,
            step,
            context.run,
        )
        self._checks = TableChecks(
            workspace.job,
            workspace.rules,
            None,
            self._tables,
            self._run.end,
        )

    def events(self) -> Iterator[Any]:
        """Yields the run's materialisations and check results, then raises for any fault."""
        activities = self._run.activities(self._workspace.fabric)
        for activity in activities:
            self._context.log.info(str(activity))
        metadata = self._metadata_of_run(activities)
        if not self._run.has_succeeded:
            yield from self._failure(activities, metadata)
        if handled := failures_among(activities):
            self._context.log.warning(f"{handled} The pipeline handled that.")

        self._wait_for_warehouses()
        results: list[dg.AssetCheckResult] = []
        for subject in self._workspace.specs.subjects[self._step]:
            if isinstance(subject, Location):
                yield from self._record_table(subject, results)
            else:
                yield from self._materialisation(
                    subject,
                    metadata,
                    self._run.id,
                )
        yield from _selected(self._context, results)
        for table in self._workspace.job.written_by(self._step):
            if table not in self._owned:
                yield from self._record_shared_table(table)
        if self._faults:
            raise dg.Failure(" ".join(self._faults), allow_retries=False)

    def _metadata_of_run(
        self,
        activities: list[FabricActivity],
    ) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "job_id": self._run.id,
            "started": dg.MetadataValue.timestamp(self._run.start),
            "duration_seconds": self._run.seconds,
        }
        rows = [
            {
                "activity": activity.name,
                "status": activity.status,
                "seconds": activity.seconds,
                "error": activity.error,
            }
            for activity in activities[:_MOST_ACTIVITIES_SHOWN]
        ]
        if rows:
            metadata["activities"] = as_table(
                pl.DataFrame(rows, infer_schema_length=None),
            )
        return metadata

    def _failure(
        self,
        activities: list[FabricActivity],
        metadata: dict[str, Any],
    ) -> Iterator[Any]:
        """Fails each table's check `written`, then raises. The run may have written any part."""
        run = self._run
        ending = "was cancelled" if run.status == "Cancelled" else "failed"
        cause = failures_among(activities) or run.failure
        message = (
            f"{self._step.name} {ending} on Fabric, in its run of {run.start:%F %R}"
            f" UTC. {cause}"
        )
        keys = map(self._workspace.specs.key, self._owned)
        yield from _selected(
            self._context,
            (check_result(key, WRITTEN, message) for key in keys),
        )
        raise dg.Failure(message.strip(), metadata, allow_retries=False)

    def _wait_for_warehouses(self) -> None:
        assert self._run.end
        if datetime.now(UTC) > self._run.end + _LATE_COMMITS:
            return

        def has_changed(table: Location) -> bool:
            try:
                return self._tables.version(table) != self._version_before(
                    table,
                )
            except AccessError:  # its check says so
                return True

        workspace = self._workspace
        wait_for_warehouses(
            workspace.job,
            self._owned,
            has_changed,
            workspace.fabric.clock,
        )

    def _version_before(self, table: Location) -> Version | None:
        return self._tables.version(table, at=self._run.start)

    def _record_table(
        self,
        table: Location,
        results: list[dg.AssetCheckResult],
    ) -> Iterator[Any]:
        """Materialises the table if the run changed it, and adds its checks' results."""
        key = self._workspace.specs.key(table)
        rules = self._workspace.rules.get(table)
        try:
            before = self._version_before(table)
            after = self._tables.version(table)
        except AccessError:
            results += self._results_without_access(table)
            return

        shape = self._shape_of(table, before, after) if after else TableShape()
        commits = self._tables.commits(table, before, after) if after else []
        unchanged = None
        if after and any(commit.is_write for commit in commits):
            metadata = {"job_id": self._run.id, "delta_version": after.number}
            metadata |= {**changed_rows(commits), **_metadata_of_shape(shape)}
            yield from self._materialisation(
                table,
                metadata,
                f"{after.number}@{after.written}",
            )
        else:
            unchanged = f"{self._step.name} left {table} {'unchanged' if after else 'missing'}."
        is_lost = after is None and (
            before is not None or self._should_exist(table)
        )
        if is_lost and unchanged:
            self._faults.append(unchanged)
        results.append(
            check_result(key, WRITTEN, unchanged, only_warns=not is_lost),
        )
        results.append(
            check_result(key, USUAL, " ".join(shape.oddities), only_warns=True),
        )
        if rules:
            verdict = self._checks.judge(table, "")
            results += results_of(key, verdict)
            if verdict.fault:
                self._faults.append(verdict.fault)

    def _results_without_access(
        self,
        table: Location,
    ) -> list[dg.AssetCheckResult]:
        """The results for a table that cannot be read: the user's checks fail, ours warn."""
        key = self._workspace.specs.key(table)
        fault = f"{table} cannot be read. {_CANNOT_READ}"
        tag_run(
            self._context.instance,
            self._context.run.run_id,
            {UNREAD_TAG: "true"},
        )
        results = [
            check_result(key, name, fault, only_warns=True)
            for name in (WRITTEN, USUAL)
        ]
        if rules := self._workspace.rules.get(table):
            results += (check_result(key, name, fault) for name in rules.names)
            self._faults.append(fault)
        return results

    def _should_exist(self, table: Location) -> bool:
        """Whether the table was materialised before, or every run fills it.

        One that only some runs fill, such as a table of errors, may rightly not be there yet.
        """
        key = self._workspace.specs.key(table)
        was_there = (
            self._context.instance.get_latest_materialization_event(key)
            is not None
        )
        return was_there or table in self._step.reading.always_fills

    def _record_shared_table(self, table: Location) -> Iterator[Any]:
        """Records a table that another step owns, since that step may not run for hours."""
        results: list[dg.AssetCheckResult] = []
        yield from self._record_table(table, results)
        rules = self._workspace.rules.get(table)
        for result in results:
            if rules and result.asset_key and result.check_name in rules.names:
                yield dg.AssetCheckEvaluation(
                    result.asset_key,
                    result.check_name,
                    result.passed,
                    result.metadata,
                    severity=result.severity,
                    description=result.description,
                )

    def _shape_of(
        self,
        table: Location,
        before: Version | None,
        after: Version,
    ) -> TableShape:
        """The table's shape, judged against the row counts of its last materialisations."""
        key = self._workspace.specs.key(table)
        history = self._context.instance.fetch_materializations(
            key,
            _COUNTS_COMPARED,
        )
        counts = []
        for record in reversed(history.records):
            made = record.asset_materialization
            count = made.metadata.get("dagster/row_count") if made else None
            if count and isinstance(count.value, int):
                counts.append(count.value)
        earlier = TableShape()
        if before:
            earlier = logged_shape(
                self._tables,
                table,
                before,
                with_count=not counts,
            )
        return measure_table(
            self._tables,
            table,
            after,
            earlier,
            counts or [earlier.rows or 0],
        )

    def _materialisation(
        self,
        subject: Location | Step,
        metadata: dict[str, Any],
        version: str,
    ) -> Iterator[Any]:
        key = self._workspace.specs.key(subject)
        if key in self._context.selected_asset_keys:
            yield dg.MaterializeResult(
                asset_key=key,
                metadata=metadata,
                data_version=dg.DataVersion(version),
            )
        elif self._context.selected_asset_keys:
            tags = {"dagster/data_version": version}
            yield dg.AssetMaterialization(key, metadata=metadata, tags=tags)


def _as_the_run_left_them(
    workspace: Workspace,
    step: Step,
    recording: dg.DagsterRun,
) -> tuple[WatchedRun, Tables]:
    """The run on Fabric that this Dagster run records, and the tables as they were at its end."""
    runs = runs_of(workspace.fabric, step.name)
    run = _chosen(runs, recording.tags.get(RUN_TAG), step.name)
    end = run.end
    assert end
    later_starts = [other.start for other in runs if other.start >= end]

    def as_of(table: Location) -> datetime:
        entry = workspace.job.manifest.table_at.get(table)
        if entry and entry.store_type != "Lakehouse":
            return min([end + _LATE_COMMITS, *later_starts])
        return end

    return run, Tables(workspace.target.lakehouse, as_of)


def _chosen(
    runs: list[WatchedRun],
    run_id: str | None,
    pipeline: str,
) -> WatchedRun:
    """The finished run with this id, or without an id the last one. Raises if there is none."""
    ended = [run for run in runs if run.end and run_id in (None, run.id)]
    if not ended:
        which = f"the run {run_id}" if run_id else "any finished run"
        raise SettingsError(
            f"Fabric does not list {which} of {pipeline}. It is watched, so it is not"
            " started here.",
        )
    return ended[-1]


def _metadata_of_shape(shape: TableShape) -> dict[str, Any]:
    if shape.rows is None:
        return {}
    columns = [
        dg.TableColumn(name, kind) for name, kind in shape.columns.items()
    ]
    return {
        "dagster/column_schema": dg.TableSchema(columns),
        "dagster/row_count": shape.rows,
    }


def _selected(
    context: dg.AssetExecutionContext | dg.AssetCheckExecutionContext,
    results: Iterable[dg.AssetCheckResult],
) -> Iterator[dg.AssetCheckResult]:
    for result in results:
        assert result.asset_key
        key = dg.AssetCheckKey(result.asset_key, result.check_name or "")
        if key in context.selected_asset_check_keys:
            yield result


def check_outside_table(
    context: dg.AssetCheckExecutionContext,
    workspace: Workspace,
    table: Location,
) -> Iterator[dg.AssetCheckResult]:
    """Checks a table that no watched pipeline is known to fill, as it was at the run's end."""
    tables = Tables(workspace.target.lakehouse)
    end = None
    for step in workspace.job.watched_steps:
        if context.run.tags.get(PIPELINE_TAG) == step.name:
            run, tables = _as_the_run_left_them(workspace, step, context.run)
            end = run.end
    checks = TableChecks(workspace.job, workspace.rules, None, tables, end)
    verdict = checks.judge(table, "")
    yield from _selected(
        context,
        results_of(workspace.specs.key(table), verdict),
    )
    if verdict.fault:
        raise dg.Failure(verdict.fault, allow_retries=False)


def check_watched_model(
    workspace: Workspace,
    model: ModelEntry,
) -> Iterator[dg.AssetCheckResult]:
    checks = ModelChecks(
        workspace.job,
        Tables(workspace.target.lakehouse),
        on_fabric=True,
    )
    key = workspace.specs.key(model.path)
    try:
        fault, _ = checks.verdict(model)
    except AccessError:
        warning = f"Its tables cannot be read. {_CANNOT_READ}"
        yield check_result(key, SOURCES_EXIST, warning, only_warns=True)
        return
    yield check_result(key, SOURCES_EXIST, fault)
    if fault:
        raise dg.Failure(fault, allow_retries=False)
