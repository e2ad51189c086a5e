"""Giving the same data, and the same number of threads, to each library."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import paddle
import torch
from numpy.typing import NDArray

import normdispatch as nd

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
_MOST_VALUES_TO_COPY = 32 << 10  # Copying a gradient of this size takes less time than a consumer's node.


def use_threads(count: int) -> None:
    nd.configure(num_threads=count)
    torch.set_num_threads(count)
    paddle.base.core.set_num_threads(count)


def normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def to_paddle(array: NDArray[Any], dtype: str, trainable: bool = False) -> paddle.Tensor:
    tensor = paddle.to_tensor(array).astype(dtype)
    tensor.stop_gradient = not trainable
    return tensor


def to_torch(array: NDArray[Any], dtype: str, trainable: bool = False) -> torch.Tensor:
    return torch.tensor(array, dtype=getattr(torch, dtype), requires_grad=trainable)


class _Consumer(paddle.autograd.PyLayer):
    """Stands for the rest of a model. A gradient given to paddle.grad itself would first be copied; torch's is not."""

    @staticmethod
    def forward(context: Any, result: paddle.Tensor, grad: Callable[[], paddle.Tensor]) -> paddle.Tensor:
        context.grad = grad()
        return paddle.zeros([])

    @staticmethod
    def backward(context: Any, _: paddle.Tensor) -> paddle.Tensor:
        return context.grad


def paddle_gradients(result: paddle.Tensor, inputs: list[paddle.Tensor], grad: paddle.Tensor) -> list[paddle.Tensor]:
    if math.prod(grad.shape) <= _MOST_VALUES_TO_COPY:
        return paddle.grad(result, inputs, grad)
    return paddle.grad(_Consumer.apply(result, lambda: grad), inputs)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled afresh for one shape, which is torch.compile at its best."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def onnx_runner(nodes: Sequence[onnx.NodeProto], feed: Mapping[str, NDArray[Any]]) -> Callable[[], Any]:
    """Runs a graph whose result is named y."""
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feed.items()
    ]
    output = helper.make_tensor_value_info("y", inputs[0].type.tensor_type.elem_type, None)
    graph = helper.make_graph(nodes, "benchmark", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(["y"], feed)[0]


def warm_copy(size: int) -> Callable[[], object]:
    """libc's memcpy between two buffers that are already in memory."""
    source, destination = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return lambda: np.copyto(destination, source)


def check_agreement(results: Mapping[str, Any], dtype: str) -> None:
    """A contender that computes something else would make its time meaningless."""
    arrays = {name: _to_numpy(result) for name, result in results.items()}
    first = next(iter(arrays.values()))
    allowed = (1e-3 if dtype == "float32" else 5e-2) * np.abs(first).max()
    for name, array in arrays.items():
        if not np.abs(array - first).max() <= allowed:
            raise RuntimeError(f"{name} disagrees with the other contenders")


def _to_numpy(result: Any) -> NDArray[np.float32]:
    if isinstance(result, torch.Tensor):
        return result.detach().float().numpy()
    return result.astype("float32").numpy() if isinstance(result, paddle.Tensor) else result.astype(np.float32)
