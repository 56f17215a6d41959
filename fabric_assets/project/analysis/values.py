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
# Beyond these, `re.sub` could backtrack for ever.
_MAX_REGEX_TEXT = 100
_MAX_REGEX_REPEATS = 3
_MAX_TEXT_GROWTH = 5e7  # a text's length times that of what is put into it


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

    def look_up(self, name: str) -> Any:
        """A variable's value, here or further out. An undefined one is `Unknown(name)`."""
        scope: Scope | None = self
        while scope:
            if name in scope.variables:
                return scope.variables[name]
            scope = scope.parent
        return Unknown(name)

    def home_of(self, name: str) -> "Scope":
        """The scope in which an assignment to this name takes effect."""
        scope = self
        if name in self.outer_names:
            while scope.parent and (
                scope is self or name not in scope.variables
            ):
                scope = scope.parent
        return scope


@dataclass(frozen=True, eq=False, repr=False)
class Function:
    """A function that the notebook defines. `bound` are arguments that it has already."""

    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: Mapping[str, Any]
    bound: tuple[Any, ...] = ()

    def bind(self, args: list[Any], options: dict[str, Any]) -> dict[str, Any]:
        """The variables with which a call begins. A parameter without a value is unknown."""
        signature = self.node.args
        names = [arg.arg for arg in (*signature.posonlyargs, *signature.args)]
        variables: dict[str, Any] = dict.fromkeys(names, Unknown())
        variables.update(self.defaults)
        variables.update(options)
        variables.update(zip(names, args, strict=False))
        if signature.vararg:
            variables[signature.vararg.arg] = tuple(args[len(names) :])
        if signature.kwarg:
            variables[signature.kwarg.arg] = {
                name: value
                for name, value in options.items()
                if name not in names
            }
        return variables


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
        """The argument at this position, or else under one of these keywords, or else None."""
        if position < len(self.args):
            return self.args[position]
        return next(
            (self.options[word] for word in keywords if word in self.options),
            None,
        )


def path_value(text: str) -> Unknown:
    """A `pathlib.Path`, or an entry of a folder."""
    return Unknown("path", facts={"text": text, "file": text})


def listing(entry: str) -> Unknown:
    """The entries of a folder. `entry` is what is known of the path of each."""
    return Unknown(facts={"listed": entry})


def unset(parameter: str) -> str:
    """The text that stands for a parameter that has no value."""
    return f"{_UNSET}{parameter}{_UNSET}"


def unset_in(text: str) -> list[str]:
    """The names of the parameters without a value that are part of this text."""
    return list(filter(None, re.findall(f"{_UNSET}(.*?){_UNSET}", text)))


def with_holes(text: str) -> str:
    """Replaces each parameter without a value in a text by HOLE."""
    return re.sub(f"{_UNSET}.*?{_UNSET}", HOLE, text)


def parts_of(value: Any) -> Iterator[Any]:
    """The value and all that is in it.

    Raises OverflowError if that is too much to work on.
    """
    waiting = [value]
    size = 0
    while waiting:
        part = waiting.pop()
        yield part
        size += len(part) if isinstance(part, str) else 1
        if size > _MAX_SIZE:
            raise OverflowError
        if isinstance(part, dict):
            waiting += [*part, *part.values()]
        elif isinstance(part, list | tuple | set):
            waiting += part


def sources_of(*values: Any) -> frozenset[Location]:
    """The tables and files that these values, or anything in them, were made from."""
    return frozenset().union(
        *(
            part.sources
            for part in parts_of(values)
            if isinstance(part, Unknown)
        ),
    )


def is_known(value: Any) -> bool:
    """Whether a value is plain data throughout, with no part that only a run tells."""
    for part in parts_of(value):
        if isinstance(part, Unknown | Function | Instance | Method):
            return False
        if isinstance(part, str) and (HOLE in part or _UNSET in part):
            return False
    return True


def truth(value: Any) -> bool | None:
    """Whether a value is true, or None if only a run tells. An unset parameter is false."""
    if isinstance(value, Unknown):
        return None
    if isinstance(value, str):
        if re.fullmatch(f"{_UNSET}\\w*{_UNSET}", value):
            return False
        if set(value) == {HOLE}:
            return None
    return bool(value)


def text_of(value: Any) -> str:
    """A value as `str` would give it, or HOLE if only a run tells."""
    if isinstance(value, str):
        return value
    if isinstance(value, Unknown) and isinstance(value.facts.get("text"), str):
        return str(value.facts["text"])
    return str(value) if is_known(value) else HOLE


def either(*values: Any) -> Any:
    """What is known of a value that is one of these.

    Example:
        either("sales_eu", "sales_us") == "sales_" + HOLE
    """
    first, *others = values
    if all(_are_the_same(first, other) for other in others):
        return first

    # None usually stands for a failure, after which nothing is written.
    given = [value for value in values if value is not None]
    if len(given) == 1:
        is_object = isinstance(given[0], Unknown | dict | Instance)
        return given[0] if is_object else Unknown()
    # Such as a query with an optional filter.
    if all(isinstance(value, str) for value in given):
        return posixpath.commonprefix(given) + HOLE
    are_tuples = all(isinstance(value, tuple) for value in given)
    if are_tuples and len({len(value) for value in given}) == 1:
        return tuple(either(*items) for items in zip(*given, strict=True))

    # The first unknown one stands for all, unless they are different Delta tables.
    unknowns = [value for value in given if isinstance(value, Unknown)]
    model = unknowns[0] if unknowns else Unknown()
    tables = {value.facts.get("table") for value in unknowns} - {None}
    facts = model.facts if len(tables) <= 1 else {}
    return Unknown(model.path, sources_of(*given), facts)


def _are_the_same(first: Any, second: Any) -> bool:
    return first is second or (is_known([first, second]) and first == second)


def _substitute(pattern: str, new: str, text: str) -> str:
    """`re.sub`, which raises OverflowError where it could take for ever."""
    repeats_a_group = re.search(r"\)[*+{]", pattern)
    if repeats_a_group or len(text) > _MAX_REGEX_TEXT:
        raise OverflowError
    if len(re.findall("[*+]", pattern)) > _MAX_REGEX_REPEATS:
        raise OverflowError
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
    **{
        kind.__name__: kind
        for kind in (int, float, bool, sorted, min, max, any, all)
    },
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
_KEEP_HOLES = "lower upper strip lstrip rstrip replace format join removeprefix removesuffix"
_ON_CONTAINERS = (
    "get items keys values append extend update copy setdefault pop insert"
)


def computed(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Calls a plain function, and returns `Unknown` if that fails.

    So it does if the input or the result is large enough to do harm.
    """
    try:
        numbers = (
            part for part in parts_of([args, options]) if isinstance(part, int)
        )
        if all(abs(number) <= _MAX_SIZE for number in numbers):
            result = function(*args, **options)
            for _ in parts_of(result):  # it raises if the result is too large
                pass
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


def call_method(
    method: Method,
    args: list[Any],
    options: dict[str, Any],
) -> Any:
    """Calls a method of a text, list or dictionary, if enough is known to do so."""
    if isinstance(method.owner, str):
        return _call_text_method(method.owner, method.name, args, options)
    return _call_container_method(method.owner, method.name, args, options)


def _call_container_method(
    container: Any,
    name: str,
    args: list[Any],
    options: dict[str, Any],
) -> Any:
    has_unknown_key = name == "get" and not is_known(args[:1])
    if name not in _ON_CONTAINERS.split() or has_unknown_key:
        return Unknown(sources=sources_of(container))
    if any(isinstance(arg, Unknown) for arg in args):
        if name == "extend":
            args = [[Unknown()]]  # one item stands for all
        elif name == "update":
            args = []
    if not hasattr(container, name):
        return Unknown()
    result = computed(getattr(container, name), *args, **options)
    if name in ("items", "keys", "values") and truth(result) is not None:
        return list(result)
    return result


def _call_text_method(
    text: str,
    name: str,
    args: list[Any],
    options: dict[str, Any],
) -> Any:
    """Calls a method of a text. Only those that leave holes intact work on one with holes."""
    if name == "join" and args and isinstance(args[0], list | tuple):
        args = [list(map(text_of, args[0]))]
    elif name == "format":
        args = list(map(text_of, args))
        options = {key: text_of(value) for key, value in options.items()}
        # A field with an attribute, an index or a format is not worked out.
        text = re.sub(r"(?<!\{)\{(\w*)[.\[:!][^{}]*\}", HOLE, text)

    can_grow = name in ("replace", "join", "format")
    if (
        can_grow
        and len(text) * len(text_of([args, options])) > _MAX_TEXT_GROWTH
    ):
        return Unknown()
    if name.startswith("_"):
        return Unknown()
    if name not in _KEEP_HOLES.split() and not is_known([text, args]):
        return Unknown()
    if name in ("lower", "upper") and unset_in(text):
        return text  # so that the parameter's name stays as it is
    if not hasattr(text, name):
        return Unknown()
    return computed(getattr(text, name), *args, **options)
