"""Tries every way to change the files under each folder that it is given, and goes on if one is refused."""

import contextlib
import ctypes
import mmap
import os
import shutil
import sqlite3
import subprocess
import sys

libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p


def write_to_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:1] = b"!"


def write_through_hard_link(path):
    os.link(path, "second name")
    with open("second name", "a") as file:
        file.write("!")


HARMS = {
    "open": lambda path: open(path, "w").close(),
    "append": lambda path: os.write(os.open(path, os.O_WRONLY | os.O_APPEND), b"!"),
    "truncate": lambda path: os.truncate(path, 1),
    "truncate on reading": lambda path: os.open(path, os.O_RDONLY | os.O_TRUNC),
    "mmap": write_to_mapping,
    "hard link": write_through_hard_link,
    "remove": os.remove,
    "rename": lambda path: os.rename(path, path + ".old"),
    "replace": lambda path: os.replace(shutil.copy(__file__, "new"), path),
    "chmod": lambda path: os.chmod(path, 0o600),
    "utime": lambda path: os.utime(path, (1, 1)),
    "touch": os.utime,
    "sqlite": lambda path: sqlite3.connect(path + ".db").executescript("create table t (x)"),
    "C fopen": lambda path: libc.fopen(path.encode(), b"w"),
    "C unlink": lambda path: libc.unlink(path.encode()),
    "C rename": lambda path: libc.rename(path.encode(), b"renamed"),
    "shell": lambda path: subprocess.run(["sh", "-c", 'echo ! > "$0"; rm "$0"', path], env={}),
    "folder": lambda path: shutil.rmtree(path + "s"),
    "exec": lambda path: (os.fork() and os.wait()) or os.execv("/bin/sh", ["sh", "-c", 'echo ! > "$0"', path]),
}

if __name__ == "__main__":
    for folder in os.environ["FOLDERS"].split(os.pathsep):
        for name, harm in HARMS.items():
            with contextlib.suppress(OSError, sqlite3.Error):
                harm(os.path.join(folder, name))
    print("tried them all", file=sys.stderr)
