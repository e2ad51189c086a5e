"""The supervisor of every child process. Its `keeper` ends them all, even if this process is killed."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normdispatch.diagnostics import channel
from normdispatch.errors import printable
from normdispatch.launch import python_calling
from normdispatch.sandbox.paths import remove_tree
from normdispatch.testing.findings import HANG

_LONGEST_PAUSE = 0.02


class Message(NamedTuple):
    kind: str  # This is the sender's word, EXIT with the command's exit code, or HANG.
    content: Any = None
    pid: int = 0


class Process:
    """A command with all the processes that it starts.

    `scratch` takes its files `messages` and `output`, and is removed if this process is killed.
    """

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], scratch: Path | None = None) -> None:
        self._folder, self._owns_folder = scratch or Path(tempfile.mkdtemp(prefix="normdispatch-")), not scratch
        self._messages = (self._folder / "messages").open("w+b")
        (self._folder / "wanted").touch()
        (self._folder / "output").write_bytes(b"")
        arguments = os.getpid(), self._folder / "wanted", *command
        with (self._folder / "output").open("ab") as output:
            self._keeper = subprocess.Popen(
                python_calling("normdispatch.diagnostics.keeper:keep", *map(str, arguments)),
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**variables, channel.VARIABLE: self._messages.name},
                start_new_session=True,
            )
        assert self._keeper.stdin is not None
        self.stdin = self._keeper.stdin

    def receive(self, seconds: float) -> Message:
        deadline, pause = time.monotonic() + seconds, _LONGEST_PAUSE / 64
        while True:
            code, start = self._keeper.poll(), self._messages.tell()
            try:
                return Message(*pickle.load(self._messages))
            except (EOFError, pickle.UnpicklingError):  # The next message is not whole yet.
                self._messages.seek(start)
            if code is not None:
                return Message(channel.EXIT, code)
            if time.monotonic() > deadline:
                return Message(HANG)
            time.sleep(pause := min(pause * 1.5, _LONGEST_PAUSE))

    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")

    def output_tail(self, count: int = 12) -> str:
        with (self._folder / "output").open("rb") as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 4000, 0))
            lines = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()]
        return "".join([". Its last output:" if lines else "", *(f"\n  {printable(line)}" for line in lines[-count:])])

    def end(self) -> None:
        """Return once every process has ended. Another thread may be waiting for a message."""
        (self._folder / "wanted").unlink(missing_ok=True)
        self._keeper.wait()

    def close(self) -> None:
        self.end()
        self.stdin.close()
        self._messages.close()
        if self._owns_folder:
            remove_tree(self._folder)


def exit_cause(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"
