"""A user's own layer classes, which the stored pickles name."""

import paddle

WIDTH = 8


def normalised(x, epsilon):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)


class RoundsOnce(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = self.create_parameter([WIDTH]), self.create_parameter([WIDTH])

    def forward(self, x):
        return (normalised(x, 0.25) * (1 + self.gain) + self.shift).astype(x.dtype)


class RoundsToInput(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = self.create_parameter([WIDTH]), 0.01

    def forward(self, x):
        return normalised(x, self.eps).astype(x.dtype) * self.weight


class RoundsToWeight(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = self.create_parameter([WIDTH]), 0.1

    def forward(self, x):
        return normalised(x, self.variance_epsilon).astype(self.weight.dtype) * self.weight


class NormWithShift(RoundsToInput):
    def forward(self, x):
        return super().forward(x) + 1


class BatchNormWithTanh(paddle.nn.BatchNorm2D):
    def forward(self, x):
        return paddle.tanh(super().forward(x))
