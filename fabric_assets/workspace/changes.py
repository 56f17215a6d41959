"""What one attempt of a notebook did to tables, and undoing it."""

from collections.abc import Collection, Iterable, Sequence

from deltalake.exceptions import DeltaError
from pydantic import BaseModel

from fabric_assets.errors import summary
from fabric_assets.lakehouse.names import Location
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.steps import Step
from fabric_assets.workspace.tables import Commit, Tables, Version, Versions

# A Spark session puts this setting's value in each commit that it makes.
COMMIT_MARK = "spark.databricks.delta.commitInfo.userMetadata"


class Change(BaseModel, frozen=True):
    """What became of one table. It is kept in the attempt's record."""

    table: Location
    before: Version | None = None  # None if there was no such table
    after: Version
    is_write: bool  # False for a mere ALTER or OPTIMIZE
    appended: bool  # doing the same again would add the same rows again
    replaced: bool  # no earlier row is left


def changes_since(
    tables: Tables,
    reading: CodeReading,
    locations: Iterable[Location],
    before: Versions,
) -> list[Change]:
    """Compares these tables with the versions that they had `before`."""
    changes = []
    for table, after in tables.versions(locations).items():
        if after == before.get(table):
            continue
        commits = tables.commits(table, before.get(table), after)
        was_made_again = table in before and not tables.has(
            table,
            before[table],
        )
        was_emptied = any(commit.leaves_no_earlier_row for commit in commits)
        replaced = was_made_again or was_emptied
        is_new = table not in before
        appended = not was_made_again and _appended(
            reading,
            table,
            commits,
            is_new,
        )
        changes.append(
            Change(
                table=table,
                before=before.get(table),
                after=after,
                is_write=any(commit.is_write for commit in commits),
                appended=appended,
                replaced=replaced,
            ),
        )
    return changes


def _appended(
    reading: CodeReading,
    table: Location,
    commits: Sequence[Commit],
    is_new: bool,
) -> bool:
    """Whether rows were appended without the table having been emptied first."""
    if is_new and table in reading.tables("empty", "redeclare", "drop"):
        return False  # it had nothing to empty this time
    first = next((commit for commit in commits if commit.adds_rows), None)
    if is_new and first and first.operation.startswith("CREATE TABLE"):
        # The write that creates a table is logged as that, whatever it does to one that
        # exists.
        if table in reading.tables("overwrite"):
            return False
        if table in reading.tables("append") or table not in reading.writes:
            return True
    for commit in commits:
        if commit.leaves_no_earlier_row:
            return False
        if commit.is_append and commit.adds_rows:
            return True
    return False


def was_taken_out(tables: Tables, change: Change) -> bool:
    """Whether a later RESTORE or DELETE has taken out all the rows that a change appended.

    A DELETE shows that only if it dropped their files whole. One that rewrote a file may
    have kept some of its rows.
    """
    newest = tables.version(change.table)
    if newest is None or newest == change.after:
        return False
    own_commits = tables.commits(change.table, change.before, change.after)
    own_files = {file for commit in own_commits for file in commit.added_files}
    files_left = set(own_files)
    for commit in tables.commits(change.table, change.after, newest):
        if commit.restored_version is not None:
            is_earlier = commit.restored_version < own_commits[0].number
            files_left = set() if is_earlier else set(own_files)
        elif commit.operation == "DELETE" and not commit.adds_rows:
            files_left -= set(commit.removed_files)
    return bool(own_files) and not files_left


def restore(tables: Tables, changes: Sequence[Change]) -> list[str]:
    """Puts each table back as it was, and gives the faults. A new table is emptied."""
    faults = []
    for change in changes:
        try:
            delta = tables.open(change.table, change.after)
            if change.before:
                delta.restore(change.before.number)
            else:
                delta.delete()
        except DeltaError as error:
            faults.append(
                f"{change.table} could not be restored. {summary(error)}",
            )
    return faults


def why_not_restore(
    tables: Tables,
    step: Step,
    changes: Sequence[Change],
    marks: Collection[str] | None,
) -> str | None:
    """Why these changes must not be undone, or None if they may be.

    A restore must never undo another writer's commit. `marks` are those that a Spark
    notebook's commits bear. A Python notebook cannot mark its own, so for one that ran to
    its end give None: then its code must account for every commit.
    """
    for change in changes:
        table = change.table
        commits = tables.commits(table, change.before, change.after)
        if marks is None:
            writes = [
                commit
                for commit in commits
                if commit.operation != "CREATE TABLE"
            ]
            are_own = len(writes) <= len(step.reading.changes_of(table))
        else:
            are_own = all(
                commit.info.get("userMetadata") in marks for commit in commits
            )
        if not are_own or tables.version(table) != change.after:
            return (
                "Nothing was restored, because someone else may have committed to"
                f" {table}."
            )
        if change.before and not tables.has(table, change.before):
            return f"Nothing was restored, because {table} was dropped and made again."
    return None
