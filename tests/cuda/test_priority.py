"""Our kernels have never run on a GPU, so each must rank below Paddle's own."""

from dataclasses import replace

import paddle
import pytest

import normdispatch as nd
from normdispatch.dispatch.contract import family
from normdispatch_cuda import adapter
from normdispatch_cuda.launch import DTYPES
from normdispatch_vendor._kernels import kernels_of
from normdispatch_vendor._stock import stock_kernels
from normdispatch_vendor._system import System
from normdispatch_vendor.devices.gpu import CUDA

OURS = list(adapter.kernels("cuda", "gpu"))


@pytest.fixture(scope="module")
def paddles():
    """Return the kernels that a CUDA build of Paddle brings."""
    registry = {entry.name: frozenset(("gpu", dtype) for dtype in DTYPES) for entry in CUDA.stock}
    system = replace(System.of_this_process(), registry=registry)
    return [*kernels_of(CUDA, system), *stock_kernels("gpu", system)]


@pytest.mark.parametrize("ours", OURS, ids=lambda kernel: kernel.op)
def test_every_op_ranks_below_paddles_kernels(paddles, ours):
    rivals = [kernel for kernel in paddles if family(kernel.op) == family(ours.op)]
    assert rivals or ours.op == "mask_add"
    assert [(kernel.backend, kernel.name) for kernel in rivals if kernel.priority <= ours.priority] == []


def test_a_setting_puts_ours_first():
    """The CPU's place stands in for the GPU's, since Paddle has a LayerNorm there too and nothing is launched."""
    (kernel,) = (nd.register(it) for it in adapter.kernels("unproven", "cpu") if it.op == "layer_norm")

    def first():
        candidates = nd.explain(nd.layer_norm, paddle.ones([2, 8])).candidates
        return next(name for name, refusal in candidates if not refusal)

    try:
        nd.configure(disable=["cpu"])
        assert first() == "paddle"
        nd.configure(backends=["unproven", "paddle", "composed"])
        assert first() == "unproven"
    finally:
        nd.unregister(kernel)
