"""`normdispatch.report()` and `normdispatch.doctor()`: the commands, called from Python."""

from __future__ import annotations

import numbers
import os
import signal
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import paddle

from normdispatch.diagnostics import DEFAULT_TIME_LIMIT
from normdispatch.dispatch.contract import family
from normdispatch.dispatch.op import OPS
from normdispatch.dispatch.registry import inventory
from normdispatch.dispatch.settings import scope, settings
from normdispatch.ops.checks import finite_number

if TYPE_CHECKING:
    from normdispatch.diagnostics.render.results import Diagnosis, Report
    from normdispatch.testing.machine import Names

_FLAGS = ["FLAGS_use_stride_kernel", "FLAGS_enable_api_kernel_fallback"]


def report(
    device: Names = None,
    op: Names = None,
    dtype: Names = None,
    *,
    bench: bool = False,
    time_limit: float = DEFAULT_TIME_LIMIT,
    save: str | os.PathLike[str] | None = None,
) -> Report:
    """Test every op on every device, in child processes. Print the result, or use its `to_json` or `to_markdown`.

    Args:
        device, op, dtype: One name or several. By default, all; of each type of device, the first.
        bench: Also time the chosen backends beside the composed path.
        time_limit: The seconds after which a kernel counts as hung.
        save: A folder for a script for each faulty kernel.
    """
    # At the top of the file, these would slow every import of the package.
    from normdispatch.diagnostics.commands import open_workers
    from normdispatch.diagnostics.render.results import Report
    from normdispatch.diagnostics.report import make_report

    _check_time_limit(time_limit)
    known = inventory()
    registered = {kernel.backend for kernel in known.registered}
    installed = {kernel.backend for kernel in known.kernels if kernel not in known.registered}
    unseen = {name for backend in registered - installed for name in (backend, family(backend))}
    # A child defines an op by importing its module, which it cannot do for a script or from inside a function.
    origins = {name: it.origin.partition(":") for name, it in OPS.items() if it.examples}
    modules = {name: module for name, (module, _, path) in origins.items() if module != "__main__" and "<" not in path}
    imports = list(dict.fromkeys(modules.values()))
    with open_workers(environment=_environment(unseen), imports=imports, time_limit=time_limit) as workers:
        result = make_report(workers, device, op, dtype, bench, save)
    notes = [
        f"The kernels that this process registered for {name} are not in this report. Use normdispatch.testing."
        for name in sorted(registered - (unseen & {backend.name for backend in result.machine.backends}))
    ]
    notes += [
        f"The op {name} is not in this report, because it is not at the top level of an importable module."
        for name in origins
        if name not in modules
    ]
    return Report(result.machine, result.devices, tuple(notes))


def doctor(
    script: str | os.PathLike[str] | Sequence[object],
    *arguments: object,
    device: str | None = None,
    steps: int = 2,
    time_limit: float = DEFAULT_TIME_LIMIT,
    save: str | os.PathLike[str] | None = None,
) -> Diagnosis:
    """Find the faulty kernels in a script, which runs a few times. Print the result, or read its `faults` and `advice`.

    Args:
        script, arguments: The words that would follow `python`, such as "train.py", "--lr", 0.1 or "-m", "train".
            They may also come as one list.
        device: The script's default device. By default, Paddle's.
        steps: The optimizer steps, or else the calls of a model, after which each run ends.
        time_limit: The seconds in one kernel after which a run counts as hung.
        save: A folder for a script for each faulty kernel.

    Raises:
        ScriptError: The script is missing, fails on the CPU too or gives nothing to compare, or
            this system cannot keep it from changing files.
    """
    from normdispatch.diagnostics.commands import Interrupted, examine, heeding_signals

    _check_time_limit(time_limit)
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or steps < 1:
        raise ValueError(f"steps must be a whole number above 0, not {steps!r}")
    words = [*script, *arguments] if isinstance(script, list | tuple) else [script, *arguments]
    try:
        with heeding_signals():
            return examine(words, device, int(steps), time_limit, save)
    except Interrupted as interrupted:
        print(interrupted.so_far or "", file=sys.stderr, flush=True)
        signal.raise_signal(interrupted.number)
        raise


def _check_time_limit(time_limit: float) -> None:
    if finite_number(time_limit, "time_limit") <= 0:
        raise ValueError(f"time_limit must be above 0, not {time_limit}")


def _environment(unseen_backends: Collection[str]) -> dict[str, str]:
    current = settings()

    def known(entries: Collection[str]) -> str:
        return ",".join(entry for entry in entries if entry.partition(":")[0] not in unseen_backends)

    variables = {
        "NORMDISPATCH_BACKENDS": known(scope().backends or current.backends or ()),
        "NORMDISPATCH_DISABLE": known(current.disable),
        "NORMDISPATCH_STRICT": "1" if current.strict else "",
        "NORMDISPATCH_VERIFY": "" if current.verify == "periodic" else current.verify,
        "NORMDISPATCH_NUM_THREADS": str(current.num_threads or ""),
    }
    return variables | {flag: "0" for flag, value in paddle.get_flags(_FLAGS).items() if not value}
