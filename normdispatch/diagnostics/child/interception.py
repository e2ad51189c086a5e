"""Wraps the calls of Paddle that a run is followed through, and ends the run after its steps."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import paddle
from paddle.jit.dy2static.program_translator import StaticFunction

from normdispatch._paddle.devices import CPU
from normdispatch._paddle.kernels import CUSTOM_OP_CALLERS, trace_launches
from normdispatch.diagnostics.channel import send
from normdispatch.diagnostics.child.observer import Observer
from normdispatch.diagnostics.child.recorder import Recorder
from normdispatch.diagnostics.records import ONE_RANK, has_several_ranks
from normdispatch.errors import printable

# A training step may gather the gradients of many calls, or follow an evaluation.
_MOST_CALLS_IN_A_STEP = 200

_before_ending: list[Callable[[], None]] = []


def start(mode: str, device: str | None, steps: int, nudge: int = 0, watch: Mapping[str, Any] | None = None) -> None:
    """`mode` is "survey", "record", or "trace" to record with the launches. `watch` is for `watcher.start`."""
    if has_several_ranks() and watch is None:
        _end(ONE_RANK)
    if mode == "survey" or watch is not None:
        # These import every op, which other runs need not wait for.
        from normdispatch.diagnostics.child import watcher
        from normdispatch.diagnostics.child.jobs import device_kernels
        from normdispatch.testing.survey import places, versions

        send("survey", (list(places()), paddle.get_device().lower(), device_kernels(*places().keys() - {CPU})))
        send("versions", versions())
    if mode == "survey":
        _end("at its import of Paddle")
    if watch is not None:
        if reason := watcher.start(**watch):
            send("unwatched", reason)
            _end("at its import of Paddle")
        _before_ending.append(watcher.finish)
        atexit.register(watcher.finish)
    if device is not None:
        place = paddle.set_device(device)
        if device == CPU:  # The script may choose its device itself.
            paddle.set_device = paddle.device.set_device = lambda device: place
    paddle.seed(0)
    if mode == "trace":
        stop = trace_launches()
        _before_ending.append(lambda: send("launches", stop()))
        atexit.register(_before_ending[-1])
    if watch is None:
        paddle.distributed.spawn = lambda *arguments, **keywords: _end(ONE_RANK)
    _Interceptor(Recorder(nudge), steps).install()


def _end(reason: str) -> NoReturn:
    """The doctor then ends the script's other processes. But each rank gets as far by itself."""
    try:
        for action in (*_before_ending, sys.stdout.flush, sys.stderr.flush):
            action()
    finally:
        send("ending_of_ranks" if has_several_ranks() and reason != ONE_RANK else "ending", reason)
        os._exit(0)


class _Interceptor:
    def __init__(self, observer: Observer, steps: int) -> None:
        self._observer, self._steps = observer, steps
        self._wrapped: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._thread = threading.local()
        self._counts: collections.Counter[object] = collections.Counter()
        self._counted: list[object] = []  # They are kept alive, so that their ids stay their own.
        self._is_training, self._reads = False, 0

    def install(self) -> None:
        observer = self._observer
        self._wrap(paddle.nn.Layer, "__call__", self._layer_call)
        self._wrap(StaticFunction, "__call__", self._static_call)
        self._wrap(paddle.Tensor, "backward", observer.backward)
        self._wrap(paddle.inference.Config, "enable_custom_device", observer.enable_custom_device)
        self._wrap(paddle.inference, "create_predictor", observer.create_predictor)
        guarded = sys.modules.get("normdispatch.inference.predictor")
        for predictor in [guarded.Predictor, guarded.StockPredictor] if guarded else [paddle.inference.Predictor]:
            self._wrap(predictor, "run", self._predictor_run)
        self._wrap(paddle.static.Executor, "run", self._executor_run)
        for name in ("numpy", "item"):
            self._wrap(paddle.Tensor, name, self._read)
        for owner, name in CUSTOM_OP_CALLERS:
            self._wrap(owner, name, self._custom_op)
        self._wrap(paddle.nn.layer.rnn.RNNBase, "__init__", self._new_rnn)
        # Some optimizers call no inherited __init__.
        paddle.optimizer.Optimizer.__new__ = staticmethod(self._new_optimizer)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def wrapper(first: Any = None, /, *arguments: Any, **keywords: Any) -> Any:
            if self._observer.is_busy or paddle.io.get_worker_info() is not None:
                return original(first, *arguments, **keywords)
            return around(original, first, arguments, keywords)

        self._wrapped[owner, name] = original, functools.wraps(original)(wrapper)
        setattr(owner, name, wrapper)

    @contextlib.contextmanager
    def _unwrapped(self) -> Iterator[None]:
        """A tracer must see Paddle's own methods, or it would trace ours."""
        try:
            for (owner, name), (original, _) in self._wrapped.items():
                setattr(owner, name, original)
            yield
        finally:
            for (owner, name), (_, wrapper) in self._wrapped.items():
                setattr(owner, name, wrapper)

    def _layer_call(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
        if not paddle.in_dynamic_mode():
            return call(layer, *arguments, **keywords)
        if self._observer.is_outside_layers:
            self._count_call(layer)
        return self._observer.layer_call(call, layer, arguments, keywords)

    def _static_call(self, call: Any, function: Any, arguments: Any, keywords: Any) -> Any:
        def untraced(*arguments: Any, **keywords: Any) -> Any:
            with self._unwrapped():
                return call(*arguments, **keywords)

        if not self._observer.is_outside_layers:
            return untraced(function, *arguments, **keywords)
        return self._layer_call(untraced, function, arguments, keywords)

    def _counted_call(self, around: Callable[..., Any]) -> Callable[..., Any]:
        def counted(call: Any, model: Any, arguments: Any, keywords: Any) -> Any:
            self._count_call(model)
            return around(call, model, arguments, keywords)

        return counted

    def _predictor_run(self, call: Any, predictor: Any, arguments: Any, keywords: Any) -> Any:
        """A guarded predictor runs several of Paddle's."""
        if self._observer.is_in_predictor:
            return call(predictor, *arguments, **keywords)
        return self._counted_call(self._observer.predictor_run)(call, predictor, arguments, keywords)

    def _executor_run(self, call: Any, executor: Any, arguments: Any, keywords: Any) -> Any:
        """A run that fetches nothing sets the parameters up."""
        if not keywords.get("fetch_list", arguments[2] if len(arguments) > 2 else None):
            return call(executor, *arguments, **keywords)
        return self._counted_call(self._observer.executor_run)(call, executor, arguments, keywords)

    def _custom_op(self, call: Any, name: Any, arguments: Any, keywords: Any) -> Any:
        send("custom_ops", {printable(name): None})
        return call(name, *arguments, **keywords)

    def _new_rnn(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> None:
        call(layer, *arguments, **keywords)
        if layer.dropout:
            send("random", {"rnn": None})

    def _read(self, call: Any, tensor: Any, arguments: Any, keywords: Any) -> Any:
        """Other threads, and the processes of a pool, prepare data in an order that does not repeat."""
        is_main = threading.current_thread() is threading.main_thread() and not multiprocessing.parent_process()
        if is_main and self._observer.is_outside_layers:
            self._observer.read(tensor, self._steps)
            self._reads += 1
            # A loop without any layer or optimizer has nothing else to count.
            if not self._counts and self._reads > self._steps * _MOST_CALLS_IN_A_STEP:
                self._end(self._reads, "read of a tensor")
        return call(tensor, *arguments, **keywords)

    def _new_optimizer(self, cls: type, *arguments: Any, **keywords: Any) -> Any:
        self._is_training |= paddle.in_dynamic_mode()
        for name in ("step", "minimize"):
            owner = next(it for it in cls.__mro__ if name in vars(it))
            if (owner, name) not in self._wrapped:
                self._wrap(owner, name, self._optimizer_step)
        return object.__new__(cls)

    def _optimizer_step(self, call: Any, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        if not paddle.in_dynamic_mode() or getattr(self._thread, "is_stepping", False):
            return call(optimizer, *arguments, **keywords)
        self._thread.is_stepping = True
        try:
            result = self._observer.optimizer_step(call, optimizer, arguments, keywords)
        finally:
            self._thread.is_stepping = False
        if self._count(optimizer) >= self._steps:
            self._end(self._steps, "step of the optimizer")
        return result

    def _count_call(self, model: object) -> None:
        """Without an optimizer, a step is a call of a model. The count by class stops a loop that makes new ones."""
        calls, of_class = self._count(model), self._count(type(model))
        # One activation may serve a model many times in a step.
        is_model = not isinstance(model, paddle.nn.Layer) or bool(model.parameters())
        if is_model and calls > self._steps and not self._is_training:
            self._end(calls - 1, f"call of {type(model).__name__}")
        if of_class > self._steps * _MOST_CALLS_IN_A_STEP:
            self._end(of_class - 1, f"call of {type(model).__name__}")

    def _count(self, thing: object) -> int:
        self._counted += [] if id(thing) in self._counts else [thing]
        self._counts[id(thing)] += 1
        return self._counts[id(thing)]

    def _end(self, count: int, unit: str) -> None:
        noun, space, rest = printable(unit).partition(" ")
        _end(f"after {count} {noun}{'s' * (count != 1)}{space}{rest}")
