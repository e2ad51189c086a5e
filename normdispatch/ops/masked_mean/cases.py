"""The calls that every masked_mean kernel must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from normdispatch.dtypes import FLOATS, Array, round_values
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.masked_mean import reference


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    dtype: str
    mask_dtype: str = "bool"
    mask_shape: tuple[int, ...] | None = None
    share_kept: float = 0.6
    options: dict[str, Any] = field(default_factory=dict)
    trainable: tuple[str, ...] = ("values",)
    unaligned: bool = False

    op = "masked_mean"

    @property
    def dtypes(self) -> dict[str, str]:
        return {"values": self.dtype, "mask": self.mask_dtype}

    def arrays(self) -> dict[str, Array]:
        """Deselected values are NaN."""
        random = np.random.default_rng(0)
        keep = np.asarray(random.random(self.mask_shape or self.shape) < self.share_kept)
        values = round_values(np.asarray(random.normal(2, 1, self.shape)), self.dtype)
        return {"values": np.where(keep, values, np.nan), "mask": keep.astype(np.float64)}

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        mean = reference.forward([(arrays["values"].ravel(), self._keep(arrays).ravel())])
        return {"y": Expected(*mean, self.dtype).shaped(())}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        keep = self._keep(arrays)
        return {
            "values": Expected(*reference.backward(grads["y"], keep, int(keep.sum())), self.dtype).shaped(self.shape)
        }

    def _keep(self, arrays: Arrays) -> Array:
        return np.broadcast_to(arrays["mask"] != 0, self.shape)


CASES = [
    case
    for dtype in FLOATS
    for case in (
        Case("scalar", (), dtype, share_kept=1),
        Case("losses", (2, 37, 1), dtype),
        Case("more_than_float16_can_count", (300, 1000), dtype),
        Case("nothing_kept", (2, 37), dtype, share_kept=0),
        Case("inference", (2, 37), dtype, trainable=()),
        Case("unaligned", (2, 64), dtype, unaligned=True),
        Case("broadcast", (4, 5, 6), dtype, mask_shape=(4, 1, 6)),
        *(Case(f"{kind}_mask", (50,), dtype, kind) for kind in ("int64", "float32", "bfloat16")),
    )
]

SUITES = {
    "masked_mean": Suite(
        "masked_mean",
        "normdispatch.ops.masked_mean.op:masked_mean",
        CASES,
        in_report=("losses", "more_than_float16_can_count", "nothing_kept"),
        timed=Case("timed", (8, 2048), "float32"),
        full=Case("full", (5, 9), "float32"),
    )
}
