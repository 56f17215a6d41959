"""The tables and columns that a semantic model uses, from its TMDL files or its `model.bim`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fabric_assets.lakehouse.names import Location
from fabric_assets.notebook_source.folder import Item, read_json
from fabric_assets.project.lineage.databases import Databases
from fabric_assets.project.lineage.power_query import Queries, tokens_of
from fabric_assets.project.lineage.stores import TableStores, uses_unknown_store

# `column 'Net amount' = ...`, `sourceColumn: net` or `source`
_TMDL_LINE = re.compile(
    r"(?P<keyword>\w+)\s*(?::|(?P<name>'(?:[^']|'')*'|[^=]*?)\s*(?:=|$))(.*)",
)


@dataclass
class ModelReading:
    tables: list[Location] = field(default_factory=list)
    # With the columns used.
    direct_lake: dict[Location, list[str]] = field(default_factory=dict)
    # The schema and name of each Direct Lake table whose item the folder does not know.
    unplaced: list[tuple[str | None, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_model(
    item: Item,
    stores: TableStores,
    databases: Databases,
) -> ModelReading:
    """Finds the tables that a semantic model uses.

    A Direct Lake table names its source. An imported one is read as Power Query.
    """
    maker = f"semantic model {item.name}"
    model = read_json(item.path / "model.bim", {}).get("model") or _from_tmdl(
        item,
    )
    shared = {
        expression["name"]: _tokens(expression)
        for expression in model.get("expressions", ())
    }
    queries = Queries(shared, stores, databases, maker)

    reading = ModelReading()
    for table in model.get("tables", ()):
        for partition in table.get("partitions", ()):
            source = partition.get("source") or {}
            if source.get("type") == "m":
                value = queries.evaluate(_tokens(source))
                reading.tables += (
                    location for location in value.places if location.is_table
                )
                reading.problems += value.problems
            if "entityName" not in source:
                continue
            schema = source.get("schemaName")
            name = source["entityName"]
            connection = queries.value_of(source.get("expressionSource", ""))
            if connection.store:
                location = stores.table(connection.store, schema, name)
                reading.tables.append(location)
                mode = partition.get("mode", model.get("defaultMode"))
                if str(mode).lower() == "directlake":
                    columns = reading.direct_lake.setdefault(location, [])
                    columns += _source_columns(table)
            elif connection.unknown_store:
                reading.unplaced.append((schema, name))
                cause = uses_unknown_store(connection.unknown_store)
                reading.problems.append(
                    f"The {maker} {cause}. Until then it is not checked.",
                )
    return reading


def _tokens(owner: Mapping[str, Any]) -> list[str]:
    """The tokens of an object's `expression`, which is one text or a list of lines."""
    expression = owner.get("expression") or ""
    return tokens_of(
        expression if isinstance(expression, str) else "\n".join(expression),
    )


def _source_columns(table: Mapping[str, Any]) -> list[str]:
    """The source column of each of a model table's columns. A calculated one has none."""
    return [
        column["sourceColumn"]
        for column in table.get("columns", ())
        if "sourceColumn" in column
    ]


@dataclass
class _Node:
    """A line of TMDL, with the lines that are indented below it."""

    keyword: str
    name: str
    value: str
    below: Sequence[str]

    def children(self, keyword: str | None = None) -> list["_Node"]:
        return [
            node
            for node in _nodes(self.below)
            if keyword in (None, node.keyword)
        ]

    def properties(self) -> dict[str, str]:
        return {node.keyword: _unquoted(node.value) for node in self.children()}

    def expression(self) -> str:
        """The node's value, with the lines that go on with it.

        Those lie two levels deeper than the node, and its properties one.
        """
        lines = (line for line in self.below if line.startswith("\t"))
        return "\n".join([self.value, *lines]).replace("```", "")


def _nodes(lines: Sequence[str]) -> Iterator[_Node]:
    """Yields a node for each line that is not indented."""
    starts = [number for number, line in enumerate(lines) if line[:1].strip()]
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=False):
        if match := _TMDL_LINE.match(lines[start].rstrip()):
            below = [line.removeprefix("\t") for line in lines[start + 1 : end]]
            yield _Node(
                match["keyword"],
                _unquoted(match["name"] or ""),
                match[3].strip(),
                below,
            )


def _unquoted(text: str) -> str:
    quote = text[:1]
    if len(text) > 1 and quote in "'\"" and text.endswith(quote):
        return text[1:-1].replace(quote * 2, quote)
    return text


def _from_tmdl(item: Item) -> dict[str, Any]:
    """The part of the model that lineage needs, as `model.bim` would have it."""
    model: dict[str, Any] = {"tables": [], "expressions": []}
    for file in sorted(item.path.glob("definition/**/*.tmdl")):
        if file.parent.name == "cultures":  # large, and only translations
            continue
        for node in _nodes(file.read_text("utf-8-sig", "replace").splitlines()):
            if node.keyword == "model":
                model["defaultMode"] = node.properties().get("defaultMode")
            elif node.keyword == "expression":
                model["expressions"].append(
                    {"name": node.name, "expression": node.expression()},
                )
            elif node.keyword == "table":
                columns = [
                    column.properties() for column in node.children("column")
                ]
                partitions = [
                    _partition(partition)
                    for partition in node.children("partition")
                ]
                model["tables"].append(
                    {"columns": columns, "partitions": partitions},
                )
    return model


def _partition(node: _Node) -> dict[str, Any]:
    source = {"type": node.value}
    for child in node.children("source"):
        if node.value == "m":
            source["expression"] = child.expression()
        else:
            source |= child.properties()
    return {**node.properties(), "source": source}
