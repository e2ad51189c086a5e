"""Decide what happens to a layer.

Each rule sees every layer and changes none. It returns a swap that is not yet applied, a `Skip`, or None for a layer
that is not of its kind. The nearest of the layer's classes that a rule knows decides.
"""

import numbers
import re

import paddle

from normdispatch.models import paddleformers, paddlenlp
from normdispatch.models.attention_rule import attention_rule
from normdispatch.models.decisions import Skip, full_name, replaced_forward, swap_or_skip
from normdispatch.models.devices import device_faster_in_stock
from normdispatch.models.losses import LossFix
from normdispatch.models.paddle_norms import PADDLE_NORMS, PaddleNorm
from normdispatch.models.rms_norm import REGISTERED, RMSNormSpec, single_input, takes_one_input
from normdispatch.nn.class_swap import ClassSwap, LayerClass, earlier_swap, stock_class
from normdispatch.nn.stock_batch_norm import STOCK_CLASSES, BatchNormForward, base_of

RMS_NORMS = paddlenlp.RMS_NORMS | paddleformers.RMS_NORMS
LOSSES = paddlenlp.LOSSES | paddleformers.LOSSES

_FASTER_IN_STOCK = "on {} stock is faster: it is one op, with less work on the host"


def rms_norm_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    if swap := earlier_swap(layer, RMSNormSpec):
        return swap
    cls = stock_class(layer)
    for base in cls.__mro__:
        entry = REGISTERED.get(base) or _library_entry(base)
        if isinstance(entry, Skip):
            return entry
        if entry is not None:
            return _mismatch(layer, base, entry) or swap_or_skip(layer, base, entry, calls_helpers=False)
    if _looks_like_rms_norm(layer):
        return Skip(f"unknown class; if it is an RMSNorm, describe it with nd.register_rms_norm({cls.__name__}, ...)")
    return None


def loss_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    if swap := earlier_swap(layer, LossFix):
        return swap
    for base in stock_class(layer).__mro__:
        entry = LOSSES.get(full_name(base))
        if isinstance(entry, Skip):
            return entry
        if entry is not None:
            return (replaced_forward(base) or swap_or_skip(layer, base, entry)) if entry.applies_to(layer) else None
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
        return Skip(_FASTER_IN_STOCK.format(device))
    return swap_or_skip(layer, base, BatchNormForward(synced))


def paddle_norm_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    base = base_of(layer, tuple(PADDLE_NORMS))
    if base is None or _is_ours(layer):
        return None
    if swap := earlier_swap(layer, PaddleNorm):
        return swap
    if device := device_faster_in_stock(layer):
        return Skip(_FASTER_IN_STOCK.format(device))
    return replaced_forward(base) or swap_or_skip(layer, base, PADDLE_NORMS[base])


RULES = (rms_norm_rule, paddle_norm_rule, loss_rule, batch_norm_rule, attention_rule)


def _library_entry(cls: LayerClass) -> RMSNormSpec | Skip | None:
    entry = RMS_NORMS.get(full_name(cls))
    if not isinstance(entry, RMSNormSpec):
        return entry
    if skip := replaced_forward(cls):
        return skip
    if entry.adapter is single_input and not takes_one_input(cls):
        return Skip(f"{cls.__name__}.forward takes other arguments in this release of its library")
    return entry


def _mismatch(layer: paddle.nn.Layer, base: LayerClass, spec: RMSNormSpec) -> Skip | None:
    """Return why this instance does not fit the description of its class."""
    advice = f"name the right one with nd.register_rms_norm({base.__name__}, {{}}=...)"
    if isinstance(spec.epsilon, str) and not isinstance(getattr(layer, spec.epsilon, None), numbers.Real):
        return Skip(f"it has no number in the attribute {spec.epsilon!r}; {advice.format('epsilon')}")
    for role, name in (("weight", spec.weight), ("bias", spec.bias)):
        value = None if name is None else getattr(layer, name, NotImplemented)
        if value is not None and len(getattr(value, "shape", ())) != 1:
            return Skip(f"it has no one-dimensional tensor in the attribute {name!r}; {advice.format(role)}")
    # A subclass may use more parameters around super().forward; the described class itself may not.
    if stock_class(layer) is base:
        described = {id(getattr(layer, name)) for name in (spec.weight, spec.bias) if name is not None}
        for name, parameter in layer.named_parameters():
            if id(parameter) not in described:
                return Skip(f"its parameter {name!r} is neither the weight nor the bias, and would be ignored")
    return None


def _is_ours(layer: paddle.nn.Layer) -> bool:
    return any(cls.__module__.startswith("normdispatch.") for cls in stock_class(layer).__mro__)


def _looks_like_rms_norm(layer: paddle.nn.Layer) -> bool:
    classes = stock_class(layer).__mro__
    if _is_ours(layer):
        return False
    parameters = [name for name, _ in layer.named_parameters(include_sublayers=False)]
    if not parameters and layer.sublayers():
        return False  # It only holds other layers, and a norm among them is judged separately.
    if any(re.search("rms_?(layer_?)?norm", cls.__name__, re.IGNORECASE) for cls in classes):
        return True
    # T5LayerNorm and its many copies have just these attributes.
    return parameters == ["weight"] and "variance_epsilon" in vars(layer)
