"""Deletes a table's files that no reader needs any more, and shortens its log.

Delta's own full VACUUM judges a file by when it was written once a checkpoint has
forgotten its removal, and takes any stranger's file for rubbish. This reads the
removals from the log.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from deltalake import CommitProperties

from fabric_assets.lakehouse.catalog import is_in_log, version_of
from fabric_assets.lakehouse.delta_log import (
    commit_versions,
    log_folder,
    read_commits,
)
from fabric_assets.lakehouse.ledger import APP_ID, ledger_path, read_state
from fabric_assets.lakehouse.replacing import record
from fabric_assets.lakehouse.tables import OUR_FOLDERS, Table, until_no_conflict

_NEVER = datetime.max.replace(tzinfo=UTC)


def expired_files(
    table: Table,
    retention: timedelta,
    in_use: Callable[[str], bool],
) -> list[str]:
    """The paths of a table's files that can be deleted.

    Every version within `retention` stays readable, and a path that is `in_use` stays.
    """
    if not _prepare(table):
        return []
    # Listed first, so that whatever is committed meanwhile shows in the snapshot.
    stored = table.lakehouse.walk(table.folder)
    cutoff = datetime.now(UTC) - retention
    if all(file.modified > cutoff for file in stored):
        return []
    snapshot = table.ensure()
    snapshot.create_checkpoint()
    needed = {
        f"{table.folder}/{file.path}" for file in table.live_files(snapshot)
    }
    needed.add(ledger_path(table, snapshot.transaction_version(APP_ID) or 0))
    removed_at = _removals(table)

    def has_expired(path: str, written: datetime) -> bool:
        if path in removed_at:
            return removed_at[path] <= cutoff
        return bool(OUR_FOLDERS.match(path)) and written <= cutoff

    expired = [
        file.path
        for file in stored
        if file.path not in needed
        and not in_use(file.path)
        and has_expired(
            file.path.removeprefix(f"{table.folder}/"),
            file.modified,
        )
    ]
    return expired + _expired_log(table, cutoff)


@until_no_conflict
def _prepare(table: Table) -> bool:
    """Brings the table's properties and ledger up to date.

    False if there is no table.
    """
    if (snapshot := table.snapshot()) is None:
        return False
    if (
        not table.properties.items()
        <= snapshot.metadata().configuration.items()
    ):
        snapshot.alter.set_table_properties(
            table.properties,
            False,
            commit_properties=CommitProperties(max_commit_retries=0),
        )
        return _prepare(table)
    # Edits are found in the log, so they go in the ledger before the log is shortened.
    has_ledger = snapshot.transaction_version(APP_ID) is not None
    if has_ledger and not (state := read_state(table, snapshot)).is_recorded:
        record(state, {}, {})
    return True


def _removals(table: Table) -> dict[str, datetime]:
    """When each file was last removed, as far as the log goes back.

    A removal that does not say when never expires.
    """
    removed_at = {}
    for commit in read_commits(table, commit_versions(table)):
        for action in commit or ():
            if not (removal := action.get("remove")):
                continue
            milliseconds = removal.get("deletionTimestamp")
            moment = _NEVER
            if milliseconds is not None:
                moment = datetime.fromtimestamp(milliseconds / 1000, UTC)
            removed_at[unquote(removal["path"])] = moment
    return removed_at


def _expired_log(table: Table, cutoff: datetime) -> list[str]:
    """The paths of the log's files that precede the last checkpoint before `cutoff`."""
    _, files = table.lakehouse.children(log_folder(table))
    log = sorted(filter(is_in_log, files), key=lambda file: file.name)
    old_checkpoints = [
        version_of(file)
        for file in log
        if is_in_log(file, ".checkpoint.parquet") and file.modified <= cutoff
    ]
    if not old_checkpoints:
        return []
    return [file.path for file in log if version_of(file) < old_checkpoints[-1]]
