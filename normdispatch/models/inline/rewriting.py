"""Compile a copy of a function in which a runtime sees every call and operator. The original is not changed.

The runtime may answer with a deferred value. Such a value can be bound to a local name, operated on, passed to a call
or returned, all of which the runtime sees. Every other use of an expression is wrapped in `runtime.evaluate`.
"""

import __future__

import ast
import dis
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, Protocol

_RUNTIME = "_normdispatch_"
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul"}
# Through these names, a deferred value could leave a function unseen.
_READ_THE_FRAME = frozenset({"locals", "vars", "dir", "globals", "eval", "exec", "currentframe", "_getframe"})
# A method of an imported module is called by other instructions than any other method.
_PADDING = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Runtime(Protocol):
    """`operator` is the standard module, and `methods` are the names whose calls go to `call_method`."""

    methods: frozenset[str]
    operator: Any
    call: Callable[..., Any]
    call_method: Callable[..., Any]
    operate: Callable[..., Any]
    pack: Callable[..., Any]
    evaluate: Callable[..., Any]
    before_write: Callable[..., Any]


def rewritten(function: FunctionType, runtime: Runtime) -> FunctionType | None:
    """Return None if the source is missing or out of date, or the function cannot be rewritten safely."""
    if _RUNTIME in function.__code__.co_freevars:  # It was rewritten with the function that defines it.
        return function
    code = _rewritten_code(function.__code__, function.__code__.co_filename, function.__qualname__, runtime.methods)
    if code is None:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(CellType(runtime) if name == _RUNTIME else cells[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.cache
def _rewritten_code(code: CodeType, file: str, qualified_name: str, methods: frozenset[str]) -> CodeType | None:
    """The file is part of the key, because equal code objects may come from different files."""
    if code.co_flags & _SUSPENDS or any(_READ_THE_FRAME.intersection(it.co_names) for it in nested_code(code)):
        return None
    definition = _definition(code)
    if definition is None or any(isinstance(it, ast.Global | ast.Nonlocal) for it in ast.walk(definition)):
        return None
    # The file may have been edited since it was imported.
    if _contents(_compiled(definition, code, qualified_name)) != _contents(code):
        return None
    rewriter = _Rewriter(methods, _private_lists(definition), may_return_deferred=True)
    definition.body = list(map(rewriter.visit, definition.body))
    return _compiled(definition, code, qualified_name)


def _definition(code: CodeType) -> ast.FunctionDef | None:
    try:
        lines, first = inspect.getsourcelines(code)
        is_indented = lines[0][0].isspace()
        # Removing the indentation instead would change the function's multi-line strings.
        tree: Any = ast.parse("if 1:\n" * is_indented + "".join(lines))
    except (OSError, SyntaxError):
        return None
    definition = ast.increment_lineno(tree.body[0].body[0] if is_indented else tree.body[0], first - 1 - is_indented)
    if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
        return None
    if getattr(definition, "type_params", None):  # These put the function in one more scope.
        return None
    definition.decorator_list = []
    return definition


def _compiled(definition: ast.FunctionDef, original: CodeType, qualified_name: str) -> CodeType:
    """Compile it in a function that has its free variables, and in its class, which mangles its private names."""
    scopes = qualified_name.split(".")
    classes = [name for name, inner in itertools.pairwise(scopes) if "<locals>" not in (name, inner)]
    owner = classes[-1] if classes and classes[-1].isidentifier() else "_"
    module: Any = ast.parse(f"def outer({', '.join([_RUNTIME, *original.co_freevars])}):\n class {owner}: pass")
    outer = module.body[0]
    outer.body[0].body = [definition]
    # The name of the class must still mean the module's class, and not this one.
    outer.body[:0] = [] if owner in original.co_freevars else [ast.Global([owner])]
    # `from __future__ import annotations` decides whether the annotations of nested functions are evaluated.
    flags = original.co_flags & __future__.annotations.compiler_flag
    code: CodeType = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, True)
    for name in ("outer", owner, definition.name):
        code = next(it for it in code.co_consts if isinstance(it, CodeType) and it.co_name == name)
    return code


def _contents(code: CodeType) -> list[object]:
    """Return the instructions, without what depends on the code around the function."""
    contents: list[object] = []
    for step in (step for it in nested_code(code) for step in dis.get_instructions(it)):
        is_place = step.opcode in dis.hasjrel + dis.hasjabs or isinstance(step.argval, CodeType)
        is_qualified_name = isinstance(step.argval, str) and "<locals>" in step.argval
        if step.opname not in _PADDING:
            argument = None if is_place or is_qualified_name else step.argval
            contents.append((step.opname.replace("METHOD", "ATTR"), argument))
    return contents


def _runtime(*path: str) -> ast.expr:
    node: ast.expr = ast.Name(_RUNTIME, ast.Load())
    for name in path:
        node = ast.Attribute(node, name, ast.Load())
    return node


def _ask(at: ast.AST, name: str, *arguments: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.expr:
    return ast.copy_location(ast.Call(_runtime(name), list(arguments), list(keywords)), at)


def _binds_only_names(target: ast.expr) -> bool:
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    return all(isinstance(part, ast.Name) for part in parts)


def _private_lists(definition: ast.FunctionDef) -> set[str]:
    """Return the names of lists that only collect results for a tuple. They can hold a deferred value safely."""
    made: Counter[str] = Counter()
    used: Counter[str] = Counter()
    mentioned: Counter[str] = Counter()
    for node in ast.walk(definition):
        match node:
            case ast.Assign([ast.Name(name)], ast.List()):
                made[name] += 1
            case ast.Call(ast.Attribute(ast.Name(name), "append"), [_]):
                used[name] += 1
            case ast.Call(ast.Name("len" | "tuple"), [ast.Name(name)]):
                used[name] += 1
            case ast.Name(name) | ast.arg(name):
                mentioned[name] += 1
    return {name for name in made if made[name] + used[name] == mentioned[name]}


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is never deferred, and `deferrable` one whose value may be."""

    def __init__(self, methods: frozenset[str], lists: set[str], may_return_deferred: bool) -> None:
        self._methods, self._lists, self._may_return_deferred = methods, lists, may_return_deferred

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):
            return node
        if isinstance(node, ast.Name | ast.Call | ast.BinOp | ast.Subscript) and not self._is_target(node):
            return _ask(node, "evaluate", self.deferrable(node))
        return super().visit(node)

    def deferrable(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name():
                return node
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._operation(node, _OPERATORS[type(op)], left, right)
            case ast.BinOp():
                self.generic_visit(node)
            case ast.Subscript():
                node.value, node.slice = self.deferrable(node.value), self.visit(node.slice)
            case ast.IfExp():
                node.test = self.visit(node.test)
                node.body, node.orelse = self.deferrable(node.body), self.deferrable(node.orelse)
            case ast.Starred():
                node.value = self.deferrable(node.value)
            case ast.Tuple():
                node.elts = list(map(self.deferrable, node.elts))
                return _ask(node, "pack", node)
            case _:
                node = self.visit(node)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        """A deferred tensor knows its shape and dtype, and evaluates itself for any other attribute."""
        node.value = self.visit(node.value) if self._is_target(node) else self.deferrable(node.value)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        """Only targets come here."""
        node.value, node.slice = _ask(node, "before_write", self.visit(node.value)), self.visit(node.slice)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if not all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return self.generic_visit(node)
        node.left = self.deferrable(node.left) if _is_none(node.comparators) else self.visit(node.left)
        node.comparators = list(map(self.visit, node.comparators))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if not all(map(_binds_only_names, node.targets)):
            return self.generic_visit(node)
        node.value = self.deferrable(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        current = ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
        # The names in `operator` differ from those in `ast` for these.
        name = _OPERATORS.get(type(node.op)) or type(node.op).__name__.lower().removeprefix("bit")
        value = self._operation(node, f"i{name}", current, node.value)
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        if node.value is None or not self._may_return_deferred:
            return self.generic_visit(node)
        node.value = self.deferrable(node.value)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Code that is not rewritten may call a nested function, so that must return a real value."""
        return _Rewriter(self._methods, self._lists, may_return_deferred=False).generic_visit(node)

    def _call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Name("super"), []):
                return node  # It reads the frame that calls it.
            case ast.Call(ast.Attribute(ast.Name(name), "append"), [item]) if name in self._lists:
                node.args = [self.deferrable(item)]
                return node
            case ast.Call(ast.Name("tuple"), [ast.Name(name)]) if name in self._lists:
                return _ask(node, "pack", node)
        arguments = list(map(self.deferrable, node.args))
        for keyword in node.keywords:
            keyword.value = self.deferrable(keyword.value)
        if isinstance(node.func, ast.Attribute) and node.func.attr in self._methods:
            owner, method = self.deferrable(node.func.value), ast.Constant(node.func.attr)
            return _ask(node, "call_method", owner, method, *arguments, keywords=node.keywords)
        return _ask(node, "call", self.deferrable(node.func), *arguments, keywords=node.keywords)

    def _operation(self, at: ast.AST, name: str, left: ast.expr, right: ast.expr) -> ast.expr:
        return _ask(at, "operate", _runtime("operator", name), self.deferrable(left), self.deferrable(right))

    @staticmethod
    def _is_target(node: ast.AST) -> bool:
        return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def _is_none(nodes: list[ast.expr]) -> bool:
    return all(isinstance(node, ast.Constant) and node.value is None for node in nodes)
