"""Running a user's script in the sandbox, each time with another black list."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from normdispatch.diagnostics.board import Board
from normdispatch.diagnostics.child import follow
from normdispatch.diagnostics.cure import Remedy, variables_for
from normdispatch.diagnostics.findings import Sighting
from normdispatch.diagnostics.piped_input import feeding
from normdispatch.diagnostics.process import Process
from normdispatch.diagnostics.records import ONE_RANK, has_several_ranks
from normdispatch.diagnostics.run import Run, listen
from normdispatch.errors import ScriptError, printable
from normdispatch.launch import following
from normdispatch.sandbox.paths import remove_tree
from normdispatch.sandbox.sandbox import Sandbox
from normdispatch.testing.findings import HANG

# Nothing is known yet of how long the script takes, and the CPU may be slow at it.
_FIRST_RUNS_PATIENCE = 20
_SLOWEST_DEVICE = 5
_WITHOUT_OVERLAY = (
    "Whatever needs a write by an absolute path, or by a C library to a large file or folder. This system allows no "
    "overlay, so the script ran among copies of its files, and such writes were stopped."
)


class Script:
    """`words` are what would follow `python`. `on_run` gets the number and the purpose of each run."""

    def __init__(
        self, sandbox: Sandbox, words: Sequence[str], steps: int, time_limit: float, on_run: Callable[[int, str], None]
    ) -> None:
        self.sandbox, self.words, self._steps, self._on_run = sandbox, words, steps, on_run
        self.time_limit, self._patience = time_limit, time_limit * _FIRST_RUNS_PATIENCE
        self.runs = 0
        self.device: str | None = None  # This becomes the script's default.
        self.variable: str | None = None  # This holds the device's black list.
        self.flags: dict[str, str] = {}
        self.setup: dict[str, Any] = {}  # Every run gets this.
        self.own_list: dict[str, None] = {}  # The script or a library lists these kernels itself.

    def run(
        self,
        purpose: str,
        listed: Sequence[str] = (),
        on_sighting: Callable[[Sighting], None] = lambda it: None,
        **setup: Any,
    ) -> Run:
        """`listed` is added to the black list, and `setup` is for `child.follow`."""
        board = Board(self.sandbox.scratch / "board")
        self.runs += 1
        self._on_run(self.runs, purpose)
        sandbox, lists = self.sandbox, self.variables(listed)
        setup = {"mode": "record", "device": self.device, "steps": self._steps, "lists": lists, **self.setup, **setup}
        variables = {"PYTHONHASHSEED": "0", **os.environ, **self.flags} | {
            **following(follow.SETUP_VARIABLE, follow.__name__, layout=sandbox.next_layout(), **setup),
            **lists,
        }
        with (
            sandbox.run([sys.executable, *self.words], variables) as (command, variables),
            contextlib.closing(Process(command, variables, sandbox.scratch)) as process,
            (sandbox.scratch / "input").open("a+b") as seen,
            feeding(process.stdin, seen),
        ):
            run = listen(process, board, self._patience, self.time_limit, on_sighting)
        for path in map(Path, run.made):
            if path.is_dir() and not path.is_symlink():
                remove_tree(path)
            path.unlink(missing_ok=True)
        if run.failure and sandbox.has_stopped_a_write(run.error, run.stopped):
            run.has_failed, run.ending = False, f"at a write that had to be stopped, where {run.failure.detail}"
        self.own_list |= run.own_list
        return run

    def variables(self, listed: Sequence[str]) -> dict[str, str]:
        remedies = [Remedy(self.variable, tuple(listed))] if self.variable else []
        return variables_for(remedies, lambda name: os.environ.get(name, ""))

    def lists(self, entries: Sequence[str]) -> bool:
        """Return whether the user or the script has put them all on the black list."""
        return {*os.environ.get(str(self.variable), "").split(","), *self.own_list}.issuperset(entries)

    def expect_pace_of(self, run: Run) -> None:
        self._patience = self.time_limit + _SLOWEST_DEVICE * run.longest_silence

    def notes_on(self, run: Run) -> Iterator[str]:
        """Say why the run did less than the script would."""
        if ending := run.ending or run.ending_of_ranks:
            yield f"What the script does later. Each run was ended {ending}."
        elif run.trouble and not run.failure:
            yield f"What one of the script's processes does later. On the CPU too, {run.trouble.detail}."
        if run.stopped:
            yield f"Writes that could not be diverted, and were stopped: {printable(', '.join(run.stopped))}."
        if self.sandbox.uses_copies:
            yield _WITHOUT_OVERLAY
        if self.sandbox.has_closed_shared_memory:
            yield "Whatever writes to /dev/shm, as a DataLoader's workers do. It was closed to spare your files."

    def devices_touched(self, run: Run, needs_one: bool = True) -> list[str]:
        """Raise unless the run has done something to examine."""
        touched = [name for name in run.devices if name != "cpu"]
        if run.records and needs_one and not touched:
            raise ScriptError(
                "the script never touches the device: it ran on the CPU alone. To examine that, give --device cpu"
            )
        if not run.records:
            why = "it called no layer, predictor or executor that the CPU can run, and read no tensor"
            raise self.error(f"the script produces nothing to compare: {why}", run)
        return touched

    def raise_if_failed(self, run: Run, what_failed: str) -> None:
        if run.ending == ONE_RANK:
            raise ScriptError(ONE_RANK)
        if run.failure:
            hint = ". Raise --time-limit if it needs longer" if run.failure.status == HANG else ""
            raise self.error(f"{what_failed}: {run.failure.detail}{hint}", run)

    def error(self, message: str, run: Run) -> ScriptError:
        return ScriptError("\nNot compared: ".join([message + run.output, *self.notes_on(run)]))


def checked_words(words: Sequence[object]) -> list[str]:
    texts = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    if texts in ([], ["-m"]):
        raise ScriptError("name a script, or a module after -m")
    if has_several_ranks():
        raise ScriptError(
            "start the doctor once, around the launcher: normdispatch doctor -m paddle.distributed.launch ..."
        )
    if texts[0] != "-m" and not os.path.exists(texts[0]):
        hint = "; leave out `python`" if os.path.basename(texts[0]).startswith("python") else ""
        raise ScriptError(f"there is no script {printable(texts[0])}{hint}")
    return texts
