"""The CUDA launcher on a real GPU, beside torch and without Paddle. `make gpu-check` runs it."""

import math

import pytest
import torch
from cuda.bindings import driver as cuda
from launcher_cases import EDGE_CASES, SHARED_CASES, case_name, run_case

from normdispatch_cuda import batch_norm, driver, layer_norm, masks, rms_norm

DEVICE = "cuda"


def checked(result):
    assert result[0] == cuda.CUresult.CUDA_SUCCESS, result[0]
    return result[-1]


class Buffer:
    """An allocation of its own and of its exact size, so that memcheck sees a stray access."""

    def __init__(self, size):
        self.size, self.address = size, int(checked(cuda.cuMemAlloc(size)))

    def __del__(self):
        cuda.cuMemFree(self.address)


class Memory:
    def upload(self, array):
        buffer = Buffer(array.nbytes)
        checked(cuda.cuMemcpyHtoD(buffer.address, array.ctypes.data, array.nbytes))
        return buffer

    def empty(self, size):
        buffer = Buffer(size)
        checked(cuda.cuMemsetD8(buffer.address, 0xFF, size))
        return buffer

    def download(self, buffer):
        data = bytearray(buffer.size)
        checked(cuda.cuMemcpyDtoH(data, buffer.address, buffer.size))
        return data


@pytest.fixture(scope="module")
def card():
    torch.zeros(1, device=DEVICE)  # makes the card's primary context current
    return driver.open_gpu(0)


def stream():
    return torch.cuda.current_stream().cuda_stream


def addresses(*tensors):
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def workspace(plan):
    return torch.empty(max(plan.workspace_bytes, 1), dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize("case", [*SHARED_CASES, *EDGE_CASES], ids=case_name)
def test_a_case_is_right_and_gives_the_same_bits_again(card, case):
    assert run_case(case, Memory(), card) == run_case(case, Memory(), card)


@pytest.mark.large
def test_offsets_past_32_bits(card):
    rows, width = 2**23 + 16, 256
    x = torch.zeros(rows, width, dtype=torch.bfloat16, device=DEVICE)
    x[-1] = 1
    y = torch.full_like(x, math.nan)
    call = rms_norm.RmsNorm(rows, width, "bfloat16", "bfloat16")
    rms_norm.plan_forward(card, call)(stream(), *addresses(x, None, None, None, y, None))
    assert torch.equal(y, x)

    x[-1, ::2] = -1
    y.fill_(math.nan)
    call = layer_norm.LayerNorm(rows, width, "bfloat16", "bfloat16")
    layer_norm.plan_forward(card, call)(stream(), *addresses(x, None, None, None, y, None))
    assert torch.equal(y, x)
    x[-1] = 1

    softmax = masks.Masked(True, (rows, width), "bfloat16")
    masks.plan_forward(card, softmax)(stream(), *addresses(x, None, None, None, y, None))
    assert y.min() == y.max() == 1 / width

    plan = batch_norm.SumsPlan(card, batch_norm.BatchNorm(rows, width, 1, "bfloat16"))
    (mean, variance), scratch = torch.empty(2, width, device=DEVICE), workspace(plan)
    plan.run(stream(), *addresses(x, None, None, None, mean, variance, scratch))
    torch.testing.assert_close(mean * rows, torch.ones_like(mean), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("norm", "reference"),
    [(rms_norm.RmsNorm, torch.nn.functional.rms_norm), (layer_norm.LayerNorm, torch.nn.functional.layer_norm)],
    ids=["rms_norm", "layer_norm"],
)
def test_a_captured_graph_replays_on_new_values(card, norm, reference):
    x, grad, y, dx = torch.randn(4, 300, 1000, device=DEVICE)
    weight, dweight = torch.randn(2, 1000, device=DEVICE)
    call = norm(300, 1000, "float32", "float32", "float32")
    forward, backward = rms_norm.plan_forward(card, call), rms_norm.BackwardPlan(card, call, True, False)
    scratch = workspace(backward)

    def step():
        forward(stream(), *addresses(x, None, weight, None, y, None))
        backward.run(stream(), *addresses(grad, x, weight, None, dx, dweight, None, scratch))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    x.normal_()
    graph.replay()
    replayed = [result.clone() for result in (y, dx, dweight)]
    for result in (y, dx, dweight):
        result.fill_(math.nan)
    step()
    assert all(map(torch.equal, replayed, (y, dx, dweight)))
    torch.testing.assert_close(y, reference(x.double(), [1000], weight.double(), eps=call.epsilon).float())


def test_a_kernel_can_be_loaded_during_a_capture(card):
    x, y = torch.ones(2, 3, 8, device=DEVICE)
    y.zero_()
    unloaded, graph = driver.DriverGpu(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        launch = masks.plan_forward(unloaded, masks.Masked(True, (3, 8), "float32"))
        launch(stream(), *addresses(x, None, None, None, y, None))
    assert not y.any()
    graph.replay()
    assert (y == 1 / 8).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_the_second_card_while_the_first_is_current(card):
    x, y = torch.tensor([[3.0, 4.0], [0.0, 0.0]], device="cuda:1")
    launch = rms_norm.plan_forward(driver.open_gpu(1), rms_norm.RmsNorm(1, 2, "float32", "float32"))
    launch(torch.cuda.current_stream(1).cuda_stream, *addresses(x, None, None, None, y, None))
    assert y.tolist() == pytest.approx([0.848528, 1.131371], rel=2e-6)
    assert torch.cuda.current_device() == 0
