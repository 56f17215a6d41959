"""Commits a table's upgrade from an earlier format.

Every step can be repeated, and a table changes format in one commit. So a kill or a
racing run at any moment leaves each table whole, in one format or the other, and the
next run finishes the job.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from deltalake import CommitProperties, DeltaTable
from deltalake.exceptions import CommitFailedError

from fabric_assets.lakehouse.columns import (
    DeltaType,
    column_types,
    delta_schema,
)
from fabric_assets.lakehouse.days import DAY
from fabric_assets.lakehouse.delta_log import commit_path, until_next_commit
from fabric_assets.lakehouse.ledger import Ledger, read_state, write_ledger
from fabric_assets.lakehouse.tables import (
    FORMAT,
    FORMAT_PROPERTY,
    OWNER_PROPERTY,
    DataFile,
    Table,
    until_no_conflict,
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
    return (
        snapshot is not None
        and snapshot.metadata().configuration.get(FORMAT_PROPERTY) == "1"
    )


@until_no_conflict
def upgrade_table(table: Table, plan: Callable[[DeltaTable], Upgrade]) -> None:
    """Writes the commit itself: deltalake cannot change files and metadata in one."""
    if not until_next_commit(
        table,
        "is format 1",
        lambda: is_format_1(table.any_snapshot()),
    ):
        return
    snapshot = table.any_snapshot()
    if snapshot is None or not is_format_1(snapshot):
        return
    upgrade = plan(snapshot)
    about = snapshot.metadata()
    now = int(time.time() * 1000)
    version = snapshot.version() + 1
    metadata = {
        "id": about.id,
        "name": about.name,
        "description": about.description,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": (
            delta_schema(
                {**column_types(snapshot), **upgrade.columns},
            ).to_json()
        ),
        "partitionColumns": [DAY] if table.partitioned else [],
        "createdTime": about.created_time,
        "configuration": {
            **about.configuration,
            **table.properties,
            **upgrade.properties,
        },
    }
    actions: list[dict[str, Any]] = [
        {
            "commitInfo": {
                "timestamp": now,
                "operation": "UPGRADE",
                "operationParameters": {},
            },
        },
        {"metaData": metadata},
    ]
    for file in upgrade.removed:
        removal = {
            "path": quote(file.path, "/="),
            "deletionTimestamp": now,
            "dataChange": True,
        }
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
        actions.append(
            {"txn": {"appId": ledger.app_id, "version": ledger.version}},
        )
    content = "".join(json.dumps(action) + "\n" for action in actions).encode()
    if not table.lakehouse.create(commit_path(table, version), content):
        raise CommitFailedError("Another run committed first.")


@until_no_conflict
def settle_owner(
    table: Table,
    is_ours: Callable[[Ledger], bool],
    *,
    take_over: bool,
) -> None:
    """Raises unless the table, if there is one, belongs to `table.owner`.

    Format 2 recorded no owner, so there `is_ours` tells who published the days in its
    ledger.
    """

    def read_properties() -> dict[str, str]:
        snapshot = table.any_snapshot()
        return snapshot.metadata().configuration if snapshot else {}

    properties = until_next_commit(table, "properties", read_properties)
    stored_format = properties.get(FORMAT_PROPERTY)
    owner = properties.get(OWNER_PROPERTY)
    if stored_format == "1":
        raise table.belongs_to("a feed")
    if stored_format not in ("2", FORMAT) or owner == table.owner:
        return
    if owner and not take_over:
        raise table.belongs_to(f"the asset {owner}")
    snapshot = table.any_snapshot()
    assert snapshot is not None
    if snapshot.metadata().configuration != properties:
        raise CommitFailedError("Another run committed first.")
    if not (take_over or is_ours(read_state(table, snapshot).ledger)):
        raise table.belongs_to("another asset, which published it")
    snapshot.alter.set_table_properties(
        table.properties,
        False,
        commit_properties=CommitProperties(max_commit_retries=0),
    )
