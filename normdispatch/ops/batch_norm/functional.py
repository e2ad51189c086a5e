"""The public batch norm functions."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import common_device
from normdispatch.dispatch.cache import put_bounded
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.paddle_private import fingerprint, is_grad_enabled, is_traced
from normdispatch.dispatch.tracing import hidden_from_tracers
from normdispatch.ops.batch_norm.arguments import checked_momentum, checked_specs, is_channels_last
from normdispatch.ops.batch_norm.exchange import channel_to, check_group
from normdispatch.ops.batch_norm.forward import Forward
from normdispatch.ops.checks import finite_number, flag

# By fingerprint: the checks would cost more than the kernels of a small layer.
_checked_before: dict[Hashable, tuple[dict[str, TensorSpec], Device]] = {}


@hidden_from_tracers
def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * weight + bias for each channel, with Paddle's arguments.

    Args:
        x: Of rank 2 to 5. Half types are computed in float32.
        running_mean, running_var: Updated in place whenever the batch's statistics are used, to
            momentum * old + (1 - momentum) * batch, with the biased variance.
        data_format: NC, NCL, NCHW or NCDHW for channels on axis 1; NLC, NHWC or NDHWC for channels last.
        use_global_stats: Whether to normalise with the running statistics. None means `not training`.
    """
    call = _checked(x, running_mean, running_var, weight, bias, momentum, epsilon, data_format)
    return _with_global_statistics(call) if _is_global(training, use_global_stats) else call.with_batch_statistics(None)


@hidden_from_tracers
def sync_batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    *,
    group: Any = None,
) -> Tensor:
    """`batch_norm` over the batches of all ranks in `group` (by default all), which may be uneven or empty.

    It makes one collective in each direction, and none with global statistics. The gradients of the weight and the
    bias are this rank's share, for DataParallel to reduce. Ranks that are out of step raise `SyncError`;
    docs/batch-norm.md has the limits of that.
    """
    call = _checked(x, running_mean, running_var, weight, bias, momentum, epsilon, data_format)
    check_group(group)
    if _is_global(training, use_global_stats):
        return _with_global_statistics(call)
    # A distributed tensor's own reductions already span its ranks.
    return call.with_batch_statistics(None if x.is_dist() else channel_to(group))


def _is_global(training: object, use_global_stats: object) -> bool:
    is_training = flag(training, "training")
    return not is_training if use_global_stats is None else flag(use_global_stats, "use_global_stats")


def _checked(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    epsilon: float,
    data_format: str,
) -> Forward:
    tensors = {"x": x, "running_mean": running_mean, "running_var": running_var}
    tensors |= {name: given for name, given in (("weight", weight), ("bias", bias)) if given is not None}
    channels_last = is_channels_last(data_format)
    described = fingerprint((x, running_mean, running_var, weight, bias)) if paddle.in_dynamic_mode() else None
    key = described, channels_last, is_grad_enabled()
    known = _checked_before.get(key)
    if known is None:
        known = checked_specs(tensors, channels_last), common_device(tensors)
        if described is not None:
            put_bounded(_checked_before, key, known)
    epsilon, momentum = finite_number(epsilon, "epsilon", lowest=0), checked_momentum(momentum)
    return Forward(tensors, *known, epsilon, momentum, channels_last and x.ndim > 2)


def _with_global_statistics(call: Forward) -> Tensor:
    if not _suits_paddles_own_op(call):
        return call.with_global_statistics()
    data_format = "NHWC" if call.channels_last else "NCHW"
    return paddle.nn.functional.batch_norm(**call.tensors, epsilon=call.epsilon, data_format=data_format)


def _suits_paddles_own_op(call: Forward) -> bool:
    """Inference engines fold that op into a convolution, so export it wherever it is right."""
    parameters = [call.specs.get(name) for name in ("weight", "bias")]
    is_float32 = all(spec.dtype == "float32" for spec in call.specs.values())
    # It silently drops the gradient of one parameter when the other is frozen or absent.
    return is_traced(call.tensors["x"]) and is_float32 and None not in parameters and parameters[0] == parameters[1]
