"""One training step of each op, checked against the reference, for tests of threads, processes and memory."""

from normdispatch.ops.batch_norm import cases as batch_norm
from normdispatch.ops.masked_mean import cases as masked_mean
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.matmul import cases as matmul
from normdispatch.ops.rms_norm import cases as rms_norm

POOLED = 256, 512  # the smallest float32 result that comes from the cpu backend's pool, and is split among threads


def cases(rows, width):
    scores, both = (1, rows, width), ("scores", "mask")
    return [
        rms_norm.Case("any", (rows, width), dict.fromkeys(("x", "weight"), "float32")),
        rms_norm.Case("any", (rows, width), dict.fromkeys(("x", "weight", "residual"), "float32")),
        masks.Case("mask_add", "any", scores, "float32", masks.Mask(scores, "float32"), trainable=both),
        masks.Case("masked_softmax", "any", scores, "float32", options={"causal": True}),
        batch_norm.Case("any", (rows, width), "float32"),
        batch_norm.Case("any", (rows, width), "float32", training=False),
        masked_mean.Case("any", (rows, width), "float32"),
        matmul.Case("any", (1, 1, rows, 4, width), "float32"),
    ]


def label(case):
    return case.op + ("" if getattr(case, "training", True) else "-eval")
