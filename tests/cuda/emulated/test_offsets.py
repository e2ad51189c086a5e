"""Offsets beyond 32 bits: https://github.com/linkedin/Liger-Kernel/issues/1483

The tensors are untouched pages but for their last rows, and only the last block of each launch runs.
"""

import mmap

import numpy as np
import pytest
import without_paddle  # noqa: F401
from emulation import WITHOUT_PADDLE, CheckedGpu, schedule, take_launches

from normdispatch.dtypes import narrow
from normdispatch_cuda import batch_norm, layer_norm, masks, rms_norm, sums

pytestmark = WITHOUT_PADDLE

ELEMENTS = 2**32 + 2**20  # past an unsigned offset too
TAIL = 2**16
DTYPE = "bfloat16"
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Sparse:
    """Zeros, and with a seed random values at the end."""

    def __init__(self, elements, seed=None, dtype="uint16"):
        pages = mmap.mmap(-1, elements * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | NO_RESERVE)
        self.values = np.frombuffer(pages, dtype)
        self.address = self.values.ctypes.data
        if seed is not None:
            tail = np.random.default_rng(seed).uniform(1, 2, TAIL)[-elements:]
            self.values[-len(tail) :] = narrow(tail, DTYPE if dtype == "uint16" else dtype)


def normalise_rows(card, elements, width=256, norm=rms_norm.RmsNorm):
    x, residual, y, total = Sparse(elements, 1), Sparse(elements, 2), Sparse(elements), Sparse(elements)
    call = norm(elements // width, width, DTYPE, DTYPE, residual=DTYPE)
    rms_norm.plan_forward(card, call)(0, x.address, residual.address, 0, 0, y.address, total.address)
    return y, total


def normalise_rows_backward(card, elements, width=256, norm=rms_norm.RmsNorm):
    grad, x, dx = Sparse(elements, 1), Sparse(elements, 2), Sparse(elements)
    plan = rms_norm.BackwardPlan(card, norm(elements // width, width, DTYPE, DTYPE), False, False)
    plan.run(0, grad.address, x.address, 0, grad.address, dx.address, 0, 0, 0)
    return (dx,)


def wide_rows_backward(card, elements):
    return normalise_rows_backward(card, elements, TAIL)


def centre_rows(card, elements):
    norm = layer_norm.LayerNorm
    backward = (normalise_rows_backward(card, elements, width, norm)[0] for width in (256, TAIL))
    return *normalise_rows(card, elements, norm=norm), *backward


def mask(card, elements, is_softmax=False):
    shape = elements // 4096, 64, 64
    scores, added, y, dscores = Sparse(elements, 1), Sparse(elements, 2), Sparse(elements), Sparse(elements)
    padding = Sparse(elements // 64, 3)
    call = masks.Masked(is_softmax, shape, DTYPE, masks.Mask(shape, DTYPE), masks.Mask((shape[0], 64), DTYPE), True)
    masks.plan_forward(card, call)(0, scores.address, added.address, padding.address, 0, y.address, 0)
    plan = masks.BackwardPlan(card, call, False)
    plan.run(0, scores.address, added.address, padding.address, y.address, dscores.address, 0, 0)
    return y, dscores


def softmax(card, elements):
    return mask(card, elements, is_softmax=True)


def map_channels(card, elements):
    x, grad, y, dx = Sparse(elements, 1), Sparse(elements, 2), Sparse(elements), Sparse(elements)
    vector = Sparse(16, 3, "float32")
    call, at = batch_norm.BatchNorm(elements // 256, 16, 16, DTYPE), vector.address
    batch_norm.plan_map(card, call, False)(0, x.address, 0, at, at, at, at, 0, 0, y.address)
    batch_norm.plan_map(card, call, True)(0, x.address, grad.address, at, at, at, 0, at, at, dx.address)
    return y, dx


def sum_rows(card, elements):
    source, target = Sparse(elements, 1), Sparse(elements // 2)
    plan = sums.SumPlan(card, (elements // 512, 2, 256), DTYPE, (elements // 512, 1, 256), DTYPE)
    plan.run(0, source.address, target.address, 0)
    return (target,)


@pytest.fixture
def card():
    card = CheckedGpu(0)
    card.multiprocessors = 2**30  # so that no block comes back for more rows
    return card


@pytest.mark.parametrize(
    "launch",
    [normalise_rows, normalise_rows_backward, wide_rows_backward, centre_rows, mask, softmax, map_channels, sum_rows],
)
def test_the_last_row_of_a_huge_tensor_is_that_of_a_small_one(launch, card):
    small = launch(card, TAIL)
    with schedule(last_blocks=1):
        huge = launch(card, ELEMENTS)
    assert take_launches()
    for expected, actual in zip(small, huge, strict=True):
        assert expected.values[-256:].any()
        np.testing.assert_array_equal(actual.values[-256:], expected.values[-256:])


@pytest.mark.parametrize(("channels", "inner"), [(256, 1), (1, 4096)])
def test_the_sums_of_a_huge_tensor_reach_its_last_value(channels, inner, large_card):
    x, grad = Sparse(ELEMENTS), Sparse(ELEMENTS)
    x.values[-1], grad.values[-1] = narrow(np.array([3.0, 5.0]), DTYPE)
    mean, variance, dweight, dbias = vectors = [Sparse(channels, dtype="float32") for _ in range(4)]
    variance.values[:], mean.values[:] = 4, 1
    call = batch_norm.BatchNorm(ELEMENTS // (channels * inner), channels, inner, DTYPE, epsilon=0.0)
    plan = batch_norm.SumsPlan(large_card, call)
    workspace = Sparse(plan.workspace_bytes, dtype="uint8")
    with schedule(last_blocks=1):
        plan.run(0, x.address, grad.address, *(vector.address for vector in vectors), workspace.address)
    assert len(take_launches()) == 2
    assert (dweight.values[-1], dbias.values[-1]) == (5 * (3 - 1) / 2, 5)
