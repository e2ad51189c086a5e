"""Decide what happens to a layer.

A rule changes no layer. It returns a swap that is not yet applied, a `Skip`, or None for a layer
that is not of its kind. The nearest of the layer's classes that a rule knows decides.
"""

import paddle

from normdispatch.models import paddleformers, paddlenlp
from normdispatch.models.attention_rule import attention_rule
from normdispatch.models.decisions import Skip, full_name, replaced_forward, swap_or_skip
from normdispatch.models.devices import device_faster_in_stock
from normdispatch.models.losses import LossFix
from normdispatch.models.norm_rule import SINGLE_OP_IS_FASTER, looks_like_norm_rule, norm_rule
from normdispatch.models.releases import unnamed_release
from normdispatch.nn.class_swap import ClassSwap, earlier_swap, stock_class
from normdispatch.nn.stock_batch_norm import STOCK_CLASSES, BatchNormForward, base_of

LOSSES = paddlenlp.LOSSES | paddleformers.LOSSES


def loss_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    if swap := earlier_swap(layer, LossFix):
        return swap
    for base in stock_class(layer).__mro__:
        if fix := LOSSES.get(full_name(base)):
            # A loss may wait for other ranks, so it gets no trial.
            if release := unnamed_release(base):
                return Skip(f"its loss may fail on a batch without labels, but {release}")
            return (replaced_forward(base) or swap_or_skip(layer, base, fix)) if fix.applies_to(layer) else None
    return None


def batch_norm_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    base = base_of(layer, STOCK_CLASSES)
    # A layer that convert_sync_batchnorm has converted is ours already, and `undo` must leave it synced.
    if base is None or "_sync" in vars(layer):
        return None
    if swap := earlier_swap(layer, BatchNormForward):
        return swap
    # The sync layer is patched on every device: on a GPU, its input gradient is wrong for uneven batches.
    synced = base is paddle.nn.SyncBatchNorm
    if not synced and (device := device_faster_in_stock(layer)):
        return Skip(SINGLE_OP_IS_FASTER.format(device))
    return swap_or_skip(layer, base, BatchNormForward(synced))


RULES = (norm_rule, loss_rule, batch_norm_rule, attention_rule, looks_like_norm_rule)


def decide(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    """A layer has one `forward`, so the first rule that knows it decides. A loss may well have a product, too."""
    return next(filter(None, (rule(layer) for rule in RULES)), None)
