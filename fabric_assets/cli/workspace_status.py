"""`status` and `history` for a workspace's folder, and the table of attempts that ends a run."""

from collections.abc import Iterator, Sequence
from datetime import date
from itertools import islice

from fabric_assets.cli.output import err, out, print_table
from fabric_assets.cli.project import open_instance
from fabric_assets.cli.workspace_nights import show_nights, show_watched_nights
from fabric_assets.errors import SettingsError
from fabric_assets.lakehouse.days import name_days
from fabric_assets.project.settings import unknown
from fabric_assets.project.steps import Step, record_key_of
from fabric_assets.publish.attempts import Attempt
from fabric_assets.workspace.gate import describe
from fabric_assets.workspace.records import TaskAttempt, WorkspaceRecords
from fabric_assets.workspace.run import close_night
from fabric_assets.workspace.tasks import NotebookTask
from fabric_assets.workspace.workspace import Workspace

_ATTEMPTS_SHOWN = 10  # of each notebook


def show_attempts(workspace: Workspace, attempts: Sequence[Attempt]) -> None:
    """A line for each table of each notebook's attempt, then the warnings."""
    entries = [TaskAttempt(attempt) for attempt in attempts]
    checks = {
        (entry.attempt.tables[0], entry.day): entry
        for entry in entries
        if not entry.attempt.notebook
    }
    # What only waited was recorded last, and belongs at its place in the night.
    positions = {
        step.name: position for position, step in enumerate(workspace.job.steps)
    }
    notebooks = sorted(
        (entry for entry in entries if entry.attempt.notebook),
        key=lambda entry: (
            entry.day,
            positions.get(entry.attempt.notebook or "", 0),
            entry.attempt.id,
        ),
    )
    rows: list[tuple[object, ...]] = []
    for entry in notebooks:
        seconds = entry.attempt.seconds if entry.has_run else None
        lead: tuple[object, ...] = (
            entry.day,
            entry.attempt.notebook,
            entry.record.status,
            seconds,
        )
        facts = entry.facts
        for table in list(facts.rows | facts.unwritten) or [""]:
            verdict = (
                _verdict(entry, table, checks.get((table, entry.day)))
                if table
                else None
            )
            rows.append((*lead, table, facts.rows.get(table), verdict))
            lead = (None,) * len(lead)
    header = ("Day", "Notebook", "Status", "Seconds", "Table", "Rows", "Checks")
    first_column = 0 if any(entry.day for entry in notebooks) else 1
    if rows:
        print_table(header[first_column:], (row[first_column:] for row in rows))
    for entry in entries:
        notes = (
            [entry.record.note]
            if entry.has_succeeded and entry.record.note
            else []
        )
        for line in (*entry.record.warnings.values(), *notes):
            err.print(line, style="yellow")


def _verdict(
    written: TaskAttempt,
    table: str,
    check: TaskAttempt | None,
) -> str:
    """The word in the Checks column, for one table that an attempt wrote."""
    if not written.has_succeeded or (check and check.record.status == "failed"):
        return "failed"
    if check and not check.has_run:
        return "not checked"
    if table in written.facts.unwritten:
        return "unchanged"
    is_unusual = any(
        name.endswith(f" of {table}") for name in written.record.warnings
    )
    return (
        "warning"
        if is_unusual or (check and check.record.warnings)
        else "passed"
    )


def _settled_records(workspace: Workspace) -> WorkspaceRecords:
    """The records, once a run whose process is gone has been closed."""
    records = workspace.open_records()
    if night := records.nights.open():
        with open_instance() as instance:
            if not night.is_alive(instance):
                close_night(workspace, records, night, instance)
    else:  # a release without nights may have left one
        for task in workspace.tasks:
            records.attempts(task).close_dead(None)
    return records


def show_status(workspace: Workspace) -> None:
    """Prints each step's state, then the last nights. For a watched pipeline it only reads."""
    if workspace.job.started_steps or not workspace.job.watched_steps:
        records = _settled_records(workspace)
        _show_states(workspace, records)
        show_nights(records, on_fabric=workspace.on_fabric)
    for step in workspace.job.watched_steps:
        show_watched_nights(workspace, step)


def _show_states(workspace: Workspace, records: WorkspaceRecords) -> None:
    """Prints a row for each notebook and check, then why each red one is red."""
    steps = {step.record_key: step for step in workspace.job.steps}
    rows = []
    causes: list[str] = []
    for task in workspace.tasks:
        states = records.states(task)
        red = [state for state in states if not state.has_succeeded]
        causes += (describe(task, state) for state in red)
        last = records.last_run(task)
        status = _status(task, red, last, steps.get(task.key))
        name = f"  check of {task.name}" if task.is_check else task.name
        times = (
            (last.day, f"{last.attempt.start_time:%F %T}", last.attempt.seconds)
            if last
            else ()
        )
        rows.append((name, status, *times))
    print_table(
        ("Notebook", "Status", "Day", "Last run (UTC)", "Seconds"),
        rows,
    )
    for cause in causes:
        out.print(cause, style="red")


def _status(
    task: NotebookTask,
    red: Sequence[TaskAttempt],
    last: TaskAttempt | None,
    step: Step | None,
) -> str:
    """A task's status in words. `red` has the last attempt of each day that did not succeed."""
    if red:
        worst = next((state for state in red if state.has_run), red[0])
        status = (
            "waiting"
            if worst.record.status == "waited"
            else str(worst.record.status)
        )
        if task.takes_day:
            status += f" for {name_days([state.day for state in red])}"
    else:
        status = "succeeded" if last else "never run"
    if last and step and last.record.settings_version != step.code_version:
        status += ", changed since"
    return status


def show_history(workspace: Workspace, subject: str | None) -> None:
    """Prints the attempts that concern `subject`: a notebook, a table, a day, or all."""
    if workspace.job.watched_steps and not workspace.job.started_steps:
        show_status(workspace)  # Fabric's list of runs is its only history here
        return
    records = _settled_records(workspace)
    tasks = {
        task.key: task
        for task in (*_all_notebooks(workspace), *workspace.tasks)
    }.values()
    notebook_names = {task.name for task in tasks if not task.is_check}
    table = None
    day = None
    if subject is None:
        chosen = list(tasks)
    elif subject in notebook_names:
        chosen = [task for task in tasks if task.name == subject]
    elif day := _as_day(subject):
        chosen = list(tasks)
    else:
        table = _as_table(workspace, subject)
        chosen = [task for task in tasks if table in task.tables]

    history = []
    for task in chosen:
        entries = _of_day(records, task, day) if day else _latest(records, task)
        history += [(task, entry) for entry in entries]
    history.sort(key=lambda pair: pair[1].attempt.start_time)
    print_table(
        (
            "Started (UTC)",
            "Notebook",
            "Day",
            "Status",
            "Seconds",
            "Rows",
            "Note",
        ),
        (_history_row(task, entry, table) for task, entry in history),
    )


def _history_row(
    task: NotebookTask,
    entry: TaskAttempt,
    table: str | None,
) -> tuple[object, ...]:
    """An attempt's cells. The row count is that of `table`, if one is given."""
    if table and entry.record.facts:
        row_count = entry.facts.rows.get(table)
    else:
        row_count = entry.record.figures.rows
    return (
        f"{entry.attempt.start_time:%F %T}",
        f"check of {task.name}" if task.is_check else task.name,
        entry.day,
        entry.record.status,
        entry.attempt.seconds if entry.has_run else None,
        row_count,
        entry.record.error or entry.record.note,
    )


def _all_notebooks(workspace: Workspace) -> Iterator[NotebookTask]:
    """Yields a task for each notebook, since `--notebook` may have run one outside the job."""
    for entry in workspace.job.manifest.notebooks:
        tables = tuple(map(str, entry.reading.writes))
        yield NotebookTask(
            key=record_key_of(entry),
            name=entry.name,
            tables=tables,
            takes_day=False,
        )


def _latest(
    records: WorkspaceRecords,
    task: NotebookTask,
) -> Iterator[TaskAttempt]:
    return islice(records.newest_first(task), _ATTEMPTS_SHOWN)


def _of_day(
    records: WorkspaceRecords,
    task: NotebookTask,
    day: str,
) -> Iterator[TaskAttempt]:
    """The attempts at that partition, and those without one that began on that day."""
    yield from records.newest_first(task, day)
    for entry in records.newest_first(task, ""):
        began = str(entry.attempt.start_time.date())
        if began < day:
            return
        if began == day:
            yield entry


def _as_day(subject: str) -> str | None:
    try:
        return str(date.fromisoformat(subject))
    except ValueError:
        return None


def _as_table(workspace: Workspace, subject: str) -> str:
    manifest = workspace.job.manifest
    try:
        return str(manifest.table(subject))
    except SettingsError:
        names = [
            *(notebook.name for notebook in manifest.notebooks),
            *(str(table.place) for table in manifest.tables),
        ]
        raise unknown("notebook, table or day", subject, names) from None
