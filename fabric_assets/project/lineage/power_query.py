"""Finds the Fabric tables that Power Query (M) reads, in dataflows and semantic models.

A query is a list of named steps. Each step is followed only as far as to know which
lakehouse or Warehouse it has reached, and which tables it has opened.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote, urlsplit

from fabric_assets.lakehouse.names import Location
from fabric_assets.project.lineage.databases import Databases
from fabric_assets.project.lineage.stores import TableStores, uses_unknown_store

QueryTokens = Sequence[str]

_TOKEN = re.compile(
    r'(?:\s++|//[^\n]*+|/\*.*?\*/)*+(#?"(?:[^"]|"")*+"|[^\W\d][\w.]*+|=>|.|$)',
    re.DOTALL,
)
_OPENING = ("(", "[", "{")
_CLOSING = (")", "]", "}")
_ESCAPES = {
    '""': '"',
    "#(lf)": "\n",
    "#(cr)": "\r",
    "#(cr,lf)": "\n",
    "#(tab)": "\t",
}
_FABRIC_HOSTS = (".fabric.microsoft.com", ".pbidedicated.windows.net")


def tokens_of(text: str) -> list[str]:
    return [token for token in _TOKEN.findall(text) if token]


def name_of(token: str) -> str:
    """The name that a token gives, which is written as `Source` or `#"Changed type"`."""
    return token[2:-1].replace('""', '"') if token.startswith('#"') else token


def split(tokens: QueryTokens, *separators: str) -> list[list[str]]:
    """Cuts at each separator that stands outside all brackets."""
    pieces: list[list[str]] = [[]]
    depth = 0
    for token in tokens:
        if token in _OPENING:
            depth += 1
        elif token in _CLOSING:
            depth -= 1
        if depth == 0 and token in separators:
            pieces.append([])
        else:
            pieces[-1].append(token)
    return [piece for piece in pieces if piece]


def bracketed(tokens: QueryTokens, opening: int) -> QueryTokens:
    """What stands between the bracket at that position and the one that closes it."""
    depth = 0
    for position in range(opening, len(tokens)):
        if tokens[position] in _OPENING:
            depth += 1
        elif tokens[position] in _CLOSING:
            depth -= 1
        if depth == 0:
            return tokens[opening + 1 : position]
    return tokens[opening + 1 :]


def field_values(tokens: QueryTokens, field: str) -> list[str]:
    """The token after each `field =`, however deep."""
    return [
        tokens[position + 2]
        for position in range(len(tokens) - 2)
        if tokens[position] == field and tokens[position + 1] == "="
    ]


def text_of(token: str) -> str | None:
    """The value of a text in quotes."""
    if not token.startswith('"'):
        return None
    text = token[1:-1]
    for escape, character in _ESCAPES.items():
        text = text.replace(escape, character)
    return text


@dataclass(frozen=True)
class QueryValue:
    """What is known of a step's value."""

    # The item that it has reached, by its name in the folder.
    store: str | None = None
    # Or else the id or name of one that the folder lacks.
    unknown_store: str | None = None
    is_server: bool = False  # the list of a workspace's SQL endpoints
    schema: str | None = None
    folder: Location | None = None  # below a lakehouse's Files
    text: str | None = None  # of a parameter
    places: tuple[Location, ...] = ()  # all that it is made from
    problems: tuple[str, ...] = ()


class Queries:
    """The named queries of one dataflow or model, which may use each other."""

    def __init__(
        self,
        queries: Mapping[str, QueryTokens],
        stores: TableStores,
        databases: Databases,
        maker: str,
    ) -> None:
        self._queries = queries
        self._stores = stores
        self._databases = databases
        self._maker = maker
        self._values: dict[str, QueryValue] = {}

    def value_of(self, name: str) -> QueryValue:
        if name not in self._values:
            self._values[name] = QueryValue()  # for a query that uses itself
            self._values[name] = self.evaluate(self._queries.get(name, ()))
        return self._values[name]

    def evaluate(self, tokens: QueryTokens) -> QueryValue:
        """Follows `let step = ..., step = ... in result`."""
        steps: dict[str, QueryValue] = {}
        value = QueryValue()
        for piece in split(tokens, "let", ",", "in"):
            if piece[1:2] == ["="]:
                value = self._step(piece[2:], steps)
                steps[name_of(piece[0])] = value
            else:
                value = self._step(piece, steps)
        return value

    def _step(
        self,
        tokens: QueryTokens,
        steps: Mapping[str, QueryValue],
    ) -> QueryValue:
        """What is known of one step's value, given the earlier steps."""
        text = text_of(tokens[0]) if tokens else None
        # A parameter is written as `"value" meta [...]`.
        if text is not None and tokens[1:2] in ([], ["meta"]):
            return QueryValue(text=text)
        used = list(self._used_by(tokens, steps))
        if len(tokens) == 1 and used:
            return used[0]

        value = _combined(used)
        queries: list[str | None] = []
        for position, token in enumerate(tokens[:-1]):
            following = tokens[position + 1]
            if token == "{" and following == "[":
                fields = self._fields(bracketed(tokens, position + 1), steps)
                value = self._navigate(value, fields)
            elif (
                following == "(" and "." in token
            ):  # a call, such as Sql.Database(...)
                arguments = split(bracketed(tokens, position + 1), ",")
                texts = [self._text(argument, steps) for argument in arguments]
                value = self._connect(value, token, texts)
                if token == "Value.NativeQuery":
                    queries += texts[1:2]
                elif token == "Sql.Database" and len(arguments) > 2:
                    options = self._fields(arguments[2][1:-1], steps)
                    if "Query" in options:
                        queries.append(options["Query"])
        for query in queries:
            value = self._run_sql(value, query)
        return value

    def _used_by(
        self,
        tokens: QueryTokens,
        steps: Mapping[str, QueryValue],
    ) -> Iterator[QueryValue]:
        """The earlier steps and the other queries that a step names."""
        for position, token in enumerate(tokens):
            previous = tokens[position - 1] if position else ""
            is_assigned = (
                previous == "," and "=" in tokens[position + 1 : position + 2]
            )
            if previous == "[" or is_assigned:  # a record's field
                continue
            name = name_of(token)
            if name in steps:
                yield steps[name]
            elif name in self._queries:
                yield self.value_of(name)

    def _text(
        self,
        tokens: QueryTokens,
        steps: Mapping[str, QueryValue],
    ) -> str | None:
        """The value of texts and parameters that are joined by `&`.

        None for anything else.
        """
        parts = []
        for piece in split(tokens, "&"):
            parameter = next(self._used_by(piece, steps), QueryValue())
            part = (
                parameter.text
                if parameter.text is not None
                else text_of(piece[0])
            )
            if len(piece) > 1 or part is None:
                return None
            parts.append(part)
        return "".join(parts)

    def _fields(
        self,
        record: QueryTokens,
        steps: Mapping[str, QueryValue],
    ) -> dict[str, str | None]:
        """A record's fields, each with its text if that is known."""
        return {
            field[0]: self._text(field[2:], steps)
            for field in split(record, ",")
        }

    def _connect(
        self,
        value: QueryValue,
        function: str,
        texts: list[str | None],
    ) -> QueryValue:
        """Follows a call of a connector, whose arguments are `texts`. Others change nothing."""
        first = next(iter(texts), None) or ""
        if function in ("Sql.Database", "Sql.Databases"):
            outside = QueryValue(places=value.places, problems=value.problems)
            if not any(host in first.lower() for host in _FABRIC_HOSTS):
                return outside
            if function == "Sql.Databases":
                return replace(outside, is_server=True)
            return self._reach(value, texts[1] if len(texts) > 1 else None)
        if function == "AzureStorage.DataLake" and "onelake" in first.lower():
            # The path is /workspace/item/...
            _, _, item, *_ = [*urlsplit(first).path.split("/"), "", ""]
            return self._reach(value, unquote(item).removesuffix(".Lakehouse"))
        return value

    def _reach(self, value: QueryValue, reference: str | None) -> QueryValue:
        """Moves the value to the lakehouse or Warehouse that has this id or name."""
        store = self._stores.find(reference)
        unknown_store = None
        if not store:
            unknown_store = reference or "an item that only a run tells"
        return QueryValue(
            store,
            unknown_store,
            places=value.places,
            problems=value.problems,
        )

    def _navigate(
        self,
        value: QueryValue,
        fields: Mapping[str, str | None],
    ) -> QueryValue:
        """Follows one navigation, such as `{[Schema = "dbo", Item = "orders"]}`."""
        for key in (
            "lakehouseId",
            "warehouseId",
            "lakehouseName",
            "warehouseName",
        ):
            if key in fields:
                return self._reach(value, fields[key])
        name = fields.get("Item") or fields.get("Id") or fields.get("Name")
        kind = fields.get("ItemKind") or fields.get("Kind")
        if value.is_server:
            return self._reach(value, name)
        if value.unknown_store:
            return self._with_unknown_store(value)
        if value.store is None:
            return value
        if name is None:
            return self._with_problem(
                value,
                "names a table that only a run tells",
            )
        if kind == "Schema":
            return replace(value, schema=name)
        if value.folder or (kind, name) == ("Folder", "Files"):
            inner = Location(
                value.store,
                f"{value.folder.path}/{name}" if value.folder else name,
            )
            others = (
                location
                for location in value.places
                if location != value.folder
            )
            return replace(value, folder=inner, places=(*others, inner))
        table = self._stores.table(
            value.store,
            fields.get("Schema") or value.schema,
            name,
        )
        return QueryValue(
            places=(*value.places, table),
            problems=value.problems,
        )

    def _run_sql(self, value: QueryValue, query: str | None) -> QueryValue:
        """Adds the tables that a native query reads, in the store that the value has reached."""
        if value.unknown_store:
            return self._with_unknown_store(value)
        if value.store is None:
            return value
        if query is None:
            return self._with_problem(
                value,
                "runs SQL that is put together in a run",
            )
        reading = self._databases.read_script(query, value.store, self._maker)
        return QueryValue(
            places=(*value.places, *reading.places("read")),
            problems=(*value.problems, *reading.problems),
        )

    def _with_unknown_store(self, value: QueryValue) -> QueryValue:
        return self._with_problem(
            value,
            uses_unknown_store(str(value.unknown_store)),
        )

    def _with_problem(self, value: QueryValue, what: str) -> QueryValue:
        return replace(
            value,
            problems=(*value.problems, f"The {self._maker} {what}."),
        )


def _combined(values: list[QueryValue]) -> QueryValue:
    """The first value that is no parameter, with the tables and problems of them all."""
    first = next(
        (value for value in values if value.text is None),
        QueryValue(),
    )
    locations = dict.fromkeys(
        location for value in values for location in value.places
    )
    problems = dict.fromkeys(
        problem for value in values for problem in value.problems
    )
    return replace(first, places=tuple(locations), problems=tuple(problems))
