"""Run a stock norm on the CPU, and compare its result with what a spec says that it computes.

The stock code runs on a stand-in for the layer, with random float32 parameters of its own and without hooks. So it does
not matter where the real parameters are, in which dtype, or whether they exist yet.
"""

import contextlib
import copy
import inspect
import random
import warnings
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.amp.auto_cast import amp_state

from normdispatch._paddle import avx512
from normdispatch._paddle.devices import default_place, device_at, host_place
from normdispatch._paddle.tensors import from_values, tensor_dtype
from normdispatch.dispatch.tolerances import tolerance
from normdispatch.dtypes import float_dtype_name
from normdispatch.models.code_names import names_in_forward
from normdispatch.models.rms_norm import RMSNormSpec
from normdispatch.nn.class_swap import LayerClass, stock_class

Values = NDArray[np.float64]

# Each row has a size of its own, so that every epsilon down to 1e-12 matters to one of them.
_ROW_SIZES = 10.0 ** np.arange(1, -8, -1)
_DEFAULT_WIDTH = 16
MOST_CHANNELS = 1 << 16


@dataclass(frozen=True, eq=False)
class Run:
    """What a stock `forward` was given, and what it returned."""

    stand_in: paddle.nn.Layer
    x: Values
    gate: Values | None
    y: Values
    dtype: str

    def parameter(self, name: str | None, otherwise: float) -> Values | float:
        tensor = None if name is None else getattr(self.stand_in, name)
        return otherwise if tensor is None else _values(tensor)

    def fits(self, spec: RMSNormSpec, rounded_to: Any = None) -> bool:
        """Return whether the result is that of the spec's formula in float64."""
        x = self.x - self.x.mean(-1, keepdims=True) if spec.is_centred else self.x
        epsilon = getattr(self.stand_in, spec.epsilon) if isinstance(spec.epsilon, str) else spec.epsilon
        scale = self.parameter(spec.weight, 1.0) + spec.weight_offset
        expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale + self.parameter(spec.bias, 0.0)
        if self.gate is not None:
            expected *= self.gate / (1 + np.exp(-self.gate))
        allowed = tolerance(self.dtype, "float32", rounded_to and float_dtype_name(rounded_to, "rounding"))
        bound = allowed.guard * np.abs(expected).max(-1, keepdims=True) + allowed.floor
        return self.y.shape == expected.shape and bool((np.abs(self.y - expected) <= bound).all())


_runs: dict[object, Run | str] = {}


def run_stock(
    layer: paddle.nn.Layer, cls: LayerClass, x_dtype: str = "float32", rank: int = 3, training: bool = False
) -> Run | str:
    """Run `cls.forward` once for each class and configuration. Return the run, or why there is none."""
    methods = tuple(it for base in cls.__mro__[:-2] for it in vars(base).values() if inspect.isfunction(it))
    shapes = tuple((name, tuple(it.shape)) for name, it in _tensors(layer).items())
    config = getattr(layer, "config", None)
    mode = paddle.in_dynamic_mode(), bool(amp_state())
    key = stock_class(layer), cls, methods, shapes, _settings(layer), _settings(config), mode, x_dtype, rank, training
    if key not in _runs:
        try:
            with _on_host_without_trace(), avx512.raising_where_missing():
                _runs[key] = _run(layer, cls, x_dtype, rank, training)
        except Exception as error:  # Stock code may need any kernel or package.
            _runs[key] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:80]}"
    return _runs[key]


def _run(layer: paddle.nn.Layer, cls: LayerClass, x_dtype: str, rank: int, training: bool) -> Run:
    generator, place = np.random.default_rng(0), host_place()
    stand_in = object.__new__(stock_class(layer))
    state = vars(stand_in)
    state.update({name: copy.copy(it) if isinstance(it, (dict, list, set)) else it for name, it in vars(layer).items()})
    used, copies = set(names_in_forward(layer, cls, through_modules=True)), {id(layer): stand_in}
    state.update({name: _private(it, used, copies) for name, it in vars(layer).items() if name in used})
    state["training"] = training
    for name, tensor in _tensors(layer).items():
        holder = next((it for it in (stand_in._parameters, stand_in._buffers) if name in it), state)
        holder[name] = from_values(generator.uniform(0.5, 1.5, tuple(tensor.shape)), "float32", place)

    shape = (len(_ROW_SIZES), 2, _width(layer))
    rows = (generator.normal(size=shape) + 0.5) * _ROW_SIZES[:, None, None]
    x = from_values(rows if rank == 3 else rows[:, 0], x_dtype, place)
    has_gate = "gate" in list(inspect.signature(cls.forward).parameters)[2:]
    gate = from_values(generator.normal(size=tuple(x.shape)), x_dtype, place) if has_gate else None
    given = _values(x), None if gate is None else _values(gate)  # The stock code may work in place.
    y = cls.forward(stand_in, x) if gate is None else cls.forward(stand_in, x, gate=gate)
    if y is None:
        raise ValueError("it returns nothing")
    if not isinstance(y, Tensor):
        return Run(stand_in, *given, np.empty(0), x_dtype)
    return Run(stand_in, *given, _values(y), tensor_dtype(y))


def _private(value: Any, used: set[str], copies: dict[int, Any]) -> Any:
    """Copy what the stock code could change, such as a meter or a generator. Other layers are too large for that."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, (np.ndarray, np.random.Generator, np.random.RandomState, random.Random)):
        return copy.deepcopy(value)
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _private(value.__self__, used, copies))
    if isinstance(value, (type, ModuleType, paddle.nn.Layer, Tensor)):
        return value
    if not isinstance(value, (dict, list, set, deque)) and not getattr(value, "__dict__", None):
        return value
    private = copies[id(value)] = copy.copy(value)
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            private[key] = _private(value[key], used, copies)
    elif private is not value and hasattr(value, "__dict__"):
        vars(private).update({name: _private(it, used, copies) for name, it in vars(value).items() if name in used})
    return private


@contextlib.contextmanager
def _on_host_without_trace() -> Iterator[None]:
    """Stock code may draw random numbers, or warn, and the user's program must not notice."""
    if not paddle.in_dynamic_mode():
        raise RuntimeError("Paddle is in static mode")
    with contextlib.ExitStack() as stack:
        stack.enter_context(default_place(host_place()))
        # These take the default place, because Paddle 3.0 fails if one is named.
        stack.callback(paddle.set_rng_state, paddle.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(device_at(host_place()).isolated())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _tensors(layer: paddle.nn.Layer) -> dict[str, Tensor]:
    members = {**layer._parameters, **layer._buffers, **vars(layer)}
    return {name: it for name, it in members.items() if isinstance(it, (Tensor, paddle.pir.Value))}


def _width(layer: paddle.nn.Layer) -> int:
    """A layer without parameters may still hold its width, as a number or as a shape."""
    held = [it[0] if isinstance(it, tuple) and it else it for _, it in _settings(layer)]
    sizes = [it.shape[-1] for it in _tensors(layer).values() if it.shape] + held
    return next((it for it in sizes if type(it) is int and 1 < it <= MOST_CHANNELS), _DEFAULT_WIDTH)


def _settings(holder: object) -> tuple[tuple[str, Hashable], ...]:
    """Return the plain values among the attributes. Only the name that Paddle makes up is left out."""
    members = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return tuple(
        (name, tuple(it) if isinstance(it, list) else it)
        for name, it in members.items()
        if name != "_full_name"
        and all(isinstance(part, (int, float, str)) for part in (it if isinstance(it, (list, tuple)) else [it]))
    )


def _values(tensor: Tensor) -> Values:
    return np.array(tensor.astype("float32").numpy(), np.float64)
