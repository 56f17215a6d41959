"""Records what SQL in a notebook does.

Its text may have parts that only a run would tell.
"""

import re

from fabric_assets.notebook_source.sql import quoted, split_statements
from fabric_assets.notebook_source.statements import (
    Statement,
    TableName,
    UnreadableSql,
    read_statement,
)
from fabric_assets.project.analysis.effects import (
    ReadFrom,
    Recorder,
    Target,
    TemporaryView,
)
from fabric_assets.project.analysis.values import HOLE, unset, unset_in

# An unknown part is given a name that SQL takes, so that the rest can be parsed.
_UNKNOWN = "_unknown_part_"
_UNSET = "_unset_{}_unset_"
_SETTING = re.compile(r"\$\{[\w.:]+\}")


def record_sql(recorder: Recorder, text: str) -> ReadFrom:
    """Records each statement's effects, and returns the sources of the last one's result."""
    for parameter in set(unset_in(text)):
        text = text.replace(unset(parameter), _UNSET.format(parameter))
    text = _SETTING.sub(HOLE, text).replace(HOLE, _UNKNOWN)
    sources: ReadFrom = frozenset()
    for _, piece in split_statements(text):
        try:
            for statement in read_statement(piece):
                sources = _record(recorder, statement)
        except UnreadableSql as error:
            if _UNKNOWN in piece or "_unset_" in piece:
                recorder.cannot_follow("runs SQL that is put together in a run")
            else:
                recorder.cannot_follow(
                    f"has SQL that cannot be read: {_shown(error)}",
                )
    return sources


def _shown(error: UnreadableSql) -> str:
    return str(error).replace(_UNKNOWN, "…").rstrip(".")


def _with_holes(text: str) -> str:
    """Turns the names that stood in for unknown parts back into holes."""
    text = re.sub(_UNSET.format(r"(\w+?)"), lambda match: unset(match[1]), text)
    return text.replace(_UNKNOWN, HOLE)


def _written(name: TableName) -> str:
    return _with_holes(".".join(map(quoted, name)))


def _record(recorder: Recorder, statement: Statement) -> ReadFrom:
    """Records one statement, and returns what it reads."""
    sources = frozenset().union(
        *(
            recorder.read_table(_written(source))
            for source in statement.sources
        ),
    )
    name = _written(statement.target)
    match statement.action:
        case "query":
            pass
        case "temporary_view":
            recorder.views[statement.target[-1].lower()] = TemporaryView(
                sources,
            )
        case "create_schema":
            recorder.schemas.add(statement.target[-1].lower())
        case "drop_schema":
            recorder.note("drop", Target(f"the schema {name}"))
        case "use":
            recorder.use([_with_holes(part) for part in statement.target])
        case "view":
            recorder.note(
                "overwrite",
                recorder.table(name),
                sources,
                is_view=True,
            )
        case "rename":
            _rename(recorder, statement)
        case "drop" | "declare" | "maintain" if recorder.view_named(name):
            pass
        case action:
            view = None if statement.location else recorder.view_named(name)
            if view is None:
                recorder.note(action, recorder.table(name), sources)
            else:  # Delta changes the table behind the view
                recorder.note(
                    action,
                    view.table or Target(f"the view {name}"),
                    sources,
                )
            if statement.location:
                note_location(
                    recorder,
                    recorder.table(name),
                    _with_holes(statement.location),
                )
    return sources


def note_location(recorder: Recorder, table: Target, path: str) -> None:
    """Records that a table touches the path at which it lies, unless that is its usual one."""
    location = recorder.path(path)
    if location.place != table.place or (
        location.place and location.place.workspace
    ):
        recorder.note("maintain", location)


def _rename(recorder: Recorder, statement: Statement) -> None:
    """Records a rename as a drop, and a write from the old table's sources."""
    new_name = statement.new_name
    if len(new_name) == 1:
        new_name = (*statement.target[:-1], *new_name)
    old = recorder.table(_written(statement.target))
    writes = (
        effect for effect in recorder.effects if effect.place == old.place
    )
    sources = {source for effect in writes for source in effect.sources}
    recorder.note("overwrite", recorder.table(_written(new_name)), sources)
    recorder.note("drop", old)
