"""The objects that the user holds in place of Paddle's. They stay valid when a cure replaces what is behind them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from paddle.base import core

from normdispatch.dispatch.settings import settings
from normdispatch.inference import configs
from normdispatch.inference.comparison import Outputs
from normdispatch.inference.guard import Guard
from normdispatch.inference.inputs import Input, Inputs
from normdispatch.inference.model import Model, choosing_kernels, create_stock_predictor

StockPredictor, _StockPool = core.PaddleInferPredictor, core.PredictorPool


class Handle:
    __class__ = core.PaddleInferTensor  # This makes `isinstance` take it for Paddle's.

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._sharing: tuple[str, tuple[Any, ...]] | None = None

    def __getattr__(self, name: str) -> Any:
        method = getattr(object.__getattribute__(self, "_stock"), name)
        if not name.startswith("share_external_data"):
            return method

        def share(*arguments: Any, **keywords: Any) -> None:
            method(*arguments, **keywords)
            self._sharing = name, (*arguments, *keywords.values())

        return share

    def copy_from_cpu(self, data: Any) -> None:
        self._stock.copy_from_cpu(data)
        self._sharing = None

    def _read(self) -> Input:
        return Input(self._stock.copy_to_cpu(), self._stock.lod())

    def _move_to(self, stock: Any, given: Input | None) -> None:
        """Memory that the user has shared stays shared, since it may be written before each run."""
        if self._sharing:
            getattr(stock, self._sharing[0])(*self._sharing[1])
        elif given is not None:
            given.feed(stock)
        self._stock = stock


class Predictor:
    __class__ = StockPredictor

    def __init__(self, guard: Guard, stock: Any) -> None:
        self._guard, self._stock, self._verdict = guard, stock, guard.verdict
        guard.holders.add(self)
        self._inputs: dict[str, Handle] = {}
        self._outputs: dict[str, Handle] = {}
        self._hooks: list[tuple[str, Any]] = []
        self._has_run = False

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def get_input_handle(self, name: str) -> Handle:
        return self._inputs.get(name) or self._inputs.setdefault(name, Handle(self._stock.get_input_handle(name)))

    def get_output_handle(self, name: str) -> Handle:
        return self._outputs.get(name) or self._outputs.setdefault(name, Handle(self._stock.get_output_handle(name)))

    def register_input_hook(self, hook: Callable[..., object]) -> None:
        self._stock.register_input_hook(hook)
        self._hooks.append(("register_input_hook", hook))

    def register_output_hook(self, hook: Callable[..., object]) -> None:
        self._stock.register_output_hook(hook)
        self._hooks.append(("register_output_hook", hook))

    def clone(self, *stream: Any) -> Predictor:
        with self._guard.lock:
            newest = self._stock if self._verdict is self._guard.verdict else self._guard.spares[0]
            return Predictor(self._guard, self._guard.clone(newest, *stream))

    def run(self, inputs: Sequence[Any] | None = None) -> Any:
        given = () if inputs is None else (inputs,)
        if not self._has_run or self._verdict is not self._guard.verdict:
            return self._run_first(given)
        try:
            return self._stock.run(*given)
        except Exception as error:
            with self._guard.lock:
                is_outdated = self._verdict is not self._guard.verdict
                if not is_outdated and not self._guard.recover(error, lambda: self._read_inputs(given)):
                    raise
        return self._run_first(given)

    def _run_first(self, given: tuple[Any, ...]) -> Any:
        guard = self._guard
        with guard.lock:
            is_compared = not guard.is_settled and settings().verify != "off"
            # A run may overwrite its inputs.
            inputs = self._reading_inputs(given) if is_compared else lambda: self._read_inputs(given)
            while True:
                if self._verdict is not guard.verdict:
                    self._take_the_cure(None if given else inputs)
                try:
                    with choosing_kernels:
                        result = self._stock.run(*given)
                except Exception as error:
                    if not guard.recover(error, inputs):
                        raise
                    continue
                if is_compared and not guard.is_settled:
                    guard.judge(inputs, lambda result=result: self._read_outputs(result))  # type: ignore[misc]
                if self._verdict is guard.verdict:
                    self._has_run = guard.is_settled or not is_compared
                    return result

    def _take_the_cure(self, inputs: Callable[[], Inputs] | None) -> None:
        guard = self._guard
        values = inputs() if inputs else {}
        stock = guard.spares.pop()
        for name, handle in self._inputs.items():
            handle._move_to(stock.get_input_handle(name), values.get(name))
        for name, handle in self._outputs.items():
            handle._move_to(stock.get_output_handle(name), None)
        for method, hook in self._hooks:
            getattr(stock, method)(hook)
        self._stock, self._verdict = stock, guard.verdict

    def _reading_inputs(self, given: tuple[Any, ...]) -> Callable[[], Inputs]:
        """An error waits until the inputs are needed, since Paddle's own for a bad run is clearer."""
        try:
            inputs = self._read_inputs(given)
        except Exception:
            return lambda: self._read_inputs(given)
        return lambda: inputs

    def _read_inputs(self, given: tuple[Any, ...]) -> Inputs:
        names = self._stock.get_input_names()
        if given:
            return {name: Input(np.array(it)) for name, it in zip(names, given[0], strict=True)}
        return {name: self.get_input_handle(name)._read() for name in names}

    def _read_outputs(self, result: Any) -> Outputs:
        if result is not None:
            return [it.numpy() for it in result]
        return [self._stock.get_output_handle(it).copy_to_cpu() for it in self._stock.get_output_names()]


def create_predictor(config: Any) -> Any:
    """Paddle's `create_predictor`, under the guard."""
    if not _is_guarded(config):
        return create_stock_predictor(config)
    try:
        model = Model(config)
    except (OSError, LookupError):  # Paddle has its own words for a model that is missing.
        return create_stock_predictor(config)
    guard = Guard(model)
    return Predictor(guard, guard.spares.pop())


def _is_guarded(config: Any) -> bool:
    """Another engine has its own passes and kernels, and a run that collects shapes must see only the user's."""
    others = "use_gpu", "use_xpu", "onnxruntime_enabled", "openvino_engine_enabled", "shape_range_info_collected"
    return _is_on and isinstance(config, configs.Config) and not any(getattr(config, it, bool)() for it in others)


class Pool:
    __class__ = _StockPool

    def __init__(self, config: Any, size: int) -> None:
        if size < 1:
            raise ValueError(f"a pool needs at least one predictor, not {size}")
        first = create_predictor(config)
        self._predictors = [first, *(first.clone() for _ in range(size - 1))]

    def retrieve(self, index: int) -> Any:
        if not 0 <= index < len(self._predictors):
            raise ValueError(f"the pool has {len(self._predictors)} predictors, and none at {index}")
        return self._predictors[index]

    retrive = retrieve  # This is its name in Paddle 3.0.


def _standing_for(stock: type, make: Callable[..., Any]) -> type:
    """Return a class that is Paddle's to `isinstance`, and whose call makes one of ours."""

    class StandIn(type):
        def __new__(cls, name: str, bases: tuple[type, ...], names: dict[str, Any]) -> Any:
            """A user's subclass derives from Paddle's own class."""
            real = tuple(stock if type(it) is cls else it for it in bases)
            return type(stock)(name, real, names) if bases else super().__new__(cls, name, bases, names)

        def __call__(cls, config: Any, *size: Any) -> Any:
            return (make if _is_guarded(config) else stock)(config, *size)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock)

        def __getattr__(cls, name: str) -> Any:
            return getattr(stock, name)

    stand_in: type = StandIn(stock.__name__, (), {})
    return stand_in


_REPLACEMENTS = [
    (create_stock_predictor, create_predictor),
    (StockPredictor, _standing_for(StockPredictor, create_predictor)),
    (_StockPool, _standing_for(_StockPool, Pool)),
]
_is_on = False


def guard_predictors(is_on: bool) -> None:
    """Every module is searched, since a script may have imported these names before it calls `enable`."""
    global _is_on
    _is_on = is_on
    configs.start_recording()
    swaps = {id(old): new for old, new in (it if is_on else it[::-1] for it in _REPLACEMENTS)}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), type(sys)) and not name.startswith("normdispatch."):
            names = object.__getattribute__(module, "__dict__")  # A lazy module would load on a plain lookup.
            if not swaps.keys().isdisjoint(map(id, list(names.values()))):
                names.update({key: swaps[id(it)] for key, it in list(names.items()) if id(it) in swaps})
