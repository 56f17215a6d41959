"""Finds the tables that each statement of a T-SQL script reads and changes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from fabric_assets.project.analysis.effects import EffectKind
from fabric_assets.project.lineage.tsql_tokens import (
    Token,
    Tokens,
    name_at,
    names_common_table,
    statements_in,
    tokens_of,
    unquoted,
    word_at,
)

ObjectName = tuple[str, ...]  # such as ("dbo", "orders"), in lower case
# Beside what is done to a table: running a procedure, defining something, and dynamic
# SQL.
SqlAction = (
    EffectKind
    | Literal[
        "call",
        "view",
        "procedure",
        "function",
        "use",
        "rename",
        "unresolved",
    ]
)

_CHANGES: dict[str, EffectKind] = {
    "INSERT": "append",
    "UPDATE": "update",
    "DELETE": "delete",
    "MERGE": "merge",
}
_DEFINITIONS: dict[str, SqlAction] = {
    "VIEW": "view",
    "PROC": "procedure",
    "PROCEDURE": "procedure",
    "FUNCTION": "function",
}
_HAVE_A_FROM = {"SELECT", "UPDATE", "DELETE"}
_END_A_FROM = {
    "WHERE",
    "GROUP",
    "ORDER",
    "HAVING",
    "WINDOW",
    "OPTION",
    "FOR",
    "WHEN",
    "SET",
    "OUTPUT",
    "UNION",
    "EXCEPT",
    "INTERSECT",
}
_BEFORE_A_TABLE = {"JOIN", "APPLY", "USING"}
_BEGIN_A_QUERY = {"SELECT", "WITH", "VALUES"}
_TABLE_HINTS = {
    "NOLOCK",
    "READUNCOMMITTED",
    "READPAST",
    "HOLDLOCK",
    "UPDLOCK",
    "TABLOCK",
}
_NOT_COLUMNS = {
    "CONSTRAINT",
    "PRIMARY",
    "UNIQUE",
    "FOREIGN",
    "CHECK",
    "INDEX",
    "PERIOD",
}
_BUILT_IN_PROCEDURE = re.compile(
    r"sp_(add|drop|update|get|set|refresh|release|help)[a-z_]*",
)

DYNAMIC_SQL = "runs dynamic SQL"


@dataclass(frozen=True)
class TSqlStatement:
    action: SqlAction
    target: ObjectName = ()
    sources: tuple[ObjectName, ...] = ()
    # That it calls. A user's own may read tables.
    functions: tuple[ObjectName, ...] = ()
    # Of a new table, with their types.
    columns: dict[str, str] = field(default_factory=dict)
    into: ObjectName = ()  # of a call: the table that takes the rows that it gives
    problem: str = ""  # of one that is unresolved


def read_t_sql(text: str) -> list[TSqlStatement]:
    """The statements that name a table or a procedure. Raises UnreadableTSql.

    Example:
        read_t_sql("INSERT INTO gold.sales SELECT * FROM staging.sales") == [
            TSqlStatement("append", ("gold", "sales"), sources=(("staging", "sales"),))
        ]
    """
    return [
        statement
        for verb, tokens in statements_in(tokens_of(text))
        for statement in _read_statement(verb, tokens)
    ]


def _read_statement(verb: str, tokens: Tokens) -> Iterator[TSqlStatement]:
    """Yields what one statement does to tables, if anything."""
    query = _Query(tokens)
    words = [word_at(tokens, position) for position in range(len(tokens))]
    if verb in _CHANGES:
        yield from _change(verb, tokens, words, query)
    elif verb in ("EXEC", "EXECUTE"):
        yield from _execution(tokens, 1)
    elif verb in ("CREATE", "ALTER"):
        yield from _definition(tokens, words, query)
    elif verb == "DROP" and word_at(tokens, 1) == "TABLE":
        first = 4 if word_at(tokens, 2) == "IF" else 2  # past any IF EXISTS
        # With commas between them.
        for position in range(first, len(tokens), 2):
            if position == first or words[position - 1] == ",":
                yield TSqlStatement("drop", name_at(tokens, position))
    elif verb == "TRUNCATE":
        yield TSqlStatement("empty", name_at(tokens, 2))
    elif verb == "COPY":
        yield TSqlStatement("append", name_at(tokens, 2))
    elif verb == "USE":
        yield TSqlStatement("use", name_at(tokens, 1))
    elif verb == "RENAME" and "TO" in words:
        position = words.index("TO")
        yield _renaming(
            name_at(tokens, position - 1),
            name_at(tokens, position + 1),
        )
    elif verb == "SELECT" and "INTO" in words:
        yield query.statement(
            "overwrite",
            name_at(tokens, words.index("INTO") + 1),
        )
    elif query.tables or query.functions:
        yield query.statement("read")


def _change(
    verb: str,
    tokens: Tokens,
    words: list[str],
    query: "_Query",
) -> Iterator[TSqlStatement]:
    """Reads an INSERT, UPDATE, DELETE or MERGE, with its OUTPUT INTO or its EXEC."""
    position = words.index(verb) + 1
    while word_at(tokens, position) in ("TOP", "(", "PERCENT", "INTO", "FROM"):
        position += 1
    if word_at(tokens, position) == "STATISTICS":
        return
    written = name_at(tokens, position)
    target = written if verb == "INSERT" else query.table_meant_by(written)
    if not target:
        yield TSqlStatement(
            "unresolved",
            problem=f"does not make the table of its {verb} clear",
        )
        return
    query.tables = [table for table in query.tables if table != written]
    yield query.statement(_CHANGES[verb], target)

    for index in range(position + 1, len(tokens)):
        if words[index] == "INTO" and "OUTPUT" in words[:index]:
            yield TSqlStatement("append", name_at(tokens, index + 1), (target,))
        elif words[index] in ("EXEC", "EXECUTE"):
            yield from (
                replace(call, into=target)
                for call in _execution(tokens, index + 1)
            )


def _execution(tokens: Tokens, position: int) -> Iterator[TSqlStatement]:
    """Reads what follows an EXEC, from `position`: a call, a rename or dynamic SQL."""
    if word_at(tokens, position + 1) == "=":  # EXEC @status = procedure
        position += 2
    name = name_at(tokens, position)
    if not name or name[0].startswith("@") or name[-1] == "sp_executesql":
        yield TSqlStatement("unresolved", problem=DYNAMIC_SQL)
    elif name[-1] == "sp_rename":
        yield from _sp_rename(tokens[position + 1 :])
    else:
        is_built_in = len(name) == 1 and _is_built_in(name[0])
        if not (is_built_in or name[:-1] == ("sys",)):
            yield TSqlStatement("call", name)


def _is_built_in(procedure: str) -> bool:
    """Whether a procedure is SQL Server's own, such as sp_addextendedproperty.

    Users' own names nearly always have a second `_`.
    """
    return (
        bool(_BUILT_IN_PROCEDURE.fullmatch(procedure))
        and procedure.count("_") == 1
    )


def _sp_rename(arguments: Tokens) -> Iterator[TSqlStatement]:
    """Reads the arguments of sp_rename. Renaming a column or an index is ignored."""
    texts = [
        unquoted(token)
        for token in arguments
        if isinstance(token, str) and token.endswith("'")
    ]
    if texts and texts[-1].upper() in ("COLUMN", "INDEX"):
        return
    if len(texts) < 2 or texts[1].upper() == "OBJECT":
        yield TSqlStatement(
            "unresolved",
            problem="renames what only a run tells",
        )
    else:
        yield _renaming(name_at(tokens_of(texts[0]), 0), (texts[1].lower(),))


def _renaming(old: ObjectName, new: ObjectName) -> TSqlStatement:
    """The statement that renames a table, which stays in its schema."""
    return TSqlStatement("rename", (*old[:-1], *new[-1:]), (old,))


def _definition(
    tokens: Tokens,
    words: list[str],
    query: "_Query",
) -> Iterator[TSqlStatement]:
    """Reads a CREATE or an ALTER."""
    position = 3 if word_at(tokens, 1) == "OR" else 1  # past any OR ALTER
    kind = word_at(tokens, position)
    name = name_at(tokens, position + 1)
    if kind in _DEFINITIONS:
        yield query.statement(_DEFINITIONS[kind], name)
    elif kind == "SCHEMA" and "TRANSFER" in words:
        old = name_at(tokens, len(tokens) - 1)
        yield TSqlStatement("rename", (*name, *old[-1:]), (old,))
    elif kind == "SYNONYM" and "FOR" in words:
        yield TSqlStatement(
            "view",
            name,
            (name_at(tokens, words.index("FOR") + 1),),
        )
    elif kind == "TABLE" and "SWITCH" in words and "TO" in words:
        yield TSqlStatement(
            "append",
            name_at(tokens, words.index("TO") + 1),
            (name,),
        )
    elif kind != "TABLE" or words[0] == "ALTER":
        return
    elif "CLONE" in words:
        yield TSqlStatement(
            "overwrite",
            name,
            (name_at(tokens, words.index("CLONE") + 2),),
        )
    elif "AS" in words:
        yield query.statement("overwrite", name)
    elif word_at(tokens, position + 2) == "(":
        yield TSqlStatement(
            "declare",
            name,
            columns=_columns(tokens[position + 2]),
        )


def _columns(definitions: Token) -> dict[str, str]:
    """The names and types in the brackets of a CREATE TABLE."""
    entries: list[Tokens] = [[]]
    for token in definitions:
        if token == ",":
            entries.append([])
        else:
            entries[-1].append(token)
    columns = {}
    for entry in entries:
        if len(entry) < 2 or word_at(entry, 0) in _NOT_COLUMNS:
            continue
        kind = (
            "computed"
            if word_at(entry, 1) == "AS"
            else ".".join(name_at(entry, 1))
        )
        if kind != "computed" and word_at(entry, 2) == "(":
            kind += f"({''.join(map(str, entry[2])).lower()})"
        columns[unquoted(str(entry[0]))] = kind
    return columns


class _Query:
    """The tables that one statement reads, at any depth."""

    def __init__(self, tokens: Tokens) -> None:
        self.tables: list[ObjectName] = []
        self.functions: list[ObjectName] = []
        # Of WITH, each with what it reads.
        self._common_tables: dict[ObjectName, list[ObjectName]] = {}
        # Of the outermost FROM.
        self._aliases: dict[ObjectName, list[ObjectName]] = {}
        self._walk(tokens, is_outermost=True)

    def statement(
        self,
        action: SqlAction,
        target: ObjectName = (),
    ) -> TSqlStatement:
        sources = tuple(dict.fromkeys(self.tables))
        return TSqlStatement(
            action,
            target,
            sources,
            tuple(dict.fromkeys(self.functions)),
        )

    def table_meant_by(self, written: ObjectName) -> ObjectName:
        """The table that an UPDATE's or DELETE's target means, which may be an alias.

        Empty if the alias stands for several tables.
        """
        tables = self._aliases.get(
            written,
            self._common_tables.get(written, [written]),
        )
        return tables[0] if len(set(tables)) == 1 else ()

    def _walk(
        self,
        tokens: Tokens,
        *,
        is_outermost: bool = False,
        is_from: bool = False,
    ) -> list[ObjectName]:
        """Finds the tables that these tokens read, adds them to `tables`, and returns them.

        `is_from` says that the tokens start within a FROM, as joins in brackets do.
        """
        tables: list[ObjectName] = []
        may_have_from = False  # unlike the brackets of TRIM('x' FROM name)
        expects_table = is_from
        has_common_tables = False
        common_table: ObjectName = ()
        for position, token in enumerate(tokens):
            word = word_at(tokens, position)
            if expects_table:
                own = self._source_at(tokens, position)
                tables += own
                if is_outermost:
                    self._note_aliases(tokens, position, own)
                expects_table = False
            elif isinstance(token, list):
                own = self._walk(token)
                if common_table and word_at(tokens, position - 1) == "AS":
                    self._common_tables[common_table] = own
                    common_table = ()
                else:
                    tables += own
            elif word in _HAVE_A_FROM:
                may_have_from = True
                is_from = False
            elif word == "FROM":
                # Not that of IS DISTINCT FROM, or of FOR SYSTEM_TIME FROM.
                previous = word_at(tokens, position - 1)
                is_of_tables = previous not in ("DISTINCT", "SYSTEM_TIME")
                expects_table = may_have_from and is_of_tables
                is_from |= expects_table
            elif word in _BEFORE_A_TABLE or (word == "," and is_from):
                is_from = True
                expects_table = True
            elif word in _END_A_FROM:
                is_from = False
            elif word == "WITH":
                has_common_tables = not may_have_from
            elif (
                has_common_tables
                and not may_have_from
                and names_common_table(tokens, position)
            ):
                common_table = name_at(tokens, position)
                self._common_tables[common_table] = []
            elif "." in word and word_at(tokens, position + 1) == "(":
                self.functions.append(name_at(tokens, position))
        return tables

    def _source_at(self, tokens: Tokens, position: int) -> list[ObjectName]:
        """The tables behind what stands after a FROM or JOIN."""
        token = tokens[position]
        if isinstance(token, list):
            return self._walk(
                token,
                is_from=word_at(token, 0) not in _BEGIN_A_QUERY,
            )
        name = name_at(tokens, position)
        following = tokens[position + 1] if position + 1 < len(tokens) else ""
        if (
            isinstance(following, list)
            and word_at(following, 0) not in _TABLE_HINTS
        ):
            self.functions.append(name)
            return []
        if name in self._common_tables:
            return self._common_tables[name]
        if name:
            self.tables.append(name)
        return [name] if name else []

    def _note_aliases(
        self,
        tokens: Tokens,
        position: int,
        tables: list[ObjectName],
    ) -> None:
        """Notes the names that the source at `position` goes by: its last part, and its alias."""
        last_name = name_at(tokens, position)[-1:]
        if last_name and (
            last_name not in self._aliases or tables != [last_name]
        ):
            self._aliases[last_name] = tables
        alias_position = position + (
            2 if word_at(tokens, position + 1) == "AS" else 1
        )
        if alias := name_at(tokens, alias_position):
            self._aliases[alias] = tables
