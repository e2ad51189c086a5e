"""Decide what happens to a norm that is described, or to a layer that looks like one."""

import inspect
import numbers
import re
from collections.abc import Mapping
from typing import Any

import paddle

from normdispatch.models.norms.formula import Formula, takes_one_input
from normdispatch.models.norms.probe import NO_NORM, objection, probe
from normdispatch.models.norms.register import LAYER_NORM, RMS_NORM, ROUNDINGS, registering_line
from normdispatch.models.replacement import Replacement, Skip
from normdispatch.nn.class_swap import LayerClass, stock_class


def mismatch(layer: paddle.nn.Layer, base: LayerClass, described: Mapping[str, Any]) -> Skip | None:
    """Return why this instance does not fit the description of its class."""
    epsilon, names = described["epsilon"], {role: described[role] for role in ("weight", "bias") if described[role]}
    if isinstance(epsilon, str) and not isinstance(getattr(layer, epsilon, None), numbers.Real):
        return Skip(f"it has no number in the attribute {epsilon!r}, which is described as its epsilon")
    for role, name in names.items():
        value = getattr(layer, name, NotImplemented)
        if value is not None and len(getattr(value, "shape", ())) != 1:
            return Skip(f"it has no one-dimensional tensor in the attribute {name!r}, which is described as its {role}")
    # A subclass may use more parameters around super().forward; the described class itself may not.
    known = {id(getattr(layer, name)) for name in names.values()}
    for name, parameter in layer.named_parameters() if stock_class(layer) is base else ():
        if id(parameter) not in known:
            return Skip(f"its parameter {name!r} is neither the weight nor the bias, and would be ignored")
    return None


def unfit_row(layer: paddle.nn.Layer, base: LayerClass, row: Formula, replacement: Replacement) -> Skip | None:
    """The trial is brought forward for a table's row, so that the summary can tell its outcome."""
    if skip := mismatch(layer, base, vars(row)):
        return skip
    rank = 3 if row.begin_norm_axis == -1 else 2
    reason = objection(replacement, layer, base.forward, rank, 1 if row.has_channels_first else -1)
    if "cannot be tried" in reason and takes_one_input(base) and rank == 3 and not row.has_channels_first:
        # A table's other roundings are all variants of rounding to the weight's dtype.
        options = {it: getattr(row, it) for it in ("epsilon", "weight", "bias", "weight_offset")}
        options["rounding"] = next((name for name, it in ROUNDINGS.items() if it is row.rounding), "weight")
        line = registering_line(base, LAYER_NORM if row.is_centred else RMS_NORM, options)
        reason += f"; if it still has the same formula, run {line}"
    return Skip(reason) if reason else None


def looks_like_norm(layer: paddle.nn.Layer) -> Skip | None:
    """A name proves little, so this is for the layers that no other rule knows."""
    cls = stock_class(layer)
    if cls.__module__.startswith("paddle.nn.") or (layer._sub_layers and not layer._parameters):
        return None  # A norm that it holds is judged separately.
    named = re.search("(rms|layer|group|instance)_?(layer_?)?norm", " ".join(it.__name__ for it in cls.__mro__).lower())
    # T5LayerNorm and its many copies are RMSNorms, and have just these attributes.
    is_like_t5 = list(layer._parameters) == ["weight"] and "variance_epsilon" in vars(layer)
    if not (named or is_like_t5):
        return None
    family = "rms" if is_like_t5 or named is None else named[1]
    if probe(layer) is not None or family not in ("rms", "layer"):
        return NO_NORM
    if inspect.isfunction(cls.forward) and cls.forward is not paddle.nn.Layer.forward and not takes_one_input(cls):
        return Skip(f"unknown class whose forward takes more than one input; call nd.{family}_norm in it")
    kind = "an RMSNorm" if family == "rms" else "a LayerNorm"
    return Skip(f"unknown class; if it is {kind}, describe it with nd.register_{family}_norm({cls.__name__}, ...)")
