"""Run Paddle's own LayerNorm, GroupNorm and InstanceNorm layers through our ops.

A traced call runs the stock code, so that a saved model keeps the single op that the predictor fuses. So does an input
that the layer does not fit, which then gets Paddle's own error. Paddle saves a copy of a strided input, which the
caller may therefore change before backward.
"""

from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.amp import auto_cast_dtype
from normdispatch._paddle.devices import HAS_ACCELERATOR
from normdispatch.autograd.copies import make_contiguous
from normdispatch.models.norms import stand_in
from normdispatch.models.replacement import FORWARD, Forward, Replacement
from normdispatch.models.substitution import Sample, Substitution, made_up
from normdispatch.nn.reach import package_of
from normdispatch.ops.group_norm.op import group_norm, instance_norm
from normdispatch.ops.layer_norm.op import layer_norm

_EAGER = (Tensor, paddle.base.framework.EagerParamBase)


def _affine(layer: paddle.nn.Layer, weight_name: str) -> tuple[Tensor | None, Tensor | None]:
    """Layer.__getattr__ is slow, so it is asked only for what is not a parameter."""
    parameters = layer._parameters
    weight, bias = parameters.get(weight_name), parameters.get("bias")
    return getattr(layer, weight_name) if weight is None else weight, layer.bias if bias is None else bias


def _auto_cast(op: str, x: Tensor, *deciding: Tensor | None) -> Tensor:
    dtype = auto_cast_dtype(op, x, *deciding)
    return x if dtype is None or dtype == x.dtype else x.astype(dtype)


def _layer_norm(layer: paddle.nn.Layer, x: Tensor) -> Any:
    shape = layer._normalized_shape
    if type(x) not in _EAGER or x.shape[-len(shape) :] != shape:
        return NotImplemented
    weight, bias = _affine(layer, "weight")
    x = make_contiguous(_auto_cast("layer_norm", x) if HAS_ACCELERATOR else x)
    if len(shape) == 1:
        return layer_norm(x, weight, bias, layer._epsilon)
    # The shapes are checked already, and this costs less than the op's `begin_norm_axis`.
    return layer_norm(x.flatten(-len(shape)), weight, bias, layer._epsilon).reshape(x.shape)


def _group_norm(layer: paddle.nn.Layer, x: Tensor) -> Any:
    if type(x) not in _EAGER or not 2 <= x.ndim <= 5:
        return NotImplemented
    weight, bias = _affine(layer, "weight")
    x = make_contiguous(_auto_cast("group_norm", x, weight, bias) if HAS_ACCELERATOR else x)
    return group_norm(x, layer._num_groups, weight, bias, layer._epsilon, data_format=layer._data_format)


def _instance_norm(layer: paddle.nn.Layer, x: Tensor) -> Any:
    if type(x) not in _EAGER:
        return NotImplemented
    layer._check_input_dim(x)
    weight, bias = _affine(layer, "scale")
    x = make_contiguous(_auto_cast("instance_norm", x, weight, bias) if HAS_ACCELERATOR else x)
    # The stock layer takes axis 1 for the channels, whatever its data_format.
    return instance_norm(x, weight, bias, layer._epsilon)


def _samples(stock: Forward, layer: paddle.nn.Layer, x: Any) -> Iterator[Sample]:
    """Paddle's kernels for the CPU lose digits on rows of other sizes, and some lack a gradient."""
    if type(x) in _EAGER:
        kept = range(x.ndim - len(layer._normalized_shape), x.ndim) if hasattr(layer, "_normalized_shape") else [1]
        if isinstance(layer, paddle.nn.GroupNorm) and layer._data_format.endswith("C") and x.ndim > 2:
            kept = [x.ndim - 1]
        shape = [size if axis in kept else 3 for axis, size in enumerate(x.shape)]
        yield Sample((stand_in.of(layer, "float32"), made_up(*shape)), {}, must_run=False, has_gradient=False)


LAYER_NORM, GROUP_NORM, INSTANCE_NORM = (
    Replacement(
        f"nd.{it.__name__[1:]}",
        (Substitution(FORWARD, it, _samples, is_known=lambda stock: package_of(stock) == "paddle"),),
        is_for_speed=True,
    )
    for it in (_layer_norm, _group_norm, _instance_norm)
)
