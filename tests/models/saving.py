"""Run a model that `jit.save` wrote, in a process that cannot import normdispatch."""

import subprocess
import sys

import numpy as np
import paddle

_CHILD = """
import sys
sys.modules["normdispatch"] = sys.modules["normdispatch_cpu"] = None
import numpy, paddle
prefix = sys.argv[1]
output = paddle.jit.load(prefix)(paddle.to_tensor(numpy.load(prefix + ".input.npy")))
numpy.save(prefix + ".output.npy", output.numpy())
"""


def run_without_normdispatch(prefix, x):
    np.save(f"{prefix}.input.npy", x.numpy())
    child = subprocess.run([sys.executable, "-c", _CHILD, str(prefix)], capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    return paddle.to_tensor(np.load(f"{prefix}.output.npy"))
