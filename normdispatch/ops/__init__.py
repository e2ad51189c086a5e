"""The ops. Each has a package: public functions, checks, composed form, float64 reference, and cases."""

from normdispatch.ops.attention import attention
from normdispatch.ops.batch_norm.functional import batch_norm, sync_batch_norm
from normdispatch.ops.masked_mean.functional import masked_mean
from normdispatch.ops.masks.functional import mask_add, masked_softmax
from normdispatch.ops.rms_norm.functional import add_rms_norm, rms_norm

__all__ = [
    "add_rms_norm",
    "attention",
    "batch_norm",
    "mask_add",
    "masked_mean",
    "masked_softmax",
    "rms_norm",
    "sync_batch_norm",
]
