"""Upgrades format 1 attempt records and job_status, and commits any table's upgrade.

Every step can be repeated, and a table changes format in one commit. So a kill or a racing run at
any moment leaves each table whole, in one format or the other, and the next run finishes the job.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from urllib.parse import quote

from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

from fabric_assets.errors import FailureKind
from fabric_assets.lakehouse.delta_log import commit_path
from fabric_assets.lakehouse.files import File
from fabric_assets.lakehouse.ledger import Ledger, write_ledger
from fabric_assets.lakehouse.remembered import until_next_commit
from fabric_assets.lakehouse.tables import (
    DAY,
    FORMAT_PROPERTY,
    DataFile,
    DeltaType,
    Table,
    column_types,
    delta_schema,
    until_no_conflict,
)
from fabric_assets.publish.attempts import (
    ONE_UNIT,
    STAGES,
    Attempt,
    Attempts,
    DayRecord,
    Figures,
    Stage,
)


@dataclass(frozen=True)
class Upgrade:
    """How one table's content changes. No row does."""

    added: Sequence[DataFile] = ()
    removed: Sequence[DataFile] = ()
    columns: Mapping[str, DeltaType] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)
    ledger: Ledger | None = None


def is_format_1(snapshot: DeltaTable | None) -> bool:
    return snapshot is not None and snapshot.metadata().configuration.get(FORMAT_PROPERTY) == "1"


def upgrade_records(attempts: Attempts) -> None:
    """Format 1 kept every stage of every attempt in one folder."""
    old = [f for f in attempts.lakehouse.children(attempts.folder)[1] if _stage(f) in STAGES]
    old.sort(key=lambda file: STAGES.index(_stage(file)))
    newest = {file.name.partition(".")[0]: file for file in old}
    with ThreadPoolExecutor(8) as pool:
        refiled = dict(
            zip(newest, pool.map(partial(_refile, attempts), newest.values()), strict=True)
        )
    # Early stages first, or a kill here would bring an ended attempt back to life.
    attempts.lakehouse.delete([file.path for file in old if refiled[file.name.partition(".")[0]]])


def _stage(file: File) -> Stage:
    return cast(Stage, file.name.removesuffix(".json").rpartition(".")[2])


def _refile(attempts: Attempts, file: File) -> bool:
    """False for a record that cannot be read, which stays where it is."""
    try:
        attempt = _converted(json.loads(attempts.lakehouse.read(file.path)))
    except (FileNotFoundError, ValueError, KeyError):
        return False
    attempts.save(attempt, _stage(file))
    return True


def _converted(old: dict[str, Any]) -> Attempt:
    def record(day: dict[str, Any]) -> DayRecord:
        counts = {name: day[name] for name in ("rows", "rejected", "undated_rejects", "filtered")}
        kind: FailureKind = "transient" if day["may_pass"] else "data"
        return DayRecord(
            status=day["status"],
            error=day["error"],
            kind=kind if day["status"] == "failed" else None,
            input_version=day["input_version"],
            source_attempt=day["published"],
            figures=Figures(
                **counts,
                totals={} if day["total"] is None else {ONE_UNIT: day["total"]},
                counts={} if day["orders"] is None else {"orders": day["orders"]},
            ),
        )

    days = {day: record(found) for day, found in old["days"].items()}
    read_no_input = len(old["tables"]) == 1 and not any(d.input_version for d in days.values())
    changes = {
        "format": 2,
        "action": "rebuild" if read_no_input else "load",
        "days": days,
        "day_count": len(days),
        "links": {"snapshot": old["job_url"]} if old["job_url"] else {},
    }
    return Attempt.model_validate(old | changes)


@until_no_conflict
def upgrade_table(table: Table, plan: Callable[[DeltaTable], Upgrade]) -> None:
    """Writes the commit itself: deltalake cannot change files and metadata in one."""
    if not until_next_commit(table, "is format 1", lambda: is_format_1(table.any_snapshot())):
        return
    snapshot = table.any_snapshot()
    if snapshot is None or not is_format_1(snapshot):
        return
    upgrade, about, now = plan(snapshot), snapshot.metadata(), int(time.time() * 1000)
    version = snapshot.version() + 1
    metadata = {
        "id": about.id,
        "name": about.name,
        "description": about.description,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": delta_schema({**column_types(snapshot), **upgrade.columns}).to_json(),
        "partitionColumns": [DAY] if table.partitioned else [],
        "createdTime": about.created_time,
        "configuration": {**about.configuration, **table.properties, **upgrade.properties},
    }
    actions: list[dict[str, Any]] = [
        {"commitInfo": {"timestamp": now, "operation": "UPGRADE", "operationParameters": {}}},
        {"metaData": metadata},
    ]
    for file in upgrade.removed:
        removal = {"path": quote(file.path, "/="), "deletionTimestamp": now, "dataChange": True}
        actions.append({"remove": removal})
    for file in upgrade.added:
        addition = {
            "path": quote(file.path, "/="),
            "partitionValues": table.partition_of(file),
            "size": file.size,
            "modificationTime": now,
            "dataChange": True,
            "stats": table.statistics(file),
        }
        actions.append({"add": addition})
    if upgrade.ledger is not None:
        ledger = write_ledger(table, version, upgrade.ledger, upgrade.added)
        actions.append({"txn": {"appId": ledger.app_id, "version": ledger.version}})
    content = "".join(json.dumps(action) + "\n" for action in actions).encode()
    if not table.lakehouse.create(commit_path(table, version), content):
        raise CommitFailedError("Another run committed first.")
