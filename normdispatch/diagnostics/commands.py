"""Each command from end to end: with its progress shown, its signals heeded and its result ready to print."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from normdispatch.diagnostics.doctor import Examination
from normdispatch.diagnostics.findings import Fault
from normdispatch.diagnostics.render.doctor import entry_for
from normdispatch.diagnostics.render.results import Diagnosis
from normdispatch.diagnostics.render.terminal import announcing_runs, showing_progress
from normdispatch.diagnostics.reproducers import folder_to_save_in
from normdispatch.diagnostics.script import Script, checked_words
from normdispatch.diagnostics.workers import Workers
from normdispatch.sandbox.sandbox import open_sandbox

_WARNING = "The script will run several times. It cannot change your files, but anything else that it does is repeated."
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    """A signal came. Every child has ended since."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.so_far: Diagnosis | None = None


@contextlib.contextmanager
def heeding_signals() -> Iterator[None]:
    """A signal that would end this process raises Interrupted instead. Later ones cannot cut the clean-up short."""
    defaults = signal.SIG_DFL, signal.default_int_handler
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: it for number in _SIGNALS if is_main and (it := signal.getsignal(number)) in defaults}

    def interrupt(number: int, frame: object) -> None:
        for it in handlers:
            signal.signal(it, signal.SIG_IGN)
        raise Interrupted(number)

    try:
        for number in handlers:
            signal.signal(number, interrupt)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def open_workers(**options: Any) -> Iterator[Workers]:
    with showing_progress() as on_progress, Workers(on_progress=on_progress, **options) as workers:
        yield workers


def _announce(fault: Fault) -> None:
    label, text = entry_for(replace(fault, kernel=fault.registered_name))
    print(f"Found {label.text} {text}", file=sys.stderr, flush=True)


def examine(
    words: Sequence[object],
    device: str | None,
    steps: int,
    time_limit: float,
    save: str | os.PathLike[str] | None = None,
) -> Diagnosis:
    """`words` are what would follow `python`."""
    texts, folder = checked_words(words), folder_to_save_in(save)
    with open_sandbox() as sandbox, announcing_runs(_WARNING) as on_run:
        examination = Examination(Script(sandbox, texts, steps, time_limit, on_run), device, folder, _announce)
        try:
            return Diagnosis(**vars(examination.diagnose()))
        except Interrupted as interrupted:
            interrupted.so_far = Diagnosis(**vars(examination.so_far()))
            raise
