"""A model's files as they were when its predictor was built. Our trials must load the very same model."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from normdispatch.inference.configs import calls_on

# Of the weights, so many bytes at each end stand for all, so that a later start need not read them twice.
_HASHED_BYTES = 1 << 20
_PROGRAMS = "__model__", "__model__.json", "model.json", "model.pdmodel"


class FilesChangedError(OSError):
    pass


class ModelFiles:
    """`program` and `digest` are None for a model in memory whose Config was not recorded."""

    def __init__(self, config: Any) -> None:
        self._paths: list[Path] = []
        self._opened: list[BinaryIO] = []
        self._close = weakref.finalize(self, _close_all, self._opened)
        self._is_folder = False
        self.program: bytes | None = None
        self.digest: str | None = None
        if config.model_from_memory():
            self.name = "a model in memory"
            if given := [it.arguments for it in calls_on(config) or () if it.name == "set_model_buffer"]:
                program, weights = (it.encode() if isinstance(it, str) else it for it in given[-1][::2])
                self._describe([io.BytesIO(program), io.BytesIO(weights)])
            return
        self.name, self._is_folder = config.prog_file() or config.model_dir(), not config.prog_file()
        if self._is_folder:
            found = (it for it in Path(self.name).iterdir() if it.is_file())
            names = sorted(found, key=lambda it: (it.name not in _PROGRAMS, it.name))
        else:  # Paddle does without the weights' file if the model has none.
            names = [Path(self.name), *filter(Path.is_file, [Path(config.params_file())])]
        self._paths = [it.absolute() for it in names]
        self._opened += (it.open("rb") for it in self._paths)
        self._identities = [_identity(os.fstat(it.fileno())) for it in self._opened]
        self._describe(self._opened)
        if os.name == "nt":  # There, an open file could not be deleted.
            self.release()

    def _describe(self, files: list[BinaryIO]) -> None:
        self.program = files[0].read()
        digest = hashlib.sha256(self.program)
        for file in files[1:]:
            digest.update(file.read(_HASHED_BYTES))
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _HASHED_BYTES, 0))
            digest.update(b"%d %b" % (size, file.read()))
        self.digest = digest.hexdigest()

    def release(self) -> None:
        """From now on, a file that is deleted gives its space back, and cannot be loaded again."""
        self._close()

    @contextlib.contextmanager
    def loaded_by(self, config: Any) -> Iterator[None]:
        """Point the Config at the files, or at copies if they have been moved, deleted or replaced."""
        with contextlib.ExitStack() as stack:
            paths = self._paths
            if paths and [it.exists() and _identity(it.stat()) for it in paths] != self._identities:
                paths = self._copied_to(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            if self._is_folder:
                config.set_model(str(paths[0].parent))
            elif paths:
                config.set_model(str(paths[0]), str(paths[1]) if paths[1:] else config.params_file())
            yield

    def _copied_to(self, folder: Path) -> list[Path]:
        if [not it.closed and _identity(os.fstat(it.fileno())) for it in self._opened] != self._identities:
            raise FilesChangedError("its files have changed since it was built")
        for path, file in zip(self._paths, self._opened, strict=True):
            file.seek(0)
            with (folder / path.name).open("wb") as copy:
                shutil.copyfileobj(file, copy)
        return [folder / it.name for it in self._paths]


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _close_all(files: list[BinaryIO]) -> None:
    for file in files:
        file.close()
