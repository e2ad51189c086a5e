"""The folders that every kind of sandbox treats alike."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from pathlib import Path

# Drivers write there, and users keep no files there, except in shared memory.
KERNEL_FOLDERS = Path("/proc"), Path("/sys"), Path("/dev")
SHARED_MEMORY = Path("/dev/shm")

# These are the whole names that runtimes generate for the memory that their processes share.
_SEGMENT = re.compile(
    r"sem\.(mp|loky-\d+)-\w{8}|psm_[0-9a-f]{8}|(paddle|torch)(_\d+){2,}|nccl-\w{6}|cuda\.shm[.0-9a-f]+"
    r"|__KMP_REGISTERED_LIB(_\d+)+"
)
_CACHES_AT_HOME = (
    ".cache/aistudio",
    ".cache/huggingface/hub",
    ".cache/modelscope",
    ".cache/paddle/dataset",
    ".cache/paddle/hapi",
    ".cache/paddle/weights",
    ".paddleformers",
    ".paddlenlp",
    ".paddleocr",
    ".paddlex",
)
CACHE_VARIABLES = {"HF_HOME": "hub", "HF_HUB_CACHE": "", "PPNLP_HOME": "", "PADDLE_PDX_CACHE_HOME": ""}


def below(tree: Path, path: Path) -> Path:
    """Return the place in `tree` that stands for an absolute path."""
    return tree / path.relative_to("/")


def real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


def home() -> Path:
    return real(os.path.expanduser("~"))


def is_kernels(path: Path) -> bool:
    return any(map(path.is_relative_to, KERNEL_FOLDERS)) and not path.is_relative_to(SHARED_MEMORY)


def is_writable(path: Path) -> bool:
    """Return whether the mount allows writes. One that cannot be reached does not."""
    try:
        return not os.statvfs(path).f_flag & os.ST_RDONLY
    except OSError:
        return False


def remove_tree(folder: Path) -> None:
    """An overlay, or the script, leaves folders that their owner may not enter. No link is followed."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def download_caches() -> list[Path]:
    """Return the folders in which libraries keep the models and data sets that they have downloaded."""
    moved = (Path(os.environ[name], inside) for name, inside in CACHE_VARIABLES.items() if os.environ.get(name))
    caches = {real(it) for it in (*(home() / name for name in _CACHES_AT_HOME), *moved)}
    return [it for it in caches if caches.isdisjoint(it.parents) and not Path.cwd().is_relative_to(it)]


def shared_memory_holds_no_files() -> bool:
    """Without an overlay it can only be writable as a whole, and some users keep a data set there."""
    return SHARED_MEMORY.is_dir() and all(
        _SEGMENT.fullmatch(entry.name) and not entry.is_dir() for entry in os.scandir(SHARED_MEMORY)
    )
