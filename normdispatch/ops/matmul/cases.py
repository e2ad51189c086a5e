"""The calls that every kernel for attention's products must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from normdispatch.dtypes import Array, round_values
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.matmul import reference


@dataclass(frozen=True)
class Case:
    name: str
    sizes: tuple[int, int, int, int, int]  # These are the batch, heads, rows, summed axis and columns.
    dtype: str
    transpose_b: bool = False
    trainable: tuple[str, ...] = ("a", "b")
    unaligned: bool = False

    op = "attention.matmul"

    @property
    def dtypes(self) -> dict[str, str]:
        return {"a": self.dtype, "b": self.dtype}

    @property
    def options(self) -> dict[str, Any]:
        return {"transpose_b": self.transpose_b}

    def arrays(self) -> dict[str, Array]:
        *batch, rows, inner, columns = self.sizes
        shapes = {"a": (rows, inner), "b": (columns, inner) if self.transpose_b else (inner, columns)}
        random = np.random.default_rng(0)
        return {name: round_values(random.standard_normal((*batch, *end)), self.dtype) for name, end in shapes.items()}

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        return {"y": self._product(arrays["a"], _transposed(arrays["b"], self.transpose_b))}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        a, grad = arrays["a"], grads["y"]
        db = self._product(_transposed(grad), a) if self.transpose_b else self._product(_transposed(a), grad)
        return {"a": self._product(grad, _transposed(arrays["b"], not self.transpose_b)), "b": db}

    def _product(self, a: Array, b: Array) -> Expected:
        # GPUs may multiply float32 in TF32, which has float16's ten bits.
        return Expected(*reference.product(a, b), self.dtype, "float16" if self.dtype == "float32" else None)


def _transposed(matrices: Array, transpose: bool = True) -> Array:
    return matrices.swapaxes(2, 3) if transpose else matrices


CASES = [
    case
    for dtype in ("float32", "float64")
    for case in (
        Case("1x1", (1, 1, 1, 1, 1), dtype),
        Case("scores", (2, 3, 5, 8, 7), dtype, True),
        Case("values", (2, 3, 5, 7, 6), dtype),
        Case("decoding", (1, 9, 1, 64, 129), dtype, True, ()),
        Case("large_scores", (1, 2, 130, 64, 131), dtype, True),
        Case("large_values", (1, 2, 130, 131, 64), dtype),
        Case("frozen_a", (2, 3, 5, 8, 7), dtype, True, ("b",)),
        Case("frozen_b", (2, 3, 5, 7, 6), dtype, False, ("a",)),
        Case("unaligned", (2, 3, 8, 8, 8), dtype, unaligned=True),
    )
]

SUITES = {
    "attention.matmul": Suite(
        "attention.matmul",
        "normdispatch.ops.matmul.op:matmul",
        CASES,
        in_report=("scores", "decoding", "large_values", "frozen_a", "frozen_b"),
        timed=Case("timed", (1, 8, 256, 64, 256), "float32", True),
        full=Case("full", (2, 2, 4, 4, 4), "float32", True),
    )
}
