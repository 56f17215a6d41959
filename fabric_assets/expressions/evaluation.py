"""Works out an expression's value, within a run of a pipeline."""

import inspect
import math
import random
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin

from fabric_assets.expressions.functions import FUNCTIONS, LONGEST_TEXT
from fabric_assets.expressions.syntax import (
    FunctionCall,
    Literal,
    Member,
    Node,
    Template,
    parse,
)
from fabric_assets.expressions.times import Moment
from fabric_assets.expressions.values import (
    LONGEST_VALUE_SHOWN,
    ExpressionError,
    Opaque,
    as_text,
    key_in,
    kind_of,
)

_LARGEST_INTEGER = 2**63 - 1
_NO_ITEM = object()
# Each of these works out only those of its arguments that it needs. By its number of
# them.
_CHOOSING = {"if": 3, "and": 2, "or": 2}
_MEMBERS_SHOWN = 12


@dataclass(frozen=True)
class ExpressionScope:
    """What an expression can see.

    Example:
        scope = ExpressionScope({"parameters": {"n": 7}})
        scope.evaluate("@add(pipeline().parameters.n, 1)") == 8
    """

    pipeline: Mapping[str, Any] = field(default_factory=dict)
    # None before a run, when nothing that varies is known.
    now: Callable[[], datetime] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    # Those that have ended.
    activities: Mapping[str, Any] = field(default_factory=dict)
    item: Any = _NO_ITEM

    def evaluate(self, setting: Any) -> Any:
        """A setting with each expression in it replaced by its value, however deep it lies."""
        if isinstance(setting, str):
            return self.value_of(parse(setting))
        if isinstance(setting, list):
            return [self.evaluate(item) for item in setting]
        if not isinstance(setting, dict):
            return setting
        if is_wrapper(setting):
            return self.evaluate(setting.get("value"))
        return {name: self.evaluate(value) for name, value in setting.items()}

    def value_of(self, node: Node) -> Any:
        match node:
            case Literal(value):
                return value
            case Template(pieces):
                values = [self.value_of(piece) for piece in pieces]
                if len(values) == 1 and isinstance(values[0], Opaque):
                    return values[0]
                return "".join(map(as_text, values))
            case Member(owner, key, is_null_safe):
                return _member(
                    self._known(owner),
                    self._known(key),
                    is_null_safe,
                )
            case FunctionCall(name, arguments):
                check_call(node)
                if name.lower() in _CHOOSING:
                    return self._chosen(name.lower(), arguments)
                return self._call(
                    name,
                    [self._known(argument) for argument in arguments],
                )

    def _known(self, node: Node) -> Any:
        """A node's value. Raises if it is one that is not known."""
        value = self.value_of(node)
        if isinstance(value, Opaque):
            raise value.error()
        return value

    def _chosen(self, name: str, arguments: tuple[Node, ...]) -> Any:
        """Works out `if`, `and` or `or`, and only those of its arguments that it needs."""

        def condition(node: Node) -> bool:
            value = self._known(node)
            if not isinstance(value, bool):
                raise ExpressionError(
                    f"{name}() needs a Boolean, and got {kind_of(value)}",
                )
            return value

        if name == "if":
            test, if_true, if_false = arguments
            return self.value_of(if_true if condition(test) else if_false)
        if name == "and":
            return all(map(condition, arguments))
        return any(map(condition, arguments))

    def _call(self, name: str, values: list[Any]) -> Any:
        own = _OF_A_RUN.get(name.lower())
        function = own or FUNCTIONS[name.lower()]
        if own:
            values = [self, *values]
        try:
            _check_types(function, values)
            return _within_limits(function(*values))
        except (
            ValueError,
            TypeError,
            ArithmeticError,
            SyntaxError,
            RecursionError,
        ) as error:
            raise ExpressionError(f"{name}(): {error}") from None

    def time(self) -> Moment:
        """The run's present time. Raises before a run."""
        if self.now is None:
            raise Opaque().error()
        return Moment.of(self.now())


def is_wrapper(setting: Mapping[str, Any]) -> bool:
    """Whether it is `{"value": ..., "type": "Expression"}`."""
    is_expression = str(setting.get("type")).lower() == "expression"
    return is_expression and setting.keys() <= {"type", "value"}


def _member(owner: Any, key: Any, is_null_safe: bool) -> Any:
    """The value of `owner.key` or `owner[key]`. If it has none, `?.` gives null."""
    if isinstance(owner, Mapping) and isinstance(key, str):
        name = key_in(owner, key)
        if name is not None:
            return owner[name]
    elif (
        isinstance(owner, list)
        and kind_of(key) == "Integer"
        and 0 <= key < len(owner)
    ):
        return owner[key]
    if is_null_safe:
        return None
    fault = (
        f"{kind_of(owner)} has no member {as_text(key)[:LONGEST_VALUE_SHOWN]!r}"
    )
    members = (
        ", ".join(list(owner)[:_MEMBERS_SHOWN])
        if isinstance(owner, Mapping)
        else ""
    )
    raise ExpressionError(f"{fault}. It has: {members}" if members else fault)


def _named(kind: str, things: Mapping[str, Any], name: str) -> Any:
    key = key_in(things, name)
    if key is None:
        raise ExpressionError(f"there is no {kind} '{name}' here")
    return things[key]


def _activity(scope: ExpressionScope, name: str) -> Any:
    return _named("ended activity", scope.activities, name)


def _variables(scope: ExpressionScope, name: str) -> Any:
    return _named("variable", scope.variables, name)


def _item(scope: ExpressionScope) -> Any:
    if scope.item is _NO_ITEM:
        raise ExpressionError("there is no item outside a ForEach or a Filter")
    return scope.item


def _utc_now(scope: ExpressionScope, form: str = "o") -> str:
    return scope.time().written(form)


def _future_time(
    scope: ExpressionScope,
    count: int,
    unit: str,
    form: str = "o",
) -> str:
    return scope.time().plus(count, unit).written(form)


def _past_time(
    scope: ExpressionScope,
    count: int,
    unit: str,
    form: str = "o",
) -> str:
    return scope.time().plus(-count, unit).written(form)


def _guid(scope: ExpressionScope, form: str = "D") -> str:
    scope.time()  # raises before a run
    value = uuid.uuid4()
    forms = {
        "N": value.hex,
        "D": str(value),
        "B": f"{{{value}}}",
        "P": f"({value})",
    }
    return str(_named("format", forms, form))


def _rand(scope: ExpressionScope, least: int, limit: int) -> int:
    scope.time()  # raises before a run
    return random.randrange(least, limit)


_OF_A_RUN: dict[str, Callable[..., Any]] = {
    "pipeline": lambda scope: scope.pipeline,
    "activity": _activity,
    "variables": _variables,
    "item": _item,
    "utcnow": _utc_now,
    "getfuturetime": _future_time,
    "getpasttime": _past_time,
    "guid": _guid,
    "rand": _rand,
}

_signature = cache(inspect.signature)


def check_call(call: FunctionCall) -> None:
    """Raises for an unknown function, or a wrong number of arguments."""
    name = call.name.lower()
    count = len(call.arguments)
    if name in _CHOOSING:
        fits = count == _CHOOSING[name] or (
            name != "if" and count > _CHOOSING[name]
        )
    elif function := _OF_A_RUN.get(name) or FUNCTIONS.get(name):
        # A function of the run takes the scope first.
        python_count = count + 1 if name in _OF_A_RUN else count
        try:
            _signature(function).bind(*[None] * python_count)
            fits = True
        except TypeError:
            fits = False
    else:
        raise ExpressionError(f"there is no function {call.name}")
    if not fits:
        raise ExpressionError(
            f"{call.name}() does not take {count} argument(s)",
        )


def _check_types(function: Callable[..., Any], values: list[Any]) -> None:
    """Raises if an argument is not of a type that the function's annotation allows."""
    signature = _signature(function)
    for name, given in signature.bind(*values).arguments.items():
        parameter = signature.parameters[name]
        if parameter.annotation in (Any, ExpressionScope, parameter.empty):
            continue
        is_union = isinstance(parameter.annotation, UnionType)
        options = (
            get_args(parameter.annotation)
            if is_union
            else [parameter.annotation]
        )
        kinds = [get_origin(option) or option for option in options]
        arguments = (
            given if parameter.kind is parameter.VAR_POSITIONAL else [given]
        )
        for value in arguments:
            if type(value) not in kinds:
                wanted = " or ".join(kind_of(kind()) for kind in kinds)
                raise ExpressionError(
                    f"it needs {wanted}, and got {kind_of(value)}",
                )


def _within_limits(value: Any) -> Any:
    """Returns a function's result, or raises if it is too large for the language."""
    is_too_large = isinstance(value, int) and abs(value) > _LARGEST_INTEGER
    if is_too_large or (isinstance(value, float) and not math.isfinite(value)):
        raise ExpressionError("its result is out of range")
    if isinstance(value, str | list) and len(value) > LONGEST_TEXT:
        raise ExpressionError("its result is too long")
    return value
