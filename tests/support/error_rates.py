"""Random norm calls on a kernel whose `rsqrt` is off by a factor, to count what the guard makes of them."""

import warnings
from typing import NamedTuple

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.verify import health, notices
from support.tensors import tensor


class TrialCall(NamedTuple):
    op: str
    phase: str  # Only the kernel of this phase is off.
    dtype: str
    shape: tuple[int, int]
    size: float
    seed: int


def trial_calls(count):
    random = np.random.default_rng(0)
    for seed in range(count):
        op, phase = random.choice(["rms_norm", "layer_norm"]), random.choice(["forward", "backward"])
        shape = int(random.choice([1, 2, 3, 7, 40])), int(random.choice([3, 4, 5, 8, 16, 33, 128]))
        dtype = random.choice(["bfloat16", "bfloat16", "float16", "float32"])
        yield TrialCall(str(op), str(phase), str(dtype), shape, 10 ** random.uniform(-1, 1), seed)


def _functions(call, factor):
    """They compute in float32 and round once, in an order of their own."""
    is_centred = call.op == "layer_norm"

    def normalised(x, epsilon, phase):
        x = x.astype("float32")
        x = x - x.mean(-1, keepdim=True) if is_centred else x
        inverse = paddle.rsqrt((x * x).flip(-1).mean(-1, keepdim=True) + epsilon)
        inverse = inverse * factor if phase == call.phase else inverse
        return x * inverse, inverse

    def forward(x, weight, *rest):
        y = normalised(x, rest[-1], "forward")[0] * weight.astype("float32")
        return (y + rest[0].astype("float32") if is_centred else y).astype(x.dtype)

    def backward(grad, x, weight, *rest):
        n, inverse = normalised(x, rest[-1], "backward")
        grad = grad.astype("float32")
        scaled = grad * weight.astype("float32")
        scaled = scaled - scaled.mean(-1, keepdim=True) if is_centred else scaled
        dx = (scaled - n * (scaled * n).mean(-1, keepdim=True)) * inverse
        return [it.astype(x.dtype) for it in (dx, (grad * n).sum(0), *[grad.sum(0)] * is_centred)]

    return {"forward": forward, "backward": backward}


def was_accused(call, factor):
    """Return whether the guard quarantines the kernel on its first call."""
    random, width = np.random.default_rng(call.seed), call.shape[1]
    values = [call.size * random.normal(size=call.shape), random.normal(1, 0.3, width), random.normal(size=width)]
    inputs = [tensor(it, call.dtype, trainable=True) for it in values[: 2 + (call.op == "layer_norm")]]
    kernel = nd.Kernel(call.op, backend="acme", devices=["cpu"], dtypes=[call.dtype], **_functions(call, factor))
    nd.register(kernel)
    nd.reset_stats()
    try:
        with warnings.catch_warnings(), nd.use_backends("acme", "cpu"):
            warnings.simplefilter("ignore", nd.DispatchWarning)
            getattr(nd, call.op)(*inputs).backward(tensor(random.normal(size=call.shape), call.dtype))
    finally:
        nd.unregister(kernel)
        health.forget_health()
        notices.forget_warnings()
    reasons = [it.reason for it in nd.stats().fallbacks]
    assert all("wrong values" in it for it in reasons), reasons
    assert reasons or nd.stats().backward_calls[call.op, "acme"] == 1
    return bool(reasons)
