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
_STEPS_PER_CLOCK_READING = 64  # reading the clock costs more than a step
_MAX_ITEMS = 10_000  # a longer list is data, and names no tables
# Of the names that led to an unknown value, only the last matter.
_MAX_PATH_LENGTH = 80


class TooLong(Exception):
    """Following the code has taken too many steps, or too much time."""


class Branch(NamedTuple):
    """One of the ways in which a run may go at a condition that the code does not decide."""

    condition: int
    way: int = 0
    ways: int = 2

    def alternatives(self) -> list["Branch"]:
        return [self._replace(way=way) for way in range(self.ways)]


class _OpenCall(NamedTuple):
    function: Function
    returns: list[Any]  # each value that it may return, so far


class CodeInterpreter:
    """Follows Python code without running it, and works out the values that it can."""

    def __init__(self, outside_call: OutsideCall) -> None:
        self._outside_call = outside_call
        self._steps = 0
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._calls: list[_OpenCall] = []  # the innermost is last
        self._conditions = count()
        # Those that lead to the present code.
        self.branches: tuple[Branch, ...] = ()

    def _step(self) -> None:
        """Counts one step, and raises TooLong once the steps or the time are used up."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLong
        is_time_to_look = self._steps % _STEPS_PER_CLOCK_READING == 0
        if is_time_to_look and time.thread_time() > self._deadline:
            raise TooLong

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        """Binds each imported name to an unknown value that remembers its package."""
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                package = (node.module or "").partition(".")[0]
                path = f"{node.module}.{alias.name}"
                name = alias.asname or alias.name
            else:
                package = alias.name.partition(".")[0]
                path = alias.name if alias.asname else package
                name = alias.asname or package
            scope.variables[name] = Unknown(path, facts={"module": package})

    def _class(self, node: ast.ClassDef, scope: Scope) -> Instance:
        """Follows a class's body, on top of the members of its bases that the code defines."""
        members: dict[str, Any] = {}
        for base_node in node.bases:
            base = self.value(base_node, scope)
            if isinstance(base, Instance):
                members |= base.members
        class_scope = Scope(members, scope)
        self.block(node.body, class_scope)
        return Instance(class_scope.variables)

    @contextmanager
    def _apart(self, *, is_doubtful: bool = False) -> Iterator[None]:
        """Follows a block whose doubts end with it, such as that after `if empty: return`.

        With `is_doubtful`, the whole block may or may not run.
        """
        before = self.branches
        if is_doubtful:
            self._doubt()
        try:
            yield
        finally:
            self.branches = before

    def _doubt(self) -> None:
        """Notes that from here on, the code may or may not run."""
        self.branches += (Branch(next(self._conditions)),)

    def block(self, statements: Sequence[ast.stmt], scope: Scope) -> Jump:
        """Follows statements in order, and returns the jump that ends them early, if any."""
        for statement in statements:
            self._step()
            if jump := self._statement(statement, scope):
                return jump
        return None

    def _statement(self, node: ast.stmt, scope: Scope) -> Jump:
        """Follows one statement, and returns the jump that it makes, if any."""
        match node:
            case ast.Expr(value):
                self.value(value, scope)
            case ast.Assign(targets, value):
                assigned = self.value(value, scope)
                for target in targets:
                    self._assign(target, assigned, scope)
            case ast.AnnAssign(target, _, given):
                self._assign(target, self.value(given, scope), scope)
            case ast.AugAssign(target, operator, value):
                assigned = self.value(ast.BinOp(target, operator, value), scope)
                self._assign(target, assigned, scope)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.Global(declared) | ast.Nonlocal(declared):
                scope.outer_names.update(declared)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                scope.variables[node.name] = self._function(node, scope)
            case ast.ClassDef():
                scope.variables[node.name] = self._class(node, scope)
            case ast.If(test, body, otherwise):
                holds = truth(self.value(test, scope))
                if holds is None:
                    return self._branches([body, otherwise], scope)
                return self.block(body if holds else otherwise, scope)
            case ast.Match(subject, cases):
                self.value(subject, scope)
                return self._branches(
                    [*(case.body for case in cases), []],
                    scope,
                )
            case ast.For(target, items, body) | ast.AsyncFor(
                target,
                items,
                body,
            ):
                return self._loop(target, self.value(items, scope), body, scope)
            case ast.While(test, body):
                self._while(test, body, scope)
            case ast.With(entries, body) | ast.AsyncWith(entries, body):
                for entry in entries:
                    entered = self.value(entry.context_expr, scope)
                    self._assign(entry.optional_vars, entered, scope)
                return self.block(body, scope)
            case ast.Try() | ast.TryStar():
                return self._try(node, scope)
            case ast.Return(result) if self._calls:
                self._calls[-1].returns.append(self.value(result, scope))
                return "return"
            case ast.Break():
                return "break"
            case ast.Continue():
                return "continue"
            case ast.Raise() if self.branches:
                # One that is sure to be raised is usually for a missing parameter, and
                # is passed over.
                return "raise"
        return None

    def _branches(self, bodies: list[list[ast.stmt]], scope: Scope) -> Jump:
        """Follows each body, and keeps what is known of each variable after any of them.

        It returns a jump only if every body ends in one.
        """
        condition = next(self._conditions)
        before = scope.variables
        jumps = []
        # The branches that reach their end, each with the variables that it has there.
        going_on: dict[Branch, dict[str, Any]] = {}
        for way, body in enumerate(bodies):
            branch = Branch(condition, way, ways=len(bodies))
            scope.variables = dict(before)
            with self._apart():
                self.branches += (branch,)
                depth = len(self.branches)
                jump = self.block(body, scope)
                may_have_left = len(self.branches) > depth
            jumps.append(jump)
            if not jump:
                going_on[branch] = scope.variables
            if may_have_left:
                self._doubt()

        scope.variables = before
        _merge_into(before, list(going_on.values()))
        if not going_on:
            return jumps[0]
        # After `if done: return`, the rest of the block is in effect the other branch.
        if any(jump not in (None, "raise") for jump in jumps):
            self.branches += (next(iter(going_on)),)
        return None

    def _while(
        self,
        test: ast.expr,
        body: list[ast.stmt],
        scope: Scope,
    ) -> None:
        """Follows one turn that stands for all, so what the body changes is unknown in it."""
        is_entered = truth(self.value(test, scope))
        if is_entered is False:
            return
        for name in _names_changed_in(body):
            if is_known(scope.variables.get(name)):
                scope.variables[name] = Unknown()
        with self._apart(is_doubtful=not is_entered):
            self.block(body, scope)

    def _try(self, node: ast.Try | ast.TryStar, scope: Scope) -> Jump:
        """Follows a `try` as if its body succeeds, and each handler as code that may run.

        A handler adds only what it may write, new names, and doubt about flags.
        """
        jump = self.block(node.body, scope) or self.block(node.orelse, scope)
        after = scope.variables
        returns = self._calls[-1].returns if self._calls else []
        for handler in node.handlers:
            scope.variables = dict(after)
            earlier_returns = len(returns)
            with self._apart(is_doubtful=True):
                handler_jump = self.block(handler.body, scope)
            if handler_jump not in (
                None,
                "raise",
            ):  # as in `except OSError: continue`
                self._doubt()

            for name, value in scope.variables.items():
                # `try: ...; exists = True` with `except: exists = False` is a question.
                is_flipped = isinstance(value, bool) and after.get(name) is (
                    not value
                )
                if is_flipped:
                    after[name] = Unknown()
                else:
                    after.setdefault(name, value)
            # Likewise, of what a handler returns only a flag counts.
            flags = [
                value
                for value in returns[earlier_returns:]
                if isinstance(value, bool)
            ]
            returns[earlier_returns:] = flags
        scope.variables = after
        return self.block(node.finalbody, scope) or jump

    def _items(self, items: Any) -> list[Any]:
        """What a loop over this value gives. One stand-in, if the items are not known."""
        if isinstance(items, list | tuple | dict):
            return list(items)
        if isinstance(items, Unknown) and "listed" in items.facts:
            return [path_value(items.facts["listed"])]
        return [Unknown(sources=sources_of(items))]

    def _loop(
        self,
        target: ast.expr,
        items: Any,
        body: list[ast.stmt],
        scope: Scope,
    ) -> Jump:
        """Follows a `for` loop once for each item, or once in all if they are unknown.

        A long loop usually makes up data, so its remaining turns are followed as one.
        """
        limit = self._steps + _MAX_LOOP_STEPS
        is_unknown = isinstance(items, Unknown)
        for item in self._items(items):
            if self._steps > limit:
                the_rest = Unknown(sources=sources_of(items))
                return self._loop(target, the_rest, body, scope)
            self._assign(target, item, scope)
            with self._apart(is_doubtful=is_unknown):
                jump = self.block(body, scope)
            if is_unknown:
                continue
            if jump == "return":
                return jump
            if jump == "break":
                break
        return None

    def _assign(
        self,
        target: ast.expr | None,
        value: Any,
        scope: Scope,
    ) -> None:
        """Stores a value in a variable, an item or an attribute, or unpacks it into several."""
        match target:
            case ast.Name(name):
                scope.home_of(name).variables[name] = value
            case ast.Tuple(parts) | ast.List(parts):
                fits = isinstance(value, list | tuple) and len(value) == len(
                    parts,
                )
                for index, part in enumerate(parts):
                    inner = (
                        value[index]
                        if fits
                        else Unknown(sources=sources_of(value))
                    )
                    self._assign(part, inner, scope)
            case ast.Subscript(holder, key):
                owner = self.value(holder, scope)
                index = self.value(key, scope)
                if isinstance(owner, dict) and isinstance(
                    index,
                    str | int | Unknown,
                ):
                    owner[index] = value
            case ast.Attribute(holder, name):
                owner = self.value(holder, scope)
                if isinstance(owner, Instance):
                    owner.members[name] = value

    def value(self, node: ast.expr | None, scope: Scope) -> Any:
        """Works out an expression: plain Python if the code tells, and else an `Unknown`."""
        self._step()
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return scope.look_up(name)
            case ast.JoinedStr(pieces):
                texts = [text_of(self.value(piece, scope)) for piece in pieces]
                return computed("".join, texts)
            case ast.FormattedValue(inner, _, None):
                return self.value(inner, scope)
            case ast.List(items) | ast.Set(items):
                return self._spread(items, scope)
            case ast.Tuple(items):
                return tuple(self._spread(items, scope))
            case ast.Dict(keys, items):
                key_values = [
                    self.value(key, scope) if key else None for key in keys
                ]
                return self._pairs(key_values, items, scope)
            case ast.Attribute(holder, name):
                return self._member(self.value(holder, scope), name)
            case ast.Subscript(holder, key):
                return self._item(
                    self.value(holder, scope),
                    self.value(key, scope),
                )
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
                return self.call(called, given, self._options(keywords, scope))
            case ast.Lambda():
                return self._function(node, scope)
            case ast.NamedExpr(target, inner):
                result = self.value(inner, scope)
                self._assign(target, result, scope)
                return result
            case ast.IfExp(test, if_true, if_false):
                holds = truth(self.value(test, scope))
                if holds is not None:
                    return self.value(if_true if holds else if_false, scope)
                with self._apart(is_doubtful=True):
                    return either(
                        self.value(if_true, scope),
                        self.value(if_false, scope),
                    )
            case ast.BoolOp(operator, operands):
                is_or = isinstance(operator, ast.Or)
                return self._short_circuit(operands, ends_at=is_or, scope=scope)
            case ast.UnaryOp(ast.Not(), operand):
                holds = truth(self.value(operand, scope))
                return Unknown() if holds is None else not holds
            case ast.BinOp(left, operator, right):
                return self._operate(
                    operator,
                    self.value(left, scope),
                    self.value(right, scope),
                )
            case ast.Compare(left, [comparison], [right]):
                return self._operate(
                    comparison,
                    self.value(left, scope),
                    self.value(right, scope),
                )
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                own_scope = Scope({}, scope)
                return list(
                    self._comprehension(node.elt, node.generators, own_scope),
                )
            case ast.DictComp(key, inner, loops):
                pair = ast.Tuple([key, inner])
                pairs = self._comprehension(pair, loops, Scope({}, scope))
                return computed(dict, list(pairs))

        # Any other expression is unknown, and made from whatever is in it.
        parts = [
            self.value(child, scope)
            for child in ast.iter_child_nodes(node)
            if isinstance(child, ast.expr)
        ]
        return Unknown(sources=sources_of(*parts))

    def _spread(self, nodes: list[ast.expr], scope: Scope) -> list[Any]:
        """The values of a list's items or of a call's arguments, with each `*` unpacked."""
        items = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self._items(self.value(node.value, scope))
            else:
                items.append(self.value(node, scope))
        return items if len(items) < _MAX_ITEMS else [Unknown()]

    def _pairs(
        self,
        keys: list[Any],
        nodes: list[ast.expr],
        scope: Scope,
    ) -> dict[Any, Any]:
        """A dictionary of these keys and the nodes' values. The key None stands for `**`."""
        pairs: dict[Any, Any] = {}
        for key, node in zip(keys, nodes, strict=True):
            value = self.value(node, scope)
            if isinstance(key, str | int):
                pairs[key] = value
            elif key is not None:
                pairs[Unknown()] = value
            elif isinstance(value, dict):
                pairs |= value
        return pairs

    def _options(
        self,
        keywords: list[ast.keyword],
        scope: Scope,
    ) -> dict[str, Any]:
        """A call's keyword arguments, as far as their names are known."""
        names = [keyword.arg for keyword in keywords]
        pairs = self._pairs(
            names,
            [keyword.value for keyword in keywords],
            scope,
        )
        return {
            name: value
            for name, value in pairs.items()
            if isinstance(name, str)
        }

    def _comprehension(
        self,
        element: ast.expr,
        loops: list[ast.comprehension],
        scope: Scope,
    ) -> Iterator[Any]:
        """Yields a comprehension's elements, except those that a filter is sure to drop."""
        if not loops:
            yield self.value(element, scope)
            return
        loop, *inner_loops = loops
        for item in self._items(self.value(loop.iter, scope)):
            self._assign(loop.target, item, scope)
            verdicts = (truth(self.value(test, scope)) for test in loop.ifs)
            if False not in verdicts:
                yield from self._comprehension(element, inner_loops, scope)

    def _short_circuit(
        self,
        operands: list[ast.expr],
        ends_at: bool,
        scope: Scope,
    ) -> Any:
        """The value of an `or`, which `ends_at` True, or of an `and`, which ends at False."""
        undecided = []
        for operand in operands:
            value = self.value(operand, scope)
            holds = truth(value)
            if holds is None:
                undecided.append(value)
            elif holds == ends_at:
                # In `unknown or "name"`, the text is only a fallback.
                is_fallback = undecided and isinstance(value, str) and value
                return Unknown() if is_fallback else value
        return Unknown(sources=sources_of(*undecided)) if undecided else value

    def _operate(self, operator: ast.AST, left: Any, right: Any) -> Any:
        """The value of a binary operator or a comparison. Text may keep unknown parts."""
        is_path = isinstance(left, Unknown) and "file" in left.facts
        if isinstance(operator, ast.Div) and is_path:
            return path_value(posixpath.join(text_of(left), text_of(right)))
        has_text = isinstance(left, str) or isinstance(right, str)
        if isinstance(operator, ast.Add) and has_text:
            return computed("".join, [text_of(left), text_of(right)])
        if isinstance(operator, ast.Mod) and isinstance(left, str):
            given = list(right) if isinstance(right, tuple) else [right]
            pattern = (
                left.replace("{", "{{").replace("}", "}}").replace("%s", "{}")
            )
            return values.call_method(Method(pattern, "format"), given, {})

        if (
            _can_compute(operator, left, right)
            and type(operator) in values.OPERATORS
        ):
            return computed(values.OPERATORS[type(operator)], left, right)
        return Unknown(sources=sources_of(left, right))

    def _member(self, owner: Any, name: str) -> Any:
        """The value of `owner.name`."""
        if isinstance(owner, Unknown):
            if name in owner.facts.get("members", ()):
                return owner.facts["members"][name]
            if "file" in owner.facts and name in _PARTS_OF_A_PATH:
                return Unknown()
            if "file" in owner.facts and name == "parent":
                return path_value(posixpath.dirname(owner.facts["file"]))
            return replace(
                owner,
                path=f"{owner.path}.{name}"[-_MAX_PATH_LENGTH:],
            )
        if isinstance(owner, Instance):
            return self._instance_member(owner, name)
        if isinstance(owner, str | list | dict):
            return Method(owner, name)
        return Unknown()

    def _instance_member(self, owner: Instance, name: str) -> Any:
        """A member of the code's own class or object. A method is bound, a property called."""
        member = owner.members.get(name, Unknown())
        if not isinstance(member, Function) or isinstance(
            member.node,
            ast.Lambda,
        ):
            return member
        decorators = {
            ast.unparse(decorator) for decorator in member.node.decorator_list
        }
        takes_self = owner.of_class and "staticmethod" not in decorators
        if takes_self or "classmethod" in decorators:
            member = replace(member, bound=(owner,))
        return self.call(member, [], {}) if "property" in decorators else member

    def _item(self, owner: Any, key: Any) -> Any:
        """The value of `owner[key]`."""
        if isinstance(owner, Unknown) and key in WORKSPACE_SETTINGS:
            return OWN_WORKSPACE
        if isinstance(owner, Unknown | Instance):
            return self._member(owner, key if isinstance(key, str) else "item")
        is_plain = is_known(key) and (
            not isinstance(owner, str) or is_known(owner)
        )
        if is_plain and isinstance(owner, str | list | tuple | dict):
            try:
                return owner[key]
            except (LookupError, TypeError, ValueError):
                return Unknown()
        return Unknown(sources=sources_of(owner))

    def _function(self, node: Any, scope: Scope) -> Function:
        """The value of a `def` or a `lambda`, with its defaults worked out."""
        signature = node.args
        positional = [*signature.posonlyargs, *signature.args]
        # Positional defaults belong to the last parameters.
        with_defaults = [
            *zip(
                reversed(positional),
                reversed(signature.defaults),
                strict=False,
            ),
            *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
        ]
        defaults = {
            parameter.arg: self.value(default, scope)
            for parameter, default in with_defaults
        }
        return Function(node, scope, defaults)

    def call(
        self,
        called: Any,
        args: list[Any],
        options: dict[str, Any],
    ) -> Any:
        """Follows a call of any value, and returns its result."""
        if isinstance(called, Function):
            return self._call_function(called, [*called.bound, *args], options)
        if isinstance(called, Method):
            return values.call_method(called, args, options)
        if isinstance(called, Instance):
            return self._instantiate(called, args, options)
        if isinstance(called, Unknown):
            return self._call_unknown(called, args, options)
        return Unknown()

    def _instantiate(
        self,
        of_class: Instance,
        args: list[Any],
        options: dict[str, Any],
    ) -> Instance:
        created = Instance(dict(of_class.members), of_class)
        if "__init__" in created.members:
            self.call(self._member(created, "__init__"), args, options)
        else:  # a dataclass
            created.members.update(zip(of_class.members, args, strict=False))
            created.members.update(options)
        return created

    def _call_unknown(
        self,
        called: Unknown,
        args: list[Any],
        options: dict[str, Any],
    ) -> Any:
        """Calls what the code does not define: a built-in that is understood, or a library."""
        name = called.path
        first = args[0] if args else None
        is_listing = isinstance(first, Unknown) and "listed" in first.facts
        if name in ("list", "sorted") and is_listing:
            return first
        if name in values.ARRANGING:
            # Which may have unknown parts.
            makes_text = name.startswith(("str", "os"))
            if makes_text or not any(isinstance(arg, Unknown) for arg in args):
                return computed(values.ARRANGING[name], *args, **options)
        if name in values.COMPUTING and is_known([args, options]):
            return computed(values.COMPUTING[name], *args, **options)
        if name in ("sorted", "set") and isinstance(first, list | tuple | dict):
            # Unknown items cannot be compared, so they stay as they are.
            return list(first)

        call = Call(called, args, options)
        callbacks = [
            value
            for value in (*args, *options.values())
            if isinstance(value, Function)
        ]
        if callbacks:
            return self._call_back(call, callbacks)
        return self._outside_call(call)

    def _call_back(self, call: Call, functions: list[Function]) -> Any:
        """Follows the code's own functions where a library is given them to call.

        Such calls are `pool.submit(f, x)`, `rows.transform(f)` and `Thread(target=f)`.
        """
        function = functions[0]
        args = call.args[1:]
        if call.name == "map" and args:
            items = zip(*map(self._items, args), strict=False)
            return [self.call(function, list(item), {}) for item in items]
        if call.name == "partial":
            defaults = {**function.defaults, **call.options}
            return replace(
                function,
                bound=(*function.bound, *args),
                defaults=defaults,
            )
        if call.name == "submit":
            return self.call(function, args, call.options)
        if call.name in ("transform", "pipe") and call.args[:1] == [function]:
            return self.call(function, [call.called, *args], call.options)

        # Whatever is handed a function may call it, any number of times.
        given = call.options.get("args")
        named = call.options.get("kwargs")
        rows = Unknown("rows", call.called.sources)
        results = []
        with self._apart(is_doubtful=True):
            for callback in functions:
                its_args = (
                    list(given) if isinstance(given, list | tuple) else [rows]
                )
                its_options = named if isinstance(named, dict) else {}
                results.append(self.call(callback, its_args, its_options))
        return Unknown(sources=call.called.sources | sources_of(args, results))

    def _call_function(
        self,
        function: Function,
        args: list[Any],
        options: dict[str, Any],
    ) -> Any:
        """Follows one of the code's own functions, and returns what is known of its result.

        A recursive call, or one that is too deep, is not followed.
        """
        is_recursive = any(
            call.function.node is function.node for call in self._calls
        )
        if is_recursive or len(self._calls) >= _MAX_CALL_DEPTH:
            return Unknown(sources=sources_of(*args))
        variables = function.bind(args, options)
        body = function.node.body
        returns: list[Any] = []
        self._calls.append(_OpenCall(function, returns))
        try:
            with self._apart():
                statements = (
                    body if isinstance(body, list) else [ast.Return(body)]
                )
                self.block(statements, Scope(variables, function.scope))
        finally:
            self._calls.pop()
        return either(*returns) if returns else None


def _merge_into(variables: dict[str, Any], ends: list[dict[str, Any]]) -> None:
    """Sets each variable that a branch changed to what is known of it after any branch."""
    changed = set()
    for end in ends:
        for name, value in end.items():
            if name in variables:
                is_changed = value is not variables[name]
            else:
                # `globals()` is the branch's own copy.
                is_changed = value is not end
            if is_changed:
                changed.add(name)
    for name in changed:
        variables[name] = either(*(end[name] for end in ends if name in end))


def _names_changed_in(body: list[ast.stmt]) -> Iterator[str]:
    """Yields each variable that these statements assign to, or pop an item from."""
    for statement in body:
        for node in ast.walk(statement):
            match node:
                case ast.Name(name, ast.Store()):
                    yield name
                case ast.Call(ast.Attribute(ast.Name(name), "pop" | "popleft")):
                    yield name


def _can_compute(operator: ast.AST, left: Any, right: Any) -> bool:
    """Whether enough is known of two operands to apply the operator to them."""
    # A dictionary's keys suffice to look one up.
    is_lookup = isinstance(operator, ast.In | ast.NotIn) and isinstance(
        right,
        dict,
    )
    if is_known([left, list(right) if is_lookup else right]):
        return True
    if isinstance(operator, ast.Is | ast.IsNot):
        return not isinstance(left, Unknown | str)
    # Two lists, or two dictionaries, can be joined whatever is in them.
    are_alike = type(left) is type(right) and type(left) in (list, dict)
    return isinstance(operator, ast.Add | ast.BitOr) and are_alike
