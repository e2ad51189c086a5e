"""Where each family of RMSNorm layers rounds, and the dtype that it returns.

Each function takes the dtypes of the input and the weight. Its docstring states the stock arithmetic, in which `n` is
the normalised input, held in float32 or better.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import paddle

from normdispatch._paddle.tensors import promote

HALF_DTYPES = (paddle.float16, paddle.bfloat16)


class Casts(NamedTuple):
    """`out_dtype` and `round_to` as `rms_norm` takes them, and a cast of the input that comes before it."""

    out_dtype: paddle.dtype
    round_to: paddle.dtype | None = None
    input_dtype: paddle.dtype | None = None


Rounding = Callable[[paddle.dtype, paddle.dtype], Casts]


@cache
def once_to_input(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """`(n * weight).astype(x.dtype)`: ChatGLMv2, Gemma3."""
    return Casts(x)


@cache
def once_to_weight(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """`(n * weight).astype(weight.dtype)`: the fused kernels that a model's config can select."""
    return Casts(weight)


@cache
def once_from_cast_input(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """A fused kernel on `x.astype(weight.dtype)`: DeepseekV2 on XPU."""
    return Casts(weight, input_dtype=None if x == weight else weight)


@cache
def first_to_input(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """`n.astype(x.dtype) * weight`: Mistral."""
    return _round_first(x, x, weight)


@cache
def first_to_weight(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """`n.astype(weight.dtype) * weight`: ERNIE 4.5 VL."""
    return _round_first(weight, x, weight)


@cache
def first_to_half_weight(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """As `first_to_weight` for a float16 or bfloat16 weight, otherwise `n * weight`: Llama."""
    return _round_first(weight if weight in HALF_DTYPES else promote(x, paddle.float32), x, weight)


@cache
def first_to_half_weight_or_float32(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """As `first_to_half_weight`, but a float64 input is narrowed to float32: Mixtral."""
    return _round_first(weight if weight in HALF_DTYPES else paddle.float32, x, weight)


@cache
def first_to_float16_weight(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """As `first_to_weight` for a float16 weight, otherwise `n * weight`: T5."""
    return _round_first(weight if weight == paddle.float16 else promote(x, paddle.float32), x, weight)


@cache
def first_to_float16(x: paddle.dtype, weight: paddle.dtype) -> Casts:
    """`n.astype(float16) * weight`: T5 inside any `auto_cast` block."""
    return _round_first(paddle.float16, x, weight)


def _round_first(dtype: paddle.dtype, x: paddle.dtype, weight: paddle.dtype) -> Casts:
    out_dtype = promote(dtype, weight)
    # Leaving out a rounding that does nothing lets kernels without that feature take the call.
    changes_nothing = dtype == promote(promote(x, out_dtype), paddle.float32)
    return Casts(out_dtype, None if changes_nothing else dtype)
