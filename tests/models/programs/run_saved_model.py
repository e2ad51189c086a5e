"""Run the model that `jit.save` wrote at a prefix, while importing normdispatch would raise."""

import sys

import numpy as np
import paddle

sys.modules["normdispatch"] = sys.modules["normdispatch_cpu"] = None
prefix = sys.argv[1]
output = paddle.jit.load(prefix)(paddle.to_tensor(np.load(f"{prefix}.input.npy")))
np.save(f"{prefix}.output.npy", output.numpy())
