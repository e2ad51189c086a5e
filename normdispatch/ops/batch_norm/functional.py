"""The public batch norm functions."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import SYMBOLIC
from normdispatch.dispatch.paddle_private import is_traced
from normdispatch.dispatch.tracing import hidden_from_tracers
from normdispatch.ops.batch_norm.exchange import channel_to, check_group
from normdispatch.ops.batch_norm.forward import Forward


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
    options = training, momentum, epsilon, data_format, use_global_stats
    call = Forward((x, running_mean, running_var, weight, bias), options)
    return _with_global_statistics(call) if call.signature.is_global else call.with_batch_statistics(None)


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
    options = training, momentum, epsilon, data_format, use_global_stats
    call = Forward((x, running_mean, running_var, weight, bias), options)
    check_group(group)
    if call.signature.is_global:
        return _with_global_statistics(call)
    # A distributed tensor's own reductions already span its ranks.
    return call.with_batch_statistics(None if x.is_dist() else channel_to(group))


def _with_global_statistics(call: Forward) -> Tensor:
    signature = call.signature
    if signature.device is not SYMBOLIC or not _suits_paddles_own_op(call):
        return call.with_global_statistics()
    data_format = "NHWC" if signature.channels_last else "NCHW"
    return paddle.nn.functional.batch_norm(*call.operands, epsilon=signature.epsilon, data_format=data_format)


def _suits_paddles_own_op(call: Forward) -> bool:
    """Inference engines fold that op into a convolution, so export it wherever it is right."""
    specs = call.signature.specs
    parameters = [specs.get(name) for name in ("weight", "bias")]
    is_float32 = all(spec.dtype == "float32" for spec in specs.values())
    # It silently drops the gradient of one parameter when the other is frozen or absent.
    return is_traced(call.operands[0]) and is_float32 and None not in parameters and parameters[0] == parameters[1]
