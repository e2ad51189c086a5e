"""LayerNorm is the RMSNorm of a centred row, so its reference is that one with the mean taken out."""

import functools

from normdispatch.ops.rms_norm import reference

sample_forward = functools.partial(reference.sample_forward, centred=True)
sample_backward = functools.partial(reference.sample_backward, centred=True)
