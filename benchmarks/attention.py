"""Attention beside torch's SDPA and ONNX Runtime, the processor's peak, and a read of the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import paddle
import torch
from numpy.typing import NDArray

import normdispatch as nd
import peers
from peaks import peak_gflops
from timing import OURS, Scoreboard, median_microseconds, speed_up

_COLUMNS = OURS, "torch", "onnx"
_READ = "read"
Arrays = dict[str, NDArray[Any]]


class Work(NamedTuple):
    queries: int
    keys: int
    heads: int
    key_heads: int
    dim: int
    target: float
    causal: bool = False
    dtype: str = "float32"
    trains: bool = False

    def __str__(self) -> str:
        lengths = f"1 on {self.keys}" if self.queries == 1 else f"{'causal' if self.causal else 'full'} {self.keys}"
        notes = " bf16" * (self.dtype == "bfloat16") + " train" * self.trains
        return f"{lengths} ({self.heads}/{self.key_heads}, {self.dim}){notes}"

    def arrays(self) -> Arrays:
        key, value, query = np.split(
            peers.normal(2 * self.keys * self.key_heads + self.queries * self.heads, self.dim),
            [self.keys * self.key_heads, 2 * self.keys * self.key_heads],
        )
        cache = 1, self.keys, self.key_heads, self.dim
        return {"q": query.reshape(1, self.queries, -1, self.dim), "k": key.reshape(cache), "v": value.reshape(cache)}

    @property
    def flops(self) -> float:
        """Only the visible scores count. Forward takes two products, and backward five."""
        scores = self.queries * (self.keys + 1) / 2 if self.causal else self.queries * self.keys
        return 2 * scores * self.heads * self.dim * (7 if self.trains else 2)


PREFILL = [
    Work(1024, 1024, 9, 3, 64, 1.5, causal=True),
    Work(1024, 1024, 9, 3, 64, 1.5, causal=True, dtype="bfloat16"),
    Work(1024, 1024, 9, 3, 64, 1.5, causal=True, trains=True),
    Work(2048, 2048, 8, 2, 128, 1.5, causal=True),
    Work(128, 128, 12, 12, 64, 1.1),
    Work(512, 512, 12, 12, 64, 1.1),
    Work(1024, 1024, 16, 16, 72, 1.1),
]
DECODING = [Work(1, 4096, 32, 8, 128, 1.5), Work(1, 128, 9, 3, 64, 1.1)]


def _heads_first(array: NDArray[Any]) -> NDArray[Any]:
    """The peers get their own layout, ready made."""
    return array.swapaxes(1, 2).copy()


def _ours(work: Work, arrays: Arrays) -> Callable[[], Any]:
    inputs = [peers.to_paddle(array, work.dtype, work.trains) for array in arrays.values()]
    (query, key, value), causal = inputs, work.causal
    if not work.trains:
        return lambda: nd.attention(query, key, value, causal=causal)
    grad = peers.to_paddle(arrays["q"][:, ::-1], work.dtype)
    return lambda: peers.paddle_gradients(nd.attention(query, key, value, causal=causal), inputs, grad)[0]


def _torch(work: Work, arrays: Arrays) -> Callable[[], Any]:
    inputs = [peers.to_torch(_heads_first(array), work.dtype, work.trains) for array in arrays.values()]
    (query, key, value), causal, grouped = inputs, work.causal, work.heads != work.key_heads
    attention = torch.nn.functional.scaled_dot_product_attention

    def forward() -> torch.Tensor:
        return attention(query, key, value, is_causal=causal, enable_gqa=grouped)

    grad = peers.to_torch(_heads_first(arrays["q"][:, ::-1]), work.dtype)
    return (lambda: torch.autograd.grad(forward(), inputs, grad)[0]) if work.trains else forward


def _onnx(work: Work, arrays: Arrays) -> dict[str, Callable[[], Any]]:
    """ONNX Runtime has three attention operators, and which is the fastest depends on the shape."""
    make_node, own = onnx.helper.make_node, {"domain": "com.microsoft", "num_heads": work.heads}
    heads_first = {name: _heads_first(array) for name, array in arrays.items()}
    joined = {name: array.reshape(*array.shape[:2], -1) for name, array in arrays.items()}
    graphs = {"Attention": (make_node("Attention", list(arrays), ["y"], is_causal=int(work.causal)), heads_first)}
    if work.heads == work.key_heads:
        node = make_node("MultiHeadAttention", list(arrays), ["y"], unidirectional=int(work.causal), **own)
        graphs["MultiHeadAttention"] = node, joined
    if work.causal:
        lengths = {"last": np.array([work.keys - 1], np.int32), "total": np.array([work.keys], np.int32)}
        inputs, outputs = [*arrays, "", "", *lengths], ["y", "key_cache", "value_cache"]
        node = make_node("GroupQueryAttention", inputs, outputs, kv_num_heads=work.key_heads, **own)
        graphs["GroupQueryAttention"] = node, joined | lengths
    return {name: peers.onnx_runner([node], feed) for name, (node, feed) in graphs.items()}


def _in_our_layout(name: str, result: Any, shape: tuple[int, ...]) -> Any:
    return result.swapaxes(1, 2) if name in ("torch", "Attention") else result.reshape(shape)


def _times(work: Work) -> dict[str, float]:
    arrays = work.arrays()
    operators = _onnx(work, arrays) if work.dtype == "float32" and not work.trains else {}
    contenders = {OURS: _ours(work, arrays), "torch": _torch(work, arrays), **operators}
    with paddle.set_grad_enabled(work.trains), torch.set_grad_enabled(work.trains):
        results = {name: _in_our_layout(name, run(), arrays["q"].shape) for name, run in contenders.items()}
        peers.check_agreement(results, work.dtype)
        if work.queries == 1:
            contenders[_READ] = peers.to_torch(np.stack([arrays["k"], arrays["v"]]), work.dtype).sum
        times = median_microseconds(contenders)
    if operators:
        times["onnx"] = min([times.pop(name) for name in operators])
    return times


def prefill(board: Scoreboard) -> None:
    threads = torch.get_num_threads()
    board.section(f"attention, {threads} thread(s)", _COLUMNS)
    peak = peak_gflops(threads)
    for work in PREFILL:
        times = _times(work)
        board.row(str(work), times, [speed_up(times, work.target)])
        gflops = work.flops / times[OURS] / 1e3
        print(f"    {gflops:.0f} GFLOPS, {gflops / peak:.0%} of the peak of {peak:.0f}")


def decoding(board: Scoreboard) -> None:
    board.section(f"attention of one query, {torch.get_num_threads()} thread(s)", _COLUMNS)
    for work in DECODING:
        times = _times(work)
        read, size = times.pop(_READ), 2 * work.keys * work.key_heads * work.dim * peers.ITEM_BYTES[work.dtype]
        board.row(str(work), times, [speed_up(times, work.target)])
        print(f"    {size / times[OURS] / 1e3:.1f} GB/s, where torch sums the cache at {size / read / 1e3:.1f}")
