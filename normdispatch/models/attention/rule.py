"""Decide from a layer's code whether it has attention or batched products, or holds a layer that has."""

import functools
import re
from collections.abc import Iterator
from types import FunctionType

import paddle

from normdispatch.models.attention.paddle_functions import FUNCTIONS
from normdispatch.models.attention.steps import GUARDED_PRODUCTS, STEPS
from normdispatch.models.replacement import Replacement, Skip
from normdispatch.models.rewrite.compiler import rewriting_of
from normdispatch.models.rewrite.liveness import Flag
from normdispatch.models.rewrite.runtime import Runtime
from normdispatch.models.substitution import Substitution, tensors_of
from normdispatch.nn.class_swap import LayerClass, stock_class
from normdispatch.nn.reach import package_of, reach

KINDS = ATTENTION, PRODUCTS, CALLER = "attention", "products", "caller"  # These are kinds of recipe.
_DESCRIPTIONS = {
    ATTENTION: "nd.attention if its steps fit, or else guarded products",
    PRODUCTS: "guarded products",
    CALLER: "its own code, which lets its attention skip the weights that it drops",
}
_PRODUCT_NAMES = frozenset(it.callee.rpartition(".")[2] for it in GUARDED_PRODUCTS)
# PaddleFormers looks its function up in this registry.
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_FUNCTION_NAMES = frozenset({_REGISTRY, *(it.callee.rpartition(".")[2] for it in FUNCTIONS)})
_FUSED_ATTENTION = re.compile(r"^[a-z].*(attention|attn|multi_transformer)(?!.*mask$)")
# After such a write, the gradient of a stock product uses the new values, and so must ours.
_UNVERSIONED_WRITES = frozenset({"set_value", "copy_"})


@functools.cache
def replacement(kind: str, of_libraries: tuple[Substitution, ...]) -> Replacement:
    substitutions = (*(GUARDED_PRODUCTS if kind == PRODUCTS else STEPS), *FUNCTIONS, *of_libraries)
    return Replacement(_DESCRIPTIONS[kind], substitutions, (kind, {}), (_REGISTRY,), is_traced=False, is_for_speed=True)


def owner_of_forward(layer: paddle.nn.Layer) -> LayerClass:
    return next(cls for cls in stock_class(layer).__mro__ if "forward" in vars(cls))


def kind_of(layer: paddle.nn.Layer) -> str | Skip | None:
    forward = vars(owner_of_forward(layer))["forward"]
    if not isinstance(forward, FunctionType) or package_of(forward) == "normdispatch":
        return None
    found = reach(forward, [layer])
    has_function = not _FUNCTION_NAMES.isdisjoint(found.names)
    if not has_function and _PRODUCT_NAMES.isdisjoint(found.names):
        of_paddle = (
            it.__name__ for it in found.members.values() if type(it) is FunctionType and package_of(it) == "paddle"
        )
        if fused := sorted(filter(_FUSED_ATTENTION.search, of_paddle)):
            return Skip(f"it calls Paddle's {fused[0]}, which is not guarded; call nd.attention in its place")
        if not any(map(_returns_weights, _children(layer))) or rewriting_of(forward) is None:
            return None
        return CALLER if any(getattr(rewriting_of(it), "drops_an_item", False) for it in found.functions) else None
    is_attention = has_function or any("softmax" in name for name in found.names)
    # A layer that multiplies by a matrix of weights is a projection, and has no batched product.
    if not is_attention and ("weight" in found.names or any(it.ndim == 2 for it in layer.parameters(False))):
        return None
    if rewriting_of(forward) is None:
        return Skip(
            "its forward has products, but its source is missing or has changed, or it uses yield, nonlocal or "
            "locals(); define the class in a file, or call nd.attention in it"
        )
    return ATTENTION if is_attention and not _write_unversioned(layer.sublayers(include_self=True)) else PRODUCTS


def _write_unversioned(layers: list[paddle.nn.Layer]) -> bool:
    """Return whether they may overwrite a tensor of their own that could be an operand of attention."""
    holds_operand = any(it.ndim > 2 for layer in layers for it in tensors_of(layer).values())
    return holds_operand and any(_UNVERSIONED_WRITES & reach(owner_of_forward(it).forward, [it]).names for it in layers)


def _children(layer: paddle.nn.Layer) -> Iterator[paddle.nn.Layer]:
    for child in layer.children():
        yield from _children(child) if isinstance(child, paddle.nn.LayerList) else [child]


def _returns_weights(layer: paddle.nn.Layer) -> bool:
    """Return whether only the layer's caller can tell that its weights are not needed."""

    def holds(flag: Flag) -> bool:
        return not flag.path or (
            flag.path[0] == "self" and Runtime.may_be(bool(flag.value), lambda: layer, flag.path[1:])
        )

    rewriting = kind_of(layer) in (ATTENTION, CALLER) and rewriting_of(owner_of_forward(layer).forward)
    return bool(rewriting and any(all(map(holds, flags)) for flags in rewriting.kept_for_caller))
