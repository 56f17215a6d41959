"""Takes back what notebooks did to local tables in their last try, so that they can try again."""

import shutil
from collections import defaultdict
from pathlib import Path

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.names import Location
from fabric_assets.workspace.changes import Change, restore
from fabric_assets.workspace.repeats import NightRequest, RepeatGuard
from fabric_assets.workspace.tables import Tables
from fabric_assets.workspace.tasks import NotebookTask
from fabric_assets.workspace.workspace import Workspace


def undo_last_tries(workspace: Workspace) -> None:
    """Undoes what the last attempt of each chosen notebook did to its tables.

    `--on-save` calls this before it runs them again.
    Raises, and undoes nothing, if an append would stay.
    """
    tables = Tables(workspace.target.lakehouse)
    undoable = []
    for changes in _last_changes(workspace, tables).values():
        joined, rest = _joined(tables, changes)
        if joined:
            undoable.append(joined)
        for change in rest:
            if change.appended and _is_still_there(tables, change):
                raise SettingsError(
                    f"Nothing was run. The last try appended to {change.table}, and"
                    " cannot be undone, because something else has written to that"
                    " table since.",
                )
    for change in undoable:
        if change.before is None:  # the try made the table
            root = Path(
                tables.open_lakehouse(change.table.lakehouse).native_root,
            )
            _remove(root / change.after.folder)
        elif not tables.has(change.table, change.before):
            continue  # the try dropped the table, and the next one will again
        elif faults := restore(tables, [change]):
            raise SettingsError(faults[0])


def _last_changes(
    workspace: Workspace,
    tables: Tables,
) -> dict[Location, list[Change]]:
    """The changes of each step's last attempt, by table, newest first. Logs are left out."""
    records = workspace.open_records()
    guard = RepeatGuard(workspace.job, records, tables, NightRequest(""))
    made = []
    for step in workspace.job.steps:
        if last := records.last_run(NotebookTask.of_step(step)):
            made.append((last.attempt.id, guard.changes_of(step, last)))
    by_table = defaultdict(list)
    for _, changes in sorted(made, key=lambda pair: pair[0], reverse=True):
        for change in changes:
            if change.table not in workspace.job.logs:
                by_table[change.table].append(change)
    return by_table


def _joined(
    tables: Tables,
    changes: list[Change],
) -> tuple[Change | None, list[Change]]:
    """Joins a table's newest changes into one, as far as no other writer came between.

    Returns that change, or None if another writer came last, and the remaining changes.
    """
    version = tables.version(changes[0].table)
    count = 0
    while count < len(changes) and changes[count].after == version:
        version = changes[count].before
        count += 1
    joined = (
        changes[0].model_copy(update={"before": version}) if count else None
    )
    return joined, changes[count:]


def _is_still_there(tables: Tables, change: Change) -> bool:
    """Whether the table still has a change's rows: it was not dropped, emptied or restored."""
    present = tables.version(change.table)
    if present is None or not tables.has(change.table, change.after):
        return False
    later = tables.commits(change.table, change.after, present)
    return not any(
        commit.operation == "RESTORE" or commit.leaves_no_earlier_row
        for commit in later
    )


def _remove(table: Path) -> None:
    if table.is_symlink():
        table.unlink()
    else:
        shutil.rmtree(table)
