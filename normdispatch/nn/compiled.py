"""Find what `to_static` and `jit.save` leave on a layer. This depends on Paddle's internals."""

import inspect

import paddle

from normdispatch._paddle.tracing import StaticFunction


def is_compiled(layer: paddle.nn.Layer) -> bool:
    """Return whether `to_static` was applied to this very layer, or decorates its `forward`."""
    return isinstance(inspect.getattr_static(layer, "forward"), StaticFunction)


def has_own_forward(layer: paddle.nn.Layer) -> bool:
    """Return whether the instance has a `forward` that means something other than that of its class."""
    return "forward" in vars(layer) and not _has_leftover_forward(layer)


def drop_leftover_forward(layer: paddle.nn.Layer) -> None:
    """Remove the tracer's copy of the class's `forward`, which would hide a change of class."""
    if _has_leftover_forward(layer):
        del vars(layer)["forward"]
        layer._original_funcs.pop("forward", None)


def _has_leftover_forward(layer: paddle.nn.Layer) -> bool:
    forward = vars(layer).get("forward")
    is_bound_to_layer = getattr(forward, "__self__", None) is layer
    if not is_bound_to_layer:
        return False
    # Paddle 3.0 leaves a converted copy on every layer that it traced; a rollback leaves the original, bound.
    is_converted = type(forward).__name__ == "WeakMethod"
    source = layer._original_funcs.get("forward") if is_converted else getattr(forward, "__func__", None)
    return source is type(layer).forward
