"""Paddle's AMP works only on an accelerator. This device has no kernels, so the CPU's run behind it."""

import itertools

import paddle
from paddle import nn

import normdispatch as nd

BUILDERS = {
    "layer_norm": lambda: nn.LayerNorm(4),
    "group_norm": lambda: nn.GroupNorm(1, 2),
    "instance_norm": lambda: nn.InstanceNorm1D(2),
}


def stock_dtype(layer, x):
    try:
        return layer(x).dtype
    except RuntimeError as error:  # The CPU has no float16 kernel, but the error names the one that AMP chose.
        if "float16) of kernel" not in str(error):
            raise
        return paddle.float16


for op, level, dtype in itertools.product(BUILDERS, ["O1", "O2", "OD"], ["float32", "float16"]):
    for options in ({}, {"custom_black_list": [op]}, {"custom_white_list": [op]}, {"use_promote": False}):
        layer, x = BUILDERS[op](), paddle.randn([3, 2, 4]).astype(dtype)
        if level == "O2":
            layer = paddle.amp.decorate(layer, level="O2")
        with paddle.amp.auto_cast(level=level, **options):
            expected = stock_dtype(layer, x)
            nd.patch(layer)
            nd.reset_stats()
            assert layer(x).dtype == expected, (op, level, dtype, options)
        assert sum(nd.stats().calls.values()) == 1
