"""The commits of a Delta log, for what deltalake does not tell: which file was removed when."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, cast

from fabric_assets.lakehouse.catalog import (
    LOG,
    LogAction,
    commit_files,
    read_commit,
    version_of,
)
from fabric_assets.lakehouse.files import File
from fabric_assets.lakehouse.tables import Table

_COMMITS_READ_AT_ONCE = 8


def log_folder(table: Table) -> str:
    return f"{table.folder}/{LOG}"


def commit_path(table: Table, version: int) -> str:
    return f"{log_folder(table)}/{version:020}.json"


def read_commits(
    table: Table,
    versions: Iterable[int],
) -> list[list[LogAction] | None]:
    """The actions of each of these commits, or None for one that was cleaned away."""
    read = partial(read_commit, table.lakehouse, table.folder)
    with ThreadPoolExecutor(_COMMITS_READ_AT_ONCE) as pool:
        return list(pool.map(read, versions))


def commit_versions(table: Table) -> list[int]:
    """The versions whose commits are still in the log, oldest first."""
    return [
        version_of(file) for file in commit_files(table.lakehouse, table.folder)
    ]


AnswerT = TypeVar("AnswerT")
# By the table's address and the question.
_answers: dict[tuple[str, str], tuple[File, Any]] = {}


def until_next_commit(
    table: Table,
    question: str,
    find_out: Callable[[], AnswerT],
    may_keep: Callable[[AnswerT], bool] = lambda answer: True,
) -> AnswerT:
    """Calls `find_out`, and remembers its answer until the table has a new commit.

    `question` tells different calls about one table apart. An answer for which
    `may_keep` is false is worked out again each time.
    """
    key = table.address(""), question
    commits = commit_files(table.lakehouse, table.folder)
    # A file has its time and size, so a table that was deleted and made anew differs
    # too.
    newest = commits[-1] if commits else None
    if key in _answers:
        commit_then, answer_then = _answers[key]
        if commit_then == newest:
            return cast(AnswerT, answer_then)
    answer = find_out()
    if newest and may_keep(answer):
        _answers[key] = newest, answer
    return answer
