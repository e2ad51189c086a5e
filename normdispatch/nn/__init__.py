"""Layers over the ops, with the state-dict keys of Paddle's own."""

from normdispatch.nn.batch_norm import BatchNorm, SyncBatchNorm
from normdispatch.nn.group_norm import GroupNorm, InstanceNorm
from normdispatch.nn.layer_norm import LayerNorm
from normdispatch.nn.rms_norm import RMSNorm
from normdispatch.nn.stock_batch_norm import convert_sync_batchnorm

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "SyncBatchNorm", "convert_sync_batchnorm"]
