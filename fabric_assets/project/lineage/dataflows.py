"""What a Dataflow Gen2 reads and writes, from its `mashup.pq`."""

from dataclasses import replace

from fabric_assets.notebook_source.folder import Item
from fabric_assets.project.analysis.effects import Effect, EffectKind
from fabric_assets.project.analysis.reading import CodeReading
from fabric_assets.project.lineage.databases import Databases
from fabric_assets.project.lineage.power_query import (
    Queries,
    QueryTokens,
    QueryValue,
    field_values,
    name_of,
    split,
    text_of,
    tokens_of,
)
from fabric_assets.project.lineage.stores import TableStores, uses_unknown_store

_DEFAULT_DESTINATION = "DefaultDestination"


def read_dataflow(
    item: Item,
    stores: TableStores,
    databases: Databases,
) -> CodeReading:
    """What a dataflow does: each query with a destination fills it from all that it reads."""
    maker = f"dataflow {item.name}"
    file = item.path / "mashup.pq"
    if not file.is_file():
        return CodeReading(problems=(f"The {maker} has no mashup.pq.",))

    # Each member is `[attributes] shared name = query`. The first is `[attributes]
    # section name`.
    members = split(tokens_of(file.read_text("utf-8-sig", "replace")), ";")
    attributes: dict[str, QueryTokens] = {}
    bodies: dict[str, QueryTokens] = {}
    for member in members:
        if "shared" in member[:-2]:
            position = member.index("shared")
            name = name_of(member[position + 1])
            attributes[name] = member[:position]
            bodies[name] = member[position + 3 :]
    queries = Queries(bodies, stores, databases, maker)

    readings = []
    for name, own in attributes.items():
        source = queries.value_of(name)
        for token in field_values(own, "QueryName"):
            destination = queries.value_of(text_of(token) or "")
            readings.append(_filling(maker, source, destination, _kind_of(own)))
        if "true" in field_values(own, "BindToDefaultDestination"):
            default = queries.value_of(_DEFAULT_DESTINATION)
            if default.store:  # the table gets the query's name
                table = stores.table(default.store, default.schema, name)
                default = replace(default, places=(table,))
            elif default.unknown_store:
                problem = (
                    f"The {maker} {uses_unknown_store(default.unknown_store)}."
                )
                default = replace(default, problems=(problem,))
            readings.append(
                _filling(maker, source, default, _kind_of(members[0])),
            )
    return CodeReading.of_all(readings)


def _kind_of(attributes: QueryTokens) -> EffectKind:
    return (
        "append"
        if '"Append"' in field_values(attributes, "Kind")
        else "overwrite"
    )


def _filling(
    maker: str,
    source: QueryValue,
    destination: QueryValue,
    kind: EffectKind,
) -> CodeReading:
    """The effects of filling a destination's tables from a query's."""
    effects = [Effect("read", location, maker) for location in source.places]
    effects += (
        Effect(kind, location, maker, source.places)
        for location in destination.places
    )
    return CodeReading(
        tuple(effects),
        problems=(*source.problems, *destination.problems),
    )
