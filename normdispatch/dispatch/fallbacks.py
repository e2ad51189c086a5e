"""The two backends that every op has: composed Paddle ops on the device, and the same on a copy on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.contract import ANY_DEVICE, Kernel
from normdispatch.dispatch.copies import transfer
from normdispatch.dispatch.dtypes import FLOATS
from normdispatch.dispatch.op import Op
from normdispatch.dispatch.paddle_private import host_place
from normdispatch.dispatch.registry import COMPOSED, HOST


@functools.cache
def fallback_kernels(op: Op) -> tuple[Kernel, ...]:
    kernel = functools.partial(Kernel, op.name, devices=[ANY_DEVICE], dtypes=FLOATS, features=op.features)
    backward = op.composed_backward
    return (
        kernel(backend=COMPOSED, forward=op.composed_forward, backward=backward),
        *(
            kernel(backend=f"{COMPOSED}.{name}", forward=form[0], backward=form[1])
            for name, form in op.other_composed_forms.items()
        ),
        kernel(
            backend=HOST,
            forward=_on_host(op.composed_forward),
            backward=None if backward is None else _on_host(backward),
        ),
    )


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any, **keywords: Any) -> Any:
        host = host_place()
        result = function(*_moved(arguments, host), **{name: _moved(value, host) for name, value in keywords.items()})
        return _moved(result, arguments[0].place)

    return run


def _moved(value: Any, place: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_moved(item, place) for item in value)
    return transfer(value, place) if isinstance(value, Tensor) else value
