"""Checks on a device with planted faults. The first argument names the function to run."""

import sys

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from normdispatch.testing.run import run_case
from normdispatch.testing.suites import CASES
from support.attention import EXTRA_STEPS, check_attention
from support.batch_norm import STEPS
from support.on_device import backends, card, check_every_op, reasons
from support.rms_norm import X, Y
from support.tensors import assert_close, normal, tensor, values
from support.user_ops import check_soft_sign, define_soft_sign


def sound_kernels(extent):
    nd.configure(verify="always", strict=True)
    check_every_op(card(1), ["float32"], every_case=extent == "every case")
    check_every_op(card(1), ["bfloat16"])
    assert {backend for _, backend in nd.stats().calls} == {"composed"}


def every_kernel_faulty():
    check_every_op(card(1), ["float32"])
    check_attention(dtype="float16", place=card(1))
    ops = {op for op, _ in nd.stats().calls} - EXTRA_STEPS
    assert len(ops) == 12
    for op in ops:
        assert "host" in backends(op), op
        assert "composed forward" in reasons(op), op
    assert backends("attention.matmul") == {"host"}


def faulty_when_large():
    check_every_op(card(0), ["float32"])
    for op in ("rms_norm", "mask_add", "masked_softmax", "attention.matmul", *STEPS):
        assert {"composed", "host"} <= backends(op), op
    assert nd.explain(nd.rms_norm, tensor(X)).backend == "composed"


def first_working_product(form):
    scores = paddle.matmul(paddle.ones([1, 1, 2, 2]), paddle.ones([1, 1, 2, 2]))
    with pytest.raises(nd.UnallocatedTensorError, match="The op that produced it is at fault"):
        nd.mask_add(scores, causal=True)

    with pytest.warns(nd.DispatchWarning, match="composed forward kernel of attention.matmul .* unallocated"):
        check_attention(causal=True)
    assert backends("attention.matmul") == {form}
    assert backends("masked_softmax") == {"composed"}


def batch_norm_under_create_graph():
    def gradient(place):
        x = tensor(normal(5, 3), trainable=True, place=place)
        y = nd.batch_norm(x, tensor([0] * 3, place=place), tensor([1] * 3, place=place), training=True)
        return paddle.grad(y, x, tensor(normal(5, 3, seed=1), place=place), create_graph=True)[0]

    assert_close(gradient(card(0)), values(gradient(paddle.CPUPlace())))

    mean = tensor([0, 0])
    with pytest.raises(ValueError, match="must be contiguous on this device"):
        nd.batch_norm(tensor(normal(5, 2)), mean, tensor([1] * 4)[::2], training=True)
    assert mean.tolist() == [0, 0]


def unallocated_plugin_result():
    def forward(x, weight, epsilon):
        return paddle.bmm(x[None], paddle.ones([1, 2, 2]))

    nd.register(nd.Kernel("rms_norm", backend="acme", devices=["npu"], dtypes=["float32"], forward=forward))
    y = nd.rms_norm(tensor(X), tensor([1, 1]))
    assert_close(y, Y)
    assert str(y.place) == "Place(npu:0)"
    assert reasons("rms_norm") == "acme forward returned an unallocated tensor for y"


def users_op_with_rsqrt_off():
    x, soft_sign = tensor(normal(4, 64), place=card(1)), define_soft_sign()
    assert_close(paddle.rsqrt(x * x), 1.05 / abs(values(x)))
    for dtype in FLOATS:
        for frozen in (None, "x", "gain"):
            check_soft_sign(soft_sign, dtype, frozen, card(1))
    assert "composed forward returned wrong values" in reasons("acme.soft_sign")
    assert "composed backward returned wrong values" in reasons("acme.soft_sign")
    # The function makes a tensor from nothing, which must not take the reference to the faulty default device.
    ramp = nd.op("acme.ramp")(lambda x: x * paddle.rsqrt(paddle.arange(1, 65, dtype=x.dtype)))
    for place in (card(0), card(1)):
        assert_close(y := ramp(tensor(normal(4, 64), place=place)), normal(4, 64) / np.sqrt(np.arange(1, 65)))
        assert str(y.place) == str(place)
    assert paddle.get_device() == "npu:0"
    held = paddle.ones([64])
    with pytest.warns(nd.DispatchWarning, match="on the device that is not an argument"):
        nd.op("acme.held")(lambda x: x * paddle.rsqrt(held))(tensor(normal(4, 64), place=card(0)))


def half_precision_gradients_with_rsqrt_off():
    for name in ("frozen_x", "frozen_weight", "37x576", "1031x128"):
        run_case(CASES[f"rms_norm/{name}-bfloat16"], card(1))
    assert backends("rms_norm") == {"host"}


def attention():
    check_attention()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
