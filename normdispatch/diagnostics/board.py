"""The file on which a watched run posts each kernel's call while it runs. table/native/watch.cpp writes it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

SLOTS, SLOT_BYTES = 256, 8192
_RUNNING, _CRASHED = b"r", b"!"


class Post(NamedTuple):
    pid: int
    number: int  # It tells one call from the next of the same kind.
    spelt_call: str

    @property
    def call(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.spelt_call))
        except ValueError:  # It was read while it was being written.
            return {"device": "cpu"}


class Board:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.write_bytes(bytes(SLOTS * SLOT_BYTES))

    def running(self, state: bytes = _RUNNING) -> list[Post]:
        content = self._path.read_bytes()
        slots = (content[start : start + SLOT_BYTES] for start in range(SLOT_BYTES, len(content), SLOT_BYTES))
        fields = [it.partition(b"\0")[0].split(b" ", 3)[1:] for it in slots if it.startswith(state)]
        return [Post(int(it[0]), int(it[1]), it[2].decode("ascii", "replace")) for it in fields if len(it) == 3]

    def fatal_call(self, has_hung: bool) -> Post | None:
        """A launcher kills the other ranks wherever they are, so a crash counts only if its own process marked it."""
        posts = [it for it in self.running(_RUNNING if has_hung else _CRASHED) if "name" in it.call]
        return min(posts, key=lambda it: it.call.get("device") == "cpu", default=None)
