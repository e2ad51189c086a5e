"""Running a user's script once in a child process, and collecting what it sends."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from normdispatch.diagnostics.children import CRASH, HANG, exit_cause, output_tail
from normdispatch.diagnostics.doctor.records import Digest, Key, Symptom
from normdispatch.diagnostics.findings import RAISES, UNALLOCATED
from normdispatch.dispatch.contract import FORWARD
from normdispatch.errors import ScriptError, printable

ONE_RANK = (
    "the doctor follows one process. Run one rank: give it the script, without paddle.distributed.launch or spawn"
)

_CHILD = os.path.join(os.path.dirname(__file__), "child.py")
_SECONDS_BETWEEN_LOOKS = 0.05
_UNALLOCATED_ERRORS = "holds no memory", "Tensor not initialized yet"


@dataclass
class Run:
    """The child fills these fields by name, with messages to set one, or to add to one."""

    records: dict[Key, Digest | None] = field(default_factory=dict)
    at: tuple[str | None, str] = None, FORWARD  # These are the layer and the phase that were running last.
    devices: dict[str, None] = field(default_factory=dict)  # Recorded tensors were on these.
    survey: Any = None
    launched: Sequence[str] = ()
    own_list: str | None = None  # This is a black list that the script itself set.
    symptoms: dict[str, Symptom] = field(default_factory=dict)  # A replay finds these, by class of layer.
    unchecked: dict[str, None] = field(default_factory=dict)  # A replay cannot run these classes.
    error: str | None = None
    ending: str | None = None  # This says why the run was cut short, or is empty if the script finished.
    failure: Symptom | None = None
    longest_silence: float = 0.0
    output: str = ""


def checked_words(words: Sequence[object]) -> list[str]:
    """`words` are what would follow `python`."""
    texts = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    if texts in ([], ["-m"]):
        raise ScriptError("name a script, or a module after -m")
    is_launched = texts[0] == "-m" and texts[1].startswith("paddle.distributed")
    if is_launched or os.environ.get("PADDLE_TRAINERS_NUM", "").strip() not in ("", "0", "1"):
        raise ScriptError(ONE_RANK)
    if texts[0] != "-m" and not os.path.exists(texts[0]):
        hint = "; leave out `python`" if os.path.basename(texts[0]).startswith("python") else ""
        raise ScriptError(f"there is no script {printable(texts[0])}{hint}")
    return texts


def run_script(words: Sequence[str], setup: Mapping[str, Any], variables: Mapping[str, str], time_limit: float) -> Run:
    """`time_limit` is the seconds for which the child may send nothing."""
    run = Run()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with receiver, sender, tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, _CHILD, json.dumps({**setup, "pipe": sender.fileno()}), *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={"PYTHONHASHSEED": "0", **os.environ, **variables},
            pass_fds=[sender.fileno()],
            start_new_session=True,
        )
        try:
            sender.close()
            has_hung = _listen(run, receiver, process, time_limit)
        finally:
            _end_group(process)
        run.output = output_tail(output)
    if has_hung:
        run.failure = Symptom(HANG, *run.at, f"the script made no progress for {time_limit:.0f} s")
    elif run.error is not None:
        status = UNALLOCATED if any(it in run.error for it in _UNALLOCATED_ERRORS) else RAISES
        run.failure = Symptom(status, *run.at, f"the script raised {run.error}")
    elif run.ending is None and process.returncode:
        run.failure = Symptom(CRASH, *run.at, f"the script {exit_cause(process.returncode)}")
    return run


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """The group holds the script's children too. A DataLoader's workers would leave their batches in shared memory."""
    batches = []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        try:
            os.killpg(process.pid, signal.SIGSTOP)
            batches = [path for path in Path("/dev/shm").glob("paddle_*_*") if _group_of(path) == process.pid]
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    for path in batches:
        path.unlink(missing_ok=True)


def _group_of(batch: Path) -> int | None:
    """Paddle names the file after the process that made it."""
    with contextlib.suppress(ValueError, OSError):
        return os.getpgid(int(batch.name.split("_")[1]))
    return None


def _listen(run: Run, receiver: Connection, process: subprocess.Popen[bytes], time_limit: float) -> bool:
    """Return whether the child hung. Its own children may keep the pipe open after it has died."""
    last, is_open = time.monotonic(), True
    while run.ending is None:
        has_exited, silence = process.poll() is not None, time.monotonic() - last
        run.longest_silence = max(run.longest_silence, silence)
        if is_open and receiver.poll(_SECONDS_BETWEEN_LOOKS):
            try:
                name, value = receiver.recv()
            except (EOFError, OSError):
                is_open = False
                continue
            last = time.monotonic()
            if isinstance(value, dict):
                getattr(run, name).update(value)
            else:
                setattr(run, name, value)
        elif has_exited or silence > time_limit:
            return not has_exited
        elif not is_open:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    return False
