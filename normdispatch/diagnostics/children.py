"""Running functions in child processes, so that a crash or a hang costs one job and no more.

Starting Paddle takes seconds, so a child serves until it fails or the variables change. Forking would be quicker, but
importing Paddle starts a plug-in's runtime, and such a runtime does not survive a fork.
"""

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

from normdispatch.errors import printable

CRASH, HANG, ERROR = "crash", "hang", "error"
DEFAULT_TIME_LIMIT = 30.0

_WORKER = os.path.join(os.path.dirname(__file__), "worker.py")
_OPEN = "normdispatch.diagnostics.probes.survey:open_devices"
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


@dataclass
class _Kept:
    """What one run hands to the next."""

    idle: list[_Child] = field(default_factory=list)
    is_exclusive: bool = False  # A child could not start, or open a device, beside another.

    def close(self, except_with: Mapping[str, str] | None = None) -> None:
        for child in [child for child in self.idle if child.environment != except_with]:
            self.idle.remove(child)
            child.close()


@dataclass(frozen=True)
class Children:
    """How children are started. Outside `reused`, each `run` starts new ones."""

    environment: Mapping[str, str] = field(default_factory=dict)  # These are added to this process's variables.
    imports: Sequence[str] = ()  # plugins that are not installed
    time_limit: float = DEFAULT_TIME_LIMIT  # It applies to one job, and each note renews it.
    on_start: Callable[[str, int], None] = lambda title, jobs: None
    on_done: Callable[[], None] = lambda: None
    fatal_plugins: dict[str, str] = field(default_factory=dict)  # Each plugin that killed a child, with the cause.
    devices: Sequence[str] = ()  # A child opens these before it works beside another.
    kept: _Kept | None = None

    def with_environment(self, variables: Mapping[str, str]) -> Children:
        return replace(self, environment={**self.environment, **variables})

    def with_devices(self, devices: Sequence[str]) -> Children:
        return replace(self, devices=tuple(devices))

    @contextlib.contextmanager
    def reused(self) -> Iterator[Children]:
        """Within it, a run takes over the children of the one before, if their variables are the same."""
        with contextlib.closing(_Kept()) as kept:
            yield replace(self, kept=kept)

    def run(self, title: str, jobs: Sequence[Job], most_children: int = _MOST_CHILDREN) -> list[Outcome]:
        """Return an outcome for each job, in order. `title` labels the progress bar."""
        if self.kept is None:
            with self.reused() as children:
                return children.run(title, jobs, most_children)
        self.on_start(title, len(jobs))
        self.kept.close(except_with=self.environment)
        pool = _Pool(self, self.kept, jobs)
        if (count := min(most_children, len(jobs))) > 1 and not self.kept.is_exclusive:
            pool.serve_side_by_side(count)
        pool.serve_alone()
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
    """A card in exclusive mode admits one process, and a job in a second one would blame the refusal on a kernel.

    So a child that has company takes no job until it has opened the devices. If it cannot, it leaves the jobs to the
    other, and from then on there is one child at a time.
    """

    def __init__(self, children: Children, kept: _Kept, jobs: Sequence[Job]) -> None:
        self._children, self._kept, self._waiting = children, kept, collections.deque(enumerate(jobs))
        self._busy: set[_Child] = set()
        self._error: Exception | None = None
        self.outcomes = [Outcome()] * len(jobs)

    def serve_alone(self) -> None:
        while self._waiting:
            with self._child() as child:
                if fatal_plugin := child.wait_until_ready():
                    self._children.fatal_plugins.update(fatal_plugin)  # The next child will skip it.
                else:
                    self._feed(child)

    def serve_side_by_side(self, count: int) -> None:
        threads = [threading.Thread(target=self._serve_in_company, daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException:
            self._waiting.clear()
            for child in list(self._busy):
                child.kill()
            raise
        if self._error is not None:
            raise self._error

    def _serve_in_company(self) -> None:
        try:
            while self._waiting and not self._kept.is_exclusive:
                with self._child() as child:
                    if child.opens(self._children.devices):
                        self._feed(child)
                    else:
                        self._kept.is_exclusive = True
        except Exception as error:
            self._error = self._error or error
            self._waiting.clear()

    @contextlib.contextmanager
    def _child(self) -> Iterator[_Child]:
        try:
            child = self._kept.idle.pop()
        except IndexError:
            child = _Child(self._children)
        self._busy.add(child)
        try:
            yield child
        except BaseException:
            child.kill()
            raise
        finally:
            self._busy.remove(child)
            if child.is_sound:
                self._kept.idle.append(child)
            else:
                child.close()

    def _feed(self, child: _Child) -> None:
        """Give the child jobs until they run out, or until it may have been damaged."""
        while child.is_sound:
            try:
                index, job = self._waiting.popleft()
            except IndexError:
                return
            outcome = child.run(job)
            if outcome.failure == CRASH and child.has_worked and not outcome.notes:
                self._waiting.appendleft((index, job))  # It never began, so the previous job did the damage.
                return
            self.outcomes[index], child.has_worked = outcome, True
            self._children.on_done()


class _Child:
    def __init__(self, children: Children) -> None:
        self.environment = children.environment
        self.is_sound = False  # It has started, and nothing may have damaged it since.
        self.has_worked = False
        self._time_limit = children.time_limit
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        setup = {
            "path": [os.path.abspath(entry) for entry in sys.path],
            "imports": list(children.imports),
            "fatal_plugins": dict(children.fatal_plugins),
        }
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._start_and_listen, args=(json.dumps(setup), started), daemon=True).start()
        self._process = started.result()

    def _start_and_listen(self, setup: str, started: Future[subprocess.Popen[bytes]]) -> None:
        """Linux kills a bound child when the thread that started it ends, so this one lasts as long as the child."""
        try:
            process = subprocess.Popen(
                [sys.executable, _WORKER, setup],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env={**os.environ, **self.environment},
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        assert process.stdout is not None
        with process.stdout as lines:
            for line in lines:
                # A line may have been printed by a sitecustomize, or cut short by a crash.
                with contextlib.suppress(ValueError, TypeError):
                    kind, content = json.loads(line)
                    self._messages.put((kind, content))
        self._messages.put((CRASH, None))
        process.wait()

    def _receive(self, seconds: float) -> tuple[str, Any]:
        try:
            kind, content = self._messages.get(timeout=seconds)
        except queue.Empty:
            self.kill()
            return HANG, f"did not finish in {seconds:g} s"
        return kind, self._exit_cause() if kind == CRASH else content

    def wait_until_ready(self) -> dict[str, str]:
        """Return the plugin that killed the child, with the cause, or nothing if it is ready."""
        if self.is_sound:
            return {}
        stage = "note", "starting Python"
        while (message := self._receive(max(_SECONDS_TO_START, self._time_limit)))[0] in ("note", "plugin"):
            stage = message
        kind, detail = message
        if kind == ERROR:
            raise StartError(printable(detail))
        if kind != "ready" and stage[0] == "note":
            raise StartError(f"a child process {detail} while {printable(stage[1])}{output_tail(self._stderr)}")
        self.is_sound = kind == "ready"
        return {} if self.is_sound else {stage[1]: detail}

    def opens(self, devices: Sequence[str]) -> bool:
        """Return whether the child starts and can use these devices. It then holds them until it ends."""
        with contextlib.suppress(StartError):
            self.wait_until_ready()
        if self.is_sound and devices:
            self.is_sound = self.run(Job(_OPEN, {"devices": list(devices)})).value is True
        return self.is_sound

    def run(self, job: Job) -> Outcome:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # The listener reports a child that has died.
            self._process.stdin.write(json.dumps([job.function, dict(job.arguments)]).encode() + b"\n")
            self._process.stdin.flush()
        notes = []
        while (message := self._receive(self._time_limit))[0] == "note":
            notes.append(message[1])
        kind, content = message
        self.is_sound = kind in ("result", ERROR)
        if kind in ("result", "last result"):
            return Outcome(content, notes=tuple(notes))
        return Outcome(None, kind, content, tuple(notes))

    def _exit_cause(self) -> str:
        try:
            code = self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self.kill()
            return "stopped answering"
        return exit_cause(code)

    def kill(self) -> None:
        self.is_sound = False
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
