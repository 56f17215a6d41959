"""Reads Spark SQL with sqlglot: which tables a statement reads, and what it does to which.

Queries and the statements that change rows are parsed. sqlglot has no grammar for much
of Delta's and Fabric's DDL, so those statements are read from its tokens.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Literal

from sqlglot import exp
from sqlglot.dialects.databricks import Databricks
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

TableName = tuple[str, ...]
TableAction = Literal[
    "overwrite",
    "append",
    "merge",
    "update",
    "delete",  # some rows
    "declare",  # makes what is missing, or alters it
    "redeclare",  # replaces a table with an empty one
    "empty",
    "drop",
    "restore",
    "maintain",  # OPTIMIZE and VACUUM, which change no row
]
StatementAction = Literal[
    "query",
    TableAction,
    "rename",
    "view",
    "temporary_view",
    "create_schema",
    "drop_schema",
    "use",
]

# These first words start statements that neither read rows for later use nor change
# any.
_HARMLESS = {
    "SHOW",
    "DESC",
    "DESCRIBE",
    "EXPLAIN",
    "SET",
    "RESET",
    "ANALYZE",
    "UNCACHE",
    "CLEAR",
    "COMMENT",
    "DECLARE",
    "MSCK",
    "ADD",
    "LIST",
}
_PARSED = {
    "SELECT",
    "WITH",
    "FROM",
    "VALUES",
    "TABLE",
    "(",
    "INSERT",
    "MERGE",
    "UPDATE",
    "DELETE",
}
_SCHEMA_WORDS = ("SCHEMA", "DATABASE", "NAMESPACE")
_NEVER_TRUE = ("1 = 0", "1 = 2", "0 = 1", "FALSE")
_ALWAYS_TRUE = ("1 = 1", "TRUE")

_MAX_ERROR_LENGTH = 200

# What sqlglot cannot read is reported here, so its warnings would only repeat that.
logging.getLogger("sqlglot").setLevel(logging.ERROR)


class UnreadableSql(ValueError):
    """What a statement does cannot be told from its text."""

    pass


class _FabricSpark(Databricks):
    """Databricks' dialect is Spark's with Delta's additions."""

    class Tokenizer(Databricks.Tokenizer):
        # By default, all that follows a word such as VACUUM is one token.
        COMMANDS: ClassVar[set[TokenType]] = set()


_DIALECT = _FabricSpark()


@dataclass(frozen=True)
class Statement:
    """What a statement does, to which table, and which tables it reads."""

    action: StatementAction
    target: TableName = ()  # a path is ("delta", path)
    sources: tuple[TableName, ...] = ()
    location: str | None = None  # of CREATE TABLE ... LOCATION
    new_name: TableName = ()  # of a rename


def tokens_of(text: str) -> list[Token]:
    try:
        return _DIALECT.tokenize(text)
    except SqlglotError as error:
        raise UnreadableSql(_first_line(error)) from None


def read_statement(text: str) -> list[Statement]:
    """What one statement does. Only a multi-table INSERT does more than one thing.

    Raises UnreadableSql if it cannot be told.
    """
    words = Words(text)
    first = words.peek()
    if first in _HARMLESS:
        return []
    if first in _PARSED:
        return list(_from_tree(_parse(text)))
    return list(_from_words(words))


class Words:
    """Walks through the tokens of one statement."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokens_of(text)
        self.position = 0

    def peek(self) -> str:
        """The next keyword or sign, in upper case.

        Empty at the end, and before quoted text.
        """
        if self.position >= len(self.tokens):
            return ""
        token = self.tokens[self.position]
        is_quoted = token.token_type in (TokenType.STRING, TokenType.IDENTIFIER)
        return "" if is_quoted else token.text.upper()

    def take(self, phrase: str) -> bool:
        """Moves past these words, if they come next."""
        start = self.position
        for word in phrase.split():
            if self.peek() != word:
                self.position = start
                return False
            self.position += 1
        return True

    def take_any(self, *phrases: str) -> bool:
        return any(self.take(phrase) for phrase in phrases)

    def skip_to(self, *wanted: str) -> bool:
        """Moves to the next of these words that is outside brackets, if there is one."""
        start = self.position
        depth = 0
        while self.position < len(self.tokens):
            word = self.peek()
            if depth == 0 and word in wanted:
                return True
            if word == "(":
                depth += 1
            elif word == ")":
                depth -= 1
            self.position += 1
        self.position = start
        return False

    def rest(self) -> str:
        """The text from here to the end."""
        if self.position >= len(self.tokens):
            return ""
        return self.text[self.tokens[self.position].start :]

    def next_token(self) -> Token:
        if self.position >= len(self.tokens):
            raise UnreadableSql("it ends too early")
        self.position += 1
        return self.tokens[self.position - 1]

    def name(self) -> TableName:
        """Reads a table's name, and returns its parts."""
        if self.take("IDENTIFIER ("):
            literal = self.next_token()
            if literal.token_type != TokenType.STRING or not self.take(")"):
                raise UnreadableSql("IDENTIFIER is not given plain text")
            return Words(literal.text).name()
        first = self.next_token()
        if first.token_type == TokenType.STRING:
            return "delta", first.text
        parts = [first.text]
        while self.take("."):
            parts.append(self.next_token().text)
        return tuple(parts)


def _from_words(words: Words) -> Iterator[Statement]:
    if words.peek() in ("CREATE", "REPLACE"):
        yield from _create(words)
    elif words.take("DROP"):
        yield from _drop(words)
    elif words.take_any(
        "ALTER TABLE",
        "ALTER VIEW",
        "ALTER MATERIALIZED LAKE VIEW",
    ):
        name = words.name()
        if words.take("RENAME TO"):
            yield Statement("rename", name, new_name=words.name())
        else:
            yield Statement("declare", name)
    elif words.take("TRUNCATE TABLE"):
        yield Statement("empty", words.name())
    elif words.take_any("RESTORE TABLE", "RESTORE"):
        yield Statement("restore", words.name())
    elif words.take_any(
        "OPTIMIZE",
        "VACUUM",
        "REORG TABLE",
        "FSCK REPAIR TABLE",
    ):
        yield Statement("maintain", words.name())
    elif words.take("REFRESH MATERIALIZED LAKE VIEW"):
        yield Statement("overwrite", words.name())
    elif words.take("CONVERT TO DELTA"):
        yield Statement("declare", words.name())
    elif words.take("USE"):
        words.take_any(*_SCHEMA_WORDS)
        yield Statement("use", words.name())
    elif words.take_any("CACHE TABLE", "CACHE LAZY TABLE"):
        name = words.name()
        if query := _query_after(words):
            yield Statement("temporary_view", name, _sources(query))
    elif not words.take_any("REFRESH", "ALTER SCHEMA", "ALTER DATABASE"):
        raise UnreadableSql(f"no statement starts with {words.text.split()[0]}")


def _create(words: Words) -> Iterator[Statement]:
    replaces = words.take_any("CREATE OR REPLACE", "REPLACE")
    words.take("CREATE")
    words.take_any("GLOBAL", "EXTERNAL")
    is_temporary = words.take_any("TEMPORARY", "TEMP")
    if words.take("FUNCTION"):
        return
    is_lake_view = words.take("MATERIALIZED LAKE VIEW")
    kind = "TABLE" if is_lake_view else words.next_token().text.upper()
    only_if_missing = words.take("IF NOT EXISTS")
    name = words.name()
    if kind in _SCHEMA_WORDS:
        yield Statement("create_schema", name)
        return
    if kind not in ("TABLE", "VIEW"):
        raise UnreadableSql(f"CREATE {kind} is not known")

    after_name = words.position
    location = _location(words)
    words.position = after_name
    is_like = words.take("LIKE")
    is_clone = words.take_any("SHALLOW CLONE", "DEEP CLONE", "CLONE")
    query = None
    sources: tuple[TableName, ...]
    if is_like or is_clone:
        sources = (words.name(),)
    else:
        query = _query_after(words)
        sources = _sources(query) if query else ()

    action: StatementAction
    if is_temporary:
        if location:
            sources = (("delta", location),)
        yield Statement("temporary_view", name, sources)
        return
    if kind == "VIEW":
        action = "view"
    elif only_if_missing:
        action = "declare"
    elif is_clone or (query and not _takes_no_rows(query)):
        action = "overwrite"
    else:
        action = "redeclare" if replaces else "declare"
    yield Statement(action, name, sources, location)


def _location(words: Words) -> str | None:
    """Returns the path in `LOCATION 'x'` or `OPTIONS (path 'x')`."""
    if words.skip_to("LOCATION"):
        words.take("LOCATION")
        return words.next_token().text
    if words.skip_to("OPTIONS"):
        options = words.tokens[words.position :]
        texts = [token.text for token in options if token.text != "="]
        for name, value in pairwise(texts):
            if name.lower() == "path":
                return value
    return None


def _query_after(words: Words) -> exp.Expr | None:
    if not words.skip_to("AS", "SELECT", "WITH"):
        return None
    words.take("AS")
    return _parse(words.rest())


def _drop(words: Words) -> Iterator[Statement]:
    if words.take_any(*_SCHEMA_WORDS):
        words.take("IF EXISTS")
        name = words.name()
        if words.take("CASCADE"):
            yield Statement("drop_schema", name)
    elif words.take_any("TABLE", "MATERIALIZED LAKE VIEW"):
        words.take("IF EXISTS")
        yield Statement("drop", words.name())


def _parse(text: str) -> exp.Expr:
    try:
        [tree] = _DIALECT.parse(_with_plain_names(text))
    except (SqlglotError, ValueError, RecursionError) as error:
        raise UnreadableSql(_first_line(error)) from None
    if tree is None or isinstance(tree, exp.Command):
        raise UnreadableSql("its form is not known")
    return tree


def _with_plain_names(text: str) -> str:
    """Writes `IDENTIFIER('a.b')` as `a.b`, and the query `TABLE t` as a SELECT."""
    if text[:6].upper() == "TABLE ":
        return _with_plain_names(f"SELECT * FROM {text[6:]}")
    if "identifier" not in text.lower():
        return text
    tokens = tokens_of(text)
    for index in reversed(range(len(tokens) - 3)):
        word, opening, literal, closing = tokens[index : index + 4]
        is_call = (
            word.text.upper() == "IDENTIFIER"
            and opening.text == "("
            and closing.text == ")"
        )
        if is_call and literal.token_type == TokenType.STRING:
            text = text[: word.start] + literal.text + text[closing.end + 1 :]
    return text


def _from_tree(tree: exp.Expr) -> Iterator[Statement]:
    if isinstance(tree, exp.MultitableInserts):
        targets = [_target_of(insert) for insert in tree.find_all(exp.Insert)]
        for insert in tree.find_all(exp.Insert):
            yield Statement(
                action=_action(insert),
                target=_name(_target_of(insert)),
                sources=_sources(tree, *targets),
            )
    elif isinstance(tree, exp.Insert | exp.Merge | exp.Update | exp.Delete):
        target = _target_of(tree)
        yield Statement(_action(tree), _name(target), _sources(tree, target))
    else:
        yield Statement("query", sources=_sources(tree))


def _action(tree: exp.Expr) -> StatementAction:
    if isinstance(tree, exp.Insert):
        if not (tree.args.get("overwrite") or tree.args.get("where")):
            return "append"
        return "empty" if _takes_no_rows(tree.expression) else "overwrite"
    if isinstance(tree, exp.Delete):
        where = tree.args.get("where")
        deletes_all = where is None or where.this.sql() in _ALWAYS_TRUE
        return "empty" if deletes_all else "delete"
    return "merge" if isinstance(tree, exp.Merge) else "update"


def _target_of(tree: exp.Expr) -> exp.Table:
    target = tree.this
    if isinstance(target, exp.Schema):  # a table with a list of columns
        target = target.this
    if not isinstance(target, exp.Table):
        raise UnreadableSql("it writes to something other than a table")
    return target


def _takes_no_rows(query: exp.Expr | None) -> bool:
    """Whether it is the idiom for copying only a table's columns."""
    if not isinstance(query, exp.Select):
        return False
    where = query.args.get("where")
    limit = query.args.get("limit")
    is_never_true = where is not None and where.this.sql() in _NEVER_TRUE
    has_limit_zero = limit is not None and limit.expression.sql() == "0"
    return is_never_true or has_limit_zero


def _sources(tree: exp.Expr, *targets: exp.Table) -> tuple[TableName, ...]:
    """The tables that are read.

    Common table expressions and table functions are none.
    """
    names = []
    for table in tree.find_all(exp.Table, bfs=False):
        if any(table is target for target in targets) or _is_cte(table):
            continue
        if isinstance(table.this, exp.Identifier | exp.Dot):
            names.append(_name(table))
        elif table.this and table.this.name.lower() in (
            "table_changes",
            "identifier",
        ):
            argument = table.this.expressions[0]
            if not argument.is_string:
                raise UnreadableSql(
                    f"{table.this.name} is not given plain text",
                )
            names.append(Words(argument.name).name())
    return tuple(dict.fromkeys(names))


def _is_cte(table: exp.Table) -> bool:
    """Whether a table's name stands for a common table expression."""
    if table.db:
        return False
    name = table.name.lower()
    inner: exp.Expr = table
    while outer := inner.parent:
        for cte in _visible_ctes(outer, inner):
            if cte.alias.lower() == name:
                return True
        inner = outer
    return False


def _visible_ctes(outer: exp.Expr, inner: exp.Expr) -> list[exp.Expr]:
    """Returns the common table expressions of `outer` that its child `inner` sees.

    Each is visible after its definition, and within it if recursive.
    """
    if isinstance(outer, exp.With):
        if outer.recursive:
            return outer.expressions
        return outer.expressions[: inner.index]
    clause: exp.With | None = outer.args.get("with_")
    if clause and clause is not inner:
        return clause.expressions
    return []


def _name(table: exp.Table) -> TableName:
    return tuple(part.name for part in table.parts)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:_MAX_ERROR_LENGTH]
