"""Looks into a Data Pipeline's activities, which are kept as Fabric wrote them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fabric_assets.errors import SettingsError
from fabric_assets.expressions.evaluation import ExpressionScope, is_wrapper
from fabric_assets.expressions.functions import (
    to_bool,
    to_float,
    to_int,
    to_json,
)
from fabric_assets.expressions.syntax import Template, parse
from fabric_assets.expressions.values import ExpressionError, Opaque, as_text
from fabric_assets.lakehouse.names import (
    DEFAULT_SCHEMA,
    LakehouseFacts,
    Location,
    NameResolver,
)

Activity = Mapping[str, Any]

_NESTED_LISTS = (
    "activities",
    "ifTrueActivities",
    "ifFalseActivities",
    "defaultActivities",
)
# The members of `pipeline()` that differ from run to run.
_VARYING_MEMBERS = (
    "DataFactory",
    "Pipeline",
    "PipelineName",
    "RunId",
    "GroupId",
    "TriggerId",
    "TriggerName",
    "TriggerType",
    "TriggerTime",
    "TriggerEvent",
    "TriggeredByPipelineName",
    "TriggeredByPipelineRunId",
)


class Computed(Exception):
    """A value is an expression, which only a run works out."""


class RunsDay(Opaque):
    """Stands for the value of a pipeline's `day_parameter`."""


def settings_of(activity: Activity) -> Mapping[str, Any]:
    return activity.get("typeProperties") or {}


def type_of(activity: Activity) -> str:
    """An activity's type in lower case, since files differ in that."""
    return str(activity.get("type")).lower()


def is_inactive(activity: Activity) -> bool:
    return str(activity.get("state")).lower() == "inactive"


def inner_lists(activity: Activity) -> Iterator[list[Activity]]:
    """The list of activities within a loop, or those of each branch."""
    settings = settings_of(activity)
    lists = [settings.get(name) for name in _NESTED_LISTS]
    lists += (case.get("activities") for case in settings.get("cases") or ())
    return filter(None, lists)


def own_settings(activity: Activity) -> dict[str, Any]:
    """An activity's settings, without the activities within it."""
    nested = (*_NESTED_LISTS, "cases")
    return {
        name: value
        for name, value in settings_of(activity).items()
        if name not in nested
    }


def all_activities(activities: Iterable[Activity]) -> Iterator[Activity]:
    """Yields these activities and all within their loops and branches, also inactive ones."""
    for activity in activities:
        yield activity
        for inner in inner_lists(activity):
            yield from all_activities(inner)


def dependencies_of(activity: Activity) -> list[tuple[str, list[str]]]:
    """Each activity that it follows, with the conditions of which one must hold.

    All is in lower case, as in `[("load", ["succeeded", "skipped"])]`.
    """
    dependencies = []
    for entry in activity.get("dependsOn") or ():
        name = str(entry.get("activity")).lower()
        conditions = [
            condition.lower() for condition in entry["dependencyConditions"]
        ]
        dependencies.append((name, conditions))
    return dependencies


def in_order(activities: Iterable[Activity]) -> list[Activity]:
    """Sorts activities so that each comes after those that it follows, and else as written.

    Raises ValueError for a cycle, or for a dependency that is not among them.
    """
    waiting = {activity["name"].lower(): activity for activity in activities}
    needs = {
        name: {earlier for earlier, _ in dependencies_of(activity)}
        for name, activity in waiting.items()
    }
    if missing := set().union(*needs.values()) - needs.keys():
        raise ValueError(
            f"An activity waits for '{min(missing)}', which is none beside it.",
        )
    ordered = []
    while waiting:
        ready = next(
            (name for name in waiting if needs[name].isdisjoint(waiting)),
            None,
        )
        if ready is None:
            raise ValueError("Its activities wait for each other.")
        ordered.append(waiting.pop(ready))
    return ordered


def callee_of(activity: Activity) -> tuple[str, Any] | None:
    """The type and the id of the item that an activity calls, if it calls one."""
    settings = settings_of(activity)
    match type_of(activity):
        case "tridentnotebook":
            return "Notebook", settings.get("notebookId")
        case "invokepipeline":
            return "DataPipeline", settings.get("pipelineId")
        case "executepipeline":
            return "DataPipeline", (settings.get("pipeline") or {}).get(
                "referenceName",
            )
    return None


def waits_for_child(activity: Activity) -> bool:
    """Whether an activity waits for the pipeline that it starts.

    The two types of activity that start one have different defaults.
    """
    default = type_of(activity) == "executepipeline"
    return bool(settings_of(activity).get("waitOnCompletion", default))


def scope_before_a_run(
    parameters: Mapping[str, Any],
    library_variables: Mapping[str, Any] = {},
) -> ExpressionScope:
    """A scope in which an expression has a value only if that is the same in every run."""
    known = {
        "parameters": dict(parameters),
        "libraryVariables": dict(library_variables),
    }
    return ExpressionScope(dict.fromkeys(_VARYING_MEMBERS, Opaque()) | known)


def constant(setting: Any, scope: ExpressionScope) -> Any:
    """A setting's value, or the run's day.

    Raises Computed if only a run can work it out.

    Example:
        constant("@pipeline().parameters.region", scope_before_a_run({"region": "eu"})) == "eu"
    """
    try:
        value = scope.evaluate(setting)
    except ExpressionError:
        raise Computed from None
    if isinstance(value, Opaque) and not isinstance(value, RunsDay):
        raise Computed
    return value


def text_with_gaps(setting: Any, scope: ExpressionScope, gap: str) -> str:
    """A setting as text, with `gap` in the place of each expression that only a run works out.

    Example:
        text_with_gaps("EXEC load '@{utcNow()}'", scope, "?") == "EXEC load '?'"
    """
    if isinstance(setting, dict) and is_wrapper(setting):
        setting = setting.get("value")
    if not isinstance(setting, str):
        return "" if setting is None else gap
    try:
        expression = parse(setting)
    except ExpressionError:
        return gap
    pieces = (
        expression.pieces if isinstance(expression, Template) else [expression]
    )

    texts = []
    for piece in pieces:
        try:
            value = scope.value_of(piece)
            texts.append(gap if isinstance(value, Opaque) else as_text(value))
        except ExpressionError:
            texts.append(gap)
    return "".join(texts)


def of_type(value: Any, declared: object) -> Any:
    """A parameter's value in the type that is declared for it.

    Raises ValueError if it has none.
    """
    if value is None or isinstance(value, Opaque):
        return value
    match str(declared).lower():
        case "int" | "integer":
            return to_int(value)
        case "float":
            return to_float(value)
        case "bool" | "boolean":
            return to_bool(value)
        case "string":
            return as_text(value)
        case "securestring":
            return as_text(
                value.get("value") if isinstance(value, dict) else value,
            )
        case "array" | "object":
            return to_json(value)
    return value


def split_argument(given: Any) -> tuple[Any, object]:
    """A notebook parameter's value and its declared type, which is None if it has none.

    Example:
        split_argument({"value": "7", "type": "int"}) == ("7", "int")
    """
    if (
        isinstance(given, dict)
        and str(given.get("type")).lower() != "expression"
    ):
        return given.get("value"), given.get("type")
    return given, None


def notebook_argument(given: Any, scope: ExpressionScope) -> Any:
    """The constant that an activity passes to a notebook, in the type that it declares."""
    setting, declared = split_argument(given)
    try:
        value = of_type(constant(setting, scope), declared)
    except (ValueError, TypeError):
        raise Computed from None
    if not isinstance(value, str | int | float | RunsDay):
        raise Computed
    return value


def connection_of(dataset: Mapping[str, Any]) -> tuple[str, Any, Any]:
    """The type of a dataset's store in lower case, its item's id, and its name."""
    link = (
        dataset.get("linkedService") or dataset.get("connectionSettings") or {}
    )
    properties = link.get("properties") or {}
    item_id = (properties.get("typeProperties") or {}).get("artifactId")
    return str(properties.get("type")).lower(), item_id, link.get("name")


def lakehouse_of(
    item_id: object,
    name: object,
    names: NameResolver,
) -> LakehouseFacts | None:
    """The lakehouse with this id, or else the one that has its connection's name."""
    if lakehouse := names.lakehouses.get(str(item_id).lower()):
        return lakehouse
    # An id that was made up for a lakehouse is not among the keys.
    for lakehouse in names.lakehouses.values():
        if lakehouse.id == item_id:
            return lakehouse
    return names.lakehouses.get(str(name).lower())


def datasets_of(activity: Activity) -> dict[str, Mapping[str, Any]]:
    """An activity's datasets, under "source" and "sink". That of a Delete is its source."""
    settings = settings_of(activity)
    sink = settings.get("sink") or settings.get("destination") or {}
    source = settings.get("datasetSettings")
    if not source:
        source = (settings.get("source") or {}).get("datasetSettings")
    datasets = {"source": source, "sink": sink.get("datasetSettings")}
    return {side: dataset for side, dataset in datasets.items() if dataset}


def place_of(
    dataset: Mapping[str, Any],
    names: NameResolver,
    scope: ExpressionScope,
) -> Location | None:
    """The table, file or folder of a lakehouse that a dataset names, if that is written out."""

    def text(setting: Any) -> str:
        value = constant(setting, scope)
        if not isinstance(value, str | None):
            raise Computed
        return (value or "").strip("/")

    kind, item_id, name = connection_of(dataset)
    settings = settings_of(dataset)
    location = settings.get("location") or {}
    if kind != "lakehouse":
        return None
    with suppress(Computed, SettingsError):
        lakehouse = lakehouse_of(text(item_id), text(name), names)
        if lakehouse is None:
            return None
        if table := text(settings.get("table")):
            schema = text(settings.get("schema")) or DEFAULT_SCHEMA
            named = names.table(["", lakehouse.name, schema, table])
            return replace(named, workspace=None)
        if location:
            folder = text(location.get("folderPath"))
            path = f"Files/{folder}" if folder else "Files"
            with suppress(Computed):  # then the folder stands for the file
                path = f"{path}/{text(location.get('fileName'))}".rstrip("/")
            return Location(lakehouse.name, path)
    return None
