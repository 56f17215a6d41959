"""Finds the rows that an earlier attempt published, so that they can be audited and put back."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.days import DAY, NO_DAY, name_days
from fabric_assets.lakehouse.ledger import Entry, TableState
from fabric_assets.lakehouse.replacing import Content
from fabric_assets.lakehouse.tables import DataFile, Table
from fabric_assets.publish.attempts import Attempt, DayRecord, StoredFile
from fabric_assets.publish.store import Store, note_inputs

# Stored records are read by it, so it must not change.
_RESTORED_NOTE = "Restored attempt "


def restored_number(record: DayRecord) -> int | None:
    """The number of the attempt that a restore put back. None for any other record."""
    match = re.match(rf"{_RESTORED_NOTE}(\d+)\.", record.note or "")
    return int(match[1]) if match else None


def earlier_attempt(
    store: Store,
    day: str,
    number: int,
) -> tuple[Attempt, Content]:
    """Finds the attempt with this number in job_status, and what it published.

    Raises if it published nothing, or if its rows are no longer stored.
    """
    table = store.tables[0]
    attempts = store.attempts.covering([day])
    succeeded = [
        n
        for n, one in enumerate(attempts, 1)
        if one.days[day].status == "succeeded"
    ]
    if number not in succeeded:
        raise SettingsError(
            f"Attempt {number} published nothing for {name_days([day])}. "
            f"Those that did: {', '.join(map(str, succeeded)) or 'none'}.",
        )
    attempt = attempts[number - 1]
    record = attempt.days[day]
    copies = _copies(store, day, attempt, attempts[number:])
    files = next((files for files in copies if _are_stored(table, files)), [])
    if record.figures.rows and not files:
        raise SettingsError(
            f"The rows of attempt {number} are gone: replaced files are removed after"
            f" {table.retention_days} days, or by an erasure. Put its input back, and"
            " run the day.",
        )
    entry = Entry(
        attempt.id,
        record.figures.rows or 0,
        None,
        record.settings_version,
        record.facts,
        is_sample=record.is_sample,
    )
    return attempt, Content(entry, files)


def note_replaced(
    attempt: Attempt,
    state: TableState,
    days: Iterable[str],
) -> None:
    """Records in the attempt which files it replaces, so that a restore can find them."""
    for day in attempt.days.keys() & state.ledger.keys() & set(days):
        if not state.ledger[day].edited:
            attempt.days[day].replaced_attempt = state.ledger[day].attempt
            attempt.days[day].replaced_files = _live_files(state, day)


def _live_files(state: TableState, day: str) -> list[StoredFile]:
    files = state.files if day == NO_DAY else state.files_by_day.get(day, [])
    return [
        StoredFile(path=file.path, size=file.size, rows=file.rows)
        for file in files
    ]


def _copies(
    store: Store,
    day: str,
    attempt: Attempt,
    later: Sequence[Attempt],
) -> Iterator[list[DataFile]]:
    """Each set of files that has held the attempt's rows, the newest first."""
    table = store.tables[0]
    record = attempt.days[day]
    source = record.source_attempt or attempt.id
    later_records = [one.days[day] for one in later]
    known = [
        one.replaced_files
        for one in later_records
        if one.replaced_attempt == source
    ]

    state = store.state_of(table)
    live = state.ledger.get(day) if state else None
    if state and live and live.attempt == source and not live.edited:
        known.append(_live_files(state, day))
    for files in reversed([record.files, *known]):
        yield [
            DataFile(f.path, f.size, f.rows, day, day) for f in files if f.rows
        ]
    # A record of format 1 names only their folder.
    yield table.staged_files(source).get(day, [])


def _are_stored(table: Table, files: Sequence[DataFile]) -> bool:
    paths = {f"{table.folder}/{file.path}" for file in files}
    folders = {path.rpartition("/")[0] for path in paths}
    stored = {
        file.path
        for folder in folders
        for file in table.lakehouse.children(folder)[1]
    }
    return bool(files) and paths <= stored


def _copied(
    table: Table,
    attempt: Attempt,
    files: Sequence[DataFile],
) -> Iterator[DataFile]:
    """Copies files into the attempt's own folder, since upkeep may be about to remove them."""
    for number, file in enumerate(files):
        partition = f"/{DAY}={file.first_day}" if table.partitioned else ""
        path = f"{attempt.id}{partition}/part-{number}.parquet"
        size = table.lakehouse.copy(
            f"{table.folder}/{file.path}",
            f"{table.folder}/{path}",
        )
        yield replace(file, path=path, size=size)


def restored(
    store: Store,
    attempt: Attempt,
    number: int,
) -> tuple[Attempt, Content]:
    """Copies the rows of an earlier attempt for `attempt` to publish, which is of one day.

    Returns the earlier attempt, and the copy.
    """
    [day] = attempt.days
    earlier, content = earlier_attempt(store, day, number)
    # It stands for the input as it is now, so automation leaves it until that changes.
    note_inputs(attempt, store.inputs([day]))
    attempt.days[day].note = f"{_RESTORED_NOTE}{number}."
    entry = replace(
        content.entry,
        attempt=attempt.id,
        input_version=attempt.days[day].input_version,
    )
    return earlier, Content(
        entry,
        list(_copied(store.tables[0], attempt, content.files)),
    )
