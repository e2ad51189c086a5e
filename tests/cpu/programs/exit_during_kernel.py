"""Exit while a daemon thread is in a kernel.

The thread calls the native plan, since Paddle's own calls are not safe in a daemon thread at exit.
"""

import threading

import numpy as np
import paddle

import normdispatch as nd
from normdispatch_cpu._native import Dtype, RmsNormPlan

kept = nd.rms_norm(paddle.ones([1024, 1024]))
plan = RmsNormPlan(
    rows=1024,
    width=1024,
    x=Dtype.float32,
    y=Dtype.float32,
    weight=None,
    bias=None,
    residual=None,
    round_to=None,
    epsilon=1e-6,
    weight_offset=0.0,
    max_threads=2,
)
started = threading.Event()


def keep_calling(plan, x, y):
    source, target = x.ctypes.data, y.ctypes.data
    while True:
        plan.forward(source, 0, 0, 0, target, 0)
        started.set()


threading.Thread(target=keep_calling, args=(plan, *np.ones((2, 1 << 20), "float32")), daemon=True).start()
started.wait()
