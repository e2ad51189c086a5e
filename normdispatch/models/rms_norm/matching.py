"""Decide whether a layer is an RMSNorm that can be patched."""

import numbers
import re

import paddle

from normdispatch.models.rms_norm import paddleformers_table, paddlenlp_table
from normdispatch.models.rms_norm.registration import REGISTERED, takes_one_input
from normdispatch.models.rms_norm.spec import RMSNormSpec, single_input
from normdispatch.models.rule import Change, Skip, swap_forward
from normdispatch.models.tables import foreign_forward, full_name
from normdispatch.nn.class_swap import LayerClass, earlier_swap, stock_class

_LIBRARY_CLASSES = paddlenlp_table.TABLE | paddleformers_table.TABLE


def rms_norm_rule(layer: paddle.nn.Layer) -> Change | Skip | None:
    """The `Rule` for RMSNorm layers. The nearest class that is registered or in a table decides."""
    if swap := earlier_swap(layer, RMSNormSpec):
        return swap
    cls = stock_class(layer)
    for base in cls.__mro__:
        entry = REGISTERED.get(base) or _library_entry(base)
        if isinstance(entry, Skip):
            return entry
        if entry is not None:
            return _mismatch(layer, base, entry) or swap_forward(layer, base, entry)
    if _looks_like_rms_norm(layer):
        return Skip(f"unknown class; if it is an RMSNorm, describe it with nd.register_rms_norm({cls.__name__}, ...)")
    return None


def _library_entry(cls: LayerClass) -> RMSNormSpec | Skip | None:
    entry = _LIBRARY_CLASSES.get(full_name(cls))
    if not isinstance(entry, RMSNormSpec):
        return entry
    if skip := foreign_forward(cls):
        return skip
    if entry.adapter is single_input and not takes_one_input(cls):
        return Skip(f"{cls.__name__}.forward takes other arguments in this release of its library")
    return entry


def _mismatch(layer: paddle.nn.Layer, base: LayerClass, spec: RMSNormSpec) -> Skip | None:
    """Why this instance does not fit the description of its class."""
    cure = f"name the right one with nd.register_rms_norm({base.__name__}, {{}}=...)"
    if isinstance(spec.epsilon, str) and not isinstance(getattr(layer, spec.epsilon, None), numbers.Real):
        return Skip(f"it has no number in the attribute {spec.epsilon!r}; {cure.format('epsilon')}")
    for role, name in (("weight", spec.weight), ("bias", spec.bias)):
        value = None if name is None else getattr(layer, name, NotImplemented)
        if value is not None and len(getattr(value, "shape", ())) != 1:
            return Skip(f"it has no one-dimensional tensor in the attribute {name!r}; {cure.format(role)}")
    # A subclass may use more parameters around super().forward; the described class itself may not.
    if stock_class(layer) is base:
        described = {id(getattr(layer, name)) for name in (spec.weight, spec.bias) if name is not None}
        for name, parameter in layer.named_parameters():
            if id(parameter) not in described:
                return Skip(f"its parameter {name!r} is neither the weight nor the bias, and would be ignored")
    return None


def _looks_like_rms_norm(layer: paddle.nn.Layer) -> bool:
    classes = stock_class(layer).__mro__
    if any(cls.__module__.startswith("normdispatch.") for cls in classes):
        return False
    parameters = [name for name, _ in layer.named_parameters(include_sublayers=False)]
    if not parameters and layer.sublayers():
        return False  # a holder, whose norm is judged by itself
    if any(re.search("rms_?(layer_?)?norm", cls.__name__, re.IGNORECASE) for cls in classes):
        return True
    # The shape of T5LayerNorm and its many copies.
    return parameters == ["weight"] and "variance_epsilon" in vars(layer)
