"""Decide whether a layer is an attention layer that can be patched."""

import paddle

from normdispatch.models.attention import paddleformers_seams, paddlenlp_seams
from normdispatch.models.attention.seam import Seam
from normdispatch.models.devices import FASTER_IN_STOCK, devices_of
from normdispatch.models.rule import Change, Skip, swap_forward
from normdispatch.models.tables import foreign_forward, full_name
from normdispatch.nn.class_swap import ClassSwap, LayerClass, earlier_swap, stock_class


def attention_rule(layer: paddle.nn.Layer) -> Change | Skip | None:
    """The `Rule` for attention layers. The nearest class that has a seam decides."""
    for base in stock_class(layer).__mro__:
        if seam := paddlenlp_seams.TABLE.get(full_name(base)) or paddleformers_seams.find_seam(layer, base):
            verdict = earlier_swap(layer, Seam) or _plan(layer, base, seam)
            if isinstance(verdict, ClassSwap) and (reason := seam.bypass(layer, base)):
                verdict.description = f"its stock code for now, since {reason}"
            return verdict
    return earlier_swap(layer, Seam)


def _plan(layer: paddle.nn.Layer, base: LayerClass, seam: Seam) -> ClassSwap | Skip:
    for device in devices_of(layer):
        if device.name in FASTER_IN_STOCK:
            return Skip(f"on {device.name} stock is faster: nd.attention computes in float32")
    return foreign_forward(base) or swap_forward(layer, base, seam, calls_helpers=True)
