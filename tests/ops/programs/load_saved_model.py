"""Run the model in the given folder on its x.npy, where normdispatch cannot be imported."""

# The imports must come after the setup.
# ruff: noqa: E402
import sys

sys.modules["normdispatch"] = None
import numpy as np
import paddle

folder = sys.argv[1]
y = paddle.jit.load(folder + "/model")(paddle.to_tensor(np.load(folder + "/x.npy")))
np.save(folder + "/y.npy", y.numpy())
