"""Parses a setting's text into literals, calls and members.

The language has no operators.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fabric_assets.expressions.values import ExpressionError

_LONGEST = 8192  # characters of one expression, as on Fabric
_DEEPEST = 100
_CONSTANTS = {"true": True, "false": False, "null": None}
_TOKEN = re.compile(
    r"\s*(?:(?P<text>'(?:[^']|'')*')"
    r"|(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w]))"
    r"|(?P<name>[^\W\d]\w*)"
    r"|(?P<sign>\?\.|\?\[|[().,\[\]}]))",
)
_MEMBER_NAME = re.compile(r"\s*([\w$-]+)")


@dataclass(frozen=True)
class Literal:
    value: Any


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: tuple["Node", ...]


@dataclass(frozen=True)
class Member:
    owner: "Node"
    key: "Node"
    is_null_safe: bool


@dataclass(frozen=True)
class Template:
    """Text with `@{...}` in it, whose value is always text."""

    pieces: tuple["Node", ...]


Node = Literal | FunctionCall | Member | Template


@lru_cache(maxsize=4096)
def parse(text: str) -> Node:
    """Parses any text of a pipeline's settings. Plain text gives a Literal.

    Example:
        parse("@add(1, 2)") == FunctionCall("add", (Literal(1), Literal(2)))
    """
    if text.startswith("@") and not text.startswith(("@@", "@{")):
        parser = _Parser(text, 1)
        node = parser.expression()
        if text[parser.position :].strip():
            raise parser.unexpected("the end")
        return node

    pieces: list[Node] = []
    # `@@` at the start stands for `@`, and `@@{` anywhere for `@{`.
    starts_with_escape = text.startswith("@@") and not text.startswith("@@{")
    position = 1 if starts_with_escape else 0
    while (start := text.find("@{", position)) >= 0:
        after_brace = start + len("@{")
        is_escaped = start > position and text[start - 1] == "@"
        if is_escaped:
            pieces.append(Literal(text[position:start] + "{"))
            position = after_brace
            continue
        parser = _Parser(text, after_brace)
        pieces += [Literal(text[position:start]), parser.expression()]
        parser.expect("}")
        position = parser.position
    if not pieces:
        return Literal(text[position:])
    pieces.append(Literal(text[position:]))
    return Template(tuple(piece for piece in pieces if piece != Literal("")))


def nodes_in(node: Node) -> Iterator[Node]:
    """The node, and all below it."""
    yield node
    match node:
        case FunctionCall(arguments=below) | Template(pieces=below):
            for child in below:
                yield from nodes_in(child)
        case Member(owner, key):
            yield from nodes_in(owner)
            yield from nodes_in(key)


class _Parser:
    """Parses one expression, from a position within a setting's text."""

    def __init__(self, text: str, position: int) -> None:
        self._text = text
        self._start = position
        self.position = position

    def expression(self, depth: int = 0) -> Node:
        node = self._primary(depth)
        while sign := self._take(".", "?.", "[", "?["):
            depth += 1
            self._check_size(depth)
            if sign.endswith("["):
                key = self.expression(depth)
                self.expect("]")
            else:
                key = Literal(self._member_name())
            node = Member(node, key, is_null_safe=sign.startswith("?"))
        return node

    def _check_size(self, depth: int) -> None:
        if depth > _DEEPEST:
            raise ExpressionError(f"it is nested over {_DEEPEST} deep")
        if self.position - self._start > _LONGEST:
            raise ExpressionError(f"it has over {_LONGEST:,} characters")

    def _primary(self, depth: int) -> Node:
        """Parses a literal or a call, without the members that follow it."""
        self._check_size(depth)
        token = _TOKEN.match(self._text, self.position)
        if token is None or token["sign"]:
            raise self.unexpected("a value")
        self.position = token.end()
        self._check_size(depth)
        if token["text"]:
            return Literal(token["text"][1:-1].replace("''", "'"))
        if number := token["number"]:
            # A 64-bit integer has at most 19 digits.
            is_integer = re.fullmatch(r"[-+]?\d{1,19}", number)
            return Literal(int(number) if is_integer else float(number))
        if self._take("("):
            return FunctionCall(
                token["name"],
                tuple(self._arguments(depth + 1)),
            )
        if token["name"].lower() not in _CONSTANTS:
            raise self.unexpected("(")
        return Literal(_CONSTANTS[token["name"].lower()])

    def _arguments(self, depth: int) -> Iterator[Node]:
        if self._take(")"):
            return
        yield self.expression(depth)
        while self._take(","):
            yield self.expression(depth)
        self.expect(")")

    def _member_name(self) -> str:
        match = _MEMBER_NAME.match(self._text, self.position)
        if match is None:
            raise self.unexpected("a name")
        self.position = match.end()
        return match[1]

    def _take(self, *signs: str) -> str | None:
        """Moves past the next sign if it is one of these, and returns it."""
        rest = self._text[self.position : self.position + _LONGEST].lstrip()
        sign = next((sign for sign in signs if rest.startswith(sign)), None)
        if sign:
            self.position = self._text.index(sign, self.position) + len(sign)
        return sign

    def expect(self, sign: str) -> None:
        if not self._take(sign):
            raise self.unexpected(sign)

    def unexpected(self, wanted: str) -> ExpressionError:
        """The error for this position. It quotes no text, since a setting may hold a token."""
        return ExpressionError(
            f"{wanted} is expected at character {self.position + 1}",
        )
