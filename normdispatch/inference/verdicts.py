"""Verdicts on disk, one JSON file each. A file that cannot be read, trusted or written only costs another check."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import tempfile
from pathlib import Path
from typing import Any

import paddle
import platformdirs
from paddle.base import core

from normdispatch import __version__
from normdispatch.errors import printable
from normdispatch.inference.configs import calls_on
from normdispatch.inference.model import Model
from normdispatch.inference.remedies import Cure, Remedy
from normdispatch.table.entries import table

FORMAT = 1
_MOST_BYTES = 1 << 16
_NAMES_FILES = "set_model", "set_model_buffer", "set_prog_file", "set_params_file"
_FLAGS = re.compile("dnn|pir|pass|prim|layout|new_executor")
_VARIABLES = "ONEDNN_", "DNNL_", "MKL_", "CUSTOM_DEVICE_"


def folder() -> Path:
    chosen = os.environ.get("NORMDISPATCH_CACHE_DIR", "").strip()
    return (Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("normdispatch")) / "predictors"


def path_for(model: Model) -> Path | None:
    """It is None if we do not know all that the verdict depends on."""
    if (calls := calls_on(model.config)) is None or model.files.digest is None:
        return None
    settings = [
        (it.name, [sorted(value) if isinstance(value, set) else value for value in it.arguments])
        for it in calls
        if it.name not in _NAMES_FILES
    ]
    flags = {name: core.globals()[name] for name in sorted(core.globals().keys()) if _FLAGS.search(name)}
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)}
    passes = model.config.pass_builder().all_passes()
    key = ascii([model.files.digest, settings, passes, flags, variables, _installation()])
    return folder().absolute() / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


@functools.cache
def _installation() -> list[Any]:
    processor = [platform.machine(), platform.system()]
    try:
        described = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        processor += re.findall(r"(?m)^(?:model name|flags|Features|CPU part)\s*:.*", described)
    except OSError:
        processor.append(platform.processor())
    root = os.environ.get("CUSTOM_DEVICE_ROOT")
    plug_ins = (
        [(it.name, it.stat().st_mtime_ns) for it in sorted(Path(root).glob("*.so")) if it.exists()] if root else []
    )
    return [__version__, paddle.__version__, paddle.version.commit, isinstance(table(), str), processor, plug_ins]


def recall(path: Path, model: Model) -> tuple[Cure, str] | None:
    try:
        # Another user could otherwise declare a wrong predictor sound.
        if not path.is_file() or (hasattr(os, "geteuid") and path.stat().st_uid not in (0, os.geteuid())):
            return None
        with path.open("rb") as file:
            stored = json.loads(file.read(_MOST_BYTES))
        cure = tuple(Remedy(*it) for it in stored["cure"])
        is_valid = stored["format"] == FORMAT and stored["key"] == path.stem and bool(cure) == bool(stored["fault"])
        return (cure, printable(stored["fault"])) if is_valid and all(it in model.remedies for it in cure) else None
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return None


def remember(path: Path, cure: Cure, fault: str) -> None:
    """The file appears whole or not at all, so processes may share the folder."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            written = Path(scratch, path.name)
            written.write_text(json.dumps({"format": FORMAT, "key": path.stem, "cure": cure, "fault": fault}))
            written.chmod(0o644)
            written.replace(path)
