"""The few terms that the guard shares with its callers."""

import math
from typing import NamedTuple

FORWARD, BACKWARD = "forward", "backward"


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    needs_grad: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


# In the statistics, a predictor is an op whose name starts so.
PREDICTOR = "predictor"
