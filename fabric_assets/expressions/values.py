"""The language's values, which are those of JSON, and its error."""

import json
from collections.abc import Mapping
from typing import Any

from fabric_assets.errors import SettingsError

LONGEST_VALUE_SHOWN = 40  # characters, in an error
# From here on, a float is not written as an integer.
_LARGEST_PLAIN_FLOAT = 1e15


class ExpressionError(ValueError):
    """An expression does not parse, or has no value. Its activity fails."""


class Opaque:
    """A value that is not known.

    It may be passed on whole, and any other use raises.
    """

    def error(self) -> Exception:
        return ExpressionError("only a run tells this value")


class Missing(Opaque):
    """A value that only Fabric has.

    To use it is no fault of the pipeline's, and stops the run.
    """

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def error(self) -> Exception:
        return SettingsError(self._advice)


def kind_of(value: Any) -> str:
    """The value's type, as the language names it."""
    kinds = {
        bool: "Boolean",
        int: "Integer",
        float: "Float",
        str: "String",
        list: "Array",
    }
    return "Null" if value is None else kinds.get(type(value), "Object")


def as_text(value: Any) -> str:
    """A value as text, the way `string()` and `@{...}` write it."""
    if isinstance(value, Opaque):
        raise value.error()
    if value is None:
        return ""
    is_whole_float = isinstance(value, float) and value.is_integer()
    if is_whole_float and abs(value) < _LARGEST_PLAIN_FLOAT:
        return str(int(value))
    if isinstance(value, dict | list):
        return json.dumps(
            value,
            separators=(",", ":"),
            ensure_ascii=False,
            default=as_text,
        )
    return str(value)


def key_in(members: Mapping[str, Any], name: str) -> str | None:
    """The member's own spelling of a name, which matches in any case."""
    if name in members:
        return name
    return next((key for key in members if key.lower() == name.lower()), None)
