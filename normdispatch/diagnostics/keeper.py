"""The process between the supervisor and a command. It outlives both, and leaves nothing of the command behind."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from normdispatch.diagnostics import channel
from normdispatch.sandbox.libc import call
from normdispatch.sandbox.paths import SHARED_MEMORY, remove_tree

_DIE_WITH_PARENT, _ADOPT_ORPHANS = 1, 36
_SECONDS_TO_DIE = 2.0
_MOST_ROUNDS = 10  # A process that hangs in a driver may never die.


def keep(supervisor: str, wanted: str, *command: str) -> None:
    """The command runs for as long as the process `supervisor` and the file `wanted` exist."""
    channel.connect()
    signal.signal(signal.SIGTERM, lambda *_: Path(wanted).unlink(missing_ok=True))
    segments = set(SHARED_MEMORY.glob("*"))

    def is_abandoned() -> bool:
        return os.getppid() != int(supervisor) if os.name == "posix" else not psutil.pid_exists(int(supervisor))

    if sys.platform == "linux":
        call("prctl", _ADOPT_ORPHANS, 1)  # So a process that starts a session of its own is still found.
    child = subprocess.Popen(command, start_new_session=True, preexec_fn=_bind if os.name == "posix" else None)
    while child.poll() is None and not is_abandoned() and os.path.exists(wanted):
        time.sleep(0.01)
    code = child.poll()
    pids = {str(it) for it in (child.pid, *_end_descendants())}
    # Paddle names its shared memory after the process that made it.
    for segment in set(SHARED_MEMORY.glob("*")) - segments:
        if pids.intersection(re.findall(r"_(\d+)_", segment.name)[:1]):
            segment.unlink(missing_ok=True)
    if code is not None:
        channel.send(channel.EXIT, code)
    if is_abandoned():
        remove_tree(Path(wanted).parent)


def _bind() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected here, and Paddle's dumps are huge.
    if sys.platform == "linux":
        call("prctl", _DIE_WITH_PARENT, signal.SIGKILL)


def _end_descendants() -> set[int]:
    """Python's resource tracker is spared at first, since it frees shared memory once the others have died."""
    pids: set[int] = set()
    for attempt in range(_MOST_ROUNDS):
        if not (alive := psutil.Process().children(recursive=True)):
            break
        for process in alive:
            pids.add(process.pid)
            with contextlib.suppress(psutil.Error):
                if attempt or "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        psutil.wait_procs(alive, _SECONDS_TO_DIE)
    return pids
