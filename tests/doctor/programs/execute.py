"""Runs a static program through an executor."""

import numpy as np
import paddle

paddle.enable_static()
x = paddle.static.data("x", [4, 8], "float32")
y = paddle.nn.functional.gelu(paddle.tanh(x))
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
print(executor.run(feed={"x": np.random.randn(4, 8).astype("float32")}, fetch_list=[y]))
