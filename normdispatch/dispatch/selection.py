"""Which kernels may serve a call, in what order, and why the others may not."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import paddle

from normdispatch._paddle.devices import Device
from normdispatch._paddle.symbols import missing_symbols
from normdispatch.autograd.attach import can_attach
from normdispatch.dispatch.arguments import SYMBOLIC
from normdispatch.dispatch.contract import ANY_DEVICE, COMPOSED, HOST, Call, Kernel, Refusal, family
from normdispatch.dispatch.op import OPS, Op
from normdispatch.dispatch.registry import inventory
from normdispatch.dispatch.settings import Settings, check_names
from normdispatch.dtypes import FLOATS
from normdispatch.errors import describe_exception, printable
from normdispatch.verify.notices import warn_once

EMPTY = "there is nothing to compute"
SUPPORTS_FAILED = "its supports() failed: "

Backends = tuple[str, ...] | None  # These are the names that `use_backends` gave, if any.


class Candidate(NamedTuple):
    backend: str
    kernel: Kernel | None
    refusal: str | None


@functools.cache
def fallback_kernels(op: Op) -> tuple[Kernel, ...]:
    """The op's own function on the device, its other forms, and the function on a copy on the CPU."""
    forms = {
        COMPOSED: (op.fallbacks.function, op.fallbacks.composed_backward),
        **{f"{COMPOSED}.{name}": form for name, form in op.fallbacks.other_forms.items()},
        HOST: (op.fallbacks.on_host, op.fallbacks.host_backward),
    }
    kernel = functools.partial(Kernel, op.name, devices=[ANY_DEVICE], dtypes=FLOATS, features=op.signature.features)
    return tuple(kernel(backend=name, forward=form[0], backward=form[1]) for name, form in forms.items())


def is_fallback(kernel: Kernel) -> bool:
    return family(kernel.backend) in (COMPOSED, HOST)


def reason_to_bypass_kernels(call: Call, device: Device) -> str | None:
    if device is SYMBOLIC:
        return "traced and distributed tensors take the composed path"
    if any(0 in spec.shape for spec in (*call.inputs.values(), *call.outputs.values())):
        return EMPTY
    if missing := missing_symbols():
        reason, affected = f"Paddle {paddle.__version__} has no {missing[0]}", "every call"
    elif call.needs_grad and not can_attach():
        reason, affected = f"Paddle {paddle.__version__} failed the self-test for kernels' gradients", "training"
    else:
        return None
    warn_once("unknown Paddle", f"{reason}, so {affected} takes the composed path")
    return reason


def select(op: Op, call: Call, settings: Settings, scope: Backends) -> list[Candidate]:
    """Every backend, best first. Quarantine is left to the caller, since it changes while a plan lives."""
    check_names(settings)
    known = inventory()
    allowed = scope or settings.backends
    candidates = [Candidate(entry.backend, None, f"unavailable: {entry.reason}") for entry in known.unavailable]
    candidates += [Candidate(name, None, f"its plugin was skipped: {cause}") for name, cause in known.broken_plugins]
    candidates += [Candidate(k.backend, None, cause) for k, cause in known.skipped_kernels if k.op == op.name]
    for kernel in sorted((kernel for kernel in known.kernels if kernel.op == op.name), key=lambda k: -k.priority):
        refusal = _forbidden(kernel, settings, scope) or _undeclared(kernel, call.device, call.dtype, call.features)
        refusal = refusal or _refused(kernel, call) or _hides_a_step(op, kernel, call, settings, scope)
        candidates.append(Candidate(kernel.backend, kernel, refusal))
    candidates += [Candidate(k.backend, k, _forbidden(k, settings, scope)) for k in fallback_kernels(op)]
    if allowed:
        present = {name for candidate in candidates for name in (candidate.backend, family(candidate.backend))}
        candidates += [Candidate(name, None, f"has no {op.name} kernel") for name in allowed if name not in present]
        candidates.sort(key=lambda candidate: _position(candidate.backend, allowed))
    else:
        _warn_if_native_backend_is_off(call, settings)
    return candidates


def _hides_a_step(op: Op, fused: Kernel, call: Call, settings: Settings, scope: Backends) -> str | None:
    """A fused kernel must not hide a backend that ranks higher but has only steps, nor run a step that is off."""
    allowed = scope or settings.backends or ()

    def rank(kernel: Kernel) -> tuple[int, float]:
        return _position(kernel.backend, allowed), math.inf if is_fallback(kernel) else -kernel.priority

    for step in op.fallbacks.steps:
        for kernel in (*inventory().kernels, *fallback_kernels(OPS[step])):
            if kernel.op != step or _undeclared(kernel, call.device, op.fallbacks.dtype_of_steps(call), frozenset()):
                continue
            forbidden = _forbidden(kernel, settings, scope)
            if kernel.backend == fused.backend and forbidden:
                return f"its {step} is {forbidden}"
            if kernel.backend != fused.backend and not forbidden and rank(kernel) < rank(fused):
                return f"ranks below the {step} of {kernel.backend}"
    return None


def _position(backend: str, names: tuple[str, ...]) -> int:
    """It is past the end if `names` does not cover the backend."""
    return next((i for i, name in enumerate(names) if name in (backend, family(backend))), len(names))


def _warn_if_native_backend_is_off(call: Call, settings: Settings) -> None:
    """A backend named after the device is the one that its users count on; pip hides a build that skipped it."""
    for entry in inventory().unavailable:
        if entry.backend == call.device and entry.backend not in settings.disable:
            warn_once(("unavailable", entry.backend), f"the {entry.backend} backend is off: {entry.reason}")


def _forbidden(kernel: Kernel, settings: Settings, scope: Backends) -> str | None:
    names = {kernel.backend, family(kernel.backend)}
    entries = {f"{name}:{op}" for name in names for op in (kernel.op, family(kernel.op))}
    if not (names | entries).isdisjoint(settings.disable):
        return "disabled by NORMDISPATCH_DISABLE or configure(disable=...)"
    if scope:
        return "left out by use_backends" if names.isdisjoint(scope) else None
    if settings.backends and names.isdisjoint(settings.backends):
        return "left out by NORMDISPATCH_BACKENDS or configure(backends=...)"
    return None


def _undeclared(kernel: Kernel, device: str, dtype: str, features: frozenset[str]) -> str | None:
    if device not in kernel.devices and ANY_DEVICE not in kernel.devices:
        return f"runs on {', '.join(kernel.devices)}, not on {device}"
    if dtype not in kernel.dtypes:
        return f"takes {', '.join(kernel.dtypes)}, not {dtype}"
    if missing := features.difference(kernel.features):
        return f"does not declare the feature {', '.join(sorted(missing))}"
    return None


def _refused(kernel: Kernel, call: Call) -> str | None:
    if kernel.supports is None:
        return None
    try:
        answer = kernel.supports(call)
        if answer is None:
            return None
        if isinstance(answer, Refusal):
            return printable(answer.reason) or "refused the call"
        raise TypeError(f"it must return None or a Refusal, not {answer!r}")
    except Exception as error:
        reason = f"{SUPPORTS_FAILED}{describe_exception(error)}"
        warn_once(("supports", kernel.backend, kernel.op), f"passed over {kernel.backend} {kernel.op}: {reason}", error)
        return reason
