"""Layers over the ops, with the state-dict keys of Paddle's own."""

from normdispatch.nn.batch_norm import BatchNorm, SyncBatchNorm
from normdispatch.nn.rms_norm import RMSNorm

__all__ = ["BatchNorm", "RMSNorm", "SyncBatchNorm"]
