"""Put our entries into Paddle's table of kernels, and take them out again."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Collection, Iterator
from typing import Any

import paddle

from normdispatch._paddle.symbols import native_address
from normdispatch.dispatch.contract import HOST
from normdispatch.dispatch.registry import inventory
from normdispatch.dispatch.settings import CPU, DEVICE, Settings, listeners
from normdispatch.dtypes import FLOATS, LARGEST
from normdispatch.errors import describe_exception
from normdispatch.parsing import parse_choice
from normdispatch.table import policy, reporting
from normdispatch.table.rules import Fields, Listed, Rules
from normdispatch.verify.notices import warn_once
from normdispatch.verify.tolerances import tolerance

_CAPTURED_GRAPH = "_ZN3phi8backends3gpu9CUDAGraph16capturing_graph_E"


@functools.cache
def table() -> Table | str:
    """It is a reason where our module cannot be used."""
    try:
        return Table(importlib.import_module("normdispatch.table._table"))
    except ModuleNotFoundError:
        return "this install lacks its module, which is built only on Linux for x86-64, with GCC"
    except (ImportError, LookupError, RuntimeError, ValueError) as error:
        return f"its module does not fit this build of Paddle ({describe_exception(error)})"


class Table:
    wraps_all = False  # The doctor sets this before there is a table.

    def __init__(self, native: Any) -> None:
        self.native = native
        kernels = [Listed(*it) for it in native.kernels()]
        self.kernels, self.devices = kernels, _devices(native, kernels)
        self._substitutes, devices = inventory().substitutes, self.devices
        offer = self._substitutes.offer if self._substitutes else 0
        self.rules = Rules(
            kernels, devices, _devices_with_private_layouts(), set(native.offered(offer)), Table.wraps_all
        )
        self._device_names = {number: name for name, number in devices.items()}
        self._names = sorted({f"paddle.{it.name}" for it in kernels})
        on_onednn, on_cpu = ({it.name for it in kernels if it.backend == name} for name in ("ONEDNN", "CPU"))
        self.optional_onednn_kernels = sorted(on_onednn & on_cpu)
        for dtype in FLOATS:
            native.set_tolerance(self.rules.dtypes[dtype], *tolerance(dtype), LARGEST[dtype])
        if (scale := self.rules.twin("scale", "float32")) is None:
            raise LookupError("its table lacks a kernel that we know")
        key = *scale.key[:2], self.rules.dtypes["bfloat16"]
        native.self_test(native_rule(native, self.rules.rule("scale", key, "HOST", scale, scale)))
        self._replacement = native.replacement([native_rule(native, it) for it in self.rules], offer)
        self._device_names[scale.key[0]] = "cpu"
        reporting.start(native, kernels)
        _watch_for_captures(native)
        listeners.append(self.configure)

    def configure(self, values: Settings) -> None:
        names, unused = (self._disabled(values, backend) for backend in (DEVICE, CPU))
        pairs = {it.removesuffix("_grad") for it in names}.intersection(policy.SAVED)
        names |= pairs | {f"{it}_grad" for it in pairs}
        is_strict = values.strict or HOST in values.disable
        self.native.configure(self.native.Verify[values.verify], is_strict, lambda it: "" in names or it in names)
        if self._substitutes:
            is_allowed = "" not in unused and CPU in (values.backends or [CPU])
            served = {number for number, name in self._device_names.items() if self._substitutes.serves(name)}
            threads = self._substitutes.max_threads(values.num_threads)
            self.native.configure_substitutes(
                threads, lambda name, on: is_allowed and on in served and name not in unused
            )

    def _disabled(self, values: Settings, backend: str) -> set[str]:
        """An empty name stands for all kernels."""
        ops = [op for name, _, op in (it.partition(":") for it in values.disable) if name == backend]
        ops = [it for it in ops if backend == DEVICE or not it or it.startswith("paddle.")]
        return {it and parse_choice(it, "NORMDISPATCH_DISABLE", self._names).removeprefix("paddle.") for it in ops}

    def set_enabled(self, is_enabled: bool) -> None:
        self._replacement.set_enabled(is_enabled, threading.active_count() > 1)
        if is_enabled:
            self.native.watch_for_crashes()

    @contextlib.contextmanager
    def without_onednn_kernels(self, names: Collection[str]) -> Iterator[None]:
        """A program that is lowered meanwhile takes the CPU's plain kernels for these, and keeps them."""
        self.native.hide_onednn_kernels(list(names))
        try:
            yield
        finally:
            self.native.hide_onednn_kernels([])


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
    if address := native_address(_CAPTURED_GRAPH):
        native.watch_captured_graph(address)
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
