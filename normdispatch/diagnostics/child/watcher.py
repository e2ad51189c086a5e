"""Turns the guard on in one of the script's processes, and tells the doctor all that it finds."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path

from normdispatch._paddle.symbols import IS_KNOWN_RELEASE
from normdispatch.diagnostics import board, channel
from normdispatch.diagnostics.findings import MISSING, REFUSED, UNALLOCATED, Fault, HostKernel, Sighting
from normdispatch.diagnostics.records import AVOIDED, NO_TWIN, RANDOM_VALUES, TOO_LARGE, has_several_ranks
from normdispatch.dispatch.contract import FORWARD
from normdispatch.dispatch.settings import DEVICE, configure, settings
from normdispatch.enabling import enable
from normdispatch.errors import DispatchWarning, printable
from normdispatch.inference import guard
from normdispatch.inference.examination import Verdict
from normdispatch.table import policy, reporting
from normdispatch.table.entries import Table, table
from normdispatch.table.rules import reason_to_leave
from normdispatch.testing.findings import RAISES, WRONG
from normdispatch.verify import statistics

_STATUSES = {"raised": RAISES, "unallocated": UNALLOCATED, "missing": MISSING, "refused": REFUSED, "fatal": AVOIDED}
_LIBRARIES = *(sysconfig.get_path(it) for it in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[2]), "<"


def start(fatal_calls: Sequence[str], keeps_inputs: bool) -> str | None:
    """The kernels of `fatal_calls` run on the CPU. Return why the kernels cannot be watched, if that is so."""
    Table.wraps_all = True
    if isinstance(kernels := table() if IS_KNOWN_RELEASE else "it knows only Paddle 3.0 to 3.3", str):
        return f"the doctor cannot watch single kernels, because {kernels}"
    with Path(os.environ[channel.VARIABLE]).with_name("board").open("r+b") as file:
        shared = (ctypes.c_char * (board.SLOTS * board.SLOT_BYTES)).from_buffer(mmap.mmap(file.fileno(), 0))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(shared))  # A kernel may still run while Python ends.
    names = {json.loads(it)["name"] for it in fatal_calls}
    place = ctypes.addressof(shared), board.SLOTS, board.SLOT_BYTES
    kernels.native.watch(*place, policy.MOST_VALUES_ALWAYS_WATCHED, keeps_inputs, set(fatal_calls), names)
    configure(strict=False, verify="always" if settings().verify == "always" else "periodic")
    warnings.simplefilter("ignore", DispatchWarning)
    reporting.listeners.append(_tell_of_kernel)
    guard.listeners.append(_tell_of_predictor)
    if has_several_ranks():
        channel.send("ranks", {os.getpid(): int(os.environ.get("PADDLE_TRAINER_ID", "0"))})
    enable()
    return None


def _line_of_script() -> str | None:
    frames = traceback.StackSummary.extract(traceback.walk_stack(sys._getframe()), lookup_lines=False)
    own = next((it for it in frames if not it.filename.startswith(_LIBRARIES)), None)
    return own and printable(f"{os.path.basename(own.filename)}:{own.lineno}")


def _tell_of_kernel(notice: reporting.Notice) -> None:
    if notice.kind == reporting.TOO_LARGE:
        return channel.send("unseen", {notice.name: TOO_LARGE})
    expected, actual = (
        (f"{it:.7g}" for it in notice.expected_and_actual) if notice.expected_and_actual else (None, None)
    )
    call, status = json.loads(notice.spelt_call), _STATUSES.get(notice.kind, WRONG)
    detail = f"the kernel {printable(notice.reason.decode(errors='replace'))}"
    fault = Fault(None, status, None, FORWARD, detail, call.pop("name"), call, expected, actual, _line_of_script())
    return channel.send("sighting", Sighting(fault, notice.inputs))


def _tell_of_predictor(model: str, verdict: Verdict) -> None:
    for remedy in verdict.cure:
        status, detail = (
            RAISES if verdict.fault.startswith("raises") else WRONG,
            f"with {remedy}, {model} {verdict.fault}",
        )
        fault = Fault(remedy.name, status, None, FORWARD, printable(detail), remedy.name, line=_line_of_script())
        channel.send("sighting", Sighting(fault))


def finish() -> None:
    """Say what ran on the CPU for the device, and what was not checked."""
    stats, kernels = statistics.stats(), table()
    assert not isinstance(kernels, str)
    served = [(op.removeprefix("paddle."), backend) for op, backend in (*stats.calls, *stats.backward_calls)]
    own = [it for it in kernels.kernels if it.key[0] in kernels.devices.values() and it.layout != "STRIDED"]
    unwrapped = {it.name for it in own if not it.signature and not reason_to_leave(it.name)}
    unseen = dict.fromkeys(sorted(unwrapped), NO_TWIN) | {
        it: TOO_LARGE for it, backend in served if backend == reporting.UNCHECKED
    }
    channel.send(
        "unseen", unseen | {it: RANDOM_VALUES for it, backend in served if it in policy.RANDOM and backend == DEVICE}
    )

    has_own = {(it.name, it.key[2]) for it in kernels.kernels if it.backend == "CUSTOM"} | {
        (it.name, it.key[2]) for it in own
    }
    rows = {}
    for (name, key), (calls, nanoseconds, size) in reporting.host_costs.items():
        is_for_device = key[0] in kernels.devices.values() or (kernels.devices and (name, key[2]) not in has_own)
        if calls and is_for_device and name not in policy.READ_ONLY_SIZES:
            rows[os.getpid(), name, key] = HostKernel(name, calls, nanoseconds / 1e9, size)
    channel.send("host_kernels", rows)
