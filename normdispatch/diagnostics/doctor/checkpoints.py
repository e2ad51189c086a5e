"""Ends a run before it saves a model, or changes or deletes a saved one. Importing this does not import Paddle."""

from __future__ import annotations

import contextlib
import io
import os
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

# It takes the name of what was about to write, and returns the function that ends the run in its place.
EndingAt = Callable[[str], Callable[..., NoReturn]]

_WRITERS = (
    "paddle.async_save",
    "paddle.jit.save",
    "paddle.static.save",
    "paddle.static.save_inference_model",
    "paddle.static.save_to_file",
    "paddle.static.io.save_vars",
    "paddle.distributed.io.save_persistables",
    "paddle.distributed.save_state_dict",
    "paddle.onnx.export",
)
_SUFFIXES = ".pdparams", ".pdopt", ".pdiparams", ".pdmodel", ".pdstates", ".distcp", ".safetensors"


def library_guards(ending_at: EndingAt) -> dict[str, Callable[[Any], object]]:
    """Return what to do to each module once it is imported."""

    def guard_models(module: Any) -> None:
        # It rewrites the config and deletes old shards before it saves.
        module.PretrainedModel.save_pretrained = ending_at("save_pretrained")

    guards = {f"{library}.transformers.model_utils": guard_models for library in ("paddlenlp", "paddleformers")}
    return {**guards, "safetensors": lambda module: setattr(module, "serialize_file", ending_at("safetensors"))}


def guard_paddle(paddle: ModuleType, ending_at: EndingAt) -> None:
    save = paddle.save

    def save_in_memory(obj: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        writer = save if isinstance(path, io.BytesIO) else ending_at("paddle.save")
        return writer(obj, path, *arguments, **keywords)

    replacements: dict[int, Callable[..., Any]] = {id(save): save_in_memory}
    for path in _WRITERS:
        with contextlib.suppress(AttributeError):
            replacements[id(pkgutil.resolve_name(path))] = ending_at(path)
    # Paddle exports each of them from several modules.
    for module in [it for name, it in sys.modules.items() if it and name.partition(".")[0] == "paddle"]:
        vars(module).update({name: replacements[id(it)] for name, it in vars(module).items() if id(it) in replacements})


def guard_files(ending_at: EndingAt) -> None:
    """A script may delete its old checkpoint first, or open the file itself, and the run would never replace it."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            paths = arguments[:1]
        elif event in ("os.remove", "os.rename", "shutil.rmtree"):
            paths = arguments[: 2 if event == "os.rename" else 1]
        else:
            return
        if any(_holds_checkpoint(os.fsdecode(path)) for path in paths if not isinstance(path, int)):
            ending_at("a change to a checkpoint")()

    sys.addaudithook(on_event)


def _holds_checkpoint(path: str) -> bool:
    inside = (name for _, _, names in os.walk(path) for name in names)
    return (path.endswith(_SUFFIXES) and os.path.exists(path)) or any(name.endswith(_SUFFIXES) for name in inside)
