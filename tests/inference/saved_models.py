"""Small models that Paddle's default predictor gets wrong, and some that it gets right. Each has a float64 formula.

As a program, it saves them all in the folder that it is given.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

WEIGHT, BIAS = np.array([[0.5, -1], [0.25, 1]]), np.array([0.5, 0.25])
WIDE = np.random.default_rng(0).standard_normal([64, 64]) / 8


class Model(NamedTuple):
    forward: Callable
    formula: Callable
    shape: list
    x: np.ndarray


class Layer(nn.Layer):
    def __init__(self, forward, dtype):
        super().__init__()
        self.function = forward
        for name, value in {"weight": WEIGHT, "bias": BIAS, "wide": WIDE, "filters": WEIGHT[..., None, None]}.items():
            setattr(self, name, self.create_parameter(value.shape, dtype=dtype))
            getattr(self, name).set_value(value.astype(dtype))

    def forward(self, x):
        # The old format needs a file of weights.
        return self.function(self, x if paddle.framework.use_pir_api() else x * self.bias[0] * 2)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mixed(x):
    return np.einsum("oi,nihw->nohw", WEIGHT, x) + BIAS[:, None, None]


def pooled(x):
    """A window that hangs over the edge is cut there."""
    rows, columns = (range(0, it, 2) for it in x.shape[2:])
    return np.array([[x[..., i : i + 2, j : j + 2].mean((2, 3)) for j in columns] for i in rows]).transpose(2, 3, 0, 1)


def convolve(layer, x):
    return F.conv2d(x, layer.filters, layer.bias)


def pool(x):
    return F.avg_pool2d(x, 2, 2, ceil_mode=True, exclusive=False)


@paddle.jit.not_to_static
def tanh(x):
    """Paddle 3.3's own function cannot be traced for the old IR."""
    if paddle.framework.use_pir_api():
        return paddle.tanh(x)
    helper = paddle.base.layer_helper.LayerHelper("tanh")
    helper.append_op(
        type="tanh", inputs={"X": x}, outputs={"Out": (y := helper.create_variable_for_type_inference(x.dtype))}
    )
    return y


def heads(x):
    return x.transpose([0, 2, 3, 1]).reshape([1, 4, 2])


def count_down(layer, x):
    while x.sum() > 1:
        x = x / 2
    return x


IMAGE = [None, 2, None, None]
MODELS = {
    "upsample": Model(
        lambda layer, x: F.interpolate(convolve(layer, x), scale_factor=2),
        lambda x: mixed(x).repeat(2, 2).repeat(2, 3),
        IMAGE,
        noise(1, 2, 4, 4),
    ),
    "tanh": Model(
        lambda layer, x: tanh(F.linear(x, layer.weight, layer.bias)),
        lambda x: np.tanh(x @ WEIGHT + BIAS),
        [None, 2],
        np.array([[1.0, 2.0]]),
    ),
    "pool": Model(lambda _, x: pool(x), pooled, IMAGE, np.ones([1, 2, 3, 3], np.float32)),
    "heads": Model(
        lambda _, x: paddle.concat([heads(x), heads(2 * x)], 1),
        lambda x: np.concatenate([heads(x), heads(2 * x)], 1),
        [1, 2, 2, 2],
        noise(1, 2, 2, 2),
    ),
    "two faults": Model(
        lambda layer, x: F.interpolate(pool(convolve(layer, x)), scale_factor=2),
        lambda x: pooled(mixed(x)).repeat(2, 2).repeat(2, 3),
        IMAGE,
        noise(1, 2, 5, 5),
    ),
    "sound": Model(
        lambda layer, x: F.avg_pool2d(F.relu(convolve(layer, x)), 2),
        lambda x: pooled(np.maximum(mixed(x), 0)),
        IMAGE,
        noise(2, 2, 6, 6),
    ),
    "deep": Model(
        lambda layer, x: F.relu(F.relu(x @ layer.wide) @ layer.wide) @ layer.wide,
        lambda x: np.maximum(np.maximum(x @ WIDE, 0) @ WIDE, 0) @ WIDE,
        [None, 64],
        noise(8, 64),
    ),
    # The two sides are equal but for rounding, which differs from kernel to kernel.
    "ties": Model(
        lambda layer, x: paddle.stack([(x @ layer.wide) @ layer.wide, x @ (layer.wide @ layer.wide)]).argmax(0),
        None,
        [None, 64],
        noise(8, 64),
    ),
    "random": Model(lambda _, x: (x + paddle.rand([4, 64]), paddle.randint(0, 2, [64])), None, [4, 64], noise(4, 64)),
    "loop": Model(count_down, lambda x: x / 8, [None, 2], np.full([3, 2], 1, np.float32)),
}


def save_all(folder, names=MODELS):
    for name, model in ((it, MODELS[it]) for it in names):
        if name not in ("loop", "ties", "random", "deep") or paddle.framework.use_pir_api():
            layer = Layer(model.forward, str(model.x.dtype))
            layer.eval()
            spec = paddle.static.InputSpec(model.shape, str(model.x.dtype), "x")
            paddle.jit.save(layer, str(Path(folder, name)), [spec])


if __name__ == "__main__":
    save_all(sys.argv[1])
