"""The checks of batch norm's arguments, which come before any step or collective."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from normdispatch.dispatch.arguments import check_tensor
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.paddle_private import is_grad_enabled, tensor_dtype
from normdispatch.ops.checks import check_floats, finite_number, same_shape

# As in Paddle, a format says only where the channels are, whatever the rank.
_CHANNELS_LAST = {"NC": False, "NCL": False, "NCHW": False, "NCDHW": False, "NLC": True, "NHWC": True, "NDHWC": True}


def is_channels_last(data_format: object) -> bool:
    name = str(data_format).strip().upper()
    if name not in _CHANNELS_LAST:
        raise ValueError(f"data_format must be one of {', '.join(_CHANNELS_LAST)}, not {data_format!r}")
    return _CHANNELS_LAST[name]


def checked_momentum(momentum: object) -> float:
    share = finite_number(momentum, "momentum")
    if not 0 <= share <= 1:
        raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
    return share


def checked_specs(tensors: Mapping[str, Any], channels_last: bool) -> dict[str, TensorSpec]:
    specs = {}
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
        needs_grad = is_grad_enabled() and not tensor.stop_gradient and not name.startswith("running")
        specs[name] = TensorSpec(tuple(tensor.shape), tensor_dtype(tensor), needs_grad)
    check_floats(specs)
    shape = specs["x"].shape
    if not 2 <= len(shape) <= 5:
        raise ValueError(f"x must have 2 to 5 axes, but has shape {list(shape)}")
    channels = shape[-1 if channels_last else 1]
    for name, spec in specs.items():
        if name != "x" and not same_shape(spec.shape, [channels]):
            raise ValueError(
                f"{name} must have shape [{channels}] to fit x of shape {list(shape)} with its channels "
                f"{'last' if channels_last else 'first'}, not {list(spec.shape)}"
            )
    return specs
