"""Compile a copy of a function in which a runtime sees every call, operator and write. The original is not changed.

The runtime may answer with a deferred value. The copy hands that on only where `liveness` proves that nothing reads it
again, and has it evaluated everywhere else.
"""

import __future__

import ast
import copy
import dis
import functools
import inspect
import itertools
from collections.abc import Collection
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from normdispatch.models.rewrite.liveness import ALWAYS, KNOWN_ATTRIBUTES, LAST_ITEM, NEVER, Condition, Flag, Liveness
from normdispatch.nn.reach import nested_code

# The copy takes this keyword, which says what its caller reads of the result.
WANTED = "_normdispatch_wanted"
# A deferred value can be the owner of these methods.
METHODS = frozenset(
    "matmul mm bmm scale multiply divide add astype cast reshape flatten transpose contiguous softmax mean".split()  # noqa: SIM905
)

_RUNTIME, _ALIVE = "_normdispatch_", "_normdispatch_alive"
# The names in `operator` differ from those in `ast` for these.
_OPERATORS = {ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul", ast.BitAnd: "and_", ast.BitOr: "or_"}
# Through these names, a deferred value could leave a function unseen.
_READ_THE_FRAME = frozenset({"locals", "vars", "dir", "globals", "eval", "exec", "currentframe", "_getframe"})
# A warning or a log record names the file and line of its call, so that call stays in the copy.
_REPORT_THEIR_CALLER = frozenset({"warn", "warning", "debug", "info", "error", "critical", "exception"})
# A method of an imported module is called by other instructions than any other method.
_PADDING = frozenset({"PUSH_NULL", "EXTENDED_ARG", "NOP"})
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Rewriting(NamedTuple):
    code: CodeType
    drops_an_item: bool  # These two are as in `Liveness`.
    kept_for_caller: set[frozenset[Flag]]


def rewritten(function: FunctionType, runtime: object) -> FunctionType | None:
    """Return None if the source is missing or out of date, or the function cannot be rewritten safely."""
    if (rewriting := rewriting_of(function)) is None:
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(CellType(runtime) if name == _RUNTIME else cells[name] for name in rewriting.code.co_freevars)
    twin = FunctionType(rewriting.code, function.__globals__, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = {**(function.__kwdefaults__ or {}), WANTED: None}
    return twin


def rewriting_of(function: object) -> Rewriting | None:
    if not isinstance(function, FunctionType):
        return None
    return _rewriting(function.__code__, function.__code__.co_filename, function.__qualname__)


@functools.cache
def _rewriting(code: CodeType, file: str, qualified_name: str) -> Rewriting | None:
    """The file is part of the key, because equal code objects may come from different files."""
    if code.co_flags & _SUSPENDS or any(_READ_THE_FRAME.intersection(it.co_names) for it in nested_code(code)):
        return None
    definition = _definition(code)
    if definition is None or any(isinstance(it, ast.Nonlocal) for it in ast.walk(definition)):
        return None
    # The file may have been edited since it was imported.
    if _contents(_compiled(definition, code, qualified_name)) != _contents(code):
        return None
    liveness = Liveness(definition, code.co_cellvars)
    may_be_deferred = {*code.co_varnames} - liveness.untracked - {"self"}
    given = [
        it.arg
        for it in ast.iter_child_nodes(definition.args)
        if isinstance(it, ast.arg) and it.arg not in may_be_deferred
    ]
    start = [ast.copy_location(_parsed(f"{it} = {_RUNTIME}.evaluate({it})", "exec")[0], definition) for it in given]
    start += [ast.copy_location(_parsed(f"{_ALIVE} = {_RUNTIME}.current.alive", "exec")[0], definition)]
    definition.body = [*start, *map(_Rewriter(liveness, may_be_deferred).visit, definition.body)]
    definition.args.kwonlyargs.append(ast.arg(WANTED))
    definition.args.kw_defaults.append(ast.Constant(None))
    return Rewriting(_compiled(definition, code, qualified_name), liveness.drops_an_item, liveness.kept_for_caller)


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


def _parsed(source: str, mode: str = "eval") -> Any:
    """The nodes get no lines of their own, so that a traceback shows those of the code around them."""
    tree: Any = ast.parse(source, mode=mode)
    for node in ast.walk(tree):
        for name in node._attributes:
            delattr(node, name)
    return tree.body


def _ask(at: ast.AST, name: str, *arguments: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.expr:
    return ast.copy_location(ast.Call(_parsed(f"{_RUNTIME}.{name}"), list(arguments), list(keywords)), at)


def _unless_idle(watched: ast.expr, plain: ast.expr) -> ast.expr:
    """A name and its attributes need no watching while the thread has no deferred value, which is most of the time."""
    root = plain
    while isinstance(root, ast.Attribute):
        root = root.value
    return (
        ast.copy_location(ast.IfExp(_parsed(_ALIVE), watched, plain), plain) if isinstance(root, ast.Name) else watched
    )


def _source(condition: Condition) -> str:
    def test(path: tuple[str, ...], value: int) -> str:
        if not path:
            return f"({WANTED} is None or {WANTED}({value}))"
        return f"{_RUNTIME}.may_be({value}, lambda: {path[0]}, {path[1:]})"

    alternatives = (" and ".join(test(*it) for it in sorted(flags)) or "True" for flags in condition)
    return " or ".join(sorted(alternatives)) or "False"


class _Rewriter(ast.NodeTransformer):
    """`visit` gives an expression whose value is never deferred, and `moved` one whose value may be."""

    def __init__(self, liveness: Liveness, may_be_deferred: set[str]) -> None:
        self._liveness, self._tracked = liveness, may_be_deferred

    def visit(self, node: ast.AST) -> Any:
        # A nested function is rewritten when it is called.
        if isinstance(node, ast.pattern | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node
        if isinstance(node, ast.Name | ast.Call | ast.BinOp | ast.Subscript | ast.IfExp) and not _is_target(node):
            return self._evaluated_if(ALWAYS, self._expression(node))
        return super().visit(node)

    def moved(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name():
                return self._evaluated_if(self._liveness.read_again.get(node, ALWAYS), node)
            case ast.Tuple(items) if not any(isinstance(it, ast.Starred) for it in items):
                node.elts = list(map(self._item, items))
                return node
        return self._expression(node)

    def _expression(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name() | ast.Call(ast.Name("super"), []):  # The latter reads the frame that calls it.
                return node
            case ast.Call(ast.Attribute(_, name)) if name in _REPORT_THEIR_CALLER:
                self.generic_visit(node)
                node.func = _ask(node, "before_write", node.func)
                return node
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, operator, right):
                return self._operation(node, "", operator, left, right)
            case ast.Subscript(value, ast.Name() | ast.Compare() | ast.BinOp() | ast.Call() as index):
                return _ask(
                    node, "operate", _parsed(f"{_RUNTIME}.operator.getitem"), self.moved(value), self.visit(index)
                )
            case ast.Subscript(value, index):
                node.value = _ask(node, "before_read", self._whole(value), ast.Constant("__getitem__"))
                node.slice = self.visit(index)
                return node
            case ast.IfExp(test, then, otherwise):
                node.test, node.body, node.orelse = self.visit(test), self.moved(then), self.moved(otherwise)
                return node
        result: ast.expr = super().visit(node)
        return result

    def _whole(self, node: ast.expr) -> ast.expr:
        """A tuple keeps the items that nothing reads as they are."""
        return self._evaluated_if(ALWAYS, self.moved(node))

    def _evaluated_if(self, condition: Condition, node: ast.expr) -> ast.expr:
        is_plain = isinstance(node, ast.Constant | ast.Attribute | ast.Tuple | ast.Compare)
        if condition == NEVER or is_plain or (isinstance(node, ast.Name) and node.id not in self._tracked):
            return node
        if condition == ALWAYS:
            return _unless_idle(_ask(node, "evaluate", node), node)
        return _unless_idle(_ask(node, "evaluate_if", node, _parsed(f"lambda: {_source(condition)}")), node)

    def _call(self, node: ast.Call) -> ast.expr:
        demand = self._liveness.demands.get(node, (ALWAYS,))
        tests = ", ".join(f"lambda: {_source(it)}" for it in demand)
        wanted = (
            "None"
            if set(demand) == {ALWAYS}
            else f"lambda _index_: ({tests})[_index_ if _index_ < {LAST_ITEM} else -1]()"
        )
        arguments = list(map(self._argument, node.args))
        for keyword in node.keywords:
            keyword.value = self._argument(keyword.value) if keyword.arg else self.visit(keyword.value)
        if isinstance(node.func, ast.Attribute) and node.func.attr in METHODS:
            owner, method = self.moved(node.func.value), ast.Constant(node.func.attr)
            return _ask(node, "call_method", owner, method, *arguments, keywords=node.keywords)
        return _ask(node, "call", _parsed(wanted), self.visit(node.func), *arguments, keywords=node.keywords)

    def _argument(self, node: ast.expr) -> ast.expr:
        """A helper may get a value that is read again, and yet not use it."""
        condition = self._liveness.read_again.get(node, ALWAYS)
        if not isinstance(node, ast.Name) or condition == NEVER or node.id not in self._tracked:
            return self.moved(node)
        return _unless_idle(_ask(node, "lend", node, _parsed(f"lambda: {_source(condition)}")), node)

    def _item(self, node: ast.expr) -> ast.expr:
        """An item that nothing reads may stay deferred, and is no second reader of a name."""
        demand = self._liveness.demands.get(node, (ALWAYS,))[0]
        return self._evaluated_if(demand, node if isinstance(node, ast.Name) else self.moved(node))

    def _operation(self, at: ast.AST, prefix: str, operator: ast.operator, left: ast.expr, right: ast.expr) -> ast.expr:
        name = prefix + _OPERATORS.get(type(operator), type(operator).__name__.lower().removeprefix("bit"))
        function = _parsed(f"{_RUNTIME}.operator.{name.rstrip('_') if prefix else name}")
        return _ask(at, "operate", function, self.moved(left), self.moved(right))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if _is_target(node):
            node.value = _ask(node, "before_write", self.visit(node.value))
        elif not (node.attr in KNOWN_ATTRIBUTES and isinstance(node.value, ast.Name)):
            plain = copy.deepcopy(node)
            node.value = _ask(node, "before_read", self.moved(node.value), ast.Constant(node.attr))
            return _unless_idle(node, plain)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        """Only targets come here."""
        node.value, node.slice = _ask(node, "before_write", self.visit(node.value)), self.visit(node.slice)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        match node:
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node.targets:
            case [ast.Name(name)] if name in self._tracked:
                node.value = self.moved(node.value)
            case [ast.Tuple(parts) | ast.List(parts)] if all(isinstance(it, ast.Name) for it in parts):
                node.value = self._whole(node.value)
            case _:
                self.generic_visit(node)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return (
            node if node.value is None else self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        before = ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
        self._liveness.read_again[before] = self._liveness.read_again.get(node.target, ALWAYS)
        value = self._operation(node, "i", node.op, before, node.value)
        value = self._evaluated_if(NEVER if before.id in self._tracked else ALWAYS, value)
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if node not in self._liveness.extensions or not isinstance(node.value, ast.Call):
            return self.generic_visit(node)
        node.value.args = list(map(self._item, node.value.args))
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        node.value = node.value and self.moved(node.value)
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = _ask(node.context_expr, "managed", node.context_expr)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = _ask(node.iter, "iterated", node.iter)
        return node


def _is_target(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
