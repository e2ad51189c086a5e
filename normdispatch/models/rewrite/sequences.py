"""Find the tuples and lists that a function builds item by item, as many do for their result."""

import ast
from types import UnionType
from typing import NamedTuple


class Extension(NamedTuple):
    """A statement adds the items to the sequence of this name."""

    name: str
    items: list[ast.expr]
    places: slice  # They land somewhere in this part of it.


def extensions(definition: ast.FunctionDef) -> dict[ast.AST, Extension]:
    nodes = list(ast.walk(definition))
    added = {node: it for node in nodes if isinstance(node, ast.stmt) and (it := _added(node))}
    repeated, returned = (_inside(nodes, kind) for kind in (ast.For | ast.While, ast.Return))
    starts = {it.targets[0]: it.value for it in definition.body if isinstance(it, ast.Assign) and len(it.targets) == 1}
    owners = {owner for owner, _ in added.values()}
    found: dict[ast.AST, Extension] = {}
    for node, (owner, items) in added.items():
        others = {it for it in nodes if isinstance(it, ast.Name) and it.id == owner.id and it not in owners}
        stores = [
            it for it in others if isinstance(it.ctx, ast.Store) and (it.lineno <= node.lineno or node in repeated)
        ]
        start = starts.get(stores[0]) if len(stores) == 1 and stores[0].lineno < node.lineno else None
        if not isinstance(start, ast.List | ast.Tuple) or any(isinstance(it, ast.Starred) for it in start.elts):
            continue
        # Another name for a list would see what is added to it later.
        if isinstance(start, ast.List) != isinstance(node, ast.Expr) or (
            isinstance(start, ast.List) and others - {*stores} - returned
        ):
            continue
        so_far = [other for other, (name, _) in added.items() if name.id == owner.id and other.lineno <= node.lineno]
        end = None if repeated.intersection(so_far) else len(start.elts) + sum(len(added[it][1]) for it in so_far)
        found[node] = Extension(owner.id, items, slice(len(start.elts), end))
    return found


def tested_for_tuple(test: ast.AST) -> ast.Name | None:
    """Return the name in `isinstance(name, tuple)` or `type(name) is tuple`."""
    match test:
        case ast.Call(ast.Name("isinstance"), [ast.Name() as name, ast.Name("tuple")]):
            return name
        case ast.Compare(ast.Call(ast.Name("type"), [ast.Name() as name]), [ast.Is()], [ast.Name("tuple")]):
            return name
    return None


def _added(node: ast.stmt) -> tuple[ast.Name, list[ast.expr]] | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, "append"), [item], [])) if not isinstance(
            item, ast.Starred
        ):
            return name, [item]
        case ast.AugAssign(ast.Name() as name, ast.Add(), ast.Tuple(items)):
            return None if any(isinstance(it, ast.Starred) for it in items) else (name, items)
    return None


def _inside(nodes: list[ast.AST], kind: type | UnionType) -> set[ast.AST]:
    return {it for node in nodes if isinstance(node, kind) for it in ast.walk(node)}
