"""What rewritten code calls: each call and operator goes to a step, to more rewritten code, or to its stock target."""

import functools
import importlib
import inspect
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import paddle
from paddle import Tensor

from normdispatch.models.inline.deferred import (
    DEFERRED_TYPES,
    Deferred,
    LayerCall,
    before_write,
    current,
    evaluate,
    pack,
)
from normdispatch.models.inline.flash import FLASH
from normdispatch.models.inline.rewriting import rewritten
from normdispatch.models.inline.search import PRODUCTS, model_code, ops_reached
from normdispatch.models.inline.steps import STEPS, Step, defer

OPS = PRODUCTS | FLASH.keys()

_ALIASES = {"input": "x", "other": "y", "mat2": "y", "dim": "axis"}
_ROUTINES = FunctionType, MethodType, BuiltinFunctionType, MethodDescriptorType
_WRITERS = frozenset({"set_value", "assign"})
_OPERATORS = {
    getattr(operator, prefix + name): step
    for name, step in {"add": "add", "mul": "multiply", "truediv": "divide", "matmul": "matmul"}.items()
    for prefix in ("", "i")
}
_LAYERS: dict[type, Callable[..., Any]] = {
    paddle.nn.Dropout: lambda layer, x: STEPS["dropout"](x, layer.p, layer.axis, layer.training, layer.mode),
    paddle.nn.Softmax: lambda layer, x: STEPS["softmax"](x, layer._axis),
}


@functools.cache
def _paddle_functions() -> dict[int, tuple[str, Any]]:
    """Each is kept with its name, so that its id stays its own."""
    # paddle.matmul wraps the function of paddle.tensor, and that module's name is also a function's.
    paths = "paddle", "paddle.tensor", "paddle.nn.functional", "paddle.nn.functional.flash_attention"
    modules = map(importlib.import_module, paths)
    found = ((name, getattr(module, name, None)) for module in modules for name in (*STEPS, *FLASH))
    return {id(function): (name, function) for name, function in found if callable(function)}


def run_layer(layer_call: LayerCall, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call rewritten code from code that is not."""
    outer, current.call = current.call, layer_call
    try:
        return evaluate(function(*arguments, **keywords))
    finally:
        current.call = outer


def _has_deferred(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    return not DEFERRED_TYPES.isdisjoint(map(type, (*arguments, *keywords.values()) if keywords else arguments))


def call(callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
    has_deferred = _has_deferred(arguments, keywords)
    name = callee.__name__ if isinstance(callee, _ROUTINES) else ""
    if name in _WRITERS or (name.endswith("_") and not name.startswith("_")):
        for target in (getattr(callee, "__self__", None), *arguments):
            before_write(target)
    if known := _paddle_functions().get(id(callee)):
        if has_deferred or known[0] in OPS:
            return _step(known[0], callee, arguments, keywords)
    elif isinstance(callee, paddle.nn.Layer) and type(callee).__call__ is paddle.nn.Layer.__call__:
        return _call_layer(callee, has_deferred, arguments, keywords)
    elif code := model_code(callee):
        function, bound = code
        # While a step is pending, any helper might write to a tensor that it reads.
        is_pending = has_deferred or (current.call and current.call.pending)
        if (is_pending or _has_ops(function, (*bound, *arguments[:1]))) and (ours := copy_of(function)):
            if has_deferred and not _are_named(function, len(bound), arguments, keywords):
                return _stock(functools.partial(ours, *bound), arguments, keywords)
            return ours(*bound, *arguments, **keywords)
    if name.endswith("recompute") and arguments and inspect.isroutine(arguments[0]):
        arguments = _for_recompute(arguments[0]), *arguments[1:]
    return _stock(callee, arguments, keywords) if has_deferred else callee(*arguments, **keywords)


def _call_layer(
    layer: paddle.nn.Layer, has_deferred: bool, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    if layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer) or current.call is None:
        return _stock(layer, arguments, keywords)
    if has_deferred and len(arguments) == 1 and (step := _LAYERS.get(type(layer))):
        return _outcome(step(layer, *arguments), layer, arguments, keywords)
    current.call.sublayer = layer
    return _stock(layer, arguments, keywords) if has_deferred else layer(*arguments, **keywords)


def call_method(owner: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(owner, Tensor) and name not in OPS and not _has_deferred(arguments, keywords):
        return getattr(owner, name)(*arguments, **keywords)
    if type(owner) is Deferred or isinstance(owner, Tensor):
        return _step(name, functools.partial(_method, name), (owner, *arguments), keywords)
    return call(getattr(owner, name), *arguments, **keywords)


def _method(name: str, owner: Tensor, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(owner, name)(*arguments, **keywords)


def operate(function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    name = _OPERATORS.get(function)
    if name != "matmul" and type(left) not in DEFERRED_TYPES and type(right) not in DEFERRED_TYPES:
        return function(left, right)
    return _outcome(STEPS[name](left, right) if name else None, function, (left, right), {})


def _step(name: str, stock: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    step = STEPS.get(name) or FLASH[name]
    if name in FLASH:
        if current.call:
            current.call.most_rows = math.inf
        arguments, keywords = tuple(map(evaluate, arguments)), {key: evaluate(it) for key, it in keywords.items()}
    named = {_ALIASES.get(key, key): value for key, value in keywords.items() if key != "name"}
    if stock is paddle.nn.functional.softmax and len(arguments) < 2:
        named.setdefault("axis", -1)
    fits = _fits(step, len(arguments), tuple(named))
    return _outcome(step(*arguments, **named) if fits else None, stock, arguments, keywords)


@functools.cache
def _fits(step: Callable[..., Any], count: int, names: tuple[str, ...]) -> bool:
    """A call with an argument that the step does not know is left to Paddle."""
    try:
        inspect.signature(step).bind(*range(count), **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def _outcome(result: Any, stock: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if type(result) is Step:
        return defer(result, functools.partial(_stock, stock, arguments, keywords), (*arguments, *keywords.values()))
    return _stock(stock, arguments, keywords) if result is None else result


def _stock(callee: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return callee(*map(evaluate, arguments), **{name: evaluate(value) for name, value in keywords.items()})


def _are_named(function: FunctionType, bound: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Return whether every deferred argument gets a name. In `*args` or `**kwargs` it could leave unseen."""
    code = function.__code__
    names = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    rest = (*arguments[max(code.co_argcount - bound, 0) :], *(it for key, it in keywords.items() if key not in names))
    return DEFERRED_TYPES.isdisjoint(map(type, rest))


_has_ops_by_code: dict[object, bool] = {}


def _has_ops(function: FunctionType, owners: tuple[Any, ...]) -> bool:
    key = function.__code__, *map(type, owners)
    if key not in _has_ops_by_code:
        _has_ops_by_code[key] = not OPS.isdisjoint(ops_reached(function, owners))
    return _has_ops_by_code[key]


_copies: WeakKeyDictionary[FunctionType, FunctionType | None] = WeakKeyDictionary()


def copy_of(function: FunctionType) -> FunctionType | None:
    if function.__closure__:  # It may refer to the function, which its copy would then keep alive.
        return rewritten(function, RUNTIME)
    if function not in _copies:
        _copies[function] = rewritten(function, RUNTIME)
    return _copies[function]


def _for_recompute(callee: Callable[..., Any]) -> Callable[..., Any]:
    """`recompute` calls it again during backward, when the layer's own call is over."""
    outer = current.call or LayerCall(defers=False)
    defers, wants_weights = outer.defers, outer.wants_weights

    @functools.wraps(callee)
    def function(*arguments: Any, **keywords: Any) -> Any:
        return run_layer(LayerCall(defers, wants_weights), call, callee, *arguments, **keywords)

    return function


RUNTIME: Any = SimpleNamespace(
    methods=frozenset(STEPS),
    operator=operator,
    call=call,
    call_method=call_method,
    operate=operate,
    pack=pack,
    evaluate=evaluate,
    before_write=before_write,
)
