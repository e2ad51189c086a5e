"""Call each op, in each direction, with too little address space for its result."""

import contextlib
import gc
import resource
from pathlib import Path

import paddle
import pytest

import normdispatch as nd
import normdispatch_cpu
from normdispatch.testing.run import run_case
from support.workload import cases


@contextlib.contextmanager
def without_room(error, words=None):
    gc.collect()
    normdispatch_cpu.empty_pool()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (24 << 20), limits[1]))
    with pytest.raises(error, match=words):
        yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


gc.freeze()
x, keep = paddle.ones([1024, 9216]), paddle.ones([1, 9216], "bool")
x.stop_gradient = False
mean, variance = paddle.zeros([9216]), paddle.ones([9216])
calls = [
    lambda x: nd.rms_norm(x),
    lambda x: nd.add_rms_norm(x, x)[0],
    lambda x: nd.mask_add(x, keep),
    lambda x: nd.masked_softmax(x, keep),
    lambda x: nd.attention(x.reshape([1, -1, 1, 64]), *[variance[:128].reshape([1, 2, 1, 64])] * 2),
    lambda x: nd.batch_norm(x, mean, variance),
    lambda x: nd.batch_norm(x, mean, variance, training=True),
]
for call in calls:
    before = mean.tolist()
    with without_room(MemoryError):
        call(x)
    assert mean.tolist() == before
# A mean needs no room until its backward.
for call in [*calls, lambda x: nd.masked_mean(x, keep)]:
    y = call(x)
    # The limit is set by a hook, once Paddle has made the incoming gradient.
    with contextlib.ExitStack() as stack:
        room = without_room((MemoryError, OSError, RuntimeError), "(?i)memory")
        y.register_hook(lambda grad, stack=stack, room=room: stack.enter_context(room))
        y.backward(retain_graph=True)  # or what it frees would make room
    assert x.grad is None
    assert paddle.is_grad_enabled()
    del y
for case in cases(5, 9):
    run_case(case)
assert not nd.stats().fallbacks
