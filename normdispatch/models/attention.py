"""The base of the attention adapters, which chooses between `nd.attention` and the stock code at each call."""

from abc import ABC, abstractmethod
from typing import Any

import paddle

from normdispatch._paddle.devices import device_at
from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.models.devices import FASTER_IN_STOCK
from normdispatch.models.rebinding import Forward, named_as
from normdispatch.nn.class_swap import LayerClass


class AttentionAdapter(ABC):
    """A `Replacement` that runs the class's own `forward`, with `nd.attention` in place of its arithmetic."""

    description: str

    @abstractmethod
    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        """Return why the layer would run its stock code if it were called now."""

    @abstractmethod
    def adapt(self, stock: Forward) -> Forward:
        """Return the `forward` for the calls that use `nd.attention`."""

    def build_forward(self, base: LayerClass) -> Forward:
        stock, adapted = base.forward, self.adapt(base.forward)

        @hidden_from_tracers
        def choose(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            if base.forward is not stock:  # Other code has replaced it since the patch.
                return base.forward(layer, *arguments, **keywords)
            hidden_states = arguments[0] if arguments else keywords.get("hidden_states")
            is_ours = _is_worth_adapting(hidden_states) and not self.reason_for_stock(layer, base)
            return (adapted if is_ours else stock)(layer, *arguments, **keywords)

        def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            return choose(layer, *arguments, **keywords)

        # to_static unwraps this and converts the stock source, so exported attention is the stock one.
        return named_as(stock, forward)


def _is_worth_adapting(hidden_states: object) -> bool:
    if not isinstance(hidden_states, paddle.Tensor):
        return bool(paddle.in_dynamic_mode())
    return device_at(hidden_states.place).name not in FASTER_IN_STOCK
