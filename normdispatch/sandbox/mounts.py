"""Gives this process its own view of the files: read-only, and then with overlays that take the writes."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import psutil

from normdispatch.sandbox.libc import call
from normdispatch.sandbox.paths import SHARED_MEMORY, below, is_kernels, is_writable

_NEW_MOUNTS, _NEW_IPC, _NEW_USER = 0x20000, 0x8000000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
# These are nosuid, nodev and noexec. A remount must repeat them, and statvfs gives them in the same bits.
_KEPT_FLAGS = 0xE


def make_read_only(writable: Sequence[Path]) -> None:
    """Make every file read-only, except those under `writable`."""
    _enter_namespace()
    _protect(_mount_points(), writable)


def overlay(tree: Path, writable: Sequence[Path], needed: Sequence[Path], in_memory: bool) -> None:
    """Send a write to /a/b to `tree`/a/b. It raises unless all `needed` folders get an overlay.

    The tree's parent is the scratch folder, in which only the files `writable` can be written.
    `in_memory` is for a scratch folder that cannot hold an overlay's files, as one in a container's image cannot.
    """
    strangers = _strangers_in(Path.cwd())
    options = ",userxattr" if _enter_namespace() else ""
    if options and strangers:
        raise OSError(f"in a user namespace, an overlay cannot copy {strangers[0]}, of another user or group")
    scratch, points = tree.parent, _mount_points()
    split = {parent for point in points for parent in point.parents}
    folders = [it for top in (Path("/"), SHARED_MEMORY) for it in _whole_folders(top, split) if is_writable(it)]
    _protect(points, [scratch])
    if in_memory:
        call("mount", "tmpfs", str(tree), "tmpfs", 0, None)
    _make_upper_folders(tree, [*folders, *needed])

    # An overlay would hide the scratch folder, and cut a socket off from its server.
    uncovered = {path: _handle(path) for path in (scratch, *writable, *_sockets())}
    handle_of_tree = Path(_handle(tree))
    for index, folder in enumerate(folders):
        # The tree's own /proc is free, since the real one gets no overlay.
        (work := handle_of_tree / "proc" / str(index)).mkdir(parents=True)
        _mount_overlay(folder, below(handle_of_tree, folder), work, options)
    for path, handle in uncovered.items():
        with contextlib.suppress(FileNotFoundError):
            call("mount", handle, str(path), None, _BIND | _RECURSIVE, None)
    _make_mount_read_only(scratch)
    if missed := [it for it in needed if not is_writable(it)]:
        raise OSError(f"no overlay can cover {missed[0]}")


def _enter_namespace() -> bool:
    """Return whether that took a user namespace, as it does for anyone but a machine's root."""
    user, group, is_unprivileged = os.geteuid(), os.getegid(), False
    try:
        call("unshare", _NEW_MOUNTS | _NEW_IPC)
    except PermissionError:
        call("unshare", _NEW_USER | _NEW_MOUNTS | _NEW_IPC)
        is_unprivileged = True
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    return is_unprivileged


def _mount_points() -> set[Path]:
    """Looking at an automounter's folder would start a mount, which this namespace can never receive."""
    return {Path(it.mountpoint) for it in psutil.disk_partitions(all=True) if it.fstype != "autofs"} | {Path("/")}


def _protect(points: Collection[Path], writable: Sequence[Path]) -> None:
    # A mount of its own lets a folder differ from the one that holds it.
    for path in {*writable, *filter(Path.is_dir, [SHARED_MEMORY])}:
        call("mount", str(path), str(path), None, _BIND | _RECURSIVE, None)
    for point in sorted({*points, SHARED_MEMORY} - {*writable}):
        if is_writable(point) and not is_kernels(point):
            _make_mount_read_only(point)


def _make_mount_read_only(point: Path) -> None:
    call("mount", None, str(point), None, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(point).f_flag & _KEPT_FLAGS, None)


def _strangers_in(folder: Path) -> list[Path]:
    """Return what this user may write, but shares with another, as in a team's project."""
    owners = {it: (it.stat().st_uid, it.stat().st_gid) for it in folder.glob("*") if os.access(it, os.W_OK)}
    return [it for it, owner in owners.items() if owner != (os.geteuid(), os.getegid()) and not it.is_symlink()]


def _whole_folders(folder: Path, split: Collection[Path]) -> Iterator[Path]:
    """Yield the largest folders that hold no mount, since an overlay cannot show one."""
    if is_kernels(folder) or folder.is_symlink():
        return
    if folder not in split:
        yield folder
        return
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from _whole_folders(Path(entry), split)


def _make_upper_folders(tree: Path, folders: Sequence[Path]) -> None:
    """In a user namespace an overlay cannot make these itself, if they belong to another user."""
    for folder in sorted({it for path in folders for it in (path, *path.parents)}):
        below(tree, folder).mkdir(exist_ok=True)
        with contextlib.suppress(OSError):
            shutil.copymode(folder, below(tree, folder))
            os.chown(below(tree, folder), folder.stat().st_uid, folder.stat().st_gid)


def _mount_overlay(folder: Path, upper: Path, work: Path, options: str) -> None:
    """A folder that takes none stays read-only. Linux 5.10 brought `volatile`, which spares a flush of the disk."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        layers = f"lowerdir={_handle(folder, stack)},upperdir={_handle(upper, stack)},workdir={work}{options}"
        try:
            call("mount", "overlay", str(folder), "overlay", 0, f"{layers},volatile")
        except OSError:
            call("mount", "overlay", str(folder), "overlay", 0, layers)


def _handle(path: Path, stack: contextlib.ExitStack | None = None) -> str:
    """Return a name that needs no quoting, and that a later mount does not cover. It lasts until `exec`."""
    descriptor = os.open(path, os.O_PATH)
    if stack:
        stack.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"


def _sockets() -> set[Path]:
    with contextlib.suppress(OSError):
        names = (line.split(maxsplit=7)[-1] for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines())
        return {Path(name) for name in names if name.startswith("/") and os.access(name, os.W_OK)}
    return set()
