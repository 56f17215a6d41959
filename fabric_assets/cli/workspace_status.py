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
    found = [TaskAttempt(attempt) for attempt in attempts]
    checks = {
        (one.attempt.tables[0], one.day): one
        for one in found
        if not one.attempt.notebook
    }
    # What only waited was recorded last, and belongs at its place in the night.
    positions = {
        step.name: position for position, step in enumerate(workspace.job.steps)
    }
    notebooks = sorted(
        (one for one in found if one.attempt.notebook),
        key=lambda one: (
            one.day,
            positions.get(one.attempt.notebook or "", 0),
            one.attempt.id,
        ),
    )
    rows: list[tuple[object, ...]] = []
    for one in notebooks:
        seconds = one.attempt.seconds if one.has_run else None
        lead: tuple[object, ...] = (
            one.day,
            one.attempt.notebook,
            one.record.status,
            seconds,
        )
        facts = one.facts
        for table in list(facts.rows | facts.unwritten) or [""]:
            verdict = (
                _verdict(one, table, checks.get((table, one.day))) if table else None
            )
            rows.append((*lead, table, facts.rows.get(table), verdict))
            lead = (None,) * len(lead)
    header = ("Day", "Notebook", "Status", "Seconds", "Table", "Rows", "Checks")
    first_column = 0 if any(one.day for one in notebooks) else 1
    if rows:
        print_table(header[first_column:], (row[first_column:] for row in rows))
    for one in found:
        notes = [one.record.note] if one.has_succeeded and one.record.note else []
        for line in (*one.record.warnings.values(), *notes):
            err.print(line, style="yellow")


def _verdict(written: TaskAttempt, table: str, check: TaskAttempt | None) -> str:
    if not written.has_succeeded or (check and check.record.status == "failed"):
        return "failed"
    if check and not check.has_run:
        return "not checked"
    if table in written.facts.unwritten:
        return "unchanged"
    is_unusual = any(name.endswith(f" of {table}") for name in written.record.warnings)
    return "warning" if is_unusual or (check and check.record.warnings) else "passed"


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
    """Each step's state, then the last nights. Of a watched pipeline it only reads."""
    if workspace.job.started_steps or not workspace.job.watched_steps:
        records = _settled_records(workspace)
        _show_states(workspace, records)
        show_nights(records, on_fabric=workspace.on_fabric)
    for step in workspace.job.watched_steps:
        show_watched_nights(workspace, step)


def _show_states(workspace: Workspace, records: WorkspaceRecords) -> None:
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
    print_table(("Notebook", "Status", "Day", "Last run (UTC)", "Seconds"), rows)
    for cause in causes:
        out.print(cause, style="red")


def _status(
    task: NotebookTask,
    red: Sequence[TaskAttempt],
    last: TaskAttempt | None,
    step: Step | None,
) -> str:
    if red:
        worst = next((state for state in red if state.has_run), red[0]).record.status
        for_days = (
            f" for {name_days([state.day for state in red])}" if task.takes_day else ""
        )
        status = ("waiting" if worst == "waited" else worst) + for_days
    else:
        status = "succeeded" if last else "never run"
    if last and step and last.record.settings_version != step.code_version:
        status += ", changed since"
    return status


def show_history(workspace: Workspace, subject: str | None) -> None:
    """`subject` is a notebook, a table or a day."""
    if workspace.job.watched_steps and not workspace.job.started_steps:
        show_status(workspace)  # Fabric's list of runs is its only history here
        return
    records = _settled_records(workspace)
    tasks = {
        task.key: task for task in (*_all_notebooks(workspace), *workspace.tasks)
    }.values()
    table = None
    if subject is None or any(
        task.name == subject and not task.is_check for task in tasks
    ):
        chosen = [task for task in tasks if subject in (None, task.name)]
        found = [(task, one) for task in chosen for one in _latest(records, task)]
    elif day := _as_day(subject):
        found = [(task, one) for task in tasks for one in _of_day(records, task, day)]
    else:
        table = _as_table(workspace, subject)
        chosen = [task for task in tasks if table in task.tables]
        found = [(task, one) for task in chosen for one in _latest(records, task)]
    rows = (
        (
            f"{one.attempt.start_time:%F %T}",
            f"check of {task.name}" if task.is_check else task.name,
            one.day,
            one.record.status,
            one.attempt.seconds if one.has_run else None,
            (
                one.facts.rows.get(table)
                if table and one.record.facts
                else one.record.figures.rows
            ),
            one.record.error or one.record.note,
        )
        for task, one in sorted(found, key=lambda pair: pair[1].attempt.start_time)
    )
    print_table(
        ("Started (UTC)", "Notebook", "Day", "Status", "Seconds", "Rows", "Note"), rows
    )


def _all_notebooks(workspace: Workspace) -> Iterator[NotebookTask]:
    """Also those outside the job, which `--notebook` may have run."""
    for entry in workspace.job.manifest.notebooks:
        tables = tuple(map(str, entry.reading.writes))
        yield NotebookTask(
            key=record_key_of(entry), name=entry.name, tables=tables, takes_day=False
        )


def _latest(records: WorkspaceRecords, task: NotebookTask) -> Iterator[TaskAttempt]:
    return islice(records.newest_first(task), _ATTEMPTS_SHOWN)


def _of_day(
    records: WorkspaceRecords, task: NotebookTask, day: str
) -> Iterator[TaskAttempt]:
    """The attempts at that partition, and those without one that began on that day."""
    yield from records.newest_first(task, day)
    for one in records.newest_first(task, ""):
        began = str(one.attempt.start_time.date())
        if began < day:
            return
        if began == day:
            yield one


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
            *(n.name for n in manifest.notebooks),
            *(str(t.place) for t in manifest.tables),
        ]
        raise unknown("notebook, table or day", subject, names) from None
