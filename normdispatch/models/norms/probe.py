"""Find out whether a layer of an unknown class is an RMSNorm or a LayerNorm, by running it on the CPU."""

import inspect
import itertools
import math
import numbers
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch.dtypes import FLOATS, Array
from normdispatch.models.norms import stand_in
from normdispatch.models.norms.formula import takes_one_input
from normdispatch.models.norms.register import LAYER_NORM, RMS_NORM, described, registering_line
from normdispatch.models.replacement import Replacement, Skip
from normdispatch.models.substitution import UnfitError, made_up, on_host_without_trace, tensors_of, values_of
from normdispatch.nn.class_swap import stock_class

_TAKES_STATISTICS = re.compile(r"norm|^_?(r?sqrt_?|mean|var|std|sum)$", re.IGNORECASE)
NO_NORM = Skip("unknown class that is named like a norm, but is no RMSNorm or LayerNorm over the last axis")


def objection(replacement: Replacement, layer: paddle.nn.Layer, stock: Any, rank: int = 3, channels: int = -1) -> str:
    """Return why the layer would run its stock code on an input in the dtype of its parameters."""
    dtype = next((it for it in map(tensor_dtype, tensors_of(layer).values()) if it in FLOATS), "float32")
    with on_host_without_trace():
        x = made_up(*[stand_in.width(layer) if axis == channels % rank else 1 for axis in range(rank)], dtype=dtype)
    parameters = list(inspect.signature(stock).parameters.values())[1:]
    arguments = [x if it.default is it.empty or it.name == "gate" else it.default for it in parameters]
    return replacement.substitutions[0].objection(stock, layer, *arguments)


def probe(layer: paddle.nn.Layer) -> Replacement | Skip | None:
    """Return None for a layer that cannot be tried, and NO_NORM for one that no formula fits."""
    stock = stock_class(layer).forward
    if not _is_small_leaf(layer) or not any(map(_TAKES_STATISTICS.search, stand_in.code_of(stock, layer).names)):
        return None
    with on_host_without_trace(), np.errstate(all="ignore"):
        try:
            stand_in.require_no_effects(stock, layer, follows_imports=True)
            candidates = list(_candidates(layer))
        except Exception:  # Stock code may need any kernel or package.
            return None
        modes = [stand_in.of(layer, "float32") for _ in range(2)]
        vars(modes[0])["training"] = not layer.training
        for kind, options in candidates:
            if not any(objection(described(kind, **options), it, stock) for it in modes):
                return _if_plain(layer, kind, options)
    return NO_NORM


def _if_plain(layer: paddle.nn.Layer, kind: str, options: dict[str, Any]) -> Replacement | Skip:
    cls = stock_class(layer)
    try:
        stand_in.require_plain_arithmetic(cls.forward, layer)
    except UnfitError as error:
        line = registering_line(cls, kind, options)
        return Skip(f"unknown class that gave a norm's results, but {error}; if it is one on any input, run {line}")
    return described(kind, **options, is_found=True)


def _is_small_leaf(layer: paddle.nn.Layer) -> bool:
    cls, shapes = stock_class(layer), [it.shape for it in tensors_of(layer).values()]
    if layer._sub_layers or layer._buffers or len(shapes) > 2 or cls.__module__.startswith("paddle.nn."):
        return False
    if not inspect.isfunction(inspect.getattr_static(cls, "forward")) or not takes_one_input(cls):
        return False
    return all(len(shape) == 1 and 1 < shape[0] <= stand_in.MOST_CHANNELS and shape == shapes[0] for shape in shapes)


def _candidates(layer: paddle.nn.Layer) -> Iterator[tuple[str, dict[str, Any]]]:
    small, x = stand_in.of(layer, "float32"), stand_in.rows(layer, [-1] * 3, [2], "float32", 0)
    given, tensors = values_of(x), {name: values_of(it) for name, it in tensors_of(small).items()}
    y = values_of(small.forward(x))
    roles = dict.fromkeys(itertools.permutations([*tensors, None, None][:2])) if y.shape == given.shape else ()
    for kind, (weight, bias), offset in itertools.product((RMS_NORM, LAYER_NORM), roles, (0.0, 1.0)):
        normalised = (y - tensors.get(bias, 0.0)) / (tensors.get(weight, 1.0) + offset)
        epsilon = _implied_epsilon(given - given.mean(-1, keepdims=True) * (kind == LAYER_NORM), normalised)
        # With an epsilon large enough, any plain scaling would fit.
        if (weight is not None or not offset) and 0 <= epsilon <= 1:
            options = {"weight": weight, "bias": bias, "rounding": _rounding(small), "weight_offset": offset}
            yield from ((kind, {"epsilon": it, **options}) for it in (*_attributes_near(layer, epsilon), epsilon))


def _implied_epsilon(x: Array, normalised: Array) -> float:
    """Solve for epsilon in the row where it is closest to half of what is under the root."""
    variances, shares = ((it.astype("float64") ** 2).mean(-1).ravel() for it in (x, normalised))
    row = np.argmin(np.abs(shares - 0.5))
    return float(f"{variances[row] * (1 / shares[row] - 1):.4g}") if shares.min() < 0.999 else 0.0


def _attributes_near(layer: paddle.nn.Layer, epsilon: float) -> list[str]:
    read = stand_in.code_of(stock_class(layer).forward, layer).members
    held = [name for name, it in read.items() if isinstance(it, numbers.Real) and getattr(layer, name, None) is it]
    names = [name for name in held if math.isclose(read[name], epsilon, rel_tol=1e-2)]
    return sorted(names, key=lambda name: ("eps" not in name.lower(), name))


def _rounding(small: paddle.nn.Layer) -> str:
    """A bfloat16 input with float32 parameters tells the three apart. Code without casts promotes, as "input" does."""
    if not tensors_of(small):
        return "once"
    x = stand_in.rows(small, [-1] * 3, [2], "bfloat16", 0)
    try:
        narrow, wide = small.forward(x), values_of(small.forward(x.astype("float32")))
    except Exception:  # A CPU lacks most kernels for bfloat16.
        return "input"
    return (
        "once"
        if tensor_dtype(narrow) == "bfloat16"
        else "weight"
        if np.allclose(values_of(narrow), wide, 1e-4, 1e-5)
        else "input"
    )
