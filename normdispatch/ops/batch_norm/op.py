"""The public batch norm functions: their checks, their choice of steps, and the running statistics."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle import devices
from normdispatch._paddle.devices import call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, tensor_dtype
from normdispatch._paddle.tracing import hidden_from_tracers, is_traced
from normdispatch.autograd.copies import off_pinned_memory
from normdispatch.dispatch.arguments import SYMBOLIC, checked_specs, common_device, is_symbolic
from normdispatch.dispatch.plan import dispatch, planned
from normdispatch.dtypes import HALVES, compute_dtype
from normdispatch.ops.batch_norm.steps import NORMALISE, RUNNING
from normdispatch.ops.batch_norm.sync import Channel, channel_to, check_group
from normdispatch.ops.batch_norm.training import TRAINING, Statistics, Steps
from normdispatch.ops.channels import check_channel_specs, is_channels_last
from normdispatch.ops.checks import finite_number, flag
from normdispatch.ops.primitives import cast
from normdispatch.verify.notices import warn_once

Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]

_RUNNING = "running_mean", "running_var"
_UNROUNDED = "_normdispatch_unrounded"

# The functions of Paddle's recompute modules that repeat a forward, in its reentrant mode and in the other.
_REPLAYING_FUNCTIONS = frozenset({"backward", "unpack"})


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
    operands, signature = _checked((x, running_mean, running_var, weight, bias), options)
    if signature.is_global:
        return _with_global_statistics(operands, signature)
    return _with_batch_statistics(operands, signature, None)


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
    docs/reference/batch-norm.md has the limits of that.
    """
    options = training, momentum, epsilon, data_format, use_global_stats
    operands, signature = _checked((x, running_mean, running_var, weight, bias), options)
    check_group(group)
    if signature.is_global:
        return _with_global_statistics(operands, signature)
    # A distributed tensor's own reductions already span its ranks.
    return _with_batch_statistics(operands, signature, None if x.is_dist() else channel_to(group))


class _Signature(NamedTuple):
    """All that is known of a valid call, apart from its values."""

    steps: Steps
    per_channel: int
    is_fusable: bool
    needs_no_gradient: bool
    suits_paddles_op: bool
    has_plain_statistics: bool  # This says whether the running ones are contiguous blocks of memory.
    has_half_statistics: bool
    is_global: bool
    momentum: float


def _named(operands: Operands) -> Tensors:
    x, _, _, weight, bias = operands
    return {name: it for name, it in (("x", x), ("weight", weight), ("bias", bias)) if it is not None}


def _with_global_statistics(operands: Operands, signature: _Signature) -> Tensor:
    steps = signature.steps
    if signature.needs_no_gradient:
        return dispatch(NORMALISE, operands, (steps.epsilon, steps.channels_last))
    if not signature.suits_paddles_op:
        return steps.with_global_statistics(_named(operands), operands[1:3])
    data_format = "NHWC" if steps.channels_last else "NCHW"
    return paddle.nn.functional.batch_norm(*operands, epsilon=steps.epsilon, data_format=data_format)


def _with_batch_statistics(operands: Operands, signature: _Signature, channel: Channel | None) -> Tensor:
    (x, running_mean, running_var, weight, bias), steps, count = operands, signature.steps, signature.per_channel
    if channel is None and signature.is_fusable:
        y, mean, variance = dispatch(TRAINING, (x, weight, bias), (steps.epsilon, steps.channels_last))
    else:
        y, (mean, variance), count = steps.with_batch_statistics(_named(operands), channel, running_mean)
    call_isolated(steps.device, False, _update_running, (running_mean, running_var), (mean, variance), signature, count)
    return y


def _checked(operands: Operands, options: tuple[Any, ...]) -> tuple[Operands, _Signature]:
    """The operands, with x off pinned memory, and their signature. The options are `batch_norm`'s, in its order."""
    if devices.HAS_PINNED_MEMORY:
        operands = (off_pinned_memory(operands[:2])[0], *operands[1:])
    return operands, planned(_new_signature, operands, options)


def _new_signature(
    operands: Operands, training: Any, momentum: Any, epsilon: Any, data_format: Any, use_global_stats: Any
) -> _Signature:
    named = zip(("x", *_RUNNING, "weight", "bias"), operands, strict=True)
    tensors = {name: tensor for name, tensor in named if tensor is not None or name not in ("weight", "bias")}
    channels_last, specs = is_channels_last(data_format), checked_specs(tensors, _RUNNING)
    check_channel_specs(specs, channels_last)
    x, device, is_training = specs["x"], common_device(tensors), flag(training, "training")
    steps = Steps(
        {name: spec for name, spec in specs.items() if name not in _RUNNING},
        device,
        finite_number(epsilon, "epsilon", lowest=0, dtype=compute_dtype(x.dtype)),
        channels_last and len(x.shape) > 2,
    )
    # Inference engines fold Paddle's own op into a convolution, so it is exported wherever it is right. It silently
    # drops the gradient of one parameter when the other is frozen or absent.
    has_like_parameters = "weight" in specs and specs["weight"] == specs.get("bias")
    is_float32 = all(spec.dtype == "float32" for spec in specs.values())
    return _Signature(
        steps=steps,
        per_channel=steps.per_channel,
        is_fusable=steps.per_channel > 1 and x.size > 0 and not steps.leaves_gradients_to_paddle,
        needs_no_gradient=device is not SYMBOLIC
        and (not is_grad_enabled() or all(it is None or it.stop_gradient for it in operands)),
        suits_paddles_op=is_traced(operands[0]) and is_float32 and has_like_parameters,
        has_plain_statistics=device is not SYMBOLIC and all(part.is_contiguous() for part in operands[1:3]),
        has_half_statistics=all(specs[name].dtype in HALVES for name in _RUNNING),
        is_global=not is_training if use_global_stats is None else flag(use_global_stats, "use_global_stats"),
        momentum=checked_momentum(momentum),
    )


def checked_momentum(momentum: object) -> float:
    share = finite_number(momentum, "momentum")
    if not 0 <= share <= 1:
        raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
    return share


def _update_running(running: Statistics, batch: Statistics, signature: _Signature, count: int) -> None:
    """They are written once a step, and only when all else has succeeded. A count of -1 is not known yet."""
    if count == 1:
        warn_once(
            "one value per channel",
            "batch norm is training on one value per channel, so its output is just the bias and its running "
            "statistics stay as they are. Use a larger batch, or eval mode.",
        )
    if count in (0, 1) or _is_replay():
        return
    if signature.has_half_statistics:
        updated = _updated_without_stalling(running, batch, signature.momentum)
    else:
        updated = dispatch(RUNNING, running + batch, (signature.momentum,))
    if signature.has_plain_statistics:
        running[0].copy_(updated[0], False)
        running[1].copy_(updated[1], False)
        return
    if any(not is_symbolic(it) and 0 in it.strides and it.size > 1 for it in running):
        raise ValueError("running_mean and running_var are written to, so they must not be expanded views")
    writes = zip(running, updated, strict=True)
    # Only a strided write needs a kernel, so it goes first: if that is missing, nothing has changed.
    for target, new in sorted(writes, key=lambda write: is_symbolic(write[0]) or write[0].is_contiguous()):
        _write(target, new)


def _updated_without_stalling(running: Statistics, batch: Statistics, momentum: float) -> list[Tensor]:
    """A half type rounds small steps away, so each tensor keeps its float32 value until other code writes to it."""
    if is_symbolic(running[0]):
        raise ValueError("in a traced graph, running statistics of a half type would stall; keep them in float32")
    old = [cast(it, "float32") for it in running]
    for index, tensor in enumerate(running):
        exact, rounded = getattr(tensor, _UNROUNDED, (None, None))
        if exact is not None and exact.place._equals(tensor.place) and exact.shape == tensor.shape:
            old[index] = paddle.where(rounded == old[index], exact, old[index])
    new = dispatch(RUNNING, (*old, *batch), (momentum,))
    updated = [cast(it, tensor_dtype(tensor)) for it, tensor in zip(new, running, strict=True)]
    for tensor, exact, rounded in zip(running, new, updated, strict=True):
        setattr(tensor, _UNROUNDED, (exact, cast(rounded, "float32")))
    return updated


def _write(target: Tensor, new: Tensor) -> None:
    if is_symbolic(target):
        paddle.assign(new, target)
    elif target.is_contiguous():
        target.copy_(new, False)
    else:
        try:
            target.detach()[:] = new
        except RuntimeError as error:
            raise ValueError("running_mean and running_var must be contiguous on this device") from error


def _is_replay() -> bool:
    """Whether recompute is repeating a forward whose batch has been counted. Paddle has no flag for that."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _REPLAYING_FUNCTIONS and "recompute" in frame.f_globals.get("__name__", ""):
            return True
        frame = frame.f_back
    return False
