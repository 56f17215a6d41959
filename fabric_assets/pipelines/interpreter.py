"""A pipeline's control flow: the order of its activities, loops, branches and child pipelines."""

import time
import uuid
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

from fabric_assets.engines.local.onelake.addresses import WORKSPACE_ID
from fabric_assets.errors import SettingsError
from fabric_assets.expressions.evaluation import ExpressionScope, is_wrapper
from fabric_assets.expressions.times import Moment
from fabric_assets.expressions.values import (
    ExpressionError,
    Missing,
    Opaque,
    as_text,
    key_in,
    kind_of,
)
from fabric_assets.notebook_source import redaction
from fabric_assets.notebook_source.folder import Item
from fabric_assets.pipelines.results import (
    ActivityFailed,
    ActivityRun,
    ActivityStatus,
    PipelineRun,
)
from fabric_assets.project import activities
from fabric_assets.project.activities import (
    Activity,
    of_type,
    settings_of,
    type_of,
)
from fabric_assets.project.manifest import Manifest, PipelineEntry
from fabric_assets.project.outside import ON_DATA, WITHOUT_EFFECT, why_outside
from fabric_assets.project.settings import Project, matches

_MOST_ITEMS = 100_000  # of a ForEach, as on Fabric
# Wait does not wait here, so time alone would never end an Until.
_MOST_UNTIL_TURNS = 1000
_DEEPEST = 40  # of child pipelines and containers
_LONGEST_ITEM_SHOWN = 80
_DEFAULT_TIMEOUT = "7.00:00:00"
_BLANK_VALUES: dict[str, Any] = {
    "String": "",
    "Boolean": False,
    "Integer": 0,
    "Array": [],
}


class ActivityWorker(Protocol):
    """Does what lies beyond control flow.

    `key` names an activity's place in the run.
    """

    def run_notebook(
        self,
        key: str,
        item: Item,
        arguments: dict[str, Any],
        time_limit: timedelta,
    ) -> dict[str, Any]: ...

    def run_on_data(
        self,
        key: str,
        kind: str,
        settings: dict[str, Any],
    ) -> dict[str, Any]: ...

    def show_start(self, title: str, depth: int) -> None:
        """Shows that a container, or a loop's turn, begins."""

    def show_end(self, run: ActivityRun) -> None: ...


@dataclass(frozen=True)
class _Frame:
    """The surroundings of a list of activities."""

    pipeline: PipelineEntry
    scope: ExpressionScope
    variables: dict[str, Any]
    ended: MutableMapping[str, Any]  # what `activity()` gives, by name
    return_value: dict[str, Any]
    key: str = ""
    depth: int = 0
    turns: tuple[str, ...] = ()

    def evaluate(self, setting: Any) -> Any:
        value = self.scope.evaluate(setting)
        _require_known(value)
        return value


class _FailedWithin(ActivityFailed):
    """A loop, branch or child pipeline failed, because of the activity `cause` in it."""

    def __init__(self, cause: ActivityRun, output: Any = None) -> None:
        message = f"Operation on target {cause.name} failed: {cause.error}"
        super().__init__(message, cause.error_code, output)
        self.cause = cause


@dataclass
class PipelineInterpreter:
    """Runs a pipeline's control flow here, and hands notebooks and data to its worker."""

    project: Project
    manifest: Manifest
    worker: ActivityWorker
    # The time that `utcNow()` gives, if it is to stand still.
    at: datetime | None = None
    _log: list[ActivityRun] = field(default_factory=list)
    _waited: timedelta = timedelta()  # by Wait activities, had they waited

    def run(
        self,
        pipeline: PipelineEntry,
        given: Mapping[str, Any],
    ) -> PipelineRun:
        """Runs a pipeline with these parameters, and returns what became of each activity.

        Raises SettingsError at anything that only Fabric can do, whatever handles Failed.
        """
        frame = self._frame_of(pipeline, given, caller=None)
        cause = self._run_list(pipeline.activities, frame)
        status: ActivityStatus = "Failed" if cause else "Succeeded"
        return PipelineRun(
            pipeline.name,
            status,
            self._log,
            frame.return_value,
            cause,
        )

    def _now(self) -> datetime:
        return self.at or datetime.now(UTC)

    def _frame_of(
        self,
        pipeline: PipelineEntry,
        given: Mapping[str, Any],
        caller: _Frame | None,
    ) -> _Frame:
        """The frame in which a pipeline starts: its parameters, variables and system values."""
        if pipeline.error:
            raise SettingsError(pipeline.error)
        parameters = pipeline.values(given)
        for name, about in pipeline.parameters.items():
            if (
                str(about.get("type")).lower() == "securestring"
                and parameters[name]
            ):
                redaction.remember(parameters[name])
        run_id = str(uuid.uuid4())
        caller_run_id = caller.scope.pipeline["RunId"] if caller else None
        facts = {
            "parameters": parameters,
            "libraryVariables": pipeline.library_variables(self.project.folder),
            "DataFactory": WORKSPACE_ID,
            "Pipeline": pipeline.logical_id or pipeline.name,
            "PipelineName": pipeline.name,
            "RunId": run_id,
            "GroupId": run_id,
            "TriggerId": run_id,
            "TriggerName": "Manual",
            "TriggerType": "PipelineActivity" if caller else "Manual",
            "TriggerTime": Moment.of(self._now()).written(),
            "TriggeredByPipelineName": caller.pipeline.name if caller else None,
            "TriggeredByPipelineRunId": caller_run_id,
        }
        variables = {}
        for name, about in (pipeline.properties.get("variables") or {}).items():
            default = about.get("defaultValue")
            blank = _BLANK_VALUES.get(str(about.get("type")).title())
            variables[name] = (
                blank
                if default in (None, "")
                else of_type(default, about.get("type"))
            )
        ended: dict[str, Any] = {}
        scope = ExpressionScope(facts, self._now, variables, ended)
        frame = _Frame(pipeline, scope, variables, ended, return_value={})
        if caller is None:
            return frame
        return replace(
            frame,
            key=caller.key,
            depth=caller.depth,
            turns=caller.turns,
        )

    def _run_list(
        self,
        listed: Sequence[Activity],
        frame: _Frame,
    ) -> ActivityRun | None:
        """Runs a list of activities, and returns the one that makes it a failure, if any."""
        if frame.depth > _DEEPEST:
            raise SettingsError(
                f"Pipelines and loops lie over {_DEEPEST} deep in each other.",
            )
        try:
            ordered = activities.in_order(listed)
        except ValueError as error:
            raise SettingsError(f"{frame.pipeline.name}: {error}") from None
        runs: dict[str, ActivityRun] = {}
        for activity in ordered:
            is_due = all(
                _holds(conditions, runs[earlier].status)
                for earlier, conditions in activities.dependencies_of(activity)
            )
            run = self._run_activity(activity, frame, is_due)
            runs[run.name.lower()] = run
            frame.ended[run.name] = _as_expressions_see(run)
            self._log.append(run)
            self.worker.show_end(run)
        return _deciding_failure(ordered, runs)

    def _run_activity(
        self,
        activity: Activity,
        frame: _Frame,
        is_due: bool,
    ) -> ActivityRun:
        """Runs one activity, unless it is not due, is inactive, or `local` stands in for it."""
        name = activity["name"]
        where = f"{frame.pipeline.name}/{name}"
        run = ActivityRun(
            frame.pipeline.name,
            name,
            str(activity.get("type")),
            "Succeeded",
        )
        run.depth = frame.depth
        run.turns = frame.turns
        local = self.project.config.local
        if not is_due:
            run.status = "Skipped"
        elif activities.is_inactive(activity):
            run.not_run = "it is inactive"
            run.status = activity.get("onInactiveMarkAs") or "Succeeded"
            if run.status == "Failed":
                run.error = "it is inactive, and counts as failed."
        elif local.stands_in_for(where):
            run.not_run = "`local` names it"
            run.output = local.output_of(where)
            if run.output is None:
                advice = f"It uses the output of {where}. Give that in `local.outputs`."
                run.output = Missing(advice)
        else:
            started = time.monotonic()
            try:
                self._run_with_retries(
                    activity,
                    replace(frame, key=f"{frame.key}/{name}"),
                    run,
                )
            except SettingsError as error:
                raise _stopped_at(error, run) from None
            run.seconds = time.monotonic() - started
        return run

    def _run_with_retries(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
    ) -> None:
        """Tries an activity as often as its policy allows, and puts the outcome in `run`."""
        tries_made = 0
        tries = 1  # until its policy has been worked out, which may fail
        while tries_made < tries:
            tries_made += 1
            try:
                policy = frame.evaluate(activity.get("policy") or {})
                tries = 1 + int(policy.get("retry") or 0)
                run.output = self._execute(
                    activity,
                    frame,
                    run,
                    _duration(policy.get("timeout")),
                )
            except ExpressionError as error:
                run.error = f"An expression has no value: {error}"
                run.error_code = "InvalidTemplate"
                break  # Fabric fails it before its first try
            except ActivityFailed as error:
                run.error = str(error)
                run.error_code = error.code
                run.output = error.output
                run.detail = error.detail
                run.cause = (
                    error.cause if isinstance(error, _FailedWithin) else None
                )
            else:
                run.error = None
                run.cause = None
                break
        run.status = "Succeeded" if run.error is None else "Failed"

    def _execute(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
        time_limit: timedelta,
    ) -> Any:
        """Makes one try of an activity, and returns its output."""
        kind = type_of(activity)
        settings = settings_of(activity)
        if reason := why_outside(activity):
            raise SettingsError(
                f"It {reason}. Name it in `local.skip`, or in `local.outputs`.",
            )
        if kind in WITHOUT_EFFECT:
            run.not_run = "it changes no table"
            if kind == "wait":
                seconds = _typed(
                    frame.evaluate(settings.get("waitTimeInSeconds")),
                    "int",
                )
                self._waited += timedelta(seconds=seconds or 0)
            return {}
        if kind in ON_DATA:
            run.input = frame.evaluate(dict(settings))
            return self.worker.run_on_data(frame.key, kind, run.input)
        if kind == "tridentnotebook":
            return self._notebook(activity, frame, run, time_limit)
        steps: dict[str, Callable[[Activity, _Frame, ActivityRun], Any]] = {
            "executepipeline": self._child_pipeline,
            "invokepipeline": self._child_pipeline,
            "foreach": self._for_each,
            "until": self._until,
            "ifcondition": self._if,
            "switch": self._switch,
            "filter": _filter,
            "setvariable": _set_variable,
            "appendvariable": _append_variable,
            "fail": _fail,
        }
        return steps[kind](activity, frame, run)

    def _callee(self, activity: Activity, frame: _Frame) -> Item:
        kind, written_id = activities.callee_of(activity) or ("", None)
        reference = as_text(frame.evaluate(written_id))
        if item := self.project.called_item(kind, reference):
            return item
        raise SettingsError(
            f"It calls {reference}, which is the id of no item in the folder. Say which"
            f" is meant, as `items: {{{reference}: <its name>}}`.",
        )

    def _notebook(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
        time_limit: timedelta,
    ) -> Any:
        item = self._callee(activity, frame)
        if matches(item.name, self.project.config.exclude):
            run.not_run = "`exclude` names its notebook"
            return Missing(
                f"It uses the output of {item.name}, which `exclude` names.",
            )
        arguments = {}
        for name, given in (
            settings_of(activity).get("parameters") or {}
        ).items():
            setting, declared = activities.split_argument(given)
            arguments[name.strip()] = _typed(frame.evaluate(setting), declared)
        run.input = {"notebook": item.name, "parameters": arguments}
        return self.worker.run_notebook(frame.key, item, arguments, time_limit)

    def _child_pipeline(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
    ) -> Any:
        """Runs a child pipeline. Its failure and its return value count only if it is awaited."""
        item = self._callee(activity, frame)
        child = self.manifest.pipeline_at[self.project.folder.path_of(item)]
        given = frame.evaluate(settings_of(activity).get("parameters") or {})
        run.input = {"pipeline": child.name, "parameters": given}
        try:
            inner = self._frame_of(child, given, frame)
        except ValueError as error:
            raise ActivityFailed(str(error)) from None
        self.worker.show_start(run.name, frame.depth)
        cause = self._run_list(
            child.activities,
            replace(inner, depth=frame.depth + 1),
        )
        output = {
            "pipelineName": child.name,
            "pipelineRunId": inner.scope.pipeline["RunId"],
        }
        if not activities.waits_for_child(activity):
            return output
        if cause:
            raise _FailedWithin(cause, output)
        returned = {"pipelineReturnValue": inner.return_value}
        return (
            output
            | returned
            | {"properties": {"returnValue": inner.return_value}}
        )

    def _for_each(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
    ) -> Any:
        """Runs a ForEach, item by item. A turn that fails does not stop the others."""
        settings = settings_of(activity)
        items = _needing(
            "Array",
            frame.evaluate(settings.get("items")),
            "items",
        )
        if len(items) > _MOST_ITEMS:
            raise ActivityFailed(f"It has over {_MOST_ITEMS:,} items.")
        run.input = {"items": items}
        causes = []
        for number, item in enumerate(items, 1):
            shown = redaction.without_secrets(as_text(item))
            if len(shown) > _LONGEST_ITEM_SHOWN:
                shown = f"{shown[:_LONGEST_ITEM_SHOWN]}..."
            turn = f"item {number} of {len(items)}, {shown}"
            ended = ChainMap[str, Any]({}, frame.ended)
            scope = replace(frame.scope, item=item, activities=ended)
            inner = replace(
                frame,
                scope=scope,
                ended=ended,
                key=f"{frame.key}[{number}]",
            )
            causes.append(
                self._turn(run, turn, settings.get("activities") or [], inner),
            )
        if cause := next(filter(None, causes), None):
            raise _FailedWithin(cause)
        return {}

    def _turn(
        self,
        loop: ActivityRun,
        turn: str,
        listed: Sequence[Activity],
        frame: _Frame,
    ) -> ActivityRun | None:
        self.worker.show_start(f"{loop.name}, {turn}", frame.depth)
        inner = replace(
            frame,
            depth=frame.depth + 1,
            turns=(*frame.turns, turn),
        )
        return self._run_list(listed, inner)

    def _until(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
    ) -> Any:
        """Runs an Until. A failure within does not end it, and it fails if its last turn did."""
        settings = settings_of(activity)
        time_limit = _duration(frame.evaluate(settings.get("timeout")))
        started = time.monotonic()
        waited_before = self._waited
        for number in range(1, _MOST_UNTIL_TURNS + 1):
            inner = replace(frame, key=f"{frame.key}[{number}]")
            cause = self._turn(
                run,
                f"turn {number}",
                settings.get("activities") or [],
                inner,
            )
            if _condition(frame, settings, "expression"):
                if cause:
                    raise _FailedWithin(cause)
                return {}
            elapsed = timedelta(seconds=time.monotonic() - started)
            would_have_waited = self._waited - waited_before
            if elapsed + would_have_waited >= time_limit:
                raise ActivityFailed(
                    f"It passed its time limit of {time_limit}.",
                    "Timeout",
                )
        raise SettingsError(
            f"It has not ended after {_MOST_UNTIL_TURNS:,} turns.",
        )

    def _if(self, activity: Activity, frame: _Frame, run: ActivityRun) -> Any:
        settings = settings_of(activity)
        holds = _condition(frame, settings, "expression")
        run.input = {"expression": holds}
        branch = settings.get(
            "ifTrueActivities" if holds else "ifFalseActivities",
        )
        return self._branch(run, as_text(holds).lower(), branch or [], frame)

    def _switch(
        self,
        activity: Activity,
        frame: _Frame,
        run: ActivityRun,
    ) -> Any:
        settings = settings_of(activity)
        value = frame.evaluate(settings.get("on"))
        if kind_of(value) not in ("String", "Integer"):
            raise ExpressionError(
                f"`on` must be a String, and is {kind_of(value)}",
            )
        run.input = {"on": value}
        for case in settings.get("cases") or ():
            if as_text(case.get("value")) == as_text(value):
                return self._branch(
                    run,
                    as_text(value),
                    case.get("activities") or [],
                    frame,
                )
        return self._branch(
            run,
            "default",
            settings.get("defaultActivities") or [],
            frame,
        )

    def _branch(
        self,
        run: ActivityRun,
        name: str,
        listed: Sequence[Activity],
        frame: _Frame,
    ) -> Any:
        if listed:
            self.worker.show_start(f"{run.name}, {name}", frame.depth)
        if cause := self._run_list(
            listed,
            replace(frame, depth=frame.depth + 1),
        ):
            raise _FailedWithin(cause)
        return {}


def _filter(activity: Activity, frame: _Frame, run: ActivityRun) -> Any:
    settings = settings_of(activity)
    items = _needing("Array", frame.evaluate(settings.get("items")), "items")
    run.input = {"items": items}

    def is_kept(item: Any) -> bool:
        of_item = replace(frame, scope=replace(frame.scope, item=item))
        return _condition(of_item, settings, "condition")

    kept = list(filter(is_kept, items))
    return {
        "ItemsCount": len(items),
        "FilteredItemsCount": len(kept),
        "Value": kept,
    }


def _set_variable(activity: Activity, frame: _Frame, run: ActivityRun) -> Any:
    """Runs a SetVariable, which sets a variable or else the pipeline's return value."""
    settings = settings_of(activity)
    written = settings.get("value")
    if settings.get("setSystemVariable"):
        for entry in written or ():
            content = frame.evaluate(entry["value"].get("content"))
            frame.return_value[entry["key"]] = _returned(
                content,
                entry["value"].get("type"),
            )
        run.input = dict(frame.return_value)
        return {"name": "pipelineReturnValue", "value": run.input}

    name = _variable(frame, settings)
    declared = str(
        frame.pipeline.properties["variables"][name].get("type"),
    ).title()
    value = frame.evaluate(written)
    is_wrapped = isinstance(written, dict) and is_wrapper(written)
    is_computed = is_wrapped or value != written
    if not is_computed:  # the editor writes any constant as text
        value = _typed(value, declared)
    if value is not None:
        _needing(declared, value, f"the variable {name}")
    frame.variables[name] = value
    run.input = {"variableName": name, "value": value}
    return {"name": name, "value": value}


def _returned(content: Any, declared: object) -> Any:
    """Converts one of a pipeline's return values to its declared type.

    The editor writes each member of an array or an object with a type of its own.
    """
    if not isinstance(content, list):
        return _typed(content, declared)
    kind = str(declared).lower()
    are_typed_items = all(
        isinstance(item, dict) and "type" in item for item in content
    )
    if kind == "array" and are_typed_items:
        return [
            _returned(item.get("content"), item["type"]) for item in content
        ]
    if kind == "object" and not are_typed_items:
        members = {}
        for entry in content:
            value = entry["value"]
            members[entry["key"]] = _returned(
                value.get("content"),
                value["type"],
            )
        return members
    return _typed(content, declared)


def _append_variable(
    activity: Activity,
    frame: _Frame,
    run: ActivityRun,
) -> Any:
    settings = settings_of(activity)
    name = _variable(frame, settings)
    value = frame.evaluate(settings.get("value"))
    frame.variables[name] = [
        *_needing("Array", frame.variables[name], name),
        value,
    ]
    run.input = {"variableName": name, "value": value}
    return {}


def _fail(activity: Activity, frame: _Frame, run: ActivityRun) -> Any:
    run.input = frame.evaluate(dict(settings_of(activity)))
    raise ActivityFailed(
        as_text(run.input.get("message")),
        as_text(run.input.get("errorCode")),
    )


def _variable(frame: _Frame, settings: Mapping[str, Any]) -> str:
    name = key_in(frame.variables, str(settings.get("variableName")))
    if name is None:
        raise SettingsError(
            f"The pipeline has no variable {settings.get('variableName')}.",
        )
    return name


def _needing(kind: str, value: Any, what: str) -> Any:
    """Returns the value, or raises if it is not of this type."""
    if kind_of(value) != kind:
        raise ExpressionError(
            f"{what} must be of type {kind}, and is {kind_of(value)}",
        )
    return value


def _condition(frame: _Frame, settings: Mapping[str, Any], name: str) -> bool:
    """The value of the setting `name`, which must be a Boolean."""
    return bool(_needing("Boolean", frame.evaluate(settings.get(name)), name))


def _typed(value: Any, declared: object) -> Any:
    try:
        return of_type(value, declared)
    except (ValueError, TypeError):
        raise ExpressionError(
            f"a value of type {kind_of(value)} is no {declared}",
        ) from None


def _require_known(value: Any) -> None:
    """Raises if a value, or anything in it, is one that this machine does not have."""
    if isinstance(value, Opaque):
        raise value.error()
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _require_known(item)


def _duration(text: object) -> timedelta:
    """Parses a timeout, written as `d.hh:mm:ss`, where the days may be left out."""
    try:
        first, minutes, seconds = str(text or _DEFAULT_TIMEOUT).split(":")
        days, _, hours = first.rpartition(".")
        return timedelta(
            days=int(days or 0),
            hours=int(hours),
            minutes=int(minutes),
            seconds=float(seconds),
        )
    except (ValueError, OverflowError):
        raise SettingsError(
            f"Its timeout {text} is not of the form d.hh:mm:ss.",
        ) from None


def _holds(conditions: list[str], status: ActivityStatus) -> bool:
    """Whether an earlier activity's status meets one of a dependency's conditions."""
    if status.lower() in conditions:
        return True
    return "completed" in conditions and status != "Skipped"


def _deciding_failure(
    listed: Sequence[Activity],
    runs: Mapping[str, ActivityRun],
) -> ActivityRun | None:
    """The failed activity that makes a whole list fail, by Fabric's rule, if there is one.

    The rule looks at the activities that nothing follows, and in the place of one that
    was skipped at those before it. So a failure with only a handler after it does not
    count.
    """
    before = {}
    for activity in listed:
        dependencies = activities.dependencies_of(activity)
        before[activity["name"].lower()] = [
            earlier for earlier, _ in dependencies
        ]
    followed = {earlier for names in before.values() for earlier in names}
    deciding = before.keys() - followed
    for name in reversed(before):  # each comes after those that it follows
        if name in deciding and runs[name].status == "Skipped":
            deciding.update(before[name])
    for name in before:
        if name in deciding and runs[name].status == "Failed":
            return runs[name]
    return None


def _as_expressions_see(run: ActivityRun) -> dict[str, Any]:
    """What `activity('name')` gives for an activity that has ended."""
    error = None
    if run.error is not None:
        error = {
            "errorCode": run.error_code,
            "message": run.error,
            "target": run.name,
        }
        error["failureType"] = "UserError"
    return {
        "ActivityName": run.name,
        "Status": run.status,
        "Output": run.output,
        "Error": error,
        "Duration": round(run.seconds),
    }


class _Stopped(SettingsError):
    """An error that stops the run, and whose message names the activity already."""


def _stopped_at(error: SettingsError, run: ActivityRun) -> SettingsError:
    if isinstance(error, _Stopped):
        return error
    turns = f" ({'; '.join(run.turns)})" if run.turns else ""
    return _Stopped(
        f"{run.pipeline}/{run.name}{turns} stopped the run. {error}",
        detail=error.detail,
    )
