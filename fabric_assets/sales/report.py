"""Tells Dagster what became of each day: materialisations, checks and the failure."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import dagster as dg
import polars as pl
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as Target,
)
from dagster_shared.record import replace as replace_fields

from fabric_assets.compute.runner import url_metadata
from fabric_assets.lakehouse.validation import Violation
from fabric_assets.sales import unusual
from fabric_assets.sales.audit import Findings
from fabric_assets.sales.columns import AGGREGATED, AUDIT_CHECK, RAW, STATUS, USUAL_CHECK
from fabric_assets.sales.wording import grouped
from fabric_assets.settings import Settings
from fabric_assets.status.attempts import Attempt
from fabric_assets.status.table import Refreshed

Metadata = dict[str, Any]
_STATUS_PREVIEW = ("attempt", "status", "start_time", "rows_processed", "rows_rejected", "error")


def as_table(frame: pl.DataFrame) -> dg.TableMetadataValue:
    """A table, unlike Markdown, shows the files' text as text."""
    records = [
        dg.TableRecord({name: None if cell is None else str(cell) for name, cell in row.items()})
        for row in frame.iter_rows(named=True)
    ]
    return dg.MetadataValue.table(records, dg.TableSchema(list(map(dg.TableColumn, frame.columns))))


def as_text(description: str | None) -> str | None:
    """The UI renders a check's description as Markdown, so a file's markup goes in a code span."""
    if description is None or not re.search(r"[\[*<`\\~&@\n]|\b_|://|www\.", description):
        return description
    fence = "`" * (1 + max(map(len, re.findall("`*", description))))
    return f"{fence} {' '.join(description.splitlines())} {fence}"


@dataclass
class Report:
    context: dg.AssetExecutionContext
    settings: Settings
    made: dict[str, dict[str, Metadata]] = field(default_factory=lambda: defaultdict(dict))
    failed: dict[str, str] = field(default_factory=dict)
    may_pass: bool = False
    bad_rows: list[str] = field(default_factory=list)
    checks: list[dg.AssetCheckEvaluation] = field(default_factory=list)
    details: Metadata = field(default_factory=dict)  # explains a fault that hit every day

    def key(self, table: str) -> dg.AssetKey:
        return dg.AssetKey(self.settings.named(table))

    def is_selected(self, table: str) -> bool:
        return self.key(table) in self.context.selected_asset_keys

    def wants_check(self, table: str, name: str = AUDIT_CHECK) -> bool:
        return dg.AssetCheckKey(self.key(table), name) in self.context.selected_asset_check_keys

    def check(
        self, table: str, day: str, fault: str | None, metadata: Metadata, name: str = AUDIT_CHECK
    ) -> None:
        """An evaluation, because in a run of several days an AssetCheckResult has no partition."""
        if self.wants_check(table, name):
            severity = dg.AssetCheckSeverity("ERROR" if name == AUDIT_CHECK else "WARN")
            evaluation = dg.AssetCheckEvaluation(
                self.key(table),
                name,
                not fault,
                metadata,
                None,
                severity,
                as_text(fault),
                partition=day,
            )
            self.checks.append(evaluation)

    def audited(self, table: str, day: str, found: Violation | None, rows: int) -> None:
        metadata: Metadata = {"rows": rows}
        if found:
            metadata = {"failing_rows": found.failing_rows, "sample": as_table(found.sample)}
        self.check(table, day, found.message if found else None, metadata)

    def findings(self, day: str, found: Findings) -> None:
        for table, violation in found.checks.items():
            self.audited(table, day, violation, sum(f.rows for f in found.files.get(table, ())))

    def day(self, day: str, attempt: Attempt, found: Findings | None, bad_rows: list[str]) -> None:
        record = attempt.days[day]
        if found:
            self.findings(day, found)
        if record.status != "succeeded" or (found and found.violation):
            self.failed[day] = record.error or "What is published failed its check."
            self.may_pass |= record.may_pass
            self.bad_rows += [row for row in bad_rows if row not in self.bad_rows[:20]]
            if not found and not record.may_pass:
                metadata: Metadata = {"rows": record.rows or 0, "rejects": record.rejected or 0}
                if bad_rows:
                    metadata["sample"] = as_table(pl.DataFrame({"row": bad_rows}))
                self.check(
                    RAW if self.is_selected(RAW) else AGGREGATED, day, record.error, metadata
                )
            return
        common: Metadata = {
            "rows": record.rows,
            "total": float(record.total or 0),
            "orders": record.orders,
            "rejects": record.rejected,
            "filtered": record.filtered,
            "duration_seconds": attempt.seconds,
        }
        if attempt.job_url:
            common |= url_metadata({"snapshot": attempt.job_url})
            common |= {"queued_seconds": attempt.queued_seconds}
            common |= {"running_seconds": attempt.running_seconds}
        for table in filter(self.is_selected, (RAW, AGGREGATED)):
            metadata = self.made[table][day] = dict(common)
            if found:
                files = found.files[table]
                metadata |= {"files": len(files), "bytes": sum(file.size for file in files)}
                metadata |= {"preview": as_table(found.previews[table])}

    def status(self, days: list[str], refreshed: Refreshed) -> None:
        ours = refreshed.rows.filter(pl.col("batch_date").cast(pl.String).is_in(days))
        by_day = {
            str(day): rows for (day,), rows in ours.partition_by("batch_date", as_dict=True).items()
        }
        figures = unusual.history(refreshed.rows)
        for day in days:
            rows, violation = by_day.get(day, ours.clear()), refreshed.violations.get(day)
            self.audited(STATUS, day, violation, rows.height)
            if violation:
                self.failed.setdefault(day, violation.message)
            elif self.is_selected(STATUS):
                self.made[STATUS][day] = _status_metadata(rows)
            if day not in self.failed and day < str(self.settings.now().date()):
                factor = self.settings.sales_unusual_factor
                odd = unusual.oddities(date.fromisoformat(day), figures, factor)
                if odd is not None:
                    self.check(AGGREGATED, day, "; ".join(odd) or None, {}, USUAL_CHECK)

    def events(self) -> Iterator[Any]:
        """Materialisations, then checks; then raises if any day failed."""
        for table in filter(self.is_selected, (RAW, AGGREGATED, STATUS)):
            key = self.key(table)
            for day, metadata in self.made[table].items():
                if self.failed:  # an output would turn every day of the run green
                    yield dg.AssetMaterialization(key, metadata=metadata, partition=day)
                else:
                    self.context.add_asset_metadata(metadata, key, day)
            if not self.failed:  # an output lets assets downstream run
                yield dg.MaterializeResult(asset_key=key)

        # The UI shows a day's check only if it names that day's latest materialisation.
        targets = {key: self._latest(key) for key in {check.asset_key for check in self.checks}}
        for check in self.checks:
            target = targets[check.asset_key].get(check.partition)
            yield replace_fields(check, target_materialization_data=target)
        if self.failed:
            raise self._failure()
        for name, spec in self.context.assets_def.check_specs_by_output_name.items():
            if spec.key in self.context.selected_asset_check_keys:
                yield dg.Output(None, name)  # else Dagster warns that the check is missing

    def _latest(self, key: dg.AssetKey) -> dict[str | None, Target]:
        instance, days = self.context.instance, set(self.context.partition_keys)
        kind = dg.DagsterEventType.ASSET_MATERIALIZATION
        ids = list(instance.get_latest_storage_id_by_partition(key, kind, days).values())
        wanted = dg.AssetRecordsFilter(key, storage_ids=ids)
        records = instance.fetch_materializations(wanted, len(ids)).records if ids else []
        return {
            r.partition_key: Target(storage_id=r.storage_id, run_id=r.run_id, timestamp=r.timestamp)
            for r in records
        }

    def _failure(self) -> dg.Failure:
        metadata = {"failed_days": dg.MetadataValue.json(self.failed), **self.details}
        if self.bad_rows:
            metadata["rows"] = as_table(pl.DataFrame({"row": self.bad_rows[:20]}))
        return dg.Failure("\n".join(grouped(self.failed)), metadata, allow_retries=self.may_pass)


def _status_metadata(rows: pl.DataFrame) -> Metadata:
    metadata: Metadata = {"attempts": rows.height}
    if rows.height:
        last = rows.row(-1, named=True)
        metadata |= {
            "status": last["status"],
            "error": last["error"],
            "rows": last["rows_processed"],
            "rejects": last["rows_rejected"],
            "duration_seconds": last["duration_seconds"],
            "preview": as_table(rows.select(_STATUS_PREVIEW).tail(5)),
        }
    return {name: value for name, value in metadata.items() if value is not None}
