"""The language's functions that need nothing but their arguments.

Each one's annotations say which types it takes, and a call is checked against them.
"""

import base64
import json
import math
import re
from collections.abc import Callable
from functools import partial, reduce
from operator import ge, gt, le, lt
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes
from xml.etree import ElementTree

from fabric_assets.expressions.times import Moment
from fabric_assets.expressions.values import (
    LONGEST_VALUE_SHOWN,
    ExpressionError,
    as_text,
    key_in,
    kind_of,
)

Number = int | float
Items = list[Any]
Members = dict[str, Any]

_LONGEST_RANGE = 100_000
LONGEST_TEXT = 10_000_000


def concat(first: Any, *others: Any) -> str | Items:
    values = [first, *others]
    if all(isinstance(value, list) for value in values):
        return [item for value in values for item in value]
    return "".join(map(as_text, values))


def replace(text: str, old: str, new: str) -> str:
    if not old:
        raise ExpressionError("the text to replace is empty")
    if text.count(old) * len(new) > LONGEST_TEXT:
        raise ExpressionError("its result is too long")
    return text.replace(old, new)


def split(text: str, delimiter: str) -> Items:
    return text.split(delimiter) if delimiter else [text]


def substring(text: str, start: int, length: int | None = None) -> str:
    length = len(text) - start if length is None else length
    if start < 0 or length < 0 or start + length > len(text):
        raise ExpressionError(
            f"{length} characters from {start} are not within {len(text)}",
        )
    return text[start : start + length]


def _of_text(change: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wraps a function so that its annotation demands text, which a call is checked against."""

    def function(text: str) -> Any:
        return change(text)

    return function


def _search(find: Callable[[str, str], Any]) -> Callable[[str, str], Any]:
    """Makes a function that searches one text for another, whatever their case."""

    def function(text: str, wanted: str) -> Any:
        return find(text.lower(), wanted.lower())

    return function


def contains(collection: str | Items | Members, value: Any) -> bool:
    if isinstance(collection, list):
        return any(equals(item, value) for item in collection)
    if isinstance(collection, dict):
        return key_in(collection, as_text(value)) is not None
    return as_text(value) in collection


def empty(collection: str | Items | Members | None) -> bool:
    return not collection


def first(collection: str | Items) -> Any:
    return collection[0] if collection else None


def last(collection: str | Items) -> Any:
    return collection[-1] if collection else None


def length(collection: str | Items) -> int:
    return len(collection)


def join(items: Items, delimiter: str) -> str:
    if len(items) * len(delimiter) > LONGEST_TEXT:
        raise ExpressionError("its result is too long")
    return delimiter.join(map(as_text, items))


def skip(collection: str | Items, count: int) -> str | Items:
    return collection[max(count, 0) :]


def take(collection: str | Items, count: int) -> str | Items:
    return collection[: max(count, 0)]


def _identity(item: Any) -> str:
    """A text that is equal for equal items, also where they cannot be hashed."""
    return json.dumps(item, sort_keys=True)


def union(one: Items | Members, *others: Items | Members) -> Items | Members:
    if isinstance(one, dict):
        return reduce(dict.__or__, others, one)  # type: ignore[arg-type]
    distinct = {
        _identity(item): item for items in (one, *others) for item in items
    }
    return list(distinct.values())


def intersection(
    one: Items | Members,
    *others: Items | Members,
) -> Items | Members:
    if isinstance(one, dict):
        members = {}
        for name, value in one.items():
            if all((name, value) in dict(other).items() for other in others):
                members[name] = value
        return members
    shared = set(map(_identity, one))
    for items in others:
        shared.intersection_update(map(_identity, items))
    return [item for item in union(one) if _identity(item) in shared]


def equals(one: Any, other: Any) -> bool:
    return bool(one == other)


def negation(value: bool) -> bool:
    return not value


def _comparison(holds: Callable[[Any, Any], Any]) -> Callable[[Any, Any], bool]:
    def function(one: Number | str, other: Number | str) -> bool:
        if isinstance(one, str) != isinstance(other, str):
            raise ExpressionError(
                f"a {kind_of(one)} cannot be compared with a {kind_of(other)}",
            )
        return bool(holds(one, other))

    return function


def coalesce(value: Any, *others: Any) -> Any:
    return next(
        (candidate for candidate in (value, *others) if candidate is not None),
        None,
    )


def to_bool(value: bool | Number | str) -> bool:
    if not isinstance(value, str):
        return bool(value)
    word = value.strip().lower()
    if word not in ("true", "false"):
        raise ExpressionError("the text is neither true nor false")
    return word == "true"


def to_int(value: bool | Number | str) -> int:
    text = as_text(value)
    is_whole = re.fullmatch(r"\s*[-+]?\d+(\.0*)?\s*", text)
    if not (is_whole or isinstance(value, bool)):
        raise ExpressionError(
            f"'{text[:LONGEST_VALUE_SHOWN]}' is not a whole number",
        )
    return int(value.partition(".")[0] if isinstance(value, str) else value)


def to_float(value: Number | str) -> float:
    return float(value.replace(",", "") if isinstance(value, str) else value)


def to_json(value: Any) -> Any:
    """Parses text as JSON. Like Fabric, it takes single quotes too."""
    if value is None:
        return {}
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        import json5

        return json5.loads(value)


def _bits(content: bytes) -> str:
    return "".join(f"{byte:08b}" for byte in content)


def _from_data_uri(uri: str) -> bytes:
    kind, _, content = uri.partition(",")
    if not kind.startswith("data:"):
        raise ExpressionError("the text is not a data URI")
    return (
        base64.b64decode(content)
        if kind.endswith(";base64")
        else unquote_to_bytes(content)
    )


def to_base64(value: Any) -> str:
    return base64.b64encode(as_text(value).encode()).decode()


def to_xml(value: str | Members) -> str:
    """Checks XML text, or makes it from an object whose one member becomes the root."""
    if isinstance(value, str):
        ElementTree.fromstring(value)
        return value
    [root] = (
        element
        for name, inner in value.items()
        for element in _elements(name, inner)
    )
    return ElementTree.tostring(root, "unicode")


def _elements(name: str, value: Any) -> list[ElementTree.Element]:
    if isinstance(value, list):
        return [element for item in value for element in _elements(name, item)]
    element = ElementTree.Element(name)
    if isinstance(value, dict):
        element.extend(
            [
                child
                for key, inner in value.items()
                for child in _elements(key, inner)
            ],
        )
    else:
        element.text = as_text(value)
    return [element]


def xpath(xml: str, path: str) -> Any:
    import elementpath

    document = ElementTree.ElementTree(ElementTree.fromstring(xml))
    try:
        selected = elementpath.select(
            document,
            path,
            parser=elementpath.XPath1Parser,
        )
    except elementpath.ElementPathError as error:
        raise ExpressionError(str(error)) from None
    if not isinstance(selected, list):
        return selected if isinstance(selected, str | int) else float(selected)
    return [
        (
            ElementTree.tostring(node, "unicode")
            if isinstance(node, ElementTree.Element)
            else str(node)
        )
        for node in selected
    ]


def add(one: Number, other: Number) -> Number:
    return one + other


def sub(one: Number, other: Number) -> Number:
    return one - other


def mul(one: Number, other: Number) -> Number:
    return one * other


def div(dividend: Number, divisor: Number) -> Number:
    """Divides. The quotient of two integers is rounded towards zero."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        quotient = abs(dividend) // abs(divisor)
        has_same_sign = (dividend < 0) == (divisor < 0)
        return quotient if has_same_sign else -quotient
    return dividend / divisor


def mod(dividend: Number, divisor: Number) -> Number:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend - div(dividend, divisor) * divisor
    return math.fmod(dividend, divisor)


def _extreme(choose: Callable[[Items], Any]) -> Callable[..., Any]:
    """Makes `min` or `max`, which take numbers or an array of them."""

    def function(value: Number | Items, *others: Number) -> Any:
        numbers = (
            [*value, *others] if isinstance(value, list) else [value, *others]
        )
        kinds = set(map(kind_of, numbers))
        if not numbers or not kinds <= {"Integer", "Float"}:
            raise ExpressionError("it takes only numbers")
        return choose(numbers)

    return function


def integers(start: int, count: int) -> Items:
    if not 0 <= count <= _LONGEST_RANGE:
        raise ExpressionError(f"its count must be from 0 to {_LONGEST_RANGE:,}")
    return list(range(start, start + count))


def format_time(timestamp: str, form: str = "o") -> str:
    return Moment.parse(timestamp).written(form)


def add_to_time(timestamp: str, count: int, unit: str, form: str = "o") -> str:
    return Moment.parse(timestamp).plus(count, unit).written(form)


def subtract_from_time(
    timestamp: str,
    count: int,
    unit: str,
    form: str = "o",
) -> str:
    return add_to_time(timestamp, -count, unit, form)


def _adding(unit: str) -> Callable[..., str]:
    def function(timestamp: str, count: int, form: str = "o") -> str:
        return add_to_time(timestamp, count, unit, form)

    return function


def _starting(unit: str) -> Callable[..., str]:
    def function(timestamp: str, form: str = "o") -> str:
        return Moment.parse(timestamp).start_of(unit).written(form)

    return function


def convert_time_zone(
    timestamp: str,
    source: str,
    destination: str,
    form: str = "o",
) -> str:
    return Moment.parse(timestamp).moved(source, destination).written(form)


def convert_from_utc(timestamp: str, zone: str, form: str = "o") -> str:
    return convert_time_zone(timestamp, "UTC", zone, form)


def convert_to_utc(timestamp: str, zone: str, form: str = "o") -> str:
    return convert_time_zone(timestamp, zone, "UTC", form)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "concat": concat,
    "endsWith": _search(str.endswith),
    "indexOf": _search(str.find),
    "lastIndexOf": _search(str.rfind),
    "replace": replace,
    "split": split,
    "startsWith": _search(str.startswith),
    "substring": substring,
    "toLower": _of_text(str.lower),
    "toUpper": _of_text(str.upper),
    "trim": _of_text(str.strip),
    "contains": contains,
    "empty": empty,
    "first": first,
    "intersection": intersection,
    "join": join,
    "last": last,
    "length": length,
    "skip": skip,
    "take": take,
    "union": union,
    "equals": equals,
    "greater": _comparison(gt),
    "greaterOrEquals": _comparison(ge),
    "less": _comparison(lt),
    "lessOrEquals": _comparison(le),
    "not": negation,
    "array": lambda value: value if isinstance(value, list) else [value],
    "base64": to_base64,
    "base64ToBinary": _of_text(lambda text: _bits(base64.b64decode(text))),
    "base64ToString": _of_text(lambda text: base64.b64decode(text).decode()),
    "decodeBase64": _of_text(lambda text: base64.b64decode(text).decode()),
    "binary": _of_text(lambda text: _bits(text.encode())),
    "bool": to_bool,
    "coalesce": coalesce,
    "createArray": lambda *values: list(values),
    "dataUri": _of_text(
        lambda text: f"data:text/plain;charset=utf-8;base64,{to_base64(text)}",
    ),
    "dataUriToBinary": _of_text(lambda uri: _bits(_from_data_uri(uri))),
    "decodeDataUri": _of_text(lambda uri: _bits(_from_data_uri(uri))),
    "dataUriToString": _of_text(lambda uri: _from_data_uri(uri).decode()),
    "uriComponent": _of_text(partial(quote, safe="")),
    "encodeUriComponent": _of_text(partial(quote, safe="")),
    "uriComponentToString": _of_text(unquote),
    "decodeUriComponent": _of_text(unquote),
    "uriComponentToBinary": _of_text(
        lambda text: _bits(unquote_to_bytes(text)),
    ),
    "float": to_float,
    "int": to_int,
    "json": to_json,
    "string": as_text,
    "xml": to_xml,
    "xpath": xpath,
    "add": add,
    "div": div,
    "max": _extreme(max),
    "min": _extreme(min),
    "mod": mod,
    "mul": mul,
    "range": integers,
    "sub": sub,
    "addDays": _adding("day"),
    "addHours": _adding("hour"),
    "addMinutes": _adding("minute"),
    "addSeconds": _adding("second"),
    "addToTime": add_to_time,
    "subtractFromTime": subtract_from_time,
    "convertFromUtc": convert_from_utc,
    "convertTimeZone": convert_time_zone,
    "convertToUtc": convert_to_utc,
    "dayOfMonth": _of_text(lambda text: Moment.parse(text).clock.day),
    "dayOfWeek": _of_text(
        lambda text: Moment.parse(text).clock.isoweekday() % 7,
    ),
    "dayOfYear": _of_text(
        lambda text: Moment.parse(text).clock.timetuple().tm_yday,
    ),
    "formatDateTime": format_time,
    "startOfDay": _starting("day"),
    "startOfHour": _starting("hour"),
    "startOfMonth": _starting("month"),
    "ticks": _of_text(lambda text: Moment.parse(text).ticks),
}
FUNCTIONS = {name.lower(): function for name, function in _FUNCTIONS.items()}
