"""Decide what happens to an RMSNorm, LayerNorm, GroupNorm or InstanceNorm, or to a layer that looks like one."""

import inspect
import numbers
import re

import paddle

from normdispatch.models import paddleformers, paddlenlp, ppdiffusers
from normdispatch.models.decisions import Skip, full_name, replaced_forward, swap_or_skip
from normdispatch.models.devices import device_faster_in_stock
from normdispatch.models.norm_probe import probe
from normdispatch.models.norm_trial import Run, run_stock
from normdispatch.models.paddle_norms import PADDLE_NORMS, PaddleNorm
from normdispatch.models.register import REGISTERED, registering_line
from normdispatch.models.releases import unnamed_release
from normdispatch.models.rms_norm import RMSNormSpec, single_input, takes_one_input
from normdispatch.nn.class_swap import ClassSwap, LayerClass, earlier_swap, reason_not_to_swap, stock_class

NORMS = paddlenlp.NORMS | paddleformers.NORMS | ppdiffusers.NORMS
SINGLE_OP_IS_FASTER = "on {} stock should be faster: it is one op, with less work on the host"


def norm_rule(layer: paddle.nn.Layer) -> ClassSwap | Skip | None:
    if swap := earlier_swap(layer, RMSNormSpec) or earlier_swap(layer, PaddleNorm):
        return swap
    for base in stock_class(layer).__mro__:
        if spec := REGISTERED.get(base):
            return _with_advice(layer, _mismatch(layer, base, spec) or swap_or_skip(layer, base, spec, False))
        if base.__module__.startswith("normdispatch."):
            return None
        if isinstance(row := NORMS.get(full_name(base)), Skip):
            return row
        if row is not None:
            skip = replaced_forward(base) or _mismatch(layer, base, row) or _failed_trial(layer, base, row)
            return _with_advice(layer, skip or swap_or_skip(layer, base, row, calls_helpers=False))
        if base in PADDLE_NORMS:
            if device := device_faster_in_stock(layer):
                return Skip(SINGLE_OP_IS_FASTER.format(device))
            return _with_advice(layer, replaced_forward(base) or swap_or_skip(layer, base, PADDLE_NORMS[base]))
    return _unknown_norm(layer)


def _mismatch(layer: paddle.nn.Layer, base: LayerClass, spec: RMSNormSpec) -> Skip | None:
    """Return why this instance does not fit the description of its class."""
    if isinstance(spec.epsilon, str) and not isinstance(getattr(layer, spec.epsilon, None), numbers.Real):
        return Skip(f"it has no number in the attribute {spec.epsilon!r}, which is described as its epsilon")
    for role, name in (("weight", spec.weight), ("bias", spec.bias)):
        value = None if name is None else getattr(layer, name, NotImplemented)
        if value is not None and len(getattr(value, "shape", ())) != 1:
            return Skip(f"it has no one-dimensional tensor in the attribute {name!r}, which is described as its {role}")
    # A subclass may use more parameters around super().forward; the described class itself may not.
    if stock_class(layer) is base:
        described = {id(getattr(layer, name)) for name in (spec.weight, spec.bias) if name is not None}
        for name, parameter in layer.named_parameters():
            if id(parameter) not in described:
                return Skip(f"its parameter {name!r} is neither the weight nor the bias, and would be ignored")
    return None


def _failed_trial(layer: paddle.nn.Layer, base: LayerClass, row: RMSNormSpec) -> Skip | None:
    """Return why a table's row is not to be trusted with this release of its library."""
    other_arguments = Skip(f"{base.__name__}.forward takes other arguments in this release of its library")
    if row.adapter is single_input and not takes_one_input(base):
        return other_arguments
    try:
        casts = row.rounding_of(layer)(paddle.float32, paddle.float32)
        ours, theirs = (list(inspect.signature(it).parameters) for it in (row.build_forward(base), base.forward))
    except (AttributeError, KeyError) as error:
        return Skip(f"{base.__name__} lacks what its row reads, in this release of its library ({error})")
    if ours[: len(theirs)] != theirs:
        return other_arguments
    run = run_stock(layer, base, rank=3 if row.begin_norm_axis == -1 else 2)
    if isinstance(run, Run):
        fits = run.fits(row, casts.round_to)
        return None if fits else Skip(f"on a trial input, {base.__name__} gave other values than {row.description}")
    if release := unnamed_release(base):
        line = registering_line(base, row)
        advice = f"; if it still has the same formula, run {line}" if line else ""
        return Skip(f"{base.__name__} cannot be tried on the CPU ({run}), and {release}{advice}")
    return None


def _with_advice(layer: paddle.nn.Layer, decision: ClassSwap | Skip) -> ClassSwap | Skip:
    """Add the line that would get a skipped layer patched, if there is one."""
    cls = stock_class(layer)
    if not isinstance(decision, Skip) or reason_not_to_swap(layer, cls, calls_helpers=False):
        return decision
    if isinstance(spec := probe(layer), RMSNormSpec):
        return Skip(f"{decision.reason}; to patch it, run {registering_line(cls, spec)}")
    return decision


def _unknown_norm(layer: paddle.nn.Layer) -> Skip | None:
    cls = stock_class(layer)
    if cls.__module__.startswith("paddle.nn.") or not isinstance(found := probe(layer), RMSNormSpec):
        return None
    kind = "a LayerNorm" if found.is_centred else "an RMSNorm"
    return Skip(f"unknown class that computes {kind}; to patch it, run {registering_line(cls, found)}")


def looks_like_norm_rule(layer: paddle.nn.Layer) -> Skip | None:
    """A name proves little, so this rule is for the layers that no other rule knows."""
    cls = stock_class(layer)
    if cls.__module__.startswith("paddle.nn.") or any(it.__module__.startswith("normdispatch.") for it in cls.__mro__):
        return None
    if layer._sub_layers and not layer._parameters:
        return None  # A norm that it holds is judged separately.
    named = re.search("(rms|layer|group|instance)_?(layer_?)?norm", " ".join(it.__name__ for it in cls.__mro__).lower())
    # T5LayerNorm and its many copies are RMSNorms, and have just these attributes.
    is_like_t5 = list(layer._parameters) == ["weight"] and "variance_epsilon" in vars(layer)
    if not (named or is_like_t5):
        return None
    family = "rms" if is_like_t5 or named is None else named[1]
    if probe(layer) is not None or family not in ("rms", "layer"):
        return Skip("unknown class that is named like a norm, but is no RMSNorm or LayerNorm over the last axis")
    if inspect.isfunction(cls.forward) and cls.forward is not paddle.nn.Layer.forward and not takes_one_input(cls):
        return Skip(f"unknown class whose forward takes more than one input; call nd.{family}_norm in it")
    kind = "an RMSNorm" if family == "rms" else "a LayerNorm"
    return Skip(f"unknown class; if it is {kind}, describe it with nd.register_{family}_norm({cls.__name__}, ...)")
