"""Check rms_norm in static graph mode."""

import numpy as np
import paddle

import normdispatch as nd
from support.rms_norm import X, Y
from support.tensors import assert_close, tensor

paddle.enable_static()
y = nd.rms_norm(paddle.static.data("x", [None, 2], "float32"))
(result,) = paddle.static.Executor().run(feed={"x": np.array(X, "float32")}, fetch_list=[y])
paddle.disable_static()
assert_close(tensor(result), Y)
