"""Find out, for each use of a name in a function, whether its value may be read again.

The answer is a condition on flags, such as `output_attentions`, and on which items of the result the caller reads.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from normdispatch.models.rewrite.sequences import extensions, tested_for_tuple

# A deferred value knows these without being computed.
KNOWN_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "stop_gradient"})
# The items of a tuple are told apart up to this index, which stands for all later ones too.
LAST_ITEM = 4
_MOST_ALTERNATIVES = 8
_UNFOLLOWED = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.NamedExpr, ast.Try, ast.Match


class Flag(NamedTuple):
    """A name with attributes has this truth value. Without a name, the caller reads this item of the result."""

    path: tuple[str, ...]
    value: int


Condition = frozenset[frozenset[Flag]]  # It holds if all the flags of any one set do.
ALWAYS, NEVER = Condition([frozenset()]), Condition()
Demand = tuple[Condition, ...]  # This says when each item of a value is read.
_ALL, _NONE = (ALWAYS,) * (LAST_ITEM + 1), (NEVER,) * (LAST_ITEM + 1)
_RESULT = tuple(Condition([frozenset([Flag((), index)])]) for index in range(LAST_ITEM + 1))
_Live = dict[str, Demand]
_Arms = dict[ast.AST, bool]  # This says in which arm of each conditional expression a use lies.


def _either(*conditions: Condition) -> Condition:
    sets = {flags for condition in conditions for flags in condition}
    least = Condition(flags for flags in sets if not any(other < flags for other in sets))
    return least if len(least) <= _MOST_ALTERNATIVES else ALWAYS


def _both(first: Condition, second: Condition) -> Condition:
    return _either(Condition(a | b for a in first for b in second))


def _joined(*lives: _Live) -> _Live:
    names = {name for live in lives for name in live}
    return {name: tuple(map(_either, *(live.get(name, _NONE) for live in lives))) for name in names}


def _when(test: ast.expr, value: bool) -> Condition:
    """Return a condition that holds whenever the test has this value."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _when(operand, not value)
        case ast.BoolOp(operator, [first, *others]):
            rest = others[0] if len(others) == 1 else ast.BoolOp(operator, others)
            combine = _both if isinstance(operator, ast.And) == value else _either
            return combine(_when(first, value), _when(rest, value))
    attributes: list[str] = []
    while isinstance(test, ast.Attribute):
        attributes, test = [test.attr, *attributes], test.value
    return Condition([frozenset([Flag((test.id, *attributes), value)])]) if isinstance(test, ast.Name) else ALWAYS


def _names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {it.id for node in nodes for it in ast.walk(node) if isinstance(it, ast.Name)}


def _unfollowed(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):  # Its body captures what it reads.
        return [it for it in ast.iter_child_nodes(node) if not isinstance(it, ast.stmt)]
    suppresses = isinstance(node, ast.With) and any("suppress" in ast.unparse(it) for it in node.items)
    return [node] if suppresses or isinstance(node, (*_UNFOLLOWED, getattr(ast, "TryStar", ast.Try))) else []


class Liveness:
    def __init__(self, definition: ast.FunctionDef, captured: Iterable[str]) -> None:
        """Nested functions share the names in `captured`."""
        self.read_again: dict[ast.AST, Condition] = {}  # This has each use of a name.
        self.demands: dict[ast.AST, Demand] = {}  # This has each expression.
        inner = [it for statement in definition.body for it in ast.walk(statement)]
        # These names may be read at any time, so they never hold a deferred value.
        self.untracked = _names_in(part for it in inner for part in _unfollowed(it)).union(captured)
        self.untracked |= {name for it in inner if isinstance(it, ast.Global) for name in it.names}
        self.extensions = {node: it for node, it in extensions(definition).items() if it.name not in self.untracked}
        self._lists = {it.name for node, it in self.extensions.items() if isinstance(node, ast.Expr)}
        self._assigned_in_passing = [it.target for it in inner if isinstance(it, ast.NamedExpr)]
        self._loops: list[_Live] = []  # Each has what is read after a `break` or a `continue`.
        self._block(definition.body, {})

    @property
    def drops_an_item(self) -> bool:
        """Return whether the function may read only part of some call's result."""
        demands = (it for node, it in self.demands.items() if isinstance(node, ast.Call))
        return any(len(set(it)) > 1 and it != _RESULT for it in demands)

    @property
    def kept_for_caller(self) -> set[frozenset[Flag]]:
        """Return each set of flags under which some value lives on only to be a later item of the result."""
        calls = (it for it in self.demands if isinstance(it, ast.Call) and getattr(it.func, "id", "") != "tuple")
        of_calls = (part for it in calls for part in self.demands[it][1:])
        sets = {flags for it in (*self.read_again.values(), *of_calls) for flags in it}
        return {flags for flags in sets if any(not it.path and it.value for it in flags)}

    def _block(self, statements: Sequence[ast.stmt], live: _Live) -> _Live:
        """Return what is read from before the statements on, given what is read after them."""
        for statement in reversed(statements):
            live = self._written(self._assigned_in_passing, self._statement(statement, live), is_certain=False)
        return live

    def _statement(self, node: ast.stmt, live: _Live) -> _Live:
        if extension := self.extensions.get(node):
            places = range(LAST_ITEM + 1)[min(extension.places.start, LAST_ITEM) : extension.places.stop]
            demand = _either(*(self._demand(extension.name, live)[it] for it in places))
            return self._read(extension.items, live, (demand,) * len(_ALL))
        match node:
            case ast.Return(value):
                return self._read([value] if value else [], {}, _RESULT)
            case ast.Assign([ast.Name(name) as target], value) | ast.AnnAssign(
                ast.Name(name) as target, _, ast.expr() as value
            ):
                return self._read([value], self._written([target], live), self._demand(name, live))
            case ast.Assign([ast.Tuple(parts) | ast.List(parts)], value) if all(
                isinstance(it, ast.Name) for it in parts
            ):
                items = [_either(*self._demand(name, live)) for part in parts for name in _names_in([part])]
                of_items = *[*items, *_ALL][:LAST_ITEM], _either(*items[LAST_ITEM:] or _ALL)
                return self._read([value], self._written(parts, live), of_items)
            case ast.AugAssign(target, _, value):
                return self._read([target, value], self._written([target], live))
            case ast.If(test, body, otherwise):
                then, other = self._block(body, live), self._block(otherwise, live)
                if (tested := tested_for_tuple(test)) and tested.id in other:  # There it has no later items.
                    other = other | {tested.id: (_either(*other[tested.id]), *_NONE[1:])}
                return self._read([test], self._branched(test, then, other))
            case ast.While(head, body, otherwise) | ast.For(_, head, body, otherwise):
                after, start = _joined(live, self._block(otherwise, live)), None
                targets = [node.target] if isinstance(node, ast.For) else []
                while start != (start := after):
                    self._loops.append(start)
                    inside = self._read(
                        [ast.Tuple(targets, ast.Store())], self._written(targets, self._block(body, start))
                    )
                    after = self._read([head], _joined(self._loops.pop(), inside))
                return after
            case ast.Break() | ast.Continue():
                return self._loops[-1]
            case ast.With(items, body):
                return self._read(items, self._written(items, self._block(body, live)))
        jumps = any(isinstance(it, ast.Break | ast.Continue) for it in ast.walk(node))
        live = _joined(live, *self._loops[-1:]) if jumps else live
        # A name that an unknown statement may assign stays live, but can no longer serve as a flag.
        weakened = self._written([node], live, is_certain=isinstance(node, ast.Assign | ast.Delete))
        return self._read([node], weakened)

    def _demand(self, name: str, live: _Live) -> Demand:
        return _ALL if name in self.untracked else live.get(name, _NONE)

    def _branched(self, test: ast.expr, then: _Live, otherwise: _Live) -> _Live:
        yes, no = _when(test, True), _when(test, False)

        def merged(first: Condition, second: Condition) -> Condition:
            return _either(first & second, _both(yes, first), _both(no, second))

        return {it: tuple(map(merged, then.get(it, _NONE), otherwise.get(it, _NONE))) for it in {*then, *otherwise}}

    def _written(self, targets: Sequence[ast.AST], live: _Live, is_certain: bool = True) -> _Live:
        """Before a write, its name holds another value, which tells nothing of later tests."""
        stores = [
            it for node in targets for it in ast.walk(node) if not isinstance(getattr(it, "ctx", ast.Load()), ast.Load)
        ]
        names = {it.id for it in stores if isinstance(it, ast.Name)}
        attributes = {it.attr for it in stores if isinstance(it, ast.Attribute)}

        def stays(flag: Flag) -> bool:
            return names.isdisjoint(flag.path[:1]) and attributes.isdisjoint(flag.path[1:])

        def weakened(condition: Condition) -> Condition:
            return _either(Condition(frozenset(filter(stays, flags)) for flags in condition))

        return {name: tuple(map(weakened, it)) for name, it in live.items() if not (is_certain and name in names)}

    def _read(self, nodes: Sequence[ast.AST], live: _Live, demand: Demand = _ALL) -> _Live:
        """Any other use in the same statement counts as a later one, so the order of evaluation does not matter."""
        uses = [use for node in nodes for use in self._uses(node, demand, {})]
        for node, _, arms in uses:
            beside = (
                other_demand
                for other, other_demand, other_arms in uses
                if other.id == node.id
                and other is not node
                and all(arms.get(it, arm) == arm for it, arm in other_arms.items())
            )
            self.read_again[node] = _either(*self._demand(node.id, live), *(it for items in beside for it in items))
        return _joined(live, *({node.id: it} for node, it, _ in uses))

    def _uses(self, node: ast.AST, demand: Demand, arms: _Arms) -> Iterator[tuple[ast.Name, Demand, _Arms]]:
        self.demands[node] = demand
        match node:
            case ast.Name(name):
                yield node, (_either(*demand),) * len(demand) if name in self._lists else demand, arms
            case ast.Call(ast.Name("tuple" | "len" as function), [ast.Name(name) as built]) if name in self._lists:
                yield built, demand if function == "tuple" else _NONE, arms
            case ast.Call() | ast.Compare() if tested := tested_for_tuple(node):
                yield tested, (ALWAYS, *_NONE[1:]), arms
            case ast.Attribute(ast.Name(), name, ast.Load()) if name in KNOWN_ATTRIBUTES:
                pass
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                pass
            case ast.Tuple(items, ast.Load()) if not any(isinstance(it, ast.Starred) for it in items):
                for index, item in enumerate(items):
                    yield from self._uses(item, (demand[min(index, LAST_ITEM)],) * len(demand), arms)
            case ast.Subscript(value, ast.Constant(int(index)), ast.Load()) if index < LAST_ITEM:
                yield from self._uses(value, (*_NONE[:index], _either(*demand), *_NONE[index + 1 :]), arms)
            case ast.IfExp(test, then, otherwise):
                yield from self._uses(test, _ALL, arms)
                for truth, arm in (True, then), (False, otherwise):
                    yield from self._uses(
                        arm, tuple(_both(_when(test, truth), it) for it in demand), arms | {node: truth}
                    )
            case _:
                for child in ast.iter_child_nodes(node):
                    if not (isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store | ast.Del)):
                        yield from self._uses(child, _ALL, arms)
