"""Which release of NVRTC goes with a framework's CUDA, how to install it, and loading it from its wheel."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path
from typing import NamedTuple


class Release(NamedTuple):
    major: int
    folder: str  # This is where its wheel puts the libraries on Linux.
    requirements: tuple[str, ...]  # They are those of the extra in pyproject.toml, and leave Paddle's pins in force.

    @property
    def advice(self) -> str:
        """It names NVIDIA's packages, since normdispatch is not on PyPI for pip to look up an extra."""
        return "run pip install " + " ".join(f'"{requirement}"' for requirement in self.requirements)


CUDA_12 = Release(12, "nvidia/cuda_nvrtc/lib", ("cuda-bindings>=12.9,<13", "nvidia-cuda-nvrtc-cu12"))
CUDA_13 = Release(13, "nvidia/cu13/lib", ("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14"))


def release_for(cuda_version: str) -> Release:
    """Paddle for CUDA 11.8 brings NVRTC 11, which the bindings cannot load, so it gets 12 beside that."""
    return CUDA_13 if cuda_version.partition(".")[0] == "13" else CUDA_12


def preload(release: Release) -> None:
    """The bindings take an NVRTC that is loaded. Otherwise they take the newest, which the driver may not support."""
    for folder in (Path(root, release.folder) for root in sys.path):
        if (library := folder / f"libnvrtc.so.{release.major}").is_file():
            # NVRTC opens its builtins by name, and an early wheel of 13.0 does not look in its own folder.
            for path in (*folder.glob(f"libnvrtc-builtins.so.{release.major}.*"), library):
                ctypes.CDLL(str(path.absolute()))
            return
