"""Each cause gives one warning, and every occurrence goes to the log."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Hashable
from types import FrameType

from normdispatch.errors import DispatchWarning

logger = logging.getLogger("normdispatch")

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_warned: dict[Hashable, object] = {}


def warn_once(cause: Hashable, message: str, error: BaseException | None = None) -> None:
    logger.debug("%s", message, exc_info=error)  # Importing Paddle can turn INFO on for everyone.
    claim = object()
    if _warned.setdefault(cause, claim) is claim:  # This is atomic, so two threads cannot both warn.
        warnings.warn(f"normdispatch: {message}", DispatchWarning, stacklevel=_depth_of_caller())


def forget_warnings() -> None:
    _warned.clear()


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame is not None and frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, depth = frame.f_back, depth + 1
    return depth
