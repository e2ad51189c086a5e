"""Paddle builds the CPU kernels of its fused norms for AVX-512 alone, and they end the process on another processor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import is_on_host

# Paddle 3.3 renamed the first to the second.
_FUSED_NORMS = "rms_norm", "fused_rms_norm_quant", "fused_bias_residual_layernorm"


def _has_avx512() -> bool:
    return bool(getattr(paddle.base.core, "supports_avx512f", bool)())


def _unless_on_host(op: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(x, Tensor) and is_on_host(x):
        raise RuntimeError("Paddle's fused norms need AVX-512")
    return op(x, *arguments, **keywords)


@contextlib.contextmanager
def raising_where_missing() -> Iterator[None]:
    """Within it, a call that would end the process raises instead. Other threads' calls on a device still run."""
    with contextlib.ExitStack() as stack:
        for name in () if _has_avx512() else _FUSED_NORMS:
            if op := getattr(paddle._C_ops, name, None):
                stack.callback(setattr, paddle._C_ops, name, op)
                setattr(paddle._C_ops, name, functools.partial(_unless_on_host, op))
        yield
