"""Replaces whole days of a table, and its ledger with them, in one commit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl
from deltalake.exceptions import CommitFailedError

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.columns import (
    Columns,
    DeltaType,
    column_types,
    joined,
    polars_schema,
)
from fabric_assets.lakehouse.days import DAY, NO_DAY
from fabric_assets.lakehouse.ledger import (
    Entry,
    TableState,
    digest,
    in_chunks,
    is_in_days,
    read_state,
    split_by_day,
    write_ledger,
)
from fabric_assets.lakehouse.tables import (
    DamagedFile,
    DataFile,
    Table,
    until_no_conflict,
)

# Where days share files, a smaller file takes in the next rows, and a larger one is
# left alone.
SMALL_FILE_ROWS = 100_000
MAX_FILES = 48
_MERGED_AT_ONCE = 16


@dataclass(frozen=True)
class Content:
    """A day's new rows: files that lie in the table's folder or, where days share files, `rows`."""

    entry: Entry
    files: Sequence[DataFile] = ()
    rows: pl.LazyFrame | None = None
    # Added if the table lacks them.
    columns: Mapping[str, DeltaType] = field(default_factory=dict)
    is_complete: bool = False  # `columns` are all that the table is to have


REMOVED = Content(Entry(""))  # takes a day out of its table
Plan = Callable[[TableState], Mapping[str, Content]]


@until_no_conflict
def replace_days(
    table: Table,
    plan: Plan,
    label: Mapping[str, str],
) -> dict[str, Entry]:
    """Commits what `plan` makes of the table's newest state, and returns those days' entries.

    If another commit comes first, `plan` is asked again, so it never judges on stale
    facts. `label` goes in the commit's metadata.
    """
    state = read_state(table, table.ensure())
    contents = plan(state)
    if not contents:
        return {}
    columns: dict[str, DeltaType] = {}
    for content in contents.values():
        columns |= content.columns
    if any(content.is_complete for content in contents.values()):
        return _replace_and_retype(state, contents, columns, label)

    stored = column_types(state.snapshot)
    keeps_stored_types = (
        stored.items() <= joined(table.name, stored, columns).items()
    )
    if not keeps_stored_types:
        raise SettingsError(
            f"Another tool has changed the type of a column of {table.name}.",
        )
    if table.add_columns(state.snapshot, columns):
        # That was a commit, so the state is stale.
        return replace_days(table, plan, label)

    entries = {day: content.entry for day, content in contents.items()}
    if NO_DAY in contents:
        added = _files_with_rows(contents)
        removed = list(state.files)
    elif table.partitioned:
        added = _files_with_rows(contents)
        removed = [file for file in state.files if file.first_day in contents]
    else:
        added, removed, with_digests = _repack(state, contents)
        entries |= with_digests
    record(state, entries, label, added, removed)
    return entries


def _files_with_rows(contents: Mapping[str, Content]) -> list[DataFile]:
    return [
        file
        for content in contents.values()
        for file in content.files
        if file.rows
    ]


def replaces_all(state: TableState, days: Collection[str]) -> bool:
    """Whether replacing these days leaves none of the table's present rows."""
    return NO_DAY in days or all(file.first_day in days for file in state.files)


def _replace_and_retype(
    state: TableState,
    contents: Mapping[str, Content],
    new: Columns,
    label: Mapping[str, str],
) -> dict[str, Entry]:
    """Replaces days whose columns may differ from the table's.

    A table that is replaced whole takes the new columns. Any other adds and widens its
    own. Readers need each file to have the table's types, so narrower files are written
    again.
    """
    table = state.table
    stored = column_types(state.snapshot)
    if replaces_all(state, contents):
        columns = dict(new)
        staying = []
    else:
        columns = joined(table.name, stored, new)
        staying = [
            file for file in state.files if file.first_day not in contents
        ]
        if table.add_columns(state.snapshot, columns):
            raise CommitFailedError(
                "The table has new columns, so the plan is made again.",
            )

    added = _retyped(table, _files_with_rows(contents), new, columns)
    entries = {day: content.entry for day, content in contents.items()}
    if columns == stored:
        removed = list(set(state.files) - set(staying))
        record(state, entries, label, added, removed)
    else:
        if staying:
            added += _retyped(table, staying, stored, columns)
        record(state, entries, label, added, state.files, columns=columns)
    return entries


def _retyped(
    table: Table,
    files: Sequence[DataFile],
    own: Columns,
    wanted: Columns,
) -> list[DataFile]:
    """The files themselves if their `own` types are the wanted ones, or else new copies."""
    if own.items() <= wanted.items():
        return list(files)
    names = [name for name in own if name != DAY]
    before = polars_schema({name: own[name] for name in names})
    after = polars_schema({name: wanted[name] for name in names})
    copies = []
    for file in files:
        rows = table.scan([file], before).drop("_path").cast(after)
        copies += table.write_rows(rows, file.first_day)
    return copies


def record(
    state: TableState,
    entries: Mapping[str, Entry],
    label: Mapping[str, str],
    added: Sequence[DataFile] = (),
    removed: Sequence[DataFile] = (),
    *,
    changes_data: bool = True,
    columns: Columns | None = None,
) -> None:
    """Commits a change of files together with the ledger that describes it."""
    table = state.table
    snapshot = state.snapshot
    files = {*(set(state.files) - set(removed)), *added}
    all_entries = {**state.ledger, **entries}
    days = {
        day: entry
        for day, entry in all_entries.items()
        if entry != REMOVED.entry
    }
    ledger = write_ledger(table, snapshot.version() + 1, days, files)
    table.commit(
        snapshot,
        added,
        removed,
        label,
        ledger,
        changes_data=changes_data,
        columns=columns,
    )


def _repack(
    state: TableState,
    contents: Mapping[str, Content],
) -> tuple[list[DataFile], list[DataFile], dict[str, Entry]]:
    """Writes new files for a table whose days share files.

    Returns the files to add and to remove, and the new days' entries with their
    digests.
    """
    staying_days = [
        day
        for day, entry in state.ledger.items()
        if (entry.rows or entry.edited) and day not in contents
    ]
    worth_reading = [
        file for file in state.files if file.may_hold(staying_days)
    ]
    added, removed, carried = without_rows(
        state.table,
        worth_reading,
        state.schema,
        contents,
    )
    removed += [file for file in state.files if file not in worth_reading]

    # Gives the new rows all the table's columns.
    no_rows = pl.LazyFrame(schema=state.schema)
    row_counts = {day: content.entry.rows for day, content in contents.items()}
    entries = {}
    for days in in_chunks(row_counts):
        frames = [
            rows for day in days if (rows := contents[day].rows) is not None
        ]
        new_rows = pl.concat([no_rows, *frames], how="diagonal").collect()
        for day, own_rows in split_by_day(new_rows).items():
            entries[day] = replace(
                contents[day].entry,
                rows=own_rows.height,
                digest=digest(own_rows),
            )
        in_order = pl.concat([*carried, new_rows]).sort(
            DAY,
            maintain_order=True,
        )
        added += state.table.write_rows(in_order.lazy())
        carried = []
    return added, removed, entries


def without_rows(
    table: Table,
    files: Sequence[DataFile],
    schema: pl.Schema,
    days: Collection[str],
    condition: pl.Expr | None = None,
) -> tuple[list[DataFile], list[DataFile], list[pl.DataFrame]]:
    """Takes out of `files` the rows of `days` that meet `condition`.

    Returns the files to add and to remove, and the small files' other rows, which the
    caller must write with its new ones.
    """
    is_taken_out = is_in_days(days)
    if condition is not None:
        is_taken_out &= condition
    added: list[DataFile] = []
    removed = []
    carried = []
    for file in files:
        is_touched = file.may_hold(days)
        is_small = file.rows < SMALL_FILE_ROWS
        if not (is_touched or is_small):
            continue
        rest = table.scan([file], schema).drop("_path").filter(~is_taken_out)
        try:
            with table.reading(file):
                if is_small:
                    carried.append(rest.collect())
                else:
                    added += table.write_rows(rest)
        except DamagedFile:
            if is_touched:
                raise
            continue  # its damage need not stop other days
        removed.append(file)
    return added, removed, carried


@until_no_conflict
def merge_files(table: Table, limit: int, label: Mapping[str, str]) -> None:
    """Merges the smallest run of neighbouring files, until at most `limit` files are left."""
    while snapshot := table.snapshot():
        files = table.live_files(snapshot)
        if len(files) <= limit:
            return
        files.sort(key=lambda file: file.first_day)
        width = min(_MERGED_AT_ONCE, len(files))
        starts = range(len(files) - width + 1)
        runs = (files[start : start + width] for start in starts)
        smallest = min(runs, key=lambda run: sum(file.rows for file in run))

        state = read_state(table, snapshot)
        rows = table.scan(smallest, state.schema).drop("_path")
        merged = table.write_rows(rows)
        record(state, {}, label, merged, smallest, changes_data=False)
