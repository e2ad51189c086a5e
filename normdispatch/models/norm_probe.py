"""Find out whether a layer of an unknown class is an RMSNorm or a LayerNorm, by running it on the CPU."""

import inspect
import itertools
import math
import numbers
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import paddle

from normdispatch.models.code_names import names_in_forward
from normdispatch.models.layer_norm import LayerNormSpec
from normdispatch.models.norm_trial import MOST_CHANNELS, Run, run_stock
from normdispatch.models.rms_norm import RMSNormSpec, takes_one_input
from normdispatch.models.rounding import Rounding, first_to_input, first_to_weight, once_to_input
from normdispatch.nn.class_swap import stock_class

_TAKES_STATISTICS = re.compile(r"norm|^(r?sqrt_?|mean|var|std|sum)$", re.IGNORECASE)
_TALKS_TO_RANKS = re.compile(
    r"^(dist|distributed|fleet|broadcast|barrier)$|all_?(reduce|gather)|scatter", re.IGNORECASE
)


def probe(layer: paddle.nn.Layer) -> RMSNormSpec | Run | None:
    """Return the spec that describes the layer, or a run that no spec fits, or None if the layer did not run."""
    cls = stock_class(layer)
    if not _is_safe_to_run(layer) or not isinstance(run := run_stock(layer, cls), Run):
        return None
    if run.y.shape != run.x.shape:
        return run
    with np.errstate(all="ignore"):
        spec = next((it for it in _candidates(run, _parameter_names(layer)) if run.fits(it)), None)
        if spec is None:
            return run
        # A line that is right only in inference would take away a dropout, say, from training.
        in_training = run_stock(layer, cls, training=True)
        if not (isinstance(in_training, Run) and in_training.fits(spec)):
            return run
        return replace(spec, rounding=_rounding(layer, spec))


def _parameter_names(layer: paddle.nn.Layer) -> list[str]:
    return [name for name, it in layer._parameters.items() if it is not None]


def _is_safe_to_run(layer: paddle.nn.Layer) -> bool:
    """Only a small leaf is run, and only if its code takes statistics and calls no other rank."""
    cls = stock_class(layer)
    shapes = [layer._parameters[name].shape for name in _parameter_names(layer)]
    if layer._sub_layers or layer._buffers or len(shapes) > 2:
        return False
    if not inspect.isfunction(inspect.getattr_static(cls, "forward")) or not takes_one_input(cls):
        return False
    if not all(len(shape) == 1 and 1 < shape[0] <= MOST_CHANNELS and shape == shapes[0] for shape in shapes):
        return False
    names = set(names_in_forward(layer, cls, through_modules=True))
    return any(map(_TAKES_STATISTICS.search, names)) and not any(map(_TALKS_TO_RANKS.search, names))


def _candidates(run: Run, names: list[str]) -> Iterator[RMSNormSpec]:
    roles = dict.fromkeys(itertools.permutations([*names, None, None][:2]))
    for kind, (weight, bias), offset in itertools.product((RMSNormSpec, LayerNormSpec), roles, (0.0, 1.0)):
        if weight is not None or not offset:
            spec = kind(once_to_input, 0.0, weight, bias, offset)
            epsilon = _implied_epsilon(run, spec)
            if 0 <= epsilon <= 1:  # With an epsilon large enough, any plain scaling would fit.
                yield from (replace(spec, epsilon=it) for it in (*_attributes_near(run.stand_in, epsilon), epsilon))


def _implied_epsilon(run: Run, spec: RMSNormSpec) -> float:
    """Solve for epsilon in the row where it is closest to half of what is under the root."""
    x = run.x - run.x.mean(-1, keepdims=True) if spec.is_centred else run.x
    normalised = (run.y - run.parameter(spec.bias, 0.0)) / (run.parameter(spec.weight, 1.0) + spec.weight_offset)
    variances, shares = (x * x).mean(-1).ravel(), (normalised * normalised).mean(-1).ravel()
    row = np.argmin(np.abs(shares - 0.5))
    return float(f"{variances[row] * (1 / shares[row] - 1):.4g}") if shares.min() < 0.999 else 0.0


def _attributes_near(layer: paddle.nn.Layer, epsilon: float) -> list[str]:
    held = {name: it for name, it in vars(layer).items() if isinstance(it, numbers.Real) and not isinstance(it, bool)}
    names = [name for name, it in held.items() if math.isclose(it, epsilon, rel_tol=1e-2)]
    return sorted(names, key=lambda name: "eps" not in name.lower())


def _rounding(layer: paddle.nn.Layer, spec: RMSNormSpec) -> Rounding:
    """A bfloat16 input with float32 parameters tells the three apart. Code without casts promotes, as "input" does."""
    if not _parameter_names(layer):
        return once_to_input
    run = run_stock(layer, stock_class(layer), "bfloat16")
    if not isinstance(run, Run):
        return first_to_input
    return once_to_input if run.dtype == "bfloat16" else first_to_weight if run.fits(spec) else first_to_input
