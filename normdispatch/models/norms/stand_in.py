"""What a stock norm runs on in a trial, and the checks on its code that a trial cannot replace."""

import inspect
import re
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch.dtypes import FLOATS
from normdispatch.models.replacement import Forward
from normdispatch.models.substitution import UnfitError, made_up, tensors_of
from normdispatch.nn.class_swap import stock_class
from normdispatch.nn.reach import Reach, model_code, module_of, reach

# Each row has a size of its own, so that a cap, or any epsilon down to 1e-12, matters to one of them.
_ROW_SIZES = 10.0 ** np.arange(8, -9, -1)
_DEFAULT_WIDTH = 16
MOST_CHANNELS = 1 << 16

_WRITES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR"})
_EFFECTS = re.compile(
    r"^(append\w*|extend|insert|pop\w*|put|update|set\w*|print|write\w*|save|info|debug|warn\w*|rand\w*|retain_grads)$"
    r"|^register_|^(dist|distributed|fleet|broadcast|barrier|apply)$|all_?(reduce|gather)|scatter"
)
_STATEFUL = paddle.nn.Layer, set, Iterator
_SEE_SIZES = frozenset({"<", "<=", ">", ">=", "BUILD_SLICE", "BINARY_SLICE"})
_ARITHMETIC = frozenset(
    """add astype auto_cast bfloat16 cast divide dtype float float16 float32 float64 in_dynamic_mode is_floating_point
    layer_norm mean multiply pow reciprocal rms_norm rsqrt scale shape size sqrt square subtract sum super to type_as
    var""".split()  # noqa: SIM905
)
# A library's fused kernel is on a branch of its own, which the trial covers if the config selects it.
_FUSED_KERNEL = re.compile("fus.*norm")


def of(layer: paddle.nn.Layer, dtype: str | None) -> paddle.nn.Layer:
    """Return the stock layer with made-up parameters on the CPU. The real ones may be anywhere, or not exist yet."""
    if hasattr(type(layer), "__del__"):
        raise UnfitError("its class has a __del__, which a trial would run")
    stand_in: paddle.nn.Layer = object.__new__(stock_class(layer))
    state = vars(stand_in)
    for name, it in vars(layer).items():
        is_own_method = isinstance(it, MethodType) and it.__self__ is layer
        state[name] = MethodType(it.__func__, stand_in) if is_own_method else it
    state.update(_parameters=dict(layer._parameters), _buffers=dict(layer._buffers))
    for seed, (name, tensor) in enumerate(tensors_of(layer).items(), 1):
        if (own := tensor_dtype(tensor)) in FLOATS:
            holder = next((it for it in (stand_in._parameters, stand_in._buffers) if name in it), state)
            # Some are negative, and none is near 0 or -1, by which the probe would divide.
            scale = np.resize([0.15, 0.15, -0.3], tensor.shape)
            holder[name] = made_up(*tensor.shape, seed=seed, dtype=dtype or own, scale=scale, mean=1 / 0.15)
    return stand_in


def rows(layer: paddle.nn.Layer, shape: Sequence[int], axes: Sequence[int], dtype: str, seed: int) -> Tensor:
    """Return an input like one of this shape, with its sizes on `axes`. A later seed is for a gate."""
    small = [(size if size > 0 else width(layer)) if axis in axes else 2 for axis, size in enumerate(shape)]
    scale: Any = 1.0
    if 0 not in axes and dtype != "float16":
        small[0] = len(_ROW_SIZES)
        scale = 1.0 if seed else _ROW_SIZES.reshape(-1, *[1] * (len(shape) - 1))
    return made_up(*small, seed=seed, dtype=dtype, scale=scale, mean=0.5)


def width(layer: paddle.nn.Layer) -> int:
    """A layer without parameters may still hold its width, as a number or as a shape."""
    held = [it[0] if isinstance(it, tuple | list) and it else it for it in vars(layer).values()]
    sizes = [it.shape[-1] for it in tensors_of(layer).values() if it.shape] + held
    return next((it for it in sizes if type(it) is int and 1 < it <= MOST_CHANNELS), _DEFAULT_WIDTH)


def code_of(stock: Forward, layer: paddle.nn.Layer, follows_imports: bool = True) -> Reach:
    def follows(helper: FunctionType) -> bool:
        is_local = module_of(helper) == module_of(stock)
        return (is_local or follows_imports) and not _FUSED_KERNEL.search(f"{module_of(helper)}.{helper.__name__}")

    return reach(stock, [layer], follows)


def require_no_effects(stock: Forward, layer: paddle.nn.Layer, follows_imports: bool) -> None:
    """Our op would leave them out, and a trial would have them once too often."""
    code = code_of(stock, layer, follows_imports)
    effects = [*filter(_EFFECTS.search, sorted(code.names)), *["an assignment"] * bool(_WRITES & code.instructions)]
    effects += [name for name, it in code.members.items() if isinstance(it, _STATEFUL) and it is not layer]
    if effects:
        raise UnfitError(f"its code may do more than compute a result ({effects[0]})")


def require_plain_arithmetic(stock: Forward, layer: paddle.nn.Layer) -> None:
    """A trial says nothing of other values or sizes, if the code can tell them apart."""
    code = code_of(stock, layer)

    def is_known(name: str) -> bool:
        if name.strip("_") in _ARITHMETIC or _FUSED_KERNEL.search(name):
            return True
        member = code.members.get(name, len)
        if model_code(member) or any(it.__name__ == name for it in code.functions):
            return True
        return isinstance(member, ModuleType) or not (callable(member) or inspect.isdatadescriptor(member))

    equalities = {"==", "!=", "CONTAINS_OP"} if {"shape", "size"} & code.names else set()
    tests = code.instructions & (_SEE_SIZES | equalities)
    if unknown := [
        *sorted(name for name in code.names if not is_known(name)),
        *["a comparison or a slice"] * bool(tests),
    ]:
        raise UnfitError(f"its code has more than a norm's arithmetic ({unknown[0]})")
