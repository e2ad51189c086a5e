"""Gives every run of a script the input that was piped to the doctor."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Iterator
from typing import IO

_CHUNK, _MILLISECONDS_BETWEEN_LOOKS = 2**16, 50


@contextlib.contextmanager
def feeding(pipe: IO[bytes], seen: IO[bytes]) -> Iterator[None]:
    """`seen` is a file that keeps what earlier runs were given.

    More is read only as the script takes it, since the input may be endless, or may never come. A terminal gives none.
    """
    has_ended = threading.Event()

    def wait_for(descriptor: int, event: int) -> None:
        (poll := select.poll()).register(descriptor, event)
        while not poll.poll(_MILLISECONDS_BETWEEN_LOOKS):
            if has_ended.is_set():
                raise BrokenPipeError

    def feed() -> None:
        position = 0
        with contextlib.suppress(OSError), pipe:
            os.set_blocking(pipe.fileno(), False)
            while not os.isatty(0):
                wait_for(pipe.fileno(), select.POLLOUT)
                if chunk := os.pread(seen.fileno(), _CHUNK, position):
                    position += os.write(pipe.fileno(), chunk)
                    continue
                wait_for(0, select.POLLIN)
                if not os.pwrite(seen.fileno(), os.read(0, _CHUNK), position):
                    return

    (feeder := threading.Thread(target=feed, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        feeder.join()
