"""Launching LayerNorm. It is the RMSNorm of a centred row, so it has that op's plans, with kernels of its own."""

from __future__ import annotations

from dataclasses import dataclass

from .catalogue import LAYER_NORM_BACKWARD, LAYER_NORM_FORWARD
from .rms_norm import BackwardPlan, RmsNorm, plan_forward

__all__ = ["BackwardPlan", "LayerNorm", "plan_forward"]


@dataclass(frozen=True)
class LayerNorm(RmsNorm):
    epsilon: float = 1e-5

    forward_kernel = LAYER_NORM_FORWARD
    backward_kernel = LAYER_NORM_BACKWARD
