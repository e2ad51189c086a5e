"""Edge cases, determinism, and the order of our work and Paddle's, with the SYCL test device as the default one."""

import ctypes
import os

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import widen
from normdispatch.ops.batch_norm.cases import Case as BatchNormCase
from normdispatch.ops.layer_norm.cases import Case as LayerNormCase
from normdispatch.ops.masks.cases import Case as MaskCase
from normdispatch.ops.masks.cases import Mask
from normdispatch.ops.rms_norm.cases import Case as RmsNormCase
from normdispatch.testing.run import CaseRun, run_case
from support.extreme_rows import EXTREMES, ROW_NORMS, check_equal_huge_values, check_nan, check_normalised
from support.large_means import check_large_means
from support.on_device import card
from support.own_process import own_process
from support.properties import check_properties
from support.rms_norm import X, Y
from support.sycl import sycl_environment
from support.tensors import assert_close, tensor, values

EVERY_TENSOR = dict.fromkeys(("x", "weight", "bias", "residual"), "float32")
BOTH = "scores", "mask"
# Each side of a chunk, of a sub-group's share and of a work-group's, and sums of several stages.
EDGES = [
    *(RmsNormCase("", (3, width), EVERY_TENSOR) for width in (8, 9, 2048, 2049, 16385, 262144)),
    RmsNormCase("", (70000, 3), EVERY_TENSOR),
    *(LayerNormCase("", (3, width), EVERY_TENSOR, centre=1e4) for width in (8, 9, 2048, 2049, 16385, 262144)),
    LayerNormCase("", (70000, 3), EVERY_TENSOR),
    *(MaskCase(op, "", (2, 3, 4, 5, 9), "float32", Mask(shape, "float32"), trainable=BOTH)
      for op in ("mask_add", "masked_softmax") for shape in ((1, 3, 1, 5, 1), (2, 1, 4, 1, 9), (1, 1, 1, 1, 1))),
    MaskCase("masked_softmax", "", (2, 200001), "float32", padding_mask=Mask((2, 200001), "float64")),
    BatchNormCase("", (2, 2, 40000), "float32", centre=1e4, spread=1.0),
    BatchNormCase("", (300000, 2), "float32", centre=1e4, spread=1.0),
]  # fmt: skip


def with_geometry(gpu_geometry):
    def start(folder):
        settings = {"NORMDISPATCH_SYCL_GPU_GEOMETRY": gpu_geometry, "NORMDISPATCH_STRICT": "1"}
        return {"path": os.environ["PYTHONPATH"].split(os.pathsep), **settings, **sycl_environment()}

    return own_process(start)


@pytest.fixture(
    scope="module",
    autouse=True,
    params=[pytest.param("cpu", marks=with_geometry("0")), pytest.param("gpu", marks=with_geometry("1"))],
)
def geometry():
    """Its scope puts the tests of one geometry side by side, so that they share a process."""


def served_by_sycl_alone():
    stats = nd.stats()
    return {backend for op, backend in (*stats.calls, *stats.backward_calls) if op != "batch_norm.running"} == {"sycl"}


@pytest.mark.parametrize("case", EDGES, ids=lambda case: f"{case.op}-{'x'.join(map(str, case.shape))}")
def test_an_edge(case):
    run_case(case)
    assert served_by_sycl_alone()


def test_large_means():
    check_large_means()
    assert served_by_sycl_alone()


def test_the_same_bits_each_time():
    def results(case):
        run = CaseRun(case)
        run.forward(), run.backward()
        return [run.inputs[name].grad.numpy().tobytes() for name in case.trainable]

    norms = [norm("", (300, 3000), EVERY_TENSOR) for norm in (RmsNormCase, LayerNormCase)]
    for case in (*norms, BatchNormCase("", (9, 5, 3000), "float32")):
        assert results(case) == results(case)
    assert served_by_sycl_alone()


def test_hidden_and_visible_nans():
    scores, keep = tensor([[0, np.nan], [0, np.nan], [-np.inf, -np.inf]]), tensor([[1, 0], [1, 1], [1, 1]], "bool")
    np.testing.assert_equal(values(nd.masked_softmax(scores, keep)), [[1, 0], [np.nan, np.nan], [0, 0]])
    padded = nd.mask_add(tensor([[np.nan, 2]], "bfloat16"), padding_mask=tensor([[1, -0.0]]))
    np.testing.assert_equal(widen(padded.numpy()), [[np.nan, paddle.finfo(paddle.bfloat16).min]])
    assert served_by_sycl_alone()


@pytest.mark.parametrize("index", [0, 1])
def test_order_with_paddles_work(index):
    """The input is written only after our launch has returned, and the result is copied before that happens."""
    device = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "device.so"))
    source, x, copy = (tensor(rows, place=card(index)) for rows in (X, [[1, 0]], [[0, 0]]))
    nd.rms_norm(x)  # the guard waits for the device, but only on a first call
    queue = paddle.device.current_stream(card(index)).stream_base.raw_stream
    device.copy_when_released(*map(ctypes.c_void_p, (queue, x.data_ptr(), source.data_ptr(), 8)))
    y = nd.rms_norm(x)  # it would hang here if it waited
    device.copy_then_release(*map(ctypes.c_void_p, (queue, copy.data_ptr(), y.data_ptr(), 8)))
    assert_close(copy, Y)
    assert str(y.place) == str(x.place)
    assert served_by_sycl_alone()


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "mask_add", "masked_softmax", "batch_norm"])
def test_drawn_calls(op):
    check_properties("sycl", op, card(1), 20, dtypes=("float32", "float16", "bfloat16"), poor_device=True)


@pytest.mark.parametrize("name", ROW_NORMS)
def test_extreme_rows_are_normalised(name):
    for extreme in EXTREMES:
        if extreme[0] != "float64":
            check_normalised(name, *extreme)
    check_equal_huge_values("layer_norm")
    assert served_by_sycl_alone()


def test_extreme_channels_give_nan():
    check_nan("batch_norm", "float32", 1e20, 1e-5)
    check_nan("batch_norm", "float32", 1e-22, 0.0)
    assert served_by_sycl_alone()
