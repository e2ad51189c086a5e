from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import normdispatch as nd
from support.processes import run_python
from support.tensors import assert_close, normal, tensor, values

PROGRAMS = Path(__file__).with_name("programs")


class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nd.nn.RMSNorm(4, bias_attr=True, round_to="float32")
        self.second = nd.nn.RMSNorm([3, 4], weight_offset=1)

    def forward(self, x):
        y, total = self.first(x * 2, x)
        y = self.second(y + total * total)
        return nd.compat.fused_rms_norm(y, self.first.weight, None, 1e-5, 2, self.first.bias, x)[0]


def run(layer, rows):
    x = tensor(normal(rows, 3, 4), trainable=True)
    layer.clear_gradients(False)
    y = layer(x)
    (y * tensor(normal(rows, 3, 4, seed=1))).sum().backward()
    return [y, x.grad, *(parameter.grad.clone() for parameter in layer.parameters())]


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_gives_the_eager_values_and_gradients(full_graph):
    static = paddle.jit.to_static(Block(), full_graph=full_graph)
    for rows in (2, 2, 5):
        for result, expected in zip(run(static, rows), run(Block(), rows), strict=True):
            assert_close(result, values(expected), scale=np.full(expected.shape, 4 * np.abs(values(expected)).max()))
    assert (("rms_norm", "composed") in nd.stats().calls) == full_graph


def test_a_saved_model_takes_any_batch_and_loads_without_us(tmp_path):
    paddle.jit.save(Block(), str(tmp_path / "model"), input_spec=[InputSpec([None, 3, 4], "float32")])
    np.save(tmp_path / "x.npy", normal(7, 3, 4).astype(np.float32))
    run_python(PROGRAMS / "load_saved_model.py", arguments=[tmp_path])
    assert_close(Block()(tensor(normal(7, 3, 4))), np.load(tmp_path / "y.npy"))


def test_a_distributed_tensor_takes_the_composed_path():
    run_python(PROGRAMS / "distributed_tensor.py")


def test_static_graph_mode():
    run_python(PROGRAMS / "static_graph.py")
