"""The contract between `patch` and the rules that know one kind of layer each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import paddle

from normdispatch.nn.class_swap import ClassSwap, LayerClass, Replacement, obstacle


class Change(Protocol):
    """A reversible change to one layer. Making the object changes nothing yet."""

    @property
    def description(self) -> str:
        """What the layer runs afterwards, for the summary."""

    def is_applied(self) -> bool:
        """Read from the layer itself, so that a copy of a patched model answers rightly too."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


@dataclass(frozen=True)
class Skip:
    """A layer of the rule's kind that stays as it is. The reason names the cure, if there is one."""

    reason: str


# A rule sees every layer, changes none, and answers None for those that are not of its kind.
Rule = Callable[[paddle.nn.Layer], Change | Skip | None]


def swap_forward(
    layer: paddle.nn.Layer, base: LayerClass, replacement: Replacement, *, calls_helpers: bool = False
) -> ClassSwap | Skip:
    """Plan the swap, unless it would be bypassed or would change what the layer computes.

    `calls_helpers` says that the replacement calls the layer's other methods as the stock `forward` does.
    """
    reason = obstacle(layer, base, calls_helpers)
    return Skip(reason) if reason else ClassSwap(layer, base, replacement)
