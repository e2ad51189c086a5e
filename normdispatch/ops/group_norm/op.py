"""GroupNorm and InstanceNorm: their public functions, their checks, and their form in stock Paddle ops."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch._paddle.tracing import not_rewritten
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Backward, Description, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import compute_dtype
from normdispatch.ops import normalising
from normdispatch.ops.channels import Channels, check_channel_specs, is_channels_last
from normdispatch.ops.checks import finite_number, integer
from normdispatch.ops.define import define
from normdispatch.ops.group_norm import reference
from normdispatch.ops.primitives import cast, dtypes_of, sizes

_ONE_PER_CHANNEL = object()


@not_rewritten
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    data_format: str = "NCHW",
    activation: str | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, with statistics for each sample's group of channels.

    Args:
        x: Of rank 2 to 5. Half types are computed in float32, and the result is rounded once, at the end.
        num_groups: It must divide the channels.
        weight, bias: With a value for each channel. Their dtypes may differ from x's.
        data_format: NC, NCL, NCHW or NCDHW for channels on axis 1; NLC, NHWC or NDHWC for channels last.
        activation: "silu" applies SiLU to the result before it is rounded.
    """
    # The type is part of the plan's key, so that 2.0 and True are refused even after 2 and 1 have been seen.
    return dispatch(GROUP_NORM, (x, weight, bias), (num_groups, epsilon, data_format, activation, type(num_groups)))


@not_rewritten
def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """`group_norm` with a group for each channel."""
    return dispatch(GROUP_NORM, (x, weight, bias), (_ONE_PER_CHANNEL, epsilon, data_format, None, None))


def checked_groups(num_groups: object, channels: int) -> int:
    groups = integer(num_groups, "num_groups")
    if groups < 1 or (channels != -1 and channels % groups):
        raise ValueError(f"num_groups must be positive and divide the {channels} channels of x, but is {groups}")
    return groups


def checked_activation(activation: object) -> str | None:
    if activation is not None and (not isinstance(activation, str) or activation.strip().lower() != "silu"):
        raise ValueError(f"activation must be None or 'silu', not {activation!r}")
    return None if activation is None else "silu"


def _describe(
    inputs: Mapping[str, TensorSpec], groups: Any, epsilon: Any, layout: Any, activation: Any, _: Any
) -> Description:
    x, channels_last = inputs["x"], is_channels_last(layout)
    check_channel_specs(inputs, channels_last)
    # While a graph is traced, a parameter may know the channels where x does not.
    channels = max([x.shape[-1 if channels_last else 1], *(it.shape[0] for name, it in inputs.items() if name != "x")])
    if channels == -1:
        raise ValueError("the channels of x must be known when the graph is traced")
    dtypes = {spec.dtype for spec in inputs.values()}
    options = {
        "num_groups": channels if groups is _ONE_PER_CHANNEL else checked_groups(groups, channels),
        "epsilon": finite_number(epsilon, "epsilon", lowest=0, dtype=compute_dtype(*dtypes)),
        "channels_last": channels_last and len(x.shape) > 2,
        "activation": checked_activation(activation),
    }
    features = {"no_weight": "weight" not in inputs, "no_bias": "bias" not in inputs, "mixed_dtypes": len(dtypes) > 1}
    return Description({"y": TensorSpec(x.shape, x.dtype)}, options, features)


def _call_class(call: Call) -> object:
    x = call.inputs["x"]
    channels = x.shape[-1 if call.options["channels_last"] else 1]
    positions = x.size // (x.shape[0] * channels)
    return call.options, len(x.shape), channels, positions % 8, size_bucket(positions), size_bucket(x.size)


class _Groups(Channels):
    """x, normalised within each sample's groups of channels."""

    def __init__(self, x: Tensor, wide: str, num_groups: int, epsilon: float, channels_last: bool) -> None:
        super().__init__(x, channels_last, wide)
        self._shape = sizes(x)
        members = self._shape[-1 if channels_last else 1] // num_groups
        # A 0 keeps the batch, whose size may not be known while a graph is traced.
        self._grouped = [0, -1, num_groups, members] if channels_last else [0, num_groups, -1]
        self._axes = [1, 3] if channels_last else [2]
        self._normalised, self._inverse = normalising.normalise(
            self.x.reshape(self._grouped), self._axes, epsilon, True
        )
        self.normalised = self._normalised.reshape(self._shape)

    def affine(self, values: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        values = values if weight is None else values * self.spread(weight)
        return values if bias is None else values + self.spread(bias)

    def input_gradient(self, scaled: Tensor) -> Tensor:
        dx = normalising.input_gradient(
            scaled.reshape(self._grouped), self._normalised, self._inverse, self._axes, True
        )
        return dx.reshape(self._shape)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    epsilon: float,
    *,
    channels_last: bool = False,
    activation: str | None = None,
) -> tuple[Tensor | None, ...]:
    groups = _Groups(x, compute_dtype(*dtypes_of(x, weight, bias)), num_groups, epsilon, channels_last)
    grad = cast(grad, groups.dtype)
    if activation:
        grad = grad * normalising.silu_slope(groups.affine(groups.normalised, weight, bias))
    return (
        cast(groups.input_gradient(groups.affine(grad, weight, None)), tensor_dtype(x)),
        None if weight is None else cast(groups.sum(grad * groups.normalised), tensor_dtype(weight)),
        None if bias is None else cast(groups.sum(grad), tensor_dtype(bias)),
    )


@define(
    "group_norm",
    features=["no_weight", "no_bias", "mixed_dtypes"],
    describe=_describe,
    call_class=_call_class,
    sample=reference.sample_forward,
    backward=Backward(
        function=_backward,
        sample=reference.sample_backward,
        returns=lambda call: {name: call.inputs.get(name) for name in ("x", "weight", "bias")},
    ),
)
def GROUP_NORM(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    epsilon: float,
    *,
    channels_last: bool = False,
    activation: str | None = None,
) -> Tensor:
    groups = _Groups(x, compute_dtype(*dtypes_of(x, weight, bias)), num_groups, epsilon, channels_last)
    y = groups.affine(groups.normalised, weight, bias)
    return cast(normalising.silu(y) if activation else y, tensor_dtype(x))
