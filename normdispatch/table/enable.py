"""Put our entries into Paddle's table of kernels, and take them out again."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import re
import threading
from pathlib import Path
from typing import Any

import paddle

from normdispatch.dispatch.contract import HOST
from normdispatch.dispatch.settings import DEVICE, Settings, listeners, settings
from normdispatch.dtypes import FLOATS, LARGEST
from normdispatch.errors import KernelError, describe_exception
from normdispatch.parsing import parse_choice
from normdispatch.table import policy, reporting
from normdispatch.table.rules import Fields, Listed, Rules
from normdispatch.verify.notices import warn_once
from normdispatch.verify.tolerances import tolerance

_KNOWN_PADDLES = re.compile(r"3\.[0-3]\.\d+")
_CAPTURED_GRAPH = "_ZN3phi8backends3gpu9CUDAGraph16capturing_graph_E"

_lock = threading.RLock()


class Enabled:
    """What `enable` has done. `reason` says why it has done nothing, and is None if it is or was in force."""

    def __init__(self, table: _Table | None = None, reason: str | None = None) -> None:
        self._table, self.reason = table, reason

    def undo(self) -> None:
        """Make Paddle behave as stock again, unless `enable` was in force before the call that returned this."""
        with _lock:
            table, self._table = self._table, None
            if table is not None:
                table.set_enabled(False)

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Enabled(reason={self.reason!r})"


def enable() -> Enabled:
    """Check Paddle's own kernels on every device, fall back from the faulty ones, and supply the missing ones.

    It holds for the whole process. Call it before any predictor or static program is built. A second call changes
    nothing. Use the result in a `with` block, or call its `undo()`, to get stock Paddle back.
    """
    with _lock:
        table = _table()
        if isinstance(table, str):
            message = f"nd.enable has changed nothing, because {table}"
            if settings().strict:
                raise KernelError(message)
            warn_once(message, message)
            return Enabled(reason=table)
        if table.is_enabled:
            return Enabled()
        table.configure(settings())
        table.set_enabled(True)
        return Enabled(table)


@functools.cache
def _table() -> _Table | str:
    """It is a reason where our module cannot be used."""
    if not _KNOWN_PADDLES.match(paddle.__version__):
        return f"it knows Paddle 3.0 to 3.3, and this is {paddle.__version__}"
    try:
        return _Table(importlib.import_module("normdispatch.table._table"))
    except ModuleNotFoundError:
        return "this install lacks its module, which is built only on Linux for x86-64, with GCC"
    except (ImportError, LookupError, RuntimeError, ValueError) as error:
        return f"its module does not fit this build of Paddle ({describe_exception(error)})"


class _Table:
    def __init__(self, native: Any) -> None:
        self.native, self.is_enabled = native, False
        kernels = [Listed(*it) for it in native.kernels()]
        self.rules = Rules(kernels, _devices(native, kernels), _devices_with_private_layouts())
        self._names = sorted({f"paddle.{it.name}" for it in kernels})
        for dtype in FLOATS:
            native.set_tolerance(self.rules.dtypes[dtype], *tolerance(dtype), LARGEST[dtype])
        if (scale := self.rules.twin("scale", "float32")) is None:
            raise LookupError("its table lacks a kernel that we know")
        key = *scale.key[:2], self.rules.dtypes["bfloat16"]
        native.self_test(native_rule(native, self.rules.rule("scale", key, "HOST", scale, scale)))
        self._replacement = native.replacement([native_rule(native, it) for it in self.rules])
        reporting.start(native, kernels)
        _watch_for_captures(native)
        listeners.append(self.configure)

    def configure(self, values: Settings) -> None:
        ops = [op for backend, _, op in (it.partition(":") for it in values.disable) if backend == DEVICE]
        names = {parse_choice(it, "NORMDISPATCH_DISABLE", self._names).removeprefix("paddle.") for it in ops if it}
        pairs = {it.removesuffix("_grad") for it in names}.intersection(policy.SAVED)
        names |= pairs | {f"{it}_grad" for it in pairs}
        is_strict = values.strict or HOST in values.disable
        self.native.configure(self.native.Verify[values.verify], is_strict, lambda it: "" in ops or it in names)

    def set_enabled(self, is_enabled: bool) -> None:
        self._replacement.set_enabled(is_enabled, threading.active_count() > 1)
        self.is_enabled = is_enabled
        if is_enabled:
            self.native.watch_for_crashes()


def native_rule(native: Any, fields: Fields) -> Any:
    last_words = reporting.last_words(fields["name"], can_be_avoided=fields["route"] == "CHECKED")
    saved = fields.get("saved") and _filled(native.Saved(), fields["saved"])
    choices = {"route": native.Route[fields["route"]], "cut": native.Cut[fields["cut"]]}
    return _filled(native.Rule(), fields | choices | {"saved": saved, "last_words": last_words})


def _filled(record: Any, fields: Fields) -> Any:
    for name, value in fields.items():
        setattr(record, name, value)
    return record


def _devices(native: Any, kernels: list[Listed]) -> dict[str, int]:
    built_in = {it.backend: it.key[0] for it in kernels if it.backend in ("GPU", "XPU")}
    return built_in | {
        name: native.backend_of_plug_in(name) for name in paddle.device.get_all_custom_device_type() or ()
    }


def _devices_with_private_layouts() -> list[str]:
    installed, left = paddle.device.get_all_custom_device_type() or (), []
    for device, variable in policy.PRIVATE_LAYOUTS.items():
        if device in installed and os.environ.get(variable, "").strip().lower() not in ("", "0", "false"):
            warn_once(variable, f"the kernels of {device} are not checked, because {variable} reorders its tensors")
            left.append(device)
    return left


def _watch_for_captures(native: Any) -> None:
    """Paddle's own note also covers its executors, but only 3.3 exports it."""
    library = ctypes.CDLL(str(Path(paddle.__file__).parent / "base" / "libpaddle.so"))
    if hasattr(library, _CAPTURED_GRAPH):
        native.watch_captured_graph(ctypes.addressof(ctypes.c_void_p.in_dll(library, _CAPTURED_GRAPH)))
    graph = importlib.import_module("paddle.device.cuda.graphs").CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end

    @functools.wraps(begin)
    def capture_begin(*arguments: Any, **keywords: Any) -> None:
        begin(*arguments, **keywords)
        native.set_capturing(True)

    @functools.wraps(end)
    def capture_end(*arguments: Any, **keywords: Any) -> None:
        native.set_capturing(False)
        end(*arguments, **keywords)

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
