"""Decide what happens to a layer that computes attention: by its library's adapter, or else as inline attention."""

import paddle

from normdispatch.models import paddleformers_attention, paddlenlp_attention
from normdispatch.models.attention import AttentionAdapter
from normdispatch.models.decisions import Skip, replaced_forward, swap_or_skip
from normdispatch.models.devices import device_faster_in_stock
from normdispatch.models.inline.adapter import find_inline, owner_of_forward
from normdispatch.nn.class_swap import ClassSwap, LayerClass, earlier_swap, reason_not_to_swap, stock_class

_LIBRARIES = paddlenlp_attention, paddleformers_attention


def attention_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    base, adapter = _library_adapter(layer) or (owner_of_forward(layer), find_inline(layer))
    decision: ClassSwap | Skip | None = earlier_swap(layer, AttentionAdapter)
    if not isinstance(adapter, AttentionAdapter):
        return decision or adapter
    if not decision and (device := device_faster_in_stock(layer)):
        return Skip(f"on {device} stock should be faster: nd.attention computes some calls in float32")
    decision = decision or swap_or_skip(layer, base, adapter)
    if isinstance(decision, ClassSwap) and (reason := adapter.reason_for_stock(layer, base)):
        decision.description = f"its stock code for now, since {reason}"
    return decision


def _library_adapter(layer: paddle.nn.Layer) -> tuple[LayerClass, AttentionAdapter] | None:
    for base in stock_class(layer).__mro__:
        for library in _LIBRARIES:
            if (adapter := library.find_adapter(layer, base)) and not replaced_forward(base):
                return None if reason_not_to_swap(layer, base, calls_helpers=True) else (base, adapter)
    return None
