"""Run Paddle's own LayerNorm, GroupNorm and InstanceNorm layers through our ops.

A traced call runs the stock code, so that a saved model keeps the single op that the predictor fuses. So does an input
that the layer does not fit, which then gets Paddle's own error.
"""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from normdispatch._paddle.amp import auto_cast_dtype
from normdispatch._paddle.devices import HAS_ACCELERATOR
from normdispatch._paddle.tracing import not_rewritten
from normdispatch.models.rebinding import Forward
from normdispatch.nn.class_swap import LayerClass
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


def _layer_norm(stock: Forward) -> Forward:
    def forward(self: paddle.nn.Layer, input: Tensor) -> Tensor:
        shape = self._normalized_shape
        if type(input) not in _EAGER or input.shape[-len(shape) :] != shape:
            return stock(self, input)
        weight, bias = _affine(self, "weight")
        x = _auto_cast("layer_norm", input) if HAS_ACCELERATOR else input
        if len(shape) == 1:
            return layer_norm(x, weight, bias, self._epsilon)
        # The shapes are checked already, and this costs less than the op's `begin_norm_axis`.
        return layer_norm(x.flatten(-len(shape)), weight, bias, self._epsilon).reshape(x.shape)

    return forward


def _group_norm(stock: Forward) -> Forward:
    def forward(self: paddle.nn.Layer, input: Tensor) -> Tensor:
        if type(input) not in _EAGER or not 2 <= input.ndim <= 5:
            return stock(self, input)
        weight, bias = _affine(self, "weight")
        x = _auto_cast("group_norm", input, weight, bias) if HAS_ACCELERATOR else input
        return group_norm(x, self._num_groups, weight, bias, self._epsilon, data_format=self._data_format)

    return forward


def _instance_norm(stock: Forward) -> Forward:
    def forward(self: paddle.nn.Layer, input: Tensor) -> Tensor:
        if type(input) not in _EAGER:
            return stock(self, input)
        self._check_input_dim(input)
        weight, bias = _affine(self, "scale")
        x = _auto_cast("instance_norm", input, weight, bias) if HAS_ACCELERATOR else input
        # The stock layer takes axis 1 for the channels, whatever its data_format.
        return instance_norm(x, weight, bias, self._epsilon)

    return forward


_BUILDERS = {"layer_norm": _layer_norm, "group_norm": _group_norm, "instance_norm": _instance_norm}


@dataclass(frozen=True)
class PaddleNorm:
    """This replaces the `forward` of a class in PADDLE_NORMS."""

    op: str

    @property
    def description(self) -> str:
        return f"nd.{self.op}"

    def build_forward(self, base: LayerClass) -> Forward:
        return not_rewritten(_BUILDERS[self.op](base.forward))


PADDLE_NORMS: dict[LayerClass, PaddleNorm] = {
    paddle.nn.LayerNorm: PaddleNorm("layer_norm"),
    paddle.nn.GroupNorm: PaddleNorm("group_norm"),
    paddle.nn.InstanceNorm1D: PaddleNorm("instance_norm"),
    paddle.nn.InstanceNorm2D: PaddleNorm("instance_norm"),
    paddle.nn.InstanceNorm3D: PaddleNorm("instance_norm"),
}
