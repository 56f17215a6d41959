"""Looks into a Data Pipeline's activities, which are kept as Fabric wrote them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fabric_assets.lakehouse.names import DEFAULT_SCHEMA, Names, Place

Activity = Mapping[str, Any]

_NESTED_LISTS = ("activities", "ifTrueActivities", "ifFalseActivities", "defaultActivities")
_PARAMETER = re.compile(r"(?i)@\s*pipeline\(\)\.parameters\.(\w+)\s*")
_PARAMETER_AS_TEXT = re.compile(r"(?i)@\{\s*pipeline\(\)\.parameters\.(\w+)\s*\}")


class Computed(Exception):
    """A value is an expression, which only a run works out."""


class RunsDay:
    """Stands for the value of a pipeline's `day_parameter`."""


def settings_of(activity: Activity) -> Mapping[str, Any]:
    return activity.get("typeProperties") or {}


def type_of(activity: Activity) -> str:
    """In lower case, since files differ in that."""
    return str(activity.get("type")).lower()


def is_inactive(activity: Activity) -> bool:
    return str(activity.get("state")).lower() == "inactive"


def all_activities(activities: Iterable[Activity]) -> Iterator[Activity]:
    """These, and those in their loops and branches. Inactive ones are included."""
    for activity in activities:
        yield activity
        settings = settings_of(activity)
        for name in _NESTED_LISTS:
            yield from all_activities(settings.get(name) or ())
        for case in settings.get("cases") or ():
            yield from all_activities(case.get("activities") or ())


def callee_of(activity: Activity) -> tuple[str, Any] | None:
    """The type and the id of the item that an activity calls, if it calls one."""
    settings = settings_of(activity)
    match type_of(activity):
        case "tridentnotebook":
            return "Notebook", settings.get("notebookId")
        case "invokepipeline":
            return "DataPipeline", settings.get("pipelineId")
        case "executepipeline":
            return "DataPipeline", (settings.get("pipeline") or {}).get("referenceName")
    return None


def waits_for_child(activity: Activity) -> bool:
    """The two activities that call a pipeline have different defaults."""
    default = type_of(activity) == "executepipeline"
    return bool(settings_of(activity).get("waitOnCompletion", default))


def constant(value: Any, parameters: Mapping[str, Any]) -> Any:
    """A value that is written out, or that just names one of the pipeline's `parameters`.

    Raises Computed for any other expression.

    Example:
        constant({"value": "@pipeline().parameters.region"}, {"region": "eu"}) == "eu"
    """
    while isinstance(value, dict) and value.keys() <= {"value", "type"}:
        value = value.get("value")
    if not isinstance(value, str) or not re.search(r"^@|@\{", value):
        return value
    named = _PARAMETER.fullmatch(value) or _PARAMETER_AS_TEXT.fullmatch(value)
    if not named or named[1] not in parameters:
        raise Computed(value)
    given = parameters[named[1]]
    if named.re is _PARAMETER_AS_TEXT and not isinstance(given, str | RunsDay):
        raise Computed(value)
    return given


def notebook_argument(given: Any, parameters: Mapping[str, Any]) -> Any:
    """The constant that an activity passes to a notebook, in the type that it declares."""
    value = constant(given, parameters)
    if isinstance(value, RunsDay):
        return value
    if not isinstance(value, str | int | float):
        raise Computed(str(value))
    declared = str(given.get("type")).lower() if isinstance(given, dict) else ""
    try:
        match declared:
            case "int":
                return int(value)
            case "float":
                return float(value)
            case "bool":
                return str(value).lower() == "true"
            case "string":
                return str(value)
    except ValueError:
        raise Computed(str(value)) from None
    return value


def copy_destination(
    activity: Activity, names: Names, parameters: Mapping[str, Any]
) -> Place | None:
    """The table or folder of a lakehouse that a Copy fills, if that is written out."""
    dataset = (settings_of(activity).get("sink") or {}).get("datasetSettings") or {}
    link = dataset.get("linkedService") or dataset.get("connectionSettings") or {}
    guid = ((link.get("properties") or {}).get("typeProperties") or {}).get("artifactId")
    candidates = (names.lakehouses.get(str(name).lower()) for name in (guid, link.get("name")))
    lakehouse = next(filter(None, candidates), None)
    if lakehouse is None:
        return None
    settings = settings_of(dataset)
    try:
        table = constant(settings.get("table"), parameters)
        schema = constant(settings.get("schema"), parameters)
        folder = constant((settings.get("location") or {}).get("folderPath"), parameters)
    except Computed:
        return None
    if dataset.get("type") == "LakehouseTable" and table:
        return names.table(["", lakehouse.name, schema or DEFAULT_SCHEMA, table])
    return Place(lakehouse.name, f"Files/{folder.strip('/')}") if folder else None
