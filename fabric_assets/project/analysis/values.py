"""What a variable may hold while a notebook is being read, and the plain Python done on it."""

import ast
import json
import operator
import posixpath
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fabric_assets.lakehouse.names import Location

HOLE = "\0"  # in text, a part that only a run would tell
_UNSET = "\1"  # in text, surrounds the name of a parameter that has no value
# In text, the id or name of the notebook's own workspace. It is not known, yet it is no
# other.
OWN_WORKSPACE = _UNSET * 2
_MAX_SIZE = 200_000  # of the characters and items in one value


@dataclass(frozen=True, eq=False)
class Unknown:
    """Any value that is not plain Python, such as a DataFrame, a writer or a module."""

    path: str = ""  # the names that led to it, such as `spark.read.format`
    sources: frozenset[Location] = frozenset()  # what was read to make it
    # What its builder has been told.
    facts: Mapping[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return HOLE


@dataclass(eq=False)
class Scope:
    variables: dict[str, Any]
    parent: "Scope | None" = None
    # Declared `global` or `nonlocal`.
    outer_names: set[str] = field(default_factory=set)

    def home_of(self, name: str) -> "Scope":
        """The scope in which an assignment to this name takes effect."""
        scope = self
        if name in self.outer_names:
            while scope.parent and (scope is self or name not in scope.variables):
                scope = scope.parent
        return scope


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: Mapping[str, Any]
    bound: tuple[Any, ...] = ()


@dataclass(eq=False, repr=False)
class Instance:
    """A class of the notebook's, or one of its objects."""

    members: dict[str, Any]
    of_class: "Instance | None" = None


@dataclass(frozen=True, repr=False)
class Method:
    owner: Any  # a text, list or dictionary
    name: str


@dataclass(frozen=True)
class Call:
    """A call of something that the notebook does not define, such as `spark.read.load`."""

    called: Unknown
    args: list[Any]
    options: dict[str, Any]

    @property
    def words(self) -> list[str]:
        return self.called.path.split(".")

    @property
    def name(self) -> str:
        return self.words[-1]

    @property
    def owner(self) -> str:
        """The word before its name, such as `read`."""
        return ["", *self.words][-2]

    @property
    def facts(self) -> Mapping[str, Any]:
        return self.called.facts

    def argument(self, position: int, *keywords: str) -> Any:
        """By its position, or else by one of these keywords.

        None if it is not given.
        """
        if position < len(self.args):
            return self.args[position]
        return next(
            (self.options[word] for word in keywords if word in self.options), None
        )


def path_value(text: str) -> Unknown:
    """A `pathlib.Path`, or an entry of a folder."""
    return Unknown("path", facts={"text": text, "file": text})


def listing(entry: str) -> Unknown:
    """The entries of a folder. `entry` is what is known of the path of each."""
    return Unknown(facts={"listed": entry})


def unset(parameter: str) -> str:
    return f"{_UNSET}{parameter}{_UNSET}"


def unset_in(text: str) -> list[str]:
    return list(filter(None, re.findall(f"{_UNSET}(.*?){_UNSET}", text)))


def with_holes(text: str) -> str:
    return re.sub(f"{_UNSET}.*?{_UNSET}", HOLE, text)


def parts_of(value: Any) -> Iterator[Any]:
    """The value and all that is in it.

    Raises OverflowError if that is too much to work on.
    """
    waiting = [value]
    size = 0
    while waiting:
        yield (part := waiting.pop())
        size += len(part) if isinstance(part, str) else 1
        if size > _MAX_SIZE:
            raise OverflowError
        if isinstance(part, dict):
            waiting += [*part, *part.values()]
        elif isinstance(part, list | tuple | set):
            waiting += part


def sources_of(*values: Any) -> frozenset[Location]:
    return frozenset().union(
        *(p.sources for p in parts_of(values) if isinstance(p, Unknown))
    )


def is_known(value: Any) -> bool:
    return not any(
        isinstance(part, Unknown | Function | Instance | Method)
        or (isinstance(part, str) and (HOLE in part or _UNSET in part))
        for part in parts_of(value)
    )


def truth(value: Any) -> bool | None:
    if isinstance(value, str) and re.fullmatch(f"{_UNSET}\\w*{_UNSET}", value):
        return False
    is_open = isinstance(value, Unknown) or (
        isinstance(value, str) and set(value) == {HOLE}
    )
    return None if is_open else bool(value)


def text_of(value: Any) -> str:
    if isinstance(value, Unknown) and isinstance(value.facts.get("text"), str):
        return str(value.facts["text"])
    return value if isinstance(value, str) else str(value) if is_known(value) else HOLE


def either(*values: Any) -> Any:
    """What is known of a value that is one of these."""
    first, *others = values
    if all(
        other is first or (is_known([first, other]) and first == other)
        for other in others
    ):
        return first
    given = [value for value in values if value is not None]
    # None usually stands for a failure, after which nothing is written.
    if len(given) == 1:
        return (
            given[0] if isinstance(given[0], Unknown | dict | Instance) else Unknown()
        )
    alike = next((value for value in given if isinstance(value, Unknown)), Unknown())
    # Such as a query with an optional filter.
    if all(isinstance(value, str) for value in given):
        return posixpath.commonprefix(given) + HOLE
    if (
        all(isinstance(value, tuple) for value in given)
        and len(set(map(len, given))) == 1
    ):
        return tuple(either(*location) for location in zip(*given, strict=True))
    tables = {
        value.facts.get("table") for value in given if isinstance(value, Unknown)
    } - {None}
    return Unknown(
        alike.path, sources_of(*given), alike.facts if len(tables) < 2 else {}
    )


def _substitute(pattern: str, new: str, text: str) -> str:
    if (
        re.search(r"\)[*+{]", pattern)
        or len(text) > 100
        or len(re.findall("[*+]", pattern)) > 3
    ):
        raise OverflowError  # it could take for ever
    return re.sub(pattern, new, text)


def _listed(function: Callable[..., Iterable[Any]]) -> Callable[..., list[Any]]:
    return lambda *args, **options: list(function(*args, **options))


# These only arrange what they are given, so it may be unknown.
ARRANGING: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (list, tuple, dict, len)},
    **{kind.__name__: _listed(kind) for kind in (zip, enumerate, reversed)},
    "str": lambda value="": text_of(value),
    "os.path.join": lambda *parts: posixpath.join(*map(text_of, parts)),
    "textwrap.dedent": textwrap.dedent,
}
COMPUTING: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (int, float, bool, sorted, min, max, any, all)},
    "set": lambda items=(): list(dict.fromkeys(items)),  # in a stable order
    "range": _listed(range),
    "json.loads": json.loads,
    "json.dumps": json.dumps,
    "re.sub": _substitute,
    **{
        f"os.path.{name}": getattr(posixpath, name)
        for name in ("basename", "dirname", "splitext")
    },
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_KEEP_HOLES = (
    "lower upper strip lstrip rstrip replace format join removeprefix removesuffix"
)
_ON_CONTAINERS = "get items keys values append extend update copy setdefault pop insert"


def computed(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Unknown if it fails, or if its input or result is large enough to do harm."""
    try:
        numbers = (part for part in parts_of([args, options]) if isinstance(part, int))
        if all(abs(number) <= _MAX_SIZE for number in numbers):
            result = function(*args, **options)
            sum(1 for _ in parts_of(result))
            return result
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        re.error,
    ):
        pass
    return Unknown()


def call_method(method: Method, args: list[Any], options: dict[str, Any]) -> Any:
    owner = method.owner
    name = method.name
    if not isinstance(owner, str):
        if name not in _ON_CONTAINERS.split() or (
            name == "get" and not is_known(args[:1])
        ):
            return Unknown(sources=sources_of(owner))
        if name in ("extend", "update") and any(
            isinstance(arg, Unknown) for arg in args
        ):
            args = [[Unknown()]] if name == "extend" else []
        result = computed(getattr(owner, name, len), *args, **options)
        return (
            list(result)
            if name in ("items", "keys", "values") and truth(result) is not None
            else result
        )
    if name == "join" and args and isinstance(args[0], list | tuple):
        args = [list(map(text_of, args[0]))]
    elif name == "format":
        args = list(map(text_of, args))
        options = {k: text_of(v) for k, v in options.items()}
        owner = re.sub(r"(?<!\{)\{(\w*)[.\[:!][^{}]*\}", HOLE, owner)
    may_be_huge = (
        name in ("replace", "join", "format")
        and len(owner) * len(text_of([args, options])) > 5e7
    )
    if (
        may_be_huge
        or name.startswith("_")
        or not (name in _KEEP_HOLES.split() or is_known([owner, args]))
    ):
        return Unknown()
    if name in ("lower", "upper") and unset_in(owner):
        return owner
    return computed(getattr(owner, name, abs), *args, **options)
