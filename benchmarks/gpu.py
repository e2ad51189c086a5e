"""The CUDA launcher beside torch's norms, torch.compile and a device copy. It needs torch, and no Paddle."""

from __future__ import annotations

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch._functorch.config

from normdispatch_cuda import driver, layer_norm, rms_norm
from timing import MEMCPY, OURS, Ratio, Scoreboard, speed_up

DEVICE, EPSILON = "cuda", 1e-6
COLUMNS = (OURS, "torch", "compile", MEMCPY)
SMALL = [(1, 4096), (128, 4096), (16384, 128)]
LARGE = [(4096, 4096), (16384, 4096), (65536, 4096), (8192, 8192), (8192, 16384), (2048, 65536)]
DTYPES = ("bfloat16", "float16", "float32")
ROUNDS, CALLS = 15, 20
BYTES_BEYOND_THE_CACHE = 256 << 20

Step = Callable[[int], object]  # takes the index of the set of tensors to use


def torch_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, EPSILON)


def torch_layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


class Norm(NamedTuple):
    name: str
    call: type[rms_norm.RmsNorm]
    peer: Callable[..., torch.Tensor]
    has_bias: bool


NORMS = {
    "rms_norm": Norm("RMSNorm", rms_norm.RmsNorm, torch_rms_norm, has_bias=False),
    "layer_norm": Norm("LayerNorm", layer_norm.LayerNorm, torch_layer_norm, has_bias=True),
}


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def stream() -> int:
    return torch.cuda.current_stream().cuda_stream


def device_microseconds(steps: Mapping[str, Step], sets: int) -> dict[str, float]:
    """Replays of captured graphs, in turns, so that nobody's host time counts."""
    graphs = {}
    for name, step in steps.items():
        for index in range(sets):
            step(index)
        torch.cuda.synchronize()
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name], stream=torch.cuda.current_stream()):
            for call in range(CALLS):
                step(call % sets)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / CALLS)
    return {name: statistics.median(samples) for name, samples in times.items()}


class Problem:
    """Several sets of tensors, so that no call finds its input in the cache."""

    def __init__(self, norm: Norm, shape: tuple[int, int], dtype: str) -> None:
        def new(*sizes: int) -> torch.Tensor:
            return torch.randn(sizes, dtype=getattr(torch, dtype), device=DEVICE)

        self.weight, self.dweight = new(shape[1]).requires_grad_(), new(shape[1])
        self.bias, self.dbias = (new(shape[1]).requires_grad_(), new(shape[1])) if norm.has_bias else (None, None)
        self.parameters = [it for it in (self.weight, self.bias) if it is not None]
        self.sets = max(1, min(CALLS, BYTES_BEYOND_THE_CACHE // (shape[0] * self.weight.nbytes)))
        self.xs = [new(*shape).requires_grad_() for _ in range(self.sets)]
        self.grads, self.result = [new(*shape) for _ in range(self.sets)], new(*shape)
        self.call = norm.call(*shape, dtype, dtype, dtype, dtype if norm.has_bias else None, epsilon=EPSILON)
        torch.compiler.reset()  # each shape is compiled anew, and torch stops doing that after a few
        self.peers = {"torch": norm.peer, "compile": torch.compile(norm.peer, dynamic=False)}

    def forward(self) -> dict[str, float]:
        launch = rms_norm.plan_forward(driver.open_gpu(0), self.call)

        def ours(index: int) -> None:
            launch(stream(), *addresses(self.xs[index], None, self.weight, self.bias, self.result, None))

        with torch.no_grad():
            ours(0)
            torch.testing.assert_close(self.result, self.peers["torch"](self.xs[0], *self.parameters))
            steps = {name: lambda i, peer=peer: peer(self.xs[i], *self.parameters) for name, peer in self.peers.items()}
            return device_microseconds({OURS: ours, **steps, MEMCPY: self._copy}, self.sets)

    def backward(self) -> dict[str, float]:
        plan = rms_norm.BackwardPlan(driver.open_gpu(0), self.call, wants_weight=True, wants_bias=self.bias is not None)
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=DEVICE)

        def ours(index: int) -> None:
            tensors = self.grads[index], self.xs[index], self.weight, None, self.result, self.dweight, self.dbias
            plan.run(stream(), *addresses(*tensors, workspace))

        def through(peer: Callable[..., torch.Tensor]) -> Step:
            ys = [peer(x, *self.parameters) for x in self.xs]
            return lambda i: torch.autograd.grad(
                ys[i], (self.xs[i], *self.parameters), self.grads[i], retain_graph=True
            )

        steps = {name: through(peer) for name, peer in self.peers.items()}
        return device_microseconds({OURS: ours, **steps, MEMCPY: self._copy}, self.sets)

    def _copy(self, index: int) -> None:
        self.result.copy_(self.xs[index].detach())


def host_time(board: Scoreboard) -> None:
    problem = Problem(NORMS["rms_norm"], (1, 4096), "bfloat16")
    launch, current = rms_norm.plan_forward(driver.open_gpu(0), problem.call), stream()
    arguments = addresses(problem.xs[0], None, problem.weight, None, problem.result, None)
    samples = []
    for _ in range(50):
        torch.cuda.synchronize()  # a full queue would make the launch wait
        start = time.perf_counter()
        for _ in range(200):
            launch(current, *arguments)
        samples.append((time.perf_counter() - start) / 200 * 1e6)
    board.section("Host time of a launch", [OURS])
    median = statistics.median(samples)
    board.row("1 x 4096 bfloat16", {OURS: median}, [Ratio("of 10 us", median / 10, at_most=1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, action="append", help="torch.compile takes minutes over all three")
    parser.add_argument("--op", choices=NORMS, action="append")
    chosen = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch._functorch.config.donated_buffer = False  # it forbids retain_graph
    torch.cuda.set_stream(torch.cuda.Stream())  # a backward runs on its forward's stream, which must allow capture
    board = Scoreboard()
    host_time(board)
    # A copy moves two tensors, as the forward does. The backward moves three, and reads one again for a bias.
    for norm, dtype in itertools.product(map(NORMS.get, chosen.op or NORMS), chosen.dtype or DTYPES):
        for direction, tensors_moved, target in (("forward", 2, 0.9), ("backward", 3 + norm.has_bias, 0.8)):
            board.section(f"{norm.name} {direction}", COLUMNS)
            for shape in [*SMALL, *LARGE]:
                times = getattr(Problem(norm, shape, dtype), direction)()
                bandwidth = Ratio("copy's bandwidth", tensors_moved / 2 * times[MEMCPY] / times[OURS], at_least=target)
                ratios = [speed_up(times, 1.0), *[bandwidth] * (shape in LARGE)]
                board.row(f"{shape[0]} x {shape[1]} {dtype}", times, ratios)
    print(board.summary())
    sys.exit(bool(board.misses))


if __name__ == "__main__":
    main()
