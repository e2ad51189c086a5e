"""What a Python does in the sandbox so that fewer of its writes fail. No file's safety depends on it."""

from __future__ import annotations

import errno
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from normdispatch.sandbox.copies import copy_path, open_subfolders
from normdispatch.sandbox.paths import SHARED_MEMORY, is_kernels, is_writable, real

# These audit events change what their first argument leads to. The others change the folders of some arguments.
_CHANGES_CONTENT = {"open", "os.truncate", "os.rmdir", "os.chdir", "shutil.rmtree", "sqlite3.connect"}
_CHANGES_ENTRY = {"os.remove": (0,), "os.mkdir": (0,), "os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)}
_MAKES = {"open", "os.mkdir", "os.rename", "os.link", "os.symlink", "sqlite3.connect"}

# This is the tree of copies, if there is one, and the real paths that can be written.
Layout = tuple[str | None, Sequence[str]]


def assist(layout: Layout, on_stopped: Callable[[str], None], on_made: Callable[[str], None]) -> None:
    """`on_stopped` gets each path to which a write will fail, and `on_made` each new one in the real shared memory."""
    tree, writable = layout
    thread = threading.local()

    def is_diverted(place: Path) -> bool:
        if tree is None:
            return is_writable(next(it for it in (place, *place.parents) if os.path.exists(it)))
        return is_kernels(place) or any(map(place.is_relative_to, writable))

    def prepare(event: str, path: Path, is_emptied: bool) -> None:
        if "__pycache__" in path.parts or (event == "os.mkdir" and os.path.lexists(path)):
            return
        if event == "os.scandir":
            if tree is not None and real(path).is_relative_to(tree):
                open_subfolders(Path(tree), real(path))
            return
        changed = path if event in _CHANGES_CONTENT else path.parent
        if tree is not None and path.is_relative_to(tree) and not is_diverted(real(changed)):
            copy_path(Path(tree), real(changed), with_content=not is_emptied)
        if event != "os.chdir" and not is_diverted(real(changed)):
            on_stopped(str(real(changed) if changed == path else real(changed) / path.name))
        elif tree is not None and event in _MAKES and real(path).parent == SHARED_MEMORY and not os.path.lexists(path):
            on_made(str(real(path)))

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        places = (0,) if event in _CHANGES_CONTENT or event == "os.scandir" else _CHANGES_ENTRY.get(event)
        flags = arguments[2] if event == "open" else os.O_WRONLY
        if places and flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and not getattr(thread, "is_busy", False):
            thread.is_busy = True
            try:
                for path in (arguments[it] for it in places if not isinstance(arguments[it], int)):
                    prepare(event, Path(os.fsdecode(path or ".")).absolute(), bool(flags & os.O_TRUNC))
            except (OSError, ValueError):
                pass  # The call itself will raise the error that the script expects.
            finally:
                thread.is_busy = False

    sys.addaudithook(on_event)
    os.rename, os.replace = _Move(os.rename), _Move(os.replace)
    if sys.version_info < (3, 11):  # Its pathlib took the originals when it was imported.
        Path._accessor.rename, Path._accessor.replace = os.rename, os.replace  # type: ignore[attr-defined]


class _Move:
    """An overlay renames no folder that it found there, and no file into another overlay.

    This is no function, since a class that holds `os.rename` would make a method of one.
    """

    def __init__(self, rename: Callable[..., None]) -> None:
        functools.update_wrapper(self, rename)
        self._rename = rename

    def __call__(self, src: Any, dst: Any, **folders: Any) -> None:
        try:
            self._rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or any(folders.values()):
                raise
            beside = f"{os.path.normpath(os.fsdecode(dst))}.moving-{os.getpid()}"
            if os.path.isdir(src) and not os.path.islink(src):
                self._rename(shutil.copytree(src, beside, symlinks=True), dst)
                shutil.rmtree(src)
            else:
                self._rename(shutil.copy2(src, beside, follow_symlinks=False), dst)
                os.remove(src)
