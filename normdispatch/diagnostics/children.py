"""Running functions in child processes, so that a crash or a hang costs one job and no more."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from normdispatch.errors import printable

CRASH, HANG, ERROR = "crash", "hang", "error"
DEFAULT_TIME_LIMIT = 30.0

_WORKER = os.path.join(os.path.dirname(__file__), "worker.py")
_SECONDS_TO_START = 180.0  # A vendor's runtime can take a minute.
_SECONDS_TO_EXIT = 5.0
_MOST_CHILDREN = 2  # Each may claim much of a device's memory.


class StartError(RuntimeError):
    """A child could not import Paddle and normdispatch, or load the plugins."""


class Job(NamedTuple):
    """A call of "module:function" with keywords. These and the result travel as JSON."""

    function: str
    arguments: Mapping[str, Any]


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None  # CRASH, HANG, or ERROR for an exception that the function let through
    detail: str = ""
    notes: tuple[Any, ...] = ()  # what the function told `worker.note`, which outlives a crash


@dataclass(frozen=True)
class Children:
    """How children are started. Each `run` starts new ones."""

    environment: Mapping[str, str] = field(default_factory=dict)  # These are added to this process's variables.
    imports: Sequence[str] = ()  # plugins that are not installed
    time_limit: float = DEFAULT_TIME_LIMIT  # It applies to one job, and each note renews it.
    on_start: Callable[[str, int], None] = lambda title, jobs: None
    on_done: Callable[[], None] = lambda: None
    fatal_plugins: dict[str, str] = field(default_factory=dict)  # Each plugin that killed a child, with the cause.

    def with_environment(self, variables: Mapping[str, str]) -> Children:
        return replace(self, environment={**self.environment, **variables})

    def run(self, title: str, jobs: Sequence[Job], most_children: int = _MOST_CHILDREN) -> list[Outcome]:
        """Return an outcome for each job, in order. `title` labels the progress bar."""
        self.on_start(title, len(jobs))
        pool = _Pool(self, jobs)
        threads = [threading.Thread(target=pool.serve, daemon=True) for _ in range(min(most_children, len(jobs)))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        finally:
            pool.stop()
        if pool.error is not None:
            raise pool.error
        return pool.outcomes


def exit_cause(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"


def output_tail(output: IO[bytes], count: int = 12) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - 4000, 0))
    lines = [line for line in output.read().decode(errors="replace").splitlines() if line.strip()]
    return "".join([". Its last output:" if lines else "", *(f"\n  {printable(line)}" for line in lines[-count:])])


class _Pool:
    def __init__(self, children: Children, jobs: Sequence[Job]) -> None:
        self._children, self._waiting = children, collections.deque(enumerate(jobs))
        self._started: list[_Child] = []
        self.outcomes = [Outcome()] * len(jobs)
        self.error: Exception | None = None

    def serve(self) -> None:
        try:
            while self._waiting:
                self._started.append(child := _Child(self._children))
                with contextlib.closing(child):
                    self._feed(child)
        except Exception as error:
            self.error = self.error or error
            self._waiting.clear()

    def _feed(self, child: _Child) -> None:
        """Give the child jobs until they run out, or until it may have been damaged."""
        if not child.wait_until_ready():
            return
        is_fresh = True
        while True:
            try:
                index, job = self._waiting.popleft()
            except IndexError:
                return
            outcome, must_retire = child.run(job)
            if outcome.failure == CRASH and not is_fresh and not outcome.notes:
                self._waiting.appendleft((index, job))  # It never began, so the previous job did the damage.
                return
            self.outcomes[index], is_fresh = outcome, False
            self._children.on_done()
            if must_retire:
                return

    def stop(self) -> None:
        self._waiting.clear()
        for child in self._started:
            child.kill()


class _Child:
    def __init__(self, children: Children) -> None:
        self._time_limit, self._fatal_plugins = children.time_limit, children.fatal_plugins
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        setup = {
            "path": [os.path.abspath(entry) for entry in sys.path],
            "imports": list(children.imports),
            "fatal_plugins": dict(children.fatal_plugins),
        }
        self._process = subprocess.Popen(
            [sys.executable, _WORKER, json.dumps(setup)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env={**os.environ, **children.environment},
        )
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # A line may have been printed by a sitecustomize, or cut short by a crash.
                with contextlib.suppress(ValueError, TypeError):
                    kind, content = json.loads(line)
                    self._messages.put((kind, content))
        self._messages.put((CRASH, None))

    def _receive(self, seconds: float) -> tuple[str, Any]:
        try:
            kind, content = self._messages.get(timeout=seconds)
        except queue.Empty:
            self.kill()
            return HANG, f"did not finish in {seconds:g} s"
        return kind, self._exit_cause() if kind == CRASH else content

    def wait_until_ready(self) -> bool:
        """Return False if a plugin killed the child. The next child will skip that plugin."""
        stage = "note", "starting Python"
        while (message := self._receive(max(_SECONDS_TO_START, self._time_limit)))[0] in ("note", "plugin"):
            stage = message
        kind, detail = message
        if kind == ERROR:
            raise StartError(printable(detail))
        if kind != "ready" and stage[0] == "note":
            raise StartError(f"a child process {detail} while {printable(stage[1])}{output_tail(self._stderr)}")
        if kind != "ready":
            self._fatal_plugins[stage[1]] = detail
        return kind == "ready"

    def run(self, job: Job) -> tuple[Outcome, bool]:
        """Return the outcome, and whether this child must take no further job."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # The listener reports a child that has died.
            self._process.stdin.write(json.dumps([job.function, dict(job.arguments)]).encode() + b"\n")
            self._process.stdin.flush()
        notes = []
        while (message := self._receive(self._time_limit))[0] == "note":
            notes.append(message[1])
        kind, content = message
        if kind in ("result", "last result"):
            return Outcome(content, notes=tuple(notes)), kind == "last result"
        return Outcome(None, kind, content, tuple(notes)), kind != ERROR

    def _exit_cause(self) -> str:
        try:
            code = self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self.kill()
            return "stopped answering"
        return exit_cause(code)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        assert self._process.stdin is not None
        try:
            self._process.stdin.close()
            self._process.wait(_SECONDS_TO_EXIT)
        except (OSError, subprocess.TimeoutExpired):
            self.kill()
        self._stderr.close()
