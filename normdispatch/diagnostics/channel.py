"""Messages to the supervisor. They go through a file, which any process can reach and a crash leaves whole."""

from __future__ import annotations

import os
import pickle
import traceback

from normdispatch.errors import describe_exception

VARIABLE = "_NORMDISPATCH_CHANNEL"
EXIT = "exit"

_descriptor: int | None = None


def connect() -> None:
    global _descriptor
    _descriptor = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))


def send(kind: str, content: object = None) -> None:
    """One write keeps the messages of several senders apart. In a process that is no child, it does nothing."""
    if _descriptor is not None:
        os.write(_descriptor, pickle.dumps((kind, content, os.getpid())))


def send_error(error: BaseException) -> None:
    """Paddle may give the cause after a long stack, so all of the text goes along."""
    send("error", (describe_exception(error), "".join(traceback.format_exception(error))))
