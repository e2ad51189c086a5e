"""Turn what the native entries have noted into our warnings and statistics."""

from __future__ import annotations

import atexit
import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from normdispatch.dispatch.contract import HOST
from normdispatch.dispatch.settings import CPU, DEVICE
from normdispatch.errors import printable
from normdispatch.table.rules import Key, Listed
from normdispatch.verify import statistics
from normdispatch.verify.notices import warn_once
from normdispatch.verify.terms import BACKWARD, FORWARD, PREDICTOR

WIDENED, UNCHECKED = f"{DEVICE}.float32", f"{DEVICE}.unchecked"
# This is the order of the tallies in native/entry.h.
_BACKENDS = DEVICE, HOST, WIDENED, UNCHECKED, CPU, f"{CPU}.unchecked"
TOO_LARGE = "too large"


class Notice(NamedTuple):
    """These are the fields of a Notice in native/notices.h."""

    name: str
    kind: str
    reason: bytes
    call: str
    is_of_substitute: bool
    expected_and_actual: tuple[float, float] | None
    spelt_call: str
    inputs: list[bytes]


_host_seconds: Counter[str] = Counter()
# The doctor takes the notices in place of the warnings, and the calls, nanoseconds and bytes of each entry on the CPU.
listeners: list[Callable[[Notice], None]] = []
host_costs: dict[tuple[str, Key], list[int]] = {}


def start(native: Any, kernels: Iterable[Listed]) -> None:
    cpu = next(it.key[0] for it in kernels if it.backend == "CPU")
    statistics.collectors.append(functools.partial(_collect, native, cpu))
    native.listen(functools.partial(_give_notices, native))
    atexit.register(_give_notices, native)
    atexit.register(native.listen, None)
    # A forked child would otherwise repeat what its parent has to say.
    os.register_at_fork(after_in_child=native.take_notices)


def last_words(name: str, can_be_avoided: bool) -> str:
    words = f"\nnormdispatch: the process has crashed inside the kernel of paddle.{name}."
    cure = f" To run that on the CPU, set NORMDISPATCH_DISABLE={DEVICE}:paddle.{name}"
    return f"{words}{cure * can_be_avoided}\n"


def _phase(name: str) -> str:
    return BACKWARD if name.endswith("_grad") else FORWARD


def _give_notices(native: Any) -> None:
    for notice in map(Notice._make, native.take_notices()):
        if listeners:
            listeners[-1](notice)
            continue
        name, kind, words, call, is_of_substitute = notice[:5]
        op, reason = f"paddle.{name}", printable(words.decode(errors="replace"))
        if kind == TOO_LARGE:
            message = f"a call of {op} ({call}) is too large to check. nd.stats() counts all such calls as {UNCHECKED}."
            warn_once(TOO_LARGE, message)
            continue
        backend, successor = (CPU, "Paddle's own") if is_of_substitute else (DEVICE, "the CPU")
        statistics.count_fallback(op, backend, _phase(name), kind, reason)
        calls = "Its calls go" if kind == "refused" else "Calls like this one go"
        warn_once((op, backend), f"the {backend} kernel of {op} ({printable(call)}) {reason}. {calls} to {successor}.")


def _collect(native: Any, cpu: int) -> None:
    _give_notices(native)
    for name, key, (*counts, nanoseconds, size) in native.take_tallies():
        backend, costs = key[0], host_costs.setdefault((name, key), [0, 0, 0])
        costs[:] = map(sum, zip(costs, (counts[_BACKENDS.index(HOST)], nanoseconds, size), strict=True))
        for served_by, count in zip(_BACKENDS, counts, strict=True):
            # On the CPU, that is the device's own float32 kernel.
            served_by = WIDENED if (served_by, backend) == (HOST, cpu) else served_by
            statistics.served_tally(f"paddle.{name}", served_by, _phase(name)).count += count
        _host_seconds[f"paddle.{name}"] += nanoseconds / 1e9 * (backend != cpu)


def summary() -> str:
    """Say what has fallen back and what that has cost. It is empty if nothing has."""
    stats = statistics.stats()
    calls = Counter(stats.calls) + Counter(stats.backward_calls)
    lines = []
    for op, reason in {it.op: it.reason for it in stats.fallbacks}.items():
        if op.startswith(PREDICTOR):
            lines.append(f"  {op}: it {reason}")
            continue
        cost = (
            f"{calls[op, HOST]:,} calls took {_host_seconds[op]:.2f} s on the CPU" if calls[op, HOST] else "fell back"
        )
        lines.append(f"  {op}: {cost}, because its kernel {reason}")
    faulty = {it.op for it in stats.fallbacks}
    others = sorted(op for op, backend in calls if backend == HOST and op in _host_seconds and op not in faulty)
    if others:
        count, seconds = sum(calls[it, HOST] for it in others), sum(_host_seconds[it] for it in others)
        lines.append(f"  {', '.join(others)}: missing or disabled, so {count:,} calls took {seconds:.2f} s on the CPU")
    if unchecked := sorted(op for op, backend in calls if backend == UNCHECKED):
        lines.append(
            f"  {', '.join(unchecked)}: {sum(calls[it, UNCHECKED] for it in unchecked):,} calls could not be checked"
        )
    return "\n".join(["normdispatch:", *lines]) if lines else ""
