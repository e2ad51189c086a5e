"""Running functions in child processes, so that a crash or a hang costs one job and no more.

Starting Paddle takes seconds, so a worker serves until it fails or the variables change. Forking would be quicker, but
importing Paddle starts a plug-in's runtime, and such a runtime does not survive a fork.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from normdispatch.diagnostics import DEFAULT_TIME_LIMIT
from normdispatch.diagnostics.channel import EXIT
from normdispatch.diagnostics.process import Message, Process, exit_cause
from normdispatch.errors import printable
from normdispatch.launch import python_calling
from normdispatch.testing.findings import CRASH, HANG, RAISES

CHILD = "normdispatch.diagnostics.child"
SECONDS_TO_START = 180.0  # A vendor's runtime can take a minute.


class StartError(RuntimeError):
    """A child could not import Paddle and normdispatch, or load the plugins."""


class Job(NamedTuple):
    function: str  # "module:function"
    arguments: Sequence[Any] = ()


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None  # CRASH, HANG, or RAISES for an exception that the function let through
    detail: str = ""
    notes: tuple[Any, ...] = ()  # what the function told `worker.note`, which outlives a crash


@dataclass
class _Pool:
    idle: list[_Worker] = field(default_factory=list)
    busy: set[_Worker] = field(default_factory=set)
    fatal_plugins: dict[str, str] = field(default_factory=dict)  # Each plugin that killed a worker, with the cause.
    is_exclusive: bool = False  # A worker could not start, or open a device, beside another.


@dataclass(frozen=True)
class Workers:
    """How workers are started. They are kept for later jobs until the `with` block ends, and copies share them."""

    environment: Mapping[str, str] = field(default_factory=dict)  # These are added to this process's variables.
    imports: Sequence[str] = ()  # plugins that are not installed
    time_limit: float = DEFAULT_TIME_LIMIT  # It applies to one job, and each note renews it.
    on_progress: Callable[[str, int, int], None] = lambda title, done, total: None
    devices: Sequence[str] = ()  # A worker opens these before it works beside another.
    pool: _Pool = field(default_factory=_Pool)

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *exception: object) -> None:
        while self.pool.idle:
            self.pool.idle.pop().close()

    def with_environment(self, variables: Mapping[str, str]) -> Workers:
        return replace(self, environment={**self.environment, **variables})

    def value_of(self, variable: str) -> str:
        return self.environment.get(variable, os.environ.get(variable, ""))

    def run(self, title: str, jobs: Sequence[Job], alone: bool = False) -> list[Outcome]:
        """Return an outcome for each job, in order. At most two workers run, since each may claim much memory."""
        if any(worker.environment != self.environment for worker in self.pool.idle):
            self.__exit__()
        waiting, outcomes = collections.deque(enumerate(jobs)), {}

        def on_outcome(index: int, outcome: Outcome) -> None:
            outcomes[index] = outcome
            self.on_progress(title, len(outcomes), len(jobs))

        self.on_progress(title, 0, len(jobs))
        if len(jobs) > 1 and not alone:
            with ThreadPoolExecutor() as threads:
                try:
                    list(threads.map(lambda _: self._serve(waiting, on_outcome, in_company=True), range(2)))
                except BaseException:
                    waiting.clear()
                    for worker in list(self.pool.busy):
                        worker.end()
                    raise
        self._serve(waiting, on_outcome, in_company=False)
        return [outcomes[index] for index in range(len(jobs))]

    def _serve(
        self, waiting: collections.deque[tuple[int, Job]], on_outcome: Callable[[int, Outcome], None], in_company: bool
    ) -> None:
        """A card in exclusive mode admits one process, and a job in a second one would blame the refusal on a kernel.

        So a worker that has company takes no job until it has opened the devices. If it cannot, it leaves the jobs to
        the other, and from then on there is one worker at a time.
        """
        pool = self.pool
        while waiting and not (in_company and pool.is_exclusive):
            try:
                worker = pool.idle.pop()
            except IndexError:
                worker = _Worker(self)
            pool.busy.add(worker)
            try:
                if not in_company:
                    pool.fatal_plugins |= worker.start()  # The next worker will skip it.
                elif not worker.opens(self.devices):
                    pool.is_exclusive = True
                worker.serve(waiting, on_outcome)
            finally:
                pool.busy.remove(worker)
                (pool.idle.append if worker.is_sound else _Worker.close)(worker)


class _Worker(Process):
    def __init__(self, workers: Workers) -> None:
        super().__init__(python_calling(f"{CHILD}.worker:serve", isolated=False), {**os.environ, **workers.environment})
        self.environment, self._time_limit = workers.environment, workers.time_limit
        self.is_sound = False  # It has started, it is waiting, and nothing may have damaged it.
        self._has_worked = False
        self._send((list(workers.imports), dict(workers.pool.fatal_plugins)))

    def start(self) -> dict[str, str]:
        """Wait until it is ready. Return the plugin that killed it, with the cause, if one did."""
        if self.is_sound:
            return {}
        stage = Message("note", "starting Python")
        while (message := self._receive(max(SECONDS_TO_START, self._time_limit))).kind in ("note", "plugin"):
            stage = message
        if message.kind == RAISES:
            raise StartError(message.content)
        self.is_sound = message.kind == "ready"
        if not self.is_sound and stage.kind == "note":
            raise StartError(f"a child process {message.content} while {printable(stage.content)}{self.output_tail()}")
        return {} if self.is_sound else {stage.content: message.content}

    def opens(self, devices: Sequence[str]) -> bool:
        """Return whether it starts and can use these devices. It then holds them until it ends."""
        with contextlib.suppress(StartError):
            self.start()
        if self.is_sound and devices:
            self.is_sound = self._run(Job(f"{CHILD}.jobs:open_devices", [devices])).value is True
        return self.is_sound

    def serve(self, waiting: collections.deque[tuple[int, Job]], on_outcome: Callable[[int, Outcome], None]) -> None:
        """Take jobs until they run out, or until one may have done damage."""
        while self.is_sound:
            try:
                index, job = waiting.popleft()
            except IndexError:
                return
            outcome = self._run(job)
            if outcome.failure == CRASH and self._has_worked and not outcome.notes:
                waiting.appendleft((index, job))  # It never began, so the previous job did the damage.
            else:
                on_outcome(index, outcome)
            self._has_worked = True

    def _run(self, job: Job) -> Outcome:
        self.is_sound, notes = False, []
        self._send(tuple(job))
        while (message := self._receive(self._time_limit)).kind == "note":
            notes.append(message.content)
        self.is_sound = message.kind in ("result", RAISES)
        if message.kind in ("result", "last result"):
            return Outcome(message.content, notes=tuple(notes))
        return Outcome(None, message.kind, message.content, tuple(notes))

    def _send(self, value: object) -> None:
        with contextlib.suppress(OSError):  # The next message says that it has died.
            self.stdin.write(pickle.dumps(value))

    def _receive(self, seconds: float) -> Message:
        message = self.receive(seconds)
        if message.kind == HANG:
            return Message(HANG, f"did not finish in {seconds:g} s")
        return Message(CRASH, exit_cause(message.content)) if message.kind == EXIT else message
