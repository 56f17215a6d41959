"""Names in Spark SQL: splitting and quoting them, and finding where a statement has them.

This works on tokens, so that it takes every statement that Spark or Delta does, and
leaves all but the names exactly as they were written.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

_PART = r"(?:`(?:[^`]|``)*`|\w+)"
NAME = rf"{_PART}(?:\s*\.\s*{_PART})*"
_TEXT = r"""[rR]'[^']*'|[rR]"[^"]*"|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(
    rf"(?s)(?P<comment>--[^\n]*|/\*.*?\*/)|(?P<text>{_TEXT})|(?P<name>{NAME})|\S",
)

Role = Literal["table", "namespace", "location", "other"]

_IF_EXISTS = "(if (not )?exists )?"
_SCHEMA = "(schema|database|namespace)"
# How statements begin whose next word is a table or a view.
_BEFORE_TABLE = re.compile(
    "(create (or replace )?|replace |drop |alter |truncate |reorg |refresh |analyze"
    " |uncache "
    r"|cache (lazy )?|(msck |fsck )?repair |show create |comment on |generate \w+ for"
    r" |restore )"
    f"(external )?(table|view|materialized lake view) {_IF_EXISTS}"
    "|(optimize|vacuum|restore|convert to delta) "
    "|desc(ribe)? (?!(function|query|select|with|schema|database|namespace) )"
    "((history|detail|table) (?=.))?((extended|formatted) )?"
    "|show (tblproperties|partitions|columns (in|from)) ",
)
_BEFORE_NAMESPACE = re.compile(
    f"(create|drop|alter|desc|describe) {_SCHEMA} (extended )?{_IF_EXISTS}"
    "|analyze tables (in|from) "
    f"|use ({_SCHEMA} (?=.))?"
    f"|show (tables|views|table extended|{_SCHEMA}s|materialized lake views) (in|from) ",
)
_LONGEST_BEGINNING = 12  # words
_ENDS_FROM = {
    "where",
    "group",
    "order",
    "having",
    "limit",
    "union",
    "except",
    "minus",
    "intersect",
    "window",
    "select",
    "set",
    "lateral",
    "cluster",
    "distribute",
    "sort",
    "values",
    "offset",
    "qualify",
    "insert",
    "matched",
}


def name_parts(name: str) -> list[str]:
    """Splits a name such as dbo.`my table` at its dots.

    A quoted path becomes delta.`path`.
    """
    name = name.strip()
    if re.fullmatch(r"'.*'|\".*\"", name):
        return ["delta", name[1:-1]]
    if re.fullmatch(NAME, name):
        parts = re.findall(_PART, name)
    else:
        parts = name.split(".")
    return [_unquoted(part) for part in parts]


def _unquoted(part: str) -> str:
    if not part.startswith("`"):
        return part
    return part[1:-1].replace("``", "`")


def quoted(part: str) -> str:
    """One part of a name, in backticks."""
    return "`{}`".format(part.replace("`", "``"))


def literal(text: str) -> str:
    """Text as Spark SQL writes it."""
    return "'{}'".format(text.replace("\\", "\\\\").replace("'", "\\'"))


def text_of(written: str) -> str:
    """What a literal such as 'it\\'s' stands for."""
    if written[0] in "rR":
        return written[2:-1]
    return re.sub(r"\\(.)", r"\1", written[1:-1])


@dataclass(frozen=True)
class Token:
    """A whole dotted name, a literal, a keyword or a sign."""

    written: str
    start: int
    end: int
    is_name: bool
    is_text: bool

    @property
    def word(self) -> str:
        return self.written.lower()


def tokens_of(statement: str) -> list[Token]:
    """Splits a statement into tokens, and leaves out its comments."""
    return [
        Token(
            written=match[0],
            start=match.start(),
            end=match.end(),
            is_name=bool(match["name"]),
            is_text=bool(match["text"]),
        )
        for match in _TOKEN.finditer(statement)
        if not match["comment"]
    ]


def beginning_of(tokens: list[Token]) -> str:
    """The first words in lower case, each followed by a space, for a pattern to match."""
    words = (
        token.word.replace(" ", "_") for token in tokens[:_LONGEST_BEGINNING]
    )
    return "".join(f"{word} " for word in words)


@dataclass
class _Level:
    """What is known within one pair of brackets."""

    is_query: bool = False  # else FROM may be part of EXTRACT(year FROM day)
    is_in_from: bool = False  # so that a comma is followed by a table


def roles_of(tokens: list[Token]) -> Iterator[tuple[Token, Role]]:
    """Each name and literal, with what it stands for at its place.

    A table may also be a view or a common table expression. As a literal it is a path,
    except in `table_changes('name', 0)`.

    Example:
        In `select t.id from gold.t`, `gold.t` is a "table", and `t.id` is "other".
    """
    words = [token.word for token in tokens]
    words += ["", ""]  # so that the first word and the last have neighbours
    subject, subject_role = _subject_of(tokens)
    levels = [_Level(is_query=True)]
    expects_table = False
    for index, token in enumerate(tokens):
        word = words[index]
        before = words[index - 1]
        after = words[index + 1]
        level = levels[-1]
        is_expected = expects_table
        expects_table = False
        # Where a table is expected, most keywords are taken as its name.
        may_be_keyword = not is_expected or word in ("values", "lateral")
        if index == subject:
            level.is_in_from = False
            yield token, subject_role
        elif index < subject:
            continue
        elif word == "(":
            levels.append(_Level(is_in_from=is_expected))
            expects_table = is_expected or before == "table_changes"
        elif word == ")" and len(levels) > 1:
            levels.pop()
        elif word in ("select", "with"):
            level.is_query = True
            level.is_in_from = False
        elif word == "from":
            is_comparison = before == "distinct" and words[index - 2] in (
                "is",
                "not",
            )
            is_subquery = before == "(" and words[index - 2] != "trim"
            expects_table = (
                level.is_query or is_subquery
            ) and not is_comparison
            level.is_in_from |= expects_table
        elif word == "join" or (word == "," and level.is_in_from):
            expects_table = True
            level.is_in_from = True
        elif _introduces_table(words, index, subject):
            expects_table = True
        elif word in _ENDS_FROM and may_be_keyword:
            level.is_in_from = False
        elif token.is_text and (
            before == "location" or _is_path_option(words, index)
        ):
            yield token, "location"
        elif token.is_name or token.is_text:
            is_function = after == "(" and before not in (
                "into",
                "table",
                "overwrite",
            )
            is_table = is_expected and not is_function
            yield token, "table" if is_table else "other"


def _subject_of(tokens: list[Token]) -> tuple[int, Role]:
    """The position of the name that a statement such as DROP TABLE is about, or else -1."""
    beginning = beginning_of(tokens)
    if match := _BEFORE_NAMESPACE.match(beginning):
        return match[0].count(" "), "namespace"
    if match := _BEFORE_TABLE.match(beginning):
        return match[0].count(" "), "table"
    return -1, "other"


def _introduces_table(words: list[str], index: int, subject: int) -> bool:
    """Whether the word at `index` is a keyword that a table's name follows."""
    word = words[index]
    before = words[index - 1]
    after = words[index + 1]
    match word:
        case "into" | "overwrite":
            return (
                before in ("insert", "merge", "evolution")
                and after != "directory"
            )
        case "table":
            return before in (
                "",
                "(",
                ")",
                "as",
                "all",
                "union",
                "into",
                "overwrite",
            )
        case "update":
            return before in ("", ")", ";") and after != "set"
        case "using":
            return (
                "merge" in words[:index]
                and "on" not in words[words.index("merge") : index]
            )
        case "like":
            return subject == index - 1 and words[0] == "create"
        case "clone":
            return before in ("shallow", "deep") or subject == index - 1
        case "to":
            return before == "rename"
    return False


def _is_path_option(words: list[str], index: int) -> bool:
    """Whether this literal is the path in `OPTIONS (path 'Files/x')`."""
    name = words[index - 2] if words[index - 1] == "=" else words[index - 1]
    return (
        name.strip("'\"") == "path"
        and "options" in words[:index]
        and words[0] == "create"
    )


def split_statements(cell: str) -> Iterator[tuple[int, str]]:
    """Each statement of a cell, with its position, and without the comments around it.

    Example:
        list(split_statements("select ';'; -- done")) == [(0, "select ';'")]
    """
    groups: list[list[Token]] = [[]]
    for token in tokens_of(cell):
        if token.written == ";":
            groups.append([])
        else:
            groups[-1].append(token)
    for group in filter(None, groups):
        start = group[0].start
        end = group[-1].end
        yield start, cell[start:end]


def is_like(name: str, pattern: str) -> bool:
    """Whether a name matches as in SHOW ... LIKE: in any case, with `*` and `|`."""
    alternatives = pattern.lower().split("|")
    return any(fnmatchcase(name.lower(), choice) for choice in alternatives)
