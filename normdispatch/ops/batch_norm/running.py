"""Writing the running statistics: once a step, and only when all else has succeeded."""

from __future__ import annotations

import sys
from types import FrameType

import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.notices import warn_once
from normdispatch.ops.batch_norm.arguments import Signature
from normdispatch.ops.batch_norm.definition import RUNNING

# The functions of Paddle's recompute modules that repeat a forward, in its reentrant mode and in the other.
_REPLAYING_FUNCTIONS = frozenset({"backward", "unpack"})


def update_running(
    running: tuple[Tensor, Tensor], batch: tuple[Tensor, Tensor], signature: Signature, count: int
) -> None:
    """Call with the grad mode off. A count of -1 is not known yet."""
    if count == 1:
        warn_once(
            "one value per channel",
            "batch norm is training on one value per channel, so its output is just the bias and its running "
            "statistics stay as they are. Use a larger batch, or eval mode.",
        )
    if count in (0, 1) or _is_replay():
        return
    updated = dispatch(RUNNING, running + batch, (signature.momentum,))
    if signature.has_plain_statistics:
        running[0].copy_(updated[0], False)
        running[1].copy_(updated[1], False)
        return
    writes = zip(running, updated, strict=True)
    # Only a strided write needs a kernel, so it goes first: if that is missing, nothing has changed.
    for target, new in sorted(writes, key=lambda write: is_symbolic(write[0]) or write[0].is_contiguous()):
        _write(target, new)


def _write(target: Tensor, new: Tensor) -> None:
    if is_symbolic(target):
        paddle.assign(new, target)
    elif target.is_contiguous():
        target.copy_(new, False)
    elif 0 in target.strides and target.size > 1:
        raise ValueError("running_mean and running_var are written to, so they must not be expanded views")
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
