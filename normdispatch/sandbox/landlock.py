"""Stops writes without a namespace or any privilege, as is needed in most containers. It takes Linux 5.13."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from normdispatch.sandbox.libc import call
from normdispatch.sandbox.paths import KERNEL_FOLDERS, SHARED_MEMORY

# These numbers are the same on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE, _REMOVE_OR_MAKE, _MOVE, _TRUNCATE = 0x2, 0x1FF0, 0x2000, 0x4000

_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000
_UNEQUAL, _EQUAL, _MASKED_EQUAL = 1, 4, 7
_METADATA_CALLS = """chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat setxattr
    fsetxattr lsetxattr removexattr fremovexattr lremovexattr""".split()  # noqa: SIM905


def version() -> int:
    return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(writable: Sequence[Path], known_version: int) -> None:
    """From now on, this process and its children can write only under `writable`, and to devices."""
    rights = _WRITE | _REMOVE_OR_MAKE | _MOVE * (known_version >= 2) | _TRUNCATE * (known_version >= 3)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for path, is_folder in {**dict.fromkeys(_devices(), False), **{it: it.is_dir() for it in writable}}.items():
        its_rights = rights if is_folder else rights & (_WRITE | _TRUNCATE)
        descriptor = os.open(path, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", its_rights, descriptor), 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _filter_what_landlock_misses(sees_truncation=bool(rights & _TRUNCATE))
    call("syscall", _RESTRICT_SELF, ruleset, 0)


def _devices() -> Iterator[Path]:
    """A rule covers all that is below it, so /dev is taken entry by entry, to leave shared memory out."""
    for folder in filter(Path.is_dir, KERNEL_FOLDERS):
        for path in folder.iterdir() if folder == SHARED_MEMORY.parent else [folder]:
            if path != SHARED_MEMORY and stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFCHR, stat.S_IFDIR):
                yield path


def _filter_what_landlock_misses(sees_truncation: bool) -> None:
    """It never sees a change of a file's mode, owner or time, and before Linux 6.2 it does not see truncation."""
    try:
        seccomp = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        if sees_truncation:
            return
        raise
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))

    def answer(name: str, error: int, *conditions: tuple[int, int, int, int]) -> None:
        """A condition is an argument's place, a comparison and its two operands."""
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        packed = b"".join(struct.pack("=IIQQ", *it) for it in conditions)
        # A negative number is a call that this processor or this libseccomp does not have.
        if number >= 0 and seccomp.seccomp_rule_add_array(context, _FAIL_WITH | error, number, len(conditions), packed):
            raise OSError(f"seccomp cannot filter {name}")

    # These report success, because every copy of a file makes them. A touch must fail, or Python makes no new file.
    for name in _METADATA_CALLS:
        answer(name, 0)
    answer("utimensat", 0, (2, _UNEQUAL, 0, 0))
    answer("utimensat", errno.EACCES, (1, _UNEQUAL, 0, 0), (2, _EQUAL, 0, 0))
    if not sees_truncation:
        answer("truncate", errno.EACCES)
        answer("openat2", errno.ENOSYS)
        # Linux empties a file that is opened only for reading, too.
        for name, place in {"open": 1, "openat": 2}.items():
            answer(name, errno.EACCES, (place, _MASKED_EQUAL, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC))
    if seccomp.seccomp_load(context):
        raise OSError("seccomp cannot load its filter")
