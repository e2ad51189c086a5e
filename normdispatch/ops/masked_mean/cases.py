"""The calls that every masked_mean kernel must get right, as data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from normdispatch.dispatch.dtypes import FLOATS, Array, round_values


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    dtype: str
    mask_dtype: str = "bool"
    mask_shape: tuple[int, ...] | None = None
    share_kept: float = 0.6

    def __str__(self) -> str:
        return f"{self.name}-{self.dtype}"

    def arrays(self) -> dict[str, Array]:
        """Seeded inputs, as float64 values that their dtypes hold exactly. Deselected values are NaN."""
        random = np.random.default_rng(0)
        keep = np.asarray(random.random(self.mask_shape or self.shape) < self.share_kept)
        values = round_values(np.asarray(random.normal(2, 1, self.shape)), self.dtype)
        return {"values": np.where(keep, values, np.nan), "mask": keep.astype(np.float64)}


CASES = [
    case
    for dtype in FLOATS
    for case in (
        Case("scalar", (), dtype, share_kept=1),
        Case("losses", (2, 37, 1), dtype),
        Case("more_than_float16_can_count", (300, 1000), dtype),
        Case("nothing_kept", (2, 37), dtype, share_kept=0),
        Case("broadcast", (4, 5, 6), dtype, mask_shape=(4, 1, 6)),
        *(Case(f"{kind}_mask", (50,), dtype, kind) for kind in ("int64", "float32", "bfloat16")),
    )
]
