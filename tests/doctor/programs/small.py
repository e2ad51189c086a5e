"""Trains a small model in float32, or runs its last layer in float16."""

import sys

import paddle
from paddle import nn

first = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Softmax())
x = paddle.randn([4, 8])
if sys.argv[1:] == ["float16"]:
    first[3].register_forward_pre_hook(lambda layer, inputs: inputs[0].astype("float16"))
    with paddle.no_grad():
        first(x)
else:
    first(x).square().mean().backward()
