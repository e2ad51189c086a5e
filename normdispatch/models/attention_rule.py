"""Decide what happens to a layer that computes attention."""

import paddle

from normdispatch.models import paddleformers_attention, paddlenlp_attention
from normdispatch.models.attention import AttentionAdapter
from normdispatch.models.decisions import Skip, replaced_forward, swap_or_skip
from normdispatch.models.devices import device_faster_in_stock
from normdispatch.nn.class_swap import ClassSwap, earlier_swap, stock_class


def attention_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    earlier = earlier_swap(layer, AttentionAdapter)
    for base in stock_class(layer).__mro__:
        if adapter := paddlenlp_attention.find_adapter(layer, base) or paddleformers_attention.find_adapter(
            layer, base
        ):
            if not earlier and (device := device_faster_in_stock(layer)):
                return Skip(f"on {device} stock is faster: nd.attention computes in float32")
            decision = earlier or replaced_forward(base) or swap_or_skip(layer, base, adapter)
            if isinstance(decision, ClassSwap) and (reason := adapter.reason_for_stock(layer, base)):
                decision.description = f"its stock code for now, since {reason}"
            return decision
    return earlier
