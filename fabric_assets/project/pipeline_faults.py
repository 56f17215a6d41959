"""What is wrong with a pipeline as it is written, so that Fabric would refuse to run it."""

from collections.abc import Iterator
from typing import Any

from fabric_assets.expressions.evaluation import check_call
from fabric_assets.expressions.syntax import (
    FunctionCall,
    Literal,
    Member,
    Node,
    nodes_in,
    parse,
)
from fabric_assets.expressions.values import ExpressionError, key_in
from fabric_assets.project import activities
from fabric_assets.project.activities import Activity
from fabric_assets.project.manifest import Manifest, PipelineEntry
from fabric_assets.project.settings import LocalConfig, names_activity, unknown


def check_local_names(local: LocalConfig, manifest: Manifest) -> None:
    """Raises for a name in `local.skip` or `local.outputs` that fits no activity.

    A misspelt name would let an activity run that the user meant to skip.
    """
    known = [
        f"{pipeline.name}/{activity['name']}"
        for pipeline in manifest.pipelines
        for activity in activities.all_activities(pipeline.activities)
    ]
    for pattern in (*local.skip, *local.outputs):
        if not any(names_activity(pattern, name) for name in known):
            plain_names = (name.partition("/")[2] for name in known)
            raise unknown("activity", pattern, [*known, *plain_names])


def faults_of(pipeline: PipelineEntry, activity: Activity) -> Iterator[str]:
    """Yields each fault of one activity's own settings, as the end of a sentence about it."""
    settings = activities.own_settings(activity)
    kind = activities.type_of(activity)
    variable = str(settings.get("variableName"))
    is_setting = kind in ("setvariable", "appendvariable")
    is_own_variable = is_setting and not settings.get("setSystemVariable")
    declared = pipeline.properties.get("variables") or {}
    if is_own_variable and key_in(declared, variable) is None:
        yield f"sets the variable '{variable}', which the pipeline does not declare"
    for name, text in _texts(settings):
        try:
            for node in nodes_in(parse(text)):
                yield from _missing_references(pipeline, node)
                if kind == "setvariable" and node == _reading(variable):
                    yield f"reads the variable '{variable}' that it sets"
        except ExpressionError as error:
            yield f"has an expression in {name} that does not parse: {error}"


def _reading(variable: str) -> Node:
    return FunctionCall("variables", (Literal(variable),))


def _texts(setting: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text within a setting, with the name of the setting that it is."""
    if isinstance(setting, str):
        yield name, setting
    elif isinstance(setting, dict):
        for key, value in setting.items():
            yield from _texts(value, name if key == "value" and name else key)
    elif isinstance(setting, list):
        for item in setting:
            yield from _texts(item, name)


def _missing_references(pipeline: PipelineEntry, node: Node) -> Iterator[str]:
    """Yields a fault if a node names an activity, variable or parameter that is not there."""
    if isinstance(node, FunctionCall):
        check_call(node)
    match node:
        case FunctionCall(function, (Literal(str(name)),)) if (
            function.lower() == "activity"
        ):
            kind = "activity"
            known: Any = {
                activity["name"]: 1
                for activity in activities.all_activities(pipeline.activities)
            }
        case FunctionCall(function, (Literal(str(name)),)) if (
            function.lower() == "variables"
        ):
            kind = "variable"
            known = pipeline.properties.get("variables")
        case Member(
            Member(FunctionCall("pipeline"), Literal("parameters")),
            Literal(str(name)),
            False,
        ):
            kind = "parameter"
            known = pipeline.parameters
        case _:
            return
    if key_in(known or {}, name) is None:
        yield f"uses the {kind} '{name}', which the pipeline does not have"
