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
    r"(?P<keyword>\w+)\s*(?::|(?P<name>'(?:[^']|'')*'|[^=]*?)\s*(?:=|$))(.*)"
)


@dataclass
class ModelReading:
    tables: list[Location] = field(default_factory=list)
    # With the columns used.
    direct_lake: dict[Location, list[str]] = field(default_factory=dict)
    # The schema and name of each Direct Lake table whose item the folder does not know.
    unplaced: list[tuple[str | None, str]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_model(item: Item, stores: TableStores, databases: Databases) -> ModelReading:
    """A Direct Lake table names its source. An imported one is read as Power Query."""
    maker = f"semantic model {item.name}"
    model = read_json(item.path / "model.bim", {}).get("model") or _from_tmdl(item)
    shared = {one["name"]: _tokens(one) for one in model.get("expressions", ())}
    queries = Queries(shared, stores, databases, maker)

    reading = ModelReading()
    for table in model.get("tables", ()):
        for partition in table.get("partitions", ()):
            source = partition.get("source") or {}
            if source.get("type") == "m":
                value = queries.evaluate(_tokens(source))
                reading.tables += (place for place in value.places if place.is_table)
                reading.problems += value.problems
            if "entityName" not in source:
                continue
            connection = queries.value_of(source.get("expressionSource", ""))
            if connection.store:
                place = stores.table(
                    connection.store, source.get("schemaName"), source["entityName"]
                )
                reading.tables.append(place)
                if (
                    str(partition.get("mode", model.get("defaultMode"))).lower()
                    == "directlake"
                ):
                    reading.direct_lake.setdefault(place, []).extend(
                        _source_columns(table)
                    )
            elif connection.unknown_store:
                reading.unplaced.append(
                    (source.get("schemaName"), source["entityName"])
                )
                cause = uses_unknown_store(connection.unknown_store)
                reading.problems.append(
                    f"The {maker} {cause}. Until then it is not checked."
                )
    return reading


def _tokens(owner: Mapping[str, Any]) -> list[str]:
    """`model.bim` has an expression as one text, or as a list of lines."""
    expression = owner.get("expression") or ""
    return tokens_of(
        expression if isinstance(expression, str) else "\n".join(expression)
    )


def _source_columns(table: Mapping[str, Any]) -> list[str]:
    """A calculated column has none."""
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
        return [node for node in _nodes(self.below) if keyword in (None, node.keyword)]

    def properties(self) -> dict[str, str]:
        return {node.keyword: _unquoted(node.value) for node in self.children()}

    def expression(self) -> str:
        """Its lines lie two levels deeper than the node, and its properties one."""
        lines = (line for line in self.below if line.startswith("\t"))
        return "\n".join([self.value, *lines]).replace("```", "")


def _nodes(lines: Sequence[str]) -> Iterator[_Node]:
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
                    {"name": node.name, "expression": node.expression()}
                )
            elif node.keyword == "table":
                columns = [column.properties() for column in node.children("column")]
                partitions = [
                    _partition(partition) for partition in node.children("partition")
                ]
                model["tables"].append({"columns": columns, "partitions": partitions})
    return model


def _partition(node: _Node) -> dict[str, Any]:
    source = {"type": node.value}
    for child in node.children("source"):
        source |= (
            {"expression": child.expression()}
            if node.value == "m"
            else child.properties()
        )
    return {**node.properties(), "source": source}
