"""A small net with each of Paddle's own layers that `patch` changes."""

import paddle
from paddle import nn

from models.comparing import random_tensor
from models.language_models import calls_of, gradients

SHAPE = [4, 3, 4, 4]


class Mixed(nn.Layer):
    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.conv = nn.Conv2D(3, 8, 1, bias_attr=False)
        self.batch_norm = nn.BatchNorm2D(8)
        self.instance_norm = nn.InstanceNorm2D(8)
        self.group_norm = nn.GroupNorm(2, 8)
        self.layer_norm = nn.LayerNorm(16)
        # The gradient of a key's bias is zero, and so only rounding noise.
        self.attention = nn.MultiHeadAttention(16, 2, bias_attr=False)

    def forward(self, x):
        x = paddle.tanh(self.batch_norm(self.conv(x)))
        x = self.group_norm(paddle.tanh(self.instance_norm(x))).flatten(2)
        return x + self.attention(self.layer_norm(x))


def images(seed=0):
    return random_tensor(SHAPE, seed=seed)


def loss_of(y):
    return (y * random_tensor(y.shape, seed=9)).sum()


def output_and_gradients(model, call=lambda model, x: model(x), seed=0):
    x = images(seed)
    x.stop_gradient = False
    y = call(model, x)
    return {"y": y, **gradients(model, loss_of(y)), "x": x.grad}


def assert_our_ops_ran(times=1):
    batch_norms = calls_of("batch_norm.training") + calls_of("batch_norm.normalise")
    counts = batch_norms, calls_of("group_norm"), calls_of("layer_norm"), calls_of("attention")
    assert counts == (times, 2 * times, times, times)
