"""What a rule may decide for a layer, and the checks that all rules share."""

from dataclasses import dataclass

import paddle

from normdispatch.models.rebinding import is_defined_in
from normdispatch.nn.class_swap import ClassSwap, LayerClass, Replacement, reason_not_to_swap


@dataclass(frozen=True)
class Skip:
    """A decision to leave a layer as it is. The reason tells the user what to do, if anything helps."""

    reason: str


def full_name(cls: LayerClass) -> str:
    """Tables are keyed by this name, so that we need not import a library to know its classes."""
    return f"{cls.__module__}.{cls.__qualname__}"


def swap_or_skip(
    layer: paddle.nn.Layer, base: LayerClass, new: Replacement, calls_helpers: bool = True
) -> ClassSwap | Skip:
    reason = reason_not_to_swap(layer, base, calls_helpers)
    return Skip(reason) if reason else ClassSwap(layer, base, new)


def replaced_forward(cls: LayerClass) -> Skip | None:
    """A table says nothing about a `forward` that is no longer the library's."""
    if is_defined_in(cls.forward, cls.__module__):
        return None
    return Skip(f"other code has replaced {cls.__name__}.forward, so its arithmetic may differ")
