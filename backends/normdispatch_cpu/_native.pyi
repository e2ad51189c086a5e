import enum
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

class Dtype(enum.Enum):
    float32 = 0
    float64 = 1
    float16 = 2
    bfloat16 = 3

def instruction_sets() -> list[str]: ...
def active_instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def pooled_array(shape: Sequence[int], dtype: Dtype, /) -> NDArray[Any]: ...
def pool_usage() -> tuple[int, int, int]: ...
def set_pool_limit(idle_bytes: int, /) -> None: ...
def empty_pool() -> None: ...

class RmsNormPlan:
    """Tensors are passed as addresses, with 0 for one that is absent."""

    def __init__(
        self,
        *,
        rows: int,
        width: int,
        x: Dtype,
        y: Dtype,
        weight: Dtype | None,
        bias: Dtype | None,
        residual: Dtype | None,
        round_to: Dtype | None,
        epsilon: float,
        weight_offset: float,
        max_threads: int,
    ) -> None: ...
    def forward(self, x: int, weight: int, bias: int, residual: int, y: int, total: int, /) -> None: ...
    def backward(
        self, grad: int, x: int, weight: int, total_grad: int, dx: int, dweight: int, dbias: int, /
    ) -> None: ...

class MaskPlan:
    """A mask is given as its shape at the scores' rank, the bytes of an element, and whether it is a float."""

    def __init__(
        self,
        *,
        shape: Sequence[int],
        dtype: Dtype,
        mask: tuple[Sequence[int], int, bool] | None,
        added: Dtype | None,
        padding: tuple[Sequence[int], int, bool] | None,
        causal: bool,
        scale: float,
        max_threads: int,
    ) -> None: ...
    def add_forward(self, scores: int, mask: int, padding: int, y: int, /) -> None: ...
    def add_backward(self, grad: int, mask: int, padding: int, dscores: int, dmask: int, /) -> None: ...
    def softmax_forward(self, scores: int, mask: int, padding: int, y: int, /) -> None: ...
    def softmax_backward(self, grad: int, y: int, dscores: int, dmask: int, /) -> None: ...

def blend_running(dtype: Dtype, channels: int, momentum: float, old: int, batch: int, result: int, /) -> None: ...

class BatchNormPlan:
    """x is [outer, channels, inner]. The other dtypes are those of the per-channel inputs."""

    def __init__(
        self,
        *,
        outer: int,
        channels: int,
        inner: int,
        x: Dtype,
        mean: Dtype,
        variance: Dtype,
        weight: Dtype,
        bias: Dtype,
        dweight: Dtype,
        dbias: Dtype,
        max_threads: int,
    ) -> None: ...
    def moments(self, x: int, mean: int, variance: int, /) -> None: ...
    def normalise(
        self, x: int, mean: int, variance: int, weight: int, bias: int, epsilon: float, y: int, /
    ) -> None: ...
    def sums(
        self, x: int, grad: int, mean: int, variance: int, epsilon: float, dweight: int, dbias: int, /
    ) -> None: ...
    def training(self, x: int, weight: int, bias: int, epsilon: float, y: int, mean: int, variance: int, /) -> None: ...
    def training_backward(
        self,
        x: int,
        grad: int,
        mean: int,
        variance: int,
        weight: int,
        epsilon: float,
        dx: int,
        dweight: int,
        dbias: int,
        /,
    ) -> None: ...
    def input_gradient(
        self,
        x: int,
        grad: int,
        mean: int,
        variance: int,
        weight: int,
        dweight: int,
        dbias: int,
        epsilon: float,
        count: float,
        dx: int,
        /,
    ) -> None: ...
