"""Read a model library's installed source: find the classes that we patch, and load those of unimportable modules."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

import paddle

# The reciprocal root of a mean square, a division by one, or a call of some fused RMSNorm.
_RMS_ARITHMETIC = re.compile(
    r"rsqrt\(|/ paddle\.sqrt\(variance|rms_norm\w*\(|= fused_rms_norm\b|(RMS|Rms|AddNorm)\w*\.(apply|forward)\("
)

# The mean of a selection, or a division by the sum of a mask.
_UNGUARDED_AVERAGE = re.compile(
    r"loss\w*\[\w+ (>|!=) |masked_select\(\w*loss|loss\w*\.masked_select\("
    r"|loss.* / (paddle\.sum\(\w*mask\)|\w*mask\w*\.sum\(\))"
)


def _root(library: str) -> Path:
    return Path(importlib.util.find_spec(library).origin).parent


def classes_with_rms_arithmetic(library: str) -> Iterator[str]:
    """Every layer class whose own source seems to compute an RMSNorm, whatever its name."""
    return classes_matching(library, _RMS_ARITHMETIC)


def classes_with_unguarded_average(library: str) -> Iterator[str]:
    """Every layer class whose own source averages a loss over what may be no tokens."""
    return classes_matching(library, _UNGUARDED_AVERAGE)


def classes_matching(library: str, pattern: re.Pattern) -> Iterator[str]:
    root = _root(library)
    for file in sorted(root.rglob("*.py")):
        source = file.read_text(encoding="utf-8")
        if not pattern.search(source):
            continue
        module = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and _is_layer(node) and pattern.search(ast.unparse(node)):
                yield f"{module}.{node.name}"


def _is_layer(node: ast.ClassDef) -> bool:
    bases = " ".join(map(ast.unparse, node.bases))
    return bool(bases) and "PyLayer" not in bases


def load_from_source(path: str, *also: str, **names: object) -> type:
    """Run one class statement (after those in `also`) of a module that needs packages or kernels that we lack."""
    module, name = path.rsplit(".", 1)
    library, *parts = module.split(".")
    file = _root(library).joinpath(*parts).with_suffix(".py")
    tree = ast.parse(file.read_text(encoding="utf-8"))
    future = ast.parse("from __future__ import annotations").body
    tree.body = future + [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in (name, *also)]
    namespace = {"__name__": module, "paddle": paddle, "nn": paddle.nn, "F": paddle.nn.functional, **names}
    exec(compile(tree, str(file), "exec"), namespace)
    return namespace[name]
