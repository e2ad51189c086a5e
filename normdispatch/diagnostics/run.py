"""One run of a user's script, as told by the messages of its processes."""

from __future__ import annotations

import collections
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from normdispatch.diagnostics.board import Board, Post
from normdispatch.diagnostics.channel import EXIT
from normdispatch.diagnostics.findings import UNALLOCATED, HostKernel, Sighting
from normdispatch.diagnostics.process import Message, Process, exit_cause
from normdispatch.diagnostics.records import Digest, Key, Symptom
from normdispatch.dispatch.contract import FORWARD
from normdispatch.testing.findings import CRASH, HANG, RAISES

_FIRST_LOOK = 1.0  # The board is read only after so many seconds of silence.
_UNALLOCATED_ERRORS = "holds no memory", "Tensor not initialized yet"


@dataclass
class Run:
    """A message sets the field that it names, or adds to it if that is a dict."""

    records: dict[Key, Digest | None] = field(default_factory=dict)
    at: tuple[str | None, str] = None, FORWARD  # These are the layer and the phase that were running last.
    devices: dict[str, None] = field(default_factory=dict)  # Recorded tensors were on these.
    survey: Any = None
    versions: dict[str, str] = field(default_factory=dict)
    launches: dict[str, bool] = field(default_factory=dict)  # Each kernel has whether it was called in place.
    random: dict[str, None] = field(default_factory=dict)  # These kernels are random only in some scripts.
    custom_ops: dict[str, None] = field(default_factory=dict)
    own_list: dict[str, None] = field(default_factory=dict)  # The script itself put these kernels in the black list.
    stopped: dict[str, None] = field(default_factory=dict)  # The sandbox could not divert a write to these paths.
    made: dict[str, None] = field(default_factory=dict)  # The script made these paths in the real shared memory.
    unwatched: str = ""  # This says why the kernels could not be watched.
    unseen: dict[str, str] = field(
        default_factory=dict
    )  # A watched run has not checked these kernels, for that reason.
    host_kernels: dict[tuple[int, str, tuple[int, ...]], HostKernel] = field(
        default_factory=dict
    )  # The keys have the process.
    last_call: Post | None = None  # The run crashed or hung in this.
    ranks: dict[int, int] = field(default_factory=dict)  # These are by process.
    ending_of_ranks: str = ""
    ending: str = ""  # This says why the run was cut short, if it was.
    trouble: Symptom | None = None  # This is why a process stopped working, even if the script then ended well.
    error: str = ""  # This is the whole text of that trouble's exception.
    has_failed: bool = False
    longest_silence: float = 0.0
    output: str = ""

    @property
    def failure(self) -> Symptom | None:
        return self.trouble if self.has_failed else None

    @property
    def lacks_half_kernel(self) -> bool:
        lines = self.error.lower().splitlines()
        return any("kernel" in it and "float16" in it and re.search("registered|found", it) for it in lines)


def listen(
    process: Process, board: Board, patience: float, time_limit: float, on_sighting: Callable[[Sighting], None]
) -> Run:
    """The script may send nothing for `patience` seconds, and stay in one of a device's kernels for `time_limit`."""
    run, occurrences = Run(), collections.Counter[Key]()
    is_running: dict[int, bool] = {}  # The script's own process comes first.
    errors: dict[int, tuple[Symptom, str]] = {}  # A process has done no work since its error here.
    places: dict[int, tuple[str | None, str]] = {}
    worker = 0  # This process was the last to do work.
    while not run.ending:
        start = time.monotonic()
        kind, content, pid = message = _receive(process, board, patience, time_limit)
        run.longest_silence = max(run.longest_silence, silence := time.monotonic() - start)
        if kind in (EXIT, HANG):
            run.last_call = board.fatal_call(kind == HANG)
            run.at = places.get(run.last_call.pid, run.at) if run.last_call else run.at
            _conclude(run, message, is_running, errors, worker, silence)
            break
        if kind == "at":
            places[pid] = content
        if kind in ("started", "finished"):
            is_running[pid] = kind == "started"
        elif kind == "error":
            status = UNALLOCATED if any(it in content[1] for it in _UNALLOCATED_ERRORS) else RAISES
            errors[pid] = Symptom(status, *run.at, f"the script raised {content[0]}"), content[1]
        elif kind == "sighting":
            layer, phase = places.get(pid, (None, FORWARD))
            on_sighting(
                content._replace(fault=replace(content.fault, layer=layer, phase=phase, rank=run.ranks.get(pid)))
            )
        elif kind == "record":
            run.records[content[0]._replace(occurrence=occurrences[content[0]])] = content[1]
            occurrences[content[0]] += 1
        elif isinstance(content, dict):
            getattr(run, kind).update(content)
        else:
            setattr(run, kind, content)
        if kind in ("at", "record"):
            errors.pop(worker := pid, None)
    run.output = process.output_tail()
    return run


def _receive(process: Process, board: Board, patience: float, time_limit: float) -> Message:
    """A device's kernel that is on the board at two looks has hung, however slow the script may be otherwise."""
    deadline, earlier = time.monotonic() + patience, set[Post]()
    while (
        message := process.receive(
            min(time_limit if earlier else min(time_limit, _FIRST_LOOK), deadline - time.monotonic())
        )
    ).kind == HANG:
        now = set(board.running())
        if time.monotonic() >= deadline or any(it.call.get("device") != "cpu" for it in now & earlier):
            break
        earlier = now
    return message


def _conclude(
    run: Run,
    end: Message,
    is_running: Mapping[int, bool],
    errors: Mapping[int, tuple[Symptom, str]],
    worker: int,
    silence: float,
) -> None:
    # A device's teardown may crash or hang after the script has finished, which is no kernel's fault.
    has_finished = not next(iter(is_running.values()), True)
    is_cut_off = end.kind == HANG or end.content < 0
    run.has_failed = (not has_finished or bool(errors)) if is_cut_off else end.content > 0
    if is_cut_off and not has_finished:
        cause = f"made no progress for {silence:.0f} s" if end.kind == HANG else exit_cause(end.content)
        run.trouble = Symptom(HANG if end.kind == HANG else CRASH, *run.at, f"the script {cause}")
    elif worker not in errors and is_running.get(worker):
        run.trouble = Symptom(CRASH, *run.at, "a process of the script died")
    elif errors:
        run.trouble, run.error = errors.get(worker) or next(iter(errors.values()))
    elif run.has_failed:
        run.trouble = Symptom(RAISES, *run.at, f"the script {exit_cause(end.content)}")
