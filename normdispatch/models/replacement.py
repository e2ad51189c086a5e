"""The one way to alter a `forward`: the layer's own code runs, and its calls pass through substitutions."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import paddle

from normdispatch._paddle.devices import CPU, HAS_ACCELERATOR, device_at, is_grad_enabled, is_on_host
from normdispatch._paddle.tensors import is_allocated
from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.models import devices
from normdispatch.models.deferred import current, evaluate
from normdispatch.models.rewrite.compiler import WANTED
from normdispatch.models.rewrite.runtime import Runtime
from normdispatch.models.substitution import Substitution
from normdispatch.nn.class_swap import LayerClass, Recipe, stock_class

Forward = Callable[..., Any]
# This is the recipe of a row in a library's table, which is looked up again when a pickle is loaded.
FROM_TABLE: Recipe = "library", {}
# A substitution with this callee stands for the whole `forward`, which then needs no source.
FORWARD = "forward"


@dataclass(frozen=True)
class Skip:
    """A decision to leave a layer as it is. The reason tells the user what to do, if anything helps."""

    reason: str


@dataclass(frozen=True, eq=False)
class Replacement:
    description: str
    substitutions: tuple[Substitution, ...]
    recipe: Recipe = field(default_factory=lambda: FROM_TABLE)
    marks: tuple[str, ...] = ()  # These are as in `Runtime`.
    is_traced: bool = True  # If not, to_static converts the stock source.
    is_for_speed: bool = False  # If so, the stock code takes the calls on which it is faster.
    applies_to: Callable[[paddle.nn.Layer], object] = lambda layer: True

    @functools.cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.substitutions, self.marks)

    def build_forward(self, base: LayerClass) -> Forward:
        # The class's `forward` is looked up at each call, since other code may replace it.
        ours = self._substituted(base) if self.substitutions[0].callee == FORWARD else self._rewritten(base)
        if self.is_traced:
            return hidden_from_tracers(_named_as(base.forward, ours))
        hidden = hidden_from_tracers(ours)

        def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            return hidden(layer, *arguments, **keywords)

        return _named_as(base.forward, forward)

    def _substituted(self, base: LayerClass) -> Forward:
        apply = self.substitutions[0].apply

        def forward(*arguments: Any, **keywords: Any) -> Any:
            result = apply(base.forward, arguments, keywords)
            return base.forward(*arguments, **keywords) if result is NotImplemented else result

        return forward

    def _rewritten(self, base: LayerClass) -> Forward:
        copy_of = functools.lru_cache(1)(self.runtime.copy_of)
        first = "".join(list(inspect.signature(base.forward).parameters)[1:2])
        # Following a layer's steps costs more than fusing one query saves, and the CPU's products need no guard.
        decodes_at: WeakKeyDictionary[paddle.nn.Layer, object] = WeakKeyDictionary()

        def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            (callee, wanted), current.wanted = current.wanted, (None, None)
            stock, hidden = base.forward, arguments[0] if arguments else keywords.get(first)
            shape = self.is_for_speed and _shape_if_inferring_on_cpu(hidden)
            if shape and decodes_at.get(layer) == shape:
                current.most_rows = max(current.most_rows, 1)
                return stock(layer, *arguments, **keywords)
            is_ours = self.is_traced or (paddle.in_dynamic_mode() and not (self.is_for_speed and _is_left(hidden)))
            if not (copy := is_ours and isinstance(stock, FunctionType) and copy_of(stock)):
                current.most_rows = math.inf
                return stock(layer, *arguments, **keywords)
            # A subclass's `forward` that calls this one may read all of its result.
            wanted = wanted if wanted and callee is layer and stock_class(layer).forward is stock else None
            outer_rows, current.most_rows = current.most_rows, 0
            result, current.last_loss = evaluate(copy(layer, *arguments, **keywords, **{WANTED: wanted})), None
            # A hook from another module may have changed a flag since, and with it what is read.
            if current.alive and type(result) is tuple:
                result = tuple(evaluate(it) if not wanted or wanted(i) else it for i, it in enumerate(result))
            if shape:
                decodes_at[layer] = shape if current.most_rows == 1 else None
            current.most_rows = max(current.most_rows, outer_rows)
            return result

        return forward


def _named_as(stock: Forward, function: Forward) -> Forward:
    """Give `function` the name and signature of `stock`. to_static reads a signature without unwrapping."""
    vars(function)["__signature__"] = inspect.signature(stock)
    return functools.wraps(stock)(function)


def _is_left(hidden: Any) -> bool:
    is_placed = isinstance(hidden, paddle.Tensor) and is_allocated(hidden)
    return is_placed and (device_at(hidden.place).name if HAS_ACCELERATOR else CPU) in devices.FASTER_IN_STOCK


def _shape_if_inferring_on_cpu(hidden: Any) -> object:
    is_plain = type(hidden) is paddle.Tensor and not is_grad_enabled() and hidden.dtype == paddle.float32
    return hidden.shape if is_plain and is_on_host(hidden) else None
