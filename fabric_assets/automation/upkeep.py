"""Removes the files that are no longer needed.

It never removes input, published data, records, or what a live attempt uses.
"""

from datetime import UTC, datetime, timedelta

import dagster as dg

from fabric_assets.config import Timing
from fabric_assets.engines.runner import SparkResource
from fabric_assets.errors import FabricAssetsError, TransientError, summary
from fabric_assets.lakehouse.reading import Unreadable, reading
from fabric_assets.lakehouse.replacing import merge_files
from fabric_assets.lakehouse.vacuum import expired_files
from fabric_assets.publish.records import Records

# Under the limit at which publishing itself must stop to merge.
_FILES_AFTER_UPKEEP = 32


def tidy_up(
    store: Records,
    timing: Timing,
    spark: SparkResource,
    instance: dg.DagsterInstance,
    *,
    of_tables: bool = True,
) -> int:
    """Removes a dataset's expired files, and returns how many.

    With `of_tables` it also vacuums and merges the tables, and deletes old notebooks on
    Fabric. A fault in one table does not stop the others.
    """
    retention = timedelta(days=timing.retention_days)
    live_tokens = spark.unfinished_tokens()
    for attempt in store.running_attempts():
        if attempt.owner and attempt.owner.is_alive(instance):
            live_tokens |= {attempt.id, attempt.job_token or attempt.id}

    def in_use(path: str) -> bool:
        return any(token in path for token in live_tokens)

    expired = [
        file.path
        for folder in ("work", "rejects")
        for file in store.lakehouse.walk(store.folder(folder))
        if datetime.now(UTC) - file.modified > retention
        and not in_use(file.path)
    ]
    faults = []
    tables = [*store.tables, store.status] if of_tables else []
    for table in tables:
        try:
            expired += expired_files(table, retention, in_use)
            if table in store.tables[1:]:  # the first has a file for each day
                with reading():
                    merge_files(table, _FILES_AFTER_UPKEEP, {})
        except (FabricAssetsError, Unreadable) as error:
            faults.append(f"{table.name}: {summary(error)}")
    store.lakehouse.delete(expired)
    if of_tables:
        spark.remove_old_notebooks()
    if faults:
        raise TransientError(
            f"Upkeep removed {len(expired):,} file(s), but not all. {faults[0]}",
        )
    return len(expired)
