"""Describe a LayerNorm class that does its own arithmetic. Paddle's own layer is in `paddle_norms`."""

from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from normdispatch.models.rms_norm import RMSNormSpec
from normdispatch.ops.layer_norm.op import layer_norm


def _rounding_once(x: Tensor, weight: Tensor | None, epsilon: float, round_to: object = None, **options: Any) -> Tensor:
    return layer_norm(x, weight, epsilon=epsilon, **options)


@dataclass(frozen=True)
class LayerNormSpec(RMSNormSpec):
    """A LayerNorm is an RMSNorm of the centred input. It rounds once, so `rounding` sets only the result's dtype."""

    description = "nd.layer_norm"
    is_centred = True
    op = _rounding_once
