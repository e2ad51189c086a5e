"""Layers over the ops, with the state-dict keys of Paddle's own."""

from normdispatch.nn.rms_norm import RMSNorm

__all__ = ["RMSNorm"]
