"""Decide whether a layer has inline attention or batched products, and build the `forward` that handles them."""

import inspect
import re
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Literal
from weakref import WeakKeyDictionary

import paddle

from normdispatch._paddle.devices import is_grad_enabled, is_on_host
from normdispatch._paddle.engine import saved_tensor_hooks_active
from normdispatch.models.attention import AttentionAdapter
from normdispatch.models.decisions import Skip
from normdispatch.models.inline.calls import OPS, copy_of, run_layer
from normdispatch.models.inline.deferred import LayerCall, current
from normdispatch.models.inline.flash import FLASH
from normdispatch.models.inline.search import GRADIENT_HOOKS, ops_reached, package_of
from normdispatch.models.rebinding import Forward
from normdispatch.nn.class_swap import LayerClass, stock_class

_ASKS_FOR_WEIGHTS = "output_attentions", "need_weights"
_FUSED_ATTENTION = re.compile(r"^[a-z].*(attention|attn|multi_transformer)(?!.*mask$)")


_DESCRIPTIONS = {
    "attention": "nd.attention if its steps fit, or else guarded products",
    "products": "guarded products",
    "caller": "its own code, which lets its attention skip the weights that it drops",
}


@dataclass(frozen=True)
class InlineAdapter(AttentionAdapter):
    """The layer runs a rewritten copy of its own `forward`."""

    role: Literal["attention", "products", "caller"]

    @property
    def description(self) -> str:  # type: ignore[override]
        return _DESCRIPTIONS[self.role]

    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        return None

    def adapt(self, stock: Forward) -> Forward:
        # An unpickled layer may meet another release of its library, or none of its source.
        ours = copy_of(stock) if isinstance(stock, FunctionType) else None
        if ours is None:
            return stock
        names = list(inspect.signature(stock).parameters)[1:]
        can_fuse, always_returns_weights = self.role != "products", False
        # Following a layer's steps costs more than fusing one query saves, and the CPU's products need no guard.
        decodes_at: WeakKeyDictionary[paddle.nn.Layer, object] = WeakKeyDictionary()

        def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            nonlocal always_returns_weights
            shape = _shape_if_inferring_on_cpu(arguments[0] if arguments else keywords.get(names[0]) if names else None)
            # A rewritten caller takes the weights deferred, and so pays for them only if it uses them.
            if can_fuse and (caller := current.call) and caller.sublayer is layer:
                caller.sublayer = None
                result = ours(layer, *arguments, **keywords)
                decodes_at[layer] = shape if caller.most_rows == 1 else None
                return result
            if shape and decodes_at.get(layer) == shape:
                return stock(layer, *arguments, **keywords)
            given = vars(layer), dict(zip(names, arguments, strict=False)), keywords
            is_asked = any(scope.get(name) is True for scope in given for name in _ASKS_FOR_WEIGHTS)
            # A recompute that counts saved tensors needs both of its runs to take the same way.
            wants_weights = always_returns_weights and not saved_tensor_hooks_active()
            layer_call = LayerCall(can_fuse and not is_asked, wants_weights)
            result = run_layer(layer_call, ours, layer, *arguments, **keywords)
            # Weights that are read after the fused op has run cost a second run, which later calls can avoid.
            always_returns_weights |= layer_call.read_weights_late
            decodes_at[layer] = shape if layer_call.most_rows == 1 else None
            return result

        return forward


def _shape_if_inferring_on_cpu(hidden: Any) -> object:
    is_plain = type(hidden) is paddle.Tensor and not is_grad_enabled() and hidden.dtype == paddle.float32
    return hidden.shape if is_plain and is_on_host(hidden) else None


def owner_of_forward(layer: paddle.nn.Layer) -> LayerClass:
    return next(cls for cls in stock_class(layer).__mro__ if "forward" in vars(cls))


def find_inline(layer: paddle.nn.Layer) -> InlineAdapter | Skip | None:
    forward, ops = owner_of_forward(layer).forward, _ops_of(layer)
    if OPS.isdisjoint(ops):
        if fused := sorted(filter(_FUSED_ATTENTION.search, ops)):
            return Skip(f"it calls Paddle's {fused[0]}, which is not guarded; call nd.attention in its place")
        return InlineAdapter("caller") if _drops_weights(layer) and copy_of(forward) else None
    is_attention = _is_attention(ops)
    # A layer that multiplies by a matrix of weights is a projection, and has no batched product.
    if not is_attention and ("weight" in ops or any(it.ndim == 2 for it in layer.parameters(include_sublayers=False))):
        return None
    if copy_of(forward) is None:
        return Skip(
            "its forward has products, but its source is missing or has changed, or it uses yield, global, nonlocal or "
            "locals(); define the class in a file, or call nd.attention in it"
        )
    return InlineAdapter("attention" if is_attention and GRADIENT_HOOKS.isdisjoint(ops) else "products")


def _ops_of(layer: paddle.nn.Layer) -> frozenset[str]:
    forward = owner_of_forward(layer).forward
    is_readable = isinstance(forward, FunctionType) and package_of(forward) != "normdispatch"
    return ops_reached(forward, [layer]) if is_readable else frozenset()


def _is_attention(ops: frozenset[str]) -> bool:
    return not OPS.isdisjoint(ops) and any("softmax" in name or name in FLASH for name in ops)


def _drops_weights(layer: paddle.nn.Layer) -> bool:
    """Return whether the layer is told if weights are wanted, and has attention that returns them regardless."""

    def is_told(layer: paddle.nn.Layer) -> bool:
        code = getattr(owner_of_forward(layer).forward, "__code__", None)
        return code is not None and "output_attentions" in code.co_varnames

    untold = (it for it in layer.children() if not is_told(it) and vars(it).get("need_weights", True))
    return is_told(layer) and any(_is_attention(_ops_of(it)) for it in untold)
