"""Follows constants, text, containers, loops, functions and classes through a notebook's Python.

Where a condition is unknown it follows both branches. Every call that it cannot work
out goes to `outside_call`, which is where reads and writes are noticed.
"""

import ast
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, Literal, NamedTuple

from fabric_assets.project.analysis import values
from fabric_assets.project.analysis.values import (
    OWN_WORKSPACE,
    Call,
    Function,
    Instance,
    Method,
    Scope,
    Unknown,
    computed,
    either,
    is_known,
    path_value,
    sources_of,
    text_of,
    truth,
)

MAX_STEPS = 300_000
_MAX_SECONDS = 5
_MAX_CALL_DEPTH = 20
_MAX_LOOP_STEPS = 30_000
Jump = Literal["return", "break", "continue", "raise"] | None
OutsideCall = Callable[[Call], Any]
_PARTS_OF_A_PATH = ("name", "stem", "suffix", "parts", "size")


# The keys under which `runtime.context` and Spark's settings tell a notebook its own
# workspace.
WORKSPACE_SETTINGS = (
    "currentWorkspaceId",
    "currentWorkspaceName",
    "defaultLakehouseWorkspaceId",
    "defaultLakehouseWorkspaceName",
    "trident.workspace.id",
    "trident.workspace.name",
    "trident.artifact.workspace.id",
)


class TooLong(Exception):
    pass


class Branch(NamedTuple):
    """One of the ways in which a run may go at a condition that the code does not decide."""

    condition: int
    way: int = 0
    ways: int = 2

    def alternatives(self) -> list["Branch"]:
        return [self._replace(way=way) for way in range(self.ways)]


class CodeInterpreter:
    def __init__(self, outside_call: OutsideCall) -> None:
        self._outside_call = outside_call
        self._steps = 0
        self._deadline = time.thread_time() + _MAX_SECONDS
        # Each with what it may return.
        self._calls: list[tuple[Function, list[Any]]] = []
        self._conditions = count()
        self.branches: tuple[Branch, ...] = ()  # those that lead to the present code

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS or (
            self._steps % 64 == 0 and time.thread_time() > self._deadline
        ):
            raise TooLong

    @contextmanager
    def _apart(self, is_doubtful: bool = False) -> Iterator[None]:
        """A doubt that arises inside, as after `if empty: return`, ends with the block."""
        before = self.branches
        if is_doubtful:
            self._doubt()
        try:
            yield
        finally:
            self.branches = before

    def _doubt(self) -> None:
        """From here on, the code may or may not run."""
        self.branches += (Branch(next(self._conditions)),)

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> Jump:
        for statement in statements:
            self._step()
            if jump := self._statement(statement, scope):
                return jump
        return None

    def _statement(self, node: ast.stmt, scope: Scope) -> Jump:
        match node:
            case ast.Expr(value):
                self.value(value, scope)
            case ast.Assign(targets, value):
                found = self.value(value, scope)
                for target in targets:
                    self._assign(target, found, scope)
            case ast.AnnAssign(target, _, given):
                self._assign(target, self.value(given, scope), scope)
            case ast.AugAssign(target, op, value):
                self._assign(
                    target, self.value(ast.BinOp(target, op, value), scope), scope
                )
            case ast.Import(names):
                for alias in names:
                    top = alias.name.partition(".")[0]
                    path = alias.name if alias.asname else top
                    scope.variables[alias.asname or top] = Unknown(
                        path, facts={"module": top}
                    )
            case ast.ImportFrom(module, names):
                facts = {"module": (module or "").partition(".")[0]}
                for alias in names:
                    imported = Unknown(f"{module}.{alias.name}", facts=facts)
                    scope.variables[alias.asname or alias.name] = imported
            case ast.Global(declared) | ast.Nonlocal(declared):
                scope.outer_names.update(declared)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                scope.variables[node.name] = self._function(node, scope)
            case ast.ClassDef():
                bases = (self.value(base, scope) for base in node.bases)
                members = {
                    k: v
                    for b in bases
                    if isinstance(b, Instance)
                    for k, v in b.members.items()
                }
                self.block(node.body, inner := Scope(members, scope))
                scope.variables[node.name] = Instance(inner.variables)
            case ast.If(test, body, otherwise):
                holds = truth(self.value(test, scope))
                if holds is None:
                    return self._branches([body, otherwise], scope)
                return self.block(body if holds else otherwise, scope)
            case ast.Match(subject, cases):
                self.value(subject, scope)
                return self._branches([*(case.body for case in cases), []], scope)
            case ast.For(target, items, body) | ast.AsyncFor(target, items, body):
                return self._loop(target, self.value(items, scope), body, scope)
            case ast.While(test, body):
                self._while(test, body, scope)
            case ast.With(entries, body) | ast.AsyncWith(entries, body):
                for entry in entries:
                    self._assign(
                        entry.optional_vars,
                        self.value(entry.context_expr, scope),
                        scope,
                    )
                return self.block(body, scope)
            case ast.Try() | ast.TryStar():
                return self._try(node, scope)
            case ast.Return(result) if self._calls:
                self._calls[-1][1].append(self.value(result, scope))
                return "return"
            case ast.Break():
                return "break"
            case ast.Continue():
                return "continue"
            case ast.Raise() if (
                self.branches
            ):  # a sure one is usually for a missing parameter
                return "raise"
        return None

    def _branches(self, bodies: list[list[ast.stmt]], scope: Scope) -> Jump:
        """Follows each body, and keeps what is known of each variable after any of them."""
        condition = next(self._conditions)
        before = scope.variables
        jumps = []
        # Each with the variables at its end.
        going_on: dict[Branch, dict[str, Any]] = {}
        for way, body in enumerate(bodies):
            branch = Branch(condition, way, len(bodies))
            scope.variables = dict(before)
            with self._apart():
                self.branches += (branch,)
                depth = len(self.branches)
                jumps.append(self.block(body, scope))
                may_have_left = len(self.branches) > depth
            if not jumps[-1]:
                going_on[branch] = scope.variables
            if may_have_left:
                self._doubt()
        scope.variables = before

        ends = list(going_on.values())
        changed = {
            name
            for end in ends
            for name in end
            if end[name] is not before.get(name, end)
        }
        for name in changed:
            before[name] = either(*(end[name] for end in ends if name in end))
        if not going_on:
            return jumps[0]
        if any(jump not in (None, "raise") for jump in jumps):
            self.branches += (next(iter(going_on)),)
        return None

    def _while(self, test: ast.expr, body: list[ast.stmt], scope: Scope) -> None:
        """Follows one turn that stands for all, so what the body changes is unknown in it."""
        is_entered = truth(self.value(test, scope))
        if is_entered is False:
            return
        for node in (inner for statement in body for inner in ast.walk(statement)):
            match node:
                case ast.Name(name, ast.Store()) | ast.Call(
                    ast.Attribute(ast.Name(name), "pop" | "popleft")
                ) if is_known(scope.variables.get(name)):
                    scope.variables[name] = Unknown()
        with self._apart(not is_entered):
            self.block(body, scope)

    def _try(self, node: ast.Try | ast.TryStar, scope: Scope) -> Jump:
        """The body is taken to succeed.

        A handler adds only what it may write, and new names.
        """
        jump = self.block(node.body, scope) or self.block(node.orelse, scope)
        after = scope.variables
        returns = self._calls[-1][1] if self._calls else []
        for handler in node.handlers:
            scope.variables = dict(after)
            count = len(returns)
            with self._apart(True):
                leaves = self.block(handler.body, scope)
            if leaves not in (None, "raise"):  # as in `except OSError: continue`
                self._doubt()
            # `try: ...; found = True` with `except: found = False` is a question, not a
            # constant.
            asked = {
                name: Unknown()
                for name, value in scope.variables.items()
                if isinstance(value, bool) and after.get(name) is (not value)
            }
            after |= {**scope.variables, **after, **asked}
            returns[count:] = (
                value for value in returns[count:] if isinstance(value, bool)
            )
        scope.variables = after
        return self.block(node.finalbody, scope) or jump

    def _items(self, items: Any) -> list[Any]:
        if isinstance(items, list | tuple | dict):
            return list(items)
        if isinstance(items, Unknown) and "listed" in items.facts:
            return [path_value(items.facts["listed"])]
        return [Unknown(sources=sources_of(items))]

    def _loop(
        self, target: ast.expr, items: Any, body: list[ast.stmt], scope: Scope
    ) -> Jump:
        """A long loop usually makes up data.

        Its remaining turns are followed as one unknown.
        """
        limit = self._steps + _MAX_LOOP_STEPS
        for item in self._items(items):
            if self._steps > limit:
                return self._loop(
                    target, Unknown(sources=sources_of(items)), body, scope
                )
            self._assign(target, item, scope)
            with self._apart(isinstance(items, Unknown)):
                jump = self.block(body, scope)
            if jump in ("break", "return") and not isinstance(items, Unknown):
                return "return" if jump == "return" else None
        return None

    def _assign(self, target: ast.expr | None, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope.home_of(name).variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                fits = isinstance(value, list | tuple) and len(value) == len(parts)
                for index, part in enumerate(parts):
                    inner = value[index] if fits else Unknown(sources=sources_of(value))
                    self._assign(part, inner, scope)
            case ast.Subscript(holder, key):
                owner = self.value(holder, scope)
                index = self.value(key, scope)
                if isinstance(owner, dict) and isinstance(index, str | int | Unknown):
                    owner[index] = value
            case ast.Attribute(holder, name):
                if isinstance(owner := self.value(holder, scope), Instance):
                    owner.members[name] = value

    def value(self, node: ast.expr | None, scope: Scope) -> Any:
        self._step()
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                found: Scope | None = scope
                while found and name not in found.variables:
                    found = found.parent
                return found.variables[name] if found else Unknown(name)
            case ast.JoinedStr(pieces):
                return computed(
                    "".join, [text_of(self.value(piece, scope)) for piece in pieces]
                )
            case ast.FormattedValue(inner, _, None):
                return self.value(inner, scope)
            case ast.List(items) | ast.Set(items):
                return self._spread(items, scope)
            case ast.Tuple(items):
                return tuple(self._spread(items, scope))
            case ast.Dict(keys, items):
                return self._pairs(
                    [k and self.value(k, scope) for k in keys], items, scope
                )
            case ast.Attribute(holder, name):
                return self._member(self.value(holder, scope), name)
            case ast.Subscript(holder, key):
                return self._item(self.value(holder, scope), self.value(key, scope))
            case ast.Slice(start, stop, step):
                ends = [self.value(end, scope) for end in (start, stop, step)]
                return slice(*ends) if is_known(ends) else Unknown()
            case ast.Call(ast.Name("globals")):
                while scope.parent:
                    scope = scope.parent
                return scope.variables
            case ast.Call(function, args, keywords):
                called = self.value(function, scope)
                given = self._spread(args, scope)
                options = self._pairs(
                    [k.arg for k in keywords], [k.value for k in keywords], scope
                )
                return self.call(
                    called,
                    given,
                    {k: v for k, v in options.items() if isinstance(k, str)},
                )
            case ast.Lambda():
                return self._function(node, scope)
            case ast.NamedExpr(target, inner):
                self._assign(target, result := self.value(inner, scope), scope)
                return result
            case ast.IfExp(test, yes, no):
                if (holds := truth(self.value(test, scope))) is not None:
                    return self.value(yes if holds else no, scope)
                with self._apart(True):
                    return either(self.value(yes, scope), self.value(no, scope))
            case ast.BoolOp(op, operands):
                return self._short_circuit(operands, isinstance(op, ast.Or), scope)
            case ast.UnaryOp(ast.Not(), operand):
                holds = truth(self.value(operand, scope))
                return Unknown() if holds is None else not holds
            case ast.BinOp(left, op, right):
                return self._operate(
                    op, self.value(left, scope), self.value(right, scope)
                )
            case ast.Compare(left, [comparison], [right]):
                return self._operate(
                    comparison, self.value(left, scope), self.value(right, scope)
                )
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return list(
                    self._comprehension(node.elt, node.generators, Scope({}, scope))
                )
            case ast.DictComp(key, inner, loops):
                pairs = self._comprehension(
                    ast.Tuple([key, inner]), loops, Scope({}, scope)
                )
                return computed(dict, list(pairs))
        children = (
            child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)
        )
        return Unknown(
            sources=sources_of(*(self.value(child, scope) for child in children))
        )

    def _spread(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        found = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            inner = self.value(
                node.value if isinstance(node, ast.Starred) else node, scope
            )
            found += self._items(inner) if is_starred else [inner]
        return found if len(found) < 10_000 else [Unknown()]

    def _pairs(
        self, keys: list[Any], nodes: list[ast.expr], scope: Scope
    ) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        for key, node in zip(keys, nodes, strict=True):
            inner = self.value(node, scope)
            if key is None:
                found |= inner if isinstance(inner, dict) else {}
            else:
                found[key if isinstance(key, str | int) else Unknown()] = inner
        return found

    def _comprehension(
        self, element: ast.expr, loops: list[ast.comprehension], scope: Scope
    ) -> Iterator[Any]:
        if not loops:
            yield self.value(element, scope)
            return
        for item in self._items(self.value(loops[0].iter, scope)):
            self._assign(loops[0].target, item, scope)
            if all(
                truth(self.value(test, scope)) is not False for test in loops[0].ifs
            ):
                yield from self._comprehension(element, loops[1:], scope)

    def _short_circuit(
        self, operands: list[ast.expr], ends_at: bool, scope: Scope
    ) -> Any:
        open_ones = []
        for operand in operands:
            holds = truth(found := self.value(operand, scope))
            if holds is None:
                open_ones.append(found)
            elif holds == ends_at:
                return (
                    Unknown()
                    if open_ones and isinstance(found, str) and found
                    else found
                )
        return Unknown(sources=sources_of(*open_ones)) if open_ones else found

    def _operate(self, op: ast.AST, left: Any, right: Any) -> Any:
        both = (left, right)
        if (
            isinstance(op, ast.Div)
            and isinstance(left, Unknown)
            and "file" in left.facts
        ):
            return path_value(posixpath.join(text_of(left), text_of(right)))
        if isinstance(op, ast.Add) and any(isinstance(side, str) for side in both):
            return computed("".join, list(map(text_of, both)))
        if isinstance(op, ast.Mod) and isinstance(left, str):
            given = right if isinstance(right, tuple) else (right,)
            pattern = left.replace("{", "{{").replace("}", "}}").replace("%s", "{}")
            return values.call_method(Method(pattern, "format"), list(given), {})
        is_identity = isinstance(op, ast.Is | ast.IsNot) and not isinstance(
            left, Unknown | str
        )
        is_joining = isinstance(op, ast.Add | ast.BitOr) and type(left) is type(
            right
        ) in (
            list,
            dict,
        )
        is_lookup = isinstance(op, ast.In | ast.NotIn) and isinstance(right, dict)
        is_plain = is_known([left, list(right)] if is_lookup else both)
        if type(op) in values.OPERATORS and (is_identity or is_joining or is_plain):
            return computed(values.OPERATORS[type(op)], left, right)
        return Unknown(sources=sources_of(*both))

    def _member(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Unknown):
            if name in owner.facts.get("members", ()):
                return owner.facts["members"][name]
            if "file" in owner.facts and name in _PARTS_OF_A_PATH:
                return Unknown()
            if "file" in owner.facts and name == "parent":
                return path_value(posixpath.dirname(owner.facts["file"]))
            return replace(owner, path=f"{owner.path}.{name}"[-80:])
        if isinstance(owner, Instance):
            found = owner.members.get(name, Unknown())
            if isinstance(found, Function) and not isinstance(found.node, ast.Lambda):
                marks = {ast.unparse(mark) for mark in found.node.decorator_list}
                if "classmethod" in marks or (
                    owner.of_class and "staticmethod" not in marks
                ):
                    found = replace(found, bound=(owner,))
                return self.call(found, [], {}) if "property" in marks else found
            return found
        return (
            Method(owner, name) if isinstance(owner, str | list | dict) else Unknown()
        )

    def _item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Unknown) and key in WORKSPACE_SETTINGS:
            return OWN_WORKSPACE
        if isinstance(owner, Unknown | Instance):
            return self._member(owner, key if isinstance(key, str) else "item")
        is_plain = is_known(key) and (not isinstance(owner, str) or is_known(owner))
        if is_plain and isinstance(owner, str | list | tuple | dict):
            try:
                return owner[key]
            except (LookupError, TypeError, ValueError):
                return Unknown()
        return Unknown(sources=sources_of(owner))

    def _function(self, node: Any, scope: Scope) -> Function:
        names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)]
        given = [
            *zip(reversed(names), reversed(node.args.defaults), strict=False),
            *zip(
                (arg.arg for arg in node.args.kwonlyargs),
                node.args.kw_defaults,
                strict=True,
            ),
        ]
        return Function(
            node, scope, {name: self.value(default, scope) for name, default in given}
        )

    def call(self, called: Any, args: list[Any], options: dict[str, Any]) -> Any:
        if isinstance(called, Function):
            return self._call_function(called, [*called.bound, *args], options)
        if isinstance(called, Method):
            return values.call_method(called, args, options)
        if isinstance(called, Instance):
            made = Instance(dict(called.members), called)
            if "__init__" in made.members:
                self.call(self._member(made, "__init__"), args, options)
            else:  # a dataclass
                made.members |= dict(zip(called.members, args, strict=False)) | options
            return made
        if not isinstance(called, Unknown):
            return Unknown()
        plain = values.ARRANGING.get(called.path)
        if (
            called.path in ("list", "sorted")
            and args
            and "listed" in getattr(args[0], "facts", ())
        ):
            return args[0]
        if plain and (
            called.path.startswith(("str", "os")) or Unknown not in map(type, args)
        ):
            return computed(plain, *args, **options)
        if called.path in values.COMPUTING and is_known([args, options]):
            return computed(values.COMPUTING[called.path], *args, **options)
        if (
            called.path in ("sorted", "set")
            and args
            and isinstance(args[0], list | tuple | dict)
        ):
            return list(args[0])
        call = Call(called, args, options)
        functions = [
            value for value in (*args, *options.values()) if isinstance(value, Function)
        ]
        return (
            self._call_back(call, functions) if functions else self._outside_call(call)
        )

    def _call_back(self, call: Call, functions: list[Function]) -> Any:
        """For `pool.submit(f, x)`, `rows.transform(f)`, `Thread(target=f)` and their like."""
        function = functions[0]
        args = call.args[1:]
        if call.name == "map" and args:
            items = zip(*map(self._items, args), strict=False)
            return [self.call(function, list(item), {}) for item in items]
        if call.name == "partial":
            defaults = {**function.defaults, **call.options}
            return replace(function, bound=(*function.bound, *args), defaults=defaults)
        if call.name == "submit":
            return self.call(function, args, call.options)
        if call.name in ("transform", "pipe") and call.args[:1] == [function]:
            return self.call(function, [call.called, *args], call.options)

        # Whatever is handed a function may call it, any number of times.
        given = call.options.get("args")
        named = call.options.get("kwargs")
        rows = Unknown("rows", call.called.sources)
        with self._apart(True):
            results = [
                self.call(
                    handed,
                    list(given) if isinstance(given, list | tuple) else [rows],
                    named if isinstance(named, dict) else {},
                )
                for handed in functions
            ]
        return Unknown(sources=call.called.sources | sources_of(args, results))

    def _call_function(
        self, function: Function, args: list[Any], options: dict[str, Any]
    ) -> Any:
        is_recursive = any(other.node is function.node for other, _ in self._calls)
        if is_recursive or len(self._calls) >= _MAX_CALL_DEPTH:
            return Unknown(sources=sources_of(*args))
        takes = function.node.args
        names = [arg.arg for arg in (*takes.posonlyargs, *takes.args)]
        variables = dict.fromkeys(names, Unknown()) | dict(function.defaults) | options
        variables |= dict(zip(names, args, strict=False))
        if takes.vararg:
            variables[takes.vararg.arg] = tuple(args[len(names) :])
        if takes.kwarg:
            variables[takes.kwarg.arg] = {
                k: v for k, v in options.items() if k not in names
            }
        body = function.node.body
        returns: list[Any] = []
        self._calls.append((function, returns))
        try:
            with self._apart():
                statements = body if isinstance(body, list) else [ast.Return(body)]
                self.block(statements, Scope(variables, function.scope))
        finally:
            self._calls.pop()
        return either(*returns) if returns else None
