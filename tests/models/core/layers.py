"""Small layers that imitate those of a model library."""

import paddle

import normdispatch as nd
from models.comparing import EPSILON, WIDTH, random_tensor


class Norm(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH], default_initializer=paddle.nn.initializer.Uniform(0.5, 1.5))
        self.eps = EPSILON

    def _norm(self, x):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)

    def forward(self, hidden_states):
        return self._norm(hidden_states.astype("float32")).astype(hidden_states.dtype) * self.weight


nd.register_rms_norm(Norm, epsilon="eps", rounding="input")


class NormPipe(Norm):
    def forward(self, args):
        hidden_states, shift = args
        return super().forward(hidden_states) + shift


class Model(paddle.nn.Layer):
    NORMS = 4

    def __init__(self):
        super().__init__()
        self.blocks = paddle.nn.LayerList(
            [paddle.nn.Sequential(Norm(), paddle.nn.Linear(WIDTH, WIDTH)) for _ in range(self.NORMS - 1)]
        )
        self.last = NormPipe()

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.last((x, 1.0))


def sample():
    return random_tensor([2, 3, WIDTH])


def output(model):
    return model(sample())
