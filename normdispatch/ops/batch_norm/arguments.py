"""The checks of batch norm's arguments, which come before any step or collective."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from paddle import Tensor, in_dynamic_mode

from normdispatch.dispatch.arguments import SYMBOLIC, check_tensor, common_device
from normdispatch.dispatch.cache import put_bounded
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.paddle_private import fingerprint, is_grad_enabled, tensor_dtype
from normdispatch.ops.checks import check_floats, finite_number, flag, same_shape

NAMES = ("x", "running_mean", "running_var", "weight", "bias")
Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]

# As in Paddle, a format says only where the channels are, whatever the rank.
_CHANNELS_LAST = {"NC": False, "NCL": False, "NCHW": False, "NCDHW": False, "NLC": True, "NHWC": True, "NDHWC": True}


class Signature(NamedTuple):
    """All that is known of a valid call, apart from its values."""

    specs: dict[str, TensorSpec]  # of the tensors that were given
    trainable: tuple[str, ...]
    device: Device
    per_channel: int  # how many values this rank has, or -1 while that is not known
    has_plain_statistics: bool  # whether the running ones are contiguous blocks of memory
    is_global: bool
    momentum: float
    epsilon: float
    channels_last: bool


# The checks would cost more than the kernels of a small layer.
_signatures: dict[Hashable, Signature] = {}


def checked_signature(operands: Operands, options: tuple[Any, ...]) -> Signature:
    """The options are those of `batch_norm`, in its order."""
    described = fingerprint(operands) if in_dynamic_mode() else None
    key = described, options, tuple(map(type, options)), is_grad_enabled()
    try:
        return _signatures[key]
    except (KeyError, TypeError):  # the latter for an option that cannot be hashed
        pass
    signature = _new_signature(operands, *options)
    if described is not None:
        with contextlib.suppress(TypeError):
            put_bounded(_signatures, key, signature)
    return signature


def _new_signature(
    operands: Operands, training: Any, momentum: Any, epsilon: Any, data_format: Any, use_global_stats: Any
) -> Signature:
    named = zip(NAMES, operands, strict=True)
    tensors = {name: tensor for name, tensor in named if tensor is not None or name not in ("weight", "bias")}
    channels_last = is_channels_last(data_format)
    specs, device = _checked_specs(tensors, channels_last), common_device(tensors)
    others = list(specs["x"].shape)
    del others[-1 if channels_last else 1]
    is_training = flag(training, "training")
    return Signature(
        specs=specs,
        trainable=tuple(name for name, spec in specs.items() if spec.needs_grad),
        device=device,
        per_channel=-1 if -1 in others else math.prod(others),
        has_plain_statistics=device is not SYMBOLIC and all(part.is_contiguous() for part in operands[1:3]),
        is_global=not is_training if use_global_stats is None else flag(use_global_stats, "use_global_stats"),
        momentum=checked_momentum(momentum),
        epsilon=finite_number(epsilon, "epsilon", lowest=0),
        channels_last=channels_last and len(others) > 1,
    )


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


def _checked_specs(tensors: Mapping[str, Any], channels_last: bool) -> dict[str, TensorSpec]:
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
