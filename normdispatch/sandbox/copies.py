"""A writable stand-in for the file system, where no overlay can be mounted.

The tree's /a/b starts as a link to the real /a/b, through which the barrier lets nothing be written. A folder becomes
a real one, of such links, when something in it must change. A file then becomes a copy.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from pathlib import Path

from normdispatch.sandbox.paths import KERNEL_FOLDERS, below

# Each run pays for the copies that are made before it, so a data set or a checkpoint stays a link until it is written.
_LARGEST_FILE, _MOST_BYTES = 2**20, 2**27
_MOST_ENTRIES_OF_A_FOLDER, _MOST_ENTRIES = 2_000, 10_000


def start(tree: Path) -> None:
    _fill(tree, Path("/"))


def copy_path(tree: Path, path: Path, with_content: bool = True) -> None:
    """Make a real path writable in the tree. The folders above it come first."""
    for step in (*reversed(path.parents), path):
        stand_in = below(tree, step)
        if step in KERNEL_FOLDERS or (stand_in.is_symlink() and stand_in.readlink() != step):
            return
        # It may be unreadable, or another process of the script may be copying it too.
        with contextlib.suppress(OSError):
            if stand_in.is_symlink() and step.is_dir():
                _replace_folder(tree, step)
            elif stand_in.is_symlink() and step.is_file():
                _replace_file(tree, step, with_content)
        if stand_in.is_symlink():
            return


def open_subfolders(tree: Path, stand_in: Path) -> None:
    """A walk through the tree would pass over each folder that is still a link."""
    for entry in list(os.scandir(stand_in)):
        if entry.is_symlink() and entry.is_dir():
            copy_path(tree, "/" / Path(entry).relative_to(tree))


def copy_small_things(tree: Path, folder: Path) -> None:
    """Only Python announces a write, so what a C library or a shell may write has to be copied beforehand."""
    copy_path(tree, folder)
    if not folder.is_dir() or below(tree, folder).is_symlink():
        return
    entries_left, bytes_left = _MOST_ENTRIES, _MOST_BYTES
    with contextlib.suppress(OSError):
        # Files come first, and hidden folders last.
        for top in sorted(os.scandir(folder), key=lambda it: (it.is_dir(), it.name.startswith("."), it.name)):
            most = min(entries_left, _MOST_ENTRIES_OF_A_FOLDER)
            inside = Path(top).rglob("*") if top.is_dir(follow_symlinks=False) else ()
            paths = list(itertools.islice(itertools.chain([Path(top)], inside), most + 1))
            # A folder is copied whole or not at all, because os.walk passes over a link to a folder.
            if len(paths) > most or tree.is_relative_to(top):
                continue
            entries_left -= len(paths)
            for path in paths:
                size = path.lstat().st_size if path.is_file() else 0
                if size <= min(_LARGEST_FILE, bytes_left):
                    bytes_left -= size
                    copy_path(tree, path)


def _replace_folder(tree: Path, folder: Path) -> None:
    os.listdir(folder)  # The link stays if this fails.
    below(tree, folder).unlink()
    below(tree, folder).mkdir()
    _fill(tree, folder)


def _fill(tree: Path, folder: Path) -> None:
    """A link of the user's own is made to lead to its target's place in the tree."""
    for entry in os.scandir(folder):
        target = Path(entry)
        if entry.is_symlink():
            target = target.readlink()
            target = below(tree, target) if target.is_absolute() else target
        below(tree, Path(entry)).symlink_to(target)


def _replace_file(tree: Path, file: Path, with_content: bool) -> None:
    stand_in = below(tree, file)
    unfinished = stand_in.with_name(f".copy-{os.getpid()}")
    if with_content:
        shutil.copy2(file, unfinished)
    else:
        unfinished.touch()
    unfinished.replace(stand_in)
