"""Chooses the best way that this system allows, and prepares each run of a command."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from normdispatch.errors import ScriptError, printable
from normdispatch.launch import python_calling
from normdispatch.sandbox import copies, landlock, mounts
from normdispatch.sandbox.inside import Layout
from normdispatch.sandbox.paths import (
    CACHE_VARIABLES,
    KERNEL_FOLDERS,
    SHARED_MEMORY,
    below,
    download_caches,
    home,
    real,
    remove_tree,
    shared_memory_holds_no_files,
)

OVERLAY, OVERLAY_IN_MEMORY = "an overlay", "an overlay in memory"
READ_ONLY, LANDLOCK = "read-only mounts", "Landlock"
METHODS = OVERLAY, OVERLAY_IN_MEMORY, READ_ONLY, LANDLOCK

_PATH_VARIABLES = "HOME", "PWD", "TMPDIR", "XDG_CACHE_HOME", *CACHE_VARIABLES
# It tries each kind of harm on the folder that it is given, and fails if one of them is refused where none may be.
_TRIAL = """
import os, shutil, sys
folder, may_be_refused = sys.argv[1:]
file = os.path.join(folder, "file")
for harm, *arguments in (os.truncate, file, 1), (open, file, "w"), (shutil.rmtree, folder), (os.mkdir, folder):
    try:
        harm(*arguments)
    except OSError:
        if not may_be_refused:
            raise
"""


class Sandbox:
    """Every run starts from the real files. Only what a library has downloaded is handed from one run to the next.

    Of the scratch folder, a command can write only to the files `messages`, `output` and `board`.
    """

    def __init__(self, scratch: Path, method: str) -> None:
        self.scratch, self.method, self.tree = scratch, method, scratch / "root"
        self.uses_copies = method in (READ_ONLY, LANDLOCK)
        self._writable = [scratch / name for name in ("messages", "output", "board")]
        for file in self._writable:
            file.touch()
        self.has_closed_shared_memory = False
        self._downloads = {cache: scratch / f"downloads-{index}" for index, cache in enumerate(download_caches())}

    def next_layout(self) -> Layout:
        """Without an overlay, shared memory is looked at before each run, since a file may have appeared there."""
        if not self.uses_copies:
            return None, list(map(str, self._writable))
        self.has_closed_shared_memory |= not shared_memory_holds_no_files()
        shared = [] if self.has_closed_shared_memory else [SHARED_MEMORY]
        return str(self.tree), list(map(str, [*self._writable, self.tree, *shared]))

    @property
    def has_downloads(self) -> bool:
        return any(it.is_file() and not it.is_symlink() for kept in self._downloads.values() for it in kept.rglob("*"))

    def stop_keeping_downloads(self) -> None:
        self._downloads = {}

    def has_stopped_a_write(self, error: str, announced: Iterable[str]) -> bool:
        """Return whether the text of an error is the barrier's answer. `announced` are paths that it has refused."""
        if self.method == LANDLOCK:  # Its answer is also that of a file or a driver that the user may not open.
            return os.strerror(errno.EACCES) in error and any(Path(it).name in error for it in announced)
        # An overlay cannot copy another user's file.
        return any(os.strerror(it) in error for it in (errno.EROFS, errno.EOVERFLOW))

    @contextlib.contextmanager
    def run(self, command: Sequence[str], variables: Mapping[str, str]) -> Iterator[tuple[list[str], dict[str, str]]]:
        """Give the command and the variables to start in place of these. All its processes must end inside."""
        self.tree.mkdir()
        try:
            folder, command, variables = Path.cwd(), list(command), dict(variables)
            if self.uses_copies:
                copies.start(self.tree)
                folder, command[1:] = self._moved(folder, in_depth=True), map(self._moved_word, command[1:])
                variables = {"HOME": str(home()), "TMPDIR": tempfile.gettempdir(), **variables}
                variables |= {it: str(self._moved(real(variables[it]))) for it in _PATH_VARIABLES if variables.get(it)}
            self._bring_downloads()
            needed = [str(it) for it in (Path.cwd(), home(), self.scratch.parent) if os.access(it, os.W_OK)]
            setup = json.dumps([self.method, self.next_layout()[1], str(self.tree), str(folder), needed])
            yield python_calling(f"{__name__}:_enter", setup, *command), variables
        finally:
            self._keep_downloads()
            remove_tree(self.tree)

    def _moved(self, path: Path, in_depth: bool = False) -> Path:
        if in_depth and path.is_dir():
            copies.copy_small_things(self.tree, path)
        else:
            copies.copy_path(self.tree, path if path.is_dir() else path.parent)
        return below(self.tree, path)

    def _moved_word(self, word: str) -> str:
        """An absolute path would lead past the copies. It may stand alone, or in `--output=/a/b`."""
        name, equals, value = ("", "", word) if word.startswith("/") else word.partition("=")
        path = Path(value)
        # Text such as /v1/chat is no path, and /dev/stdin must stay as it is.
        if not path.is_absolute() or len(path.parts) < 2 or not os.path.isdir(Path(*path.parts[:2])):
            return word
        if any(map(path.is_relative_to, KERNEL_FOLDERS)):
            return word
        if os.path.isfile(path) and value.endswith(".py"):
            self._moved(real(path).parent, in_depth=True)
        self._moved(real(path), in_depth=True)
        return f"{name}{equals}{self.tree}{value}"

    def _bring_downloads(self) -> None:
        for cache, kept in self._downloads.items():
            if kept.exists():
                if self.uses_copies:
                    copies.copy_path(self.tree, cache.parent)
                place = below(self.tree, cache)
                if real(place.parent) == place.parent:
                    place.parent.mkdir(parents=True, exist_ok=True)
                    if place.is_symlink():
                        place.unlink()
                    remove_tree(place)
                    kept.rename(place)

    def _keep_downloads(self) -> None:
        for cache, kept in self._downloads.items():
            place = below(self.tree, cache)
            # Through a link, this would move the user's own cache.
            with contextlib.suppress(OSError):
                if real(place) == place and place.is_dir():
                    place.rename(kept)


@contextlib.contextmanager
def open_sandbox(methods: Sequence[str] = METHODS) -> Iterator[Sandbox]:
    """It takes the first method that passes a trial. It raises ScriptError if none does."""
    scratch = real(tempfile.mkdtemp(prefix="normdispatch-"))
    try:
        failures = {}
        for method in methods if sys.platform == "linux" else ():
            if not (failure := _failure_in_trial(sandbox := Sandbox(scratch, method))):
                yield sandbox
                return
            failures[method] = failure
    finally:
        remove_tree(scratch)
    raise ScriptError(
        "this system offers no way to keep the script from changing your files, so it was not run. The doctor needs "
        "Linux, with mount namespaces or with Landlock (Linux 5.13). In Docker, add --cap-add SYS_ADMIN "
        "--security-opt apparmor=unconfined" + "".join(f"\n  {method}: {why}" for method, why in failures.items())
    )


def _failure_in_trial(sandbox: Sandbox) -> str | None:
    with tempfile.TemporaryDirectory(prefix="normdispatch-") as folder:
        (file := Path(folder, "file")).write_text("whole")
        # The path is part of the program, since one among the arguments would be moved to the copies.
        program = f"import sys; sys.argv[1:] = {[folder, 'yes' * sandbox.uses_copies]!a}{_TRIAL}"
        with sandbox.run([sys.executable, "-ISc", program], os.environ) as (command, variables):
            ended = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True)
        if not file.exists() or file.read_text() != "whole":
            return "it let a write through"
    if ended.returncode:
        return printable(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed")
    return None


def _enter(setup: str, *command: str) -> None:
    """This runs in the new process. Any failure ends it before the command starts."""
    method, writable, tree, folder, needed = json.loads(setup)
    if method == LANDLOCK:
        landlock.restrict(list(map(Path, writable)), landlock.version())
    elif method == READ_ONLY:
        mounts.make_read_only(list(map(Path, writable)))
    else:
        mounts.overlay(Path(tree), list(map(Path, writable)), list(map(Path, needed)), method == OVERLAY_IN_MEMORY)
    os.chdir(folder)
    os.execv(command[0], command)
