"""Spares a process from opening a table again while nobody has committed to it.

Opening takes longer the more files a table has, and a sensor asks the same at every tick.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from fabric_assets.lakehouse.delta_log import commit_files
from fabric_assets.lakehouse.files import File
from fabric_assets.lakehouse.tables import Table

Answer = TypeVar("Answer")
_answers: dict[tuple[str, str], tuple[File, Any]] = {}  # by the table's address and the question


def until_next_commit(
    table: Table,
    question: str,
    find_out: Callable[[], Answer],
    may_keep: Callable[[Answer], bool] = lambda answer: True,
) -> Answer:
    key = table.address(""), question
    commits = commit_files(table)
    # With its time and size, so that a table that was deleted and made anew differs too.
    newest = commits[-1] if commits else None
    if (known := _answers.get(key)) and known[0] == newest:
        return cast(Answer, known[1])
    answer = find_out()
    if newest and may_keep(answer):
        _answers[key] = newest, answer
    return answer
