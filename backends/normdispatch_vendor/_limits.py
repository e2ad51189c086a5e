"""The limits of vendors' kernels, as data. Each is a refusal, and a line of the support table in the docs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import normdispatch as nd

from ._system import Release, System

INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Limit:
    reason: str
    is_exceeded: Callable[[nd.Call, System], object]
    before: Release | None = None  # the first release without it
    since: Release | None = None
    refuses_all: bool = False

    def refuses(self, call: nd.Call, system: System) -> bool:
        is_current = (self.since or ()) <= system.release and (self.before is None or system.release < self.before)
        return is_current and bool(self.is_exceeded(call, system))

    def __str__(self) -> str:
        bounds = [
            f"{word} Paddle {'.'.join(map(str, it))}"
            for word, it in (("from", self.since), ("before", self.before))
            if it
        ]
        return ", ".join([*bounds, self.reason])


def first_input(call: nd.Call) -> nd.TensorSpec:
    return next(iter(call.inputs.values()))


def rank_of(call: nd.Call) -> int:
    return len(first_input(call).shape)


def never(reason: str) -> Limit:
    return Limit(reason, lambda call, system: True, refuses_all=True)


def frozen(name: str, consequence: str) -> Limit:
    return Limit(
        f"with a frozen {name}, {consequence}",
        lambda call, system: call.needs_grad and name in call.inputs and not call.inputs[name].needs_grad,
    )


def ignored(feature: str) -> Limit:
    return Limit(f"it silently ignores a {feature}", lambda call, system: feature in call.features)


def no_gradient_with(feature: str) -> Limit:
    return Limit(
        f"its backward raises with a {feature}", lambda call, system: call.needs_grad and feature in call.features
    )


def overflows_32_bits(what: str, before: Release | None = None) -> Limit:
    return Limit(
        f"its 32-bit {what} overflow past 2^31 - 1 elements",
        lambda call, system: first_input(call).size > INT32_MAX,
        before,
    )


UNTESTED_SIZE = Limit("it is untested past 2^31 - 1 elements", lambda call, system: first_input(call).size > INT32_MAX)


def needs_kernel(name: Callable[[], str], in_backward: bool = False, dtype: str | None = None) -> Limit:
    """Paddle would silently run the CPU's kernel in its place, and one of those kills a process without AVX-512."""

    def is_missing(call: nd.Call, system: System) -> bool:
        kernel = f"{name()}_grad" if in_backward else name()
        return (call.needs_grad or not in_backward) and not system.has_kernel(kernel, call.device, dtype or call.dtype)

    which = "gradient kernel" if in_backward else "kernel"
    return Limit(f"its {which} for this dtype is not in this build, or is black-listed", is_missing)
