"""Cuts T-SQL into tokens and statements.

T-SQL needs no semicolon between two statements.

Lineage needs only the names of tables, so nothing is parsed into a tree. For a
Warehouse of 3 MB, sqlglot takes 7 s, and gives up on many a statement that has no
semicolon.
"""

import re
from collections.abc import Iterator
from typing import TypeAlias

# A list is what stood in brackets, or in CASE ... END.
Token: TypeAlias = "str | list[Token]"
Tokens: TypeAlias = list[Token]

_DEEPEST_COMMENT = 4
_DEEPEST_BRACKET = 200

_PART = (
    r"""(?:\[(?:[^\]]|\]\])*+\]|"(?:[^"]|"")*+"|(?:[^\W\d]|[@#])[\w@#$]*+)"""
)
_NAME = rf"{_PART}(?:\s*+\.[\s.]*+{_PART})*+"
_TEXT = r"[Nn]?'(?:[^']++|'')*+'"
_PART_OR_DOT = re.compile(rf"{_PART}|\.")
_NAME_START = re.compile(r"""[\["@#]|(?![Nn]')[^\W\d]""")
_NEVER_CLOSED = ("'", '"', "[", "/*")

_ONLY_BEGIN_STATEMENTS = {
    "ALTER",
    "BEGIN",
    "BREAK",
    "CLOSE",
    "COMMIT",
    "CONTINUE",
    "CREATE",
    "DEALLOCATE",
    "DECLARE",
    "DENY",
    "DROP",
    "ELSE",
    "END",
    "FETCH",
    "GOTO",
    "GRANT",
    "OPEN",
    "PRINT",
    "RAISERROR",
    "RETURN",
    "REVOKE",
    "ROLLBACK",
    "THROW",
    "TRUNCATE",
    "USE",
    "WAITFOR",
    "WHILE",
}
_CHANGES = {"INSERT", "UPDATE", "DELETE", "MERGE"}
_JOINS_QUERIES = {"UNION", "ALL", "EXCEPT", "INTERSECT"}
_MAY_BEGIN_STATEMENTS = {
    *_ONLY_BEGIN_STATEMENTS,
    *_CHANGES,
    *("SELECT", "WITH", "SET", "IF", "EXEC", "EXECUTE", "COPY", "RENAME"),
}


class UnreadableTSql(Exception):
    """A quote, comment or bracket is never closed."""


def _comment_pattern(depth: int) -> str:
    """A pattern for a `/* */` comment, which in T-SQL may hold others, down to `depth`."""
    inner = f"|{_comment_pattern(depth - 1)}" if depth else ""
    return rf"/\*(?:[^*/]++|\*(?!/)|/(?!\*){inner})*+\*/"


_BETWEEN_TOKENS = (
    rf"(?:\s++|--[^\r\n]*+|{_comment_pattern(_DEEPEST_COMMENT)})*+"
)
_TOKEN = re.compile(
    rf"{_BETWEEN_TOKENS}({_TEXT}|{_NAME}|[\d.]++|/\*|.|$)",
    re.DOTALL,
)
_END_OF_BATCH = re.compile(r"(?im)^[ \t]*GO[ \t]*;?[ \t]*\r?$")


def tokens_of(text: str) -> Tokens:
    """Cuts text into tokens, without its comments. A dotted name is one token.

    Example:
        tokens_of("SELECT max(n) FROM dbo.t") == ["SELECT", "max", ["n"], "FROM", "dbo.t"]
    """
    open_lists: list[Tokens] = [[]]
    closers: list[str] = []
    for token in _TOKEN.findall(_END_OF_BATCH.sub(";", text)):
        upper = token.upper()
        if upper in ("(", "CASE"):
            inner: Tokens = []
            open_lists[-1].append(inner)
            open_lists.append(inner)
            closers.append(")" if token == "(" else "END")
            if len(closers) > _DEEPEST_BRACKET:
                raise UnreadableTSql("its brackets are too deep")
        elif closers and upper == closers[-1]:
            open_lists.pop()
            closers.pop()
        elif token in _NEVER_CLOSED:
            raise UnreadableTSql(f"a {token} is never closed")
        elif token == ")":
            raise UnreadableTSql("a ) closes nothing")
        elif token:
            open_lists[-1].append(token)
    if closers:
        raise UnreadableTSql(f"a {closers[-1]} is missing")
    return open_lists[0]


def word_at(tokens: Tokens, position: int) -> str:
    """The token there in upper case.

    Brackets give "(", and a place outside the list gives "".
    """
    if not 0 <= position < len(tokens):
        return ""
    token = tokens[position]
    return token.upper() if isinstance(token, str) else "("


def name_at(tokens: Tokens, position: int) -> tuple[str, ...]:
    """The parts of the name there, without quotes and in lower case.

    Empty if it is no name.

    Example:
        name_at(["[Sales]..Orders"], 0) == ("sales", "", "orders")
    """
    token = tokens[position] if position < len(tokens) else ""
    if not isinstance(token, str) or not _NAME_START.match(token):
        return ()
    parts = [""]
    for piece in _PART_OR_DOT.findall(token):
        if piece == ".":
            parts.append("")
        else:
            parts[-1] = unquoted(piece).lower()
    return tuple(parts)


def unquoted(token: str) -> str:
    """A name without its brackets, or a text without its quotes."""
    if token[:2].upper() == "N'":
        token = token[1:]
    if token[0] not in "[\"'":
        return token
    closer = token[-1]
    return token[1:-1].replace(closer * 2, closer)


def names_common_table(tokens: Tokens, position: int) -> bool:
    """Whether `name AS (...)` or `name (columns) AS (...)` begins there."""
    after_name = position + 1
    if word_at(tokens, after_name) == "(":
        after_name += 1
    has_query = (
        word_at(tokens, after_name) == "AS"
        and word_at(tokens, after_name + 1) == "("
    )
    return has_query and bool(name_at(tokens, position))


def statements_in(tokens: Tokens) -> Iterator[tuple[str, Tokens]]:
    """Each statement, with its verb. That of `WITH ... INSERT ... SELECT` is INSERT."""
    statement = _OpenStatement()
    for position, token in enumerate(tokens):
        word = word_at(tokens, position)
        may_begin = word in _MAY_BEGIN_STATEMENTS
        if word == ";" or (
            may_begin and not statement.goes_on_with(tokens, position)
        ):
            if statement.tokens:
                yield statement.verb, statement.tokens
            statement = _OpenStatement()
        if word != ";":
            statement.add(token, word)
    if statement.tokens:
        yield statement.verb, statement.tokens


class _OpenStatement:
    """A statement whose end has not been met yet."""

    def __init__(self) -> None:
        self.tokens: Tokens = []
        self.verb = ""
        self._words: set[str] = set()

    def add(self, token: Token, word: str) -> None:
        follows_common_tables = self.verb == "WITH" and word in (
            *_CHANGES,
            "SELECT",
        )
        if not self.tokens or follows_common_tables:
            self.verb = word
        self.tokens.append(token)
        self._words.add(word)

    def goes_on_with(self, tokens: Tokens, position: int) -> bool:
        """Whether the keyword there belongs to this statement, and begins no other."""
        previous = word_at(tokens, position - 1)
        word = word_at(tokens, position)
        following = word_at(tokens, position + 1)
        if word == "ALTER":
            return previous == "OR"
        if word in _ONLY_BEGIN_STATEMENTS:
            return False
        if word in _CHANGES:
            # As in MERGE's THEN INSERT, a cursor's FOR UPDATE, and the hint MERGE JOIN.
            is_a_clause = previous in ("THEN", "FOR") or following == "JOIN"
            return self.verb == "WITH" or is_a_clause
        match word:
            case "SELECT":
                is_joined = previous in _JOINS_QUERIES
                return self.verb == "WITH" or is_joined or self._awaits_rows()
            case "WITH":
                if self._awaits_rows():
                    return True
                # A table hint.
                return not names_common_table(tokens, position + 1)
            case "SET":
                is_first_of_update = (
                    self.verb == "UPDATE" and "SET" not in self._words
                )
                return previous == "UPDATE" or is_first_of_update
            case "IF":  # DROP TABLE IF EXISTS
                return self.verb == "DROP" and len(self.tokens) == 2
            case "EXEC" | "EXECUTE":
                if following == "AS":
                    return True
                return self.verb == "INSERT" and self._awaits_rows()
            case "COPY":
                return following != "INTO"
        return following != "OBJECT"  # of RENAME

    def _awaits_rows(self) -> bool:
        """Whether it is an INSERT or a CREATE ... AS whose query is still to come."""
        if not self._words.isdisjoint(("SELECT", "VALUES", "EXEC", "EXECUTE")):
            return False
        last = self.tokens[-1] if self.tokens else ""
        ends_with_a_query = (
            isinstance(last, list) and word_at(last, 0) == "SELECT"
        )
        if ends_with_a_query and "WITH" not in self._words:
            return False  # its query stood in brackets
        if self.verb == "INSERT":
            return True
        is_table_or_view = not self._words.isdisjoint(("TABLE", "VIEW"))
        is_routine = not self._words.isdisjoint(
            ("PROC", "PROCEDURE", "FUNCTION"),
        )
        has_as = self.verb in ("CREATE", "ALTER") and "AS" in self._words
        return has_as and is_table_or_view and not is_routine
